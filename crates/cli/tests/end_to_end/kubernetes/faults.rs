//! Crashes between two calls, injected containers, lost nodes and lost leaders.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use super::{BUSYBOX, Kube, NAMESPACE, lab};
use crate::harness::{Outcome, kill, signal, until};
use crate::postgres_server::PostgresServer;
use crate::spark::servers::S3;

impl Kube {
    /// Until `unblock`, making such an object fails as it does when a webhook is down.
    fn block(&self, resource: &str, probe: &str) {
        self.create(&format!(
            "{{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {{name: block}}, webhooks: [{{
              name: block.lab.test, clientConfig: {{url: 'https://127.0.0.1:1'}}, sideEffects: None, admissionReviewVersions: [v1],
              rules: [{{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [{resource}]}}]}}]}}"
        ))
        .expect(0);
        until(|| self.tool(&format!("kubectl {probe} --dry-run=server")).stderr.contains("block.lab.test"));
    }

    fn unblock(&self) {
        self.ok("delete validatingwebhookconfiguration block");
    }
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_crash_between_two_calls_doubles_nothing_and_a_late_pod_is_removed() {
    let kube = Kube::with_neap(None);
    let neap = &kube.neap;
    neap.call_with_input("secret set db", "hunter2").expect(0);
    let pods = || kube.items(&format!("{NAMESPACE} pods"));
    neap.ok("run -- true");
    kube.assert_nothing_is_left();

    kube.block("secrets", "create secret generic a");
    let run = neap.submit(
        "{kind: Job, name: a, run: 'echo $POD ${#DB}; sleep 1000', grace: 1s, env: {DB: {secret: db}}}",
    );
    until(|| pods().len() == 1);
    let made = pods().remove(0);
    assert!(made["spec"]["nodeName"].is_null());
    kube.kill_server();
    kube.unblock();
    kube.wait_for(&run, "7");
    assert_eq!(
        (pods().len(), &pods()[0]["metadata"]["uid"], neap.attempts(&run).len()),
        (1, &made["metadata"]["uid"], 1)
    );

    kube.ok(&format!("delete {NAMESPACE} pods --all --grace-period=1"));
    until(|| neap.attempts(&run).len() == 2);
    assert_eq!(neap.attempts(&run)[0]["cause"], "lost");
    neap.ok(&format!("cancel {run}"));

    kube.block("pods", "run a --image a");
    let run = neap.submit("{kind: Job, name: a, run: 'true'}");
    neap.ok(&format!("cancel {run}"));
    kube.kill_server();
    kube.unblock();
    let late = format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: late, labels: {{neap/scheduler: neap, neap/attempt: {run}-1}}}},
          spec: {{schedulerName: neap, containers: [{{name: task, image: '{BUSYBOX}'}}]}}}}"
    );
    until(|| kube.create_as(NAMESPACE, &late).code == 0);
    kube.assert_nothing_is_left();
    assert_eq!(neap.get(&run)["state"], "cancelled");

    let mesh = format!(
        "Object.spec.containers{{name: \"mesh\", image: \"{BUSYBOX}\", command: [\"sh\", \"-c\", \"trap exit TERM; sleep 1000 & wait\"],
          resources: Object.spec.containers.resources{{requests: {{\"cpu\": \"500m\"}}}}}}"
    );
    let policy = "apiVersion: admissionregistration.k8s.io/v1beta1, metadata: {name: mesh}";
    kube.create(&format!(
        "{{{policy}, kind: MutatingAdmissionPolicy, spec: {{reinvocationPolicy: Never,
          matchConstraints: {{resourceRules: [{{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods]}}]}},
          mutations: [{{patchType: JSONPatch, jsonPatch: {{expression: '[JSONPatch{{op: \"add\", path: \"/spec/containers/-\", value: {mesh}}}]'}}}}]}}}}\n---\n\
         {{{policy}, kind: MutatingAdmissionPolicyBinding, spec: {{policyName: mesh}}}}"
    ))
    .expect(0);
    until(|| kube.ok("run a --image a --dry-run=server -o json").contains("trap exit"));
    let run = neap.submit("{kind: Job, name: a, run: 'echo begun; until [ -e /tmp/go ]; do sleep 0.1; done; echo kept > out', outputs: out}");
    kube.wait_for(&run, "begun");
    assert_eq!(neap.json("get queues default")["used"]["cpu"], "1.5");
    kube.ok(&format!(
        "exec {NAMESPACE} {} -c task -- touch /tmp/go",
        pods()[0]["metadata"]["name"].as_str().unwrap()
    ));
    neap.ok(&format!("wait {run}"));
    neap.call("run -- sh -c 'exit 3'").expect(1).says("exit code 3");
    kube.assert_nothing_is_left();
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_task_on_a_silent_node_waits_until_that_is_back_or_dead_unless_it_is_to_be_replaced() {
    let kube = Kube::with_neap(None);
    let (neap, node) = (&kube.neap, &kube.nodes[1]);
    let submit = |more: &str| {
        let script = "echo attempt $NEAP_ATTEMPT; until [ -e /tmp/go -o $NEAP_ATTEMPT = 2 ]; do sleep 0.1; done; echo done";
        let run = neap.submit(&format!("{{kind: Job, name: a, cpu: 0.5, run: '{script}', placement: {{prefer: {{node: {node}}}}}, {more}}}"));
        kube.wait_for(&run, "attempt 1");
        assert_eq!(neap.attempts(&run)[0]["node"], json!(node));
        run
    };
    let is_waiting = |run: &str| {
        neap.get(run)["waiting"].as_str().is_some_and(|reason| reason.contains("has not answered since"))
    };
    let host = |lab_words: &[&str], docker: &str| match kube.is_lab {
        true => _ = lab(lab_words),
        false => _ = Outcome::of(Command::new("docker").args(docker.split(' ')).arg(node)).expect(0),
    };

    let (patient, hasty) = (submit(""), submit("on_lost: replace"));
    host(&["exec", "ip", "link", "set", node, "down"], "network disconnect kind");
    neap.ok(&format!("wait {hasty}"));
    assert!(is_waiting(&patient) && neap.attempts(&hasty)[0]["cause"] == "lost");
    host(&["exec", "ip", "link", "set", node, "up"], "network connect kind");
    let pod = neap.attempts(&patient)[0]["pod"].as_str().unwrap().replace('/', " ");
    until(|| kube.tool(&format!("kubectl exec -c task -n {pod} -- touch /tmp/go")).code == 0);
    neap.ok(&format!("wait {patient}"));
    assert_eq!(neap.ok(&format!("logs {patient}")), "attempt 1\ndone\n");

    until(|| neap.json(&format!("get nodes {node}"))["cordoned"] == false);
    let run = submit("");
    host(&["stop-node", "2"], "kill");
    until(|| is_waiting(&run));
    assert!(neap.ok(&format!("why {run}")).contains("out-of-service") && neap.attempts(&run).len() == 1);
    kube.ok(&format!("taint node {node} node.kubernetes.io/out-of-service=:NoExecute"));
    neap.ok(&format!("wait {run}"));
    assert_eq!(neap.ok(&format!("logs {run}")), "attempt 1\nattempt 2\ndone\n");
    kube.assert_nothing_is_left();
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn replicas_lose_nothing_and_double_nothing_when_their_leader_is_killed_or_paused() {
    let weed = S3::install();
    let kube = Kube::start(None);
    let (s3, mut database) = (S3::start_at(&weed, &kube.address), PostgresServer::new());
    std::fs::write(
        database.directory.path().join("data/pg_hba.conf"),
        "local all all trust\nhost all all all trust",
    )
    .unwrap();
    database.options = vec![format!("--listen_addresses={}", kube.address)];
    let mut restart_database = || {
        database.stop(Signal::QUIT);
        database.start();
    };
    restart_database();
    kube.ok("create namespace system");
    kube.ok(&format!(
        "create -n system secret generic database --from-literal url=postgres://neap@{}/postgres",
        kube.address
    ));
    let s3 = json!({"url": "s3://lake/neap", "endpoint": s3.endpoint, "access_key": S3::KEY, "secret_key": S3::SECRET});
    kube.install(json!({"replicas": 2, "databaseSecret": "database", "settings": {"s3": s3}}));
    let neap = &kube.neap;
    // Each start of a task is counted where no fault of Neap's can hide it.
    kube.create(&format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: counter}}, spec: {{containers: [{{name: a, image: '{BUSYBOX}',
          command: [nc, -ll, -p, '9000', -e, sh, -c, 'read line; echo $line > /proc/1/fd/1']}}]}}}}"
    ))
    .expect(0);
    kube.ok("wait pod/counter --for=condition=Ready --timeout=2m");
    let counter = kube.ok("get pod/counter -o jsonpath={.status.podIP}");
    neap.write("count.sh", &format!("echo $NEAP_RUN_ID-$NEAP_STEP-$NEAP_INDEX | nc {counter} 9000; seq 3 | while read n; do echo $n; sleep 1; done; echo x > $NEAP_STEP$NEAP_INDEX"));
    let step = "run: [sh, count.sh], files: count.sh, cpu: 0.5";
    neap.write("flow.yaml", &format!("{{kind: Workflow, name: w, steps: {{a: {{{step}, outputs: a0}}, b: {{{step}, count: 2, after: a}}}}}}"));
    let leader = || kube.server_pid(neap.json("info")["replica"]["leader"]["host"].as_str().unwrap());
    let starts = || kube.ok("logs counter").lines().map(String::from).collect::<Vec<_>>();

    let mut runs = Vec::new();
    for fault in ["kill", "pause", "database"] {
        let before = starts().len();
        runs.extend((0..4).map(|_| neap.ok("run --detach flow.yaml").trim().to_string()));
        until(|| starts().len() > before);
        let pid = leader();
        match fault {
            "kill" => kill(pid),
            "pause" => signal(pid, Signal::STOP),
            _ => restart_database(),
        }
        until(|| starts().contains(&format!("{}-b-0", runs.last().unwrap())));
        (fault == "pause").then(|| signal(pid, Signal::CONT));
        runs.iter().for_each(|run| _ = neap.ok(&format!("wait {run}")));
    }
    let (mut counted, mut expected) = (
        starts(),
        runs.iter()
            .flat_map(|run| ["a-0", "b-0", "b-1"].map(|task| format!("{run}-{task}")))
            .collect::<Vec<_>>(),
    );
    [&mut counted, &mut expected].into_iter().for_each(|all| all.sort());
    assert_eq!(counted, expected);
    runs.iter().for_each(|run| assert_eq!(neap.ok(&format!("logs {run} a")), "1\n2\n3\n", "{run}"));
    kube.assert_nothing_is_left();
}
