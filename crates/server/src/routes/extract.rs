//! Axum's extractors, refusing in the API's own form.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use futures_util::future::OptionFuture;
use neap_spec::{Name, limits};
use serde::de::DeserializeOwned;
use tokio::sync::OwnedMutexGuard;

use super::gate::Who;
use crate::App;
use crate::failure::{Failure, Result};
use crate::hub::lock;

/// Beyond this, reading a request would hold up the other connections of its thread.
const SMALL_BODY: usize = 64 << 10;

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Path), rejection(Failure))]
pub(crate) struct Path<T>(pub T);

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Query), rejection(Failure))]
pub(crate) struct Query<T>(pub T);

/// A JSON body, whatever its content type: `curl -d` says another.
pub(crate) struct Body {
    bytes: Bytes,
    _turn: Option<OwnedMutexGuard<()>>,
}

/// Each user's large bodies are taken one at a time, so that nobody can fill the server's memory with them.
#[derive(Default)]
pub(crate) struct LargeBodies(Mutex<HashMap<Name, Arc<tokio::sync::Mutex<()>>>>);

impl FromRequest<Arc<App>> for Body {
    type Rejection = Failure;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let is_large = request.body().size_hint().upper().is_none_or(|size| size > SMALL_BODY as u64);
        let sender = request.extensions().get::<Who>().filter(|who| is_large && !who.is_owner());
        let line =
            sender.map(|who| lock(&app.large_bodies.0).entry(who.user.name.clone()).or_default().clone());
        let _turn = OptionFuture::from(line.map(|line| line.lock_owned())).await;
        Ok(Self { bytes: Bytes::from_request(request, app).await?, _turn })
    }
}

/// About how many values some JSON has. Once parsed, each takes many times the room that it does here.
fn count_values(json: &[u8]) -> usize {
    let (mut bytes, mut is_in_text, mut count) = (json.iter(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_text = !is_in_text,
            b',' | b'[' | b'{' if !is_in_text => count += 1,
            _ => {}
        }
    }
    count
}

impl Body {
    /// Parses it as a `T`, and lets `read` make of that what the route needs.
    pub fn read<T: DeserializeOwned, U>(self, read: impl FnOnce(T) -> Result<U>) -> Result<U> {
        let json = if self.bytes.is_empty() { b"{}" } else { &self.bytes[..] };
        let work = || {
            if json.len() > limits::VALUES && count_values(json) > limits::VALUES {
                let error = format!("a request may have {} values", limits::VALUES);
                return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, error));
            }
            read(
                serde_json::from_slice(json)
                    .map_err(|error| Failure::bad_request(format!("the body cannot be read: {error}")))?,
            )
        };
        if json.len() > SMALL_BODY { tokio::task::block_in_place(work) } else { work() }
    }
}
