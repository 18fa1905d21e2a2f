//! Jobs and their requests, and the line that they stand in.
//!
//! Of a job's requests of one class, only the most urgent stands in the line. So moving a job, as a
//! fair queue does at each grant, costs nothing for the thousands of steps that it may have ready.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use neap_spec::{Order, Period, Placement, RunId, Time};
use smallvec::SmallVec;

use crate::classes::Kind as ClassKind;
use crate::nodes::Rule;
use crate::tree::Kind;
use crate::vector::Vector;
use crate::{Job, Request, Role, Scheduler, Ticket};

pub(crate) struct JobState {
    pub lane: usize,
    pub priority: i32,
    pub has_started: bool,
    /// The run whose tasks its own are counted with, by `max_per` and `spread`.
    pub family: RunId,
    pub used: Vector,
    /// What it is filed under.
    key: JobKey,
    /// Its requests that may be granted.
    filed: BTreeSet<(u32, AskKey)>,
}

/// Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobKey {
    pub priority: Reverse<i32>,
    /// Its dominant share, in a fair queue.
    share: u32,
    is_new: bool,
    run: RunId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AskKey {
    is_elastic: bool,
    remaining: Reverse<Period>,
    step: u32,
    pub ask: u32,
}

pub(crate) type Key = (JobKey, AskKey);

const FIRST_ASK: AskKey = AskKey { is_elastic: false, remaining: Reverse(Period(u64::MAX)), step: 0, ask: 0 };
pub(crate) const FIRST: Key =
    (JobKey { priority: Reverse(i32::MAX), share: 0, is_new: false, run: RunId(0) }, FIRST_ASK);

pub(crate) struct Ask {
    pub request: Request,
    pub lane: usize,
    pub class: usize,
    /// The class of each part.
    pub classes: SmallVec<[usize; 1]>,
    /// Grants that it still waits for, those that are promised aside.
    pub left: u32,
    pub promised: u32,
    /// Out of the line until its constraints might be met.
    pub is_parked: bool,
    pub reservation: Option<usize>,
    /// No room could be reserved for it, and there is no use in trying before this.
    pub reserves_from: Time,
    pub turns_given_up: u8,
}

/// One user's requests in one queue.
#[derive(Default)]
pub(crate) struct Line {
    by_class: BTreeSet<(u32, Key)>,
    /// The first of each class.
    pub heads: BTreeSet<(Key, u32)>,
}

impl Line {
    pub fn of_class(&self, class: u32) -> impl Iterator<Item = Key> {
        self.by_class
            .range((class, FIRST)..)
            .take_while(move |(other, _)| *other == class)
            .map(|(_, key)| *key)
    }

    /// Returns whether the class has anything in the line afterwards.
    fn replace(&mut self, class: u32, old: Option<Key>, new: Option<Key>) -> bool {
        let before = self.of_class(class).next();
        old.inspect(|old| _ = self.by_class.remove(&(class, *old)));
        self.by_class.extend(new.map(|new| (class, new)));
        let after =
            if before == old { self.of_class(class).next() } else { before.into_iter().chain(new).min() };
        if before != after {
            before.inspect(|before| _ = self.heads.remove(&(*before, class)));
            self.heads.extend(after.map(|after| (after, class)));
        }
        after.is_some()
    }
}

impl JobState {
    fn head(&self, class: u32) -> Option<Key> {
        self.filed
            .range((class, FIRST_ASK)..)
            .next()
            .filter(|(other, _)| *other == class)
            .map(|(_, ask)| (self.key, *ask))
    }

    pub fn key(&self) -> JobKey {
        self.key
    }
}

impl Ask {
    /// How many tasks one grant starts.
    pub fn members(&self) -> u32 {
        if self.request.ticket.role == Role::Gang {
            self.request.parts.iter().map(|part| part.count).sum()
        } else {
            1
        }
    }

    /// Its members, but for a share of an outside cluster.
    pub fn tasks(&self) -> u32 {
        self.members() - self.request.parts.iter().skip(1).filter(|part| part.is_outside()).count() as u32
    }

    pub fn key(&self, id: usize) -> AskKey {
        let Request { ticket, remaining, .. } = self.request;
        let is_elastic = matches!(ticket.role, Role::Elastic { .. });
        AskKey { is_elastic, remaining: Reverse(remaining), step: ticket.step as u32, ask: id as u32 }
    }
}

