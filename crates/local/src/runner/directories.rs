//! Tasks' directories. Making and removing one costs ten times a rename, so those left empty are used again.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use neap_model::AttemptId;

use crate::Places;

pub const LOG_DIRECTORY: &str = "logs";
const PARTS: [&str; 2] = ["work", LOG_DIRECTORY];
const MOST_SPARES: usize = 64;

pub struct Directories {
    places: Places,
    spares: usize,
    /// What a new directory's mode is. One that a task has changed is not used again.
    mode: u32,
}

pub fn is_empty(directory: &Path) -> bool {
    fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_none())
}

impl Directories {
    pub fn open(places: Places) -> io::Result<Self> {
        let spares = places.tasks().join("spare");
        _ = fs::remove_dir_all(&spares);
        fs::create_dir_all(&spares)?;
        Ok(Self { mode: fs::metadata(spares)?.mode(), places, spares: 0 })
    }

    fn spare(&self, number: usize) -> PathBuf {
        self.places.tasks().join(format!("spare/{number}"))
    }

    /// An empty one, whatever an interrupted preparation left there.
    pub fn create(&mut self, attempt: AttemptId) -> io::Result<()> {
        let directory = self.places.task(attempt);
        if let Some(spare) = self.spares.checked_sub(1) {
            self.spares = spare;
            if fs::rename(self.spare(spare), &directory).is_ok() {
                return Ok(());
            }
        }
        _ = fs::remove_dir_all(&directory);
        PARTS.iter().try_for_each(|part| fs::create_dir_all(directory.join(part)))
    }

    /// Takes the directory away if the task left no trace in it.
    pub fn recycle(&mut self, attempt: AttemptId) {
        let directory = self.places.task(attempt);
        let is_as_new = |part: &&str| {
            let part = directory.join(part);
            fs::symlink_metadata(&part).is_ok_and(|found| found.mode() == self.mode) && is_empty(&part)
        };
        if !PARTS.iter().all(is_as_new)
            || !fs::read_dir(&directory).is_ok_and(|entries| entries.count() == PARTS.len())
        {
            return;
        }
        if self.spares < MOST_SPARES && fs::rename(&directory, self.spare(self.spares)).is_ok() {
            self.spares += 1;
        } else {
            _ = fs::remove_dir_all(directory);
        }
    }
}
