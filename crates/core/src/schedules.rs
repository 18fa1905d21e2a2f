//! Turning due times into runs. Each yields one run or one recorded skip, in the commit that moves its cursor past it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_model::{Cursor, Definition, Identity, Origin, Plan, Run};
use neap_spec::{FullPath, Missed, Name, Occasion, Overlap, Period, RunId, Schedule, State, Time, Workflow};

use crate::run::LiveRun;
use crate::{Accounts, Core, Errand, Refusal, Submission, Target};

/// A due time that is acted on later than this was missed.
const GRACE: Period = Period::seconds(60);
/// Of missed due times, the latest have a record each, and all before them share one.
const SKIPS_RECORDED: usize = 100;
/// Of one schedule's runs that wait for one another.
const LONGEST_LINE: usize = 1000;
/// Keeps one commit small however many are due. The next pass follows at once.
const RUNS_IN_A_PASS: u64 = 2048;

#[derive(Default)]
pub(crate) struct Timetable {
    /// Each with its next due time, unless it is paused or over.
    cursors: BTreeMap<FullPath, (Cursor, Option<Time>)>,
    pub coming: BTreeSet<(Time, FullPath)>,
}

impl Timetable {
    pub fn set(&mut self, cursor: Cursor, schedule: Option<&Schedule>) {
        self.remove(&cursor.path);
        let next = schedule.filter(|_| !cursor.is_paused).and_then(|schedule| schedule.next(cursor.at));
        self.coming.extend(next.map(|next| (next, cursor.path.clone())));
        self.cursors.insert(cursor.path.clone(), (cursor, next));
    }

    fn remove(&mut self, path: &FullPath) -> Option<Cursor> {
        let (cursor, next) = self.cursors.remove(path)?;
        next.inspect(|next| _ = self.coming.remove(&(*next, path.clone())));
        Some(cursor)
    }
}

impl Core {
    /// Whether it is paused, and its next due time.
    pub fn schedule_status(&self, path: &FullPath) -> (bool, Option<Time>) {
        self.timetable.cursors.get(path).map_or((false, None), |(cursor, next)| (cursor.is_paused, *next))
    }

    /// Nothing up to `at` is due any more. It never goes back, though the clock may.
    fn move_cursor(&mut self, path: &FullPath, at: Time, is_paused: Option<bool>) {
        let before = self.timetable.remove(path);
        let schedule =
            self.catalog.definitions.get(path).and_then(|definition| definition.manifest.schedule());
        let cursor = schedule.map(|_| Cursor {
            path: path.clone(),
            at: before.as_ref().map_or(at, |before| before.at.max(at)),
            is_paused: is_paused.or(before.as_ref().map(|before| before.is_paused)).unwrap_or(false),
        });
        if before != cursor {
            self.outside.effects.changes.cursors.insert(path.clone(), cursor.clone());
        }
        cursor.into_iter().for_each(|cursor| self.timetable.set(cursor, schedule));
    }

    /// Must follow each change to a definition's schedule. The new one is due only from now on.
    pub(crate) fn restart_schedule(&mut self, path: &FullPath, now: Time) {
        self.move_cursor(path, now, None);
        self.lines.stirred.insert(path.clone());
        let waiting = self.outside.awaited.get(path).into_iter().flat_map(|vigils| vigils.keys());
        self.outside.errands.extend(waiting.map(|id| Errand::BeginVigil(*id)));
    }

    /// What would have been due while it was paused never is.
    pub fn pause(&mut self, path: &FullPath, is_paused: bool, now: Time) -> Result<(), Refusal> {
        let unscheduled = || Refusal::Conflict(format!("`{path}` has no schedule"));
        if self.timetable.cursors.get(path).ok_or_else(unscheduled)?.0.is_paused != is_paused {
            self.move_cursor(path, now, Some(is_paused));
        }
        Ok(())
    }

    /// Comes before the requests of each turn, so that none changes a schedule whose time has come. Returns whether more are due.
    pub fn start_due_runs(&mut self, accounts: &dyn Accounts, now: Time) -> bool {
        let first = self.last_run;
        while let Some((oldest, path)) = self.timetable.coming.first().filter(|(at, _)| *at <= now).cloned() {
            if self.last_run - first >= RUNS_IN_A_PASS {
                return true;
            }
            let definition = self.catalog.definitions[&path].clone();
            definition
                .manifest
                .schedule()
                .inspect(|schedule| self.catch_up(&definition, schedule, oldest, accounts, now));
            self.move_cursor(&path, now, None);
        }
        false
    }

