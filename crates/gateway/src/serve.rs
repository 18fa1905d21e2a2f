//! Takes callers' connections, in HTTP/1 or HTTP/2 and with or without TLS, and gives their requests one shape.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::response::Response;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::{Tls, headers};

/// For the head of a request, and so also between two requests.
const PATIENCE: Duration = Duration::from_secs(75);

/// Never fails: a lack of descriptors passes.
pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, std::net::SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, caller)) => {
                _ = stream.set_nodelay(true);
                return (stream, caller);
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Once it is `stopping`, it takes no more connections, and ends when those that it has are answered.
pub async fn serve<A, F>(listener: TcpListener, tls: Option<&Tls>, stopping: CancellationToken, answer: A)
where
    A: Fn(Request) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    let (tls, connections) = (tls.map(|tls| tls.acceptor(&["h2", "http/1.1"])), TaskTracker::new());
    while let Some((stream, caller)) = stopping.run_until_cancelled(accept(&listener)).await {
        let Ok(caller) = HeaderValue::try_from(caller.ip().to_canonical().to_string()) else { continue };
        connections.spawn(greet(
            stream,
            tls.clone(),
            Connection {
                caller,
                is_secure: tls.is_some(),
                stopping: stopping.child_token(),
                answer: answer.clone(),
            },
        ));
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

struct Connection<A> {
    caller: HeaderValue,
    is_secure: bool,
    stopping: CancellationToken,
    answer: A,
}

async fn greet<A, F>(stream: TcpStream, tls: Option<TlsAcceptor>, connection: Connection<A>)
where
    A: Fn(Request) -> F + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    // A caller that says nothing must not keep its connection.
    if tokio::time::timeout(PATIENCE, stream.readable()).await.is_err() {
        return;
    }
    match tls {
        None => converse(stream, connection).await,
        Some(tls) => {
            if let Ok(Ok(stream)) = tokio::time::timeout(Tls::HANDSHAKE, tls.accept(stream)).await {
                Box::pin(converse(stream, connection)).await;
            }
        }
    }
}

async fn converse<A, F>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    connection: Connection<A>,
) where
    A: Fn(Request) -> F + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    let Connection { caller, is_secure, stopping, answer } = connection;
    let service = hyper::service::service_fn(move |request: hyper::Request<Incoming>| {
        let mut request = request.map(Body::new);
        headers::receive(&mut request, &caller, is_secure);
        let answer = answer(request);
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(PATIENCE).writev(false);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(PATIENCE);
    let mut served = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    if stopping.run_until_cancelled(served.as_mut()).await.is_none() {
        served.as_mut().graceful_shutdown();
        _ = served.await;
    }
}
