//! Rebuilds the core from the store. This is the only way that a core is made, so recovery is the ordinary path.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_model::{Attempt, Booking, Order, RunHistory, Snapshot, Wanted};
use neap_sched::{Part, Running};
use neap_spec::{Cause, Name, Queue, State};

use crate::gang::Round;
use crate::run::LiveRun;
use crate::schedules::Timetable;
use crate::services::LiveService;
use crate::{Catalog, Core, Outside, Policy};

impl Core {
    /// Its first order is `Adopt`. It starts nothing until a runner has reported a node.
    pub fn restore(snapshot: Snapshot) -> Self {
        let mut outside = Outside::default();
        let mut catalog = Catalog::default();
        let queues = [Queue::default()].into_iter().chain(snapshot.queues);
        catalog.queues.extend(queues.map(|queue| (queue.name.clone(), queue)));
        catalog.queues.values().for_each(|queue| outside.scheduler.set_queue(queue.clone()));
        catalog.pools.extend(snapshot.pools.into_iter().map(|pool| (pool.name.clone(), pool)));
        let platform = &mut catalog.platform;
        platform
            .runtimes
            .extend(snapshot.runtimes.into_iter().map(|runtime| (runtime.spec.name.clone(), runtime.into())));
        platform
            .clusters
            .extend(snapshot.clusters.into_iter().map(|cluster| (cluster.name.clone(), cluster)));
        snapshot.cordoned.iter().for_each(|node| outside.scheduler.set_cordoned(node, true));
        outside.durations.0.extend(snapshot.durations);
        for definition in snapshot.definitions {
            catalog.definitions.extend(definition.manifest.path().map(|path| (path, Arc::new(definition))));
        }
        for record in snapshot.services {
            let service = catalog.definitions.get(&record.path).and_then(|one| one.manifest.as_service());
            outside.services.gateway_ports.extend(
                service
                    .into_iter()
                    .flat_map(|service| service.gateway_ports())
                    .map(|port| (port, record.path.clone())),
            );
            outside.services.stirred.insert(record.path.clone());
            outside.services.all.insert(record.path.clone(), LiveService::new(record));
        }
        let (cluster, gate, runs, guests, wishes, lines) = Default::default();
        let mut timetable = Timetable::default();
        for cursor in snapshot.cursors {
            let schedule = catalog.definitions.get(&cursor.path).and_then(|one| one.manifest.schedule());
            timetable.set(cursor, schedule);
        }
        let policy = Policy::restore(snapshot.tenancy, &catalog);
        let mut core = Self {
            catalog,
            policy,
            cluster,
            gate,
            runs,
            guests,
            wishes,
            lines,
            timetable,
            can_mail: false,
            last_run: snapshot.last_run,
            outside,
        };
        core.review_catalog_soon();
        core.note_elastic_pools();

        // Those that have started come first, since they count against `max_running_runs` whatever it is now.
        let (started, waiting): (Vec<_>, Vec<_>) =
            snapshot.runs.into_iter().partition(|history| history.run.state == State::Running);
        let (mut wanted, mut bookings) = (Vec::new(), snapshot.bookings);
        for history in started.into_iter().chain(waiting) {
            let own = bookings.extract_if(.., |booking| booking.first.run == history.run.id).collect();
            let is_held = |attempt: &&Attempt| {
                attempt.instance.as_ref().is_some_and(|instance| instance.held_until.is_some())
            };
            let held: Vec<_> = history.attempts.iter().filter(is_held).cloned().collect();
            let (run, live) = LiveRun::restore(history, own, &mut core.outside);
            let id = run.record.id;
            core.take_in(run);
            core.change(id, |run, outside| {
                held.into_iter().for_each(|attempt| run.keep_room_again(attempt, outside));
                wanted.extend(
                    live.into_iter().map(|(attempt, is_in_doubt)| run.adopt(attempt, is_in_doubt, outside)),
                )
            });
        }
        wanted.sort_by_key(|wanted: &Wanted| wanted.launch.attempt);
        core.outside.effects.orders.push(Order::Adopt(wanted));
        core.use_machine(Default::default());
        core
    }
}

