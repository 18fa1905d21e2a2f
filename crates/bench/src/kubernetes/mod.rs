//! Neap as Kubernetes' batch scheduler and Spark operator. Each sample has a new cluster, whose rate limits are lifted.

pub mod cluster;

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::{Value, json};

use self::cluster::{Cluster, IMAGE, NAMESPACE, SERVER, pods, signal, until};
use crate::benchmark::{Benchmark, Setting};
use crate::peers::Peer;
use crate::processes::Snapshot;
use crate::report::{Row, three_digits};
use crate::{http, spark, timing};

const PEERS: &[Peer] = &[Peer::Kubernetes];
pub const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "kube-bind", peers: PEERS, measure: bind },
    Benchmark { name: "kube-submit", peers: PEERS, measure: submit },
    Benchmark { name: "kube-spark", peers: &[Peer::Kubernetes, Peer::Spark], measure: spark },
    Benchmark { name: "kube-waiting", peers: PEERS, measure: waiting },
    Benchmark { name: "kube-calls", peers: PEERS, measure: calls },
    Benchmark { name: "kube-memory", peers: PEERS, measure: memory },
];

const NODES: usize = 500;
const TASKS_IN_A_JOB: usize = 10;
const BOUND: &str = "spec.nodeName!%3D";

fn row(
    work: String,
    neap: String,
    (baseline, ratio): (String, String),
    target: &str,
    is_met: Option<bool>,
) -> Row {
    Row { work, neap, baseline, ratio, target: target.into(), is_met, hyperqueue: None, nomad: None }
}

fn alone() -> (String, String) {
    ("–".into(), "–".into())
}

fn rate(count: usize, took: Duration) -> String {
    format!("{}/s", three_digits(count as f64 / took.as_secs_f64()))
}

fn spec(scheduler: &str) -> Value {
    let container = json!({"name": "task", "image": IMAGE, "command": ["true"], "resources": {"requests": {"cpu": "1", "memory": "256Mi"}}});
    json!({"schedulerName": scheduler, "restartPolicy": "Never", "containers": [container]})
}

fn pod(spec: &Value, number: usize) -> String {
    json!({"metadata": {"name": format!("pod-{number}")}, "spec": spec}).to_string()
}

/// The scheduler is paused while the pods are made.
fn bind(setting: &Setting) -> Result<Row> {
    let count = setting.scale(3000, 200);
    let sample = |scheduler: &str, namespace: &str| {
        let mut cluster = Cluster::with_fake_nodes(setting, NODES)?;
        let neap = (scheduler == "neap").then(|| cluster.neap(setting, true)).transpose()?;
        let pid = neap.as_ref().map_or_else(|| cluster.scheduler(), |neap| neap.pid())?;
        signal(pid, Signal::STOP)?;
        http::post_all(&mut cluster.connections()?, &pods(namespace), count, |number| {
            pod(&spec(scheduler), number)
        })?;
        cluster.time_until(count, BOUND, || signal(pid, Signal::CONT))
    };
    let (ours, theirs) = timing::interleaved_medians(
        setting.scale(3, 1),
        || sample("neap", NAMESPACE),
        || sample("default-scheduler", "default"),
    )?;
    let ratio = theirs.div_duration_f64(ours);
    let baseline = (format!("kube-scheduler: {}", rate(count, theirs)), format!("{} ×", three_digits(ratio)));
    Ok(row(format!("Bind {count} pods that exist"), rate(count, ours), baseline, "≥ 2 ×", Some(ratio >= 2.0)))
}