impl Scheduler {
    pub fn open(&mut self, run: RunId, job: &Job) {
        self.freshen();
        let (lane, is_new) = self.tree.lane(&job.queue, &job.user);
        if is_new {
            self.tree.limit_lane(lane);
        }
        self.review.prioritised_jobs += usize::from(job.priority != 0);
        let mut state = JobState {
            lane,
            priority: job.priority,
            has_started: false,
            family: run,
            used: Vector::ZERO,
            key: FIRST.0,
            filed: BTreeSet::new(),
        };
        state.key = self.job_key(run, &state);
        self.jobs.insert(run, state);
    }

    /// Its requests must have been granted or withdrawn, and its holds released.
    pub fn close(&mut self, run: RunId) {
        self.review.prioritised_jobs -=
            usize::from(self.jobs.remove(&run).is_some_and(|job| job.priority != 0));
    }

    /// Has a run's tasks count with another's in `max_per` and `spread`. It must have no requests or holds yet.
    pub fn join_family(&mut self, run: RunId, family: RunId) {
        self.jobs.entry(run).and_modify(|job| job.family = family);
    }

    /// For a run that had started before this scheduler knew it.
    pub fn mark_started(&mut self, run: RunId) {
        self.change_job(run, |job| job.has_started = true);
    }

    /// Adds to the request that has this ticket, if there is one.
    pub fn ask(&mut self, request: Request) {
        let id = self.join_line(request);
        self.make_way_for(id);
        self.review.has_news = true;
    }

    pub(crate) fn join_line(&mut self, request: Request) -> usize {
        self.freshen();
        let (ticket, estimate) = (request.ticket, request.estimate);
        let grants = if ticket.role == Role::Gang { 1 } else { request.parts[0].count };
        let id = self.tickets.get(&ticket).copied().unwrap_or_else(|| {
            let lane = self.jobs[&ticket.run].lane;
            let (class, classes) = self.classify(lane, &request);
            let (reservation, reserves_from) = (None, Time::default());
            let id = self.asks.insert(Ask {
                request,
                lane,
                class,
                classes,
                left: 0,
                promised: 0,
                is_parked: false,
                reservation,
                reserves_from,
                turns_given_up: 0,
            });
            self.tickets.insert(ticket, id);
            id
        });
        self.asks[id].request.estimate = estimate;
        self.change_ask(id, |ask| ask.left += grants);
        id
    }

    /// For the tasks of a request that have not started.
    pub fn set_estimate(&mut self, ticket: Ticket, estimate: Option<Period>) {
        self.tickets.get(&ticket).inspect(|id| self.asks[**id].request.estimate = estimate);
    }

    pub fn withdraw(&mut self, ticket: Ticket) {
        if let Some(&id) = self.tickets.get(&ticket) {
            self.break_promises_to(id);
            self.change_ask(id, |ask| ask.left = 0);
            self.review.has_news = true;
        }
    }

    pub(crate) fn rule(&self, lane: usize, placement: Option<&Placement>) -> Rule {
        Rule {
            pools: self.tree.policy(lane).pools.clone(),
            nodes: placement.map(|placement| placement.nodes.clone()).unwrap_or_default(),
        }
    }

    fn classify(&mut self, lane: usize, request: &Request) -> (usize, SmallVec<[usize; 1]>) {
        self.classes.sweep();
        let mut classes = SmallVec::new();
        for part in &request.parts {
            let rule = self.rule(lane, part.placement.as_deref());
            classes.push(self.classes.single(self.dimensions.vector(&part.resources), rule, &self.cluster));
        }
        if request.ticket.role != Role::Gang {
            return (classes[0], classes);
        }
        let parts = classes.iter().zip(&request.parts).map(|(class, part)| (*class, part.count));
        (self.classes.acquire(ClassKind::Gang(parts.collect()), &self.cluster), classes)
    }

    fn declassify(&mut self, id: usize) {
        let ask = &self.asks[id];
        let gang = (ask.request.ticket.role == Role::Gang).then_some(&ask.class);
        ask.classes.iter().chain(gang).for_each(|class| self.classes.release(*class));
    }

