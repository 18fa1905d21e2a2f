use neap_spec::{Cpu, Memory, Resources, TaskSize};

use crate::{Setup, application, assert_refused};

const DYNAMIC: &str = "-c spark.dynamicAllocation.enabled=true";
const OFF_HEAP: &str = "-c spark.memory.offHeap.enabled=TRUE -c spark.memory.offHeap.size=256m";

/// In cores and MiB.
fn amounts(resources: &Resources) -> (f64, u64) {
    (resources.cpu.0 as f64 / 1000.0, resources.memory.0 >> 20)
}

#[test]
fn one_jvm_is_charged_its_heap_and_sparks_overhead() {
    for (input, heap, charged) in [
        ("spark: {main: a.jar}", 1024, 1408),
        ("spark: {main: a.py}", 1024, 1433),
        ("spark: {main: a.R}", 1024, 1433),
        ("spark: {main: a.jar, driver: {memory: 4g}}", 4096, 4505),
        ("spark: {main: a.py, conf: {spark.driver.memory: 4096}}", 4096, 5734),
        ("--driver-memory 512M a.py", 512, 896),
        ("--driver-memory 2GB a.jar", 2048, 2432),
        ("--driver-memory 1500000k a.jar", 1464, 1848),
        ("--driver-memory 16g a.jar", 16384, 18022),
        ("-c spark.driver.memoryOverhead=100 -c spark.driver.memoryOverheadFactor=2 a.jar", 1024, 1124),
        ("-c spark.driver.memoryOverheadFactor=0.5 a.py", 1024, 1536),
        ("-c spark.driver.minMemoryOverhead=200m a.jar", 1024, 1224),
        ("-c spark.driver.minMemoryOverhead=200m --spark-version 3.5 a.jar", 1024, 1408),
        (&format!("{OFF_HEAP} a.jar"), 1024, 1664),
        ("-c spark.memory.offHeap.size=256m a.jar", 1024, 1408),
        ("-c spark.unsafe.offHeap=true -c spark.memory.offHeap.size=2097152 a.jar", 1024, 1410),
        ("-c spark.executor.pyspark.memory=100 a.py", 1024, 1533),
        ("-c spark.executor.pyspark.memory=100 a.jar", 1024, 1408),
    ] {
        let found = application(input).unwrap();
        assert_eq!((found.heap, found.here.memory), (Memory::mib(heap), Memory::mib(charged)), "{input}");
    }
}

#[test]
fn executors_are_merged_and_cut_down_unless_the_task_or_a_master_says_otherwise() {
    for (input, master, heap, charged) in [
        ("spark: {main: a.jar, executor: {memory: 1g}, executors: 3}", "local[3,4]", 3072, (3.0, 3456)),
        (
            "spark: {main: a.py, executor: {cores: 2, memory: 4g}, executors: {min: 2, max: 20}}",
            "local[4,4]",
            5851,
            (4.0, 8191),
        ),
        ("cpu: 1.5, memory: 2Gi, spark: {main: a.jar, executors: 8}", "local[2,4]", 1664, (1.5, 2048)),
        ("memory: 4Gi, spark: {main: a.jar, driver: {memory: 1g}}", "local[1,4]", 1024, (1.0, 4096)),
        ("a.jar", "local[4,4]", 1024, (4.0, 1408)),
        ("--master local[9] -c spark.executor.memory=4g a.jar", "local[9]", 1024, (4.0, 1408)),
        ("--remote sc://m a.py", "sc://m", 1024, (1.0, 1433)),
    ] {
        let found = application(input).unwrap();
        assert_eq!(
            (&*found.master.to_string(), found.heap.0 >> 20, amounts(&found.here)),
            (master, heap, charged),
            "{input}"
        );
    }
}

