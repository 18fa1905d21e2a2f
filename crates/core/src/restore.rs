//! Rebuilds the core from the store. This is the only way that a core is made, so recovery is the ordinary path.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_model::{Order, RunHistory, Snapshot, Wanted};
use neap_spec::{Queue, State};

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
        for definition in snapshot.definitions {
            catalog.definitions.extend(definition.manifest.path().map(|path| (path, Arc::new(definition))));
        }

        let (mut runs, mut wanted) = (BTreeMap::new(), Vec::new());
        for history in snapshot.runs {
            let mut run = LiveRun::restore(history, &mut outside);
            for attempt in run.attempts.clone().values() {
                wanted.push(Wanted { launch: run.launch(attempt), is_stopping: attempt.stop.is_some() });
            }
            runs.insert(run.record.id, run);
        }
        outside.effects.orders.push(Order::Adopt(wanted));
        let policy = Policy::restore(snapshot.tenancy, &catalog);
        Self { catalog, policy, nodes: BTreeMap::new(), runs, last_run: snapshot.last_run, outside }
    }
}

impl LiveRun {
    fn restore(history: RunHistory, outside: &mut Outside) -> Self {
        let mut run = Self::new(history.run, history.plan);
        run.last_serial = history.attempts.last().map_or(0, |attempt| attempt.id.serial);
        for (position, state) in history.steps.into_iter().enumerate() {
            run.steps[position].state = state;
            run.open_steps -= usize::from(state.has_ended());
            if state == State::Succeeded {
                run.graph.after(position).iter().for_each(|next| run.steps[*next].unmet -= 1);
            }
        }

        let mut latest = BTreeMap::new();
        history
            .attempts
            .into_iter()
            .for_each(|attempt| _ = latest.insert((attempt.step, attempt.index), attempt));
        for attempt in latest.into_values() {
            // Indexes are first tried in order, so all below this one have been.
            run.steps[attempt.step].untried.start = attempt.index + 1;
            if attempt.ending().is_some() {
                run.account_for(&attempt, outside);
            } else {
                run.steps[attempt.step].live += 1;
                outside.scheduler.hold(&run.record.queue, &attempt.node, attempt.resources);
                outside.timers.extend(run.attempt_deadline(&attempt));
                run.attempts.insert(attempt.id.serial, attempt);
            }
        }
        outside.timers.extend(run.run_deadline());
        run.ask_for_ready_steps(outside);
        run
    }
}
