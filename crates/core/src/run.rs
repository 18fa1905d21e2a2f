//! One run that has not ended: its steps, and its live attempts.
//!
//! The stored records are the truth; everything else here can be rebuilt from them (see `restore`).

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use neap_model::{Attempt, AttemptId, Ending, Input, Node, Order, Phase, Plan, Run, Start};
use neap_sched::Ticket;
use neap_spec::{Cause, Graph, Period, Resources, State, Task, Time};

use crate::{Outside, Timer, admission};

/// How often one task may be rerun after faults of the platform's, which spend no retries.
const PLATFORM_FAULTS: u32 = 5;

pub(crate) struct LiveRun {
    pub record: Run,
    pub plan: Arc<Plan>,
    pub graph: Graph,
    pub steps: Vec<LiveStep>,
    /// By serial.
    pub attempts: BTreeMap<u32, Attempt>,
    pub last_serial: u32,
    pub open_steps: usize,
    pub has_outputs: bool,
}

#[derive(Default)]
pub(crate) struct LiveStep {
    pub state: State,
    pub resources: Resources,
    /// Steps before it that have not succeeded yet.
    pub unmet: usize,
    /// Indexes that were never tried.
    pub untried: Range<u32>,
    /// Retries that wait for room.
    pub due: VecDeque<Try>,
    /// Retries that wait for their time, by index.
    pub backing_off: BTreeMap<u32, (Time, Try)>,
    pub live: u32,
    /// Tasks that have neither succeeded nor failed for good.
    pub unsettled: u32,
    pub has_failure: bool,
    /// The attempts that succeeded, by index, if the step has outputs.
    pub results: BTreeMap<u32, AttemptId>,
    pub inputs: Option<Arc<[Input]>>,
}

/// The next try at a task.
#[derive(Clone, Copy)]
pub(crate) struct Try {
    index: u32,
    number: u32,
    faults: u32,
}

impl Try {
    fn after(attempt: &Attempt, ending: &Ending) -> Self {
        let faults = attempt.faults + u32::from(ending.cause.is_some_and(Cause::is_platform_fault));
        Self { index: attempt.index, number: attempt.number + 1, faults }
    }
}

impl LiveRun {
    pub fn new(record: Run, plan: Arc<Plan>) -> Self {
        let graph = Graph::of(&plan.workflow);
        let step = |(position, step): (usize, &neap_spec::Step)| LiveStep {
            resources: admission::task_size(&step.task, &plan),
            unmet: graph.before(position).len(),
            untried: 0..step.task.count(),
            unsettled: step.task.count(),
            ..LiveStep::default()
        };
        let steps: Vec<_> = plan.workflow.steps.values().enumerate().map(step).collect();
        let has_outputs = plan.workflow.steps.values().any(|step| !step.task.outputs.is_empty());
        Self {
            record,
            plan,
            graph,
            has_outputs,
            open_steps: steps.len(),
            steps,
            attempts: BTreeMap::new(),
            last_serial: 0,
        }
    }

    pub fn task(&self, step: usize) -> &Task {
        &self.plan.workflow.step(step).1.task
    }

    pub fn begin(&mut self, outside: &mut Outside) {
        self.save(outside);
        self.ask_for_ready_steps(outside);
    }

    pub fn ask_for_ready_steps(&self, outside: &mut Outside) {
        for (position, step) in self.steps.iter().enumerate().filter(|(_, step)| step.unmet == 0) {
            self.ask(position, step.untried.len() as u32, outside);
        }
    }

    fn ask(&self, step: usize, tasks: u32, outside: &mut Outside) {
        if tasks > 0 && self.record.stop.is_none() {
            let ticket = Ticket { run: self.record.id, step };
            outside.scheduler.ask(&self.record.queue, ticket, self.steps[step].resources, tasks);
        }
    }

    /// Uses room that the scheduler granted to a step.
    pub fn admit(&mut self, position: usize, node: &Node, now: Time, outside: &mut Outside) {
        let step = &mut self.steps[position];
        let first = || step.untried.next().map(|index| Try { index, number: 1, faults: 0 });
        let Try { index, number, faults } =
            step.due.pop_front().or_else(first).expect("a grant answers an ask");
        step.live += 1;
        self.last_serial += 1;
        let attempt = Attempt {
            id: AttemptId { run: self.record.id, serial: self.last_serial },
            step: position,
            step_name: self.plan.workflow.step(position).0.clone(),
            index,
            number,
            faults,
            node: node.name.clone(),
            session: node.session,
            resources: step.resources,
            admitted_at: now,
            stop: None,
            phase: Phase::Admitted,
        };
        if step.state == State::Waiting {
            self.set_step_state(position, State::Running, outside);
        }
        if self.record.state == State::Waiting {
            (self.record.state, self.record.started_at) = (State::Running, Some(now));
            outside.timers.extend(self.run_deadline());
            self.save(outside);
        }
        outside.effects.orders.push(Order::Start(Box::new(self.launch(&attempt))));
        outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        self.attempts.insert(attempt.id.serial, attempt);
    }

    pub fn started(&mut self, serial: u32, start: Start, outside: &mut Outside) {
        let Some(attempt) = self.attempts.get_mut(&serial).filter(|attempt| attempt.phase == Phase::Admitted)
        else {
            return;
        };
        attempt.phase = Phase::Running(start);
        outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        outside.timers.extend(self.attempt_deadline(&self.attempts[&serial]));
    }

