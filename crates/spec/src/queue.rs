//! The Queue manifest.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::{
    Access, Cpu, Invalid, Limit, Memory, Name, Period, QueuePath, RunAs, Share, Time, Weight, written_as_text,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Queue {
    /// Missing parents are created.
    #[schema(required)]
    pub name: QueuePath,
    /// The most that it and the queues beneath it may hold together.
    pub max: Limit,
    pub weight: Weight,
    #[serde(default, skip_serializing_if = "Access::is_empty")]
    pub access: Access,
    /// Makes it a boundary of secrets and accounts, as a top-level queue always is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tenant: bool,
    /// The account that users' tasks run as, here and beneath, down to the next tenant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_as: Option<RunAs>,
    /// What it may take back from others. They may borrow it while it is idle.
    #[serde(skip_serializing_if = "Limit::is_empty")]
    pub guarantee: Limit,
    /// Guaranteed, and never lent.
    #[serde(skip_serializing_if = "Limit::is_empty")]
    pub reserve: Limit,
    /// The most that one user may hold in one queue. Inherited.
    #[serde(skip_serializing_if = "Limit::is_empty")]
    pub per_user: Limit,
    /// The largest task, here and beneath.
    #[serde(skip_serializing_if = "Limit::is_empty")]
    pub max_task: Limit,
    /// For tasks that state no size. Inherited.
    #[serde(skip_serializing_if = "is_default")]
    pub default_task: TaskSize,
    /// Further runs wait. It counts the queues beneath too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_running_runs: Option<u32>,
    /// Further runs are refused. It counts the queues beneath too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_waiting_runs: Option<u32>,
    /// Inherited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    /// In order of preference. Inherited.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<Name>,
    /// Inherited.
    #[serde(skip_serializing_if = "is_default")]
    pub preemption: Preemption,
    /// It and the queues beneath it take no new runs.
    #[serde(skip_serializing_if = "is_default")]
    pub draining: bool,
    /// Then its runs are cancelled, and it is removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Expiry>,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TaskSize {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// Charged, and not enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
}

/// Of the runs in one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// By priority, and then the oldest first.
    #[default]
    Priority,
    /// The oldest first, whatever its priority.
    Fifo,
    /// By priority, and then the user and the run that hold the least.
    Fair,
}

/// How a queue takes room back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Preemption {
    /// How long its work waits before others are evicted for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Period>,
    /// The most time that they get to stop.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<Period>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_priority: Option<bool>,
}

/// A time, or how long after the queue is applied. Applying turns the second into the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expiry {
    At(Time),
    After(Period),
}

written_as_text!(Expiry, "2h");

impl Preemption {
    pub fn after(self) -> Period {
        self.after.unwrap_or(Period::seconds(10))
    }

    pub fn grace(self) -> Period {
        self.grace.unwrap_or(Period::seconds(30))
    }

    /// This, and `inherited` where this says nothing.
    pub fn or(self, inherited: Self) -> Self {
        Self {
            after: self.after.or(inherited.after),
            grace: self.grace.or(inherited.grace),
            by_priority: self.by_priority.or(inherited.by_priority),
        }
    }
}

impl Expiry {
    pub fn time(self, applied_at: Time) -> Time {
        match self {
            Self::At(time) => time,
            Self::After(period) => applied_at + period,
        }
    }
}

impl FromStr for Expiry {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.parse().map(Self::After).or_else(|_| text.parse().map(Self::At)).map_err(|_| {
            Invalid::new(format!("{} is neither a duration nor a time", quoted(text)))
                .hint("write it as `2h` or `2027-01-02T18:00:00Z`")
        })
    }
}

impl fmt::Display for Expiry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::At(time) => time.fmt(f),
            Self::After(period) => period.fmt(f),
        }
    }
}

impl Queue {
    pub fn named(name: QueuePath) -> Self {
        Self { name, ..Self::default() }
    }

    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let name = fields.required("name", "retail/etl");
        let queue = Self {
            name: QueuePath::default(),
            max: fields.or_default("max"),
            weight: fields.or_default("weight"),
            guarantee: fields.or_default("guarantee"),
            reserve: fields.or_default("reserve"),
            per_user: fields.or_default("per_user"),
            max_task: fields.or_default("max_task"),
            default_task: fields.or_default("default_task"),
            max_running_runs: fields.number("max_running_runs", 0..=u32::MAX),
            max_waiting_runs: fields.number("max_waiting_runs", 1..=u32::MAX),
            order: fields.optional("order"),
            pools: fields.or_default("pools"),
            preemption: fields.or_default("preemption"),
            draining: fields.or_default("draining"),
            expires: fields.optional("expires"),
            access: fields.or_default("access"),
            tenant: fields.or_default("tenant"),
            run_as: fields.optional("run_as"),
        };
        for (name, limit) in [("guarantee", &queue.guarantee), ("reserve", &queue.reserve)] {
            if exceeds(limit.cpu, queue.max.cpu) || exceeds(limit.memory, queue.max.memory) {
                fields.field.note(|| {
                    Invalid::new(format!("`{name}` is more than `max`"))
                        .hint("lower it, or raise `max`")
                        .at([name])
                });
            }
        }
        if queue.expires.is_some() && name == Some(QueuePath::default()) {
            fields.field.note(|| {
                Invalid::new("the default queue cannot expire").hint("name another").at(["expires"])
            });
        }
        fields.finish(&[]);
        Some(Self { name: name?, ..queue })
    }
}

fn exceeds<T: PartialOrd>(amount: Option<Share<T>>, most: Option<Share<T>>) -> bool {
    matches!((amount, most), (Some(Share::Exactly(amount)), Some(Share::Exactly(most))) if amount > most)
}

impl Read for TaskSize {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let size = Self { cpu: fields.optional("cpu"), memory: fields.optional("memory") };
        fields.finish(&[]);
        if size.cpu == Some(Cpu(0)) || size.memory == Some(Memory(0)) {
            return field
                .refuse(Invalid::new("a task's size cannot be zero").hint("give more, or leave it out"));
        }
        Some(size)
    }
}

impl Read for Order {
    fn read(field: &Field) -> Option<Self> {
        field.choice("order", &[("priority", Self::Priority), ("fifo", Self::Fifo), ("fair", Self::Fair)])
    }
}

impl Read for Preemption {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let preemption = Self {
            after: fields.optional("after"),
            grace: fields.optional("grace"),
            by_priority: fields.optional("by_priority"),
        };
        fields.finish(&[]);
        Some(preemption)
    }
}