#[test]
fn yarn_is_charged_the_containers_that_spark_requests() {
    // One executor of 1408 MiB and an application master of 896, but for what a row changes.
    for (input, cores, memory) in [
        ("a.py", 2.0, 1408 + 896),
        ("--num-executors 3 --executor-cores 2 --executor-memory 8g a.py", 7.0, 3 * 9011 + 896),
        ("-c spark.executor.memoryOverheadFactor=0.5 a.jar", 2.0, 1536 + 896),
        ("-c spark.executor.minMemoryOverhead=1g a.jar", 2.0, 2048 + 896),
        ("-c spark.yarn.executor.memoryOverhead=2048 a.jar", 2.0, 3072 + 896),
        (
            "-c spark.executor.memoryOverhead=1g -c spark.yarn.executor.memoryOverhead=2g a.jar",
            2.0,
            2048 + 896,
        ),
        (&format!("{OFF_HEAP} -c spark.executor.pyspark.memory=1g a.py"), 2.0, 1408 + 256 + 1024 + 896),
        ("-c spark.yarn.am.memory=4g -c spark.yarn.am.cores=2 a.jar", 3.0, 1408 + 4505),
        ("-c spark.yarn.am.memoryOverhead=100 a.jar", 2.0, 1408 + 612),
        ("-c spark.yarn.am.minMemoryOverhead=0 a.jar", 2.0, 1408 + 896),
        ("-c spark.yarn.unmanagedAM.enabled=true a.jar", 1.0, 1408),
        ("--deploy-mode cluster --driver-memory 4g --driver-cores 2 a.py", 3.0, 1408 + 4505),
        ("--deploy-mode cluster -c spark.yarn.driver.memoryOverhead=1g a.py", 2.0, 1408 + 2048),
    ] {
        let found = application(&format!("--master yarn --num-executors 1 {input}")).unwrap();
        assert_eq!(amounts(&found.outside.unwrap()), (cores, memory), "{input}");
    }
}

#[test]
fn standalone_is_charged_heaps_alone() {
    for (input, expected) in [
        ("--total-executor-cores 7 --executor-cores 2 --executor-memory 4g", (6.0, 3 * 4096)),
        (&format!("--total-executor-cores 1 {OFF_HEAP}"), (1.0, 1024)),
        ("--total-executor-cores 1 --deploy-mode cluster --driver-memory 2g", (2.0, 3072)),
    ] {
        let found = application(&format!("--master spark://m:7077 {input} a.jar")).unwrap();
        assert_eq!(amounts(&found.outside.unwrap()), expected, "{input}");
    }
}

#[test]
fn only_a_driver_or_its_submitter_is_charged_here() {
    for (input, heap, here) in [
        ("--master yarn --driver-memory 4g a.py", 4096, (1.0, 5734)),
        ("--master yarn --driver-memory 4g --deploy-mode cluster a.py", 4096, (0.0, 512)),
        ("memory: 1Gi, spark: {main: a.jar, master: yarn, driver: {memory: 4g}}", 640, (1.0, 1024)),
    ] {
        let found = application(input).unwrap();
        assert_eq!((found.heap.0 >> 20, amounts(&found.here)), (heap, here), "{input}");
        assert_eq!(found.conf.get("spark.driver.memory").unwrap().replace("4g", "4096m"), format!("{heap}m"));
    }
}

