//! What the server's own gateway asks: who may call a service, and where the Spark UI of each run is: at its driver while that lives, and then at a History
//! Server that is started when somebody looks.
//!
//! `r42.ui` is the site of a run's latest Spark attempt, and `r42-3.ui` that of its attempt 3.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::HeaderName;
use neap_api::{GatewayStatus, RouteUpdate};
use neap_gateway::{Proof, Refusal, TICKET, Upstream};
use neap_model::{Attempt, AttemptId, RunHistory};
use neap_spark::Facts;
use neap_spec::{Digest, FullPath, Name, Period, Role, RunId, Time};
use tokio::time::Instant;

use crate::App;
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::hub::lock;
use crate::routes::Who;

const TICKET_LIFE: Period = Period::seconds(600);
const PASS_LIFE: Period = Period::seconds(12 * 3600);
/// A request waits this long for a UI that is starting.
const PATIENCE: Duration = Duration::from_secs(60);
/// A page has dozens of parts, and each would otherwise read the whole run.
const REMEMBERED: Duration = Duration::from_secs(1);

pub(crate) struct Sites {
    pub app: Arc<App>,
    pub known: Mutex<HashMap<String, (Upstream, AttemptId, Instant)>>,
}

pub(crate) fn site(run: RunId, serial: Option<u32>) -> String {
    format!("{run}{}.ui", serial.map(|serial| format!("-{serial}")).unwrap_or_default())
}

fn parse_site(site: &str) -> Option<(RunId, Option<u32>)> {
    let name = site.strip_suffix(".ui")?;
    let (run, serial) = name.split_once('-').map_or((name, None), |(run, serial)| (run, Some(serial)));
    Some((run.parse().ok()?, serial.map(str::parse).transpose().ok()?))
}

pub(crate) fn spark_attempts(history: &RunHistory) -> impl DoubleEndedIterator<Item = &Attempt> {
    history.attempts.iter().filter(|attempt| {
        attempt.executor.is_none() && history.plan.workflow.step(attempt.step).1.task.spark.is_some()
    })
}

fn upstream(facts: Facts) -> Option<Upstream> {
    let (home, key) = facts.ui?;
    let home: axum::http::Uri = home.parse().ok()?;
    // YARN's proxy is in its ResourceManager, whose other pages are not this run's.
    let is_confined = home.path().starts_with("/proxy/");
    Some(Upstream { home, is_confined, header: Some((HeaderName::from_static("x-neap-key"), key)) })
}

impl App {
    pub(crate) fn site_url(&self, site: &str) -> String {
        let scheme = self.info.url.split(':').next().unwrap_or_default();
        format!(
            "{scheme}://{site}.{}:{}/",
            self.domain,
            self.info.http.rsplit(':').next().unwrap_or_default()
        )
    }

    /// It stands for a token by its hash, so it ends when the token does.
    fn seal_proof(&self, kind: &str, site: &str, token: &Digest, life: Period) -> Result<String> {
        self.vault
            .seal_briefly(&format!("{kind} {site}"), token.as_str(), Time::now() + life)
            .map_err(Failure::unavailable)
    }

    /// `name` is what `neap ui` takes for the site.
    fn open_proof(&self, kind: &str, site: &str, name: &dyn Display, sealed: &str) -> Result<Digest> {
        let token = self
            .vault
            .open_in_time(&format!("{kind} {site}"), sealed, Time::now())
            .and_then(|hash| hash.parse().ok());
        token.ok_or_else(|| sign_in(name))
    }

    fn visitor(&self, site: &str, name: &dyn Display, proof: Proof) -> Result<Who> {
        self.identify_by(match proof {
            Proof::Token(token) => neap_blobs::digest_of(token),
            Proof::Pass(pass) => self.open_proof("pass", site, name, pass)?,
            Proof::Nothing => return Err(sign_in(name)),
        })
    }

    pub(crate) fn redeem(&self, site: &str, name: &dyn Display, ticket: &str) -> Result<String> {
        self.seal_proof("pass", site, &self.open_proof("ticket", site, name, ticket)?, PASS_LIFE)
    }

    pub(crate) fn admit(&self, service: &FullPath, proof: Proof) -> Result<()> {
        Ok(self.visitor(&service.host(), service, proof)?.require(Role::Viewer, &service.queue)?)
    }

    pub(crate) fn signed_in_link(&self, who: &Who, site: &str) -> Result<String> {
        Ok(format!(
            "{}?{TICKET}={}",
            self.site_url(site),
            self.seal_proof("ticket", site, &who.token, TICKET_LIFE)?
        ))
    }

    pub(crate) async fn facts(&self, history: &RunHistory, attempt: &Attempt) -> Result<Facts> {
        let (runner, account) = (self.runner.clone(), history.plan.identity.account.clone());
        let (id, is_live) = (attempt.id, attempt.ending().is_none());
        Ok(tokio::task::spawn_blocking(move || runner.facts(id, account.as_ref(), is_live)).await?)
    }

