//! Who gets which node next, who must give way, and why the rest wait.
//!
//! Pure and deterministic: the same calls at the same times give the same decisions. A caller describes
//! nodes, pools and queues, opens a job for each run, and `ask`s for room. `schedule` grants it as
//! *holds*, each of which lasts until it is `release`d.
//!
//! A backlog costs nothing per event. Requests of one size and placement share a *class*; the scheduler
//! keeps the set of classes that fit on some node (`classes`), and for each queue the set that wait in it
//! within its limits (`tree`). The next grant is a walk down the tree through their intersection (`choose`).
//!
//! A request that would be overtaken *reserves* room, which short tasks may fill meanwhile (`reserve`).
//! One that has a right to others' room has them evicted, and is *promised* it (`preempt`).

mod arrange;
mod barriers;
mod bits;
mod choose;
mod classes;
mod constraints;
mod holds;
mod lines;
mod nodes;
mod place;
mod preempt;
mod promise;
mod reserve;
mod shares;
mod shortfall;
mod tree;
mod vector;
mod why;

use std::sync::Arc;

use neap_spec::{Name, Period, Placement, QueuePath, Resources, RunId, Time};
use rustc_hash::FxHashMap;
use slab::Slab;

pub use holds::{HoldId, Outcome, Running};
pub use nodes::{NodeStatus, Rejection};
pub use tree::QueueStatus;
pub use why::{Blocked, Explanation, Holder};

/// A run, as far as its place in line goes.
#[derive(Clone, Debug)]
pub struct Job {
    pub queue: QueuePath,
    pub user: Name,
    pub priority: i32,
}

/// Names a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    pub run: RunId,
    /// For a gang, its first step.
    pub step: usize,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// Tasks that start one by one.
    Single,
    /// Tasks that start together or not at all, and are evicted together.
    Gang,
    /// Tasks above the minimum of the gang whose first step this is. They are the first to be evicted.
    Elastic { gang: usize },
}

#[derive(Clone, Debug)]
pub struct Request {
    pub ticket: Ticket,
    /// Only a gang may have several.
    pub parts: Vec<Part>,
    /// The longest that a task is expected to take.
    pub estimate: Option<Period>,
    /// The longest path from here to the end of its run. Among a run's requests, the longest goes first.
    pub remaining: Period,
}

#[derive(Clone, Debug)]
pub struct Part {
    pub step: usize,
    pub count: u32,
    pub resources: Resources,
    pub placement: Option<Arc<Placement>>,
}

impl Part {
    /// It is the share of an outside cluster that goes with another part's task.
    pub fn is_outside(&self) -> bool {
        self.placement.as_ref().is_some_and(|placement| placement.nodes.outside.is_some())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// The members of a gang come one after another.
    Start { ticket: Ticket, step: usize, node: Name, hold: HoldId },
    /// Its room stays held until it is released.
    Evict { run: RunId, hold: HoldId, grace: Period, reason: Eviction },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Eviction {
    Guarantee(QueuePath),
    Priority(RunId),
    /// It was filling room that this run had reserved.
    Reservation(RunId),
    Drain(Name),
    PoolClosed(Name),
}

#[derive(Default)]
pub struct Scheduler {
    dimensions: vector::Dimensions,
    cluster: nodes::Cluster,
    classes: classes::Classes,
    tree: tree::Tree,
    jobs: FxHashMap<RunId, lines::JobState>,
    asks: Slab<lines::Ask>,
    tickets: FxHashMap<Ticket, usize>,
    holds: holds::Holds,
    groups: constraints::Groups,
    barriers: barriers::Barriers,
    reservations: reserve::Reservations,
    promises: promise::Promises,
    review: preempt::Review,
    /// Nodes, pools or queues have changed, and all that is derived from them must be worked out again.
    is_stale: bool,
    now: Time,
    decisions: Vec<Decision>,
}

impl Scheduler {
    /// Decides until there is nothing more to decide, or about `budget` decisions are made.
    pub fn schedule(&mut self, now: Time, budget: usize) -> Vec<Decision> {
        self.now = now;
        self.restore_nodes();
        self.freshen();
        self.begin_reserving();
        while self.decisions.len() < budget {
            self.keep_promises();
            self.tend_reservations();
            self.wake_parked();
            if !self.grant_next() && !self.backfill_next() && !self.review_claims() {
                break;
            }
        }
        std::mem::take(&mut self.decisions)
    }

    /// When `schedule` must next be called, if nothing else happens first.
    pub fn next_timer(&self) -> Option<Time> {
        [self.review.due, self.reservations.next_replan(), self.cluster.next_return()]
            .into_iter()
            .flatten()
            .min()
    }

    fn freshen(&mut self) {
        if std::mem::take(&mut self.is_stale) {
            self.drop_reservations();
            self.cluster.add_up();
            self.classes.rebuild(&self.cluster);
            self.tree.resolve(self.cluster.total, &self.dimensions, &self.classes);
            self.refile_changed_queues();
            self.unpark_all();
            self.promises.are_dirty = true;
            self.review.has_news = true;
        }
    }
}

impl std::fmt::Display for Eviction {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Guarantee(queue) => write!(f, "queue {queue} took back its guarantee"),
            Self::Priority(run) => write!(f, "{run} has a higher priority"),
            Self::Reservation(run) => write!(f, "it gave way to {run}, whose reserved room it was filling"),
            Self::Drain(node) => write!(f, "node {node} was drained"),
            Self::PoolClosed(pool) => write!(f, "pool {pool} closed"),
        }
    }
}
