//! Room that is in use: granting it, evicting from it, and taking it back.

use std::sync::Arc;

use neap_spec::{Name, Period, Placement, Resources, RunId, Time};
use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;

use crate::constraints::{self, Group};
use crate::place::Places;
use crate::tree::Branch;
use crate::vector::{Vector, WIDTH};
use crate::{Decision, Eviction, Role, Scheduler, Ticket};

/// It may be given out again once it has been released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HoldId(pub(crate) usize);

/// A task that was started before this scheduler knew of it.
pub struct Running {
    pub ticket: Ticket,
    pub step: usize,
    pub node: Name,
    pub resources: Resources,
    pub placement: Option<Arc<Placement>>,
    pub since: Time,
    pub estimate: Option<Period>,
}

/// What the end of a task says about its node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Succeeded,
    Failed,
    /// Nothing: it was stopped, or passed a limit of its own.
    Stopped,
}

pub(crate) struct Hold {
    pub size: Vector,
    pub lane: usize,
    pub node: usize,
    pub priority: i32,
    pub is_leaving: bool,
    pub since: Time,
    pub expected_end: Option<Time>,
    pub ticket: Ticket,
    /// The reservation whose room it fills.
    pub guest_of: Option<usize>,
    pub placement: Option<Arc<Placement>>,
    groups: Vec<Group>,
    /// Its positions in its lane's and its node's lists.
    in_lane: usize,
    in_node: usize,
}

#[derive(Default)]
pub(crate) struct Holds {
    pub all: Slab<Hold>,
    /// The members of each gang, the elastic ones too, by run and first step.
    gangs: FxHashMap<(RunId, usize), Vec<usize>>,
    /// Holds of resources that no node had yet when they were adopted.
    unmeasured: FxHashMap<usize, Resources>,
}

impl Hold {
    fn gang(&self) -> Option<(RunId, usize)> {
        match self.ticket.role {
            Role::Single => None,
            Role::Gang => Some((self.ticket.run, self.ticket.step)),
            Role::Elastic { gang } => Some((self.ticket.run, gang)),
        }
    }
}

impl Holds {
    /// What must go if this hold does: a gang is never left below its minimum.
    pub fn unit(&self, id: usize) -> SmallVec<[usize; 1]> {
        match self.all[id].gang().filter(|_| self.all[id].ticket.role == Role::Gang) {
            Some(gang) => {
                self.gangs[&gang].iter().copied().filter(|member| !self.all[*member].is_leaving).collect()
            }
            None => [id].into(),
        }
    }
}

impl Scheduler {
    /// Its job must be open.
    pub fn adopt(&mut self, running: Running) -> HoldId {
        let (size, node) = (self.dimensions.vector(&running.resources), self.cluster.position(&running.node));
        let id = self.hold(running.ticket, running.step, node, size, running.placement, running.since);
        self.holds.all[id].expected_end = running.estimate.map(|estimate| running.since + estimate);
        self.holds.unmeasured.extend((size.0[WIDTH - 1] > 0).then_some((id, running.resources)));
        HoldId(id)
    }

    /// Starts one grant of a request, and returns the last of its holds.
    pub(crate) fn grant(&mut self, id: usize, places: &Places) -> usize {
        let ask = &self.asks[id];
        let (ticket, lane, expected_end) =
            (ask.request.ticket, ask.lane, ask.request.estimate.map(|estimate| self.now + estimate));
        ask.reservation.inspect(|reservation| self.drop_reservation(*reservation));
        let mut hold = 0;
        for &(part, node) in places {
            let (ask, name) = (&self.asks[id], self.cluster.nodes[node].spec.name.clone());
            let (size, part) = (self.classes.all[ask.classes[part]].size, &ask.request.parts[part]);
            let step = part.step;
            hold = self.hold(ticket, step, node, size, part.placement.clone(), self.now);
            self.holds.all[hold].expected_end = expected_end;
            self.decisions.push(Decision::Start { ticket, step, node: name, hold: HoldId(hold) });
        }
        self.take_turn(lane);
        self.change_ask(id, |ask| ask.left -= 1);
        hold
    }

    fn hold(
        &mut self,
        ticket: Ticket,
        step: usize,
        node: usize,
        size: Vector,
        placement: Option<Arc<Placement>>,
        since: Time,
    ) -> usize {
        let job = &self.jobs[&ticket.run];
        let (lane, priority) = (job.lane, job.priority);
        let groups = placement.as_deref().map(|placement| {
            constraints::memberships(Some(placement), job.family, step, self.tree.tenant(lane))
        });
        let groups = groups.unwrap_or_default();
        self.groups.count(&groups, node, 1);
        let (in_lane, in_node) = (self.tree.branches[lane].holds.len(), self.cluster.nodes[node].holds.len());
        let hold = Hold {
            size,
            lane,
            node,
            priority,
            is_leaving: false,
            since,
            expected_end: None,
            ticket,
            guest_of: None,
            placement,
            groups,
            in_lane,
            in_node,
        };
        let gang = hold.gang();
        let id = self.holds.all.insert(hold);
        gang.inspect(|gang| self.holds.gangs.entry(*gang).or_default().push(id));
        self.tree.branches[lane].holds.push(id);
        self.cluster.nodes[node].holds.push(id);
        let work = self.tree.work(lane);
        *self.tree.branches[work].priorities.entry(priority).or_default() += 1;
        self.account(id, Vector::ZERO, size);
        id
    }

