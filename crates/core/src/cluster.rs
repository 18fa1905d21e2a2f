//! Nodes and their devices, and the parts of the catalog that follow the clock: pools' hours and queues' expiry.

use std::collections::{BTreeMap, BTreeSet};

use neap_model::{Attempt, Devices, KUBE_SCHEDULER, Node, PODS, Session};
use neap_spec::{Limit, Name, Pool, Queue, QueuePath, Resources, Time, suggest};

use crate::{Core, Refusal, Room};

#[derive(Default)]
pub(crate) struct Cluster {
    pub nodes: BTreeMap<Name, Node>,
    pub room: Room,
    pub silent: BTreeMap<Name, Time>,
    /// What the scheduler was last told of each pool.
    open_pools: BTreeMap<Name, bool>,
    /// Queues that have expired, and cannot be removed yet.
    pub expired: BTreeSet<QueuePath>,
    pub review_at: Option<Time>,
}

impl Cluster {
    pub fn session(&self, node: &Name) -> Session {
        self.nodes.get(node).map(|node| node.session).unwrap_or_default()
    }

    pub fn is_open(&self, node: &Name) -> bool {
        self.nodes.get(node).map_or(node.as_str() == KUBE_SCHEDULER, |node| !node.is_closed)
    }

    pub fn is_pool_open(&self, pool: &Name) -> bool {
        self.open_pools.get(pool) == Some(&true)
    }

    fn count(&mut self, name: Option<&Name>) {
        let Self { nodes, room, .. } = self;
        if name.is_none() {
            (room.largest, room.total) = Default::default();
        }
        let counted: Vec<_> = name.map_or_else(|| nodes.values().collect(), |name| vec![&nodes[name]]);
        for size in counted.into_iter().map(whole) {
            room.largest.widen(size);
            room.total += size;
        }
    }
}

fn whole(node: &Node) -> &Resources {
    node.whole.as_ref().unwrap_or(&node.spec.size)
}

/// Where the tasks are that hold quota alone.
pub(crate) fn kube_scheduler(kubernetes: &neap_spec::Kubernetes) -> neap_spec::Node {
    let named =
        kubernetes.resources.keys().cloned().chain([Name::like(PODS)]).map(|name| (name, 1 << 40)).collect();
    let size = Resources { named, ..crate::spark::BOUNDLESS };
    neap_spec::Node { size, is_outside: true, ..neap_spec::Node::named(Name::like(KUBE_SCHEDULER)) }
}

/// The ids that live attempts hold, by node and resource.
#[derive(Default)]
pub(crate) struct DevicesInUse(BTreeSet<(Name, Name, String)>);

impl DevicesInUse {
    /// Free ids for a task, and an empty list for each kind that it did not ask for, so that it uses none of those.
    pub fn choose(&self, node: Option<&Node>, asked: &Resources) -> Devices {
        let Some(node) = node else { return Devices::new() };
        let choose = |(resource, ids): (&Name, &Vec<String>)| {
            let is_free =
                |id: &&String| !self.0.contains(&(node.spec.name.clone(), resource.clone(), (*id).clone()));
            let count = asked.named.get(resource).copied().unwrap_or(0) as usize;
            (resource.clone(), ids.iter().filter(is_free).take(count).cloned().collect())
        };
        node.devices.iter().map(choose).collect()
    }

    pub fn mark(&mut self, attempt: &Attempt, is_held: bool) {
        let held =
            attempt.devices.iter().flat_map(|(resource, ids)| ids.iter().map(move |id| (resource, id)));
        for key in held.map(|(resource, id)| (attempt.node.clone(), resource.clone(), id.clone())) {
            _ = if is_held { self.0.insert(key) } else { self.0.remove(&key) };
        }
    }
}

impl Core {
    /// False until a runner has answered `Adopt`. Until then no size can be judged.
    pub fn knows_nodes(&self) -> bool {
        !self.cluster.nodes.is_empty() || self.runs_in_pods()
    }

    pub(crate) fn set_node(&mut self, node: Node) {
        // It was reported to an earlier core, and this one's `Adopt` has yet to be answered.
        if node.whole.is_some() && !self.runs_in_pods() {
            return;
        }
        let (name, cluster) = (node.spec.name.clone(), &mut self.cluster);
        self.outside.scheduler.set_node(node.spec.clone());
        self.outside.scheduler.set_closed(&name, node.is_closed);
        cluster.silent.remove(&name);
        cluster.silent.extend(node.silent_since.map(|since| (name.clone(), since)));
        match cluster.nodes.insert(name.clone(), node) {
            None => cluster.count(Some(&name)),
            Some(before) if whole(&before) != whole(&cluster.nodes[&name]) => cluster.count(None),
            Some(_) => {}
        }
    }

