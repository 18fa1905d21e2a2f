//! Nomad, as one agent driven through its HTTP API, which spares it the start of its large command line.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::Peer;
use crate::benchmark::Setting;
use crate::http::{self, Connection};
use crate::processes;
use crate::timing::{self, timed};

pub const VERSION: &str = "1.11.3";

const CONFIGURATION: &str = include_str!("nomad.hcl");
const HTTP_PORT: u16 = 4646;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_secs(120);
const MOST_STARTS: usize = 20;

/// Nomad never removes its cgroups, so it sees none, and is not root, which would insist on them.
const WITHOUT_CGROUPS: &str =
    r#"mount -t tmpfs none /sys/fs/cgroup && exec unshare --map-user=1 --map-group=1 "$@""#;

pub(super) fn install(directory: &Path) -> Result<()> {
    timing::run(Command::new("micromamba").arg("--version")).context(
        "Nomad is installed with micromamba, which is missing; get it from your system's packages or as \
         the Mamba project's installation guide says, and put it on PATH",
    )?;
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]).arg(directory);
    timing::run(micromamba.arg(format!("nomad={VERSION}"))).map(drop)
}

/// Its ports are fixed, so there can be only one at a time.
pub struct Nomad {
    agent: Child,
    log: PathBuf,
    jobs_submitted: usize,
    /// From the agent's spawn, on empty state, until its first job was seen to end.
    pub first_job: Duration,
}

impl Nomad {
    /// It has run one job, of one task.
    pub fn warm(setting: &Setting) -> Result<Self> {
        (0..MOST_STARTS)
            .find_map(|_| Self::start(setting).transpose())
            .with_context(|| format!("Nomad's client failed to register in each of {MOST_STARTS} starts"))?
    }

    /// Its client often registers before its keyring is ready, and then waits 15 to 30 seconds to try
    /// again. Such a start is given up, and not held against it.
    fn start(setting: &Setting) -> Result<Option<Self>> {
        let directory = setting.empty_directory()?;
        let (configuration, log) = (directory.join("nomad.hcl"), directory.join("agent.log"));
        fs::write(&configuration, CONFIGURATION)?;
        let output = File::create(&log)?;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", WITHOUT_CGROUPS, "sh"]);
        command.arg(Peer::Nomad.directory(&setting.tools).join("bin/nomad"));
        command.args(["agent", "-config"]).arg(configuration).arg("-data-dir").arg(directory.join("data"));
        command
            .env("CHECKPOINT_DISABLE", "1")
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output);

        let start = Instant::now();
        let agent = command.spawn().context("cannot start Nomad")?;
        let mut nomad = Self { agent, log: log.clone(), jobs_submitted: 0, first_job: Duration::ZERO };
        let has_stalled = || fs::read_to_string(&log).map(|text| text.contains("error registering"));
        nomad.wait_until("a ready node", || Ok(has_ready_node().unwrap_or(false) || has_stalled()?))?;
        if has_stalled()? {
            return Ok(None);
        }
        nomad.time_jobs(1, 1, 1)?;
        nomad.first_job = start.elapsed();
        Ok(Some(nomad))
    }

    pub fn pid(&self) -> u32 {
        self.agent.id()
    }

    /// Until the server reports every task complete.
    pub fn time_jobs(&mut self, jobs: usize, tasks_each: usize, clients: usize) -> Result<Duration> {
        let mut connections = (0..clients).map(|_| connect()).collect::<Result<Vec<_>>>()?;
        let first = self.jobs_submitted;
        self.jobs_submitted += jobs;
        let id = |index| format!("job-{}", first + index);
        timed(|| {
            http::post_all(&mut connections, "/v1/jobs", jobs, |index| job(&id(index), tasks_each))?;
            (0..jobs)
                .map(id)
                .try_for_each(|id| self.wait_until(&id, || is_complete(&mut connections[0], &id, tasks_each)))
        })
    }

    /// All of its instances at once, each restarted with no delay.
    pub fn start_service(&mut self, script: &str, instances: usize) -> Result<()> {
        let mut group = group(json!({"command": "/bin/sh", "args": ["-c", script]}), instances);
        group["RestartPolicy"] = json!({"Attempts": 2, "Delay": 0, "Mode": "delay"});
        let job =
            json!({"ID": "service", "Type": "service", "Update": {"MaxParallel": 0}, "TaskGroups": [group]});
        connect()?.post("/v1/jobs", &json!({"Job": job}).to_string()).map(drop)
    }

    fn wait_until(&mut self, what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !is_done()? {
            if self.agent.try_wait()?.is_some() || start.elapsed() > PATIENCE {
                bail!("waited in vain for {what}; Nomad's log:\n{}", fs::read_to_string(&self.log)?);
            }
            sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}

impl Drop for Nomad {
    fn drop(&mut self) {
        // Its executors and their tasks would outlive it.
        let family = processes::family(self.pid()).unwrap_or_default();
        family.into_iter().for_each(|pid| _ = processes::kill(pid));
        _ = self.agent.wait();
    }
}

fn connect() -> Result<Connection> {
    Connection::open(SocketAddr::from((Ipv4Addr::LOCALHOST, HTTP_PORT)), None)
}

fn has_ready_node() -> Result<bool> {
    Ok(connect()?.get("/v1/nodes?stale")?.json()?[0]["Status"] == "ready")
}

fn is_complete(connection: &mut Connection, id: &str, tasks: usize) -> Result<bool> {
    let summary = connection.get(&format!("/v1/job/{id}/summary"))?.json()?;
    let counts = &summary["Summary"]["tasks"];
    ensure!(counts["Failed"] == 0 && counts["Lost"] == 0, "Nomad's {id} did not succeed: {summary}");
    Ok(counts["Complete"] == tasks)
}

fn job(id: &str, tasks: usize) -> String {
    let group = group(json!({"command": "/bin/true"}), tasks);
    json!({"Job": {"ID": id, "Type": "batch", "TaskGroups": [group]}}).to_string()
}

fn group(command: Value, tasks: usize) -> Value {
    let task = json!({
        "Name": "task",
        "Driver": "raw_exec",
        "Config": command,
        "Resources": {"CPU": 10, "MemoryMB": 32},
        "LogConfig": {"Disabled": true, "MaxFiles": 1, "MaxFileSizeMB": 1},
    });
    json!({
        "Name": "tasks",
        "Count": tasks,
        "EphemeralDisk": {"SizeMB": 10},
        "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
        "Tasks": [task],
    })
}
