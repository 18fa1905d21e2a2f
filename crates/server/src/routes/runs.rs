//! Submitting, listing, explaining, cancelling and deleting runs.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use neap_api::{self as api, Detail, RunQuery};
use neap_core::{Submission, Target};
use neap_logs::Log;
use neap_model::AttemptId;
use neap_spec::{self as spec, FullPath, Invalid, Manifest, RunId, Time, limits};
use neap_store::RunFilter;
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use super::extract::{Body, Path, Query};
use super::pages::{page, page_size};
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::{App, views};

/// A page of whole runs ends early once it has this many steps and attempts.
const PAGE_WEIGHT: usize = 50_000;
const LONGEST_KEY: usize = 200;

impl App {
    pub(crate) async fn run(&self, id: RunId) -> Result<api::Run> {
        let run = self
            .readers
            .read(move |store| Ok(store.history(id)?.map(|history| views::run(&history))))
            .await?;
        let mut runs = [run.ok_or_else(|| Failure::no_run(id))?];
        self.explain(&mut runs).await;
        let [run] = runs;
        Ok(run)
    }

    /// Fills in `waiting`.
    async fn explain(&self, runs: &mut [api::Run]) {
        let is_busy = |run: &api::Run| {
            run.steps.iter().flat_map(|step| &step.attempts).any(|attempt| !attempt.state.has_ended())
        };
        let idle: Vec<_> = runs.iter_mut().filter(|run| !run.state.has_ended() && !is_busy(run)).collect();
        if !idle.is_empty() {
            let reasons = self.why_idle(idle.iter().map(|run| run.id).collect()).await;
            idle.into_iter().zip(reasons).for_each(|(run, reason)| run.waiting = reason);
        }
    }

    /// If the loop cannot answer, that is itself the reason.
    pub(crate) async fn why_idle(&self, runs: Vec<RunId>) -> Vec<Option<String>> {
        let count = runs.len();
        let ask = move |(), core: &neap_core::Core, _: &_| {
            runs.iter()
                .map(|run| core.why_idle(*run, Time::now()).map(|waiting| waiting.to_string()))
                .collect()
        };
        self.engine
            .call_then(|_| Ok(()), ask)
            .await
            .unwrap_or_else(|failure| vec![Some(failure.body.error); count])
    }

    fn read_submission(&self, request: api::Submission) -> Result<Submission> {
        if request
            .key
            .as_ref()
            .is_some_and(|key| key.is_empty() || key.len() > LONGEST_KEY || key.contains('\0'))
        {
            return Err(Failure::bad_request(format!("`key` must be text of 1 to {LONGEST_KEY} bytes")));
        }
        if request.caller.env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
            > limits::COMMAND_BYTES
        {
            return Err(Failure::bad_request(format!(
                "the environment is larger than {} KiB",
                limits::COMMAND_BYTES >> 10
            )));
        }
        let target = match (request.manifest, request.name) {
            (Some(json), None) => {
                Target::Given(Manifest::from_json(&json)?.into(), self.uploaded(request.files)?)
            }
            (None, Some(name)) => Target::Applied(name),
            _ => return Err(Failure::bad_request("give either `manifest` or `name`")),
        };
        let queue = |(position, json)| {
            let problems = match Manifest::from_json(json) {
                Ok(Manifest::Queue(queue)) => return Ok(queue),
                Ok(_) => vec![Invalid::new("`queues` takes only queues").at(["kind"])],
                Err(problems) => problems,
            };
            Err(problems
                .into_iter()
                .map(|problem| problem.in_document(position + 1))
                .collect::<Vec<_>>()
                .into())
        };
        let queues = request.queues.iter().enumerate().map(queue).collect::<Result<_>>()?;
        let api::Submission { queue, params, overrides, caller, key, .. } = request;
        Ok(Submission { target, user: spec::Name::owner(), queues, queue, params, overrides, caller, key })
    }
}

