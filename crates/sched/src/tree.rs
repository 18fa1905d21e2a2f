//! The queue tree and its accounts.
//!
//! Under each queue, beside its child queues, is a branch for its own work, and under that a *lane*
//! for each user. So one kind of account serves queues' and users' limits alike.

use std::collections::BTreeMap;

use neap_spec::{Name, Order, Preemption, Queue, QueuePath, Resources};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::Scheduler;
use crate::bits::Bits;
use crate::classes::Classes;
use crate::lines::Line;
use crate::vector::Vector;

pub(crate) const ROOT: usize = 0;

#[derive(Default)]
pub(crate) enum Kind {
    #[default]
    Root,
    Queue(Box<Queue>),
    /// With the most that each of its lanes may hold.
    Work(Box<Policy>, Vector),
    Lane(Name, Box<Line>),
}

/// How a queue treats its own work, with what it inherits filled in.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Policy {
    pub order: Order,
    pub pools: Vec<Name>,
    pub preemption: Preemption,
}

/// A branch's limits, with percentages worked out.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub weight: f64,
    /// Unlimited where none is stated.
    pub max: Vector,
    pub is_capped: bool,
    /// As stated, or scaled down to what the parent has.
    pub guarantee: Vector,
    /// The guarantee, with the resources that it leaves out filled in at the same fraction of the cluster.
    pub entitlement: Vector,
    pub reserve: Vector,
}

impl Default for Limits {
    fn default() -> Self {
        let none = Vector::ZERO;
        Self {
            weight: 1.0,
            max: Vector::UNLIMITED,
            is_capped: false,
            guarantee: none,
            entitlement: none,
            reserve: none,
        }
    }
}

#[derive(Default)]
pub(crate) struct Branch {
    /// `wanted`, less what its own limits keep out.
    pub ready: Bits,
    /// `standing`'s dominant share of the cluster's CPU and memory.
    pub share: f64,
    /// `standing` as a fraction of its entitlement; infinite if it has none.
    pub fulfilment: f64,
    /// Grants so far by weight, and for its children, where the count stands. They break ties.
    pub turns: f64,
    pub clock: f64,
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    pub limits: Limits,
    pub used: Vector,
    /// What it is judged by: its use, less what is leaving, with what it is promised or has reserved.
    pub standing: Vector,
    /// The classes that wait here or are ready beneath.
    pub wanted: Bits,
    pub waiting: u64,
    pub leaving: Vector,
    pub promised: Vector,
    /// The highest `settled_use` since its claim to its guarantee began.
    pub peak: Vector,
    /// A reservation that waits for room under this branch's `max`, and how much it keeps from others.
    pub gate: Option<usize>,
    pub kept: Vector,
    /// Room that queues beneath it have in `reserve` and do not use, and the same with its own.
    pub idle_beneath: Vector,
    pub idle: Vector,
    pub kind: Kind,
    /// Of a lane: its holds.
    pub holds: Vec<usize>,
    /// Of a queue's own work: how many holds have each priority.
    pub priorities: BTreeMap<i32, u32>,
}

#[derive(Clone, Debug, Default)]
pub struct QueueStatus {
    /// By it and the queues beneath it, as is `waiting`.
    pub used: Resources,
    pub waiting: u64,
    /// As it works out just now.
    pub guarantee: Resources,
}

pub(crate) struct Tree {
    pub branches: Slab<Branch>,
    /// Each branch's `parent` again, side by side: walking up is the commonest thing done here.
    parents: Vec<u32>,
    queues: FxHashMap<QueuePath, usize>,
    lanes: FxHashMap<(QueuePath, Name), usize>,
    pub total: Vector,
    /// Of the root's use, what is in outside clusters.
    pub outside: Vector,
    pub has_reserves: bool,
    /// The branches that have a guarantee, parents first.
    pub guaranteed: Vec<usize>,
    /// Branches of own work whose policy has changed, so that their requests must be filed again.
    pub changed: Vec<usize>,
}

impl Default for Tree {
    fn default() -> Self {
        let mut branches = Slab::new();
        branches.insert(Branch::default());
        let (queues, lanes) = Default::default();
        Self {
            branches,
            parents: vec![0],
            queues,
            lanes,
            total: Vector::ZERO,
            outside: Vector::ZERO,
            has_reserves: false,
            guaranteed: Vec::new(),
            changed: Vec::new(),
        }
    }
}

impl Branch {
    /// Room under its `max` that is free of promises.
    pub fn room(&self) -> Vector {
        self.limits.max - self.used - (self.promised - self.leaving)
    }

