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
use axum::routing::get;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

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

fn declared() -> OpenApiRouter<Arc<App>> {
    for_users().merge(for_server_admins().route_layer(middleware::from_fn(gate::server_admins_only)))
}

/// Each of these takes a `Who`, and shows or does only what that user may.
fn for_users() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::default()
        .routes(routes!(runs::list, runs::submit))
        .routes(routes!(runs::preview))
        .routes(routes!(runs::get, runs::delete))
        .routes(routes!(runs::attempts))
        .routes(routes!(runs::cancel))
        .routes(routes!(runs::why))
        .routes(routes!(recovery::retry))
        .routes(routes!(recovery::mark))
        .routes(routes!(recovery::approve))
        .routes(routes!(schedules::list))
        .routes(routes!(schedules::get, schedules::pause))
        .routes(routes!(schedules::backfill))
        .routes(routes!(schedules::cancel_backfill))
        .routes(routes!(versions::list))
        .routes(routes!(versions::diff))
        .routes(routes!(versions::rollback))
        .routes(routes!(services::list))
        .routes(routes!(services::get, services::delete))
        .routes(routes!(services::delete_tree))
        .routes(routes!(services::link))
        .routes(routes!(services::scale))
        .routes(routes!(services::restart))
        .routes(routes!(services::promote))
        .routes(routes!(services::targets))
        .routes(routes!(exec::exec))
        .routes(routes!(streams::watch))
        .routes(routes!(streams::logs))
        .routes(routes!(streams::events))
        .routes(routes!(catalog::apply))
        .routes(routes!(catalog::queues))
        .routes(routes!(catalog::queue, catalog::delete_queue))
        .routes(routes!(catalog::jobs))
        .routes(routes!(catalog::job, catalog::delete_job))
        .routes(routes!(catalog::workflows))
        .routes(routes!(catalog::workflow, catalog::delete_workflow))
        .routes(routes!(blobs::missing))
        .routes(routes!(blobs::put))
        .routes(routes!(users::me))
        .routes(routes!(users::tokens, users::create_token))
        .routes(routes!(users::revoke_token))
        .routes(routes!(secrets::list))
        .routes(routes!(secrets::set, secrets::delete))
        .routes(routes!(audit::list))
        .routes(routes!(cluster::pools))
        .routes(routes!(cluster::pool))
        .routes(routes!(spark::runtimes))
        .routes(routes!(spark::runtime))
        .routes(routes!(spark::clusters))
        .routes(routes!(spark::cluster))
        .routes(routes!(spark::link))
        .routes(routes!(system::info))
}

fn for_server_admins() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::default()
        .routes(routes!(users::list, users::add))
        .routes(routes!(users::set, users::delete))
        .routes(routes!(cluster::nodes))
        .routes(routes!(cluster::node))
        .routes(routes!(cluster::cordon))
        .routes(routes!(cluster::delete_pool))
        .routes(routes!(spark::delete_runtime))
        .routes(routes!(spark::delete_cluster))
        .routes(routes!(cluster::history))
        .routes(routes!(doctor::examine))
        .routes(routes!(gateways::routes))
        .routes(routes!(gateways::visitors))
        .routes(routes!(system::stop))
}

static DESCRIPTION: LazyLock<String> = LazyLock::new(|| {
    let mut description = Description::openapi().merge_from(declared().into_openapi());
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("token", bearer);
    // The router's mark for a parameter that may hold slashes means nothing in OpenAPI.
    description.to_json().unwrap_or_default().replace("/{*", "/{")
});

pub(crate) fn router(app: Arc<App>) -> Router {
    let unknown = async |uri: Uri| {
        Failure::not_found(format!("there is no route {}; see /api/openapi.json", uri.path()))
    };
    Router::from(declared())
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
