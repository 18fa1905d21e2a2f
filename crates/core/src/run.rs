//! One run that has not ended: its steps, and its live attempts.
//!
//! The stored records are the truth; everything else here can be rebuilt from them (see `restore`).

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use neap_model::{Attempt, AttemptId, Booking, Input, KUBE_SCHEDULER, Plan, Run, StepRecord};
use neap_sched::{HoldId, Job, Part, Request, Role, Ticket};
use neap_spec::{Graph, Memory, Name, NodeRules, Period, Placement, Resources, State, Step, Task, Time};

use crate::attempt::{LiveAttempt, Try};
use crate::durations::{self, Durations};
use crate::gang::LiveGang;
use crate::sizes::{Size, Sizing};
use crate::spark::outside_node;
use crate::{Errand, Outside, Timer, sizes};

/// What a step of unknown length counts as, in finding the longest path.
const USUAL_STEP: Period = Period::seconds(60);

pub(crate) struct LiveRun {
    pub record: Run,
    pub plan: Arc<Plan>,
    pub graph: Graph,
    pub steps: Vec<LiveStep>,
    pub gangs: Vec<LiveGang>,
    /// By serial.
    pub attempts: BTreeMap<u32, LiveAttempt>,
    /// Those that have no process.
    pub vigils: BTreeMap<u32, Attempt>,
    pub serials: BTreeMap<HoldId, u32>,
    pub last_serial: u32,
    pub open_steps: usize,
    pub has_outputs: bool,
    /// Its queue has all the running runs that it may, so it asks for nothing yet.
    pub held_at: Option<crate::gate::Place>,
    /// When the latest of its attempts ended, which may be long before the server heard of it.
    pub last_end: Option<Time>,
    /// The same, leaving out the checks of a `wait`.
    pub last_work: Option<Time>,
    /// When it was last seen not to be waiting.
    pub busy_at: Time,
    /// Earlier runs of its schedule keep it back.
    pub is_in_line: bool,
    pub value_bytes: usize,
    /// How many runs have come of its steps, and of theirs.
    pub called_runs: u32,
    /// Of a service's.
    pub fleet: Option<Box<crate::instances::Fleet>>,
}

#[derive(Default)]
pub(crate) struct LiveStep {
    pub record: StepRecord,
    /// Of its tasks.
    pub count: u32,
    /// It has been decided that it runs.
    pub is_ready: bool,
    /// What its tasks get in place of `memory`, since one ran out of that.
    pub memory: Option<Memory>,
    pub resources: Resources,
    /// What its pods came to, if admission made them larger.
    pub enlarged: Option<Box<Resources>>,
    pub placement: Option<Arc<Placement>>,
    pub duration_key: u64,
    /// The longest path from its start to the run's end.
    pub remaining: Period,
    pub gang: Option<usize>,
    /// Steps before it that have not ended yet.
    pub unmet: usize,
    /// Indexes that were never tried, a gang's members aside.
    pub untried: Range<u32>,
    /// Retries that wait for room.
    pub due: VecDeque<Try>,
    /// Retries that wait for their time, by index.
    pub backing_off: BTreeMap<u32, (Time, Try)>,
    pub live: u32,
    /// Tasks that have neither succeeded nor failed for good.
    pub unsettled: u32,
    pub has_failure: bool,
    /// The first attempt that failed for good, if somebody is to be told.
    pub failure: Option<Box<Attempt>>,
    /// The highest number of an attempt whose retry was told of.
    pub told_retries: u32,
    /// Nothing more of it will start: the run is stopping, or its gang has failed.
    pub is_abandoned: bool,
    /// Its past durations are no longer trusted, so that it does not fill reserved room again and again.
    pub was_evicted: bool,
    /// The attempts that succeeded, by index, if the step has outputs.
    pub results: BTreeMap<u32, AttemptId>,
    /// Those of its tasks that have succeeded, by index, until it ends.
    pub own_values: BTreeMap<u32, BTreeMap<Name, String>>,
    pub value_bytes: usize,
    /// As later steps get them.
    pub values: BTreeMap<Name, String>,
    pub inputs: Option<Arc<[Input]>>,
    /// Its place in the lines of its locks.
    pub lock_turn: Option<u64>,
    /// Tasks that hold its locks, and wait for room.
    pub permitted: u32,
    /// When to look for stragglers.
    pub look_at: Option<Time>,
    /// The latest of its tasks to end was over at once.
    pub is_quick: bool,
    pub booking: Option<Booking>,
    pub companions: Option<Box<Companions>>,
}

