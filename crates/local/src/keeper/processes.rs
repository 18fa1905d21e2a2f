//! The machine's processes at one instant, as a tree. Reading it takes milliseconds, so it is kept off the usual path.

use std::collections::HashMap;
use std::ffi::OsStr;

use neap_model::{AttemptId, Session};
use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal};

/// In every task's environment. It tells whose a process is once its parents are gone.
pub const MARKER: &str = "NEAP_TASK";

pub fn marker(session: Session, attempt: Option<AttemptId>) -> String {
    format!("{:x}/{}", session.0, attempt.map(|attempt| attempt.to_string()).unwrap_or_default())
}

pub fn marker_of(pid: u32) -> Option<String> {
    Process::new(pid as i32).ok()?.environ().ok()?.remove(OsStr::new(MARKER))?.into_string().ok()
}

/// A process that has gone meanwhile is no error.
pub fn signal(pid: u32, signal: Signal) {
    Pid::from_raw(pid as i32).inspect(|pid| _ = rustix::process::kill_process(*pid, signal));
}

pub struct Processes {
    stats: HashMap<u32, Stat>,
    children: HashMap<u32, Vec<u32>>,
}

impl Processes {
    pub fn read() -> Self {
        let mut processes = Self { stats: HashMap::new(), children: HashMap::new() };
        for stat in procfs::process::all_processes()
            .into_iter()
            .flatten()
            .filter_map(|process| process.ok()?.stat().ok())
        {
            processes.children.entry(stat.ppid as u32).or_default().push(stat.pid as u32);
            processes.stats.insert(stat.pid as u32, stat);
        }
        processes
    }

    pub fn all(&self) -> impl Iterator<Item = u32> {
        self.stats.keys().copied()
    }

    pub fn children(&self, pid: u32) -> &[u32] {
        self.children.get(&pid).map_or(&[], Vec::as_slice)
    }

    /// Those of `roots` that exist, and all of their descendants. A parent comes before its children.
    pub fn family(&self, roots: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let mut family: Vec<_> = roots.into_iter().filter(|root| self.stats.contains_key(root)).collect();
        let mut next = 0;
        // The bound holds even if pids were reused while the table was read, and seem to form a loop.
        while let Some(pid) = family.get(next).copied().filter(|_| next < self.stats.len()) {
            family.extend(self.children(pid));
            next += 1;
        }
        family
    }

    pub fn session(&self, pid: u32) -> Option<u32> {
        self.stats.get(&pid).map(|stat| stat.session as u32)
    }

    /// Whether the process with this pid had started by `uptime`, and so is not a later one that reuses it.
    pub fn existed_at(&self, pid: u32, uptime: u64) -> bool {
        self.stats
            .get(&pid)
            .is_some_and(|stat| stat.starttime <= uptime / (1_000_000_000 / procfs::ticks_per_second()))
    }

    /// A zombie holds nothing, unless only its first thread has ended.
    pub fn is_alive(&self, pid: u32) -> bool {
        self.stats.get(&pid).is_some_and(|stat| stat.state != 'Z' || stat.num_threads > 1)
    }

    /// Whether they hold more than `limit` bytes that the kernel could not simply drop.
    pub fn hold_more_than(&self, family: &[u32], limit: u64) -> bool {
        let resident = |pid: &u32| self.stats.get(pid).map_or(0, |stat| stat.rss * procfs::page_size());
        // Resident sizes count shared pages many times over; the exact figure costs a walk of the page tables.
        let exact = |pid: &u32| {
            let rollup = Process::new(*pid as i32).ok()?.smaps_rollup().ok()?;
            let sizes = &rollup.memory_map_rollup.0.first()?.extension.map;
            Some(sizes.get("Pss_Anon")? + sizes.get("Pss_Shmem")?)
        };
        family.iter().map(resident).sum::<u64>() > limit
            && family.iter().map(|pid| exact(pid).unwrap_or_else(|| resident(pid))).sum::<u64>() > limit
    }
}
