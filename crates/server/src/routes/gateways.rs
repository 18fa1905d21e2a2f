//! What a gateway in a process of its own asks.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use neap_api::{self as api, Admission, GatewayStatus, RouteUpdate, Visitor};
use neap_gateway::Proof;

use super::Shared;
use super::extract::Body;
use crate::failure::{Failure, Result};

/// Shorter than what load balancers take for a dead request.
const LONGEST_POLL: Duration = Duration::from_secs(20);

/// Tell how a gateway stands, and wait for changes to the routes
#[utoipa::path(post, path = "/api/v1/gateway/routes", tag = "gateways", operation_id = "follow_routes", request_body = GatewayStatus, responses(
    (status = 200, description = "What has changed since its revision, which may be nothing", body = RouteUpdate),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn routes(State(app): Shared, body: Body) -> Result<Json<RouteUpdate>> {
    let update = app.exchange(body.read(Ok)?, Some(LONGEST_POLL)).await;
    if app.stopping.is_cancelled() {
        Err(Failure::interrupted("the server is stopping"))
    } else {
        Ok(Json(update))
    }
}

/// Judge a caller of a service that is not public
#[utoipa::path(post, path = "/api/v1/gateway/visitors", tag = "gateways", operation_id = "admit_visitor", request_body = Visitor, responses(
    (status = 200, description = "The caller may go on", body = Admission),
    (status = "default", description = "A refusal, for the caller", body = api::Failure),
))]
pub(crate) async fn visitors(State(app): Shared, body: Body) -> Result<Json<Admission>> {
    let Visitor { service, token, pass, ticket } = body.read(Ok)?;
    let proof =
        token.as_deref().map(Proof::Token).or(pass.as_deref().map(Proof::Pass)).unwrap_or(Proof::Nothing);
    let pass = match ticket {
        Some(ticket) => app.redeem(&service.host(), &service, &ticket).map(Some),
        None => app.admit(&service, proof).map(|()| None),
    };
    // It is no refusal of the gateway's own token.
    pass.map(|pass| Json(Admission { pass })).map_err(|failure| Failure { denial: None, ..failure })
}
