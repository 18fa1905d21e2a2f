//! An attempt's life: admitted, started, perhaps told to stop, ended, and perhaps tried again.

use neap_model::{Attempt, AttemptId, Ending, Node, Order, Phase, Session, Start, Stop};
use neap_sched::{HoldId, Outcome, Role};
use neap_spec::{Cause, Name, Period, State, Time};

use crate::booking::QUICK;
use crate::run::LiveRun;
use crate::{Outside, Timer};

/// How often one task may be rerun after faults of the platform's, and after evictions. Neither spends its retries.
const PLATFORM_FAULTS: u32 = 5;
const EVICTIONS: u32 = 100;

pub(crate) struct LiveAttempt {
    pub record: Attempt,
    pub holds: Holds,
}

/// On its node, and in an outside cluster.
#[derive(Clone, Copy)]
pub(crate) struct Holds {
    pub here: HoldId,
    pub far: Option<HoldId>,
}

impl Holds {
    fn all(self) -> impl Iterator<Item = HoldId> {
        [self.here].into_iter().chain(self.far)
    }
}

/// The next try at a task.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Try {
    pub index: u32,
    pub number: u32,
    pub faults: u32,
    pub evictions: u32,
}

impl Try {
    pub fn first(index: u32) -> Self {
        Self { index, number: 1, faults: 0, evictions: 0 }
    }

    /// After an attempt that has ended.
    pub fn after(attempt: &Attempt) -> Self {
        let cause = attempt.ending().and_then(|ending| ending.cause);
        Self {
            index: attempt.index,
            number: attempt.number + 1,
            faults: attempt.faults + u32::from(cause.is_some_and(Cause::is_platform_fault)),
            evictions: attempt.evictions + u32::from(matches!(cause, Some(Cause::Preempted | Cause::Gang))),
        }
    }
}

/// What an ending says about the node.
fn outcome(ending: &Ending) -> Outcome {
    match ending.cause {
        _ if ending.state() == State::Succeeded => Outcome::Succeeded,
        None | Some(Cause::Signal | Cause::Start | Cause::Disk | Cause::Lost) => Outcome::Failed,
        Some(
            Cause::Oom | Cause::Timeout | Cause::Cancelled | Cause::Outputs | Cause::Preempted | Cause::Gang,
        ) => Outcome::Stopped,
    }
}

impl LiveRun {
    /// One that is only just admitted, and has no devices.
    pub fn attempt(
        &self,
        position: usize,
        serial: u32,
        next: Try,
        (node, session): (Name, Session),
        now: Time,
    ) -> Attempt {
        let Try { index, number, faults, evictions } = next;
        Attempt {
            id: AttemptId { run: self.record.id, serial },
            step: position,
            step_name: self.plan.workflow.step(position).0.clone(),
            index,
            number,
            faults,
            evictions,
            node,
            session,
            resources: self.steps[position].resources.clone(),
            devices: Default::default(),
            admitted_at: now,
            stop: None,
            phase: Phase::Admitted,
        }
    }

    /// The node and the holds of a grant, once all of it has come.
    pub fn gather(&mut self, position: usize, node: Name, hold: HoldId) -> Option<(Name, Holds)> {
        let Some(far) = &mut self.steps[position].far else {
            return Some((node, Holds { here: hold, far: None }));
        };
        let Some((first_node, first)) = far.half.take() else {
            far.half = Some((node, hold));
            return None;
        };
        Some(match node == far.node {
            true => (first_node, Holds { here: first, far: Some(hold) }),
            false => (node, Holds { here: hold, far: Some(first) }),
        })
    }

