//! One attempt's pod, from its making to its deletion. Each step is safe to take again after a crash.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::Method;
use neap_model::{Ending, KUBE_SCHEDULER, Launch, PodId, Program, Report, Start};
use neap_spec::{Cause, OnLost, Period, Progress, State, Time};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Shared;
use super::output::Output;
use crate::api::JSON;
use crate::courier::{HAS_REMAINS, REMAINS, VALUES, owes_files};
use crate::nodes::Health;
use crate::objects::{self, ATTEMPT};
use crate::seen::Pod;
use crate::verdict::{Standing, receipt, standing};

/// A pod that shows no trouble may take this many of `start_timeout`, as for a large image.
const SLOW_START: u32 = 10;
/// To read the rest of a log once its container has ended.
const LAST_OUTPUT: Duration = Duration::from_secs(120);

/// What the runner knows that bears on one attempt.
#[derive(Clone, Default)]
pub struct View {
    /// Once it is known, no other pod is the attempt's.
    pub id: Option<PodId>,
    pub pod: Option<Arc<Pod>>,
    pub is_gone: bool,
    /// A list lacks it, but may be older than it.
    pub is_missed: bool,
    /// Of the node that it is on or is meant for. `Some(None)` if that has been deleted.
    pub node: Option<Option<Health>>,
    pub may_bind: bool,
    pub is_draining: bool,
    pub stop: Option<Period>,
    pub is_released: bool,
}

pub struct Attempt {
    pub shared: Arc<Shared>,
    pub launch: Arc<Launch>,
    pub view: watch::Sender<View>,
    pub is_adopted: bool,
}

fn unseen(cause: Cause, message: impl Into<String>) -> Ending {
    Ending::without_exit(cause, Some(message.into()), Time::now())
}

impl Attempt {
    pub async fn run(self) {
        let mut view = self.view.subscribe();
        let ending = match self.make(&mut view).await {
            Ok(Some(id)) => self.attend(&id, &mut view).await,
            Ok(None) => Ending::without_exit(Cause::Cancelled, None, Time::now()),
            Err(error) => unseen(Cause::Start, format!("{error:#}")),
        };
        self.shared.report(Report::Ended(self.launch.attempt, ending));
        _ = view.wait_for(|view| view.is_released).await;
        let View { id, pod, is_gone, .. } = view.borrow().clone();
        // A guest that has ended is its maker's to read and to delete.
        let is_anothers = self.launch.program == Program::Guest && pod.is_some_and(|pod| pod.has_ended());
        if let Some(id) = id.filter(|_| !is_gone && !is_anothers) {
            self.delete(&id, 0).await;
        }
    }

    async fn delete(&self, id: &PodId, grace_seconds: u64) {
        if let Err(error) = self.shared.api.delete(&objects::path(id), &id.uid, Some(grace_seconds)).await {
            tracing::warn!("cannot delete the pod of {}: {error}", self.launch.attempt);
        }
    }

    fn show(&self, activity: String) {
        self.shared.report(Report::Preparing(self.launch.attempt, Progress { activity, bytes: None }));
    }

    /// The pod whose UID is stored, or `None` if it was told to stop first. Whatever is made after that is a stray.
    async fn make(&self, view: &mut watch::Receiver<View>) -> Result<Option<PodId>> {
        if let Some(id) = &self.launch.pod {
            return Ok(Some((**id).clone()));
        }
        let pod = tokio::select! {
            biased;
            _ = view.wait_for(|view| view.stop.is_some()) => return Ok(None),
            pod = self.create() => pod?,
        };
        self.shared.report(Report::Created(
            self.launch.attempt,
            pod.id(),
            pod.size(&self.shared.config.settings),
        ));
        let may_bind = view.wait_for(|view| view.may_bind || view.stop.is_some()).await?.may_bind;
        Ok(may_bind.then(|| pod.id()))
    }

