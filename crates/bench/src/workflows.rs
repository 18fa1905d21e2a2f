//! Schedules, large workflows and a long history.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_model::{Attempt, AttemptId, Changes, Run};
use neap_spec::{Period, RunId, Time};
use neap_store::{Location, Store};

use crate::benchmark::{Benchmark, Setting};
use crate::neap::{Neap, wait_for_all_runs};
use crate::overhead::chain_workflow;
use crate::report::{Comparison, Row, Target, Timing, three_digits};
use crate::timing::interleaved_medians;

pub const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "schedules", peers: &[], measure: due_together },
    Benchmark { name: "steps", peers: &[], measure: many_steps },
    Benchmark { name: "history", peers: &[], measure: long_history },
];

fn due_together(setting: &Setting) -> Result<Row> {
    let (count, neap) = (setting.scale(10_000, 500), Neap::warm(setting)?);
    let due = (Time::now() + Period::seconds(setting.scale(8, 3))).whole_seconds();
    let rule = due.timestamp().strftime("%-S %-M %-H * * ?");
    let job =
        |number| format!("---\n{{kind: Job, name: job-{number}, run: [/bin/true], schedule: '{rule}'}}\n");
    let file = setting.empty_directory()?.join("jobs.yaml");
    fs::write(&file, (0..count).map(job).collect::<String>())?;
    neap.time(&["apply", &file.to_string_lossy()])?;
    let mut connection = neap.connect()?;
    setting.settle_disk()?;
    ensure!(Time::now() < due, "applying them took until they were due");
    std::thread::sleep(due.since(Time::now()));
    // A list shows only what is committed.
    while !connection.get("/api/v1/runs?detail=run&limit=1")?.has(&format!("\"r{}\"", count + 1)) {
        ensure!(Time::now() < due + Period::seconds(120), "they were never all recorded");
        std::thread::sleep(Duration::from_millis(10));
    }
    let took = Time::now().since(due);
    wait_for_all_runs(&mut connection)?;
    neap.verify(count + 1, count + 1)?;
    Ok(Row {
        work: format!("Recording the runs of {count} schedules that are due in one second"),
        neap: format!("{} s", three_digits(took.as_secs_f64())),
        baseline: "–".into(),
        ratio: "–".into(),
        target: "≤ 2 s".into(),
        is_met: Some(took <= Duration::from_secs(2)),
        hyperqueue: None,
        nomad: None,
    })
}

fn many_steps(setting: &Setting) -> Result<Row> {
    let (sizes, samples) = setting.scale(([10_000, 100], 3), ([500, 100], 1));
    let (neap, directory) = (Neap::warm(setting)?, setting.empty_directory()?);
    let files = sizes.map(|steps| directory.join(format!("{steps}.yaml")));
    sizes.iter().zip(&files).try_for_each(|(steps, file)| fs::write(file, chain_workflow(*steps)))?;
    setting.settle_disk()?;
    let time = |which: usize| neap.time(&["run", &files[which].to_string_lossy()]);
    let (large, small) = interleaved_medians(samples, || time(0), || time(1))?;
    neap.verify(1 + 2 * samples, 1 + samples * (sizes[0] + sizes[1]))?;
    let each = |took: Duration, steps: usize| Timing { tasks: 1, took: took / steps as u32 };
    let comparison = Comparison {
        work: format!("A step, in a chain of {}", sizes[0]),
        target: Target::AtMostTimes(1.5),
        neap: each(large, sizes[0]),
        baseline_name: format!("of {}", sizes[1]),
        baseline: each(small, sizes[1]),
        hyperqueue: None,
        nomad: None,
    };
    Ok(comparison.row())
}

/// All but the first two runs are copies of a real one. Those two are the only ones that failed, or are in `rare`.
fn with_history(setting: &Setting, runs: u64) -> Result<Neap> {
    let neap = Neap::warm(setting)?;
    let file = setting.empty_directory()?.join("rare.yaml");
    fs::write(&file, "{kind: Queue, name: rare}\n---\n{kind: Job, name: once, queue: rare, run: 'false'}")?;
    ensure!(neap.time(&["run", &file.to_string_lossy()]).is_err(), "a job that must fail has not");
    neap.time(&["server", "stop"])?;
    let mut store = Store::open(&Location::Sqlite(neap.home().join("neap.db")))?;
    let real = store.history(RunId(1))?.context("the first run is not stored")?;
    for first in (3..=runs).step_by(10_000) {
        let mut changes = Changes::default();
        for id in (first..=runs).take(10_000).map(RunId) {
            let attempt = Attempt { id: AttemptId { run: id, serial: 1 }, ..real.attempts[0].clone() };
            changes.runs.insert(
                id,
                Run { id, key: Some(format!("owner/{:032x}", fastrand::u128(..))), ..real.run.clone() },
            );
            changes.plans.insert(id, real.plan.clone());
            changes.steps.insert((id, 0), (attempt.step_name.clone(), real.steps[0].clone()));
            changes.attempts.insert(attempt.id, attempt);
        }
        store.commit(&changes)?;
    }
    Ok(neap)
}

fn long_history(setting: &Setting) -> Result<Row> {
    let (runs, samples) = setting.scale((1_000_000, 21), (20_000, 3));
    let (long, short) = (with_history(setting, runs)?, with_history(setting, 1000)?);
    ensure!(long.newest_run()?["id"] == format!("r{runs}"), "the server does not see the history");
    setting.settle_disk()?;
    let start = |neap: &Neap| neap.time(&["server", "stop"]).and_then(|_| neap.time(&["get", "queues"]));
    let mut cases =
        vec![("start-up".to_string(), interleaved_medians(samples, || start(&long), || start(&short))?)];
    for options in ["", " --state failed", " --of once", " --queue rare"] {
        let command = format!("get runs{options}");
        let words: Vec<_> = command.split(' ').collect();
        cases.push((
            format!("`{command}`"),
            interleaved_medians(samples, || long.time(&words), || short.time(&words))?,
        ));
    }
    let listed = |figure: &dyn Fn(&(Duration, Duration)) -> f64| {
        cases.iter().map(|(_, pair)| three_digits(figure(pair))).collect::<Vec<_>>().join(", ")
    };
    Ok(Row {
        work: format!(
            "With {runs} runs stored: {}",
            cases.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
        ),
        neap: format!("{} ms", listed(&|(long, _)| long.as_secs_f64() * 1e3)),
        baseline: format!("with 1000: {} ms", listed(&|(_, short)| short.as_secs_f64() * 1e3)),
        ratio: format!("{} ×", listed(&|(long, short)| long.div_duration_f64(*short))),
        target: "each ≤ 2 ×".into(),
        is_met: Some(cases.iter().all(|(_, (long, short))| *long <= 2 * *short)),
        hyperqueue: None,
        nomad: None,
    })
}
