//! When room will be free, on a node or under a queue's `max`, and how much must be kept until then.

use std::time::Duration;

use neap_spec::{Period, Time};
use smallvec::SmallVec;

use crate::holds::Hold;
use crate::vector::{Vector, WIDTH};

/// Some room, and the tasks that will leave it.
pub(crate) struct Forecast {
    /// What is missing now.
    short: Vector,
    need: Vector,
    /// By time.
    departures: SmallVec<[Departure; 12]>,
}

#[derive(Clone, Copy)]
struct Departure {
    at: Time,
    size: Vector,
    /// The time is from a timeout or from past durations, and not a guess.
    is_known: bool,
    /// It came after the reservation, into room that was not needed, and so is not counted on.
    is_latecomer: bool,
}

impl Forecast {
    /// `free` counts the tasks that are leaving as gone. `reserved_at` is when the wait began.
    pub fn new<'a>(
        need: Vector,
        free: Vector,
        holds: impl Iterator<Item = &'a Hold>,
        reserved_at: Time,
        now: Time,
    ) -> Self {
        let short = need - free;
        let departure = |hold: &Hold| {
            let known = hold.expected_end.filter(|end| *end > now);
            // With nothing else to go by, a task is taken to be half done.
            let guess = || now + Period::about(now.since(hold.since).max(Duration::from_millis(1)));
            let is_latecomer = hold.since > reserved_at && hold.guest_of.is_none();
            Departure {
                at: known.unwrap_or_else(guess),
                size: hold.size,
                is_known: known.is_some(),
                is_latecomer,
            }
        };
        let mut departures: SmallVec<_> =
            holds.filter(|hold| !hold.is_leaving && hold.size.meets(&short)).map(departure).collect();
        departures.sort_unstable_by_key(|departure: &Departure| (departure.is_latecomer, departure.at));
        Self { short, need, departures }
    }

    /// When there is room, and whether that is known rather than guessed.
    pub fn start(&self, now: Time) -> Option<(Time, bool)> {
        let (mut short, mut start) = (self.short, (now, true));
        for departure in &self.departures {
            if departure.size.meets(&short) {
                short -= departure.size;
                start = (start.0.max(departure.at), start.1 && departure.is_known);
            }
        }
        (short == Vector::ZERO).then_some(start)
    }

    /// How much of the free room must be kept from others, to start by `start`: what the leavers will not bring.
    pub fn keep(&self, start: Time) -> Vector {
        let counted_on =
            self.departures.iter().filter(|one| one.is_known && !one.is_latecomer && one.at <= start);
        let on_time: Vector = counted_on.map(|departure| departure.size).sum();
        // Whichever task ends first of those that hold what is short, it brings at least this.
        let least = |resource: usize| {
            let holders = self.departures.iter().filter(|departure| departure.size.0[resource] > 0);
            holders.map(|departure| departure.size).reduce(Vector::min)
        };
        let certain = (0..WIDTH)
            .filter(|resource| self.short.0[*resource] > 0)
            .filter_map(least)
            .fold(Vector::ZERO, Vector::max);
        self.need - if self.short.fits_in(&on_time) { on_time.max(certain) } else { certain }
    }
}
