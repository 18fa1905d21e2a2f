//! A service's instance, which is an attempt: its ports, its checks, its drain, and the room that is kept for its successor.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;

use neap_model::{Attempt, AttemptId, DATA, Ending, Health, Instance, Order};
use neap_sched::{HoldId, Outcome, Role, Running};
use neap_spec::{Cause, InstanceFacts, Peer, Period, Serving, Time};

use crate::Outside;
use crate::attempt::{Grant, Try};
use crate::cluster::Cluster;
use crate::rollout::Slot;
use crate::run::LiveRun;

/// An instance that has run this long has got past its start.
const ESTABLISHED: Period = Period::seconds(30);
const LONGEST_BACKOFF: Period = Period::seconds(300);
/// Of each index. Earlier ones go, with their logs.
const ENDED_KEPT: usize = 5;
const EXECUTORS_KEPT: usize = 100;

#[derive(Default)]
pub(crate) struct Fleet {
    pub past: BTreeMap<u32, Past>,
    /// By index: an attempt that has ended, and the room that it had.
    kept: BTreeMap<u32, (Attempt, HoldId)>,
    /// By serial: when each drain is given up.
    drains: BTreeMap<u32, Time>,
    /// The serials of those that have ended.
    executors: VecDeque<u32>,
    pub wanted: u32,
}

/// Of one index.
#[derive(Default)]
pub(crate) struct Past {
    serials: VecDeque<u32>,
    number: u32,
    /// In a row.
    pub failures: u32,
    /// Of the latest.
    pub failure: Option<String>,
}

fn is_retired(attempt: &Attempt) -> bool {
    attempt.stop.as_ref().is_some_and(|stop| matches!(stop.cause, Cause::Cancelled | Cause::Replaced))
}

/// With this one, if it is one.
fn failures(attempt: &Attempt, ending: &Ending) -> u32 {
    let Some(instance) = &attempt.instance else { return 0 };
    let was_established =
        instance.address.is_some() && ending.start.is_some_and(|start| start.at + ESTABLISHED <= ending.at);
    let is_own = !is_retired(attempt) && ending.cause != Some(Cause::Preempted);
    (if was_established || is_retired(attempt) { 0 } else { instance.failures }) + u32::from(is_own)
}

impl LiveRun {
    pub fn serving(&self) -> &Serving {
        self.plan.serving.as_deref().expect("only a service's run has instances")
    }

    fn fleet(&mut self) -> &mut Fleet {
        self.fleet.get_or_insert_default()
    }

    pub fn past(&self, index: u32) -> Option<&Past> {
        self.fleet.as_ref()?.past.get(&index)
    }

    pub fn instances(&self) -> impl Iterator<Item = (&Attempt, &Instance)> {
        self.attempts.values().filter_map(|one| Some((&one.record, one.record.instance.as_deref()?)))
    }

    pub fn slots(&self, steady: Period, now: Time) -> impl Iterator<Item = (u32, Slot)> {
        let live = self.instances().map(move |(attempt, instance)| {
            let slot = match instance.ready_since {
                _ if is_retired(attempt) => Slot::Leaving,
                Some(since) if since + steady <= now => Slot::Steady,
                Some(_) => Slot::Ready,
                None => Slot::Unready,
            };
            (attempt.index, slot)
        });
        let step = &self.steps[0];
        let (placing, down) =
            (step.due.iter().map(|next| (next.index, Slot::Placing)), step.backing_off.keys());
        live.chain(placing.chain(down.map(|index| (*index, Slot::Down))).filter(|_| !step.is_abandoned))
    }

    pub fn new_instance(&mut self, index: u32, outside: &mut Outside) -> Option<Box<Instance>> {
        let (plan, path) = (self.plan.clone(), self.record.path());
        let (serving, count) = (plan.serving.as_deref()?, self.fleet().wanted);
        let Outside { machine, services, effects, .. } = outside;
        let record = &mut services.all.get_mut(&path)?.record;
        let mut peers = Vec::new();
        for index in (0..count).take_while(|_| serving.stateful.is_some() && !plan.runs_in_pods) {
            let own = record.ports.entry(index).or_default();
            for name in serving.ports.keys() {
                if !own.contains_key(name) {
                    own.extend(machine.take_port().map(|port| (name.clone(), port)));
                }
            }
            peers.push(
                serving.ports.keys().map(|name| own.get(name).copied().unwrap_or(0)).collect::<Vec<_>>(),
            );
        }
        if serving.stateful.is_some() {
            record.has_volumes |= serving.volume().is_some();
            effects.changes.services.insert(path.clone(), Some(record.clone()));
        }
        let ports = match peers.get(index as usize) {
            Some(own) => own.clone(),
            None if plan.runs_in_pods => serving.pod_ports(),
            None => serving.ports.keys().map(|_| machine.take_port().unwrap_or(0)).collect(),
        };
        Some(Box::new(Instance {
            ports,
            count,
            peers,
            volume: serving
                .volume()
                .filter(|_| !plan.runs_in_pods)
                .map(|_| machine.volume(&path, index, &plan.identity)),
            is_recovery: record.started.contains(&index),
            failures: self.past(index).map_or(0, |past| past.failures),
            ..Instance::default()
        }))
    }

