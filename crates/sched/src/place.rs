//! Which node each member of a grant gets.

use std::cmp::Reverse;

use neap_spec::Strategy;
use smallvec::SmallVec;

use crate::constraints::{Check, Group, is_first_of_its_kind};
use crate::lines::Ask;
use crate::vector::Vector;
use crate::{Role, Scheduler};

/// How many nodes that would do are compared. More are, up to `SPREAD_SAMPLE`, in search of an uncrowded one.
const SAMPLE: usize = 12;
const SPREAD_SAMPLE: usize = 256;

/// The part and the node of each member.
pub(crate) type Places = SmallVec<[(usize, usize); 1]>;

/// An arrangement as it is being made.
#[derive(Clone)]
pub(crate) struct Draft<'a> {
    scheduler: &'a Scheduler,
    pub ask: &'a Ask,
    pub places: Places,
    taken: rustc_hash::FxHashMap<usize, Vector>,
    /// For each part. Empty if no part has a placement.
    rules: Vec<(Vec<Group>, Vec<Check<'a>>)>,
    /// Each member takes the roomiest node, whatever would otherwise be preferred.
    is_loose: bool,
}

impl<'a> Draft<'a> {
    pub fn new(scheduler: &'a Scheduler, ask: &'a Ask) -> Self {
        let has_rules = ask.request.parts.iter().any(|part| part.placement.is_some());
        let rules = (0..ask.classes.len())
            .filter(|_| has_rules)
            .map(|part| (scheduler.memberships(ask, part), scheduler.checks(ask, part)));
        Self {
            scheduler,
            ask,
            places: Places::new(),
            taken: Default::default(),
            rules: rules.collect(),
            is_loose: false,
        }
    }

    pub fn without_rules(self) -> Self {
        Self { rules: Vec::new(), ..self }
    }

    pub fn has_rules(&self) -> bool {
        self.rules.iter().any(|(_, checks)| !checks.is_empty())
    }

    /// As if the tasks that it must keep away from had all gone.
    pub fn without_the_shunned(mut self) -> Self {
        self.rules.iter_mut().flat_map(|(_, checks)| checks).for_each(Check::forget_the_shunned);
        self
    }

    pub fn checks(&self, part: usize) -> &[Check<'a>] {
        self.rules.get(part).map_or(&[], |(_, checks)| checks)
    }

    pub fn has_only_rules_by_node(&self) -> bool {
        self.rules.iter().flat_map(|(_, checks)| checks).all(Check::ties_no_nodes)
    }

    /// Whether placing its members one by one may fail where another order would not.
    pub fn is_intricate(&self) -> bool {
        self.ask.classes.len() > 1 || self.has_rules()
    }

    pub fn size(&self, part: usize) -> Vector {
        self.scheduler.classes.all[self.ask.classes[part]].size
    }

    /// What a node would have to hold for this grant, if it took one more member of a part.
    pub fn need(&self, part: usize, node: usize) -> Vector {
        self.taken.get(&node).map_or(self.size(part), |taken| *taken + self.size(part))
    }

