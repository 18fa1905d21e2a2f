//! Axum's extractors, refusing in the API's own form.

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use serde::de::DeserializeOwned;

use crate::failure::{Failure, Result};

/// Beyond this, reading a request would hold up the other connections of its thread.
const SMALL_BODY: usize = 64 << 10;

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Path), rejection(Failure))]
pub(crate) struct Path<T>(pub T);

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Query), rejection(Failure))]
pub(crate) struct Query<T>(pub T);

/// A JSON body, whatever its content type: `curl -d` says another.
pub(crate) struct Body(Bytes);

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        Ok(Self(Bytes::from_request(request, state).await?))
    }
}

impl Body {
    /// Parses it as a `T`, and lets `read` make of that what the route needs.
    pub fn read<T: DeserializeOwned, U>(self, read: impl FnOnce(T) -> Result<U>) -> Result<U> {
        let json = if self.0.is_empty() { b"{}" } else { &self.0[..] };
        let work = || {
            read(
                serde_json::from_slice(json)
                    .map_err(|error| Failure::bad_request(format!("the body cannot be read: {error}")))?,
            )
        };
        if json.len() > SMALL_BODY { tokio::task::block_in_place(work) } else { work() }
    }
}