fn submit(setting: &Setting) -> Result<Row> {
    let (jobs, samples) = (setting.scale(300, 20), setting.scale(3, 1));
    let count = jobs * TASKS_IN_A_JOB;
    let mut neaps_spec = Value::Null;
    let by_neap = || {
        let mut cluster = Cluster::with_fake_nodes(setting, NODES)?;
        let neap = cluster.neap(setting, true)?;
        let mut connections = (0..8).map(|_| neap.connect()).collect::<Result<Vec<_>>>()?;
        let job = |number| {
            json!({"manifest": {"kind": "Job", "name": format!("job-{number}"), "run": ["true"], "count": TASKS_IN_A_JOB}}).to_string()
        };
        let took =
            cluster.time_until(count, BOUND, || http::post_all(&mut connections, "/api/v1/runs", jobs, job));
        neaps_spec = cluster.connect()?.get("/api/v1/pods?limit=1")?.json()?["items"][0]["spec"].take();
        took
    };
    let by_controller = || {
        let cluster = Cluster::with_fake_nodes(setting, NODES)?;
        let spec = json!({"parallelism": TASKS_IN_A_JOB, "completions": TASKS_IN_A_JOB, "template": {"spec": spec("default-scheduler")}});
        let (mut connections, job) = (cluster.connections()?, |number| {
            json!({"metadata": {"name": format!("job-{number}")}, "spec": spec}).to_string()
        });
        cluster.time_until(count, BOUND, || {
            http::post_all(&mut connections[..8], "/apis/batch/v1/namespaces/default/jobs", jobs, job)
        })
    };
    let at_the_limit = |spec: &Value| {
        let cluster = Cluster::with_fake_nodes(setting, NODES)?;
        let mut connections = cluster.connections()?;
        let create_and_bind = |connection: &mut http::Connection, number: usize| {
            connection.post(&pods("default"), &pod(spec, number))?;
            let binding = json!({"metadata": {"name": format!("pod-{number}")}, "target": {"name": format!("fake-{}", number % NODES)}});
            connection
                .post(&format!("{}/pod-{number}/binding", pods("default")), &binding.to_string())
                .map(drop)
        };
        cluster.time_until(count, BOUND, || http::share_out(&mut connections, count, create_and_bind))
    };
    let (ours, theirs) = timing::interleaved_medians(samples, by_neap, by_controller)?;
    neaps_spec["nodeName"].take();
    let (limit, limit_alike) =
        timing::interleaved_medians(samples, || at_the_limit(&spec("nobody")), || at_the_limit(&neaps_spec))?;
    let (ratio, [share, share_alike]) = (
        theirs.div_duration_f64(ours),
        [limit, limit_alike].map(|limit| 100.0 * limit.div_duration_f64(ours)),
    );
    let [theirs, limit, limit_alike] = [theirs, limit, limit_alike].map(|took| rate(count, took));
    let baseline = (
        format!("Job controller: {theirs}; create, then bind: {limit}, or {limit_alike} with Neap's pods"),
        format!("{} ×; {}%, or {}%", three_digits(ratio), three_digits(share), three_digits(share_alike)),
    );
    let work = format!("Submit to bound, {jobs} jobs of {TASKS_IN_A_JOB}");
    Ok(row(work, rate(count, ours), baseline, "≥ 2 ×, or ≥ 90%", Some(ratio >= 2.0 || share >= 90.0)))
}

/// Both sides are commands, with the same arguments.
fn spark(setting: &Setting) -> Result<Row> {
    let mut cluster = Cluster::with_fake_nodes(setting, NODES)?;
    let (neap, home) = (cluster.neap(setting, true)?, spark::install::home(&setting.tools));
    let submit = |is_neap: bool| {
        let mut command = if is_neap { neap.command() } else { Command::new(home.join("bin/spark-submit")) };
        command
            .args(is_neap.then_some("spark-submit"))
            .env("SPARK_HOME", &home)
            .env("KUBECONFIG", cluster.kubeconfig());
        command.args([
            "--master",
            &format!("k8s://https://{SERVER}"),
            "--deploy-mode",
            "cluster",
            "--class",
            "Main",
        ]);
        let settings = [&format!("container.image={IMAGE}"), "submission.waitAppCompletion=false"];
        command
            .args(settings.map(|setting| format!("--conf=spark.kubernetes.{setting}")))
            .arg("local:///app.jar");
        timing::run(command.env("SPARK_LOCAL_IP", "127.0.0.1")).map(drop)
    };
    let time = |is_neap: bool, count: usize| {
        cluster.time_until(count, "", || {
            http::share_out(&mut [(); 2][..count.min(2)], count, |(), _| submit(is_neap))
        })
    };
    let (ours, theirs) =
        timing::interleaved_medians(setting.scale(5, 1), || time(true, 1), || time(false, 1))?;
    let (our_count, their_count) = setting.scale((1000, 20), (20, 2));
    let (all_theirs, all_ours) = (time(false, their_count)?, time(true, our_count)?);
    let ratios = [
        theirs.div_duration_f64(ours),
        (all_theirs / their_count as u32).div_duration_f64(all_ours / our_count as u32),
    ];
    let one = |took: Duration| format!("{} ms", three_digits(took.as_secs_f64() * 1e3));
    let baseline =
        format!("spark-submit: {}; {} over {their_count}", one(theirs), rate(their_count, all_theirs));
    let baseline = (baseline, ratios.map(|ratio| format!("{} ×", three_digits(ratio))).join("; "));
    let figures = format!("{}; {} over {our_count}", one(ours), rate(our_count, all_ours));
    let work = "Spark submission to driver pod: one, and two at a time".into();
    Ok(row(work, figures, baseline, "≥ 50 ×", Some(ratios.iter().all(|ratio| *ratio >= 50.0))))
}

