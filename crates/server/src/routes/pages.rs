//! A list is a JSON array. If there is more, a `Link` header with `rel="next"` says where.

use axum::Json;
use axum::http::Uri;
use axum::http::header::LINK;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::failure::{Failure, Result};

pub fn page_size(limit: Option<usize>) -> Result<usize> {
    let size = limit.unwrap_or(100);
    if (1..=1000).contains(&size) {
        Ok(size)
    } else {
        Err(Failure::bad_request("`limit` must be from 1 to 1000"))
    }
}

/// `next` is the query parameter that leads on, with its value.
pub fn page(items: Vec<impl Serialize>, uri: &Uri, next: Option<(&str, String)>) -> Response {
    let link = next.map(|(name, value)| {
        let others = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
            .filter(|(other, _)| other != name);
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(others)
            .append_pair(name, &value)
            .finish();
        [(LINK, format!("<{}?{query}>; rel=\"next\"", uri.path()))]
    });
    (link, Json(items)).into_response()
}
