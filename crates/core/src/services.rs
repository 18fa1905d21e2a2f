//! Keeps each service at what its definition asks for. A service is looked at afresh whenever something of it has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_model::{Definition, Fallback, Identity, Order, Origin, Removal, Run, ServiceRecord};
use neap_spec::{Cause, FullPath, Period, RunId, Service, Time};

use crate::rollout::{Aim, Move, Slot, Slots};
use crate::run::LiveRun;
use crate::{Core, Outside, Submission, Target};

/// Between tries to start a service whose queue refuses it.
const AFTER_A_REFUSAL: Period = Period::seconds(5);

#[derive(Default)]
pub(crate) struct Services {
    pub all: BTreeMap<FullPath, LiveService>,
    pub stirred: BTreeSet<FullPath>,
    pub due: BTreeSet<(Time, FullPath)>,
    /// For each service, those that wait for it to be ready.
    awaiting: BTreeMap<FullPath, BTreeSet<FullPath>>,
    pub gateway_ports: BTreeMap<u16, FullPath>,
    /// The server is stopping with all of its tasks. The next starts them again.
    pub are_closed: bool,
}

pub(crate) struct LiveService {
    pub record: ServiceRecord,
    pub runs: BTreeSet<RunId>,
    /// Why no instance may start.
    pub obstacle: Option<String>,
    /// When it was last called, or else first seen by this server.
    pub used_at: Option<Time>,
    pub is_being_removed: bool,
    look_at: Option<Time>,
}

impl LiveService {
    pub fn new(mut record: ServiceRecord) -> Self {
        // The time without a server does not count against it.
        record.rollout.iter_mut().for_each(|rollout| rollout.progress_at = None);
        Self {
            record,
            runs: BTreeSet::new(),
            obstacle: None,
            used_at: None,
            is_being_removed: false,
            look_at: None,
        }
    }
}

pub(crate) fn generation(run: &Run) -> Option<u32> {
    if let Origin::Service { generation, .. } = run.origin { Some(generation) } else { None }
}

impl Outside {
    pub fn change_service(&mut self, path: &FullPath, change: impl FnOnce(&mut ServiceRecord)) {
        let Some(LiveService { record, .. }) = self.services.all.get_mut(path) else { return };
        let before = record.clone();
        change(record);
        if *record != before {
            self.effects.changes.services.insert(path.clone(), Some(record.clone()));
            self.services.stirred.insert(path.clone());
        }
    }
}

impl LiveRun {
    pub fn stir_service(&self, outside: &mut Outside) {
        outside.services.stirred.extend(self.plan.serving.as_ref().map(|_| self.record.path()));
    }
}

impl Core {
    pub(crate) fn service(&self, path: &FullPath) -> Option<&Service> {
        self.catalog.definitions.get(path)?.manifest.as_service()
    }

