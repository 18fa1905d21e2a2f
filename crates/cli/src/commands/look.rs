//! One check of a `wait`, as a task runs it. It says nothing about what simply is not there yet.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use neap_blobs::Bucket;

use crate::arguments::Sought;
use crate::exit::Status;

pub async fn look(kind: Sought, place: &str) -> Result<Status> {
    let is_there = match kind {
        Sought::File => {
            let pattern = place.split('*').map(glob::Pattern::escape).collect::<Vec<_>>().join("*");
            let hidden =
                glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
            glob::glob_with(&pattern, hidden)?.next().transpose()?.is_some()
        }
        Sought::Url => {
            let http = neap_api::http_for("https:", None)?.redirect(reqwest::redirect::Policy::default());
            let status = http.timeout(Duration::from_secs(30)).build()?.get(place).send().await?.status();
            if !status.is_success() && status != reqwest::StatusCode::NOT_FOUND {
                bail!("{place} answered {status}");
            }
            status.is_success()
        }
        Sought::S3 => {
            let (bucket, key) = place
                .split_once("://")
                .and_then(|(_, path)| path.split_once('/'))
                .context("write it as `s3://bucket/key`")?;
            let bucket = Bucket::of_user(bucket)?;
            match key.strip_suffix('/') {
                Some(folder) => !bucket.list(folder).await?.is_empty(),
                None => match bucket.open(key).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => false,
                    opened => opened.map(|_| true)?,
                },
            }
        }
    };
    Ok(if is_there { Status::Done } else { Status::RunFailed })
}
