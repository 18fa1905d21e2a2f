//! Tasks as pods: drivers with their executors, admission, guests, silent nodes and elastic pools.

use neap_model::{Applicant, ApplicantKind, AttemptId, KUBE_SCHEDULER, Report};
use neap_spec::{Cause, Cpu, Memory, Name, Resources, RunId, State};

use crate::rig::{Rig, pod};

fn cluster(nodes: &str) -> Rig {
    let mut rig = Rig::with_nodes(&format!(
        "{{kind: Nodes, name: node, memory: 64Gi, resources: {{pods: 110}}, {nodes}}}"
    ));
    rig.admission = Some(Resources::default());
    rig.restart();
    rig
}

fn spark(rig: &mut Rig, name: &str, fields: &str, executors: &str) -> RunId {
    let job = format!(
        "{{kind: Job, name: {name}, spark: {{main: 'local:///a.jar', executors: {executors}}}, {fields}}}"
    );
    rig.try_submit(&job, &[]).unwrap()
}

fn applicant(name: &str, cores: u64, kind: ApplicantKind) -> Box<Applicant> {
    let resources = Resources {
        named: [(Name::like("pods"), 1)].into(),
        ..Resources::new(Cpu::cores(cores), Memory::mib(1408))
    };
    Applicant { pod: pod(name), resources, kind }.into()
}

fn executor(driver: AttemptId, id: u32, cores: u64) -> Box<Applicant> {
    applicant(&format!("{driver}-exec-{id}"), cores, ApplicantKind::Executor { driver, id: id.to_string() })
}

/// The driver makes these pods.
fn ask(rig: &mut Rig, driver: &str, ids: impl IntoIterator<Item = u32>) {
    let driver = rig.find(driver);
    ids.into_iter().for_each(|id| rig.report(Report::Applies(executor(driver, id, 1))));
}

fn cores(rig: &Rig) -> u64 {
    let on_nodes: u64 = rig.core.nodes().map(|node| node.used.cpu.0).sum();
    let in_queues = rig.core.catalog().queues.keys().filter(|queue| queue.parent().is_none());
    assert_eq!(in_queues.map(|queue| rig.core.queue_status(queue).used.cpu.0).sum::<u64>(), on_nodes);
    on_nodes / 1000
}

#[test]
fn drivers_that_would_deadlock_run_in_turn_across_a_restart() {
    let mut rig = cluster("count: 2, cpu: 2");
    let [_, second] = ["a", "b"].map(|name| spark(&mut rig, name, "", "3"));
    assert_eq!((rig.running(), cores(&rig)), (vec!["a".into()], 4));
    ask(&mut rig, "a", [1]);
    rig.restart();
    ask(&mut rig, "a", [1, 2, 3]);
    assert_eq!((rig.running(), cores(&rig)), (["a", "a+1", "a+2", "a+3"].map(String::from).into(), 4));
    assert!(rig.why(second).contains("of its gang's 4 tasks"), "{}", rig.why(second));

    rig.exit("a", 0);
    assert_eq!((rig.stopping().len(), rig.state(RunId(1))), (3, State::Running));
    rig.obey_stops();
    assert_eq!((rig.running(), rig.state(RunId(1))), (vec!["b".into()], State::Succeeded));
}

#[test]
fn as_many_executors_run_as_there_is_room_for_and_those_above_the_least_give_way() {
    let mut rig = cluster("cpu: 31");
    rig.apply("{kind: Queue, name: owed, guarantee: {cpu: 28}, preemption: {after: 5s}}");
    let run = spark(&mut rig, "a", "", "{min: 2, max: 100}");
    ask(&mut rig, "a", 1..=100);
    assert_eq!((rig.running.len(), cores(&rig)), (31, 31));
    assert_eq!(rig.core.why(run, rig.now)[0].tasks, 70);
    let driver = rig.find("a");
    (41..=100).for_each(|id| rig.report(Report::Withdrew(executor(driver, id, 1))));
    assert_eq!(rig.core.why(run, rig.now)[0].tasks, 10);

    rig.restart();
    rig.job("theirs", "queue: owed, count: 28");
    rig.pass("6s");
    rig.obey_stops();
    assert_eq!((rig.running()[..3].join(" "), rig.running.len(), cores(&rig)), ("a a+1 a+2".into(), 31, 31));
}

