//! What clients send. Manifests travel as plain JSON, so that the server reads them by the rules for files.

use indexmap::IndexMap;
use neap_spec::{Caller, Manifest, Moment, Name, Overrides, QueuePath, RunId, State, Upload, Uploads};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

/// Starts a run of `manifest`, or of the applied job or workflow `name`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(examples(json!({"manifest": {"kind": "Job", "name": "hello", "run": ["echo", "hello"]}})))]
pub struct Submission {
    #[schema(value_type = Option<Manifest>)]
    pub manifest: Option<Value>,
    pub name: Option<String>,
    /// The uploaded content of each path that the manifest names.
    #[schema(value_type = IndexMap<String, Vec<Upload>>)]
    pub files: Uploads,
    /// Queues to apply along with it. In problems they are documents 1 and up.
    #[schema(value_type = Vec<Manifest>)]
    pub queues: Vec<Value>,
    /// Runs it in another queue than its own.
    pub queue: Option<QueuePath>,
    pub params: IndexMap<String, String>,
    /// The due time that it is for, or a day for that day's first. Now by default.
    pub due: Option<Moment>,
    pub overrides: Overrides,
    pub caller: Caller,
    /// Makes it safe to send again: a submission with a key that was seen gets the first one's run.
    pub key: Option<String>,
    /// The run is cancelled unless its submitter keeps a watch open with `attach`.
    pub attached: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyRequest {
    pub documents: Vec<Document>,
    #[serde(default)]
    pub dry_run: bool,
    /// Names these documents together, for a later `prune`.
    #[serde(default)]
    pub set: Option<Name>,
    /// Deletes the jobs and workflows that you applied in this `set` before, and that are not in it now.
    #[serde(default)]
    pub prune: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Document {
    #[schema(value_type = Manifest)]
    pub manifest: Value,
    /// The uploaded content of each path that the manifest names.
    #[serde(default)]
    #[schema(value_type = IndexMap<String, Vec<Upload>>)]
    pub files: Uploads,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StopRequest {
    /// Cancels every run first, and waits for their tasks to end.
    pub all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CordonRequest {
    /// Whether it is to take no new tasks.
    pub cordoned: bool,
    /// Also evicts those that it has.
    #[serde(default)]
    pub drain: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RunQuery {
    /// This queue and those beneath it.
    pub queue: Option<QueuePath>,
    /// A name, or `QUEUE/NAME`.
    pub name: Option<String>,
    pub state: Option<State>,
    /// Only older runs than this one.
    pub before: Option<RunId>,
    /// From 1 to 1,000; 100 by default.
    pub limit: Option<usize>,
    #[param(inline)]
    pub detail: Detail,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    /// Without steps.
    Run,
    #[default]
    Attempts,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WatchQuery {
    /// Goes on until the run has ended.
    pub follow: bool,
    /// Includes what the tasks write.
    pub output: bool,
    /// Only this step's output.
    pub step: Option<Name>,
    /// Only the output of the task with this index.
    pub index: Option<u32>,
    /// Includes the output of Spark's executors on Kubernetes.
    pub executors: bool,
    /// Keeps a run that was submitted as `attached` alive.
    pub attach: bool,
}
