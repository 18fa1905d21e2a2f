//! The ways to submit a job. Every run must print what the job's first run did, whichever side that was on.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::install;
use super::jobs::{self, Job};
use crate::benchmark::Setting;
use crate::neap::Neap;
use crate::timing;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(600);

static OUTPUTS: Mutex<BTreeMap<Job, String>> = Mutex::new(BTreeMap::new());

/// Two servers that have their archives and no standby yet. Their homes last for the whole run.
pub struct Sides<'a> {
    setting: &'a Setting,
    directory: PathBuf,
    without_standbys: Neap,
    default: Neap,
}

impl<'a> Sides<'a> {
    pub fn start(setting: &'a Setting) -> Result<Self> {
        let directory = setting.scratch.join("spark-jobs");
        let start = || -> Result<Self> {
            let without_standbys = Neap::at(setting, "spark-cold", "standbys: 0\n")?;
            let default = Neap::at(setting, "spark-default", "")?;
            Ok(Self { setting, directory: directory.clone(), without_standbys, default })
        };
        if !directory.exists() {
            jobs::lay_out(setting, &directory)?;
            start()?.build_archives()?;
        }
        setting.settle_disk()?;
        start()
    }

    fn build_archives(&self) -> Result<()> {
        let servers = [&self.without_standbys, &self.default];
        servers.iter().try_for_each(|neap| self.through(neap, jobs::PI).map(drop))?;
        wait_until("the class-data archives", || Ok(servers.into_iter().all(has_archive)))
    }

    pub fn plain(&self, job: Job) -> Result<Duration> {
        self.submit(&mut Command::new(install::home(&self.setting.tools).join("bin/spark-submit")), job)
    }

    pub fn cold(&self, job: Job) -> Result<Duration> {
        let (took, start) = self.through(&self.without_standbys, job)?;
        ensure!(start == "archive", "{} started as `{start}`, not from the archive", job.name);
        Ok(took)
    }

    /// With whatever the server has for it, which is named.
    pub fn as_it_comes(&self, job: Job) -> Result<(Duration, String)> {
        self.through(&self.default, job)
    }

    pub fn on_standby(&self, job: Job) -> Result<Duration> {
        let (took, start) = self.as_it_comes(job)?;
        ensure!(start == "standby", "{} started as `{start}`, not on a ready standby", job.name);
        Ok(took)
    }

    /// Nothing else may be timed between a job on the default server and this, as a warm-up takes the cores.
    pub fn wait_for_standby(&self) -> Result<()> {
        let mut connection = self.default.connect()?;
        wait_until("a ready standby", || {
            Ok(connection.get("/api/v1/nodes")?.json()?[0]["standbys"][0]["ready"] == true)
        })
    }

    fn through(&self, neap: &Neap, job: Job) -> Result<(Duration, String)> {
        let took = self.submit(neap.command().arg("spark-submit"), job)?;
        let run = neap.newest_run()?;
        let start = run["steps"][0]["attempts"][0]["launch"]["start"].as_str();
        Ok((took, start.with_context(|| format!("no word of how Spark started in {run}"))?.into()))
    }

    fn submit(&self, command: &mut Command, job: Job) -> Result<Duration> {
        let tools = &self.setting.tools;
        command.env("SPARK_HOME", install::home(tools)).env("PYSPARK_PYTHON", install::python(tools));
        let timing::Finished { took, stdout } =
            timing::run(command.args(job.arguments).current_dir(&self.directory))?;
        ensure!(stdout.lines().count() > 1, "{command:?} printed no result:\n{stdout}");
        let mut outputs = OUTPUTS.lock().expect("there is one thread");
        let first = outputs.entry(job).or_insert_with(|| stdout.clone());
        ensure!(stdout == *first, "{command:?} printed\n{stdout}where an earlier run printed\n{first}");
        Ok(took)
    }
}

fn has_archive(neap: &Neap) -> bool {
    let mut kits = fs::read_dir(neap.home().join("spark")).into_iter().flatten().flatten();
    kits.any(|kit| kit.path().join("archive/classes.jsa").exists())
}

fn wait_until(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        ensure!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        sleep(POLL_INTERVAL);
    }
    Ok(())
}
