//! Spark with real executors.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use serde_json::{Value, json};

use super::{Kube, NAMESPACE, SPARK};
use crate::harness::{Outcome, repository, until, within};
use crate::spark::{QUICK, spark_home};

/// Its tasks take until the driver's directory has `go`, and it ends with a thread left running.
const GATED: &str = "import os, sys, threading, time\nfrom pyspark import SparkConf, SparkContext
spark = SparkContext(conf=SparkConf().setAppName('7 日次' + 'x' * 64))
def work(n):
    print('the executor speaks', file=sys.stderr, flush=True)
    time.sleep(1)
    return n
while True:
    total = spark.parallelize(range(12), 12).map(work).map(lambda n: (n % 3, n)).reduceByKey(int.__add__, 2).values().sum()
    print('total', total)
    if os.path.exists('go'): break
if 'linger' in sys.argv: threading.Thread(target=threading.Event().wait).start()";

impl Kube {
    fn with_spark(version: &str) -> Self {
        let kube = Self::with_neap(Some(&spark_home(version)));
        let conf =
            format!("spark.driver.extraJavaOptions: '{QUICK}', spark.executor.extraJavaOptions: '{QUICK}'");
        kube.neap
            .apply(&format!("{{kind: Runtime, name: default, image: '{SPARK}', conf: {{{conf}}}}}"))
            .expect(0);
        kube.neap.write("gated.py", GATED);
        kube
    }

    fn submit_gated(&self, fields: &str, spark: &str) -> String {
        self.neap.submit(&format!(
            "{{kind: Job, name: app, {fields} spark: {{main: gated.py, log_level: warn, {spark}}}}}"
        ))
    }

    fn let_finish(&self, run: &str) {
        let pod = self.neap.attempts(run)[0]["pod"].as_str().unwrap().replace("/", " ");
        self.ok(&format!("exec -c spark-kubernetes-driver -n {pod} -- touch go"));
        self.neap.ok(&format!("wait {run}"));
    }

    fn executors(&self, run: &str, step: usize) -> Vec<Value> {
        self.neap.get(run)["steps"][step]["executors"].as_array().cloned().unwrap_or_default()
    }

