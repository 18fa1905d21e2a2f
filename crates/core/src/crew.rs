//! A driver's executors on Kubernetes. The driver makes their pods, and each is admitted here as an attempt of its own.
//!
//! The least that it needs are admitted with the driver, as *seats*: room that is held until an executor takes it, and
//! again for a while after that one has ended. The others ask for room one by one, and are the first to be evicted.

use std::collections::VecDeque;

use neap_model::{Applicant, ApplicantKind, Attempt, AttemptId, Ending, Executor, Order, Phase, Session};
use neap_sched::{HoldId, Outcome, Part, Request, Role, Ticket};
use neap_spec::{Cause, Name, Period, Resources, State, Time};

use crate::attempt::{Holds, Try};
use crate::cluster::Cluster;
use crate::run::LiveRun;
use crate::{Outside, Timer};

/// How long seats stay empty: after the driver's start, and after an executor's end.
const FIRST_WAIT: Period = Period::seconds(300);
const LATER_WAIT: Period = Period::seconds(60);
/// An executor that has lived this long has got past its start.
const ESTABLISHED: Period = Period::seconds(60);
/// So many rounds of executors may fail at their start.
const FAILED_ROUNDS: u32 = 3;

#[derive(Default)]
pub(crate) struct Crew {
    seats: Vec<(Name, HoldId)>,
    seats_until: Option<Time>,
    waiting: VecDeque<Applicant>,
    /// What the scheduler has been asked for, and has not granted yet.
    asked: Option<(Resources, u32)>,
    /// Of executors in a row, each at its start.
    failures: u32,
    paused_until: Time,
}

impl Crew {
    pub fn waiting(&self) -> u32 {
        self.waiting.len() as u32
    }
}

impl LiveRun {
    /// To the scheduler, each driver's further executors are a step of their own, after the steps and their companions.
    pub fn crew_ticket(&self, driver: u32, position: usize) -> Ticket {
        let step = 2 * self.steps.len() + driver as usize;
        Ticket { run: self.record.id, step, role: Role::Elastic { gang: position } }
    }

    pub fn driver_of(&self, ticket: Ticket) -> Option<u32> {
        ticket.step.checked_sub(2 * self.steps.len()).map(|serial| serial as u32)
    }

    pub fn seat(&self, position: usize) -> Option<&Part> {
        let companions = self.steps[position].companions.as_ref();
        companions.filter(|companions| companions.are_seats).map(|companions| &companions.part)
    }

    fn crew(&mut self, driver: u32) -> Option<&mut Crew> {
        self.attempts.get_mut(&driver)?.crew.as_deref_mut()
    }

    pub fn hire(&mut self, driver: u32, seats: Vec<(Name, HoldId)>) {
        self.serials.extend(seats.iter().map(|(_, hold)| (*hold, driver)));
        let Some(attempt) = self.attempts.get_mut(&driver) else { return };
        attempt.record.seats = seats.iter().map(|(node, _)| node.clone()).collect();
        attempt.crew = Some(Crew { seats, ..Crew::default() }.into());
    }

    /// For a driver that has started, or is adopted.
    pub fn expect_executors(&mut self, driver: u32, now: Time, outside: &mut Outside) {
        self.keep_seats(driver, now + FIRST_WAIT, outside);
    }

    fn keep_seats(&mut self, serial: u32, until: Time, outside: &mut Outside) {
        let id = AttemptId { run: self.record.id, serial };
        let Some(crew) = self.crew(serial) else { return };
        crew.seats_until = crew.seats_until.max(Some(until));
        outside.timers.insert((until, Timer::Crew(id)));
    }

    pub fn executor_applies(&mut self, driver: u32, applicant: Applicant) {
        let is_known = self.attempts.values().any(|one| one.record.pod.as_deref() == Some(&applicant.pod));
        let crew = self.crew(driver).filter(|crew| !is_known && !crew.waiting.contains(&applicant));
        crew.into_iter().for_each(|crew| crew.waiting.push_back(applicant.clone()));
    }

    pub fn executor_withdrew(&mut self, driver: u32, uid: &str) {
        self.crew(driver).into_iter().for_each(|crew| crew.waiting.retain(|other| other.pod.uid != uid));
    }

