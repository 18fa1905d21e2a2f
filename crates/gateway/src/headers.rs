//! Which headers cross the gateway, in each direction.

use axum::http::header::{AUTHORIZATION, CONNECTION, COOKIE, LOCATION, SET_COOKIE, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, Uri};

use crate::Proof;

const PASS: &str = "neap_pass";
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
];

fn texts<'a>(
    headers: &'a HeaderMap,
    name: &axum::http::HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    texts(headers, &COOKIE).flat_map(|line| line.split(';')).map(str::trim)
}

fn pass(cookie: &str) -> Option<&str> {
    cookie.strip_prefix(PASS)?.trim_start().strip_prefix('=')
}

pub fn proof(headers: &HeaderMap) -> Proof<'_> {
    let bearer = texts(headers, &AUTHORIZATION)
        .filter_map(|value| value.split_once(' '))
        .find(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = bearer.map(|(_, token)| Proof::Token(token.trim()));
    token.or_else(|| cookies(headers).find_map(pass).map(Proof::Pass)).unwrap_or(Proof::Nothing)
}

/// With no domain, so that it goes to this site alone.
pub fn pass_cookie(pass: &str, is_secure: bool) -> String {
    format!("{PASS}={pass}; Path=/; HttpOnly; SameSite=Lax{}", if is_secure { "; Secure" } else { "" })
}

pub fn end_hop(headers: &mut HeaderMap) {
    let named: Vec<_> = texts(headers, &CONNECTION)
        .flat_map(|line| line.split(','))
        .map(|name| name.trim().to_lowercase())
        .collect();
    let upgrade = headers.remove(UPGRADE).filter(|_| named.iter().any(|name| name == "upgrade"));
    named.iter().map(String::as_str).chain(HOP_BY_HOP).for_each(|name| _ = headers.remove(name));
    if let Some(protocol) = upgrade {
        headers.extend([(CONNECTION, HeaderValue::from_static("upgrade")), (UPGRADE, protocol)]);
    }
}

/// Takes out Neap's credentials.
pub fn clean_request(headers: &mut HeaderMap) {
    end_hop(headers);
    let others = cookies(headers).filter(|cookie| pass(cookie).is_none()).collect::<Vec<_>>().join("; ");
    (_, _) = (headers.remove(AUTHORIZATION), headers.remove(COOKIE));
    headers.extend(
        HeaderValue::try_from(others).ok().filter(|others| !others.is_empty()).map(|others| (COOKIE, others)),
    );
}

/// Keeps redirects on the gateway, and cookies on their own site.
pub fn clean_response(headers: &mut HeaderMap, upstream: &Uri) {
    end_hop(headers);
    let location = texts(headers, &LOCATION).next().and_then(|location| location.parse::<Uri>().ok());
    let own = location.filter(|location| location.authority() == upstream.authority());
    if let Some(path) = own.and_then(|own| own.path_and_query()?.as_str().parse().ok()) {
        headers.insert(LOCATION, path);
    }
    let is_own = |cookie: &&str| {
        let has_domain =
            cookie.split(';').skip(1).any(|part| part.trim().to_lowercase().starts_with("domain"));
        !has_domain && pass(cookie.trim()).is_none()
    };
    let kept: Vec<HeaderValue> =
        texts(headers, &SET_COOKIE).filter(is_own).filter_map(|cookie| cookie.parse().ok()).collect();
    headers.remove(SET_COOKIE);
    kept.into_iter().for_each(|cookie| _ = headers.append(SET_COOKIE, cookie));
}
