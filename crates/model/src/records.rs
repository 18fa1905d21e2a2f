//! The stored records.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;
use neap_spec::{
    Caller, Cause, Cluster, Due, FullPath, Manifest, Memory, Name, Notify, Occasion, Period, Pool, QueuePath,
    Resources, RunId, Runtime, Serving, State, TaskSize, Time, Uploads, Workflow,
};
use serde::{Deserialize, Serialize};

use crate::{Identity, Instance, Session};

/// An applied job, workflow or service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub manifest: Manifest,
    pub uploads: Uploads,
    /// Counts the changes, from 1.
    pub version: u32,
    pub applied_at: Time,
    /// Whoever runs it, it has the server's rights only if this is the owner.
    pub applied_by: Name,
    /// The manifests that it was last applied with, and that it is pruned from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set: Option<Set>,
}

impl Definition {
    pub fn path(&self) -> FullPath {
        self.manifest.path().expect("only jobs, workflows and services are defined")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Set {
    pub name: Name,
    pub user: Name,
}

/// How far a definition's schedule has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub path: FullPath,
    /// No due time up to this one is left to act on.
    pub at: Time,
    pub is_paused: bool,
}

/// What started a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    #[default]
    Manual,
    Schedule,
    /// Those of one backfill have its first run in common, and go by `rank` in place of their due times.
    Backfill {
        first: RunId,
        parallel: u32,
        rank: Time,
    },
    Parent(AttemptId),
    /// The runs of one service that are live together have the first of them as their `family`.
    Service {
        generation: u32,
        family: RunId,
    },
}

/// How much of an ended run's files is gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cleared {
    #[default]
    Nothing,
    Directories,
    Logs,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepRecord {
    pub state: State,
    /// Why it is so, where its attempts do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// It was skipped because a step before it did not succeed.
    #[serde(skip_serializing_if = "is_default")]
    pub is_blocked: bool,
    /// Of an `each`, once they are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub items: Option<Arc<[String]>>,
    /// When a `wait` began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits_since: Option<Time>,
    /// What somebody has said that it ends as.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mark: Option<State>,
}

/// A notification that has yet to be delivered. It is stored with the change that it tells of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// As it was then. Its `notices` numbers this one.
    pub run: Run,
    pub occasion: Occasion,
    pub at: Time,
    pub receiver: Notify,
    pub identity: Identity,
    pub detail: Option<String>,
    /// The one that failed.
    pub attempt: Option<Attempt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    pub name: Name,
    pub queue: QueuePath,
    /// Who submitted it.
    pub user: Name,
    pub state: State,
    pub created_at: Time,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    /// Set once the whole run is told to stop.
    pub stop: Option<Cause>,
    /// A second submission with this key gets this run.
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub origin: Origin,
    /// Without one, it is due when it is made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due: Option<Due>,
    /// Of the definition that it is a run of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    /// Why it was skipped, refused or replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// How often it was taken up again by hand.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retried: u32,
    /// How many notices it has made.
    #[serde(default, skip_serializing_if = "is_default")]
    pub notices: u32,
    /// The occasions that come only once, and have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub told: Vec<Occasion>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cleared: Cleared,
    /// The directories of its attempts up to this one went before it was taken up again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cleared_serials: u32,
    /// The run that it has come of, through however many steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top: Option<RunId>,
}

impl Run {
    pub fn new(id: RunId, FullPath { queue, name }: FullPath, user: Name, now: Time) -> Self {
        let (state, started_at, ended_at, stop, key, origin, due) = Default::default();
        let (version, note, retried, notices, told, cleared, cleared_serials, top) = Default::default();
        Self {
            id,
            name,
            queue,
            user,
            state,
            created_at: now,
            started_at,
            ended_at,
            stop,
            key,
            origin,
            due,
            version,
            note,
            retried,
            notices,
            told,
            cleared,
            cleared_serials,
            top,
        }
    }

    pub fn path(&self) -> FullPath {
        FullPath { queue: self.queue.clone(), name: self.name.clone() }
    }

