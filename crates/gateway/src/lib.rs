//! Carries browsers' and programs' calls to services and to Spark's UIs.
//!
//! Each *site* is a host name under the gateway's domain, and so an origin of its own: what a tenant serves there can
//! read neither Neap's API nor another site. Unless it is public, a visitor comes with a bearer token, or with a link
//! whose ticket is traded for a cookie that is good for that site alone. Neither is ever passed on.
//!
//! A gateway keeps its own table of services, so it needs no server to route. It tells the server which of the
//! instances that have left the table still have callers, and none is stopped before that.

mod backend;
mod headers;
mod proxy;
mod relay;
mod remote;
mod serve;
mod services;
mod table;
mod tls;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::header::{
    CACHE_CONTROL, HOST, LOCATION, ORIGIN, RETRY_AFTER, SET_COOKIE, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderName, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use neap_api::{GatewayStatus, RouteUpdate};
use neap_spec::FullPath;
use tokio_util::task::AbortOnDropHandle;

use crate::proxy::Proxy;
pub use crate::relay::{Relay, Undelivered};
pub use crate::remote::Remote;
pub use crate::serve::serve;
pub use crate::services::listen;
use crate::table::Table;
pub use crate::tls::Tls;

const BETWEEN_TRIES: Duration = Duration::from_millis(100);
/// A gateway that has only just started has its routes in a moment.
const FIRST_ROUTES: Duration = Duration::from_secs(10);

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

impl Refusal {
    pub fn unknown() -> Self {
        Self(StatusCode::NOT_FOUND, "nothing is served under this name".into())
    }

    pub fn sign_in(name: impl std::fmt::Display) -> Self {
        Self(
            StatusCode::UNAUTHORIZED,
            format!("send a token, or sign in with the link that `neap ui {name}` prints"),
        )
    }
}

/// What the gateway asks of the server.
pub trait Server: Send + Sync + 'static {
    /// It answers once the routes have changed, or it is time for another status.
    fn exchange(&self, status: GatewayStatus) -> impl Future<Output = Result<RouteUpdate, String>> + Send;

    /// To a service that is not public.
    fn admit(&self, service: &FullPath, proof: Proof) -> impl Future<Output = Result<(), Refusal>> + Send;

    /// Trades a link's ticket for a pass.
    fn redeem(
        &self,
        site: &str,
        service: Option<&FullPath>,
        ticket: &str,
    ) -> impl Future<Output = Result<String, Refusal>> + Send;

    /// Of a site that is no service. It may start what serves that, and wait for it.
    fn upstream(&self, site: &str, proof: Proof) -> impl Future<Output = Result<Upstream, Refusal>> + Send;
}

pub struct Gateway<S> {
    server: S,
    is_secure: bool,
    table: Arc<Table>,
    proxy: Proxy,
}

fn redirect(to: &str) -> Response {
    (StatusCode::SEE_OTHER, [(LOCATION, to), (CACHE_CONTROL, "no-store")]).into_response()
}

impl<S: Server> Gateway<S> {
    pub fn new(server: S, is_secure: bool) -> Arc<Self> {
        Arc::new(Self { server, is_secure, table: Arc::default(), proxy: Proxy::default() })
    }

    /// Keeps the routes up to date, and services' own ports open at `address`, for as long as it is polled.
    pub async fn follow(&self, id: &str, address: IpAddr) {
        let (mut ports, mut listeners, mut is_lost) = (BTreeSet::new(), BTreeMap::new(), false);
        loop {
            let answer = tokio::select! {
                answer = self.server.exchange(self.table.status(id)) => answer,
                () = self.table.has_news.notified() => continue,
            };
            match (std::mem::replace(&mut is_lost, answer.is_err()), answer) {
                (was_lost, Err(error)) => {
                    if !was_lost {
                        tracing::warn!("the routes stay as they are until the server answers: {error}");
                    }
                    tokio::time::sleep(BETWEEN_TRIES).await;
                }
                (_, Ok(update)) => self.table.update(update, &mut ports),
            }
            listeners.retain(|port, _| ports.contains(port));
            for &port in &ports {
                listeners.entry(port).or_insert_with(|| {
                    AbortOnDropHandle::new(tokio::spawn(services::keep_port(
                        self.table.clone(),
                        (address, port).into(),
                    )))
                });
            }
        }
    }

