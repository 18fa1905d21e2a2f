//! The objects that Neap makes, as JSON.

mod driver;
mod placement;
mod pod;
mod service;
mod tenant;

use neap_model::{Launch, PodId, Program};
use neap_spec::QueuePath;
use serde_json::{Value, json};

pub use self::placement::placeholder;
pub use self::pod::{Made, Maker};
pub use self::service::{SERVICE, SERVING};
pub use self::tenant::{TENANT, inside_namespace, namespace};

/// On namespaces and pods, with this Neap's name.
pub const SCHEDULER: &str = "neap/scheduler";
pub const ATTEMPT: &str = "neap/attempt";
pub const PLACEHOLDER: &str = "neap/placeholder";
/// Keeps kube-scheduler from a pod until its queue has admitted it.
pub const GATE: &str = "neap/quota";
pub const KEEPER: &str = "neap-keep";
/// Where a pod has its `work`, `logs` and `events`.
pub const ROOT: &str = "/neap";

/// A tenant whose name would not do, or could be taken for another's, gets a hash. No plain name has `--`.
pub fn namespace_of(tenant: &QueuePath, neap: &str) -> String {
    let parts = tenant.as_str().split(|c: char| !c.is_ascii_lowercase() && !c.is_ascii_digit());
    let plain: String =
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-").chars().take(30).collect();
    match plain == tenant.as_str() {
        true => format!("{neap}-{plain}"),
        false => format!("{neap}-{plain}--{}", &neap_blobs::digest_of(tenant.as_str()).as_str()[..10]),
    }
}

/// No user's text is in it, so it is always valid.
pub fn pod_name(launch: &Launch) -> String {
    format!("{}-{}", launch.attempt, launch.stamp)
}

/// That in which the task itself runs.
pub fn container(program: &Program) -> Option<&'static str> {
    match program {
        Program::Command(_) | Program::Own(_) => Some("task"),
        Program::Spark(_) => Some("spark-kubernetes-driver"),
        Program::Executor => Some(driver::EXECUTOR),
        Program::Guest => None,
    }
}

pub fn path(pod: &PodId) -> String {
    format!("{}/{}", crate::api::pods(&pod.namespace), pod.name)
}

/// So that it goes when the pod does.
pub fn owned_by(mut object: Value, pod: &PodId) -> Value {
    object["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}]);
    object
}

fn object(version: &str, kind: &str, (namespace, name): (&str, &str), mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = (version.into(), kind.into());
    (fields["metadata"]["namespace"], fields["metadata"]["name"]) = (namespace.into(), name.into());
    fields
}

/// To a list, which need not be there yet.
fn push(list: &mut Value, items: impl IntoIterator<Item = Value>) {
    for item in items {
        match &mut *list {
            Value::Array(list) => list.push(item),
            empty => *empty = json!([item]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tenant_has_a_valid_namespace_of_its_own() {
        let long = "a".repeat(29);
        let tenants =
            ["a-b", "a/b", "a--b", "A-b", "日次", "零售", "7", &format!("{long}-x"), &format!("{long}-y")];
        let names = tenants.map(|tenant| namespace_of(&tenant.parse().unwrap(), &"n".repeat(20)));
        assert_eq!(names[0], format!("{}-a-b", "n".repeat(20)));
        for (at, name) in names.iter().enumerate() {
            let is_valid = name.len() <= 63
                && !name.ends_with('-')
                && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'));
            assert!(is_valid && !names[..at].contains(name), "{name}");
        }
    }
}
