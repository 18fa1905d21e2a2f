//! Listing, scaling, restarting, promoting and deleting services, one by one or by the tree.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use neap_api::{self as api, DeleteServiceQuery, ScaleRequest, ServiceQuery, ServiceRequest};
use neap_core::{Core, Refusal, Rights};
use neap_spec::{FullPath, QueuePath, Role, Time, limits};

use super::Shared;
use super::catalog::{deleted, find};
use super::extract::{Body, Path, Query};
use super::gate::Who;
use super::pages::{first_page, page_size};
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::{App, service_views};

/// One that has been deleted is found too, for as long as anything of it is left.
pub(super) fn find_service(core: &Core, rights: &Rights, name: &str) -> Result<FullPath> {
    find(core, rights, "service", name).map(|definition| definition.path()).or_else(|failure| {
        let is_meant = |path: &&FullPath| {
            (path.to_string() == name || path.name.as_str() == name)
                && core.catalog().definitions.get(*path).is_none_or(|one| one.manifest.as_service().is_none())
        };
        let left: Vec<_> = core
            .service_paths(None, None)
            .filter(|path| is_meant(path) && rights.may(Role::Viewer, &path.queue))
            .collect();
        if let [path] = left[..] { Ok(path.clone()) } else { Err(failure) }
    })
}

/// For that queue's admins.
fn tree(core: &Core, rights: &Rights, top: &QueuePath) -> Result<Vec<FullPath>> {
    core.catalog().queue_for(rights, top)?;
    rights.require(Role::Admin, top)?;
    Ok(core.service_paths(Some(top), None).cloned().collect())
}

impl App {
    fn describe(
        &self,
        core: &Core,
        path: &FullPath,
        view: fn(&neap_core::ServiceStatus) -> api::Service,
    ) -> Option<api::Service> {
        let now = Time::now();
        Some(self.with_domain(api::Service {
            waiting: core.service_waiting(path, now),
            ..view(&core.service_status(path, now)?)
        }))
    }

    pub(crate) fn with_domain(&self, service: api::Service) -> api::Service {
        api::Service { host: service.host.map(|host| format!("{host}.{}", self.domain)), ..service }
    }

    /// Answers with the services as `change` has left them.
    async fn change_services(
        self: &Arc<Self>,
        who: Who,
        change: impl FnOnce(&mut Turn, &Rights) -> Result<Vec<FullPath>> + Send + 'static,
    ) -> Result<Vec<api::Service>> {
        let app = self.clone();
        let describe = move |paths: Vec<FullPath>, core: &Core, _: &_| {
            paths.iter().filter_map(|path| app.describe(core, path, service_views::summary)).collect()
        };
        self.engine
            .call_then(move |turn| who.rights_in(turn).and_then(|rights| change(turn, &rights)), describe)
            .await
    }

    async fn act_on_service(
        self: &Arc<Self>,
        who: Who,
        body: Body,
        action: &'static str,
        act: fn(&mut Core, &Rights, &FullPath) -> std::result::Result<(), Refusal>,
    ) -> Result<Json<api::Service>> {
        let ServiceRequest { name } = body.read(Ok)?;
        let change = move |turn: &mut Turn, rights: &Rights| {
            let path = find(turn.core, rights, "service", &name)?.path();
            act(turn.core, rights, &path)?;
            turn.audit(rights, action, &path, Some(&path.queue));
            Ok(vec![path])
        };
        self.change_services(who, change)
            .await?
            .pop()
            .map(Json)
            .ok_or_else(|| Failure::not_found("it has been deleted meanwhile"))
    }
}

/// List services, in the order of the queue tree
#[utoipa::path(get, path = "/api/v1/services", tag = "services", operation_id = "list_services", params(ServiceQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Service>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn list(
    State(app): Shared,
    who: Who,
    uri: Uri,
    Query(query): Query<ServiceQuery>,
) -> Result<Response> {
    let (size, server) = (page_size(query.limit)?, app.clone());
    let list = move |(), core: &Core, _: &_| {
        let paths = core
            .service_paths(query.queue.as_ref(), query.after.as_ref())
            .filter(|path| who.may(Role::Viewer, &path.queue));
        paths
            .filter_map(|path| Some((path.clone(), server.describe(core, path, service_views::summary)?)))
            .take(size + 1)
            .collect::<Vec<_>>()
    };
    Ok(first_page(app.engine.call_then(|_| Ok(()), list).await?, size, &uri))
}

/// Get a service, with its instances and its manifest
#[utoipa::path(get, path = "/api/v1/services/{*path}", tag = "services", operation_id = "get_service", params(("path" = FullPath, Path)), responses(
    (status = 200, description = "The service", body = api::Service),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn get(
    State(app): Shared,
    who: Who,
    Path(name): Path<String>,
) -> Result<Json<api::Service>> {
    let (server, gone) = (app.clone(), Failure::not_found(format!("`{name}` has been deleted")));
    let found = app.engine.call_then(
        move |turn| find_service(turn.core, &who, &name),
        move |path, core, _| server.describe(core, &path, service_views::whole),
    );
    found.await?.map(Json).ok_or(gone)
}

/// Get a link to a service that signs its visitor in
#[utoipa::path(get, path = "/api/v1/links/{*path}", tag = "services", operation_id = "link_to_service", params(("path" = FullPath, Path)), responses(
    (status = 200, description = "It must be opened within ten minutes", body = api::Link),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn link(State(app): Shared, who: Who, Path(name): Path<String>) -> Result<Json<api::Link>> {
    let definition =
        app.call_as(who.clone(), move |turn, rights| find(turn.core, rights, "service", &name)).await?;
    let (service, host) = (
        definition.manifest.as_service().filter(|service| service.serving.web_port().is_some()),
        definition.path().host(),
    );
    let service =
        service.ok_or_else(|| Failure::not_found(format!("`{}` has no HTTP port", definition.path())))?;
    Ok(Json(api::Link {
        url: if service.public { app.site_url(&host) } else { app.signed_in_link(&who, &host)? },
    }))
}