    pub fn parent(&self) -> Option<AttemptId> {
        if let Origin::Parent(attempt) = self.origin { Some(attempt) } else { None }
    }

    /// Placement rules count the tasks of one family together.
    pub fn family(&self) -> RunId {
        if let Origin::Service { family, .. } = self.origin { family } else { self.id }
    }

    /// Whether it counts against `max_running_runs`. A step's run has its parent's place, and a service would never give one back.
    pub fn takes_a_place(&self) -> bool {
        !matches!(self.origin, Origin::Parent(_) | Origin::Service { .. })
    }

    pub fn due(&self) -> Due {
        self.due.clone().unwrap_or_else(|| Due::at(self.created_at))
    }

    /// The due time of its own definition that it is for. A step's run only borrows its parent's, and a draft stands for none.
    pub fn own_due_time(&self) -> Option<Time> {
        self.due.as_ref().filter(|_| self.parent().is_none() && self.version.is_some()).map(|due| due.time)
    }
}

/// Everything that a run does, fixed when it is submitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub workflow: Workflow,
    pub params: IndexMap<String, String>,
    pub uploads: Uploads,
    pub caller: Caller,
    pub identity: Identity,
    /// The most that one task could get, which Spark was sized to.
    pub ceiling: Resources,
    /// Its queue's.
    pub default_task: TaskSize,
    /// If any step runs Spark.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spark: Option<Box<SparkPlan>>,
    /// It is cancelled once its client has gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_attached: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub runs_in_pods: bool,
    /// The pod that somebody else has made, and that this run stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest: Option<Box<PodId>>,
    /// Its queue's, for the tasks that kube-scheduler places.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<Pool>,
    /// The workflows that its steps run, however indirectly, as they were when it was submitted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub called: Called,
    /// If it is a service's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving: Option<Box<Serving>>,
}

pub type Called = BTreeMap<FullPath, Arc<Definition>>;

impl Plan {
    /// With no files or parameters, and no limit to the size of a task known.
    pub fn new(workflow: Workflow, identity: Identity) -> Self {
        let (params, uploads, caller, ceiling, default_task, spark) = Default::default();
        let (is_attached, runs_in_pods, guest, pools, called) = Default::default();
        Self {
            workflow,
            params,
            uploads,
            caller,
            identity,
            ceiling,
            default_task,
            spark,
            is_attached,
            runs_in_pods,
            guest,
            pools,
            called,
            serving: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredRuntime {
    pub spec: Runtime,
    pub uploads: Uploads,
}

/// The runtimes and clusters that a run's steps name, as they were when it was submitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SparkPlan {
    pub runtimes: BTreeMap<Name, Arc<StoredRuntime>>,
    pub clusters: BTreeMap<Name, Cluster>,
    /// The most that one task could get with what is in an outside cluster.
    pub quota: TaskSize,
    /// It is a History Server, and is given the event log of this attempt.
    pub replays: Option<AttemptId>,
}

/// `serial` counts a run's attempts from 1, across its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub run: RunId,
    pub serial: u32,
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.run, self.serial)
    }
}

impl std::str::FromStr for AttemptId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (run, serial) = text.split_once('-').ok_or(())?;
        run.parse().ok().zip(serial.parse().ok()).map(|(run, serial)| Self { run, serial }).ok_or(())
    }
}

