//! Unpacked archives, by content. Tasks get copies, so none can change what the next one gets.
//!
//! An entry is a folder that is renamed into place, and is locked while it is read. It is never synced: its name
//! has the machine's boot in it, so what a power cut may have damaged is not used again.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use neap_spec::{Digest, limits};

use crate::archive::unpack;

const TREE: &str = "tree";
/// The file with the room that an entry takes.
const BYTES: &str = "bytes";
const LOCK: &str = "lock";
const UNFINISHED: &str = "unfinished";
const KEPT_UNUSED: Duration = Duration::from_secs(7 * 86_400);

pub struct Cache {
    directory: PathBuf,
    boot: String,
    most_bytes: u64,
}

/// It stays in the cache for as long as this lives.
pub struct Unpacked {
    pub folder: PathBuf,
    _lock: File,
}

impl Cache {
    pub fn new(directory: PathBuf) -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self { directory, boot: boot.trim().into(), most_bytes: limits::UNPACKED_CACHE_BYTES }
    }

    /// `archive` is the file of that digest. It blocks.
    pub fn unpacked(&self, digest: &Digest, archive: &Path) -> Result<Unpacked> {
        let entry = self.directory.join(format!("{digest}.{}", self.boot));
        if let Some(unpacked) = hold(&entry) {
            return Ok(unpacked);
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        // The copies of a step wait for one of them to unpack it. There are 16 locks, so none need ever be removed.
        let stripe = self.directory.join(&digest.as_str()[..1]);
        let turn = File::create(stripe.with_extension(LOCK))?;
        turn.lock()?;
        if let Some(unpacked) = hold(&entry) {
            return Ok(unpacked);
        }
        let unfinished = stripe.with_extension(UNFINISHED);
        _ = fs::remove_dir_all(&unfinished);
        fs::create_dir_all(unfinished.join(TREE))?;
        let fill =
            || Ok(fs::write(unfinished.join(BYTES), unpack(archive, &unfinished.join(TREE))?.to_string())?);
        fill().inspect_err(|_: &anyhow::Error| _ = fs::remove_dir_all(&unfinished))?;
        let lock = File::open(&unfinished)?;
        lock.lock_shared()?;
        _ = fs::remove_dir_all(&entry);
        fs::rename(unfinished, &entry)?;
        drop(turn);
        self.trim();
        Ok(Unpacked { folder: entry.join(TREE), _lock: lock })
    }

    /// Removes what has long been unused, and the least recently used until the rest fits. It blocks.
    pub fn trim(&self) {
        let found = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let mut entries: Vec<_> =
            found.filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()))).collect();
        entries.sort_unstable();
        let mut kept = 0;
        for (used, entry) in entries.into_iter().rev() {
            match entry.extension().and_then(|ending| ending.to_str()) {
                Some(LOCK) => {}
                Some(UNFINISHED) => _ = remove_unless_locked(&entry, &entry.with_extension(LOCK)),
                boot => {
                    let bytes =
                        fs::read_to_string(entry.join(BYTES)).ok().and_then(|bytes| bytes.parse().ok());
                    let is_fresh = boot == Some(&self.boot) && used + KEPT_UNUSED > SystemTime::now();
                    match bytes.filter(|bytes: &u64| is_fresh && kept + bytes <= self.most_bytes) {
                        Some(bytes) => kept += bytes,
                        None => _ = remove_unless_locked(&entry, &entry),
                    }
                }
            }
        }
    }
}

fn hold(entry: &Path) -> Option<Unpacked> {
    let lock = File::open(entry).ok()?;
    lock.lock_shared().ok()?;
    // It may have been removed while this waited, or have been left half removed.
    let is_whole = entry.join(BYTES).exists() && entry.metadata().ok()?.ino() == lock.metadata().ok()?.ino();
    is_whole.then(|| {
        _ = lock.set_modified(SystemTime::now());
        Unpacked { folder: entry.join(TREE), _lock: lock }
    })
}

fn remove_unless_locked(entry: &Path, lock: &Path) -> io::Result<()> {
    let lock = File::open(lock)?;
    lock.try_lock()?;
    _ = fs::remove_file(entry.join(BYTES));
    fs::remove_dir_all(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_is_in_use_or_recent_and_fits() {
        let top = tempfile::tempdir().unwrap();
        let mut cache = Cache { most_bytes: 10_000, ..Cache::new(top.path().join("cache")) };
        let get = |cache: &Cache, name: &str, age_in_days: u64| {
            let (archive, mut header) = (top.path().join(name), tar::Header::new_gnu());
            header.set_size(0);
            let mut tar = tar::Builder::new(File::create(&archive).unwrap());
            tar.append_data(&mut header, name, io::empty()).and_then(|()| tar.finish()).unwrap();
            let unpacked = cache.unpacked(&neap_blobs::digest_of(name), &archive).unwrap();
            unpacked
                ._lock
                .set_modified(SystemTime::now() - Duration::from_secs(age_in_days * 86_400))
                .unwrap();
            assert!(unpacked.folder.join(name).exists());
            unpacked
        };
        let in_use = get(&cache, "in-use", 30);
        let expired = get(&cache, "expired", 8).folder;
        let oldest = get(&cache, "oldest", 3).folder;
        assert!(!expired.exists());
        let newer = [get(&cache, "newer", 2).folder, get(&cache, "newest", 1).folder];
        assert!(!oldest.exists() && in_use.folder.exists() && newer.iter().all(|folder| folder.exists()));

        let again = cache.unpacked(&neap_blobs::digest_of("newer"), &top.path().join("gone")).unwrap().folder;
        assert_eq!(again, newer[0]);
        cache.boot = "another".into();
        cache.trim();
        assert!(!again.exists());
    }
}
