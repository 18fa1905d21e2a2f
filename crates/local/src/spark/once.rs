//! Folders that are made once and then shared, and the programs that make them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::environment::Environment;

/// A folder's name, by all that its content depends on.
pub fn named(directory: &Path, kind: &str, inputs: impl std::fmt::Debug) -> PathBuf {
    directory.join(format!("{kind}-{}", &neap_blobs::digest_of(format!("{inputs:?}")).as_str()[..16]))
}

/// Has `make` fill a folder that is then renamed, so that it is either whole or absent.
pub async fn make(folder: &Path, make: impl AsyncFnOnce(&Path) -> Result<()>) -> Result<()> {
    if folder.exists() {
        return Ok(());
    }
    fs::create_dir_all(folder.parent().context("it has no parent")?)?;
    let lock = File::create(folder.with_added_extension("lock"))?;
    while lock.try_lock().is_err() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    if folder.exists() {
        return Ok(());
    }
    let (unfinished, folder) = (folder.with_added_extension("unfinished"), folder.to_owned());
    _ = tokio::fs::remove_dir_all(&unfinished).await;
    fs::create_dir(&unfinished)?;
    fs::set_permissions(&unfinished, Permissions::from_mode(0o700))?;
    make(&unfinished).await?;
    let publish = move || {
        let _lock = lock;
        publish(&unfinished, &folder)
    };
    Ok(tokio::task::spawn_blocking(publish).await??)
}

/// Lets every account read and run it, and none change it, whatever the server's umask.
pub fn publish(unfinished: &Path, folder: &Path) -> std::io::Result<()> {
    for entry in walkdir::WalkDir::new(unfinished).contents_first(true) {
        let entry = entry?;
        if !entry.path_is_symlink() {
            let mode = if entry.metadata()?.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
            fs::set_permissions(entry.path(), Permissions::from_mode(mode))?;
            File::open(entry.path())?.sync_all()?;
        }
    }
    fs::rename(unfinished, folder)
}

/// A program that ends if whoever waits for it gives up.
pub fn tool(program: impl AsRef<std::ffi::OsStr>, environment: &Environment, directory: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(environment).current_dir(directory).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Its output, or an error with the line of it that says most.
pub async fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.as_std().get_program().display().to_string();
    let output = command.output().await.with_context(|| format!("cannot start `{program}`"))?;
    let said = String::from_utf8_lossy(&output.stderr) + String::from_utf8_lossy(&output.stdout);
    let is_telling =
        |line: &&str| line.starts_with("ERROR") || line.contains("Exception") || line.contains("Error");
    let reason = said.lines().find(is_telling).or(said.lines().last()).unwrap_or_default();
    ensure!(output.status.success(), "{}", reason.trim());
    Ok(output.stdout)
}
