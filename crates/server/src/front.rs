//! What every request meets first. A replica answers for itself; all else goes to its own term or to the leader,
//! and waits a little while there is neither.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use neap_api::{Info, Replica, StopRequest};
use neap_gateway::Undelivered;
use neap_store::{Epoch, Location};
use tokio::time::{Instant, timeout, timeout_at};
use tower_service::Service;

use crate::Server;
use crate::election::Holder;
use crate::failure::{Failure, Result};
use crate::leader::{FORWARDED, Port};
use crate::role::Role;
use crate::routes::bearer_token;
use crate::term::Term;

/// Enough for a lease to run out and the next leader to load.
const HOLD: Duration = Duration::from_secs(15);
const BETWEEN_TRIES: Duration = Duration::from_millis(100);
/// The owner can look at a replica, and stop it, even if no leader answers within this.
const OWNERS_HOLD: Duration = Duration::from_secs(2);
const SMALL_BODY: usize = 64 << 10;

type Shared = State<Arc<Server>>;

pub(crate) fn api(server: Arc<Server>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .fallback(answer)
        .with_state(server)
}

pub(crate) async fn gateway(server: Arc<Server>, request: Request) -> Response {
    let own = match &*server.role.borrow() {
        role @ Role::Leading(term) if role.can_serve() && !request.headers().contains_key(FORWARDED) => {
            Some(term.gateway.clone())
        }
        _ => None,
    };
    match own {
        Some(gateway) => gateway.answer(request).await,
        None => Box::pin(server.deliver(Port::Gateway, request)).await.into_response(),
    }
}

async fn ready(State(server): Shared) -> (StatusCode, &'static str) {
    match &*server.role.borrow() {
        _ if server.stopping.is_cancelled() => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        role @ Role::Leading(_) if role.can_serve() => (StatusCode::OK, "leading\n"),
        role if role.can_serve() => (StatusCode::OK, "following\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "no leader\n"),
    }
}

/// The leader judges the two requests that are about one replica, and the replica that was asked fulfils them.
async fn answer(State(server): Shared, mut request: Request) -> Result<Response> {
    let is_info = request.method() == Method::GET && request.uri().path() == "/api/v1/info";
    let is_stop = request.method() == Method::POST && request.uri().path() == "/api/v1/server/stop";
    if !(is_info || is_stop) || request.headers().contains_key(FORWARDED) {
        return server.deliver(Port::Api, request).await;
    }
    let token = bearer_token(request.headers()).map(neap_blobs::digest_of);
    let mut needs_leader = token.as_ref() != Some(&server.shared.credentials.owners_token);
    if is_stop && !needs_leader {
        let body = axum::body::to_bytes(std::mem::take(request.body_mut()), SMALL_BODY)
            .await
            .map_err(Failure::bad_request)?;
        needs_leader =
            !body.is_empty() && !serde_json::from_slice(&body).is_ok_and(|stop: StopRequest| !stop.all);
        *request.body_mut() = body.into();
    }
    let verdict = server.deliver(Port::Api, request);
    if needs_leader {
        let verdict = verdict.await?;
        if !verdict.status().is_success() {
            return Ok(verdict);
        }
    } else {
        _ = timeout(OWNERS_HOLD, verdict).await;
    }
    if is_stop {
        server.stopping.cancel();
    }
    Ok(Json(server.describe()).into_response())
}

impl Server {
    async fn deliver(&self, port: Port, mut request: Request) -> Result<Response> {
        let meant_for = request.headers_mut().remove(FORWARDED);
        let is_meant_for =
            |term: &Term| meant_for.as_ref().is_none_or(|epoch| *epoch == term.tenure.epoch.to_string());
        let (deadline, mut roles) = (Instant::now() + HOLD, self.role.subscribe());
        let mut obstacle = "no replica leads at the moment; is the database reachable?".to_string();
        loop {
            let role = roles.borrow_and_update().clone();
            let mut wait_until = deadline;
            match Some(role).filter(Role::can_serve) {
                None | Some(Role::Waiting) => {}
                Some(Role::Leading(term)) if is_meant_for(&term) => return term.answer(port, request).await,
                Some(Role::Following(leader)) if meant_for.is_none() => {
                    if self.holder.certificate.is_some() && leader.holder.certificate.is_none() {
                        return Err(Failure::unavailable(
                            "this replica has TLS and the leader has none, so nothing is forwarded",
                        ));
                    }
                    let Undelivered { reason, again } =
                        match leader.forward(port, request, &self.stopping).await {
                            Ok(response) => return Ok(response),
                            Err(undelivered) => undelivered,
                        };
                    obstacle = format!("the leader at {} does not answer: {reason}", leader.holder.api);
                    request = *again.ok_or_else(|| Failure::interrupted(&obstacle))?;
                    wait_until = deadline.min(Instant::now() + BETWEEN_TRIES);
                }
                Some(Role::Leading(_) | Role::Following(_)) => {
                    return Err(Failure::interrupted("the leader has changed"));
                }
            }
            if self.stopping.run_until_cancelled(timeout_at(wait_until, roles.changed())).await.is_none() {
                return Err(Failure::interrupted("the server is stopping"));
            }
            if Instant::now() >= deadline {
                return Err(Failure::interrupted(obstacle));
            }
        }
    }

    fn describe(&self) -> Info {
        let Location::Postgres(url) = &self.location else { return self.info.clone() };
        let leader = |holder: &Holder, epoch: Epoch| neap_api::Leader {
            url: crate::listeners::url(holder.api, holder.certificate.is_some()),
            host: holder.host.clone(),
            home: holder.home.clone(),
            epoch: epoch.0,
        };
        let (is_leader, leader) = match Some(&*self.role.borrow()).filter(|role| role.can_serve()) {
            None | Some(Role::Waiting) => (false, None),
            Some(Role::Following(other)) => (false, Some(leader(&other.holder, other.epoch))),
            Some(Role::Leading(term)) => (true, Some(leader(&self.holder, term.tenure.epoch))),
        };
        Info { replica: Some(Replica { database: url.to_string(), is_leader, leader }), ..self.info.clone() }
    }
}

impl Term {
    async fn answer(&self, port: Port, request: Request) -> Result<Response> {
        let answer = async {
            match port {
                Port::Api => self.api.clone().call(request).await.into_response(),
                Port::Gateway => self.gateway.clone().answer(request).await,
            }
        };
        self.tenure
            .while_held(answer)
            .await
            .ok_or_else(|| Failure::interrupted("this replica has lost the lead"))
    }
}
