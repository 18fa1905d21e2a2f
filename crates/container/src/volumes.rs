//! The folders of this machine that a container gets. Neap chooses each; no manifest names one.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use neap_spec::{Memory, QueuePath};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
const LONGEST_FOLDER: usize = 200;

/// A volume with a `size`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Scratch {
    pub folder: PathBuf,
    pub target: String,
    pub size: Memory,
}

impl Scratch {
    /// It blocks.
    pub fn is_overfilled(&self) -> bool {
        let entries = WalkDir::new(&self.folder).min_depth(1).into_iter().flatten();
        entries.filter_map(|entry| Some(entry.metadata().ok()?.blocks() * 512)).sum::<u64>() > self.size.0
    }
}

/// The name of the folder with a tenant's claims.
pub fn folder_of(tenant: &QueuePath) -> String {
    let escaped = utf8_percent_encode(tenant.as_str(), ESCAPED).to_string();
    if escaped.len() > LONGEST_FOLDER { format!("+{}", neap_blobs::digest_of(escaped)) } else { escaped }
}

/// If it is missing. It must lie in the home, which other accounts cannot enter.
pub fn make(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o777))?;
    keep_removable(folder);
    Ok(())
}

/// For a task's own directory, with its files laid. It blocks.
pub fn open_work(work: &Path) -> io::Result<()> {
    let entries = WalkDir::new(work).min_depth(1).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_dir()).for_each(|folder| keep_removable(folder.path()));
    make(work).and_then(|()| open_to_all(work))
}

/// Lets whoever an image runs as change all that is beneath a folder, which nobody else can reach. It blocks.
pub fn open_to_all(top: &Path) -> io::Result<()> {
    for entry in WalkDir::new(top).min_depth(1) {
        let entry = entry?;
        if !entry.path_is_symlink() {
            let is_executable = entry.metadata()?.mode() & 0o100 != 0;
            fs::set_permissions(
                entry.path(),
                Permissions::from_mode(if is_executable { 0o777 } else { 0o666 }),
            )?;
        }
    }
    Ok(())
}

/// What a container's root makes in it must be the server's to remove. This default ACL sets the umask aside.
fn keep_removable(folder: &Path) {
    if !rustix::process::geteuid().is_root() {
        let entry = |whom: u16| [&whom.to_le_bytes()[..], &7_u16.to_le_bytes(), &[0xff; 4]].concat();
        let (version, owner, group, others) = (2_u32, 0x01, 0x04, 0x20);
        let list = [version.to_le_bytes().into(), entry(owner), entry(group), entry(others)].concat();
        _ = rustix::fs::setxattr(folder, "system.posix_acl_default", &list, rustix::fs::XattrFlags::empty());
    }
}
