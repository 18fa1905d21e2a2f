//! Carries browsers' and programs' HTTP to tasks.
//!
//! Each *site* is a host name under the gateway's domain, and so an origin of its own: what a tenant serves there can
//! read neither Neap's API nor another site. A visitor comes with a bearer token, or with a link whose ticket is
//! traded for a cookie that is good for that site alone. Neither is ever passed on.

mod headers;
mod proxy;
mod relay;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{
    CACHE_CONTROL, HOST, LOCATION, ORIGIN, RETRY_AFTER, SET_COOKIE, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderName, StatusCode, Uri};
use axum::response::{IntoResponse, Response};

use crate::proxy::Proxy;
pub use crate::relay::{Relay, Undelivered};

/// In a link's query.
pub const TICKET: &str = "neap_ticket";

/// What a visitor shows.
#[derive(Clone, Copy)]
pub enum Proof<'a> {
    Token(&'a str),
    Pass(&'a str),
    Nothing,
}

/// Where a site's requests go.
#[derive(Clone, Debug)]
pub struct Upstream {
    /// Its first page.
    pub home: Uri,
    /// Nothing is served but what lies beneath `home`.
    pub is_confined: bool,
    pub header: Option<(HeaderName, String)>,
}

#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

/// What the gateway asks of the server.
pub trait Sites: Send + Sync + 'static {
    /// Trades a link's ticket for a pass.
    fn redeem(&self, site: &str, ticket: &str) -> Result<String, Refusal>;
    /// It may start what serves the site, and wait for that.
    fn upstream(&self, site: &str, proof: Proof) -> impl Future<Output = Result<Upstream, Refusal>> + Send;
}

struct Gateway<S> {
    sites: S,
    domain: String,
    is_secure: bool,
    proxy: Proxy,
}

pub fn router(sites: impl Sites, domain: &str, is_secure: bool) -> Router {
    let gateway =
        Gateway { sites, domain: format!(".{}", domain.to_lowercase()), is_secure, proxy: Proxy::default() };
    Router::new().fallback(answer).with_state(Arc::new(gateway))
}

fn redirect(to: &str) -> Response {
    (StatusCode::SEE_OTHER, [(LOCATION, to), (CACHE_CONTROL, "no-store")]).into_response()
}

async fn answer<S: Sites>(
    State(gateway): State<Arc<Gateway<S>>>,
    request: Request,
) -> Result<Response, Refusal> {
    let headers = request.headers().clone();
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let host = header(HOST).unwrap_or_default().to_lowercase();
    let site = host.split(':').next().and_then(|name| name.strip_suffix(&gateway.domain));
    let site =
        site.ok_or_else(|| Refusal(StatusCode::NOT_FOUND, "nothing is served under this name".into()))?;
    // To a browser the sites are all one, and it would send one's cookie with another's script's request.
    if header(ORIGIN).is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != host)) {
        return Err(Refusal(StatusCode::FORBIDDEN, "another site's page cannot call this one".into()));
    }
    if let Some(ticket) = request
        .uri()
        .query()
        .unwrap_or_default()
        .split('&')
        .find_map(|pair| pair.strip_prefix(TICKET)?.strip_prefix('='))
    {
        let cookie = headers::pass_cookie(&gateway.sites.redeem(site, ticket)?, gateway.is_secure);
        // A browser takes a path that begins with two slashes for another host.
        let page = format!("/{}", request.uri().path().trim_start_matches(['/', '\\']));
        return Ok(([(SET_COOKIE, cookie)], redirect(&page)).into_response());
    }

    let upstream = gateway.sites.upstream(site, headers::proof(&headers)).await?;
    let (path, home) = (request.uri().path(), upstream.home.path());
    let climbs = path.to_lowercase().replace("%2e", ".").contains("..");
    if path != home && (path == "/" || upstream.is_confined && (climbs || !path.starts_with(home))) {
        return Ok(redirect(home));
    }
    gateway.proxy.forward(request, &upstream).await
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let again = (self.0 == StatusCode::SERVICE_UNAVAILABLE)
            .then_some([(RETRY_AFTER, "3"), (HeaderName::from_static("refresh"), "3")]);
        (self.0, again, [(X_CONTENT_TYPE_OPTIONS, "nosniff")], self.1 + "\n").into_response()
    }
}
