//! Gangs. Their members start together, in rounds: if one does not succeed, all are stopped, and all go again.
//!
//! A step's tasks above its gang's minimum are elastic. They run only beside a round that is going well,
//! and otherwise fail and retry on their own.

use neap_model::{Attempt, AttemptId};
use neap_sched::{Request, Role, Ticket};
use neap_spec::{Cause, State, Time};

use crate::attempt::Try;
use crate::durations::Durations;
use crate::run::LiveRun;
use crate::{Outside, Timer};

pub(crate) struct LiveGang {
    pub steps: Vec<usize>,
    pub round: Round,
    /// Members of this round that have not ended.
    pub live: u32,
    /// The counts that this round's members have, or the next round's will.
    next: Try,
    /// How many members of each step have been admitted in this round.
    admitted: Vec<u32>,
    succeeded: Vec<(usize, u32, AttemptId)>,
    pub failure: Option<Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Round {
    NotAsked,
    Asked,
    Running,
    BackingOff(Time),
    Succeeded,
    Failed,
}

/// From the first member of a round that did not succeed.
#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub retry_at: Option<Time>,
    next: Try,
}

impl LiveGang {
    pub fn new(steps: Vec<usize>) -> Self {
        Self {
            admitted: vec![0; steps.len()],
            steps,
            round: Round::NotAsked,
            live: 0,
            next: Try::first(0),
            succeeded: Vec::new(),
            failure: None,
        }
    }

    pub fn allows_elastic(&self) -> bool {
        matches!(self.round, Round::Running | Round::Succeeded) && self.failure.is_none()
    }
}

impl LiveRun {
    /// The gang that an attempt is one of the necessary members of.
    pub fn gang_of(&self, attempt: &Attempt) -> Option<usize> {
        self.steps[attempt.step].gang.filter(|_| attempt.index < self.task(attempt.step).gang_members())
    }

    pub fn gang_ticket(&self, gang: usize) -> Ticket {
        Ticket { run: self.record.id, step: self.gangs[gang].steps[0], role: Role::Gang }
    }

    pub fn gang_request(&self, gang: usize, durations: &Durations) -> Request {
        let steps = self.gangs[gang].steps.iter().copied();
        let estimates: Option<Vec<_>> = steps.clone().map(|step| self.estimate(step, durations)).collect();
        Request {
            ticket: self.gang_ticket(gang),
            parts: steps.clone().map(|step| self.part(step, self.task(step).gang_members())).collect(),
            estimate: estimates.and_then(|estimates| estimates.into_iter().max()),
            remaining: steps.map(|step| self.steps[step].remaining).max().unwrap_or_default(),
        }
    }

    /// If it is time for it.
    pub fn ask_for_gang(&mut self, gang: usize, outside: &mut Outside) {
        let is_ready = self.gangs[gang]
            .steps
            .iter()
            .all(|step| self.steps[*step].is_ready && !self.steps[*step].is_abandoned);
        if self.gangs[gang].round == Round::NotAsked && is_ready {
            self.gangs[gang].round = Round::Asked;
            outside.scheduler.ask(self.gang_request(gang, &outside.durations));
        }
    }

    pub fn retry_gang(&mut self, gang: usize, outside: &mut Outside) {
        self.gangs[gang].round = Round::NotAsked;
        self.ask_for_gang(gang, outside);
    }

    pub fn withdraw_gang(&mut self, gang: usize, outside: &mut Outside) {
        outside.scheduler.withdraw(self.gang_ticket(gang));
        if let Round::BackingOff(at) = self.gangs[gang].round {
            outside.timers.remove(&(at, Timer::GangRetry { run: self.record.id, gang }));
        }
    }

    pub fn next_member(&mut self, position: usize) -> Try {
        let gang =
            &mut self.gangs[self.steps[position].gang.expect("only a gang's steps get a gang's grant")];
        let admitted = &mut gang.admitted[gang.steps.iter().position(|step| *step == position).unwrap_or(0)];
        (*admitted, gang.live) = (*admitted + 1, gang.live + 1);
        Try { index: *admitted - 1, ..gang.next }
    }

    /// Once the last member is in, the elastic tasks may follow.
    pub fn member_admitted(&mut self, position: usize, outside: &mut Outside) {
        let Some(gang) = self.steps[position].gang else { return };
        let steps = self.gangs[gang].steps.clone();
        if self.gangs[gang].live == steps.iter().map(|step| self.task(*step).gang_members()).sum::<u32>() {
            self.gangs[gang].round = Round::Running;
            steps.into_iter().for_each(|step| self.ask(step, self.steps[step].wanting(), outside));
        }
    }

    pub fn member_ended(
        &mut self,
        number: usize,
        attempt: &Attempt,
        retry_at: Option<Time>,
        outside: &mut Outside,
    ) {
        let (next, gang) = (self.try_after(attempt), &mut self.gangs[number]);
        gang.live -= 1;
        match attempt.state() {
            State::Succeeded => gang.succeeded.push((attempt.step, attempt.index, attempt.id)),
            state => {
                self.steps[attempt.step].has_failure |= state == State::Failed && retry_at.is_none();
                if gang.failure.is_none() {
                    gang.failure = Some(Failure { retry_at, next });
                    self.break_up(number, attempt, retry_at.is_none(), outside);
                }
            }
        }
        if self.gangs[number].live == 0 {
            self.end_round(number, outside);
        }
    }

    fn break_up(&mut self, gang: usize, first: &Attempt, is_for_good: bool, outside: &mut Outside) {
        let steps = self.gangs[gang].steps.clone();
        let message =
            format!("index {} of {} did not succeed, so its gang was stopped", first.index, first.step_name);
        let others = self
            .attempts
            .iter()
            .filter(|(_, attempt)| steps.contains(&attempt.record.step))
            .map(|(serial, _)| *serial);
        for serial in others.collect::<Vec<_>>() {
            self.stop_attempt(serial, Cause::Gang, Some(message.clone()), None, outside);
        }
        for step in steps {
            if is_for_good {
                self.abandon(step, outside)
            } else {
                outside.scheduler.withdraw(self.ticket(step))
            }
        }
    }

    fn end_round(&mut self, number: usize, outside: &mut Outside) {
        let is_abandoned = self.steps[self.gangs[number].steps[0]].is_abandoned;
        let gang = &mut self.gangs[number];
        let succeeded = std::mem::take(&mut gang.succeeded);
        gang.admitted.fill(0);
        match gang.failure.take() {
            None => {
                gang.round = Round::Succeeded;
                succeeded
                    .into_iter()
                    .for_each(|(step, index, attempt)| self.settle_as_done(step, index, attempt));
            }
            Some(Failure { retry_at: Some(at), next }) if !is_abandoned => {
                (gang.round, gang.next) = (Round::BackingOff(at), next);
                outside.timers.insert((at, Timer::GangRetry { run: self.record.id, gang: number }));
            }
            Some(_) => gang.round = Round::Failed,
        }
    }
}
