//! Drives Neap as a user would: by its command line and its REST API, with no setting changed unless a row says so.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::benchmark::Setting;
use crate::http::Connection;
use crate::{processes, timing};

/// A home of its own, and the server that the first command starts there.
pub struct Neap {
    program: PathBuf,
    directory: PathBuf,
    /// Its cluster ends it.
    is_on_kubernetes: bool,
}

impl Neap {
    pub fn with_empty_home(setting: &Setting) -> Result<Self> {
        Ok(Self {
            program: setting.neap.clone(),
            directory: setting.empty_directory()?,
            is_on_kubernetes: false,
        })
    }

    /// It has run one job, of one task.
    pub fn warm(setting: &Setting) -> Result<Self> {
        let neap = Self::with_empty_home(setting)?;
        neap.time(&["run", "--", "true"])?;
        Ok(neap)
    }

    /// A running server, whose home keeps what earlier ones of that name left there.
    pub fn at(setting: &Setting, name: &str, configuration: &str) -> Result<Self> {
        let neap = Self {
            program: setting.neap.clone(),
            directory: setting.scratch.join(name),
            is_on_kubernetes: false,
        };
        fs::create_dir_all(neap.home())?;
        fs::write(neap.home().join("config.yaml"), configuration)?;
        neap.time(&["run", "--", "true"])?;
        Ok(neap)
    }

    /// A running server that has heard of the cluster's nodes.
    pub fn on_kubernetes(setting: &Setting, configuration: &str, kubeconfig: &Path) -> Result<Self> {
        let mut neap = Self::with_empty_home(setting)?;
        neap.is_on_kubernetes = true;
        fs::create_dir(neap.home())?;
        fs::write(neap.home().join("config.yaml"), configuration)?;
        timing::run(neap.command().args(["get", "queues"]).env("KUBECONFIG", kubeconfig))?;
        Ok(neap)
    }

    pub fn pid(&self) -> Result<u32> {
        Ok(self.info()?["pid"].as_u64().context("`neap info` names no pid")?.try_into()?)
    }

    pub fn home(&self) -> PathBuf {
        self.directory.join("home")
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(&self.directory).env("NEAP_HOME", self.home());
        command
    }

    pub fn time(&self, arguments: &[&str]) -> Result<Duration> {
        Ok(self.run(arguments)?.took)
    }

    pub fn connect(&self) -> Result<Connection> {
        let info = self.info()?;
        let address = info["url"].as_str().and_then(|url| url.strip_prefix("http://")?.parse().ok());
        let token = self.run(&["token"])?.stdout;
        Connection::open(address.with_context(|| format!("no address in {info}"))?, Some(token.trim()))
    }

    pub fn server_and_keeper(&self) -> Result<[u32; 2]> {
        let server = self.pid()?;
        Ok([server, processes::child_with_argument(server, "keeper")?])
    }

    /// Checks that the home holds just this many runs and attempts, and that they all succeeded.
    pub fn verify(&self, expected_runs: usize, expected_attempts: usize) -> Result<()> {
        let mut connection = self.connect()?;
        let (mut runs, mut attempts) = (0, 0);
        let mut next_page = Some("/api/v1/runs?limit=1000".to_string());
        while let Some(path) = next_page {
            let page = connection.get(&path)?;
            for run in items(&page.json()?) {
                ensure!(run["state"] == "succeeded", "run {} is {}", run["id"], run["state"]);
                runs += 1;
                for attempt in items(&run["steps"]).flat_map(|step| items(&step["attempts"])) {
                    let has_succeeded = attempt["state"] == "succeeded" && attempt["exit_code"] == 0;
                    ensure!(has_succeeded, "an attempt of run {} did not succeed: {attempt}", run["id"]);
                    attempts += 1;
                }
            }
            next_page = page.next_page;
        }
        ensure!(
            (runs, attempts) == (expected_runs, expected_attempts),
            "Neap has {runs} runs with {attempts} attempts, not {expected_runs} with {expected_attempts}"
        );
        Ok(())
    }

    pub fn newest_run(&self) -> Result<Value> {
        let newest = self.connect()?.get("/api/v1/runs?detail=run&limit=1")?.json()?;
        let id = newest[0]["id"].to_string();
        Ok(serde_json::from_str(&self.run(&["get", "runs", id.trim_matches('"'), "-o", "json"])?.stdout)?)
    }

    fn info(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(&["info", "-o", "json"])?.stdout)?)
    }

    fn run(&self, arguments: &[&str]) -> Result<timing::Finished> {
        timing::run(self.command().args(arguments))
    }
}

impl Drop for Neap {
    fn drop(&mut self) {
        if !self.is_on_kubernetes
            && let Err(error) = self.run(&["server", "stop", "--all"])
        {
            eprintln!("A server may disturb the samples that follow: {error:#}");
        }
    }
}

/// Follows the newest unfinished run until there is none, which loads the server less than polling.
pub fn wait_for_all_runs(connection: &mut Connection) -> Result<()> {
    for state in ["waiting", "running"] {
        let newest = format!("/api/v1/runs?state={state}&detail=run&limit=1");
        while let Some(run) = connection.get(&newest)?.json()?.get(0) {
            let id = run["id"].to_string();
            connection.get(&format!("/api/v1/runs/{}/watch?follow=true", id.trim_matches('"')))?;
        }
    }
    Ok(())
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}
