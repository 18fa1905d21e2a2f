//! An attempt's life: admitted, started, perhaps told to stop, ended, and perhaps tried again.

use neap_model::{Attempt, AttemptId, Ending, Order, Phase, Session, Start, Stop};
use neap_sched::{HoldId, Outcome, Role};
use neap_spec::{Cause, Memory, Name, Occasion, Period, State, Time};

use crate::booking::QUICK;
use crate::cluster::Cluster;
use crate::crew::Crew;
use crate::run::LiveRun;
use crate::{Outside, Timer, checks};

/// How often one task may be rerun after faults of the platform's, and after evictions. Neither spends its retries.
const PLATFORM_FAULTS: u32 = 5;
const EVICTIONS: u32 = 100;

pub(crate) struct LiveAttempt {
    pub record: Attempt,
    pub holds: Holds,
    /// Of a driver on Kubernetes, until it is told to stop.
    pub crew: Option<Box<Crew>>,
    /// The serial of its twin or its straggler, or its own while a twin waits for room.
    pub rival: Option<u32>,
}

/// All that one task was granted.
pub(crate) struct Grant {
    pub position: usize,
    pub node: Name,
    pub hold: HoldId,
    pub companions: Vec<(Name, HoldId)>,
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
    /// The check before it, which found nothing.
    pub replaces: Option<u32>,
}

impl Try {
    pub fn first(index: u32) -> Self {
        Self { index, number: 1, faults: 0, evictions: 0, replaces: None }
    }
}

