//! Keeps large requests from starving. One whose turn it is, and that a smaller one would overtake,
//! reserves room: on nodes, or under the `max` of a queue that is full, where it is called a *gate*.
//!
//! Others may be *guests* in that room if they are expected to leave in time, and are evicted if they do not.

mod backfill;
pub(crate) mod forecast;

use std::collections::BTreeSet;

use neap_spec::{Period, Time};
use slab::Slab;

use self::forecast::Forecast;
use crate::holds::Hold;
use crate::lines::Ask;
use crate::place::{Draft, Places};
use crate::tree::ROOT;
use crate::vector::Vector;
use crate::{Eviction, Scheduler};

/// Once this much of the cluster is reserved, only a queue that has nothing reserved gets more: reserved room is partly idle.
const BUDGET: f64 = 0.15;
/// The most reservations, with one more for every hundred nodes: each costs as much as ten grants.
const RESERVATIONS: usize = 12;
/// Up to this many are looked at in every pass, so that a small cluster misses no chance of a guest.
pub(crate) const FEW_RESERVATIONS: usize = 4;
/// Nodes compared for each reservation, beyond two for each member.
const SAMPLE: usize = 16;
/// A reservation looks for better nodes no sooner than this, in case it waits on a task that never ends.
const REPLAN: Period = Period::seconds(10);
/// A reservation whose start is still unknown after this long may have to give up its turn, for as long again.
const STUCK: Period = Period::seconds(3600);
/// In a queue that runs more tasks than this, room frees so quickly that it is not worth forecasting.
const FORECAST_HOLDS: usize = 128;

pub(crate) struct Reservation {
    pub ask: usize,
    size: Vector,
    made_at: Time,
    /// When it expects to start, and whether that is known rather than guessed.
    pub start: (Time, bool),
    /// Empty while it waits for a gate.
    places: Places,
    needs: Vec<(usize, Vector)>,
    gates: Vec<usize>,
    pub guests: Vec<usize>,
    replan_at: Time,
    /// A gate is on a queue's own account, and is not held to the budget.
    is_budgeted: bool,
}

#[derive(Default)]
pub(crate) struct Reservations {
    pub all: Slab<Reservation>,
    pub dirty: BTreeSet<usize>,
    /// Those whose room might take another guest.
    inviting: BTreeSet<usize>,
    replans: BTreeSet<(Time, usize)>,
    budgeted: Vector,
    budgeted_count: usize,
    gate_count: usize,
}

impl Reservations {
    pub fn next_replan(&self) -> Option<Time> {
        self.replans.first().map(|(at, _)| *at)
    }
}

impl Scheduler {
    pub(crate) fn begin_reserving(&mut self) {
        if self.reservations.all.len() <= FEW_RESERVATIONS {
            self.reservations.dirty.extend(self.reservations.all.iter().map(|(id, _)| id));
        }
        while let Some(&(at, id)) = self.reservations.replans.first()
            && at <= self.now
        {
            self.reservations.replans.pop_first();
            if self.is_stuck_in_the_way(id) {
                let ask = self.reservations.all[id].ask;
                self.drop_reservation(id);
                let ask = &mut self.asks[ask];
                (ask.reserves_from, ask.turns_given_up) = (self.now + STUCK, ask.turns_given_up + 1);
                continue;
            }
            self.choose_nodes(id);
            self.reservations.dirty.insert(id);
            self.plan_again_later(id);
        }
    }

    /// Whether it has long waited for tasks that may never end, while another request may not reserve because of it.
    fn is_stuck_in_the_way(&self, id: usize) -> bool {
        let reservation = &self.reservations.all[id];
        let own = &self.asks[reservation.ask];
        // Its patience doubles each time, or two that are only slow would take turns for ever.
        let is_stuck =
            !reservation.start.1 && reservation.made_at + Period(STUCK.0 << own.turns_given_up) <= self.now;
        let is_kept_out = |ask: &Ask| {
            let is_neighbour = self.tree.work(ask.lane) == self.tree.work(own.lane);
            ask.reservation.is_none()
                && (self.has_most_reservations() || is_neighbour && !self.is_within_budget(ask))
        };
        is_stuck
            && reservation.is_budgeted
            && self.first(ROOT, &self.classes.possible.without(&self.classes.fitting), is_kept_out).is_some()
    }

