//! Lays files into a task's directory and keeps what it leaves. These calls block.
//!
//! A link is copied as a link and never followed, so nothing outside a task's directory is read or written.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use neap_blobs::Blobs;
use neap_logs::Writer;
use neap_model::{Input, Launch};
use neap_spec::{RelativePath, Stream, Time};
use walkdir::WalkDir;

use crate::Places;

/// Inputs are copied, since a task may change them. Where the file system can share blocks, it does.
pub fn lay(launch: &Launch, places: &Places, blobs: &Blobs) -> Result<()> {
    let work = places.work(launch.attempt);
    for input in launch.inputs.iter() {
        // An output inside another output of the same attempt comes along with that one.
        let contains = |outer: &Input| outer.from == input.from && is_inside(&input.path, &outer.path);
        if !input.path.as_str().contains('/') || !launch.inputs.iter().any(contains) {
            lay_input(input, &places.work(input.from), &work)
                .with_context(|| format!("cannot lay the output `{}` of `{}`", input.path, input.step))?;
        }
    }
    for file in &launch.files {
        let copy = || {
            let target = make_parents(&work, file.path.as_ref())?;
            _ = fs::remove_file(&target);
            fs::copy(blobs.path(&file.digest), &target)?;
            fs::set_permissions(&target, Permissions::from_mode(if file.executable { 0o755 } else { 0o644 }))
        };
        copy().with_context(|| format!("cannot lay the file `{}`", file.path))?;
    }
    Ok(())
}

fn is_inside(inner: &RelativePath, outer: &RelativePath) -> bool {
    inner != outer && inner.as_ref().starts_with(outer)
}

fn lay_input(input: &Input, from: &Path, work: &Path) -> Result<()> {
    make_parents(work, input.path.as_ref())?;
    for entry in WalkDir::new(from.join(&input.path)).follow_root_links(false) {
        let entry = entry?;
        let path = entry.path().strip_prefix(from)?;
        let target = work.join(path);
        let is_empty = |file: &fs::Metadata| file.is_file() && file.len() == 0;
        match fs::symlink_metadata(&target) {
            // Tasks share a folder by writing different files into it, beside markers such as `_SUCCESS`.
            Ok(there) if there.is_dir() && entry.file_type().is_dir() => {}
            Ok(there) if is_empty(&there) && is_empty(&entry.metadata()?) => {}
            Ok(_) => bail!(
                "another task also made `{}`; give each its own file name, for one with $NEAP_INDEX",
                path.display()
            ),
            Err(_) if entry.file_type().is_dir() => fs::create_dir(target)?,
            Err(_) if entry.file_type().is_symlink() => symlink(fs::read_link(entry.path())?, target)?,
            Err(_) if entry.file_type().is_file() => drop(fs::copy(entry.path(), target)?),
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
    let work = places.work(launch.attempt);
    for output in &launch.outputs {
        let path = work.join(output);
        fs::symlink_metadata(&path).map_err(|_| anyhow!("it did not make its output `{output}`"))?;
        for folder in path.ancestors().skip(1).take_while(|folder| *folder != places.home) {
            if folder.starts_with(places.task(launch.attempt)) && folder.is_symlink() {
                bail!("its output `{output}` lies behind a link");
            }
            File::open(folder)?.sync_all()?;
        }
        for entry in WalkDir::new(&path).follow_root_links(false) {
            let sync = |entry: walkdir::DirEntry| match entry.file_type() {
                kind if kind.is_file() || kind.is_dir() => File::open(entry.path())?.sync_all(),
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
pub fn collect_logs(directory: &Path, mut log: Writer, time: Time) -> Result<()> {
    let mut buffer = vec![0; 64 << 10];
    for entry in WalkDir::new(directory).follow_root_links(false).sort_by_file_name() {
        let entry = entry?;
        if !entry.file_type().is_file() {
            continue;
        }
        let heading = format!("==> {} <==\n", entry.path().strip_prefix(directory)?.display());
        log.append(Stream::Note, time, heading.as_bytes());
        let (mut file, mut last) = (File::open(entry.path())?, b'\n');
        while let length @ 1.. = file.read(&mut buffer)? {
            log.append(Stream::File, time, &buffer[..length]);
            log.flush()?;
            last = buffer[length - 1];
        }
        log.append(Stream::File, time, if last == b'\n' { b"" } else { b"\n" });
    }
    Ok(log.flush()?)
}
