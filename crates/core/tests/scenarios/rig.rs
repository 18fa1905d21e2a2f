//! The real core, with a store in memory, a clock that is set by hand, and tasks that end when told to.

use std::collections::BTreeMap;

use neap_core::{Accounts, Core, Credential, Question, Refusal, Rights, Submission, Target};
use neap_model::{
    AttemptId, Changes, Ending, Launch, Node, Notice, Order, PodId, Removal, Report, Run, RunHistory,
    Session, Snapshot, Start, Wanted, Wish,
};
use neap_spec::{
    Cause, Kubernetes, Manifest, ManifestFile, Name, Nodes, Period, Resources, RunId, State, Time, TraceEntry,
};

pub struct Rig {
    pub core: Core,
    pub now: Time,
    /// Who submits.
    pub user: Name,
    /// Every commit so far, merged.
    stored: Changes,
    pub nodes: Vec<Node>,
    pub running: BTreeMap<AttemptId, Launch>,
    pub told_to_stop: Vec<AttemptId>,
    pub started: Vec<AttemptId>,
    /// On Kubernetes: what admission adds to each pod.
    pub admission: Option<Resources>,
    pub refusals: Vec<String>,
    pub wishes: Vec<Wish>,
    pub draining: Vec<AttemptId>,
    pub removals: Vec<Removal>,
}

pub fn pod(name: &str) -> PodId {
    PodId { namespace: "neap-default".into(), name: name.into(), uid: name.into() }
}

pub fn manifests(text: &str) -> Vec<Manifest> {
    let file = ManifestFile::parse(text.as_bytes());
    assert_eq!(file.problems, []);
    file.manifests.into_iter().map(|(_, manifest)| manifest).collect()
}

pub fn submission(text: &str, params: &[(&str, &str)]) -> Submission {
    let params = params.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Submission {
        params,
        ..Submission::of(Target::Given(manifests(text).remove(0).into(), Default::default()), Name::owner())
    }
}

/// All work here is the owner's.
struct NoAccounts;

impl Accounts for NoAccounts {
    fn server_is_root(&self) -> bool {
        false
    }

    fn find(&self, _: &neap_spec::RunAs) -> Option<neap_model::Account> {
        None
    }
}

impl Rig {
    pub fn with_cores(cores: u64) -> Self {
        Self::with_nodes(&format!("{{kind: Nodes, name: local, cpu: {cores}, memory: 16Gi}}"))
    }

    /// From `kind: Nodes` documents.
    pub fn with_nodes(text: &str) -> Self {
        let file = TraceEntry::parse(text.as_bytes());
        assert_eq!(file.problems, []);
        let groups = file
            .manifests
            .iter()
            .filter_map(|(_, entry)| if let TraceEntry::Nodes(group) = entry { Some(group) } else { None });
        let node = |(group, number): (&Nodes, u32)| {
            let name = if group.count == 1 {
                group.name.clone()
            } else {
                format!("{}{number}", group.name).parse().unwrap()
            };
            Node::new(
                group.traits.node(name, group.cpu, group.memory),
                group.traits.devices.clone(),
                Session(1),
            )
        };
        let nodes =
            groups.flat_map(|group| (1..=group.count).map(move |number| (group, number))).map(node).collect();
        let (core, now) = (Core::restore(Snapshot::default()), "2027-01-02T08:30:00Z".parse().unwrap());
        let mut rig = Self {
            core,
            now,
            user: Name::owner(),
            stored: Changes::default(),
            nodes,
            running: BTreeMap::new(),
            told_to_stop: vec![],
            started: vec![],
            admission: None,
            refusals: vec![],
            wishes: vec![],
            draining: vec![],
            removals: vec![],
        };
        rig.restart();
        rig
    }

    /// Forgets all that is not stored.
    pub fn restart(&mut self) {
        self.restart_hearing_of(None);
    }