/// All wait for an elastic pool that has no nodes.
fn waiting(setting: &Setting) -> Result<Row> {
    const PLACEHOLDERS: usize = 100;
    let mut cluster = Cluster::with_fake_nodes(setting, NODES)?;
    let (neap, jobs, mut connection) =
        (cluster.neap(setting, true)?, setting.scale(10_000, 100), cluster.connect()?);
    let mut objects = || {
        let count = |kind: &&str| {
            anyhow::Ok(
                connection.get(&format!("/api/v1/{kind}"))?.json()?["items"].as_array().map_or(0, Vec::len),
            )
        };
        ["pods", "configmaps", "services", "secrets", "events"].iter().map(count).sum::<Result<usize>>()
    };
    let (before, mut connections) = (objects()?, (0..8).map(|_| neap.connect()).collect::<Result<Vec<_>>>()?);
    let manifests = [
        json!({"kind": "Pool", "name": "cloud", "elastic": true, "nodes": {"pool": "cloud"}}),
        json!({"kind": "Queue", "name": "default", "pools": "cloud"}),
    ];
    connections[0].post(
        "/api/v1/apply",
        &json!({"documents": manifests.map(|manifest| json!({"manifest": manifest}))}).to_string(),
    )?;
    let job = |number| {
        json!({"manifest": {"kind": "Job", "name": format!("job-{number}"), "run": ["true"], "count": TASKS_IN_A_JOB}}).to_string()
    };
    http::post_all(&mut connections, "/api/v1/runs", jobs, job)?;
    ensure!(
        connections[0].get("/api/v1/queues")?.json()?[0]["waiting"] == jobs * TASKS_IN_A_JOB,
        "not all of them wait"
    );
    until(|| Ok(objects()? >= before + PLACEHOLDERS))?;
    let added = objects()? - before;
    let work = format!("Objects in etcd for {} waiting tasks", jobs * TASKS_IN_A_JOB);
    Ok(row(work, added.to_string(), alone(), "only the autoscaler's 100", Some(added <= PLACEHOLDERS)))
}

/// On a real node, by the API server's audit log.
fn calls(setting: &Setting) -> Result<Row> {
    let (count, directory) = (setting.scale(40, 4), setting.empty_directory()?);
    let (policy, log) = (directory.join("policy.yaml"), directory.join("audit.log"));
    let rule = json!({"level": "Metadata", "users": ["admin"], "verbs": ["get", "create", "patch", "delete"], "omitStages": ["RequestReceived", "ResponseStarted"]});
    fs::write(
        &policy,
        json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}).to_string(),
    )?;
    let mut cluster = Cluster::start(
        setting,
        1,
        &format!("--audit-policy-file={} --audit-log-path={}", policy.display(), log.display()),
    )?;
    let (neap, mut connection) = (cluster.neap(setting, false)?, cluster.connect()?);
    let logged = || {
        anyhow::Ok(
            fs::read_to_string(&log)?
                .lines()
                .filter(|line| line.contains(&format!("/namespaces/{NAMESPACE}/")))
                .count(),
        )
    };
    let before = logged()?;
    neap.time(&["run", "--count", &count.to_string(), "--cpu", "0.25", "--", "echo", "hello"])?;
    until(|| Ok(!connection.get("/api/v1/pods")?.has("neap/attempt")))?;
    let each = three_digits((logged()? - before) as f64 / count as f64);
    Ok(row(
        "API calls for a short task, from its pod's making to its deletion".into(),
        each,
        alone(),
        "–",
        None,
    ))
}

fn memory(setting: &Setting) -> Result<Row> {
    let nodes = setting.scale(5000, 500);
    let mut cluster = Cluster::with_fake_nodes(setting, nodes)?;
    let neap = cluster.neap(setting, true)?;
    let now = Snapshot::take(&[neap.pid()?])?;
    let last = neap.connect()?.get(&format!("/api/v1/nodes/fake-{}", nodes - 1));
    last.context("it does not know every node")?;
    Ok(row(
        format!("The server's memory with {nodes} nodes"),
        format!("{} MiB", three_digits(now.since(&now).resident_mib)),
        alone(),
        "–",
        None,
    ))
}