    /// Uses room that the scheduler granted to a step.
    pub fn admit(
        &mut self,
        position: usize,
        role: Role,
        node: &Node,
        holds: Holds,
        now: Time,
        outside: &mut Outside,
    ) {
        let is_member = role == Role::Gang && holds.far.is_none();
        let next = if is_member {
            self.next_member(position)
        } else {
            let step = &mut self.steps[position];
            step.due
                .pop_front()
                .or_else(|| step.untried.next().map(Try::first))
                .expect("a grant answers an ask")
        };
        let serial = self.booked_serial(position, next).unwrap_or(self.last_serial + 1);
        self.last_serial = self.last_serial.max(serial);
        let step = &mut self.steps[position];
        step.live += 1;
        let devices = outside.devices.choose(node, &step.resources);
        let attempt = Attempt {
            devices,
            ..self.attempt(position, serial, next, (node.spec.name.clone(), node.session), now)
        };
        if self.steps[position].state == State::Waiting {
            self.set_step_state(position, State::Running, outside);
        }
        if self.record.state == State::Waiting {
            (self.record.state, self.record.started_at) = (State::Running, Some(now));
            outside.timers.extend(self.run_deadline());
            self.save(outside);
        }
        let orders = if self.is_booked(&attempt, outside) {
            &mut outside.booked_starts
        } else {
            &mut outside.effects.orders
        };
        orders.push(Order::Start(Box::new(self.launch(&attempt))));
        outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        self.track(attempt, holds, outside);
        self.renew_booking(serial, outside);
        if is_member {
            self.member_admitted(position, outside);
        }
    }

    pub fn track(&mut self, record: Attempt, holds: Holds, outside: &mut Outside) {
        outside.devices.mark(&record, true);
        outside.timers.extend(self.attempt_deadline(&record));
        self.serials.extend(holds.all().map(|hold| (hold, record.id.serial)));
        self.attempts.insert(record.id.serial, LiveAttempt { record, holds });
    }

    /// Only now is the room free: a process that was told to stop may hold its memory for seconds.
    pub fn untrack(
        &mut self,
        serial: u32,
        outcome: Outcome,
        now: Time,
        outside: &mut Outside,
    ) -> Option<Attempt> {
        let LiveAttempt { record, holds } = self.attempts.remove(&serial)?;
        self.attempt_deadline(&record).inspect(|deadline| _ = outside.timers.remove(deadline));
        outside.scheduler.release(holds.here, outcome, now);
        holds.far.inspect(|hold| outside.scheduler.release(*hold, Outcome::Stopped, now));
        outside.devices.mark(&record, false);
        holds.all().for_each(|hold| _ = self.serials.remove(&hold));
        self.steps[record.step].live -= 1;
        Some(record)
    }

    pub fn started(&mut self, serial: u32, start: Start, outside: &mut Outside) {
        let attempt = self.attempts.get_mut(&serial).map(|attempt| &mut attempt.record);
        let Some(attempt) = attempt.filter(|attempt| attempt.phase == Phase::Admitted) else { return };
        attempt.phase = Phase::Running(start);
        outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        outside.timers.extend(self.attempt_deadline(&self.attempts[&serial].record));
    }

    /// `grace` can only shorten the task's own.
    pub fn stop_attempt(
        &mut self,
        serial: u32,
        cause: Cause,
        message: Option<String>,
        grace: Option<Period>,
        outside: &mut Outside,
    ) {
        let Some(LiveAttempt { record, holds }) = self.attempts.get_mut(&serial) else { return };
        let own = self.plan.workflow.step(record.step).1.task.grace();
        let grace = grace.map_or(own, |grace| grace.min(own));
        // The first reason stands, but a later order may hurry it.
        if record.stop.as_ref().is_some_and(|earlier| earlier.grace <= grace) {
            return;
        }
        record.stop = Some(Stop { grace, ..record.stop.take().unwrap_or(Stop { cause, message, grace }) });
        holds.all().for_each(|hold| outside.scheduler.mark_leaving(hold));
        outside.effects.changes.attempts.insert(record.id, record.clone());
        outside.effects.orders.push(Order::Stop(record.id, grace));
    }

