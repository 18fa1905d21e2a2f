//! How an attempt was started, as it is shown. Secrets are hidden before one of these is made.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LaunchReport {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    pub command: Vec<String>,
    pub directory: String,
    pub environment: IndexMap<String, Sourced>,
    /// Spark's.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub settings: IndexMap<String, Sourced>,
    /// How Spark's JVM started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<JvmStart>,
}

/// A value, and where it came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sourced {
    pub value: String,
    pub origin: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JvmStart {
    Cold,
    /// Cold, from the runtime's class-data archive.
    Archive,
    /// On a standby that had not finished warming up.
    Warming,
    Standby,
}

impl std::fmt::Display for JvmStart {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}
