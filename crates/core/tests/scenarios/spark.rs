use neap_core::{Refusal, Submission};
use neap_model::{Program, SparkLaunch};
use neap_spark::Facts;
use neap_spec::{Cpu, Memory, Name, RunId, State};

use crate::rig::{Rig, submission};

/// Four cores there with its driver, and none here.
const FOUR_CORES: &str = "mode: cluster, executors: 3";

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn with_cluster(fields: &str) -> Rig {
    let mut rig = Rig::with_cores(2);
    rig.apply(&format!("{{kind: Cluster, name: far, master: 'spark://a:7077,b:7077', {fields}}}"));
    rig
}

fn try_submit(rig: &mut Rig, name: &str, queue: &str, spark: &str) -> Result<RunId, String> {
    let job =
        format!("{{kind: Job, name: {name}, queue: {queue}, spark: {{main: 's3a://b/a.jar', {spark}}}}}");
    rig.try_submit(&job, &[]).map_err(|refusal| refusal.to_string())
}

fn far(rig: &mut Rig, name: &str) -> RunId {
    try_submit(rig, name, "default", &format!("cluster: far, {FOUR_CORES}")).unwrap()
}

fn launch<'a>(rig: &'a Rig, label: &str) -> &'a SparkLaunch {
    let Program::Spark(launch) = &rig.running[&rig.find(label)].program else { panic!("not Spark") };
    launch
}

fn cores_in_use(rig: &Rig) -> Cpu {
    rig.core.cluster_use(&rig.core.catalog().platform.clusters[&name("far")]).cpu
}

#[test]
fn an_application_waits_for_its_queue_and_its_cluster_across_a_restart() {
    for (queue, cluster) in [("max: {cpu: 6}", ""), ("", "max: {cpu: 6}")] {
        let mut rig = with_cluster(cluster);
        rig.apply(&format!("{{kind: Queue, name: default, {queue}}}"));
        let [_, second] = ["a", "b"].map(|name| far(&mut rig, name));
        for _ in 0..2 {
            assert_eq!((rig.running(), cores_in_use(&rig)), (vec!["a".into()], Cpu::cores(4)));
            rig.restart();
        }
        rig.exit("a", 0);
        assert_eq!(rig.running(), ["b"]);
        rig.exit("b", 0);
        assert_eq!((rig.state(second), cores_in_use(&rig)), (State::Succeeded, Cpu(0)));
    }
}

#[test]
fn why_names_the_full_queue() {
    let mut rig = with_cluster("");
    rig.apply("{kind: Queue, name: default, max: {cpu: 6}}");
    let why = ["a", "b"].map(|name| far(&mut rig, name)).map(|run| rig.why(run));
    assert!(
        why[1].starts_with("queue default is at its max: it uses 4 of 6 CPU, and this needs 4"),
        "{why:?}"
    );
}

#[test]
fn why_names_the_full_cluster() {
    let mut rig = with_cluster("max: {cpu: 6}");
    let why = ["a", "b"].map(|name| far(&mut rig, name)).map(|run| rig.why(run));
    assert!(why[1].starts_with("its cluster's `max` leaves no room for 4 CPU"), "{why:?}");
}

#[test]
fn its_share_is_held_until_it_has_stopped_and_a_max_can_be_raised_live() {
    let mut rig = with_cluster("max: {cpu: 4}");
    let [first, ..] = ["a", "b", "c"].map(|name| far(&mut rig, name));
    rig.cancel(first);
    assert_eq!(rig.running(), ["a"]);
    rig.obey_stops();
    assert_eq!(rig.running(), ["b"]);
    rig.apply("{kind: Cluster, name: far, master: 'spark://a:7077', max: {cpu: 8}}");
    assert_eq!(rig.running(), ["b", "c"]);
}

