//! Which headers cross the gateway, in each direction.

use axum::extract::Request;
use axum::http::header::{
    AUTHORIZATION, CONNECTION, COOKIE, HOST, LOCATION, PROXY_AUTHORIZATION, SET_COOKIE, TE, TRAILER,
    TRANSFER_ENCODING, UPGRADE,
};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Uri, Version};

use crate::Proof;

const PASS: &str = "neap_pass";
static HOP_BY_HOP: [HeaderName; 8] = [
    CONNECTION,
    UPGRADE,
    PROXY_AUTHORIZATION,
    TE,
    TRAILER,
    TRANSFER_ENCODING,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];
/// The caller's address, and its scheme.
pub static FORWARDING: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-for"), HeaderName::from_static("x-forwarded-proto")];

fn texts<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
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

/// With its host in `Host`, and its cookies in one line.
pub fn as_http1(request: &mut Request) {
    *request.version_mut() = Version::HTTP_11;
    let Some(host) =
        request.uri().authority().and_then(|authority| HeaderValue::from_str(authority.as_str()).ok())
    else {
        return;
    };
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    request.headers_mut().insert(HOST, host);
    rewrite_cookies(request.headers_mut(), |_| true);
}

/// For a request that has just come in. The last address in its `X-Forwarded-For` is the one that was seen here.
pub fn receive(request: &mut Request, caller: &HeaderValue, is_secure: bool) {
    as_http1(request);
    let (headers, [addresses, scheme]) = (request.headers_mut(), &FORWARDING);
    end_hop(headers);
    let earlier = headers.get(addresses).map(|_| {
        headers
            .get_all(addresses)
            .iter()
            .chain([caller])
            .map(HeaderValue::as_bytes)
            .collect::<Vec<_>>()
            .join(&b", "[..])
    });
    headers.insert(addresses, earlier.and_then(|all| all.try_into().ok()).unwrap_or_else(|| caller.clone()));
    if is_secure || !headers.contains_key(scheme) {
        headers.insert(scheme, HeaderValue::from_static(if is_secure { "https" } else { "http" }));
    }
}

pub fn end_hop(headers: &mut HeaderMap) {
    // Most messages have none of these, or only `Connection: keep-alive`.
    match headers.keys().filter(|name| HOP_BY_HOP.contains(name)).count() {
        0 => return,
        1 if headers.get_all(CONNECTION).iter().eq(["keep-alive"]) => {
            return drop(headers.remove(CONNECTION));
        }
        _ => {}
    }
    let named: Vec<_> = texts(headers, &CONNECTION)
        .flat_map(|line| line.split(','))
        .map(|name| name.trim().to_lowercase())
        .collect();
    let upgrade = headers
        .remove(UPGRADE)
        .filter(|protocol| protocol != "h2c" && named.iter().any(|name| name == "upgrade"));
    named
        .iter()
        .map(String::as_str)
        .chain(HOP_BY_HOP.iter().map(HeaderName::as_str))
        .for_each(|name| _ = headers.remove(name));
    if let Some(protocol) = upgrade {
        headers.extend([(CONNECTION, HeaderValue::from_static("upgrade")), (UPGRADE, protocol)]);
    }
}

/// By bytes, since an application's own cookies need not be ASCII.
fn rewrite_cookies(headers: &mut HeaderMap, is_kept: impl Fn(&[u8]) -> bool) {
    let all = headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    let kept =
        all.map(<[u8]>::trim_ascii).filter(|cookie| is_kept(cookie)).collect::<Vec<_>>().join(&b"; "[..]);
    headers.remove(COOKIE);
    headers
        .extend(HeaderValue::try_from(kept).ok().filter(|kept| !kept.is_empty()).map(|kept| (COOKIE, kept)));
}

/// Takes out Neap's credentials. At a public site, `Authorization` is the application's own.
pub fn clean_request(headers: &mut HeaderMap, is_guarded: bool) {
    if is_guarded {
        headers.remove(AUTHORIZATION);
    }
    if headers.contains_key(COOKIE) {
        rewrite_cookies(headers, |cookie| pass(&String::from_utf8_lossy(cookie)).is_none());
    }
}

/// Keeps cookies on their own site.
pub fn clean_response(headers: &mut HeaderMap) {
    end_hop(headers);
    let confine = |cookie: &HeaderValue| {
        let is_domain = |part: &[u8]| part.trim_ascii().to_ascii_lowercase().starts_with(b"domain");
        let parts = cookie
            .as_bytes()
            .split(|byte| *byte == b';')
            .enumerate()
            .filter(|(at, part)| *at == 0 || !is_domain(part));
        let cookie = parts.map(|(_, part)| part).collect::<Vec<_>>().join(&b';');
        let is_ours = pass(String::from_utf8_lossy(&cookie).trim()).is_some();
        HeaderValue::try_from(cookie).ok().filter(|_| !is_ours)
    };
    if headers.contains_key(SET_COOKIE) {
        let kept: Vec<_> = headers.get_all(SET_COOKIE).iter().filter_map(confine).collect();
        headers.remove(SET_COOKIE);
        kept.into_iter().for_each(|cookie| _ = headers.append(SET_COOKIE, cookie));
    }
}

pub fn keep_redirect_here(headers: &mut HeaderMap, upstream: &Uri) {
    let location = texts(headers, &LOCATION).next().and_then(|location| location.parse::<Uri>().ok());
    let own = location.filter(|location| location.authority() == upstream.authority());
    if let Some(path) = own.and_then(|own| own.path_and_query()?.as_str().parse().ok()) {
        headers.insert(LOCATION, path);
    }
}
