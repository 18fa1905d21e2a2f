//! Pods that others have made and that wait for Neap: a driver's executors, and guests.

use neap_model::{Applicant, ApplicantKind, AttemptId};
use neap_spec::{Kubernetes, NodeRules, Placement, QueuePath, Selector};

use crate::objects::GATE;
use crate::seen::{Pod, condition};

/// The reason of the condition that a pod gets when it will never be placed. No autoscaler acts on it.
pub const REFUSED: &str = "RefusedByNeap";
const QUEUE: &str = "neap/queue";

pub fn is_gated(pod: &Pod) -> bool {
    pod.spec.scheduling_gates.iter().any(|gate| gate.name == GATE)
}

pub fn is_waiting(pod: &Pod, settings: &Kubernetes) -> bool {
    let is_refused = condition(&pod.status.conditions, "PodScheduled")
        .is_some_and(|scheduled| scheduled.reason == REFUSED);
    let is_ours =
        is_gated(pod) || pod.spec.scheduler_name == settings.name && pod.spec.scheduling_gates.is_empty();
    is_ours && pod.spec.node_name.is_empty() && pod.metadata.deletion_timestamp.is_none() && !is_refused
}

/// What it asks for that Neap could only ignore.
fn unmodelled<'a>(pod: &'a Pod, settings: &Kubernetes) -> Option<&'a str> {
    let spec = &pod.spec;
    let containers = || spec.containers.iter().chain(&spec.init_containers);
    let is_known = |name: &&String| {
        ["cpu", "memory"].contains(&name.as_str()) || settings.resources.values().any(|known| known == *name)
    };
    let stated = [
        ("an affinity", !spec.affinity.is_empty()),
        ("a topology spread", !spec.topology_spread_constraints.is_empty()),
        ("a device claim", !spec.resource_claims.is_empty()),
        (
            "a volume claim",
            spec.volumes.iter().any(|volume| volume.persistent_volume_claim.or(volume.ephemeral).is_some()),
        ),
        ("a host port", containers().flat_map(|container| &container.ports).any(|port| port.host_port > 0)),
    ];
    let unknown =
        containers().flat_map(|container| container.resources.requests.keys()).find(|name| !is_known(name));
    stated.into_iter().find(|(_, is_stated)| *is_stated).map(|(what, _)| what).or(unknown.map(String::as_str))
}

/// `driver` is the attempt whose pod owns it, and `tenant` that of its namespace. An error is why it is refused.
pub fn applicant(
    pod: &Pod,
    driver: Option<AttemptId>,
    tenant: &QueuePath,
    settings: &Kubernetes,
) -> Result<Applicant, String> {
    if let Some(what) = unmodelled(pod, settings).filter(|_| !is_gated(pod)) {
        return Err(format!("Neap cannot place a pod that asks for {what}"));
    }
    let kind = match driver {
        Some(_) if !pod.spec.node_selector.is_empty() => {
            return Err("an executor goes by its task's `placement`".into());
        }
        Some(driver) => ApplicantKind::Executor {
            driver,
            id: pod.label("spark-exec-id").unwrap_or(&pod.metadata.name).into(),
        },
        None if is_gated(pod) => return Err("only a driver's executors may have Neap's gate".into()),
        None => {
            let queue = pod.metadata.annotations.get(QUEUE).map(|queue| queue.parse()).transpose();
            let required =
                pod.spec.node_selector.iter().map(|(label, value)| (label.clone(), vec![value.clone()]));
            let tolerated = pod
                .spec
                .tolerations
                .iter()
                .map(|one| one.key.clone())
                .filter(|key| !key.starts_with("node.kubernetes.io/"));
            let nodes = NodeRules {
                required: Selector(required.collect()),
                tolerate: tolerated.collect(),
                ..NodeRules::default()
            };
            ApplicantKind::Guest {
                tenant: tenant.clone(),
                queue: queue.map_err(|invalid| format!("`{QUEUE}`: {invalid}"))?,
                placement: Placement { nodes, ..Placement::default() }.into(),
            }
        }
    };
    Ok(Applicant { pod: pod.id(), resources: pod.size(settings), kind })
}
