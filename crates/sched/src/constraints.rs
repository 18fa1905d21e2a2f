//! Rules that depend on where other tasks are: `max_per`, `spread`, `near` and `away`.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::{Name, Node, Placement, RunId};
use rustc_hash::FxHashMap;

use crate::Scheduler;
use crate::lines::Ask;

/// Tasks that a rule counts. A tag means nothing outside its top-level queue.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    Step(RunId, usize),
    Tagged(usize, Name),
    /// Those that keep away from a tag by a label. The tagged keep away from them in turn.
    Shunning(usize, Name, String),
}

#[derive(Default)]
pub(crate) struct Groups {
    /// How many of each group are on each node.
    counts: BTreeMap<(Group, usize), u32>,
    /// Parked requests that more room might help, and those that only a change to a group can.
    awaiting_room: BTreeSet<crate::Ticket>,
    awaiting_group: BTreeSet<(Group, crate::Ticket)>,
    woken: Vec<crate::Ticket>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Demand {
    AtMost(u32),
    None,
    /// As `None`, for the sake of a request that waits.
    Barred,
    Some,
    Fewest,
}

/// One rule of one part, with the count of its group at each value of its label.
#[derive(Clone)]
pub(crate) struct Check<'a> {
    pub group: Group,
    pub label: &'a str,
    pub demand: Demand,
    pub counts: FxHashMap<&'a str, u32>,
}

pub(crate) fn memberships(
    placement: Option<&Placement>,
    run: RunId,
    step: usize,
    tenant: usize,
) -> Vec<Group> {
    let Some(placement) = placement else { return Vec::new() };
    let counts_itself = !placement.max_per.is_empty() || !placement.spread.is_empty();
    let tags = placement.tags.iter().map(|tag| Group::Tagged(tenant, tag.clone()));
    let shunned =
        placement.away.iter().map(|(tag, label)| Group::Shunning(tenant, tag.clone(), label.clone()));
    counts_itself.then_some(Group::Step(run, step)).into_iter().chain(tags).chain(shunned).collect()
}

impl<'a> Check<'a> {
    pub fn count(&self, node: &Node) -> Option<u32> {
        node.label(self.label).map(|value| self.counts.get(value).copied().unwrap_or(0))
    }

    pub fn allows(&self, node: &Node) -> bool {
        match (self.demand, self.count(node)) {
            (Demand::AtMost(most), count) => count.is_some_and(|count| count < most),
            (Demand::None | Demand::Barred, count) => count.unwrap_or(0) == 0,
            (Demand::Some, count) => count.unwrap_or(0) > 0,
            (Demand::Fewest, _) => true,
        }
    }

    /// As `allows` is false, but for `near`, which a task that is placed later may satisfy.
    pub fn forbids(&self, node: &Node) -> bool {
        self.demand != Demand::Some && !self.allows(node)
    }

    /// Whether what it says of one node is independent of what is placed on the others.
    pub fn ties_no_nodes(&self) -> bool {
        matches!(self.demand, Demand::Fewest | Demand::Barred)
            || (self.label == "node" && self.demand != Demand::Some)
    }

    pub fn forget_the_shunned(&mut self) {
        if self.demand == Demand::None {
            self.counts.clear();
        }
    }

    /// How much it would rather have another node.
    pub fn crowding(&self, node: &Node) -> u32 {
        if self.demand == Demand::Fewest { self.count(node).unwrap_or(u32::MAX >> 8) } else { 0 }
    }

    pub fn add(&mut self, groups: &[Group], node: &'a Node, change: i32) {
        let counts = self.demand != Demand::Barred && groups.contains(&self.group);
        if let Some(value) = node.label(self.label).filter(|_| counts) {
            let count = self.counts.entry(value).or_default();
            *count = count.saturating_add_signed(change);
        }
    }

    pub fn describe(&self) -> String {
        match (&self.group, self.demand) {
            (Group::Tagged(_, tag) | Group::Shunning(_, tag, _), Demand::Barred) => {
                format!("`away: {{{tag}: {}}}`, for a task that has waited longer", self.label)
            }
            (Group::Tagged(_, tag), Demand::Some) => format!("`near: {{{tag}: {}}}`", self.label),
            (Group::Tagged(_, tag) | Group::Shunning(_, tag, _), _) => {
                format!("`away: {{{tag}: {}}}`", self.label)
            }
            (Group::Step(..), Demand::AtMost(most)) => format!("at most {most} per {}", self.label),
            (Group::Step(..), _) => format!("`spread: {}`", self.label),
        }
    }
}

impl Groups {
    pub fn count(&mut self, groups: &[Group], node: usize, change: i32) {
        for group in groups {
            let count = self.counts.entry((group.clone(), node)).or_default();
            *count = count.saturating_add_signed(change);
            if *count == 0 {
                self.counts.remove(&(group.clone(), node));
            }
            self.wake(group);
        }
    }

