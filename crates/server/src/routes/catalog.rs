//! Applying, listing and deleting queues, jobs and workflows.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use neap_api::{self as api, Action, ApplyRequest};
use neap_core::{Core, Rights};
use neap_model::Definition;
use neap_spec::{FullPath, Manifest, Queue, QueuePath, Role, limits};

use super::Shared;
use super::extract::{Body, Path, Query};
use super::gate::Who;
use super::pages::{PageQuery, first_page};
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::{App, views};

pub fn deleted(kind: &str, name: impl ToString) -> api::Applied {
    api::Applied { kind: kind.into(), name: name.to_string(), action: Action::Deleted, changes: Vec::new() }
}

/// Create or update queues, jobs and workflows, all or nothing
#[utoipa::path(post, path = "/api/v1/apply", tag = "definitions", request_body = ApplyRequest, responses(
    (status = 200, description = "What changed, or would", body = Vec<api::Applied>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn apply(State(app): Shared, who: Who, body: Body) -> Result<Json<Vec<api::Applied>>> {
    app.require_work(&who)?;
    let (mut documents, dry_run) = body.read(|request: ApplyRequest| {
        let (mut documents, mut problems) = (Vec::new(), Vec::new());
        for (number, document) in request.documents.into_iter().enumerate() {
            match Manifest::from_json(&document.manifest) {
                Ok(manifest) => documents.push((manifest, app.uploaded(&who, document.files)?)),
                Err(found) => problems.extend(found.into_iter().map(|problem| problem.in_document(number))),
            }
            problems.truncate(limits::PROBLEMS);
        }
        if problems.is_empty() { Ok((documents, request.dry_run)) } else { Err(problems.into()) }
    })?;
    let rules = app.queue_rules.clone();
    let apply = move |turn: &mut Turn, rights: &Rights| {
        turn.core.authorize_apply(rights, &mut documents, &rules)?;
        let applied = turn.core.apply(documents, &rights.user.name, dry_run, turn.now)?;
        applied.iter().filter(|_| !dry_run).for_each(|one| turn.audit_applied(rights, one));
        Ok(applied)
    };
    let applied = app.call_as(who, apply).await?;
    Ok(Json(applied.iter().map(views::applied).collect()))
}

fn queue_view(core: &Core, queue: &Queue) -> api::Queue {
    let status = core.queue_status(&queue.name);
    api::Queue {
        spec: queue.clone(),
        guaranteed: status.guarantee,
        used: status.used,
        waiting: status.waiting,
    }
}

/// List queues, each before those beneath it
#[utoipa::path(get, path = "/api/v1/queues", tag = "queues", operation_id = "list_queues", params(PageQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Queue>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn queues(
    State(app): Shared,
    who: Who,
    uri: Uri,
    Query(query): Query<PageQuery>,
) -> Result<Response> {
    let (size, after) = query.size_and_start::<QueuePath>()?;
    let list = move |turn: &mut Turn| {
        let queues = turn.core.catalog().queues.range((after.map_or(Unbounded, Excluded), Unbounded));
        let queues = queues.filter(|(path, _)| who.may(Role::Viewer, path));
        Ok(queues
            .take(size + 1)
            .map(|(path, queue)| (path.clone(), queue_view(turn.core, queue)))
            .collect::<Vec<_>>())
    };
    Ok(first_page(app.engine.call(list).await?, size, &uri))
}

/// Get a queue
#[utoipa::path(get, path = "/api/v1/queues/{*path}", tag = "queues", operation_id = "get_queue", params(("path" = QueuePath, Path)), responses(
    (status = 200, description = "The queue", body = api::Queue),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn queue(
    State(app): Shared,
    who: Who,
    Path(path): Path<QueuePath>,
) -> Result<Json<api::Queue>> {
    app.engine
        .call(move |turn| Ok(queue_view(turn.core, turn.core.catalog().queue_for(&who, &path)?)))
        .await
        .map(Json)
}

