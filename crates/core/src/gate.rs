//! Limits on whole runs: how many may wait, how many may run, and queues that take none.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use neap_spec::{Name, Order, Queue, QueuePath, Resources, RunId, State, Time};
use rustc_hash::FxHashMap;

use crate::run::LiveRun;
use crate::{Core, Errand, Holder, Refusal};

const NAMED_HOLDERS: usize = 3;

#[derive(Default)]
pub(crate) struct Gate {
    /// For each queue, with those beneath it.
    counts: FxHashMap<QueuePath, Counts>,
    /// Runs that `max_running_runs` keeps from asking for room: a line for each queue, or for each user of a fair one.
    held: BTreeMap<QueuePath, BTreeMap<Option<Name>, Line>>,
    turns: u64,
    pub may_open: bool,
}

type Entry = (Reverse<i32>, RunId);
/// The line of a held run, and its entry there.
pub(crate) type Place = (Option<Name>, Entry);

struct Line {
    /// When it began, or last had a run let through.
    turn: u64,
    runs: BTreeSet<Entry>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Counts {
    /// Let through, whether or not they have got room yet.
    pub active: u32,
    /// Not started.
    waiting: u32,
    /// That are ready, in runs that have not been let through.
    pub held_tasks: u64,
}

impl Counts {
    pub fn of(run: &LiveRun) -> Self {
        let ready = run.steps.iter().filter(|step| step.unmet == 0);
        let is_live = !run.record.state.has_ended();
        Self {
            active: u32::from(is_live && !run.is_held() && run.record.takes_a_place()),
            waiting: u32::from(run.record.state == State::Waiting),
            held_tasks: if is_live && run.is_held() {
                ready.map(|step| u64::from(step.unsettled)).sum()
            } else {
                0
            },
        }
    }
}

impl Gate {
    pub fn counts(&self, queue: &QueuePath) -> Counts {
        self.counts.get(queue).copied().unwrap_or_default()
    }

    pub fn recount(&mut self, queue: &QueuePath, before: Counts, after: Counts) {
        if before != after {
            self.may_open |= after.active < before.active;
            for queue in queue.lineage() {
                let counts = self.counts.entry(queue).or_default();
                *counts = Counts {
                    active: counts.active + after.active - before.active,
                    waiting: counts.waiting + after.waiting - before.waiting,
                    held_tasks: counts.held_tasks + after.held_tasks - before.held_tasks,
                };
            }
        }
    }

