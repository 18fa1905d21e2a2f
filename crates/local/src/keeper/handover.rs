//! How one keeper passes its memory to the next: across `exec` for an upgrade, or across an idle stretch.
//!
//! `Memory` is read by later builds, so a new field needs a default.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use neap_model::{AttemptId, Session};
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::cgroup::Cgroup;
use super::ledger::Ledger;
use super::task::Task;
use crate::protocol::Status;
use crate::system;

/// Names the descriptor that holds the memory after an upgrade.
const UPGRADE_VARIABLE: &str = "NEAP_KEEPER_MEMORY";
const PARKED_FILE: &str = "parked.json";
pub const LEDGER_FILE: &str = "ledger";

/// Everything that a keeper knows.
#[derive(Serialize, Deserialize)]
pub struct Memory {
    pub boot: String,
    pub session: Session,
    #[serde(with = "pairs")]
    pub running: BTreeMap<AttemptId, Task>,
    /// Held until the server has stored them.
    #[serde(with = "pairs")]
    pub ended: BTreeMap<AttemptId, Status>,
    /// The limit that tasks get; the keeper raises its own.
    pub open_files: Option<u64>,
    /// Of the latest server.
    #[serde(default)]
    pub epoch: u64,
}

/// A descriptor that is saved by its number, to be taken up after `exec`.
pub struct Descriptor(pub OwnedFd);

impl Serialize for Descriptor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.as_raw_fd().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Descriptor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        RawFd::deserialize(deserializer).map(|number| Self(system::inherit(number)))
    }
}

/// JSON has only text for keys.
mod pairs {
    use super::*;

    pub fn serialize<S: Serializer>(
        map: &BTreeMap<AttemptId, impl Serialize>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_seq(map)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, V: Deserialize<'de>>(
        from: D,
    ) -> Result<BTreeMap<AttemptId, V>, D::Error> {
        Vec::deserialize(from).map(BTreeMap::from_iter)
    }
}

impl Memory {
    pub fn recall(directory: &Path) -> anyhow::Result<Self> {
        if let Some(number) = std::env::var(UPGRADE_VARIABLE).ok().and_then(|number| number.parse().ok()) {
            let _owner = system::inherit(number);
            let memory: Self = serde_json::from_slice(&fs::read(format!("/proc/self/fd/{number}"))?)?;
            memory.flag_descriptors(FdFlags::CLOEXEC)?;
            return Ok(memory);
        }

        let boot = procfs::sys::kernel::random::boot_id()?;
        let parked = fs::read(directory.join(PARKED_FILE))
            .ok()
            .and_then(|json| serde_json::from_slice::<Self>(&json).ok());
        if parked.is_some() {
            fs::remove_file(directory.join(PARKED_FILE))?;
        } else if let Some(dead) = Ledger::kill_orphans(&directory.join(LEDGER_FILE), &boot) {
            Cgroup::parent().inspect(|parent| parent.remove_children(dead));
        }
        // A power failure can bring back a file that was removed, so a session never spans a reboot.
        let session = match parked.as_ref().filter(|parked| parked.boot == boot) {
            Some(parked) => parked.session,
            None => Session(getrandom::u64().map_err(|error| anyhow::anyhow!(error))? >> 11),
        };
        let open_files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let (ended, epoch) = parked.map(|parked| (parked.ended, parked.epoch)).unwrap_or_default();
        Ok(Self { boot, session, running: BTreeMap::new(), ended, open_files, epoch })
    }

    /// Lets a keeper with no running task exit, and lose nothing.
    pub fn park(&self, directory: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.as_file().sync_all()?;
        file.persist(directory.join(PARKED_FILE))?;
        File::open(directory)?.sync_all()
    }

    /// Becomes `program`, with the same pid and so the same children. Returns only if that fails.
    pub fn upgrade(&self, program: &Path) -> io::Result<()> {
        let mut saved = File::from(rustix::fs::memfd_create("neap-keeper", rustix::fs::MemfdFlags::empty())?);
        saved.write_all(&serde_json::to_vec(self)?)?;
        self.flag_descriptors(FdFlags::empty())?;
        let mut next = Command::new(program);
        let error = next
            .args(std::env::args_os().skip(1))
            .env(UPGRADE_VARIABLE, saved.as_raw_fd().to_string())
            .exec();
        self.flag_descriptors(FdFlags::CLOEXEC)?;
        Err(error)
    }

    fn flag_descriptors(&self, flags: FdFlags) -> io::Result<()> {
        let mut descriptors = self.running.values().flat_map(|task| task.descriptors.iter().flatten());
        Ok(descriptors.try_for_each(|descriptor| fcntl_setfd(&descriptor.0, flags))?)
    }
}