    /// The one way to change a request. It keeps the line and the counts right, and forgets a request that is done.
    pub(crate) fn change_ask(&mut self, id: usize, change: impl FnOnce(&mut Ask)) {
        let ask = &mut self.asks[id];
        let state = |ask: &Ask| {
            (ask.left > 0 && !ask.is_parked, u64::from(ask.left + ask.promised) * u64::from(ask.tasks()))
        };
        let (was_filed, waited) = state(ask);
        change(ask);
        let ((is_filed, waits), lane) = (state(ask), ask.lane);
        if is_filed != was_filed {
            self.file(id, is_filed);
        }
        if waits < waited && !self.barriers.is_empty() {
            self.lift_barriers(id);
        }
        let mut next = Some(lane).filter(|_| waits != waited);
        while let Some(branch) = next.map(|id| &mut self.tree.branches[id]) {
            (branch.waiting, next) = (branch.waiting + waits - waited, branch.parent);
        }
        if let Some(reservation) = self.asks[id].reservation.filter(|_| self.asks[id].left == 0) {
            self.drop_reservation(reservation);
        }
        if waits == 0 {
            self.declassify(id);
            self.tickets.remove(&self.asks.remove(id).request.ticket);
        }
    }

    fn file(&mut self, id: usize, is_in: bool) {
        let ask = &self.asks[id];
        let (class, lane) = (ask.class as u32, ask.lane);
        let job = self.jobs.get_mut(&ask.request.ticket.run).expect("a job is open while it has requests");
        let before = job.head(class);
        _ = if is_in {
            job.filed.insert((class, ask.key(id)))
        } else {
            job.filed.remove(&(class, ask.key(id)))
        };
        let after = job.head(class);
        if job.filed.is_empty() {
            // An empty tree keeps its node, which is most of a running job's memory.
            job.filed = BTreeSet::new();
        }
        self.replace_in_line(lane, class, before, after);
    }

    fn replace_in_line(&mut self, lane: usize, class: u32, old: Option<Key>, new: Option<Key>) {
        let branch = &mut self.tree.branches[lane];
        if let Kind::Lane(_, line) = &mut branch.kind
            && old != new
        {
            let is_wanted = line.replace(class, old, new);
            if is_wanted != branch.wanted.contains(class as usize) {
                branch.wanted.set(class as usize, is_wanted);
                self.tree.spread(lane, &self.classes);
            }
        }
    }

    fn job_key(&self, run: RunId, job: &JobState) -> JobKey {
        let order = self.tree.policy(job.lane).order;
        let share =
            if order == Order::Fair { (job.used.share_of(&self.tree.total) as f32).to_bits() } else { 0 };
        JobKey {
            priority: Reverse(if order == Order::Fifo { 0 } else { job.priority }),
            share,
            is_new: !job.has_started,
            run,
        }
    }

    /// Changes a job, and moves its requests to their new place in line.
    pub(crate) fn change_job(&mut self, run: RunId, change: impl FnOnce(&mut JobState)) {
        let Some(job) = self.jobs.get_mut(&run) else { return };
        change(job);
        let job = &self.jobs[&run];
        let (old, new, lane) = (job.key, self.job_key(run, job), job.lane);
        if old == new {
            return;
        }
        let next_class = |(class, _): &(u32, _)| job.filed.range((class + 1, FIRST_ASK)..).next().copied();
        let heads: SmallVec<[_; 4]> = std::iter::successors(job.filed.first().copied(), next_class).collect();
        self.jobs.entry(run).and_modify(|job| job.key = new);
        heads
            .into_iter()
            .for_each(|(class, ask)| self.replace_in_line(lane, class, Some((old, ask)), Some((new, ask))));
    }

    pub(crate) fn refile_changed_queues(&mut self) {
        let changed: BTreeSet<_> = std::mem::take(&mut self.tree.changed).into_iter().collect();
        if !changed.is_empty() {
            self.refile(|scheduler, lane| changed.contains(&scheduler.tree.work(lane)));
        }
    }

    /// Works out again the classes and keys of the requests in some lanes.
    pub(crate) fn refile(&mut self, is_affected: impl Fn(&Self, usize) -> bool) {
        let asks: Vec<_> =
            self.asks.iter().filter(|(_, ask)| is_affected(self, ask.lane)).map(|(id, _)| id).collect();
        for id in asks {
            let was_parked = self.asks[id].is_parked;
            self.change_ask(id, |ask| ask.is_parked = true);
            let (class, classes) = self.classify(self.asks[id].lane, &self.asks[id].request.clone());
            self.declassify(id);
            (self.asks[id].class, self.asks[id].classes) = (class, classes);
            self.change_job(self.asks[id].request.ticket.run, |_| ());
            self.change_ask(id, |ask| ask.is_parked = was_parked);
        }
    }
}
