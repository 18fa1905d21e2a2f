//! Runtimes: versions, jars, Python packages and settings.

use std::fs;

use super::{QUICK, spark_home};
use crate::harness::{Neap, Outcome};

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_runtime_brings_its_version_jars_packages_and_settings_and_one_flag_picks_another() {
    let neap = Neap::with_spark("4.1");
    let own = fs::read_dir(spark_home("3.5").join("jars")).unwrap().map(|jar| jar.unwrap().path());
    let own =
        own.into_iter().find(|jar| jar.file_name().unwrap().to_str().unwrap().starts_with("commons-text-"));
    fs::copy(own.unwrap(), neap.path("commons-text-99.jar")).unwrap();
    neap.apply(&format!(
        "{{kind: Runtime, name: old, home: '{}', jars: [probe.jar, commons-text-99.jar], python: [six==1.16.0],
          packages: ['org.apache.commons:commons-csv:1.10.0'], env: {{WHO: runtime}},
          conf: {{spark.one: runtime, spark.two: runtime, spark.driver.extraJavaOptions: '{QUICK}'}}, locked: {{spark.three: runtime}}}}",
        spark_home("3.5").display()
    ))
    .expect(0);
    neap.write(
        "app.py",
        "import os, pyspark
spark = pyspark.SparkContext()
def jar(name):
    url = spark._jvm.java.lang.ClassLoader.getSystemResource(name.replace('.', '/') + '.class')
    return url and url.toString().split('!')[0].split('/')[-1]
print(spark.version[:3], os.getenv('WHO'), [spark.getConf().get(f'spark.{name}') for name in ['one', 'two', 'three']])
if spark.version < '4':
    print(*map(jar, ['Probe', 'org.apache.commons.text.WordUtils', 'org.apache.commons.csv.CSVFormat']))
    print(spark.parallelize([1]).map(lambda _: __import__('six').__version__).first())",
    );
    let submit = |options: &str| {
        neap.call(&format!("spark-submit --log-level warn --conf spark.two=mine {options} app.py"))
    };
    assert_eq!(
        submit("--runtime old").expect(0).stdout,
        "3.5 runtime ['runtime', 'mine', 'runtime']\n\
         probe.jar commons-text-99.jar org.apache.commons_commons-csv-1.10.0.jar\n1.16.0\n"
    );
    assert_eq!(submit("").expect(0).stdout, "4.1 None [None, 'mine', None]\n");
    submit("--runtime old --conf spark.three=mine").expect(2).says("the runtime `old` locks `spark.three`");
    submit("--runtime odl").expect(2).says("did you mean `old`?");
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn tasks_that_want_the_same_version_at_once_share_one_installation_beside_spark_home() {
    let neap = Neap::with_settings("{cpu: 4, fast_start: false}");
    neap.write("app.py", "from pyspark import SparkContext\nprint(SparkContext().version[:3])");
    neap.write("app.yaml", "{kind: Job, name: app, count: 2, spark: {main: app.py}}");
    neap.write(
        "python",
        "#!/bin/sh\ncase \"$*\" in *pip*) echo >> $HERE/installs;; esac\nexec python3 \"$@\"",
    );
    Outcome::of(neap.program("chmod").args(["+x", "python"])).expect(0);
    let mut run = neap.command("run --spark-version 3.5 app.yaml");
    let run =
        Outcome::of(run.env("SPARK_HOME", spark_home("4.1")).env("PYSPARK_PYTHON", neap.path("python")));
    assert_eq!((run.expect(0).stdout.matches("| 3.5\n").count(), neap.read("installs").len()), (2, 1));
}
