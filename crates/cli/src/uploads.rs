//! Finds the files that manifests name, and sends the server those that it lacks.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use neap_api::Client;
use neap_server::Home;
use neap_spec::{Digest, Invalid, Manifest, Problem, RelativePath, Source, Upload, Uploads, limits};
use tempfile::TempDir;
use walkdir::{DirEntry, WalkDir};

use crate::exit::bad_input;
use crate::terminal;

/// Each upload waits for a sync, so small files go several at a time.
const AT_ONCE: usize = 8;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Place {
    Disk(PathBuf),
    Url(String),
}

#[derive(Clone)]
struct Found {
    place: Place,
    path: RelativePath,
    executable: bool,
    /// It is what the source names, and not a file inside that.
    is_whole: bool,
}

#[derive(Default)]
pub struct Uploader {
    /// What each source on disk holds, by the folder of its manifest.
    sources: HashMap<(PathBuf, Source), Result<Vec<Found>, Invalid>>,
    /// Of what has been read.
    digests: HashMap<Place, Digest>,
    /// Of what has been described. A URL with a checksum is read only if the server lacks it.
    places: BTreeMap<Digest, Place>,
    downloads: OnceCell<TempDir>,
}

impl Uploader {
    /// Looks for what a manifest names on disk, and reads none of it yet.
    pub fn find(&mut self, manifest: &Manifest, folder: &Path) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (field, source) in manifest.sources().into_iter().filter(|(_, source)| !source.is_url()) {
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
            let found = match self.sources.get(&(folder.into(), source.clone())) {
                _ if uploads.contains_key(&source) => continue,
                Some(found) => found.clone().map_err(bad_input)?,
                None => list(&source)?,
            };
            self.read_unknown(&source, &found)?;
            let describe = |Found { place, path, executable, is_whole }| {
                let digest = match (self.digests.get(&place), source.sha256()) {
                    (Some(found), stated) => verify(found, stated, source.as_str())?,
                    (None, stated) => stated.context("it was not read")?.clone(),
                };
                self.places.entry(digest.clone()).or_insert(place);
                let (executable, unpack) =
                    (executable || source.is_executable(), is_whole && source.is_unpacked());
                Ok(Upload { path, digest, executable, unpack })
            };
            let files = found.into_iter().map(describe).collect::<Result<_>>()?;
            uploads.insert(source, files);
        }
        Ok(uploads)
    }

    fn read_unknown(&mut self, source: &Source, found: &[Found]) -> Result<()> {
        if source.is_url() && source.sha256().is_some() {
            return Ok(());
        }
        let unknown: Vec<_> = found
            .iter()
            .map(|found| &found.place)
            .filter(|place| !self.digests.contains_key(place))
            .collect();
        let files = unknown.iter().map(|place| self.file(place)).collect::<Result<Vec<_>>>()?;
        let urls = unknown.iter().zip(&files).filter_map(|(place, file)| match place {
            Place::Url(url) => Some((url.as_str(), file.clone())),
            Place::Disk(_) => None,
        });
        if let Some(urls) = Some(urls.collect::<Vec<_>>()).filter(|urls| !urls.is_empty()) {
            wait_for(|| download(source.as_str(), &urls))?;
        }
        for (place, file) in unknown.into_iter().zip(&files) {
            self.digests.insert(place.clone(), digest(file)?);
        }
        Ok(())
    }

    /// Where it is, or will be once it has been fetched.
    fn file(&self, place: &Place) -> Result<PathBuf> {
        match (place, self.downloads.get()) {
            (Place::Disk(file), _) => Ok(file.clone()),
            (Place::Url(url), Some(folder)) => Ok(folder.path().join(neap_blobs::digest_of(url).as_str())),
            (Place::Url(_), None) => {
                let private = std::fs::Permissions::from_mode(0o700);
                let folder = tempfile::Builder::new().prefix("neap-").permissions(private).tempdir();
                _ = self.downloads.set(folder.context("cannot make a folder for downloads")?);
                self.file(place)
            }
        }
    }

    /// Sends what has been described.
    pub async fn upload(&self, client: &Client) -> Result<()> {
        if self.places.is_empty() {
            return Ok(());
        }
        let missing: Vec<Digest> =
            client.post("blobs/missing", &self.places.keys().collect::<Vec<_>>()).await?;
        let missing: Vec<_> = missing.iter().filter_map(|digest| self.places.get_key_value(digest)).collect();
        for (stated, place) in &missing {
            if let (Place::Url(url), None) = (place, self.digests.get(place)) {
                download(url, &[(url, self.file(place)?)]).await?;
                verify(&digest(&self.file(place)?)?, Some(stated), url)?;
            }
        }
        let upload = async |(digest, place): (&Digest, &Place)| {
            Ok(client.upload(digest, tokio::fs::File::open(self.file(place)?).await?).await?)
        };
        futures_util::stream::iter(missing).map(Ok).try_for_each_concurrent(AT_ONCE, upload).await
    }
}