    pub fn facts(&self, attempt: &Attempt) -> Option<InstanceFacts> {
        let (instance, serving) = (attempt.instance.as_deref()?, self.serving());
        let label = self.record.path().label_in(&self.plan.identity.tenant);
        let peer = |index: u32, ports: Vec<u16>| {
            let host = if self.plan.runs_in_pods && serving.stateful.is_some() {
                format!("{label}-{index}.{label}--peers")
            } else {
                "127.0.0.1".into()
            };
            Peer { index, name: format!("{}-{index}", self.record.name), host, ports }
        };
        let is_contained = self.task(0).image.is_some();
        let peers = (0..instance.count).take_while(|_| serving.stateful.is_some());
        Some(InstanceFacts {
            own: peer(attempt.index, serving.inner_ports(&instance.ports)),
            peers: peers
                .map(|index| {
                    peer(
                        index,
                        serving.inner_ports(instance.peers.get(index as usize).unwrap_or(&instance.ports)),
                    )
                })
                .collect(),
            count: instance.count,
            bind: if is_contained { "0.0.0.0" } else { "127.0.0.1" },
            data: instance.volume.clone().filter(|_| !is_contained).unwrap_or(DATA.into()),
            is_recovery: instance.is_recovery,
        })
    }

    /// It may have written to its volume.
    fn note_start(&self, index: u32, outside: &mut Outside) {
        if self.serving().stateful.is_some() {
            outside.change_service(&self.record.path(), |record| _ = record.started.insert(index));
        }
    }

    pub fn instance_started(&mut self, serial: u32, now: Time, outside: &mut Outside) {
        let Some(index) = self
            .attempts
            .get(&serial)
            .filter(|one| one.record.instance.is_some())
            .map(|one| one.record.index)
        else {
            return;
        };
        self.note_start(index, outside);
        if self.serving().readiness().is_none() {
            self.checked(serial, Health::Ready(Ipv4Addr::LOCALHOST.into()), now, outside);
        }
    }

    pub fn checked(&mut self, serial: u32, health: Health, now: Time, outside: &mut Outside) {
        let Some(attempt) =
            self.attempts.get_mut(&serial).map(|one| &mut one.record).filter(|one| one.stop.is_none())
        else {
            return;
        };
        let Some(instance) = &mut attempt.instance else { return };
        let before = instance.clone();
        match health {
            Health::Ready(address) => {
                (instance.address, instance.ready_since, instance.trouble) =
                    (Some(address), instance.ready_since.or(Some(now)), None)
            }
            Health::Unready(trouble) => (instance.ready_since, instance.trouble) = (None, Some(trouble)),
            Health::Failed(trouble) => {
                return self.stop_attempt(serial, Cause::Unhealthy, Some(trouble), None, outside);
            }
        }
        if *instance != before {
            outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        }
    }

    /// Ends its drain.
    pub fn signal(&mut self, serial: u32, outside: &mut Outside) {
        let Some(attempt) = self.attempts.get_mut(&serial).map(|one| &mut one.record) else { return };
        if attempt.instance.as_mut().is_some_and(|instance| std::mem::take(&mut instance.is_draining)) {
            outside
                .effects
                .orders
                .extend(attempt.stop.as_ref().map(|stop| Order::Stop(attempt.id, stop.grace)));
            outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        }
    }

    /// The room of an instance that has just ended, if that is to be kept.
    pub fn room_to_keep(&self, serial: u32, ending: &Ending) -> Option<HoldId> {
        let (live, step) = (self.attempts.get(&serial)?, &self.steps[0]);
        let is_wanted =
            !live.record.instance.as_ref()?.yields_room && !step.is_abandoned && step.companions.is_none();
        Some(live.holds.here)
            .filter(|_| is_wanted && ending.cause != Some(Cause::Lost) && self.serving().hold() > Period(0))
    }

