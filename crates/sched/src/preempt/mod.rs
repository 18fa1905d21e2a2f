//! Takes room back: for a queue that has been kept below its guarantee, and for priority inside a queue.
//!
//! It cannot loop. A claim never takes its queue beyond its guarantee, and only a queue that is beyond
//! its own is evicted from; priorities are compared strictly.

mod plan;

use neap_spec::{Period, Time};
use rustc_hash::FxHashMap;

use crate::bits::Bits;
use crate::reserve::FEW_RESERVATIONS;
use crate::tree::{Branch, Kind, ROOT};
use crate::{Eviction, Scheduler};

/// Claims are looked at no more often than this, times the tree's size in hundreds of branches.
const INTERVAL: Period = Period(40);
/// How many requests of different classes are tried for one branch before it is left for a while.
const TRIES: usize = 3;
/// A claim that cannot be met rests for twice as long each time, up to this many times.
const MOST_DOUBLINGS: u32 = 6;
/// Once this many claims have failed in one review, the rest wait for the next.
const FAILURES_IN_A_REVIEW: usize = 32;
const PROMISES_AT_ONCE: usize = 512;

#[derive(Default)]
pub(crate) struct Review {
    pub due: Option<Time>,
    /// Anything has changed since the last.
    pub has_news: bool,
    last: Time,
    pub prioritised_jobs: usize,
    /// By branch: a queue with a guarantee, or a queue's own work.
    claims: FxHashMap<usize, Claim>,
}

#[derive(Clone, Copy)]
struct Claim {
    /// When it may begin to evict.
    ripe_at: Time,
    /// No plan could be made for it, and none is tried before this.
    rests_until: Time,
    failures: u32,
}

impl Scheduler {
    /// When a branch above a lane will evict others for its waiting work.
    pub(crate) fn reclaims_at(&self, lane: usize) -> Option<Time> {
        let claims = self.tree.path(lane).filter_map(|id| self.review.claims.get(&id));
        claims.map(|claim| claim.ripe_at).filter(|at| *at > self.now).min()
    }

    /// The same for a request that has made no claim yet, if one would succeed as things are.
    pub(crate) fn would_reclaim_at(&self, ask: usize) -> Option<Time> {
        let size = self.classes.all[self.asks[ask].class].size;
        let has_right = |id: &usize| match &self.tree.branches[*id] {
            Branch { kind: Kind::Work(policy, _), .. } => policy.preempts_by_priority(),
            branch => *id != ROOT && size.fits_in(&(branch.limits.entitlement - branch.settled_use())),
        };
        let evicts = |id: &usize| self.plan(ask, *id, true, 0).is_some_and(|plan| !plan.victims.is_empty());
        let claimants = self.tree.path(self.asks[ask].lane).filter(has_right).filter(evicts);
        claimants.map(|id| self.now + self.tree.preemption(id).after()).min()
    }