    /// Seats those that wait, gives up seats that nobody has come for, and asks for room for the rest.
    pub fn tend_crew(&mut self, driver: u32, cluster: &Cluster, now: Time, outside: &mut Outside) {
        let Some(crew) = self.crew(driver) else { return };
        let is_paused = now < crew.paused_until;
        while let Some(crew) = self.crew(driver).filter(|crew| !is_paused && !crew.waiting.is_empty())
            && let Some((node, hold)) = crew.seats.pop()
        {
            // Admission may have made the pod larger than its seat, and the node may have gone.
            if cluster.is_open(&node) && outside.scheduler.grow(hold, &crew.waiting[0].resources) {
                let applicant = crew.waiting.pop_front().expect("one is waiting");
                self.admit_executor(
                    driver,
                    applicant,
                    (cluster.session(&node), node, hold),
                    true,
                    now,
                    outside,
                );
            } else {
                self.free_seat(hold, outside);
            }
        }
        let Some(crew) = self.crew(driver) else { return };
        if crew.seats_until.is_some_and(|until| until <= now) {
            std::mem::take(&mut crew.seats).into_iter().for_each(|(_, hold)| self.free_seat(hold, outside));
        }
        self.save_seats(driver, outside);
        self.ask_for_crew(driver, is_paused, outside);
    }

    fn free_seat(&mut self, hold: HoldId, outside: &mut Outside) {
        self.serials.remove(&hold);
        outside.scheduler.release(hold, Outcome::Stopped, Time::default());
    }

    fn save_seats(&mut self, driver: u32, outside: &mut Outside) {
        let Some(attempt) = self.attempts.get_mut(&driver) else { return };
        let seats: Vec<_> =
            attempt.crew.iter().flat_map(|crew| &crew.seats).map(|(node, _)| node.clone()).collect();
        if seats != attempt.record.seats {
            attempt.record.seats = seats;
            outside.effects.changes.attempts.insert(attempt.record.id, attempt.record.clone());
        }
    }

    /// A ticket is for one size, so those of another wait until the first in line has its room.
    fn ask_for_crew(&mut self, driver: u32, is_paused: bool, outside: &mut Outside) {
        let record = &self.attempts[&driver].record;
        let (ticket, seat, remaining) = (
            self.crew_ticket(driver, record.step),
            self.seat(record.step).cloned(),
            self.steps[record.step].remaining,
        );
        let Some((crew, seat)) = self.crew(driver).zip(seat) else { return };
        let first = crew.waiting.front().map(|first| &first.resources).filter(|_| !is_paused);
        let wanted = first.map(|size| {
            (size.clone(), crew.waiting.iter().filter(|one| one.resources == *size).count() as u32)
        });
        let granted = match (std::mem::replace(&mut crew.asked, wanted.clone()), &wanted) {
            (Some((size, asked)), Some((same, count))) if size == *same && asked <= *count => asked,
            _ => {
                outside.scheduler.withdraw(ticket);
                0
            }
        };
        if let Some((resources, count)) = wanted.filter(|(_, count)| *count > granted) {
            let parts = vec![Part { count: count - granted, resources, ..seat }];
            outside.scheduler.ask(Request { ticket, parts, estimate: None, remaining });
        }
    }

    /// Uses room that the scheduler granted to a driver's further executors.
    pub fn executor_granted(
        &mut self,
        driver: u32,
        place: (Session, Name, HoldId),
        now: Time,
        outside: &mut Outside,
    ) {
        let next = self.crew(driver).and_then(|crew| {
            let (size, count) = crew.asked.as_mut()?;
            *count -= 1;
            let position = crew.waiting.iter().position(|one| one.resources == *size)?;
            crew.waiting.remove(position)
        });
        match next {
            Some(applicant) => self.admit_executor(driver, applicant, place, false, now, outside),
            // An earlier decision of the same pass has evicted the driver.
            None => outside.scheduler.release(place.2, Outcome::Stopped, now),
        }
        // Those of another size may be next.
        outside.timers.insert((now, Timer::Crew(AttemptId { run: self.record.id, serial: driver })));
    }

    fn admit_executor(
        &mut self,
        driver: u32,
        Applicant { pod, mut resources, kind }: Applicant,
        (session, node, hold): (Session, Name, HoldId),
        is_seated: bool,
        now: Time,
        outside: &mut Outside,
    ) {
        let ApplicantKind::Executor { id, .. } = kind else { return };
        let Attempt { step, index, number, .. } = self.attempts[&driver].record;
        self.seat(step).filter(|_| is_seated).inspect(|seat| resources.widen(&seat.resources));
        self.last_serial += 1;
        self.steps[step].live += 1;
        let attempt = Attempt {
            resources,
            pod: Some(pod.into()),
            executor: Some(Executor { driver, id, is_seated }.into()),
            ..self.attempt(step, self.last_serial, Try { number, ..Try::first(index) }, (node, session), now)
        };
        outside.effects.orders.push(Order::Start(self.launch(&attempt).into()));
        outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        self.track(attempt, Holds { here: hold, far: None }, outside);
    }

