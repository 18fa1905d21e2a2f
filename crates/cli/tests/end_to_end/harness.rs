//! A home and a working directory of a test's own, and ways to wait on conditions.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_neap");

pub struct Neap {
    pub home: PathBuf,
    pub directory: TempDir,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\nstdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in:\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

impl From<std::process::Output> for Outcome {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Neap {
    /// With nothing in its home, which does not exist yet.
    pub fn untouched() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { home: directory.path().join("home"), directory }
    }

    /// With four cores, whatever the machine has.
    pub fn new() -> Self {
        Self::with_settings("cpu: 4")
    }

    pub fn with_settings(settings: &str) -> Self {
        let neap = Self::untouched();
        neap.write("home/config.yaml", settings);
        neap
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// `$HERE` in the text stands for the test's directory.
    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text.replace("$HERE", self.directory.path().to_str().unwrap())).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Any program, with this home.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("NEAP_HOME", &self.home).current_dir(&self.directory).stdin(Stdio::null());
        ["NEAP_URL", "NEAP_TOKEN", "SPARK_HOME", "CLICOLOR_FORCE"]
            .iter()
            .for_each(|name| _ = command.env_remove(name));
        command
    }

    /// The arguments are split as a shell would.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(PROGRAM);
        command.args(shlex::split(arguments).unwrap());
        command
    }

    pub fn call(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    pub fn spawn(&self, arguments: &str) -> Child {
        self.command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        self.call(arguments).expect(0).stdout
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.call(&format!("-o json {arguments}")).expect(0).json()
    }

    /// Runs a manifest to its end.
    pub fn run(&self, manifest: &str) -> Outcome {
        self.write("manifest.yaml", manifest);
        self.call("run manifest.yaml")
    }

    #[track_caller]
    pub fn submit(&self, manifest: &str) -> String {
        self.write("manifest.yaml", manifest);
        self.ok("run --detach manifest.yaml").trim().into()
    }

    #[track_caller]
    pub fn get(&self, run: &str) -> Value {
        self.json(&format!("get runs {run}"))
    }

    /// Of the run's first step.
    #[track_caller]
    pub fn attempts(&self, run: &str) -> Vec<Value> {
        self.get(run)["steps"][0]["attempts"].as_array().unwrap().clone()
    }

    pub fn server_pid(&self) -> u32 {
        self.json("info")["pid"].as_u64().unwrap() as u32
    }

    pub fn keeper_pids(&self) -> Vec<u32> {
        let ending = format!("\0keeper\0{}\0", self.home.display());
        let pids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|pid| {
            fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.ends_with(&ending))
        })
        .collect()
    }

    /// The pids that tasks have written to a file, once there are `count` of them.
    #[track_caller]
    pub fn pids(&self, file: &str, count: usize) -> Vec<u32> {
        until(|| self.read(file).lines().count() >= count);
        self.read(file).lines().map(|pid| pid.parse().unwrap()).collect()
    }
}

impl Drop for Neap {
    fn drop(&mut self) {
        self.call("server stop --all");
    }
}

/// Shell text that waits until the test writes the file `name`.
pub fn gate(name: &str) -> String {
    format!("until [ -e $HERE/{name} ]; do sleep 0.02; done")
}

#[track_caller]
pub fn until(holds: impl FnMut() -> bool) {
    within(120, holds);
}

#[track_caller]
pub fn within(seconds: u64, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    let mut asked = started;
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(seconds), "the condition never held");
        // A costly check must leave the cores to what it waits for.
        std::thread::sleep(
            (asked.elapsed() * 3).clamp(Duration::from_millis(10), Duration::from_millis(500)),
        );
        asked = Instant::now();
    }
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn kill(pid: u32) {
    signal(pid, Signal::KILL);
    until(|| !is_alive(pid));
}

pub fn is_alive(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !(status.contains("State:\tZ") && status.contains("Threads:\t1\n")))
}

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

/// Runs `body` in a mount namespace of its own, by running the calling test again in there.
pub fn in_own_mounts(body: impl FnOnce()) {
    const INSIDE: &str = "NEAP_TEST_HAS_OWN_MOUNTS";
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let mut again = Command::new("unshare");
    again.arg("--mount").args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    run_this_test_under(again.env(INSIDE, "1"));
}

/// `wrapper` takes a program and its arguments.
pub fn run_this_test_under(wrapper: &mut Command) {
    wrapper.arg(std::env::current_exe().unwrap()).args([
        "--include-ignored",
        "--exact",
        std::thread::current().name().unwrap(),
    ]);
    assert!(Outcome::of(wrapper).expect(0).stdout.contains("1 passed"));
}

pub fn mount_tmpfs(at: impl AsRef<Path>, size: &str) {
    Outcome::of(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", &format!("size={size},mode=700"), "tmpfs"])
            .arg(at.as_ref()),
    )
    .expect(0);
}
