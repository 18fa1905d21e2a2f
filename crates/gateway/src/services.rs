//! Carries requests and connections to a service's instances. A request goes to a second one only if that can do no harm.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::backend::Unanswered;
use crate::table::{Search, Table};
use crate::{Refusal, headers};

/// A request may be what brings its instance down.
const REPEATS: u32 = 2;

pub(crate) async fn forward(mut search: Search<'_>, mut request: Request) -> Result<Response, Refusal> {
    let visitor = request.extensions_mut().remove::<OnUpgrade>();
    let mut repeats =
        if request.method().is_idempotent() && request.body().is_end_stream() { REPEATS } else { 0 };
    while let Some(backend) = search.next().await {
        let copy = (repeats > 0)
            .then(|| (request.method().clone(), request.uri().clone(), request.headers().clone()));
        request = match (backend.send(request, repeats > 0, visitor.clone()).await, copy) {
            (Ok(mut response), _) => {
                headers::clean_response(response.headers_mut());
                return Ok(response);
            }
            (Err(Unanswered(Some(unsent))), _) => *unsent,
            (Err(Unanswered(None)), Some(copy)) => {
                let mut again = Request::new(Body::empty());
                (*again.method_mut(), *again.uri_mut(), *again.headers_mut()) = copy;
                repeats -= 1;
                again
            }
            (Err(Unanswered(None)), None) => {
                return Err(Refusal(StatusCode::BAD_GATEWAY, "the service's instance gave no answer".into()));
            }
        };
        search.failed.push(backend);
    }
    Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, "the service has no instance that is ready".into()))
}

/// Gateways of one account may share a port, so that one goes on while the other is down.
pub fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// A service's own port. Connections that it has taken outlast it.
pub(crate) async fn keep_port(table: Arc<Table>, address: SocketAddr) {
    let listener = loop {
        match listen(address) {
            Ok(listener) => break listener,
            Err(error) => tracing::warn!("cannot listen on {address} for a service yet: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(10)).await;
    };
    loop {
        tokio::spawn(carry(table.clone(), address.port(), crate::serve::accept(&listener).await.0));
    }
}

async fn carry(table: Arc<Table>, port: u16, mut caller: TcpStream) {
    let key = format!(":{port}");
    let mut search = table.search(&key, None);
    while let Some(backend) = search.next().await {
        if let Some(mut instance) = backend.connect().await {
            drop(search);
            _ = tokio::io::copy_bidirectional_with_sizes(&mut caller, &mut instance, 32 << 10, 32 << 10)
                .await;
            return;
        }
        search.failed.push(backend);
    }
}