    /// For a driver that is told to stop, or has ended.
    pub fn disband(&mut self, driver: u32, outside: &mut Outside) {
        let Some(attempt) = self.attempts.get_mut(&driver) else { return };
        let Some(crew) = attempt.crew.take() else { return };
        attempt.record.seats.clear();
        outside.scheduler.withdraw(self.crew_ticket(driver, self.attempts[&driver].record.step));
        crew.seats.into_iter().for_each(|(_, hold)| self.free_seat(hold, outside));
    }

    fn executors(&self, driver: u32) -> impl Iterator<Item = &Attempt> {
        let records = self.attempts.range(driver..).map(|(_, attempt)| &attempt.record);
        records
            .filter(move |record| record.executor.as_ref().is_some_and(|executor| executor.driver == driver))
    }

    pub fn stop_executors(&mut self, driver: u32, outside: &mut Outside) {
        for serial in self.executors(driver).map(|record| record.id.serial).collect::<Vec<_>>() {
            self.stop_attempt(serial, Cause::Cancelled, Some("its driver has ended".into()), None, outside);
        }
    }

    pub fn executor_ended(
        &mut self,
        serial: u32,
        ending: Ending,
        outcome: Outcome,
        now: Time,
        outside: &mut Outside,
    ) {
        let live = &self.attempts[&serial];
        let Some(Executor { driver, is_seated, .. }) = live.record.executor.as_deref().cloned() else {
            return;
        };
        let (node, hold, was_stopped) =
            (live.record.node.clone(), live.holds.here, live.record.stop.is_some());
        let keeps_seat =
            is_seated && !was_stopped && ending.cause != Some(Cause::Lost) && self.crew(driver).is_some();
        let Some(mut record) = self.untrack(serial, Some(outcome).filter(|_| !keeps_seat), now, outside)
        else {
            return;
        };
        if let Some(crew) = self.crew(driver).filter(|_| keeps_seat) {
            crew.seats.push((node, hold));
            self.serials.insert(hold, driver);
            self.keep_seats(driver, now + LATER_WAIT, outside);
        }
        let is_own_failure =
            ending.state() == State::Failed && !was_stopped && ending.cause != Some(Cause::Lost);
        if is_own_failure && ending.start.is_none_or(|start| ending.at < start.at + ESTABLISHED) {
            self.executor_failed(driver, &ending, now, outside);
        }
        outside.timers.insert((now, Timer::Crew(AttemptId { run: self.record.id, serial: driver })));
        record.phase = Phase::Ended { ending, retry_at: None };
        let step = record.step;
        self.remember_executor(record.id, outside);
        outside.effects.changes.attempts.insert(record.id, record);
        self.close_if_done(step, now, outside);
    }

    /// Spark would go on making executors that cannot start, for ever and at full speed.
    fn executor_failed(&mut self, driver: u32, ending: &Ending, now: Time, outside: &mut Outside) {
        let is_established =
            |record: &Attempt| record.start().is_some_and(|start| start.at + ESTABLISHED <= now);
        let has_working = self.executors(driver).any(is_established);
        let least = self
            .attempts
            .get(&driver)
            .and_then(|one| self.seat(one.record.step))
            .map_or(1, |seat| seat.count);
        let id = AttemptId { run: self.record.id, serial: driver };
        let Some(crew) = self.crew(driver) else { return };
        crew.failures = if has_working { 1 } else { crew.failures + 1 };
        let (failures, rounds) = (crew.failures, crew.failures.div_ceil(least));
        crew.paused_until = now + Period::seconds(1 << rounds.min(FAILED_ROUNDS));
        outside.timers.insert((crew.paused_until, Timer::Crew(id)));
        if failures >= FAILED_ROUNDS * least {
            let code = ending.exit_code.map(|code| format!("exit code {code}"));
            let cause = [ending.cause.map(|cause| cause.to_string()).or(code), ending.message.clone()];
            let cause = cause.into_iter().flatten().collect::<Vec<_>>().join(": ");
            let message =
                format!("{failures} executors in a row failed as they started; the last with {cause}");
            self.stop_attempt(driver, Cause::Start, Some(message), None, outside);
        }
    }
}
