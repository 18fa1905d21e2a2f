//! What the server answers with.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use neap_spec::{
    Cause, LaunchReport, Manifest, Memory, Name, Problem, QueuePath, Resources, RunId, State, Time,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Run {
    pub id: RunId,
    pub name: Name,
    pub queue: QueuePath,
    /// Who submitted it.
    pub user: Name,
    pub state: State,
    /// Why none of its tasks is running, if it has not ended.
    pub waiting: Option<String>,
    /// Set once the whole run is being stopped: `cancelled` or `timeout`.
    pub cause: Option<Cause>,
    /// Why it was skipped, refused or replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    pub trigger: Trigger,
    /// The run that it is a step of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<RunId>,
    /// Of the applied job or workflow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    /// Null if it has no schedule and was given none; its templates then have `created_at`.
    pub due_time: Option<Time>,
    pub created_at: Time,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    /// If it runs Spark: its UI, while it runs and afterwards. Only where one run is asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ui: Option<String>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub params: IndexMap<String, String>,
    /// Left out of events, and of lists with `detail=run`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    Manual,
    Schedule,
    Backfill,
    Parent,
    /// It is one version of a service.
    Service,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Step {
    pub name: Name,
    pub state: State,
    /// Why it is so, where its attempts do not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// Those of its `each`, by index, once they are known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub items: Option<Vec<String>>,
    pub after: Vec<Name>,
    pub count: u32,
    pub attempts: Vec<Attempt>,
    /// Those of its Spark drivers on Kubernetes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub executors: Vec<Attempt>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Attempt {
    /// Counts the run's attempts from 1, across its steps.
    pub serial: u32,
    pub step: Name,
    /// Which of the step's `count` tasks, from 0: `NEAP_INDEX`.
    pub index: u32,
    /// Which try at that task, from 1: `NEAP_ATTEMPT`.
    pub attempt: u32,
    pub state: State,
    /// 128 and the signal's number, if a signal ended it.
    pub exit_code: Option<i32>,
    pub cause: Option<Cause>,
    pub message: Option<String>,
    pub node: Name,
    pub pid: Option<u32>,
    /// As `NAMESPACE/NAME`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// Spark's id for it, if it is no try at the task but an executor of that try's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub executor: Option<String>,
    /// The ids of the named resources that it holds.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = IndexMap<String, Vec<String>>)]
    pub devices: BTreeMap<Name, Vec<String>>,
    /// When its process started; until there is one, when it was admitted.
    pub started_at: Time,
    pub ended_at: Option<Time>,
    /// When the next try is due, if there is to be one.
    pub retry_at: Option<Time>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = IndexMap<String, String>)]
    pub values: BTreeMap<Name, String>,
    /// What it had in place of the task's `memory`, after an `oom`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    /// It ran beside a straggler.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub twin: bool,
    /// It no longer counts: its twin does, or its step was started again by hand.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub superseded: bool,
    /// The run of the workflow that it stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub child: Option<RunId>,
    /// Spark's id for it. Like the next two, only with `launch=true`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub application: Option<String>,
    /// A Standalone cluster's id for its driver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launch: Option<Box<LaunchReport>>,
}

impl Attempt {
    /// How it ended, for people.
    pub fn verdict(&self) -> String {
        neap_spec::verdict(self.cause, self.message.as_deref(), self.exit_code)
            .unwrap_or(self.state.to_string())
    }
}

