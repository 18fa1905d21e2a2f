//! Rebuilds the core from the store. This is the only way that a core is made, so recovery is the ordinary path.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_model::{Attempt, Booking, Order, RunHistory, Snapshot, Wanted};
use neap_sched::{Part, Running};
use neap_spec::{Cause, Name, Queue, State};

use crate::gang::Round;
use crate::run::LiveRun;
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
        let (cluster, gate, runs, guests, wishes) = Default::default();
        let policy = Policy::restore(snapshot.tenancy, &catalog);
        let mut core = Self {
            catalog,
            policy,
            cluster,
            gate,
            runs,
            guests,
            wishes,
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
            let (run, live) = LiveRun::restore(history, own, &mut core.outside);
            let id = run.record.id;
            core.take_in(run);
            core.change(id, |run, outside| {
                wanted.extend(
                    live.into_iter().map(|(attempt, is_in_doubt)| run.adopt(attempt, is_in_doubt, outside)),
                )
            });
        }
        wanted.sort_by_key(|wanted: &Wanted| wanted.launch.attempt);
        core.outside.effects.orders.push(Order::Adopt(wanted));
        core
    }
}

impl LiveRun {
    /// Also gives the attempts that have not ended, each with whether it was only booked.
    fn restore(
        history: RunHistory,
        bookings: Vec<Booking>,
        outside: &mut Outside,
    ) -> (Self, Vec<(Attempt, bool)>) {
        let mut run = Self::new(history.run, history.plan, &outside.durations);
        run.last_serial = history.attempts.last().map_or(0, |attempt| attempt.id.serial);
        run.last_end = history.attempts.iter().filter_map(|attempt| Some(attempt.ending()?.at)).max();
        for (position, state) in history.steps.into_iter().enumerate() {
            run.steps[position].state = state;
            run.open_steps -= usize::from(state.has_ended());
            if state == State::Succeeded {
                run.graph.after(position).iter().for_each(|next| run.steps[*next].unmet -= 1);
            }
        }

        let mut latest = BTreeMap::new();
        let (executors, tries): (Vec<_>, Vec<_>) =
            history.attempts.into_iter().partition(|attempt| attempt.executor.is_some());
        tries.into_iter().for_each(|attempt| _ = latest.insert((attempt.step, attempt.index), attempt));
        for attempt in latest.values() {
            match run.gang_of(attempt) {
                Some(gang) => {
                    (run.gangs[gang].round, run.gangs[gang].live) = (Round::Running, run.gangs[gang].live + 1)
                }
                // Indexes are first tried in order, so all below this one have been.
                None => run.steps[attempt.step].untried.start = attempt.index + 1,
            }
        }
        let mut in_doubt = Vec::new();
        for booking in bookings {
            let step = booking.step;
            in_doubt.extend(run.restore_booking(booking, |index| latest.contains_key(&(step, index))));
        }
        let (mut ended, live): (Vec<_>, Vec<_>) =
            latest.into_values().partition(|attempt| attempt.ending().is_some());
        // A gang's round goes by the member that failed, not by those that were stopped for it.
        ended.sort_by_key(|attempt| {
            let was_stopped_for_another = attempt.stop.as_ref().is_some_and(|stop| stop.cause == Cause::Gang);
            (was_stopped_for_another, attempt.ending().map(|ending| ending.at))
        });
        ended.iter().for_each(|attempt| run.account_for(attempt, outside));
        let executors = executors.into_iter().filter(|executor| executor.ending().is_none());
        let recorded = live.into_iter().chain(executors).map(|attempt| (attempt, false));
        let live: Vec<_> = recorded.chain(in_doubt.into_iter().map(|attempt| (attempt, true))).collect();
        live.iter().for_each(|(attempt, _)| run.steps[attempt.step].live += 1);
        outside.timers.extend(run.run_deadline());
        (run, live)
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
            attempt.stop.iter().for_each(|_| outside.scheduler.mark_leaving(hold));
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
            stop: attempt.stop.as_ref().map(|stop| stop.grace),
            is_in_doubt,
        };
        self.track_with(attempt, here, companions, outside);
        wanted
    }
}
