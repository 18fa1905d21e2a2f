//! The leader, as a follower sees it.

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;
use neap_gateway::{Relay, Undelivered};
use neap_store::{Epoch, Lease};
use neap_tls::Trust;
use tokio_util::sync::CancellationToken;

use crate::election::Holder;
use crate::routes::cut_short;

/// Marks a forwarded request with the epoch that it is meant for. No other carries it out, and none passes it on again.
pub(crate) const FORWARDED: HeaderName = HeaderName::from_static("neap-forwarded");

#[derive(Clone, Copy)]
pub(crate) enum Port {
    Api,
    Gateway,
}

pub(crate) struct Leader {
    pub holder: Holder,
    pub epoch: Epoch,
    /// Its lease has ended. One that is paused or cut off keeps its connections open, so they say nothing.
    pub gone: CancellationToken,
    relay: Relay,
}

impl Leader {
    pub fn of(lease: &Lease) -> anyhow::Result<Self> {
        let holder: Holder = serde_json::from_str(&lease.holder)?;
        let certificate = holder.certificate.as_ref().map(hex::decode).transpose()?;
        let relay = Relay::new(certificate.map(|certificate| Trust::Only(certificate.into()).client()));
        Ok(Self { holder, epoch: lease.epoch, gone: CancellationToken::new(), relay })
    }

    /// A stream is cut when the leader goes, or this replica is `stopping`, so that its client connects again.
    pub async fn forward(
        &self,
        port: Port,
        mut request: Request,
        stopping: &CancellationToken,
    ) -> Result<Response, Undelivered> {
        request.headers_mut().insert(FORWARDED, HeaderValue::from(self.epoch.0));
        let to = match port {
            Port::Api => self.holder.api,
            Port::Gateway => self.holder.gateway,
        };
        let response = self.relay.pass(request, to, self.gone.cancelled()).await?;
        if response.body().is_end_stream() {
            return Ok(response);
        }
        let (gone, stopping, is_stream) =
            (self.gone.clone(), stopping.clone(), response.body().size_hint().exact().is_none());
        let end = async move {
            tokio::select! {
                () = gone.cancelled() => {}
                () = stopping.cancelled(), if is_stream => {}
            }
        };
        Ok(response.map(|body| cut_short(body, end)))
    }
}