    pub(crate) fn runs_of(&self, path: &FullPath) -> impl DoubleEndedIterator<Item = &LiveRun> + use<'_> {
        self.outside
            .services
            .all
            .get(path)
            .into_iter()
            .flat_map(|service| &service.runs)
            .filter_map(|id| self.runs.get(id))
    }

    pub(crate) fn run_of(&self, path: &FullPath, wanted: u32) -> Option<RunId> {
        self.runs_of(path)
            .find(|run| generation(&run.record) == Some(wanted) && run.record.stop.is_none())
            .map(|run| run.record.id)
    }

    /// How many instances it should have now.
    pub(crate) fn wanted(&self, path: &FullPath) -> u32 {
        let Some((service, live)) = self.service(path).zip(self.outside.services.all.get(path)) else {
            return 0;
        };
        let is_off = self.outside.services.are_closed || service.idle.is_some() && !live.record.is_awake;
        if is_off { 0 } else { live.record.scaled.unwrap_or(service.instances) }
    }

    pub(crate) fn slots(&self, path: &FullPath, now: Time) -> Slots {
        let (mut slots, steady) =
            (Slots::new(), self.service(path).map_or(Period(0), |service| service.upgrade.steady()));
        for run in self.runs_of(path) {
            run.slots(steady, now)
                .for_each(|(index, slot)| slots.entry(index).or_default().push((run.record.id, slot)));
        }
        slots
    }

    fn is_up(&self, path: &FullPath) -> bool {
        let ready = self
            .runs_of(path)
            .flat_map(LiveRun::instances)
            .filter(|(_, instance)| instance.ready_since.is_some());
        (1..=ready.count() as u32).contains(&self.wanted(path))
    }

    /// Returns whether there was one to look at.
    pub(crate) fn tend_next_service(&mut self, now: Time) -> bool {
        let services = &mut self.outside.services;
        while let Some((_, path)) = services.due.first().filter(|(at, _)| *at <= now).cloned() {
            services.due.pop_first();
            services.stirred.insert(path);
        }
        let Some(path) = services.stirred.pop_first() else { return false };
        self.outside.effects.services.insert(path.clone());
        if !self.outside.services.all.contains_key(&path) {
            return true;
        }
        let definition =
            self.catalog.definitions.get(&path).filter(|one| one.manifest.as_service().is_some()).cloned();
        let idle_at = self.follow_demand(&path, now);
        if self.make_moves(&path, definition.as_ref(), now) {
            self.outside.services.stirred.insert(path);
            return true;
        }
        let tidy_at = self.tidy_runs(&path, now);
        // Tidying has changed nothing that is decided here.
        self.outside.services.stirred.remove(&path);
        let judge_at = definition.as_ref().and_then(|definition| self.judge_rollout(&path, definition, now));
        let retry_at = self.outside.services.all[&path].obstacle.as_ref().map(|_| now + AFTER_A_REFUSAL);
        self.look_again(&path, [idle_at, tidy_at, judge_at, retry_at].into_iter().flatten().min());
        if self.outside.services.awaiting.contains_key(&path) && self.is_up(&path) {
            let services = &mut self.outside.services;
            services.stirred.extend(services.awaiting.remove(&path).into_iter().flatten());
        }
        self.order_removal(&path);
        true
    }

    fn look_again(&mut self, path: &FullPath, at: Option<Time>) {
        let services = &mut self.outside.services;
        let before =
            services.all.get_mut(path).and_then(|service| std::mem::replace(&mut service.look_at, at));
        before.inspect(|before| _ = services.due.remove(&(*before, path.clone())));
        services.due.extend(at.map(|at| (at, path.clone())));
    }

    /// It has been called. One with `idle` starts, or stays up.
    pub fn use_service(&mut self, path: &FullPath, now: Time) {
        if self.service(path).is_some_and(|service| service.idle.is_some()) {
            self.outside.services.all.entry(path.clone()).and_modify(|service| service.used_at = Some(now));
            self.outside.change_service(path, |record| record.is_awake = true);
        }
    }

    /// Lets an unused service sleep, and keeps those awake that this one needs. Returns when to look again.
    fn follow_demand(&mut self, path: &FullPath, now: Time) -> Option<Time> {
        let (idle, needs) =
            self.service(path).map(|service| (service.idle, service.needs().collect::<Vec<_>>()))?;
        let used_at = *self.outside.services.all.get_mut(path)?.used_at.get_or_insert(now);
        let sleeps_at = idle.map(|idle| used_at + idle);
        if sleeps_at.is_some_and(|at| at <= now) {
            self.outside.change_service(path, |record| record.is_awake = false);
        }
        if self.wanted(path) == 0 {
            return None;
        }
        needs.iter().for_each(|other| self.use_service(other, now));
        let reminders = needs.iter().filter_map(|other| Some(now + Period(self.service(other)?.idle?.0 / 2)));
        reminders.chain(sleeps_at).min()
    }

    /// The run that new instances are of, which is made if need be.
    fn current_run(
        &mut self,
        path: &FullPath,
        definition: &Arc<Definition>,
        now: Time,
    ) -> Result<RunId, String> {
        let record = &self.outside.services.all[path].record;
        let missing =
            self.service(path).into_iter().flat_map(Service::needs).find(|other| !self.is_up(other));
        if let Some(other) = missing.filter(|_| self.run_of(path, record.generation).is_none()) {
            self.outside.services.awaiting.entry(other.clone()).or_default().insert(path.clone());
            return Err(format!("it waits for {other} to be ready"));
        }
        let (generation, identity) = (record.generation, record.identity.clone());
        // The instances that are not canaries need the run of the last version, which may have ended with them.
        let fallback = self
            .trial(path)
            .filter(|(canaries, _)| *canaries < self.wanted(path))
            .map(|(_, fallback)| fallback.clone());
        if let Some(old) = fallback.filter(|old| self.run_of(path, old.generation).is_none()) {
            self.start_generation(old.definition, old.identity, old.generation, now)?;
        }
        self.start_generation(definition.clone(), identity, generation, now)
    }

    fn start_generation(
        &mut self,
        definition: Arc<Definition>,
        identity: Identity,
        generation: u32,
        now: Time,
    ) -> Result<RunId, String> {
        let (path, user) = (definition.path(), definition.applied_by.clone());
        if let Some(run) = self.run_of(&path, generation) {
            return Ok(run);
        }
        let family = self.runs_of(&path).next().map_or(RunId(self.last_run + 1), |run| run.record.family());
        let target = Target::Called(path.clone(), [(path, definition)].into());
        let submission = Submission {
            identity,
            origin: Origin::Service { generation, family },
            ..Submission::of(target, user)
        };
        self.submit(&submission, now).map_err(|refusal| refusal.to_string())
    }

    /// While its canaries have not been promoted: how many they are, and what the others run.
    pub(crate) fn trial(&self, path: &FullPath) -> Option<(u32, &Fallback)> {
        let (service, record) = (self.service(path)?, &self.outside.services.all.get(path)?.record);
        let fallback = record.rollout.as_ref().filter(|rollout| !rollout.is_promoted)?.fallback.as_ref()?;
        // Scaling down must not promote them.
        let size = self.wanted(path).max(service.instances);
        Some((service.upgrade.canary?.of(size), fallback))
            .filter(|(canaries, _)| (1..size).contains(canaries))
    }

    /// Returns whether there were any.
    fn make_moves(&mut self, path: &FullPath, definition: Option<&Arc<Definition>>, now: Time) -> bool {
        let wanted = self.wanted(path);
        let current =
            definition.filter(|_| wanted > 0).map(|definition| self.current_run(path, definition, now));
        self.outside
            .services
            .all
            .entry(path.clone())
            .and_modify(|service| service.obstacle = current.clone().and_then(Result::err));
        for id in &self.outside.services.all[path].runs {
            self.runs.entry(*id).and_modify(|run| run.fleet.get_or_insert_default().wanted = wanted);
        }
        if !self.outside.errands.is_empty() {
            return true;
        }
        let (slots, aim) = (self.slots(path, now), self.aim(path, current.and_then(Result::ok)));
        let mut moves = aim.moves(&slots);
        if moves.is_empty() {
            let due = self.runs_of(path).flat_map(|run| {
                let due = run.steps[0].backing_off.iter().filter(|(_, (at, _))| *at <= now);
                due.map(|(index, _)| (run.record.id, *index))
            });
            moves = aim.restarts(&slots, due);
        }
        let (has_moves, mut retired) = (!moves.is_empty(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for one in moves {
            match one {
                Move::Start(run, index) => self.start_instance(path, run, index, now),
                Move::Retire(run, index, cause) => _ = retired.entry(run).or_default().insert(index, cause),
            }
        }
        retired
            .into_iter()
            .for_each(|(run, indexes)| self.change(run, |run, outside| run.retire(&indexes, outside)));
        has_moves
    }

    pub(crate) fn aim(&self, path: &FullPath, current: Option<RunId>) -> Aim {
        let (wanted, service, record) =
            (self.wanted(path), self.service(path), &self.outside.services.all[path].record);
        let (min_healthy, surplus) = service.map_or((0, 0), |service| service.upgrade_bounds(wanted));
        let rollout = record.rollout.as_ref();
        let fallback = rollout
            .and_then(|rollout| rollout.fallback.as_ref())
            .filter(|fallback| fallback.generation != record.generation);
        let trusted = fallback.and_then(|fallback| self.run_of(path, fallback.generation));
        let upgraded = self.trial(path).map_or(wanted, |(canaries, _)| canaries.min(wanted));
        Aim { wanted, current, trusted, upgraded, min_healthy, surplus }
    }

    fn start_instance(&mut self, path: &FullPath, id: RunId, index: u32, now: Time) {
        let (mut kept, placement) = (None, self.runs[&id].steps[0].placement.clone());
        for other in self.outside.services.all[path].runs.clone() {
            self.change(other, |run, outside| {
                kept = run
                    .release_room(index, outside)
                    .filter(|_| run.steps[0].placement == placement)
                    .or(kept.take())
            });
        }
        let Some(run) = self.runs.get_mut(&id) else { return };
        let before = crate::gate::Counts::of(run);
        run.start_instance(index, kept, &self.cluster, now, &mut self.outside);
        self.gate.recount(&run.record.queue, before, crate::gate::Counts::of(run));
    }

    /// Ends the runs that have nothing left to do. Returns when to look again.
    fn tidy_runs(&mut self, path: &FullPath, now: Time) -> Option<Time> {
        let (mut due, live) = (Vec::new(), &self.outside.services.all[path]);
        let steady = self
            .service(path)
            .filter(|_| live.record.rollout.is_some())
            .map_or(Period(0), |service| service.upgrade.steady());
        let current = self.run_of(path, live.record.generation).filter(|_| self.wanted(path) > 0);
        let note =
            if current.is_some() { "another version has taken its place" } else { "its service has stopped" };
        for id in live.runs.clone() {
            self.change(id, |run, outside| {
                due.extend(run.tidy_fleet(steady, now, outside));
                if Some(id) != current && run.record.stop.is_none() && run.slots(steady, now).next().is_none()
                {
                    run.record.note = Some(note.into());
                    run.stop(Cause::Cancelled, now, outside);
                }
            });
        }
        due.into_iter().min()
    }

    fn order_removal(&mut self, path: &FullPath) {
        let Some(service) = self.outside.services.all.get_mut(path).filter(|service| service.runs.is_empty())
        else {
            return;
        };
        if let Some(removal) =
            service.record.removal.filter(|_| !std::mem::replace(&mut service.is_being_removed, true))
        {
            self.outside.effects.orders.push(Order::Remove(
                path.clone(),
                service.record.identity.clone(),
                removal,
            ));
        }
    }

    pub(crate) fn service_removed(&mut self, path: &FullPath, removal: Removal) {
        let Some(service) = self.outside.services.all.get_mut(path) else { return };
        service.is_being_removed = false;
        self.outside.services.stirred.insert(path.clone());
        if service.record.removal != Some(removal) {
            return;
        }
        if service.record.has_volumes && removal == Removal::AllButData {
            return self.outside.change_service(path, |record| record.removal = None);
        }
        service
            .record
            .ports
            .values()
            .flat_map(BTreeMap::values)
            .for_each(|port| self.outside.machine.free_port(*port));
        self.outside.services.all.remove(path);
        self.outside.effects.changes.services.insert(path.clone(), None);
    }

    /// Stops every service for as long as this server lives.
    pub fn close_services(&mut self) {
        let services = &mut self.outside.services;
        if !std::mem::replace(&mut services.are_closed, true) {
            services.stirred.extend(
                services
                    .all
                    .iter()
                    .filter(|(_, service)| !service.runs.is_empty())
                    .map(|(path, _)| path.clone()),
            );
        }
    }

    /// How many of the wanted instances are of this run, and stand at least so.
    pub(crate) fn count_slots(slots: &Slots, run: Option<RunId>, least: Slot, wanted: u32) -> u32 {
        slots
            .range(..wanted)
            .flat_map(|(_, slots)| slots)
            .filter(|(other, slot)| Some(*other) == run && *slot >= least)
            .count() as u32
    }
}
