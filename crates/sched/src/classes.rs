//! The index of what fits where. A class is a size with a rule, or a gang of such.
//!
//! Each class knows the nodes that have room for it, and each node the classes that it has room for,
//! so a change to one node costs a pass over the classes, however many nodes and requests there are.

use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;

use crate::bits::Bits;
use crate::nodes::{Cluster, Rule};
use crate::vector::Vector;

/// Unused classes are kept up to about this many, since making one takes a pass over the nodes.
const SPARE: usize = 32;
/// The size in an empty slot, which no room holds.
const NEVER: u64 = u64::MAX >> 1;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Single {
        size: Vector,
        rule: usize,
    },
    /// Classes, each with its count.
    Gang(Vec<(usize, u32)>),
}

pub(crate) struct Class {
    pub kind: Kind,
    /// What one grant of it takes from its queue.
    pub size: Vector,
    /// The nodes that have room for it now.
    pub nodes: Bits,
    node_count: u32,
    users: u32,
}

pub(crate) struct RuleState {
    pub rule: Rule,
    /// The nodes that it allows, in groups from the most preferred to the least.
    pub tiers: Vec<Bits>,
    users: u32,
}

#[derive(Default, Clone)]
struct NodeClasses {
    /// Those that it could hold if it were empty.
    possible: Bits,
    fitting: Bits,
}

#[derive(Default)]
pub(crate) struct Classes {
    pub all: Slab<Class>,
    by_kind: FxHashMap<Kind, usize>,
    pub rules: Slab<RuleState>,
    by_rule: FxHashMap<Rule, usize>,
    by_node: Vec<NodeClasses>,
    /// CPU and memory of each, side by side for a quick pass.
    sizes: Vec<[u64; 2]>,
    /// Those that need a named resource.
    pub with_named: Bits,
    /// Gangs that have a part in an outside cluster.
    pub reaching_outside: Bits,
    pub largest: Vector,
    unused: usize,
    /// Those that could be placed if the nodes were empty.
    pub possible: Bits,
    /// Those that can be placed now. A gang stays here until an attempt shows otherwise.
    pub fitting: Bits,
    gangs: Vec<usize>,
    /// Those that have gained room since `take_gains`.
    gained: Bits,
}

impl Classes {
    /// The class of a task, which the caller must `release`.
    pub fn single(&mut self, size: Vector, rule: Rule, cluster: &Cluster) -> usize {
        let rule = self.by_rule.get(&rule).copied().unwrap_or_else(|| {
            let id =
                self.rules.insert(RuleState { tiers: tiers(&rule, cluster), rule: rule.clone(), users: 0 });
            self.by_rule.insert(rule, id);
            id
        });
        self.acquire(Kind::Single { size, rule }, cluster)
    }

    pub fn acquire(&mut self, kind: Kind, cluster: &Cluster) -> usize {
        if let Some(&id) = self.by_kind.get(&kind) {
            self.unused -= usize::from(self.all[id].users == 0);
            self.all[id].users += 1;
            return id;
        }
        let size = match &kind {
            Kind::Single { size, rule } => {
                self.rules[*rule].users += 1;
                *size
            }
            Kind::Gang(parts) => {
                parts.iter().for_each(|(part, _)| self.all[*part].users += 1);
                parts.iter().map(|(part, count)| self.all[*part].size.times(*count)).sum()
            }
        };
        let id = self.all.insert(Class {
            kind: kind.clone(),
            size,
            nodes: Bits::default(),
            node_count: 0,
            users: 1,
        });
        self.gangs.extend(matches!(kind, Kind::Gang(_)).then_some(id));
        self.by_kind.insert(kind, id);
        self.sizes.resize(self.sizes.len().max(id + 1), [NEVER; 2]);
        self.sizes[id] = [size.0[0].min(NEVER), size.0[1].min(NEVER)];
        self.with_named.set(id, size.0[2..].iter().any(|amount| *amount > 0));
        self.largest = self.largest.max(size);
        self.index(id, cluster);
        id
    }

