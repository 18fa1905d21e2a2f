//! Finds the files that manifests name, and sends the server those that it lacks.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt};
use neap_api::Client;
use neap_server::Home;
use neap_spec::{Digest, Invalid, Manifest, Problem, RelativePath, Source, Upload, Uploads, limits};
use walkdir::{DirEntry, WalkDir};

use crate::exit::bad_input;

/// Each upload waits for a sync, so small files go several at a time.
const AT_ONCE: usize = 8;

struct Found {
    on_disk: PathBuf,
    path: RelativePath,
    executable: bool,
}

#[derive(Default)]
pub struct Uploader {
    /// What each source holds, by the folder of its manifest.
    sources: HashMap<(PathBuf, Source), Result<Vec<Found>, Invalid>>,
    digests: HashMap<PathBuf, Digest>,
}

impl Uploader {
    /// Looks for what a manifest names, and reads none of it yet.
    pub fn find(&mut self, manifest: &Manifest, folder: &Path) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (field, source) in manifest.sources() {
            let found =
                self.sources.entry((folder.into(), source.clone())).or_insert_with(|| walk(folder, &source));
            problems.extend(found.as_ref().err().map(|invalid| invalid.clone().at(field)));
        }
        problems.truncate(limits::PROBLEMS);
        problems
    }

    /// What a manifest's sources hold now.
    pub fn describe(&mut self, manifest: &Manifest, folder: &Path) -> Result<Uploads> {
        let mut uploads = Uploads::new();
        for (_, source) in manifest.sources() {
            let found =
                self.sources.get(&(folder.into(), source.clone())).and_then(|found| found.as_ref().ok());
            let Some(found) = found.filter(|_| !uploads.contains_key(&source)) else { continue };
            let describe = |Found { on_disk, path, executable }: &Found| {
                if !self.digests.contains_key(on_disk) {
                    let digest = File::open(on_disk).and_then(neap_blobs::digest);
                    let digest = digest
                        .map_err(|error| bad_input(format!("cannot read {}: {error}", on_disk.display())))?;
                    self.digests.insert(on_disk.clone(), digest);
                }
                Ok(Upload {
                    path: path.clone(),
                    digest: self.digests[on_disk].clone(),
                    executable: *executable,
                })
            };
            uploads.insert(source, found.iter().map(describe).collect::<Result<_>>()?);
        }
        Ok(uploads)
    }

    /// Sends what has been described.
    pub async fn upload(&self, client: &Client) -> Result<()> {
        let files: BTreeMap<_, _> = self.digests.iter().map(|(file, digest)| (digest, file)).collect();
        if files.is_empty() {
            return Ok(());
        }
        let missing: Vec<Digest> = client.post("blobs/missing", &files.keys().collect::<Vec<_>>()).await?;
        let uploads =
            futures_util::stream::iter(missing.iter().filter_map(|digest| files.get_key_value(digest)));
        let upload = async |(digest, file): (&&Digest, &&PathBuf)| {
            Ok(client.upload(digest, tokio::fs::File::open(file).await?).await?)
        };
        uploads.map(Ok).try_for_each_concurrent(AT_ONCE, upload).await
    }
}

fn walk(folder: &Path, source: &Source) -> Result<Vec<Found>, Invalid> {
    let root = folder.join(source.as_str());
    if !root.exists() {
        let hint = match source.as_str() {
            written if written.contains('\\') => "part folders with `/`",
            written if written.contains(['*', '?']) => "patterns are not expanded; name the folder instead",
            _ => "paths are relative to the manifest's folder",
        };
        return Err(Invalid::new(format!("there is no file `{source}`")).hint(hint));
    }
    let mut found = Vec::new();
    // Neap's home has the owner's token and the key of every secret, and `.` may well contain it.
    let home = Home::locate().ok().and_then(|home| home.path().canonicalize().ok());
    let is_home = |entry: &DirEntry| {
        entry.file_type().is_dir() && entry.path().canonicalize().is_ok_and(|path| Some(path) == home)
    };
    let entries = WalkDir::new(&root).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| !is_home(entry)) {
        let unreadable = |error| Invalid::new(format!("cannot read `{source}`: {error}"));
        let (entry, metadata) =
            entry.and_then(|entry| Ok((entry.clone(), entry.metadata()?))).map_err(unreadable)?;
        if !metadata.is_file() {
            continue;
        }
        if found.len() == limits::UPLOADED_FILES || metadata.len() > limits::UPLOAD_BYTES {
            let (files, gib) = (limits::UPLOADED_FILES, limits::UPLOAD_BYTES >> 30);
            let message = format!("`{source}` has more than {files} files, or one of more than {gib} GiB");
            return Err(Invalid::new(message).hint("let the task read it where it is"));
        }
        let inside = entry.path().strip_prefix(&root).ok().and_then(Path::to_str);
        let inside = inside
            .ok_or_else(|| Invalid::new(format!("the name of {} is not UTF-8", entry.path().display())))?;
        let path = format!("{}/{inside}", source.destination().map_or(".", RelativePath::as_str)).parse()?;
        found.push(Found {
            on_disk: entry.into_path(),
            path,
            executable: metadata.permissions().mode() & 0o100 != 0,
        });
    }
    Ok(found)
}
