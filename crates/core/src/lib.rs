//! Every decision about queues, definitions, runs and services.
//!
//! There is no I/O, clock or `async` here, and iteration is in a fixed order. A caller feeds in
//! commands and reports, calls `settle`, and takes the `Effects`: it must commit the changes before
//! it passes on the orders. After a failed commit it throws the `Core` away and restores another.

mod admission;
mod attempt;
mod backfill;
mod booking;
mod catalog;
mod checks;
mod cluster;
mod containers;
mod crew;
mod definitions;
mod deployments;
mod durations;
mod flow;
mod gang;
mod gate;
mod guard;
mod identity;
mod instances;
mod launch;
mod lifecycle;
mod lines;
mod links;
mod locks;
mod machine;
mod notices;
mod pods;
mod policy;
mod recovery;
mod restore;
mod rights;
mod rollout;
mod run;
mod schedules;
mod service_status;
mod services;
mod sizes;
mod spark;
mod twins;
mod values;
mod vigils;
mod why;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use neap_model::{AttemptId, Changes, Order};
use neap_sched::Scheduler;
use neap_spec::{Cause, FullPath, Problem, QueuePath, RunId, State, Time};

pub use admission::{Submission, Target};
pub use backfill::{Backfill, Filling};
pub use catalog::{Applied, Catalog};
pub use checks::LOOK;
pub use identity::Accounts;
pub use launch::{first_launches, launches_of};
pub use machine::Machine;
pub use neap_sched::{Blocked, Explanation, Holder, NodeStatus, QueueStatus};
pub use policy::{Credential, Policy};
pub use recovery::{Histories, require_batch};
pub use rights::Rights;
pub use service_status::{Member, ServiceStatus};
pub use sizes::{Room, size_problems, task_size};
pub use spark::{Platform, replay};
pub use vigils::Question;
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
    /// To be answered once the changes are stored.
    pub questions: Vec<Question>,
    /// Those that may stand otherwise than before.
    pub services: BTreeSet<FullPath>,
}

pub struct Core {
    catalog: Catalog,
    cluster: cluster::Cluster,
    gate: gate::Gate,
    policy: Arc<Policy>,
    runs: BTreeMap<RunId, LiveRun>,
    /// The runs that stand for pods, by UID.
    guests: BTreeMap<String, RunId>,
    wishes: pods::Wishes,
    lines: lines::Lines,
    timetable: schedules::Timetable,
    /// Whether the server has a way to.
    pub can_mail: bool,
    last_run: u64,
    outside: Outside,
}

/// What a run acts on as it changes, apart from the runs so that both can be borrowed.
#[derive(Default)]
struct Outside {
    scheduler: Scheduler,
    durations: durations::Durations,
    devices: cluster::DevicesInUse,
    timers: BTreeSet<(Time, Timer)>,
    effects: Effects,
    booked_starts: Vec<Order>,
    locks: locks::Locks,
    awaited: vigils::Awaited,
    errands: VecDeque<Errand>,
    services: services::Services,
    machine: Box<dyn Machine>,
}

/// What a run needs done that takes the time or other runs. `settle` does all of them, so none is left at a commit.
enum Errand {
    Advance(RunId),
    AdmitVigils {
        run: RunId,
        step: usize,
        tasks: u32,
    },
    BeginVigil(AttemptId),
    Stop(RunId, Cause),
    ChildEnded(AttemptId, State),
    /// A run has, for this due time.
    Succeeded(FullPath, Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    RunTimeout(RunId),
    Late(RunId),
    LongWait(RunId),
    Stragglers {
        run: RunId,
        step: usize,
    },
    AttemptTimeout(AttemptId),
    Retry {
        run: RunId,
        step: usize,
        index: u32,
    },
    GangRetry {
        run: RunId,
        gang: usize,
    },
    /// A look at a driver's executors, which may find nothing to do.
    Crew(AttemptId),
}

impl Core {
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn queue_status(&self, queue: &QueuePath) -> QueueStatus {
        let status = self.outside.scheduler.queue_status(queue);
        QueueStatus { waiting: status.waiting + self.gate.counts(queue).held_tasks, ..status }
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeStatus<'_>> {
        self.outside.scheduler.nodes()
    }

    /// The runs that have not ended.
    pub fn live_runs(&self) -> impl Iterator<Item = RunId> {
        self.runs.keys().copied()
    }

    /// When `settle` must next be called, if nothing else happens first.
    pub fn next_timer(&self) -> Option<Time> {
        let own = self.outside.timers.first().map(|(at, _)| *at);
        [
            own,
            self.timetable.coming.first().map(|(at, _)| *at),
            self.outside.services.due.first().map(|(at, _)| *at),
            self.cluster.review_at,
            self.wishes.due,
            self.outside.scheduler.next_timer(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// What has changed since the effects were last taken.
    pub fn uncommitted(&self) -> &Changes {
        &self.outside.effects.changes
    }

    pub fn take_effects(&mut self) -> Effects {
        let starts = self.take_booked_starts();
        self.outside.effects.orders.splice(..0, starts);
        std::mem::take(&mut self.outside.effects)
    }
}