    pub fn release(&mut self, id: usize) {
        self.all[id].users -= 1;
        self.unused += usize::from(self.all[id].users == 0);
    }

    /// Forgets the unused classes, once there are many.
    pub fn sweep(&mut self) {
        if self.unused <= SPARE + self.all.len() / 2 {
            return;
        }
        let mut swept = Bits::default();
        self.all.iter().filter(|(_, class)| class.users == 0).for_each(|(id, _)| swept.set(id, true));
        self.unused = 0;
        for id in swept.iter() {
            let kind = self.all.remove(id).kind;
            self.by_kind.remove(&kind);
            self.sizes[id] = [NEVER; 2];
            match kind {
                Kind::Gang(parts) => parts.into_iter().for_each(|(part, _)| self.release(part)),
                Kind::Single { rule, .. } => {
                    self.rules[rule].users -= 1;
                    if self.rules[rule].users == 0 {
                        self.by_rule.remove(&self.rules.remove(rule).rule);
                    }
                }
            }
        }
        self.gangs.retain(|gang| !swept.contains(*gang));
        self.largest = self.all.iter().fold(Vector::ZERO, |largest, (_, class)| largest.max(class.size));
        let of_nodes = self.by_node.iter_mut().flat_map(|node| [&mut node.possible, &mut node.fitting]);
        for set in of_nodes.chain([
            &mut self.possible,
            &mut self.fitting,
            &mut self.with_named,
            &mut self.reaching_outside,
        ]) {
            *set = set.without(&swept);
        }
    }

    pub fn rebuild(&mut self, cluster: &Cluster) {
        self.rules.iter_mut().for_each(|(_, state)| state.tiers = tiers(&state.rule, cluster));
        self.by_node = vec![NodeClasses::default(); cluster.nodes.len()];
        let singles =
            self.all.iter().filter(|(_, class)| matches!(class.kind, Kind::Single { .. })).map(|(id, _)| id);
        let ids: Vec<_> = singles.chain(self.gangs.iter().copied()).collect();
        ids.into_iter().for_each(|id| self.index(id, cluster));
    }

    fn index(&mut self, id: usize, cluster: &Cluster) {
        let (size, rule) = match &self.all[id].kind {
            Kind::Single { size, rule } => (*size, *rule),
            Kind::Gang(parts) => {
                let is_possible = parts.iter().all(|(part, _)| self.possible.contains(*part));
                let is_outside = |(part, _): &(usize, u32)| {
                    self.rule(*part).is_some_and(|state| state.rule.nodes.outside.is_some())
                };
                let reaches_outside = parts.iter().any(is_outside);
                self.reaching_outside.set(id, reaches_outside);
                self.possible
                    .set(id, is_possible && (reaches_outside || self.all[id].size.fits_in(&cluster.total)));
                return self.fitting.set(id, self.possible.contains(id));
            }
        };
        self.by_node.resize(cluster.nodes.len(), NodeClasses::default());
        let (class, mut is_possible) = (&mut self.all[id], false);
        (class.nodes, class.node_count) = (Bits::default(), 0);
        for position in self.rules[rule].tiers.iter().flat_map(Bits::iter) {
            let node = &cluster.nodes[position];
            if size.fits_in(&node.size) {
                is_possible = true;
                self.by_node[position].possible.set(id, true);
                if size.fits_in(&node.available()) {
                    self.by_node[position].fitting.set(id, true);
                    class.nodes.set(position, true);
                    class.node_count += 1;
                }
            }
        }
        self.possible.set(id, is_possible);
        self.fitting.set(id, class.node_count > 0);
    }

    /// The classes whose size is within `room`.
    pub fn within(&self, room: &Vector) -> Bits {
        // Amounts are far below 2^63, so the sign of a difference compares them.
        let is_over =
            |size: &[u64; 2]| (room.0[0].wrapping_sub(size[0]) | room.0[1].wrapping_sub(size[1])) >> 63;
        let word = |sizes: &[[u64; 2]]| {
            sizes.iter().enumerate().fold(0, |word, (bit, size)| word | (is_over(size) ^ 1) << bit)
        };
        let mut within = Bits::from_words(self.sizes.chunks(64).map(word));
        if room.0[2..].iter().all(|amount| *amount == 0) {
            return within.without(&self.with_named);
        }
        for id in within.and(&self.with_named).iter() {
            within.set(id, self.all[id].size.fits_in(room));
        }
        within
    }

