//! The server itself. These judge the request; `front` then answers for, or stops, the replica that was asked.

use axum::Json;
use axum::extract::State;
use neap_api::{self as api, StopRequest};

use super::Shared;
use super::extract::Body;
use super::gate::Who;
use crate::engine::Turn;
use crate::failure::Result;

/// Describe the server
#[utoipa::path(get, path = "/api/v1/info", tag = "server", operation_id = "get_info", responses(
    (status = 200, description = "Where and what it is", body = api::Info),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn info(State(app): Shared) -> Json<api::Info> {
    Json(app.info.clone())
}

/// Stop the server
///
/// Tasks run on, and the next server adopts them, unless `all` is set. Of several replicas, it stops the one that is asked.
#[utoipa::path(post, path = "/api/v1/server/stop", tag = "server", operation_id = "stop_server", request_body = StopRequest, responses(
    (status = 200, description = "It is about to exit", body = api::Info),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn stop(State(app): Shared, who: Who, body: Body) -> Result<Json<api::Info>> {
    let all = body.read(|request: StopRequest| Ok(request.all))?;
    who.rights_now(&app)?.require_server_admin("stop the server", None)?;
    let note = app.call_as(who, move |turn, rights| {
        turn.audit(rights, "stop", if all { "the server and every run" } else { "the server" }, None);
        Ok(())
    });
    // A server that cannot commit must still stop.
    _ = tokio::time::timeout(std::time::Duration::from_secs(5), note).await;
    if all {
        let cancel_all = |turn: &mut Turn| {
            turn.core.close_services();
            turn.core
                .live_runs()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|run| turn.core.cancel(run, turn.now));
            Ok(turn.core.live_runs().next().is_some())
        };
        let mut latest = app.hub.latest();
        while app.engine.call(cancel_all).await? && latest.changed().await.is_ok() {}
    }
    Ok(Json(app.info.clone()))
}
