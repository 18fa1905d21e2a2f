//! Whether a step runs, once those before it have ended, and how steps and runs come to their ends.

use std::borrow::Cow;
use std::sync::Arc;

use neap_model::StepRecord;
use neap_spec::{Cause, Each, Invalid, Occasion, State, Time, When, condition, limits};

use crate::run::LiveRun;
use crate::{Errand, Outside};

/// What a step that has ended means to those after it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Legacy {
    Fine,
    /// It failed, and may.
    Tolerated,
    /// It was not to run.
    Bypassed,
    Broken,
}

enum Course {
    Run(Option<Arc<[String]>>),
    End(StepRecord),
}

fn ending(state: State, note: impl ToString) -> Course {
    Course::End(StepRecord { state, note: Some(note.to_string()), ..StepRecord::default() })
}

impl LiveRun {
    pub fn legacy(&self, position: usize) -> Legacy {
        let record = &self.steps[position].record;
        match record.state {
            State::Succeeded => Legacy::Fine,
            State::Failed if self.step(position).allow_failure => Legacy::Tolerated,
            State::Skipped if !record.is_blocked => Legacy::Bypassed,
            State::Waiting | State::Running | State::Failed | State::Cancelled | State::Skipped => {
                Legacy::Broken
            }
        }
    }

    /// Looks at every step that waits for no other.
    pub fn advance(&mut self, now: Time, outside: &mut Outside) {
        self.consider((0..self.steps.len()).rev().collect(), now, outside);
    }

    pub fn close_if_done(&mut self, position: usize, now: Time, outside: &mut Outside) {
        self.consider(vec![position], now, outside);
    }

    /// Begins or ends each of these steps if it is time, and then those after it. The last comes first.
    fn consider(&mut self, mut steps: Vec<usize>, now: Time, outside: &mut Outside) {
        while let Some(position) = steps.pop() {
            let step = &self.steps[position];
            if step.record.state.has_ended() || step.unmet > 0 || self.is_held() && self.record.stop.is_none()
            {
                continue;
            }
            let course =
                (!step.is_ready && step.record.state == State::Waiting).then(|| self.course(position));
            let record = match course {
                Some(Course::End(record)) => Some(record),
                Some(Course::Run(items)) => self.open(position, items, now, outside),
                None if !step.is_ready => self.open(position, None, now, outside),
                None => self.verdict(position),
            };
            let Some(record) = record else { continue };
            self.abandon(position, outside);
            self.steps[position].record = record;
            self.save_step(position, outside);
            self.wind_up(position);
            self.open_steps -= 1;
            for &next in self.graph.after(position).iter().rev() {
                self.steps[next].unmet -= 1;
                steps.push(next);
            }
        }
        if self.open_steps == 0 && self.attempts.is_empty() && !self.record.state.has_ended() {
            self.finish(now, outside);
        }
    }

    /// For a step that has not begun.
    fn course(&self, position: usize) -> Course {
        let (step, record, before) =
            (self.step(position), &self.steps[position].record, self.graph.before(position));
        let find = |legacy| before.iter().find(|earlier| self.legacy(**earlier) == legacy);
        let has_failure = find(Legacy::Broken).or(find(Legacy::Tolerated)).is_some();
        let are_bypassed =
            !before.is_empty() && before.iter().all(|earlier| self.legacy(*earlier) == Legacy::Bypassed);
        match step.when {
            _ if self.is_stopped(position) => {
                Course::End(StepRecord { state: State::Cancelled, ..StepRecord::default() })
            }
            When::Success if find(Legacy::Broken).is_some() => {
                Course::End(StepRecord { state: State::Skipped, is_blocked: true, ..StepRecord::default() })
            }
            _ if let Some(state) = record.mark => Course::End(StepRecord { state, ..record.clone() }),
            When::Success if are_bypassed => ending(State::Skipped, "every step before it was skipped"),
            When::Failure if !has_failure => ending(State::Skipped, "no step before it failed"),
            _ => self.own_course(position).unwrap_or_else(|invalid| ending(State::Failed, invalid)),
        }
    }

    fn own_course(&self, position: usize) -> Result<Course, Invalid> {
        let step = self.step(position);
        if step.condition.is_none() && step.task.each.is_none() && self.value_bytes == 0 {
            return Ok(Course::Run(None));
        }
        let values = self.values(position, 0, 1);
        if let Some(text) = &step.condition {
            let holds = condition::holds(text, |name| values.get(name).unwrap_or(Cow::Borrowed("")));
            if !holds
                .map_err(|invalid| Invalid::new(format!("its `if` cannot be decided: {}", invalid.message)))?
            {
                return Ok(ending(State::Skipped, format!("its condition does not hold: {text}")));
            }
        }
        let lists = step.task.each.iter().flat_map(|each| each.templates());
        if lists.map(|text| values.length(text)).sum::<usize>() > limits::VALUE_BYTES_IN_RUN {
            return Err(Invalid::new(format!(
                "its list is larger than {} MiB",
                limits::VALUE_BYTES_IN_RUN >> 20
            )));
        }
        let items = match step.task.each.as_deref() {
            None => None,
            Some(Each::Of(items)) => Some(items.iter().map(|item| values.fill(item)).collect()),
            // People part a parameter by commas, and a program's lines may hold them.
            Some(Each::From(list)) => Some(Each::split(&values.fill(list), !list.contains("steps."))?),
        };
        if items.as_ref().is_some_and(|items| items.len() > limits::TASKS_IN_RUN as usize) {
            return Err(Invalid::new(format!("its list has more than {} items", limits::TASKS_IN_RUN)));
        }
        let longest = items.iter().flatten().max_by_key(|item| item.len());
        values.with_item(longest).check_size(&step.task, (0, 0))?;
        Ok(Course::Run(items.map(Into::into)))
    }