    /// What it will hold once those that are leaving have gone and the promises are kept.
    pub fn settled_use(&self) -> Vector {
        self.used - self.leaving + self.promised
    }

    /// Its own reserve that it does not use.
    pub fn slack(&self) -> Vector {
        self.idle - self.idle_beneath
    }
}

impl Tree {
    fn add(&mut self, parent: usize, kind: Kind) -> usize {
        let id = self.branches.insert(Branch {
            parent: Some(parent),
            kind,
            fulfilment: f64::INFINITY,
            ..Branch::default()
        });
        self.branches[parent].children.push(id);
        self.parents.resize(self.parents.len().max(id + 1), 0);
        self.parents[id] = parent as u32;
        id
    }

    /// Its first child is its own work.
    fn queue(&mut self, path: &QueuePath) -> usize {
        if let Some(id) = self.queues.get(path) {
            return *id;
        }
        let parent = path.parent().map_or(ROOT, |parent| self.queue(&parent));
        let id = self.add(parent, Kind::Queue(Queue::named(path.clone()).into()));
        self.add(id, Kind::Work(Box::default(), Vector::UNLIMITED));
        self.queues.insert(path.clone(), id);
        id
    }

    /// A user's lane in a queue, and whether it is new.
    pub fn lane(&mut self, queue: &QueuePath, user: &Name) -> (usize, bool) {
        let key = (queue.clone(), user.clone());
        if let Some(id) = self.lanes.get(&key) {
            return (*id, false);
        }
        let queue = self.queue(queue);
        let id = self.add(self.branches[queue].children[0], Kind::Lane(user.clone(), Box::default()));
        self.lanes.insert(key, id);
        (id, true)
    }

    /// The branch, then each above it, up to the root.
    pub fn path(&self, id: usize) -> impl Iterator<Item = usize> + Clone {
        std::iter::successors(Some(id), |id| (*id != ROOT).then(|| self.parents[*id] as usize))
    }

    /// The queue that a branch is or belongs to.
    pub fn spec(&self, id: usize) -> Option<&Queue> {
        self.specs(id).next()
    }

    pub fn specs(&self, id: usize) -> impl Iterator<Item = &Queue> {
        self.path(id).filter_map(|id| {
            if let Kind::Queue(queue) = &self.branches[id].kind { Some(&**queue) } else { None }
        })
    }

    pub fn queue_path(&self, id: usize) -> QueuePath {
        self.spec(id).map(|queue| queue.name.clone()).unwrap_or_default()
    }

    /// The branch of own work that a lane is in.
    pub fn work(&self, lane: usize) -> usize {
        self.parents[lane] as usize
    }

    pub fn policy(&self, lane: usize) -> &Policy {
        match &self.branches[self.work(lane)].kind {
            Kind::Work(policy, _) => policy,
            _ => unreachable!("a lane's parent is a queue's own work"),
        }
    }

    /// The top-level queue above a branch.
    pub fn tenant(&self, id: usize) -> usize {
        self.path(id).find(|id| self.parents[*id] as usize == ROOT).unwrap_or(ROOT)
    }

    /// The holds in a branch and beneath it.
    pub fn holds(&self, id: usize) -> impl Iterator<Item = usize> {
        let mut open = vec![id];
        std::iter::from_fn(move || {
            let branch = &self.branches[open.pop()?];
            open.extend(branch.children.iter().filter(|child| self.branches[**child].used != Vector::ZERO));
            Some(branch.holds.iter().copied())
        })
        .flatten()
    }

    /// Changes the accounts of a branch and of each above it.
    pub fn charge(&mut self, id: usize, classes: &Classes, change: impl Fn(&mut Branch)) {
        let (mut next, mut has_changed) = (Some(id), false);
        while let Some(id) = next {
            let branch = &mut self.branches[id];
            change(branch);
            next = branch.parent;
            self.rank(id);
            if has_changed || self.branches[id].limits.is_capped {
                has_changed = self.refresh(id, has_changed, classes);
            }
        }
    }

    /// Follows a change to what a branch wants or keeps.
    pub fn spread(&mut self, id: usize, classes: &Classes) {
        let (mut next, mut is_above) = (Some(id), false);
        while let Some(id) = next.filter(|id| self.refresh(*id, is_above, classes)) {
            (next, is_above) = (self.branches[id].parent, true);
        }
    }