fn digest(file: &Path) -> Result<Digest> {
    let digest = File::open(file).and_then(neap_blobs::digest);
    digest.map_err(|error| bad_input(format!("cannot read {}: {error}", file.display())))
}

fn verify(found: &Digest, stated: Option<&Digest>, name: &str) -> Result<Digest> {
    match stated.filter(|stated| *stated != found) {
        Some(stated) => Err(bad_input(format!("the SHA-256 of {} is {found}, not {stated}", shown(name)))),
        None => Ok(found.clone()),
    }
}

/// A query may be a signature.
fn shown(url: &str) -> String {
    terminal::defused(url.split_once('?').map_or(url, |(start, _)| start))
}

fn unavailable(url: &str, error: &anyhow::Error) -> anyhow::Error {
    let has_keys = std::env::var_os("AWS_ACCESS_KEY_ID").is_some() || !url.starts_with("s3:");
    let hint =
        if has_keys { "" } else { "; unless it is public, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" };
    bad_input(format!("cannot download {}: {}{hint}", shown(url), error.root_cause()))
}

async fn download(source: &str, files: &[(&str, PathBuf)]) -> Result<()> {
    terminal::note(format!("downloading {}", shown(source)));
    neap_packages::download(files).await.map_err(|error| unavailable(source, &error))
}

/// On a thread of its own, since this one may be inside a runtime.
fn wait_for<T: Send, F: Future<Output = Result<T>>>(work: impl FnOnce() -> F + Send) -> Result<T> {
    let run = || tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work());
    std::thread::scope(|threads| threads.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn no_checksum_of_folder(source: &Source) -> Result<(), Invalid> {
    let refusal = || Invalid::new(format!("`{}` is a folder, which has no checksum", source.as_str()));
    source.sha256().map_or(Ok(()), |_| Err(refusal().hint("remove `sha256`, or name an archive")))
}

fn list(source: &Source) -> Result<Vec<Found>> {
    let url = source.as_str();
    let found = |inside: Option<&str>| {
        let (place, path) =
            (Place::Url(format!("{url}{}", inside.unwrap_or_default())), source.path_of(inside));
        Ok(Found { place, path: path.map_err(bad_input)?, executable: false, is_whole: inside.is_none() })
    };
    if !(url.starts_with("s3:") && url.ends_with('/')) {
        return Ok(vec![found(None)?]);
    }
    no_checksum_of_folder(source).map_err(bad_input)?;
    let names = wait_for(|| neap_packages::list(url)).map_err(|error| unavailable(url, &error))?;
    names.iter().map(|name| found(Some(name))).collect()
}

fn walk(folder: &Path, source: &Source) -> Result<Vec<Found>, Invalid> {
    let root = folder.join(source.as_str());
    if !root.exists() {
        let hint = match source.as_str() {
            written if written.contains('\\') => "part folders with `/`",
            written if written.contains(['*', '?']) => "patterns are not expanded; name the folder instead",
            _ => "paths are relative to the manifest's folder",
        };
        return Err(Invalid::new(format!("there is no file `{}`", source.as_str())).hint(hint));
    }
    if root.is_dir() {
        no_checksum_of_folder(source)?;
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
        let is_whole = entry.depth() == 0;
        found.push(Found {
            path: source.path_of((!is_whole).then_some(inside))?,
            place: Place::Disk(entry.path().into()),
            is_whole,
            executable: metadata.permissions().mode() & 0o100 != 0,
        });
    }
    Ok(found)
}