    /// The first page of a run's UI.
    fn ui(&self, run: &str) -> String {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--show-error",
            "--fail-with-body",
            "--retry",
            "9",
            "--location",
            "--noproxy",
            "*",
        ]);
        curl.args([
            "--connect-to",
            &format!("::{}", self.service("gateway")),
            "--oauth2-bearer",
            self.neap.ok("token").trim(),
        ]);
        Outcome::of(curl.arg(format!("http://{run}.ui.localhost/"))).expect(0).stdout
    }
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn the_demo_runs_with_executors_on_both_nodes_and_its_history_opens() {
    let kube = Kube::with_spark("4.1");
    let demo = repository().join("examples/retail/retail.yaml");
    let printed = kube.neap.ok(&format!("run --image {SPARK} {}", demo.display()));
    assert!(
        printed.contains("on k8s://")
            && printed.contains("from 201,192 orders")
            && printed.contains("9,081,394.85"),
        "{printed}"
    );
    let nodes: BTreeSet<_> = kube
        .executors("r1", 2)
        .iter()
        .map(|executor| executor["node"].as_str().unwrap().to_string())
        .collect();
    assert_eq!(Vec::from_iter(nodes), kube.nodes);
    until(|| kube.names("-n neap-retail pods,services,configmaps") == ["kube-root-ca.crt"]);
    assert!(kube.neap.ok("logs r1 aggregate").contains("executor 1 | "));
    assert!(kube.ui("r1").contains("Completed Jobs"));
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn two_applications_that_would_deadlock_run_in_turn_and_are_charged_what_their_pods_request() {
    let kube = Kube::with_spark("3.5");
    let sizes = "spark.executor.pyspark.memory: 512m, spark.memory.offHeap.enabled: true, spark.memory.offHeap.size: 256m";
    let spark = format!("executors: 1, executor: {{cores: 2}}, driver: {{cores: 2}}, conf: {{{sizes}}}");
    let [first, second] =
        ["linger", "return"].map(|ending| kube.submit_gated("", &format!("{spark}, args: [{ending}]")));
    let reserved = kube.neap.json("get queues default")["used"]["memory"].clone();
    kube.wait_for(&first, "total 66");
    let requests = kube
        .items(&format!("{NAMESPACE} pods"))
        .into_iter()
        .map(|pod| pod["spec"]["containers"][0]["resources"]["requests"]["memory"].clone());
    assert_eq!(
        (json!(requests.collect::<Vec<_>>()), reserved),
        (json!(["1433Mi", "2201Mi"]), json!("3634Mi"))
    );
    assert!(kube.neap.get(&second)["state"] == "waiting" && kube.ui(&first).contains("Spark Jobs"));

    let driver = kube.items(&format!("{NAMESPACE} pods -l spark-role=driver")).remove(0);
    let direct = Outcome::of(Command::new("curl").args([
        "--silent",
        "--noproxy",
        "*",
        &format!("http://{}:4040/jobs/", driver["status"]["podIP"].as_str().unwrap()),
    ]));
    assert!(!kube.is_lab || direct.stdout.contains("Open this through Neap"), "{direct:?}");
    assert_eq!(kube.neap.attempts(&first)[0]["launch"]["settings"]["spark.authenticate"]["value"], "true");

    kube.kill_server();
    kube.let_finish(&first);
    kube.wait_for(&second, "total 66");
    kube.let_finish(&second);
    assert!(kube.neap.ok(&format!("logs {first}")).contains("executor 1 | the executor speaks"));
    assert_eq!((kube.neap.attempts(&first).len(), kube.executors(&first, 0).len()), (1, 1));
    kube.assert_nothing_is_left();
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_queue_takes_its_guarantee_back_from_an_elastic_application_which_still_finishes() {
    let kube = Kube::with_spark("4.1");
    let neap = &kube.neap;
    neap.apply("{kind: Queue, name: owed, guarantee: {cpu: 2, memory: 1Gi}, preemption: {after: 1s}}")
        .expect(0);
    let run = kube.submit_gated(
        "",
        "executors: {min: 1, max: 100}, conf: {spark.dynamicAllocation.executorAllocationRatio: 1}",
    );
    let running = || kube.executors(&run, 0).iter().filter(|executor| executor["state"] == "running").count();
    within(300, || running() == 3 && neap.ok(&format!("why {run}")).contains("more executors wait"));
    kube.wait_for(&run, "executor 3 | ");
    assert!(kube.names(&format!("{NAMESPACE} pods --field-selector spec.nodeName=")).len() <= 11);

    let owed = neap.submit(
        "{kind: Job, name: owed, queue: owed, count: 2, gang: true, run: 'echo mine; sleep 1000', grace: 1s}",
    );
    kube.wait_for(&owed, "mine");
    assert_eq!(
        (
            running(),
            kube.executors(&run, 0).iter().filter(|executor| executor["cause"] == "preempted").count()
        ),
        (1, 2)
    );
    kube.let_finish(&run);
    assert!(
        neap.ok(&format!("logs --driver {run}"))
            .lines()
            .all(|line| !line.starts_with("total") || line == "total 66")
    );
    assert_eq!(neap.attempts(&run).len(), 1);
    kube.assert_nothing_is_left();
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn executors_that_cannot_start_fail_their_application_with_the_cause() {
    let kube = Kube::with_spark("4.1");
    let small = "executors: 1, conf: {spark.kubernetes.driver.request.cores: 0.5";
    let runs = [
        "spark.executor.extraJavaOptions: -Xss1k",
        "spark.executor.memoryOverhead: 1m, spark.kubernetes.executor.deleteOnTermination: true,
         spark.executor.extraJavaOptions: '-Xms1g -XX:+AlwaysPreTouch -XX:+PrintCommandLineFlags'",
    ]
    .map(|conf| kube.submit_gated("", &format!("{small}, {conf}}}")));
    let wait = |run: &str| {
        kube.neap.call(&format!("wait {run}")).expect(1).says("3 executors in a row failed as they started")
    };
    wait(&runs[0]).says("stack size specified is too small");
    wait(&runs[1]).says("oom");
    kube.assert_nothing_is_left();
    assert_eq!(kube.executors(&runs[1], 0)[0]["cause"], "oom");
    assert!(kube.neap.ok(&format!("logs {}", runs[1])).contains("executor 1 | -XX:+AlwaysPreTouch"));
}

/// What bears on how a driver runs, with each side's own names taken out.
fn essence(kube: &Kube, namespace: &str) -> (Value, BTreeMap<String, String>) {
    let one = |what: &str| {
        until(|| !kube.items(&format!("{namespace} {what}")).is_empty());
        kube.items(&format!("{namespace} {what}")).remove(0)
    };
    let (pod, service, conf) =
        (one("pods"), one("services"), one("configmaps --field-selector metadata.name!=kube-root-ca.crt"));
    let (container, labels) = (&pod["spec"]["containers"][0], &pod["metadata"]["labels"]);
    assert!(
        service["spec"]["selector"].as_object().unwrap().iter().all(|(key, value)| labels[key] == *value)
    );
    assert!(
        [&service, &conf]
            .iter()
            .all(|object| object["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"])
    );
    let named =
        |list: &Value, name: &str| list.as_array().unwrap().iter().find(|item| item["name"] == name).cloned();
    let properties =
        neap_spark::parse_properties(conf["data"]["spark.properties"].as_str().unwrap().as_bytes());
    let mut properties: BTreeMap<_, _> = properties.unwrap().into_iter().collect();
    let host = format!(
        "{}.{}.svc",
        service["metadata"]["name"].as_str().unwrap(),
        pod["metadata"]["namespace"].as_str().unwrap()
    );
    for (name, value) in [
        ("driver.host", &json!(host)),
        ("app.id", &labels["spark-app-selector"]),
        ("kubernetes.driver.pod.name", &pod["metadata"]["name"]),
    ] {
        assert_eq!(json!(properties.remove(&format!("spark.{name}"))), *value, "{name}");
    }
    let ports = ["driver-rpc-port", "blockmanager", "spark-ui"];
    let essence = json!({
        "container": [container["name"], container["image"], container["imagePullPolicy"], container["args"], container["resources"]],
        "variables": (["SPARK_DRIVER_BIND_ADDRESS", "SPARK_CONF_DIR", "MINE"].map(|name| named(&container["env"], name).unwrap())),
        "conf": container["volumeMounts"].as_array().unwrap().iter().any(|mount| mount["mountPath"] == "/opt/spark/conf"),
        "ports": (ports.map(|name| [named(&container["ports"], name), named(&service["spec"]["ports"], name)].map(Option::unwrap))),
        "others": [pod["spec"]["restartPolicy"], service["spec"]["clusterIP"], labels["spark-role"], labels["team"]],
    });
    (essence, properties)
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_driver_is_what_sparks_own_spark_submit_makes() {
    let home = spark_home("4.1");
    let kube = Kube::start(None);
    kube.volume("neap", "system");
    kube.install(json!({"settings": {"kubernetes": {"start_timeout": "10m"}}}));
    let server = kube.ok("config view --minify -o jsonpath={.clusters[0].cluster.server}");
    let arguments = format!(
        "--master k8s://{server} --deploy-mode cluster --name '7 日次' --driver-memory 3g --executor-memory 2g --num-executors 1 \
         -c spark.kubernetes.container.image=lab.test/missing:1 -c spark.kubernetes.submission.waitAppCompletion=false \
         -c spark.kubernetes.driver.request.cores=700m -c spark.kubernetes.driver.label.team=ads -c spark.kubernetes.driverEnv.MINE=own \
         -c spark.driver.memoryOverheadFactor=0.25 -c 'spark.mine=a b=é' local:///app.py one 'two words'"
    );
    kube.ok("create namespace theirs");
    until(|| !kube.names("-n theirs serviceaccounts").is_empty());
    let mut theirs = kube.neap.program(home.join("bin/spark-submit"));
    theirs.args(["-c", "spark.kubernetes.namespace=theirs"]).args(shlex::split(&arguments).unwrap());
    Outcome::of(
        theirs
            .env("KUBECONFIG", &kube.kubeconfig)
            .env("SPARK_HOME", &home)
            .env("SPARK_LOCAL_IP", "127.0.0.1"),
    )
    .expect(0);
    kube.neap.ok(&format!("spark-submit {arguments}"));

    let ((ours, our_settings), (sparks, sparks_settings)) =
        (essence(&kube, NAMESPACE), essence(&kube, "-n theirs"));
    assert_eq!(ours, sparks);
    let differing = sparks_settings
        .iter()
        .filter(|(name, value)| our_settings.get(*name) != Some(value))
        .map(|(name, _)| &name[6..]);
    let expected = "app.submitTime kubernetes.driver.label.team kubernetes.driverEnv.MINE kubernetes.namespace \
        kubernetes.submission.waitAppCompletion kubernetes.submitInDriver master submit.deployMode submit.pyFiles";
    assert_eq!(differing.collect::<Vec<_>>().join(" "), expected);
}