    pub fn rank(&mut self, id: usize) {
        let (total, branch) = (&self.total.0, &mut self.branches[id]);
        let fraction = |at: usize| branch.standing.0[at] as f64 / total[at].max(1) as f64;
        branch.share = fraction(0).max(fraction(1));
        if branch.limits.entitlement != Vector::ZERO {
            branch.peak = branch.peak.max(branch.settled_use());
            // As in `share`, a named resource that it merely happens to hold does not cost it its turn for the rest.
            let mut judged = branch.limits.guarantee;
            judged.0[..2].copy_from_slice(&branch.limits.entitlement.0[..2]);
            branch.fulfilment = branch.standing.share_of(&judged);
        }
        if self.has_reserves {
            let idle = branch.idle_beneath.max(branch.limits.reserve - branch.used);
            let before = std::mem::replace(&mut branch.idle, idle);
            if let Some(parent) = branch.parent {
                self.branches[parent].idle_beneath = self.branches[parent].idle_beneath + idle - before;
            }
        }
    }

    /// Returns whether what is ready has changed.
    pub fn refresh(&mut self, id: usize, children_have_changed: bool, classes: &Classes) -> bool {
        if children_have_changed {
            let mut wanted = Bits::default();
            self.branches[id].children.iter().for_each(|child| wanted.add(&self.branches[*child].ready));
            self.branches[id].wanted = wanted;
        }
        let branch = &mut self.branches[id];
        let room = branch
            .limits
            .is_capped
            .then(|| branch.room() - branch.kept)
            .filter(|room| !classes.largest.fits_in(room));
        let ready =
            room.map_or_else(|| branch.wanted.clone(), |room| classes.within(&room).and(&branch.wanted));
        std::mem::replace(&mut branch.ready, ready) != branch.ready
    }

    /// Each branch above a lane that could keep a task out, with its limit and how much of that is taken or
    /// in the reserve of other queues. `count_leaving` takes the room of tasks that are leaving as free.
    pub fn limits(&self, lane: usize, count_leaving: bool) -> impl Iterator<Item = (usize, Vector, Vector)> {
        let mut own_reserves = Vector::ZERO;
        self.path(lane).filter(|id| self.has_reserves || self.branches[*id].limits.is_capped).filter_map(
            move |id| {
                let branch = &self.branches[id];
                let others_reserves = branch.idle_beneath - own_reserves;
                own_reserves += branch.slack();
                let max = match id {
                    ROOT if others_reserves != Vector::ZERO => self.total + self.outside,
                    _ if branch.limits.is_capped => branch.limits.max,
                    _ => return None,
                };
                let leaving =
                    if count_leaving { branch.leaving } else { branch.leaving.min(branch.promised) };
                Some((id, max, branch.used + branch.promised - leaving + others_reserves))
            },
        )
    }

    /// What any task beneath a branch may take. No reservation keeps a queue from its own reserve.
    pub fn open_room(&self, id: usize) -> Vector {
        let own: Vector = self.path(id).map(|id| self.branches[id].slack()).sum();
        let open = |(id, room): (usize, Vector)| (room - self.branches[id].kept).max(own.min(room));
        self.rooms(id, false).map(open).fold(Vector::UNLIMITED, Vector::min)
    }

    /// As `limits`, with the room that each has left.
    pub fn rooms(&self, lane: usize, count_leaving: bool) -> impl Iterator<Item = (usize, Vector)> {
        self.limits(lane, count_leaving).map(|(id, max, taken)| (id, max - taken))
    }
}

impl Policy {
    pub fn preempts_by_priority(&self) -> bool {
        self.order != Order::Fifo && self.preemption.by_priority.unwrap_or(true)
    }
}

impl Scheduler {
    /// Missing parents are created.
    pub fn set_queue(&mut self, queue: Queue) {
        let id = self.tree.queue(&queue.name);
        (self.tree.branches[id].kind, self.is_stale) = (Kind::Queue(queue.into()), true);
    }

    /// It must have no jobs and no child queues.
    pub fn remove_queue(&mut self, path: &QueuePath) {
        let Some(id) = self.tree.queues.remove(path) else { return };
        self.tree.lanes.retain(|(queue, _), _| queue != path);
        let queue = self.tree.branches.remove(id);
        queue.parent.inspect(|parent| self.tree.branches[*parent].children.retain(|child| *child != id));
        self.tree
            .branches
            .remove(queue.children[0])
            .children
            .into_iter()
            .for_each(|lane| _ = self.tree.branches.remove(lane));
        self.is_stale = true;
    }

    /// As of the last `schedule`.
    pub fn queue_status(&self, path: &QueuePath) -> QueueStatus {
        let status = |branch: &Branch| QueueStatus {
            used: self.dimensions.resources(branch.used),
            waiting: branch.waiting,
            guarantee: self.dimensions.resources(branch.limits.guarantee),
        };
        self.tree.queues.get(path).map(|id| status(&self.tree.branches[*id])).unwrap_or_default()
    }
}
