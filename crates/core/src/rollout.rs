//! Which instances start and which are retired, from nothing but how each stands now.

use std::collections::BTreeMap;

use neap_spec::{Cause, RunId};

/// How one run stands at one index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Slot {
    /// It has been retired, and has not ended yet.
    Leaving,
    /// It has failed, and waits for its time.
    Down,
    /// It waits for room.
    Placing,
    Unready,
    Ready,
    /// It has been ready for long enough.
    Steady,
}

pub(crate) type Slots = BTreeMap<u32, Vec<(RunId, Slot)>>;

pub(crate) struct Aim {
    pub wanted: u32,
    /// The run that they should be of, unless nothing may start.
    pub current: Option<RunId>,
    /// An earlier run that has worked.
    pub trusted: Option<RunId>,
    /// Only the indexes below it go to the current run for now.
    pub upgraded: u32,
    pub min_healthy: u32,
    /// Zero where an instance must never run beside its successor.
    pub surplus: u32,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Move {
    Start(RunId, u32),
    Retire(RunId, u32, Cause),
}

/// At one index.
struct Place {
    new: Option<Slot>,
    old: Vec<(RunId, Slot)>,
    has_leaving: bool,
}

impl Place {
    fn is_healthy(&self) -> bool {
        self.new == Some(Slot::Steady) || self.old.iter().any(|(_, slot)| *slot >= Slot::Ready)
    }

    fn is_changing(&self) -> bool {
        self.new.map_or(self.old.is_empty(), |new| new != Slot::Steady)
    }
}

impl Aim {
    fn place(&self, slots: Option<&Vec<(RunId, Slot)>>) -> Place {
        let all = || slots.into_iter().flatten().copied();
        let staying = || all().filter(|(_, slot)| *slot != Slot::Leaving);
        Place {
            new: staying().find(|(run, _)| Some(*run) == self.current).map(|(_, slot)| slot),
            old: staying().filter(|(run, _)| Some(*run) != self.current).collect(),
            has_leaving: all().any(|(_, slot)| slot == Slot::Leaving),
        }
    }

    /// Of those that are `due` after a failure, the ones that the surplus has room for.
    pub fn restarts(&self, slots: &Slots, due: impl Iterator<Item = (RunId, u32)>) -> Vec<Move> {
        let live = |slots: &Vec<(RunId, Slot)>| slots.iter().filter(|(_, slot)| *slot != Slot::Down).count();
        let mut counts: BTreeMap<_, _> = slots.iter().map(|(index, slots)| (*index, live(slots))).collect();
        let mut doubled: usize = counts.values().map(|count| count.saturating_sub(1)).sum();
        let has_room = |(_, index): &(RunId, u32)| {
            let count = counts.entry(*index).or_default();
            let has_room = *count == 0 || doubled < self.surplus as usize;
            doubled += usize::from(has_room && *count > 0);
            *count += usize::from(has_room);
            has_room
        };
        due.filter(has_room).map(|(run, index)| Move::Start(run, index)).collect()
    }

    pub fn moves(&self, slots: &Slots) -> Vec<Move> {
        let beyond = slots
            .range(self.wanted..)
            .flat_map(|(index, slots)| slots.iter().map(move |(run, slot)| (*run, *index, *slot)));
        let mut moves: Vec<_> = beyond
            .filter(|(.., slot)| *slot != Slot::Leaving)
            .map(|(run, index, _)| Move::Retire(run, index, Cause::Cancelled))
            .collect();
        let Some(current) = self.current else { return moves };
        let places: Vec<_> = (0..self.wanted).map(|index| self.place(slots.get(&index))).collect();
        let count = |is: fn(&Place) -> bool| places.iter().filter(|place| is(place)).count() as u32;
        let (mut healthy, mut changing) = (count(Place::is_healthy), count(Place::is_changing));
        let mut doubled: u32 =
            slots.range(..self.wanted).map(|(_, slots)| slots.len().saturating_sub(1) as u32).sum();
        for (index, place) in (0..).zip(&places) {
            let is_due = index < self.upgraded;
            let run = if is_due { current } else { self.trusted.unwrap_or(current) };
            let is_empty = place.old.is_empty() && !place.has_leaving;
            let is_free = slots.get(&index).into_iter().flatten().all(|(other, _)| *other != run);
            let may_double = doubled < self.surplus && (is_due || place.old.is_empty());
            if place.new.is_none() && is_free && (is_empty || may_double) {
                doubled += u32::from(!is_empty);
                moves.push(Move::Start(run, index));
            }
            let mut ready = place.old.iter().filter(|(_, slot)| *slot >= Slot::Ready).count();
            for &(run, slot) in place
                .old
                .iter()
                .filter(|(run, _)| is_due || Some(*run) != self.trusted || place.new == Some(Slot::Steady))
            {
                let may_go = match slot {
                    _ if place.new == Some(Slot::Steady) => true,
                    Slot::Ready | Slot::Steady if ready > 1 => Some(run) != self.trusted,
                    Slot::Ready | Slot::Steady => healthy > self.min_healthy,
                    _ if Some(run) != self.trusted => true,
                    Slot::Down | Slot::Placing if healthy == 0 => true,
                    // A cluster's members all fail their checks while it chooses a leader, and must not all go for that.
                    _ => place.new.is_some() || changing < (self.wanted - self.min_healthy).max(1),
                };
                if may_go {
                    ready -= usize::from(slot >= Slot::Ready);
                    healthy -=
                        u32::from(slot >= Slot::Ready && ready == 0 && place.new != Some(Slot::Steady));
                    changing += u32::from(!place.is_changing() && place.new.is_none());
                    moves.push(Move::Retire(run, index, Cause::Replaced));
                }
            }
        }
        moves
    }
}
