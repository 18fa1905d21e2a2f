//! Limits on whole runs: how many may wait, how many may run, and queues that take none.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use neap_spec::{Order, Queue, QueuePath, RunId, State, Time};
use rustc_hash::FxHashMap;

use crate::run::LiveRun;
use crate::{Core, Refusal};

#[derive(Default)]
pub(crate) struct Gate {
    /// For each queue, with those beneath it.
    counts: FxHashMap<QueuePath, Counts>,
    /// Runs that `max_running_runs` keeps from asking for room, in order, by queue.
    held: BTreeMap<QueuePath, BTreeSet<(Reverse<i32>, RunId)>>,
    pub may_open: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    /// Let through, whether or not they have got room yet.
    pub active: u32,
    /// Not started.
    waiting: u32,
}

impl Counts {
    pub fn of(run: &LiveRun) -> Self {
        let is_live = !run.record.state.has_ended();
        Self {
            active: u32::from(is_live && !run.is_held),
            waiting: u32::from(run.record.state == State::Waiting),
        }
    }
}

impl Gate {
    fn counts(&self, queue: &QueuePath) -> Counts {
        self.counts.get(queue).copied().unwrap_or_default()
    }

    pub fn recount(&mut self, queue: &QueuePath, before: Counts, after: Counts) {
        if (before.active, before.waiting) != (after.active, after.waiting) {
            self.may_open |= after.active < before.active;
            for queue in queue.lineage() {
                let counts = self.counts.entry(queue).or_default();
                *counts = Counts {
                    active: counts.active + after.active - before.active,
                    waiting: counts.waiting + after.waiting - before.waiting,
                };
            }
        }
    }

    /// Whether a queue, which comes first in `lineage`, takes another run.
    pub fn check_entry(&self, lineage: &[&Queue], now: Time) -> Result<(), Refusal> {
        let objection = |queue: &Queue| match queue.max_waiting_runs {
            _ if queue.expires.is_some_and(|expiry| expiry.time(now) <= now) => Some("has expired".into()),
            _ if queue.draining => Some("is draining, and takes no new runs".into()),
            Some(most) if self.counts(&queue.name).waiting >= most => {
                Some(format!("has its most of {most} runs waiting; try again later"))
            }
            _ => None::<String>,
        };
        let refusal = lineage
            .iter()
            .find_map(|queue| Some(format!("the queue `{}` {}", queue.name, objection(queue)?)));
        refusal.map_or(Ok(()), |refusal| Err(Refusal::Conflict(refusal)))
    }

    /// How many held runs of its queue come before this one.
    pub fn ahead_of(&self, queue: &QueuePath, run: RunId) -> usize {
        self.held.get(queue).map_or(0, |held| held.iter().take_while(|(_, other)| *other != run).count())
    }
}

impl Core {
    /// The queue at or above this one that has all the running runs it may, and that number.
    pub(crate) fn full_gate(&self, queue: &QueuePath) -> Option<(&QueuePath, u32)> {
        let queues = queue.lineage().filter_map(|path| self.catalog.queues.get(&path));
        let mut limits = queues.filter_map(|queue| Some((&queue.name, queue.max_running_runs?)));
        limits.find(|(queue, most)| self.gate.counts(queue).active >= *most)
    }

    /// A new or restored run asks for room at once, unless it has to wait its turn.
    pub(crate) fn take_in(&mut self, mut run: LiveRun) {
        let (id, queue) = (run.record.id, run.record.queue.clone());
        let must_wait = self.gate.held.contains_key(&queue) || self.full_gate(&queue).is_some();
        run.is_held = run.record.state == State::Waiting && must_wait;
        if run.is_held {
            let order = queue.lineage().find_map(|path| self.catalog.queues.get(&path)?.order);
            let priority = if order == Some(Order::Fifo) { 0 } else { run.plan.workflow.priority };
            self.gate.held.entry(queue.clone()).or_default().insert((Reverse(priority), id));
        }
        run.begin(&mut self.outside);
        self.gate.recount(&queue, Counts::default(), Counts::of(&run));
        self.runs.insert(id, run);
    }

    /// For a run that has ended.
    pub(crate) fn let_out(&mut self, id: RunId) {
        let Some(run) = self.runs.remove(&id) else { return };
        self.outside.scheduler.close(id);
        if run.is_held {
            [0, run.plan.workflow.priority]
                .into_iter()
                .for_each(|priority| self.unhold(&run.record.queue, (Reverse(priority), id)));
        }
    }

    fn unhold(&mut self, queue: &QueuePath, entry: (Reverse<i32>, RunId)) {
        if self.gate.held.get_mut(queue).is_some_and(|held| held.remove(&entry) && held.is_empty()) {
            self.gate.held.remove(queue);
        }
    }

    /// Lets held runs through as far as the limits now allow, the longest waiting first.
    pub(crate) fn open_gates(&mut self) {
        while self.gate.may_open {
            let open = self.gate.held.iter().filter(|(queue, _)| self.full_gate(queue).is_none());
            let next = open
                .filter_map(|(queue, held)| Some((queue.clone(), *held.first()?)))
                .min_by_key(|(_, (_, run))| *run);
            self.gate.may_open = next.is_some();
            if let Some((queue, entry)) = next {
                self.unhold(&queue, entry);
                self.change(entry.1, |run, outside| {
                    run.is_held = false;
                    run.ask_for_ready_steps(outside);
                });
            }
        }
    }
}