    /// With a success that the runner has held meanwhile.
    pub fn restart_hearing_of(&mut self, succeeded: Option<AttemptId>) {
        let live = self.stored.runs.values().filter(|run| !run.state.has_ended());
        self.core = Core::restore(Snapshot {
            queues: self.stored.queues.values().flatten().cloned().collect(),
            definitions: self
                .stored
                .definitions
                .values()
                .flatten()
                .map(|stored| (**stored).clone())
                .collect(),
            cursors: self.stored.cursors.values().flatten().cloned().collect(),
            services: self.stored.services.values().flatten().cloned().collect(),
            pools: self.stored.pools.values().flatten().cloned().collect(),
            runtimes: self.stored.runtimes.values().flatten().map(|stored| (**stored).clone()).collect(),
            clusters: self.stored.clusters.values().flatten().cloned().collect(),
            cordoned: self
                .stored
                .cordons
                .iter()
                .filter(|(_, is_cordoned)| **is_cordoned)
                .map(|(node, _)| node.clone())
                .collect(),
            durations: self
                .stored
                .durations
                .iter()
                .filter_map(|(key, took)| Some((*key, (*took)?)))
                .collect(),
            runs: live.map(|run| self.history(run.id)).collect(),
            bookings: self.stored.bookings.values().flatten().cloned().collect(),
            last_run: self.stored.runs.keys().last().map_or(0, |id| id.0),
            tenancy: Default::default(),
        });
        if self.admission.is_some() {
            let courier = Some(("neap".into(), "http://neap".into()));
            let kubernetes = Kubernetes { image: Some("any".into()), courier, ..Kubernetes::default() };
            self.core.report(Report::Kubernetes(kubernetes.into(), self.nodes.clone()), self.now);
        }
        self.nodes.iter().for_each(|node| self.core.report(Report::Node(node.clone()), self.now));
        let Some(Order::Adopt(wanted)) = self.core.take_effects().orders.pop() else {
            panic!("it must adopt")
        };
        assert!(self.running.keys().all(|id| wanted.iter().any(|wanted| wanted.launch.attempt == *id)));
        for Wanted { launch, is_in_doubt, .. } in wanted {
            let id = launch.attempt;
            let report = match self.running.contains_key(&id) {
                true => Report::Started(id, Start { at: self.now, pid: 1 }),
                false if launch.session != self.nodes[0].session => {
                    Report::Ended(id, Ending::without_exit(Cause::Lost, None, self.now))
                }
                false if is_in_doubt => Report::NeverStarted(id),
                false => panic!("{id} is wanted, and was never ordered"),
            };
            self.core.report(report, self.now);
        }
        match succeeded {
            Some(id) => self.end(id, Some(0), None),
            None => self.settle(),
        }
    }

    /// A task succeeds, and the server dies before that is committed, but after it has passed on any booked starts.
    /// Returns how many of those there were.
    pub fn crash_after(&mut self, id: AttemptId) -> usize {
        let ending = Ending::exit(None, 0, self.now);
        self.core.report(Report::Ended(id, ending), self.now);
        self.core.settle(self.now);
        let starts = self.core.take_booked_starts();
        let count = starts.len();
        starts.into_iter().for_each(|order| self.obey(order));
        count
    }

    /// Every task dies with the machine.
    pub fn reboot(&mut self) {
        self.running.clear();
        self.nodes.iter_mut().for_each(|node| node.session.0 += 1);
        self.restart();
    }

    pub fn report(&mut self, report: Report) {
        self.core.report(report, self.now);
        self.settle();
    }

