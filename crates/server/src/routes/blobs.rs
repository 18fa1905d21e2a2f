//! Uploading the files that manifests name.

use std::fs::File;
use std::io::{self, Read};
use std::time::SystemTime;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use futures_util::TryStreamExt;
use neap_api as api;
use neap_spec::{Digest, Uploads, limits};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Shared;
use super::extract::{Body, Path};
use super::gate::Who;
use crate::App;
use crate::failure::{Failure, Result};

impl App {
    /// To a user, a file is here only once they have sent it, so that a digest is no key and no question.
    fn has_blob(&self, who: &Who, digest: &Digest) -> bool {
        let is_here =
            if who.is_owner() { self.blobs.has(digest) } else { self.blobs.is_from(digest, &who.user.name) };
        // It is about to be named, so it must not be cleared away as old.
        is_here
            && File::open(self.blobs.path(digest))
                .map(|file| _ = file.set_modified(SystemTime::now()))
                .is_ok()
    }

    /// Accepts a list of files whose contents are all here.
    pub(crate) fn uploaded(&self, who: &Who, files: Uploads) -> Result<Uploads> {
        if files.values().map(Vec::len).sum::<usize>() > limits::UPLOADED_FILES {
            return Err(Failure::bad_request(format!(
                "a manifest may have {} files",
                limits::UPLOADED_FILES
            )));
        }
        match files.values().flatten().find(|file| !self.has_blob(who, &file.digest)) {
            Some(file) => Err(Failure::bad_request(format!(
                "upload `{}` to /api/v1/blobs/{} first",
                file.path, file.digest
            ))),
            None => Ok(files),
        }
    }
}

/// Ask which files need uploading
#[utoipa::path(post, path = "/api/v1/blobs/missing", tag = "files", operation_id = "find_missing_blobs", request_body = Vec<Digest>, responses(
    (status = 200, description = "Those of the digests that you have yet to send", body = Vec<Digest>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn missing(State(app): Shared, who: Who, body: Body) -> Result<Json<Vec<Digest>>> {
    app.require_work(&who)?;
    body.read(|digests: Vec<Digest>| {
        Ok(Json(digests.into_iter().filter(|digest| !app.has_blob(&who, digest)).collect()))
    })
}

/// Upload a file under its SHA-256
#[utoipa::path(put, path = "/api/v1/blobs/{digest}", tag = "files", operation_id = "upload_blob", params(("digest" = Digest, Path)),
    request_body(content = String, content_type = "application/octet-stream"), responses(
    (status = 204, description = "It is on disk"),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn put(
    State(app): Shared,
    who: Who,
    Path(digest): Path<Digest>,
    request: Request,
) -> Result<StatusCode> {
    app.require_work(&who)?;
    let too_large = || {
        Failure::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("a file may be {} GiB", limits::UPLOAD_BYTES >> 30),
        )
    };
    if axum::body::HttpBody::size_hint(request.body()).lower() > limits::UPLOAD_BYTES {
        return Err(too_large());
    }
    let content = StreamReader::new(request.into_body().into_data_stream().map_err(io::Error::other));
    let mut content = SyncIoBridge::new(content).take(limits::UPLOAD_BYTES);
    let (blobs, named, was_here) = (app.blobs.clone(), digest.clone(), app.blobs.has(&digest));
    let put = move || match blobs.put(&named, &mut content) {
        Ok(()) => Ok(()),
        Err(_) if content.limit() == 0 => Err(too_large()),
        Err(error @ neap_blobs::Error::WrongDigest(_)) => Err(Failure::bad_request(error)),
        Err(error @ neap_blobs::Error::Io(_)) => Err(Failure::unavailable(error)),
    };
    tokio::task::spawn_blocking(put).await??;
    let sent = app.blobs.back_up(&digest, was_here).await;
    sent.map_err(|error| Failure::unavailable(format!("cannot store the upload in S3: {error}")))?;
    if !who.is_owner() {
        app.blobs.note_upload(&digest, &who.user.name)?;
    }
    Ok(StatusCode::NO_CONTENT)
}
