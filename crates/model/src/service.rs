//! What is stored of a service beside its definition. Each generation that runs is a run, whose attempts are its instances.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use neap_spec::{FullPath, RunId, Time};
use serde::{Deserialize, Serialize};

use crate::records::is_default;
use crate::{Definition, Identity};

/// Where a container has its instance's volume.
pub const DATA: &str = "/neap/data";

/// It outlasts its definition until nothing is left of the service, its volumes included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub path: FullPath,
    pub identity: Identity,
    /// What its instances should be. It changes with each version that needs new ones, and with each restart.
    pub generation: u32,
    pub last_generation: u32,
    /// In place of its definition's `instances`.
    pub scaled: Option<u32>,
    /// Of one with `idle`.
    pub is_awake: bool,
    /// Until all instances of this generation have been ready together.
    pub rollout: Option<Rollout>,
    pub failure: Option<RolloutFailure>,
    /// What its latest rollout had to do about a lost node.
    pub note: Option<String>,
    /// A stateful service's ports on one machine, by index and name.
    pub ports: BTreeMap<u32, BTreeMap<String, u16>>,
    /// The indexes of a stateful service's instances that may have had a process.
    pub started: BTreeSet<u32>,
    pub has_volumes: bool,
    pub removal: Option<Removal>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    /// The last generation whose rollout came to its end.
    pub fallback: Option<Fallback>,
    /// When it began, or last came further. `None` while its clock stands still.
    pub progress_at: Option<Time>,
    /// The most instances that have been ready.
    pub best: u32,
    pub is_promoted: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fallback {
    pub definition: Arc<Definition>,
    pub identity: Identity,
    pub generation: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutFailure {
    pub version: u32,
    pub cause: String,
    /// Of that version.
    pub run: Option<RunId>,
    /// The version that was brought back.
    pub rolled_back_to: Option<u32>,
}

/// What a runner has yet to remove of a deleted service.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Removal {
    AllButData,
    All,
}

/// What an attempt has if it is an instance of a service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Instance {
    /// Where it is called, in the order of the service's. Zero if none was free.
    pub ports: Vec<u16>,
    /// How many instances the service had as it started.
    pub count: u32,
    /// On one machine, the ports of each of those, if they last.
    #[serde(skip_serializing_if = "is_default")]
    pub peers: Vec<Vec<u16>>,
    /// Its folder on one machine.
    #[serde(skip_serializing_if = "is_default")]
    pub volume: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub is_recovery: bool,
    /// Of the attempts right before it.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: u32,
    /// Known once it has been ready.
    pub address: Option<IpAddr>,
    pub ready_since: Option<Time>,
    /// What its latest check said, if that failed.
    #[serde(skip_serializing_if = "is_default")]
    pub trouble: Option<String>,
    /// It has been told to stop and has left discovery, but has not been signalled.
    #[serde(skip_serializing_if = "is_default")]
    pub is_draining: bool,
    /// Its room is not to be kept for its successor.
    #[serde(skip_serializing_if = "is_default")]
    pub yields_room: bool,
    /// It has ended, and its room is kept.
    #[serde(skip_serializing_if = "is_default")]
    pub held_until: Option<Time>,
}
