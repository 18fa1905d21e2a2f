//! Follows services until each is as it should be, or its rollout has failed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use neap_api::{Error, RolloutFailure, Service};
use neap_spec::ServiceState;

use crate::connection::Connection;
use crate::exit::Status;
use crate::terminal::{self, defused};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// For a server that is restarting.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn failure_text(RolloutFailure { version, cause, rolled_back_to, .. }: &RolloutFailure) -> String {
    format!(
        "version {version} failed{}: {cause}",
        rolled_back_to.map(|to| format!(", and was rolled back to {to}")).unwrap_or_default()
    )
}

fn progress(service: &Service) -> String {
    let Service { state, instances, ready, upgraded, .. } = service;
    let counts = match state {
        ServiceState::Upgrading | ServiceState::Canary => {
            format!(": {upgraded} of {instances} replaced, {ready} ready")
        }
        ServiceState::Stopped | ServiceState::Idle | ServiceState::Deleted => String::new(),
        _ => format!(": {ready} of {instances} ready"),
    };
    // What counts down would make a line each time.
    let reason = service
        .waiting
        .iter()
        .filter(|reason| !reason.ends_with("is not ready") && !reason.contains("is retried in"))
        .chain(&service.note);
    reason.fold(format!("{state}{counts}"), |text, reason| format!("{text}; {reason}"))
}

/// Each comes with a failure that it has had before, which is no news.
pub async fn wait(
    connection: &Connection,
    services: impl IntoIterator<Item = (String, Option<RolloutFailure>)>,
) -> Result<Status> {
    let mut status = Status::Done;
    let mut open: Vec<_> = services
        .into_iter()
        .map(|(name, failure)| {
            (name, failure.filter(|failure| failure.rolled_back_to.is_some()), BTreeSet::new())
        })
        .collect();
    let (mut pause, mut heard_at) = (FIRST_PAUSE, Instant::now());
    while !open.is_empty() {
        for (name, known, mut shown) in std::mem::take(&mut open) {
            let service: Service = match connection.client.get(&format!("services/{name}")).await {
                Err(Error::Unreachable(_)) if heard_at.elapsed() < PATIENCE => {
                    open.push((name, known, shown));
                    continue;
                }
                answer => answer?,
            };
            heard_at = Instant::now();
            if let Some(failure) = service.failure.as_ref().filter(|failure| Some(*failure) != known.as_ref())
            {
                terminal::note(defused(&format!("{name} {}", failure_text(failure))));
                if let Some(run) = failure.run {
                    let lines = super::logs::last_lines(connection, run).await.unwrap_or_default();
                    lines.iter().for_each(|line| terminal::note(defused(&format!("  | {line}"))));
                    terminal::note(format!("  see `neap logs {run}`"));
                }
                status = Status::RunFailed;
                continue;
            }
            let news = progress(&service);
            if shown.insert(news.clone()) {
                terminal::note(defused(&format!("{name} {news}")));
            }
            let soaks =
                service.manifest.as_ref().and_then(|manifest| manifest.as_service()?.upgrade.soak).is_some();
            match service.state {
                ServiceState::Canary if !soaks => terminal::note(format!(
                    "  go on with `neap promote {name}`, or back with `neap rollback {name}`"
                )),
                ServiceState::Ready | ServiceState::Stopped | ServiceState::Idle | ServiceState::Deleted => {}
                _ => open.push((name, known, shown)),
            }
        }
        if !open.is_empty() {
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 5 / 4);
        }
    }
    Ok(status)
}
