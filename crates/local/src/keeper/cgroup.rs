//! Memory limits by cgroup, v2 or v1, nested under the keeper's own, where that can be written.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use neap_model::{AttemptId, Session};
use neap_spec::Memory;
use procfs::process::Process;
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

/// Under v2 a cgroup with limited children may hold no processes, so Neap's own move down into this one.
const OWN_LEAF: &str = "neap";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroup {
    path: PathBuf,
    is_v2: bool,
}

fn own() -> Option<Cgroup> {
    of(&Process::myself().ok()?)
}

/// The memory cgroup that a process is in.
fn of(process: &Process) -> Option<Cgroup> {
    let groups = process.cgroups().ok()?.0;
    let v1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
    let group = v1.or_else(|| groups.iter().find(|group| group.hierarchy == 0))?;
    Process::myself().ok()?.mountinfo().ok()?.into_iter().find_map(|mount| {
        let is_wanted = if v1.is_some() {
            mount.super_options.contains_key("memory")
        } else {
            mount.fs_type == "cgroup2"
        };
        let path = mount.mount_point.join(Path::new(&group.pathname).strip_prefix(&mount.root).ok()?);
        (is_wanted && path.join("cgroup.procs").exists()).then_some(Cgroup { path, is_v2: v1.is_none() })
    })
}

/// The tightest limit on this process's cgroup and those above it.
pub(crate) fn own_memory_limit() -> Option<u64> {
    let own = own()?;
    let limit = |group: &Path| fs::read_to_string(group.join(own.limit_file())).ok()?.trim().parse().ok();
    own.path.ancestors().filter_map(limit).min()
}

impl Cgroup {
    /// The cgroup to make tasks' cgroups in, if there is one.
    pub fn parent() -> Option<Self> {
        let mut parent = own()?;
        if parent.is_v2 && parent.path.ends_with(OWN_LEAF) {
            parent.path.pop();
        }
        rustix::fs::access(&parent.path, rustix::fs::Access::WRITE_OK).ok()?;
        if parent.is_v2 && parent.write("cgroup.subtree_control", "+memory").is_err() {
            parent.vacate()?;
            parent.write("cgroup.subtree_control", "+memory").ok()?;
        }
        Some(parent)
    }

    /// That which the keeper has made for the task with this process.
    pub fn of_task(pid: u32) -> Option<Self> {
        of(&Process::new(pid as i32).ok()?).filter(|group| own().is_none_or(|own| own.path != group.path))
    }

    /// Moves the server and the keeper down, but only out of a cgroup that they have to themselves.
    fn vacate(&self) -> Option<()> {
        let ours = [std::process::id(), std::os::unix::process::parent_id()].map(|pid| pid.to_string());
        let members = self.read("cgroup.procs");
        if !self.read("cgroup.controllers").contains("memory")
            || !members.lines().all(|pid| ours.iter().any(|our| our == pid))
        {
            return None;
        }
        let leaf = Self { path: self.path.join(OWN_LEAF), is_v2: true };
        fs::create_dir_all(&leaf.path).ok()?;
        members.lines().try_for_each(|pid| leaf.write("cgroup.procs", pid).ok())
    }

    pub fn create(&self, session: Session, attempt: AttemptId, limit: Memory) -> io::Result<Self> {
        let group = Self { path: self.path.join(format!("{}{attempt}", prefix(session))), is_v2: self.is_v2 };
        fs::create_dir(&group.path)?;
        group.write(self.limit_file(), limit.0).inspect_err(|_| group.remove())?;
        // Swap would let a task pass its limit. The files are absent where swap is not accounted.
        if self.is_v2 {
            _ = group.write("memory.swap.max", 0);
            _ = group.write("memory.oom.group", 1);
        } else {
            _ = group.write("memory.memsw.limit_in_bytes", limit.0);
        }
        Ok(group)
    }

    /// A process joins by writing `0` here. Under v1, moving one thread avoids a lock that takes milliseconds.
    pub fn entrance(&self) -> io::Result<OwnedFd> {
        Ok(File::options()
            .write(true)
            .open(self.path.join(if self.is_v2 { "cgroup.procs" } else { "tasks" }))?
            .into())
    }

    /// Readable once it runs out of memory. Only v1 needs it, which kills one process and leaves the rest.
    pub fn alarm(&self) -> Option<OwnedFd> {
        let control = File::open(self.path.join("memory.oom_control")).ok()?;
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        self.write("cgroup.event_control", format!("{} {}", alarm.as_raw_fd(), control.as_raw_fd())).ok()?;
        Some(alarm)
    }

    /// The alarm also rings when a cgroup above this one runs out.
    pub fn has_reached_limit(&self) -> bool {
        ["memory.failcnt", "memory.memsw.failcnt"]
            .iter()
            .any(|file| !matches!(self.read(file).trim(), "" | "0"))
            || self.read("memory.max_usage_in_bytes") == self.read(self.limit_file())
    }

    pub fn has_killed(&self) -> bool {
        let events = self.read(if self.is_v2 { "memory.events" } else { "memory.oom_control" });
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    pub fn remove(&self) {
        _ = fs::remove_dir(&self.path);
    }

    /// Removes the children that a dead keeper left.
    pub fn remove_children(&self, session: Session) {
        let children = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let left = children.filter(|child| child.file_name().to_string_lossy().starts_with(&prefix(session)));
        left.for_each(|child| _ = fs::remove_dir(child.path()));
    }

    fn limit_file(&self) -> &'static str {
        if self.is_v2 { "memory.max" } else { "memory.limit_in_bytes" }
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path.join(file)).unwrap_or_default()
    }

    fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        fs::write(self.path.join(file), value.to_string())
    }
}

fn prefix(session: Session) -> String {
    format!("neap-{:x}-", session.0)
}
