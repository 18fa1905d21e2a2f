//! One run that has not ended: its steps, and its live attempts.
//!
//! The stored records are the truth; everything else here can be rebuilt from them (see `restore`).

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use neap_model::{AttemptId, Booking, Input, KUBE_SCHEDULER, Plan, Run};
use neap_sched::{HoldId, Job, Part, Request, Role, Ticket};
use neap_spec::{Cause, Graph, Name, NodeRules, Period, Placement, Resources, State, Task, Time};

use crate::attempt::{LiveAttempt, Try};
use crate::durations::{self, Durations};
use crate::gang::LiveGang;
use crate::sizes::{Size, Sizing};
use crate::spark::outside_node;
use crate::{Outside, Timer, sizes};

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
    pub serials: BTreeMap<HoldId, u32>,
    pub last_serial: u32,
    pub open_steps: usize,
    pub has_outputs: bool,
    /// Its queue has all the running runs that it may, so it asks for nothing yet.
    pub held_at: Option<crate::gate::Place>,
    /// When the latest of its attempts ended, which may be long before the server heard of it.
    pub last_end: Option<Time>,
}

#[derive(Default)]
pub(crate) struct LiveStep {
    pub state: State,
    pub resources: Resources,
    /// What its pods came to, if admission made them larger.
    pub enlarged: Option<Box<Resources>>,
    pub placement: Option<Arc<Placement>>,
    pub duration_key: u64,
    /// The longest path from its start to the run's end.
    pub remaining: Period,
    pub gang: Option<usize>,
    /// Steps before it that have not succeeded yet.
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
    /// Nothing more of it will start: the run is stopping, or its gang has failed.
    pub is_abandoned: bool,
    /// Its past durations are no longer trusted, so that it does not fill reserved room again and again.
    pub was_evicted: bool,
    /// The attempts that succeeded, by index, if the step has outputs.
    pub results: BTreeMap<u32, AttemptId>,
    pub inputs: Option<Arc<[Input]>>,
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
}

impl LiveRun {
    pub fn new(record: Run, plan: Arc<Plan>, durations: &Durations) -> Self {
        let (workflow, graph) = (&plan.workflow, Graph::of(&plan.workflow));
        let keys: Vec<_> =
            (0..workflow.steps.len()).map(|position| durations::key(workflow, position)).collect();
        let paths = graph.longest_paths(|position| durations.estimate(keys[position]).unwrap_or(USUAL_STEP));
        let sizing = Sizing::of(&plan);
        let step = |(position, step): (usize, &neap_spec::Step)| {
            let Size { here, outside, crew } = sizes::size(&step.task, sizing).unwrap_or_default();
            let placement = match plan.runs_in_pods && step.task.has_claims() {
                true => only_at(Name::like(KUBE_SCHEDULER)),
                false => step.task.placement.clone(),
            };
            let part = |count, resources, placement| Part {
                step: workflow.steps.len() + position,
                count,
                resources,
                placement,
            };
            let cluster = step.task.spark.as_ref().and_then(|spark| sizing.cluster(spark));
            let far = outside
                .map(|share| Companions::new(part(1, share, only_at(outside_node(cluster).name)), false));
            let seats =
                crew.map(|crew| Companions::new(part(crew.least, crew.each, placement.clone()), true));
            LiveStep {
                resources: here,
                companions: far.or(seats),
                placement,
                duration_key: keys[position],
                remaining: paths[position],
                unmet: graph.before(position).len(),
                untried: step.task.gang_members()..step.task.count(),
                unsettled: step.task.count(),
                is_abandoned: record.stop.is_some(),
                ..LiveStep::default()
            }
        };
        let mut steps: Vec<_> = workflow.steps.values().enumerate().map(step).collect();
        let gangs: Vec<_> = workflow.gangs().into_iter().map(LiveGang::new).collect();
        for (number, gang) in gangs.iter().enumerate() {
            gang.steps.iter().for_each(|position| steps[*position].gang = Some(number));
        }
        let has_outputs = workflow.steps.values().any(|step| !step.task.outputs.is_empty());
        let (attempts, serials, open_steps) = (BTreeMap::new(), BTreeMap::new(), steps.len());
        Self {
            record,
            plan,
            graph,
            steps,
            gangs,
            attempts,
            serials,
            last_serial: 0,
            open_steps,
            has_outputs,
            held_at: None,
            last_end: None,
        }
    }

    pub fn task(&self, step: usize) -> &Task {
        &self.plan.workflow.step(step).1.task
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
        if self.record.state == State::Running {
            outside.scheduler.mark_started(self.record.id);
        }
        self.ask_for_ready_steps(outside);
    }

