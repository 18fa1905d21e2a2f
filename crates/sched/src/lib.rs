//! Who gets which node next, and why the rest wait.
//!
//! Pure and deterministic: the same calls give the same grants. It knows nothing of runs or steps
//! beyond the `Ticket` that orders their requests.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;

use neap_spec::{Name, Queue, QueuePath, Resources, RunId};

/// Names a request. Inside a queue, lower tickets go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub run: RunId,
    pub step: usize,
}

/// Room for one task. It is held until it is given to `release`.
#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub ticket: Ticket,
    pub node: Name,
}

/// Why a request has not been granted.
#[derive(Clone, Debug, PartialEq)]
pub enum Blocked {
    QueueFull { queue: QueuePath, asked: Resources, used: Resources, max: Resources },
    NodesFull { asked: Resources, most_free: Resources },
    InLine,
}

#[derive(Default)]
struct QueueState {
    spec: Queue,
    children: Vec<QueuePath>,
    /// Its own requests, grouped by shape so that a backlog costs nothing to pass over.
    waiting: BTreeMap<Resources, BTreeMap<Ticket, u32>>,
    own: Account,
    subtree: Account,
}

#[derive(Default)]
struct Account {
    used: Resources,
    waiting: u64,
    /// Grants so far, divided by weight. It breaks ties, so that queues take turns on a single slot.
    turns: f64,
}

struct NodeState {
    size: Resources,
    used: Resources,
}

#[derive(Default)]
pub struct Scheduler {
    /// The root is `None`.
    queues: BTreeMap<Option<QueuePath>, QueueState>,
    nodes: BTreeMap<Name, NodeState>,
}

impl Scheduler {
    pub fn set_node(&mut self, name: Name, size: Resources) {
        self.nodes.entry(name).or_insert(NodeState { size, used: Resources::default() }).size = size;
    }

    /// Its parent must have been set.
    pub fn set_queue(&mut self, queue: Queue) {
        let path = queue.name.clone();
        if !self.queues.contains_key(&Some(path.clone())) {
            self.queues.entry(path.parent()).or_default().children.push(path.clone());
        }
        self.queues.entry(Some(path)).or_default().spec = queue;
    }

    /// It must be empty, and have no children.
    pub fn remove_queue(&mut self, path: &QueuePath) {
        self.queues.remove(&Some(path.clone()));
        self.queues.entry(path.parent()).or_default().children.retain(|child| child != path);
    }

    /// What a queue and those beneath it hold, and how many tasks wait in them.
    pub fn usage(&self, path: &QueuePath) -> (Resources, u64) {
        self.queues
            .get(&Some(path.clone()))
            .map(|queue| (queue.subtree.used, queue.subtree.waiting))
            .unwrap_or_default()
    }

    /// Each node with its size and what is held on it.
    pub fn nodes(&self) -> impl Iterator<Item = (&Name, Resources, Resources)> {
        self.nodes.iter().map(|(name, node)| (name, node.size, node.used))
    }

    pub fn ask(&mut self, path: &QueuePath, ticket: Ticket, shape: Resources, tasks: u32) {
        let queue = self.queues.entry(Some(path.clone())).or_default();
        *queue.waiting.entry(shape).or_default().entry(ticket).or_default() += tasks;
        self.update(path, |account, _| account.waiting += u64::from(tasks));
    }

    /// Takes back up to `tasks` of a request.
    pub fn withdraw(&mut self, path: &QueuePath, ticket: Ticket, shape: Resources, tasks: u32) {
        let waiting = &mut self.queues.entry(Some(path.clone())).or_default().waiting;
        let Some(line) = waiting.get_mut(&shape) else { return };
        let Some(left) = line.get_mut(&ticket) else { return };
        let tasks = tasks.min(*left);
        *left -= tasks;
        if *left == 0 {
            line.remove(&ticket);
        }
        if line.is_empty() {
            waiting.remove(&shape);
        }
        self.update(path, |account, _| account.waiting -= u64::from(tasks));
    }

    /// Counts a task that is already running.
    pub fn hold(&mut self, path: &QueuePath, node: &Name, shape: Resources) {
        let unknown = || NodeState { size: Resources::default(), used: Resources::default() };
        self.nodes.entry(node.clone()).or_insert_with(unknown).used += shape;
        self.update(path, |account, _| account.used += shape);
    }

    pub fn release(&mut self, path: &QueuePath, node: &Name, shape: Resources) {
        self.nodes.get_mut(node).into_iter().for_each(|node| node.used -= shape);
        self.update(path, |account, _| account.used -= shape);
    }