    /// Gives its end if it has one at once.
    fn open(
        &mut self,
        position: usize,
        items: Option<Arc<[String]>>,
        now: Time,
        outside: &mut Outside,
    ) -> Option<StepRecord> {
        let is_new_wait =
            self.task(position).wait.is_some() && self.steps[position].record.waits_since.is_none();
        let awaited = self.note_of_wait(position);
        let step = &mut self.steps[position];
        let has_news = items.is_some() || is_new_wait || awaited.is_some();
        step.record.note = step.record.note.take().or(awaited);
        step.is_ready = true;
        step.record.waits_since = step.record.waits_since.or(is_new_wait.then_some(now));
        items.into_iter().for_each(|items| step.set_items(items));
        if has_news {
            self.save_step(position, outside);
        }
        self.ask(position, self.steps[position].wanting(), outside);
        self.steps[position].gang.inspect(|gang| self.ask_for_gang(*gang, outside));
        self.verdict(position)
    }

    /// So that whoever watches a step learns what it needs.
    fn note_of_wait(&self, position: usize) -> Option<String> {
        let approval =
            || format!("`neap approve {} {}`", self.record.id, self.plan.workflow.step(position).0);
        let sought = || self.sought(position, 0).filter(|_| self.task(position).each.is_none());
        self.task(position)
            .approve
            .as_ref()
            .map(|_| approval())
            .or_else(sought)
            .map(|awaited| format!("it waits for {awaited}"))
    }

    /// Of a step that has begun, if it is over.
    fn verdict(&self, position: usize) -> Option<StepRecord> {
        let step = &self.steps[position];
        let awaits_gang = step.gang.is_some_and(|gang| self.gangs[gang].live > 0);
        let state = match step.record.mark {
            _ if step.live > 0 || awaits_gang || step.unsettled > 0 && !step.is_abandoned => return None,
            Some(mark) => mark,
            None if step.has_failure => State::Failed,
            None if step.unsettled > 0 => State::Cancelled,
            None => State::Succeeded,
        };
        let note = step.record.note.clone().filter(|note| Some(note) != self.note_of_wait(position).as_ref());
        Some(StepRecord { state, note, ..step.record.clone() })
    }

    /// The run's timeout spares the steps that are there to clean up.
    pub fn is_stopped(&self, position: usize) -> bool {
        self.record.stop.is_some_and(|why| why != Cause::Timeout || self.step(position).when == When::Success)
    }

    /// Stops the whole run. It ends when its last process has.
    pub fn stop(&mut self, why: Cause, now: Time, outside: &mut Outside) {
        if self.record.stop.is_some_and(|earlier| earlier == why || earlier == Cause::Cancelled) {
            return;
        }
        (self.record.stop, self.last_end) = (Some(why), Some(now));
        self.save(outside);
        let stopped: Vec<_> = (0..self.steps.len()).filter(|position| self.is_stopped(*position)).collect();
        self.halt(&stopped, why, None, now, outside);
        self.advance(now, outside);
    }

    /// Nothing more of these steps starts, and what runs is stopped. `steps` is in order.
    pub fn halt(
        &mut self,
        steps: &[usize],
        why: Cause,
        message: Option<String>,
        now: Time,
        outside: &mut Outside,
    ) {
        for &position in steps {
            self.steps[position].gang.inspect(|gang| self.withdraw_gang(*gang, outside));
            self.abandon(position, outside);
        }
        let live = self.attempts.values().map(|attempt| &attempt.record).chain(self.vigils.values());
        let live = live.filter(|attempt| steps.binary_search(&attempt.step).is_ok());
        for serial in live.map(|attempt| attempt.id.serial).collect::<Vec<_>>() {
            self.stop_attempt(serial, why, message.clone(), None, outside);
            self.stop_vigil(serial, why, message.clone(), now, outside);
        }
    }

    fn finish(&mut self, now: Time, outside: &mut Outside) {
        let broken = (0..self.steps.len()).filter(|position| self.legacy(*position) == Legacy::Broken);
        let broken = broken.min_by_key(|position| self.steps[*position].record.state != State::Failed);
        self.record.state = match (self.record.stop, broken.map(|position| self.steps[position].record.state))
        {
            (Some(Cause::Timeout), _) => State::Failed,
            (_, None) => State::Succeeded,
            (Some(Cause::Cancelled), _) | (None, Some(State::Cancelled)) => State::Cancelled,
            _ => State::Failed,
        };
        self.record.ended_at = Some(self.last_end.unwrap_or(now));
        self.run_timers().for_each(|timer| _ = outside.timers.remove(&timer));
        match self.record.state {
            State::Succeeded => self.tell(Occasion::Success, None, None, now, outside),
            State::Failed => self.tell_of_failure(broken.unwrap_or(0), now, outside),
            _ => {}
        }
        self.save(outside);
        outside
            .errands
            .extend(self.record.parent().map(|parent| Errand::ChildEnded(parent, self.record.state)));
    }
}
