//! The search for an arrangement of a gang that the quick ways of placing it have missed.
//!
//! It goes node by node, trying each mix of members there. The problem is NP-hard, so the search is bounded.

use rustc_hash::FxHashSet;

use crate::Role;
use crate::place::{Draft, Places};
use crate::vector::Vector;

/// The most nodes, times the gang's parts, that are considered. It bounds the depth of the recursion.
const BREADTH: usize = 512;
const STEPS: u32 = 20_000;

struct Host {
    node: usize,
    room: Vector,
    /// A bit for each part that may use it.
    parts: u64,
    /// The room of this host and all later ones.
    room_from_here: Vector,
}

struct Search<'a> {
    empty: &'a Draft<'a>,
    draft: Draft<'a>,
    hosts: Vec<Host>,
    /// Members of each part that have no place yet.
    left: Vec<u32>,
    /// Hosts from which on these members cannot be placed. Not kept if a rule ties one node to another.
    dead_ends: Option<FxHashSet<(usize, Vec<u32>)>>,
    steps: u32,
}

impl Draft<'_> {
    /// `hosts` gives the nodes that a part may use, the better ones first, each with its room.
    pub fn search<I: Iterator<Item = (usize, Vector)>>(&self, hosts: impl Fn(usize) -> I) -> Option<Places> {
        let parts = &self.ask.request.parts;
        let is_gang = self.ask.request.ticket.role == Role::Gang;
        let mut all: Vec<Host> = Vec::new();
        for part in 0..parts.len() {
            let usable = hosts(part)
                .filter(|(node, room)| self.size(part).fits_in(room) && !self.is_ruled_out(part, *node));
            for (node, room) in usable.take((BREADTH / parts.len() / parts.len()).max(2)) {
                match all.iter_mut().find(|host| host.node == node) {
                    Some(host) => host.parts |= 1 << part,
                    None => all.push(Host { node, room, parts: 1 << part, room_from_here: room }),
                }
            }
        }
        for later in (1..all.len()).rev() {
            all[later - 1].room_from_here = all[later - 1].room + all[later].room_from_here;
        }
        let mut search = Search {
            empty: self,
            draft: self.clone(),
            hosts: all,
            left: parts.iter().map(|part| if is_gang { part.count } else { 1 }).collect(),
            dead_ends: self.has_only_rules_by_node().then(FxHashSet::default),
            steps: STEPS,
        };
        search.enter(0).then_some(search.draft.places)
    }
}

impl Search<'_> {
    /// Whether the members that are left can be placed on the hosts from this one on. If so, they have been.
    fn enter(&mut self, host: usize) -> bool {
        if self.left.iter().all(|left| *left == 0) {
            // Only now can `near` be judged.
            self.steps = self.steps.saturating_sub(self.draft.places.len() as u32);
            return self.empty.clone().allows(&self.draft.places);
        }
        let need: Vector =
            self.left.iter().enumerate().map(|(part, left)| self.draft.size(part).times(*left)).sum();
        self.hosts.get(host).is_some_and(|host| need.fits_in(&host.room_from_here))
            && self.dead_ends.as_mut().is_none_or(|known| known.insert((host, self.left.clone())))
            && self.fill(host, 0)
    }

    /// Tries as many members of a part as the host takes, and then ever fewer.
    fn fill(&mut self, host: usize, part: usize) -> bool {
        if part == self.left.len() {
            return self.enter(host + 1);
        }
        let Host { node, room, parts, .. } = self.hosts[host];
        let before = self.left[part];
        while self.left[part] > 0
            && parts & (1 << part) != 0
            && self.draft.need(part, node).fits_in(&room)
            && !self.draft.is_ruled_out(part, node)
        {
            self.draft.put(part, node);
            (self.left[part], self.steps) = (self.left[part] - 1, self.steps.saturating_sub(1));
        }
        while self.steps > 0 {
            self.steps -= 1;
            if self.fill(host, part + 1) {
                return true;
            }
            if self.left[part] == before {
                break;
            }
            self.draft.take_back();
            self.left[part] += 1;
        }
        false
    }
}
