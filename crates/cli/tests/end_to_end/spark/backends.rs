//! Success, failure, cancelling and logs, wherever Spark can run.
//!
//! The two versions take the two languages in opposite turns, so that each language meets each ending in each place.

use super::servers::Cluster;
use super::{QUICK, spark_home};
use crate::harness::{Neap, Outcome, is_alive, kill, until};

struct Place {
    neap: Neap,
    cluster: Option<Cluster>,
    options: String,
}

impl Place {
    fn here(version: &str) -> Self {
        let neap = Neap::with_spark(version);
        neap.apply("{kind: Queue, name: nightly}").expect(0);
        Self { neap, cluster: None, options: format!("--neap-queue nightly --driver-java-options '{QUICK}'") }
    }

    fn outside(version: &str, cluster: Cluster, mode: &str) -> Self {
        let Self { neap, options, .. } = Self::here(version);
        let manifest = format!(
            "{{kind: Cluster, name: far, {}, mode: {mode}, max: {{cpu: 2}}, env: {{SPARK_LOCAL_IP: 127.0.0.1}}, conf: {{
              spark.executor.instances: 1, spark.executor.extraJavaOptions: '{QUICK}', spark.yarn.am.extraJavaOptions: '{QUICK}',
              spark.yarn.jars: 'local:{}/jars/*', spark.yarn.stagingDir: 'file://$HERE/staging', spark.yarn.maxAppAttempts: 1}}}}",
            cluster.fields(),
            spark_home(version).display()
        );
        neap.apply(&manifest).expect(0);
        let waits = "--conf spark.standalone.submit.waitAppCompletion=true";
        Self { neap, cluster: Some(cluster), options: format!("{options} --cluster far {waits}") }
    }

    /// Runs a probe up to its task, does something meanwhile, and gives how its client ended, and its logs.
    #[track_caller]
    fn run(&mut self, file: &str, ending: &str, meanwhile: impl FnOnce(&Neap, &str)) -> (Outcome, String) {
        let neap = &self.neap;
        let mut client = neap.spawn(&neap.probe(&format!("{} --log-level warn", self.options), file, ending));
        until(|| neap.read("pids").lines().count() == 2 || client.try_wait().unwrap().is_some());
        let run = neap.json("get runs")[0]["id"].as_str().unwrap().to_string();
        let logs = || neap.call(&format!("logs {run}"));
        assert!(neap.path("pids").exists(), "{}", logs().stdout);
        meanwhile(neap, &run);
        let (outcome, logs) = (Outcome::from(client.wait_with_output().unwrap()), logs());
        let (logs, attempts) = (logs.stdout + &logs.stderr, neap.attempts(&run));
        assert!(
            attempts.len() == 1 && logs.contains("the executor speaks") && !logs.contains("neap-fact"),
            "{logs}"
        );
        until(|| self.cluster.as_mut().is_none_or(|cluster| cluster.has_ended(&attempts[0])));
        until(|| !neap.pids("pids", 2).into_iter().any(is_alive));
        assert_eq!(neap.json("get queues nightly")["used"]["cpu"], "0");
        (outcome, logs)
    }

    fn succeeds_across_a_restart(&mut self, version: &str, file: &str) {
        let (outcome, logs) = self.run(file, "return", |neap, run| {
            kill(neap.server_pid());
            assert!(neap.visit(run, "").contains("Active Jobs"));
            neap.release();
        });
        assert!(logs.contains(&format!("{version} some words nightly\n")), "{logs}");
        outcome.expect(0);
        assert!(self.neap.visit("r1", "").contains("Completed Jobs"));
        self.neap.ok("cancel r2");
    }

    fn fails(&mut self, file: &str) {
        let (outcome, logs) = self.run(file, "fail", |neap, _| neap.release());
        assert!(logs.contains("the driver gives up"), "{logs}");
        outcome.expect(if file.ends_with(".py") { 7 } else { 1 });
    }

    fn is_cancelled(&mut self, file: &str) {
        let (outcome, _) = self.run(file, "return", |neap, run| _ = neap.ok(&format!("cancel {run}")));
        assert_ne!(outcome.code, 0);
        assert_eq!(self.neap.json("get runs")[0]["state"], "cancelled");
    }

    fn meets_every_ending(mut self, version: &str) {
        let [one, other] = if version < "4" { ["probe.jar", "probe.py"] } else { ["probe.py", "probe.jar"] };
        self.succeeds_across_a_restart(version, one);
        self.fails(other);
        self.is_cancelled(one);
    }
}

macro_rules! for_each_version {
    ($($name:ident: $place:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "slow: `make test-cluster` runs it"]
            fn spark_3() {
                $place("3.5").meets_every_ending("3.5");
            }

            #[test]
            #[ignore = "slow: `make test-cluster` runs it"]
            fn spark_4() {
                $place("4.1").meets_every_ending("4.1");
            }
        }
    )*};
}

for_each_version! {
    here: Place::here;
    standalone_client: |version| Place::outside(version, Cluster::standalone(version), "client");
    standalone_cluster: |version| Place::outside(version, Cluster::standalone(version), "cluster");
    yarn_client: |version| Place::outside(version, Cluster::yarn(&[]), "client");
    yarn_cluster: |version| Place::outside(version, Cluster::yarn(&[]), "cluster");
}
