use neap_spark::submit::Translation;
use neap_spec::{DeployMode, Spark, template};

use crate::{assert_refused, parse, translate, translate_with};

fn spark(translation: Result<Translation, String>) -> Spark {
    *translation.unwrap().job.task.spark.unwrap()
}

fn fill(text: &str) -> String {
    template::fill(text, |_| Some("filled")).collect()
}

#[test]
fn a_flag_becomes_its_setting_in_either_spelling() {
    for (flag, setting) in [
        ("--name", "app.name"),
        ("--jars", "jars"),
        ("--packages", "jars.packages"),
        ("--exclude-packages", "jars.excludes"),
        ("--repositories", "jars.repositories"),
        ("--py-files", "submit.pyFiles"),
        ("--files", "files"),
        ("--archives", "archives"),
        ("--driver-memory", "driver.memory"),
        ("--driver-cores", "driver.cores"),
        ("--driver-java-options", "driver.extraJavaOptions"),
        ("--driver-class-path", "driver.extraClassPath"),
        ("--driver-default-class-path", "driver.defaultExtraClassPath"),
        ("--driver-library-path", "driver.extraLibraryPath"),
        ("--executor-memory", "executor.memory"),
        ("--executor-cores", "executor.cores"),
        ("--num-executors", "executor.instances"),
        ("--total-executor-cores", "cores.max"),
        ("--queue", "yarn.queue"),
        ("--principal", "kerberos.principal"),
        ("--keytab", "kerberos.keytab"),
        ("--node-label", "yarn.executor.nodeLabelExpression"),
    ] {
        for between in [' ', '='] {
            let (spark, name) = (
                spark(translate(&format!("--cluster c {flag}{between}-a=b a.jar"))),
                format!("spark.{setting}"),
            );
            assert_eq!((&*spark.conf[&name], &*spark.origins[&name]), ("-a=b", flag));
        }
    }
}

#[test]
fn the_other_flags_become_fields() {
    let line = "--master yarn --deploy-mode cluster --class Main --proxy-user ann --runtime r --spark-version 3.5 \
                --log-level WARN --neap-queue a/b --priority -3 -c spark.neap.timeout=2h a.jar";
    let expected = serde_json::json!({
        "name": "Main", "queue": "a/b", "priority": -3, "timeout": "2h",
        "spark": {
            "main": "a.jar", "class": "Main", "master": "yarn", "mode": "cluster", "proxy_user": "ann", "runtime": "r",
            "version": "3.5", "log_level": "warn", "defaults": false,
            "conf": {"spark.app.name": "Main"}, "origins": {"spark.app.name": "Spark's default"},
        },
    });
    assert_eq!(serde_json::to_value(translate(line).unwrap().job).unwrap(), expected);
    for switch in ["--supervise", "--verbose", "-v", "--version", "--help", "-h", "--load-spark-defaults"] {
        assert!(parse(switch).unwrap().has(switch));
    }
    for flag in ["--kill", "--status", "--remote"] {
        assert_eq!(parse(&format!("{flag} x")).unwrap().value(flag), Some("x"));
    }
    assert_eq!(spark(translate("--class Ignored a.py")).class, None);
}

#[test]
fn options_end_at_the_application_and_nothing_is_a_template() {
    let spark = spark(translate("-c 'spark.a={{ x }}' a.py --conf spark.b=1 '{{ date }}' ''"));
    assert_eq!(
        spark.args.iter().map(|word| fill(word)).collect::<Vec<_>>(),
        ["--conf", "spark.b=1", "{{ date }}", ""]
    );
    assert_eq!((&*fill(&spark.conf["spark.a"]), spark.conf.get("spark.b")), ("{{ x }}", None));
}

#[test]
fn a_flag_beats_conf_which_beats_files_which_beat_the_environment() {
    let (name, variables) = ("spark.driver.memory", [("SPARK_DRIVER_MEMORY", "1g")]);
    let file = &[(name, "2g")][..];
    for (line, file, expected) in [
        ("a.py", &[][..], ("1g", "$SPARK_DRIVER_MEMORY")),
        ("a.py", file, ("2g", "a file")),
        ("-c spark.driver.memory=9g --conf=spark.driver.memory=3g a.py", file, ("3g", "--conf")),
        ("--driver-memory 4g -c spark.driver.memory=3g a.py", file, ("4g", "--driver-memory")),
    ] {
        let spark = spark(translate_with(line, file, &variables));
        assert_eq!((&*spark.conf[name], &*spark.origins[name]), expected);
    }
    let translation = translate_with("-c fs.a=1 a.py", &[("hive.b", "2")], &[]).unwrap();
    assert_eq!(translation.ignored, ["hive.b", "fs.a"]);
}

#[test]
fn a_properties_file_turns_the_defaults_off() {
    for (line, reads_defaults, files) in [
        ("--properties-file a", false, &["a"][..]),
        ("--properties-file a --load-spark-defaults", true, &["a"]),
        ("--extra-properties-file b", true, &["b"]),
        ("--extra-properties-file b --properties-file a --extra-properties-file c", false, &["a", "b", "c"]),
    ] {
        let line = parse(line).unwrap();
        assert_eq!(line.reads_defaults(), reads_defaults);
        assert_eq!(line.properties_files().collect::<Vec<_>>(), files);
    }
}

