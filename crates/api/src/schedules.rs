//! Schedules, backfills, versions, repairs by hand, and notifications.

use indexmap::IndexMap;
use neap_spec::{Manifest, Moment, Name, Occasion, RunId, Time};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Attempt, Run};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PauseRequest {
    pub paused: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BackfillRequest {
    pub name: String,
    /// A day or a time, in the schedule's zone unless it has an offset. Both ends are included.
    pub from: Moment,
    pub to: Moment,
    /// As many as the schedule's `max_running` by default.
    #[serde(default)]
    pub parallel: Option<u32>,
    #[serde(default)]
    pub newest_first: bool,
    /// Also runs the due times that have succeeded.
    #[serde(default)]
    pub rerun: bool,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub params: IndexMap<String, String>,
}

/// What a backfill does about one due time.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Filled {
    pub due_time: Time,
    pub action: Filling,
    /// Null for what a dry run would start.
    pub run: Option<RunId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Filling {
    Run,
    /// It has already, and is left alone.
    Succeeded,
    /// It has a run that has not ended.
    Unfinished,
    Cancel,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Version {
    pub version: u32,
    pub applied_at: Time,
    pub applied_by: Name,
    /// Since the one before it.
    pub changes: Vec<String>,
    pub manifest: Manifest,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DiffQuery {
    /// The one before `to` by default.
    pub from: Option<u32>,
    /// The latest by default.
    pub to: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    pub name: String,
    /// The one before the latest by default.
    #[serde(default)]
    pub to: Option<u32>,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RetryRequest {
    /// By default, the steps that failed.
    pub from: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MarkRequest {
    pub step: Name,
    pub mark: Mark,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mark {
    Done,
    Skipped,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApproveRequest {
    /// Needed only if several wait.
    pub step: Option<Name>,
    pub reject: bool,
    pub comment: Option<String>,
}

/// What a `webhook` is sent.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Notification {
    /// The same if it is sent twice.
    pub id: String,
    pub event: Occasion,
    pub at: Time,
    pub title: String,
    pub cause: Option<String>,
    pub log_tail: Option<String>,
    /// As it was then, without its steps.
    pub run: Run,
    /// The one that failed.
    pub attempt: Option<Attempt>,
}
