//! What people do to a run by hand: start steps again, say how one ends, and give or refuse an approval.
//!
//! A run is taken up under its own id and with its own plan. Attempts that no longer count stay in its history.

use std::collections::BTreeSet;

use neap_model::{Attempt, Cleared, Run, RunHistory, StepRecord};
use neap_spec::{Cause, Name, Occasion, Role, RunId, State, Task, Time, When, suggest};

use crate::attempt::Try;
use crate::flow::Legacy;
use crate::gang::LiveGang;
use crate::run::LiveRun;
use crate::{Core, Errand, Outside, Refusal, Rights};

/// Gives a run as it is stored, or `None` if it was deleted.
pub type Histories<'a> = &'a dyn Fn(RunId) -> Option<RunHistory>;

/// A service's run is the service's own to start and to stop.
pub fn require_batch(run: &Run) -> Result<(), Refusal> {
    let refusal = |_| {
        Err(Refusal::Conflict(format!(
            "{} is a version of the service `{}`; use `neap scale`, `restart` or `rollback`",
            run.id,
            run.path()
        )))
    };
    crate::services::generation(run).map_or(Ok(()), refusal)
}

/// Steps that start again.
struct Redo {
    /// Those that start from nothing.
    wholly: BTreeSet<usize>,
    /// Those that keep their tasks that succeeded.
    partly: BTreeSet<usize>,
    /// The runs that their failed tasks stood for are taken up too.
    reaches_children: bool,
}

impl Redo {
    fn has(&self, position: usize) -> bool {
        self.wholly.contains(&position) || self.partly.contains(&position)
    }
}

impl LiveRun {
    fn position(&self, step: &Name) -> Result<usize, Refusal> {
        let steps = &self.plan.workflow.steps;
        let hint = || suggest(step.as_str(), steps.keys().map(Name::as_str));
        steps
            .get_index_of(step)
            .ok_or_else(|| Refusal::NotFound(format!("{} has no step `{step}`; {}", self.record.id, hint())))
    }

    /// The step, with the others of its gang.
    fn fellows(&self, position: usize) -> Vec<usize> {
        self.steps[position].gang.map_or(vec![position], |gang| self.gangs[gang].steps.clone())
    }

    /// Allowed failures count only where there are no others.
    fn failed_steps(&self) -> Result<Vec<usize>, Refusal> {
        let ended =
            || (0..self.steps.len()).filter(|position| self.steps[*position].record.state.has_ended());
        let with = |legacy| {
            Some(ended().filter(|position| self.legacy(*position) == legacy).collect::<Vec<_>>())
                .filter(|steps| !steps.is_empty())
        };
        with(Legacy::Broken).or_else(|| with(Legacy::Tolerated)).ok_or_else(|| {
            Refusal::Conflict(format!(
                "no step of {} has failed; to run one again, name it with `--from STEP`",
                self.record.id
            ))
        })
    }

    fn require_reachable(&self, position: usize) -> Result<(), Refusal> {
        let is_broken = |earlier: &&usize| {
            self.steps[**earlier].record.state.has_ended() && self.legacy(**earlier) == Legacy::Broken
        };
        let broken = self
            .graph
            .before(position)
            .iter()
            .find(is_broken)
            .filter(|_| self.step(position).when == When::Success);
        broken.map_or(Ok(()), |earlier| {
            let (step, earlier) = (self.plan.workflow.step(position).0, self.plan.workflow.step(*earlier).0);
            Err(Refusal::Conflict(format!(
                "`{step}` comes after `{earlier}`, which did not succeed; retry or mark that first"
            )))
        })
    }

    fn has_lost_outputs(&self, position: usize) -> bool {
        self.steps[position]
            .results
            .values()
            .any(|id| self.record.cleared != Cleared::Nothing || id.serial <= self.record.cleared_serials)
    }

