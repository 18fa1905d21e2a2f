//! The directory that holds one server's state. Only its owner can enter it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, bail, ensure};
use neap_local::{Places, SocketPath};
use neap_model::AttemptId;
use neap_spec::{Resources, RunId};
use serde::{Deserialize, Serialize};

use crate::AlreadyRunning;
use crate::vault::random;

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

/// What the home's latest server says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    /// Absent once it has stopped in good order.
    pub pid: Option<u32>,
    pub listen: SocketAddr,
    /// The gateway's.
    pub http: SocketAddr,
    /// Of its machine, if that is where tasks run.
    pub size: Option<Resources>,
    /// If it is not the home's own.
    pub token_file: Option<PathBuf>,
    /// Another replica's home, if the tasks are there.
    pub work: Option<PathBuf>,
    /// It is a replica that somebody runs, so no command should start it again.
    #[serde(default)]
    pub is_supervised: bool,
}

/// Says that the home belongs to a PostgreSQL. A server with any other state would stop its tasks as unknown,
/// and write over their logs.
#[derive(Serialize, Deserialize)]
pub(crate) struct DatabaseNote {
    pub id: String,
    /// Without its password.
    pub url: String,
}

const DATABASE_NOTE: &str = "postgres.json";
const SQLITE: &str = "neap.db";

pub(crate) fn new_token() -> io::Result<String> {
    Ok(format!("neap_{}", hex::encode(random::<32>()?)))
}

impl Home {
    /// `NEAP_HOME`, or `neap` in the XDG data directory.
    pub fn locate() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = || variable("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
        let path = variable("NEAP_HOME").or_else(|| Some(data()?.join("neap"))).context("set NEAP_HOME")?;
        let path = std::path::absolute(path)?;
        ensure!(
            path.to_str().is_some(),
            "the home's path, {}, is not UTF-8; set NEAP_HOME to another",
            path.display()
        );
        Ok(Self(path))
    }

    pub(crate) fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn settings(&self) -> PathBuf {
        self.0.join("config.yaml")
    }

    /// Of a server that was started in the background.
    pub fn log(&self) -> PathBuf {
        self.0.join("server.log")
    }

    /// Where an attempt worked.
    pub fn task_directory(&self, run: RunId, serial: u32) -> PathBuf {
        let home = self.address().and_then(|address| address.work).unwrap_or_else(|| self.0.clone());
        Places { home }.work(AttemptId { run, serial })
    }

    pub fn socket(&self) -> io::Result<SocketPath> {
        SocketPath::new(&self.0, "socket")
    }

    pub fn token(&self) -> io::Result<String> {
        let file =
            self.address().and_then(|address| address.token_file).unwrap_or_else(|| self.own_token_file());
        fs::read_to_string(file).map(|tokens| tokens.split_whitespace().next().unwrap_or_default().into())
    }

    pub(crate) fn own_token_file(&self) -> PathBuf {
        self.0.join("token")
    }

    pub(crate) fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    pub fn address(&self) -> Option<Address> {
        serde_json::from_slice(&fs::read(self.0.join("server.json")).ok()?).ok()
    }

