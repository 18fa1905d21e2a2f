//! The server's sockets: the API's and the gateway's ports, and the socket in its home.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use axum::serve::ListenerExt;
use futures_util::future::join_all;
use neap_gateway::Tls;
use neap_spec::Settings;

use crate::election::Holder;
use crate::tls_listener::TlsListener;
use crate::workplace::host_name;
use crate::{Home, Server, front};

pub(crate) struct Listeners {
    pub api: TcpListener,
    pub gateway: TcpListener,
    tls: Option<Tls>,
}

pub(crate) fn url(address: SocketAddr, is_secure: bool) -> String {
    format!("{}://{address}", if is_secure { "https" } else { "http" })
}

impl Listeners {
    pub fn bind(settings: &Settings, home: &Home) -> Result<Self> {
        let (tls, before) =
            (Tls::load(settings.tls_cert.as_deref(), settings.tls_key.as_deref())?, home.address());
        let last = before.as_ref().map(|before| before.listen);
        let api = listen(settings.listen, Ipv4Addr::LOCALHOST.into(), last, settings)?;
        let gateway =
            listen(settings.http_listen, api.local_addr()?.ip(), before.map(|before| before.http), settings)?;
        Ok(Self { api, gateway, tls })
    }

    /// How other replicas reach this one.
    pub fn holder(&self, settings: &Settings, home: &Home) -> Result<Holder> {
        Ok(Holder {
            api: advertised(self.api.local_addr()?, settings.advertise)?,
            gateway: advertised(self.gateway.local_addr()?, settings.advertise)?,
            certificate: self.tls.as_ref().map(|tls| hex::encode(&tls.certificate)),
            host: host_name(),
            home: home.to_string(),
        })
    }

    /// Begins to answer. What it gives ends once the server is stopping and the last request is answered.
    pub fn open(self, server: &Arc<Server>, home: &Home) -> Result<impl Future + use<>> {
        let socket = home.socket()?;
        _ = std::fs::remove_file(&socket);
        let unix = tokio::net::UnixListener::bind(&socket).context("cannot listen in the home")?;
        let token = server.stopping.clone();
        let stopping = || token.clone().cancelled_owned();
        let [tcp, gateway] = [self.api, self.gateway]
            .map(|tcp| tcp.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(tcp)));
        let (tcp, api) = (tcp?.tap_io(|stream| _ = stream.set_nodelay(true)), front::api(server.clone()));
        let over_tcp = match &self.tls {
            Some(tls) => tokio::spawn(
                axum::serve(TlsListener::new(tcp, tls.acceptor(&[])), api.clone())
                    .with_graceful_shutdown(stopping())
                    .into_future(),
            ),
            None => {
                tokio::spawn(axum::serve(tcp, api.clone()).with_graceful_shutdown(stopping()).into_future())
            }
        };
        let (gateway, tls, server) = (gateway?, self.tls, server.clone());
        let ending = server.stopping.clone();
        let gateway = tokio::spawn(async move {
            neap_gateway::serve(gateway, tls.as_ref(), ending, move |request| {
                front::gateway(server.clone(), request)
            })
            .await;
            Ok(())
        });
        Ok(join_all([
            over_tcp,
            gateway,
            tokio::spawn(axum::serve(unix, api).with_graceful_shutdown(stopping()).into_future()),
        ]))
    }
}

/// Where it is told to, or else on the port that this home had last, if that is still free.
fn listen(
    told: Option<SocketAddr>,
    usual: IpAddr,
    last: Option<SocketAddr>,
    settings: &Settings,
) -> Result<TcpListener> {
    if let Some(address) = told {
        if !address.ip().is_loopback() && settings.tls_cert.is_none() && !settings.allow_plaintext {
            bail!(
                "on {address}, tokens would cross the network in the clear; pass --tls-cert and --tls-key, or --allow-plaintext if a proxy adds TLS"
            );
        }
        return TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"));
    }
    let ports = [last.map_or(0, |last| last.port()), 0];
    Ok(TcpListener::bind(&ports.map(|port| SocketAddr::from((usual, port)))[..])?)
}

fn advertised(listening: SocketAddr, told: Option<IpAddr>) -> Result<SocketAddr> {
    let own = listening.ip();
    let usual = match own {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        own => own,
    };
    let ip = told.unwrap_or(usual);
    ensure!(
        !ip.is_unspecified() && (ip == own || !own.is_loopback()),
        "`advertise` is {ip}, where other replicas cannot reach what listens on {listening}"
    );
    Ok((ip, listening.port()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_can_be_reached_is_advertised() {
        for (listening, told, expected) in [
            ("10.0.0.7:70", None, Some("10.0.0.7:70")),
            ("0.0.0.0:70", None, Some("127.0.0.1:70")),
            ("[::]:70", Some("fd00::7"), Some("[fd00::7]:70")),
            ("127.0.0.1:70", Some("10.0.0.7"), None),
            ("0.0.0.0:70", Some("0.0.0.0"), None),
        ] {
            let found = advertised(listening.parse().unwrap(), told.map(|told| told.parse().unwrap()));
            assert_eq!(found.ok().map(|found| found.to_string()).as_deref(), expected);
        }
    }
}