    pub(crate) fn remove_node(&mut self, name: &Name) {
        self.outside.scheduler.remove_node(name);
        (_, _) = (self.cluster.nodes.remove(name), self.cluster.silent.remove(name));
        self.cluster.count(None);
    }

    /// A cordoned node takes no new tasks. With `drain`, its running ones are evicted too.
    pub fn cordon(&mut self, node: &Name, is_cordoned: bool, drain: bool) -> Result<(), Refusal> {
        if !self.cluster.nodes.contains_key(node) {
            let hint = suggest(node.as_str(), self.cluster.nodes.keys().map(Name::as_str));
            return Err(Refusal::NotFound(format!("there is no node `{node}`; {hint}")));
        }
        self.outside.effects.changes.cordons.insert(node.clone(), is_cordoned);
        self.outside.scheduler.set_cordoned(node, is_cordoned);
        if drain {
            self.outside.scheduler.drain(node);
        }
        Ok(())
    }

    pub(crate) fn store_pool(&mut self, pool: Pool) {
        self.outside.effects.changes.pools.insert(pool.name.clone(), Some(pool.clone()));
        self.cluster.open_pools.remove(&pool.name);
        self.catalog.pools.insert(pool.name.clone(), pool);
        self.note_elastic_pools();
        self.review_catalog_soon();
    }

    pub(crate) fn note_elastic_pools(&mut self) {
        let elastic = self.catalog.pools.values().filter(|pool| pool.elastic);
        self.cluster.room.elastic_pools = elastic.map(|pool| pool.name.clone()).collect();
    }

    pub fn pool(&self, name: &Name) -> Result<&Pool, Refusal> {
        let hint = || suggest(name.as_str(), self.catalog.pools.keys().map(Name::as_str));
        self.catalog
            .pools
            .get(name)
            .ok_or_else(|| Refusal::NotFound(format!("there is no pool `{name}`; {}", hint())))
    }

    pub fn delete_pool(&mut self, name: &Name) -> Result<(), Refusal> {
        self.pool(name)?;
        if let Some(queue) = self.catalog.queues.values().find(|queue| queue.pools.contains(name)) {
            return Err(Refusal::Conflict(format!(
                "the pool `{name}` cannot be deleted: the queue `{}` lists it",
                queue.name
            )));
        }
        self.catalog.pools.remove(name);
        self.cluster.open_pools.remove(name);
        self.note_elastic_pools();
        self.outside.scheduler.remove_pool(name);
        self.outside.effects.changes.pools.insert(name.clone(), None);
        Ok(())
    }

    pub(crate) fn review_catalog_soon(&mut self) {
        (self.cluster.review_at, self.gate.may_open) = (Some(Time::default()), true);
    }

    /// Opens and closes pools, and ends queues that have expired.
    pub(crate) fn review_catalog(&mut self, now: Time) {
        let mut changes = Vec::new();
        let mut states: Vec<_> = self.catalog.pools.values().map(|pool| (pool, pool.state(now))).collect();
        // Those that open come first, since a task stays if any open pool of its queue has its node.
        states.sort_by_key(|(_, (is_open, _))| !is_open);
        for (pool, (is_open, change)) in states {
            changes.extend(change);
            if self.cluster.open_pools.insert(pool.name.clone(), is_open) != Some(is_open) {
                self.outside.scheduler.set_pool(pool.clone(), is_open);
            }
        }
        let expiries = self
            .catalog
            .queues
            .values()
            .filter_map(|queue| Some((queue.name.clone(), queue.expires?.time(now))));
        let (expired, later): (Vec<_>, Vec<_>) = expiries.partition(|(_, at)| *at <= now);
        expired.iter().for_each(|(queue, _)| self.expire(queue, now));
        self.cluster.expired = expired
            .into_iter()
            .map(|(queue, _)| queue)
            .filter(|queue| self.catalog.queues.contains_key(queue))
            .collect();
        self.cluster.review_at = changes.into_iter().chain(later.into_iter().map(|(_, at)| at)).min();
    }

    /// Definitions are not thrown away with it: while it has any, it stays, with no claim to room.
    fn expire(&mut self, top: &QueuePath, now: Time) {
        let runs: Vec<_> = self
            .runs
            .values()
            .filter(|run| run.record.queue.is_within(top))
            .map(|run| run.record.id)
            .collect();
        runs.into_iter().for_each(|run| self.cancel(run, now));
        let subtree: Vec<_> =
            self.catalog.queues.values().filter(|queue| queue.name.is_within(top)).cloned().collect();
        for queue in subtree.into_iter().rev() {
            if self.delete_queue(&queue.name).is_err() {
                self.outside.scheduler.set_queue(Queue {
                    guarantee: Limit::default(),
                    reserve: Limit::default(),
                    ..queue
                });
            }
        }
    }
}
