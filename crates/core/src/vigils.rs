//! Attempts that have no process, and take no room: an approval, a wait for another workflow's runs, or a run of one.

use std::collections::{BTreeMap, BTreeSet};

use neap_model::{Attempt, AttemptId, Ending, Origin, Phase, Run, Session, Start, Stop};
use neap_spec::{
    Cause, FullPath, Invalid, Moment, Name, Occasion, Period, Resources, RunId, State, Time, limits,
};

use crate::run::LiveRun;
use crate::{Core, Errand, Outside, Submission, Target};

/// The due times that each vigil still lacks, by the workflow that it waits for.
pub(crate) type Awaited = BTreeMap<FullPath, BTreeMap<AttemptId, BTreeSet<Time>>>;

/// Asks the store for the runs of a workflow that are due from `first` to `last`. The answer goes to `Core::found`.
#[derive(Debug)]
pub struct Question {
    pub path: FullPath,
    pub first: Time,
    pub last: Time,
}

impl LiveRun {
    /// The full path of the workflow that a step runs or waits for.
    pub fn linked(&self, position: usize) -> Option<FullPath> {
        self.task(position).linked()?.parse().ok()
    }

    pub fn admit_vigils(&mut self, position: usize, tasks: u32, now: Time, outside: &mut Outside) {
        for _ in 0..tasks {
            let Some(next) = self.next_try(position, outside) else { return };
            let vigil = self.vigil(position, next, now);
            self.mark_started(position, now, outside);
            outside.effects.changes.attempts.insert(vigil.id, vigil.clone());
            if let Some(approval) = self.task(position).approve.as_ref().filter(|_| vigil.index == 0) {
                let message = self.values(position, vigil.index, 1).fill(&approval.message);
                let detail =
                    format!("`neap approve {} {}` lets it go on. {message}", self.record.id, vigil.step_name);
                self.tell(Occasion::Approval, Some(detail.trim_end().into()), None, now, outside);
            }
            self.keep_vigil(vigil, outside);
        }
    }

    pub fn vigil(&mut self, position: usize, next: crate::attempt::Try, now: Time) -> Attempt {
        self.last_serial += 1;
        let attempt = self.attempt(position, self.last_serial, next, (Name::like("none"), Session(0)), now);
        Attempt {
            resources: Resources::default(),
            phase: Phase::Running(Start { at: now, pid: 0 }),
            ..attempt
        }
    }

    /// A new or a restored one.
    pub fn keep_vigil(&mut self, vigil: Attempt, outside: &mut Outside) {
        self.steps[vigil.step].live += 1;
        outside.timers.extend(self.attempt_deadline(&vigil));
        outside.errands.extend(vigil.child.is_none().then_some(Errand::BeginVigil(vigil.id)));
        self.vigils.insert(vigil.id.serial, vigil);
    }

    /// One that stands for a run ends when that has.
    pub fn stop_vigil(
        &mut self,
        serial: u32,
        cause: Cause,
        message: Option<String>,
        now: Time,
        outside: &mut Outside,
    ) {
        let Some(vigil) = self.vigils.get_mut(&serial) else { return };
        let Some(child) = vigil.child else {
            return self.end_vigil(serial, Some(cause), message, now, outside);
        };
        vigil.stop.get_or_insert(Stop { cause, message, grace: Period(0) });
        outside.effects.changes.attempts.insert(vigil.id, vigil.clone());
        outside.errands.push_back(Errand::Stop(child, cause));
    }

    /// With no cause, it has succeeded.
    pub fn end_vigil(
        &mut self,
        serial: u32,
        cause: Option<Cause>,
        message: Option<String>,
        now: Time,
        outside: &mut Outside,
    ) {
        let Some(vigil) = self.vigils.remove(&serial) else { return };
        self.attempt_deadline(&vigil).inspect(|deadline| _ = outside.timers.remove(deadline));
        if let Some(path) = self.linked(vigil.step)
            && outside
                .awaited
                .get_mut(&path)
                .is_some_and(|vigils| vigils.remove(&vigil.id).is_some() && vigils.is_empty())
        {
            outside.awaited.remove(&path);
        }
        self.steps[vigil.step].live -= 1;
        let exit_code = cause.is_none().then_some(0);
        let ending = Ending { exit_code, cause, message, ..Ending::exit(vigil.start(), 0, now) };
        self.conclude(vigil, ending, now, outside);
    }

    pub fn child_ended(&mut self, serial: u32, state: State, now: Time, outside: &mut Outside) {
        let Some(Attempt { child: Some(child), stop, .. }) = self.vigils.get(&serial).cloned() else {
            return;
        };
        let (cause, message) = match stop {
            _ if state == State::Succeeded => (None, None),
            Some(stop) => (Some(stop.cause), stop.message),
            None => (
                Some(Cause::Child),
                Some(format!(
                    "its run {child} {}; see `neap logs {child}`",
                    if state == State::Failed { "failed" } else { "was cancelled" }
                )),
            ),
        };
        self.end_vigil(serial, cause, message, now, outside);
    }
}

