//! Whose turn it is: a walk down the tree, at each level to the branch that is furthest below its share.

use neap_spec::Order;
use smallvec::SmallVec;

use crate::Scheduler;
use crate::bits::Bits;
use crate::lines::{Ask, FIRST, Key};
use crate::tree::{Branch, Kind, ROOT};
use crate::vector::Vector;

/// How many requests a search may pass over, in all and in one class of one line.
const PATIENCE: u32 = 48;
const DEPTH: usize = 8;
const FEW: usize = 4;

struct Search<F> {
    accepts: F,
    patience: u32,
    /// Leaves out what only the idle reserves of other queues have room for.
    heeds_reserves: bool,
}

/// Lower goes first: those below their guarantee, then the rest by weighted share, then those of weight 0.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Rank(u8, f64, f64, usize);

impl Scheduler {
    /// Grants the next request in turn, or reserves room for it. Returns whether there was any to consider.
    pub(crate) fn grant_next(&mut self) -> bool {
        let search =
            Search { accepts: |_: &Ask| true, patience: PATIENCE, heeds_reserves: self.tree.has_reserves };
        let Some(next) = self.find(ROOT, &self.classes.fitting, search) else { return false };
        if !self.reserve_if_overtaken(next) {
            self.grant_or_park(next);
        }
        true
    }

    /// The first request at or beneath a branch that is of one of `classes`, that the limits beneath
    /// that branch let in, and that `accepts` does.
    pub(crate) fn first(
        &self,
        branch: usize,
        classes: &Bits,
        accepts: impl Fn(&Ask) -> bool,
    ) -> Option<usize> {
        self.find(branch, classes, Search { accepts, patience: PATIENCE, heeds_reserves: false })
    }

    fn find(
        &self,
        branch: usize,
        classes: &Bits,
        mut search: Search<impl Fn(&Ask) -> bool>,
    ) -> Option<usize> {
        self.search(branch, &classes.and(&self.tree.branches[branch].wanted), &mut search)
            .map(|(_, ask)| ask.ask as usize)
    }

    fn search(&self, id: usize, classes: &Bits, search: &mut Search<impl Fn(&Ask) -> bool>) -> Option<Key> {
        if search.patience == 0 || classes.is_empty() {
            return None;
        }
        let branch = &self.tree.branches[id];
        let contenders =
            branch.children.iter().copied().filter(|child| self.tree.branches[*child].ready.meets(classes));
        let mut descend = |child: usize| {
            let mut classes = classes.and(&self.tree.branches[child].ready);
            // From here down no branch has an idle reserve, so all have the same room.
            if search.heeds_reserves
                && branch.idle != Vector::ZERO
                && self.tree.branches[child].idle == Vector::ZERO
            {
                let mut open = self.classes.within(&self.tree.open_room(child));
                // Reserves are of Neap's own nodes, where these need little.
                open.add(&self.classes.reaching_outside);
                classes = classes.and(&open);
            }
            self.search(child, &classes, search)
        };
        match &branch.kind {
            Kind::Lane(_, line) => {
                // Looking up a few classes is quicker than passing over the heads of all the others.
                let mut few: SmallVec<[_; FEW + 1]> =
                    classes.iter().take(FEW + 1).map(|class| (FIRST, class as u32)).collect();
                let many = (few.len() > FEW).then(|| {
                    few.clear();
                    line.heads.iter().copied().filter(|(_, class)| classes.contains(*class as usize))
                });
                few.iter_mut()
                    .for_each(|(head, class)| *head = line.of_class(*class).next().unwrap_or(FIRST));
                few.sort_unstable();
                let rest = |class: u32| {
                    std::iter::once_with(move || line.of_class(class).take(DEPTH).skip(1)).flatten()
                };
                let mut keys = few
                    .into_iter()
                    .chain(many.into_iter().flatten())
                    .flat_map(|(head, class)| [head].into_iter().chain(rest(class)));
                keys.find(|(_, ask)| {
                    let is_accepted = (search.accepts)(&self.asks[ask.ask as usize]);
                    search.patience = search.patience.saturating_sub(u32::from(!is_accepted));
                    is_accepted || search.patience == 0
                })
                .filter(|_| search.patience > 0)
            }
            Kind::Work(policy, _) => {
                let order = |lane: usize, key: Key| {
                    let lane = &self.tree.branches[lane];
                    let turn = (policy.order == Order::Fair)
                        .then(|| (lane.share.to_bits(), lane.turns.max(branch.clock).to_bits()));
                    (key.0.priority, turn, key)
                };
                contenders.filter_map(|lane| Some(order(lane, descend(lane)?))).min().map(|(.., key)| key)
            }
            Kind::Root | Kind::Queue(_) => {
                let named = self.contested(classes);
                let mut ranks: SmallVec<[_; 16]> =
                    contenders.map(|child| self.rank(child, branch, named.as_ref())).collect();
                let by_rank =
                    |one: &Rank, other: &Rank| one.partial_cmp(other).unwrap_or(std::cmp::Ordering::Equal);
                descend(ranks.iter().copied().min_by(by_rank)?.3).or_else(|| {
                    ranks.sort_unstable_by(by_rank);
                    ranks[1..].iter().find_map(|rank| descend(rank.3))
                })
            }
        }
    }

    /// The cluster's named resources, as far as these classes want them. One that nobody can get just now
    /// is left out of shares, or a queue that holds all GPUs would starve its CPU work of idle cores.
    fn contested(&self, classes: &Bits) -> Option<Vector> {
        let wanted = classes
            .common_from(&self.classes.with_named, 0)
            .map(|class| self.classes.all[class].size)
            .reduce(Vector::max)?;
        Some(self.tree.total.zip(wanted, |total, wanted| if wanted > 0 { total } else { 0 }))
    }

    fn rank(&self, id: usize, parent: &Branch, named: Option<&Vector>) -> Rank {
        let branch = &self.tree.branches[id];
        let share = named.map_or(branch.share, |total| branch.share.max(branch.standing.share_of(total)));
        let (tier, share) = match branch.limits.weight {
            _ if branch.fulfilment < 1.0 => (0, branch.fulfilment),
            0.0 => (2, share),
            weight => (1, share / weight),
        };
        Rank(tier, share, branch.turns.max(parent.clock), id)
    }

    /// Counts a grant as a turn of each branch above it. One that was idle gets no credit for that time.
    pub(crate) fn take_turn(&mut self, lane: usize) {
        let mut id = lane;
        while let Some(parent) = self.tree.branches[id].parent {
            let start = self.tree.branches[id].turns.max(self.tree.branches[parent].clock);
            let branch = &mut self.tree.branches[id];
            branch.turns = start + if branch.limits.weight > 0.0 { 1.0 / branch.limits.weight } else { 1.0 };
            (self.tree.branches[parent].clock, id) = (start, parent);
        }
    }
}