/// What each task of a step holds beside its own room: its share of an outside cluster, or seats for its executors.
/// To the scheduler, those and the task are a gang, and their part is a step that comes after the run's own.
pub(crate) struct Companions {
    pub part: Part,
    pub are_seats: bool,
    /// The pieces of a grant that have come so far, each with whether it is the task's own.
    pub gathered: Vec<(bool, Name, HoldId)>,
}

impl Companions {
    fn new(part: Part, are_seats: bool) -> Box<Self> {
        Box::new(Self { part, are_seats, gathered: Vec::new() })
    }
}

fn only_at(node: Name) -> Option<Arc<Placement>> {
    let nodes = NodeRules { outside: Some(node), ..NodeRules::default() };
    Some(Placement { nodes, ..Placement::default() }.into())
}

impl LiveStep {
    /// What each of its tasks asks for.
    pub fn charge(&self) -> &Resources {
        self.enlarged.as_deref().unwrap_or(&self.resources)
    }

    /// Tasks that wait only for room, a gang's members aside.
    pub fn wanting(&self) -> u32 {
        (self.untried.len() + self.due.len()) as u32
    }

    /// Items that it has already stand, along with what has come of them.
    pub fn set_items(&mut self, items: Arc<[String]>) {
        if self.record.items.is_none() {
            self.count = items.len() as u32;
            (self.untried, self.unsettled, self.record.items) = (0..self.count, self.count, Some(items));
        }
    }

    /// Notes that a task has had an attempt. Those that it passes over are ones that were started again by hand.
    pub fn take_index(&mut self, index: u32) {
        self.due.extend((self.untried.start..index).map(Try::first));
        if index < self.untried.start
            && let Some(at) = self.due.iter().rposition(|next| next.index == index)
        {
            self.due.remove(at);
        }
        self.untried.start = self.untried.start.max(index + 1);
    }
}

impl LiveRun {
    pub fn new(record: Run, plan: Arc<Plan>, durations: &Durations) -> Self {
        let (workflow, graph) = (&plan.workflow, Graph::of(&plan.workflow));
        let keys: Vec<_> =
            (0..workflow.steps.len()).map(|position| durations::key(workflow, position)).collect();
        let paths = graph.longest_paths(|position| durations.estimate(keys[position]).unwrap_or(USUAL_STEP));
        let (steps, attempts, vigils, serials, last_serial, held_at) = Default::default();
        let (last_end, last_work, is_in_line, value_bytes, called_runs) = Default::default();
        let mut run = Self {
            gangs: workflow.gangs().into_iter().map(LiveGang::new).collect(),
            open_steps: keys.len(),
            has_outputs: workflow.steps.values().any(|step| !step.task.outputs.is_empty()),
            busy_at: record.created_at,
            record,
            plan,
            graph,
            steps,
            attempts,
            vigils,
            serials,
            last_serial,
            held_at,
            last_end,
            last_work,
            is_in_line,
            value_bytes,
            called_runs,
            fleet: None,
        };
        run.steps = (0..keys.len())
            .map(|position| run.fresh_step(position, keys[position], paths[position]))
            .collect();
        for (number, gang) in run.gangs.iter().enumerate() {
            gang.steps.iter().for_each(|position| run.steps[*position].gang = Some(number));
        }
        run
    }

