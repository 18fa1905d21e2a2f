//! Jobs, workflows and gangs as pods, beside other people's pods.

use serde_json::json;

use super::{BUSYBOX, Kube, NAMESPACE};
use crate::harness::until;
use crate::packages::make_archives;
use crate::values::stored_values;

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn manifests_run_as_pods_and_leave_nothing_behind() {
    let kube = Kube::with_neap(None);
    let neap = &kube.neap;
    let echoed = neap.call("run -- sh -c 'printf \"%s %s\" \"$0\" $NEAP_RUN_ID; exit 7' '$(NEAP_RUN_ID) $$'");
    assert_eq!(echoed.expect(1).says("exit code 7").stdout, "$(NEAP_RUN_ID) $$ r1");

    neap.call_with_input("secret set db", "hunter2").expect(0);
    neap.write("make.sh", "mkdir parts; echo $NEAP_INDEX > parts/$NEAP_INDEX; chmod 600 parts/*; echo noted > $NEAP_LOG_DIR/own.log");
    let workflow = "{kind: Workflow, name: 7 日次 Café, steps: {
        make: {run: [sh, make.sh], files: make.sh, count: 2, outputs: parts, pod: {user: 1234}},
        use: {after: make, run: 'cat parts/*; echo $DB; id -u; touch parts/0', env: {DB: {secret: db}}, pod: {user: 99}}}}";
    neap.run(workflow).expect(0);
    assert_eq!(neap.ok("logs r2 use"), "0\n1\n***\n99\n");
    assert_eq!(neap.ok("logs r2 make --index 1"), "==> own.log <==\nnoted\n");
    neap.run("{kind: Job, name: a, run: 'true', outputs: gone}")
        .expect(1)
        .says("it did not make its output `gone`");

    let gang = "{kind: Job, name: gang, count: 3, gang: true, run: 'if [ $NEAP_INDEX = 0 ]; then nc -l -p 9001; nc -l -p 9002; echo $NEAP_PEERS;
        else until echo from $NEAP_INDEX | nc $NEAP_LEADER 900$NEAP_INDEX 2>/dev/null; do sleep 0.2; done; fi'}";
    neap.run(gang).expect(0);
    assert_eq!(
        neap.ok("logs r4 --index 0"),
        "from 1\nfrom 2\ns0-0.r4-gang-0,s0-1.r4-gang-0,s0-2.r4-gang-0\n"
    );

    let beside = format!(
        "{{kind: Job, name: a, volumes: {{/shared: {{size: 1Mi}}}}, run: 'until cat /shared/word 2>/dev/null; do sleep 0.1; done',
          sidecars: {{writer: {{image: '{BUSYBOX}', run: 'trap exit TERM; echo beside > /shared/word; sleep 1000 & wait'}}}}}}"
    );
    assert_eq!(neap.run(&beside).expect(0).stdout, "beside\n");
    neap.call("run --memory 32Mi -- dd if=/dev/zero of=/dev/null bs=200M count=1").expect(1).says("oom");
    neap.call("run --image lab.test/missing:1 -- true").expect(1).says("its pod cannot start: ");
    neap.call("run -- no-such-program").expect(1).says("no-such-program");

    let stubborn = neap.submit("{kind: Job, name: a, run: 'echo begun; sleep 1000', grace: 1s}");
    kube.wait_for(&stubborn, "begun");
    let pod = &kube.items(&format!("{NAMESPACE} pods -l neap/attempt={stubborn}-1"))[0]["spec"];
    assert_eq!([&pod["enableServiceLinks"], &pod["automountServiceAccountToken"]], [false, false]);
    kube.kill_server();
    neap.ok(&format!("cancel {stubborn}"));
    assert_eq!(
        (neap.ok(&format!("logs {stubborn}")), &neap.get(&stubborn)["state"]),
        ("begun\n".into(), &json!("cancelled"))
    );
    kube.assert_nothing_is_left();
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn the_courier_unpacks_archives_and_hands_in_values() {
    let kube = Kube::with_neap(None);
    let neap = &kube.neap;
    make_archives(neap);
    neap.call_with_input("secret set db", "hunter2").expect(0);
    let job = |script: &str| {
        format!(
            "{{kind: Job, name: a, files: tool.tar.gz, values: [rows, word], pod: {{user: 99}}, env: {{DB: {{secret: db}}}}, run: '{script}'}}"
        )
    };
    let run = neap.submit(&job("echo begun; until [ -e go ]; do sleep 0.1; done; bin/tool > rows"));
    kube.wait_for(&run, "begun");
    kube.kill_server();
    kube.ok(&format!("exec {NAMESPACE} {} -c task -- touch go", kube.names(&format!("{NAMESPACE} pods"))[0]));
    neap.ok(&format!("wait {run}"));
    assert_eq!(stored_values(&neap.path("neap/home"), &run), json!({"rows": "tool ran", "word": "packed"}));

    neap.run(&job("echo $DB > rows")).expect(1).says("`rows` holds one of its secrets");
    neap.run(&job("ln -s /etc/hostname rows")).expect(1).says("must be a plain file");
    neap.run("{kind: Job, name: a, values: rows, run: 'echo 7 > rows'}").expect(0);
    kube.assert_nothing_is_left();
}

