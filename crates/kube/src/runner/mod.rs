//! Watches the cluster, and tells each pod's news to whom it concerns: its attempt, the nodes' accounts, or the core.

mod attempt;
mod inspector;
mod output;
mod placeholders;
mod services;
mod shared;
mod shelf;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_blobs::Blobs;
use neap_local::{Places, Secrets};
use neap_logs::Rotation;
use neap_model::{Applicant, AttemptId, KUBE_SCHEDULER, Launch, Order, PodId, Report, Wanted, Wish};
use neap_spec::{Kubernetes, Period, QueuePath, S3};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;

use self::attempt::{Attempt, View};
pub use self::inspector::Inspector;
pub(crate) use self::shared::Shared;
pub use self::shelf::store_home;
use crate::api::{Api, Leads};
use crate::applicants::{self, REFUSED};
use crate::nodes::Nodes;
use crate::objects::{self, ATTEMPT, PLACEHOLDER, SCHEDULER, TENANT};
use crate::seen::{Namespace, Node, Pod};
use crate::watch::{Change, LIFE, Watch};

/// Each change to a node has the scheduler work its room out again, so they are passed on together.
const BETWEEN_NODE_REPORTS: Duration = Duration::from_millis(200);

pub struct Config {
    pub settings: Arc<Kubernetes>,
    pub places: Places,
    pub blobs: Blobs,
    pub secrets: Secrets,
    pub rotation: Rotation,
    pub s3: Option<S3>,
    /// A secret that all replicas share, from which couriers' passes are made.
    pub key: String,
    pub leads: Leads,
}

enum Event {
    Pod(Change<Arc<Pod>>),
    Node(Change<Box<Node>>),
    Namespace(Change<Box<Namespace>>),
}

struct Held {
    launch: Arc<Launch>,
    view: watch::Sender<View>,
    task: Option<AbortHandle>,
}

struct Runner {
    shared: Arc<Shared>,
    nodes: Nodes,
    tenants: HashMap<String, QueuePath>,
    /// By UID: those that are Neap's own, or are for it to place.
    pods: HashMap<String, Arc<Pod>>,
    attempts: HashMap<AttemptId, Held>,
    /// By UID: those that others have made, once they are attempts, and while the core knows them to be waiting.
    admitted: HashMap<String, AttemptId>,
    applied: HashMap<String, Applicant>,
    /// What the lists that are under way have had so far.
    listed_pods: Option<HashSet<String>>,
    listed_nodes: Option<HashSet<String>>,
    /// Whether pods, nodes and namespaces have each been listed once.
    has_listed: [bool; 3],
    wishes: watch::Sender<Vec<Wish>>,
    tasks: JoinSet<()>,
}

/// On a thread of its own, so that a cluster's every event is read beside the loop. It works while the future is kept.
pub fn start(
    config: Config,
    orders: mpsc::UnboundedReceiver<Order>,
    reports: mpsc::UnboundedSender<Report>,
) -> Result<(Inspector, impl Future<Output = ()>)> {
    let (runtime, end) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build()?, CancellationToken::new());
    let ((answer, answered), ends_here, ends_there) =
        (std::sync::mpsc::channel(), end.clone().drop_guard(), end.clone().drop_guard());
    let run = async move {
        let api = Api::connect(config.leads.clone()).await.context("cannot find the cluster; set KUBECONFIG");
        let runner = api.map(|api| Runner::new(Shared::new(config, api, reports).into()));
        match runner {
            Ok(runner) => {
                _ = answer.send(Ok(Inspector(runner.shared.clone())));
                runner.run(orders).await;
            }
            Err(error) => _ = answer.send(Err(error)),
        }
    };
    let run = end.clone().run_until_cancelled_owned(run);
    std::thread::Builder::new().name("pods".into()).spawn(move || {
        runtime.block_on(run);
        drop(ends_there);
        runtime.shutdown_background();
    })?;
    let work = async move {
        end.cancelled().await;
        drop(ends_here);
    };
    Ok((answered.recv()??, work))
}

impl Runner {
    fn new(shared: Arc<Shared>) -> Self {
        let (
            nodes,
            tenants,
            pods,
            attempts,
            admitted,
            applied,
            listed_pods,
            listed_nodes,
            has_listed,
            wishes,
            tasks,
        ) = Default::default();
        Self {
            shared,
            nodes,
            tenants,
            pods,
            attempts,
            admitted,
            applied,
            listed_pods,
            listed_nodes,
            has_listed,
            wishes,
            tasks,
        }
    }