    pub fn settle(&mut self) {
        while self.core.start_due_runs(&NoAccounts, self.now) | self.core.settle(self.now) {}
        let effects = self.core.take_effects();
        let Changes {
            queues,
            definitions,
            pools,
            runtimes,
            clusters,
            cordons,
            durations,
            plans,
            runs,
            steps,
            attempts,
            bookings,
            cursors,
            notices,
            services,
            dropped_attempts,
            ..
        } = effects.changes;
        self.stored.queues.extend(queues);
        self.stored.definitions.extend(definitions);
        self.stored.pools.extend(pools);
        self.stored.runtimes.extend(runtimes);
        self.stored.clusters.extend(clusters);
        self.stored.cordons.extend(cordons);
        self.stored.durations.extend(durations);
        self.stored.plans.extend(plans);
        self.stored.runs.extend(runs);
        self.stored.steps.extend(steps);
        self.stored.attempts.extend(attempts);
        self.stored.bookings.extend(bookings);
        self.stored.cursors.extend(cursors);
        self.stored.notices.extend(notices);
        self.stored.services.extend(services);
        dropped_attempts.iter().for_each(|id| _ = self.stored.attempts.remove(id));
        effects.orders.into_iter().for_each(|order| self.obey(order));
        for Question { path, first, last } in effects.questions {
            let is_meant = |run: &Run| {
                run.path() == path && run.own_due_time().is_some_and(|due| (first..=last).contains(&due))
            };
            self.core.found(&path, self.runs().into_iter().filter(is_meant).collect(), self.now);
        }
        if !self.core.uncommitted().is_empty() {
            self.settle();
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Start(launch) => {
                let id = launch.attempt;
                assert!(!self.started.contains(&id), "{id} starts twice");
                self.started.push(id);
                let report = match &self.admission {
                    Some(added) if launch.pod.is_none() => {
                        let mut size = launch.resources.clone();
                        size += added;
                        Report::Created(id, pod(&id.to_string()), size)
                    }
                    _ => Report::Started(id, Start { at: self.now, pid: 1 }),
                };
                self.running.insert(id, *launch);
                self.core.report(report, self.now);
            }
            Order::Stop(id, _) if self.told_to_stop.contains(&id) => {}
            Order::Stop(id, _) => self.told_to_stop.push(id),
            Order::Bind(id) => {
                assert!(self.attempt(id).pod.is_some(), "{id} is bound before its pod is stored");
                self.core.report(Report::Started(id, Start { at: self.now, pid: 0 }), self.now);
            }
            Order::Refuse(pod, reason) => self.refusals.push(format!("{}: {reason}", pod.name)),
            Order::Wish(wishes) => self.wishes = wishes,
            Order::Drain(id) => self.draining.push(id),
            Order::Remove(path, _, removal) => {
                self.removals.push(removal);
                self.core.report(Report::Removed(path, removal), self.now);
            }
            Order::Adopt(_) | Order::Release(_) => {}
        }
    }

    pub fn has_bookings(&self) -> bool {
        self.stored.bookings.values().any(Option::is_some)
    }

    pub fn try_apply(&mut self, text: &str) -> Result<(), Refusal> {
        let documents = manifests(text).into_iter().map(|manifest| (manifest, Default::default())).collect();
        let applied = self.core.apply(documents, &neap_spec::Name::owner(), false, self.now).map(drop);
        self.settle();
        applied
    }

    pub fn apply(&mut self, text: &str) {
        self.try_apply(text).unwrap();
    }

    pub fn try_submit(&mut self, text: &str, params: &[(&str, &str)]) -> Result<RunId, Refusal> {
        let id =
            self.core.submit(&Submission { user: self.user.clone(), ..submission(text, params) }, self.now);
        self.settle();
        id
    }

    pub fn job(&mut self, name: &str, fields: &str) -> RunId {
        self.try_submit(&format!("{{kind: Job, name: {name}, run: x, {fields}}}"), &[]).unwrap()
    }

    pub fn workflow(&mut self, fields: &str) -> RunId {
        self.try_submit(&format!("{{kind: Workflow, name: w, {fields}}}"), &[]).unwrap()
    }

    pub fn cancel(&mut self, run: RunId) {
        self.core.cancel(run, self.now);
        self.settle();
    }

    /// Stops at every timer on the way, as the server would.
    pub fn pass(&mut self, time: &str) {
        let end = self.now + time.parse::<Period>().unwrap();
        for turn in 0.. {
            assert!(turn < 100_000, "the timers never rest");
            self.now = self.core.next_timer().map_or(end, |timer| timer.clamp(self.now, end));
            self.settle();
            if self.now == end {
                break;
            }
        }
    }

    /// The labels of those that were told to stop and have not.
    pub fn stopping(&self) -> Vec<String> {
        let mut labels: Vec<_> = self.told_to_stop.iter().map(|id| self.label(*id)).collect();
        labels.sort();
        labels
    }

    pub fn attempt(&self, id: AttemptId) -> &neap_model::Attempt {
        &self.stored.attempts[&id]
    }

    /// The nodes of the running tasks whose labels start so.
    pub fn nodes_of(&self, prefix: &str) -> Vec<String> {
        let ids = self.running.keys().filter(|id| self.label(**id).starts_with(prefix));
        let mut nodes: Vec<_> = ids.map(|id| self.attempt(*id).node.to_string()).collect();
        nodes.sort();
        nodes
    }

