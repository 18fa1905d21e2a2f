//! The note of started processes by which a new keeper finds the orphans of one that died.
//!
//! An entry is a pid and the uptime at which it ran. It is never cleared, since no later process can
//! match it, and never synced, since nothing outlives a reboot.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use neap_model::Session;
use rustix::process::Signal;

use super::processes::{self, Processes};

const ENTRY: usize = 16;
/// The session, then the boot id.
const HEADER: usize = 4 * ENTRY;
/// A process that waits on a dead disk cannot end, but once killed it can do nothing more either.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Ledger(File);

fn header(session: Session, boot: &str) -> Vec<u8> {
    let mut header = [&session.0.to_le_bytes(), boot.as_bytes()].concat();
    header.resize(HEADER, 0);
    header
}

impl Ledger {
    pub fn open(path: &Path, session: Session, boot: &str) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.write_all_at(&header(session, boot), 0)?;
        Ok(Self(file))
    }

    /// The file and offset of an entry.
    pub fn entry(&self, slot: u32) -> (BorrowedFd<'_>, u64) {
        (self.0.as_fd(), (HEADER + slot as usize * ENTRY) as u64)
    }

    pub fn session(path: &Path) -> Option<Session> {
        let mut first = [0; 8];
        File::open(path).ok()?.read_exact_at(&mut first, 0).ok().map(|()| Session(u64::from_le_bytes(first)))
    }

    /// Kills whatever the keeper that last wrote the ledger left running, and returns its session.
    pub fn kill_orphans(path: &Path, boot: &str) -> Option<Session> {
        let ledger = fs::read(path).ok()?;
        let session = Self::session(path)?;
        let entries = ledger.strip_prefix(header(session, boot).as_slice())?.as_chunks::<ENTRY>().0;
        let entries = entries
            .iter()
            .map(|entry| u128::from_le_bytes(*entry))
            .map(|entry| (entry as u32, (entry >> 64) as u64));
        let marker = processes::marker(session, None);

        // All are frozen before any is killed, or a new child could slip out of the tree.
        let mut frozen = BTreeSet::new();
        loop {
            let all = Processes::read();
            let noted =
                entries.clone().filter(|(pid, uptime)| all.existed_at(*pid, *uptime)).map(|(pid, _)| pid);
            let marked = all
                .all()
                .filter(|pid| processes::marker_of(*pid).is_some_and(|found| found.starts_with(&marker)));
            let mut found = all.family(noted.chain(marked).collect::<BTreeSet<_>>());
            found.retain(|pid| *pid != std::process::id() && frozen.insert(*pid));
            if found.is_empty() {
                break;
            }
            found.into_iter().for_each(|pid| processes::signal(pid, Signal::STOP));
        }
        frozen.iter().for_each(|pid| processes::signal(*pid, Signal::KILL));
        let killed_at = Instant::now();
        while !frozen.is_empty() && killed_at.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(2));
            let all = Processes::read();
            frozen.retain(|pid| all.is_alive(*pid));
        }
        Some(session)
    }
}
