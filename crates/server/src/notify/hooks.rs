//! Messages over HTTP: Neap's own JSON, and what Slack, DingTalk and Feishu take.

use std::net::{IpAddr, SocketAddr};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use neap_spec::{Hook, Time};
use reqwest::{StatusCode, Url};
use serde_json::{Value, json};

use super::message::Message;
use super::{TIMEOUT, Undelivered};

/// Clouds' metadata services that are not at a link-local address: AWS's for IPv6, and Alibaba's.
const METADATA: [&str; 2] = ["fd00:ec2::254", "100.100.100.200"];

fn sign(key: &str, text: &[u8]) -> Vec<u8> {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length");
    mac.chain_update(text).finalize().into_bytes().to_vec()
}

/// The server must not be made to call what trusts it for where it is. Its own machine is the owner's alone.
fn may_call(address: IpAddr, is_owners: bool) -> bool {
    let address = address.to_canonical();
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let is_here = address.is_loopback() || address.is_unspecified();
    !is_link_local && !METADATA.contains(&address.to_string().as_str()) && (is_owners || !is_here)
}

/// Text in it mentions nobody and links to nothing.
fn body(hook: Hook, url: &mut Url, key: Option<&str>, message: &Message, now: Time) -> Value {
    let text = &message.text;
    match hook {
        Hook::Plain => json!(message.notification),
        Hook::Slack => {
            json!({"text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"), "mrkdwn": false, "unfurl_links": false})
        }
        Hook::DingTalk => {
            if let Some(key) = key {
                let time = (now.0 / 1000).to_string();
                let signature = STANDARD.encode(sign(key, format!("{time}\n{key}").as_bytes()));
                url.query_pairs_mut().append_pair("timestamp", &time).append_pair("sign", &signature);
            }
            json!({"msgtype": "text", "text": {"content": text}})
        }
        Hook::Feishu => {
            let mut body = json!({"msg_type": "text", "content": {"text": text.replace('<', "＜")}});
            if let Some(key) = key {
                let time = (now.0 / 1_000_000).to_string();
                (body["sign"], body["timestamp"]) =
                    (STANDARD.encode(sign(&format!("{time}\n{key}"), b"")).into(), time.into());
            }
            body
        }
    }
}

pub(super) async fn post(
    hook: Hook,
    url: &str,
    key: Option<&str>,
    message: &Message,
    is_owners: bool,
) -> Result<(), Undelivered> {
    let for_now = |error: &dyn std::error::Error| {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Undelivered::ForNow(causes.last().map(ToString::to_string).unwrap_or_default())
    };
    let failed = |error: reqwest::Error| for_now(&error.without_url());
    let url = Url::parse(url).ok().filter(|url| url.has_host() && matches!(url.scheme(), "http" | "https"));
    let mut url = url.ok_or_else(|| Undelivered::ForGood("its receiver is not an HTTP URL".into()))?;
    let host = url.host_str().unwrap_or_default().to_string();
    let found = tokio::net::lookup_host(format!("{host}:{}", url.port_or_known_default().unwrap_or(0))).await;
    let addresses: Vec<SocketAddr> = found.map_err(|error| for_now(&error))?.collect();
    if !addresses.iter().all(|address| may_call(address.ip(), is_owners)) {
        return Err(Undelivered::ForGood(
            "its receiver is at a link-local address, or on the server's own machine".into(),
        ));
    }
    // It goes to the addresses that were judged, and follows no redirect.
    let http = neap_api::http_for(url.as_str(), None).map_err(|error| for_now(&error))?;
    let http = http.resolve_to_addrs(&host, &addresses).timeout(TIMEOUT).build().map_err(failed)?;
    let body = body(hook, &mut url, key, message, Time::now()).to_string();
    let mut request = http.post(url).header("content-type", "application/json");
    if let Some(key) = key.filter(|_| hook == Hook::Plain) {
        request =
            request.header("x-neap-signature", format!("sha256={}", hex::encode(sign(key, body.as_bytes()))));
    }
    let mut response = request.body(body).send().await.map_err(failed)?;
    let (status, refusal) = (response.status(), format!("its receiver answered {}", response.status()));
    match status {
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
            return Err(Undelivered::ForNow(refusal));
        }
        _ if status.is_server_error() => return Err(Undelivered::ForNow(refusal)),
        _ if !status.is_success() => return Err(Undelivered::ForGood(refusal)),
        _ if matches!(hook, Hook::Plain | Hook::Slack) => return Ok(()),
        _ => {}
    }
    // These two refuse with status 200, also when they are only being sent too much.
    let answer: Value = serde_json::from_slice(&response.chunk().await.map_err(failed)?.unwrap_or_default())
        .unwrap_or_default();
    match answer["errcode"].as_i64().or(answer["code"].as_i64()) {
        None | Some(0) => Ok(()),
        Some(code) => Err(Undelivered::ForNow(format!("its receiver answered with the error {code}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::may_call;

    #[test]
    fn nobody_may_call_a_metadata_service_and_only_the_owner_this_machine() {
        let verdicts =
            |address: &str| [true, false].map(|is_owners| may_call(address.parse().unwrap(), is_owners));
        for address in
            ["169.254.169.254", "::ffff:169.254.170.2", "fe80::1", "fd00:ec2::254", "100.100.100.200"]
        {
            assert_eq!(verdicts(address), [false, false], "{address}");
        }
        for address in ["127.0.0.2", "::1", "0.0.0.0", "::ffff:127.0.0.1"] {
            assert_eq!(verdicts(address), [true, false], "{address}");
        }
        assert_eq!(verdicts("10.1.2.3"), [true, true]);
    }
}