/// Why a run waits, or why it did not succeed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Why {
    pub id: RunId,
    pub state: State,
    pub waiting: Option<String>,
    /// Why the whole run was skipped, refused or replaced.
    pub note: Option<String>,
    pub reasons: Vec<Reason>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Reason {
    pub step: Name,
    /// `waiting`, `failed` or `skipped`.
    pub state: State,
    /// How many of the step's tasks this is about.
    pub tasks: u32,
    pub reason: String,
    /// What would help.
    pub hint: Option<String>,
    /// Those that hold most of the room that it waits for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<Holder>,
    /// Its place in its queue's line, from 1: among tasks, or among runs under `max_running_runs`.
    pub place: Option<u64>,
    /// Whether room is being kept for it as it frees.
    pub has_reservation: bool,
    /// From timeouts and past durations, where those are known.
    pub estimated_start: Option<Time>,
    /// When others will be evicted for its queue or its priority.
    pub reclaims_at: Option<Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Holder {
    /// Absent, as is `queue`, for work that the caller may not see.
    pub run: Option<RunId>,
    pub queue: Option<QueuePath>,
    pub resources: Resources,
}

/// What a submission would do.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    pub name: Name,
    pub queue: QueuePath,
    pub params: IndexMap<String, String>,
    pub steps: Vec<PreviewStep>,
    /// What its first steps would wait for. Empty if they would start at once.
    pub reasons: Vec<Reason>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PreviewStep {
    pub name: Name,
    pub after: Vec<Name>,
    pub count: u32,
    /// What each of its tasks holds.
    pub resources: Resources,
    /// Of its first task; only for the first steps of a large workflow.
    pub launch: Option<LaunchReport>,
    /// Why it could not be started, if that is known already.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = QueueStatus)]
pub struct Queue {
    #[serde(flatten)]
    pub spec: neap_spec::Queue,
    /// What its guarantee comes to, on the nodes that there are now.
    pub guaranteed: Resources,
    /// By it and the queues beneath it, as is `waiting`.
    pub used: Resources,
    /// Tasks that wait for room.
    pub waiting: u64,
}

/// An applied job or workflow.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Definition {
    pub name: Name,
    pub queue: QueuePath,
    pub version: u32,
    pub applied_at: Time,
    pub applied_by: Name,
    /// Whether its schedule is.
    pub paused: bool,
    pub next_due_time: Option<Time>,
    pub manifest: Manifest,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub name: Name,
    pub size: Resources,
    pub used: Resources,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<String>,
    pub pools: Vec<Name>,
    pub cordoned: bool,
    /// It has failed tasks that other nodes did not.
    pub set_aside_until: Option<Time>,
    /// JVMs that wait for a Spark task, in room that they give up to any other.
    pub standbys: Vec<Standby>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Standby {
    pub memory: Memory,
    /// It has warmed up.
    pub ready: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = ClusterStatus)]
pub struct Cluster {
    #[serde(flatten)]
    pub spec: neap_spec::Cluster,
    /// By Neap's applications.
    pub used: Resources,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Link {
    pub url: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = PoolStatus)]
pub struct Pool {
    #[serde(flatten)]
    pub spec: neap_spec::Pool,
    pub is_open: bool,
    /// When it next opens or closes.
    pub changes_at: Option<Time>,
    pub members: Vec<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Applied {
    pub kind: String,
    /// Its full path.
    pub name: String,
    pub action: Action,
    /// Each field that changes, as `field: before → after`.
    pub changes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Created,
    Updated,
    Unchanged,
    Deleted,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Info {
    pub url: String,
    /// The gateway, as `host:port`.
    pub http: String,
    pub pid: u32,
    pub version: String,
    pub home: String,
    /// Of the stored data.
    pub format: i64,
    /// Whether tasks are pods.
    #[serde(default)]
    pub kubernetes: bool,
    /// Absent unless the state is in PostgreSQL. All else here is of the replica that was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<Replica>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Replica {
    /// Its URL, without the password.
    pub database: String,
    pub is_leader: bool,
    /// Null while none is known.
    pub leader: Option<Leader>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Leader {
    /// As it advertises it to the other replicas.
    pub url: String,
    /// The name of its machine or pod.
    pub host: String,
    pub home: String,
    /// Rises with each takeover.
    pub epoch: u64,
}

/// The body of every refusal.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    pub error: String,
    /// With status 422: every field that is wrong.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Problem>,
}

/// One of `neap doctor`'s checks.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    pub check: String,
    pub is_fine: bool,
    pub detail: String,
    /// What to do, if it is not fine.
    pub remedy: Option<String>,
}

impl Finding {
    pub fn of(check: &str, outcome: Result<String, impl std::fmt::Display>, remedy: &str) -> Self {
        let (is_fine, remedy) = (outcome.is_ok(), outcome.is_err().then(|| remedy.into()));
        Self {
            check: check.into(),
            is_fine,
            detail: outcome.unwrap_or_else(|error| format!("{error:#}")),
            remedy,
        }
    }
}