    /// Until the orders end. All that it has begun ends with it.
    async fn run(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        let (changes, mut events) = mpsc::channel(1024);
        let namespaces =
            format!("/api/v1/namespaces?labelSelector={SCHEDULER}%3D{}", self.shared.config.settings.name);
        self.watch("/api/v1/pods?", &changes, Event::Pod);
        self.watch("/api/v1/nodes?", &changes, Event::Node);
        self.watch(&namespaces, &changes, Event::Namespace);
        self.tasks.spawn(placeholders::keep(self.shared.clone(), self.wishes.subscribe()));
        let mut pace = tokio::time::interval(BETWEEN_NODE_REPORTS);
        pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut has_adopted = false;
        loop {
            tokio::select! {
                biased;
                // Nothing can be judged missing or stray before all has been seen once.
                order = orders.recv(), if self.has_listed == [true; 3] || orders.is_closed() => match order {
                    Some(order) => has_adopted |= self.obey(order),
                    None => return,
                },
                _ = pace.tick(), if has_adopted && self.nodes.has_news() => self.nodes.take_news().into_iter().for_each(|report| self.shared.report(report)),
                Some(event) = events.recv() => self.take(event, has_adopted),
                Some(_) = self.tasks.join_next() => {}
            }
        }
    }

    fn watch<T: serde::de::DeserializeOwned + Send + 'static>(
        &mut self,
        path: &str,
        changes: &mpsc::Sender<Event>,
        wrap: fn(Change<T>) -> Event,
    ) {
        self.tasks.spawn(
            Watch {
                api: self.shared.api.clone(),
                path: path.into(),
                life: LIFE,
                changes: changes.clone(),
                wrap,
            }
            .run(),
        );
    }

    /// Returns whether it was `Adopt`.
    fn obey(&mut self, order: Order) -> bool {
        let tell = |id, change: &dyn Fn(&mut View)| {
            self.attempts.get(&id).inspect(|held| held.view.send_modify(change))
        };
        match order {
            Order::Adopt(wanted) => {
                self.adopt(wanted);
                return true;
            }
            Order::Start(launch) if self.attempts.contains_key(&launch.attempt) => {}
            Order::Start(launch) => {
                let id = launch.attempt;
                self.hold(*launch, None);
                self.begin(id, false);
            }
            Order::Bind(id) => _ = tell(id, &|view| view.may_bind = true),
            Order::Stop(id, grace) => _ = tell(id, &|view| view.stop = Some(grace)),
            Order::Drain(id) => _ = tell(id, &|view| view.is_draining = true),
            Order::Remove(path, identity, removal) => {
                let shared = self.shared.clone();
                self.tasks.spawn(async move { shared.remove_service(path, identity, removal).await });
            }
            Order::Release(id) => self.release(id),
            Order::Refuse(pod, reason) => self.refuse(pod, reason),
            Order::Wish(wishes) => _ = self.wishes.send_replace(wishes),
        }
        false
    }

    fn adopt(&mut self, wanted: Vec<Wanted>) {
        self.attempts.drain().filter_map(|(_, held)| held.task).for_each(|task| task.abort());
        (self.admitted, self.applied) = Default::default();
        self.shared.launches().clear();
        let ids: Vec<_> = wanted.iter().map(|wanted| wanted.launch.attempt).collect();
        wanted.into_iter().for_each(|Wanted { launch, stop, .. }| self.hold(launch, stop));
        let mut pods: Vec<_> = self.pods.values().cloned().collect();
        pods.sort_by_key(|pod| pod.metadata.creation_timestamp);
        pods.iter().for_each(|pod| self.count(pod, false));
        self.shared.report(Report::Kubernetes(self.shared.config.settings.clone(), self.nodes.take_all()));
        pods.iter().for_each(|pod| self.route(pod, false));
        ids.into_iter().for_each(|id| self.begin(id, true));
    }

    fn hold(&mut self, launch: Launch, stop: Option<Period>) {
        let (id, launch) = (launch.pod.as_deref().cloned(), Arc::new(launch));
        let pod = id.as_ref().and_then(|id| self.pods.get(&id.uid)).cloned();
        if let Some(id) = id.as_ref() {
            self.applied.remove(&id.uid);
            self.admitted.insert(id.uid.clone(), launch.attempt);
        }
        let mut view = View { is_missed: id.is_some() && pod.is_none(), id, pod, stop, ..View::default() };
        view.node = health(&self.nodes, &launch, &view);
        view.is_draining = launch.instance.as_ref().is_some_and(|instance| instance.is_draining);
        self.shared.launches().insert(launch.attempt, launch.clone());
        self.attempts.insert(launch.attempt, Held { launch, view: watch::Sender::new(view), task: None });
    }

    fn begin(&mut self, id: AttemptId, is_adopted: bool) {
        let Some(held) = self.attempts.get_mut(&id) else { return };
        let attempt = Attempt {
            shared: self.shared.clone(),
            launch: held.launch.clone(),
            view: held.view.clone(),
            is_adopted,
        };
        held.task = Some(self.tasks.spawn(Box::pin(attempt.run())));
    }

    fn release(&mut self, id: AttemptId) {
        let Some(Held { launch, view, .. }) = self.attempts.remove(&id) else { return };
        launch.pod.iter().for_each(|pod| _ = self.admitted.remove(&pod.uid));
        self.shared.launches().remove(&id);
        view.send_modify(|view| view.is_released = true);
        // One whose making was cut short may have been seen, and yet not be the attempt's.
        let View { id, pod, is_gone, .. } = view.borrow().clone();
        pod.filter(|_| id.is_none() && !is_gone).inspect(|pod| self.route(pod, false));
    }

    fn refuse(&mut self, pod: PodId, reason: String) {
        let api = self.shared.api.clone();
        self.tasks
            .spawn(async move { _ = placeholders::mark_unscheduled(&api, &pod, REFUSED, &reason).await });
    }

    fn take(&mut self, event: Event, has_adopted: bool) {
        match event {
            Event::Pod(Change::Listing) => self.listed_pods = Some(HashSet::new()),
            Event::Pod(Change::There(pod)) => self.take_pod(pod, false, has_adopted),
            Event::Pod(Change::Gone(pod)) => self.take_pod(pod, true, has_adopted),
            Event::Pod(Change::Listed) => self.compare_pods(),
            Event::Node(Change::Listing) => self.listed_nodes = Some(HashSet::new()),
            Event::Node(Change::There(node)) => {
                self.listed_nodes.iter_mut().for_each(|listed| _ = listed.insert(node.metadata.name.clone()));
                self.nodes.set(*node, &self.shared.config.settings).then(|| self.tell_health());
            }
            Event::Node(Change::Gone(node)) => {
                self.nodes.remove(&node.metadata.name);
                self.tell_health();
            }
            Event::Node(Change::Listed) => {
                let listed = self.listed_nodes.take().unwrap_or_default();
                let gone: Vec<_> =
                    self.nodes.names().filter(|name| !listed.contains(*name)).cloned().collect();
                gone.iter().for_each(|name| self.nodes.remove(name));
                self.tell_health();
                self.has_listed[1] = true;
            }
            Event::Namespace(Change::There(namespace)) => {
                let (name, tenant) = (
                    namespace.metadata.name,
                    namespace.metadata.annotations.get(TENANT).and_then(|tenant| tenant.parse().ok()),
                );
                self.tenants.extend(tenant.map(|tenant| (name.clone(), tenant)));
                let inside: Vec<_> = self
                    .pods
                    .values()
                    .filter(|pod| has_adopted && pod.metadata.namespace == name)
                    .cloned()
                    .collect();
                inside.iter().for_each(|pod| self.route(pod, false));
            }
            Event::Namespace(Change::Gone(namespace)) => {
                _ = self
                    .tenants
                    .remove(&namespace.metadata.name)
                    .inspect(|tenant| self.shared.forget_namespace(tenant))
            }
            Event::Namespace(Change::Listing) => {}
            Event::Namespace(Change::Listed) => self.has_listed[2] = true,
        }
    }

    fn take_pod(&mut self, pod: Arc<Pod>, is_gone: bool, has_adopted: bool) {
        let (name, uid) = (&self.shared.config.settings.name, &pod.metadata.uid);
        self.listed_pods.iter_mut().for_each(|listed| _ = listed.insert(uid.clone()));
        let is_of_interest = pod.label(SCHEDULER) == Some(name)
            || pod.spec.scheduler_name == *name
            || applicants::is_gated(&pod)
            || self.pods.contains_key(uid);
        // One that kube-scheduler has placed bears no mark of Neap's any more.
        let is_of_interest =
            is_of_interest || pod.metadata.namespace.starts_with(name) && pod.label("spark-role").is_some();
        self.count(&pod, is_gone);
        if is_gone {
            self.pods.remove(uid);
        } else if is_of_interest {
            self.pods.insert(uid.clone(), pod.clone());
        }
        if is_of_interest && has_adopted {
            self.route(&pod, is_gone);
        }
    }

    /// A deletion may have been missed, and the list may be older than a pod that was only just made.
    fn compare_pods(&mut self) {
        let listed = self.listed_pods.take().unwrap_or_default();
        self.nodes.keep_pods(|uid| listed.contains(uid));
        self.pods.retain(|uid, _| listed.contains(uid));
        let withdrawn = self.applied.extract_if(|uid, _| !listed.contains(uid));
        withdrawn.for_each(|(_, applicant)| self.shared.report(Report::Withdrew(applicant.into())));
        for held in self.attempts.values() {
            held.view.send_if_modified(|view| {
                view.is_missed =
                    !view.is_gone && view.id.as_ref().is_some_and(|id| !listed.contains(&id.uid));
                view.is_missed
            });
        }
        self.has_listed[0] = true;
    }

    fn attempt_of(&self, pod: &Pod) -> Option<&Held> {
        let by_label = || {
            self.attempts
                .get(&pod.label(ATTEMPT)?.parse().ok()?)
                .filter(|held| objects::pod_name(&held.launch) == pod.metadata.name)
        };
        let held =
            self.admitted.get(&pod.metadata.uid).and_then(|id| self.attempts.get(id)).or_else(by_label)?;
        let is_in_place = || {
            objects::namespace_of(&held.launch.plan.identity.tenant, &self.shared.config.settings.name)
                == pod.metadata.namespace
        };
        held.view
            .borrow()
            .id
            .as_ref()
            .map_or_else(is_in_place, |id| id.uid == pod.metadata.uid)
            .then_some(held)
    }

    /// What the scheduler holds no room for on its node is taken from that node's size.
    fn count(&mut self, pod: &Pod, is_gone: bool) {
        if pod.spec.node_name.is_empty() {
            return;
        }
        let is_held = self.attempt_of(pod).is_some_and(|held| held.launch.node.as_str() != KUBE_SCHEDULER);
        let size = (!is_gone && !is_held && !pod.has_ended()).then(|| pod.size(&self.shared.config.settings));
        self.nodes.count(&pod.spec.node_name, &pod.metadata.uid, size);
    }

    fn route(&mut self, pod: &Arc<Pod>, is_gone: bool) {
        let (settings, uid) = (&self.shared.config.settings, &pod.metadata.uid);
        if let Some(held) = self.attempt_of(pod) {
            return held.view.send_modify(|view| {
                (view.pod, view.is_gone, view.is_missed) = (Some(pod.clone()), is_gone, false);
                view.node = health(&self.nodes, &held.launch, view);
            });
        }
        let Some(tenant) =
            self.tenants.get(&pod.metadata.namespace).filter(|_| pod.label(PLACEHOLDER).is_none())
        else {
            return;
        };
        if pod.label(ATTEMPT).is_some() {
            // No attempt wants it: its end is stored, or a deposed leader has made it. A silent node would never let go of it.
            let is_silent =
                self.nodes.health(&pod.spec.node_name).is_some_and(|node| node.silent_since.is_some());
            if !is_gone && (pod.metadata.deletion_timestamp.is_none() || is_silent) {
                let (api, id) = (self.shared.api.clone(), pod.id());
                self.tasks.spawn(async move {
                    _ = api.delete(&objects::path(&id), &id.uid, Some(u64::from(!is_silent))).await
                });
            }
        } else if is_gone || !applicants::is_waiting(pod, settings) {
            self.applied
                .remove(uid)
                .into_iter()
                .for_each(|applicant| self.shared.report(Report::Withdrew(applicant.into())));
        } else if !self.applied.contains_key(uid) {
            let owner = pod
                .metadata
                .owner_references
                .iter()
                .filter(|owner| owner.kind == "Pod")
                .map(|owner| self.pods.get(&owner.uid))
                .next();
            let driver = owner
                .flatten()
                .filter(|owner| owner.metadata.namespace == pod.metadata.namespace)
                .and_then(|owner| self.attempt_of(owner));
            // That of a driver that has ended goes with the driver's pod.
            if owner.is_some() && driver.is_none() {
                return;
            }
            match applicants::applicant(pod, driver.map(|held| held.launch.attempt), tenant, settings) {
                Ok(applicant) => {
                    self.applied.insert(uid.clone(), applicant.clone());
                    self.shared.report(Report::Applies(applicant.into()));
                }
                Err(reason) => self.refuse(pod.id(), reason),
            }
        }
    }

    fn tell_health(&self) {
        for held in self.attempts.values() {
            held.view.send_if_modified(|view| {
                let node = health(&self.nodes, &held.launch, view);
                std::mem::replace(&mut view.node, node) != view.node
            });
        }
    }
}

fn health(nodes: &Nodes, launch: &Launch, view: &View) -> Option<Option<crate::nodes::Health>> {
    let bound = view.pod.as_ref().map(|pod| pod.spec.node_name.as_str()).filter(|node| !node.is_empty());
    let node = bound.or(Some(launch.node.as_str()).filter(|node| *node != KUBE_SCHEDULER))?;
    Some(nodes.health(node).cloned())
}
