//! The services as they were last committed, for gateways and for Prometheus, and how far each gateway has followed them.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use neap_api::{self as api, GatewayStatus, Route, RouteUpdate, TargetGroup};
use neap_core::Core;
use neap_model::AttemptId;
use neap_spec::{FullPath, Time};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::App;
use crate::hub::lock;
use crate::service_views;

/// A gateway that is further behind gets all the routes.
const REMEMBERED: usize = 10_000;
/// A gateway that has not asked again by then is gone.
const SILENCE: Duration = Duration::from_secs(5);
/// The shortest drain: for whoever reads the endpoints by themselves, and for kube-proxy.
const NOTICE: Duration = Duration::from_secs(1);
const NOTICE_IN_PODS: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
const BETWEEN_REPORTS_OF_USE: Duration = Duration::from_secs(1);

pub(crate) struct Discovery {
    /// Tells this term's revisions from another's.
    epoch: i64,
    state: Mutex<State>,
    /// How many changes there have been. It changes only while `state` is locked.
    revision: watch::Sender<u64>,
    has_drains: Notify,
}

#[derive(Default)]
struct State {
    services: BTreeMap<FullPath, Published>,
    changed: VecDeque<FullPath>,
    /// Each instance with the revision that it left at, and when.
    draining: HashMap<FullPath, BTreeMap<AttemptId, (u64, Instant)>>,
    gateways: HashMap<String, Follower>,
}

pub(crate) struct Published {
    pub summary: api::Service,
    pub route: Route,
    pub targets: Vec<TargetGroup>,
}

struct Follower {
    revision: u64,
    busy: Vec<String>,
    /// Each of its open requests has a copy.
    requests: Arc<()>,
    heard_at: Instant,
}

impl Default for Discovery {
    fn default() -> Self {
        Self {
            epoch: Time::now().0,
            state: Mutex::default(),
            revision: watch::Sender::new(0),
            has_drains: Notify::new(),
        }
    }
}

impl Discovery {
    /// Those that it knows, and those that the core does.
    pub fn all_paths(&self, core: &Core) -> BTreeSet<FullPath> {
        lock(&self.state).services.keys().chain(core.service_paths(None, None)).cloned().collect()
    }

    /// Gives the summaries that have changed.
    pub fn publish(&self, paths: &BTreeSet<FullPath>, core: &Core) -> Vec<api::Service> {
        if paths.is_empty() {
            return Vec::new();
        }
        let (mut state, mut news, now) = (lock(&self.state), Vec::new(), Time::now());
        let mut revision = *self.revision.borrow();
        for path in paths {
            let status = core.service_status(path, now);
            let (before, after) =
                (state.services.remove(path), status.as_ref().map(service_views::published));
            if before.as_ref().map(|one| &one.route) != after.as_ref().map(|one| &one.route) {
                state.changed.push_back(path.clone());
                revision += 1;
            }
            news.extend(
                after
                    .as_ref()
                    .map(|after| &after.summary)
                    .filter(|after| before.is_none_or(|before| before.summary != **after))
                    .cloned(),
            );
            state.services.extend(after.map(|after| (path.clone(), after)));
            let known = state.draining.remove(path).unwrap_or_default();
            let leaving = status
                .iter()
                .flat_map(|status| &status.members)
                .filter(|member| member.instance.is_draining)
                .map(|member| member.attempt.id);
            let draining: BTreeMap<_, _> = leaving
                .map(|id| (id, known.get(&id).copied().unwrap_or((revision, Instant::now()))))
                .collect();
            if !draining.is_empty() {
                state.draining.insert(path.clone(), draining);
                self.has_drains.notify_one();
            }
        }
        let excess = state.changed.len().saturating_sub(REMEMBERED);
        state.changed.drain(..excess);
        self.revision.send_if_modified(|latest| std::mem::replace(latest, revision) != revision);
        news
    }

    pub fn targets(&self, is_wanted: impl Fn(&FullPath) -> bool) -> Vec<TargetGroup> {
        lock(&self.state)
            .services
            .iter()
            .filter(|(path, _)| is_wanted(path))
            .flat_map(|(_, one)| one.targets.clone())
            .collect()
    }

    fn number(&self, revision: Option<&str>) -> Option<u64> {
        revision?.strip_prefix(&format!("{}-", self.epoch))?.parse().ok()
    }