    pub fn ended(&mut self, serial: u32, mut ending: Ending, now: Time, outside: &mut Outside) {
        let stop = self.attempts.get(&serial).and_then(|attempt| attempt.record.stop.as_ref());
        if let (Some(Cause::Cancelled | Cause::Lost), Some(stop)) = (ending.cause, stop) {
            (ending.cause, ending.message) = (Some(stop.cause), stop.message.clone());
        }
        let Some(mut attempt) = self.untrack(serial, outcome(&ending), now, outside) else { return };
        ending.start = ending.start.or(attempt.start());
        self.steps[attempt.step].is_quick = ending.start.is_some() && now < attempt.admitted_at + QUICK;
        self.last_end = self.last_end.max(Some(ending.at));
        if let Some(start) = ending.start.filter(|_| ending.state() == State::Succeeded) {
            outside.durations.record(
                self.steps[attempt.step].duration_key,
                ending.at.since(start.at),
                &mut outside.effects.changes,
            );
            outside
                .scheduler
                .set_estimate(self.ticket(attempt.step), self.estimate(attempt.step, &outside.durations));
        }

        let retry_at = self.retry_time(&attempt, &ending, now);
        attempt.phase = Phase::Ended { ending, retry_at };
        self.account_for(&attempt, outside);
        match self.steps[attempt.step].gang {
            Some(gang) => self.gangs[gang]
                .steps
                .clone()
                .into_iter()
                .for_each(|step| self.close_if_done(step, now, outside)),
            None => self.close_if_done(attempt.step, now, outside),
        }
        outside.effects.changes.attempts.insert(attempt.id, attempt);
    }

    fn retry_time(&self, attempt: &Attempt, ending: &Ending, now: Time) -> Option<Time> {
        if ending.state() == State::Succeeded || self.steps[attempt.step].is_abandoned {
            return None;
        }
        // What the first member to fail is given holds for the whole gang.
        if let Some(failure) = self.gang_of(attempt).and_then(|gang| self.gangs[gang].failure) {
            return failure.retry_at;
        }
        match ending.cause {
            Some(Cause::Cancelled) => None,
            Some(Cause::Gang) => Some(now),
            Some(Cause::Preempted) => (attempt.evictions < EVICTIONS).then_some(now),
            // At once the first time; a fault that repeats is given time to be mended.
            Some(cause) if cause.is_platform_fault() => (attempt.faults < PLATFORM_FAULTS)
                .then(|| now + Period::seconds(4u64.pow(attempt.faults) - 1)),
            _ => self
                .task(attempt.step)
                .retry_delay(attempt.number - attempt.faults - attempt.evictions)
                .map(|delay| now + delay),
        }
    }

    /// Takes in the latest attempt at a task, which has ended.
    pub fn account_for(&mut self, attempt: &Attempt, outside: &mut Outside) {
        let Phase::Ended { ending, retry_at } = &attempt.phase else { return };
        self.steps[attempt.step].was_evicted |= ending.cause == Some(Cause::Preempted);
        if let Some(gang) = self.gang_of(attempt) {
            return self.member_ended(gang, attempt, *retry_at, outside);
        }
        let step = &mut self.steps[attempt.step];
        match (ending.state(), retry_at) {
            (State::Succeeded, _) => self.settle_as_done(attempt.step, attempt.index, attempt.id),
            (State::Failed, None) => (step.unsettled, step.has_failure) = (step.unsettled - 1, true),
            (_, Some(at)) if !step.is_abandoned => {
                step.backing_off.insert(attempt.index, (*at, Try::after(attempt)));
                outside.timers.insert((
                    *at,
                    Timer::Retry { run: self.record.id, step: attempt.step, index: attempt.index },
                ));
            }
            _ => {}
        }
    }

    pub fn settle_as_done(&mut self, position: usize, index: u32, attempt: AttemptId) {
        let has_outputs = !self.task(position).outputs.is_empty();
        self.steps[position].unsettled -= 1;
        self.steps[position].results.extend(has_outputs.then_some((index, attempt)));
    }

    fn attempt_deadline(&self, attempt: &Attempt) -> Option<(Time, Timer)> {
        Some((attempt.start()?.at + self.task(attempt.step).timeout?, Timer::AttemptTimeout(attempt.id)))
    }
}
