//! Task output on disk: one writer and any number of readers for each attempt, which share only the files.
//!
//! A log is a series of files, `RUN/SERIAL.N`, made at the first output. Each holds frames: a header
//! and the bytes of one read from the task. A frame that is not all there is not there yet.

mod frame;
mod mask;
mod reader;
mod writer;

use std::path::{Path, PathBuf};

use neap_spec::{RunId, Stream, Time};
use serde::{Deserialize, Serialize};

pub use reader::read;
pub use writer::{Rotation, Writer};

/// The rest of a longer line is dropped, and marked.
pub const LONGEST_LINE: usize = 256 << 10;
/// Of a tenant's `NEAP_LOG_DIR`, where a sparse file could keep a thread reading for days.
pub const COLLECTED_BYTES: u64 = 1 << 30;
pub const CUT_MARK: &str = " [neap: line cut at 256 KiB]";

/// Where one attempt's log is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log {
    directory: PathBuf,
    serial: u32,
}

impl Log {
    pub fn new(logs: &Path, run: RunId, serial: u32) -> Self {
        Self { directory: Self::directory(logs, run), serial }
    }

    /// It holds the logs of all of a run's attempts, and exists only if one of them wrote.
    pub fn directory(logs: &Path, run: RunId) -> PathBuf {
        logs.join(run.to_string())
    }

    /// A folder for what else is kept of the attempt.
    pub fn annex(&self) -> PathBuf {
        self.directory.join(format!("{}.annex", self.serial))
    }

    /// Those of the log itself, which has come as far as `end`, and of its annex.
    pub fn files(&self, end: Position) -> Vec<PathBuf> {
        let files = (0..=end.file).map(|number| self.file(number)).filter(|file| file.exists());
        let annexed = walkdir::WalkDir::new(self.annex())
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file());
        files.chain(annexed.map(walkdir::DirEntry::into_path)).collect()
    }

    /// Whether a file in its run's folder, or in a copy of that, is of this log or its annex.
    pub fn has(&self, name: &str) -> bool {
        name.split_once('.').is_some_and(|(serial, _)| serial.parse() == Ok(self.serial))
    }

    /// What is gone already does not matter.
    pub fn remove(&self) {
        let entries = std::fs::read_dir(&self.directory).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| self.has(&entry.file_name().to_string_lossy())) {
            _ = std::fs::remove_file(entry.path()).or_else(|_| std::fs::remove_dir_all(entry.path()));
        }
    }

    fn file(&self, number: u32) -> PathBuf {
        self.directory.join(format!("{}.{number}", self.serial))
    }
}

/// A place in a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    file: u32,
    offset: u64,
}

impl Position {
    /// A number that grows with the position, for clients to compare.
    pub fn ordinal(self) -> u64 {
        u64::from(self.file) << 32 | self.offset
    }
}

/// Bytes as the task wrote them, which need not be text or whole lines.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub stream: Stream,
    pub time: Time,
    pub bytes: Vec<u8>,
}