    pub fn fresh_step(&self, position: usize, duration_key: u64, remaining: Period) -> LiveStep {
        let (task, sizing) = (self.task(position), Sizing::of(&self.plan));
        let Size { here, outside, crew } = sizes::size(task, sizing).unwrap_or_default();
        let placement = if self.plan.runs_in_pods
            && (task.has_claims()
                || self.plan.serving.as_ref().is_some_and(|serving| serving.volume().is_some()))
        {
            only_at(Name::like(KUBE_SCHEDULER))
        } else {
            task.placement.clone()
        };
        let part = |count, resources, placement| Part {
            step: self.plan.workflow.steps.len() + position,
            count,
            resources,
            placement,
        };
        let cluster = task.spark.as_ref().and_then(|spark| sizing.cluster(spark));
        let far =
            outside.map(|share| Companions::new(part(1, share, only_at(outside_node(cluster).name)), false));
        let seats = crew.map(|crew| Companions::new(part(crew.least, crew.each, placement.clone()), true));
        LiveStep {
            count: task.count(),
            resources: here,
            companions: far.or(seats),
            placement,
            duration_key,
            remaining,
            unmet: self.graph.before(position).len(),
            // A service's instances are started by name, and its step ends only when it is stopped.
            untried: if self.plan.serving.is_some() { 0..0 } else { task.gang_members()..task.count() },
            unsettled: task.count(),
            is_abandoned: self.is_stopped(position),
            ..LiveStep::default()
        }
    }

    pub fn step(&self, position: usize) -> &Step {
        self.plan.workflow.step(position).1
    }

    pub fn task(&self, position: usize) -> &Task {
        &self.step(position).task
    }

