//! Passes one request on to a Spark UI or another replica, and its answer back, as streams.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::HOST;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use crate::{Refusal, Upstream, headers};

pub struct Proxy(Client<HttpConnector, Body>);

impl Default for Proxy {
    fn default() -> Self {
        Self(client(connector(Duration::from_secs(10))))
    }
}

pub fn connector(patience: Duration) -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(patience));
    connector
}

pub fn client<C: Connect + Clone>(connector: C) -> Client<C, Body> {
    Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(Duration::from_secs(20))
        .build(connector)
}

pub async fn join(visitor: OnUpgrade, task: OnUpgrade) {
    if let Ok((visitor, task)) = tokio::try_join!(visitor, task) {
        _ = tokio::io::copy_bidirectional(&mut TokioIo::new(visitor), &mut TokioIo::new(task)).await;
    }
}

/// If the answer switches protocols, the two connections are joined.
pub async fn exchange<C: Connect + Clone + Send + Sync + 'static>(
    client: &Client<C, Body>,
    mut request: Request,
) -> Result<Response, Error> {
    let visitor = hyper::upgrade::on(&mut request);
    let mut response = client.request(request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(join(visitor, hyper::upgrade::on(&mut response)));
    }
    Ok(response.map(Body::new))
}

impl Proxy {
    pub async fn forward(&self, mut request: Request, upstream: &Upstream) -> Result<Response, Refusal> {
        let unreachable =
            || Refusal(StatusCode::SERVICE_UNAVAILABLE, "what serves this site does not answer".into());
        let mut target = upstream.home.clone().into_parts();
        target.path_and_query = request.uri().path_and_query().cloned();
        *request.uri_mut() = Uri::from_parts(target).map_err(|_| unreachable())?;
        // Spark would take these for the address of a proxy of its own.
        [HOST].iter().chain(&headers::FORWARDING).for_each(|name| _ = request.headers_mut().remove(name));
        if let Some((name, value)) = &upstream.header {
            request.headers_mut().insert(name, value.parse().map_err(|_| unreachable())?);
        }

        let mut response = exchange(&self.0, request).await.map_err(|_| unreachable())?;
        headers::clean_response(response.headers_mut());
        headers::keep_redirect_here(response.headers_mut(), &upstream.home);
        Ok(response)
    }
}
