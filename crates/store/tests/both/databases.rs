//! An empty database of each kind.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use neap_store::{Location, Store};
use tempfile::TempDir;

pub struct Database {
    pub location: Location,
    server: Option<Child>,
    _directory: TempDir,
}

/// Debian keeps the server's programs off the path.
fn postgres_program(name: &str, directory: &TempDir) -> Command {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let installed = versions
        .map(|version| version.path().join("bin").join(name))
        .filter(|program| program.exists())
        .max();
    let mut command = Command::new(installed.unwrap_or_else(|| PathBuf::from(name)));
    // PostgreSQL refuses to run as root.
    if rustix::process::geteuid().is_root() {
        const NOBODY: u32 = 65534;
        std::os::unix::fs::chown(directory, Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(directory).args(["-D", "data"]).stdout(Stdio::null());
    command
}

impl Database {
    pub fn sqlite() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            location: Location::Sqlite(directory.path().join("neap.db")),
            server: None,
            _directory: directory,
        }
    }

    pub fn postgres() -> Self {
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let options = ["--username=neap", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-locale"];
        assert!(
            postgres_program("initdb", &directory)
                .args(options)
                .status()
                .expect("`make test` installs PostgreSQL")
                .success()
        );
        let mut server = postgres_program("postgres", &directory);
        let server = server
            .args(["-c", "listen_addresses=", "-k"])
            .arg(directory.path())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let location =
            Location::Postgres(format!("host={} user=neap dbname=postgres", directory.path().display()));
        let database = Self { location, server: Some(server), _directory: directory };
        let started = Instant::now();
        while let Err(error) = Store::connect(&database.location) {
            assert!(started.elapsed() < Duration::from_secs(60), "{error}");
            std::thread::sleep(Duration::from_millis(20));
        }
        database
    }

    /// Behind the store's back.
    pub fn execute(&self, statement: &str) {
        match &self.location {
            Location::Sqlite(path) => {
                rusqlite::Connection::open(path).unwrap().execute_batch(statement).unwrap()
            }
            Location::Postgres(url) => {
                postgres::Client::connect(url, postgres::NoTls).unwrap().batch_execute(statement).unwrap()
            }
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            _ = rustix::process::kill_process(
                rustix::process::Pid::from_child(server),
                rustix::process::Signal::QUIT,
            );
            _ = server.wait();
        }
    }
}
