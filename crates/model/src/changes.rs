//! What goes into the store in one transaction, and what comes out of it at start-up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_spec::{Cluster, FullPath, Name, Period, Pool, Queue, QueuePath, RunId};

use crate::{
    Attempt, AttemptId, Booking, Cursor, Definition, Notice, Plan, Run, ServiceRecord, StepRecord,
    StoredRuntime, Tenancy, TenancyChanges,
};

/// The latest form of each record that changed; `None` deletes it.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub queues: BTreeMap<QueuePath, Option<Queue>>,
    pub definitions: BTreeMap<FullPath, Option<Arc<Definition>>>,
    /// Each new version of a definition, which is also kept by itself.
    pub versions: Vec<Arc<Definition>>,
    pub cursors: BTreeMap<FullPath, Option<Cursor>>,
    pub services: BTreeMap<FullPath, Option<ServiceRecord>>,
    /// By run and number.
    pub notices: BTreeMap<(RunId, u32), Option<Notice>>,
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
    pub steps: BTreeMap<(RunId, usize), (Name, StepRecord)>,
    pub attempts: BTreeMap<AttemptId, Attempt>,
    /// Checks of a `wait` that found nothing, once the next has begun, and instances that ended long ago.
    pub dropped_attempts: BTreeSet<AttemptId>,
    /// By step.
    pub bookings: BTreeMap<(RunId, usize), Option<Booking>>,
    pub deleted_runs: BTreeSet<RunId>,
    pub tenancy: TenancyChanges,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// All there is of a run that these changes create.
    pub fn new_run(&self, run: RunId) -> Option<RunHistory> {
        let plan = self.plans.get(&run)?.clone();
        Some(self.laid_over(RunHistory::new(self.runs.get(&run)?.clone(), plan)))
    }

    /// A stored run, as it is with these changes.
    pub fn laid_over(&self, mut history: RunHistory) -> RunHistory {
        let run = history.run.id;
        history.run = self.runs.get(&run).cloned().unwrap_or(history.run);
        for ((_, position), (_, step)) in self.steps.range((run, 0)..=(run, usize::MAX)) {
            history.steps[*position] = step.clone();
        }
        let changed = self.attempts.range(AttemptId { run, serial: 0 }..=AttemptId { run, serial: u32::MAX });
        let all = history.attempts.into_iter().chain(changed.map(|(_, attempt)| attempt.clone()));
        let latest: BTreeMap<_, _> = all.map(|attempt| (attempt.id, attempt)).collect();
        history.attempts =
            latest.into_values().filter(|one| !self.dropped_attempts.contains(&one.id)).collect();
        history
    }
}

/// All that is stored of one run.
#[derive(Clone, Debug, PartialEq)]
pub struct RunHistory {
    pub run: Run,
    pub plan: Arc<Plan>,
    /// By position.
    pub steps: Vec<StepRecord>,
    /// By serial.
    pub attempts: Vec<Attempt>,
}

impl RunHistory {
    /// Before anything has happened to its steps.
    pub fn new(run: Run, plan: Arc<Plan>) -> Self {
        Self {
            run,
            steps: vec![StepRecord::default(); plan.workflow.steps.len()],
            plan,
            attempts: Vec::new(),
        }
    }
}

/// The live state. Finished runs stay in the store.
#[derive(Debug, Default, PartialEq)]
pub struct Snapshot {
    pub queues: Vec<Queue>,
    pub definitions: Vec<Definition>,
    pub cursors: Vec<Cursor>,
    pub services: Vec<ServiceRecord>,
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
