//! A list is a JSON array. If there is more, a `Link` header with `rel="next"` says where.

use std::fmt::Display;
use std::str::FromStr;

use axum::Json;
use axum::http::Uri;
use axum::http::header::LINK;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::failure::{Failure, Result};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// Only those whose path comes after this one.
    pub after: Option<String>,
    /// From 1 to 1,000; 100 by default.
    pub limit: Option<usize>,
}

impl PageQuery {
    pub fn size_and_start<K: FromStr<Err: Display>>(self) -> Result<(usize, Option<K>)> {
        let size = page_size(self.limit)?;
        Ok((size, self.after.map(|after| after.parse()).transpose().map_err(Failure::bad_request)?))
    }
}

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

/// For a short list that is in memory, in the order of its keys.
pub fn page_by_key<K: Ord + Display + FromStr<Err: Display>>(
    all: impl Iterator<Item = (K, impl Serialize)>,
    uri: &Uri,
    query: PageQuery,
) -> Result<Response> {
    let (size, after) = query.size_and_start::<K>()?;
    Ok(first_page(all.filter(|(key, _)| Some(key) > after.as_ref()), size, uri))
}

/// It leads to a next page if `rest` has more than `size`.
pub fn first_page(
    rest: impl IntoIterator<Item = (impl Display, impl Serialize)>,
    size: usize,
    uri: &Uri,
) -> Response {
    let (keys, mut items): (Vec<_>, Vec<_>) = rest.into_iter().take(size + 1).unzip();
    items.truncate(size);
    page(items, uri, keys.get(size).map(|_| ("after", keys[size - 1].to_string())))
}
