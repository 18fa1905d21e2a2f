//! Runs for due times that have passed. All are made at once and wait in their workflow's line, so they outlast any client.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_model::{Origin, Run};
use neap_spec::{FullPath, Invalid, Moment, RunId, Schedule, State, Time, limits};

use crate::{Core, Refusal, Submission};

#[derive(Clone, Debug)]
pub struct Backfill {
    pub from: Moment,
    pub to: Moment,
    /// As many as the schedule allows by default, or one if that is any number.
    pub parallel: Option<u32>,
    pub is_newest_first: bool,
    /// Due times that have succeeded run too.
    pub reruns: bool,
    pub is_dry_run: bool,
}

/// What becomes of one due time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filling {
    /// With no id in a dry run.
    New(Option<RunId>),
    Succeeded(RunId),
    Unfinished(RunId),
}

fn refuse<T>(field: &str, message: String, hint: &str) -> Result<T, Refusal> {
    Err(Refusal::Invalid(vec![Invalid::new(message).hint(hint).at([field])]))
}

/// The run that stands for each due time: one that has not ended, or else the last to end of those that ran at all.
/// Of two records of one run, the later counts.
pub(crate) fn standing(runs: impl IntoIterator<Item = Run>) -> BTreeMap<Time, Run> {
    let by_id: BTreeMap<_, _> = runs.into_iter().map(|run| (run.id, run)).collect();
    let has_run =
        |run: &Run| run.started_at.is_some() || !matches!(run.state, State::Cancelled | State::Skipped);
    let mut runs: Vec<_> = by_id.into_values().filter(has_run).collect();
    runs.sort_by_key(|run| (!run.state.has_ended(), run.ended_at));
    runs.into_iter().filter_map(|run| Some((run.own_due_time()?, run))).collect()
}

impl Backfill {
    /// In the order in which they run.
    pub fn due_times(&self, schedule: &Schedule, now: Time) -> Result<Vec<Time>, Refusal> {
        let (first, last) = (self.from.first(&schedule.zone), self.to.last(&schedule.zone).min(now));
        let mut times: Vec<_> = schedule
            .after(first.just_before())
            .take_while(|time| *time <= last)
            .take(limits::DUE_TIMES + 1)
            .collect();
        if self.is_newest_first {
            times.reverse();
        }
        match times.len() {
            _ if self.to.last(&schedule.zone) < first => refuse(
                "to",
                "the range ends before it begins".into(),
                "swap the two; `--newest-first` runs it backwards",
            ),
            0 => refuse(
                "from",
                format!("no due time from {} to {} has passed", self.from, self.to),
                "`neap schedule NAME --from DATE` lists them",
            ),
            count if count > limits::DUE_TIMES => {
                refuse("to", format!("a backfill may have {} due times", limits::DUE_TIMES), "do it in parts")
            }
            _ => Ok(times),
        }
    }
}

impl Core {
    pub fn schedule(&self, path: &FullPath) -> Result<&Schedule, Refusal> {
        let schedule =
            self.catalog.definitions.get(path).and_then(|definition| definition.manifest.schedule());
        schedule.ok_or_else(|| Refusal::Conflict(format!("`{path}` has no schedule")))
    }

    /// `stored` has the runs that the store knows for these times.
    pub fn backfill(
        &mut self,
        submission: &Submission,
        backfill: &Backfill,
        times: &[Time],
        stored: Vec<Run>,
        now: Time,
    ) -> Result<Vec<Filling>, Refusal> {
        let (record, plan) = self.preview(submission, now)?;
        let (path, schedule) = (record.path(), self.schedule(&record.path())?.clone());
        let most = schedule.most_at_once();
        let parallel = backfill.parallel.unwrap_or(if most == u32::MAX { 1 } else { most });
        if !(1..=most).contains(&parallel) {
            return refuse(
                "parallel",
                format!("the schedule of `{path}` lets {most} run at once"),
                "ask for no more, or raise its `max_running`",
            );
        }
        let fresh = self.uncommitted().runs.values().filter(|run| run.path() == path).cloned();
        let known = standing(stored.into_iter().chain(fresh));
        let filling = |time| match known.get(time) {
            Some(run) if !run.state.has_ended() => Filling::Unfinished(run.id),
            Some(run) if run.state == State::Succeeded && !backfill.reruns => Filling::Succeeded(run.id),
            _ => Filling::New(None),
        };
        let mut fillings: Vec<_> = times.iter().map(filling).collect();
        let count = fillings.iter().filter(|filling| **filling == Filling::New(None)).count();
        if count * (plan.workflow.steps.len() + plan.uploads.values().flatten().count())
            > limits::TASKS_IN_RUN as usize
        {
            return refuse(
                "to",
                format!("a backfill's runs may have {} steps and files together", limits::TASKS_IN_RUN),
                "do it in parts",
            );
        }
        self.check_entry(&path.queue, count as u32, now)?;
        let (plan, first) = (Arc::new(plan), record.id);
        for (at, filling) in fillings
            .iter_mut()
            .enumerate()
            .filter(|(_, filling)| **filling == Filling::New(None) && !backfill.is_dry_run)
        {
            // Among other runs they take the places that they would have in the usual order.
            let rank = times[if backfill.is_newest_first { times.len() - 1 - at } else { at }];
            let (id, origin) = (RunId(self.last_run + 1), Origin::Backfill { first, parallel, rank });
            self.start_run(
                Run { id, origin, due: Some(schedule.due(times[at])), ..record.clone() },
                plan.clone(),
            );
            *filling = Filling::New(Some(id));
        }
        Ok(fillings)
    }
}