    /// Called before `next` is granted. Returns whether some request ahead of it has reserved room instead.
    pub(crate) fn reserve_if_overtaken(&mut self, next: usize) -> bool {
        let (possible, now) = (&self.classes.possible, self.now);
        let may_reserve = |ask: &Ask| ask.reservation.is_none() && ask.reserves_from <= now;
        for id in self.tree.path(self.asks[next].lane).collect::<smallvec::SmallVec<[_; 8]>>() {
            let branch = &self.tree.branches[id];
            if branch.limits.is_capped && branch.gate.is_none() && branch.wanted != branch.ready {
                let fit_alone = self.classes.within(&branch.limits.max).and(possible);
                let head = self
                    .first(id, &fit_alone, may_reserve)
                    .filter(|head| !branch.ready.contains(self.asks[*head].class));
                if let Some(head) = head.filter(|head| self.is_within_limits(*head)) {
                    self.reserve(head, false);
                    return true;
                }
            }
        }
        if self.tree.has_reserves
            && let Some(head) = self.first(ROOT, possible, may_reserve)
        {
            let size = self.classes.all[self.asks[head].class].size;
            let mut full =
                self.tree.rooms(self.asks[head].lane, true).filter(|(_, room)| !size.fits_in(room));
            if full.next().is_some_and(|(id, _)| self.tree.branches[id].gate.is_none())
                && self.is_within_limits(head)
            {
                drop(full);
                self.reserve(head, false);
                return true;
            }
        }
        if self.has_most_reservations()
            || !self.tree.branches[ROOT].ready.meets(&possible.without(&self.classes.fitting))
        {
            return false;
        }
        let fits = |ask: &Ask| self.classes.fitting.contains(ask.class);
        let head = self
            .first(ROOT, possible, |ask| may_reserve(ask) && (fits(ask) || self.is_within_budget(ask)))
            .filter(|head| !fits(&self.asks[*head]));
        head.is_some_and(|head| self.reserve_within_budget(head))
    }

    /// Whether its queues would let it in if they held nothing else.
    fn is_within_limits(&self, ask: usize) -> bool {
        let (size, lane) = (self.classes.all[self.asks[ask].class].size, self.asks[ask].lane);
        self.tree.limits(lane, true).all(|(id, max, taken)| {
            let branch = &self.tree.branches[id];
            size.fits_in(&(max - (taken - branch.settled_use())))
        })
    }

    fn has_most_reservations(&self) -> bool {
        self.reservations.budgeted_count >= RESERVATIONS + self.cluster.nodes.len() / 100
    }

    fn is_within_budget(&self, ask: &Ask) -> bool {
        let Reservations { budgeted, all, .. } = &self.reservations;
        let is_of_its_queue = |(_, other): (_, &Reservation)| {
            other.is_budgeted && self.tree.work(self.asks[other.ask].lane) == self.tree.work(ask.lane)
        };
        budgeted.share_of(&self.tree.total) < BUDGET || !all.iter().any(is_of_its_queue)
    }

    pub(crate) fn reserve_within_budget(&mut self, ask: usize) -> bool {
        if self.has_most_reservations()
            || !self.is_within_budget(&self.asks[ask])
            || self.asks[ask].reservation.is_some()
            || self.asks[ask].reserves_from > self.now
        {
            return false;
        }
        let id = self.reserve(ask, true);
        self.choose_nodes(id);
        let has_nodes = !self.reservations.all[id].places.is_empty();
        if !has_nodes {
            self.give_up(id);
        }
        has_nodes
    }

    fn reserve(&mut self, ask: usize, is_budgeted: bool) -> usize {
        let (size, now) = (self.classes.all[self.asks[ask].class].size, self.now);
        let (places, needs, gates, guests) = Default::default();
        let reservation = Reservation {
            ask,
            size,
            made_at: now,
            start: (now, false),
            places,
            needs,
            gates,
            guests,
            replan_at: now,
            is_budgeted,
        };
        let id = self.reservations.all.insert(reservation);
        self.asks[ask].reservation = Some(id);
        if is_budgeted {
            self.reservations.budgeted += size;
            self.reservations.budgeted_count += 1;
        }
        self.tree.charge(self.asks[ask].lane, &self.classes, |branch| branch.standing += size);
        self.reservations.dirty.insert(id);
        id
    }

