//! Files on their way between the server and pods.
//!
//! In a pod, `neap courier fetch` is an init container that lays the task's files, and `neap courier keep` a sidecar that
//! hands in its outputs, values, log files and event log once it has ended. The server's end is `routes`.

mod errands;
pub(crate) mod routes;

use neap_model::{AttemptId, Input, Launch, Program};
use neap_spec::Upload;
use serde::{Deserialize, Serialize};

pub use self::errands::{fetch, keep, probe};

/// The hidden command of the `neap` program.
pub const COMMAND: &str = "courier";
/// The variable with the attempt's own place on the server, which has its pass in it.
pub(crate) const URL: &str = "NEAP_COURIER";
/// In the task's directory.
pub(crate) const RUNTIMES_JARS: &str = ".neap";
/// The tar files that an attempt leaves.
pub(crate) const OUTPUTS: &str = "outputs";
pub(crate) const REMAINS: &str = "remains";
/// The parcel with an attempt's values, in JSON.
pub(crate) const VALUES: &str = "values";
/// The variable with their names, each followed by a `/`, which no name holds.
pub(crate) const VALUE_NAMES: &str = "NEAP_VALUES";
/// The variable with the most that an instance keeps in its `NEAP_LOG_DIR`.
pub(crate) const LOG_BYTES: &str = "NEAP_LOG_BYTES";
/// Begins the keeper's last words if it has sent any `REMAINS`.
pub(crate) const HAS_REMAINS: &str = "remains sent\n";

/// Whether its success depends on what the courier hands in.
pub(crate) fn owes_files(launch: &Launch) -> bool {
    !launch.outputs.is_empty() || !launch.task().values.is_empty()
}

/// What is to be laid into a task's directory.
#[derive(Serialize, Deserialize)]
pub(crate) struct Cargo {
    files: Vec<Upload>,
    config: Vec<(neap_spec::RelativePath, String)>,
    inputs: Vec<Input>,
    /// A History Server gets the event log of this attempt.
    replays: Option<AttemptId>,
}

impl Cargo {
    pub fn of(launch: &Launch) -> Self {
        let spark = if let Program::Spark(spark) = &launch.program { Some(spark) } else { None };
        let jars = spark
            .and_then(|spark| spark.runtime.as_ref())
            .into_iter()
            .flat_map(|runtime| runtime.uploads.values().flatten());
        let jars = jars.filter_map(|jar| {
            let path =
                format!("{RUNTIMES_JARS}/{}", jar.path.as_ref().file_name()?.display()).parse().ok()?;
            Some(Upload { path, ..jar.clone() })
        });
        Self {
            files: launch.files.iter().cloned().chain(jars).collect(),
            config: launch.config.clone(),
            inputs: launch.inputs.to_vec(),
            replays: spark.and_then(|spark| spark.replays),
        }
    }

    pub fn has_any(&self) -> bool {
        !self.files.is_empty() || !self.config.is_empty() || !self.inputs.is_empty() || self.replays.is_some()
    }
}
