//! A real PostgreSQL of a test's own. The tests of the `neap` program use this file too.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

pub struct PostgresServer {
    /// Holds its socket, and `data`.
    pub directory: TempDir,
    /// Of its socket, and of TCP if `options` have it listen.
    pub port: u16,
    pub options: Vec<String>,
    process: Option<Child>,
}

/// PostgreSQL refuses to run as root.
fn other_account() -> Option<u32> {
    const NOBODY: u32 = 65534;
    rustix::process::geteuid().is_root().then_some(NOBODY)
}

impl PostgresServer {
    pub fn new() -> Self {
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let mut server = Self { directory, port: 5432, options: Vec::new(), process: None };
        Self::hand_over(server.directory.path());
        let options = ["--username=neap", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-locale"];
        assert!(
            server
                .program("initdb")
                .args(options)
                .status()
                .expect("`make test` installs PostgreSQL")
                .success()
        );
        server.start();
        server
    }

    /// To the account that the server runs as.
    pub fn hand_over(path: &Path) {
        std::os::unix::fs::chown(path, other_account(), other_account()).unwrap();
    }

    /// Debian keeps the server's programs off the path.
    fn program(&self, name: &str) -> Command {
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let installed = versions
            .map(|version| version.path().join("bin").join(name))
            .filter(|program| program.exists())
            .max();
        let mut command = Command::new(installed.unwrap_or_else(|| PathBuf::from(name)));
        if let Some(account) = other_account() {
            command.uid(account).gid(account);
        }
        command.current_dir(&self.directory).args(["-D", "data"]).stdout(Stdio::null());
        command
    }

    /// With a password, which it does not ask for.
    pub fn url(&self) -> String {
        let socket = self.directory.path().to_str().unwrap().replace('/', "%2F");
        format!("postgres://neap:hunter2@{socket}:{}/postgres", self.port)
    }

    pub fn client(&self) -> postgres::Client {
        postgres::Client::connect(&self.url(), postgres::NoTls).unwrap()
    }

    pub fn start(&mut self) {
        let mut server = self.program("postgres");
        server
            .args(["-c", "listen_addresses=", "-p", &self.port.to_string(), "-k"])
            .arg(self.directory.path());
        self.process = Some(server.args(&self.options).stderr(Stdio::null()).spawn().unwrap());
        let started = Instant::now();
        while let Err(error) = postgres::Client::connect(&self.url(), postgres::NoTls) {
            assert!(started.elapsed() < Duration::from_secs(60), "{error:?}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// `INT` is a fast shutdown, and `QUIT` is as good as a crash.
    pub fn stop(&mut self, signal: Signal) {
        if let Some(mut process) = self.process.take() {
            _ = rustix::process::kill_process(Pid::from_child(&process), signal);
            _ = process.wait();
        }
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        self.stop(Signal::QUIT);
    }
}