    async fn create(&self) -> Result<Arc<Pod>> {
        let (shared, launch) = (&self.shared, &*self.launch);
        shared.open_namespace(&launch.plan.identity.tenant).await?;
        let (made, report) = shared.make(launch)?;
        report
            .map(|report| neap_local::note_launch(&shared.shelf.log(launch.attempt), &report))
            .transpose()?;
        for object in &made.lasting {
            // A claim that is there stays as it is.
            let made = if object["kind"] == "Service" {
                shared.api.apply(object, "neap").await
            } else {
                shared.api.create(object).await.map(|IgnoredAny| ())
            };
            made.with_context(|| {
                format!("Kubernetes refuses its {}", object["kind"].as_str().unwrap_or_default())
            })?;
        }
        let pod: Arc<Pod> = loop {
            match shared.api.create(&made.pod).await {
                // A new namespace's quota has yet to be counted, or its pods are many and will be fewer.
                Err(error) if error.is(403) && error.to_string().contains("quota: tenant") => {
                    sleep(Duration::from_millis(100)).await
                }
                created => break created.context("Kubernetes refuses its pod")?,
            }
        };
        ensure!(pod.label(ATTEMPT) == Some(&launch.attempt.to_string()), "another pod has its name");
        self.view.send_modify(|view| {
            view.id = Some(pod.id());
            if view.pod.as_ref().is_none_or(|seen| seen.metadata.uid != pod.metadata.uid) {
                (view.pod, view.is_gone) = (Some(pod.clone()), false);
            }
        });
        let others = made.others.into_iter().map(async |other| {
            let kind = other["kind"].as_str().unwrap_or_default().to_string();
            let applied = shared.api.apply(&objects::owned_by(other, &pod.id()), &pod.metadata.name).await;
            applied.with_context(|| format!("Kubernetes refuses its {kind}"))
        });
        futures_util::future::try_join_all(others).await?;
        Ok(pod)
    }

    /// An error is why it will never run.
    async fn bind(&self, id: &PodId, view: &View) -> crate::api::Result<()> {
        let (api, path) = (&self.shared.api, objects::path(id));
        if self.launch.node.as_str() == KUBE_SCHEDULER {
            return api
                .patch(&path, &json!({"metadata": {"uid": id.uid}, "spec": {"schedulingGates": null}}))
                .await;
        }
        // Neap has judged the node's taints already, and these would have the pod thrown out all the same.
        let evicting = view.node.iter().flatten().flat_map(|node| &node.evicting);
        let additions: Vec<_> = evicting.map(|key| json!({"op": "add", "path": "/spec/tolerations/-", "value": {"key": key, "operator": "Exists"}})).collect();
        if !additions.is_empty() {
            api.call::<IgnoredAny>(
                Method::PATCH,
                &path,
                Some(("application/json-patch+json", &additions.into())),
            )
            .await?;
        }
        let binding = json!({"metadata": {"name": id.name, "uid": id.uid}, "target": {"kind": "Node", "name": self.launch.node}});
        api.call(Method::POST, &format!("{path}/binding"), Some((JSON, &binding))).await.map(|IgnoredAny| ())
    }

    /// Copies its output while it watches it to its end.
    async fn attend(&self, id: &PodId, view: &mut watch::Receiver<View>) -> Ending {
        let (is_over, hears_of_end) = watch::channel(false);
        let (mut output, mut sight) = (None, view.clone());
        let container = objects::container(&self.launch.program);
        let follow = async {
            let container = container?;
            let has_begun = |pod: &Arc<Pod>| match standing(pod, Some(container), Time::now()) {
                Standing::Running(_) => !pod.status.pod_ip.is_empty(),
                Standing::Over(ending) => {
                    ending.start.is_some()
                        || ending.cause == Some(Cause::Lost) && !pod.spec.node_name.is_empty()
                }
                _ => false,
            };
            let mut ended = hears_of_end.clone();
            let pod = tokio::select! {
                biased;
                seen = async { sight.wait_for(|view| view.pod.as_ref().is_some_and(has_begun)).await.ok()?.pod.clone() } => seen?,
                _ = async { ended.wait_for(|is_over| *is_over).await.is_ok() } => return None,
            };
            let secrets: Vec<_> =
                self.shared.secrets(&self.launch).unwrap_or_default().into_values().collect();
            let output = output
                .insert(Output::open(self.shared.clone(), &self.launch, &secrets, self.is_adopted).await);
            output.follow(&pod, container, hears_of_end).await;
            Some(())
        };
        let mut ending = {
            let mut follow = std::pin::pin!(futures_util::future::maybe_done(follow));
            let ending = tokio::select! {
                ending = self.watch(id, container, view) => ending,
                () = async { follow.as_mut().await; std::future::pending().await } => unreachable!("it never ends"),
            };
            is_over.send_replace(true);
            let is_reachable = view
                .borrow()
                .node
                .iter()
                .all(|node| node.as_ref().is_some_and(|node| node.silent_since.is_none()));
            _ = timeout(if is_reachable { LAST_OUTPUT } else { Duration::ZERO }, follow).await;
            ending
        };

        if ending.cause.is_none()
            && let Some(trouble) = self.shared.failed_check(&self.launch, id).await
        {
            (ending.cause, ending.message) = (Some(Cause::Unhealthy), Some(trouble));
        }
        let receipt = view.borrow().pod.as_deref().and_then(receipt).cloned();
        if ending.state() == State::Succeeded
            && container.is_some_and(|_| self.launch.program != Program::Executor)
            && owes_files(&self.launch)
        {
            let failure = match &receipt {
                Some(receipt) if receipt.exit_code == 0 => None,
                Some(receipt) if receipt.message.trim_start_matches(HAS_REMAINS).is_empty() => {
                    Some((Cause::Lost, "it was stopped before its outputs were kept"))
                }
                Some(receipt) => Some((Cause::Outputs, receipt.message.trim_start_matches(HAS_REMAINS))),
                None => Some((Cause::Lost, "its pod went before its outputs were kept")),
            };
            (ending.cause, ending.message) = failure.map(|(cause, message)| (cause, message.into())).unzip();
            if failure.is_none() && !self.launch.task().values.is_empty() {
                match self.values().await {
                    Ok(values) => ending.values = values,
                    Err(error) => {
                        ending.cause = Some(Cause::Lost);
                        ending.message = Some(format!("its values cannot be read back: {error:#}"));
                    }
                }
            }
        }
        if let Some(output) = output {
            self.store(
                output,
                receipt.is_some_and(|receipt| receipt.message.starts_with(HAS_REMAINS)),
                ending.at,
            )
            .await;
        }
        ending
    }

