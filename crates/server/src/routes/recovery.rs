//! Retrying a run, marking a step, and approving one.

use std::cell::RefCell;

use axum::Json;
use axum::extract::State;
use neap_api::{self as api, ApproveRequest, Mark, MarkRequest, RetryRequest};
use neap_core::{Core, Histories, Refusal, Rights};
use neap_model::RunHistory;
use neap_spec::{RunId, Time};

use super::Shared;
use super::extract::{Body, Path};
use super::gate::Who;
use crate::App;
use crate::engine::Turn;
use crate::failure::{Failure, Result};

const LONGEST_COMMENT: usize = 1000;

impl App {
    /// `decide` gets runs as they stand in its turn, and gives the detail for the audit trail.
    async fn take_up(
        &self,
        who: Who,
        (action, id): (&'static str, RunId),
        decide: impl FnOnce(&mut Core, &Rights, Histories, Time) -> std::result::Result<String, Refusal>
        + Send
        + 'static,
    ) -> Result<Json<api::Run>> {
        let run = self.visible_run(&who, id).await?;
        who.require_control(&run)?;
        let _files_stay = self.clearing.lock().await;
        self.unarchive(&run).await?;
        let take_up = move |turn: &mut Turn, rights: &Rights| {
            rights.require_control(&run)?;
            // A run that cannot be read is taken for one that is gone, and the reason is then given in its place.
            let (store, failure) = (RefCell::new(&mut *turn.store), RefCell::new(None));
            let stored = |id| -> Option<RunHistory> {
                store.borrow_mut().history(id).map_err(|error| failure.replace(Some(error))).ok()?
            };
            let decided = decide(turn.core, rights, &stored, turn.now);
            let detail = decided.map_err(|refusal| failure.take().map_or(refusal.into(), Failure::from))?;
            turn.audit_in_detail(rights, action, id, Some(&run.queue), &detail);
            Ok(())
        };
        self.call_as(who, take_up).await?;
        self.run(id).await.map(Json)
    }
}

/// Run again what failed, or a step, and all that follows
///
/// The run keeps its id, its definition and its files.
#[utoipa::path(post, path = "/api/v1/runs/{id}/retry", tag = "runs", operation_id = "retry_run", params(("id" = RunId, Path)), request_body = RetryRequest, responses(
    (status = 200, description = "The run, which goes on", body = api::Run),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn retry(
    State(app): Shared,
    who: Who,
    Path(id): Path<RunId>,
    body: Body,
) -> Result<Json<api::Run>> {
    let RetryRequest { from } = body.read(Ok)?;
    app.take_up(who, ("retry", id), move |core, _, histories, now| {
        core.retry(id, from.as_ref(), histories, now)
            .map(|()| from.map(|step| format!("from {step}")).unwrap_or_default())
    })
    .await
}

/// Have a step end as done or skipped, without running further
#[utoipa::path(post, path = "/api/v1/runs/{id}/mark", tag = "runs", operation_id = "mark_step", params(("id" = RunId, Path)), request_body = MarkRequest, responses(
    (status = 200, description = "The run, which goes on from there", body = api::Run),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn mark(
    State(app): Shared,
    who: Who,
    Path(id): Path<RunId>,
    body: Body,
) -> Result<Json<api::Run>> {
    let MarkRequest { step, mark } = body.read(Ok)?;
    let state = if mark == Mark::Done { neap_spec::State::Succeeded } else { neap_spec::State::Skipped };
    app.take_up(who, ("mark", id), move |core, rights, histories, now| {
        core.mark(rights, (id, &step), state, histories, now).map(|()| format!("{step} as {state}"))
    })
    .await
}

/// Give or refuse the approval that a step waits for
#[utoipa::path(post, path = "/api/v1/runs/{id}/approve", tag = "runs", operation_id = "approve_step", params(("id" = RunId, Path)), request_body = ApproveRequest, responses(
    (status = 200, description = "The run", body = api::Run),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn approve(
    State(app): Shared,
    who: Who,
    Path(id): Path<RunId>,
    body: Body,
) -> Result<Json<api::Run>> {
    let ApproveRequest { step, reject, comment } = body.read(Ok)?;
    if comment.as_ref().is_some_and(|comment| comment.len() > LONGEST_COMMENT) {
        return Err(Failure::bad_request(format!("a comment may be {LONGEST_COMMENT} bytes")));
    }
    let run = app.visible_run(&who, id).await?;
    let approve = move |turn: &mut Turn, rights: &Rights| {
        turn.core.approve(rights, (id, step.as_ref()), !reject, comment.as_deref(), turn.now)?;
        turn.audit_in_detail(
            rights,
            if reject { "reject" } else { "approve" },
            id,
            Some(&run.queue),
            &comment.unwrap_or_default(),
        );
        Ok(())
    };
    app.call_as(who, approve).await?;
    app.run(id).await.map(Json)
}