#[test]
fn it_takes_only_its_local_part_of_a_node() {
    let mut rig = with_cluster("");
    try_submit(&mut rig, "big", "default", "cluster: far, mode: cluster, executors: 100").unwrap();
    try_submit(&mut rig, "client", "default", "cluster: far, executors: 100").unwrap();
    rig.job("plain", "count: 2");
    assert_eq!(rig.running(), ["big", "client", "plain.0"]);
    let held = &rig.attempt(rig.find("big")).resources;
    assert_eq!((held.cpu, held.memory, cores_in_use(&rig)), (Cpu(0), Memory::mib(512), Cpu::cores(201)));
}

#[test]
fn growth_is_held_to_the_queue_and_what_could_never_start_is_refused() {
    let mut rig = with_cluster("max: {cpu: 20}, queues: [etl]");
    rig.apply("{kind: Queue, name: etl, max: {cpu: 10}}\n---\n{kind: Queue, name: etl/night}");
    for (queue, spark, expected) in [
        ("default", "cluster: far", "spark.cluster: the cluster `far` is not for the queue `default`"),
        ("default", "master: 'spark://b:7077'", "the cluster `far` is not for the queue `default`"),
        ("etl", "cluster: far, executors: 21", "the cluster could never hold 21 CPU: its `max` is 20"),
        ("etl", "cluster: far, executors: 10", "the queue `etl` could never admit 11 CPU"),
        ("etl", "cluster: fra", "there is no cluster `fra`"),
        ("etl", "runtime: none", "spark.runtime: there is no runtime `none`"),
        ("etl", "master: yarn", "nothing says which YARN is meant"),
    ] {
        let refusal = try_submit(&mut rig, "a", queue, spark).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
    }
    try_submit(&mut rig, "a", "etl/night", "cluster: far, executors: {max: 99}").unwrap();
    assert_eq!(launch(&rig, "a").application.conf.get("spark.dynamicAllocation.maxExecutors"), Some("9"));
}

#[test]
fn a_master_that_leads_to_a_cluster_gets_its_limits() {
    let mut rig = with_cluster("max: {cpu: 4}");
    for (name, master) in
        [("a", "a:7077,b:7077"), ("b", "B:7077,a:7077"), ("c", "b:7077"), ("other", "a:7078")]
    {
        try_submit(&mut rig, name, "default", &format!("master: 'spark://{master}', {FOUR_CORES}")).unwrap();
    }
    assert_eq!(rig.running(), ["a", "other"]);
}

#[test]
fn one_yarn_is_told_from_another_by_its_configuration() {
    let mut rig = Rig::with_cores(2);
    for name in ["east", "west"] {
        rig.apply(&format!("{{kind: Cluster, name: {name}, master: yarn, hadoop_conf: /{name}}}"));
    }
    assert!(try_submit(&mut rig, "a", "default", "master: yarn").unwrap_err().contains("several clusters"));
    let step = "spark: {main: 's3a://b/a.jar', master: yarn}";
    rig.workflow(&format!("env: {{HADOOP_CONF_DIR: /west/}}, steps: {{a: {{{step}}}, b: {{{step}, env: {{HADOOP_CONF_DIR: /east}}}}}}"));
    assert_eq!(
        ["a", "b"].map(|step| launch(&rig, step).cluster.as_ref().unwrap().name.as_str()),
        ["west", "east"]
    );
}

#[test]
fn clusters_whose_long_names_begin_alike_are_counted_apart() {
    let mut rig = Rig::with_cores(2);
    for last in ["a", "b"] {
        let name = "n".repeat(127) + last;
        rig.apply(&format!("{{kind: Cluster, name: {name}, master: 'spark://{last}:1', max: {{cpu: 4}}}}"));
        try_submit(&mut rig, last, "default", &format!("cluster: {name}, {FOUR_CORES}")).unwrap();
    }
    assert_eq!(rig.running(), ["a", "b"]);
}

