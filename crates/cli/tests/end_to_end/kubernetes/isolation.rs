//! What tenants' code, and the server itself, can and cannot do in the cluster.

use serde_json::json;

use super::{BUSYBOX, Kube};
use crate::harness::{Neap, until};

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_driver_can_make_only_plain_pods_and_the_server_only_its_tenants_things() {
    let kube = Kube::with_neap(None);
    let neap = &kube.neap;
    neap.apply("{kind: Queue, name: retail, access: {admins: ada}}\n---\n{kind: Queue, name: ads}").expect(0);
    neap.ok("user add ada");
    let ada = Neap::log_in_at(&format!("http://{}", kube.service("api")), &neap.ok("token create ada"));
    assert_eq!(ada.ok("run -- sh -c 'ls /var/run/secrets 2>/dev/null; echo $NEAP_QUEUE'"), "retail\n");
    assert!(ada.attempts("r1")[0]["pod"].as_str().unwrap().starts_with("neap-retail/"));
    for field in
        ["pod: {host_network: true}", "pod: {service_account: driver}", "volumes: {/host: {host_path: /}}"]
    {
        ada.run(&format!("{{kind: Job, name: a, run: 'true', {field}}}")).expect(2).says("unknown field");
    }

    let driver = "-n neap-retail --as system:serviceaccount:neap-retail:driver";
    let pod = |metadata: &str, spec: &str, container: &str| {
        format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: a, {metadata}}}, spec: {{containers: [{{name: a, image: '{BUSYBOX}', {container}}}], {spec}}}}}"
        )
    };
    let (ours, trying) = ("schedulerName: neap,", format!("{driver} --dry-run=server"));
    until(|| kube.create_as(&trying, &pod("", "", "")).stderr.contains("must be scheduled by neap"));
    for (manifest, refusal) in [
        (pod("", &format!("{ours} hostNetwork: true"), ""), "host namespaces"),
        (pod("", &format!("{ours} volumes: [{{name: a, hostPath: {{path: /}}}}]"), ""), "hostPath"),
        (pod("", ours, "securityContext: {privileged: true}"), "privileged"),
        (pod("", &format!("{ours} serviceAccountName: driver"), ""), "this service account"),
        (pod("", &format!("{ours} nodeName: {}", kube.nodes[0]), ""), "may not choose its node"),
        (pod("labels: {neap/attempt: r2-1}", ours, ""), "allowed_keys"),
        (pod("annotations: {neap/queue: ads}", ours, ""), "allowed_keys"),
    ] {
        kube.create_as(&trying, &manifest).expect(1).says(refusal);
    }
    kube.create_as(driver, &pod("", "schedulingGates: [{name: neap/quota}]", "")).expect(0);
    kube.tool(&format!("kubectl patch {driver} pod/a -p '{{\"spec\": {{\"schedulingGates\": null}}}}'"))
        .expect(1)
        .says("only a pod's plain labels");
    kube.ok(&format!("label {driver} pod/a plain=yes"));

    let may = |who: &str, what: &str| {
        kube.tool(&format!("kubectl auth can-i --as system:serviceaccount:{who} {what}")).code == 0
    };
    assert!(may("system:neap", "create pods -n neap-retail"));
    for what in [
        "create pods -n kube-system",
        "get secrets -n neap-retail",
        "get secrets -n system",
        "patch nodes",
        "delete namespaces",
    ] {
        assert!(!may("system:neap", what), "{what}");
    }
    for what in [
        "create pods --subresource binding -n neap-retail",
        "create pods -n neap-default",
        "get secrets -n neap-retail",
    ] {
        assert!(!may("neap-retail:driver", what), "{what}");
    }
    let binding = "{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: server, namespace: kube-system},
        roleRef: {kind: ClusterRole, name: neap-in-tenant}, subjects: [{kind: ServiceAccount, name: neap, namespace: system}]}";
    neap.write("binding.yaml", &format!("---\n{binding}"));
    kube.tool("kubectl apply --server-side --as system:serviceaccount:system:neap -f binding.yaml")
        .expect(1)
        .says("only in its tenants' namespaces");

    let faults = || {
        let findings = neap.call("-o json doctor").json();
        json!(
            findings
                .as_array()
                .unwrap()
                .iter()
                .filter(|finding| finding["is_fine"] == false)
                .map(|finding| &finding["check"])
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(faults(), json!(if kube.is_lab { &["network policy"][..] } else { &[] }));
    kube.ok("delete validatingadmissionpolicybinding neap-tenants");
    until(|| faults()[0] == "admission");
    kube.ok(
        "patch clusterrole neap-in-tenant --type json -p '[{\"op\": \"remove\", \"path\": \"/rules/2\"}]'",
    );
    until(|| neap.call("doctor").stdout.contains("the server may not: get pods/log"));
}
