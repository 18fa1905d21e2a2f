//! From stored records to what the API shows. Pure.

use neap_api::{self as api, Action, Event};
use neap_core::{StepWait, Waiting};
use neap_model::{Attempt, Changes, Definition, Phase, Plan, Run, RunHistory};
use neap_spec::{Cause, FullPath, Manifest, Name, QueuePath, RunId, State};
use serde_json::Value;

pub(crate) fn summary(run: &Run) -> api::Run {
    api::Run {
        id: run.id,
        name: run.name.clone(),
        queue: run.queue.clone(),
        user: run.user.clone(),
        state: run.state,
        waiting: None,
        cause: run.stop.filter(|_| run.state != State::Succeeded),
        created_at: run.created_at,
        started_at: run.started_at,
        ended_at: run.ended_at,
        ui: None,
        params: Default::default(),
        steps: Vec::new(),
    }
}

pub(crate) fn run(history: &RunHistory) -> api::Run {
    let steps =
        history.plan.workflow.steps.iter().zip(&history.steps).map(|((name, step), state)| api::Step {
            name: name.clone(),
            state: *state,
            after: step.after.clone(),
            count: step.task.count(),
            attempts: Vec::new(),
            executors: Vec::new(),
        });
    let mut steps: Vec<_> = steps.collect();
    for record in &history.attempts {
        let api::Step { attempts, executors, .. } = &mut steps[record.step];
        if record.executor.is_some() { executors } else { attempts }.push(attempt(record));
    }
    api::Run { params: history.plan.params.clone(), steps, ..summary(&history.run) }
}

pub(crate) fn attempt(attempt: &Attempt) -> api::Attempt {
    let ending = attempt.ending();
    api::Attempt {
        serial: attempt.id.serial,
        step: attempt.step_name.clone(),
        index: attempt.index,
        attempt: attempt.number,
        state: attempt.state(),
        exit_code: ending.and_then(|ending| ending.exit_code),
        cause: ending.and_then(|ending| ending.cause),
        message: ending.and_then(|ending| ending.message.clone()),
        node: attempt.node.clone(),
        pid: attempt.start().map(|start| start.pid).filter(|pid| *pid != 0),
        pod: attempt.pod.as_ref().map(|pod| format!("{}/{}", pod.namespace, pod.name)),
        executor: attempt.executor.as_ref().map(|executor| executor.id.clone()),
        devices: attempt.devices.clone(),
        started_at: attempt.start().map_or(attempt.admitted_at, |start| start.at),
        ended_at: ending.map(|ending| ending.at),
        retry_at: if let Phase::Ended { retry_at, .. } = attempt.phase { retry_at } else { None },
        application: None,
        driver: None,
        launch: None,
    }
}

/// `may_see` says whose runs may be named.
pub(crate) fn wait(
    StepWait { step, tasks, waiting, explanation, holders }: StepWait,
    may_see: impl Fn(&QueuePath) -> bool,
) -> api::Reason {
    let mut reason = reason(step, State::Waiting, tasks, waiting.to_string(), waiting.hint());
    if let Waiting::RunLimit { ahead, .. } = waiting {
        reason.place = Some(ahead as u64 + 1);
    }
    let holder = |holder: neap_core::Holder| {
        let is_seen = may_see(&holder.queue);
        api::Holder {
            run: is_seen.then_some(holder.run),
            queue: is_seen.then_some(holder.queue),
            resources: holder.resources,
        }
    };
    reason.holders = holders.into_iter().map(holder).collect();
    let Some(explanation) = explanation else { return reason };
    api::Reason {
        place: Some(explanation.ahead + 1),
        has_reservation: explanation.has_reservation,
        estimated_start: explanation.start,
        reclaims_at: explanation.reclaims_at,
        hint: reason.hint.filter(|_| explanation.reclaims_at.is_none()),
        ..reason
    }
}

fn reason(step: Name, state: State, tasks: u32, reason: String, hint: Option<String>) -> api::Reason {
    let (holders, place, has_reservation, estimated_start, reclaims_at) = Default::default();
    api::Reason {
        step,
        state,
        tasks,
        reason,
        hint,
        holders,
        place,
        has_reservation,
        estimated_start,
        reclaims_at,
    }
}

pub(crate) fn preview(plan: &Plan, reasons: Vec<api::Reason>) -> api::Preview {
    let steps = plan.workflow.steps.iter().map(|(name, step)| api::PreviewStep {
        name: name.clone(),
        after: step.after.clone(),
        count: step.task.count(),
        resources: neap_core::task_size(&step.task, plan),
        launch: None,
        obstacle: None,
    });
    let (name, queue) = (plan.workflow.name.clone(), plan.workflow.queue.clone());
    api::Preview { name, queue, params: plan.params.clone(), steps: steps.collect(), reasons }
}

/// The steps that failed, each by its first failed task, and those that were skipped.
pub(crate) fn failures(run: &api::Run) -> Vec<api::Reason> {
    let of_step = |step: &api::Step| {
        let mut failed = step
            .attempts
            .iter()
            .filter(|attempt| attempt.state == State::Failed && attempt.retry_at.is_none());
        let (state, tasks, text, hint) = match failed.next() {
            Some(first) => {
                let which = if step.count > 1 { format!("index {}: ", first.index) } else { String::new() };
                let tries =
                    if first.attempt > 1 { format!(", at attempt {}", first.attempt) } else { String::new() };
                let hint = match first.cause {
                    Some(Cause::Oom) => Some("raise `memory`".into()),
                    Some(Cause::Timeout) => Some("raise `timeout`".into()),
                    Some(Cause::Preempted) => {
                        Some("give its queue a `guarantee`, or the run a higher `priority`".into())
                    }
                    Some(Cause::Start | Cause::Lost | Cause::Disk) => None,
                    _ => Some(format!("read its output with `neap logs {} {}`", run.id, step.name)),
                };
                (State::Failed, 1 + failed.count() as u32, format!("{which}{}{tries}", first.verdict()), hint)
            }
            None if step.state == State::Skipped => {
                (step.state, step.count, "a step before it failed".into(), None)
            }
            None => return None,
        };
        Some(reason(step.name.clone(), state, tasks, text, hint))
    };
    run.steps.iter().filter_map(of_step).collect()
}

