//! Real Spark, in Python and from a jar: here, on Standalone and on YARN.

mod backends;
mod door;
mod fast_start;
mod local;
mod runtimes;
pub mod servers;
mod storage;
mod ui;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::harness::{Neap, Outcome};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
/// A JVM of a few seconds ends sooner so.
pub const QUICK: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC";

/// A folder that `make` fills once, and that is kept with the build.
fn kept(name: &str, make: impl FnOnce(&Path)) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let (lock, done) = (File::create(folder.with_added_extension("lock")).unwrap(), folder.join(".done"));
    lock.lock().unwrap();
    if !done.exists() {
        _ = fs::remove_dir_all(&folder);
        make(&folder);
        fs::write(done, "").unwrap();
    }
    folder
}

/// A folder with what pip installs by these arguments.
pub fn python_package(name: &str, arguments: &[&str]) -> PathBuf {
    kept(name, |folder| {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--no-compile", "--target"]).arg(folder);
        Outcome::of(pip.args(arguments)).expect(0);
    })
}

/// The prefix into which micromamba has installed `NAME=VERSION`.
pub fn conda_package(package: &str) -> PathBuf {
    kept(&package.replace('=', "-"), |folder| {
        let mut micromamba = Command::new("micromamba");
        micromamba.args(["create", "--yes", "--quiet", "-c", "conda-forge", package, "-p"]).arg(folder);
        Outcome::from(micromamba.output().expect("this test installs a program with `micromamba`")).expect(0);
    })
}

pub fn spark_home(version: &str) -> PathBuf {
    python_package(&format!("pyspark-{version}"), &["--no-deps", &format!("pyspark=={version}.*")])
        .join("pyspark")
}

/// Compiled against the oldest Spark, and for the oldest Java.
fn probe_jar() -> PathBuf {
    let source = format!("{PROGRAMS}/Probe.java");
    let compile = |folder: &Path| {
        let mut javac = Command::new("javac");
        javac.args(["--release", "17", "-proc:none", &source, "-d"]).arg(folder);
        Outcome::of(javac.arg("-cp").arg(spark_home("3.5").join("jars/*"))).expect(0);
        Outcome::of(
            Command::new("jar").args(["cfe", "probe.jar", "Probe", "Probe.class"]).current_dir(folder),
        )
        .expect(0);
    };
    kept(&format!("probe-{}", neap_blobs::digest_of(fs::read(&source).unwrap())), compile).join("probe.jar")
}

impl Neap {
    /// With the probes in its directory. It starts cold, so that no test pays for another's warm-up.
    pub fn with_spark(version: &str) -> Self {
        Self::with_spark_and(version, "fast_start: false")
    }

    fn with_spark_and(version: &str, settings: &str) -> Self {
        let neap = Self::with_settings(&format!("cpu: 4\nmemory: 16Gi\n{settings}"));
        let shared = kept("neaps-sparks", |folder| fs::create_dir(folder).unwrap());
        std::os::unix::fs::symlink(shared, neap.home.join("spark")).unwrap();
        neap.apply(&format!("{{kind: Runtime, name: default, home: '{}'}}", spark_home(version).display()))
            .expect(0);
        fs::copy(format!("{PROGRAMS}/probe.py"), neap.path("probe.py")).unwrap();
        fs::copy(probe_jar(), neap.path("probe.jar")).unwrap();
        neap.write("words.txt", "some words");
        neap
    }

    /// The command line that runs a probe, which waits for `release`.
    fn probe(&self, options: &str, file: &str, ending: &str) -> String {
        ["pids", "go"].iter().for_each(|name| _ = fs::remove_file(self.path(name)));
        format!("spark-submit {options} --files words.txt {file} {ending} {}", self.path("").display())
    }

    fn release(&self) {
        self.write("go", "");
    }

    #[track_caller]
    fn launch(&self, run: &str) -> Value {
        self.attempts(run)[0]["launch"].clone()
    }

    /// What a path of the run's UI answers to one who has followed a signed-in link.
    #[track_caller]
    fn visit(&self, run: &str, path: &str) -> String {
        let link = self.ok(&format!("ui {run}"));
        let curl = |url: &str| {
            let options =
                "--silent --show-error --fail-with-body --location --noproxy * -b cookies -c cookies";
            Outcome::of(self.program("curl").args(options.split(' ')).arg(url)).expect(0).stdout
        };
        let first = curl(link.trim());
        if path.is_empty() { first } else { curl(&format!("{}{path}", link.split('?').next().unwrap())) }
    }
}