    pub async fn answer(self: Arc<Self>, request: Request) -> Response {
        self.route(request).await.unwrap_or_else(IntoResponse::into_response)
    }

    async fn route(&self, mut request: Request) -> Result<Response, Refusal> {
        let host = request.headers().get(HOST).ok_or_else(Refusal::unknown)?.clone();
        let host = host.to_str().map_err(|_| Refusal::unknown())?;
        let host = if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
            host.to_lowercase().into()
        } else {
            Cow::Borrowed(host)
        };
        let (name, site) = match self.table.find(&host) {
            Some(found) => found,
            None => Box::pin(self.has_routes())
                .await
                .and_then(|()| self.table.find(&host).ok_or_else(Refusal::unknown))?,
        };
        if site.as_ref().is_some_and(|site| site.is_public) {
            headers::clean_request(request.headers_mut(), false);
            return services::forward(self.table.search(name, site), request).await;
        }
        let service = site.map(|site| site.service.clone());
        Box::pin(self.route_guarded(request, &host, name, service)).await
    }

    async fn has_routes(&self) -> Result<(), Refusal> {
        let mut revision = self.table.revision.subscribe();
        let found = tokio::time::timeout(FIRST_ROUTES, revision.wait_for(Option::is_some)).await;
        found.map(drop).map_err(|_| {
            Refusal(StatusCode::SERVICE_UNAVAILABLE, "this gateway has not heard from the server yet".into())
        })
    }

    async fn route_guarded(
        &self,
        mut request: Request,
        host: &str,
        site: &str,
        service: Option<FullPath>,
    ) -> Result<Response, Refusal> {
        let (headers, uri) = (request.headers().clone(), request.uri().clone());
        // To a browser the sites are all one, and it would send one's cookie with another's script's request.
        let origin = headers.get(ORIGIN).map(|origin| origin.to_str().unwrap_or_default());
        if origin.is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != host)) {
            return Err(Refusal(StatusCode::FORBIDDEN, "another site's page cannot call this one".into()));
        }
        if let Some(ticket) = uri
            .query()
            .unwrap_or_default()
            .split('&')
            .find_map(|pair| pair.strip_prefix(TICKET)?.strip_prefix('='))
        {
            let cookie = headers::pass_cookie(
                &self.server.redeem(site, service.as_ref(), ticket).await?,
                self.is_secure,
            );
            // A browser takes a path that begins with two slashes for another host.
            let page = format!("/{}", uri.path().trim_start_matches(['/', '\\']));
            return Ok(([(SET_COOKIE, cookie)], redirect(&page)).into_response());
        }
        let proof = headers::proof(&headers);
        headers::clean_request(request.headers_mut(), true);
        if let Some(service) = service {
            self.server.admit(&service, proof).await?;
            return services::forward(self.table.search(site, None), request).await;
        }
        let upstream = self.server.upstream(site, proof).await?;
        let (path, home) = (uri.path(), upstream.home.path());
        let climbs = path.to_lowercase().replace("%2e", ".").contains("..");
        if path != home && (path == "/" || upstream.is_confined && (climbs || !path.starts_with(home))) {
            return Ok(redirect(home));
        }
        self.proxy.forward(request, &upstream).await
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let again = (self.0 == StatusCode::SERVICE_UNAVAILABLE)
            .then_some([(RETRY_AFTER, "3"), (HeaderName::from_static("refresh"), "3")]);
        (self.0, again, [(X_CONTENT_TYPE_OPTIONS, "nosniff")], self.1 + "\n").into_response()
    }
}