    /// At once after its first failure, and later and later after that.
    pub fn restart_time(&self, attempt: &Attempt, ending: &Ending, now: Time) -> Option<Time> {
        let first = self.task(0).backoff.unwrap_or(Period::seconds(1));
        let delay = |doublings| {
            Period(first.0.saturating_mul(2u64.saturating_pow(doublings))).min(first.max(LONGEST_BACKOFF))
        };
        (!is_retired(attempt))
            .then(|| now + failures(attempt, ending).checked_sub(2).map_or(Period(0), delay))
    }

    /// For one that has just ended.
    pub fn instance_ended(
        &mut self,
        attempt: &mut Attempt,
        room: Option<HoldId>,
        now: Time,
        outside: &mut Outside,
    ) {
        let (Some(ending), Some(instance)) = (attempt.ending().cloned(), &mut attempt.instance) else {
            return;
        };
        (instance.ready_since, instance.is_draining, instance.held_until) =
            (None, false, room.map(|_| now + self.serving().hold()));
        if self.serving().stateful.is_none() && !self.plan.runs_in_pods {
            instance.ports.iter().for_each(|port| outside.machine.free_port(*port));
        }
        if ending.start.is_some() || ending.cause == Some(Cause::Lost) {
            self.note_start(attempt.index, outside);
        }
        if ending.cause == Some(Cause::Lost) {
            let note =
                format!("instance {} was given up, and is replaced: {}", attempt.index, ending.verdict());
            outside.change_service(&self.record.path(), |record| {
                record.note = record.rollout.as_ref().map(|_| note)
            });
        }
        self.fleet().drains.remove(&attempt.id.serial);
        self.release_room(attempt.index, outside);
        self.fleet().kept.extend(room.map(|room| (attempt.index, (attempt.clone(), room))));
        self.remember(attempt, outside);
    }

    /// Takes in an instance that has ended, now or before a restart.
    pub fn remember(&mut self, attempt: &Attempt, outside: &mut Outside) {
        let Some(ending) = attempt.ending().filter(|_| self.plan.serving.is_some()) else { return };
        if attempt.executor.is_some() {
            return self.remember_executor(attempt.id, outside);
        }
        let (run, past) = (self.record.id, self.fleet().past.entry(attempt.index).or_default());
        (past.number, past.failures) = (attempt.number, failures(attempt, ending));
        past.failure = (past.failures > 0).then(|| ending.verdict());
        past.serials.push_back(attempt.id.serial);
        let excess = past.serials.len().saturating_sub(ENDED_KEPT);
        outside
            .effects
            .changes
            .dropped_attempts
            .extend(past.serials.drain(..excess).map(|serial| AttemptId { run, serial }));
    }

    pub fn remember_executor(&mut self, id: AttemptId, outside: &mut Outside) {
        if self.plan.serving.is_some() {
            let ended = &mut self.fleet().executors;
            ended.push_back(id.serial);
            let excess = ended.len().saturating_sub(EXECUTORS_KEPT);
            outside
                .effects
                .changes
                .dropped_attempts
                .extend(ended.drain(..excess).map(|serial| AttemptId { serial, ..id }));
        }
    }

    /// After a restart of the server.
    pub fn keep_room_again(&mut self, attempt: Attempt, outside: &mut Outside) {
        let room = self.hold_on(&attempt, outside);
        self.fleet().kept.insert(attempt.index, (attempt, room));
    }

    /// Takes room where that attempt had it.
    fn hold_on(&self, attempt: &Attempt, outside: &mut Outside) -> HoldId {
        let part = self.part(0, 1);
        let running = Running {
            ticket: self.ticket(0),
            step: 0,
            node: attempt.node.clone(),
            resources: part.resources,
            placement: part.placement,
            since: attempt.admitted_at,
            estimate: None,
        };
        outside.scheduler.adopt(running)
    }

    /// Gives the attempt that had it, if its node would still take a task.
    pub fn release_room(&mut self, index: u32, outside: &mut Outside) -> Option<Attempt> {
        let (mut attempt, room) = self.fleet().kept.remove(&index)?;
        let is_usable = outside.scheduler.is_usable(room);
        outside.scheduler.release(room, Outcome::Stopped, Time::default());
        attempt.instance.iter_mut().for_each(|instance| instance.held_until = None);
        outside.effects.changes.attempts.insert(attempt.id, attempt.clone());
        is_usable.then_some(attempt)
    }

