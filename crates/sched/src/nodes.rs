//! Nodes and pools, and which nodes a task may use at all.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::{Closing, Name, Node, NodeRules, Period, Pool, Resources, RunId, Time};
use rustc_hash::FxHashMap;

use crate::holds::Outcome;
use crate::vector::{Vector, WIDTH};
use crate::{Eviction, Scheduler};

/// A node is set aside after this many failures in a row, of several runs, while other nodes do well.
const FAILURES: u32 = 5;
const SET_ASIDE: Period = Period::seconds(300);
/// For tasks that a drain or a closing pool evicts, unless they ask for less.
const GRACE: Period = Period::seconds(60);

pub(crate) struct NodeState {
    pub spec: Node,
    pub size: Vector,
    pub used: Vector,
    /// Of `used`, what has been told to stop.
    pub leaving: Vector,
    pub promised: Vector,
    /// Free room that its reservation keeps from others.
    pub kept: Vector,
    pub reservation: Option<usize>,
    pub holds: Vec<usize>,
    pub is_cordoned: bool,
    /// By its own cluster, and not by Neap's admins.
    is_closed: bool,
    is_gone: bool,
    aside_until: Option<Time>,
    streak: Option<Streak>,
}

struct Streak {
    failures: u32,
    first_run: RunId,
    has_other_runs: bool,
    successes_before: u64,
}

#[derive(Clone, Debug)]
pub struct NodeStatus<'a> {
    pub node: &'a Node,
    pub used: Resources,
    pub pools: Vec<&'a Name>,
    pub is_cordoned: bool,
    pub aside_until: Option<Time>,
}

/// Why a node cannot take a task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rejection {
    /// Of this resource, just now.
    Short(String),
    Reserved,
    Constraint(String),
    PoolClosed(Name),
    SetAside,
    Cordoned,
    Closed,
    TooSmall,
    Taint(String),
    Label(String),
    Excluded,
    OutsidePools,
}

/// All that decides which nodes a task may use, but for its size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    /// Its queue's, in order of preference. With none, any node that no pool keeps for its own queues.
    pub pools: Vec<Name>,
    pub nodes: NodeRules,
}

#[derive(Default)]
pub(crate) struct Cluster {
    /// A node keeps its position, even when it has gone.
    pub nodes: Vec<NodeState>,
    positions: FxHashMap<Name, usize>,
    /// Each with whether it is open.
    pools: BTreeMap<Name, (Pool, bool)>,
    /// Of the nodes that are in service: what shares and percentages are of.
    pub total: Vector,
    aside: BTreeSet<(Time, usize)>,
    successes: u64,
    /// Where the next sample of nodes begins.
    pub cursor: usize,
}

impl NodeState {
    pub fn free(&self) -> Vector {
        self.size - self.used
    }

    /// What is free of promises too.
    pub fn unpromised(&self) -> Vector {
        self.free() - (self.promised - self.leaving)
    }

    /// What any task may take now.
    pub fn available(&self) -> Vector {
        self.unpromised() - self.kept
    }

    /// What will be free once those that are leaving have gone, and the promises are kept.
    pub fn eventually_free(&self) -> Vector {
        self.size - (self.used - self.leaving) - self.promised
    }

    pub fn unavailability(&self) -> Option<Rejection> {
        (self.is_cordoned || self.is_gone)
            .then_some(Rejection::Cordoned)
            .or(self.is_closed.then_some(Rejection::Closed))
            .or(self.aside_until.map(|_| Rejection::SetAside))
    }
}

impl Cluster {
    pub fn present(&self) -> impl Iterator<Item = (usize, &NodeState)> {
        self.nodes.iter().enumerate().filter(|(_, node)| !node.is_gone)
    }

    /// Neap's own nodes, without those that stand for outside clusters.
    pub fn own(&self) -> impl Iterator<Item = (usize, &NodeState)> {
        self.present().filter(|(_, node)| !node.spec.is_outside)
    }

    /// How much a task would rather not have the node, 0 being best, or why it cannot.
    pub fn judge(&self, rule: &Rule, node: &NodeState) -> Result<u32, Rejection> {
        node.unavailability().map_or(Ok(()), Err)?;
        self.judge_by_rule(rule, &node.spec)
    }

