//! `examples/night`, with real Spark, a real container and, in the slow suite, real Flink.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;

use super::receivers::Web;
use crate::containers::{Engine, Kind, as_real_root};
use crate::harness::{Neap, Outcome, repository};
use crate::spark::{python_package, spark_home};

struct Night {
    neap: Neap,
    alerts: Web,
    _engine: Engine,
}

impl Night {
    /// With the hours of the days from 20 December up to `end`.
    fn begin(end: &str) -> Self {
        let (engine, alerts) = (Engine::start(Kind::Podman), Web::start(200));
        engine.import("docker.io/library/busybox:1.37");
        let neap = Neap::with_settings(&engine.settings(""));
        Outcome::of(neap.command("info").env("SPARK_HOME", spark_home("4.1"))).expect(0);
        // Its schedules must not run by themselves here, nor its lake be shared.
        for file in fs::read_dir(repository().join("examples/night")).unwrap().flatten() {
            let text = fs::read_to_string(file.path()).unwrap().replace("/var/tmp/neap-lake", "$HERE/lake");
            neap.write(
                &format!("night/{}", file.file_name().display()),
                &text.replace("Asia/Shanghai", "Asia/Shanghai, end: 2026-12-31"),
            );
        }
        neap.ok("apply night");
        neap.call_with_input("secret set retail/alerts", &alerts.url).expect(0);
        neap.ok(&format!("backfill ingest --from 2026-12-20T01:00 --to {end}T00:00"));
        Self { neap, alerts, _engine: engine }
    }

    /// By region and product, from the raw orders.
    fn totals(&self, day: u32) -> BTreeMap<(String, u32), u64> {
        let hours = (0..24).map(|hour| {
            fs::read_to_string(self.neap.path(&format!("lake/orders/2026-12-{day}/{hour:02}.csv"))).unwrap()
        });
        let mut totals = BTreeMap::new();
        for line in hours.collect::<String>().lines() {
            let cells: Vec<_> = line.split(',').collect();
            *totals.entry((cells[0].into(), cells[1].parse().unwrap())).or_default() +=
                cells[2].parse::<u64>().unwrap();
        }
        totals
    }

    fn directory(&self, run: &Value, step: usize) -> std::path::PathBuf {
        let attempt = run["steps"][step]["attempts"].as_array().unwrap().last().unwrap();
        self.neap.home.join(format!("tasks/{}-{}/work", run["id"].as_str().unwrap(), attempt["serial"]))
    }
}

#[test]
fn a_week_is_backfilled_and_its_broken_day_is_told_of_and_repaired() {
    as_real_root(|| {
        let night = Night::begin("2026-12-27");
        let neap = &night.neap;
        neap.write("lake/orders/2026-12-23/09.csv", "north,7,a till has jammed\n");
        neap.call("backfill nightly --from 2026-12-21 --to 2026-12-27")
            .expect(1)
            .says("1 of 7 did not succeed");
        let broken = neap.runs_of("nightly")[3]["id"].as_str().unwrap().to_string();
        let alert = night.alerts.wait_for(&format!("nightly failed ({broken})"), 200).body;
        assert!(
            alert.contains("Due 2026-12-24 02:30:00 Asia/Shanghai")
                && alert.contains("aggregate, attempt 1: exit code 1"),
            "{alert}"
        );

        neap.ok("run ingest --due 2026-12-23T10:00");
        neap.call(&format!("retry {broken}")).expect(0);
        let runs = neap.runs_of("nightly");
        assert_eq!((runs.len(), night.alerts.requests().len()), (7, 1));
        for (run, day) in runs.iter().zip(20..) {
            let mut unpack = neap.program("tar");
            let packed = Outcome::of(unpack.arg("xzOf").arg(night.directory(run, 3).join("reports.tar.gz")))
                .expect(0)
                .stdout;
            let mut lines: Vec<_> = packed.lines().collect();
            let mut expected: Vec<_> = night
                .totals(day)
                .iter()
                .map(|((region, product), cents)| format!("{region},{product},{cents}"))
                .collect();
            (_, _) = (lines.sort_unstable(), expected.sort_unstable());
            assert!(run["state"] == "succeeded" && lines == expected, "{day}: {lines:?}");
        }
    });
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn flink_ranks_a_days_products() {
    as_real_root(|| {
        let flink = python_package("flink", &["--no-deps", "apache-flink-libraries==2.3.0"]);
        let scripts = python_package("flink-scripts", &["--no-deps", "apache-flink==2.3.0"]);
        let night = Night::begin("2026-12-21");
        // The two wheels are one installation.
        Outcome::of(
            night
                .neap
                .program("cp")
                .arg("-r")
                .args([flink, scripts].map(|wheel| wheel.join("pyflink")))
                .arg("."),
        )
        .expect(0);
        // They lack one jar of Flink's own distribution.
        let gateway =
            "dependency:copy -Dartifact=org.apache.flink:flink-sql-gateway:2.3.0 --quiet --batch-mode";
        let mut maven = std::process::Command::new("mvn");
        Outcome::of(
            maven
                .args(gateway.split(' '))
                .arg(format!("-DoutputDirectory={}", night.neap.path("pyflink/opt").display())),
        )
        .expect(0);
        night.neap.ok(&format!(
            "run nightly --due 2026-12-21 --param flink_home={}",
            night.neap.path("pyflink").display()
        ));
        let mut products = BTreeMap::<u32, u64>::new();
        night
            .totals(20)
            .into_iter()
            .for_each(|((_, product), cents)| *products.entry(product).or_default() += cents);
        let mut best: Vec<_> = products.into_iter().collect();
        best.sort_by_key(|(_, cents)| std::cmp::Reverse(*cents));
        let parts =
            night.directory(&night.neap.runs_of("nightly")[0], 4).join("best").read_dir().unwrap().flatten();
        let found: String = parts.map(|part| fs::read_to_string(part.path()).unwrap()).collect();
        assert_eq!(
            found,
            best[..3].iter().map(|(product, cents)| format!("{product},{cents}\n")).collect::<String>()
        );
    });
}
