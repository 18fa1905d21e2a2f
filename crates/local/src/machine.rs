//! What the command line asks of this machine.

use std::time::Duration;

use anyhow::{Result, ensure};
use neap_spec::{Cpu, Memory, Resources};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::keeper::cgroup;

/// Of this machine, or of the container that Neap is in.
pub fn machine_size() -> Resources {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let system = rustix::system::sysinfo();
    let installed = system.totalram * u64::from(system.mem_unit);
    let memory = cgroup::own_memory_limit().map_or(installed, |limit| limit.min(installed));
    Resources::new(Cpu::cores(cores as u64), Memory::mib(memory >> 20))
}

/// Waits for a process that is not a child of this one.
pub fn wait_for_exit(pid: u32, patience: Duration) -> Result<()> {
    if let Some(process) = Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok())
    {
        let ended = poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience.try_into()?))?;
        ensure!(ended > 0, "process {pid} has not ended after {} seconds", patience.as_secs());
    }
    Ok(())
}
