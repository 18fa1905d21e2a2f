//! The Queue manifest.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::read::{Field, Fields, Read};
use crate::{Access, Cpu, Memory, QueuePath, Resources, RunAs, Weight};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    /// Missing parents are created.
    pub name: QueuePath,
    /// The most that it and the queues beneath it may hold together.
    #[serde(default)]
    pub max: Limit,
    #[serde(default)]
    pub weight: Weight,
    #[serde(default, skip_serializing_if = "Access::is_empty")]
    pub access: Access,
    /// Makes it a boundary of secrets and accounts, as a top-level queue always is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tenant: bool,
    /// The account that users' tasks run as, here and beneath, down to the next tenant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_as: Option<RunAs>,
}

/// An absent amount has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Limit {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
}

impl Limit {
    /// `resources`, cut down to this limit.
    pub fn cap(self, resources: Resources) -> Resources {
        Resources {
            cpu: self.cpu.map_or(resources.cpu, |most| most.min(resources.cpu)),
            memory: self.memory.map_or(resources.memory, |most| most.min(resources.memory)),
        }
    }
}

impl Queue {
    pub fn named(name: QueuePath) -> Self {
        Self { name, ..Self::default() }
    }

    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let name = fields.required("name", "retail/etl");
        let (max, weight) = (fields.or_default("max"), fields.or_default("weight"));
        let (access, tenant) = (fields.or_default("access"), fields.or_default("tenant"));
        let run_as = fields.optional("run_as");
        fields.finish(&["guarantee", "pools"]);
        Some(Self { name: name?, max, weight, access, tenant, run_as })
    }
}

impl Read for Limit {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let limit = Self { cpu: fields.optional("cpu"), memory: fields.optional("memory") };
        fields.finish(&["gpu"]);
        Some(limit)
    }
}
