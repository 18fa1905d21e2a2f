//! Speculation: a straggler gets a twin on another node. The first of the two to succeed counts, and the other is stopped.

use std::sync::Arc;

use neap_model::{Attempt, Session};
use neap_sched::{HoldId, Part, Request, Role, Ticket};
use neap_spec::{Cause, NODE_LABEL, Name, Period, Placement, State, Time};

use crate::attempt::Try;
use crate::run::LiveRun;
use crate::{Outside, Timer};

/// Below this, a twin would hardly start before the straggler ends.
const LEAST_STRAGGLE: Period = Period::seconds(5);
const BETWEEN_LOOKS: Period = Period::seconds(1);

impl LiveRun {
    fn twin_ticket(&self, straggler: u32) -> Ticket {
        Ticket { run: self.record.id, step: 2 * self.steps.len() + straggler as usize, role: Role::Single }
    }

    pub fn straggler_of(&self, ticket: Ticket) -> Option<u32> {
        self.driver_of(ticket).filter(|_| ticket.role == Role::Single)
    }

    /// Follows each start and end of a step's tasks.
    pub fn look_for_stragglers_soon(&mut self, position: usize, now: Time, outside: &mut Outside) {
        if self.task(position).speculate.is_some() && !self.steps[position].is_abandoned {
            let at =
                self.steps[position].look_at.map_or(now + BETWEEN_LOOKS, |at| at.min(now + BETWEEN_LOOKS));
            self.look_at(position, Some(at), outside);
        }
    }

    pub fn look_at(&mut self, position: usize, at: Option<Time>, outside: &mut Outside) {
        let timer = |at| (at, Timer::Stragglers { run: self.record.id, step: position });
        std::mem::replace(&mut self.steps[position].look_at, at)
            .inspect(|at| _ = outside.timers.remove(&timer(*at)));
        outside.timers.extend(at.map(timer));
    }

    /// A twin never comes before a task that has not run, nor by guess before half of its like have ended.
    pub fn look_for_stragglers(
        &mut self,
        position: usize,
        has_other_nodes: bool,
        now: Time,
        outside: &mut Outside,
    ) {
        let step = &self.steps[position];
        let usual = outside
            .durations
            .estimate(step.duration_key)
            .filter(|_| step.unsettled <= step.count.div_ceil(2));
        // The estimate has a quarter added already.
        let usual = usual.map(|usual| Period(usual.0 * 6 / 5).max(LEAST_STRAGGLE));
        let patience = self.task(position).speculate.and_then(|speculate| speculate.after).or(usual);
        let Some(patience) = patience.filter(|_| step.wanting() == 0) else {
            return self.look_at(position, None, outside);
        };
        let alone = self.attempts.values().filter(|one| one.record.step == position && one.rival.is_none());
        let alone = alone.map(|one| &one.record).filter(|one| !one.is_twin && one.stop.is_none());
        let (stragglers, others): (Vec<_>, Vec<_>) = alone
            .filter_map(|one| Some((one.start()?.at + patience, one.id.serial)))
            .partition(|(at, _)| *at <= now);
        for (_, serial) in stragglers {
            let mut placement =
                self.steps[position].placement.as_deref().cloned().unwrap_or_else(Placement::default);
            let straggler = self.attempts.get_mut(&serial).expect("it was found above");
            straggler.rival = Some(serial);
            if has_other_nodes {
                placement
                    .nodes
                    .exclude
                    .0
                    .entry(NODE_LABEL.into())
                    .or_default()
                    .push(straggler.record.node.to_string());
            }
            let parts = vec![Part { placement: Some(Arc::new(placement)), ..self.part(position, 1) }];
            outside.scheduler.ask(Request {
                ticket: self.twin_ticket(serial),
                parts,
                ..self.request(position, 1, &outside.durations)
            });
        }
        self.look_at(
            position,
            others.iter().map(|(at, _)| *at).min().map(|at| at.max(now + BETWEEN_LOOKS)),
            outside,
        );
    }

    pub fn admit_twin(
        &mut self,
        straggler: u32,
        place: (Name, Session),
        hold: HoldId,
        node: Option<&neap_model::Node>,
        now: Time,
        outside: &mut Outside,
    ) {
        let Attempt { step, index, number, faults, evictions, .. } = self.attempts[&straggler].record;
        self.last_serial += 1;
        let attempt = self.attempt(
            step,
            self.last_serial,
            Try { number, faults, evictions, ..Try::first(index) },
            place,
            now,
        );
        let devices = outside.devices.choose(node, &attempt.resources);
        self.start(Attempt { is_twin: true, devices, ..attempt }, hold, Vec::new(), outside);
        self.pair(straggler, self.last_serial);
    }

    pub fn pair(&mut self, one: u32, other: u32) {
        for (own, rival) in [(one, other), (other, one)] {
            self.attempts.entry(own).and_modify(|attempt| attempt.rival = Some(rival));
        }
    }

    pub fn want_no_twin(&self, straggler: u32, outside: &mut Outside) {
        if self.attempts.get(&straggler).is_some_and(|attempt| attempt.rival.is_some()) {
            outside.scheduler.withdraw(self.twin_ticket(straggler));
        }
    }

    /// For an attempt that has ended while its rival runs: one of the two no longer counts.
    pub fn settle_race(&mut self, ended: &mut Attempt, state: State, rival: u32, outside: &mut Outside) {
        let Some(rival) = self.attempts.get_mut(&rival).map(|rival| &mut rival.record) else { return };
        if state != State::Succeeded {
            return ended.is_superseded = true;
        }
        // The step does not wait for it: its node may be the very trouble.
        rival.is_superseded = true;
        outside.effects.changes.attempts.insert(rival.id, rival.clone());
        self.steps[ended.step].live -= 1;
        let serial = rival.id.serial;
        self.stop_attempt(serial, Cause::Twin, Some("the other copy succeeded first".into()), None, outside);
    }
}
