//! Runtimes, outside clusters and the plans that hold copies of them.

use std::sync::Arc;

use neap_model::{Changes, SparkPlan, StoredRuntime};
use neap_spec::{Cluster, State};
use neap_store::Store;
use serde_json::{from_value, json};

use crate::databases::Database;
use crate::{creating, history};

pub fn runtimes_clusters_and_spark_plans_are_loaded_as_committed(database: &Database) {
    let runtime = json!({"uploads": {}, "spec": {
        "name": "湖", "version": "3.5", "jars": ["a.jar"], "packages": ["g:a:1"], "python": ["pandas"], "env": {"A": "1"},
        "conf": {"spark.b": "2", "spark.a": "'"}, "locked": {"spark.c": "3"},
        "juicefs": {"meta": "redis://db/1", "version": "1.3.0"}, "celeborn": {"masters": ["a:1"], "version": "0.6.1"},
    }});
    let cluster = json!({
        "name": "far", "master": "yarn", "hadoop_conf": "/h", "yarn_queue": "q", "node_label": "gpu", "mode": "cluster",
        "runtime": "湖", "queues": ["a/b"], "max": {"cpu": "8", "memory": "1Ti"}, "env": {"A": "1"}, "conf": {"spark.a": "1"},
    });
    let spark: SparkPlan = from_value(json!({
        "runtimes": {"湖": runtime}, "clusters": {"far": cluster}, "quota": {"cpu": "4"}, "replays": {"run": "r7", "serial": 2},
    }))
    .unwrap();
    let (runtime, cluster): (StoredRuntime, Cluster) =
        (from_value(runtime).unwrap(), from_value(cluster).unwrap());
    let mut runs = [history(1, "a/x", State::Running)];
    let plan = Arc::make_mut(&mut runs[0].plan);
    (plan.spark, plan.is_attached) = (Some(spark.into()), true);

    let mut changes = creating(&runs);
    changes.runtimes.insert(runtime.spec.name.clone(), Some(runtime.clone().into()));
    changes.clusters.insert(cluster.name.clone(), Some(cluster.clone()));
    Store::open(&database.location).unwrap().commit(&changes).unwrap();
    let mut store = Store::open(&database.location).unwrap();
    let loaded = store.load().unwrap();
    assert_eq!((loaded.runtimes, loaded.clusters), (vec![runtime.clone()], vec![cluster.clone()]));

    let (runtimes, clusters) = ([(runtime.spec.name, None)].into(), [(cluster.name, None)].into());
    store.commit(&Changes { runtimes, clusters, ..Changes::default() }).unwrap();
    let loaded = store.load().unwrap();
    assert_eq!((loaded.runtimes, loaded.clusters, loaded.runs), (vec![], vec![], runs.into()));
}
