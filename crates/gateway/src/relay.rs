//! Passes a request to another replica as it came, with its credentials and its host name.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::Uri;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use neap_tls::ClientConfig;

use crate::{headers, proxy};

const CONNECTING: Duration = Duration::from_secs(2);

pub struct Relay {
    client: Client<HttpsConnector<HttpConnector>, Body>,
    scheme: &'static str,
}

pub struct Undelivered {
    pub reason: String,
    /// The request, if it can do no harm to send it again.
    pub again: Option<Box<Request>>,
}

impl Relay {
    pub fn new(tls: Option<ClientConfig>) -> Self {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let mut connector = proxy::connector(CONNECTING);
        connector.enforce_http(false);
        let unused = || neap_tls::Trust::Only(Vec::new().into()).client();
        Self { client: proxy::client((connector, tls.unwrap_or_else(unused)).into()), scheme }
    }

    /// It stops waiting for the answer once `is_gone` ends.
    pub async fn pass(
        &self,
        request: Request,
        to: SocketAddr,
        is_gone: impl Future,
    ) -> Result<Response, Undelivered> {
        let (parts, body) = request.into_parts();
        let (mut passed, is_empty) = (parts.clone(), body.is_end_stream());
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme(self.scheme).authority(to.to_string()).path_and_query(path).build();
        passed.uri = uri.map_err(|error| Undelivered { reason: error.to_string(), again: None })?;
        headers::end_hop(&mut passed.headers);

        // The body stays here until it is asked for, so that even an upload can be sent again without being buffered.
        let unread = Arc::new(Mutex::new(Some(body)));
        let take = move || unread.lock().ok()?.take();
        let lent = stream::iter([take.clone()]).flat_map(|take| match take() {
            Some(body) => body.into_data_stream().left_stream(),
            None => stream::iter([Err(axum::Error::new("it was sent elsewhere"))]).right_stream(),
        });
        let passed =
            Request::from_parts(passed, if is_empty { Body::empty() } else { Body::from_stream(lent) });

        let (reason, has_left) = tokio::select! {
            answer = proxy::exchange(&self.client, passed) => match answer {
                Ok(mut response) => {
                    headers::end_hop(response.headers_mut());
                    return Ok(response);
                }
                Err(error) => (root_cause(&error), !error.is_connect()),
            },
            _ = is_gone => ("it has stopped leading".into(), true),
        };
        let is_harmless = !has_left || parts.method.is_safe();
        let again = take().filter(|_| is_harmless).map(|body| Request::from_parts(parts, body).into());
        Err(Undelivered { reason, again })
    }
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
