//! Whom to evict for one request. Nobody is, unless the whole request then has a place.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::holds::Hold;
use crate::lines::Ask;
use crate::place::{Draft, Places};
use crate::tree::{Kind, ROOT};
use crate::vector::Vector;
use crate::{Role, Scheduler};

/// Every node of a cluster up to this size is compared.
const SMALL_CLUSTER: usize = 64;
/// On a larger one: how many workable nodes are compared, and how many are looked at in search of them.
const OPTIONS: usize = 4;
const SEARCHED: usize = 64;

pub(super) struct Plan {
    pub places: Places,
    pub victims: Vec<usize>,
    /// Reservations that must yield.
    pub overridden: BTreeSet<usize>,
}

/// Lower is evicted first: elastic members, and then the least work lost.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Cost {
    essential: f64,
    elastic: f64,
}

struct Planner<'a> {
    scheduler: &'a Scheduler,
    ask: &'a Ask,
    /// The branch whose guarantee is claimed, or whose own work has priority.
    claimant: usize,
    may_evict: bool,
    /// Each stands for its whole gang.
    victims: Vec<usize>,
    gone: BTreeSet<usize>,
    freed_on: FxHashMap<usize, Vector>,
    freed_in: FxHashMap<usize, Vector>,
}

impl Scheduler {
    pub(super) fn plan(&self, ask: usize, claimant: usize, may_evict: bool, start: usize) -> Option<Plan> {
        let (ask, (victims, gone, freed_on, freed_in)) = (&self.asks[ask], Default::default());
        let mut planner =
            Planner { scheduler: self, ask, claimant, may_evict, victims, gone, freed_on, freed_in };
        while let Some(full) = planner.full_queue() {
            let weaker =
                planner.weaker_branches(start).into_iter().flat_map(|branch| self.tree.holds(branch));
            let weaker =
                weaker.filter(|hold| self.tree.path(self.holds.all[*hold].lane).any(|above| above == full));
            let compared = if self.cluster.nodes.len() <= SMALL_CLUSTER {
                usize::MAX
            } else {
                SEARCHED + 8 * ask.members() as usize
            };
            planner.free(weaker.take(if may_evict { compared } else { 0 }), |planner| {
                planner.queue_shortage(full)
            })?;
        }
        let places = planner.place(start)?;
        let needs = self.needs(ask, &places);
        let is_short = |planner: &Planner| {
            planner.full_queue().is_some()
                || needs.iter().any(|(node, need)| planner.node_shortage(*node, *need) != Vector::ZERO)
        };
        planner.spare(0, is_short);

        let on_nodes = needs.iter().filter_map(|(node, _)| self.cluster.nodes[*node].reservation);
        let at_gates = self.tree.path(ask.lane).filter_map(|id| self.tree.branches[id].gate);
        let overridden =
            on_nodes.chain(at_gates).filter(|reservation| planner.overrides(*reservation)).collect();
        Some(Plan { places, victims: planner.victims, overridden })
    }
}

