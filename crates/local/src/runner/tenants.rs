//! Where tasks of other accounts work, and what they start with. They cannot enter the home, so it is elsewhere.
//!
//! Anybody can pass through the top and nobody can list it. Each task's directory is its account's alone,
//! and is never used again.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use neap_model::{Account, AttemptId};

use super::directories::LOG_DIRECTORY;
use crate::Places;
use crate::accounts::act_as;
use crate::environment::{Environment, USUAL_PATH};
use crate::places::remove_untrusted;

const TEMPORARY: &str = "tmp";
const PARTS: [&str; 3] = [LOG_DIRECTORY, TEMPORARY, "work"];

/// Nothing of the server's but its language and time zone.
pub fn environment(account: &Account, task: &Path, servers: &Environment) -> Environment {
    let temporary = task.join(TEMPORARY).display().to_string();
    let ours = [
        ("PATH", USUAL_PATH),
        ("HOME", account.home.as_ref().unwrap_or(&temporary)),
        ("USER", &account.name),
        ("LOGNAME", &account.name),
        ("TMPDIR", &temporary),
        ("PYTHONUNBUFFERED", "1"),
    ];
    let locale = ["LANG", "TZ"].into_iter().filter_map(|name| Some((name, servers.get(name)?.as_str())));
    ours.into_iter().chain(locale).map(|(name, value)| (name.into(), value.into())).collect()
}

/// Makes the folders that all accounts pass through.
pub fn create_passages(outside: &Places) -> Result<()> {
    make_passage(&outside.home)?;
    let top = fs::symlink_metadata(&outside.home)?;
    ensure!(
        top.is_dir() && top.uid() == rustix::process::geteuid().as_raw() && top.mode() & 0o022 == 0,
        "the server's `tenant_directory` must be a directory that only the server can write to"
    );
    Ok([outside.tasks(), outside.spark()].iter().try_for_each(|folder| make_passage(folder))?)
}

/// Its path, with nothing there, and a link to it where the home would have it.
fn clear_directory(attempt: AttemptId, outside: &Places, home: &Places) -> Result<PathBuf> {
    create_passages(outside)?;
    let directory = outside.task(attempt);
    home.remove_task(attempt)?;
    if directory.exists() {
        remove_untrusted(&directory)?;
    }
    symlink(&directory, home.task(attempt))?;
    Ok(directory)
}

/// The engine mounts its parts with root's rights, so the account must not be able to put a link in their place.
pub fn create_directory_to_mount(
    attempt: AttemptId,
    account: &Account,
    outside: &Places,
    home: &Places,
) -> Result<()> {
    let directory = clear_directory(attempt, outside, home)?;
    DirBuilder::new().mode(0o700).create(&directory)?;
    for part in PARTS.map(|part| directory.join(part)) {
        DirBuilder::new().mode(0o700).create(&part)?;
        chown(part, Some(account.uid), Some(account.gid))?;
    }
    // The account opens it, to sync its outputs.
    Ok(fs::set_permissions(directory, Permissions::from_mode(0o755))?)
}

pub fn create_directory(
    attempt: AttemptId,
    account: &Account,
    outside: &Places,
    home: &Places,
) -> Result<()> {
    let directory = clear_directory(attempt, outside, home)?;
    DirBuilder::new().mode(0o700).create(&directory)?;
    chown(&directory, Some(account.uid), Some(account.gid))?;
    act_as(Some(account), || PARTS.iter().try_for_each(|part| fs::create_dir(directory.join(part))))
        .with_context(|| format!("`{}` cannot use the server's `tenant_directory`", account.name))
}

/// Makes what is missing of a path, whatever the umask, such that anybody can pass.
pub fn make_passage(folder: &Path) -> io::Result<()> {
    static MAKING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    // Another task must not find a folder between its making and its mode.
    let _turn = MAKING.lock();
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    missing.into_iter().rev().try_for_each(|folder| {
        DirBuilder::new().recursive(true).mode(0o711).create(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o711))
    })
}

/// Takes the directory away if the task left nothing in it. `rmdir` follows no link and removes no content.
pub fn remove_if_empty(attempt: AttemptId, outside: &Places, home: &Places) {
    let directory = outside.task(attempt);
    PARTS.iter().for_each(|part| _ = fs::remove_dir(directory.join(part)));
    _ = fs::remove_dir(directory).and_then(|()| fs::remove_file(home.task(attempt)));
}
