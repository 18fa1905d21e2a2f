//! Every decision about queues, definitions and runs.
//!
//! There is no I/O, clock or `async` here, and iteration is in a fixed order. A caller feeds in
//! commands and reports, calls `settle`, and takes the `Effects`: it must commit the changes before
//! it passes on the orders. After a failed commit it throws the `Core` away and restores another.

mod admission;
mod catalog;
mod guard;
mod identity;
mod launch;
mod lifecycle;
mod policy;
mod restore;
mod rights;
mod run;
mod why;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_model::{AttemptId, Changes, Node, Order};
use neap_sched::Scheduler;
use neap_spec::{Name, Problem, QueuePath, Resources, RunId, Time};

pub use admission::{Submission, Target, size_problems, task_size};
pub use catalog::{Applied, Catalog};
pub use identity::Accounts;
pub use policy::{Credential, Policy};
pub use rights::Rights;
pub use why::{StepWait, Waiting};

use crate::run::LiveRun;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Problem>),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unauthenticated(String),
    /// The admins of `queue` hear of it in the audit trail.
    #[error("{message}")]
    Forbidden { message: String, queue: Option<QueuePath> },
}

#[derive(Debug, Default)]
pub struct Effects {
    pub changes: Changes,
    pub orders: Vec<Order>,
}

pub struct Core {
    catalog: Catalog,
    policy: Arc<Policy>,
    nodes: BTreeMap<Name, Node>,
    runs: BTreeMap<RunId, LiveRun>,
    last_run: u64,
    outside: Outside,
}

/// What a run acts on as it changes, apart from the runs so that both can be borrowed.
#[derive(Default)]
struct Outside {
    scheduler: Scheduler,
    timers: BTreeSet<(Time, Timer)>,
    effects: Effects,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    RunTimeout(RunId),
    AttemptTimeout(AttemptId),
    Retry { run: RunId, step: usize, index: u32 },
}

impl Core {
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// What a queue and those beneath it hold, and how many tasks wait in them.
    pub fn usage(&self, queue: &QueuePath) -> (Resources, u64) {
        self.outside.scheduler.usage(queue)
    }

    /// Each node with its size and what is held on it.
    pub fn nodes(&self) -> impl Iterator<Item = (&Name, Resources, Resources)> {
        self.outside.scheduler.nodes()
    }

    /// False until a runner has answered `Adopt`. Until then no size can be judged.
    pub fn knows_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }

    /// The runs that have not ended.
    pub fn live_runs(&self) -> impl Iterator<Item = RunId> {
        self.runs.keys().copied()
    }

    /// When `settle` must next be called, if nothing else happens first.
    pub fn next_timer(&self) -> Option<Time> {
        self.outside.timers.first().map(|(at, _)| *at)
    }

    /// What has changed since the effects were last taken.
    pub fn uncommitted(&self) -> &Changes {
        &self.outside.effects.changes
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.outside.effects)
    }
}
