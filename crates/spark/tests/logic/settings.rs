use neap_spark::secrecy::is_sensitive;
use neap_spark::{Conf, parse_properties, presets};
use neap_spec::{Manifest, S3};

use crate::{Setup, application, assert_refused, manifest};

#[test]
fn each_layer_overrides_those_beneath_it() {
    let setup = Setup {
        runtime: "conf: {spark.a: 1, spark.b: 1, spark.c: 1}, locked: {spark.d: 1}",
        cluster: "master: yarn, hadoop_conf: /h, yarn_queue: etl, conf: {spark.b: 2, spark.c: 2, spark.d: 2}",
        ..Setup::default()
    };
    let input =
        "spark: {main: a.py, cluster: x, driver: {cores: 2}, conf: {spark.c: 3, spark.driver.cores: 3}}";
    let mut found = setup.application(input).unwrap();
    found.add_defaults(
        parse_properties(b"spark.a 0\nspark.e 9\nspark.e 0\nspark.executor.memory 9g").unwrap(),
    );
    for (name, value, origin) in [
        ("spark.e", "0", "the server's spark-defaults.conf"),
        ("spark.a", "1", "runtime x"),
        ("spark.b", "2", "cluster x"),
        ("spark.yarn.queue", "etl", "cluster x"),
        ("spark.c", "3", "the manifest's `conf`"),
        ("spark.driver.cores", "2", "the manifest's `driver`"),
        ("spark.d", "1", "runtime x, locked"),
        ("spark.executor.memory", "1024m", "Neap, by the task's size"),
    ] {
        assert_eq!((&*found.conf.0[name].value, &*found.conf.0[name].origin), (value, origin));
    }
}

fn locked() -> Setup<'static> {
    let runtime = "locked: {spark.a: 1, spark.driver.memory: 2g, spark.executor.memoryOverhead: 512m, spark.jars: s3a://b/a.jar,
                   spark.dynamicAllocation.enabled: true, spark.dynamicAllocation.maxExecutors: 5}";
    Setup { runtime, ..Setup::default() }
}

#[test]
fn changing_a_locked_setting_is_refused() {
    for (input, expected) in [
        ("-c spark.a=2 a.py", "the runtime `x` locks `spark.a`, and --conf changes it"),
        ("--driver-memory 4g a.py", "locks `spark.driver.memory`, and --driver-memory changes it"),
        ("spark: {main: a.py, conf: {spark.a: '{{ index }}'}}", "locks `spark.a`"),
        ("spark: {main: a.py, driver: {memory: 4g}}", "and the manifest's `driver` changes it"),
        ("spark: {main: a.py, jars: [b.jar]}", "locks `spark.jars`"),
        (
            "spark: {main: a.py, master: yarn, executors: {max: 9}}",
            "and the manifest's `executors` changes it",
        ),
        ("--master yarn --num-executors 9 a.py", "`spark.dynamicAllocation.maxExecutors` allows only 5"),
        ("--master yarn -c spark.dynamicAllocation.minExecutors=9 a.py", "allows only 5"),
        ("memory: 1Gi, spark: {main: a.jar}", "Spark needs at least"),
    ] {
        assert_refused(locked().application(input), expected);
    }
}

#[test]
fn a_lock_holds_against_merged_executors_old_names_and_a_claimed_origin() {
    for input in [
        "-c spark.a=1 a.py",
        "spark: {main: a.py, driver: {memory: 2g}}",
        "spark: {main: a.py, executor: {memory: 2g}}",
        "memory: 8Gi, spark: {main: a.py}",
        "spark: {main: a.py, conf: {spark.driver.memory: 4g}, origins: {spark.driver.memory: \"Neap, by the task's size\"}}",
    ] {
        let found = locked().application(input).unwrap();
        assert_eq!(
            (found.heap.0 >> 20, found.conf.get("spark.driver.memory")),
            (2048, Some("2g")),
            "{input}"
        );
    }
    let found = locked().application("--master yarn -c spark.yarn.executor.memoryOverhead=9g a.py").unwrap();
    assert_eq!(found.outside.unwrap().memory.0 >> 20, 5 * 1536 + 896);
}