    /// The classes that a node could hold in `room`.
    pub fn on_node(&self, position: usize, room: &Vector) -> Bits {
        self.by_node.get(position).map(|node| self.within(room).and(&node.possible)).unwrap_or_default()
    }

    pub fn update_node(&mut self, position: usize, available: Vector) {
        let now = self.on_node(position, &available);
        let Some(node) = self.by_node.get_mut(position) else { return };
        for (changed, has_room) in [(now.without(&node.fitting), true), (node.fitting.without(&now), false)] {
            for id in changed.iter() {
                let class = &mut self.all[id];
                class.nodes.set(position, has_room);
                class.node_count = if has_room { class.node_count + 1 } else { class.node_count - 1 };
                if class.node_count == u32::from(has_room) {
                    self.fitting.set(id, has_room);
                }
            }
        }
        node.fitting = now;
    }

    /// Notes that a node has more room than it had.
    pub fn note_gain(&mut self, position: usize) {
        self.by_node.get(position).into_iter().for_each(|node| self.gained.add(&node.fitting));
    }

    /// Gives the gangs that might fit now another try. Returns whether any class has gained room.
    pub fn take_gains(&mut self, cluster: &Cluster) -> bool {
        let gained = std::mem::take(&mut self.gained);
        if gained.is_empty() {
            return false;
        }
        for &gang in &self.gangs {
            if let Kind::Gang(parts) = &self.all[gang].kind
                && parts.iter().any(|(part, _)| gained.contains(*part))
                && !self.fitting.contains(gang)
                && parts.iter().all(|(part, count)| {
                    self.fitting.contains(*part) && self.has_room_for(*part, *count, cluster)
                })
                && self.has_room_together(gang, parts, cluster)
            {
                self.fitting.set(gang, self.possible.contains(gang));
            }
        }
        true
    }

    /// Parts that each have room may have it on the same few nodes.
    fn has_room_together(&self, gang: usize, parts: &[(usize, u32)], cluster: &Cluster) -> bool {
        const FEW: u32 = 16;
        if parts.iter().any(|(part, _)| self.all[*part].node_count > FEW) {
            return true;
        }
        let mut nodes: SmallVec<[_; 32]> =
            parts.iter().flat_map(|(part, _)| self.all[*part].nodes.iter()).collect();
        nodes.sort_unstable();
        nodes.dedup();
        self.all[gang].size.fits_in(&nodes.into_iter().map(|node| cluster.nodes[node].available()).sum())
    }

    /// Whether so many of a class fit, if nothing else is placed.
    fn has_room_for(&self, id: usize, count: u32, cluster: &Cluster) -> bool {
        let class = &self.all[id];
        let mut slots = class.nodes.iter().map(|node| cluster.nodes[node].available().holds(&class.size));
        class.node_count >= count
            || slots
                .try_fold(0u64, |sum, slots| {
                    Some(sum.saturating_add(slots)).filter(|sum| *sum < count.into())
                })
                .is_none()
    }

    /// The nodes that a single class's rule allows, by preference.
    pub fn tiers(&self, id: usize) -> &[Bits] {
        self.rule(id).map_or(&[], |state| &state.tiers)
    }

    pub fn rule(&self, id: usize) -> Option<&RuleState> {
        if let Kind::Single { rule, .. } = self.all[id].kind { Some(&self.rules[rule]) } else { None }
    }
}

fn tiers(rule: &Rule, cluster: &Cluster) -> Vec<Bits> {
    let mut tiers = std::collections::BTreeMap::<_, Bits>::new();
    for (position, node) in cluster.present() {
        if let Ok(tier) = cluster.judge(rule, node) {
            tiers.entry(tier).or_default().set(position, true);
        }
    }
    tiers.into_values().collect()
}