#[test]
fn a_seat_waits_a_while_for_its_executor_and_for_that_ones_successor() {
    let mut rig = cluster("cpu: 4");
    spark(&mut rig, "a", "", "2");
    ask(&mut rig, "a", [1]);
    rig.pass("4m");
    assert_eq!(cores(&rig), 3);
    rig.pass("2m");
    assert_eq!(cores(&rig), 2);
    rig.exit("a+1", 0);
    rig.pass("59s");
    assert_eq!(cores(&rig), 2);
    rig.pass("2s");
    assert_eq!(cores(&rig), 1);

    let driver = rig.find("a");
    [(2, 2), (3, 4), (4, 1)]
        .into_iter()
        .for_each(|(id, size)| rig.report(Report::Applies(executor(driver, id, size))));
    assert_eq!((rig.running().join(" "), cores(&rig)), ("a a+2".into(), 3));
    rig.report(Report::Withdrew(executor(driver, 3, 4)));
    assert_eq!((rig.running().join(" "), cores(&rig)), ("a a+2 a+4".into(), 4));
}

#[test]
fn executors_that_keep_failing_at_their_start_back_off_and_then_fail_their_driver() {
    let mut rig = cluster("cpu: 4");
    let run = spark(&mut rig, "a", "", "1");
    for (id, pause) in [(1, "0s"), (2, "2s"), (3, "4s")] {
        ask(&mut rig, "a", [id]);
        assert_eq!(rig.running.len(), if id == 1 { 2 } else { 1 });
        rig.pass(pause);
        rig.exit(&format!("a+{id}"), 1);
    }
    rig.obey_stops();
    let ending = rig.attempt(AttemptId { run, serial: 1 }).ending().unwrap();
    assert_eq!(
        ending.message.as_deref(),
        Some("3 executors in a row failed as they started; the last with exit code 1")
    );
    assert_eq!((rig.state(run), cores(&rig)), (State::Failed, 0));
}

#[test]
fn a_pod_that_admission_has_enlarged_is_charged_so_or_waits_for_the_room() {
    let mut rig = cluster("cpu: 3");
    rig.admission = Some(Resources::new(Cpu(500), Memory(0)));
    let run = rig.job("a", "count: 3");
    rig.obey_stops();
    assert_eq!((rig.running.len(), cores(&rig)), (2, 3));
    while let Some(id) = rig.running.keys().next().copied() {
        rig.end(id, Some(0), None);
    }
    assert_eq!(rig.state(run), State::Succeeded);
}

#[test]
fn an_exit_that_is_reported_twice_or_late_acts_once() {
    let mut rig = cluster("cpu: 1");
    let run = rig.job("a", "retries: 1, backoff: 0s");
    let first = rig.find("a");
    [Some(1), Some(1), Some(0)].into_iter().for_each(|code| rig.end(first, code, None));
    rig.report(Report::Created(first, pod("another"), Resources::default()));
    assert_eq!((rig.state(run), rig.started.len(), cores(&rig)), (State::Running, 2, 1));
}

#[test]
fn a_guest_is_queued_in_its_namespaces_tenant_and_never_tried_again() {
    let mut rig = cluster("cpu: 2");
    rig.apply("{kind: Queue, name: retail/etl}\n---\n{kind: Queue, name: ads}");
    let guest = |name: &str, queue: &str, cores| {
        let (tenant, queue) = ("retail".parse().unwrap(), queue.parse().ok());
        applicant(name, cores, ApplicantKind::Guest { tenant, queue, placement: Default::default() })
    };
    for (name, queue, cores) in [
        ("a", "retail/etl", 2),
        ("a", "retail/etl", 2),
        ("b", "", 1),
        ("c", "", 1),
        ("d", "ads", 1),
        ("e", "", 3),
    ] {
        rig.report(Report::Applies(guest(name, queue, cores)));
    }
    rig.restart();
    rig.report(Report::Applies(guest("b", "", 1)));
    rig.report(Report::Withdrew(guest("c", "", 1)));
    rig.end(rig.find("a"), None, Some(Cause::Lost));
    assert_eq!([1, 2, 3].map(|id| rig.state(RunId(id))), [State::Failed, State::Running, State::Cancelled]);
    assert!(
        rig.refusals[0].starts_with("d: the queue `ads` is not of the tenant")
            && rig.refusals[1].contains("no node could ever hold 3")
    );
}

