//! The facts about this machine that a reader of the figures needs.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::timing::{median_of, timed};

const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn ensure_on_disk(directory: &Path) -> Result<()> {
    ensure!(
        !matches!(rustix::fs::statfs(directory)?.f_type as u32, TMPFS_MAGIC | RAMFS_MAGIC),
        "{} is in memory, where durability costs nothing; give --scratch a directory on a disk",
        directory.display()
    );
    Ok(())
}

pub fn describe(scratch: &Path) -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let system = rustix::system::uname();
    let model = model.map_or_else(|| system.machine().to_string_lossy(), |(_, name)| name.trim().into());
    let mut file = tempfile::tempfile_in(scratch)?;
    let sync = median_of(101, || {
        timed(|| {
            file.write_all(&[1; 4096])?;
            Ok(file.sync_all()?)
        })
    })?;
    Ok(format!(
        "Machine: {} cores of {model}, Linux {}; appending 4 KiB with fsync takes {:.2} ms.",
        cores(),
        system.release().to_string_lossy(),
        sync.as_secs_f64() * 1e3
    ))
}