    /// Moves every account that a hold is in from one size to another.
    fn account(&mut self, id: usize, old: Vector, new: Vector) {
        let Hold { lane, node, is_leaving, ticket, .. } = self.holds.all[id];
        let change = |account: &mut Vector| *account = *account + new - old;
        change(&mut self.cluster.nodes[node].used);
        if self.cluster.nodes[node].spec.is_outside {
            change(&mut self.tree.outside);
        }
        if is_leaving {
            change(&mut self.cluster.nodes[node].leaving);
        }
        self.tree.charge(lane, &self.classes, |branch: &mut Branch| {
            change(&mut branch.used);
            change(if is_leaving { &mut branch.leaving } else { &mut branch.standing });
        });
        self.change_job(ticket.run, |job| {
            change(&mut job.used);
            job.has_started = true;
        });
        self.node_changed(node);
        self.gates_changed(lane);
        self.review.has_news = true;
    }

    pub fn release(&mut self, HoldId(id): HoldId, outcome: Outcome, now: Time) {
        self.account(id, self.holds.all[id].size, Vector::ZERO);
        let hold = self.holds.all.remove(id);
        // A drain decides between two calls of `schedule`, and the id is about to be free for another hold.
        self.decisions.retain(|decision| !matches!(decision, Decision::Evict { hold, .. } if hold.0 == id));
        self.classes.note_gain(hold.node);
        self.promises.are_dirty |= hold.is_leaving;
        self.groups.count(&hold.groups, hold.node, -1);
        if !self.holds.unmeasured.is_empty() {
            self.holds.unmeasured.remove(&id);
        }
        if let Some(moved) = remove_at(&mut self.tree.branches[hold.lane].holds, hold.in_lane) {
            self.holds.all[moved].in_lane = hold.in_lane;
        }
        if let Some(moved) = remove_at(&mut self.cluster.nodes[hold.node].holds, hold.in_node) {
            self.holds.all[moved].in_node = hold.in_node;
        }
        if let Some(gang) = hold.gang()
            && let Some(members) = self.holds.gangs.get_mut(&gang)
        {
            members.retain(|member| *member != id);
            if members.is_empty() {
                self.holds.gangs.remove(&gang);
            }
        }
        hold.guest_of
            .inspect(|reservation| self.reservations.all[*reservation].guests.retain(|guest| *guest != id));
        let work = self.tree.work(hold.lane);
        let priorities = &mut self.tree.branches[work].priorities;
        priorities.entry(hold.priority).and_modify(|count| *count -= 1);
        priorities.retain(|_, count| *count > 0);
        self.is_stale |= self.cluster.record(hold.node, hold.ticket.run, outcome, now);
    }

    /// Whether another task like its own could be started on its node, if it were released.
    pub fn is_usable(&self, HoldId(id): HoldId) -> bool {
        let Hold { lane, node, placement, is_leaving, .. } = &self.holds.all[id];
        let node = &self.cluster.nodes[*node];
        !is_leaving
            && node.unavailability().is_none()
            && self.cluster.judge(&self.rule(*lane, placement.as_deref()), node).is_ok()
    }

    /// Makes a hold larger, if its node and its queues have the room. Returns whether they have.
    pub fn grow(&mut self, HoldId(id): HoldId, resources: &Resources) -> bool {
        self.freshen();
        let Hold { size: old, lane, node, .. } = self.holds.all[id];
        let new = self.dimensions.vector(resources).max(old);
        let mut rooms =
            self.tree.rooms(lane, false).map(|(_, room)| room).chain([self.cluster.nodes[node].unpromised()]);
        let has_room = rooms.all(|room| (new - old).fits_in(&room));
        drop(rooms);
        if has_room {
            self.holds.all[id].size = new;
            self.account(id, old, new);
        }
        has_room
    }

    /// For a task that has been told to stop. Its room is counted on, and nothing else is evicted in its place.
    pub fn mark_leaving(&mut self, HoldId(id): HoldId) {
        let size = self.holds.all[id].size;
        if self.holds.all[id].is_leaving {
            return;
        }
        self.account(id, size, Vector::ZERO);
        self.holds.all[id].is_leaving = true;
        self.account(id, Vector::ZERO, size);
        self.classes.note_gain(self.holds.all[id].node);
    }

    pub(crate) fn evict_with_gang(&mut self, id: usize, grace: Period, reason: &Eviction) {
        for member in self.holds.unit(id) {
            if !self.holds.all[member].is_leaving {
                self.mark_leaving(HoldId(member));
                let run = self.holds.all[member].ticket.run;
                self.decisions.push(Decision::Evict {
                    run,
                    hold: HoldId(member),
                    grace,
                    reason: reason.clone(),
                });
            }
        }
    }

    /// A node has brought a resource that tasks had asked for before.
    pub(crate) fn measure_again(&mut self) {
        self.freshen();
        let mut unmeasured: Vec<_> = self
            .holds
            .unmeasured
            .iter()
            .map(|(id, resources)| (*id, self.dimensions.vector(resources)))
            .collect();
        unmeasured.sort_unstable_by_key(|(id, _)| *id);
        for (id, size) in unmeasured {
            let old = std::mem::replace(&mut self.holds.all[id].size, size);
            self.account(id, old, size);
        }
        self.refile(|_, _| true);
    }
}

/// Returns the item that has taken the removed one's position.
fn remove_at(list: &mut Vec<usize>, position: usize) -> Option<usize> {
    list.swap_remove(position);
    list.get(position).copied()
}
