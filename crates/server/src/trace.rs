//! The server's state and history as the documents of a trace. They hold sizes and times, and no commands. Pure.

use std::collections::BTreeMap;

use neap_core::Core;
use neap_model::RunHistory;
use neap_spec::{Manifest, Period, Queue, Resources, Step};
use serde_json::{Value, json};

fn with_size(mut document: Value, size: &Resources) -> Value {
    (document["cpu"], document["memory"], document["resources"]) =
        (json!(size.cpu), json!(size.memory), json!(size.named));
    document
}

pub(crate) fn setting(core: &Core) -> Vec<Value> {
    let nodes = core.nodes().map(|status| status.node);
    let nodes = nodes.map(|node| {
        with_size(
            json!({"kind": "Nodes", "name": node.name, "labels": node.labels, "taints": node.taints}),
            &node.size,
        )
    });
    // What closes a queue today must not refuse the work that it took in the past.
    let queues = core
        .catalog()
        .queues
        .values()
        .map(|queue| Manifest::Queue(Queue { draining: false, expires: None, ..queue.clone() }));
    nodes
        .chain(
            core.catalog()
                .pools
                .values()
                .cloned()
                .map(Manifest::Pool)
                .chain(queues)
                .map(|manifest| json!(manifest)),
        )
        .collect()
}

/// Each task that ran takes as long as its last attempt did. `None` if none ran.
pub(crate) fn arrival(RunHistory { run, plan, attempts, .. }: &RunHistory) -> Option<Value> {
    let mut ran = BTreeMap::<usize, (&Resources, BTreeMap<u32, Period>)>::new();
    for (attempt, ending) in attempts
        .iter()
        .filter(|attempt| attempt.executor.is_none())
        .filter_map(|attempt| Some((attempt, attempt.ending()?)))
    {
        let took = Period(ending.at.since(attempt.admitted_at).as_millis() as u64);
        ran.entry(attempt.step)
            .or_insert((&attempt.resources, BTreeMap::new()))
            .1
            .insert(attempt.index, took);
    }
    let step = |(position, (size, takes)): (&usize, &(&Resources, BTreeMap<u32, Period>))| {
        let (name, Step { after, task, .. }) = plan.workflow.step(*position);
        // It succeeds in the replay, so it must end within its timeout.
        let takes: Vec<_> = takes
            .values()
            .map(|took| task.timeout.map_or(*took, |timeout| Period(took.0.min(timeout.0 - 1))))
            .collect();
        let step = json!({"after": after, "count": takes.len(), "takes": takes, "gang": task.gang, "placement": task.placement, "timeout": task.timeout});
        (name.to_string(), with_size(step, size))
    };
    let steps: serde_json::Map<_, _> = ran.iter().map(step).collect();
    let (name, queue, user, priority) = (&run.name, &run.queue, &run.user, plan.workflow.priority);
    (!steps.is_empty()).then(|| json!({"kind": "Arrival", "name": name, "queue": queue, "user": user, "priority": priority, "at": run.created_at, "steps": steps}))
}
