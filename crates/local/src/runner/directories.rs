//! Tasks' directories. Making and removing one costs ten times a rename, so those left untouched are used again.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use neap_model::AttemptId;

use crate::Places;

pub const LOG_DIRECTORY: &str = "logs";
const PARTS: [&str; 2] = ["work", LOG_DIRECTORY];
const SPARE_PREFIX: &str = "spare-";
const MOST_SPARES: usize = 64;

pub struct Directories {
    places: Places,
    spares: Vec<Stamp>,
    /// How each directory in use looked as it was handed out.
    stamps: HashMap<AttemptId, Stamp>,
}

/// The mode and time of change of a task's directory and of its parts.
///
/// A new directory is dated to 1970, so that any change shows, however coarse the file system's clock is.
#[derive(PartialEq)]
struct Stamp([(u32, i64); 3]);

impl Stamp {
    fn of(directory: &Path) -> io::Result<Self> {
        let look = |path: &Path| fs::symlink_metadata(path).map(|found| (found.mode(), found.mtime()));
        Ok(Self([look(directory)?, look(&directory.join(PARTS[0]))?, look(&directory.join(PARTS[1]))?]))
    }
}

impl Directories {
    pub fn open(places: Places) -> io::Result<Self> {
        fs::create_dir_all(places.tasks())?;
        let directories = Self { places, spares: Vec::new(), stamps: HashMap::new() };
        (0..MOST_SPARES).for_each(|spare| _ = fs::remove_dir_all(directories.spare(spare)));
        Ok(directories)
    }

    fn spare(&self, number: usize) -> PathBuf {
        self.places.tasks().join(format!("{SPARE_PREFIX}{number}"))
    }

    /// An empty one, whatever an interrupted preparation left there, if `may_clear` agrees.
    pub fn create(&mut self, attempt: AttemptId, may_clear: impl Fn() -> io::Result<()>) -> io::Result<()> {
        let directory = self.places.task(attempt);
        let stamp = match self.spares.pop() {
            Some(stamp) if fs::rename(self.spare(self.spares.len()), &directory).is_ok() => stamp,
            _ => {
                if fs::create_dir(&directory).is_err() {
                    may_clear()?;
                    _ = fs::remove_dir_all(&directory);
                }
                let parts = PARTS.map(|part| directory.join(part));
                parts.iter().try_for_each(fs::create_dir_all)?;
                for folder in parts.iter().chain([&directory]) {
                    fs::File::open(folder)?.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1))?;
                }
                Stamp::of(&directory)?
            }
        };
        self.stamps.insert(attempt, stamp);
        Ok(())
    }

    /// Takes the directory away if the task left no trace in it, and says whether it did.
    pub fn recycle(&mut self, attempt: AttemptId) -> bool {
        let directory = self.places.task(attempt);
        let is_untouched = |stamp: &Stamp| Stamp::of(&directory).is_ok_and(|now| now == *stamp);
        let Some(stamp) = self.stamps.remove(&attempt).filter(is_untouched) else { return false };
        if self.spares.len() < MOST_SPARES && fs::rename(&directory, self.spare(self.spares.len())).is_ok() {
            self.spares.push(stamp);
        } else {
            _ = fs::remove_dir_all(directory);
        }
        true
    }

    pub fn forget(&mut self, attempt: AttemptId) {
        self.stamps.remove(&attempt);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deposed_leader_leaves_the_directory_of_the_next_ones_task_alone() {
        let home = tempfile::tempdir().unwrap();
        let (places, attempt) =
            (Places { home: home.path().into() }, AttemptId { run: neap_spec::RunId(1), serial: 1 });
        let [mut old, mut new] = [(); 2].map(|()| Directories::open(places.clone()).unwrap());
        let file = places.work(attempt).join("result");
        new.create(attempt, || Ok(())).unwrap();
        fs::write(&file, "").unwrap();
        assert!(old.create(attempt, || Err(io::Error::other("deposed"))).is_err() && file.exists());
        new.create(attempt, || Ok(())).unwrap();
        assert!(!file.exists());
    }
}
