//! The line in which a scheduled workflow's runs wait for one another, the oldest due time first.

use std::collections::{BTreeMap, BTreeSet};

use neap_model::{Origin, Run};
use neap_spec::{FullPath, Overlap, RunId, Time};

use crate::run::LiveRun;
use crate::{Core, Waiting};

#[derive(Default)]
pub(crate) struct Lines {
    all: BTreeMap<FullPath, Line>,
    pub stirred: BTreeSet<FullPath>,
}

/// Each backfill, by its first run, has a lane of its own, and all other runs share one.
type Line = BTreeMap<Option<RunId>, Lane>;

/// A place, and its lane.
type Waiter = ((Time, RunId), Option<RunId>);

#[derive(Default)]
struct Lane {
    parallel: u32,
    going: BTreeSet<RunId>,
    waiting: BTreeSet<(Time, RunId)>,
}

/// Its lane, how many of that may go at once, and its place there.
fn place(run: &Run) -> (Option<RunId>, u32, (Time, RunId)) {
    match run.origin {
        Origin::Backfill { first, parallel, rank } => (Some(first), parallel, (rank, run.id)),
        Origin::Manual | Origin::Schedule | Origin::Parent(_) | Origin::Service { .. } => {
            (None, u32::MAX, (run.due().time, run.id))
        }
    }
}

fn going(line: &Line) -> impl Iterator<Item = RunId> {
    line.values().flat_map(|lane| &lane.going).copied()
}

impl LiveRun {
    fn has_line(&self) -> bool {
        self.plan.workflow.routine.schedule.is_some() && self.record.parent().is_none()
    }
}

impl Lines {
    /// One that has started stays ahead, whatever the limit is now.
    pub fn join(&mut self, run: &mut LiveRun) {
        if run.has_line() {
            let (lane, parallel, place) = place(&run.record);
            let lane = self
                .all
                .entry(run.record.path())
                .or_default()
                .entry(lane)
                .or_insert(Lane { parallel, ..Lane::default() });
            run.is_in_line = run.record.started_at.is_none();
            _ = if run.is_in_line { lane.waiting.insert(place) } else { lane.going.insert(run.record.id) };
            self.stirred.insert(run.record.path());
        }
    }

    pub fn leave(&mut self, run: &LiveRun) {
        let ((key, _, place), path) = (place(&run.record), run.record.path());
        let Some(line) = self.all.get_mut(&path).filter(|_| run.has_line()) else { return };
        let lane = line.entry(key).or_default();
        _ = (lane.waiting.remove(&place), lane.going.remove(&run.record.id));
        if lane.waiting.is_empty() && lane.going.is_empty() {
            line.remove(&key);
        }
        if line.is_empty() {
            self.all.remove(&path);
        }
        self.stirred.insert(path);
    }

    /// Its runs that have not ended, backfills aside, the oldest first.
    pub fn regulars(&self, path: &FullPath) -> impl Iterator<Item = RunId> {
        let lane = self.all.get(path).and_then(|line| line.get(&None)).into_iter();
        lane.flat_map(|lane| lane.going.iter().chain(lane.waiting.iter().map(|(_, run)| run))).copied()
    }
}

impl Core {
    /// As it is applied now, so that an edit holds for the runs that wait.
    fn most_at_once(&self, run: &LiveRun) -> u32 {
        let applied = self
            .catalog
            .definitions
            .get(&run.record.path())
            .and_then(|definition| definition.manifest.schedule());
        applied
            .or(run.plan.workflow.routine.schedule.as_deref())
            .map_or(u32::MAX, |schedule| schedule.most_at_once())
    }

    pub(crate) fn open_lines(&mut self) {
        while let Some(path) = self.lines.stirred.pop_first() {
            let Some(line) = self.lines.all.get(&path) else { continue };
            let Some((place @ (_, id), key)) =
                self.awaited_in_line(&path, line).or_else(|| self.next_in_line(line))
            else {
                continue;
            };
            let lane = self.lines.all.entry(path.clone()).or_default().entry(key).or_default();
            _ = (lane.waiting.remove(&place), lane.going.insert(id));
            self.lines.stirred.insert(path);
            self.pass_gate(id);
        }
    }

    /// Where only the latest due time matters, it does not wait for a whole backfill.
    fn next_in_line(&self, line: &Line) -> Option<Waiter> {
        let open = line.iter().filter(|(_, lane)| lane.going.len() < lane.parallel as usize);
        let yields = |((_, id), key): &Waiter| {
            key.is_some()
                && self.runs[id]
                    .plan
                    .workflow
                    .routine
                    .schedule
                    .as_ref()
                    .is_some_and(|schedule| schedule.overlap != Overlap::Queue)
        };
        let next = open
            .filter_map(|(key, lane)| Some((*lane.waiting.first()?, *key)))
            .min_by_key(|waiter| (yields(waiter), *waiter));
        next.filter(|((_, id), _)| {
            line.values().map(|lane| lane.going.len()).sum::<usize>()
                < self.most_at_once(&self.runs[id]) as usize
        })
    }

    /// One that a run of its own workflow waits for has that run's place, or neither could go on.
    fn awaited_in_line(&self, path: &FullPath, line: &Line) -> Option<Waiter> {
        let own = self
            .outside
            .awaited
            .get(path)?
            .iter()
            .filter(|(id, _)| line.values().any(|lane| lane.going.contains(&id.run)));
        let times = Some(own.flat_map(|(_, times)| times).collect::<BTreeSet<_>>())
            .filter(|times| !times.is_empty())?;
        let mut waiting = line.iter().flat_map(|(key, lane)| lane.waiting.iter().map(|place| (*place, *key)));
        waiting.find(|((_, id), _)| times.contains(&self.runs[id].record.due().time))
    }

    pub(crate) fn wait_in_line(&self, run: &LiveRun) -> Option<Waiting> {
        let (line, (key, parallel, _)) = (self.lines.all.get(&run.record.path())?, place(&run.record));
        let own = &line.get(&key)?.going;
        let (is_backfill, most) =
            (own.len() >= parallel as usize && parallel < self.most_at_once(run), self.most_at_once(run));
        let runs = if is_backfill {
            own.iter().copied().take(crate::why::NAMED).collect()
        } else {
            going(line).take(crate::why::NAMED).collect()
        };
        Some(Waiting::Line { most: if is_backfill { parallel } else { most }, is_backfill, runs })
    }
}
