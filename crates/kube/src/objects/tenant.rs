//! A tenant's namespace, and what fences it in.

use neap_spec::{Kubernetes, QueuePath};
use serde_json::{Value, json};

use super::{SCHEDULER, namespace_of, object};

/// The annotation that says whose a namespace is.
pub const TENANT: &str = "neap/tenant";
/// The service account of drivers, which alone may make pods.
pub(super) const DRIVER: &str = "driver";
const RBAC: &str = "rbac.authorization.k8s.io";
/// Queues limit what runs. This limits what a driver can heap up in etcd.
const MOST_OBJECTS: u32 = 20_000;

pub fn namespace(tenant: &QueuePath, settings: &Kubernetes) -> Value {
    let labels = json!({SCHEDULER: settings.name, "pod-security.kubernetes.io/enforce": "baseline"});
    let metadata = json!({"name": namespace_of(tenant, &settings.name), "labels": labels, "annotations": {TENANT: tenant}});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
}

/// In the order in which they can be made: the first gives the server its rights there.
pub fn inside_namespace(namespace: &str, settings: &Kubernetes) -> Vec<Value> {
    let rbac = |kind, name, fields| object(&format!("{RBAC}/v1"), kind, (namespace, name), fields);
    let binding = |name, (kind, role): (&str, &str), (home, account): (&str, &str)| {
        let subject = json!({"kind": "ServiceAccount", "namespace": home, "name": account});
        rbac(
            "RoleBinding",
            name,
            json!({"roleRef": {"apiGroup": RBAC, "kind": kind, "name": role}, "subjects": [subject]}),
        )
    };
    let account = |name| {
        object("v1", "ServiceAccount", (namespace, name), json!({"automountServiceAccountToken": false}))
    };
    let rule = |resources: &[&str], verbs: &str| json!({"apiGroups": [""], "resources": resources, "verbs": Vec::from_iter(verbs.split(' '))});
    let rules = [
        rule(&["pods"], "get list watch create patch delete deletecollection"),
        rule(&["configmaps"], "create deletecollection"),
        rule(&["services", "persistentvolumeclaims"], "list deletecollection"),
    ];
    let limits = json!({"count/pods": MOST_OBJECTS, "count/configmaps": MOST_OBJECTS});
    let of_server = settings
        .namespace
        .iter()
        .map(|home| json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": home}}}));
    let callers: Vec<_> = of_server.chain([json!({"podSelector": {}})]).collect();
    let policy =
        json!({"spec": {"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [{"from": callers}]}});
    let servers = settings.namespace.iter().map(|home| {
        binding("server", ("ClusterRole", &format!("{}-in-tenant", settings.name)), (home, &settings.name))
    });
    let others = [
        account("default"),
        account(DRIVER),
        rbac("Role", DRIVER, json!({"rules": rules})),
        binding(DRIVER, ("Role", DRIVER), (namespace, DRIVER)),
        object("networking.k8s.io/v1", "NetworkPolicy", (namespace, "tenant"), policy),
        object("v1", "ResourceQuota", (namespace, "tenant"), json!({"spec": {"hard": limits}})),
    ];
    servers.chain(others).collect()
}