/// Set how many instances a service has, or each of a tree
///
/// It holds until the service is next applied, and makes no version.
#[utoipa::path(post, path = "/api/v1/scale", tag = "services", request_body = ScaleRequest, responses(
    (status = 200, description = "Those that were scaled", body = Vec<api::Service>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn scale(State(app): Shared, who: Who, body: Body) -> Result<Json<Vec<api::Service>>> {
    let ScaleRequest { name, tree: top, instances } = body.read(Ok)?;
    let scale = move |turn: &mut Turn, rights: &Rights| {
        let paths = match (name, top) {
            _ if instances > Some(limits::INSTANCES) => {
                return Err(Failure::bad_request(format!(
                    "a service may have {} instances",
                    limits::INSTANCES
                )));
            }
            (Some(name), None) => vec![find(turn.core, rights, "service", &name)?.path()],
            (None, Some(top)) if instances.is_none_or(|count| count == 0) => tree(turn.core, rights, &top)?,
            _ => return Err(Failure::bad_request("scale one service by its name, or a tree to 0 or back")),
        };
        for path in &paths {
            turn.core.scale(rights, path, instances)?;
            turn.audit_in_detail(
                rights,
                "scale",
                path,
                Some(&path.queue),
                &instances.map_or("back".into(), |count| format!("to {count}")),
            );
        }
        Ok(paths)
    };
    app.change_services(who, scale).await.map(Json)
}

/// Replace a service's instances, as an upgrade does
#[utoipa::path(post, path = "/api/v1/restart", tag = "services", request_body = ServiceRequest, responses(
    (status = 200, description = "It has begun", body = api::Service),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn restart(State(app): Shared, who: Who, body: Body) -> Result<Json<api::Service>> {
    app.act_on_service(who, body, "restart", Core::restart_service).await
}

/// Let an upgrade go on past its canaries
#[utoipa::path(post, path = "/api/v1/promote", tag = "services", request_body = ServiceRequest, responses(
    (status = 200, description = "It goes on", body = api::Service),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn promote(State(app): Shared, who: Who, body: Body) -> Result<Json<api::Service>> {
    app.act_on_service(who, body, "promote", Core::promote).await
}

impl Turn<'_> {
    fn delete_services(
        &mut self,
        rights: &Rights,
        paths: Vec<FullPath>,
        with_data: bool,
    ) -> Result<Vec<api::Applied>> {
        let defined = paths
            .iter()
            .filter_map(|path| self.core.catalog().definitions.get(path))
            .filter(|one| one.manifest.as_service().is_some());
        let defined: Vec<_> = defined.cloned().collect();
        self.core.require_unnamed(rights, &defined, &BTreeSet::new())?;
        defined.iter().for_each(|definition| self.delete_definition(rights, definition));
        let mut answers = Vec::new();
        for path in paths {
            let has_volumes =
                self.core.service_status(&path, self.now).is_some_and(|status| status.record.has_volumes);
            let change = has_volumes.then(|| {
                if with_data {
                    "its volumes go too".into()
                } else {
                    format!("its volumes stay until `neap delete service {path} --data`")
                }
            });
            if with_data && has_volumes {
                self.core.delete_volumes(&path);
                self.audit(rights, "delete volumes", &path, Some(&path.queue));
            }
            answers.push(api::Applied { changes: Vec::from_iter(change), ..deleted("service", path) });
        }
        Ok(answers)
    }
}

/// Delete a service
///
/// Its instances drain and stop. Its volumes stay for a later service of its name, unless `data` is set.
#[utoipa::path(delete, path = "/api/v1/services/{*path}", tag = "services", operation_id = "delete_service", params(("path" = FullPath, Path), DeleteServiceQuery), responses(
    (status = 200, description = "It is going", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete(
    State(app): Shared,
    who: Who,
    Path(name): Path<String>,
    Query(query): Query<DeleteServiceQuery>,
) -> Result<Json<api::Applied>> {
    let delete = move |turn: &mut Turn, rights: &Rights| {
        let path = find_service(turn.core, rights, &name)?;
        rights.require(if query.data { Role::Admin } else { Role::Submitter }, &path.queue)?;
        Ok(turn.delete_services(rights, vec![path], query.data)?.remove(0))
    };
    app.call_as(who, delete).await.map(Json)
}

/// Delete every service in a queue or beneath it
#[utoipa::path(delete, path = "/api/v1/trees/{*path}", tag = "services", params(("path" = QueuePath, Path), DeleteServiceQuery), responses(
    (status = 200, description = "They are going", body = Vec<api::Applied>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete_tree(
    State(app): Shared,
    who: Who,
    Path(top): Path<QueuePath>,
    Query(query): Query<DeleteServiceQuery>,
) -> Result<Json<Vec<api::Applied>>> {
    app.call_as(who, move |turn, rights| {
        turn.delete_services(rights, tree(turn.core, rights, &top)?, query.data)
    })
    .await
    .map(Json)
}

/// List the ports of ready instances, for Prometheus' `http_sd_configs`
#[utoipa::path(get, path = "/api/v1/targets", tag = "services", operation_id = "list_targets", responses(
    (status = 200, description = "A group for each port of each instance", body = Vec<api::TargetGroup>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn targets(State(app): Shared, who: Who) -> Json<Vec<api::TargetGroup>> {
    Json(app.hub.discovery.targets(|path| who.may(Role::Viewer, &path.queue)))
}