    /// The next task to start, if any fits.
    pub fn grant(&mut self) -> Option<Grant> {
        let total = self.nodes.values().fold(Resources::default(), |total, node| total + node.size);
        let mut turns = Vec::new();
        let (path, shape, grant) = self.choose(None, Resources::UNLIMITED, total, &mut turns)?;
        self.withdraw(&path, grant.ticket, shape, 1);
        self.hold(&path, &grant.node, shape);
        let mut turns = turns.into_iter();
        self.update(&path, |account, weight| {
            // A queue that was idle rejoins at its siblings' count, and gets no credit for the time.
            account.turns =
                turns.next().map_or(0.0, |least| account.turns.max(least - 1.0 / weight)) + 1.0 / weight;
        });
        Some(grant)
    }

    /// Offers the room to a queue's own work and to its children, the furthest below its share first.
    fn choose(
        &self,
        path: Option<&QueuePath>,
        room: Resources,
        total: Resources,
        turns: &mut Vec<f64>,
    ) -> Option<(QueuePath, Resources, Grant)> {
        let queue = self.queues.get(&path.cloned())?;
        let room = (queue.spec.max.cap(Resources::UNLIMITED) - queue.subtree.used).min_each(room);
        let children = queue.children.iter().map(|child| (Some(child), &self.queues[&Some(child.clone())]));
        let mut claims: Vec<_> = children
            .map(|(child, state)| (child, &state.subtree, weight(&state.spec)))
            .chain([(None, &queue.own, 1.0)])
            .filter(|(_, account, _)| account.waiting > 0)
            .collect();
        let rank = |(_, account, weight): &(_, &Account, f64)| {
            (*weight < 1e-6, dominant_share(account.used, total) / weight, account.turns + 1.0 / weight)
        };
        claims.sort_by(|one, other| rank(one).partial_cmp(&rank(other)).unwrap_or(Ordering::Equal));
        let latest = claims.iter().filter(|claim| claim.2 >= 1e-6).map(|claim| claim.1.turns - 1.0 / claim.2);
        let latest = latest.fold(0.0, f64::max);
        let chosen = claims.iter().find_map(|(child, ..)| match child {
            Some(child) => self.choose(Some(child), room, total, turns),
            None => {
                let heads = queue.waiting.iter().filter(|(shape, _)| shape.fits_in(room));
                let placed = heads
                    .filter_map(|(shape, line)| Some((*line.keys().next()?, *shape, self.place(*shape)?)));
                let (ticket, shape, node) = placed.min()?;
                Some((path?.clone(), shape, Grant { ticket, node: node.clone() }))
            }
        })?;
        turns.push(latest);
        Some(chosen)
    }

    fn place(&self, shape: Resources) -> Option<&Name> {
        self.nodes.iter().find(|(_, node)| shape.fits_in(node.size - node.used)).map(|(name, _)| name)
    }

    pub fn why(&self, path: &QueuePath, asked: Resources) -> Blocked {
        for queue in path.lineage().filter_map(|path| self.queues.get(&Some(path))) {
            let (used, max) = (queue.subtree.used, queue.spec.max.cap(Resources::UNLIMITED));
            if !asked.fits_in(max - used) {
                return Blocked::QueueFull { queue: queue.spec.name.clone(), asked, used, max };
            }
        }
        let most_free = self.nodes.values().map(|node| node.size - node.used).max().unwrap_or_default();
        if self.place(asked).is_none() { Blocked::NodesFull { asked, most_free } } else { Blocked::InLine }
    }

    /// Changes the queue's own account, then that of each subtree it is in.
    fn update(&mut self, path: &QueuePath, mut change: impl FnMut(&mut Account, f64)) {
        change(&mut self.queues.entry(Some(path.clone())).or_default().own, 1.0);
        for path in path.lineage() {
            let queue = self.queues.entry(Some(path)).or_default();
            change(&mut queue.subtree, weight(&queue.spec));
        }
    }
}

/// A weight of 0 still divides: such a queue gets only what nobody else wants.
fn weight(queue: &Queue) -> f64 {
    (queue.weight.0 as f64 / 1000.0).max(1e-9)
}

fn dominant_share(used: Resources, total: Resources) -> f64 {
    let share = |used: u64, total: u64| used as f64 / total.max(1) as f64;
    share(used.cpu.0, total.cpu.0).max(share(used.memory.0, total.memory.0))
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::QueueFull { queue, asked, used, max } if asked.cpu > (*max - *used).cpu => {
                write!(
                    f,
                    "queue {queue} is at its max: it uses {} of {} CPU, and this needs {}",
                    used.cpu, max.cpu, asked.cpu
                )
            }
            Self::QueueFull { queue, asked, used, max } => {
                let [used, max, asked] = [used, max, asked].map(|resources| resources.memory.rounded());
                write!(
                    f,
                    "queue {queue} is at its max: it uses {used} of {max} of memory, and this needs {asked}"
                )
            }
            Self::NodesFull { asked, most_free } => {
                write!(f, "no node has room: it needs {asked}, and {most_free} are free")
            }
            Self::InLine => f.write_str("it is next in line"),
        }
    }
}
