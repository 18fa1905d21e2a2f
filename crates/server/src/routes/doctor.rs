//! Checks of what the server relies on.

use axum::Json;
use axum::extract::State;
use neap_api::{self as api, Finding};

use super::Shared;

/// Try out the storage and the cluster
///
/// On Kubernetes this starts two small pods, and may take a minute.
#[utoipa::path(post, path = "/api/v1/doctor", tag = "server", responses(
    (status = 200, description = "What each check has found", body = Vec<Finding>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn examine(State(app): Shared) -> Json<Vec<Finding>> {
    let try_out = async {
        let file = tempfile::NamedTempFile::new_in(&app.places.home)?;
        std::fs::write(&file, "doctor")?;
        let Some(bucket) = app.blobs.bucket() else { return Ok("the home takes files") };
        bucket.put("doctor", file.path()).await?;
        bucket.get("doctor", file.path()).await?;
        bucket.list("logs/none").await?;
        bucket.delete("doctor").await.map(|()| "the home and the bucket take files")
    };
    let remedy = "give the home room, and the keys of `s3` the rights to put, get, list and delete";
    let storage = Finding::of("storage", try_out.await.map(String::from), remedy);
    Json([storage].into_iter().chain(app.runner.examine().await).collect())
}
