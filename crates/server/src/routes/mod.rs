//! The REST API. Each route and its OpenAPI entry come from one declaration, and all but the probe need a token.

mod blobs;
mod catalog;
mod cluster;
mod extract;
mod pages;
mod runs;
mod streams;
mod system;

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use sha2::{Digest, Sha256};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::failure::Failure;

type Shared = State<Arc<App>>;

/// Kept as a hash, so that the time a comparison takes tells nothing of the token.
#[derive(PartialEq)]
pub(crate) struct Token([u8; 32]);

impl Token {
    pub fn new(token: &str) -> Self {
        Self(Sha256::digest(token).into())
    }
}

#[derive(OpenApi)]
#[openapi(
    info(title = "Neap", description = "Send `Authorization: Bearer TOKEN`; `neap token` prints yours."),
    components(schemas(neap_api::Failure, neap_spec::State, neap_spec::FullPath)),
    security(("token" = [])),
)]
struct Description;

fn declared() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::default()
        .routes(routes!(runs::list, runs::submit))
        .routes(routes!(runs::preview))
        .routes(routes!(runs::get, runs::delete))
        .routes(routes!(runs::attempts))
        .routes(routes!(runs::cancel))
        .routes(routes!(runs::why))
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
        .routes(routes!(cluster::nodes))
        .routes(routes!(cluster::node))
        .routes(routes!(cluster::cordon))
        .routes(routes!(cluster::pools))
        .routes(routes!(cluster::pool, cluster::delete_pool))
        .routes(routes!(cluster::history))
        .routes(routes!(system::info))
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
        .layer(middleware::from_fn_with_state(app.clone(), authenticate))
        .route("/healthz", get(async || "ok\n"))
        .with_state(app)
}

async fn authenticate(State(app): Shared, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
    let error = match credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        Some((_, token)) if Token::new(token.trim()) == app.token => return next.run(request).await,
        Some(_) => "the token is not valid here",
        None => "a token is required: send `Authorization: Bearer TOKEN`, with what `neap token` prints",
    };
    ([(WWW_AUTHENTICATE, "Bearer")], Failure::new(StatusCode::UNAUTHORIZED, error)).into_response()
}