#[test]
fn a_silent_node_is_the_reason_of_the_runs_on_it_and_takes_no_others() {
    let mut rig = cluster("cpu: 2");
    let run = rig.job("a", "");
    rig.report(Report::Node(neap_model::Node {
        is_closed: true,
        silent_since: Some(rig.now),
        ..rig.nodes[0].clone()
    }));
    assert_eq!(
        rig.why(run),
        "its node node has not answered since 2027-01-02T08:30:00Z, and may still be running it"
    );
    let other = rig.job("b", "");
    assert!(rig.why(other).ends_with("1 node is not ready or not schedulable"), "{}", rig.why(other));
}

#[test]
fn an_open_elastic_pool_is_asked_for_what_is_within_quota_and_no_more_than_a_hundred() {
    let mut rig = cluster("cpu: 1");
    rig.apply(
        "{kind: Pool, name: cloud, nodes: {kind: cloud}, elastic: true, open: {hours: 09:00-10:00, zone: UTC}}\n---\n\
         {kind: Queue, name: small, pools: cloud, max: {cpu: 24}}\n---\n{kind: Queue, name: large, pools: cloud}",
    );
    rig.job("a", "queue: small, cpu: 8, count: 50");
    rig.pass("29m");
    assert_eq!(rig.wishes, []);
    rig.pass("2m");
    assert_eq!(Vec::from_iter(rig.wishes.iter().map(|wish| wish.resources.cpu)), [Cpu::cores(8); 3]);
    rig.job("b", "queue: large, count: 100000");
    rig.pass("2s");
    assert_eq!(rig.wishes.len(), 100);
    rig.pass("1h");
    assert_eq!(rig.wishes, []);
}

#[test]
fn a_task_with_a_claim_holds_quota_alone() {
    let mut rig = cluster("cpu: 2");
    rig.apply("{kind: Queue, name: small, max: {cpu: 3}}");
    rig.job("a", "queue: small, count: 5, volumes: {/data: {claim: data}}");
    rig.restart();
    assert_eq!(rig.nodes_of("a"), [KUBE_SCHEDULER; 3]);
    assert_eq!(rig.core.nodes().next().unwrap().used.cpu, Cpu(0));
}

#[test]
fn what_a_tenant_may_not_have_or_would_be_ignored_is_refused() {
    let spark =
        |conf: &str| format!("spark: {{main: 'local:///a.jar', conf: {{spark.kubernetes.{conf}: x}}}}");
    for (fields, expected) in [
        (
            "run: x, pod: {annotations: {iam.example.com/role: admin}}".into(),
            "may not set `iam.example.com/role`",
        ),
        ("run: x, pod: {labels: {neap/attempt: r1-1}}".into(), "may not set `neap/attempt`"),
        ("run: x, pod: {runtime_class: host}".into(), "may not have this runtime class"),
        ("run: x, volumes: {/d: {claim: d}}, placement: {spread: zone}".into(), "kube-scheduler places"),
        (spark("driver.podTemplateFile"), "takes no `spark.kubernetes.driver.podTemplateFile`"),
        (spark("executor.volumes.hostPath.root.mount.path"), "Neap makes the pods"),
        (spark("scheduler.name"), "Neap makes the pods"),
        (spark("driver.label.mesh.example.com/on"), "may not set `mesh.example.com/on`"),
        ("spark: {main: 'local:///a.jar', executors: 9}".into(), "need 10 CPU at once"),
    ] {
        let refusal = cluster("cpu: 2")
            .try_submit(&format!("{{kind: Job, name: a, {fields}}}"), &[])
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(expected), "{fields}: {refusal}");
    }
    let on_a_laptop =
        Rig::with_cores(1).try_submit("{kind: Job, name: a, image: busybox, sidecars: {b: {image: c}}}", &[]);
    assert!(on_a_laptop.unwrap_err().to_string().contains("this is for Kubernetes"));
}
