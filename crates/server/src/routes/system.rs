//! The server itself.

use axum::Json;
use axum::extract::State;
use neap_api::{self as api, StopRequest};

use super::Shared;
use super::extract::Body;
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
/// Tasks run on, and the next server adopts them, unless `all` is set.
#[utoipa::path(post, path = "/api/v1/server/stop", tag = "server", operation_id = "stop_server", request_body = StopRequest, responses(
    (status = 200, description = "It is about to exit", body = api::Info),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn stop(State(app): Shared, body: Body) -> Result<Json<api::Info>> {
    if body.read(|request: StopRequest| Ok(request.all))? {
        let cancel_all = |turn: &mut Turn| {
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
    app.stopping.cancel();
    Ok(Json(app.info.clone()))
}
