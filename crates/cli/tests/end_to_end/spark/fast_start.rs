//! Whichever way a JVM is started, its program sees what it would under Spark's own `spark-submit`.

use std::fs;

use serde_json::{Value, json};

use super::{PROGRAMS, spark_home};
use crate::harness::{Neap, Outcome, is_alive, until};

const ARGUMENTS: &str = "--master local[2] --name '日次 {{ x }}' --conf spark.driver.memory=2g --driver-memory 600m \
    --executor-memory 9g --conf spark.given=conf --conf spark.hadoop.mine=ours -c spark.sql.ansi.enabled=false \
    --conf 'spark.quoted=a \"b\" $c \\d' --conf spark.my.password=hunter2 --conf unknown=1 \
    --driver-java-options '-Dmine=\"a b\" -Duser.timezone=Asia/Tokyo' --py-files lib/helper.py --files words.txt \
    witness.py 'a b' '' --conf '{{ date }}'";

impl Neap {
    fn standbys(&self) -> Vec<Value> {
        self.json("get nodes local")["standbys"].as_array().cloned().unwrap_or_default()
    }

    fn wait_for_standby(&self) {
        until(|| self.standbys().iter().any(|standby| standby["ready"] == true));
    }
}

/// Without what differs from one start to the next, and what the manual says that Neap adds.
fn comparable(outcome: Outcome) -> Value {
    let mut seen = outcome.expect(3).json();
    let settings = "app.id app.startTime app.submitTime driver.port app.initial. sql.artifact. \
        authenticate driver.host driver.bindAddress eventLog. extraListeners neap. ui.";
    let variables = "NEAP_ PYSPARK_GATEWAY_ SPARK_BEELINE_OPTS PYTHONPATH SHLVL OLDPWD _ PWD";
    let mut strip = |part: &str, prefix: &str, starts: &str| {
        let is_left_out =
            |name: &str| starts.split(' ').any(|start| name.starts_with(&format!("{prefix}{start}")));
        seen[part].as_object_mut().unwrap().retain(|name, _| !is_left_out(name));
    };
    strip("settings", "spark.", settings);
    ["variables", "java's variables", "child's variables"].iter().for_each(|part| strip(part, "", variables));
    seen
}