#[test]
fn a_flag_that_the_master_has_no_use_for_is_passed_over() {
    let flags = "--num-executors 9 --total-executor-cores 9 --executor-memory 9g --driver-cores 9 a.jar";
    let names = ["executor.instances", "cores.max", "executor.memory", "driver.cores"];
    for (master, expected) in [
        ("local", ["1", "-", "-", "-"]),
        ("yarn --deploy-mode cluster", ["9", "-", "9g", "9"]),
        ("spark://m:7077", ["1", "9", "9g", "-"]),
    ] {
        let conf = spark(translate(&format!("-c spark.executor.instances=1 --master {master} {flags}"))).conf;
        assert_eq!(
            names.map(|name| conf.get(&format!("spark.{name}")).map_or("-", String::as_str)),
            expected
        );
    }
}

#[test]
fn it_goes_to_a_cluster_or_to_a_master() {
    let (master, cluster) = (&[("spark.master", "local[3]")][..], &[("spark.neap.cluster", "prod")][..]);
    for (flags, file, expected) in [
        ("", &[][..], "spark://env:1"),
        ("", master, "local[3]"),
        ("--master local", master, "local[1]"),
        ("--cluster prod", master, "prod"),
        ("--master yarn --cluster prod", master, "prod"),
        ("--master yarn", cluster, "prod"),
        ("--master local[2]", cluster, "local[2]"),
    ] {
        let spark = spark(translate_with(&format!("{flags} a.py"), file, &[("MASTER", "spark://env:1")]));
        let found =
            spark.cluster.map(|name| name.to_string()).xor(spark.master.map(|master| master.to_string()));
        assert_eq!(found.unwrap(), expected, "{flags}");
    }
}

#[test]
fn yarns_queue_is_offered_as_neaps() {
    for (flags, queue, offered) in [
        ("--master yarn --queue root.a.b", "default", Some("a/b")),
        ("--master yarn --queue a --neap-queue b", "b", Some("a")),
        ("--queue a/v1.2", "a/v1.2", None),
        ("--queue root.default", "default", None),
    ] {
        let Translation { job, yarn_queue, .. } = translate(&format!("{flags} a.py")).unwrap();
        assert_eq!((job.queue.as_str(), yarn_queue.as_ref().map(|queue| queue.as_str())), (queue, offered));
    }
}

#[test]
fn waiting_and_supervision_follow_the_master() {
    let flags = "--deploy-mode cluster --supervise -c spark.yarn.submit.waitAppCompletion=true a.jar";
    for (master, expected) in [("yarn", (Some(true), false)), ("spark://m:7077", (None, true))] {
        let Translation { job, mode, waits, .. } = translate(&format!("--master {master} {flags}")).unwrap();
        assert_eq!((mode, (waits, job.task.retries.is_some())), (Some(DeployMode::Cluster), expected));
    }
}

#[test]
fn any_name_runs_and_reaches_spark_as_it_was_given() {
    let (usual, long) = ("n".repeat(64), "名".repeat(200));
    for (name, job) in [
        (&*usual, &*usual),
        (&long, &long[..128 * 3]),
        ("2027 report", "2027 report"),
        ("每日销售", "每日销售"),
        ("/etl/daily", "etl-daily"),
        ("a\tb", "a-b"),
        ("?!", "?!"),
        ("-/..", "unnamed"),
        ("", "unnamed"),
        ("{{ x }}", "{{ x }}"),
    ] {
        let found = translate(&format!("--name '{name}' a.py")).unwrap().job;
        assert_eq!(
            (found.name.as_str(), &*fill(&found.task.spark.unwrap().conf["spark.app.name"])),
            (job, name)
        );
    }
    for (line, expected) in
        [("lib/a.py", "a.py"), ("--class a.Main a.jar", "a.Main"), ("--master yarn a.py", "env")]
    {
        assert_eq!(
            translate_with(line, &[], &[("SPARK_YARN_APP_NAME", "env")]).unwrap().job.name.as_str(),
            expected
        );
    }
}

#[test]
fn mistakes_are_named() {
    for (line, expected) in [
        ("--master local", "there is no application to run"),
        ("--name", "--name needs a value"),
        (
            "--executor-memroy 1g a.py",
            "unknown option `--executor-memroy`; did you mean `--executor-memory`?",
        ),
        ("--conf spark.a a.py", "`spark.a` has no `=`"),
        ("--deploy-mode Cluster a.py", "`Cluster` is not a deploy mode"),
        ("--master yarn-cluster a.py", "--master: `yarn-cluster` is not a master"),
        ("--master spark://m a.py", "write `local[N]`, `yarn`, `spark://HOST:PORT` or `k8s://HOST`"),
        ("--master local[0] a.py", "is not a master"),
        ("--master local --remote sc://m a.py", "`--remote` goes with neither"),
        ("--master local --cluster prod a.py", "a cluster has its own master"),
        ("--proxy-user a --principal b a.py", "`--proxy-user` does not go with `--principal`"),
        ("--proxy-user a -c spark.yarn.principal=b a.py", "`--proxy-user` does not go with `--principal`"),
        ("--kill r1 --status r1", "`--kill` does not go with `--status`"),
        ("--log-level wran a.py", "did you mean `warn`?"),
        ("--priority high a.py", "whole number"),
    ] {
        assert_refused(translate(line), expected);
    }
}