fn pod(name: &str, cpu: &str, more: &str) -> String {
    format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}, spec: {{restartPolicy: Never, terminationGracePeriodSeconds: 1, {more}
          containers: [{{name: main, image: '{BUSYBOX}', command: [sleep, '1000'], resources: {{requests: {{cpu: {cpu}}}}}}}]}}}}"
    )
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn nodes_are_shared_by_their_pods_devices_taints_and_pools() {
    let kube = Kube::with_neap(None);
    let (neap, [first, second]) = (&kube.neap, &kube.nodes[..]) else { panic!("it takes two nodes") };
    let node_of = |run: &str| neap.attempts(run).last().unwrap()["node"].clone();

    kube.create(&pod("theirs", "1500m", &format!("nodeName: {first},"))).expect(0);
    until(|| neap.json(&format!("get nodes {first}"))["size"]["cpu"] == "0.5");
    let waiting =
        neap.submit(&format!("{{kind: Job, name: a, run: 'true', placement: {{nodes: {{node: {first}}}}}}}"));
    assert!(neap.ok(&format!("why {waiting}")).contains("no node has room"));
    kube.ok("delete pod theirs");
    neap.ok(&format!("wait {waiting}"));

    kube.ok(&format!("patch node {second} --subresource status --type merge -p '{{\"status\": {{\"capacity\": {{\"nvidia.com/gpu\": 1}}}}}}'"));
    until(|| neap.json(&format!("get nodes {second}"))["size"]["resources"]["gpu"] == 1);
    let on_gpus = neap.submit("{kind: Job, name: a, run: sleep 1000, gpu: 1, cpu: 0.1, count: 2, grace: 1s}");
    until(|| neap.attempts(&on_gpus).iter().any(|attempt| attempt["pod"].is_string()));
    assert_eq!((neap.attempts(&on_gpus).len(), node_of(&on_gpus)), (1, json!(second)));
    assert_eq!(
        kube.items(&format!("{NAMESPACE} pods -l neap/attempt={on_gpus}-1"))[0]["spec"]["containers"][0]["resources"]
            ["limits"]["nvidia.com/gpu"],
        "1"
    );
    neap.ok(&format!("cancel {on_gpus}"));

    kube.create_as(NAMESPACE, &pod("guest", "1", "schedulerName: neap,")).expect(0);
    kube.create_as(NAMESPACE, &pod("choosy", "1", "schedulerName: neap, affinity: {nodeAffinity: {}},"))
        .expect(0);
    kube.ok(&format!("wait {NAMESPACE} pod/guest --for=condition=Ready --timeout=2m"));
    assert_eq!(neap.json("get queues default")["used"]["cpu"], "1");
    until(|| {
        kube.ok(&format!("get {NAMESPACE} pod/choosy -o jsonpath={{.status.conditions}}"))
            .contains("asks for an affinity")
    });
    kube.ok(&format!("delete {NAMESPACE} pod/guest pod/choosy"));
    until(|| neap.get("guest")["state"] == "cancelled");

    kube.volume("data", "neap-default");
    let claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], storageClassName: '', resources: {requests: {storage: 1Gi}}}}";
    kube.create_as(NAMESPACE, claim).expect(0);
    for script in ["echo kept > /data/word", "grep kept /data/word"] {
        neap.run(&format!("{{kind: Job, name: a, run: '{script}', volumes: {{/data: {{claim: data}}}}}}"))
            .expect(0);
    }

    kube.ok(&format!("label node {second} role=olap"));
    kube.ok(&format!("taint node {second} olap=yes:NoExecute"));
    let pools = |open: &str| {
        neap.apply(&format!(
            "{{kind: Pool, name: night, nodes: {{role: olap}}, tolerate: olap, closing: preempt, {open}}}\n---\n\
             {{kind: Pool, name: cloud, nodes: {{role: cloud}}, elastic: true, {open}}}\n---\n\
             {{kind: Queue, name: default/night, pools: night}}\n---\n{{kind: Queue, name: default/burst, pools: cloud, max: {{cpu: 16}}}}"
        ))
        .expect(0)
    };
    let closed = format!("open: {{hours: 00:00-24:00, days: [{}], zone: UTC}}", other_day());
    pools(&closed);
    let lent =
        neap.submit("{kind: Job, name: a, queue: default/night, run: 'echo lent; sleep 1000', grace: 1s}");
    let burst = neap.submit("{kind: Job, name: a, queue: default/burst, run: 'true', cpu: 8, count: 1000}");
    let placeholders = || kube.items(&format!("{NAMESPACE} pods -l neap/placeholder"));
    assert!(
        neap.ok(&format!("why {lent}")).contains("in the closed pool night") && placeholders().is_empty()
    );
    pools("");
    kube.wait_for(&lent, "lent");
    assert_eq!(node_of(&lent), json!(second));
    until(|| {
        placeholders()
            .iter()
            .filter(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable")
            .count()
            == 2
    });
    let wanted = &placeholders()[0]["spec"];
    assert!(
        wanted["affinity"].to_string().contains("cloud")
            && wanted["containers"][0]["resources"]["requests"]["cpu"] == "8"
    );
    assert_eq!(neap.attempts(&lent)[0]["state"], "running");
    pools(&closed);
    until(|| neap.attempts(&lent)[0]["cause"] == "preempted" && placeholders().is_empty());
    [lent, burst].iter().for_each(|run| _ = neap.ok(&format!("cancel {run}")));
    kube.assert_nothing_is_left();
}

/// One that is neither today nor about to be.
fn other_day() -> &'static str {
    let days = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 86_400;
    ["sun", "mon", "tue", "wed", "thu", "fri", "sat"][(days % 7) as usize]
}