    fn judge_by_rule(&self, rule: &Rule, node: &Node) -> Result<u32, Rejection> {
        if node.is_outside || rule.nodes.outside.is_some() {
            return (rule.nodes.outside.as_ref() == Some(&node.name)).then_some(0).ok_or(Rejection::Excluded);
        }
        if let Some(label) = rule.nodes.required.mismatches(node).next() {
            return Err(Rejection::Label(label.into()));
        }
        if rule.nodes.exclude.matches_any(node) {
            return Err(Rejection::Excluded);
        }
        let taint = |tolerated: &[String]| {
            let taint = node
                .taints
                .iter()
                .find(|taint| !tolerated.contains(taint) && !rule.nodes.tolerate.contains(taint));
            taint.map_or(Ok(()), |taint| Err(Rejection::Taint(taint.clone())))
        };
        let by_pool = if rule.pools.is_empty() {
            // Or a task could get round a pool's hours by tolerating its taint.
            let governs =
                |pool: &Pool| pool.elastic || node.taints.iter().any(|taint| pool.tolerate.contains(taint));
            let is_governed = self.pools.values().any(|(pool, _)| governs(pool) && pool.holds(node));
            if is_governed { Err(Rejection::OutsidePools) } else { taint(&[]).map(|()| 0) }
        } else {
            let pools = (0..).zip(&rule.pools).filter_map(|(rank, name)| Some((rank, self.pools.get(name)?)));
            let verdicts = pools.filter(|(_, (pool, _))| pool.holds(node)).map(|(rank, (pool, is_open))| {
                taint(&pool.tolerate)?;
                is_open
                    .then_some(u32::from(pool.elastic) << 10 | rank)
                    .ok_or_else(|| Rejection::PoolClosed(pool.name.clone()))
            });
            verdicts.min().unwrap_or(Err(Rejection::OutsidePools))
        };
        Ok(by_pool? << 10 | rule.nodes.prefer.mismatches(node).count() as u32)
    }

    pub fn add_up(&mut self) {
        let is_in_service = |node: &&NodeState| {
            let mut pools = self.pools.values().filter(|(pool, _)| pool.holds(&node.spec)).peekable();
            let is_plain = pools.peek().is_none() || self.judge(&Rule::default(), node).is_ok();
            !node.spec.is_outside
                && node.unavailability().is_none()
                && (is_plain || pools.any(|(_, is_open)| *is_open))
        };
        self.total = self.nodes.iter().filter(is_in_service).map(|node| node.size).sum();
    }

    pub fn next_return(&self) -> Option<Time> {
        self.aside.first().map(|(at, _)| *at)
    }

    /// Starts each sample somewhere else, so that all nodes get their turn.
    pub fn next_start(&mut self) -> usize {
        self.cursor = (self.cursor + 7919) % (self.nodes.len().max(1) * 64 + 1);
        self.cursor
    }

    /// A node that is not known yet has no room until it is described.
    pub fn position(&mut self, name: &Name) -> usize {
        *self.positions.entry(name.clone()).or_insert_with(|| {
            self.nodes.push(NodeState {
                spec: Node::named(name.clone()),
                size: Vector::ZERO,
                used: Vector::ZERO,
                leaving: Vector::ZERO,
                promised: Vector::ZERO,
                kept: Vector::ZERO,
                reservation: None,
                holds: Vec::new(),
                is_cordoned: false,
                is_closed: false,
                is_gone: true,
                aside_until: None,
                streak: None,
            });
            self.nodes.len() - 1
        })
    }

    /// Counts how a task ended. Returns whether that has set its node aside.
    pub fn record(&mut self, position: usize, run: RunId, outcome: Outcome, now: Time) -> bool {
        let node = &mut self.nodes[position];
        match outcome {
            Outcome::Stopped => return false,
            Outcome::Succeeded => {
                (node.streak, self.successes) = (None, self.successes + 1);
                return false;
            }
            Outcome::Failed => {}
        }
        let new =
            Streak { failures: 0, first_run: run, has_other_runs: false, successes_before: self.successes };
        let streak = node.streak.get_or_insert(new);
        streak.failures += 1;
        streak.has_other_runs |= streak.first_run != run;
        let is_at_fault =
            streak.failures >= FAILURES && streak.has_other_runs && self.successes > streak.successes_before;
        if !is_at_fault || node.aside_until.is_some() {
            return false;
        }
        // A fault that is everywhere is not the nodes', and the last node is better than none.
        let present = self.own().count();
        let may_be_spared = self.aside.len() < (present / 5).max(1).min(present.saturating_sub(1));
        if may_be_spared {
            (self.nodes[position].aside_until, self.nodes[position].streak) = (Some(now + SET_ASIDE), None);
            self.aside.insert((now + SET_ASIDE, position));
        }
        may_be_spared
    }
}

