//! The versions of a job, workflow or service: listing, comparing, and going back to one.

use axum::Json;
use axum::extract::State;
use neap_api::{self as api, DiffQuery, RollbackRequest};
use neap_core::{Applied, Refusal, Rights};
use neap_model::Definition;
use neap_spec::{FullPath, Role};

use super::Shared;
use super::extract::{Body, Path, Query};
use super::gate::Who;
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::{App, views};

impl App {
    /// The oldest first. There is at least one.
    async fn versions(&self, who: &Who, name: String) -> Result<Vec<Definition>> {
        let who = who.clone();
        let latest = self.engine.call(move |turn| Ok(turn.core.catalog().find_for(&who, &name)?)).await?;
        let path = latest.path();
        let mut versions = self.readers.read(move |store| store.versions(&path)).await?;
        versions.retain(|one| one.version < latest.version);
        versions.push((*latest).clone());
        Ok(versions)
    }
}

/// By default, the one that is `back` before the latest.
fn pick(versions: &[Definition], version: Option<u32>, back: u32) -> Result<&Definition> {
    let (oldest, latest) = (&versions[0], &versions[versions.len() - 1]);
    let version = version.unwrap_or(latest.version - back);
    versions.iter().find(|one| one.version == version).ok_or_else(|| {
        Failure::not_found(match latest.version {
            1 => format!("`{}` has only one version", latest.path()),
            last => format!("`{}` has the versions {} to {last}", latest.path(), oldest.version),
        })
    })
}

fn difference(before: &Definition, after: &Definition) -> api::Applied {
    views::applied(&Applied::of(Some(before), after.manifest.clone(), &after.uploads))
}

/// List the versions of a job, workflow or service, the newest first
#[utoipa::path(get, path = "/api/v1/versions/{*path}", tag = "definitions", operation_id = "list_versions", params(("path" = FullPath, Path)), responses(
    (status = 200, description = "The latest 100", body = Vec<api::Version>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn list(
    State(app): Shared,
    who: Who,
    Path(name): Path<String>,
) -> Result<Json<Vec<api::Version>>> {
    let versions = app.versions(&who, name).await?;
    let view = |(at, one): (usize, &Definition)| api::Version {
        version: one.version,
        applied_at: one.applied_at,
        applied_by: one.applied_by.clone(),
        changes: at
            .checked_sub(1)
            .map(|before| difference(&versions[before], one).changes)
            .unwrap_or_default(),
        manifest: one.manifest.clone(),
    };
    Ok(Json(versions.iter().enumerate().rev().map(view).collect()))
}

/// Compare two versions of a job, workflow or service
#[utoipa::path(get, path = "/api/v1/diff/{*path}", tag = "definitions", operation_id = "compare_versions", params(("path" = FullPath, Path), DiffQuery), responses(
    (status = 200, description = "What changes from the one to the other", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn diff(
    State(app): Shared,
    who: Who,
    Path(name): Path<String>,
    Query(query): Query<DiffQuery>,
) -> Result<Json<api::Applied>> {
    let versions = app.versions(&who, name).await?;
    let after = pick(&versions, query.to, 0)?;
    Ok(Json(difference(pick(&versions, query.from.or(Some(after.version - 1)), 0)?, after)))
}

/// Apply an earlier version again, with its files
#[utoipa::path(post, path = "/api/v1/rollback", tag = "definitions", request_body = RollbackRequest, responses(
    (status = 200, description = "What changed, or would", body = Vec<api::Applied>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn rollback(State(app): Shared, who: Who, body: Body) -> Result<Json<Vec<api::Applied>>> {
    let RollbackRequest { name, to, dry_run } = body.read(Ok)?;
    let old = pick(&app.versions(&who, name).await?, to, 1)?.clone();
    let roll_back = move |turn: &mut Turn, rights: &Rights| {
        let (path, version) = (old.path(), old.version);
        rights.require(Role::Submitter, &path.queue)?;
        let failure =
            turn.core.service_status(&path, turn.now).and_then(|status| status.record.failure.as_ref());
        if to.is_none() && failure.is_some_and(|failure| failure.version == version) {
            let message = format!(
                "version {version} failed, and has been rolled back already; name a version with `--to`"
            );
            return Err(Refusal::Conflict(message).into());
        }
        let applied = turn.core.roll_back(rights, old, dry_run, turn.now)?;
        if !dry_run {
            turn.audit_in_detail(
                rights,
                "roll back",
                &path,
                Some(&path.queue),
                &format!("to version {version}"),
            );
        }
        Ok(applied.iter().map(views::applied).collect())
    };
    app.call_as(who, roll_back).await.map(Json)
}
