//! Why a request waits. Nothing is recorded for this: it is worked out from the state when somebody asks.

use std::collections::BTreeMap;

use neap_spec::{Name, Period, QueuePath, Resources, RunId, Time};

use crate::lines::Ask;
use crate::nodes::Rejection;
use crate::place::Draft;
use crate::tree::{Kind, ROOT};
use crate::vector::Vector;
use crate::{Job, Request, Role, Scheduler, Ticket};

const HOLDERS: usize = 3;

/// The one reason that binds. Amounts are as people read them.
#[derive(Clone, Debug, PartialEq)]
pub enum Blocked {
    /// Nothing keeps it out.
    Ready,
    /// It has room, as soon as the tasks that were evicted for it have left.
    Reclaiming,
    /// A queue's `max`, or with a user, its `per_user`.
    Limit {
        queue: QueuePath,
        user: Option<Name>,
        resource: String,
        used: String,
        max: String,
        asked: String,
        is_too_large: bool,
    },
    /// The room that it needs is in the `reserve` of other queues.
    OthersReserve { resource: String, idle: String },
    /// The room that it needs is kept for a run whose turn came first.
    Reserved { run: RunId, queue: QueuePath, until: Option<Time> },
    /// How many nodes fail by each rule. For a gang, `placed` of its `members` would fit.
    Nodes { asked: Resources, rejections: Vec<(Rejection, usize)>, placed: u32, members: u32 },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub run: RunId,
    pub queue: QueuePath,
    pub resources: Resources,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    pub blocked: Blocked,
    /// The runs that hold most of the room that it waits for.
    pub holders: Vec<Holder>,
    /// Tasks that stand before it in its queue.
    pub ahead: u64,
    pub has_reservation: bool,
    /// From the timeouts and past durations of what is in its way, if those are known.
    pub start: Option<Time>,
    /// When others will be evicted for its queue or its priority.
    pub reclaims_at: Option<Time>,
}

impl Scheduler {
    pub fn blocked(&self, ticket: Ticket) -> Option<Blocked> {
        self.tickets.get(&ticket).map(|id| self.obstacle(&self.asks[*id]).0)
    }

    /// Takes time in proportion to the backlog.
    pub fn explain(&self, ticket: Ticket) -> Option<Explanation> {
        let id = *self.tickets.get(&ticket)?;
        let ask = &self.asks[id];
        let (blocked, full_queue) = self.obstacle(ask);
        let key = |id, ask: &Ask| (self.jobs[&ask.request.ticket.run].key(), ask.key(id));
        let is_ahead = |(other_id, other): &(usize, &Ask)| {
            self.tree.work(other.lane) == self.tree.work(ask.lane) && key(*other_id, other) < key(id, ask)
        };
        let ahead: Vec<_> = self.asks.iter().filter(is_ahead).map(|(_, other)| other).collect();
        let reservation = ask.reservation.map(|reservation| &self.reservations.all[reservation]);
        let start = match (&blocked, reservation) {
            (Blocked::Ready | Blocked::Reclaiming, _) => None,
            (_, Some(reservation)) => {
                Some(reservation.start).filter(|(_, is_known)| *is_known).map(|(at, _)| at)
            }
            (Blocked::Nodes { rejections, .. }, None)
                if rejections.iter().any(|(rejection, _)| matches!(rejection, Rejection::Constraint(_))) =>
            {
                None
            }
            (_, None) => self.estimate_start(ask, &ahead),
        };
        Some(Explanation {
            holders: if matches!(blocked, Blocked::Limit { .. } | Blocked::Nodes { .. }) {
                self.holders(ask, full_queue)
            } else {
                Vec::new()
            },
            ahead: ahead.iter().map(|other| u64::from(other.left) * u64::from(other.tasks())).sum(),
            has_reservation: reservation.is_some(),
            reclaims_at: self.reclaims_at(ask.lane),
            start,
            blocked,
        })
    }

