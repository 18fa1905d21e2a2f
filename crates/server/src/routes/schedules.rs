//! What is scheduled, pausing it, and backfills.

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use neap_api::{self as api, BackfillRequest, Filled, PauseRequest};
use neap_core::{Backfill, Filling, Rights, Submission, Target};
use neap_model::{Origin, Run};
use neap_spec::{FullPath, Role, Time};

use super::Shared;
use super::extract::{Body, Path, Query};
use super::gate::Who;
use super::pages::PageQuery;
use crate::engine::Turn;
use crate::failure::Result;
use crate::views;

/// List the jobs and workflows that have schedules
#[utoipa::path(get, path = "/api/v1/schedules", tag = "schedules", operation_id = "list_schedules", params(PageQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Definition>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn list(
    State(app): Shared,
    who: Who,
    uri: Uri,
    Query(query): Query<PageQuery>,
) -> Result<Response> {
    app.definitions(who, |manifest| manifest.schedule().is_some(), &uri, query).await
}

/// Get a job or workflow that has a schedule
#[utoipa::path(get, path = "/api/v1/schedules/{*path}", tag = "schedules", operation_id = "get_schedule", params(("path" = FullPath, Path)), responses(
    (status = 200, description = "Its latest version", body = api::Definition),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn get(
    State(app): Shared,
    who: Who,
    Path(name): Path<String>,
) -> Result<Json<api::Definition>> {
    let find = move |turn: &mut Turn| {
        let definition = turn.core.catalog().find_for(&who, &name)?;
        turn.core.schedule(&definition.path())?;
        Ok(views::definition(&definition, turn.core.schedule_status(&definition.path())))
    };
    app.engine.call(find).await.map(Json)
}

/// Pause or resume a schedule
///
/// What would have been due meanwhile is not run. Runs that have begun go on.
#[utoipa::path(post, path = "/api/v1/schedules/{*path}", tag = "schedules", operation_id = "pause_schedule", params(("path" = FullPath, Path)), request_body = PauseRequest, responses(
    (status = 200, description = "As it is now", body = api::Definition),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn pause(
    State(app): Shared,
    who: Who,
    Path(name): Path<String>,
    body: Body,
) -> Result<Json<api::Definition>> {
    let PauseRequest { paused } = body.read(Ok)?;
    let pause = move |turn: &mut Turn, rights: &Rights| {
        let definition = turn.core.catalog().find_for(rights, &name)?;
        let path = definition.path();
        rights.require(Role::Submitter, &path.queue)?;
        turn.core.pause(&path, paused, turn.now)?;
        turn.audit(rights, if paused { "pause" } else { "resume" }, &path, Some(&path.queue));
        Ok(views::definition(&definition, turn.core.schedule_status(&path)))
    };
    app.call_as(who, pause).await.map(Json)
}

impl Turn<'_> {
    /// The definition that a request names, its due times in the range, and the stored runs of those.
    fn range_of(
        &mut self,
        rights: &Rights,
        request: &BackfillRequest,
    ) -> Result<(FullPath, Backfill, Vec<Time>, Vec<Run>)> {
        let BackfillRequest { from, to, parallel, newest_first, rerun, dry_run, .. } = *request;
        let backfill = Backfill {
            from,
            to,
            parallel,
            is_newest_first: newest_first,
            reruns: rerun,
            is_dry_run: dry_run,
        };
        let path = self.core.catalog().find_for(rights, &request.name)?.path();
        let times = backfill.due_times(self.core.schedule(&path)?, self.now)?;
        let (one, other) = (times[0], times[times.len() - 1]);
        let stored = self.store.runs_due(&path, one.min(other), one.max(other))?;
        Ok((path, backfill, times, stored))
    }
}

/// Run a schedule's past due times
///
/// Those whose runs have not ended are left alone, so it is safe to send again.
#[utoipa::path(post, path = "/api/v1/backfills", tag = "schedules", operation_id = "backfill", request_body = BackfillRequest, responses(
    (status = 200, description = "Each due time, in the order in which they run", body = Vec<Filled>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn backfill(State(app): Shared, who: Who, body: Body) -> Result<Json<Vec<Filled>>> {
    let (request, server): (BackfillRequest, _) = (body.read(Ok)?, app.clone());
    let backfill = move |turn: &mut Turn, rights: &Rights| {
        let (path, backfill, times, stored) = turn.range_of(rights, &request)?;
        let mut submission = Submission {
            params: request.params,
            ..Submission::of(Target::Applied(path.to_string()), rights.user.name.clone())
        };
        turn.core.authorize_run(rights, &mut submission, &[], &*server.accounts)?;
        let fillings = turn.core.backfill(&submission, &backfill, &times, stored, turn.now)?;
        if !request.dry_run {
            turn.audit_in_detail(
                rights,
                "backfill",
                &path,
                Some(&path.queue),
                &format!("{} to {}", request.from, request.to),
            );
        }
        let view = |(due_time, filling)| match filling {
            Filling::New(run) => Filled { due_time, action: api::Filling::Run, run },
            Filling::Succeeded(run) => Filled { due_time, action: api::Filling::Succeeded, run: Some(run) },
            Filling::Unfinished(run) => Filled { due_time, action: api::Filling::Unfinished, run: Some(run) },
        };
        Ok(times.into_iter().zip(fillings).map(view).collect())
    };
    app.call_as(who, backfill).await.map(Json)
}

/// Cancel what backfills have left to do in a range
#[utoipa::path(post, path = "/api/v1/backfills/cancel", tag = "schedules", operation_id = "cancel_backfill", request_body = BackfillRequest, responses(
    (status = 200, description = "The runs that are cancelled, or would be", body = Vec<Filled>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn cancel_backfill(State(app): Shared, who: Who, body: Body) -> Result<Json<Vec<Filled>>> {
    let request: BackfillRequest = body.read(Ok)?;
    let cancel = move |turn: &mut Turn, rights: &Rights| {
        let (path, _, _, mut runs) = turn.range_of(rights, &request)?;
        runs.retain(|run| {
            matches!(run.origin, Origin::Backfill { .. }) && turn.core.queue_of(run.id).is_some()
        });
        runs.iter().try_for_each(|run| rights.require_control(run))?;
        if !request.dry_run && !runs.is_empty() {
            runs.iter().for_each(|run| turn.core.cancel(run.id, turn.now));
            turn.audit_in_detail(
                rights,
                "cancel backfill",
                &path,
                Some(&path.queue),
                &format!("{} to {}", request.from, request.to),
            );
        }
        Ok(runs
            .iter()
            .map(|run| Filled { due_time: run.due().time, action: api::Filling::Cancel, run: Some(run.id) })
            .collect())
    };
    app.call_as(who, cancel).await.map(Json)
}
