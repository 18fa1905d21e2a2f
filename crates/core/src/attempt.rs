//! An attempt's life: admitted, started, perhaps told to stop, ended, and perhaps tried again.

use neap_model::{Attempt, AttemptId, Ending, Order, Phase, Session, Start, Stop};
use neap_sched::{HoldId, Outcome, Role};
use neap_spec::{Cause, Name, Period, State, Time};

use crate::booking::QUICK;
use crate::cluster::Cluster;
use crate::crew::Crew;
use crate::run::LiveRun;
use crate::{Outside, Timer};

/// How often one task may be rerun after faults of the platform's, and after evictions. Neither spends its retries.
const PLATFORM_FAULTS: u32 = 5;
const EVICTIONS: u32 = 100;

pub(crate) struct LiveAttempt {
    pub record: Attempt,
    pub holds: Holds,
    /// Of a driver on Kubernetes, until it is told to stop.
    pub crew: Option<Box<Crew>>,
}

/// All that one task was granted.
pub(crate) struct Grant {
    position: usize,
    node: Name,
    hold: HoldId,
    companions: Vec<(Name, HoldId)>,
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
            resources: self.steps[position].charge().clone(),
            devices: Default::default(),
            admitted_at: now,
            stop: None,
            phase: Phase::Admitted,
            pod: self.plan.guest.clone(),
            executor: None,
            seats: Vec::new(),
        }
    }

    /// A grant, once all of it has come. `step` is that of one of its parts.
    pub fn gather(&mut self, step: usize, node: Name, hold: HoldId) -> Option<Grant> {
        let position = step % self.steps.len();
        let Some(companions) = &mut self.steps[position].companions else {
            return Some(Grant { position, node, hold, companions: Vec::new() });
        };
        companions.gathered.push((step == position, node, hold));
        if companions.gathered.len() <= companions.part.count as usize {
            return None;
        }
        companions.gathered.sort_by_key(|(is_own, ..)| *is_own);
        let mut companions: Vec<_> =
            companions.gathered.drain(..).map(|(_, node, hold)| (node, hold)).collect();
        companions.pop().map(|(node, hold)| Grant { position, node, hold, companions })
    }

    /// Uses room that the scheduler granted to a step.
    pub fn admit(&mut self, role: Role, grant: Grant, cluster: &Cluster, now: Time, outside: &mut Outside) {
        let Grant { position, node, hold, companions } = grant;
        let is_member = role == Role::Gang && companions.is_empty();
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
        let devices = outside.devices.choose(cluster.nodes.get(&node), &step.resources);
        let attempt = Attempt {
            devices,
            ..self.attempt(position, serial, next, (node.clone(), cluster.session(&node)), now)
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
        let id = attempt.id;
        self.track_with(attempt, hold, companions, outside);
        outside.effects.changes.attempts.insert(id, self.attempts[&serial].record.clone());
        self.renew_booking(serial, outside);
        if is_member {
            self.member_admitted(position, outside);
        }
    }

    pub fn track_with(
        &mut self,
        record: Attempt,
        here: HoldId,
        companions: Vec<(Name, HoldId)>,
        outside: &mut Outside,
    ) {
        let (serial, has_seats) = (record.id.serial, self.seat(record.step).is_some());
        let has_crew = has_seats && record.executor.is_none() && record.stop.is_none();
        let far = companions.first().filter(|_| !has_seats).map(|(_, hold)| *hold);
        self.track(record, Holds { here, far }, outside);
        if has_crew {
            self.hire(serial, companions);
        }
    }

    pub fn track(&mut self, record: Attempt, holds: Holds, outside: &mut Outside) {
        outside.devices.mark(&record, true);
        outside.timers.extend(self.attempt_deadline(&record));
        self.serials.extend(holds.all().map(|hold| (hold, record.id.serial)));
        self.attempts.insert(record.id.serial, LiveAttempt { record, holds, crew: None });
    }

    /// Only now is the room free: a process that was told to stop may hold its memory for seconds.
    /// With no `outcome`, the caller keeps the hold.
    pub fn untrack(
        &mut self,
        serial: u32,
        outcome: Option<Outcome>,
        now: Time,
        outside: &mut Outside,
    ) -> Option<Attempt> {
        let LiveAttempt { record, holds, .. } = self.attempts.remove(&serial)?;
        self.attempt_deadline(&record).inspect(|deadline| _ = outside.timers.remove(deadline));
        outcome.inspect(|outcome| outside.scheduler.release(holds.here, *outcome, now));
        holds.far.inspect(|hold| outside.scheduler.release(*hold, Outcome::Stopped, now));
        outside.devices.mark(&record, false);
        holds.all().for_each(|hold| _ = self.serials.remove(&hold));
        self.steps[record.step].live -= 1;
        Some(record)
    }

    pub fn started(&mut self, serial: u32, start: Start, now: Time, outside: &mut Outside) {
        let attempt = self.attempts.get_mut(&serial).map(|attempt| &mut attempt.record);
        let Some(attempt) = attempt.filter(|attempt| attempt.phase == Phase::Admitted) else { return };
        attempt.phase = Phase::Running(start);
        outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        outside.timers.extend(self.attempt_deadline(&self.attempts[&serial].record));
        self.expect_executors(serial, now, outside);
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
        self.disband(serial, outside);
        let Some(LiveAttempt { record, holds, .. }) = self.attempts.get_mut(&serial) else { return };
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
        let outcome = outcome(&ending);
        if self.attempts.get(&serial).is_some_and(|attempt| attempt.record.executor.is_some()) {
            return self.executor_ended(serial, ending, outcome, now, outside);
        }
        self.disband(serial, outside);
        let Some(mut attempt) = self.untrack(serial, Some(outcome), now, outside) else { return };
        if self.seat(attempt.step).is_some() {
            self.stop_executors(serial, outside);
        }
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
        if ending.state() == State::Succeeded
            || self.steps[attempt.step].is_abandoned
            || self.plan.guest.is_some()
        {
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
        let timeout = self.task(attempt.step).timeout.filter(|_| attempt.executor.is_none())?;
        Some((attempt.start()?.at + timeout, Timer::AttemptTimeout(attempt.id)))
    }
}