    pub fn ended(&mut self, serial: u32, mut ending: Ending, now: Time, outside: &mut Outside) {
        let Some(mut attempt) = self.attempts.remove(&serial) else { return };
        self.attempt_deadline(&attempt).inspect(|deadline| _ = outside.timers.remove(deadline));
        // Only now is the room free: a process that was told to stop may hold its memory for seconds.
        outside.scheduler.release(&self.record.queue, &attempt.node, attempt.resources);
        self.steps[attempt.step].live -= 1;

        ending.start = ending.start.or(attempt.start());
        if let (Some(Cause::Cancelled | Cause::Lost), Some(why)) = (ending.cause, attempt.stop) {
            ending.cause = Some(why);
        }
        let retry_at = self.retry_time(&attempt, &ending, now);
        attempt.phase = Phase::Ended { ending, retry_at };
        self.account_for(&attempt, outside);
        self.close_if_done(attempt.step, now, outside);
        outside.effects.changes.attempts.insert(attempt.id, attempt);
    }

    fn retry_time(&self, attempt: &Attempt, ending: &Ending, now: Time) -> Option<Time> {
        if ending.state() != State::Failed || self.record.stop.is_some() {
            return None;
        }
        if ending.cause.is_some_and(Cause::is_platform_fault) {
            // At once the first time; a fault that repeats is given time to be mended.
            let delay = Period::seconds(4u64.pow(attempt.faults) - 1);
            return (attempt.faults < PLATFORM_FAULTS).then_some(now + delay);
        }
        self.task(attempt.step).retry_delay(attempt.number - attempt.faults).map(|delay| now + delay)
    }

    /// Takes in the latest attempt at a task, which has ended.
    pub fn account_for(&mut self, attempt: &Attempt, outside: &mut Outside) {
        let Phase::Ended { ending, retry_at } = &attempt.phase else { return };
        let has_outputs = !self.task(attempt.step).outputs.is_empty();
        let step = &mut self.steps[attempt.step];
        match (ending.state(), retry_at) {
            (State::Succeeded, _) => {
                step.unsettled -= 1;
                step.results.extend(has_outputs.then_some((attempt.index, attempt.id)));
            }
            (State::Failed, None) => {
                step.unsettled -= 1;
                step.has_failure = true;
            }
            (State::Failed, Some(at)) if self.record.stop.is_none() => {
                step.backing_off.insert(attempt.index, (*at, Try::after(attempt, ending)));
                outside.timers.insert((
                    *at,
                    Timer::Retry { run: self.record.id, step: attempt.step, index: attempt.index },
                ));
            }
            _ => {}
        }
    }

    pub fn retry(&mut self, position: usize, index: u32, outside: &mut Outside) {
        if let Some((_, next)) = self.steps[position].backing_off.remove(&index) {
            self.steps[position].due.push_back(next);
            self.ask(position, 1, outside);
        }
    }

    pub fn stop_attempt(&mut self, serial: u32, why: Cause, outside: &mut Outside) {
        if let Some(attempt) = self.attempts.get_mut(&serial).filter(|attempt| attempt.stop.is_none()) {
            attempt.stop = Some(why);
            outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
            outside.effects.orders.push(Order::Stop(attempt.id));
        }
    }

    /// Stops the whole run. It ends when its last process has.
    pub fn stop(&mut self, why: Cause, now: Time, outside: &mut Outside) {
        if self.record.stop.is_some() {
            return;
        }
        self.record.stop = Some(why);
        self.save(outside);
        for serial in self.attempts.keys().copied().collect::<Vec<_>>() {
            self.stop_attempt(serial, why, outside);
        }
        let run = self.record.id;
        for position in 0..self.steps.len() {
            let step = &mut self.steps[position];
            outside.scheduler.withdraw(
                &self.record.queue,
                Ticket { run, step: position },
                step.resources,
                u32::MAX,
            );
            step.due.clear();
            for (index, (at, _)) in std::mem::take(&mut step.backing_off) {
                outside.timers.remove(&(at, Timer::Retry { run, step: position, index }));
            }
            self.close_if_done(position, now, outside);
        }
    }

    fn close_if_done(&mut self, position: usize, now: Time, outside: &mut Outside) {
        let step = &self.steps[position];
        let verdict = match () {
            _ if step.state.has_ended() || step.live > 0 => return,
            _ if step.unsettled > 0 && self.record.stop.is_none() => return,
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
            self.steps[position].inputs = None;
            self.open_steps -= 1;
            for &next in self.graph.after(position) {
                if verdict == State::Succeeded {
                    self.steps[next].unmet -= 1;
                    if self.steps[next].unmet == 0 {
                        self.ask(next, self.steps[next].untried.len() as u32, outside);
                    }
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
        self.record.ended_at = Some(now);
        self.run_deadline().inspect(|deadline| _ = outside.timers.remove(deadline));
        self.save(outside);
    }

    pub fn run_deadline(&self) -> Option<(Time, Timer)> {
        Some((self.record.started_at? + self.plan.workflow.timeout?, Timer::RunTimeout(self.record.id)))
    }

    pub fn attempt_deadline(&self, attempt: &Attempt) -> Option<(Time, Timer)> {
        Some((attempt.start()?.at + self.task(attempt.step).timeout?, Timer::AttemptTimeout(attempt.id)))
    }

    fn set_step_state(&mut self, position: usize, state: State, outside: &mut Outside) {
        self.steps[position].state = state;
        let name = self.plan.workflow.step(position).0.clone();
        outside.effects.changes.steps.insert((self.record.id, position), (name, state));
    }

    fn save(&self, outside: &mut Outside) {
        outside.effects.changes.runs.insert(self.record.id, self.record.clone());
    }
}
