//! Follows one Spark application in an outside YARN or Standalone cluster.
//!
//! This runs as the task's own process, under the keeper and with the task's rights. So it outlives the server, is
//! stopped as any task is, and its output and exit code are the attempt's. Executors' logs go to `NEAP_LOG_DIR`.

mod bundle;
mod cluster_mode;
mod link;
mod logs;
mod verdict;

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use neap_spec::Master;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use crate::logs::Executors;

/// The hidden command of the `neap` program that calls `run`, with the file of an `Order` as its argument.
pub const COMMAND: &str = "outside";
const BETWEEN_EXECUTORS_READS: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Order {
    /// The task's directory.
    pub task: PathBuf,
    /// The driver's, in client mode.
    pub command: Vec<String>,
    /// In cluster mode.
    pub submission: Option<Submission>,
}

#[derive(Serialize, Deserialize)]
pub struct Submission {
    pub master: Master,
    /// The command of the JVM that speaks to the cluster.
    pub link: Vec<String>,
    pub description: Description,
    /// For a Standalone worker: files and folders, each with its name there.
    pub bundle: Vec<(String, PathBuf)>,
    /// An attempt that was lost may have submitted it already.
    pub may_exist: bool,
}

/// What the link is told of the application. Settings and variables are written `NAME=VALUE`.
#[derive(Default, Serialize, Deserialize)]
pub struct Description {
    pub tag: String,
    pub conf: Vec<String>,
    /// Of `SparkSubmit`, for YARN. The rest describes a Standalone driver.
    pub arguments: Vec<String>,
    pub java_options: Vec<String>,
    pub class_path: Vec<String>,
    pub library_path: Vec<String>,
    pub variables: Vec<String>,
    /// In MiB.
    pub memory: u64,
    pub cores: u32,
}

/// Returns the application's exit code.
pub async fn run(order: &Path) -> Result<u8> {
    // The keeper signals every process of a task. This one stays, to see the application out.
    let terminate = signal(SignalKind::terminate())?;
    let Order { task, command, submission } = serde_json::from_slice(&std::fs::read(order)?)?;
    std::fs::remove_file(order)?;
    match submission {
        Some(submission) => cluster_mode::run(&task, submission, terminate).await,
        None => run_client(&task, &command).await,
    }
}

/// The driver's exit is the verdict: to YARN and Standalone, a client that has failed has still finished.
async fn run_client(task: &Path, command: &[String]) -> Result<u8> {
    let (program, arguments) = command.split_first().context("there is no command")?;
    let mut driver = tokio::process::Command::new(program).args(arguments).spawn()?;
    let mut executors = Executors::new(task)?;
    let read_on = async {
        loop {
            tokio::time::sleep(BETWEEN_EXECUTORS_READS).await;
            executors.read().await;
        }
    };
    let status = tokio::select! {
        status = driver.wait() => status?,
        _ = read_on => unreachable!("it never ends"),
    };
    executors.read().await;
    executors.explain_gaps();
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
