//! A schedule, waits, fan-out, a twin and a repair, as pods.

use super::{Kube, NAMESPACE};

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_scheduled_workflow_waits_fans_out_speculates_and_is_repaired() {
    let kube = Kube::with_neap(None);
    let neap = &kube.neap;
    neap.ok("run -- true");
    kube.volume("data", NAMESPACE.trim_start_matches("-n "));
    kube.create_as(NAMESPACE, "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], storageClassName: '', resources: {requests: {storage: 1Gi}}}}").expect(0);
    let manifest = "{kind: Workflow, name: w, schedule: {every: 1d, end: 2026-12-31}, steps: {
        server: {wait: {url: 'http://neap.system:7070/readyz', every: 1s}, timeout: 1m},
        file: {wait: {file: '/data/{{ date }}', every: 1s}, volumes: {/data: {claim: data}}},
        list: {after: [server, file], run: 'printf \"a\\nb\" > shops; echo kept > out', values: shops, outputs: out},
        load: {after: list, each: '{{ steps.list.shops }}', locks: db, run: 'cat out; test $NEAP_ITEM = a -o -e /data/mended', volumes: {/data: {claim: data}}},
        slow: {speculate: {after: 1s}, grace: 1s, run: 'case $HOSTNAME in r2-[123]-*) sleep 1000; esac'}}}";
    neap.apply(manifest).expect(0);
    neap.ok("backfill w --from 2026-12-01 --to 2026-12-01 --detach");
    crate::harness::until(|| neap.get("r2")["steps"][1]["attempts"][0]["cause"] == "not_yet");
    neap.write("data/2026-12-01", "");
    neap.call("wait r2 --timeout 4m").expect(1).says("load: 1 of 2 tasks failed");
    let twins = neap.get("r2")["steps"][4]["attempts"].clone();
    assert!(twins[0]["cause"] == "twin" && twins[0]["node"] != twins[1]["node"], "{twins}");
    kube.kill_server();
    neap.write("data/mended", "");
    neap.call("retry r2").expect(0);
    assert_eq!(neap.ok("logs r2 load --index 1"), "kept\nkept\n");
    kube.assert_nothing_is_left();
}
