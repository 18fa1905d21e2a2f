//! Keeps a request from starving when `away` rules out the nodes that it needs: newcomers of the groups in its
//! way are kept off some nodes, or off their racks, so that those clear.

use std::collections::{BTreeMap, BTreeSet};

use crate::Scheduler;
use crate::constraints::{Check, Demand, Group};
use crate::lines::Ask;
use crate::place::Draft;

pub(crate) type Barriers = BTreeMap<Group, Barrier>;

pub(crate) struct Barrier {
    ask: usize,
    /// By the label whose values they close.
    nodes: BTreeMap<String, BTreeSet<usize>>,
}

impl Scheduler {
    pub(crate) fn barriers_against<'a>(&'a self, ask: &Ask, part: usize) -> Vec<Check<'a>> {
        let groups = if self.barriers.is_empty() { Vec::new() } else { self.memberships(ask, part) };
        let barriers = groups.iter().filter_map(|group| self.barriers.get_key_value(group));
        let binding = barriers.filter(|(_, barrier)| {
            let owner = &self.asks[barrier.ask];
            !std::ptr::eq(ask, owner) && !self.outranks(ask, owner)
        });
        let checks = |(group, barrier): (&'a Group, &'a Barrier)| {
            barrier.nodes.iter().map(move |(label, nodes)| {
                let values = nodes.iter().filter_map(|node| self.cluster.nodes[*node].spec.label(label));
                Check {
                    group: group.clone(),
                    label,
                    demand: Demand::Barred,
                    counts: values.map(|value| (value, 1)).collect(),
                }
            })
        };
        binding.flat_map(checks).collect()
    }

    /// Around the nodes with the fewest tasks in its way. One that is behind a barrier raises none, so none wait for each other.
    pub(crate) fn raise_barriers(&mut self, id: usize) {
        let (ask, draft) = (&self.asks[id], Draft::new(self, &self.asks[id]));
        let checks = || (0..ask.classes.len()).flat_map(|part| draft.checks(part));
        let shunning = |part: usize| draft.checks(part).iter().filter(|check| check.demand == Demand::None);
        let if_empty = |part| self.nodes_for(ask, part).map(|node| (node, self.cluster.nodes[node].size));
        if !checks().any(|check| check.demand == Demand::None && !check.counts.is_empty())
            || checks()
                .any(|check| check.demand == Demand::Barred || self.barriers.contains_key(&check.group))
            || draft.search(if_empty).is_some()
        {
            return;
        }
        let clearest_first = |part| {
            let mut hosts: Vec<_> = if_empty(part).collect();
            hosts.sort_by_cached_key(|(node, _)| {
                shunning(part).filter_map(|check| check.count(&self.cluster.nodes[*node].spec)).sum::<u32>()
            });
            hosts.into_iter()
        };
        let mut raised = Barriers::new();
        for (part, node) in draft.clone().without_the_shunned().search(clearest_first).unwrap_or_default() {
            for check in shunning(part) {
                let barrier =
                    raised.entry(check.group.clone()).or_insert(Barrier { ask: id, nodes: BTreeMap::new() });
                barrier.nodes.entry(check.label.into()).or_default().insert(node);
            }
        }
        self.barriers.extend(raised);
    }

    pub(crate) fn lift_barriers(&mut self, ask: usize) {
        for (group, _) in self.barriers.extract_if(.., |_, barrier| barrier.ask == ask) {
            self.groups.wake(&group);
        }
    }
}
