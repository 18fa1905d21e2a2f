//! A run as a watcher knows it. Each event updates it, and may be worth a line.

use std::collections::{BTreeMap, HashMap};

use neap_api::{Attempt, Event, Run};
use neap_spec::{Name, Period, Progress, State, Time};

use crate::terminal::elapsed;

pub struct Tracker {
    /// Without its steps.
    pub run: Run,
    pub steps: Vec<Step>,
    positions: HashMap<Name, usize>,
    /// The latest reason for waiting that has had its line.
    told: Option<String>,
    /// What is being prepared for each attempt that has no process yet, by serial.
    preparing: BTreeMap<u32, (usize, Progress)>,
}

pub struct Step {
    pub name: Name,
    pub state: State,
    pub note: Option<String>,
    pub after: Vec<usize>,
    pub count: u32,
    /// Serials.
    pub live: Vec<u32>,
    pub succeeded: u32,
    pub failed: u32,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub last_failure: Option<Attempt>,
}

impl Tracker {
    pub fn new(mut run: Run) -> Self {
        let steps = std::mem::take(&mut run.steps);
        let positions: HashMap<_, _> =
            steps.iter().enumerate().map(|(position, step)| (step.name.clone(), position)).collect();
        let track = |step: neap_api::Step| {
            let mut tracked = Step {
                name: step.name,
                state: step.state,
                note: step.note,
                after: step.after.iter().filter_map(|name| positions.get(name).copied()).collect(),
                count: step.count,
                live: Vec::new(),
                succeeded: 0,
                failed: 0,
                started_at: None,
                ended_at: None,
                last_failure: None,
            };
            step.attempts.iter().for_each(|attempt| tracked.count_in(attempt));
            tracked
        };
        Self {
            told: run.waiting.clone(),
            run,
            steps: steps.into_iter().map(track).collect(),
            positions,
            preparing: BTreeMap::new(),
        }
    }

    pub fn is_one_task(&self) -> bool {
        matches!(self.steps.as_slice(), [step] if step.count == 1)
    }

    pub fn preparing(&self, step: usize) -> Option<&Progress> {
        self.preparing.values().find(|(position, _)| *position == step).map(|(_, progress)| progress)
    }

    /// How a step is named in a line about it. A job's one step goes by the run's id.
    fn subject(&self, step: &Name) -> String {
        if self.steps.len() == 1 { self.run.id.to_string() } else { format!("{} {step}", self.run.id) }
    }

    /// The lines that tell how the run stands, for a watcher who has just arrived.
    pub fn opening_lines(&self) -> Vec<String> {
        let Run { id, queue, name, state, waiting, .. } = &self.run;
        let running = self.steps.iter().filter(|step| step.state == State::Running && self.steps.len() > 1);
        let lines = [format!("{id} is {queue}/{name}")].into_iter().filter(|_| !state.has_ended());
        let lines = lines.chain(waiting.iter().map(|reason| format!("{id} waiting: {reason}")));
        lines.chain(running.map(|step| format!("{id} {} running", step.name))).collect()
    }

    /// Returns a line that tells the news, if there is any.
    pub fn update(&mut self, event: &Event) -> Option<String> {
        match event {
            Event::Run { run } if run.steps.is_empty() => self.run = (**run).clone(),
            Event::Run { run } => *self = Self::new((**run).clone()),
            Event::Service { .. } => {}
            Event::Waiting { reason } => {
                self.run.waiting = Some(reason.clone());
                let is_new = self.told.replace(reason.clone()).as_ref() != Some(reason);
                let is_told = self.steps.iter().any(|step| step.retry_at().is_some());
                return (is_new && !is_told).then(|| format!("{} waiting: {reason}", self.run.id));
            }
            Event::Step { step, state, count, note, .. } => {
                let subject = self.subject(step);
                let has_several = self.steps.len() > 1;
                let step = &mut self.steps[*self.positions.get(step)?];
                (step.count, step.note) = (count.unwrap_or(step.count), note.clone());
                // Only a retry by hand takes a step back.
                if step.state.has_ended() && *state == State::Waiting {
                    (step.state, step.failed, step.last_failure) = (State::Waiting, 0, None);
                }
                if step.state < *state && !step.state.has_ended() {
                    step.state = *state;
                    let note = note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
                    return has_several.then(|| {
                        format!("{subject} {}{note}", outcome(*state, step.started_at, step.ended_at))
                    });
                }
            }
            Event::Attempt { attempt, .. } if attempt.executor.is_some() => {
                let has_failed = attempt.state == State::Failed;
                let subject = self.subject(&attempt.step);
                return attempt
                    .executor
                    .as_ref()
                    .filter(|_| has_failed)
                    .map(|id| format!("{subject} executor {id} ended: {}", attempt.verdict()));
            }
            Event::Attempt { attempt, .. } => {
                self.run.waiting = None;
                self.preparing.remove(&attempt.serial);
                let subject = self.subject(&attempt.step);
                let step = &mut self.steps[*self.positions.get(&attempt.step)?];
                step.count_in(attempt);
                let is_worth_telling = attempt.state == State::Failed
                    && !attempt.superseded
                    && (attempt.retry_at.is_some() || step.count > 1);
                return is_worth_telling.then(|| format!("{subject} {}", step.failure(attempt)));
            }
            Event::Preparing { serial, progress } => {
                let position = self.steps.iter().position(|step| step.live.contains(serial))?;
                let before = self.preparing.insert(*serial, (position, progress.clone()));
                let is_new = before.is_none_or(|(_, before)| before.activity != progress.activity);
                return is_new
                    .then(|| format!("{} {}", self.subject(&self.steps[position].name), progress.activity));
            }
            Event::Output(_) | Event::Changed { .. } | Event::Reset => {}
        }
        None
    }

