//! The cluster's nodes as the scheduler is told of them: what is left beside other people's pods.

use std::collections::{BTreeSet, HashMap};

use neap_model::{Report, Session};
use neap_spec::{Cpu, Kubernetes, Memory, Name, Resources, Time};

use crate::seen::{self, condition};

/// Kubernetes sets these by a node's state. They close it, and no task or pool tolerates them.
const STATE_TAINTS: &str = "node.kubernetes.io/";
const DEAD: &str = "node.kubernetes.io/out-of-service";

/// What an attempt needs to know of its node. One that has been deleted has none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    pub silent_since: Option<Time>,
    /// An admin has said so.
    pub is_dead: bool,
    /// The taints that throw out a pod that does not tolerate them.
    pub evicting: Vec<String>,
}

struct Known {
    node: neap_model::Node,
    health: Health,
}

#[derive(Default)]
pub struct Nodes {
    known: HashMap<String, Known>,
    /// By node and UID.
    others: HashMap<String, HashMap<String, Resources>>,
    changed: BTreeSet<String>,
}

fn describe(node: seen::Node, settings: &Kubernetes) -> Known {
    let ready = condition(&node.status.conditions, "Ready");
    let is_ready = ready.is_some_and(|ready| ready.status == "True");
    let silent_since = ready
        .filter(|ready| ready.status == "Unknown")
        .map(|ready| ready.last_transition_time.unwrap_or_default());
    let binding = node.spec.taints.iter().filter(|taint| taint.effect != "PreferNoSchedule");
    let (of_state, own): (Vec<_>, Vec<_>) = binding.partition(|taint| taint.key.starts_with(STATE_TAINTS));
    let evicting =
        own.iter().filter(|taint| taint.effect == "NoExecute").map(|taint| taint.key.clone()).collect();
    let health = Health {
        silent_since,
        is_dead: !is_ready && of_state.iter().any(|taint| taint.key == DEAD),
        evicting,
    };
    let size = seen::resources(&node.status.allocatable, settings);
    let spec = neap_spec::Node {
        size: size.clone(),
        taints: own.iter().map(|taint| taint.key.clone()).collect(),
        labels: node.metadata.labels,
        ..neap_spec::Node::named(Name::like(&node.metadata.name))
    };
    let node = neap_model::Node {
        whole: Some(size),
        is_closed: !is_ready || node.spec.unschedulable || !of_state.is_empty(),
        silent_since: silent_since.filter(|_| !health.is_dead),
        ..neap_model::Node::new(spec, Default::default(), Session::default())
    };
    Known { node, health }
}

impl Nodes {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.known.keys()
    }

    pub fn health(&self, node: &str) -> Option<&Health> {
        self.known.get(node).map(|known| &known.health)
    }

    /// Returns whether its health has changed.
    pub fn set(&mut self, node: seen::Node, settings: &Kubernetes) -> bool {
        let (name, known) = (node.metadata.name.clone(), describe(node, settings));
        let before = self.known.get(&name);
        let has_new_health = before.is_none_or(|before| before.health != known.health);
        self.changed.extend(before.is_none_or(|before| before.node != known.node).then(|| name.clone()));
        self.known.insert(name, known);
        has_new_health
    }

    pub fn remove(&mut self, node: &str) {
        self.changed.extend(self.known.remove(node).map(|_| node.into()));
    }

    /// Notes what a pod takes of a node that Neap does not hold for it.
    pub fn count(&mut self, node: &str, uid: &str, size: Option<Resources>) {
        let before = match size.clone() {
            Some(size) => self.others.entry(node.into()).or_default().insert(uid.into(), size),
            None => self.others.get_mut(node).and_then(|pods| pods.remove(uid)),
        };
        self.changed.extend((before != size).then(|| node.into()));
    }

    pub fn keep_pods(&mut self, is_there: impl Fn(&str) -> bool) {
        for (node, pods) in &mut self.others {
            let gone = pods.extract_if(|uid, _| !is_there(uid)).count();
            self.changed.extend((gone > 0).then(|| node.clone()));
        }
        self.others.retain(|_, pods| !pods.is_empty());
    }

    fn left(&self, name: &str) -> Option<neap_model::Node> {
        let (mut node, mut taken) = (self.known.get(name)?.node.clone(), Resources::default());
        self.others.get(name).into_iter().flat_map(HashMap::values).for_each(|size| taken += size);
        let size = &mut node.spec.size;
        (size.cpu, size.memory) = (
            Cpu(size.cpu.0.saturating_sub(taken.cpu.0)),
            Memory(size.memory.0.saturating_sub(taken.memory.0)),
        );
        size.named.iter_mut().for_each(|(name, count)| {
            *count = count.saturating_sub(taken.named.get(name).copied().unwrap_or(0))
        });
        Some(node)
    }

    pub fn has_news(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn take_news(&mut self) -> Vec<Report> {
        let report =
            |name: String| self.left(&name).map_or_else(|| Report::NodeGone(Name::like(&name)), Report::Node);
        let reports = self.changed.iter().cloned().map(report).collect();
        self.changed.clear();
        reports
    }

    pub fn take_all(&mut self) -> Vec<neap_model::Node> {
        self.changed = self.known.keys().cloned().collect();
        std::mem::take(&mut self.changed).iter().filter_map(|name| self.left(name)).collect()
    }
}
