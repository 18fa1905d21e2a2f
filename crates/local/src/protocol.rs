//! What the server and the keeper say to each other: JSON, one message to a line.
//!
//! `Lead`, `Hello` and `Upgrade` never change, so that any server can bring any keeper to its own build.
//! Everything else is said only between two processes of one protocol version.

use std::path::PathBuf;

use neap_logs::{Log, Position, Rotation};
use neap_model::{Account, AttemptId, Ending, Session, Start};
use neap_spec::{Memory, Period};
use serde::{Deserialize, Serialize};

use crate::environment::Environment;

pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToKeeper {
    /// The first message on a connection, with the server's epoch; nothing follows it until `Hello`. The keeper hangs
    /// up on the server before, or on this one if it has known a higher epoch. A server that has no replicas says 0.
    Lead(u64),
    /// Execute this program in your place, and keep the tasks.
    Upgrade(PathBuf),
    Survey,
    /// Does nothing if the keeper knows the attempt.
    Start(Box<Spawn>),
    Stop(AttemptId, Period),
    Release(AttemptId),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromKeeper {
    /// Answers `Lead`.
    Hello {
        protocol: u32,
        build: String,
    },
    /// Answers `Survey`, and supersedes every message before it.
    Survey {
        session: Session,
        tasks: Vec<(AttemptId, Status)>,
    },
    Status(AttemptId, Status),
    Wrote(AttemptId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Status {
    Running(Start),
    Ended { ending: Ending, log_end: Position },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Spawn {
    pub attempt: AttemptId,
    pub arguments: Vec<String>,
    pub directory: PathBuf,
    pub environment: Environment,
    pub umask: u32,
    pub account: Option<Account>,
    /// To be hidden in its output.
    pub secrets: Vec<String>,
    pub memory_limit: Option<Memory>,
    pub grace: Period,
    pub log: Log,
    pub rotation: Rotation,
    pub standby: Option<Standby>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Standby {
    /// It is one: its output is dropped until it is claimed, and it is stopped when the server goes.
    Waits,
    /// That one becomes this attempt, if it is still there. Otherwise the attempt is spawned as any other.
    Claims(AttemptId),
}

pub fn encode(message: &impl Serialize, to: &mut Vec<u8>) {
    serde_json::to_writer(&mut *to, message).expect("the home's path was checked to be text");
    to.push(b'\n');
}

/// Tells one build of the running program from another.
pub fn build() -> String {
    use std::os::unix::fs::MetadataExt;
    let program = std::fs::metadata("/proc/self/exe");
    program.map(|file| format!("{}-{}.{}", file.size(), file.mtime(), file.mtime_nsec())).unwrap_or_default()
}
