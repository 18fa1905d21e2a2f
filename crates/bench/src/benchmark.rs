//! What a benchmark is, and what it is given to work with.

use std::path::PathBuf;

use anyhow::Result;

use crate::peers::Peer;
use crate::report::Row;

pub struct Benchmark {
    /// For `--only`.
    pub name: &'static str,
    /// Installed beforehand, as `measure` has no network.
    pub peers: &'static [Peer],
    pub measure: fn(&Setting) -> Result<Row>,
}

pub struct Setting {
    pub neap: PathBuf,
    pub tools: PathBuf,
    pub scratch: PathBuf,
    pub cores: usize,
    pub quick: bool,
}

impl Setting {
    /// How much work, or how many samples.
    pub fn scale<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    /// It stays until the whole run ends, so that no sample pays for clearing up after another.
    pub fn empty_directory(&self) -> Result<PathBuf> {
        Ok(tempfile::Builder::new().prefix("").tempdir_in(&self.scratch)?.keep())
    }

    /// Writes out what earlier samples left in the page cache, which the next one's syncs would wait for.
    pub fn settle_disk(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(std::fs::File::open(&self.scratch)?)?)
    }
}
