//! Works out what each queue's percentages and guarantees come to, on the cluster as it now is.

use std::array::from_fn;

use neap_spec::{Limit, Preemption, Queue};

use crate::classes::Classes;
use crate::tree::{Kind, Limits, Policy, ROOT, Tree};
use crate::vector::{Dimensions, Vector, WIDTH};

/// The amounts that a limit states, with percentages taken of `whole`.
fn stated(limit: &Limit, whole: &Vector, dimensions: &Dimensions) -> [Option<u64>; WIDTH] {
    let mut amounts = [None; WIDTH];
    (amounts[0], amounts[1]) =
        (limit.cpu.map(|cpu| cpu.of(whole.0[0])), limit.memory.map(|memory| memory.of(whole.0[1])));
    for (position, amount) in
        limit.named.iter().filter_map(|(name, amount)| Some((dimensions.position(name)?, amount)))
    {
        amounts[position] = Some(amount.of(whole.0[position]));
    }
    amounts
}

fn or(stated: [Option<u64>; WIDTH], otherwise: Vector) -> Vector {
    Vector(from_fn(|at| stated[at].unwrap_or(otherwise.0[at])))
}

/// `part`, shrunk by as much as `sum` exceeds `room`.
fn scaled(part: Vector, sum: Vector, room: Vector) -> Vector {
    Vector(from_fn(|at| match sum.0[at] > room.0[at] {
        true => (u128::from(part.0[at]) * u128::from(room.0[at]) / u128::from(sum.0[at])) as u64,
        false => part.0[at],
    }))
}

impl Tree {
    pub fn resolve(&mut self, total: Vector, dimensions: &Dimensions, classes: &Classes) {
        (self.total, self.has_reserves) = (total, false);
        self.guaranteed.clear();
        self.gather(ROOT, total, total, dimensions);
        (self.branches[ROOT].limits.guarantee, self.branches[ROOT].limits.reserve) = (total, total);
        self.distribute(ROOT);
        self.branches[ROOT].limits = Limits::default();
        self.recount(ROOT, classes);
    }

    /// Downwards, percentages become amounts. Upwards, a queue that states no guarantee gets its children's.
    fn gather(&mut self, id: usize, parents_max: Vector, parents_guarantee: Vector, dimensions: &Dimensions) {
        let unstated = Queue::default();
        let spec = if let Kind::Queue(queue) = &self.branches[id].kind { queue } else { &unstated };
        let max = or(stated(&spec.max, &parents_max, dimensions), Vector::UNLIMITED);
        let guarantee = stated(&spec.guarantee, &parents_guarantee, dimensions);
        let reserve = stated(&spec.reserve, &parents_guarantee, dimensions);
        let weight = spec.weight.0 as f64 / 1000.0;
        let (own_max, own_guarantee) = (max.min(parents_max), or(guarantee, parents_guarantee));

        let (mut childrens, mut childrens_reserve) = (Vector::ZERO, Vector::ZERO);
        for child in self.branches[id].children.clone() {
            if matches!(self.branches[child].kind, Kind::Queue(_)) {
                self.gather(child, own_max, own_guarantee, dimensions);
                childrens += self.branches[child].limits.guarantee;
                childrens_reserve += self.branches[child].limits.reserve;
            } else {
                self.resolve_work(child, own_max, dimensions);
            }
        }
        let reserve = or(reserve, childrens_reserve).min(max);
        self.branches[id].limits = Limits {
            weight,
            max,
            is_capped: max != Vector::UNLIMITED,
            guarantee: or(guarantee, childrens).max(reserve).min(max),
            entitlement: Vector::ZERO,
            reserve,
        };
    }

    fn resolve_work(&mut self, work: usize, queues_max: Vector, dimensions: &Dimensions) {
        let policy = Policy {
            order: self.specs(work).find_map(|queue| queue.order).unwrap_or_default(),
            pools: self
                .specs(work)
                .map(|queue| &queue.pools)
                .find(|pools| !pools.is_empty())
                .cloned()
                .unwrap_or_default(),
            preemption: self.preemption(work),
        };
        let per_user = self.specs(work).map(|queue| &queue.per_user).find(|limit| !limit.is_empty());
        let max = per_user
            .map_or(Vector::UNLIMITED, |limit| or(stated(limit, &queues_max, dimensions), Vector::UNLIMITED));
        if let Kind::Work(old, per_user) = &mut self.branches[work].kind {
            self.changed.extend((**old != policy).then_some(work));
            (**old, *per_user) = (policy, max);
        }
        self.branches[work].children.clone().into_iter().for_each(|lane| self.limit_lane(lane));
    }

    pub fn limit_lane(&mut self, lane: usize) {
        if let Kind::Work(_, max) = self.branches[self.work(lane)].kind {
            self.branches[lane].limits =
                Limits { max, is_capped: max != Vector::UNLIMITED, ..Limits::default() };
        }
    }

    pub fn preemption(&self, id: usize) -> Preemption {
        self.specs(id).fold(Preemption::default(), |nearer, queue| nearer.or(queue.preemption))
    }

    /// Children that together claim more than their parent has are scaled down alike.
    fn distribute(&mut self, id: usize) {
        let Limits { guarantee, reserve, .. } = self.branches[id].limits;
        let children = self.branches[id].children.clone();
        let guarantees = children.iter().map(|child| self.branches[*child].limits.guarantee).sum();
        let reserves = children.iter().map(|child| self.branches[*child].limits.reserve).sum();
        for child in children {
            let limits = &mut self.branches[child].limits;
            limits.guarantee = scaled(limits.guarantee, guarantees, guarantee);
            limits.reserve = scaled(limits.reserve, reserves, reserve).min(limits.guarantee);
            let fraction = limits.guarantee.share_of(&self.total);
            let implied = Vector(self.total.0.map(|amount| (amount as f64 * fraction) as u64));
            limits.entitlement =
                limits.guarantee.zip(implied, |stated, implied| if stated > 0 { stated } else { implied });
            self.has_reserves |= limits.reserve != Vector::ZERO;
            self.guaranteed.extend((limits.guarantee != Vector::ZERO).then_some(child));
            self.distribute(child);
        }
    }

    fn recount(&mut self, id: usize, classes: &Classes) {
        let branch = &mut self.branches[id];
        (branch.idle, branch.idle_beneath, branch.fulfilment) = (Vector::ZERO, Vector::ZERO, f64::INFINITY);
        let is_lane = matches!(branch.kind, Kind::Lane(..));
        branch.children.clone().into_iter().for_each(|child| self.recount(child, classes));
        self.rank(id);
        self.refresh(id, !is_lane, classes);
    }
}