impl Scheduler {
    pub fn set_node(&mut self, spec: Node) {
        let known = self.dimensions.vector(&spec.size).0[WIDTH - 1] == 0;
        self.dimensions.learn(&spec.size);
        let mut size = self.dimensions.vector(&spec.size);
        size.0[WIDTH - 1] = 0;
        let position = self.cluster.position(&spec.name);
        let node = &mut self.cluster.nodes[position];
        if node.is_gone || node.spec != spec {
            (node.spec, node.size, node.is_gone, self.is_stale) = (spec, size, false, true);
        }
        if !known {
            self.measure_again();
        }
    }

    /// Its holds last until they are released.
    pub fn remove_node(&mut self, name: &Name) {
        let position = self.cluster.position(name);
        (self.cluster.nodes[position].is_gone, self.is_stale) = (true, true);
    }

    pub fn set_cordoned(&mut self, name: &Name, is_cordoned: bool) {
        let position = self.cluster.position(name);
        (self.cluster.nodes[position].is_cordoned, self.is_stale) = (is_cordoned, true);
    }

    pub fn set_closed(&mut self, name: &Name, is_closed: bool) {
        let position = self.cluster.position(name);
        self.is_stale |=
            std::mem::replace(&mut self.cluster.nodes[position].is_closed, is_closed) != is_closed;
    }

    /// Evicts everything on a node. It should be cordoned first.
    pub fn drain(&mut self, name: &Name) {
        let position = self.cluster.position(name);
        for hold in self.cluster.nodes[position].holds.clone() {
            self.evict_with_gang(hold, GRACE, &Eviction::Drain(name.clone()));
        }
    }

    /// If it is closed and says so, evicts the tasks that only it had let onto their nodes.
    pub fn set_pool(&mut self, pool: Pool, is_open: bool) {
        let (name, evicts) = (pool.name.clone(), !is_open && pool.closing == Closing::Preempt);
        self.cluster.pools.insert(name.clone(), (pool, is_open));
        self.is_stale = true;
        if !evicts {
            return;
        }
        self.freshen();
        let is_shut_out = |hold: &crate::holds::Hold| {
            let (rule, node) =
                (self.rule(hold.lane, hold.placement.as_deref()), &self.cluster.nodes[hold.node].spec);
            let is_in_pool = rule.pools.contains(&name) && self.cluster.pools[&name].0.holds(node);
            is_in_pool && self.cluster.judge_by_rule(&rule, node).is_err()
        };
        let shut_out: Vec<_> =
            self.holds.all.iter().filter(|(_, hold)| is_shut_out(hold)).map(|(id, _)| id).collect();
        shut_out
            .into_iter()
            .for_each(|hold| self.evict_with_gang(hold, GRACE, &Eviction::PoolClosed(name.clone())));
    }

    pub fn remove_pool(&mut self, name: &Name) {
        self.cluster.pools.remove(name);
        self.is_stale = true;
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeStatus<'_>> {
        self.cluster.own().map(|(_, node)| NodeStatus {
            node: &node.spec,
            used: self.dimensions.resources(node.used),
            pools: self
                .cluster
                .pools
                .iter()
                .filter(|(_, (pool, _))| pool.holds(&node.spec))
                .map(|(name, _)| name)
                .collect(),
            is_cordoned: node.is_cordoned || node.is_closed,
            aside_until: node.aside_until,
        })
    }

    pub fn outside_use(&self, name: &Name) -> Resources {
        let used = |position: &usize| self.dimensions.resources(self.cluster.nodes[*position].used);
        self.cluster.positions.get(name).map(used).unwrap_or_default()
    }

    /// Brings back the nodes whose time aside is over.
    pub(crate) fn restore_nodes(&mut self) {
        while let Some(&(at, position)) = self.cluster.aside.first()
            && at <= self.now
        {
            self.cluster.aside.pop_first();
            (self.cluster.nodes[position].aside_until, self.is_stale) = (None, true);
        }
    }

    /// Follows every change to a node's accounts.
    pub(crate) fn node_changed(&mut self, position: usize) {
        let node = &self.cluster.nodes[position];
        self.classes.update_node(position, node.available());
        self.reservations.dirty.extend(node.reservation);
    }
}