    /// Creates it if need be, and makes it private.
    pub fn prepare(&self) -> Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)
            .with_context(|| format!("cannot create {self}"))?;
        let found = fs::metadata(&self.0)?;
        let is_shared = found.mode() & 0o1000 != 0 || found.uid() != rustix::process::geteuid().as_raw();
        ensure!(!is_shared, "{self} is shared or another user's; set NEAP_HOME to a directory of your own");
        Ok(fs::set_permissions(&self.0, Permissions::from_mode(0o700))?)
    }

    /// A file of the home that only its owner can read.
    pub fn open(&self, name: impl AsRef<Path>) -> io::Result<File> {
        File::options().append(true).create(true).mode(0o600).open(self.0.join(name))
    }

    /// Makes this process the home's one server, for as long as it holds the file.
    pub(crate) fn claim(&self) -> Result<File> {
        self.prepare()?;
        let lock = self.open("server.lock").with_context(|| format!("cannot write to {self}"))?;
        // A server that was just killed, or is stopping, holds the lock for a moment after it stops answering.
        for _ in 0..1000 {
            if lock.try_lock().is_ok() {
                return Ok(lock);
            }
            if std::os::unix::net::UnixStream::connect(self.socket()?).is_ok() {
                std::thread::sleep(Duration::from_millis(100));
                return lock.try_lock().map(|()| lock).map_err(|_| AlreadyRunning(self.address()).into());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(AlreadyRunning(self.address()).into())
    }

    pub(crate) fn database(&self) -> io::Result<PathBuf> {
        // SQLite gives its other files the mode of this one.
        self.open(SQLITE).map(|_| self.0.join(SQLITE))
    }

    pub(crate) fn has_sqlite(&self) -> bool {
        self.0.join(SQLITE).exists()
    }

    pub(crate) fn database_note(&self) -> Result<Option<DatabaseNote>> {
        let note = match fs::read(self.0.join(DATABASE_NOTE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.and_then(|json| Ok(serde_json::from_slice(&json)?)),
        };
        note.with_context(|| format!("cannot read `{DATABASE_NOTE}` in {self}"))
    }

    pub(crate) fn note_database(&self, note: &DatabaseNote) -> Result<()> {
        self.replace(DATABASE_NOTE, &serde_json::to_vec(note)?)
            .with_context(|| format!("cannot write to {self}"))
    }

    /// Refuses a home that belongs to another database than this one, which is SQLite if `None`.
    pub(crate) fn expect_database(&self, expected: Option<&DatabaseNote>) -> Result<()> {
        match (self.database_note()?, expected) {
            (Some(DatabaseNote { url, .. }), None) => bail!(
                "the state of {self} is in PostgreSQL, at {url}; start its server with `--database`, or set `database`. \
                 To go back to what it had in SQLite, delete its `{DATABASE_NOTE}`"
            ),
            (Some(DatabaseNote { id, url }), Some(expected)) if id != expected.id => bail!(
                "{self} belongs to another database, which was at {url}; set NEAP_HOME to a new directory for this one"
            ),
            _ => Ok(()),
        }
    }

    /// The file of the owner's token, made at the first start.
    pub(crate) fn create_token(&self) -> io::Result<PathBuf> {
        self.create("token", new_token)
    }

    /// The file of the keys of secrets, of which the first is made at the first start.
    pub(crate) fn create_keys(&self) -> io::Result<PathBuf> {
        self.create("secrets.key", || Ok(hex::encode(random::<32>()?) + "\n"))
    }

    fn create(&self, name: &str, make: impl FnOnce() -> io::Result<String>) -> io::Result<PathBuf> {
        // Replicas that start together must not each make their own.
        let turn = File::open(&self.0)?;
        turn.lock()?;
        match fs::read_to_string(self.0.join(name)) {
            Ok(text) if !text.trim().is_empty() => {}
            // What cannot be read just now must not be written over.
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.replace(name, make()?.as_bytes())?,
        }
        Ok(self.0.join(name))
    }

    /// Where other accounts' tasks work unless the settings say otherwise. No two homes have the same.
    pub(crate) fn usual_tenant_directory(&self) -> PathBuf {
        Path::new("/var/lib/neap-tenants").join(&neap_blobs::digest_of(self.to_string()).as_str()[..12])
    }

    pub(crate) fn publish(&self, address: &Address) {
        let json = serde_json::to_vec(address).map_err(io::Error::from);
        if let Err(error) = json.and_then(|json| self.replace("server.json", &json)) {
            tracing::warn!("cannot note the server's address in {self}: {error}");
        }
    }

    /// All at once, with a file that only the owner can read.
    pub fn replace(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(content)?;
        file.as_file().sync_all()?;
        file.persist(self.0.join(name))?;
        File::open(&self.0)?.sync_all()
    }
}

impl fmt::Display for Home {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