    /// What `explain` would say of a request of a job that is not open. Nobody's turn is affected.
    pub fn explain_new(&mut self, job: &Job, request: Request) -> Option<Explanation> {
        let ticket = request.ticket;
        self.open(ticket.run, job);
        let id = self.join_line(request);
        let explanation = self
            .explain(ticket)
            .map(|explanation| Explanation { reclaims_at: self.would_reclaim_at(id), ..explanation });
        self.change_ask(id, |ask| ask.left = 0);
        self.close(ticket.run);
        explanation
    }

    /// With the branch whose limit binds, if one does.
    fn obstacle(&self, ask: &Ask) -> (Blocked, Option<usize>) {
        let size = self.classes.all[ask.class].size;
        if ask.promised > 0 {
            return (Blocked::Reclaiming, None);
        }
        let is_others = |reservation: &usize| Some(*reservation) != ask.reservation;
        for (id, room) in
            self.tree.rooms(ask.lane, false).filter(|_| self.classes.possible.contains(ask.class))
        {
            let branch = &self.tree.branches[id];
            let amount = |resource: usize, of: Vector| self.dimensions.describe(resource, of.0[resource]);
            if let Some(resource) =
                (size - branch.limits.max).first_resource().or((size - branch.room()).first_resource())
            {
                let user = if let Kind::Lane(user, _) = &branch.kind { Some(user.clone()) } else { None };
                let [(resource, used), (_, max), (_, asked)] =
                    [branch.limits.max - branch.room(), branch.limits.max, size]
                        .map(|of| amount(resource, of));
                return (
                    Blocked::Limit {
                        queue: self.tree.queue_path(id),
                        user,
                        resource,
                        used,
                        max,
                        asked,
                        is_too_large: !size.fits_in(&branch.limits.max),
                    },
                    Some(id),
                );
            }
            let is_node_bound = id == ROOT && !self.classes.fitting.contains(ask.class);
            if let Some(resource) = (size - room).first_resource().filter(|_| !is_node_bound) {
                let (resource, idle) = amount(resource, branch.idle_beneath);
                return (Blocked::OthersReserve { resource, idle }, None);
            }
            if let Some(reservation) =
                branch.gate.filter(is_others).filter(|_| !size.fits_in(&(room - branch.kept)))
            {
                return (self.reserved_by(reservation), None);
            }
        }

        let Err(places) = Draft::new(self, ask).on_available_room(0) else { return (Blocked::Ready, None) };
        let placed = |part: usize| places.iter().filter(|(other, _)| *other == part).count() as u32;
        // The search stops at the first part that fails, so one that is not placed may well have room.
        let has_room = |part: &usize| {
            let size = self.classes.all[ask.classes[*part]].size;
            self.nodes_for(ask, *part).any(|node| size.fits_in(&self.cluster.nodes[node].available()))
        };
        let unplaced = (0..ask.classes.len()).filter(|part| placed(*part) < ask.request.parts[*part].count);
        let part = unplaced.min_by_key(has_room).unwrap_or(0);
        let (draft, mut rejections) = (Draft::new(self, ask), BTreeMap::new());
        let is_outside = ask.request.parts[part].is_outside();
        for (position, node) in self.cluster.present().filter(|(_, node)| node.spec.is_outside == is_outside)
        {
            let taken: Vector = places
                .iter()
                .filter(|(_, other)| *other == position)
                .map(|(part, _)| draft.size(*part))
                .sum();
            let need = draft.size(part) + taken;
            let by_rule = self
                .classes
                .rule(ask.classes[part])
                .and_then(|state| self.cluster.judge(&state.rule, node).err());
            let rejection = match (
                by_rule,
                draft.broken_rule(part, position),
                (need - node.unpromised()).first_resource(),
            ) {
                (Some(rejection), ..) => rejection,
                _ if !draft.size(part).fits_in(&node.size) => Rejection::TooSmall,
                (_, Some(check), _) => Rejection::Constraint(check.describe()),
                (.., Some(resource)) => Rejection::Short(self.dimensions.describe(resource, 0).0),
                _ if need.fits_in(&node.available()) => Rejection::Constraint("its gang's rules".into()),
                _ => match node.reservation.filter(is_others) {
                    Some(reservation) if ask.request.ticket.role != Role::Gang => {
                        return (self.reserved_by(reservation), None);
                    }
                    Some(_) => Rejection::Reserved,
                    None => Rejection::Short("room for the whole gang".into()),
                },
            };
            *rejections.entry(rejection).or_insert(0) += 1;
        }
        let (asked, rejections) =
            (ask.request.parts[part].resources.clone(), rejections.into_iter().collect());
        (Blocked::Nodes { asked, rejections, placed: places.len() as u32, members: ask.members() }, None)
    }