/// One try at one task. It is stored or booked before its process starts, and starts at most once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: AttemptId,
    /// The step's position in the plan.
    pub step: usize,
    pub step_name: Name,
    /// Which of the step's `count` tasks, from 0.
    pub index: u32,
    /// Which try at that task, from 1.
    pub number: u32,
    /// How many of the earlier tries ended by a fault of the platform's.
    pub faults: u32,
    /// How many of them were stopped for the sake of others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub evictions: u32,
    pub node: Name,
    pub session: Session,
    pub resources: Resources,
    pub admitted_at: Time,
    /// The ids of the named resources that it holds.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub devices: Devices,
    /// Set once it is told to stop.
    pub stop: Option<Stop>,
    pub phase: Phase,
    /// Stored before the pod is bound, and no other pod is ever bound for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Box<PodId>>,
    /// It is no try at the task, but an executor of the driver that is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub executor: Option<Box<Executor>>,
    /// Of a driver: the nodes on which it holds room for executors that have not come yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seats: Vec<Name>,
    /// In place of the task's `memory`, after an `oom`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    /// It runs beside a straggler.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_twin: bool,
    /// It no longer counts: its twin does, or its step was started again by hand.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_superseded: bool,
    /// The run that it stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub child: Option<RunId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Box<Instance>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Executor {
    /// The serial of its driver's attempt.
    pub driver: u32,
    /// Spark's.
    pub id: String,
    /// It is one of those that were admitted with the driver, and are evicted only with it.
    pub is_seated: bool,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// First attempts at some of a step's tasks, which may start in one session before they have records of their own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Booking {
    /// That of the first index. The others follow it.
    pub first: AttemptId,
    pub step: usize,
    pub indexes: Range<u32>,
    pub node: Name,
    pub session: Session,
    pub made_at: Time,
}

impl Booking {
    pub fn serial(&self, index: u32) -> Option<u32> {
        self.indexes.contains(&index).then(|| self.first.serial + index - self.indexes.start)
    }

    pub fn last_serial(&self) -> u32 {
        self.first.serial + self.indexes.len() as u32 - 1
    }
}

/// Ids, for each named resource.
pub type Devices = BTreeMap<Name, Vec<String>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub cause: Cause,
    pub message: Option<String>,
    pub grace: Period,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Admitted,
    Running(Start),
    Ended { ending: Ending, retry_at: Option<Time> },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub at: Time,
    /// Zero in a pod.
    pub pid: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// Absent if no process was seen to start.
    pub start: Option<Start>,
    pub at: Time,
    /// 128 and the signal's number, if a signal ended it.
    pub exit_code: Option<i32>,
    /// A runner says `Cancelled` for whatever it stopped on an order; the core knows why it gave that.
    pub cause: Option<Cause>,
    pub message: Option<String>,
    /// Each of the task's `values`, if it succeeded.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<Name, String>,
}

impl Ending {
    pub fn exit(start: Option<Start>, code: i32, at: Time) -> Self {
        Self { start, at, exit_code: Some(code), cause: None, message: None, values: BTreeMap::new() }
    }

    /// The end of an attempt for which there is no exit to report.
    pub fn without_exit(cause: Cause, message: Option<String>, at: Time) -> Self {
        Self { start: None, at, exit_code: None, cause: Some(cause), message, values: BTreeMap::new() }
    }

    pub fn verdict(&self) -> String {
        neap_spec::verdict(self.cause, self.message.as_deref(), self.exit_code).unwrap_or_default()
    }

    pub fn state(&self) -> State {
        match (self.cause, self.exit_code) {
            (None, Some(0)) => State::Succeeded,
            (Some(Cause::Cancelled | Cause::Gang | Cause::Twin | Cause::Replaced), _) => State::Cancelled,
            (Some(Cause::NotYet), _) => State::Skipped,
            _ => State::Failed,
        }
    }
}

impl Attempt {
    pub fn start(&self) -> Option<Start> {
        match &self.phase {
            Phase::Admitted => None,
            Phase::Running(start) => Some(*start),
            Phase::Ended { ending, .. } => ending.start,
        }
    }

    pub fn is_draining(&self) -> bool {
        self.instance.as_ref().is_some_and(|instance| instance.is_draining)
    }

    pub fn ending(&self) -> Option<&Ending> {
        match &self.phase {
            Phase::Admitted | Phase::Running(_) => None,
            Phase::Ended { ending, .. } => Some(ending),
        }
    }

    pub fn state(&self) -> State {
        self.ending().map_or(State::Running, Ending::state)
    }
}