#[track_caller]
fn assert_alike(ours: &Value, sparks: &Value) {
    let mut differences = Vec::new();
    for (part, expected) in sparks.as_object().unwrap() {
        match ours[part].as_object().zip(expected.as_object()) {
            Some((one, other)) => {
                let names = one.keys().chain(other.keys()).filter(|name| one.get(*name) != other.get(*name));
                differences.extend(
                    names.map(|name| format!("{part}: {name}: {} for {}", ours[part][name], expected[name])),
                );
            }
            None if ours[part] != *expected => {
                differences.push(format!("{part}: {} for {expected}", ours[part]))
            }
            None => {}
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn compare_with_sparks_own(version: &str) {
    let neap = Neap::with_spark_and(version, "");
    fs::copy(format!("{PROGRAMS}/witness.py"), neap.path("witness.py")).unwrap();
    neap.write("lib/helper.py", "def double(n): return 2 * n");
    neap.write("conf/spark-defaults.conf", "spark.given file\nspark.filed = é  \nspark.master local[1]\n");
    neap.write("conf/spark-env.sh", "FROM_SCRIPT=yes");
    let submit = |program: &[&str]| {
        let mut command = neap.program("sh");
        command
            .args(["-c", "umask 027; exec \"$@\"", "sh"])
            .args(program)
            .args(shlex::split(ARGUMENTS).unwrap());
        command.env("SPARK_HOME", spark_home(version)).env("SPARK_CONF_DIR", neap.path("conf"));
        Outcome::of(command.env("SPARK_LOCAL_IP", "127.0.0.1").env("MINE", "a=b c"))
    };
    let sparks = comparable(submit(&[spark_home(version).join("bin/spark-submit").to_str().unwrap()]));
    assert_eq!(
        sparks["result"],
        json!([[2, 4], [["a b"]], [["1970-01-01 09:00:00", null]], [["some words"]]])
    );

    assert_alike(&comparable(submit(&[crate::harness::PROGRAM, "spark-submit"])), &sparks);
    assert!(["cold", "archive"].map(Value::from).contains(&neap.launch("r1")["start"]));
    neap.wait_for_standby();
    let on_a_standby = submit(&[crate::harness::PROGRAM, "spark-submit"]);
    for part in ["variables", "java's variables", "child's variables"] {
        assert_eq!(on_a_standby.json()[part]["NEAP_RUN_ID"], "r2");
    }
    assert_alike(&comparable(on_a_standby), &sparks);
    assert_eq!(neap.launch("r2")["start"], "standby");
}

#[test]
fn a_program_sees_the_same_under_spark_4_cold_and_on_a_standby() {
    compare_with_sparks_own("4.1");
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_program_sees_the_same_under_spark_3_cold_and_on_a_standby() {
    compare_with_sparks_own("3.5");
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_standby_is_only_for_the_very_same_jvm_and_gives_way_to_real_work() {
    let neap = Neap::with_spark_and("4.1", "standbys: 1");
    neap.write("app.py", "import os\nprint(os.getppid(), os.getcwd(), open('words.txt').read())");
    let run = |fields: &str| {
        let printed =
            neap.run(&format!("{{kind: Job, name: app, files: words.txt, {fields}}}")).expect(0).stdout;
        let id = neap.json("get runs")[0]["id"].as_str().unwrap().to_string();
        assert!(printed.ends_with(&format!("/{id}-1/work some words\n")), "{printed}");
        let is_warm = ["standby", "warming"].map(Value::from).contains(&neap.launch(&id)["start"]);
        (is_warm, printed.split(' ').next().unwrap().parse::<u32>().unwrap())
    };
    let usual = "spark: {main: app.py}";
    for other in [
        "spark: {main: app.py, driver: {memory: 2g}}",
        "spark: {main: app.py, conf: {spark.driver.extraJavaOptions: -Da=b}}",
        "spark: {main: app.py}, env: {TZ: Asia/Tokyo}",
    ] {
        run(usual);
        until(|| !neap.standbys().is_empty());
        assert!(!run(other).0, "{other}");
    }
    run(usual);
    neap.wait_for_standby();
    let (is_warm, jvm) = run("spark: {main: app.py, args: [x], conf: {spark.mine: other}}");
    assert!(is_warm && !is_alive(jvm));

    until(|| !neap.standbys().is_empty());
    let large = neap.submit("{kind: Job, name: large, memory: 15Gi, run: sleep 1000}");
    until(|| neap.get(&large)["state"] == "running" && neap.standbys().is_empty());
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn an_archive_and_compiled_pyspark_are_built_in_the_background_and_then_used() {
    let neap = Neap::with_settings("standbys: 0");
    neap.write("app.py", "import pyspark\nprint(pyspark.__cached__)");
    let run = |options: &str| {
        let mut command = neap.command(&format!("spark-submit {options} app.py"));
        Outcome::of(command.env("SPARK_HOME", spark_home("4.1"))).expect(0).stdout
    };
    run("");
    assert_eq!(neap.launch("r1")["start"], "cold");
    let archive =
        neap.launch("r1")["command"].as_array().unwrap().iter().find_map(|word| {
            word.as_str()?.strip_prefix("-XX:SharedArchiveFile=").map(std::path::PathBuf::from)
        });
    crate::harness::within(900, || archive.as_ref().unwrap().exists());
    let printed = run("--driver-java-options -Xlog:class+load");
    assert!(printed.contains("org.apache.spark.deploy.SparkSubmit source: shared objects file"));
    assert!(printed.lines().any(|line| line.ends_with(".pyc") && fs::exists(line).unwrap()));
}
