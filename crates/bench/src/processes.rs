//! Reads from `/proc` what running processes use.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};

/// The counters of some processes at one moment.
#[derive(Default)]
pub struct Snapshot {
    ticks: u64,
    resident_kib: u64,
    private_kib: u64,
    switches_by_thread: BTreeMap<PathBuf, u64>,
}

pub struct Usage {
    pub cpu: Duration,
    /// These show wake-ups that are too short to be charged a tick.
    pub context_switches: u64,
    pub resident_mib: f64,
    /// Of that, what is not pages of files.
    pub private_mib: f64,
}

impl Snapshot {
    pub fn take(pids: &[u32]) -> Result<Self> {
        let mut snapshot = Self::default();
        for pid in pids {
            let process = PathBuf::from(format!("/proc/{pid}"));
            snapshot.ticks += cpu_ticks(&process)?;
            snapshot.resident_kib += status_number(&process, "VmRSS:").context("the process has ended")?;
            snapshot.private_kib += status_number(&process, "RssAnon:").unwrap_or(0);
            for thread in fs::read_dir(process.join("task"))? {
                let thread = thread?.path();
                let kinds = ["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"];
                // A thread may have ended since it was listed.
                if let Some(switches) = kinds.iter().map(|kind| status_number(&thread, kind)).sum() {
                    snapshot.switches_by_thread.insert(thread, switches);
                }
            }
        }
        Ok(snapshot)
    }

    pub fn since(&self, earlier: &Self) -> Usage {
        let (now, before) = (&self.switches_by_thread, &earlier.switches_by_thread);
        let of_living: u64 = now.iter().map(|(thread, count)| count - before.get(thread).unwrap_or(&0)).sum();
        // A thread that has ended took its count with it, but it woke at least once.
        let of_ended = before.keys().filter(|thread| !now.contains_key(*thread)).count() as u64;
        let tick = Duration::from_secs(1) / rustix::param::clock_ticks_per_second() as u32;
        Usage {
            cpu: tick * (self.ticks - earlier.ticks) as u32,
            context_switches: of_living + of_ended,
            resident_mib: self.resident_kib as f64 / 1024.0,
            private_mib: self.private_kib as f64 / 1024.0,
        }
    }
}

/// It and its descendants, parents first.
pub fn family(top: u32) -> Result<Vec<u32>> {
    let mut children = BTreeMap::<u64, Vec<u32>>::new();
    for entry in fs::read_dir("/proc")?.flatten() {
        if let Some((pid, parent)) =
            entry.file_name().to_string_lossy().parse().ok().zip(status_number(&entry.path(), "PPid:"))
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut family, mut next) = (vec![top], 0);
    while let Some(&pid) = family.get(next) {
        family.extend(children.remove(&pid.into()).unwrap_or_default());
        next += 1;
    }
    Ok(family)
}

/// Each page counts by its share among the processes that have it.
pub fn proportional_kib(pid: u32) -> Result<u64> {
    number_in(Path::new(&format!("/proc/{pid}/smaps_rollup")), "Pss:").context("the process has ended")
}

pub fn kill(pid: u32) -> Result<()> {
    Ok(rustix::process::kill_process(Pid::from_raw(pid.try_into()?).context("no such pid")?, Signal::KILL)?)
}

pub fn child_with_argument(parent: u32, argument: &str) -> Result<u32> {
    find(argument, |process| status_number(process, "PPid:") == Some(parent.into()))
}

/// The harness has a process namespace of its own, so this is one that it has started.
pub fn with_argument(argument: &str) -> Result<u32> {
    find(argument, |_| true)
}

fn find(argument: &str, is_wanted: impl Fn(&Path) -> bool) -> Result<u32> {
    let has_argument = |process: &Path| {
        fs::read_to_string(process.join("cmdline"))
            .is_ok_and(|line| line.split('\0').any(|word| word == argument))
    };
    fs::read_dir("/proc")?
        .flatten()
        .filter(|entry| is_wanted(&entry.path()) && has_argument(&entry.path()))
        .find_map(|entry| entry.file_name().to_str()?.parse().ok())
        .with_context(|| format!("there is no such process with the argument `{argument}`"))
}

/// In user and kernel mode, of all threads.
fn cpu_ticks(process: &Path) -> Result<u64> {
    let stat = fs::read_to_string(process.join("stat"))?;
    // The name may hold spaces. `utime` and `stime` are the 12th and 13th fields after it.
    let (_, fields) = stat.rsplit_once(')').context("no name in `stat`")?;
    fields.split_whitespace().skip(11).take(2).map(|ticks| Ok(ticks.parse::<u64>()?)).sum()
}

fn status_number(process: &Path, label: &str) -> Option<u64> {
    number_in(&process.join("status"), label)
}

fn number_in(file: &Path, label: &str) -> Option<u64> {
    fs::read_to_string(file)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}
