//! Spark tasks of manifests, on this machine.

use std::fs;

use super::spark_home;
use crate::harness::{Neap, Outcome, is_alive};

fn with_spark_home(neap: &Neap, arguments: &str) -> Outcome {
    Outcome::of(neap.command(arguments).env("SPARK_HOME", spark_home("4.1")))
}

#[test]
fn a_python_application_gets_its_size_settings_and_libraries_and_its_tasks_are_retried() {
    let mut neap = Neap::untouched();
    neap.home = neap.path("my home");
    neap.write("my home/config.yaml", "{cpu: 3, memory: 4Gi}");
    neap.ok("info");
    neap.write("lib/helper.py", "def double(n): return 2 * n");
    neap.write(
        "app.py",
        "import sys, helper\nfrom pyspark import SparkContext, TaskContext\nsc = SparkContext()
def flaky(n):
    assert TaskContext.get().attemptNumber() > 0
    return helper.double(n)
print(sc.master, sc.getConf().get('spark.driver.memory'), sc.getConf().get('spark.mine'), sys.argv[1:], sc.parallelize(range(10), 1).map(flaky).sum())
sys.exit(7)",
    );
    neap.write(
        "app.yaml",
        "kind: Job\nname: 日次 Café\nparams: {region: a b}\nspark:
          {main: app.py, py_files: lib/helper.py, args: ['{{ region }}', --conf], conf: {spark.mine: '{{ region }}'},
           executor: {cores: 2, memory: 4g}, executors: {min: 2, max: 20}, log_level: error}",
    );
    let outcome = with_spark_home(&neap, "run app.yaml").expect(1).says("exit code 7");
    assert_eq!(outcome.stdout, "local[3,4] 2925m a b ['a b', '--conf'] 90\n");
    assert!(!outcome.stderr.contains(" INFO "), "{}", outcome.stderr);
}

#[test]
fn a_jar_runs() {
    let neap = Neap::new();
    neap.write(
        "Count.java",
        "public class Count { public static void main(String[] args) {
           var spark = org.apache.spark.sql.SparkSession.builder().getOrCreate();
           System.out.println(spark.sparkContext().master() + \" \" + spark.range(Long.parseLong(args[0])).filter(\"id % 7 = 0\").count());
         } }",
    );
    Outcome::of(
        neap.program("javac")
            .arg("-proc:none")
            .arg("-cp")
            .arg(spark_home("4.1").join("jars/*"))
            .arg("Count.java"),
    )
    .expect(0);
    Outcome::of(neap.program("jar").args(["cf", "count.jar", "Count.class"])).expect(0);
    neap.write(
        "app.yaml",
        "{kind: Job, name: count, cpu: 2, spark: {main: count.jar, class: Count, args: [700]}}",
    );
    assert_eq!(with_spark_home(&neap, "run app.yaml").expect(0).stdout, "local[2,4] 100\n");
}

#[test]
fn cancelling_leaves_no_jvm_and_no_python_and_spark_listens_only_on_loopback() {
    let neap = Neap::new();
    neap.write(
        "app.py",
        "import os, time\nfrom pyspark import SparkContext
def note(*pids): open('$HERE/pids', 'a').write(''.join(f'{pid}\\n' for pid in pids))
note(os.getppid(), os.getpid())
SparkContext().parallelize([1]).foreach(lambda _: (note(os.getpid()), time.sleep(1000)))",
    );
    neap.write("app.yaml", "{kind: Job, name: app, spark: {main: app.py}}");
    with_spark_home(&neap, "run --detach app.yaml").expect(0);
    let pids = neap.pids("pids", 3);

    let links = fs::read_dir(format!("/proc/{}/fd", pids[0]))
        .unwrap()
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let sockets: Vec<_> = links
        .filter_map(|link| Some(link.to_str()?.strip_prefix("socket:[")?.trim_end_matches(']').to_string()))
        .collect();
    let table = ["tcp", "tcp6"]
        .map(|file| fs::read_to_string(format!("/proc/net/{file}")).unwrap_or_default())
        .concat();
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let listening: Vec<_> = rows
        .filter(|row| row[3] == "0A" && sockets.iter().any(|inode| inode == row[9]))
        .map(|row| row[1])
        .collect();
    assert!(
        listening.len() >= 2 && listening.iter().all(|address| address.contains("0100007F:")),
        "{listening:?}"
    );

    neap.ok("cancel r1");
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn a_spark_that_cannot_be_had_is_explained() {
    let neap = Neap::new();
    neap.write("app.py", "");
    neap.write("app.yaml", "{kind: Job, name: app, spark: {main: app.py, version: 99.1}}");
    let run = |name, value| Outcome::of(neap.command("run app.yaml").env(name, value)).expect(1);
    run("SPARK_HOME", "/nowhere").says("SPARK_HOME is /nowhere, which holds no Spark");
    run("JAVA_HOME", "/nowhere").says("Spark needs Java 17");
    run("PIP_NO_INDEX", "1").says("cannot install Spark 99.1: pip says").says("pyspark==99.1.*");
}
