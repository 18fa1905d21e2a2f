//! Lays files into a task's directory and keeps what it leaves. These calls block.
//!
//! A link is copied as a link and never followed, so nothing outside a task's directory is read or written.
//! Another task of the same account could swap one in at any time, so its paths are used with its rights.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use neap_blobs::Blobs;
use neap_logs::{COLLECTED_BYTES, Writer};
use neap_model::{Account, AttemptId, Input, Launch};
use neap_packages::Cache;
use neap_spec::{Digest, RelativePath, Time, Upload};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use walkdir::WalkDir;

use crate::Places;
use crate::accounts::act_as;

/// Never a link, nor one of the server's own descriptors by way of `/proc`, and it does not wait on a pipe.
pub fn open(path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, mode, ResolveFlags::NO_MAGICLINKS)?.into())
}

pub fn open_to_read(path: &Path) -> io::Result<File> {
    open(path, OFlags::RDONLY, Mode::empty())
}

/// To a new file, with the permissions of `from` unless `mode` gives others.
fn copy(from: File, to: &Path, mode: Option<u32>) -> io::Result<()> {
    let found = from.metadata()?;
    let mut to = open(to, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::RUSR | Mode::WUSR)?;
    io::copy(&mut from.take(found.len()), &mut to)?;
    to.set_modified(found.modified()?)?;
    to.set_permissions(mode.map_or(found.permissions(), Permissions::from_mode))
}

/// Whether `to` is a file that holds just what `from` does.
fn is_copy(from: File, to: &Path) -> io::Result<bool> {
    let is_alike = fs::symlink_metadata(to)
        .is_ok_and(|there| there.is_file() && from.metadata().is_ok_and(|found| found.len() == there.len()));
    Ok(is_alike && neap_blobs::digest(from)? == neap_blobs::digest(open_to_read(to)?)?)
}

pub fn lay(launch: &Launch, places: &Places, blobs: &Blobs, cache: &Cache) -> Result<()> {
    let (work, account) = (places.work(launch.attempt), launch.plan.identity.account.as_ref());
    lay_into(
        &work,
        account,
        (&launch.inputs, |from| places.work(from)),
        (&launch.files, |digest| blobs.path(digest)),
        cache,
    )?;
    act_as(account, || write_config(&work, &launch.config))
}

pub fn write_config(work: &Path, config: &[(RelativePath, String)]) -> Result<()> {
    for (path, text) in config {
        let write = || {
            let target = make_parents(work, path.as_ref())?;
            _ = fs::remove_file(&target);
            open(&target, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::from_raw_mode(0o644))?
                .write_all(text.as_bytes())
        };
        write().with_context(|| format!("cannot write `{path}`"))?;
    }
    Ok(())
}

/// Inputs and files come with where each is to be found. They are copied, since a task may change them.
pub fn lay_into(
    work: &Path,
    account: Option<&Account>,
    (inputs, makers_work): (&[Input], impl Fn(AttemptId) -> PathBuf),
    (files, blob): (&[Upload], impl Fn(&Digest) -> PathBuf),
    cache: &Cache,
) -> Result<()> {
    for input in inputs {
        // An output inside another output of the same attempt comes along with that one.
        let contains = |outer: &Input| outer.from == input.from && is_inside(&input.path, &outer.path);
        if !input.path.as_str().contains('/') || !inputs.iter().any(contains) {
            act_as(account, || lay_input(input, &makers_work(input.from), work))
                .with_context(|| format!("cannot lay the output `{}` of `{}`", input.path, input.step))?;
        }
    }
    for file in files {
        let (blob, path) = (blob(&file.digest), file.path.as_ref());
        if file.unpack {
            cache
                .unpacked(&file.digest, &blob)
                .and_then(|unpacked| lay_tree(&unpacked.folder, work, path, account))
                .with_context(|| {
                    format!("cannot unpack `{}`", path.file_name().unwrap_or_default().display())
                })?;
        } else {
            let lay = |blob| lay_file(blob, &make_parents(work, path)?, file.executable);
            File::open(blob)
                .and_then(|blob| act_as(account, || lay(blob)))
                .with_context(|| format!("cannot lay the file `{}`", file.path))?;
        }
    }
    Ok(())
}

fn taken() -> io::Error {
    io::Error::other(
        "an earlier step has an output there, or `files` has another file; leave one out, or move it with `to`",
    )
}

fn lay_file(content: File, target: &Path, is_executable: bool) -> io::Result<()> {
    match fs::symlink_metadata(target) {
        Err(_) => copy(content, target, Some(if is_executable { 0o755 } else { 0o644 })),
        Ok(_) => is_copy(content, target)?.then_some(()).ok_or_else(taken),
    }
}

/// Copies what an archive held to beside where the archive would be. Only the server can read `tree`.
fn lay_tree(tree: &Path, work: &Path, archive: &Path, account: Option<&Account>) -> Result<()> {
    let mut top = act_as(account, || make_parents(work, archive))?;
    top.pop();
    for entry in WalkDir::new(tree).min_depth(1) {
        let entry = entry?;
        let (kind, path) = (entry.file_type(), entry.path().strip_prefix(tree)?);
        let target = top.join(path);
        let laid = if kind.is_dir() {
            let is_folder = || fs::symlink_metadata(&target).map(|there| there.is_dir());
            act_as(account, || match is_folder() {
                Ok(is_folder) => is_folder.then_some(()).ok_or_else(taken),
                Err(_) => fs::create_dir(&target),
            })
        } else if kind.is_symlink() {
            let link = fs::read_link(entry.path())?;
            act_as(account, || match fs::symlink_metadata(&target) {
                Ok(_) => {
                    fs::read_link(&target).is_ok_and(|other| other == link).then_some(()).ok_or_else(taken)
                }
                Err(_) => symlink(&link, &target),
            })
        } else {
            let (content, mode) = (open_to_read(entry.path())?, entry.metadata()?.permissions().mode());
            act_as(account, || lay_file(content, &target, mode & 0o100 != 0))
        };
        laid.with_context(|| format!("its entry {path:?}"))?;
    }
    Ok(())
}

