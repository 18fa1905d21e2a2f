//! The simulated server: a clock that jumps to the next event, and a runner whose tasks only take time.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use neap_core::{Core, Submission, Target};
use neap_model::{Attempt, AttemptId, Ending, Node, Order, Report, Session, Snapshot, Start};
use neap_spec::{Arrival, Cause, Graph, Manifest, Name, Period, Queue, RunId, Time};

use crate::Scenario;
use crate::report::{NodeUse, Outcome};

/// Work that has not moved for longer than a week's opening hours never will.
const STUCK: Period = Period::seconds(8 * 86_400);

struct Replay<'a> {
    core: Core,
    now: Time,
    runs: HashMap<RunId, Run<'a>>,
    running: HashMap<AttemptId, (Attempt, Time)>,
    ends: BTreeSet<(Time, AttemptId)>,
    outcome: Outcome,
}

struct Run<'a> {
    arrival: &'a Arrival,
    graph: &'a Graph,
    submitted_at: Time,
    /// When the latest task of each step ended.
    step_ends: Vec<Time>,
}

/// Fails with the reason if the scenario's own queues or pools are refused.
pub fn replay(scenario: &Scenario) -> Result<Outcome, String> {
    let graphs: Vec<_> = scenario.arrivals.iter().map(|arrival| Graph::of(&arrival.workflow)).collect();
    let arrivals = scenario
        .arrivals
        .iter()
        .enumerate()
        .flat_map(|(number, arrival)| arrival.times().into_iter().map(move |at| (at, number)));
    let mut arrivals: BTreeMap<_, u32> = arrivals.fold(BTreeMap::new(), |mut all, key| {
        *all.entry(key).or_default() += 1;
        all
    });
    let start = arrivals.keys().next().ok_or("there is no work to replay")?.0;
    let (runs, running, ends) = Default::default();
    let mut replay = Replay {
        core: Core::restore(Snapshot::default()),
        now: start,
        runs,
        running,
        ends,
        outcome: Outcome::starting(start),
    };
    replay.set_up(scenario)?;

    let mut moved_at = start;
    loop {
        let event = arrivals
            .keys()
            .next()
            .map(|(at, _)| *at)
            .into_iter()
            .chain(replay.ends.first().map(|(at, _)| *at))
            .min();
        let timer = replay
            .core
            .next_timer()
            .filter(|at| !replay.runs.is_empty() && (event.is_some() || *at < moved_at + STUCK));
        let Some(next) = event.into_iter().chain(timer).min() else { break };
        replay.now = replay.now.max(next);
        moved_at = if event == Some(next) { next } else { moved_at };
        while let Some(&(at, id)) = replay.ends.first().filter(|(at, _)| *at <= replay.now) {
            replay.ends.remove(&(at, id));
            replay.end(id, None);
        }
        while let Some(entry) = arrivals.first_entry().filter(|entry| entry.key().0 <= replay.now) {
            let ((_, number), times) = entry.remove_entry();
            (0..times).for_each(|_| replay.submit(&scenario.arrivals[number], &graphs[number]));
        }
        replay.settle();
    }
    let stuck =
        replay.runs.keys().min().and_then(|run| Some((*run, replay.core.why_idle(*run, replay.now)?)));
    replay.outcome.notes.extend(
        stuck.map(|(run, why)| format!("{} never ends: {why}", replay.runs[&run].arrival.workflow.name)),
    );
    replay.outcome.unfinished += replay.runs.len() as u64;
    Ok(replay.outcome)
}

