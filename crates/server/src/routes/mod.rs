//! The REST API. Each route and its OpenAPI entry come from one declaration, and all need a token.

mod audit;
mod blobs;
mod catalog;
mod cluster;
mod doctor;
mod exec;
mod extract;
mod gate;
mod gateways;
mod pages;
mod recovery;
mod runs;
mod schedules;
mod secrets;
mod services;
mod spark;
mod streams;
mod system;
mod users;
mod versions;

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::Uri;
use axum::http::header::CONTENT_TYPE;
use axum::middleware;
use axum::routing::{MethodFilter, get, on};
use utoipa::openapi::HttpMethod;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{OpenApi, Path};

pub(crate) use self::extract::LargeBodies;
pub(crate) use self::gate::{Who, bearer_token, cut_short};
use crate::App;
use crate::failure::Failure;

type Shared = State<Arc<App>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Neap", description = "Send `Authorization: Bearer TOKEN`; `neap token` prints yours."),
    components(schemas(neap_api::Failure, neap_api::Notification, neap_spec::State, neap_spec::FullPath)),
    security(("token" = [])),
)]
struct Description;

/// The description is made only when it is asked for: its schemas would take a third of the server's start and of its heap.
macro_rules! routes {
    ($(#[$about:meta])* $name:ident, $description:ident; $($module:ident: $($handler:ident),*;)*) => {
        $(#[$about])*
        fn $name() -> Router<Arc<App>> {
            pastey::paste!(Router::new() $($(.route(&$module::[<__path_ $handler>]::path(), on(method::<$module::[<__path_ $handler>]>(), $module::$handler)))*)*)
        }

        #[derive(OpenApi)]
        #[openapi(paths($($($module::$handler),*),*))]
        struct $description;
    };
}

fn method<Route: Path>() -> MethodFilter {
    match Route::methods()[..] {
        [HttpMethod::Post] => MethodFilter::POST,
        [HttpMethod::Put] => MethodFilter::PUT,
        [HttpMethod::Delete] => MethodFilter::DELETE,
        _ => MethodFilter::GET,
    }
}

routes! {
    /// Each of these takes a `Who`, and shows or does only what that user may.
    for_users, OfUsers;
    runs: list, submit, preview, get, delete, attempts, cancel, why;
    recovery: retry, mark, approve;
    schedules: list, get, pause, backfill, cancel_backfill;
    versions: list, diff, rollback;
    services: list, get, delete, delete_tree, link, scale, restart, promote, targets;
    exec: exec;
    streams: watch, logs, events;
    catalog: apply, queues, queue, delete_queue, jobs, job, delete_job, workflows, workflow, delete_workflow;
    blobs: missing, put;
    users: me, tokens, create_token, revoke_token;
    secrets: list, set, delete;
    audit: list;
    cluster: pools, pool;
    spark: runtimes, runtime, clusters, cluster, link;
    system: info;
}

routes! {
    for_server_admins, OfServerAdmins;
    users: list, add, set, delete;
    cluster: nodes, node, cordon, delete_pool, history;
    spark: delete_runtime, delete_cluster;
    doctor: examine;
    gateways: routes, visitors;
    system: stop;
}

static DESCRIPTION: LazyLock<String> = LazyLock::new(|| {
    let mut description =
        Description::openapi().merge_from(OfUsers::openapi()).merge_from(OfServerAdmins::openapi());
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("token", bearer);
    // The router's mark for a parameter that may hold slashes means nothing in OpenAPI.
    description.to_json().unwrap_or_default().replace("/{*", "/{")
});

pub(crate) fn router(app: Arc<App>) -> Router {
    let unknown = async |uri: Uri| {
        Failure::not_found(format!("there is no route {}; see /api/openapi.json", uri.path()))
    };
    for_users()
        .merge(for_server_admins().route_layer(middleware::from_fn(gate::server_admins_only)))
        .route(
            "/api/openapi.json",
            get(async || ([(CONTENT_TYPE, "application/json")], DESCRIPTION.as_str())),
        )
        .fallback(unknown)
        .layer(DefaultBodyLimit::max(neap_spec::limits::EXPANDED_BYTES))
        .layer(middleware::from_fn_with_state(app.clone(), gate::admit))
        .with_state(app.clone())
        .merge(app.runner.routes())
}