    /// From the shelf, since the courier may have handed them to an earlier leader.
    async fn values(&self) -> Result<neap_local::Values> {
        let parcel = self.shared.shelf.fetch(self.launch.attempt, VALUES).await?;
        Ok(serde_json::from_slice(&tokio::fs::read(parcel).await?)?)
    }

    async fn store(&self, mut output: Output, has_remains: bool, time: Time) {
        if has_remains {
            let parcel = self.shared.shelf.fetch(self.launch.attempt, REMAINS).await;
            let unpack = move || (parcel.and_then(|parcel| output.unpack(&parcel, time)), output);
            let Ok((unpacked, back)) = tokio::task::spawn_blocking(unpack).await else { return };
            _ = unpacked.inspect_err(|error| {
                tracing::warn!("cannot unpack the log files of {}: {error}", self.launch.attempt)
            });
            output = back;
        }
        output.close(time).await;
    }

    /// Why the task is given up although nobody has seen it end, if its node gives a reason.
    fn abandonment(&self, view: &View) -> Option<String> {
        let node = view
            .pod
            .as_ref()
            .map(|pod| pod.spec.node_name.as_str())
            .filter(|node| !node.is_empty())
            .unwrap_or(self.launch.node.as_str());
        // Spark replaces an executor by itself, and takes no result from one that it has given up.
        let replaces =
            self.launch.program == Program::Executor || self.launch.task().on_lost == Some(OnLost::Replace);
        match view.node.as_ref()? {
            None => Some(format!("its node {node} was deleted")),
            Some(health) if health.is_dead => Some(format!("its node {node} is out of service")),
            Some(health) => (replaces && health.silent_since.is_some())
                .then(|| format!("its node {node} does not answer")),
        }
    }