#[test]
fn a_run_keeps_the_runtime_and_the_cluster_that_it_was_submitted_with() {
    let mut rig = with_cluster("max: {cpu: 4}");
    rig.apply("{kind: Runtime, name: default, conf: {spark.a: old}}");
    ["a", "b"].into_iter().for_each(|name| _ = far(&mut rig, name));
    rig.apply("{kind: Runtime, name: default, conf: {spark.a: new}}");
    far(&mut rig, "c");
    rig.core.delete_runtime(&name("default")).unwrap();
    rig.core.delete_cluster(&name("far")).unwrap();
    rig.settle();
    rig.restart();
    for (label, expected) in [("a", "old"), ("b", "old"), ("c", "new")] {
        assert_eq!(rig.running(), [label]);
        assert_eq!(launch(&rig, label).application.conf.get("spark.a"), Some(expected));
        rig.exit(label, 0);
    }
}

#[test]
fn the_runtime_is_the_tasks_or_its_clusters_or_the_default() {
    let mut rig = Rig::with_cores(4);
    ["default", "own", "theirs"]
        .iter()
        .for_each(|name| rig.apply(&format!("{{kind: Runtime, name: {name}}}")));
    rig.apply("{kind: Cluster, name: far, master: 'spark://a:1', runtime: theirs}");
    for (runtime, spark) in
        [("default", ""), ("theirs", "cluster: far"), ("own", "cluster: far, runtime: own")]
    {
        try_submit(&mut rig, runtime, "default", spark).unwrap();
        assert_eq!(launch(&rig, runtime).runtime.as_ref().unwrap().spec.name.as_str(), runtime);
    }
}

#[test]
fn a_cluster_never_names_a_runtime_that_is_not_there() {
    let (mut rig, cluster) =
        (Rig::with_cores(1), "{kind: Cluster, name: far, master: 'spark://a:1', runtime: r}");
    assert!(rig.try_apply(cluster).unwrap_err().to_string().contains("there is no runtime `r`"));
    rig.apply(&format!("{cluster}\n---\n{{kind: Runtime, name: r}}"));
    let refusal = rig.core.delete_runtime(&name("r")).unwrap_err();
    assert_eq!(refusal.to_string(), "the runtime `r` cannot be deleted: the cluster `far` names it");
    rig.core.delete_cluster(&name("far")).unwrap();
    rig.core.delete_runtime(&name("r")).unwrap();
    rig.settle();
    rig.restart();
    assert!(matches!(rig.core.delete_runtime(&name("r")), Err(Refusal::NotFound(_))));
}

#[test]
fn only_an_attached_run_ends_with_its_client() {
    let mut rig = Rig::with_cores(2);
    let attached = Submission { is_attached: true, ..submission("{kind: Job, name: a, run: x}", &[]) };
    let runs = [rig.core.submit(&attached, rig.now).unwrap(), rig.job("b", "")];
    rig.restart();
    assert_eq!(rig.core.attached_runs(), runs[..1]);
    runs.into_iter().for_each(|run| rig.core.cancel_attached(run, rig.now));
    rig.settle();
    assert_eq!(rig.stopping(), ["a"]);
}

#[test]
fn a_history_server_gets_the_hadoop_settings_that_its_application_had() {
    let mut rig = with_cluster("conf: {spark.hadoop.a: '{{ x }}', spark.hadoop.b: far, spark.c: far}");
    rig.apply("{kind: Runtime, name: default, locked: {spark.hadoop.b: locked}}");
    let run = far(&mut rig, "a");
    let (attempt, facts) = (rig.find("a"), Facts::parse("application app-1\nevents /e\n"));
    let replay = neap_core::replay(&rig.history(run).plan, attempt, 0, &facts, Name::owner()).unwrap();
    let replay = rig.core.submit(&replay, rig.now).unwrap();
    rig.settle();
    assert_eq!(rig.core.replay_of(attempt), Some(replay));
    let conf = &launch(&rig, "history of r1-1").application.conf;
    let found = ["spark.hadoop.a", "spark.hadoop.b", "spark.c"].map(|name| conf.get(name));
    assert_eq!(found, [Some("{{ x }}"), Some("locked"), None]);
}
