//! What users write: manifests, names and units, and every check that needs no server.
//!
//! Nothing here does I/O. Reading never stops at the first mistake: it returns what it understood
//! together with all the problems, each tied to the field that caused it.

mod access;
mod calendar;
mod cluster;
pub mod condition;
mod container;
mod due;
mod env;
mod files;
mod flow;
mod graph;
mod hosts;
mod launch;
pub mod limits;
mod manifest;
mod names;
mod placement;
mod pool;
mod problem;
mod queue;
mod read;
mod resources;
mod retry;
mod routine;
mod runtime;
mod schedule;
mod schema;
mod service;
mod settings;
mod spark;
mod state;
mod task;
pub mod template;
mod time;
mod trace;
mod tree;
mod units;
mod workflow;

pub use access::{Access, Principal, QueueRule, Role, RunAs};
pub use calendar::{Interval, Moment, Zone};
pub use cluster::{Cluster, DeployMode, Master};
pub use container::*;
pub use due::Due;
pub use env::EnvValue;
pub use files::*;
pub use flow::{Approval, Call, Each, Wait, When, linked};
pub use graph::Graph;
pub use launch::{JvmStart, LaunchReport, Sourced};
pub use manifest::{Manifest, ManifestFile};
pub use names::{FullPath, Name, QueuePath, RunId};
pub use placement::{Gang, NODE_LABEL, Node, NodeRules, NodeTraits, Placement, Selector, Strategy};
pub use pool::{Closing, Opening, Pool};
pub use problem::{Invalid, Problem, suggest};
pub use queue::{Expiry, Order, Preemption, Queue, TaskSize};
pub use resources::{Count, Limit, Resources, Share};
pub use retry::{Failure, Speculation};
pub use routine::{Hook, Notify, Occasion, Routine};
pub use runtime::{Celeborn, JuiceFs, Runtime};
pub use schedule::{Missed, Overlap, Schedule};
pub use schema::json_schema;
pub use service::{
    Check, InstanceFacts, Peer, Portion, Protocol, Service, ServicePort, Serving, Stateful, Upgrade,
};
pub use settings::{DatabaseUrl, Mail, Retention, S3, Settings};
pub use spark::{Executors, LogLevel, Spark, SparkProcess, SparkVersion};
pub use state::{Cause, Progress, ServiceState, State, Stream, verdict};
pub use task::{Caller, Command, Overrides, Task};
pub use time::{Period, Time};
pub use trace::{Arrival, Nodes, TraceEntry};
pub use units::{Cpu, Memory, Weight};
pub use workflow::{Job, Params, Step, Workflow};

/// Gives a type that has `Display` and `FromStr` its form in JSON, in OpenAPI and in manifests.
macro_rules! written_as_text {
    ($type:ty, $example:literal) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                // Numbers are welcome too: `"cpu": 2`.
                match serde_json::Value::deserialize(deserializer)? {
                    serde_json::Value::String(text) => text.parse(),
                    serde_json::Value::Number(number) => number.to_string().parse(),
                    other => Err($crate::Invalid::new(format!("expected text, found {other}"))),
                }
                .map_err(serde::de::Error::custom)
            }
        }

        impl utoipa::PartialSchema for $type {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                let text = utoipa::openapi::ObjectBuilder::new().schema_type(utoipa::openapi::Type::String);
                text.examples([$example]).into()
            }
        }

        impl utoipa::ToSchema for $type {}

        impl $crate::read::Read for $type {
            fn read(field: &$crate::read::Field) -> Option<Self> {
                field.accept(field.text()?.parse())
            }
        }
    };
}
pub(crate) use written_as_text;
