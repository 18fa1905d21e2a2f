//! Storage apart from compute.

use std::fs;

use super::servers::{S3, juicefs_volume};
use super::{QUICK, spark_home};
use crate::harness::{Neap, until};

/// Writes a table to the URL that it is given, and reads it back.
const TABLE: &str = "import os, sys\nfrom pyspark.sql import SparkSession
spark = SparkSession.builder.getOrCreate()
spark.range(1000).write.parquet(sys.argv[1])
print(spark.read.parquet(sys.argv[1]).groupBy().sum().first()[0], os.getenv('AWS_SECRET_ACCESS_KEY'))";

fn job(fields: &str) -> String {
    let conf = format!("spark.driver.extraJavaOptions: '{QUICK}'");
    format!(
        "{{kind: Job, name: table, spark: {{main: table.py, log_level: warn, conf: {{{conf}}}, {fields}}}}}"
    )
}

fn one_setting_serves_jobs_uploads_logs_and_event_logs(version: &str) {
    let s3 = S3::start_at(&S3::install(), "127.0.0.1");
    let keys = format!("access_key: {}, secret_key: {}", S3::KEY, S3::SECRET);
    let setting =
        format!("fast_start: false\ns3: {{url: 's3://lake/neap', endpoint: '{}', {keys}}}", s3.endpoint);
    let neap = Neap::with_spark_and(version, &setting);
    neap.write("table.py", TABLE);
    neap.apply(&job("args: ['s3a://lake/table']")).expect(0);
    let lose = |folder: &str| fs::remove_dir_all(neap.home.join(folder)).unwrap();

    lose("blobs");
    assert_eq!(neap.ok("run table"), "499500 ***\n");
    s3.call("GET", "lake/table/_SUCCESS").expect(0);
    assert!(!neap.launch("r1").to_string().contains(S3::SECRET));

    until(|| neap.home.join("logs/r1/archived").exists());
    lose("logs/r1");
    assert!(neap.ok("logs r1").contains("499500"));
    lose("logs/r1");
    assert!(neap.visit("r1", "").contains("Completed Jobs"));
    neap.ok("delete run r1");
    assert!(
        !s3.call("GET", "lake?list-type=2&prefix=neap%2Flogs%2Fr1%2F").expect(0).stdout.contains("<Key>")
    );
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn s3_with_spark_3() {
    one_setting_serves_jobs_uploads_logs_and_event_logs("3.5");
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn s3_with_spark_4() {
    one_setting_serves_jobs_uploads_logs_and_event_logs("4.1");
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_table_goes_through_juicefs() {
    let (neap, (redis, url)) = (Neap::with_spark("4.1"), juicefs_volume());
    neap.write("table.py", TABLE);
    neap.apply(&format!(
        "{{kind: Runtime, name: default, home: '{}', juicefs: {{meta: '{url}', version: 1.0.2}},
          conf: {{spark.hadoop.juicefs.cache-dir: memory}}}}",
        spark_home("4.1").display()
    ))
    .expect(0);
    assert!(neap.run(&job("args: ['jfs://volume/table']")).expect(0).stdout.starts_with("499500 "));
    assert!(redis.directory.path().join("blocks/volume/chunks").exists());
}
