//! Nodes and pools, and the history that the simulator replays.

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use neap_api::{self as api, CordonRequest};
use neap_core::{Core, Rights};
use neap_spec::{Name, Pool, RunId, Time};
use neap_store::RunFilter;
use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;

use super::Shared;
use super::catalog::deleted;
use super::extract::{Body, Path, Query};
use super::gate::Who;
use super::pages::page;
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::inspector::Inspector;
use crate::trace;

const TRACE_PAGE: usize = 500;

fn node_views<'a>(core: &'a Core, runner: &'a Inspector) -> impl Iterator<Item = api::Node> {
    core.nodes().map(|status| api::Node {
        standbys: runner
            .standbys()
            .into_iter()
            .map(|(memory, ready)| api::Standby { memory, ready })
            .collect(),
        name: status.node.name.clone(),
        size: status.node.size.clone(),
        used: status.used,
        labels: status.node.labels.clone(),
        taints: status.node.taints.clone(),
        pools: status.pools.into_iter().cloned().collect(),
        cordoned: status.is_cordoned,
        set_aside_until: status.aside_until,
    })
}

fn node_view(core: &Core, runner: &Inspector, name: &Name) -> Result<Json<api::Node>> {
    node_views(core, runner)
        .find(|node| node.name == *name)
        .map(Json)
        .ok_or_else(|| Failure::not_found(format!("there is no node `{name}`")))
}

fn pool_view(core: &Core, pool: &Pool, now: Time) -> api::Pool {
    let (is_open, changes_at) = pool.state(now);
    let members = core
        .nodes()
        .filter(|status| pool.holds(status.node))
        .map(|status| status.node.name.clone())
        .collect();
    api::Pool { spec: pool.clone(), is_open, changes_at, members }
}

/// List the nodes
#[utoipa::path(get, path = "/api/v1/nodes", tag = "nodes", operation_id = "list_nodes", responses(
    (status = 200, description = "Each with its size and what is held on it", body = Vec<api::Node>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn nodes(State(app): Shared) -> Result<Json<Vec<api::Node>>> {
    let runner = app.runner.clone();
    app.engine.call(move |turn| Ok(Json(node_views(turn.core, &runner).collect()))).await
}

/// Get a node
#[utoipa::path(get, path = "/api/v1/nodes/{name}", tag = "nodes", operation_id = "get_node", params(("name" = Name, Path)), responses(
    (status = 200, description = "The node", body = api::Node),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn node(State(app): Shared, Path(name): Path<Name>) -> Result<Json<api::Node>> {
    let runner = app.runner.clone();
    app.engine.call(move |turn| node_view(turn.core, &runner, &name)).await
}

/// Cordon, drain or uncordon a node
#[utoipa::path(post, path = "/api/v1/nodes/{name}/cordon", tag = "nodes", operation_id = "cordon_node", params(("name" = Name, Path)), request_body = CordonRequest, responses(
    (status = 200, description = "The node; evicted tasks may still be stopping", body = api::Node),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn cordon(
    State(app): Shared,
    who: Who,
    Path(name): Path<Name>,
    body: Body,
) -> Result<Json<api::Node>> {
    let CordonRequest { cordoned, drain } = body.read(Ok)?;
    let runner = app.runner.clone();
    let cordon = move |turn: &mut Turn, rights: &Rights| {
        turn.core.cordon(&name, cordoned || drain, drain)?;
        turn.audit(
            rights,
            if drain {
                "drain"
            } else if cordoned {
                "cordon"
            } else {
                "uncordon"
            },
            &name,
            None,
        );
        node_view(turn.core, &runner, &name)
    };
    app.call_as(who, cordon).await
}

/// List the pools
#[utoipa::path(get, path = "/api/v1/pools", tag = "nodes", operation_id = "list_pools", responses(
    (status = 200, description = "Each with its nodes, and whether it is open", body = Vec<api::Pool>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn pools(State(app): Shared) -> Result<Json<Vec<api::Pool>>> {
    let list = |turn: &mut Turn| {
        Ok(Json(
            turn.core.catalog().pools.values().map(|pool| pool_view(turn.core, pool, turn.now)).collect(),
        ))
    };
    app.engine.call(list).await
}

/// Get a pool
#[utoipa::path(get, path = "/api/v1/pools/{name}", tag = "nodes", operation_id = "get_pool", params(("name" = Name, Path)), responses(
    (status = 200, description = "The pool", body = api::Pool),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn pool(State(app): Shared, Path(name): Path<Name>) -> Result<Json<api::Pool>> {
    app.engine.call(move |turn| Ok(Json(pool_view(turn.core, turn.core.pool(&name)?, turn.now)))).await
}

/// Delete a pool that no queue lists
#[utoipa::path(delete, path = "/api/v1/pools/{name}", tag = "nodes", params(("name" = Name, Path)), responses(
    (status = 200, description = "It is gone", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete_pool(
    State(app): Shared,
    who: Who,
    Path(name): Path<Name>,
) -> Result<Json<api::Applied>> {
    let delete = move |turn: &mut Turn, rights: &Rights| {
        turn.core.delete_pool(&name)?;
        turn.audit(rights, "delete pool", &name, None);
        Ok(Json(deleted("pool", name)))
    };
    app.call_as(who, delete).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TraceQuery {
    /// Only runs that were submitted from then on.
    since: Option<Time>,
    /// Only older runs than this one.
    before: Option<RunId>,
}

/// Get this server's history as a trace
///
/// The first page begins with the nodes, pools and queues as they are now. Runs that have not ended are left out.
#[utoipa::path(get, path = "/api/v1/trace", tag = "server", operation_id = "get_trace", params(TraceQuery), responses(
    (status = 200, description = "A page of documents; the `Link` header leads to the next", body = Vec<Object>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn history(
    State(app): Shared,
    uri: Uri,
    Query(query): Query<TraceQuery>,
) -> Result<Response> {
    let is_first = query.before.is_none();
    let mut documents: Vec<Value> = app
        .engine
        .call(move |turn| Ok(if is_first { trace::setting(turn.core) } else { Vec::new() }))
        .await?;
    let read = move |store: &mut neap_store::Store| {
        let mut runs = store.runs(&RunFilter { before: query.before, ..RunFilter::default() }, TRACE_PAGE)?;
        runs.retain(|run| Some(run.created_at) >= query.since);
        let mut arrivals = Vec::new();
        for run in runs.iter().filter(|run| run.state.has_ended()) {
            arrivals.extend(store.history(run.id)?.as_ref().and_then(trace::arrival));
        }
        Ok((arrivals, runs.get(TRACE_PAGE - 1).map(|last| ("before", last.id.to_string()))))
    };
    let (arrivals, next) = app.readers.read(read).await?;
    documents.extend(arrivals);
    Ok(page(documents, &uri, next))
}
