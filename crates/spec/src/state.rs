//! The words for how work stands: the same in the core, the store, the API and the CLI.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Waiting,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    /// It was not to run: a step whose condition does not hold, or a due time that was missed.
    Skipped,
}

/// Why an attempt ended, where its exit code does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// It passed its memory limit.
    Oom,
    Timeout,
    Cancelled,
    /// Its fate is unknown: the keeper or the machine died under it.
    Lost,
    /// It was evicted, to make room for other work.
    Preempted,
    /// Another member of its gang failed or was evicted.
    Gang,
    /// The disk was too full to prepare it.
    Disk,
    /// A signal that Neap did not send.
    Signal,
    /// Its process could not be started.
    Start,
    /// It exited with 0, but an output was not there to keep.
    Outputs,
    /// It was a check of a `wait`, and found nothing.
    #[serde(rename = "not_yet")]
    NotYet,
    /// Its twin succeeded first.
    Twin,
    /// Somebody refused their approval.
    Rejected,
    /// The run that it stood for did not succeed.
    Child,
    /// An instance failed its `health` check.
    Unhealthy,
    /// Another version of its service took its place.
    Replaced,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ServiceState {
    /// Its instances have never all been ready.
    Starting,
    /// It has the instances that it should, and no others.
    Ready,
    /// Some of them are not ready.
    Degraded,
    Upgrading,
    /// Its canaries are ready, and wait to be promoted.
    Canary,
    /// Its rollout has failed, and there was no going back. It is still tried.
    Failed,
    /// It has more instances than it should.
    Stopping,
    /// It is to have none.
    Stopped,
    /// It starts when it is called.
    Idle,
    /// Only its volumes are left.
    Deleted,
}

/// Where a piece of an attempt's log came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
    /// A file in `NEAP_LOG_DIR`.
    File,
    /// A line of Neap's own.
    Note,
}

/// Slow work that comes before an attempt's process, such as installing Spark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    pub activity: String,
    /// Done and in all, where that is known.
    pub bytes: Option<(u64, u64)>,
}

impl State {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

impl Cause {
    /// Such an end does not spend the user's retries.
    pub fn is_platform_fault(self) -> bool {
        matches!(self, Self::Lost | Self::Disk)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for ServiceState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// How an attempt ended, for people.
pub fn verdict(cause: Option<Cause>, message: Option<&str>, exit_code: Option<i32>) -> Option<String> {
    use Cause::{Child, Gang, Outputs, Rejected, Signal, Start, Unhealthy};
    Some(match (cause, message) {
        (Some(Start | Outputs | Signal | Gang | Rejected | Child | Unhealthy), Some(message)) => {
            message.into()
        }
        (Some(cause), Some(message)) => format!("{cause}: {message}"),
        (Some(Cause::Timeout), None) => "timeout: it ran out of time".into(),
        (Some(cause), None) => cause.to_string(),
        (None, _) => format!("exit code {}", exit_code?),
    })
}