    pub fn release_rooms(
        &mut self,
        is_meant: impl Fn(&Self, &Attempt, HoldId) -> bool,
        outside: &mut Outside,
    ) {
        let kept = self.fleet.iter().flat_map(|fleet| fleet.kept.values());
        for index in kept
            .filter(|(attempt, room)| is_meant(self, attempt, *room))
            .map(|(attempt, _)| attempt.index)
            .collect::<Vec<_>>()
        {
            self.release_room(index, outside);
        }
    }

    /// In the room that was kept for it, if there is any and it fits there. Otherwise it asks as any task does.
    pub fn start_instance(
        &mut self,
        index: u32,
        kept: Option<Attempt>,
        cluster: &Cluster,
        now: Time,
        outside: &mut Outside,
    ) {
        let restart = self.steps[0].backing_off.remove(&index).map(|(_, next)| next);
        let next = restart.unwrap_or(Try {
            number: self.past(index).map_or(1, |past| past.number + 1),
            ..Try::first(index)
        });
        let step = &self.steps[0];
        match kept.filter(|kept| {
            step.is_ready && step.companions.is_none() && step.charge().fits_in(&kept.resources)
        }) {
            Some(kept) => {
                let hold = self.hold_on(&kept, outside);
                self.steps[0].due.push_front(next);
                self.admit(
                    Role::Single,
                    Grant { position: 0, node: kept.node, hold, companions: Vec::new() },
                    cluster,
                    now,
                    outside,
                );
            }
            None => {
                self.steps[0].due.push_back(next);
                self.ask(0, 1, outside);
            }
        }
    }

    pub fn retire(&mut self, indexes: &BTreeMap<u32, Cause>, outside: &mut Outside) {
        let live = self
            .instances()
            .filter_map(|(attempt, _)| Some((attempt.id.serial, *indexes.get(&attempt.index)?)));
        for (serial, cause) in live.collect::<Vec<_>>() {
            // One that is being stopped for another reason is not to come back either.
            let stop = self.attempts.get_mut(&serial).and_then(|one| one.record.stop.as_mut());
            stop.into_iter().for_each(|stop| stop.cause = cause);
            self.stop_attempt(serial, cause, None, None, outside);
            outside
                .effects
                .changes
                .attempts
                .insert(self.attempts[&serial].record.id, self.attempts[&serial].record.clone());
        }
        let step = &mut self.steps[0];
        let asked = step.due.len();
        step.backing_off.retain(|index, _| !indexes.contains_key(index));
        step.due.retain(|next| !indexes.contains_key(&next.index));
        if step.due.len() < asked {
            self.ask_afresh(0, outside);
        }
    }

    /// Ends the drains whose time is up, and gives up the room that nobody will come for. Returns when to look again.
    pub fn tidy_fleet(&mut self, steady: Period, now: Time, outside: &mut Outside) -> Option<Time> {
        let draining = self.instances().filter(|(_, instance)| instance.is_draining).map(|(attempt, _)| {
            let hurry =
                attempt.stop.as_ref().filter(|stop| stop.cause == Cause::Preempted).map(|stop| stop.grace);
            (attempt.id.serial, now + hurry.unwrap_or(self.serving().drain()).min(self.serving().drain()))
        });
        for (serial, latest) in draining.collect::<Vec<_>>() {
            if *self
                .fleet()
                .drains
                .entry(serial)
                .and_modify(|until| *until = latest.min(*until))
                .or_insert(latest)
                <= now
            {
                self.signal(serial, outside);
            }
        }
        let held_until = |attempt: &Attempt| attempt.instance.as_ref()?.held_until;
        self.release_rooms(
            |run, attempt, _| {
                held_until(attempt) <= Some(now) || !run.steps[0].backing_off.contains_key(&attempt.index)
            },
            outside,
        );
        let of_fleet = self.fleet.iter().flat_map(|fleet| {
            fleet
                .drains
                .values()
                .copied()
                .chain(fleet.kept.values().filter_map(|(attempt, _)| held_until(attempt)))
        });
        let steadying = self.instances().filter_map(|(_, instance)| Some(instance.ready_since? + steady));
        of_fleet
            .chain(steadying)
            .chain(self.steps[0].backing_off.values().map(|(at, _)| *at))
            .filter(|at| *at > now)
            .min()
    }
}