    pub fn ask_for_ready_steps(&mut self, outside: &mut Outside) {
        (0..self.steps.len())
            .for_each(|position| self.ask(position, self.steps[position].wanting(), outside));
        (0..self.gangs.len()).for_each(|gang| self.ask_for_gang(gang, outside));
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
            .filter(|_| !step.was_evicted)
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

    /// Asks for room for some more of a step's tasks, if it is time for them.
    pub fn ask(&self, position: usize, tasks: u32, outside: &mut Outside) {
        let step = &self.steps[position];
        let follows_gang = step.gang.is_none_or(|gang| self.gangs[gang].allows_elastic());
        if tasks > 0 && step.unmet == 0 && follows_gang && !step.is_abandoned && self.held_at.is_none() {
            // A request for a gang is for one grant.
            for _ in 0..if step.companions.is_some() { tasks } else { 1 } {
                outside.scheduler.ask(self.request(position, tasks, &outside.durations));
            }
        }
    }

    pub fn retry(&mut self, position: usize, index: u32, outside: &mut Outside) {
        if let Some((_, next)) = self.steps[position].backing_off.remove(&index) {
            self.steps[position].due.push_back(next);
            self.ask(position, 1, outside);
        }
    }

    /// Stops the whole run. It ends when its last process has.
    pub fn stop(&mut self, why: Cause, now: Time, outside: &mut Outside) {
        if self.record.stop.is_some() {
            return;
        }
        (self.record.stop, self.last_end) = (Some(why), Some(now));
        self.save(outside);
        for serial in self.attempts.keys().copied().collect::<Vec<_>>() {
            self.stop_attempt(serial, why, None, None, outside);
        }
        (0..self.gangs.len()).for_each(|gang| self.withdraw_gang(gang, outside));
        (0..self.steps.len()).for_each(|position| self.abandon(position, outside));
        (0..self.steps.len()).for_each(|position| self.close_if_done(position, now, outside));
    }

    pub fn abandon(&mut self, position: usize, outside: &mut Outside) {
        outside.scheduler.withdraw(self.ticket(position));
        self.set_booking(position, None, outside);
        let step = &mut self.steps[position];
        step.is_abandoned = true;
        for (index, (at, _)) in std::mem::take(&mut step.backing_off) {
            outside.timers.remove(&(at, Timer::Retry { run: self.record.id, step: position, index }));
        }
    }

    pub fn close_if_done(&mut self, position: usize, now: Time, outside: &mut Outside) {
        let step = &self.steps[position];
        let awaits_gang = step.gang.is_some_and(|gang| self.gangs[gang].live > 0);
        let verdict = match () {
            _ if step.state.has_ended() || step.live > 0 || awaits_gang => return,
            _ if step.unsettled > 0 && !step.is_abandoned => return,
            _ if step.has_failure => State::Failed,
            _ if step.unsettled > 0 => State::Cancelled,
            _ => State::Succeeded,
        };
        let mut closing = vec![(position, verdict)];
        while let Some((position, verdict)) = closing.pop() {
            if self.steps[position].state.has_ended() {
                continue;
            }
            self.set_step_state(position, verdict, outside);
            self.set_booking(position, None, outside);
            self.steps[position].inputs = None;
            self.open_steps -= 1;
            for next in self.graph.after(position).to_vec() {
                if verdict == State::Succeeded {
                    self.steps[next].unmet -= 1;
                    self.ask(next, self.steps[next].wanting(), outside);
                    self.steps[next].gang.inspect(|gang| self.ask_for_gang(*gang, outside));
                } else if self.record.stop.is_none() {
                    closing.push((next, State::Skipped));
                }
            }
        }
        if self.open_steps == 0 {
            self.finish(now, outside);
        }
    }

    fn finish(&mut self, now: Time, outside: &mut Outside) {
        self.record.state = match self.record.stop {
            _ if self.steps.iter().all(|step| step.state == State::Succeeded) => State::Succeeded,
            Some(Cause::Cancelled) => State::Cancelled,
            _ => State::Failed,
        };
        self.record.ended_at = self.last_end.or(Some(now));
        self.run_deadline().inspect(|deadline| _ = outside.timers.remove(deadline));
        self.save(outside);
    }

    pub fn run_deadline(&self) -> Option<(Time, Timer)> {
        Some((self.record.started_at? + self.plan.workflow.timeout?, Timer::RunTimeout(self.record.id)))
    }

    pub fn set_step_state(&mut self, position: usize, state: State, outside: &mut Outside) {
        self.steps[position].state = state;
        let name = self.plan.workflow.step(position).0.clone();
        outside.effects.changes.steps.insert((self.record.id, position), (name, state));
    }

    pub fn save(&self, outside: &mut Outside) {
        outside.effects.changes.runs.insert(self.record.id, self.record.clone());
    }
}
