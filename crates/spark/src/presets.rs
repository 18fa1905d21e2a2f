//! The settings and packages that connect Spark to storage and to a shuffle service.

use neap_spec::{Runtime, S3, SparkVersion};

use crate::Conf;

pub(crate) fn apply(runtime: &Runtime, conf: &mut Conf) {
    if let Some(juicefs) = &runtime.juicefs {
        let settings = [
            ("spark.hadoop.fs.jfs.impl", "io.juicefs.JuiceFileSystem"),
            ("spark.hadoop.fs.AbstractFileSystem.jfs.impl", "io.juicefs.JuiceFS"),
            ("spark.hadoop.juicefs.meta", &juicefs.meta),
            ("spark.hadoop.juicefs.no-usage-report", "true"),
        ];
        conf.set_all(settings, &format!("runtime {}, `juicefs`", runtime.name));
    }
    if let Some(celeborn) = &runtime.celeborn {
        let settings = [
            ("spark.shuffle.manager", "org.apache.spark.shuffle.celeborn.SparkShuffleManager"),
            ("spark.celeborn.master.endpoints", &celeborn.masters.join(",")),
            ("spark.serializer", "org.apache.spark.serializer.KryoSerializer"),
            ("spark.sql.adaptive.localShuffleReader.enabled", "false"),
            // With these, dynamic allocation lets go of an executor as soon as it is idle.
            ("spark.shuffle.sort.io.plugin.class", "org.apache.spark.shuffle.celeborn.CelebornShuffleDataIO"),
            ("spark.shuffle.service.enabled", "false"),
            ("spark.dynamicAllocation.shuffleTracking.enabled", "false"),
        ];
        conf.set_all(settings, &format!("runtime {}, `celeborn`", runtime.name));
    }
}

/// A runtime's own Maven packages, and those of its presets.
pub fn packages(runtime: &Runtime, spark: &SparkVersion, scala: &str) -> Vec<String> {
    let juicefs =
        runtime.juicefs.iter().map(|juicefs| format!("io.juicefs:juicefs-hadoop:{}", juicefs.version));
    let celeborn = runtime.celeborn.iter().map(|celeborn| {
        format!(
            "org.apache.celeborn:celeborn-client-spark-{}-shaded_{scala}:{}",
            spark.major(),
            celeborn.version
        )
    });
    runtime.packages.iter().cloned().chain(juicefs).chain(celeborn).collect()
}

/// It must be of the very version of the release's Hadoop.
pub fn s3_package(hadoop: &str) -> String {
    format!("org.apache.hadoop:hadoop-aws:{hadoop}")
}

/// Keys come from the task's variables alone, so that no task picks up the machine's own role.
pub fn s3(s3: &S3, hadoop: &str, conf: &mut Conf) {
    // Hadoop 3.4 moved to the second AWS SDK.
    let provider = match ["2.", "3.0.", "3.1.", "3.2.", "3.3."].iter().any(|line| hadoop.starts_with(line)) {
        true => "com.amazonaws.auth.EnvironmentVariableCredentialsProvider",
        false => "software.amazon.awssdk.auth.credentials.EnvironmentVariableCredentialsProvider",
    };
    let own_server =
        s3.endpoint.iter().flat_map(|url| [("endpoint", url.as_str()), ("path.style.access", "true")]);
    for (name, value) in
        own_server.chain([("endpoint.region", &*s3.region), ("aws.credentials.provider", provider)])
    {
        // A task that brings keys as settings needs Hadoop's own way of finding them.
        if name != "aws.credentials.provider" || conf.get("spark.hadoop.fs.s3a.access.key").is_none() {
            conf.set_beneath(&format!("spark.hadoop.fs.s3a.{name}"), value, "the server's `s3`");
        }
    }
}