fn is_inside(inner: &RelativePath, outer: &RelativePath) -> bool {
    inner != outer && inner.as_ref().starts_with(outer)
}

fn lay_input(input: &Input, from: &Path, work: &Path) -> Result<()> {
    let top = make_parents(work, input.path.as_ref())?;
    if input.replaces {
        _ = fs::remove_file(&top).or_else(|_| fs::remove_dir_all(&top));
    }
    for entry in WalkDir::new(from.join(&input.path)).follow_root_links(false) {
        let entry = entry?;
        let path = entry.path().strip_prefix(from)?;
        let target = work.join(path);
        match fs::symlink_metadata(&target) {
            // Tasks share a folder by writing different files into it, beside those that they all got or wrote alike.
            Ok(there) if there.is_dir() && entry.file_type().is_dir() => {}
            Ok(_) if entry.file_type().is_file() && is_copy(open_to_read(entry.path())?, &target)? => {}
            Ok(_)
                if fs::read_link(entry.path())
                    .is_ok_and(|link| fs::read_link(&target).is_ok_and(|other| other == link)) => {}
            Ok(_) => bail!(
                "another task also made `{}`, with other content; give each its own file name, for one with $NEAP_INDEX",
                path.display()
            ),
            Err(_) if entry.file_type().is_dir() => {
                fs::DirBuilder::new().mode(entry.metadata()?.permissions().mode() | 0o700).create(target)?
            }
            Err(_) if entry.file_type().is_symlink() => symlink(fs::read_link(entry.path())?, target)?,
            Err(_) if entry.file_type().is_file() => copy(open_to_read(entry.path())?, &target, None)?,
            Err(_) => {}
        }
    }
    Ok(())
}

/// Makes the folders above `path`, none of which may be a link, and returns where `path` goes.
fn make_parents(work: &Path, path: &Path) -> io::Result<PathBuf> {
    let mut folder = work.to_path_buf();
    for part in path.parent().into_iter().flatten() {
        folder.push(part);
        match fs::symlink_metadata(&folder) {
            Ok(there) if there.is_dir() => {}
            Ok(_) => return Err(ErrorKind::NotADirectory.into()),
            Err(_) => fs::create_dir(&folder)?,
        }
    }
    Ok(work.join(path))
}

/// Outputs stay where they are. They are synced, since the steps that follow are about to rely on them.
pub fn keep_outputs(launch: &Launch, places: &Places) -> Result<()> {
    if !launch.outputs.is_empty() {
        File::open(places.tasks())?.sync_all()?;
    }
    act_as(launch.plan.identity.account.as_ref(), || sync_outputs(launch, places))
}

pub fn check_output(work: &Path, output: &Path) -> Result<()> {
    let path = work.join(output);
    fs::symlink_metadata(&path).map_err(|_| anyhow!("it did not make its output `{}`", output.display()))?;
    if path.ancestors().skip(1).take_while(|folder| folder.starts_with(work)).any(Path::is_symlink) {
        bail!("its output `{}` lies behind a link", output.display());
    }
    Ok(())
}

fn sync_outputs(launch: &Launch, places: &Places) -> Result<()> {
    let (task, work) = (places.task(launch.attempt), places.work(launch.attempt));
    for output in &launch.outputs {
        let path = work.join(output);
        check_output(&work, output.as_ref())?;
        for folder in path.ancestors().skip(1).take_while(|folder| folder.starts_with(&task)) {
            open_to_read(folder)?.sync_all()?;
        }
        for entry in WalkDir::new(&path).follow_root_links(false) {
            let sync = |entry: walkdir::DirEntry| match entry.file_type() {
                kind if kind.is_file() || kind.is_dir() => open_to_read(entry.path())?.sync_all(),
                _ => Ok(()),
            };
            entry
                .map_err(io::Error::from)
                .and_then(sync)
                .with_context(|| format!("cannot keep its output `{output}`"))?;
        }
    }
    Ok(())
}

/// Adds the files in `NEAP_LOG_DIR` to the log. Done again after a crash, it writes the same bytes in the same place.
pub fn collect_logs(directory: &Path, account: Option<&Account>, mut log: Writer, time: Time) -> Result<()> {
    let mut left = account.map_or(u64::MAX, |_| COLLECTED_BYTES);
    let mut entries = WalkDir::new(directory).follow_root_links(false).sort_by_file_name().into_iter();
    while let Some(entry) = act_as(account, || entries.next().transpose().map_err(io::Error::from))? {
        if !entry.file_type().is_file() {
            continue;
        }
        left = log.append_file(
            entry.path().strip_prefix(directory)?,
            act_as(account, || open_to_read(entry.path()))?,
            left,
            time,
        )?;
        if left == 0 {
            break;
        }
    }
    Ok(log.flush()?)
}