#[test]
fn what_could_grow_is_held_to_its_limits() {
    let cpu =
        |cores| Setup { quota: TaskSize { cpu: Some(Cpu::cores(cores)), memory: None }, ..Setup::default() };
    let memory = Setup { quota: TaskSize { cpu: None, memory: Some(Memory::mib(8192)) }, ..Setup::default() };
    let cluster = Setup { cluster: "master: spark://m:7077, max: {cpu: 7}", ..Setup::default() };
    let dynamic = Setup { runtime: "conf: {spark.dynamicAllocation.enabled: true}", ..cpu(10) };
    let yarn = |flags: &str| format!("--master yarn {DYNAMIC} {flags} a.jar");
    let standalone = format!(
        "--master spark://m:1 {DYNAMIC} -c spark.dynamicAllocation.minExecutors=5 --total-executor-cores 2 a.jar"
    );
    // The most executors, the most cores and the first executors that Spark is told, and the cores charged there.
    for (setup, input, told, charged) in [
        (cpu(10), &*yarn(""), ["8", "-", "0"], 9.0),
        (cpu(10), &yarn("-c spark.dynamicAllocation.maxExecutors=3"), ["3", "-", "0"], 4.0),
        (cpu(10), &yarn("--num-executors 20"), ["20", "-", "20"], 21.0),
        (memory, &yarn(""), ["4", "-", "0"], 5.0),
        (cpu(10), "spark: {main: a.jar, master: yarn, executors: {min: 2, max: 50}}", ["8", "-", "2"], 9.0),
        (cpu(10), "spark: {main: a.jar, master: yarn, executors: 50}", ["-", "-", "50"], 51.0),
        (dynamic, "spark: {main: a.jar, master: yarn, executors: 3}", ["3", "-", "3"], 4.0),
        (Setup::default(), &yarn(""), ["-", "-", "0"], 3.0),
        (Setup::default(), "--master yarn a.jar", ["-", "-", "2"], 3.0),
        (cluster, "spark: {main: a.jar, cluster: x, executor: {cores: 2}}", ["-", "6", "-"], 6.0),
        (
            cluster,
            "spark: {main: a.jar, cluster: x, executor: {cores: 2}, executors: 2}",
            ["-", "4", "-"],
            4.0,
        ),
        (Setup::default(), &standalone, ["5", "2", "-"], 2.0),
    ] {
        let found = setup.application(input).unwrap();
        let names = ["spark.dynamicAllocation.maxExecutors", "spark.cores.max", "spark.executor.instances"];
        let settings = names.map(|name| found.conf.get(name).unwrap_or("-"));
        assert_eq!((settings, amounts(found.outside.as_ref().unwrap()).0), (told, charged), "{input}");
    }
}

#[test]
fn sizes_that_cannot_be_are_refused() {
    for (input, expected) in [
        ("memory: 512Mi, spark: {main: a.jar}", "memory: Spark needs at least 864Mi"),
        ("memory: 512Mi, spark: {main: a.jar, master: yarn}", "memory: Spark needs at least 864Mi"),
        ("spark: {main: a.jar, driver: {memory: 100m}}", "a heap of at least 480Mi"),
        (
            "--driver-memory 4Gi a.py",
            "`spark.driver.memory` cannot be `4Gi` (from --driver-memory); write it as `512m`",
        ),
        ("--driver-memory 1.5g a.py", "cannot be `1.5g`"),
        ("--driver-memory 99999999999p a.py", "cannot be `99999999999p`"),
        ("--driver-memory 0 a.py", "cannot be `0`"),
        ("--master spark://m:1 --executor-memory 4k a.py", "cannot be `4k`"),
        ("--master yarn --executor-cores 0 a.py", "cannot be `0` (from --executor-cores)"),
        ("--master yarn --num-executors 0 a.py", "cannot be `0` (from --num-executors)"),
        (
            "--master yarn -c spark.yarn.executor.memoryOverhead=x a.py",
            "`spark.yarn.executor.memoryOverhead` cannot",
        ),
        ("-c spark.driver.memoryOverheadFactor=NaN a.py", "cannot be `NaN`"),
        (
            "--master spark://m:1 --total-executor-cores 1 --executor-cores 2 a.py",
            "one executor needs 2 cores",
        ),
        (
            "spark: {main: a.py, master: yarn, conf: {spark.dynamicAllocation.enabled: '{{ date }}'}}",
            "with no template",
        ),
        ("spark: {main: a.py, conf: {spark.memory.offHeap.enabled: '{{ date }}'}}", "with no template"),
        ("outputs: [x], spark: {main: a.py, master: yarn, mode: cluster}", "leaves no files here"),
    ] {
        assert_refused(application(input), expected);
    }
}