    fn catch_up(
        &mut self,
        definition: &Definition,
        schedule: &Schedule,
        oldest: Time,
        accounts: &dyn Accounts,
        now: Time,
    ) {
        let mut times: Vec<_> =
            schedule.after(oldest.just_before()).take_while(|time| *time <= now).take(2).collect();
        if times.len() > 1 {
            let most = if schedule.missed == Missed::All { LONGEST_LINE } else { SKIPS_RECORDED + 1 };
            let backwards =
                std::iter::successors(schedule.previous(now.just_after()), |time| schedule.previous(*time));
            times = backwards.take_while(|time| *time >= oldest).take(most).collect();
            times.reverse();
        }
        if let Some(last) =
            times.first().filter(|first| **first > oldest).and_then(|first| schedule.previous(*first))
        {
            let note = format!(
                "it was missed while no server was up, as was every due time from {}",
                oldest.plain()
            );
            self.record_unrun(definition, schedule, last, State::Skipped, note, now);
        }
        for time in &times {
            let is_latest = Some(time) == times.last();
            let is_wanted = match schedule.missed {
                Missed::All => true,
                Missed::Latest => is_latest,
                Missed::Skip => is_latest && now <= *time + GRACE,
            };
            let missed = || Err((State::Skipped, "it was missed while no server was up".into()));
            let started = if is_wanted {
                self.start_due_run(definition, schedule, *time, accounts, now)
            } else {
                missed()
            };
            started.unwrap_or_else(|(state, note)| {
                self.record_unrun(definition, schedule, *time, state, note, now)
            });
        }
    }

    /// It is submitted as whoever applied it, by the rights that they have now.
    fn start_due_run(
        &mut self,
        definition: &Definition,
        schedule: &Schedule,
        time: Time,
        accounts: &dyn Accounts,
        now: Time,
    ) -> Result<(), (State, String)> {
        let (path, most) = (definition.path(), schedule.most_at_once() as usize);
        let earlier: Vec<_> = self
            .lines
            .regulars(&path)
            .take(if most < u32::MAX as usize { most + LONGEST_LINE } else { 0 })
            .collect();
        match schedule.overlap {
            Overlap::Skip if earlier.len() >= most => {
                return Err((State::Skipped, format!("{} had not ended", earlier[0])));
            }
            Overlap::Queue if earlier.len() >= most + LONGEST_LINE => {
                return Err((State::Skipped, format!("{LONGEST_LINE} earlier runs were waiting")));
            }
            _ => {}
        }
        let target = Target::Applied(path.to_string());
        let mut submission = Submission {
            origin: Origin::Schedule,
            due: Some(schedule.due(time)),
            ..Submission::of(target, definition.applied_by.clone())
        };
        let rights = self.policy.rights_of(&definition.applied_by);
        let id = rights
            .and_then(|rights| self.authorize_run(&rights, &mut submission, &[], accounts))
            .and_then(|()| self.submit(&submission, now));
        let id = id.map_err(|refusal| (State::Failed, format!("it was refused: {refusal}")))?;
        let replaced = earlier.iter().rev().skip(most - 1).filter(|_| schedule.overlap == Overlap::Replace);
        for &run in replaced {
            self.change(run, |run, _| _ = run.record.note.get_or_insert(format!("{id} replaced it")));
            self.cancel(run, now);
        }
        Ok(())
    }

    /// As a run with no steps.
    fn record_unrun(
        &mut self,
        definition: &Definition,
        schedule: &Schedule,
        time: Time,
        state: State,
        note: String,
        now: Time,
    ) {
        let (path, routine) = (definition.path(), definition.manifest.routine().cloned().unwrap_or_default());
        self.last_run += 1;
        let identity = Identity {
            tenant: self.catalog.tenant(&path.queue),
            account: None,
            is_owners: definition.applied_by == Name::owner(),
        };
        let plan = Arc::new(Plan::new(Workflow { routine, ..Workflow::empty(path.clone()) }, identity));
        let record = Run {
            state,
            ended_at: Some(now),
            origin: Origin::Schedule,
            due: Some(schedule.due(time)),
            version: Some(definition.version),
            note: Some(note.clone()),
            ..Run::new(RunId(self.last_run), path, definition.applied_by.clone(), now)
        };
        self.outside.effects.changes.plans.insert(record.id, plan.clone());
        let mut run = LiveRun::new(record, plan, &self.outside.durations);
        run.save(&mut self.outside);
        if state == State::Failed {
            run.tell(Occasion::Failure, Some(note), None, now, &mut self.outside);
        }
    }
}
