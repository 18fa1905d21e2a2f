//! What Neap keeps for one release, Java and set of jars: its compiled helpers, Spark's JVM options, and in time
//! a class-data archive and compiled PySpark.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use neap_spark::{helpers, log_configuration};
use neap_spec::LogLevel;

use super::once::{self, output_of, tool};
use super::release::Release;
use crate::environment::Environment;

/// Code that only start-up runs is not worth the optimising compiler's time, which would come out of the
/// application's own cores. Hot code passes these counts within moments.
const PATIENT_COMPILER: [&str; 3] = [
    "-XX:Tier4InvocationThreshold=30000",
    "-XX:Tier4MinInvocationThreshold=6000",
    "-XX:Tier4CompileThreshold=60000",
];
const QUICK: &str = "-XX:TieredStopAtLevel=1";

#[derive(Clone)]
pub struct Kit {
    pub directory: PathBuf,
    pub release: Release,
    pub java: PathBuf,
    /// The runtime's.
    pub extra_jars: Vec<PathBuf>,
    /// The release's that some of those take the place of.
    pub replaced: Vec<String>,
}

/// A jar's name without its version.
fn artifact(name: &str) -> &str {
    let version =
        name.match_indices('-').find(|(at, _)| name[at + 1..].starts_with(|c: char| c.is_ascii_digit()));
    version.map_or(name.trim_end_matches(".jar"), |(at, _)| &name[..at])
}

fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

impl Kit {
    pub fn new(
        parent: &Path,
        release: Release,
        java: PathBuf,
        uploaded: Vec<PathBuf>,
        packaged: Vec<PathBuf>,
    ) -> Self {
        let names: Vec<_> =
            uploaded.iter().filter_map(|jar| Some(artifact(jar.file_name()?.to_str()?))).collect();
        let replaced = release.jars.iter().filter(|jar| names.contains(&artifact(jar))).cloned().collect();
        let extra_jars = [uploaded, packaged].concat();
        let changed = [&java, &release.home.join("jars")]
            .map(|path| fs::metadata(path).and_then(|found| found.modified()).ok());
        let helpers = (helpers::JAVA, helpers::PYTHON_HOOK, helpers::TRAINING);
        let directory = once::named(
            parent,
            "kit",
            (&release.home, java.canonicalize().ok(), changed, &extra_jars, helpers),
        );
        Self { directory, release, java, extra_jars, replaced }
    }

    pub fn helpers(&self) -> PathBuf {
        self.directory.join("neap.jar")
    }

    pub fn python_hook(&self) -> PathBuf {
        self.directory.join("neap-python")
    }

    fn archive(&self) -> PathBuf {
        self.directory.join("archive/classes.jsa")
    }

    pub fn has_archive(&self) -> bool {
        self.archive().exists()
    }

    /// As a URL, since Log4j reads a path with commas as several.
    pub fn log_configuration(&self, level: Option<LogLevel>) -> String {
        let file = self
            .directory
            .join(format!("{}.properties", level.map_or("quiet".into(), |level| format!("{level:?}"))));
        url::Url::from_file_path(&file).map_or_else(|()| text(&file), |url| url.as_str().replace(',', "%2C"))
    }

    /// Those of the release that are kept, as a pattern.
    pub fn releases_jars(&self) -> String {
        text(if self.replaced.is_empty() { &self.release.home } else { &self.directory }.join("jars/*"))
    }

    /// An archive is used only where this is how the class path begins. As in Spark, SLF4J's own jar comes first.
    pub fn class_path(&self) -> Vec<String> {
        let logging = self
            .release
            .jars
            .iter()
            .filter(|jar| jar.starts_with("slf4j-api-") && !self.replaced.contains(jar));
        let logging = logging.map(|jar| text(self.release.home.join("jars").join(jar)));
        logging
            .chain([self.releases_jars(), text(self.helpers())])
            .chain(self.extra_jars.iter().map(text))
            .collect()
    }

    /// Those that Spark's launcher gives every JVM.
    pub fn options(&self) -> Vec<String> {
        fs::read_to_string(self.directory.join("options"))
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }

    /// A JVM runs without an archive that is not there yet, or that does not suit it.
    pub fn fast_options(&self) -> Vec<String> {
        let archive = format!("-XX:SharedArchiveFile={}", self.archive().display());
        [archive, "-Xlog:cds*=off".into()].into_iter().chain(PATIENT_COMPILER.map(String::from)).collect()
    }

    pub async fn make(&self, environment: &Environment) -> Result<()> {
        once::make(&self.directory, async |folder| {
            let (options, ()) =
                tokio::try_join!(self.ask_launcher(folder), self.compile(folder, environment))?;
            fs::write(folder.join("options"), options.join("\n"))?;
            fs::create_dir(folder.join("neap-python"))?;
            fs::write(folder.join("neap-python/sitecustomize.py"), helpers::PYTHON_HOOK)?;
            fs::write(folder.join("quiet.properties"), helpers::QUIET_LOGGING)?;
            for (_, level) in LogLevel::ALL {
                fs::write(folder.join(format!("{level:?}.properties")), log_configuration(level))?;
            }
            if !self.replaced.is_empty() {
                fs::create_dir(folder.join("jars"))?;
                for jar in self.release.jars.iter().filter(|jar| !self.replaced.contains(jar)) {
                    std::os::unix::fs::symlink(
                        self.release.home.join("jars").join(jar),
                        folder.join("jars").join(jar),
                    )?;
                }
            }
            Ok(())
        })
        .await
    }