/// What an ending says about the node.
fn outcome(ending: &Ending) -> Outcome {
    match ending.cause {
        _ if ending.state() == State::Succeeded => Outcome::Succeeded,
        None | Some(Cause::Signal | Cause::Start | Cause::Disk | Cause::Lost) => Outcome::Failed,
        Some(
            Cause::Oom
            | Cause::Timeout
            | Cause::Cancelled
            | Cause::Outputs
            | Cause::Preempted
            | Cause::Gang
            | Cause::NotYet
            | Cause::Twin
            | Cause::Rejected
            | Cause::Child
            | Cause::Unhealthy
            | Cause::Replaced,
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
        let Try { index, number, faults, evictions, .. } = next;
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
            memory: self.steps[position].memory,
            is_twin: false,
            is_superseded: false,
            child: None,
            instance: None,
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
            self.next_try(position, outside).expect("a grant answers an ask")
        };
        let serial = self.booked_serial(position, next).unwrap_or(self.last_serial + 1);
        self.last_serial = self.last_serial.max(serial);
        let devices = outside.devices.choose(cluster.nodes.get(&node), &self.steps[position].resources);
        let attempt = Attempt {
            devices,
            instance: self.new_instance(next.index, outside),
            ..self.attempt(position, serial, next, (node.clone(), cluster.session(&node)), now)
        };
        self.mark_started(position, now, outside);
        self.start(attempt, hold, companions, outside);
        self.renew_booking(serial, outside);
        if is_member {
            self.member_admitted(position, outside);
        }
    }

    pub fn next_try(&mut self, position: usize, outside: &mut Outside) -> Option<Try> {
        let step = Some(&mut self.steps[position]).filter(|step| step.is_ready && !step.is_abandoned)?;
        let next = step.due.pop_front().or_else(|| step.untried.next().map(Try::first))?;
        step.permitted = step.permitted.saturating_sub(1);
        outside
            .effects
            .changes
            .dropped_attempts
            .extend(next.replaces.map(|serial| AttemptId { run: self.record.id, serial }));
        Some(next)
    }

    pub fn start(
        &mut self,
        attempt: Attempt,
        hold: HoldId,
        companions: Vec<(Name, HoldId)>,
        outside: &mut Outside,
    ) {
        let (id, order) = (attempt.id, Order::Start(Box::new(self.launch(&attempt))));
        if self.is_booked(&attempt, outside) {
            &mut outside.booked_starts
        } else {
            &mut outside.effects.orders
        }
        .push(order);
        self.steps[attempt.step].live += 1;
        self.track_with(attempt, hold, companions, outside);
        outside.effects.changes.attempts.insert(id, self.attempts[&id.serial].record.clone());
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
        self.attempts.insert(record.id.serial, LiveAttempt { record, holds, crew: None, rival: None });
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
        self.steps[record.step].live -= u32::from(!record.is_superseded);
        Some(record)
    }

    pub fn started(&mut self, serial: u32, start: Start, now: Time, outside: &mut Outside) {
        let attempt = self.attempts.get_mut(&serial).map(|attempt| &mut attempt.record);
        let Some(attempt) = attempt.filter(|attempt| attempt.phase == Phase::Admitted) else { return };
        attempt.phase = Phase::Running(start);
        outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        outside.timers.extend(self.attempt_deadline(&self.attempts[&serial].record));
        self.expect_executors(serial, now, outside);
        self.instance_started(serial, now, outside);
        self.look_for_stragglers_soon(self.attempts[&serial].record.step, now, outside);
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
        self.want_no_twin(serial, outside);
        let Some(LiveAttempt { record, holds, .. }) = self.attempts.get_mut(&serial) else { return };
        let own = self.plan.workflow.step(record.step).1.task.grace();
        let grace = grace.map_or(own, |grace| grace.min(own));
        let yields_room = !matches!(cause, Cause::Unhealthy | Cause::Replaced);
        if let Some(instance) = &mut record.instance {
            let has_callers =
                instance.address.is_some() && !instance.ports.is_empty() && cause != Cause::Unhealthy;
            instance.is_draining |= has_callers && record.stop.is_none();
            (instance.ready_since, instance.yields_room) = (None, instance.yields_room || yields_room);
        }
        if yields_room || record.instance.is_none() {
            holds.all().for_each(|hold| outside.scheduler.mark_leaving(hold));
        }
        // The first reason stands, but a later order may hurry it.
        if record.stop.as_ref().is_some_and(|earlier| earlier.grace <= grace) {
            return;
        }
        record.stop = Some(Stop { grace, ..record.stop.take().unwrap_or(Stop { cause, message, grace }) });
        outside.effects.changes.attempts.insert(record.id, record.clone());
        outside.effects.orders.push(if record.is_draining() {
            Order::Drain(record.id)
        } else {
            Order::Stop(record.id, grace)
        });
    }

    pub fn ended(&mut self, serial: u32, mut ending: Ending, now: Time, outside: &mut Outside) {
        let stop = self.attempts.get(&serial).and_then(|attempt| attempt.record.stop.as_ref());
        // A service must tell that it has given up an instance which it was stopping.
        let stop = stop.filter(|_| self.plan.serving.is_none() || ending.cause != Some(Cause::Lost));
        if let (Some(Cause::Cancelled | Cause::Lost), Some(stop)) = (ending.cause, stop) {
            (ending.cause, ending.message) = (Some(stop.cause), stop.message.clone());
        }
        let Some(LiveAttempt { record, rival, .. }) = self.attempts.get(&serial) else { return };
        // That a check finds nothing says nothing of its node.
        let (rival, outcome) =
            (*rival, if self.task(record.step).wait.is_some() { Outcome::Stopped } else { outcome(&ending) });
        if record.executor.is_some() {
            return self.executor_ended(serial, ending, outcome, now, outside);
        }
        self.disband(serial, outside);
        self.want_no_twin(serial, outside);
        let room = self.room_to_keep(serial, &ending);
        let Some(mut attempt) = self.untrack(serial, Some(outcome).filter(|_| room.is_none()), now, outside)
        else {
            return;
        };
        if self.seat(attempt.step).is_some() {
            self.stop_executors(serial, outside);
        }
        ending.start = ending.start.or(attempt.start());
        self.limit_values(&mut ending);
        if attempt.instance.is_some() {
            let retry_at = self.restart_time(&attempt, &ending, now).filter(|_| !self.steps[0].is_abandoned);
            attempt.phase = Phase::Ended { ending, retry_at };
            self.instance_ended(&mut attempt, room, now, outside);
            self.account_for(&attempt, outside);
            outside.effects.changes.attempts.insert(attempt.id, attempt);
            return self.close_if_done(0, now, outside);
        }
        self.steps[attempt.step].is_quick = ending.start.is_some() && now < attempt.admitted_at + QUICK;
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
        if let Some(rival) = rival.filter(|_| !attempt.is_superseded) {
            self.settle_race(&mut attempt, ending.state(), rival, outside);
        }
        self.look_for_stragglers_soon(attempt.step, now, outside);
        self.conclude(attempt, ending, now, outside);
    }

    /// For an attempt that holds no room any more.
    pub fn conclude(&mut self, mut attempt: Attempt, mut ending: Ending, now: Time, outside: &mut Outside) {
        let position = attempt.step;
        self.hold_locks(position, -1, outside);
        self.last_end = self.last_end.max(Some(ending.at));
        let retry_at =
            self.judge_check(&attempt, &mut ending, now).or_else(|| self.retry_time(&attempt, &ending, now));
        self.last_work = self.last_work.max(Some(ending.at).filter(|_| ending.cause != Some(Cause::NotYet)));
        let is_retried =
            retry_at.is_some() && ending.state() == State::Failed && ending.cause != Some(Cause::Preempted);
        attempt.phase = Phase::Ended { ending, retry_at };
        if is_retried {
            self.tell_of_retry(&attempt, now, outside);
        }
        if !attempt.is_superseded {
            self.account_for(&attempt, outside);
        }
        outside.effects.changes.attempts.insert(attempt.id, attempt);
        match self.steps[position].gang {
            Some(gang) => self.gangs[gang]
                .steps
                .clone()
                .into_iter()
                .for_each(|step| self.close_if_done(step, now, outside)),
            None => self.close_if_done(position, now, outside),
        }
    }

    /// What an attempt that ran out of memory is followed with, if that is more.
    fn more_memory(&self, attempt: &Attempt, ending: &Ending) -> Option<Memory> {
        self.task(attempt.step).more_memory(attempt.memory).filter(|_| ending.cause == Some(Cause::Oom))
    }

    fn retry_time(&self, attempt: &Attempt, ending: &Ending, now: Time) -> Option<Time> {
        let is_over =
            self.steps[attempt.step].is_abandoned || attempt.is_superseded || self.plan.guest.is_some();
        if ending.state() == State::Succeeded || is_over {
            return None;
        }
        // What the first member to fail is given holds for the whole gang.
        if let Some(failure) = self.gang_of(attempt).and_then(|gang| self.gangs[gang].failure) {
            return failure.retry_at;
        }
        let task = self.task(attempt.step);
        match ending.cause {
            Some(Cause::Cancelled) => None,
            Some(Cause::Gang) => Some(now),
            Some(Cause::Preempted) => (attempt.evictions < EVICTIONS).then_some(now),
            // At once the first time; a fault that repeats is given time to be mended.
            Some(cause) if cause.is_platform_fault() => (attempt.faults < PLATFORM_FAULTS)
                .then(|| now + Period::seconds(4u64.pow(attempt.faults) - 1)),
            _ if self.more_memory(attempt, ending).is_some() => Some(now),
            _ if !task.may_retry(ending.exit_code, ending.cause) => None,
            _ => {
                task.retry_delay(attempt.number - attempt.faults - attempt.evictions).map(|delay| now + delay)
            }
        }
    }

    /// After an attempt that has ended.
    pub fn try_after(&self, attempt: &Attempt) -> Try {
        let Attempt { index, number, faults, evictions, .. } = *attempt;
        let cause = attempt.ending().and_then(|ending| ending.cause);
        if cause == Some(Cause::NotYet) {
            return Try { index, number, faults, evictions, replaces: Some(attempt.id.serial) };
        }
        let has_grown = attempt.ending().is_some_and(|ending| self.more_memory(attempt, ending).is_some());
        Try {
            index,
            number: number + 1,
            faults: faults + u32::from(cause.is_some_and(Cause::is_platform_fault)),
            evictions: evictions
                + u32::from(has_grown || matches!(cause, Some(Cause::Preempted | Cause::Gang))),
            replaces: None,
        }
    }

    /// Takes in the latest attempt at a task, which has ended.
    pub fn account_for(&mut self, attempt: &Attempt, outside: &mut Outside) {
        let (Phase::Ended { ending, retry_at }, position) = (&attempt.phase, attempt.step) else { return };
        if attempt.instance.is_some() {
            let restart = retry_at
                .filter(|_| !self.steps[0].is_abandoned)
                .map(|at| (attempt.index, (at, self.try_after(attempt))));
            return self.steps[0].backing_off.extend(restart);
        }
        self.steps[position].was_evicted |= ending.cause == Some(Cause::Preempted);
        self.keep_values(attempt, ending);
        if ending.state() == State::Failed
            && retry_at.is_none()
            && self.plan.workflow.routine.tells_of(Occasion::Failure)
        {
            self.steps[position].failure.get_or_insert_with(|| attempt.clone().into());
        }
        // The step's other tasks are likely to need as much.
        if let more @ Some(_) =
            self.more_memory(attempt, ending).filter(|more| Some(*more) > self.steps[position].memory)
        {
            self.steps[position].memory = more;
            self.resize(position);
            self.ask_afresh(position, outside);
        }
        if let Some(gang) = self.gang_of(attempt) {
            return self.member_ended(gang, attempt, *retry_at, outside);
        }
        let (next, step) = (self.try_after(attempt), &mut self.steps[position]);
        match (ending.state(), retry_at) {
            (State::Succeeded, _) => self.settle_as_done(position, attempt.index, attempt.id),
            (State::Failed, None) => (step.unsettled, step.has_failure) = (step.unsettled - 1, true),
            (_, Some(at)) if !step.is_abandoned => {
                step.backing_off.insert(attempt.index, (*at, next));
                outside.timers.insert((
                    *at,
                    Timer::Retry { run: self.record.id, step: position, index: attempt.index },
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

    pub fn attempt_deadline(&self, attempt: &Attempt) -> Option<(Time, Timer)> {
        let (task, start) =
            (self.task(attempt.step), attempt.start().filter(|_| attempt.executor.is_none())?.at);
        let deadline = match &task.wait {
            Some(wait) if wait.workflow.is_none() => {
                checks::end_of_check(wait, start, self.wait_deadline(attempt.step)?)
            }
            Some(_) => self.wait_deadline(attempt.step)?,
            None => start + task.timeout?,
        };
        Some((deadline, Timer::AttemptTimeout(attempt.id)))
    }
}
