//! Submitting, listing, explaining, cancelling and deleting runs.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use neap_api::{self as api, Detail, RunQuery};
use neap_core::{Refusal, Rights, Submission, Target};
use neap_model::{Program, RunHistory};
use neap_spec::{FullPath, Invalid, Manifest, Role, RunId, Time, limits};
use neap_store::RunFilter;
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use super::extract::{Body, Path, Query};
use super::gate::Who;
use super::pages::{page, page_size};
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::sites::site;
use crate::{App, views};

/// A page of whole runs ends early once it has this many steps and attempts.
const PAGE_WEIGHT: usize = 50_000;
/// Of a run's attempts, and of a preview's steps, how many are shown with their launch.
const LAUNCHES: usize = 100;
const LONGEST_KEY: usize = 200;

impl App {
    pub(crate) async fn run(&self, id: RunId) -> Result<api::Run> {
        let view = |history: RunHistory| (views::run(&history), history.plan.spark.is_some());
        let run = self.readers.read(move |store| Ok(store.history(id)?.map(view))).await?;
        let (run, has_spark) = run.ok_or_else(|| Failure::no_run(id))?;
        let mut runs = [api::Run { ui: has_spark.then(|| self.site_url(&site(id, None))), ..run }];
        self.explain(&mut runs).await;
        let [run] = runs;
        Ok(run)
    }

    /// Fills in how its latest attempts were started.
    async fn add_launches(&self, run: &mut api::Run) -> Result<()> {
        let history = self.history(run.id).await?;
        if history.plan.spark.is_some() {
            self.restore_logs(run.id, run.state.has_ended()).await?;
        }
        let latest = &history.attempts[history.attempts.len().saturating_sub(LAUNCHES)..];
        for (record, launch) in latest
            .iter()
            .zip(neap_core::launches_of(history.clone(), latest))
            .filter_map(|(record, launch)| Some((record, launch?)))
        {
            let Some(attempt) =
                run.steps[record.step].attempts.iter_mut().rfind(|one| one.serial == record.id.serial)
            else {
                continue;
            };
            if matches!(launch.program, Program::Spark(_)) {
                let facts = self.facts(&history, record).await?;
                (attempt.application, attempt.driver) = (facts.application, facts.driver);
            }
            attempt.launch = self.runner.launch(launch).await.map(Box::new);
        }
        Ok(())
    }

    pub(crate) async fn run_for(&self, who: &Who, id: RunId) -> Result<api::Run> {
        if !who.user.is_admin {
            self.visible_run(who, id).await?;
        }
        self.run(id).await
    }

