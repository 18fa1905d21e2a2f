//! Where attempts' logs and parcels are kept: in the home, and in the bucket if there is one, so that any replica has them.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use neap_blobs::Bucket;
use neap_local::Places;
use neap_logs::Log;
use neap_model::AttemptId;
use neap_spec::RunId;
use tempfile::NamedTempFile;

use crate::courier::{OUTPUTS, REMAINS, VALUES};

pub struct Shelf {
    pub places: Places,
    pub bucket: Option<Bucket>,
}

fn parcels_key(attempt: AttemptId, parcel: &str) -> String {
    format!("tasks/{}/{}.{parcel}", attempt.run, attempt.serial)
}

fn beside(file: &Path) -> io::Result<NamedTempFile> {
    let folder = file.parent().unwrap_or(file);
    fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder))
}

impl Shelf {
    pub fn log(&self, attempt: AttemptId) -> Log {
        Log::new(&self.places.logs(), attempt.run, attempt.serial)
    }

    fn parcel(&self, attempt: AttemptId, parcel: &str) -> PathBuf {
        self.places.task(attempt).join(parcel)
    }

    pub fn incoming(&self, attempt: AttemptId) -> io::Result<NamedTempFile> {
        beside(&self.parcel(attempt, "any"))
    }

    /// `file` is from `incoming`, and has been synced.
    pub async fn put(&self, attempt: AttemptId, parcel: &str, file: NamedTempFile) -> io::Result<()> {
        if let Some(bucket) = &self.bucket {
            bucket.put(&parcels_key(attempt, parcel), file.path()).await?;
        }
        let path = self.parcel(attempt, parcel);
        file.persist(&path)?;
        path.ancestors().skip(1).take(2).try_for_each(|folder| fs::File::open(folder)?.sync_all())
    }

    /// Its path, once it is here.
    pub async fn fetch(&self, attempt: AttemptId, parcel: &str) -> io::Result<PathBuf> {
        let path = self.parcel(attempt, parcel);
        if let Some(bucket) = self.bucket.as_ref().filter(|_| !path.exists()) {
            download(bucket, &parcels_key(attempt, parcel), &path).await?;
        }
        Ok(path)
    }

    /// Makes what is here of an attempt's log outlast this machine, or with no bucket, a power cut.
    pub async fn store_log(
        &self,
        attempt: AttemptId,
        end: neap_logs::Position,
        stored: &mut Vec<(PathBuf, u64)>,
    ) -> io::Result<()> {
        let folder = Log::directory(&self.places.logs(), attempt.run);
        for file in self.log(attempt).files(end) {
            let state = (file.clone(), fs::metadata(&file)?.len());
            if stored.contains(&state) {
                continue;
            }
            match (&self.bucket, file.strip_prefix(&folder)) {
                (Some(bucket), Ok(name)) => {
                    bucket.put(&format!("logs/{}/{}", attempt.run, name.display()), &file).await?
                }
                _ => tokio::fs::File::open(&file).await?.sync_all().await?,
            }
            stored.retain(|(other, _)| *other != file);
            stored.push(state);
        }
        Ok(())
    }

    /// Brings what other replicas have stored of a run's logs. Every replica writes a log alike, so the longer copy has all.
    pub async fn restore(&self, run: RunId, only: Option<u32>) -> io::Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        for (name, length) in bucket.list(&format!("logs/{run}")).await? {
            let file = Log::directory(&self.places.logs(), run).join(&name);
            if only.is_none_or(|serial| self.log(AttemptId { run, serial }).has(&name))
                && fs::metadata(&file).map_or(0, |found| found.len()) < length
            {
                download(bucket, &format!("logs/{run}/{name}"), &file).await?;
            }
        }
        Ok(())
    }
}

/// For a home that has had no bucket, and is to be given up.
pub async fn store_home(places: &Places, bucket: &Bucket) -> io::Result<()> {
    if places.logs().exists() {
        bucket.put_all("logs", &places.logs()).await?;
    }
    let tasks = fs::read_dir(places.tasks()).into_iter().flatten().flatten();
    for attempt in tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()) {
        for parcel in [OUTPUTS, REMAINS, VALUES] {
            if let Some(file) = Some(places.task(attempt).join(parcel)).filter(|file| file.is_file()) {
                bucket.put(&parcels_key(attempt, parcel), &file).await?;
            }
        }
    }
    Ok(())
}

async fn download(bucket: &Bucket, key: &str, file: &Path) -> io::Result<()> {
    let copy = beside(file)?;
    bucket.get(key, copy.path()).await?;
    Ok(copy.persist(file).map(drop)?)
}