/// Start a run
///
/// The answer comes once the run is on disk.
#[utoipa::path(post, path = "/api/v1/runs", tag = "runs", operation_id = "submit_run", request_body = api::Submission, responses(
    (status = 201, description = "The new run", body = api::Run),
    (status = 200, description = "The run of an earlier submission with this `key`", body = api::Run),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn submit(State(app): Shared, body: Body) -> Result<(StatusCode, Json<api::Run>)> {
    let submission = body.read(|request| app.read_submission(request))?;
    let decide = move |turn: &mut Turn| {
        if let Some(key) = &submission.key {
            let in_batch = turn.core.uncommitted().runs.values().find(|run| run.key.as_ref() == Some(key));
            if let Some(earlier) = in_batch.map(|run| run.id).or(turn.store.run_with_key(key)?) {
                return Ok((earlier, false));
            }
        }
        Ok((turn.core.submit(&submission, turn.now)?, true))
    };
    let describe = |(id, is_new), core: &neap_core::Core, changes: &neap_model::Changes| {
        let history = changes.new_run(id).filter(|_| is_new).ok_or(id)?;
        Ok((history, core.why_idle(id, Time::now())))
    };
    Ok(match app.engine.call_then(decide, describe).await? {
        Ok((history, waiting)) => {
            let waiting = waiting.map(|waiting| waiting.to_string());
            (StatusCode::CREATED, Json(api::Run { waiting, ..views::run(&history) }))
        }
        Err(earlier) => (StatusCode::OK, Json(app.run(earlier).await?)),
    })
}

/// See what a submission would do
#[utoipa::path(post, path = "/api/v1/runs/preview", tag = "runs", operation_id = "preview_run", request_body = api::Submission, responses(
    (status = 200, description = "Nothing was changed", body = api::Preview),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn preview(State(app): Shared, body: Body) -> Result<Json<api::Preview>> {
    let submission = body.read(|request| app.read_submission(request))?;
    let preview = move |turn: &mut Turn| {
        let (run, plan) = turn.core.preview(&submission, turn.now)?;
        let plan = std::sync::Arc::new(plan);
        Ok((turn.core.why_preview(run, plan.clone()), plan))
    };
    let (waits, plan) = app.engine.call(preview).await?;
    Ok(Json(views::preview(&plan, waits.into_iter().map(|wait| views::wait(wait, |_| true)).collect())))
}

/// List runs, the newest first
#[utoipa::path(get, path = "/api/v1/runs", tag = "runs", operation_id = "list_runs", params(RunQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Run>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn list(State(app): Shared, uri: Uri, Query(query): Query<RunQuery>) -> Result<Response> {
    let size = page_size(query.limit)?;
    let mut filter =
        RunFilter { queue: query.queue, state: query.state, before: query.before, ..RunFilter::default() };
    if let Some(text) = &query.name {
        let path: FullPath = text.parse().map_err(Failure::bad_request)?;
        filter.name = Some(path.name);
        if text.contains('/') {
            (filter.queue, filter.is_exact) = (Some(path.queue), true);
        }
    }
    let read = move |store: &mut neap_store::Store| {
        let (mut runs, mut weight) = (Vec::new(), 0);
        for record in store.runs(&filter, size + 1)? {
            if runs.len() == size || weight >= PAGE_WEIGHT {
                return Ok((runs, true));
            }
            if query.detail == Detail::Run {
                runs.push(views::summary(&record));
            } else if let Some(history) = store.history(record.id)? {
                weight += history.steps.len() + history.attempts.len();
                runs.push(views::run(&history));
            }
        }
        Ok((runs, false))
    };
    let (mut runs, has_more) = app.readers.read(read).await?;
    app.explain(&mut runs).await;
    let next = runs.last().filter(|_| has_more).map(|last| ("before", last.id.to_string()));
    Ok(page(runs, &uri, next))
}