    /// `step`, or `step.index` if it has several tasks, or `step+executor`.
    fn label(&self, id: AttemptId) -> String {
        let attempt = &self.stored.attempts[&id];
        let items =
            self.stored.steps[&(id.run, attempt.step)].1.items.as_ref().map(|items| items.len() as u32);
        let count = items.unwrap_or(self.stored.plans[&id.run].workflow.step(attempt.step).1.task.count());
        if let Some(executor) = &attempt.executor {
            format!("{}+{}", attempt.step_name, executor.id)
        } else if count > 1 {
            format!("{}.{}", attempt.step_name, attempt.index)
        } else {
            attempt.step_name.to_string()
        }
    }

    pub fn running(&self) -> Vec<String> {
        self.running.keys().map(|id| self.label(*id)).collect()
    }

    #[track_caller]
    pub fn find(&self, label: &str) -> AttemptId {
        *self
            .running
            .keys()
            .find(|id| self.label(**id) == label)
            .unwrap_or_else(|| panic!("{label} is not in {:?}", self.running()))
    }

    pub fn end(&mut self, id: AttemptId, exit_code: Option<i32>, cause: Option<Cause>) {
        self.running.remove(&id);
        self.told_to_stop.retain(|other| *other != id);
        self.draining.retain(|other| *other != id);
        self.report(Report::Ended(id, Ending { exit_code, cause, ..Ending::exit(None, 0, self.now) }));
    }

    #[track_caller]
    pub fn exit(&mut self, label: &str, code: i32) {
        self.end(self.find(label), Some(code), None);
    }

    /// It succeeds, with these values.
    #[track_caller]
    pub fn leave(&mut self, label: &str, values: &[(&str, &str)]) {
        let (id, values) =
            (self.find(label), values.iter().map(|(name, value)| (Name::like(name), value.to_string())));
        self.running.remove(&id);
        self.report(Report::Ended(
            id,
            Ending { values: values.collect(), ..Ending::exit(None, 0, self.now) },
        ));
    }

    /// Until nothing runs.
    pub fn succeed_all(&mut self) {
        while let Some(id) = self.running.keys().next() {
            self.end(*id, Some(0), None);
        }
    }

    #[track_caller]
    pub fn launch(&self, label: &str) -> &Launch {
        &self.running[&self.find(label)]
    }

    #[track_caller]
    pub fn variable(&self, label: &str, name: &str) -> String {
        self.launch(label).env.iter().rfind(|(other, _)| other == name).unwrap().1.clone()
    }

    /// As the owner.
    pub fn act<T>(&mut self, act: impl FnOnce(&mut Core, &Rights, Time) -> T) -> T {
        let rights = self.core.policy().rights(&Credential::Owner, self.now).unwrap();
        let outcome = act(&mut self.core, &rights, self.now);
        self.settle();
        outcome
    }

    pub fn retry(&mut self, run: RunId, from: Option<&str>) -> Result<(), Refusal> {
        let retried =
            self.core.retry(run, from.map(Name::like).as_ref(), &|id| self.stored.new_run(id), self.now);
        self.settle();
        retried
    }

    pub fn mark(&mut self, run: RunId, step: &str, state: State) -> Result<(), Refusal> {
        let history = self.history(run);
        self.act(|core, rights, now| {
            core.mark(rights, (run, &Name::like(step)), state, &|_| Some(history.clone()), now)
        })
    }

    pub fn runs(&self) -> Vec<Run> {
        self.stored.runs.values().cloned().collect()
    }

    pub fn notices(&self) -> Vec<&Notice> {
        self.stored.notices.values().flatten().collect()
    }

    /// Ends those that were told to stop.
    pub fn obey_stops(&mut self) {
        std::mem::take(&mut self.told_to_stop)
            .into_iter()
            .for_each(|id| self.end(id, Some(143), Some(Cause::Cancelled)));
    }

    pub fn history(&self, run: RunId) -> RunHistory {
        self.stored.new_run(run).unwrap()
    }

    pub fn state(&self, run: RunId) -> State {
        self.stored.runs[&run].state
    }

    /// `run: step step …`
    pub fn states(&self, run: RunId) -> String {
        let steps: Vec<_> = self.history(run).steps.iter().map(|step| step.state.to_string()).collect();
        format!("{}: {}", self.state(run), steps.join(" "))
    }

    pub fn causes(&self, run: RunId) -> Vec<Option<Cause>> {
        self.history(run).attempts.iter().filter_map(|attempt| Some(attempt.ending()?.cause)).collect()
    }

    pub fn why(&self, run: RunId) -> String {
        self.core.why_idle(run, self.now).map(|waiting| waiting.to_string()).unwrap_or_default()
    }
}