    /// Binds it, and returns once none of its containers can be running.
    async fn watch(&self, id: &PodId, container: Option<&str>, view: &mut watch::Receiver<View>) -> Ending {
        let patience = Duration::from_millis(self.shared.config.settings.start_timeout.0);
        let (mut verdict, mut start): (Option<Ending>, Option<Start>) = (None, None);
        let (mut has_bound, mut grace, mut is_hurried, mut shown) = (false, None, false, None);
        let (mut placed_at, mut troubled_at, mut told, mut has_left) = (None, None, None, false);
        loop {
            let now = view.borrow_and_update().clone();
            if now.is_missed {
                self.look_for(id).await;
                continue;
            }
            let (mut deadline, mut news) = (None, None);
            if let Some(pod) = now.pod.as_deref().filter(|_| verdict.is_none()) {
                let is_placed = !pod.spec.node_name.is_empty();
                let give_up = |at: Instant, message: &str| {
                    (at <= Instant::now()).then(|| unseen(Cause::Start, message))
                };
                match standing(pod, container, Time::now()) {
                    Standing::Over(ending) => verdict = Some(ending),
                    Standing::Running(seen) if start.is_none() => {
                        self.shared.report(Report::Started(self.launch.attempt, *start.insert(seen)))
                    }
                    Standing::Troubled { reason, is_hopeless } if start.is_none() => {
                        deadline = Some(
                            *troubled_at.get_or_insert_with(Instant::now)
                                + if is_hopeless { Duration::ZERO } else { patience },
                        );
                        verdict =
                            deadline.and_then(|at| give_up(at, &format!("its pod cannot start: {reason}")));
                        news = Some(reason);
                    }
                    Standing::Waiting(reason) if start.is_none() && container.is_some() => {
                        deadline = is_placed
                            .then(|| *placed_at.get_or_insert_with(Instant::now) + SLOW_START * patience);
                        verdict = deadline.and_then(|at| {
                            give_up(at, "its pod did not start; its events in Kubernetes may say why")
                        });
                        news = reason;
                    }
                    _ => {}
                }
                if !is_placed
                    && !now.is_gone
                    && now.stop.is_none()
                    && !std::mem::replace(&mut has_bound, true)
                {
                    match self.bind(id, &now).await {
                        // It is bound already, or is on its way out.
                        Err(error) if error.is(404) || error.is(409) => {}
                        bound => {
                            verdict = bound.err().map(|error| {
                                unseen(Cause::Start, format!("Kubernetes refuses to bind its pod: {error}"))
                            })
                        }
                    }
                }
            }

            let health = now
                .pod
                .as_ref()
                .filter(|_| start.is_some())
                .and_then(|pod| super::services::health(&self.launch, pod));
            if let Some(health) =
                health.filter(|health| told.replace(health.clone()).as_ref() != Some(health))
            {
                self.shared.report(Report::Checked(self.launch.attempt, health));
            }
            if now.is_draining && !std::mem::replace(&mut has_left, true) {
                let unlisted = json!({"metadata": {"uid": id.uid, "labels": {objects::SERVING: null}}});
                _ = self.shared.api.patch(&objects::path(id), &unlisted).await;
            }
            let (has_ended, abandonment) =
                (now.pod.as_ref().is_some_and(|pod| pod.has_ended()), self.abandonment(&now));
            if has_ended || now.is_gone || abandonment.is_some() {
                let ending = verdict.unwrap_or_else(|| {
                    unseen(Cause::Lost, abandonment.clone().unwrap_or("its pod was deleted".into()))
                });
                // Executors and guests are their makers' to delete.
                let is_wanted = grace.is_some()
                    || self.is_adopted && now.stop.is_some()
                    || container.is_none()
                    || self.launch.program == Program::Executor;
                let is_deleted =
                    now.is_gone || now.pod.is_some_and(|pod| pod.metadata.deletion_timestamp.is_some());
                let is_stopped =
                    ending.cause == Some(Cause::Lost) && is_wanted && is_deleted && abandonment.is_none();
                let (cause, message) =
                    if is_stopped { (Some(Cause::Cancelled), None) } else { (ending.cause, ending.message) };
                return Ending { start: start.or(ending.start), cause, message, ..ending };
            }
            let has_run =
                verdict.as_ref().is_some_and(|ending| ending.start.is_some() || ending.exit_code.is_some());
            let wanted_grace =
                if verdict.is_some() && !has_run { Some(Period::seconds(1)) } else { now.stop };
            if let Some(wanted) = wanted_grace.filter(|wanted| grace.is_none_or(|grace| *wanted < grace)) {
                grace = Some(wanted);
                // With no grace at all, the pod would be forgotten at once, and its processes not yet gone.
                self.delete(id, wanted.0.div_ceil(1000).max(1)).await;
            }
            // A container that admission has added would keep the pod running. This stops it, and keeps the pod's status.
            if has_run
                && now.pod.is_some_and(|pod| pod.spec.containers.len() > 1)
                && !std::mem::replace(&mut is_hurried, true)
            {
                _ = self
                    .shared
                    .api
                    .patch(
                        &objects::path(id),
                        &json!({"metadata": {"uid": id.uid}, "spec": {"activeDeadlineSeconds": 1}}),
                    )
                    .await;
            }
            let is_silent = now.node.flatten().is_some_and(|node| node.silent_since.is_some());
            let news = is_silent.then(|| "waiting for its node, which does not answer".into()).or(news);
            if news != shown {
                news.clone().into_iter().for_each(|news| self.show(news));
                shown = news;
            }
            match deadline.filter(|_| verdict.is_none()) {
                Some(deadline) => _ = tokio::time::timeout_at(deadline, view.changed()).await,
                None => _ = view.changed().await,
            }
        }
    }

    async fn look_for(&self, id: &PodId) {
        let found = self.shared.api.get::<Arc<Pod>>(&objects::path(id)).await;
        if found.as_ref().is_err_and(|error| !error.is(404)) {
            return sleep(Duration::from_secs(5)).await;
        }
        self.view.send_modify(|view| {
            if std::mem::take(&mut view.is_missed) {
                let found = found.ok().filter(|pod| pod.metadata.uid == id.uid);
                (view.is_gone, view.pod) = (found.is_none(), found.or(view.pod.take()));
            }
        });
    }
}
