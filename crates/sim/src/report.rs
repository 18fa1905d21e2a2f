//! What a replay adds up, and the figures that come of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_model::{Attempt, Run};
use neap_spec::{Cpu, Name, QueuePath, State, Time};
use serde::Serialize;

pub struct Outcome {
    start: Time,
    pub end: Time,
    pub(crate) nodes: BTreeMap<Name, NodeUse>,
    waits: BTreeMap<QueuePath, Vec<Duration>>,
    turnarounds: Vec<Duration>,
    /// Core-seconds of tasks that finished, and of those that were stopped.
    useful: f64,
    lost: f64,
    stopped: u64,
    pub(crate) unfinished: u64,
    pub(crate) notes: BTreeSet<String>,
}

pub(crate) struct NodeUse {
    group: Name,
    cpu: Cpu,
    /// Elastic, or lent for some hours: it counts only while it runs something.
    is_on_demand: bool,
    tasks: u32,
    busy_since: Time,
    busy: Duration,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub runs: u64,
    /// Refused, stuck, timed out or cancelled.
    pub unfinished_runs: u64,
    pub hours: f64,
    /// From when a task could start until it did.
    pub waits: Waits,
    pub waits_by_queue: BTreeMap<QueuePath, Waits>,
    /// From a run's submission to its end.
    pub turnarounds: Waits,
    /// Of the counted node-hours' CPU, what tasks that finished held.
    pub cpu_use: f64,
    pub node_hours: f64,
    pub node_hours_by_group: BTreeMap<Name, f64>,
    pub stopped_tasks: u64,
    pub lost_core_hours: f64,
    pub notes: Vec<String>,
}

/// In seconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Waits {
    pub count: usize,
    pub median: f64,
    pub p95: f64,
    pub p99: f64,
    pub longest: f64,
}

impl Waits {
    pub fn of(waits: impl IntoIterator<Item = Duration>) -> Self {
        let mut waits: Vec<_> = waits.into_iter().collect();
        waits.sort_unstable();
        let at = |percent: usize| {
            waits
                .get((waits.len() * percent).div_ceil(100).saturating_sub(1))
                .map_or(0.0, Duration::as_secs_f64)
        };
        Self { count: waits.len(), median: at(50), p95: at(95), p99: at(99), longest: at(100) }
    }
}

impl NodeUse {
    pub fn new(group: Name, cpu: Cpu, is_on_demand: bool) -> Self {
        Self { group, cpu, is_on_demand, tasks: 0, busy_since: Time::default(), busy: Duration::ZERO }
    }

    pub fn task_started(&mut self, now: Time) {
        self.tasks += 1;
        self.busy_since = if self.tasks == 1 { now } else { self.busy_since };
    }
}

impl Outcome {
    pub(crate) fn starting(start: Time) -> Self {
        let (nodes, waits, turnarounds, notes) = Default::default();
        Self {
            start,
            end: start,
            nodes,
            waits,
            turnarounds,
            useful: 0.0,
            lost: 0.0,
            stopped: 0,
            unfinished: 0,
            notes,
        }
    }

    pub(crate) fn waited(&mut self, queue: &QueuePath, wait: Duration) {
        self.waits.entry(queue.clone()).or_default().push(wait);
    }

    pub(crate) fn task_ended(&mut self, attempt: &Attempt, has_finished: bool, now: Time) {
        let work = now.since(attempt.admitted_at).as_secs_f64() * attempt.resources.cpu.0 as f64 / 1000.0;
        *if has_finished { &mut self.useful } else { &mut self.lost } += work;
        (self.stopped, self.end) = (self.stopped + u64::from(!has_finished), now);
        if let Some(node) = self.nodes.get_mut(&attempt.node) {
            node.tasks -= 1;
            node.busy += if node.tasks == 0 { now.since(node.busy_since) } else { Duration::ZERO };
        }
    }

    pub(crate) fn run_ended(&mut self, run: &Run) {
        match run.ended_at.filter(|_| run.state == State::Succeeded) {
            Some(end) => self.turnarounds.push(end.since(run.created_at)),
            None => self.unfinished += 1,
        }
    }

    /// Fixed nodes are counted until `end`, which should be the same for replays that are compared.
    pub fn report(&self, end: Time) -> Report {
        const NOTES: usize = 5;
        let span = end.since(self.start);
        let hours = |node: &NodeUse| if node.is_on_demand { node.busy } else { span }.as_secs_f64() / 3600.0;
        let mut node_hours_by_group = BTreeMap::new();
        self.nodes
            .values()
            .for_each(|node| *node_hours_by_group.entry(node.group.clone()).or_default() += hours(node));
        let core_hours: f64 = self.nodes.values().map(|node| hours(node) * node.cpu.0 as f64 / 1000.0).sum();
        Report {
            runs: self.turnarounds.len() as u64 + self.unfinished,
            unfinished_runs: self.unfinished,
            hours: span.as_secs_f64() / 3600.0,
            waits: Waits::of(self.waits.values().flatten().copied()),
            waits_by_queue: self
                .waits
                .iter()
                .map(|(queue, waits)| (queue.clone(), Waits::of(waits.iter().copied())))
                .collect(),
            turnarounds: Waits::of(self.turnarounds.iter().copied()),
            cpu_use: if core_hours > 0.0 { self.useful / 3600.0 / core_hours } else { 0.0 },
            node_hours: node_hours_by_group.values().fold(0.0, |sum, hours| sum + hours),
            node_hours_by_group,
            stopped_tasks: self.stopped,
            lost_core_hours: self.lost / 3600.0,
            notes: self.notes.iter().take(NOTES).cloned().collect(),
        }
    }
}
