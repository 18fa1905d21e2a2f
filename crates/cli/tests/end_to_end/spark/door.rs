//! `neap spark-submit`, as a shell or a script sees it.

use rustix::process::Signal;

use super::{QUICK, spark_home};
use crate::harness::{Neap, Outcome, PROGRAM, is_alive, signal, until};
use crate::tenant::as_root;

/// It needs no Spark context, and so starts soon.
const SLEEPER: &str =
    "import os, time\nopen('$HERE/pids', 'w').write(f'{os.getppid()}\\n{os.getpid()}\\n')\ntime.sleep(1000)";

#[test]
fn in_client_mode_the_run_ends_with_its_client_however_that_ends() {
    let neap = Neap::with_spark("4.1");
    neap.write("app.py", SLEEPER);
    for (run, sent, code) in [("r1", Signal::TERM, 143), ("r2", Signal::KILL, -1)] {
        neap.write("pids", "");
        let client = neap.spawn("spark-submit app.py");
        let pids = neap.pids("pids", 2);
        signal(client.id(), sent);
        Outcome::from(client.wait_with_output().unwrap()).expect(code);
        until(|| neap.get(run)["state"] == "cancelled");
        assert!(!pids.into_iter().any(is_alive));
    }
}

#[test]
fn in_cluster_mode_the_run_outlives_its_client_and_a_link_asks_after_it_and_kills_it() {
    let neap = Neap::with_spark("4.1");
    neap.write("app.py", SLEEPER);
    std::os::unix::fs::symlink(PROGRAM, neap.path("spark-submit")).unwrap();
    let link =
        |arguments: &str| Outcome::of(neap.program(neap.path("spark-submit")).args(arguments.split(' ')));
    let mut client = neap.spawn("spark-submit --master local --deploy-mode cluster app.py");
    let pids = neap.pids("pids", 2);
    client.kill().and_then(|()| client.wait()).unwrap();
    // Any run that was to end with a client has done so by the time that this one has.
    let mut attached = neap.spawn("spark-submit --master local app.py");
    until(|| neap.call("-o json get runs r2").stdout.contains("\"running\""));
    attached.kill().and_then(|()| attached.wait()).unwrap();
    until(|| neap.get("r2")["state"] == "cancelled");

    assert_eq!(link("--status r1").expect(0).json()["driverState"], "RUNNING");
    assert_eq!(link("--kill r1").expect(0).json()["success"], true);
    assert_eq!(link("--status r1").expect(0).json()["driverState"], "KILLED");
    assert!(!pids.into_iter().any(is_alive));
    link("--deploy-mode cluster --files gone.txt app.py").expect(2).says("there is no file `gone.txt`");
    link("--executer-memory 1g app.py").expect(2).says("did you mean `--executor-memory`?");
}

#[test]
fn a_dry_run_shows_where_each_setting_is_from_hides_secrets_and_starts_nothing() {
    let neap = Neap::with_spark("4.1");
    neap.write("my.conf", "spark.filed 1\nspark.db.password hunter2");
    let options = "--properties-file my.conf --conf spark.url=jdbc:x://me:hunter2@db --driver-memory 2g";
    let mut dry = neap.command(&format!("spark-submit --dry-run {options} probe.py"));
    let shown = Outcome::of(dry.env("MY_KEY", "hunter2")).expect(0).stdout;
    for part in
        ["-Xmx2048m", "spark.filed=1  (my.conf)", "spark.driver.memory=2g  (--driver-memory)", "MY_KEY=***"]
    {
        assert!(shown.contains(part), "no {part} in {shown}");
    }
    assert!(!shown.contains("hunter2") && neap.json("get runs") == serde_json::json!([]), "{shown}");

    neap.write("app.py", "import os\nprint('hunter2' in open(f'/proc/{os.getppid()}/cmdline').read())");
    assert_eq!(neap.ok(&format!("spark-submit {options} app.py")), "False\n");
    assert!(!neap.launch("r1").to_string().contains("hunter2"));
    assert_eq!(neap.launch("r1")["settings"]["spark.filed"]["origin"], "my.conf");
}

#[test]
fn any_name_runs_and_a_thread_that_is_left_running_holds_nothing_up() {
    let neap = Neap::with_spark("4.1");
    neap.release();
    let runs = [("probe.py", format!("7 日次/{}", "x".repeat(64))), ("probe.jar", "../ {{ ?".into())];
    let clients = runs.each_ref().map(|(file, name)| {
        let options =
            format!("--master local --log-level warn --driver-java-options '{QUICK}' --name '{name}'");
        neap.spawn(&format!("spark-submit {options} --files words.txt {file} linger ."))
    });
    for client in clients {
        let Outcome { stdout, stderr, .. } = Outcome::from(client.wait_with_output().unwrap()).expect(0);
        assert!(stdout.starts_with("4.1 some words default\n"), "{stdout}");
        assert!((stdout + &stderr).contains("its other threads are stopped"));
    }
    assert_eq!(neap.json("get queues default")["used"]["cpu"], "0");
}

#[test]
fn a_tenant_cannot_have_the_servers_files_read_by_any_option() {
    as_root(|| {
        let neap = Neap::for_tenants("fast_start: false");
        neap.share_spark(&spark_home("4.1"));
        let retail = neap.tenant("retail", "nobody", "");
        let private = neap.path("home/private/spark-defaults.conf");
        neap.write("home/private/spark-defaults.conf", "spark.stolen the-servers-secret");
        neap.write("home/private/spark-env.sh", "touch $HERE/ran");
        retail.write("app.py", "import pyspark\nprint(pyspark.SparkContext().getConf().getAll())");
        let (file, folder) = (private.display(), private.parent().unwrap().display());
        for fields in [
            format!("spark: {{main: app.py, files: 'file://{file}'}}"),
            format!("spark: {{main: app.py, conf: {{spark.files: '{file}'}}}}"),
            format!(
                "spark: {{main: app.py, conf: {{spark.yarn.keytab: '{file}', spark.yarn.principal: me}}}}"
            ),
            format!("spark: {{main: 'file://{file}', class: Main}}"),
            format!("spark: {{main: app.py}}, env: {{SPARK_CONF_DIR: '{folder}'}}"),
        ] {
            let outcome = retail.run(&format!("{{kind: Job, name: s, {fields}}}")).expect(1);
            let launch = retail.json("get runs s");
            assert!(!format!("{outcome:?}{launch}").contains("the-servers-secret"), "{fields}");
        }
        assert!(!neap.path("ran").exists() && neap.stored_copies("the-servers-secret") == [file.to_string()]);
    });
}
