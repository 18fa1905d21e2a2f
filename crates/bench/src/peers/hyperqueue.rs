//! HyperQueue, as its makers' wheel. `drive_hyperqueue.py` does the work and holds the clock.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Peer;
use crate::benchmark::Setting;
use crate::timing;

pub const VERSION: &str = "0.27.0";

const DRIVER: &str = include_str!("drive_hyperqueue.py");

#[derive(Clone, Copy)]
pub enum Work {
    Array(usize),
    SeparateJobs(usize),
    Chain(usize),
    /// One task, with the start of the server and its worker on the clock.
    FirstJob,
}

pub(super) fn install(directory: &Path) -> Result<()> {
    timing::run(Command::new("python3").args(["-m", "venv"]).arg(directory))?;
    let mut pip = Command::new(directory.join("bin/pip"));
    pip.args(["install", "--quiet", "--disable-pip-version-check", &format!("hyperqueue=={VERSION}")]);
    timing::run(&mut pip).map(drop)
}

/// The samples are taken from one new cluster.
pub fn median(setting: &Setting, work: Work, samples: usize) -> Result<Duration> {
    let (name, tasks) = match work {
        Work::Array(tasks) => ("array", tasks),
        Work::SeparateJobs(jobs) => ("separate", jobs),
        Work::Chain(steps) => ("chain", steps),
        Work::FirstJob => ("first", 1),
    };
    let directory = setting.empty_directory()?;
    std::fs::write(directory.join("driver.py"), DRIVER)?;
    let mut python = Command::new(Peer::HyperQueue.directory(&setting.tools).join("bin/python"));
    python.args(["driver.py", name]).args([tasks, samples, setting.cores].map(|number| number.to_string()));
    let answer = timing::run(python.current_dir(directory))?.stdout;
    // The server prints a banner first.
    let answer = answer.lines().last().unwrap_or_default();
    let seconds: Vec<f64> =
        serde_json::from_str(answer).with_context(|| format!("HyperQueue's driver said {answer:?}"))?;
    timing::median(seconds.into_iter().map(Duration::from_secs_f64).collect())
}