    /// With `memory` in place of its own, if that is given.
    pub fn task_with(&self, position: usize, memory: Option<Memory>) -> Cow<'_, Task> {
        let task = self.task(position);
        memory.map_or(Cow::Borrowed(task), |_| Cow::Owned(Task { memory, ..task.clone() }))
    }

    pub fn size_with(&self, position: usize, memory: Option<Memory>) -> Resources {
        sizes::size(&self.task_with(position, memory), Sizing::of(&self.plan)).unwrap_or_default().here
    }

    /// Must follow each change to a step's `memory`.
    pub fn resize(&mut self, position: usize) {
        if let memory @ Some(_) = self.steps[position].memory {
            (self.steps[position].resources, self.steps[position].enlarged) =
                (self.size_with(position, memory), None);
        }
    }

    /// By its queue's limit on runs, or by its own schedule's.
    pub fn is_held(&self) -> bool {
        self.held_at.is_some() || self.is_in_line
    }

    pub fn job(&self) -> Job {
        Job {
            queue: self.record.queue.clone(),
            user: self.record.user.clone(),
            priority: self.plan.workflow.priority,
        }
    }

    /// Tells the scheduler of it, and of what it holds already.
    pub fn begin(&mut self, outside: &mut Outside) {
        outside.scheduler.open(self.record.id, &self.job());
        outside.scheduler.join_family(self.record.id, self.record.family());
        if self.record.state == State::Running {
            outside.scheduler.mark_started(self.record.id);
        }
        outside.timers.extend(self.run_timers());
    }

    /// Of the step's tasks that start one by one.
    pub fn ticket(&self, position: usize) -> Ticket {
        let role = match &self.steps[position] {
            LiveStep { gang: Some(gang), .. } => Role::Elastic { gang: self.gangs[*gang].steps[0] },
            LiveStep { companions: Some(_), .. } => Role::Gang,
            _ => Role::Single,
        };
        Ticket { run: self.record.id, step: position, role }
    }

    pub fn part(&self, position: usize, count: u32) -> Part {
        Part {
            step: position,
            count,
            resources: self.steps[position].charge().clone(),
            placement: self.steps[position].placement.clone(),
        }
    }

    pub fn estimate(&self, position: usize, durations: &Durations) -> Option<Period> {
        let step = &self.steps[position];
        durations
            .estimate(step.duration_key)
            .filter(|_| !step.was_evicted && self.plan.serving.is_none())
            .into_iter()
            .chain(self.task(position).timeout)
            .min()
    }

    pub fn request(&self, position: usize, tasks: u32, durations: &Durations) -> Request {
        let LiveStep { companions, remaining, .. } = &self.steps[position];
        let parts = companions.as_ref().map_or_else(
            || vec![self.part(position, tasks)],
            |companions| vec![self.part(position, 1), companions.part.clone()],
        );
        let remaining = *remaining;
        Request {
            ticket: self.ticket(position),
            parts,
            estimate: self.estimate(position, durations),
            remaining,
        }
    }

    /// Has some more of a step's tasks start as soon as they can, if it is time for them.
    pub fn ask(&mut self, position: usize, tasks: u32, outside: &mut Outside) {
        let step = &self.steps[position];
        let follows_gang = step.gang.is_none_or(|gang| self.gangs[gang].allows_elastic());
        match self.task(position).locks.is_empty() {
            _ if tasks == 0 || !step.is_ready || !follows_gang || step.is_abandoned => {}
            true => self.ask_for_room(position, tasks, outside),
            false => self.wait_for_locks(position, outside),
        }
    }

    pub fn ask_for_room(&self, position: usize, tasks: u32, outside: &mut Outside) {
        if self.task(position).is_passive() {
            return outside.errands.push_back(Errand::AdmitVigils {
                run: self.record.id,
                step: position,
                tasks,
            });
        }
        // A request for a gang is for one grant.
        for _ in 0..if self.steps[position].companions.is_some() { tasks } else { 1 } {
            outside.scheduler.ask(self.request(position, tasks, &outside.durations));
        }
    }

    /// For a step whose tasks have become larger.
    pub fn ask_afresh(&mut self, position: usize, outside: &mut Outside) {
        outside.scheduler.withdraw(self.ticket(position));
        self.give_up_locks(position, outside);
        self.ask(position, self.steps[position].wanting(), outside);
    }

    pub fn retry(&mut self, position: usize, index: u32, outside: &mut Outside) {
        if let Some((_, next)) = self.steps[position].backing_off.remove(&index) {
            self.steps[position].due.push_back(next);
            self.ask(position, 1, outside);
        }
    }

    pub fn abandon(&mut self, position: usize, outside: &mut Outside) {
        outside.scheduler.withdraw(self.ticket(position));
        self.set_booking(position, None, outside);
        self.give_up_locks(position, outside);
        self.look_at(position, None, outside);
        self.release_rooms(|_, _, _| true, outside);
        let step = &mut self.steps[position];
        step.is_abandoned = true;
        for (index, (at, _)) in std::mem::take(&mut step.backing_off) {
            outside.timers.remove(&(at, Timer::Retry { run: self.record.id, step: position, index }));
        }
    }

    pub fn run_timers(&self) -> impl Iterator<Item = (Time, Timer)> + use<> {
        let deadline =
            self.record.started_at.zip(self.plan.workflow.timeout).map(|(start, timeout)| start + timeout);
        deadline.map(|at| (at, Timer::RunTimeout(self.record.id))).into_iter().chain(self.reminders())
    }

    /// Comes with each new attempt.
    pub fn mark_started(&mut self, position: usize, now: Time, outside: &mut Outside) {
        if self.steps[position].record.state == State::Waiting {
            self.steps[position].record.state = State::Running;
            self.save_step(position, outside);
        }
        if self.record.state == State::Waiting {
            (self.record.state, self.record.started_at) = (State::Running, Some(now));
            outside.timers.extend(self.run_timers());
            self.save(outside);
        }
    }

    pub fn save_step(&self, position: usize, outside: &mut Outside) {
        let (name, record) =
            (self.plan.workflow.step(position).0.clone(), self.steps[position].record.clone());
        outside.effects.changes.steps.insert((self.record.id, position), (name, record));
    }

    pub fn save(&self, outside: &mut Outside) {
        outside.effects.changes.runs.insert(self.record.id, self.record.clone());
    }
}