    pub(crate) async fn history(&self, run: RunId) -> Result<RunHistory> {
        let history =
            self.readers.read(move |store| store.history(run)).await?.ok_or_else(|| Failure::no_run(run))?;
        Ok(history)
    }

    /// `Err(reason)` inside says what it is waiting for. `replay` is the History Server that this request has asked for.
    async fn find_ui(
        &self,
        viewer: &Name,
        (run, serial): (RunId, Option<u32>),
        replay: &mut Option<RunId>,
    ) -> Result<std::result::Result<(Upstream, AttemptId), String>> {
        let history = self.history(replay.unwrap_or(run)).await?;
        let (id, has_ended) = (history.run.id, history.run.state.has_ended());
        let attempt = spark_attempts(&history)
            .rfind(|attempt| replay.is_some() || serial.is_none_or(|serial| serial == attempt.id.serial));
        match attempt {
            _ if has_ended && replay.is_some() => {
                Err(Failure::not_found(format!("its History Server has ended; see `neap logs {id}`")))
            }
            None if has_ended || history.plan.spark.is_none() => {
                Err(Failure::not_found(format!("{run} has run no such Spark task")))
            }
            None => Ok(Err(self
                .why_idle(vec![id])
                .await
                .pop()
                .flatten()
                .map_or(format!("{id} has not come to Spark yet"), |reason| {
                    format!("{id} is waiting: {reason}")
                }))),
            Some(attempt) if attempt.ending().is_none() || replay.is_some() => {
                Ok(upstream(self.facts(&history, attempt).await?)
                    .map(|upstream| (upstream, attempt.id))
                    .ok_or_else(|| format!("{id} has not opened a UI yet")))
            }
            Some(attempt) => {
                self.restore_logs(run, has_ended).await?;
                let (replayed, facts) = (attempt.id, self.facts(&history, attempt).await?);
                let submission =
                    neap_core::replay(&history.plan, replayed, attempt.step, &facts, viewer.clone());
                let submission =
                    submission.ok_or_else(|| Failure::not_found(format!("{replayed} left no event log")))?;
                let start = move |turn: &mut Turn| {
                    Ok(turn
                        .core
                        .replay_of(replayed)
                        .map_or_else(|| turn.core.submit(&submission, turn.now), Ok)?)
                };
                *replay = Some(self.engine.call(start).await?);
                Box::pin(self.find_ui(viewer, (run, serial), replay)).await
            }
        }
    }
}

fn sign_in(name: &dyn Display) -> Failure {
    let Refusal(status, text) = Refusal::sign_in(name);
    Failure::new(status, text)
}

impl Sites {
    async fn find(&self, site: &str, proof: Proof<'_>) -> Result<Upstream> {
        let target = parse_site(site).ok_or_else(|| Failure::not_found(Refusal::unknown().1))?;
        let who = self.app.visitor(site, &target.0, proof)?;
        self.app.visible_run(&who, target.0).await?;
        lock(&self.known).retain(|_, (.., found_at)| found_at.elapsed() < REMEMBERED);
        let known = lock(&self.known).get(site).cloned();
        if let Some((upstream, AttemptId { run, serial }, _)) = known {
            // Once it has ended, its port is nobody's, or another's.
            let serving = self.app.readers.read(move |store| store.attempts(run, serial - 1, 1)).await?;
            if serving.first().is_some_and(|attempt| attempt.ending().is_none()) {
                return Ok(upstream);
            }
        }
        let (deadline, mut replay) = (Instant::now() + PATIENCE, None);
        loop {
            match self.app.find_ui(&who.user.name, target, &mut replay).await? {
                Ok((upstream, attempt)) => {
                    lock(&self.known).insert(site.into(), (upstream.clone(), attempt, Instant::now()));
                    return Ok(upstream);
                }
                Err(reason) if Instant::now() >= deadline => return Err(Failure::unavailable(reason)),
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        }
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self(failure.status, failure.body.error)
    }
}

impl neap_gateway::Server for Sites {
    async fn exchange(&self, status: GatewayStatus) -> std::result::Result<RouteUpdate, String> {
        // It would answer at once, and again, while the term ends.
        if self.app.stopping.is_cancelled() {
            std::future::pending().await
        } else {
            Ok(self.app.exchange(status, None).await)
        }
    }

    async fn admit(&self, service: &FullPath, proof: Proof<'_>) -> std::result::Result<(), Refusal> {
        Ok(self.app.admit(service, proof)?)
    }

    async fn redeem(
        &self,
        site: &str,
        service: Option<&FullPath>,
        ticket: &str,
    ) -> std::result::Result<String, Refusal> {
        let name = service
            .map_or_else(|| site.split(['-', '.']).next().unwrap_or_default().into(), FullPath::to_string);
        Ok(self.app.redeem(site, &name, ticket)?)
    }

    async fn upstream(&self, site: &str, proof: Proof<'_>) -> std::result::Result<Upstream, Refusal> {
        Ok(self.find(site, proof).await?)
    }
}