    async fn ask_launcher(&self, folder: &Path) -> Result<Vec<String>> {
        let homes = [("SPARK_HOME", text(&self.release.home)), ("SPARK_CONF_DIR", text(folder))];
        let environment = homes.into_iter().chain([("SPARK_SCALA_VERSION", self.release.scala.clone())]);
        let mut launcher =
            tool(&self.java, &environment.map(|(name, value)| (name.into(), value)).collect(), folder);
        launcher.args([
            QUICK,
            "-cp",
            &text(self.release.home.join("jars/*")),
            "org.apache.spark.launcher.Main",
        ]);
        let words = output_of(launcher.args(["org.apache.spark.deploy.SparkSubmit", "--help"])).await?;
        let words = String::from_utf8(words)?;
        let after_heap = words.split('\0').skip_while(|word| !word.starts_with("-Xmx")).skip(1);
        Ok(after_heap.take_while(|word| word.starts_with('-')).map(String::from).collect())
    }

    async fn compile(&self, folder: &Path, environment: &Environment) -> Result<()> {
        let mut janino = tool(&self.java, &Environment::new(), folder);
        let jars = self.release.jars.iter().map(|jar| self.release.home.join("jars").join(jar));
        // A release that comes without Hadoop has it here.
        let hadoop = environment.get("SPARK_DIST_CLASSPATH").into_iter().flat_map(|path| path.split(':'));
        let hadoop = hadoop.flat_map(|pattern| glob::glob(pattern).into_iter().flatten().flatten());
        let hadoop = hadoop.filter(|jar| jar.extension().is_some_and(|ending| ending == "jar"));
        janino.args([
            QUICK,
            "-cp",
            &text(self.release.home.join("jars/*")),
            "org.codehaus.commons.compiler.samples.CompilerDemo",
        ]);
        janino.args(["-d", "classes", "-classpath"]).arg(std::env::join_paths(jars.chain(hadoop))?);
        for (class, source) in helpers::JAVA {
            let servlets = if self.release.version.major() < 4 { "javax.servlet" } else { "jakarta.servlet" };
            fs::write(folder.join(format!("{class}.java")), source.replace("jakarta.servlet", servlets))?;
            janino.arg(format!("{class}.java"));
        }
        output_of(&mut janino).await.context("cannot compile Neap's helpers against it")?;

        let mut jar = zip::ZipWriter::new(File::create(folder.join("neap.jar"))?);
        for class in fs::read_dir(folder.join("classes/neap"))? {
            let class = class?;
            jar.start_file(
                format!("neap/{}", class.file_name().display()),
                zip::write::SimpleFileOptions::default(),
            )?;
            jar.write_all(&fs::read(class.path())?)?;
        }
        Ok(jar.finish().map(drop)?)
    }

    /// Takes about a minute of a core that nothing else wants.
    pub async fn accelerate(&self, environment: &Environment) -> Result<()> {
        let kept = [
            "PATH",
            "HOME",
            "LANG",
            "PYSPARK_PYTHON",
            "PYENV_VERSION",
            "VIRTUAL_ENV",
            "CONDA_PREFIX",
            "LD_LIBRARY_PATH",
        ];
        let mut environment: Environment =
            environment.clone().into_iter().filter(|(name, _)| kept.contains(&&**name)).collect();
        let ours = [
            ("SPARK_HOME", text(&self.release.home)),
            ("SPARK_LOCAL_IP", "127.0.0.1".into()),
            ("PYTHONPATH", text(self.python_hook())),
        ];
        environment.extend(ours.map(|(name, value)| (name.into(), value)));
        let python = environment.get("PYSPARK_PYTHON").map_or("python3", String::as_str);
        let nicely = |program: &Path, folder: &Path| {
            let mut command = tool("nice", &environment, folder);
            command.args(["-n", "19"]).arg(program);
            command
        };
        once::make(&self.python_hook().join("compiled"), async |folder| {
            for zip in fs::read_dir(self.release.home.join("python/lib"))?.flatten().map(|entry| entry.path())
            {
                if let Some(name) =
                    zip.file_name().filter(|_| zip.extension().is_some_and(|ending| ending == "zip"))
                {
                    output_of(
                        nicely(python.as_ref(), folder).args(["-m", "zipfile", "-e"]).arg(&zip).arg(name),
                    )
                    .await?;
                }
            }
            // A file that this Python cannot compile is one that it will not import either.
            _ = output_of(nicely(python.as_ref(), folder).args(["-m", "compileall", "-q", "."])).await;
            Ok(())
        })
        .await?;

        once::make(&self.directory.join("archive"), async |folder| {
            let training = folder.join("training");
            fs::create_dir(&training)?;
            fs::write(training.join("train.py"), helpers::TRAINING)?;
            fs::write(training.join("settings"), helpers::TRAINING_SETTINGS)?;
            let java = || {
                let mut java = nicely(&self.java, &training);
                java.args(["-cp", &self.class_path().join(":"), "-Xmx1g"]).args(self.options());
                java
            };
            let train = [
                QUICK,
                "-XX:DumpLoadedClassList=classes",
                "neap.Main",
                "--properties-file",
                "settings",
                "train.py",
            ];
            output_of(java().args(train)).await?;
            let dump =
                ["-Xshare:dump", "-XX:SharedClassListFile=classes", "-XX:SharedArchiveFile=../classes.jsa"];
            output_of(java().args(dump)).await?;
            Ok(tokio::fs::remove_dir_all(&training).await?)
        })
        .await
    }
}