    /// With all that follows, and where the directories are gone, the steps whose outputs those need.
    fn redo(&self, wholly: Vec<usize>, partly: Vec<usize>) -> Result<Redo, Refusal> {
        let id = self.record.id;
        if self.record.stop.is_some() && !self.record.state.has_ended() {
            return Err(Refusal::Conflict(format!("{id} is being stopped; wait for it to end")));
        }
        let of_gangs = partly.iter().copied().filter(|position| self.steps[*position].gang.is_some());
        let (mut next, mut wholly): (Vec<_>, _) =
            (wholly.into_iter().chain(of_gangs).collect(), BTreeSet::new());
        // A step that runs again for its outputs takes those after it along, which may need more.
        loop {
            wholly.extend(next.into_iter().flat_map(|position| self.fellows(position)));
            wholly.extend(self.graph.descendants(&wholly.iter().chain(&partly).copied().collect::<Vec<_>>()));
            let all: Vec<_> = wholly.iter().chain(&partly).copied().collect();
            next = self
                .graph
                .ancestors(&all)
                .into_iter()
                .chain(all)
                .filter(|position| !wholly.contains(position) && self.has_lost_outputs(*position))
                .collect();
            if next.is_empty() {
                break;
            }
        }
        let redo = Redo {
            partly: partly.into_iter().filter(|position| !wholly.contains(position)).collect(),
            wholly,
            reaches_children: true,
        };
        match (0..self.steps.len()).find(|position| redo.has(*position) && self.steps[*position].live > 0) {
            Some(busy) => Err(Refusal::Conflict(format!(
                "`{}` of {id} is running; wait for it, or cancel the run",
                self.plan.workflow.step(busy).0
            ))),
            None => Ok(redo),
        }
    }

    /// Gives the attempts that stood for runs which failed, and that may be taken up in turn.
    fn start_again(&mut self, redo: &Redo, attempts: Vec<Attempt>, outside: &mut Outside) -> Vec<Attempt> {
        (self.record.stop, self.record.note, self.record.retried) = (None, None, self.record.retried + 1);
        for &position in redo.wholly.iter().chain(&redo.partly) {
            self.abandon(position, outside);
            let gang = self.steps[position].gang;
            if let Some(gang) = gang {
                self.withdraw_gang(gang, outside);
                self.gangs[gang] = LiveGang::new(self.gangs[gang].steps.clone());
            }
            self.value_bytes -= self.steps[position].value_bytes;
            let items = self.steps[position].record.items.take().filter(|_| redo.partly.contains(&position));
            self.steps[position] =
                self.fresh_step(position, self.steps[position].duration_key, self.steps[position].remaining);
            self.steps[position].gang = gang;
            items.into_iter().for_each(|items| self.steps[position].set_items(items));
            self.save_step(position, outside);
        }
        let (mut kept, mut callers) = (Vec::new(), std::collections::BTreeMap::new());
        for mut attempt in attempts
            .into_iter()
            .filter(|attempt| redo.has(attempt.step) && !attempt.is_superseded && attempt.executor.is_none())
        {
            let is_partial = redo.partly.contains(&attempt.step);
            callers.remove(&(attempt.step, attempt.index));
            if is_partial && attempt.state() == State::Succeeded {
                kept.push(attempt);
                continue;
            }
            attempt.is_superseded = true;
            callers.extend(
                (is_partial && redo.reaches_children && attempt.child.is_some())
                    .then(|| ((attempt.step, attempt.index), attempt.clone())),
            );
            outside.effects.changes.attempts.insert(attempt.id, attempt);
        }
        self.replay(kept, Vec::new(), outside);
        self.recount();
        callers.into_values().collect()
    }

    /// For a step that has not ended.
    fn mark(&mut self, position: usize, state: State, note: &str, now: Time, outside: &mut Outside) {
        let steps = self.fellows(position);
        for &position in &steps {
            (self.steps[position].record.mark, self.steps[position].record.note) =
                (Some(state), Some(note.into()));
            self.save_step(position, outside);
        }
        self.halt(&steps, Cause::Cancelled, Some(note.into()), now, outside);
        steps.into_iter().for_each(|position| self.close_if_done(position, now, outside));
    }

    /// A mark must not be a way round an approval: the step's own, one in a run that it stands for, or one after it that may be skipped.
    fn require_way_past(&self, position: usize, state: State, rights: &Rights) -> Result<(), Refusal> {
        let later = self.graph.descendants(&[position]);
        let is_optional = |position: &usize| {
            let step = self.step(*position);
            step.condition.is_some() || step.task.each.is_some() || step.when == When::Failure
        };
        let may_be_skipped = state == State::Skipped || later.iter().any(is_optional);
        let passed: Vec<_> = later
            .into_iter()
            .filter(|_| may_be_skipped)
            .chain([position])
            .map(|position| self.task(position))
            .collect();
        let has_calls = passed.iter().any(|task| task.workflow.is_some());
        let called = self
            .plan
            .called
            .values()
            .filter(|_| has_calls)
            .flat_map(|one| one.manifest.tasks())
            .map(|(_, task)| task);
        passed.into_iter().chain(called).try_for_each(|task| self.require_approver(task, rights))
    }

