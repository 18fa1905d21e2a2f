//! The fields of pods, nodes and namespaces that Neap reads. A cluster's every pod passes through here, so they are few.

use std::collections::BTreeMap;

use neap_model::{PODS, PodId};
use neap_spec::{Cpu, Kubernetes, Memory, Name, Resources, Time};
use serde::Deserialize;
use serde::de::IgnoredAny;

macro_rules! objects {
    ($($name:ident { $($(#[$note:meta])* $field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$note])* pub $field: $type,)* }
    )*};
}

pub type Texts = BTreeMap<String, String>;

objects! {
    Metadata {
        name: String,
        namespace: String,
        uid: String,
        labels: Texts,
        annotations: Texts,
        creation_timestamp: Option<Time>,
        owner_references: Vec<Owner>,
        /// When it will be killed, which is its grace after it was asked to go.
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: i64,
    }
    Owner { kind: String, uid: String, }
    Namespace { metadata: Metadata, }
    Condition { r#type: String, status: String, reason: String, message: String, last_transition_time: Option<Time>, }
    Taint { key: String, effect: String, }
    Node { metadata: Metadata, spec: NodeSpec, status: NodeStatus, }
    NodeSpec { unschedulable: bool, taints: Vec<Taint>, }
    NodeStatus { allocatable: Texts, conditions: Vec<Condition>, }
    Pod { metadata: Metadata, spec: PodSpec, status: PodStatus, }
    PodSpec {
        node_name: String,
        scheduler_name: String,
        scheduling_gates: Vec<Gate>,
        containers: Vec<Container>,
        init_containers: Vec<Container>,
        overhead: Texts,
        resources: Requirements,
        node_selector: Texts,
        tolerations: Vec<Taint>,
        volumes: Vec<Volume>,
        affinity: BTreeMap<String, IgnoredAny>,
        topology_spread_constraints: Vec<IgnoredAny>,
        resource_claims: Vec<IgnoredAny>,
    }
    Gate { name: String, }
    Container { name: String, restart_policy: String, resources: Requirements, ports: Vec<Port>, }
    Requirements { requests: Texts, }
    Port { host_port: u16, }
    Volume { persistent_volume_claim: Option<IgnoredAny>, ephemeral: Option<IgnoredAny>, }
    PodStatus {
        phase: String,
        reason: String,
        message: String,
        #[serde(rename = "podIP")]
        pod_ip: String,
        conditions: Vec<Condition>,
        container_statuses: Vec<ContainerStatus>,
        init_container_statuses: Vec<ContainerStatus>,
    }
    ContainerStatus { name: String, state: ContainerState, }
    ContainerState { waiting: Option<Detail>, running: Option<Detail>, terminated: Option<Detail>, }
    Detail { reason: String, message: String, exit_code: i32, started_at: Option<Time>, finished_at: Option<Time>, }
}

/// A Kubernetes quantity, such as `500m`, `1.5Gi` or `1e3`.
fn quantity(text: &str) -> f64 {
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power = |letters: &str| letters.find(suffix.chars().next()?).map(|at| at as i32);
    let factor = match suffix.ends_with('i') {
        true => power(" KMGTPE").map(|power| 1024f64.powi(power)),
        false => power("num kMGTPE").map(|power| 1000f64.powi(power - 3)),
    };
    number.parse().unwrap_or(0.0) * factor.unwrap_or(1.0)
}

/// Only the resources that Neap knows.
pub fn resources(amounts: &Texts, settings: &Kubernetes) -> Resources {
    // The margin keeps `700m` from being rounded up to 701.
    let amount =
        |name: &str, units: f64| amounts.get(name).map(|text| (quantity(text) * units - 1e-6).ceil() as u64);
    let named =
        settings.resources.iter().filter_map(|(ours, theirs)| Some((ours.clone(), amount(theirs, 1.0)?)));
    Resources {
        cpu: Cpu(amount("cpu", 1000.0).unwrap_or(0)),
        memory: Memory(amount("memory", 1.0).unwrap_or(0)),
        named: named
            .chain(amount(PODS, 1.0).map(|pods| (Name::like(PODS), pods)))
            .filter(|(_, count)| *count > 0)
            .collect(),
    }
}

pub fn condition<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.r#type == kind)
}

impl Pod {
    pub fn id(&self) -> PodId {
        let Metadata { namespace, name, uid, .. } = &self.metadata;
        PodId { namespace: namespace.clone(), name: name.clone(), uid: uid.clone() }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.get(key).map(String::as_str)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// As the kubelet counts it: sidecars run beside all that follows them, and other init containers one at a time.
    pub fn size(&self, settings: &Kubernetes) -> Resources {
        let (mut total, mut peak) = (Resources::default(), Resources::default());
        for container in &self.spec.init_containers {
            let mut with_it = total.clone();
            with_it += &resources(&container.resources.requests, settings);
            peak.widen(&with_it);
            if container.restart_policy == "Always" {
                total = with_it;
            }
        }
        self.spec
            .containers
            .iter()
            .for_each(|container| total += &resources(&container.resources.requests, settings));
        total.widen(&peak);
        total.widen(&resources(&self.spec.resources.requests, settings));
        total += &resources(&self.spec.overhead, settings);
        total.named.insert(Name::like(PODS), 1);
        total
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_as_large_as_the_kubelet_takes_it_to_be() {
        let container = |cpu: &str, memory: &str, restart: &str| json!({"restartPolicy": restart, "resources": {"requests": {"cpu": cpu, "memory": memory}}});
        let spec = json!({
            "initContainers": [container("100m", "1Mi", "Always"), container("2", "1k", ""), container("1e-1", "1Mi", "Always")],
            "containers": [container("700m", "1.5Gi", ""), {"resources": {"requests": {"nvidia.com/gpu": "2"}}}],
            "overhead": {"cpu": "250000u", "memory": "1M"},
        });
        let size = serde_json::from_value::<Pod>(json!({"spec": spec})).unwrap().size(&Kubernetes::default());
        assert_eq!((size.cpu, size.memory), (Cpu(2350), Memory((1538 << 20) + 1_000_000)));
        assert_eq!(size.named.values().collect::<Vec<_>>(), [&2, &1]);
    }
}