impl<'a> Replay<'a> {
    fn set_up(&mut self, scenario: &Scenario) -> Result<(), String> {
        for (group, number) in
            scenario.nodes.values().flat_map(|group| (1..=group.count).map(move |number| (group, number)))
        {
            let name: Name = if group.count == 1 {
                group.name.clone()
            } else {
                format!("{}-{number}", group.name).parse().map_err(|error| format!("{error}"))?
            };
            let spec = group.traits.node(name.clone(), group.cpu, group.memory);
            let is_on_demand = scenario.pools.values().any(|pool| {
                pool.holds(&spec) && (pool.elastic || (pool.open.is_some() && !spec.taints.is_empty()))
            });
            self.outcome.nodes.insert(name, NodeUse::new(group.name.clone(), group.cpu, is_on_demand));
            self.core.report(Report::Node(Node::new(spec, Default::default(), Session(0))), self.now);
        }
        // Work in a queue that the scenario does not describe gets a plain one.
        let implied = scenario
            .arrivals
            .iter()
            .map(|arrival| (arrival.workflow.queue.clone(), Queue::named(arrival.workflow.queue.clone())));
        let queues: BTreeMap<_, _> = implied.chain(scenario.queues.clone()).collect();
        let manifests = scenario
            .pools
            .values()
            .cloned()
            .map(Manifest::Pool)
            .chain(queues.into_values().map(Manifest::Queue));
        let applied = self.core.apply(
            manifests.map(|manifest| (manifest, Default::default())).collect(),
            &Name::owner(),
            false,
            self.now,
        );
        applied.map(drop).map_err(|refusal| refusal.to_string())
    }

    fn submit(&mut self, arrival: &'a Arrival, graph: &'a Graph) {
        let submission = Submission::of(
            Target::Given(Manifest::Workflow(arrival.workflow.clone()).into(), Default::default()),
            arrival.user.clone(),
        );
        match self.core.submit(&submission, self.now) {
            Ok(id) => {
                _ = self.runs.insert(
                    id,
                    Run {
                        arrival,
                        graph,
                        submitted_at: self.now,
                        step_ends: vec![self.now; arrival.takes.len()],
                    },
                )
            }
            Err(refusal) => {
                self.outcome.unfinished += 1;
                self.outcome.notes.insert(format!("{} is refused: {refusal}", arrival.workflow.name));
            }
        }
    }

    fn settle(&mut self) {
        let mut has_more = true;
        while has_more {
            has_more = self.core.settle(self.now);
            let effects = self.core.take_effects();
            for order in effects.orders {
                match order {
                    Order::Start(launch) => self.start(effects.changes.attempts[&launch.attempt].clone()),
                    Order::Stop(id, _) => {
                        self.end(id, Some(Cause::Cancelled));
                        has_more = true;
                    }
                    Order::Adopt(_)
                    | Order::Release(_)
                    | Order::Bind(_)
                    | Order::Refuse(..)
                    | Order::Wish(_)
                    | Order::Drain(_)
                    | Order::Remove(..) => {}
                }
            }
            for run in effects.changes.runs.values().filter(|run| run.state.has_ended()) {
                self.runs.remove(&run.id);
                self.outcome.run_ended(run);
            }
        }
    }

    fn start(&mut self, attempt: Attempt) {
        let run = &self.runs[&attempt.id.run];
        if attempt.number == 1 {
            let ready_at = run
                .graph
                .before(attempt.step)
                .iter()
                .map(|earlier| run.step_ends[*earlier])
                .max()
                .unwrap_or(run.submitted_at);
            self.outcome.waited(&run.arrival.workflow.queue, self.now.since(ready_at));
        }
        let takes = &run.arrival.takes[attempt.step];
        let ends_at = self.now + takes[attempt.index as usize % takes.len()];
        self.outcome.nodes.entry(attempt.node.clone()).and_modify(|node| node.task_started(self.now));
        self.core.report(Report::Started(attempt.id, Start { at: self.now, pid: 0 }), self.now);
        self.ends.insert((ends_at, attempt.id));
        self.running.insert(attempt.id, (attempt, ends_at));
    }

    fn end(&mut self, id: AttemptId, cause: Option<Cause>) {
        let Some((attempt, ends_at)) = self.running.remove(&id) else { return };
        self.ends.remove(&(ends_at, id));
        self.runs.entry(id.run).and_modify(|run| run.step_ends[attempt.step] = self.now);
        self.outcome.task_ended(&attempt, cause.is_none(), self.now);
        self.core.report(Report::Ended(id, Ending { cause, ..Ending::exit(None, 0, self.now) }), self.now);
    }
}
