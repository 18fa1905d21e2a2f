//! Tasks a second on all cores, beside `xargs`, which starts processes and does nothing else.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use crate::benchmark::Setting;
use crate::http;
use crate::neap::{Neap, wait_for_all_runs};
use crate::peers::hyperqueue::{self, Work};
use crate::peers::nomad::Nomad;
use crate::report::{Comparison, Row, Target, Timing};
use crate::timing::{self, interleaved_medians, timed};

const API_CLIENTS: usize = 4;

pub fn array(setting: &Setting) -> Result<Row> {
    let tasks = setting.scale(5000, 200);
    let (neap, xargs) = beside_xargs(setting, tasks, |neap| {
        let took = neap.time(&["run", "--count", &tasks.to_string(), "--", "/bin/true"])?;
        neap.verify(1 + 1, 1 + tasks)?;
        Ok(took)
    })?;
    let hyperqueue = hyperqueue::median(setting, Work::Array(tasks), setting.scale(3, 1))?;
    let few = tasks_for_nomad(setting);
    let nomad = Nomad::warm(setting)?.time_jobs(1, few, 1)?;
    let work = format!("{tasks} × `/bin/true` as one job");
    Ok(row(setting, work, 80.0, tasks, Took { neap, xargs, hyperqueue, nomad }))
}

pub fn separate_jobs(setting: &Setting) -> Result<Row> {
    let tasks = setting.scale(2000, 100);
    let submission = json!({"manifest": {"kind": "Job", "name": "t", "run": ["/bin/true"]}}).to_string();
    let (neap, xargs) = beside_xargs(setting, tasks, |neap| {
        let mut connections = (0..API_CLIENTS).map(|_| neap.connect()).collect::<Result<Vec<_>>>()?;
        let took = timed(|| {
            http::post_all(&mut connections, "/api/v1/runs", tasks, |_| submission.clone())?;
            wait_for_all_runs(&mut connections[0])
        })?;
        neap.verify(1 + tasks, 1 + tasks)?;
        Ok(took)
    })?;
    let hyperqueue = hyperqueue::median(setting, Work::SeparateJobs(tasks), setting.scale(3, 1))?;
    let few = tasks_for_nomad(setting);
    let nomad = Nomad::warm(setting)?.time_jobs(few, 1, API_CLIENTS)?;
    let work = format!("{tasks} separate jobs through the API");
    Ok(row(setting, work, 50.0, tasks, Took { neap, xargs, hyperqueue, nomad }))
}

struct Took {
    neap: Duration,
    xargs: Duration,
    hyperqueue: Duration,
    nomad: Duration,
}

fn row(setting: &Setting, work: String, least_percent: f64, tasks: usize, took: Took) -> Row {
    let comparison = Comparison {
        work,
        target: Target::AtLeastPercent(least_percent),
        neap: Timing { tasks, took: took.neap },
        baseline_name: format!("`xargs -P{}`", setting.cores),
        baseline: Timing { tasks, took: took.xargs },
        hyperqueue: Some(Timing { tasks, took: took.hyperqueue }),
        nomad: Some(Timing { tasks: tasks_for_nomad(setting), took: took.nomad }),
    };
    comparison.row()
}

/// Nomad would take minutes over the full number.
fn tasks_for_nomad(setting: &Setting) -> usize {
    setting.scale(100, 5)
}

/// Each sample gets a new server, which has run one job to warm up.
fn beside_xargs(
    setting: &Setting,
    tasks: usize,
    sample: impl Fn(&Neap) -> Result<Duration>,
) -> Result<(Duration, Duration)> {
    let items = setting.empty_directory()?.join("items");
    fs::write(&items, "x\n".repeat(tasks))?;
    let mut xargs = Command::new("xargs");
    xargs.arg("-a").arg(items).args([&format!("-P{}", setting.cores), "-n1", "/bin/true"]);
    interleaved_medians(
        setting.scale(5, 1),
        || {
            let neap = Neap::warm(setting)?;
            setting.settle_disk()?;
            sample(&neap)
        },
        || {
            setting.settle_disk()?;
            // It succeeds only if it ran the command for every item, and each one succeeded.
            Ok(timing::run(&mut xargs)?.took)
        },
    )
}
