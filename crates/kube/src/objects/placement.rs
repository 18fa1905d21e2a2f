//! Neap's rules about nodes in Kubernetes' words, for kube-scheduler and for autoscalers.

use neap_model::Wish;
use neap_spec::{Kubernetes, NODE_LABEL, NodeRules, Placement, Pool, Selector};
use serde_json::{Value, json};

use super::pod::requirements;
use super::{PLACEHOLDER, SCHEDULER, object, push};

fn key(label: &str) -> &str {
    if label == NODE_LABEL { "kubernetes.io/hostname" } else { label }
}

fn terms<'a>(selector: &'a Selector, operator: &'a str) -> impl Iterator<Item = Value> {
    selector
        .0
        .iter()
        .map(move |(label, values)| json!({"key": key(label), "operator": operator, "values": values}))
}

/// Keeps a pod to the nodes that meet the rules and, if there are pools, are in one of them.
pub(super) fn confine(spec: &mut Value, rules: &NodeRules, pools: &[Pool]) {
    let any = json!({"key": "kubernetes.io/hostname", "operator": "Exists"});
    let term = |pool: &Selector| {
        let all = terms(&rules.required, "In").chain(terms(&rules.exclude, "NotIn")).chain(terms(pool, "In"));
        json!({"matchExpressions": all.chain([any.clone()]).collect::<Vec<_>>()})
    };
    let mut choices: Vec<_> = pools.iter().map(|pool| term(&pool.nodes)).collect();
    choices.extend(pools.is_empty().then(|| term(&Selector::default())));
    let preferred: Vec<_> = terms(&rules.prefer, "In")
        .map(|term| json!({"weight": 50, "preference": {"matchExpressions": [term]}}))
        .collect();
    spec["affinity"]["nodeAffinity"] = json!({
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": choices},
        "preferredDuringSchedulingIgnoredDuringExecution": preferred,
    });
    let tolerated = pools.iter().flat_map(|pool| &pool.tolerate).chain(&rules.tolerate);
    push(&mut spec["tolerations"], tolerated.map(|key| json!({"key": key, "operator": "Exists"})));
}

/// `unique` and `spread`, among the pods that are selected so.
pub(super) fn keep_apart(spec: &mut Value, placement: &Placement, fellows: &Value) {
    let unique: Vec<_> = placement
        .max_per
        .keys()
        .map(|label| json!({"topologyKey": key(label), "labelSelector": fellows}))
        .collect();
    spec["affinity"]["podAntiAffinity"] = json!({"requiredDuringSchedulingIgnoredDuringExecution": unique});
    let even = |label: &String| json!({"topologyKey": key(label), "labelSelector": fellows, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"});
    push(&mut spec["topologySpreadConstraints"], placement.spread.iter().map(even));
}

/// A pod that is never bound, and has the shape of a task that waits for an elastic pool to grow.
pub fn placeholder(wish: &Wish, place: (&str, &str), settings: &Kubernetes) -> Value {
    let container = json!({"name": "placeholder", "image": "never-pulled", "resources": requirements(&wish.resources, None, settings)});
    let mut spec = json!({"schedulerName": settings.name, "containers": [container]});
    confine(&mut spec, &wish.nodes, std::slice::from_ref(&wish.pool));
    object(
        "v1",
        "Pod",
        place,
        json!({"metadata": {"labels": {SCHEDULER: settings.name, PLACEHOLDER: "true"}}, "spec": spec}),
    )
}