impl Planner<'_> {
    fn hold(&self, id: usize) -> &Hold {
        &self.scheduler.holds.all[id]
    }

    /// Whether work of this size in a lane has less right to its room than the claim has.
    fn is_weaker(&self, lane: usize, priority: i32, size: &Vector, is_running: bool) -> bool {
        let tree = &self.scheduler.tree;
        let claimant = &tree.branches[self.claimant];
        if matches!(claimant.kind, Kind::Work(..)) {
            return tree.work(lane) == self.claimant
                && priority < self.scheduler.jobs[&self.ask.request.ticket.run].priority;
        }
        // It must be under a sibling of the claimant, and beyond every guarantee on the way there.
        let Some(depth) = tree.path(lane).position(|id| Some(id) == claimant.parent) else { return false };
        let is_beyond = |id: usize| {
            let branch = &tree.branches[id];
            let is_over = |held: Vector| {
                (self.freed_in.get(&id).map_or(held, |freed| held - *freed) - branch.limits.entitlement)
                    .meets(size)
            };
            // What a queue has only reserved must not cost it a task within its guarantee.
            id != self.claimant && is_over(branch.standing) && (!is_running || is_over(branch.settled_use()))
        };
        // The sibling is asked first: it is the likeliest to say no, and is in the cache.
        let mut way = tree.path(lane).take(depth).skip(2).collect::<SmallVec<[_; 8]>>().into_iter().rev();
        way.all(is_beyond)
    }

    fn overrides(&self, reservation: usize) -> bool {
        let Scheduler { asks, reservations, jobs, classes, .. } = self.scheduler;
        let other = &asks[reservations.all[reservation].ask];
        std::ptr::eq(other, self.ask)
            || self.is_weaker(
                other.lane,
                jobs[&other.request.ticket.run].priority,
                &classes.all[other.class].size,
                false,
            )
    }

    fn node_shortage(&self, node: usize, need: Vector) -> Vector {
        let state = &self.scheduler.cluster.nodes[node];
        let kept = if state.reservation.is_some_and(|reservation| !self.overrides(reservation)) {
            state.kept
        } else {
            Vector::ZERO
        };
        let staying = state.used - state.leaving - self.freed_on.get(&node).copied().unwrap_or_default();
        need - (state.size - staying - state.promised - kept.min(state.eventually_free()))
    }

    fn queue_shortage(&self, id: usize) -> Vector {
        let Scheduler { tree, classes, .. } = self.scheduler;
        let branch = &tree.branches[id];
        let Some((_, max, taken)) = tree.limits(self.ask.lane, true).find(|(other, ..)| *other == id) else {
            return Vector::ZERO;
        };
        let kept = if branch.gate.is_some_and(|reservation| !self.overrides(reservation)) {
            branch.kept.min(max - taken)
        } else {
            Vector::ZERO
        };
        classes.all[self.ask.class].size
            - (max - (taken - self.freed_in.get(&id).copied().unwrap_or_default()) - kept)
    }

    fn full_queue(&self) -> Option<usize> {
        self.scheduler
            .tree
            .rooms(self.ask.lane, true)
            .map(|(id, _)| id)
            .find(|id| self.queue_shortage(*id) != Vector::ZERO)
    }

    fn cost(&self, victim: usize) -> Cost {
        let Scheduler { holds, tree, now, .. } = self.scheduler;
        // A task that has only just started still costs its start.
        let work = |member: &usize| {
            (now.since(self.hold(*member).since).as_secs_f64() + 1.0)
                * self.hold(*member).size.share_of(&tree.total)
        };
        let work = holds.unit(victim).iter().map(work).sum();
        match self.hold(victim).ticket.role {
            Role::Elastic { .. } => Cost { essential: 0.0, elastic: work },
            Role::Single | Role::Gang => Cost { essential: work, elastic: 0.0 },
        }
    }

    fn set_victims(&mut self, victims: Vec<usize>) {
        self.gone.clear();
        self.freed_on.clear();
        self.freed_in.clear();
        self.victims.clear();
        victims.into_iter().for_each(|victim| self.add(victim));
    }

    fn add(&mut self, victim: usize) {
        let Scheduler { holds, tree, .. } = self.scheduler;
        self.victims.push(victim);
        for hold in holds
            .unit(victim)
            .into_iter()
            .filter(|member| self.gone.insert(*member))
            .map(|member| &holds.all[member])
        {
            *self.freed_on.entry(hold.node).or_default() += hold.size;
            tree.path(hold.lane).for_each(|id| *self.freed_in.entry(id).or_default() += hold.size);
        }
    }

    /// Adds the cheapest of `holds` as victims until nothing is short. If that cannot be, it adds none.
    fn free(&mut self, holds: impl Iterator<Item = usize>, shortage: impl Fn(&Self) -> Vector) -> Option<()> {
        let (short, earlier) = (shortage(self), self.victims.len());
        if short == Vector::ZERO {
            return Some(());
        }
        let may_go = |planner: &Self, id: &usize, short: &Vector| {
            planner.may_go(*id) && planner.hold(*id).size.meets(short)
        };
        let candidates: SmallVec<[_; 16]> =
            holds.filter(|id| self.may_evict && may_go(self, id, &short)).collect();
        if !short.fits_in(&candidates.iter().map(|id| self.hold(*id).size).sum()) {
            return None;
        }
        let mut candidates: Vec<_> = candidates.into_iter().map(|id| (self.cost(id), id)).collect();
        candidates.sort_by(|one, other| one.partial_cmp(other).unwrap_or(std::cmp::Ordering::Equal));
        for (_, id) in candidates {
            if may_go(self, &id, &shortage(self)) {
                self.add(id);
            }
            if shortage(self) == Vector::ZERO {
                self.spare(earlier, |planner| shortage(planner) != Vector::ZERO);
                return Some(());
            }
        }
        self.set_victims(self.victims[..earlier].to_vec());
        None
    }

    /// Lets off those of the victims from a position on that turn out not to be needed, the dearest first.
    fn spare(&mut self, from: usize, is_short: impl Fn(&Self) -> bool) {
        let mut victims = self.victims.clone();
        if victims.len() - from < 2 {
            return;
        }
        for position in (from..victims.len()).rev() {
            let spared = victims.remove(position);
            self.set_victims(victims.clone());
            if is_short(self) {
                victims.insert(position, spared);
            }
        }
        self.set_victims(victims);
    }

    /// The branches in which there may be victims, from a different one each time.
    fn weaker_branches(&self, start: usize) -> Vec<usize> {
        let branches = &self.scheduler.tree.branches;
        let siblings = match branches[self.claimant].kind {
            Kind::Work(..) => return vec![self.claimant],
            _ => branches[self.claimant].parent.iter().flat_map(|parent| &branches[*parent].children),
        };
        let is_over = |id: &usize| {
            *id != self.claimant && !branches[*id].standing.fits_in(&branches[*id].limits.entitlement)
        };
        let mut over: Vec<_> = siblings.copied().filter(is_over).collect();
        let turn = start % over.len().max(1);
        over.rotate_left(turn);
        over
    }

    /// A place for each member, with its victims added.
    fn place(&mut self, start: usize) -> Option<Places> {
        let (scheduler, ask, earlier) = (self.scheduler, self.ask, self.victims.clone());
        let draft = Draft::new(scheduler, ask);
        let is_intricate = draft.is_intricate();
        match draft.complete(|draft, part| self.pick_node(draft, part, start)) {
            Ok(places) => return Some(places),
            Err(places) if places.is_empty() || !is_intricate => return None,
            Err(_) => self.set_victims(earlier),
        }
        let hosts =
            |part| scheduler.nodes_for(ask, part).take(SEARCHED).map(|node| (node, self.most_room(node)));
        let places = Draft::new(scheduler, ask).search(hosts)?;
        scheduler.needs(ask, &places).into_iter().try_for_each(|(node, need)| self.free_node(node, need))?;
        Some(places)
    }

    /// What a node would have free if all its weaker tasks went.
    fn most_room(&self, node: usize) -> Vector {
        let state = &self.scheduler.cluster.nodes[node];
        let weaker = state.holds.iter().filter(|id| self.may_evict && self.may_go(**id));
        state.size - self.node_shortage(node, state.size) + weaker.map(|id| self.hold(*id).size).sum()
    }

    fn free_node(&mut self, node: usize, need: Vector) -> Option<()> {
        let holds = self.scheduler.cluster.nodes[node].holds.iter().copied();
        self.free(holds, |planner| planner.node_shortage(node, need))
    }

    fn may_go(&self, id: usize) -> bool {
        let hold = self.hold(id);
        self.is_weaker(hold.lane, hold.priority, &hold.size, true)
            && !hold.is_leaving
            && !self.gone.contains(&id)
    }

    /// The node where a member costs the least, with its victims added.
    fn pick_node(&mut self, draft: &Draft, part: usize, start: usize) -> Option<usize> {
        let Scheduler { cluster, classes, tree, holds, .. } = self.scheduler;
        let is_small = cluster.nodes.len() <= SMALL_CLUSTER;
        let (class, earlier) = (self.ask.classes[part], self.victims.clone());
        let tiers = classes.tiers(class);
        let start = start + 64 * draft.places.len();
        let free = draft
            .places
            .last()
            .map(|(_, node)| *node)
            .into_iter()
            .chain(classes.all[class].nodes.iter().take(OPTIONS));
        // On a large cluster the search begins where the weaker work is, which may be on few of the nodes.
        let weaker = (!is_small).then(|| self.weaker_branches(start)).into_iter().flatten();
        let weaker = weaker
            .flat_map(|branch| tree.holds(branch).skip(start % 8).step_by(1 + start % 3))
            .map(|hold| holds.all[hold].node);
        let likely = free
            .chain(weaker.take(SEARCHED / 2))
            .filter(|node| tiers.iter().any(|tier| tier.contains(*node)));
        let others = tiers.iter().flat_map(|tier| tier.common_from(tier, start));
        // Only a top-level claim is likely to find victims on a node picked at random.
        let others = others.take(if is_small || tree.branches[self.claimant].parent == Some(ROOT) {
            SEARCHED
        } else {
            OPTIONS
        });

        let mut seen = rustc_hash::FxHashSet::default();
        let (mut best, mut options) = (None::<(Cost, usize, Vec<usize>)>, 0);
        for node in
            likely.chain(others).filter(|node| seen.insert(*node) && draft.broken_rule(part, *node).is_none())
        {
            if self.free_node(node, draft.need(part, node)).is_none() {
                continue;
            }
            if self.victims.len() == earlier.len() {
                return Some(node);
            }
            let costs = self.victims[earlier.len()..].iter().map(|victim| self.cost(*victim));
            let cost = costs.fold(Cost::default(), |sum, cost| Cost {
                essential: sum.essential + cost.essential,
                elastic: sum.elastic + cost.elastic,
            });
            best = best
                .filter(|(least, ..)| *least <= cost)
                .or_else(|| Some((cost, node, self.victims.clone())));
            self.set_victims(earlier.clone());
            options += 1;
            if options == OPTIONS && !is_small {
                break;
            }
        }
        let (_, node, victims) = best?;
        self.set_victims(victims);
        Some(node)
    }
}