    fn plan_again_later(&mut self, id: usize) {
        let reservation = &mut self.reservations.all[id];
        self.reservations.replans.remove(&(reservation.replan_at, id));
        reservation.replan_at = reservation.start.0.max(self.now + REPLAN);
        self.reservations.replans.insert((reservation.replan_at, id));
    }

    pub(crate) fn drop_reservation(&mut self, id: usize) {
        self.set_places(id, Places::new());
        self.set_gates(id, Vec::new());
        let reservation = self.reservations.all.remove(id);
        reservation.guests.iter().for_each(|guest| self.holds.all[*guest].guest_of = None);
        self.asks[reservation.ask].reservation = None;
        self.tree.charge(self.asks[reservation.ask].lane, &self.classes, |branch| {
            branch.standing -= reservation.size
        });
        let Reservations { dirty, inviting, replans, budgeted, budgeted_count, .. } = &mut self.reservations;
        (_, _, _) = (dirty.remove(&id), inviting.remove(&id), replans.remove(&(reservation.replan_at, id)));
        if reservation.is_budgeted {
            *budgeted -= reservation.size;
            *budgeted_count -= 1;
        }
    }

    pub(crate) fn drop_reservations(&mut self) {
        self.reservations
            .all
            .iter()
            .map(|(id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.drop_reservation(id));
    }

    /// A new request takes the turn of any in its queue that have reserved room at a lower priority.
    pub(crate) fn make_way_for(&mut self, ask: usize) {
        if self.review.prioritised_jobs > 0 {
            let is_outranked = |(_, reservation): &(_, &Reservation)| {
                self.outranks(&self.asks[ask], &self.asks[reservation.ask])
            };
            let outranked: Vec<_> =
                self.reservations.all.iter().filter(is_outranked).map(|(id, _)| id).collect();
            outranked.into_iter().for_each(|id| self.drop_reservation(id));
        }
    }

    pub(crate) fn outranks(&self, one: &Ask, other: &Ask) -> bool {
        let priority = |ask: &Ask| self.jobs[&ask.request.ticket.run].key().priority.0;
        self.tree.work(one.lane) == self.tree.work(other.lane) && priority(one) > priority(other)
    }

    pub(crate) fn gates_changed(&mut self, lane: usize) {
        if self.reservations.gate_count > 0 {
            self.reservations.dirty.extend(self.tree.path(lane).filter_map(|id| self.tree.branches[id].gate));
        }
    }

    /// Each with the room to keep there.
    fn set_gates(&mut self, id: usize, gates: Vec<(usize, Vector)>) {
        let before = std::mem::replace(
            &mut self.reservations.all[id].gates,
            gates.iter().map(|(gate, _)| *gate).collect(),
        );
        self.reservations.gate_count = self.reservations.gate_count + gates.len() - before.len();
        let opened = before
            .into_iter()
            .filter(|old| gates.iter().all(|(gate, _)| gate != old))
            .map(|gate| (gate, None));
        for (gate, kept) in opened.chain(gates.iter().map(|(gate, kept)| (*gate, Some(*kept)))) {
            let branch = &mut self.tree.branches[gate];
            (branch.gate, branch.kept) = (kept.map(|_| id), kept.unwrap_or_default());
            self.tree.spread(gate, &self.classes);
        }
    }

    fn set_places(&mut self, id: usize, places: Places) {
        let needs = self.needs(&self.asks[self.reservations.all[id].ask], &places);
        self.reservations.all[id].places = places;
        for (node, _) in std::mem::replace(&mut self.reservations.all[id].needs, needs.clone()) {
            (self.cluster.nodes[node].reservation, self.cluster.nodes[node].kept) = (None, Vector::ZERO);
            self.node_changed(node);
            self.classes.note_gain(node);
        }
        needs.into_iter().for_each(|(node, _)| self.cluster.nodes[node].reservation = Some(id));
    }

    pub(crate) fn node_forecast(&self, node: usize, need: Vector, since: Time) -> Forecast {
        let node = &self.cluster.nodes[node];
        Forecast::new(
            need,
            node.eventually_free(),
            node.holds.iter().map(|hold| &self.holds.all[*hold]),
            since,
            self.now,
        )
    }

    /// `None` if the branch runs too many tasks to look at.
    pub(crate) fn gate_forecast(
        &self,
        gate: usize,
        room: Vector,
        need: Vector,
        since: Time,
    ) -> Option<Forecast> {
        let holds: Vec<_> = self.tree.holds(gate).take(FORECAST_HOLDS + 1).collect();
        (holds.len() <= FORECAST_HOLDS).then(|| {
            Forecast::new(need, room, holds.iter().map(|hold| &self.holds.all[*hold]), since, self.now)
        })
    }

    /// Takes the nodes, of a sample and those that it has, that will have room soonest.
    fn choose_nodes(&mut self, id: usize) {
        let start = self.cluster.next_start();
        let reservation = &self.reservations.all[id];
        let ask = &self.asks[reservation.ask];
        if reservation.places.is_empty() && !self.fits_in_queues(reservation, &reservation.guests) {
            return;
        }
        let soonest = |draft: &Draft, part: usize, node: usize| {
            let need =
                Some(draft.need(part, node)).filter(|need| need.fits_in(&self.cluster.nodes[node].size))?;
            self.node_forecast(node, need, reservation.made_at).start(self.now).map(|(at, _)| at)
        };
        // For each part, its candidates with their tiers, and when each would have room for one more member.
        let mut candidates = vec![None::<Vec<_>>; ask.classes.len()];
        let pick = |draft: &Draft, part: usize| {
            if draft.places.is_empty() {
                candidates.fill(None);
            }
            let candidates = candidates[part].get_or_insert_with(|| {
                let tiers = self.classes.tiers(ask.classes[part]);
                let sample = tiers.iter().enumerate().flat_map(|(rank, tier)| {
                    let own =
                        reservation.needs.iter().map(|(node, _)| *node).filter(|node| tier.contains(*node));
                    let others = tier
                        .common_from(tier, start)
                        .filter(|node| self.cluster.nodes[*node].reservation.is_none());
                    let others = others.filter(|node| {
                        draft.size(part).fits_in(&self.cluster.nodes[*node].size)
                            && draft.broken_rule(part, *node).is_none()
                    });
                    own.chain(others.take(SAMPLE + 2 * ask.members() as usize)).map(move |node| (node, rank))
                });
                sample.map(|(node, rank)| (node, rank, soonest(draft, part, node))).collect()
            });
            let previous = draft.places.last().map(|(_, node)| *node);
            candidates
                .iter_mut()
                .filter(|(node, ..)| Some(*node) == previous)
                .for_each(|(node, _, at)| *at = soonest(draft, part, *node));
            let open = candidates
                .iter()
                .filter(|(node, _, at)| at.is_some() && draft.broken_rule(part, *node).is_none());
            let tightness = |node: usize| draft.tightness(part, node, self.cluster.nodes[node].size);
            open.min_by_key(|(node, rank, at)| (tightness(*node), *at, *rank)).map(|(node, ..)| *node)
        };
        let hosts = |part| {
            let nodes = self.nodes_for(ask, part).map(|node| (node, &self.cluster.nodes[node]));
            let open = nodes.filter(|(_, state)| state.reservation.is_none_or(|owner| owner == id));
            open.map(|(node, state)| (node, state.size - state.promised))
        };
        let places = Draft::new(self, ask).complete_somehow(pick, hosts);
        if let Some(places) = places.ok().filter(|places| *places != reservation.places) {
            self.set_places(id, places);
        }
    }

    pub(crate) fn tend_reservations(&mut self) {
        while let Some(id) = self.reservations.dirty.pop_first() {
            self.tend(id);
            self.reservations.dirty.remove(&id);
        }
        self.keep_promises();
    }

    /// Starts a reservation's request if it can, and otherwise brings up to date what it keeps.
    fn tend(&mut self, id: usize) {
        if self.reservations.all[id].places.is_empty() {
            self.choose_nodes(id);
        }
        let reservation = &self.reservations.all[id];
        if reservation.places.is_empty()
            && self.fits_in_queues(reservation, &[])
            && !self.has_reserved_nodes()
        {
            return self.give_up(id);
        }
        let (ask, size, made_at) = (reservation.ask, reservation.size, reservation.made_at);
        if let Some(evicted) = self.guests_in_the_way(id) {
            let (places, lane) = (reservation.places.clone(), self.asks[ask].lane);
            if !Draft::new(self, &self.asks[ask]).allows(&places) {
                return self.give_up(id);
            }
            let reason = Eviction::Reservation(self.asks[ask].request.ticket.run);
            let grace = self.tree.policy(lane).preemption.grace();
            evicted.into_iter().for_each(|guest| self.evict_with_gang(guest, grace, &reason));
            return self.promise(ask, places);
        }

        let on_nodes: Vec<_> = reservation
            .needs
            .iter()
            .map(|(node, need)| (*node, self.node_forecast(*node, *need, made_at)))
            .collect();
        let is_gated = |(gate, room): &(usize, Vector)| match self.tree.branches[*gate].gate {
            Some(other) => other == id,
            None => !size.fits_in(room),
        };
        let gates = self.tree.rooms(self.asks[ask].lane, true).filter(is_gated);
        let gates: Vec<_> =
            gates.map(|(gate, room)| (gate, self.gate_forecast(gate, room, size, made_at))).collect();
        let forecasts = on_nodes
            .iter()
            .map(|(_, forecast)| Some(forecast))
            .chain(gates.iter().map(|(_, forecast)| forecast.as_ref()));
        let starts = forecasts.map(|forecast| {
            forecast.and_then(|forecast| forecast.start(self.now)).unwrap_or((self.now, false))
        });
        let Some(start) = starts.reduce(|one, other| (one.0.max(other.0), one.1 && other.1)) else {
            return self.give_up(id);
        };

        for (node, forecast) in on_nodes {
            let (kept, before) = (forecast.keep(start.0), self.cluster.nodes[node].kept);
            if kept != before {
                self.cluster.nodes[node].kept = kept;
                self.node_changed(node);
                if !before.fits_in(&kept) {
                    self.classes.note_gain(node);
                }
            }
        }
        let kept = |forecast: Option<Forecast>| forecast.map_or(size, |forecast| forecast.keep(start.0));
        self.set_gates(id, gates.into_iter().map(|(gate, forecast)| (gate, kept(forecast))).collect());
        self.reservations.all[id].start = start;
        self.reservations.inviting.insert(id);
        if self.reservations.all[id].replan_at <= self.now {
            self.plan_again_later(id);
        }
    }

    /// What some holds have, but for those that are leaving already.
    fn held_by(&self, holds: &[usize], counts: impl Fn(&Hold) -> bool) -> Vector {
        holds
            .iter()
            .map(|hold| &self.holds.all[*hold])
            .filter(|hold| !hold.is_leaving && counts(hold))
            .map(|hold| hold.size)
            .sum()
    }

    /// Whether its queues would have room for it if some holds were gone.
    fn fits_in_queues(&self, reservation: &Reservation, gone: &[usize]) -> bool {
        self.tree.limits(self.asks[reservation.ask].lane, true).all(|(gate, max, taken)| {
            let freed = self.held_by(gone, |hold| self.tree.path(hold.lane).any(|above| above == gate));
            reservation.size.fits_in(&(max - (taken - freed)))
        })
    }

    /// For a reservation that has found no nodes. They may only be reserved by others, and be free of that at any moment.
    fn give_up(&mut self, id: usize) {
        let ask = self.reservations.all[id].ask;
        self.drop_reservation(id);
        self.raise_barriers(ask);
        self.asks[ask].reserves_from = self.now + if self.has_reserved_nodes() { Period(1) } else { REPLAN };
    }

    fn has_reserved_nodes(&self) -> bool {
        self.reservations.all.iter().any(|(_, reservation)| !reservation.places.is_empty())
    }

    /// The guests that must go for it to start, if only guests are in its way: the latest first, and no more than need be.
    fn guests_in_the_way(&self, id: usize) -> Option<Vec<usize>> {
        let reservation =
            Some(&self.reservations.all[id]).filter(|reservation| !reservation.places.is_empty())?;
        let has_room_without = |gone: &[usize]| {
            let has_room = |(node, need): &(usize, Vector)| {
                need.fits_in(
                    &(self.cluster.nodes[*node].eventually_free()
                        + self.held_by(gone, |hold| hold.node == *node)),
                )
            };
            reservation.needs.iter().all(has_room) && self.fits_in_queues(reservation, gone)
        };
        let mut evicted: Vec<_> =
            reservation.guests.iter().copied().filter(|guest| !self.holds.all[*guest].is_leaving).collect();
        if !has_room_without(&evicted) {
            return None;
        }
        for guest in evicted.clone() {
            let others: Vec<_> = evicted.iter().copied().filter(|other| *other != guest).collect();
            if has_room_without(&others) {
                evicted = others;
            }
        }
        Some(evicted)
    }
}