/// Delete a queue that holds nothing
#[utoipa::path(delete, path = "/api/v1/queues/{*path}", tag = "queues", params(("path" = QueuePath, Path)), responses(
    (status = 200, description = "It is gone", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete_queue(
    State(app): Shared,
    who: Who,
    Path(path): Path<QueuePath>,
) -> Result<Json<api::Applied>> {
    let delete = move |turn: &mut Turn, rights: &Rights| {
        let catalog = turn.core.catalog();
        rights.require_queue_change(catalog.queues.get(&path).or(Some(&Queue::named(path.clone()))), None)?;
        catalog.queue_for(rights, &path)?;
        turn.core.delete_queue(&path)?;
        turn.audit(rights, "delete queue", &path, Some(&path));
        Ok(Json(deleted("queue", path)))
    };
    app.call_as(who, delete).await
}

fn find(core: &Core, rights: &Rights, kind: &str, name: &str) -> Result<Arc<Definition>> {
    let definition = core.catalog().find_for(rights, name)?;
    match definition.manifest.kind() {
        found if found == kind => Ok(definition),
        found => Err(Failure::not_found(format!("`{name}` is a {found}, not a {kind}"))),
    }
}

impl App {
    async fn definitions(
        &self,
        who: Who,
        kind: &'static str,
        uri: &Uri,
        query: PageQuery,
    ) -> Result<Response> {
        let (size, after) = query.size_and_start::<FullPath>()?;
        let list = move |turn: &mut Turn| {
            let all = turn.core.catalog().definitions.range((after.map_or(Unbounded, Excluded), Unbounded));
            let all = all.filter(|(path, _)| who.may(Role::Viewer, &path.queue));
            let of_kind = all.filter(|(_, definition)| definition.manifest.kind() == kind).take(size + 1);
            Ok(of_kind.map(|(path, definition)| (path.clone(), definition.clone())).collect::<Vec<_>>())
        };
        let found = self.engine.call(list).await?;
        let views =
            found.iter().filter_map(|(path, definition)| Some((path, views::definition(definition)?)));
        Ok(first_page(views, size, uri))
    }

    async fn definition(
        &self,
        who: Who,
        kind: &'static str,
        name: String,
    ) -> Result<Json<Option<api::Definition>>> {
        let definition = self.engine.call(move |turn| find(turn.core, &who, kind, &name)).await?;
        Ok(Json(views::definition(&definition)))
    }

    async fn delete_definition(
        &self,
        who: Who,
        kind: &'static str,
        name: String,
    ) -> Result<Json<Option<api::Applied>>> {
        let delete = move |turn: &mut Turn, rights: &Rights| {
            let Some(path) = find(turn.core, rights, kind, &name)?.manifest.path() else { return Ok(None) };
            rights.require(Role::Submitter, &path.queue)?;
            turn.core.delete_definition(&path);
            turn.audit(rights, &format!("delete {kind}"), &path, Some(&path.queue));
            Ok(Some(deleted(kind, path)))
        };
        self.call_as(who, delete).await.map(Json)
    }
}

/// Jobs and workflows have the same three routes.
macro_rules! definition_routes {
    ($kind:literal, $all:literal, $one:literal, $list:ident, $get:ident, $delete:ident) => {
        /// List those that have been applied
        #[utoipa::path(get, path = $all, tag = "definitions", params(PageQuery), responses(
            (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Definition>),
            (status = "default", description = "A refusal", body = api::Failure),
        ))]
        pub(crate) async fn $list(State(app): Shared, who: Who, uri: Uri, Query(query): Query<PageQuery>) -> Result<Response> {
            app.definitions(who, $kind, &uri, query).await
        }

        /// Get one that has been applied
        #[utoipa::path(get, path = $one, tag = "definitions", params(("path" = FullPath, Path)), responses(
            (status = 200, description = "Its latest version", body = api::Definition),
            (status = "default", description = "A refusal", body = api::Failure),
        ))]
        pub(crate) async fn $get(State(app): Shared, who: Who, Path(path): Path<String>) -> Result<Json<Option<api::Definition>>> {
            app.definition(who, $kind, path).await
        }

        /// Delete one; its runs go on
        #[utoipa::path(delete, path = $one, tag = "definitions", params(("path" = FullPath, Path)), responses(
            (status = 200, description = "It is gone", body = api::Applied),
            (status = "default", description = "A refusal", body = api::Failure),
        ))]
        pub(crate) async fn $delete(State(app): Shared, who: Who, Path(path): Path<String>) -> Result<Json<Option<api::Applied>>> {
            app.delete_definition(who, $kind, path).await
        }
    };
}
definition_routes!("job", "/api/v1/jobs", "/api/v1/jobs/{*path}", jobs, job, delete_job);
definition_routes!(
    "workflow",
    "/api/v1/workflows",
    "/api/v1/workflows/{*path}",
    workflows,
    workflow,
    delete_workflow
);