#[test]
fn presets_bring_their_settings_and_packages() {
    let runtime = "juicefs: {meta: 'redis://db/1', version: 1.3.0}, celeborn: {masters: ['a:1', 'b:1'], version: 0.6.1},
                   packages: ['g:a:1'], conf: {spark.serializer: Own}";
    let conf = Setup { runtime, ..Setup::default() }.application("a.py").unwrap().conf;
    for (name, value) in [
        ("spark.hadoop.fs.jfs.impl", "io.juicefs.JuiceFileSystem"),
        ("spark.hadoop.juicefs.meta", "redis://db/1"),
        ("spark.shuffle.manager", "org.apache.spark.shuffle.celeborn.SparkShuffleManager"),
        ("spark.celeborn.master.endpoints", "a:1,b:1"),
        ("spark.serializer", "Own"),
    ] {
        assert_eq!(conf.get(name), Some(value));
    }
    let Manifest::Runtime(runtime) = manifest("Runtime", runtime) else { panic!() };
    assert_eq!(
        presets::packages(&runtime, &"3.5.1".parse().unwrap(), "2.12"),
        [
            "g:a:1",
            "io.juicefs:juicefs-hadoop:1.3.0",
            "org.apache.celeborn:celeborn-client-spark-3-shaded_2.12:0.6.1"
        ]
    );
}

#[test]
fn s3_suits_the_releases_hadoop_and_gives_way_to_the_task() {
    let [bucket, prefix, region, access_key, secret_key] = Default::default();
    let s3 =
        S3 { endpoint: Some("http://store:9000".into()), bucket, prefix, region, access_key, secret_key };
    for (hadoop, own, endpoint, provider) in [
        ("3.2.0", None, "http://store:9000", Some("com")),
        ("3.3.4", Some("endpoint"), "own", Some("com")),
        ("3.4.2", None, "http://store:9000", Some("software")),
        ("3.4.2", Some("access.key"), "http://store:9000", None),
    ] {
        let mut conf = Conf::default();
        conf.set_all(own.map(|name| (format!("spark.hadoop.fs.s3a.{name}"), "own")), "--conf");
        presets::s3(&s3, hadoop, &mut conf);
        let get = |name| conf.get(&format!("spark.hadoop.fs.s3a.{name}"));
        assert_eq!((get("endpoint"), get("path.style.access")), (Some(endpoint), Some("true")));
        assert_eq!(get("aws.credentials.provider").and_then(|class| class.split('.').next()), provider);
    }
}

#[test]
fn secrets_are_told_by_name_or_by_value() {
    for (setting, expected) in [
        ("spark.hadoop.fs.s3a.secret.key=x", true),
        ("spark.hadoop.juicefs.access-key=x", true),
        ("spark.hadoop.fs.s3a.encryption.key=x", true),
        ("spark.hadoop.fs.gs.auth.service.account.private.key=x", true),
        ("spark.sql.catalog.lake.credential=id:x", true),
        ("spark.executorEnv.API_KEY=x", true),
        ("spark.hadoop.juicefs.meta=redis://:x@db:6379/1", true),
        ("spark.url=jdbc:sqlserver://db;UID=a;PWD=x", true),
        ("spark.executor.extraJavaOptions=-Da=b -Ddb.password=x", true),
        ("spark.hadoop.fs.s3a.aws.credentials.provider=Class", false),
        ("spark.files=tokens.py,abfs://box@account:443/a", false),
        ("PWD=/home", false),
    ] {
        let (name, value) = setting.split_once('=').unwrap();
        assert_eq!(is_sensitive(name, value), expected, "{setting}");
    }
}

#[test]
fn secrets_go_into_a_file_and_not_onto_the_command_line() {
    let found =
        application("--remote 'sc://m/;token=t' --jars s3a://b/a.jar -c 'spark.db.password=密 #=\\' a.py x")
            .unwrap();
    let (arguments, file) = found.arguments(found.mode, "file");
    assert_eq!(
        arguments.join(" "),
        "--properties-file file --jars s3a://b/a.jar --conf spark.app.name=a.py ./a.py x"
    );
    let expected = [("spark.remote", "sc://m/;token=t"), ("spark.db.password", "密 #=\\")];
    assert_eq!(parse_properties(&file).unwrap(), expected.map(|(name, value)| (name.into(), value.into())));
}