    fn require_approver(&self, task: &Task, rights: &Rights) -> Result<(), Refusal> {
        rights.require(Role::Submitter, &self.record.queue)?;
        match task.approve.as_ref().filter(|approval| !approval.by.is_empty()) {
            Some(approval) if !rights.is_owner() && !approval.by.iter().any(|who| rights.is(who)) => {
                let names: Vec<_> = approval.by.iter().map(ToString::to_string).collect();
                Err(rights.refuse(
                    format!("is not among those who decide this: {}", names.join(", ")),
                    Some(&self.record.queue),
                ))
            }
            _ => Ok(()),
        }
    }
}

impl Core {
    fn history(&self, id: RunId, histories: Histories) -> Result<RunHistory, Refusal> {
        let changes = self.uncommitted();
        let history = changes.new_run(id).or_else(|| Some(changes.laid_over(histories(id)?)));
        history
            .filter(|_| !changes.deleted_runs.contains(&id))
            .ok_or_else(|| Refusal::NotFound(format!("there is no run {id}")))
    }

    /// Has `choose` say which steps of a run start again, be it live or ended.
    fn take_up(
        &mut self,
        id: RunId,
        histories: Histories,
        now: Time,
        choose: impl FnOnce(&LiveRun) -> Result<Redo, Refusal>,
    ) -> Result<(), Refusal> {
        let history = self.history(id, histories)?;
        let attempts = history.attempts.clone();
        let mut callers = Vec::new();
        if let Some(run) = self.runs.get(&id) {
            let redo = choose(run)?;
            self.change(id, |run, outside| callers = run.start_again(&redo, attempts, outside));
        } else {
            let (mut run, _) = LiveRun::restore(history, Vec::new(), &mut Outside::default());
            let redo = choose(&run)?;
            self.check_entry(&run.record.queue, 0, now)?;
            callers = run.start_again(&redo, attempts, &mut self.outside);
            (run.record.state, run.record.started_at, run.record.ended_at) = (State::Waiting, None, None);
            // Nobody needs telling that a repair is late.
            run.record.told = vec![Occasion::Late];
            if run.record.cleared != Cleared::Nothing {
                run.record.cleared_serials = run.last_serial;
            }
            (run.record.cleared, run.last_end, run.busy_at) = (Cleared::Nothing, None, now);
            self.take_in(run);
        }
        self.change(id, |run, outside| run.save(outside));
        self.outside.errands.push_back(Errand::Advance(id));
        callers.into_iter().for_each(|caller| self.take_up_child(caller, histories, now));
        Ok(())
    }

    /// Its steps that succeeded are kept too. If that cannot be, the task starts a new run in its turn.
    fn take_up_child(&mut self, caller: Attempt, histories: Histories, now: Time) {
        let Some(child) = caller.child.filter(|_| {
            self.runs.get(&caller.id.run).is_some_and(|run| run.task(caller.step).locks.is_empty())
        }) else {
            return;
        };
        if self.take_up(child, histories, now, |run| run.redo(Vec::new(), run.failed_steps()?)).is_err() {
            return;
        }
        let mut id = caller.id;
        self.change(id.run, |run, outside| {
            run.steps[caller.step].take_index(caller.index);
            let vigil =
                Attempt { child: Some(child), ..run.vigil(caller.step, Try::first(caller.index), now) };
            id = vigil.id;
            run.mark_started(caller.step, now, outside);
            outside.effects.changes.attempts.insert(id, vigil.clone());
            run.keep_vigil(vigil, outside);
        });
        self.change(child, |run, outside| {
            run.record.origin = neap_model::Origin::Parent(id);
            run.save(outside);
        });
    }

    fn require_own_life(&self, id: RunId, histories: Histories) -> Result<(), Refusal> {
        self.runs.get(&id).map_or(Ok(()), |run| require_batch(&run.record))?;
        match (!self.runs.contains_key(&id)).then(|| self.history(id, histories)).transpose()? {
            Some(RunHistory { run, .. }) if let Some(parent) = run.parent() => Err(Refusal::Conflict(
                format!("{id} is a step of {}; retry that, and it takes this one up", parent.run),
            )),
            Some(RunHistory { run, plan, .. }) if plan.serving.is_some() => require_batch(&run),
            Some(RunHistory { run, steps, .. }) if steps.is_empty() => {
                let due = run.due().time.plain();
                Err(Refusal::Conflict(format!(
                    "{id} never began; run `neap backfill {} --from {due} --to {due}`",
                    run.path()
                )))
            }
            Some(RunHistory { plan, .. }) if plan.guest.is_some() || plan.is_attached => {
                Err(Refusal::Conflict(format!("{id} lived only with what made it; submit that again")))
            }
            _ => Ok(()),
        }
    }