    /// Called once nothing more can be granted. Returns whether it has promised any room.
    pub(crate) fn review_claims(&mut self) -> bool {
        if self.tree.branches[ROOT].waiting == 0
            || (self.tree.guaranteed.is_empty() && self.review.prioritised_jobs == 0)
        {
            self.review.due = None;
            self.review.claims.clear();
            return false;
        }
        let interval = Period(INTERVAL.0 * (self.tree.branches.len() as u64).div_ceil(100).min(50));
        if self.review.has_news {
            self.review.due =
                self.review.due.into_iter().chain([self.now.max(self.review.last + interval)]).min();
        }
        if self.review.due.is_none_or(|due| due > self.now) {
            return false;
        }
        (self.review.due, self.review.last) = (None, self.now);
        let had_news = std::mem::take(&mut self.review.has_news);

        let own_work = self
            .tree
            .branches
            .iter()
            .filter(|(_, branch)| !branch.priorities.is_empty() && branch.waiting > 0);
        let own_work = own_work.filter(|_| self.review.prioritised_jobs > 0).map(|(id, _)| id);
        let mut claimants: Vec<_> = self.tree.guaranteed.iter().copied().chain(own_work).collect();
        // Each review begins somewhere else, so that claims which keep failing do not hide the others.
        let turn = if claimants.len() > FAILURES_IN_A_REVIEW {
            self.cluster.next_start() % claimants.len()
        } else {
            0
        };
        claimants.rotate_left(turn);
        let (before, mut has_promised) = (std::mem::take(&mut self.review.claims), false);
        let mut failures = 0;
        for id in claimants {
            if let Some(claim) =
                before.get(&id).filter(|claim| claim.rests_until > self.now && claim.ripe_at <= self.now)
            {
                self.review.has_news |= had_news;
                self.review.due =
                    self.review.due.into_iter().chain(had_news.then_some(claim.rests_until)).min();
                self.review.claims.insert(id, *claim);
                continue;
            }
            // What a queue has reached by itself since its claim began is not owed; if nothing is, a new claim may begin.
            let earlier = before.get(&id).copied().filter(|_| self.claimed(id, &Bits::default()).is_some());
            if earlier.is_none() {
                let branch = &mut self.tree.branches[id];
                branch.peak = branch.settled_use();
                if self.claimed(id, &Bits::default()).is_none() {
                    continue;
                }
            }
            let new = || Claim {
                ripe_at: self.now + self.tree.preemption(id).after(),
                rests_until: self.now,
                failures: 0,
            };
            let mut claim = earlier.unwrap_or_else(new);
            let (is_ripe, is_resting) = (claim.ripe_at <= self.now, claim.rests_until > self.now);
            // Until it is ripe it evicts nobody, but where little else frees, it may take room that is only reserved.
            if failures == FAILURES_IN_A_REVIEW {
                self.review.has_news = true;
                self.review.due = self.review.due.into_iter().chain([self.now + interval]).min();
            } else if !is_resting
                && (is_ripe || (1..=FEW_RESERVATIONS).contains(&self.reservations.all.len()))
            {
                match self.press_claim(id, is_ripe) {
                    true => (has_promised, claim.failures) = (true, 0),
                    false => {
                        failures += 1;
                        claim.failures = (claim.failures + 1).min(MOST_DOUBLINGS);
                        let rested = self.now + Period(interval.0 << claim.failures);
                        claim.rests_until = if is_ripe { rested } else { rested.min(claim.ripe_at) };
                    }
                }
            }
            self.review.due = self.review.due.into_iter().chain((!is_ripe).then_some(claim.ripe_at)).min();
            self.review.claims.insert(id, claim);
        }
        has_promised
    }

    /// The request for which a branch has a right to others' room, leaving out some classes.
    fn claimed(&self, id: usize, without: &Bits) -> Option<usize> {
        let branch = Some(&self.tree.branches[id]).filter(|branch| branch.waiting > 0)?;
        let classes = self.classes.possible.without(without);
        let Kind::Work(policy, _) = &branch.kind else {
            let room = branch.limits.entitlement - branch.peak;
            return (room.0[0] > 0 && !branch.wanted.is_empty())
                .then(|| self.first(id, &self.classes.within(&room).and(&classes), |_| true))?;
        };
        let lowest = *branch.priorities.keys().next().filter(|_| policy.preempts_by_priority())?;
        let heads = branch.children.iter().filter_map(|lane| match &self.tree.branches[*lane].kind {
            Kind::Lane(_, line) => line.heads.first(),
            _ => None,
        });
        heads.map(|((job, _), _)| job.priority.0).max().filter(|highest| *highest > lowest)?;
        let priority = |ask: usize| self.jobs[&self.asks[ask].request.ticket.run].priority;
        // A user at the `per_user` limit is hidden from the queue, and can only make room among their own tasks.
        let at_limit = |lane: &usize| {
            let (ask, lane) = (
                self.first(*lane, &classes.without(&self.tree.branches[*lane].ready), |_| true)?,
                &self.tree.branches[*lane],
            );
            lane.holds.iter().any(|hold| self.holds.all[*hold].priority < priority(ask)).then_some(ask)
        };
        let within_limit = self.first(id, &classes, |_| true).filter(|ask| priority(*ask) > lowest);
        within_limit.or_else(|| branch.children.iter().find_map(at_limit))
    }

    /// Promises room to as many of a branch's requests as have a right to it. Returns whether any got some.
    fn press_claim(&mut self, id: usize, may_evict: bool) -> bool {
        let (mut failed, mut failures, mut promises) = (Bits::default(), 0, 0);
        while failures < TRIES
            && let Some(ask) = self.claimed(id, &failed)
        {
            let start = self.cluster.next_start();
            let Some(plan) = self.plan(ask, id, may_evict, start) else {
                failed.set(self.asks[ask].class, true);
                failures += 1;
                continue;
            };
            let reason = match self.tree.branches[id].kind {
                Kind::Work(..) => Eviction::Priority(self.asks[ask].request.ticket.run),
                _ => Eviction::Guarantee(self.tree.queue_path(id)),
            };
            let grace = self.tree.preemption(id).grace();
            plan.overridden.into_iter().for_each(|reservation| self.drop_reservation(reservation));
            plan.victims.into_iter().for_each(|victim| self.evict_with_gang(victim, grace, &reason));
            self.promise(ask, plan.places);
            promises += 1;
            if promises == PROMISES_AT_ONCE {
                break;
            }
        }
        promises > 0
    }
}