    pub fn wake(&mut self, group: &Group) {
        let range = (group.clone(), crate::Ticket::FIRST)..=(group.clone(), crate::Ticket::LAST);
        self.woken.extend(self.awaiting_group.extract_if(range, |_| true).map(|(_, ticket)| ticket));
    }
}

impl crate::Ticket {
    const FIRST: Self = Self { run: RunId(0), step: 0, role: crate::Role::Single };
    const LAST: Self = Self { run: RunId(u64::MAX), ..Self::FIRST };
}

impl Scheduler {
    pub(crate) fn memberships(&self, ask: &Ask, part: usize) -> Vec<Group> {
        let part = &ask.request.parts[part];
        let placement = part.placement.as_deref();
        placement
            .map(|_| {
                memberships(
                    placement,
                    self.jobs[&ask.request.ticket.run].family,
                    part.step,
                    self.tree.tenant(ask.lane),
                )
            })
            .unwrap_or_default()
    }

    pub(crate) fn checks<'a>(&'a self, ask: &'a Ask, part: usize) -> Vec<Check<'a>> {
        let barriers = self.barriers_against(ask, part);
        let part = &ask.request.parts[part];
        let Some(placement) = &part.placement else { return Vec::new() };
        let (own, tenant) =
            (Group::Step(self.jobs[&ask.request.ticket.run].family, part.step), self.tree.tenant(ask.lane));
        let tagged = |tag: &Name| Group::Tagged(tenant, tag.clone());
        let mut rules: Vec<(Group, &str, Demand)> = Vec::new();
        rules.extend(
            placement.max_per.iter().map(|(label, most)| (own.clone(), &**label, Demand::AtMost(*most))),
        );
        rules.extend(placement.spread.iter().map(|label| (own.clone(), &**label, Demand::Fewest)));
        rules.extend(placement.near.iter().map(|(tag, label)| (tagged(tag), &**label, Demand::Some)));
        rules.extend(placement.away.iter().map(|(tag, label)| (tagged(tag), &**label, Demand::None)));
        for tag in &placement.tags {
            let mut from = (Group::Shunning(tenant, tag.clone(), String::new()), 0);
            while let Some(((group @ Group::Shunning(owner, shunned, label), _), _)) =
                self.groups.counts.range(from..).next()
                && (*owner, shunned) == (tenant, tag)
            {
                rules.push((group.clone(), label, Demand::None));
                from = (group.clone(), usize::MAX);
            }
        }
        let check = |(group, label, demand): (Group, &'a str, _)| {
            let mut counts = FxHashMap::default();
            for ((_, node), count) in
                self.groups.counts.range((group.clone(), 0)..=(group.clone(), usize::MAX))
            {
                self.cluster.nodes[*node]
                    .spec
                    .label(label)
                    .into_iter()
                    .for_each(|value| *counts.entry(value).or_default() += count);
            }
            Check { group, label, demand, counts }
        };
        rules.into_iter().map(check).chain(barriers).collect()
    }

    /// Takes a request out of the line, since every node that has room for it breaks one of its rules.
    pub(crate) fn park(&mut self, id: usize) {
        let ask = &self.asks[id];
        let checks: Vec<_> = (0..ask.classes.len()).map(|part| self.checks(ask, part)).collect();
        let room_may_help = checks.len() > 1
            || self
                .nodes_for(ask, 0)
                .any(|node| checks[0].iter().all(|check| check.allows(&self.cluster.nodes[node].spec)));
        let (ticket, groups): (_, Vec<_>) =
            (ask.request.ticket, checks.into_iter().flatten().map(|check| check.group).collect());
        self.groups.awaiting_room.extend(room_may_help.then_some(ticket));
        self.groups.awaiting_group.extend(groups.into_iter().map(|group| (group, ticket)));
        self.raise_barriers(id);
        self.change_ask(id, |ask| ask.is_parked = true);
    }

    pub(crate) fn wake_parked(&mut self) {
        let mut woken = std::mem::take(&mut self.groups.woken);
        if self.classes.take_gains(&self.cluster) {
            woken.extend(std::mem::take(&mut self.groups.awaiting_room));
        }
        for ticket in woken {
            self.tickets
                .get(&ticket)
                .copied()
                .inspect(|id| self.change_ask(*id, |ask| ask.is_parked = false));
        }
        if self.asks.is_empty() {
            self.groups.awaiting_group.clear();
        }
    }

    pub(crate) fn unpark_all(&mut self) {
        let Groups { awaiting_room, awaiting_group, woken, .. } = &mut self.groups;
        self.barriers.clear();
        woken.extend(
            std::mem::take(awaiting_room)
                .into_iter()
                .chain(std::mem::take(awaiting_group).into_iter().map(|(_, ticket)| ticket)),
        );
    }
}

/// A task that is to be near its own tag may be the first to have it.
pub(crate) fn is_first_of_its_kind(check: &Check, own: &[Group]) -> bool {
    check.demand == Demand::Some && check.counts.is_empty() && own.contains(&check.group)
}
