//! The folder that an archive is unpacked into. Nothing is written outside it, through a link, or past a limit.
//!
//! Nobody else can write to it meanwhile, so a path stays what it was seen to be.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use neap_spec::{Memory, limits};

/// What a small file or a folder takes on disk.
const BLOCK: u64 = 4096;

pub struct Tree<'a> {
    top: &'a Path,
    most_bytes: u64,
    bytes: u64,
    entries: u64,
}

pub struct Attributes {
    pub length: u64,
    pub mode: u32,
    pub modified: Option<SystemTime>,
}

impl<'a> Tree<'a> {
    pub fn new(top: &'a Path, archive_bytes: u64) -> Self {
        let most_bytes = archive_bytes.saturating_mul(limits::UNPACKED_RATIO);
        let most_bytes = most_bytes.clamp(limits::UNPACKED_BYTES_OF_ANY, limits::UNPACKED_BYTES);
        Self { top, most_bytes, bytes: 0, entries: 0 }
    }

    pub fn bytes_on_disk(&self) -> u64 {
        self.bytes + self.entries * BLOCK
    }

    /// Comes before the work that it is for.
    pub fn charge(&mut self, bytes: u64) -> Result<()> {
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(bytes));
        ensure!(
            self.entries <= limits::ARCHIVE_ENTRIES,
            "it has more than {} entries",
            limits::ARCHIVE_ENTRIES
        );
        ensure!(
            self.bytes <= self.most_bytes,
            "it unpacks to more than {}, the most for an archive of its size",
            Memory(self.most_bytes).rounded()
        );
        Ok(())
    }

    /// Where an entry goes. The folders above it are made.
    fn place(&mut self, name: &Path) -> Result<PathBuf> {
        let mut path = self.top.to_owned();
        for (depth, part) in name.components().filter(|part| *part != Component::CurDir).enumerate() {
            let Component::Normal(part) = part else { bail!("it leads out of the archive") };
            ensure!(depth < limits::ARCHIVE_DEPTH, "it is more than {} folders deep", limits::ARCHIVE_DEPTH);
            self.make_folder(&path)?;
            path.push(part);
        }
        Ok(path)
    }

    fn make_folder(&mut self, path: &Path) -> Result<()> {
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => Ok(()),
            Ok(_) => bail!("it lies behind a link or a file"),
            Err(_) => self.charge(0).and_then(|()| Ok(fs::create_dir(path)?)),
        }
    }

    /// Of two entries of one name the later wins, as with `tar`.
    fn vacate(&mut self, name: &Path, bytes: u64) -> Result<PathBuf> {
        self.charge(bytes)?;
        let path = self.place(name)?;
        if let Ok(found) = path.symlink_metadata() {
            ensure!(!found.is_dir(), "it is both a folder and a file");
            fs::remove_file(&path)?;
        }
        Ok(path)
    }

    pub fn add_folder(&mut self, name: &Path) -> Result<()> {
        let path = self.place(name)?;
        if path.symlink_metadata().is_ok() {
            self.charge(0)?;
        }
        self.make_folder(&path)
    }

    /// Of its mode it keeps only whether it can be executed.
    pub fn add_file(&mut self, name: &Path, attributes: Attributes, mut content: impl Read) -> Result<()> {
        let Attributes { length, mode, modified } = attributes;
        let mode = if mode & 0o100 == 0 { 0o644 } else { 0o755 };
        let mut file =
            File::options().write(true).create_new(true).mode(mode).open(self.vacate(name, length)?)?;
        let copied = io::copy(&mut content.by_ref().take(length), &mut file)?;
        // Its checksum is compared at its end.
        ensure!(copied == length && content.read(&mut [0])? == 0, "it is not as long as the archive says");
        // Python keeps its compiled files only for sources that are as old as they were.
        modified.inspect(|time| _ = file.set_modified(*time));
        Ok(())
    }

    /// It may point anywhere, since Neap never follows it.
    pub fn add_link(&mut self, name: &Path, target: &Path) -> Result<()> {
        Ok(symlink(target, self.vacate(name, 0)?)?)
    }

    /// It counts in full, since each task gets a copy.
    pub fn add_hard_link(&mut self, name: &Path, original: &Path) -> Result<()> {
        let original = self.place(original)?;
        let Some(found) = original.symlink_metadata().ok().filter(|found| !found.is_dir()) else {
            bail!("it is a hard link to something that is no file of the archive");
        };
        if self.place(name)? == original {
            return self.charge(0);
        }
        Ok(fs::hard_link(original, self.vacate(name, found.len())?)?)
    }
}
