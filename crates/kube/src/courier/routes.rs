//! The server's end. A pass is good for one live attempt: it reads that attempt's files, and writes what that leaves.

use std::path::Path as FilePath;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, put};
use futures_util::TryStreamExt;
use neap_model::{AttemptId, Launch};
use neap_spec::Digest;
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use super::{Cargo, OUTPUTS, REMAINS, VALUES};
use crate::runner::Shared;

const LARGEST_PARCEL: u64 = 64 << 30;

type Refusal = (StatusCode, String);

fn failed(error: impl std::fmt::Display) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}

fn unknown() -> Refusal {
    (StatusCode::NOT_FOUND, "the server has no such file for this attempt".into())
}

/// The attempt that is calling.
struct Caller(Arc<Launch>);

#[derive(Deserialize)]
struct Place {
    attempt: String,
    pass: String,
    name: Option<String>,
}

impl FromRequestParts<Arc<Shared>> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, shared: &Arc<Shared>) -> Result<Self, Refusal> {
        let Path(Place { attempt, pass, .. }) =
            Path::from_request_parts(parts, shared).await.map_err(|_| unknown())?;
        // Only hashes are compared, so that the time it takes tells nothing of the pass.
        if neap_blobs::digest_of(pass) != neap_blobs::digest_of(shared.pass(&attempt)) {
            return Err((StatusCode::UNAUTHORIZED, "this is not the attempt's pass".into()));
        }
        // A leader that has only just taken over may not have heard of it yet.
        attempt
            .parse()
            .ok()
            .and_then(|attempt| shared.launch(attempt))
            .map(Self)
            .ok_or_else(|| failed("no such attempt is running"))
    }
}

async fn stream(file: impl AsRef<FilePath>) -> Result<Body, Refusal> {
    let file = tokio::fs::File::open(file).await.map_err(|_| unknown())?;
    Ok(Body::from_stream(tokio_util::io::ReaderStream::with_capacity(file, 256 << 10)))
}

async fn file(
    State(shared): State<Arc<Shared>>,
    Caller(launch): Caller,
    Path(place): Path<Place>,
) -> Result<Body, Refusal> {
    let digest: Digest = place.name.and_then(|name| name.parse().ok()).ok_or_else(unknown)?;
    Cargo::of(&launch).files.iter().find(|file| file.digest == digest).ok_or_else(unknown)?;
    stream(shared.config.blobs.fetch(&digest).await.map_err(failed)?).await
}

async fn input(
    State(shared): State<Arc<Shared>>,
    Caller(launch): Caller,
    Path(place): Path<Place>,
) -> Result<Body, Refusal> {
    let is_meant = |from: &AttemptId| place.name == Some(from.serial.to_string());
    let from = launch.inputs.iter().map(|input| input.from).find(is_meant).ok_or_else(unknown)?;
    stream(shared.shelf.fetch(from, OUTPUTS).await.map_err(failed)?).await
}

async fn events(State(shared): State<Arc<Shared>>, Caller(launch): Caller) -> Result<Body, Refusal> {
    let replayed = Cargo::of(&launch).replays.ok_or_else(unknown)?;
    shared.shelf.restore(replayed.run, Some(replayed.serial)).await.map_err(failed)?;
    let events = shared.shelf.log(replayed).annex().join("events");
    let pack = move || {
        let mut archive = tar::Builder::new(tempfile::NamedTempFile::new()?);
        events.exists().then(|| archive.append_dir_all("events", &events)).transpose()?;
        archive.into_inner()
    };
    stream(tokio::task::spawn_blocking(pack).await.map_err(failed)?.map_err(failed)?.path()).await
}

async fn take(shared: &Shared, launch: &Launch, parcel: &str, body: Body) -> Result<(), Refusal> {
    let mut content =
        tokio_util::io::StreamReader::new(body.into_data_stream().map_err(std::io::Error::other))
            .take(LARGEST_PARCEL);
    let incoming = shared.shelf.incoming(launch.attempt).map_err(failed)?;
    let mut file = tokio::fs::File::from_std(incoming.reopen().map_err(failed)?);
    if tokio::io::copy(&mut content, &mut file).await.map_err(failed)? == LARGEST_PARCEL {
        return Err((
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("they are more than {} GiB", LARGEST_PARCEL >> 30),
        ));
    }
    file.sync_all().await.map_err(failed)?;
    shared.shelf.put(launch.attempt, parcel, incoming).await.map_err(failed)
}

/// They are judged before they are stored, since one may hold a secret.
async fn take_values(
    State(shared): State<Arc<Shared>>,
    Caller(launch): Caller,
    json: Bytes,
) -> Result<(), Refusal> {
    let secrets: Vec<_> = shared.secrets(&launch).unwrap_or_default().into_values().collect();
    let check = || neap_local::check_values(&serde_json::from_slice(&json)?, &launch.task().values, &secrets);
    check().map_err(|error| (StatusCode::UNPROCESSABLE_ENTITY, error.to_string()))?;
    take(&shared, &launch, VALUES, json.into()).await
}

pub fn router(shared: Arc<Shared>) -> axum::Router {
    let taking = |parcel: &'static str| {
        put(async move |State(shared): State<Arc<Shared>>, Caller(launch): Caller, body: Body| {
            take(&shared, &launch, parcel, body).await
        })
    };
    let routes = axum::Router::new()
        .route("/cargo", get(async |Caller(launch): Caller| Json(Cargo::of(&launch))))
        .route("/files/{name}", get(file))
        .route(&format!("/{OUTPUTS}/{{name}}"), get(input))
        .route("/events", get(events))
        .route(&format!("/{OUTPUTS}"), taking(OUTPUTS))
        .route(&format!("/{VALUES}"), put(take_values))
        .route(&format!("/{REMAINS}"), taking(REMAINS));
    axum::Router::new().nest("/pods/{attempt}/{pass}", routes).with_state(shared)
}
