//! From stored records to what the API shows. Pure.

use neap_api::{self as api, Action, Event};
use neap_core::{StepWait, Waiting};
use neap_model::{Attempt, Changes, Cleared, Definition, Origin, Phase, Plan, Run, RunHistory};
use neap_spec::{Cause, FullPath, Manifest, Name, QueuePath, RunId, State, Time};
use serde_json::Value;

const NAMED_FILES: usize = 20;

pub(crate) fn summary(run: &Run) -> api::Run {
    api::Run {
        id: run.id,
        name: run.name.clone(),
        queue: run.queue.clone(),
        user: run.user.clone(),
        state: run.state,
        waiting: None,
        cause: run.stop.filter(|_| run.state != State::Succeeded),
        note: run.note.clone(),
        trigger: match run.origin {
            Origin::Manual => api::Trigger::Manual,
            Origin::Schedule => api::Trigger::Schedule,
            Origin::Backfill { .. } => api::Trigger::Backfill,
            Origin::Parent(_) => api::Trigger::Parent,
            Origin::Service { .. } => api::Trigger::Service,
        },
        parent: run.parent().map(|parent| parent.run),
        version: run.version,
        due_time: run.due.as_ref().map(|due| due.time),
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
        history.plan.workflow.steps.iter().zip(&history.steps).map(|((name, step), record)| api::Step {
            name: name.clone(),
            state: record.state,
            note: record.note.clone(),
            items: record.items.as_deref().map(Vec::from),
            after: step.after.clone(),
            count: record.items.as_ref().map_or(step.task.count(), |items| items.len() as u32),
            attempts: Vec::new(),
            executors: Vec::new(),
        });
    let mut steps: Vec<_> = steps.collect();
    for record in &history.attempts {
        let api::Step { attempts, executors, count, .. } = &mut steps[record.step];
        // A service's run has as many as it has come to.
        *count = (*count).max(record.instance.as_ref().map_or(0, |instance| instance.count));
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
        values: ending.map(|ending| ending.values.clone()).unwrap_or_default(),
        memory: attempt.memory,
        twin: attempt.is_twin,
        superseded: attempt.is_superseded,
        child: attempt.child,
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
        let mut failed = step.attempts.iter().filter(|attempt| {
            attempt.state == State::Failed
                && attempt.retry_at.is_none()
                && !attempt.superseded
                && step.state != State::Succeeded
        });
        let (state, tasks, text, hint) = match failed.next() {
            Some(first) => {
                let which = match step.items.as_ref().and_then(|items| items.get(first.index as usize)) {
                    Some(item) => format!("{item}: "),
                    None if step.count > 1 => format!("index {}: ", first.index),
                    None => String::new(),
                };
                let tries =
                    if first.attempt > 1 { format!(", at attempt {}", first.attempt) } else { String::new() };
                let hint = match first.cause {
                    Some(Cause::Oom) => Some("raise `memory`, or let it grow with `retry_memory`".into()),
                    Some(Cause::Timeout) => Some("raise `timeout`".into()),
                    Some(Cause::Preempted) => {
                        Some("give its queue a `guarantee`, or the run a higher `priority`".into())
                    }
                    Some(Cause::Start | Cause::Lost | Cause::Disk | Cause::Rejected) => None,
                    Some(Cause::Child) => first.child.map(|child| format!("see `neap why {child}`")),
                    _ => Some(format!("read its output with `neap logs {} {}`", run.id, step.name)),
                };
                (State::Failed, 1 + failed.count() as u32, format!("{which}{}{tries}", first.verdict()), hint)
            }
            None if matches!(step.state, State::Skipped | State::Failed) => {
                (step.state, step.count, step.note.clone().unwrap_or("a step before it failed".into()), None)
            }
            None => return None,
        };
        Some(reason(step.name.clone(), state, tasks, text, hint))
    };
    run.steps.iter().filter_map(of_step).collect()
}

/// With what the core says of its schedule.
pub(crate) fn definition(
    definition: &Definition,
    (paused, next_due_time): (bool, Option<Time>),
) -> api::Definition {
    let (FullPath { queue, name }, Definition { version, applied_at, applied_by, manifest, .. }) =
        (definition.path(), definition);
    api::Definition {
        name,
        queue,
        version: *version,
        applied_at: *applied_at,
        applied_by: applied_by.clone(),
        paused,
        next_due_time,
        manifest: manifest.clone(),
    }
}

pub(crate) fn applied(applied: &neap_core::Applied) -> api::Applied {
    let json = |manifest: &Manifest| serde_json::to_value(manifest).unwrap_or_default();
    let mut changes = Vec::new();
    applied
        .before
        .iter()
        .for_each(|before| differences("", &json(before), &json(&applied.after), &mut changes));
    changes.extend(applied.files.iter().take(NAMED_FILES).map(|path| format!("the file {path} differs")));
    changes.extend(
        (applied.files.len() > NAMED_FILES)
            .then(|| format!("{} more files differ", applied.files.len() - NAMED_FILES)),
    );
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
        let runs = changes
            .runs
            .values()
            .filter(move |run| run.state.has_ended() == has_ended && run.cleared == Cleared::Nothing);
        runs.map(|run| (Some(run.id), Event::Run { run: summary(run).into() }))
    };
    let attempts = changes.attempts.iter();
    let attempts = attempts
        .map(|(id, record)| (Some(id.run), Event::Attempt { run: id.run, attempt: attempt(record).into() }));
    let steps = |has_ended| {
        let steps = changes.steps.iter().filter(move |(_, (_, step))| step.state.has_ended() == has_ended);
        steps.map(|((run, _), (name, step))| {
            let (count, note) = (step.items.as_ref().map(|items| items.len() as u32), step.note.clone());
            (Some(*run), Event::Step { run: *run, step: name.clone(), state: step.state, count, note })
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
        Event::Service { service } => Some(service.queue.clone()),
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