    /// Whether a queue, which comes first in `lineage`, takes this many more runs.
    pub fn check_entry(&self, lineage: &[&Queue], runs: u32, now: Time) -> Result<(), Refusal> {
        let objection = |queue: &Queue| match queue.max_waiting_runs {
            _ if queue.expires.is_some_and(|expiry| expiry.time(now) <= now) => Some("has expired".into()),
            _ if queue.draining => Some("is draining, and takes no new runs".into()),
            Some(most) if runs > 1 && self.counts(&queue.name).waiting + runs > most => {
                Some(format!("may have {most} runs waiting, and has no room for {runs} more"))
            }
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

    fn unhold(&mut self, queue: &QueuePath, user: &Option<Name>, entry: Entry) {
        let Some(lines) = self.held.get_mut(queue) else { return };
        if lines.get_mut(user).is_some_and(|line| line.runs.remove(&entry) && line.runs.is_empty()) {
            lines.remove(user);
        }
        if lines.is_empty() {
            self.held.remove(queue);
        }
    }
}

impl Core {
    /// The queue at or above this one that has all the running runs it may, and that number.
    pub(crate) fn full_gate(&self, queue: &QueuePath) -> Option<(&QueuePath, u32)> {
        let queues = queue.lineage().filter_map(|path| self.catalog.queues.get(&path));
        let mut limits = queues.filter_map(|queue| Some((&queue.name, queue.max_running_runs?)));
        limits.find(|(queue, most)| self.gate.counts(queue).active >= *most)
    }

    fn place_of(&self, run: &LiveRun) -> Place {
        let order = run.record.queue.lineage().find_map(|path| self.catalog.queues.get(&path)?.order);
        let priority = if order == Some(Order::Fifo) { 0 } else { run.plan.workflow.priority };
        ((order == Some(Order::Fair)).then(|| run.record.user.clone()), (Reverse(priority), run.record.id))
    }

    /// How many held runs of its queue come before this one.
    pub(crate) fn held_ahead_of(&self, run: &LiveRun) -> usize {
        let Some(lines) = self.gate.held.get(&run.record.queue) else { return 0 };
        let (user, entry @ (priority, _)) = run.held_at.clone().unwrap_or_else(|| self.place_of(run));
        let (first, own) = ((priority, RunId(0)), lines.get(&user));
        let (turn, rounds) =
            own.map_or((u64::MAX, 0), |line| (line.turn, line.runs.range(first..entry).count()));
        let ahead = |line: &Line| {
            let equals = line.runs.range(first..=(priority, RunId(u64::MAX)));
            line.runs.range(..first).count() + equals.take(rounds + usize::from(line.turn < turn)).count()
        };
        lines.values().map(ahead).sum()
    }

    pub(crate) fn check_entry(&self, queue: &QueuePath, runs: u32, now: Time) -> Result<(), Refusal> {
        self.catalog.queue(queue)?;
        let lineage: Vec<_> = queue.lineage().filter_map(|path| self.catalog.queues.get(&path)).collect();
        self.gate.check_entry(&lineage, runs, now)
    }

    /// A new or restored run asks for room at once, unless it has to wait its turn.
    pub(crate) fn take_in(&mut self, mut run: LiveRun) {
        let id = run.record.id;
        self.describe_clusters(&run.plan);
        self.guests.extend(run.plan.guest.as_ref().map(|pod| (pod.uid.clone(), id)));
        self.lines.join(&mut run);
        if run.plan.serving.is_some() {
            self.outside
                .services
                .all
                .entry(run.record.path())
                .and_modify(|service| _ = service.runs.insert(id));
        }
        run.begin(&mut self.outside);
        // Until it has passed the gate, it must not count against it.
        let waits_for_others = std::mem::replace(&mut run.is_in_line, true);
        self.gate.recount(&run.record.queue, Counts::default(), Counts::of(&run));
        self.runs.insert(id, run);
        if !waits_for_others {
            self.pass_gate(id);
        }
    }

    pub(crate) fn pass_gate(&mut self, id: RunId) {
        let (run, queue) = (&self.runs[&id], &self.runs[&id].record.queue);
        let must_wait = self.gate.held.contains_key(queue) || self.full_gate(queue).is_some();
        let place = (must_wait && run.record.state == State::Waiting && run.record.takes_a_place())
            .then(|| self.place_of(run));
        if let Some((user, entry)) = place.clone() {
            self.gate.turns += 1;
            let new = Line { turn: self.gate.turns, runs: BTreeSet::new() };
            self.gate.held.entry(queue.clone()).or_default().entry(user).or_insert(new).runs.insert(entry);
        }
        self.change(id, |run, _| (run.is_in_line, run.held_at) = (false, place));
        self.outside.errands.push_back(Errand::Advance(id));
    }

    /// For a run that has ended.
    pub(crate) fn let_out(&mut self, id: RunId) {
        let Some(run) = self.runs.remove(&id) else { return };
        self.outside.scheduler.close(id);
        self.lines.leave(&run);
        if run.plan.serving.is_some() {
            self.outside
                .services
                .all
                .entry(run.record.path())
                .and_modify(|service| _ = service.runs.remove(&id));
        }
        if let Some(pod) = run.plan.guest.as_deref() {
            self.guests.remove(&pod.uid);
            let refusal = || neap_model::Order::Refuse(pod.clone(), format!("its run, {id}, was cancelled"));
            self.outside.effects.orders.extend((run.last_serial == 0).then(refusal));
        }
        run.held_at.inspect(|(user, entry)| self.gate.unhold(&run.record.queue, user, *entry));
    }

    /// The oldest of the runs that have been let through, at or beneath a queue.
    pub(crate) fn slot_holders(&self, queue: &QueuePath) -> Vec<Holder> {
        let runs = self
            .runs
            .values()
            .filter(|run| !run.is_held() && run.plan.serving.is_none() && run.record.queue.is_within(queue));
        let holder = |run: &LiveRun| {
            let mut resources = Resources::default();
            run.attempts.values().for_each(|attempt| resources += &attempt.record.resources);
            Holder { run: run.record.id, queue: run.record.queue.clone(), resources }
        };
        runs.take(NAMED_HOLDERS).map(holder).collect()
    }

    /// Lets held runs through as far as the limits now allow, the longest waiting first.
    pub(crate) fn open_gates(&mut self) {
        while self.gate.may_open {
            let open = self.gate.held.iter().filter(|(queue, _)| self.full_gate(queue).is_none());
            let heads = open.filter_map(|(queue, lines)| {
                let heads =
                    lines.iter().filter_map(|(user, line)| Some((user, line.turn, *line.runs.first()?)));
                let (user, _, entry) = heads.min_by_key(|(_, turn, (priority, _))| (*priority, *turn))?;
                Some((queue.clone(), user.clone(), entry))
            });
            let next = heads.min_by_key(|(.., (_, run))| *run);
            self.gate.may_open = next.is_some();
            if let Some((queue, user, entry)) = next {
                self.gate.turns += 1;
                if let Some(line) = self.gate.held.get_mut(&queue).and_then(|lines| lines.get_mut(&user)) {
                    line.turn = self.gate.turns;
                }
                self.gate.unhold(&queue, &user, entry);
                self.change(entry.1, |run, _| run.held_at = None);
                self.outside.errands.push_back(Errand::Advance(entry.1));
            }
        }
    }
}