    /// Fills in `waiting`.
    async fn explain(&self, runs: &mut [api::Run]) {
        // A pod's node may have gone silent, and some attempts only wait.
        let is_busy = |run: &api::Run| {
            run.steps
                .iter()
                .flat_map(|step| &step.attempts)
                .any(|attempt| !attempt.state.has_ended() && attempt.pid.is_some())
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

    fn read_submission(&self, who: &Who, request: api::Submission) -> Result<Submission> {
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
                Target::Given(Manifest::from_json(&json)?.into(), self.uploaded(who, request.files)?)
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
        let api::Submission {
            queue, params, overrides, caller, key, attached: is_attached, due: due_at, ..
        } = request;
        // Each user has keys of their own. No name holds a slash.
        let key = key.map(|key| format!("{}/{key}", who.user.name));
        Ok(Submission {
            queues,
            queue,
            params,
            overrides,
            caller,
            key,
            is_attached,
            due_at,
            ..Submission::of(target, who.user.name.clone())
        })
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
pub(crate) async fn submit(State(app): Shared, who: Who, body: Body) -> Result<(StatusCode, Json<api::Run>)> {
    let mut submission = body.read(|request| app.read_submission(&who, request))?;
    let (server, caller) = (app.clone(), who.clone());
    let decide = move |turn: &mut Turn| {
        let rights = caller.rights_in(turn)?;
        if let Some(key) = &submission.key {
            let in_batch =
                turn.core.uncommitted().runs.values().find(|run| run.key.as_ref() == Some(key)).cloned();
            let stored = turn.store.run_with_key(key)?.map(|id| turn.store.run(id)).transpose()?.flatten();
            if let Some(earlier) = in_batch.or(stored) {
                let name = match &submission.target {
                    Target::Applied(name) => name.parse().ok(),
                    Target::Given(manifest, _) => manifest.path(),
                    Target::Called(path, _) => Some(path.clone()),
                };
                if name.is_some_and(|path| path.name != earlier.name) {
                    return Err(Refusal::Conflict(format!(
                        "this key has started {}, which is `{}`; choose another",
                        earlier.id, earlier.name
                    ))
                    .into());
                }
                return Ok((earlier.id, false));
            }
        }
        turn.core.authorize_run(&rights, &mut submission, &server.queue_rules, &*server.accounts)?;
        let queues: Vec<_> = submission.queues.iter().map(|queue| turn.core.queue_change(queue)).collect();
        let id = turn.core.submit(&submission, turn.now)?;
        queues.iter().for_each(|change| turn.audit_applied(&rights, change));
        let queue = turn.core.queue_of(id).cloned();
        turn.audit(&rights, "submit", id, queue.as_ref());
        Ok((id, true))
    };
    let describe = |(id, is_new), core: &neap_core::Core, changes: &neap_model::Changes| {
        let history = changes.new_run(id).filter(|_| is_new).ok_or(id)?;
        Ok((history, core.why_idle(id, Time::now())))
    };
    Ok(match app.engine.call_then(decide, describe).await? {
        Ok((history, waiting)) => {
            let waiting = waiting.map(|waiting| waiting.to_string());
            let ui = history.plan.spark.as_ref().map(|_| app.site_url(&site(history.run.id, None)));
            if history.plan.is_attached {
                app.expect_client(history.run.id);
            }
            (StatusCode::CREATED, Json(api::Run { waiting, ui, ..views::run(&history) }))
        }
        Err(earlier) => (StatusCode::OK, Json(app.run_for(&who, earlier).await?)),
    })
}

/// See what a submission would do
#[utoipa::path(post, path = "/api/v1/runs/preview", tag = "runs", operation_id = "preview_run", request_body = api::Submission, responses(
    (status = 200, description = "Nothing was changed", body = api::Preview),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn preview(State(app): Shared, who: Who, body: Body) -> Result<Json<api::Preview>> {
    let (mut submission, server) = (body.read(|request| app.read_submission(&who, request))?, app.clone());
    let preview = move |turn: &mut Turn, rights: &Rights| {
        turn.core.authorize_run(rights, &mut submission, &server.queue_rules, &*server.accounts)?;
        let (run, plan) = turn.core.preview(&submission, turn.now)?;
        let plan = std::sync::Arc::new(plan);
        let waits = turn.core.why_preview(run.clone(), plan.clone()).into_iter();
        Ok((
            waits.map(|wait| views::wait(wait, |queue| rights.may(Role::Viewer, queue))).collect(),
            run,
            plan,
        ))
    };
    let (reasons, run, plan) = app.call_as(who, preview).await?;
    let mut preview = views::preview(&plan, reasons);
    for (step, launch) in preview.steps.iter_mut().zip(neap_core::first_launches(run, plan, LAUNCHES)) {
        let Some(launch) = launch else { continue };
        match app.runner.preview(launch).await {
            Ok(launch) => step.launch = Some(launch),
            Err(error) => step.obstacle = Some(format!("{error:#}")),
        }
    }
    Ok(Json(preview))
}

/// List runs, the newest first
#[utoipa::path(get, path = "/api/v1/runs", tag = "runs", operation_id = "list_runs", params(RunQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Run>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn list(
    State(app): Shared,
    who: Who,
    uri: Uri,
    Query(query): Query<RunQuery>,
) -> Result<Response> {
    let size = page_size(query.limit)?;
    let mut filter =
        RunFilter { queue: query.queue, state: query.state, before: query.before, ..RunFilter::default() };
    filter.within = who.reach(Role::Viewer);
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

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LaunchQuery {
    /// Adds the command, environment and settings of its latest 100 attempts.
    launch: bool,
}

/// Get a run, with its steps and attempts
#[utoipa::path(get, path = "/api/v1/runs/{id}", tag = "runs", operation_id = "get_run", params(("id" = RunId, Path), LaunchQuery), responses(
    (status = 200, description = "The run", body = api::Run),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn get(
    State(app): Shared,
    who: Who,
    Path(id): Path<RunId>,
    Query(query): Query<LaunchQuery>,
) -> Result<Json<api::Run>> {
    let mut run = app.run_for(&who, id).await?;
    if query.launch {
        app.add_launches(&mut run).await?;
    }
    Ok(Json(run))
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
    who: Who,
    uri: Uri,
    Path(id): Path<RunId>,
    Query(query): Query<AttemptQuery>,
) -> Result<Response> {
    let size = page_size(query.limit)?;
    app.visible_run(&who, id).await?;
    let attempts =
        app.readers.read(move |store| store.attempts(id, query.after.unwrap_or(0), size + 1)).await?;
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
pub(crate) async fn cancel(State(app): Shared, who: Who, Path(id): Path<RunId>) -> Result<Json<api::Run>> {
    let run = app.visible_run(&who, id).await?;
    let cancel = move |turn: &mut Turn, rights: &Rights| {
        rights.require_control(&run)?;
        neap_core::require_batch(&run)?;
        if run.stop.is_none() && turn.core.queue_of(id).is_some() {
            turn.audit(rights, "cancel", id, Some(&run.queue));
        }
        turn.core.cancel(id, turn.now);
        Ok(())
    };
    app.call_as(who, cancel).await?;
    app.run(id).await.map(Json)
}

/// Ask why a run waits, or why it failed
#[utoipa::path(get, path = "/api/v1/runs/{id}/why", tag = "runs", operation_id = "explain_run", params(("id" = RunId, Path)), responses(
    (status = 200, description = "A reason for each step that has one", body = api::Why),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn why(State(app): Shared, who: Who, Path(id): Path<RunId>) -> Result<Json<api::Why>> {
    let run = app.run_for(&who, id).await?;
    let waits = app.engine.call_then(|_| Ok(()), move |(), core, _| core.why(id, Time::now())).await?;
    let waits = waits.into_iter().map(|wait| views::wait(wait, |queue| who.may(Role::Viewer, queue)));
    let reasons = views::failures(&run).into_iter().chain(waits).collect();
    Ok(Json(api::Why { id, state: run.state, waiting: run.waiting, note: run.note, reasons }))
}

/// Delete a run that has ended, with its logs and directories
#[utoipa::path(delete, path = "/api/v1/runs/{id}", tag = "runs", operation_id = "delete_run", params(("id" = RunId, Path)), responses(
    (status = 200, description = "It is gone", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete(
    State(app): Shared,
    who: Who,
    Path(id): Path<RunId>,
) -> Result<Json<api::Applied>> {
    let _no_retries = app.clearing.lock().await;
    let run = app.visible_run(&who, id).await?;
    who.require_control(&run)?;
    if run.state.has_ended() {
        // The files go first: that frees a full disk, and after a crash the run is still there to delete.
        app.remove_files(id, true).await?;
    }
    let delete = move |turn: &mut Turn, rights: &Rights| {
        turn.core.delete_run(id)?;
        turn.audit(rights, "delete run", id, Some(&run.queue));
        Ok(())
    };
    app.call_as(who, delete).await?;
    Ok(Json(super::catalog::deleted("run", id)))
}
