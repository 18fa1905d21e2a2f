//! Files from HTTP and S3, fetched as the user who runs the command.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{Stream, StreamExt, TryStreamExt};
use neap_blobs::Bucket;
use neap_spec::limits;
use reqwest::redirect::{Attempt, Policy};
use tokio::io::AsyncWriteExt;

const AT_ONCE: usize = 8;
const REDIRECTS: usize = 10;
const SILENCE: Duration = Duration::from_secs(60);

fn in_s3(url: &str) -> Option<(&str, &str)> {
    url.strip_prefix("s3://")?.split_once('/')
}

/// The names of the files beneath a folder in S3.
pub async fn list(url: &str) -> Result<Vec<String>> {
    let (bucket, folder) = in_s3(url).context("only S3 has folders")?;
    let mut files = Bucket::of_user(bucket)?.list(folder).await?;
    // Consoles and Hadoop mark a folder with an empty object of its name.
    let folders: std::collections::HashSet<_> =
        files.iter().flat_map(|(name, _)| Path::new(name).ancestors().skip(1).map(Path::to_owned)).collect();
    files.retain(|(name, _)| !name.is_empty() && !folders.contains(Path::new(name)));
    ensure!(!files.is_empty(), "there is nothing in this folder");
    ensure!(files.len() <= limits::UPLOADED_FILES, "it has more than {} files", limits::UPLOADED_FILES);
    Ok(files.into_iter().map(|(name, _)| name).collect())
}

/// Each to its path. All are in one bucket, or else on the web.
pub async fn download(files: &[(&str, PathBuf)]) -> Result<()> {
    let all = futures_util::stream::iter(files).map(Ok);
    if let Some((name, _)) = files.first().and_then(|(url, _)| in_s3(url)) {
        let bucket = Bucket::of_user(name)?;
        let download = async |(url, to): &(&str, PathBuf)| {
            let (length, parts) = bucket.open(in_s3(url).unwrap_or_default().1).await?;
            save(length, parts, to).await
        };
        return all.try_for_each_concurrent(AT_ONCE, download).await;
    }
    // A plain URL may lead to one with TLS.
    let http = neap_api::http_for("https:", None)?.redirect(Policy::custom(follow)).read_timeout(SILENCE);
    let http = http.user_agent("neap").build()?;
    let download = async |(url, to): &(&str, PathBuf)| {
        let response = http.get(*url).send().await.map_err(|error| error.without_url())?;
        ensure!(response.status() == 200, "its server answered {}", response.status());
        save(response.content_length().unwrap_or(0), response.bytes_stream(), to).await
    };
    all.try_for_each_concurrent(AT_ONCE, download).await
}

fn follow(redirect: Attempt) -> reqwest::redirect::Action {
    let had_tls = redirect.previous().iter().any(|url| url.scheme() == "https");
    match () {
        _ if redirect.previous().len() > REDIRECTS => redirect.error("it is redirected too often"),
        _ if had_tls && redirect.url().scheme() != "https" => {
            redirect.error("it is redirected away from TLS")
        }
        _ => redirect.follow(),
    }
}

async fn save<E: std::error::Error + Send + Sync + 'static>(
    announced: u64,
    parts: impl Stream<Item = Result<impl AsRef<[u8]>, E>>,
    to: &Path,
) -> Result<()> {
    let (mut parts, mut file, mut length) = (pin!(parts), tokio::fs::File::create(to).await?, 0);
    loop {
        ensure!(
            announced.max(length) <= limits::UPLOAD_BYTES,
            "it is more than {} GiB",
            limits::UPLOAD_BYTES >> 30
        );
        let Some(part) = parts.try_next().await.context("it broke off")? else {
            return Ok(file.flush().await?);
        };
        length += part.as_ref().len() as u64;
        file.write_all(part.as_ref()).await?;
    }
}
