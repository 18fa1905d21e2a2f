//! The runner contract. A runner brings the world to what the store wants, and reports what it sees.
//!
//! - An order is sent only after it is committed, by itself or in a `Booking`, and may be sent again.
//! - A report may be late or repeated. `Ended` comes only once every process of the attempt is gone
//!   and its outputs are on disk, and it is held, across restarts of the server, until `Release`.
//! - A runner starts an attempt only in the session that it was admitted to, and remembers what it
//!   started for as long as that session lasts. In any other, an attempt it does not know is lost.

use std::sync::Arc;

use neap_spark::Application;
use neap_spec::{Cluster, FullPath, Memory, Name, Period, Progress, RelativePath, Resources, Upload};
use serde::{Deserialize, Serialize};

use crate::{AttemptId, Devices, Ending, Plan, Start, StoredRuntime};

/// An unbroken stretch of a runner's memory of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub spec: neap_spec::Node,
    /// Of its named resources, if its tasks must be told which are theirs.
    pub devices: Devices,
    pub session: Session,
}

#[derive(Debug)]
pub enum Order {
    /// All that the store wants, each time it is loaded. The runner stops whatever else it has, and
    /// reports its nodes and these attempts afresh.
    Adopt(Vec<Wanted>),
    Start(Box<Launch>),
    /// With the time from asking to killing.
    Stop(AttemptId, Period),
    /// Its end is stored, and may be forgotten.
    Release(AttemptId),
}

#[derive(Debug)]
pub struct Wanted {
    pub launch: Launch,
    /// The grace, if it has been told to stop.
    pub stop: Option<Period>,
    /// It was only booked, so it is to be looked for and not started.
    pub is_in_doubt: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Node(Node),
    /// May be left out for a process that is over at once.
    Started(AttemptId, Start),
    Ended(AttemptId, Ending),
    /// Of an attempt in doubt. It follows the report of its node at once.
    NeverStarted(AttemptId),
    /// Shown, not stored.
    Preparing(AttemptId, Progress),
    /// Its log has grown. Not stored.
    Wrote(AttemptId),
}

/// An attempt with every choice made and every template filled.
#[derive(Clone, Debug)]
pub struct Launch {
    pub attempt: AttemptId,
    pub session: Session,
    /// For the caller's directory and environment.
    pub plan: Arc<Plan>,
    pub program: Program,
    /// A later one wins.
    pub env: Vec<(String, String)>,
    /// More variables, each with the secret that the runner is to fill it with.
    pub secrets: Vec<(String, FullPath)>,
    /// What it holds on its node.
    pub resources: Resources,
    pub memory_limit: Option<Memory>,
    pub grace: Period,
    pub files: Vec<Upload>,
    pub inputs: Arc<[Input]>,
    pub outputs: Vec<RelativePath>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Program {
    Command(Vec<String>),
    Spark(Box<SparkLaunch>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SparkLaunch {
    pub application: Application,
    pub runtime: Option<Arc<StoredRuntime>>,
    pub cluster: Option<Cluster>,
    /// Marks its application in an outside cluster. An attempt that follows a lost one has the same, and takes that over.
    pub tag: String,
    pub follows_a_fault: bool,
    pub replays: Option<AttemptId>,
}

/// An output of an earlier attempt, to be laid into the task's directory at the same path.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub from: AttemptId,
    pub step: Name,
    pub path: RelativePath,
    /// It lies inside an output of a step before its own, and takes the place of what that has there.
    pub replaces: bool,
}