impl Core {
    pub(crate) fn begin_vigil(&mut self, id: AttemptId, now: Time) {
        let Some((run, vigil)) =
            self.runs.get(&id.run).and_then(|run| Some((run, run.vigils.get(&id.serial)?)))
        else {
            return;
        };
        let Some(path) = run.linked(vigil.step) else { return };
        let begun = match run.task(vigil.step).workflow {
            Some(_) => self.call(id, path, now),
            None => self.due_times_awaited(run, vigil, &path).map_err(|invalid| invalid.to_string()).map(
                |times| {
                    let question = times.first().zip(times.last()).map(|(first, last)| Question {
                        path: path.clone(),
                        first: *first,
                        last: *last,
                    });
                    self.outside.effects.questions.extend(question);
                    self.lines.stirred.insert(path.clone());
                    self.outside.awaited.entry(path).or_default().insert(id, times);
                },
            ),
        };
        if let Err(message) = begun {
            self.change(id.run, |run, outside| {
                run.end_vigil(id.serial, Some(Cause::Start), Some(message), now, outside)
            });
        }
    }

    /// Those in its window, or if there are none, the latest before it.
    fn due_times_awaited(
        &self,
        run: &LiveRun,
        vigil: &Attempt,
        path: &FullPath,
    ) -> Result<BTreeSet<Time>, Invalid> {
        let schedule =
            self.catalog.definitions.get(path).and_then(|definition| definition.manifest.schedule());
        let schedule =
            schedule.ok_or_else(|| Invalid::new(format!("`{path}` is gone, or no longer has a schedule")))?;
        let (wait, due, values) =
            (run.task(vigil.step).wait.as_deref(), run.record.due(), run.values(vigil.step, vigil.index, 1));
        let edge = |text: Option<&String>, usual| {
            text.map_or(Ok(usual), |text| {
                values.fill(text).parse().map(|moment: Moment| moment.first(&due.zone))
            })
        };
        let from = edge(wait.and_then(|wait| wait.from.as_ref()), due.interval_start)?;
        let to = edge(wait.and_then(|wait| wait.to.as_ref()), due.time)?;
        let mut times: BTreeSet<_> =
            schedule.after(from).take_while(|time| *time <= to).take(limits::DUE_TIMES + 1).collect();
        times.extend(schedule.previous(to.just_after()));
        match times.len() {
            0 => Err(Invalid::new(format!("`{path}` has no due time up to {}", to.plain()))),
            count if count > limits::DUE_TIMES => {
                Err(Invalid::new(format!("it would wait for more than {} runs", limits::DUE_TIMES))
                    .hint("give a later `from`"))
            }
            _ => Ok(times),
        }
    }

    /// Takes the answer to a `Question`.
    pub fn found(&mut self, path: &FullPath, runs: Vec<Run>, now: Time) {
        let standing = crate::backfill::standing(runs).into_iter();
        let times: Vec<_> =
            standing.filter(|(_, run)| run.state == State::Succeeded).map(|(time, _)| time).collect();
        self.succeeded(path, &times, now);
    }

    /// A workflow has, for these due times.
    pub(crate) fn succeeded(&mut self, path: &FullPath, times: &[Time], now: Time) {
        let vigils = self.outside.awaited.get_mut(path).into_iter().flatten();
        let satisfied = vigils.filter_map(|(id, lacking)| {
            times.iter().for_each(|time| _ = lacking.remove(time));
            lacking.is_empty().then_some(*id)
        });
        for id in satisfied.collect::<Vec<_>>() {
            self.change(id.run, |run, outside| run.end_vigil(id.serial, None, None, now, outside));
        }
    }

    /// It runs in its parent's queue, with its rights and its due time.
    fn call(&mut self, id: AttemptId, path: FullPath, now: Time) -> Result<(), String> {
        let lineage =
            std::iter::successors(Some(id.run), |run| Some(self.runs.get(run)?.record.parent()?.run));
        let top: RunId = lineage.last().unwrap_or(id.run);
        if self.runs.get(&top).is_some_and(|top| top.called_runs >= limits::CALLED_RUNS) {
            return Err(format!("{} runs may come of one", limits::CALLED_RUNS));
        }
        let parent = &self.runs[&id.run];
        let (vigil, plan) = (&parent.vigils[&id.serial], &parent.plan);
        let values = parent.values(vigil.step, vigil.index, vigil.number);
        let params = parent.task(vigil.step).workflow.iter().flat_map(|call| &call.params);
        let mut submission = Submission {
            queue: Some(parent.record.queue.clone()),
            params: params.map(|(name, value)| (name.clone(), values.fill(value))).collect(),
            identity: plan.identity.clone(),
            caller: plan.caller.clone(),
            origin: Origin::Parent(id),
            due: Some(parent.record.due()),
            ..Submission::of(Target::Called(path, plan.called.clone()), parent.record.user.clone())
        };
        submission.overrides.priority = Some(plan.workflow.priority);
        let child = self.submit(&submission, now).map_err(|refusal| refusal.to_string())?;
        self.runs.entry(top).and_modify(|top| top.called_runs += 1);
        self.change(child, |run, outside| {
            run.record.top = Some(top);
            run.save(outside);
        });
        if let Some(vigil) = self.runs.get_mut(&id.run).and_then(|run| run.vigils.get_mut(&id.serial)) {
            vigil.child = Some(child);
            self.outside.effects.changes.attempts.insert(id, vigil.clone());
        }
        Ok(())
    }
}
