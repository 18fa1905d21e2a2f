//! Bounds the files in an instance's `NEAP_LOG_DIR`, which it may write for months. These calls block.
//!
//! The oldest bytes become holes. So a writer keeps its file and its place in it, however it has opened that.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use neap_model::Account;
use rustix::fs::{FallocateFlags, Mode, OFlags};
use walkdir::{DirEntry, WalkDir};

use crate::accounts::act_as;

const MOST_FILES: usize = 1000;
const BLOCK: u64 = 4096;

fn files(directory: &Path) -> impl Iterator<Item = DirEntry> {
    WalkDir::new(directory)
        .follow_root_links(false)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file())
}

fn open(entry: &DirEntry) -> io::Result<File> {
    crate::runner::open(entry.path(), OFlags::RDWR, Mode::empty())
}

/// Returns whether there are any files.
fn trim(directory: &Path, most: u64) -> bool {
    let mut found: Vec<_> =
        files(directory).filter_map(|entry| Some((entry.metadata().ok()?, entry))).collect();
    found.sort_by_key(|(file, _)| std::cmp::Reverse(file.modified().ok()));
    found.drain(MOST_FILES.min(found.len())..).for_each(|(_, entry)| _ = std::fs::remove_file(entry.path()));
    let mut left = most;
    for (file, entry) in &found {
        let (size, kept) = (file.blocks() * 512, left);
        left = left.saturating_sub(size);
        let hole = if kept == 0 {
            file.len().next_multiple_of(BLOCK)
        } else {
            file.len().saturating_sub(kept) / BLOCK * BLOCK
        };
        if size > kept && hole > 0 {
            _ = open(entry).map(|file| {
                rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, hole)
            });
        }
    }
    !found.is_empty()
}

/// Keeps the latest `most` bytes, for as long as it is polled.
pub async fn keep_trimming(directory: &Path, account: Option<&Account>, most: u64) {
    let mut pause = Duration::from_secs(1);
    loop {
        tokio::time::sleep(pause).await;
        let (directory, account) = (directory.to_owned(), account.cloned());
        let trimmed = tokio::task::spawn_blocking(move || {
            act_as(account.as_ref(), || io::Result::Ok(trim(&directory, most)))
        })
        .await;
        pause = Duration::from_secs(if matches!(trimmed, Ok(Ok(true))) { 1 } else { 10 });
    }
}

/// Once nothing writes them any more, moves what is left of each file to its start.
pub fn close_holes(directory: &Path, most: u64) {
    let close = |mut file: File| {
        let start = rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(0))
            .or_else(|_| file.seek(SeekFrom::End(0)))?;
        let (mut rest, mut buffer, mut length) = ((&file).take(most + BLOCK), vec![0; 64 << 10], 0);
        while start > 0
            && let read @ 1.. = rest.read(&mut buffer)?
        {
            file.write_all_at(&buffer[..read], length)?;
            length += read as u64;
        }
        if start > 0 { file.set_len(length) } else { Ok(()) }
    };
    trim(directory, most);
    files(directory).for_each(|entry| _ = open(&entry).and_then(close));
}