pub(crate) fn definition(definition: &Definition) -> Option<api::Definition> {
    let path = definition.manifest.path()?;
    let (version, applied_at, manifest) =
        (definition.version, definition.applied_at, definition.manifest.clone());
    Some(api::Definition {
        name: path.name,
        queue: path.queue,
        version,
        applied_at,
        applied_by: definition.applied_by.clone(),
        manifest,
    })
}

pub(crate) fn applied(applied: &neap_core::Applied) -> api::Applied {
    let json = |manifest: &Manifest| serde_json::to_value(manifest).unwrap_or_default();
    let mut changes = Vec::new();
    applied
        .before
        .iter()
        .for_each(|before| differences("", &json(before), &json(&applied.after), &mut changes));
    changes.extend(applied.files_differ.then(|| "the uploaded files differ".into()));
    let action = match &applied.before {
        None => Action::Created,
        Some(_) if changes.is_empty() => Action::Unchanged,
        Some(_) => Action::Updated,
    };
    api::Applied { kind: applied.after.kind().into(), name: applied.after.full_name(), action, changes }
}

fn differences(field: &str, before: &Value, after: &Value, found: &mut Vec<String>) {
    match (before, after) {
        (Value::Object(old), Value::Object(new)) => {
            for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
                differences(
                    format!("{field}.{key}").trim_start_matches('.'),
                    &before[key],
                    &after[key],
                    found,
                );
            }
        }
        _ if before == after => {}
        _ => {
            let shown = |value: &Value| if value.is_null() { "none".into() } else { value.to_string() };
            found.push(format!("{field}: {} → {}", shown(before), shown(after)));
        }
    }
}

/// Each with the run that it is about. A run is announced before its steps, and its end after theirs.
pub(crate) fn events(changes: &Changes) -> impl Iterator<Item = (Option<RunId>, Event)> {
    let changed = |kind: &str, name: String, exists: bool| {
        (
            None,
            Event::Changed {
                kind: kind.into(),
                name,
                action: if exists { Action::Updated } else { Action::Deleted },
            },
        )
    };
    let queues =
        changes.queues.iter().map(move |(path, queue)| changed("queue", path.to_string(), queue.is_some()));
    let queues = queues.chain(
        changes.pools.iter().map(move |(name, pool)| changed("pool", name.to_string(), pool.is_some())),
    );
    let queues =
        queues.chain(changes.cordons.keys().map(move |name| changed("node", name.to_string(), true)));
    let runtimes =
        changes.runtimes.iter().map(move |(name, one)| changed("runtime", name.to_string(), one.is_some()));
    let clusters =
        changes.clusters.iter().map(move |(name, one)| changed("cluster", name.to_string(), one.is_some()));
    let queues = queues.chain(runtimes).chain(clusters);
    let definitions = changes.definitions.iter();
    let definitions =
        definitions.map(move |(path, stored)| changed("definition", path.to_string(), stored.is_some()));
    let runs = |has_ended| {
        let runs = changes.runs.values().filter(move |run| run.state.has_ended() == has_ended);
        runs.map(|run| (Some(run.id), Event::Run { run: summary(run).into() }))
    };
    let attempts = changes.attempts.iter();
    let attempts = attempts
        .map(|(id, record)| (Some(id.run), Event::Attempt { run: id.run, attempt: attempt(record).into() }));
    let steps = |has_ended| {
        let steps = changes.steps.iter().filter(move |(_, (_, state))| state.has_ended() == has_ended);
        steps.map(|((run, _), (step, state))| {
            (Some(*run), Event::Step { run: *run, step: step.clone(), state: *state })
        })
    };
    let deleted = changes.deleted_runs.iter().map(move |run| changed("run", run.to_string(), false));
    queues
        .chain(definitions)
        .chain(runs(false))
        .chain(attempts)
        .chain(steps(true))
        .chain(steps(false))
        .chain(runs(true))
        .chain(deleted)
}

/// The queue whose viewers may hear of an event. With none, only server admins may.
pub(crate) fn queue_of(event: &Event, changes: &Changes, core: &neap_core::Core) -> Option<QueuePath> {
    match event {
        Event::Run { run } => Some(run.queue.clone()),
        Event::Step { run, .. } | Event::Attempt { run, .. } => {
            core.queue_of(*run).or_else(|| Some(&changes.runs.get(run)?.queue)).cloned()
        }
        Event::Changed { kind, name, .. } => match kind.as_str() {
            "queue" => name.parse().ok(),
            "definition" => name.parse().ok().map(|path: FullPath| path.queue),
            // All that is left of a deleted run is the note of its deletion.
            "run" => {
                let mut notes = changes.tenancy.audit.iter();
                notes.find(|note| note.action == "delete run" && note.target == *name)?.queue.clone()
            }
            _ => None,
        },
        _ => None,
    }
}
