//! The server, as a gateway in a process of its own sees it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use neap_api::{Admission, Client, Error, GatewayStatus, RouteUpdate, Visitor};
use neap_spec::FullPath;
use tokio::time::timeout;

use crate::table::lock;
use crate::{Proof, Refusal, Server, Upstream};

/// How long an admission counts, and how long while the server cannot be asked.
const FRESH: Duration = Duration::from_secs(5);
const STALE: Duration = Duration::from_secs(3600);
const MOST_ADMISSIONS: usize = 100_000;
const ASKING: Duration = Duration::from_secs(2);
/// The server answers within 20 seconds, even with nothing to say.
const POLLING: Duration = Duration::from_secs(30);

pub struct Remote {
    client: Client,
    /// When each was given, and when it was last asked for.
    admissions: Mutex<HashMap<(FullPath, String), (Instant, Instant)>>,
}

impl Remote {
    pub fn new(client: Client) -> Self {
        Self { client, admissions: Mutex::default() }
    }

    async fn ask(&self, visitor: Visitor) -> Result<Admission, Refusal> {
        match timeout(ASKING, self.client.post("gateway/visitors", &visitor)).await {
            Ok(Ok(admission)) => Ok(admission),
            Ok(Err(Error::Refused { status: status @ ..500, failure })) => {
                Err(Refusal(StatusCode::from_u16(status).unwrap_or(StatusCode::FORBIDDEN), failure.error))
            }
            _ => Err(Refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server, which judges tokens, does not answer".into(),
            )),
        }
    }
}

impl Server for Remote {
    async fn exchange(&self, status: GatewayStatus) -> Result<RouteUpdate, String> {
        timeout(POLLING, self.client.post("gateway/routes", &status))
            .await
            .map_err(|error| error.to_string())?
            .map_err(|error| error.to_string())
    }

    async fn admit(&self, service: &FullPath, proof: Proof<'_>) -> Result<(), Refusal> {
        let (token, pass) = match proof {
            Proof::Token(token) => (Some(token.to_string()), None),
            Proof::Pass(pass) => (None, Some(pass.to_string())),
            Proof::Nothing => return Err(Refusal::sign_in(service)),
        };
        let (key, now) = ((service.clone(), format!("{token:?} {pass:?}")), Instant::now());
        let known = lock(&self.admissions).get(&key).copied().filter(|(given, _)| given.elapsed() < STALE);
        if known.is_some_and(|(_, asked)| asked.elapsed() < FRESH) {
            return Ok(());
        }
        let given =
            match (self.ask(Visitor { service: service.clone(), token, pass, ticket: None }).await, known) {
                (Ok(_), _) => now,
                (Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, _)), Some((given, _))) => given,
                (Err(refusal), _) => {
                    lock(&self.admissions).remove(&key);
                    return Err(refusal);
                }
            };
        let mut admissions = lock(&self.admissions);
        if admissions.len() >= MOST_ADMISSIONS {
            admissions.clear();
        }
        admissions.insert(key, (given, now));
        Ok(())
    }

    async fn redeem(&self, _: &str, service: Option<&FullPath>, ticket: &str) -> Result<String, Refusal> {
        let service = service.ok_or_else(Refusal::unknown)?.clone();
        self.ask(Visitor { service, token: None, pass: None, ticket: Some(ticket.into()) })
            .await?
            .pass
            .ok_or_else(Refusal::unknown)
    }

    async fn upstream(&self, _: &str, _: Proof<'_>) -> Result<Upstream, Refusal> {
        Err(Refusal::unknown())
    }
}