    fn update(&self, seen: Option<u64>, domain: &str) -> RouteUpdate {
        let state = lock(&self.state);
        let latest = *self.revision.borrow();
        let skipped =
            seen.and_then(|seen| state.changed.len().checked_sub(latest.checked_sub(seen)? as usize));
        let route = |path: &FullPath| {
            let gone = || Route {
                service: path.clone(),
                is_public: false,
                is_on_demand: false,
                is_expected: false,
                doors: Vec::new(),
            };
            state.services.get(path).map_or_else(gone, |one| one.route.clone())
        };
        let routes = match skipped {
            Some(skipped) => {
                state.changed.range(skipped..).collect::<BTreeSet<_>>().into_iter().map(route).collect()
            }
            None => state
                .services
                .values()
                .filter(|one| !one.route.doors.is_empty())
                .map(|one| one.route.clone())
                .collect(),
        };
        RouteUpdate {
            revision: format!("{}-{latest}", self.epoch),
            domain: domain.into(),
            is_whole: skipped.is_none(),
            routes,
        }
    }

    /// The instances that no gateway sends anybody to any more. `None` if none is draining.
    fn drained(&self, notice: Duration) -> Option<Vec<AttemptId>> {
        let State { draining, gateways, .. } = &mut *lock(&self.state);
        gateways.retain(|_, gateway| gateway.is_there());
        let has_let_go = |id: &AttemptId, revision| {
            gateways
                .values()
                .all(|gateway| gateway.revision >= revision && !gateway.busy.contains(&id.to_string()))
        };
        let done = draining
            .values()
            .flatten()
            .filter(|(id, (revision, since))| since.elapsed() >= notice && has_let_go(id, *revision));
        (!draining.is_empty()).then(|| done.map(|(id, _)| *id).collect())
    }
}

impl Follower {
    fn is_there(&self) -> bool {
        Arc::strong_count(&self.requests) > 1 || self.heard_at.elapsed() < SILENCE
    }
}

impl App {
    /// Takes a gateway's status, and answers once it has something to hear or to tell again, or else after `patience`.
    pub(crate) async fn exchange(
        self: &Arc<Self>,
        GatewayStatus { id, revision, busy, used }: GatewayStatus,
        patience: Option<Duration>,
    ) -> RouteUpdate {
        let (discovery, requests) = (&self.hub.discovery, Arc::new(()));
        let pauses = [
            patience,
            (!busy.is_empty()).then_some(2 * BETWEEN_LOOKS),
            (!used.is_empty()).then_some(BETWEEN_REPORTS_OF_USE),
        ];
        let seen = discovery.number(revision.as_deref());
        let follower = Follower {
            revision: seen.unwrap_or(0),
            busy,
            requests: requests.clone(),
            heard_at: Instant::now(),
        };
        {
            let gateways = &mut lock(&discovery.state).gateways;
            gateways.retain(|_, gateway| gateway.is_there());
            gateways.insert(id.clone(), follower);
        }
        if !used.is_empty() {
            let app = self.clone();
            // By itself, since the gateway may not wait for this answer.
            tokio::spawn(async move {
                let note = move |turn: &mut crate::engine::Turn| {
                    used.iter().for_each(|path| turn.core.use_service(path, turn.now));
                    Ok(())
                };
                app.engine.call(note).await
            });
        }
        let mut revisions = discovery.revision.subscribe();
        let changed = self
            .stopping
            .run_until_cancelled(async { revisions.wait_for(|latest| Some(*latest) != seen).await.is_ok() });
        match pauses.into_iter().flatten().min() {
            Some(pause) => _ = timeout(pause, changed).await,
            None => _ = changed.await,
        }
        lock(&discovery.state).gateways.entry(id).and_modify(|gateway| gateway.heard_at = Instant::now());
        discovery.update(seen, &self.domain)
    }
}

/// Tells the core of each instance that has no callers left.
pub(crate) async fn keep_draining(app: Arc<App>) {
    let notice = if app.info.kubernetes { NOTICE_IN_PODS } else { NOTICE };
    loop {
        app.hub.discovery.has_drains.notified().await;
        while let Some(drained) = app.hub.discovery.drained(notice) {
            if !drained.is_empty() {
                let end = move |turn: &mut crate::engine::Turn| {
                    drained.into_iter().for_each(|id| turn.core.drained(id));
                    Ok(())
                };
                _ = app.engine.call(end).await;
            }
            sleep(BETWEEN_LOOKS).await;
        }
    }
}
