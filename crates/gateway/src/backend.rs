//! One port of one instance, and the connections that are kept to it.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::{HOST, TE};
use axum::http::{HeaderValue, StatusCode, Uri, Version};
use axum::response::Response;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::client::conn::{http1, http2};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioExecutor, TokioIo};
use neap_api::Target;
use tokio::net::TcpStream;

use crate::table::lock;

const CONNECTING: Duration = Duration::from_secs(2);
const MOST_IDLE: usize = 512;
/// Servers close idle connections after as little as two seconds, and a request that meets such a close may not be sent again.
const SURELY_OPEN: Duration = Duration::from_secs(1);

pub(crate) struct Backend {
    pub target: Target,
    /// The latest last.
    idle: Mutex<Vec<(http1::SendRequest<Body>, Instant)>>,
    shared: tokio::sync::Mutex<Option<http2::SendRequest<Body>>>,
}

/// With the request, if none of it was sent.
pub(crate) struct Unanswered(pub Option<Box<Request>>);

/// An answer's body. The instance is busy until it is dropped.
struct Answer {
    body: Incoming,
    backend: Arc<Backend>,
    connection: Option<http1::SendRequest<Body>>,
    has_ended: bool,
    /// If not, its connection may still be sending that.
    was_asked_without_body: bool,
}

impl Backend {
    pub fn new(target: Target) -> Self {
        Self { target, idle: Mutex::default(), shared: Default::default() }
    }

    pub async fn connect(&self) -> Option<TcpStream> {
        let stream =
            tokio::time::timeout(CONNECTING, TcpStream::connect(self.target.address)).await.ok()?.ok()?;
        stream.set_nodelay(true).ok().map(|()| stream)
    }

    async fn http1(&self, is_repeatable: bool) -> Option<http1::SendRequest<Body>> {
        loop {
            let Some((mut connection, since)) = lock(&self.idle).pop() else { break };
            if (is_repeatable || since.elapsed() < SURELY_OPEN) && connection.ready().await.is_ok() {
                return Some(connection);
            }
        }
        let open = async {
            let (sender, connection) = http1::Builder::new()
                .writev(false)
                .handshake(TokioIo::new(self.connect().await?))
                .await
                .ok()?;
            tokio::spawn(connection.with_upgrades());
            Some(sender)
        };
        Box::pin(open).await
    }

    async fn http2(&self) -> Option<http2::SendRequest<Body>> {
        let mut shared = self.shared.lock().await;
        if shared.as_ref().is_none_or(http2::SendRequest::is_closed) {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(self.connect().await?)).await.ok()?;
            tokio::spawn(connection);
            *shared = Some(sender);
        }
        shared.clone()
    }

    /// `visitor` is joined to the instance if the answer switches protocols.
    pub async fn send(
        self: &Arc<Self>,
        request: Request,
        is_repeatable: bool,
        visitor: Option<OnUpgrade>,
    ) -> Result<Response, Unanswered> {
        let was_asked_without_body = request.body().is_end_stream();
        let (mut response, connection) = match self.target.is_http2 {
            true => (Box::pin(self.send_by_http2(request)).await?, None),
            false => {
                let Some(mut connection) = self.http1(is_repeatable).await else {
                    return Err(Unanswered(Some(request.into())));
                };
                let response = connection
                    .try_send_request(request)
                    .await
                    .map_err(|mut error| Unanswered(error.take_message().map(Box::new)))?;
                (response, Some(connection))
            }
        };
        *response.version_mut() = Version::HTTP_11;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let (instance, backend, visitor) =
                (hyper::upgrade::on(&mut response), self.clone(), visitor.ok_or(Unanswered(None))?);
            tokio::spawn(async move { (crate::proxy::join(visitor, instance).await, drop(backend)) });
            return Ok(response.map(Body::new));
        }
        Ok(response.map(|body| {
            Body::new(Answer {
                body,
                backend: self.clone(),
                connection,
                has_ended: false,
                was_asked_without_body,
            })
        }))
    }

    async fn send_by_http2(&self, mut request: Request) -> Result<hyper::Response<Incoming>, Unanswered> {
        let Some(mut connection) = self.http2().await else { return Err(Unanswered(Some(request.into()))) };
        let host = request.headers_mut().remove(HOST).ok_or(Unanswered(None))?;
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = Uri::builder()
            .scheme("http")
            .authority(host.as_bytes())
            .path_and_query(path)
            .build()
            .map_err(|_| Unanswered(None))?;
        request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        connection.try_send_request(request).await.map_err(|mut error| {
            Unanswered(error.take_message().map(|mut request| {
                crate::headers::as_http1(&mut request);
                request.into()
            }))
        })
    }
}

impl HttpBody for Answer {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.has_ended |= matches!(frame, Poll::Ready(None));
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        let is_done = |connection: &http1::SendRequest<_>| {
            (self.has_ended || self.body.is_end_stream())
                && (self.was_asked_without_body || connection.is_ready())
        };
        if let Some(connection) = self.connection.take().filter(is_done) {
            let mut idle = lock(&self.backend.idle);
            if idle.len() < MOST_IDLE {
                idle.push((connection, Instant::now()));
            }
        }
    }
}