    /// The rule that a member of a part would break on a node.
    pub fn broken_rule(&self, part: usize, node: usize) -> Option<&Check<'a>> {
        let ((own, checks), node) = (self.rules.get(part)?, &self.scheduler.cluster.nodes[node].spec);
        checks.iter().find(|check| !check.allows(node) && !is_first_of_its_kind(check, own))
    }

    /// Whether it would break a rule there that no later member could mend.
    pub fn is_ruled_out(&self, part: usize, node: usize) -> bool {
        self.checks(part).iter().any(|check| check.forbids(&self.scheduler.cluster.nodes[node].spec))
    }

    pub fn crowding(&self, part: usize, node: usize) -> u32 {
        self.checks(part).iter().map(|check| check.crowding(&self.scheduler.cluster.nodes[node].spec)).sum()
    }

    pub fn put(&mut self, part: usize, node: usize) {
        self.taken.insert(node, self.need(part, node));
        self.places.push((part, node));
        self.count(part, node, 1);
    }

    /// Undoes the latest `put`.
    pub fn take_back(&mut self) {
        let Some((part, node)) = self.places.pop() else { return };
        let size = self.size(part);
        self.taken.entry(node).and_modify(|taken| *taken -= size);
        self.count(part, node, -1);
    }

    fn count(&mut self, part: usize, node: usize, change: i32) {
        let own = self.rules.get(part).map(|(own, _)| own.clone()).unwrap_or_default();
        let checks = self.rules.iter_mut().flat_map(|(_, checks)| checks);
        checks.for_each(|check| check.add(&own, &self.scheduler.cluster.nodes[node].spec, change));
    }

    /// Has `pick` place each member in turn, the largest first. Fails with the places found so far.
    pub fn complete(mut self, mut pick: impl FnMut(&Self, usize) -> Option<usize>) -> Result<Places, Places> {
        if self.ask.request.ticket.role != Role::Gang {
            return pick(&self, 0).map(|node| Places::from([(0, node)])).ok_or_else(Places::new);
        }
        let mut parts: Vec<_> = (0..self.ask.classes.len()).collect();
        // A part that wants to be near another comes after it.
        let follows = |part: &usize| {
            self.ask.request.parts[*part]
                .placement
                .as_ref()
                .is_some_and(|placement| !placement.near.is_empty())
        };
        let share = |part: &usize| self.size(*part).share_of(&self.scheduler.cluster.total);
        parts.sort_by(|one, other| {
            follows(one).cmp(&follows(other)).then(share(other).total_cmp(&share(one)))
        });
        for part in
            parts.into_iter().flat_map(|part| (0..self.ask.request.parts[part].count).map(move |_| part))
        {
            let Some(node) = pick(&self, part) else { return Err(self.places) };
            self.put(part, node);
        }
        Ok(self.places)
    }

    /// As `complete`. The first members of a mixed gang may take what only later ones could use, or settle where
    /// those cannot join them. So one that fails is tried with each member on the roomiest node, and then searched for.
    pub fn complete_somehow<I: Iterator<Item = (usize, Vector)>>(
        self,
        mut pick: impl FnMut(&Self, usize) -> Option<usize>,
        hosts: impl Fn(usize) -> I,
    ) -> Result<Places, Places> {
        let (scheduler, ask, has_rules) = (self.scheduler, self.ask, self.has_rules());
        let is_intricate = self.is_intricate();
        self.complete(&mut pick).or_else(|places| {
            if places.is_empty() || !is_intricate {
                return Err(places);
            }
            let draft = Self::new(scheduler, ask);
            let draft = if has_rules { draft } else { draft.without_rules() };
            let loosely = Self { is_loose: true, ..draft.clone() }.complete(pick);
            loosely.ok().or_else(|| draft.search(hosts)).ok_or(places)
        })
    }

    /// Lower for a node whose `room` would hold more members of a part. It is the same for all unless the draft is loose.
    pub fn tightness(&self, part: usize, node: usize, room: Vector) -> Reverse<u64> {
        Reverse(if self.is_loose { (room - self.need(part, node)).holds(&self.size(part)) } else { 0 })
    }

    /// Places the members on room that anybody may take now.
    pub fn on_available_room(self, start: usize) -> Result<Places, Places> {
        let (Scheduler { classes, cluster, .. }, ask) = (self.scheduler, self.ask);
        let hosts = |part: usize| {
            classes.all[ask.classes[part]].nodes.iter().map(|node| (node, cluster.nodes[node].available()))
        };
        let pick = |draft: &Self, part: usize| {
            let (class, placement) =
                (draft.ask.classes[part], draft.ask.request.parts[part].placement.as_deref());
            let spreads = placement.is_some_and(|placement| !placement.spread.is_empty());
            let strategy = placement.and_then(|placement| placement.strategy).unwrap_or_default();
            // Packing always looks at the first nodes, so that the last ones empty.
            let start = if strategy == Strategy::Pack && !spreads && !draft.is_loose {
                0
            } else {
                start + 64 * draft.places.len()
            };
            classes.tiers(class).iter().find_map(|tier| {
                let nodes = classes.all[class].nodes.common_from(tier, start).filter(|node| {
                    let has_room = !draft.taken.contains_key(node)
                        || draft.need(part, *node).fits_in(&cluster.nodes[*node].available());
                    has_room && draft.broken_rule(part, *node).is_none()
                });
                let mut best: Option<((_, u32, f64), usize)> = None;
                for (seen, node) in nodes.enumerate().take(SPREAD_SAMPLE) {
                    let (state, need) = (&cluster.nodes[node], draft.need(part, node));
                    // A named resource that the task does not use counts as room left, so plain work keeps off GPU nodes.
                    let left = (state.available() - need).share_of(&state.size);
                    let score = (
                        draft.tightness(part, node, state.available()),
                        draft.crowding(part, node),
                        if strategy == Strategy::Pack { left } else { -left },
                    );
                    best = best.filter(|(best, _)| *best <= score).or(Some((score, node)));
                    if seen + 1 >= SAMPLE && best.is_some_and(|((_, crowding, _), _)| crowding == 0) {
                        break;
                    }
                }
                best.map(|(_, node)| node)
            })
        };
        self.complete_somehow(pick, hosts)
    }

    /// Whether places that were chosen earlier still keep its rules.
    pub fn allows(self, places: &Places) -> bool {
        let scheduler = self.scheduler;
        let mut unused = places.clone();
        let take = |draft: &Self, part: usize| {
            let (_, node) = unused.remove(unused.iter().position(|(other, _)| *other == part)?);
            let is_allowed =
                scheduler.classes.tiers(draft.ask.classes[part]).iter().any(|tier| tier.contains(node));
            (is_allowed && draft.broken_rule(part, node).is_none()).then_some(node)
        };
        self.complete(take).is_ok()
    }
}

impl Scheduler {
    /// The nodes that a part's rule allows, the preferred ones first.
    pub(crate) fn nodes_for(&self, ask: &Ask, part: usize) -> impl Iterator<Item = usize> + use<'_> {
        self.classes.tiers(ask.classes[part]).iter().flat_map(|tier| tier.iter())
    }

    /// What each node of an arrangement has to hold.
    pub(crate) fn needs(&self, ask: &Ask, places: &Places) -> Vec<(usize, Vector)> {
        let mut needs = std::collections::BTreeMap::<_, Vector>::new();
        places.iter().for_each(|(part, node)| {
            *needs.entry(*node).or_default() += self.classes.all[ask.classes[*part]].size
        });
        needs.into_iter().collect()
    }

    /// For a request whose turn it is, and whose class is thought to fit.
    pub(crate) fn grant_or_park(&mut self, id: usize) {
        let start = self.cluster.next_start();
        let ask = &self.asks[id];
        let draft = Draft::new(self, ask);
        let has_rules = draft.has_rules();
        match draft.on_available_room(start) {
            Ok(places) => _ = self.grant(id, &places),
            Err(_) if has_rules && Draft::new(self, ask).without_rules().on_available_room(start).is_ok() => {
                self.reserve_within_budget(id);
                self.park(id);
            }
            // What is true of one gang is true of all of its class.
            Err(_) => self.classes.fitting.set(ask.class, false),
        }
    }
}