    /// The verdict, and what failed.
    pub fn closing_lines(&self) -> Vec<String> {
        const NAMED: usize = 10;
        let Run { id, state, cause, started_at, ended_at, .. } = &self.run;
        let mut verdict = format!("{id} {}", outcome(*state, *started_at, *ended_at));
        let failed = self.steps.iter().filter(|step| step.state == State::Failed);
        let mut failures = failed.filter_map(|step| Some((step, step.last_failure.as_ref()?))).take(NAMED);
        if let Some(note) = &self.run.note {
            verdict += &format!(": {note}");
        } else if *state == State::Failed && cause.is_some() {
            verdict += ": the workflow's timeout has passed";
        } else if self.is_one_task()
            && let Some((_, attempt)) = failures.next()
        {
            verdict += &format!(": {}", attempt.verdict());
        }
        let failures = failures.map(|(step, attempt)| match step.count {
            1 => format!("  {}: {}", step.name, attempt.verdict()),
            count => format!(
                "  {}: {} of {count} tasks failed; index {}: {}",
                step.name,
                step.failed,
                attempt.index,
                attempt.verdict()
            ),
        });
        let undecided =
            self.steps.iter().filter(|step| step.state == State::Failed && step.last_failure.is_none());
        let undecided = undecided
            .filter_map(|step| Some(format!("  {}: {}", step.name, step.note.as_ref()?)))
            .take(NAMED);
        [verdict].into_iter().chain(failures).chain(undecided).collect()
    }
}

fn outcome(state: State, start: Option<Time>, end: Option<Time>) -> String {
    match state {
        State::Succeeded if start.is_some() => format!("{state} in {}", elapsed(start, end)),
        State::Failed | State::Cancelled if start.is_some() => {
            format!("{state} after {}", elapsed(start, end))
        }
        _ => state.to_string(),
    }
}

impl Step {
    fn count_in(&mut self, attempt: &Attempt) {
        self.live.retain(|serial| *serial != attempt.serial);
        if attempt.superseded {
            return;
        }
        self.started_at =
            Some(self.started_at.map_or(attempt.started_at, |earlier| earlier.min(attempt.started_at)));
        self.ended_at = self.ended_at.max(attempt.ended_at);
        match attempt.state {
            State::Running => self.live.push(attempt.serial),
            State::Succeeded => self.succeeded += 1,
            State::Failed if attempt.retry_at.is_none() || self.failed == 0 => {
                self.failed += u32::from(attempt.retry_at.is_none());
                self.last_failure = Some(attempt.clone());
            }
            _ => {}
        }
    }

    /// When it goes on, if all that it does is wait to retry.
    pub fn retry_at(&self) -> Option<Time> {
        self.last_failure.as_ref()?.retry_at.filter(|_| self.live.is_empty() && !self.state.has_ended())
    }

    fn failure(&self, attempt: &Attempt) -> String {
        let which = if self.count > 1 { format!("index {} ", attempt.index) } else { String::new() };
        match attempt.retry_at.zip(attempt.ended_at) {
            Some((retry_at, ended_at)) => {
                let delay = Period::about(retry_at.since(ended_at));
                format!(
                    "{which}attempt {} failed: {}; retrying in {delay}",
                    attempt.attempt,
                    attempt.verdict()
                )
            }
            None => format!("{which}failed: {}", attempt.verdict()),
        }
    }
}
