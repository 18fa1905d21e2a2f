//! Commits the starts of a step of quick tasks in advance, so that no core idles between an exit and a commit.
//!
//! A booking holds no room and changes no decision: each task is still granted in its turn. It only fixes
//! ids, so that after a crash every task that may have started can be asked for by name.

use neap_model::{Attempt, AttemptId, Booking, Changes, Order};
use neap_spec::{Period, Task, Time};

use crate::attempt::Try;
use crate::run::LiveRun;
use crate::{Core, Outside};

/// After a power cut, up to this many of a step's tasks count as lost, though they may never have started.
const BOOKED: u32 = 32;
/// Beside a task that takes longer than this, a commit is not noticed.
pub(crate) const QUICK: Period = Period(100);

impl Core {
    /// Starts that are committed already. They may be passed on before the rest of the effects are taken.
    pub fn take_booked_starts(&mut self) -> Vec<Order> {
        std::mem::take(&mut self.outside.booked_starts)
    }

    /// Whether the effects may wait for the report that a booked start is sure to bring.
    pub fn can_defer_effects(&self) -> bool {
        let Changes { runs, steps, bookings, queues, services, .. } = self.uncommitted();
        runs.len() + steps.len() + bookings.len() + queues.len() + services.len() == 0
            && self.outside.effects.orders.iter().all(|order| matches!(order, Order::Release(_)))
    }
}

impl LiveRun {
    pub fn booked_serial(&self, position: usize, next: Try) -> Option<u32> {
        self.steps[position].booking.as_ref().filter(|_| next.number == 1)?.serial(next.index)
    }

    /// Whether the store already says that this attempt may have started.
    pub fn is_booked(&self, attempt: &Attempt, outside: &Outside) -> bool {
        let covers = |booking: &Booking| {
            booking.serial(attempt.index) == Some(attempt.id.serial)
                && (&booking.node, booking.session) == (&attempt.node, attempt.session)
        };
        self.steps[attempt.step].booking.as_ref().is_some_and(covers)
            && !outside.effects.changes.bookings.contains_key(&(self.record.id, attempt.step))
    }

    /// Follows each admission: closes a booking that is used up, and makes the next.
    pub fn renew_booking(&mut self, latest: u32, outside: &mut Outside) {
        let Attempt { step: position, node, session, admitted_at, .. } = &self.attempts[&latest].record;
        let (position, step) = (*position, &self.steps[*position]);
        let is_open = |booking: &Booking| {
            step.untried.start < booking.indexes.end || step.due.iter().any(|next| next.number == 1)
        };
        if step.booking.as_ref().is_some_and(is_open) {
            return;
        }
        // A task's devices are chosen only with its grant, and a pod is a named resource too.
        let is_plain = step.gang.is_none() && step.companions.is_none() && step.resources.named.is_empty();
        let Task { wait, speculate, retry_memory, locks, .. } = self.task(position);
        let is_plain =
            is_plain && wait.is_none() && speculate.is_none() && retry_memory.is_none() && locks.is_empty();
        let booking = (step.is_quick && is_plain && step.untried.len() > 1).then(|| Booking {
            first: AttemptId { run: self.record.id, serial: self.last_serial + 1 },
            step: position,
            indexes: step.untried.start..step.untried.end.min(step.untried.start + BOOKED),
            node: node.clone(),
            session: *session,
            made_at: *admitted_at,
        });
        self.set_booking(position, booking, outside);
    }

    pub fn set_booking(&mut self, position: usize, booking: Option<Booking>, outside: &mut Outside) {
        booking.iter().for_each(|booking| self.last_serial = booking.last_serial());
        let changes = &mut outside.effects.changes;
        let before = std::mem::replace(&mut self.steps[position].booking, booking.clone());
        if before != booking {
            changes.bookings.insert((self.record.id, position), booking);
        }
        // One that was taken over from the booking at a restart may have no record of its own yet.
        let serials = before.into_iter().flat_map(|before| before.first.serial..=before.last_serial());
        let live = serials.filter_map(|serial| self.attempts.get(&serial));
        changes.attempts.extend(live.map(|attempt| (attempt.record.id, attempt.record.clone())));
    }

    /// Takes in a stored booking. Gives its attempts that have no record, which only the runner knows about.
    pub fn restore_booking(&mut self, booking: Booking, is_recorded: impl Fn(u32) -> bool) -> Vec<Attempt> {
        let (position, step) = (booking.step, &mut self.steps[booking.step]);
        booking.indexes.clone().for_each(|index| step.take_index(index));
        self.last_serial = self.last_serial.max(booking.last_serial());
        let attempt = |(index, serial)| {
            self.attempt(
                position,
                serial,
                Try::first(index),
                (booking.node.clone(), booking.session),
                booking.made_at,
            )
        };
        let booked = booking.indexes.clone().zip(booking.first.serial..);
        let in_doubt = booked.filter(|(index, _)| !is_recorded(*index)).map(attempt).collect();
        self.steps[position].booking = Some(booking);
        in_doubt
    }

    /// An attempt that was in doubt goes back in line.
    pub fn never_started(&mut self, serial: u32, now: Time, outside: &mut Outside) {
        let Some(attempt) = self.attempts.get(&serial).map(|attempt| &attempt.record) else { return };
        if let Some(stop) = &attempt.stop {
            return self.ended(serial, neap_model::Ending::without_exit(stop.cause, None, now), now, outside);
        }
        let (position, index) = (attempt.step, attempt.index);
        self.untrack(serial, Some(neap_sched::Outcome::Stopped), now, outside);
        self.steps[position].due.push_back(Try::first(index));
        self.ask(position, 1, outside);
    }
}