/// Get a run, with its steps and attempts
#[utoipa::path(get, path = "/api/v1/runs/{id}", tag = "runs", operation_id = "get_run", params(("id" = RunId, Path)), responses(
    (status = 200, description = "The run", body = api::Run),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn get(State(app): Shared, Path(id): Path<RunId>) -> Result<Json<api::Run>> {
    app.run(id).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AttemptQuery {
    /// Only attempts with a higher serial.
    after: Option<u32>,
    /// From 1 to 1,000; 100 by default.
    limit: Option<usize>,
}

/// List a run's attempts, the oldest first
#[utoipa::path(get, path = "/api/v1/runs/{id}/attempts", tag = "runs", operation_id = "list_attempts", params(("id" = RunId, Path), AttemptQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Attempt>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn attempts(
    State(app): Shared,
    uri: Uri,
    Path(id): Path<RunId>,
    Query(query): Query<AttemptQuery>,
) -> Result<Response> {
    let size = page_size(query.limit)?;
    let read = move |store: &mut neap_store::Store| {
        store.run(id)?.map(|_| store.attempts(id, query.after.unwrap_or(0), size + 1)).transpose()
    };
    let attempts = app.readers.read(read).await?.ok_or_else(|| Failure::no_run(id))?;
    let next = attempts.get(size).map(|_| ("after", attempts[size - 1].id.serial.to_string()));
    Ok(page(attempts.iter().take(size).map(views::attempt).collect(), &uri, next))
}

/// Cancel a run
///
/// It ends once its processes have. A run that has ended stays as it is.
#[utoipa::path(post, path = "/api/v1/runs/{id}/cancel", tag = "runs", operation_id = "cancel_run", params(("id" = RunId, Path)), responses(
    (status = 200, description = "The run, with the cancellation on disk", body = api::Run),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn cancel(State(app): Shared, Path(id): Path<RunId>) -> Result<Json<api::Run>> {
    let cancel = move |turn: &mut Turn| {
        turn.core.cancel(id, turn.now);
        Ok(())
    };
    app.engine.call(cancel).await?;
    app.run(id).await.map(Json)
}

/// Ask why a run waits, or why it failed
#[utoipa::path(get, path = "/api/v1/runs/{id}/why", tag = "runs", operation_id = "explain_run", params(("id" = RunId, Path)), responses(
    (status = 200, description = "A reason for each step that has one", body = api::Why),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn why(State(app): Shared, Path(id): Path<RunId>) -> Result<Json<api::Why>> {
    let run = app.run(id).await?;
    let waits = app.engine.call_then(|_| Ok(()), move |(), core, _| core.why(id, Time::now())).await?;
    let waits = waits.into_iter().map(|wait| views::wait(wait, |_| true));
    let reasons = views::failures(&run).into_iter().chain(waits).collect();
    Ok(Json(api::Why { id, state: run.state, waiting: run.waiting, reasons }))
}

/// Delete a run that has ended, with its logs and directories
#[utoipa::path(delete, path = "/api/v1/runs/{id}", tag = "runs", operation_id = "delete_run", params(("id" = RunId, Path)), responses(
    (status = 200, description = "It is gone", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete(State(app): Shared, Path(id): Path<RunId>) -> Result<Json<api::Applied>> {
    let run = app.run(id).await?;
    if run.state.has_ended() {
        // The files go first: that frees a full disk, and after a crash the run is still there to delete.
        let serials = run.steps.iter().flat_map(|step| &step.attempts).map(|attempt| attempt.serial);
        let mut directories: Vec<_> =
            serials.map(|serial| app.places.task(AttemptId { run: id, serial })).collect();
        directories.push(Log::directory(&app.places.logs(), id));
        tokio::task::spawn_blocking(move || {
            directories.iter().try_for_each(|path| neap_local::remove_directory(path))
        })
        .await??;
    }
    app.engine.call(move |turn| Ok(turn.core.delete_run(id)?)).await?;
    Ok(Json(super::catalog::deleted("run", id)))
}