    fn reserved_by(&self, reservation: usize) -> Blocked {
        let reservation = &self.reservations.all[reservation];
        let (ask, (until, is_known)) = (&self.asks[reservation.ask], reservation.start);
        Blocked::Reserved {
            run: ask.request.ticket.run,
            queue: self.tree.queue_path(ask.lane),
            until: is_known.then_some(until),
        }
    }

    fn usable_nodes(&self, ask: &Ask) -> impl Iterator<Item = usize> {
        let class = ask.classes[0];
        self.nodes_for(ask, 0)
            .filter(move |node| self.classes.all[class].size.fits_in(&self.cluster.nodes[*node].size))
    }

    fn holders(&self, ask: &Ask, full_queue: Option<usize>) -> Vec<Holder> {
        let holds: Vec<_> = match full_queue {
            Some(branch) => self.tree.holds(branch).collect(),
            None => self
                .usable_nodes(ask)
                .flat_map(|node| self.cluster.nodes[node].holds.iter().copied())
                .collect(),
        };
        let mut by_run = BTreeMap::<_, Vector>::new();
        holds
            .into_iter()
            .map(|hold| &self.holds.all[hold])
            .for_each(|hold| *by_run.entry((hold.ticket.run, hold.lane)).or_default() += hold.size);
        let mut by_run: Vec<_> = by_run.into_iter().collect();
        by_run.sort_by(|(_, one), (_, other)| {
            other.share_of(&self.tree.total).total_cmp(&one.share_of(&self.tree.total))
        });
        let holder = |((run, lane), held)| Holder {
            run,
            queue: self.tree.queue_path(lane),
            resources: self.dimensions.resources(held),
        };
        by_run.into_iter().take(HOLDERS).map(holder).collect()
    }

    /// When the first room opens, and then the work ahead of it at the pace of its queue.
    fn estimate_start(&self, ask: &Ask, ahead: &[&Ask]) -> Option<Time> {
        let size = self.classes.all[ask.class].size;
        let known = |forecast: crate::reserve::forecast::Forecast| {
            forecast.start(self.now).filter(|(_, is_known)| *is_known).map(|(at, _)| at)
        };
        let mut start = self
            .usable_nodes(ask)
            .filter_map(|node| known(self.node_forecast(node, size, self.now)))
            .min()?;
        for (gate, room) in self.tree.rooms(ask.lane, true).filter(|(_, room)| !size.fits_in(room)) {
            start = start.max(known(self.gate_forecast(gate, room, size, self.now)?)?);
        }
        let cpu = |ask: &Ask| self.classes.all[ask.class].size.0[0] as f64;
        let work = ahead
            .iter()
            .map(|other| Some(other.request.estimate?.0 as f64 * f64::from(other.left) * cpu(other)))
            .sum::<Option<f64>>()?;
        let widest = ahead.iter().map(|other| cpu(other)).fold(cpu(ask), f64::max);
        let pace = widest.max(self.tree.branches[self.tree.work(ask.lane)].used.0[0] as f64);
        Some(start + Period((work / pace) as u64))
    }
}
