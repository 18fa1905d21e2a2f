//! The runner contract. A runner brings the world to what the store wants, and reports what it sees.
//!
//! - An order is sent only after it is committed, by itself or in a `Booking`, and may be sent again.
//! - A report may be late or repeated. `Ended` comes only once every process of the attempt is gone
//!   and its outputs are on disk, and it is held, across restarts of the server, until `Release`.
//! - A runner starts an attempt only in the session that it was admitted to, and remembers what it
//!   started for as long as that session lasts. In any other, an attempt it does not know is lost.

use std::net::IpAddr;
use std::sync::Arc;

use neap_spark::Application;
use neap_spec::{
    Cluster, FullPath, Kubernetes, Memory, Name, NodeRules, Period, Placement, Pool, Progress, QueuePath,
    RelativePath, Resources, Task, Time, Upload,
};
use serde::{Deserialize, Serialize};

use crate::{AttemptId, Devices, Ending, Identity, Instance, Plan, PodId, Removal, Start, StoredRuntime};

/// The named resource of which every pod takes one, since a node has room for only so many.
pub const PODS: &str = "pods";
/// The node of an attempt that holds quota alone, and that Neap does not place.
pub const KUBE_SCHEDULER: &str = "outside:kube-scheduler";

/// An unbroken stretch of a runner's memory of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub spec: neap_spec::Node,
    /// Of its named resources, if its tasks must be told which are theirs.
    pub devices: Devices,
    pub session: Session,
    /// Its whole size, where other people's pods take a part and `spec` has the rest.
    pub whole: Option<Resources>,
    /// It is not to be given tasks.
    pub is_closed: bool,
    /// It has stopped answering, and is not known to be dead.
    pub silent_since: Option<Time>,
}

impl Node {
    pub fn new(spec: neap_spec::Node, devices: Devices, session: Session) -> Self {
        Self { spec, devices, session, whole: None, is_closed: false, silent_since: None }
    }
}

/// A pod that somebody else has made, and that waits for Neap to place it.
#[derive(Clone, Debug, PartialEq)]
pub struct Applicant {
    pub pod: PodId,
    pub resources: Resources,
    pub kind: ApplicantKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ApplicantKind {
    Executor {
        driver: AttemptId,
        id: String,
    },
    /// `queue` is what it asks for, and `tenant` whose namespace it is in.
    Guest {
        tenant: QueuePath,
        queue: Option<QueuePath>,
        placement: Box<Placement>,
    },
}

/// Room that an autoscaler should add to an elastic pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Wish {
    pub pool: Pool,
    pub resources: Resources,
    pub nodes: NodeRules,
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
    /// Its pod's UID is stored.
    Bind(AttemptId),
    /// An applicant will never be placed, for this reason.
    Refuse(PodId, String),
    /// In place of all earlier ones.
    Wish(Vec<Wish>),
    /// An instance is to get no new callers. `Stop` follows.
    Drain(AttemptId),
    /// What is left of a deleted service, which has no instances any more.
    Remove(FullPath, Identity, Removal),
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
    NodeGone(Name),
    /// Tasks are pods. It answers `Adopt`, with all the nodes, of which there may be none.
    Kubernetes(Arc<Kubernetes>, Vec<Node>),
    /// Its pod is there, not bound yet, and as large as admission has left it.
    Created(AttemptId, PodId, Resources),
    Applies(Box<Applicant>),
    Withdrew(Box<Applicant>),
    /// May be left out for a process that is over at once.
    Started(AttemptId, Start),
    Ended(AttemptId, Ending),
    /// Of an attempt in doubt. It follows the report of its node at once.
    NeverStarted(AttemptId),
    /// Of an instance that has ports or checks, whenever that changes.
    Checked(AttemptId, Health),
    Removed(FullPath, Removal),
    /// Shown, not stored.
    Preparing(AttemptId, Progress),
    /// Its log has grown. Not stored.
    Wrote(AttemptId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    /// With where it is called.
    Ready(IpAddr),
    Unready(String),
    /// It is to be restarted.
    Failed(String),
}

/// An attempt with every choice made and every template filled.
#[derive(Clone, Debug)]
pub struct Launch {
    pub attempt: AttemptId,
    /// Tells its run from one of the same id in another database.
    pub stamp: String,
    pub node: Name,
    pub session: Session,
    /// Its position in the plan.
    pub step: usize,
    pub index: u32,
    pub instance: Option<Box<Instance>>,
    pub pod: Option<Box<PodId>>,
    /// In a gang on Kubernetes: its own name, and the gang's domain.
    pub host: Option<(String, String)>,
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
    /// To be written once `files` are laid, over any of those.
    pub config: Vec<(RelativePath, String)>,
    pub inputs: Arc<[Input]>,
    pub outputs: Vec<RelativePath>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Program {
    Command(Vec<String>),
    /// Neap's own program, with these arguments. On Kubernetes the task's image is Neap's.
    Own(Vec<String>),
    Spark(Box<SparkLaunch>),
    /// Somebody else has made its pod.
    Guest,
    Executor,
}

impl Launch {
    pub fn has_files(&self) -> bool {
        !self.files.is_empty() || !self.inputs.is_empty() || !self.config.is_empty()
    }

    /// That of its job, workflow or service.
    pub fn path(&self) -> FullPath {
        FullPath { queue: self.plan.workflow.queue.clone(), name: self.plan.workflow.name.clone() }
    }

    pub fn task(&self) -> &Task {
        &self.plan.workflow.step(self.step).1.task
    }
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub from: AttemptId,
    pub step: Name,
    pub path: RelativePath,
    /// It lies inside an output of a step before its own, and takes the place of what that has there.
    pub replaces: bool,
}
