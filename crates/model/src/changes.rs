//! What goes into the store in one transaction, and what comes out of it at start-up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_spec::{Cluster, FullPath, Name, Period, Pool, Queue, QueuePath, RunId, State};

use crate::{Attempt, AttemptId, Booking, Definition, Plan, Run, StoredRuntime, Tenancy, TenancyChanges};

/// The latest form of each record that changed; `None` deletes it.
#[derive(Debug, Default)]
pub struct Changes {
    pub queues: BTreeMap<QueuePath, Option<Queue>>,
    pub definitions: BTreeMap<FullPath, Option<Arc<Definition>>>,
    pub pools: BTreeMap<Name, Option<Pool>>,
    pub runtimes: BTreeMap<Name, Option<Arc<StoredRuntime>>>,
    pub clusters: BTreeMap<Name, Option<Cluster>>,
    /// Whether each node is cordoned.
    pub cordons: BTreeMap<Name, bool>,
    /// How long steps have taken, by a hash of what they run.
    pub durations: BTreeMap<u64, Option<Period>>,
    /// Of new runs.
    pub plans: BTreeMap<RunId, Arc<Plan>>,
    pub runs: BTreeMap<RunId, Run>,
    pub steps: BTreeMap<(RunId, usize), (Name, State)>,
    pub attempts: BTreeMap<AttemptId, Attempt>,
    /// By step.
    pub bookings: BTreeMap<(RunId, usize), Option<Booking>>,
    pub deleted_runs: BTreeSet<RunId>,
    pub tenancy: TenancyChanges,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        let Self {
            queues,
            definitions,
            pools,
            runtimes,
            clusters,
            cordons,
            durations,
            plans,
            runs,
            steps,
            attempts,
            bookings,
            deleted_runs,
            tenancy,
        } = self;
        let catalog = queues.len() + definitions.len() + pools.len() + cordons.len() + durations.len();
        catalog
            + runtimes.len()
            + clusters.len()
            + plans.len()
            + runs.len()
            + steps.len()
            + attempts.len()
            + bookings.len()
            + deleted_runs.len()
            == 0
            && *tenancy == TenancyChanges::default()
    }

    /// All there is of a run that these changes create.
    pub fn new_run(&self, run: RunId) -> Option<RunHistory> {
        let plan = self.plans.get(&run)?.clone();
        let state = |step| self.steps.get(&(run, step)).map_or(State::Waiting, |(_, state)| *state);
        let attempts =
            self.attempts.range(AttemptId { run, serial: 0 }..=AttemptId { run, serial: u32::MAX });
        Some(RunHistory {
            run: self.runs.get(&run)?.clone(),
            steps: (0..plan.workflow.steps.len()).map(state).collect(),
            attempts: attempts.map(|(_, attempt)| attempt.clone()).collect(),
            plan,
        })
    }
}

/// All that is stored of one run.
#[derive(Clone, Debug, PartialEq)]
pub struct RunHistory {
    pub run: Run,
    pub plan: Arc<Plan>,
    /// By position.
    pub steps: Vec<State>,
    /// By serial.
    pub attempts: Vec<Attempt>,
}

/// The live state. Finished runs stay in the store.
#[derive(Debug, Default, PartialEq)]
pub struct Snapshot {
    pub queues: Vec<Queue>,
    pub definitions: Vec<Definition>,
    pub pools: Vec<Pool>,
    pub runtimes: Vec<StoredRuntime>,
    pub clusters: Vec<Cluster>,
    pub cordoned: Vec<Name>,
    pub durations: Vec<(u64, Period)>,
    pub runs: Vec<RunHistory>,
    pub bookings: Vec<Booking>,
    /// The highest run id ever given out, or 0.
    pub last_run: u64,
    pub tenancy: Tenancy,
}