    /// Starts again what failed, or else the step `from`, and all that follows.
    pub fn retry(
        &mut self,
        id: RunId,
        from: Option<&Name>,
        histories: Histories,
        now: Time,
    ) -> Result<(), Refusal> {
        self.require_own_life(id, histories)?;
        self.take_up(id, histories, now, |run| match from {
            None => run.redo(Vec::new(), run.failed_steps()?),
            Some(step) => {
                let position = run.position(step)?;
                run.require_reachable(position).and_then(|()| run.redo(vec![position], Vec::new()))
            }
        })
    }

    /// Has a step end as `state` without running further. What follows it is decided afresh.
    pub fn mark(
        &mut self,
        rights: &Rights,
        (id, step): (RunId, &Name),
        state: State,
        histories: Histories,
        now: Time,
    ) -> Result<(), Refusal> {
        self.require_own_life(id, histories)?;
        let check = |run: &LiveRun| {
            let position = run.position(step)?;
            if run.legacy(position) == Legacy::Fine
                || run.steps[position].record.mark == Some(state) && run.legacy(position) != Legacy::Broken
            {
                return Err(Refusal::Conflict(format!(
                    "`{step}` of {id} has already {}",
                    if state == State::Skipped && run.legacy(position) != Legacy::Fine {
                        "been skipped"
                    } else {
                        "succeeded"
                    }
                )));
            }
            run.require_way_past(position, state, rights)
                .and(run.require_reachable(position))
                .map(|()| position)
        };
        let unended = self
            .runs
            .get(&id)
            .map(|run| check(run).map(|position| !run.steps[position].record.state.has_ended()));
        if !unended.transpose()?.unwrap_or(false) {
            self.take_up(id, histories, now, |run| {
                Ok(Redo { reaches_children: false, ..run.redo(Vec::new(), vec![check(run)?])? })
            })?;
        }
        let note = format!(
            "{} marked it {}",
            rights.user.name,
            if state == State::Skipped { "skipped" } else { "done" }
        );
        self.change(id, |run, outside| {
            _ = run.position(step).map(|position| run.mark(position, state, &note, now, outside))
        });
        Ok(())
    }

    /// Of the step that is named, or of the only one that waits for it.
    pub fn approve(
        &mut self,
        rights: &Rights,
        (id, step): (RunId, Option<&Name>),
        is_given: bool,
        comment: Option<&str>,
        now: Time,
    ) -> Result<(), Refusal> {
        let run = self.runs.get(&id).ok_or_else(|| Refusal::Conflict(format!("{id} has ended")))?;
        let named = step.map(|step| run.position(step)).transpose()?;
        let asking = run.vigils.values().filter(|vigil| {
            run.task(vigil.step).approve.is_some() && named.is_none_or(|named| named == vigil.step)
        });
        let asking: Vec<_> = asking.map(|vigil| (vigil.step, vigil.id.serial)).collect();
        let position = asking
            .first()
            .ok_or_else(|| {
                Refusal::Conflict(format!("no such step of {id} waits for approval; see `neap why {id}`"))
            })?
            .0;
        if asking.iter().any(|(other, _)| *other != position) {
            return Err(Refusal::Conflict(format!("several steps of {id} wait for approval; name one")));
        }
        run.require_approver(run.task(position), rights)?;
        let (cause, verb) = if is_given { (None, "approved") } else { (Some(Cause::Rejected), "rejected") };
        let message = format!(
            "{} {verb} it{}",
            rights.user.name,
            comment.map(|comment| format!(": {comment}")).unwrap_or_default()
        );
        self.change(id, |run, outside| {
            run.steps[position].record =
                StepRecord { note: Some(message.clone()), ..run.steps[position].record.clone() };
            run.save_step(position, outside);
            asking
                .iter()
                .for_each(|(_, serial)| run.end_vigil(*serial, cause, Some(message.clone()), now, outside));
        });
        Ok(())
    }
}