impl LiveRun {
    /// Also gives the attempts with processes that have not ended, each with whether it was only booked.
    pub fn restore(
        history: RunHistory,
        bookings: Vec<Booking>,
        outside: &mut Outside,
    ) -> (Self, Vec<(Attempt, bool)>) {
        let mut run = Self::new(history.run, history.plan, &outside.durations);
        run.last_serial = history.attempts.last().map_or(0, |attempt| attempt.id.serial);
        run.last_end = history.attempts.iter().filter_map(|attempt| Some(attempt.ending()?.at)).max();
        for (step, record) in run.steps.iter_mut().zip(history.steps) {
            record.items.iter().for_each(|items| step.set_items(items.clone()));
            step.is_abandoned |= record.mark.is_some() || record.state.has_ended();
            step.record = record;
        }
        let live = run.replay(history.attempts, bookings, outside);
        (0..run.steps.len())
            .filter(|position| run.steps[*position].record.state.has_ended())
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|position| run.wind_up(position));
        run.recount();
        (run, live)
    }

    pub fn recount(&mut self) {
        let is_open = |position: &usize| !self.steps[*position].record.state.has_ended();
        let unmet: Vec<_> = (0..self.steps.len())
            .map(|position| self.graph.before(position).iter().copied().filter(is_open).count())
            .collect();
        self.open_steps = (0..self.steps.len()).filter(is_open).count();
        self.steps.iter_mut().zip(unmet).for_each(|(step, unmet)| step.unmet = unmet);
    }

    /// Takes in the attempts of steps that know of none yet. They are in the order of their serials.
    pub fn replay(
        &mut self,
        attempts: Vec<Attempt>,
        bookings: Vec<Booking>,
        outside: &mut Outside,
    ) -> Vec<(Attempt, bool)> {
        let (mut latest, mut live) = (BTreeMap::new(), Vec::new());
        for attempt in attempts {
            self.remember(&attempt, outside);
            self.steps[attempt.step].memory =
                self.steps[attempt.step].memory.max(attempt.memory.filter(|_| !attempt.is_superseded));
            live.extend(attempt.ending().is_none().then(|| (attempt.clone(), false)));
            if attempt.executor.is_none() && !attempt.is_superseded {
                latest.insert((attempt.step, attempt.index), attempt);
            }
        }
        for attempt in latest.values() {
            match self.gang_of(attempt) {
                Some(gang) => {
                    (self.gangs[gang].round, self.gangs[gang].live) =
                        (Round::Running, self.gangs[gang].live + 1)
                }
                None if attempt.instance.is_some() => {}
                None => self.steps[attempt.step].take_index(attempt.index),
            }
        }
        for booking in bookings {
            let step = booking.step;
            let in_doubt = self.restore_booking(booking, |index| latest.contains_key(&(step, index)));
            live.extend(in_doubt.into_iter().map(|attempt| (attempt, true)));
        }
        (0..self.steps.len()).for_each(|position| self.resize(position));
        let mut ended: Vec<_> = latest.into_values().filter(|attempt| attempt.ending().is_some()).collect();
        // A gang's round goes by the member that failed, not by those that were stopped for it.
        ended.sort_by_key(|attempt| {
            let was_stopped_for_another = attempt.stop.as_ref().is_some_and(|stop| stop.cause == Cause::Gang);
            (was_stopped_for_another, attempt.ending().map(|ending| ending.at))
        });
        ended.iter().for_each(|attempt| self.account_for(attempt, outside));

        for (attempt, _) in live.iter().filter(|(attempt, _)| attempt.executor.is_none()) {
            self.hold_locks(attempt.step, 1, outside);
        }
        for (vigil, _) in
            live.extract_if(.., |(attempt, _)| self.task(attempt.step).is_passive()).collect::<Vec<_>>()
        {
            self.keep_vigil(vigil, outside);
        }
        live.iter()
            .for_each(|(attempt, _)| self.steps[attempt.step].live += u32::from(!attempt.is_superseded));
        live
    }

    fn adopt(&mut self, attempt: Attempt, is_in_doubt: bool, outside: &mut Outside) -> Wanted {
        let driver =
            attempt.executor.as_ref().filter(|executor| !executor.is_seated).map(|executor| executor.driver);
        let ticket = match (driver, self.gang_of(&attempt)) {
            (Some(driver), _) => self.crew_ticket(driver, attempt.step),
            (_, Some(gang)) => self.gang_ticket(gang),
            _ => self.ticket(attempt.step),
        };
        let mut adopt = |node: &Name, part: Part| {
            let hold = outside.scheduler.adopt(Running {
                ticket,
                step: part.step,
                node: node.clone(),
                resources: part.resources,
                placement: part.placement,
                since: attempt.admitted_at,
                estimate: self.estimate(attempt.step, &outside.durations),
            });
            if attempt.stop.is_some() && attempt.instance.as_ref().is_none_or(|instance| instance.yields_room)
            {
                outside.scheduler.mark_leaving(hold);
            }
            hold
        };
        let companion = self.steps[attempt.step].companions.as_ref().map(|companions| &companions.part);
        let own = companion
            .filter(|_| attempt.executor.is_some())
            .cloned()
            .unwrap_or_else(|| self.part(attempt.step, 1));
        let here = adopt(&attempt.node, Part { resources: attempt.resources.clone(), ..own });
        let companions = companion.map_or_else(Vec::new, |part| {
            let far = part.placement.as_ref().and_then(|placement| placement.nodes.outside.clone());
            let nodes =
                if self.seat(attempt.step).is_some() { attempt.seats.clone() } else { Vec::from_iter(far) };
            nodes.into_iter().map(|node| (node.clone(), adopt(&node, part.clone()))).collect()
        });
        let wanted = Wanted {
            launch: self.launch(&attempt),
            stop: attempt.stop.as_ref().filter(|_| !attempt.is_draining()).map(|stop| stop.grace),
            is_in_doubt,
        };
        let (serial, twin) = (attempt.id.serial, attempt.is_twin.then_some((attempt.step, attempt.index)));
        let is_straggler = |other: &&Attempt| Some((other.step, other.index)) == twin && !other.is_superseded;
        let straggler =
            twin.and_then(|_| self.attempts.values().map(|other| &other.record).find(is_straggler));
        let straggler = straggler.map(|other| other.id.serial).filter(|_| !attempt.is_superseded);
        self.look_for_stragglers_soon(attempt.step, attempt.admitted_at, outside);
        self.track_with(attempt, here, companions, outside);
        straggler.inspect(|straggler| self.pair(*straggler, serial));
        wanted
    }
}
