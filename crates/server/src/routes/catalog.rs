//! Applying, listing and deleting queues, jobs and workflows.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use neap_api::{self as api, Action, ApplyRequest};
use neap_core::{Core, Rights};
use neap_model::{Definition, Set};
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

/// Create or update what manifests describe, all or nothing
#[utoipa::path(post, path = "/api/v1/apply", tag = "definitions", request_body = ApplyRequest, responses(
    (status = 200, description = "What changed, or would", body = Vec<api::Applied>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn apply(State(app): Shared, who: Who, body: Body) -> Result<Json<Vec<api::Applied>>> {
    app.require_work(&who)?;
    let (mut documents, dry_run, set, prune) = body.read(|request: ApplyRequest| {
        if request.prune && request.set.is_none() {
            return Err(Failure::bad_request("`prune` needs a `set`"));
        }
        let (mut documents, mut problems) = (Vec::new(), Vec::new());
        for (number, document) in request.documents.into_iter().enumerate() {
            match Manifest::from_json(&document.manifest) {
                Ok(manifest) => documents.push((manifest, app.uploaded(&who, document.files)?)),
                Err(found) => problems.extend(found.into_iter().map(|problem| problem.in_document(number))),
            }
            problems.truncate(limits::PROBLEMS);
        }
        if problems.is_empty() {
            Ok((documents, request.dry_run, request.set, request.prune))
        } else {
            Err(problems.into())
        }
    })?;
    let rules = app.queue_rules.clone();
    let apply = move |turn: &mut Turn, rights: &Rights| {
        turn.core.authorize_apply(rights, &mut documents, &rules)?;
        let set = set.map(|name| Set { name, user: rights.user.name.clone() });
        let paths = documents.iter().filter_map(|(manifest, _)| manifest.path()).collect();
        let strays = set
            .as_ref()
            .filter(|_| prune)
            .map(|set| turn.core.strays(rights, set, &paths))
            .unwrap_or_default();
        turn.core.check_references(rights, &documents, &strays)?;
        turn.core.require_unnamed(rights, &strays, &paths)?;
        let applied = turn.core.apply(documents, &rights.user.name, dry_run, turn.now)?;
        if !dry_run {
            applied.iter().for_each(|one| turn.audit_applied(rights, one));
            set.inspect(|set| turn.core.join_set(&paths, set));
            strays.iter().for_each(|stray| turn.delete_definition(rights, stray));
        }
        Ok((applied, strays))
    };
    let (applied, strays) = app.call_as(who, apply).await?;
    let pruned = strays.iter().map(|stray| deleted(stray.manifest.kind(), stray.path()));
    Ok(Json(applied.iter().map(views::applied).chain(pruned).collect()))
}

impl Turn<'_> {
    pub(super) fn delete_definition(&mut self, rights: &Rights, definition: &Definition) {
        let path = definition.path();
        self.core.delete_definition(&path, self.now);
        self.audit(rights, &format!("delete {}", definition.manifest.kind()), &path, Some(&path.queue));
    }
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

pub(super) fn find(core: &Core, rights: &Rights, kind: &str, name: &str) -> Result<Arc<Definition>> {
    let definition = core.catalog().find_for(rights, name)?;
    match definition.manifest.kind() {
        found if found == kind => Ok(definition),
        found => Err(Failure::not_found(format!("`{name}` is a {found}, not a {kind}"))),
    }
}

impl App {
    pub(super) async fn definitions(
        &self,
        who: Who,
        is_listed: fn(&Manifest) -> bool,
        uri: &Uri,
        query: PageQuery,
    ) -> Result<Response> {
        let (size, after) = query.size_and_start::<FullPath>()?;
        let list = move |turn: &mut Turn| {
            let all = turn.core.catalog().definitions.range((after.map_or(Unbounded, Excluded), Unbounded));
            let listed = all
                .filter(|(path, one)| who.may(Role::Viewer, &path.queue) && is_listed(&one.manifest))
                .take(size + 1);
            Ok(listed.map(|(path, one)| (one.clone(), turn.core.schedule_status(path))).collect::<Vec<_>>())
        };
        let found = self.engine.call(list).await?;
        Ok(first_page(
            found.iter().map(|(one, status)| (one.path(), views::definition(one, *status))),
            size,
            uri,
        ))
    }

    async fn definition(&self, who: Who, kind: &'static str, name: String) -> Result<Json<api::Definition>> {
        let find = move |turn: &mut Turn| {
            find(turn.core, &who, kind, &name).map(|one| (turn.core.schedule_status(&one.path()), one))
        };
        let (status, definition) = self.engine.call(find).await?;
        Ok(Json(views::definition(&definition, status)))
    }

    async fn delete_definition(
        &self,
        who: Who,
        kind: &'static str,
        name: String,
    ) -> Result<Json<api::Applied>> {
        let delete = move |turn: &mut Turn, rights: &Rights| {
            let definition = find(turn.core, rights, kind, &name)?;
            rights.require(Role::Submitter, &definition.path().queue)?;
            turn.core.require_unnamed(rights, std::slice::from_ref(&definition), &Default::default())?;
            turn.delete_definition(rights, &definition);
            Ok(deleted(kind, definition.path()))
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
            app.definitions(who, |manifest| manifest.kind() == $kind, &uri, query).await
        }

        /// Get one that has been applied
        #[utoipa::path(get, path = $one, tag = "definitions", params(("path" = FullPath, Path)), responses(
            (status = 200, description = "Its latest version", body = api::Definition),
            (status = "default", description = "A refusal", body = api::Failure),
        ))]
        pub(crate) async fn $get(State(app): Shared, who: Who, Path(path): Path<String>) -> Result<Json<api::Definition>> {
            app.definition(who, $kind, path).await
        }

        /// Delete one; its runs go on
        #[utoipa::path(delete, path = $one, tag = "definitions", params(("path" = FullPath, Path)), responses(
            (status = 200, description = "It is gone", body = api::Applied),
            (status = "default", description = "A refusal", body = api::Failure),
        ))]
        pub(crate) async fn $delete(State(app): Shared, who: Who, Path(path): Path<String>) -> Result<Json<api::Applied>> {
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
