//! Runtimes, outside clusters, and links to Spark's UIs.

use axum::Json;
use axum::extract::State;
use indexmap::IndexMap;
use neap_api as api;
use neap_core::{Core, Rights};
use neap_spark::secrecy::shown;
use neap_spec::{Cluster, Name, RunId, Runtime};
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use super::catalog::deleted;
use super::extract::{Path, Query};
use super::gate::Who;
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::sites::{site, spark_attempts};

fn hide(values: &mut IndexMap<String, String>) {
    values.iter_mut().for_each(|(name, value)| *value = shown(name, value).into());
}

fn runtime_view(runtime: &Runtime) -> Runtime {
    let mut view = runtime.clone();
    [&mut view.conf, &mut view.locked, &mut view.env].into_iter().for_each(hide);
    let urls = view.juicefs.iter_mut().map(|juicefs| &mut juicefs.meta).chain(&mut view.python);
    urls.for_each(|url| *url = shown("", url).into());
    view
}

/// The queues of other tenants are left out.
fn cluster_view(core: &Core, cluster: &Cluster, who: &Who) -> api::Cluster {
    let mut spec = cluster.clone();
    [&mut spec.conf, &mut spec.env].into_iter().for_each(hide);
    spec.queues.retain(|queue| who.may(neap_spec::Role::Viewer, queue));
    api::Cluster { spec, used: core.cluster_use(cluster) }
}

/// List the runtimes
#[utoipa::path(get, path = "/api/v1/runtimes", tag = "spark", operation_id = "list_runtimes", responses(
    (status = 200, description = "With their secrets hidden", body = Vec<Runtime>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn runtimes(State(app): Shared) -> Result<Json<Vec<Runtime>>> {
    let list = |turn: &mut Turn| {
        Ok(turn.core.catalog().platform.runtimes.values().map(|one| runtime_view(&one.spec)).collect())
    };
    app.engine.call(list).await.map(Json)
}

/// Get a runtime
#[utoipa::path(get, path = "/api/v1/runtimes/{name}", tag = "spark", operation_id = "get_runtime", params(("name" = Name, Path)), responses(
    (status = 200, description = "With its secrets hidden", body = Runtime),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn runtime(State(app): Shared, Path(name): Path<Name>) -> Result<Json<Runtime>> {
    app.engine
        .call(move |turn| Ok(Json(runtime_view(&turn.core.catalog().platform.runtime(&name)?.spec))))
        .await
}

/// Delete a runtime that no cluster names
#[utoipa::path(delete, path = "/api/v1/runtimes/{name}", tag = "spark", params(("name" = Name, Path)), responses(
    (status = 200, description = "It is gone; runs that have it go on", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete_runtime(
    State(app): Shared,
    who: Who,
    Path(name): Path<Name>,
) -> Result<Json<api::Applied>> {
    let delete = move |turn: &mut Turn, rights: &Rights| {
        turn.core.delete_runtime(&name)?;
        turn.audit(rights, "delete runtime", &name, None);
        Ok(Json(deleted("runtime", name)))
    };
    app.call_as(who, delete).await
}

/// List the outside clusters
#[utoipa::path(get, path = "/api/v1/clusters", tag = "spark", operation_id = "list_clusters", responses(
    (status = 200, description = "Each with what Neap's applications hold in it", body = Vec<api::Cluster>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn clusters(State(app): Shared, who: Who) -> Result<Json<Vec<api::Cluster>>> {
    let list = move |turn: &mut Turn| {
        Ok(turn
            .core
            .catalog()
            .platform
            .clusters
            .values()
            .map(|one| cluster_view(turn.core, one, &who))
            .collect())
    };
    app.engine.call(list).await.map(Json)
}

/// Get an outside cluster
#[utoipa::path(get, path = "/api/v1/clusters/{name}", tag = "spark", operation_id = "get_cluster", params(("name" = Name, Path)), responses(
    (status = 200, description = "The cluster", body = api::Cluster),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn cluster(
    State(app): Shared,
    who: Who,
    Path(name): Path<Name>,
) -> Result<Json<api::Cluster>> {
    app.engine
        .call(move |turn| {
            Ok(Json(cluster_view(turn.core, turn.core.catalog().platform.cluster(&name)?, &who)))
        })
        .await
}

/// Forget an outside cluster
#[utoipa::path(delete, path = "/api/v1/clusters/{name}", tag = "spark", params(("name" = Name, Path)), responses(
    (status = 200, description = "It is gone; runs that have it go on", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete_cluster(
    State(app): Shared,
    who: Who,
    Path(name): Path<Name>,
) -> Result<Json<api::Applied>> {
    let delete = move |turn: &mut Turn, rights: &Rights| {
        turn.core.delete_cluster(&name)?;
        turn.audit(rights, "delete cluster", &name, None);
        Ok(Json(deleted("cluster", name)))
    };
    app.call_as(who, delete).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LinkQuery {
    /// The latest attempt of this step, rather than of the run.
    step: Option<Name>,
}

/// Get a link to a run's Spark UI that signs its visitor in
#[utoipa::path(get, path = "/api/v1/runs/{id}/ui", tag = "spark", operation_id = "link_to_ui", params(("id" = RunId, Path), LinkQuery), responses(
    (status = 200, description = "It must be opened within ten minutes", body = api::Link),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn link(
    State(app): Shared,
    who: Who,
    Path(id): Path<RunId>,
    Query(query): Query<LinkQuery>,
) -> Result<Json<api::Link>> {
    app.visible_run(&who, id).await?;
    let history = app.history(id).await?;
    history
        .plan
        .spark
        .as_ref()
        .ok_or_else(|| Failure::not_found(format!("{id} runs no Spark, and so has no UI")))?;
    let serial = query.step.map(|step| {
        let latest = spark_attempts(&history).rfind(|attempt| attempt.step_name == step);
        latest
            .map(|attempt| attempt.id.serial)
            .ok_or_else(|| Failure::not_found(format!("{id} has started no Spark step `{step}`")))
    });
    Ok(Json(api::Link { url: app.signed_in_link(&who, &site(id, serial.transpose()?))? }))
}
