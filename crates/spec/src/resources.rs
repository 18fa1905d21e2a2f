//! What a task holds and a node offers, and limits on that.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;
use std::str::FromStr;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::{Cpu, Invalid, Memory, Name};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    pub cpu: Cpu,
    pub memory: Memory,
    /// Such as `gpu`.
    #[serde(default, rename = "resources", skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = IndexMap<String, u64>)]
    pub named: BTreeMap<Name, u64>,
}

impl Resources {
    pub const fn new(cpu: Cpu, memory: Memory) -> Self {
        Self { cpu, memory, named: BTreeMap::new() }
    }

    pub fn times(&self, count: u32) -> Self {
        let times = |amount: u64| amount.saturating_mul(count.into());
        let named = self.named.iter().map(|(name, amount)| (name.clone(), times(*amount))).collect();
        Self { cpu: Cpu(times(self.cpu.0)), memory: Memory(times(self.memory.0)), named }
    }

    /// The first resource of which `room` has less: its field, how much this has, and how much `room` has.
    pub fn excess(&self, room: &Self) -> Option<(&str, String, String)> {
        let cpu = (self.cpu > room.cpu).then(|| ("cpu", format!("{} CPU", self.cpu), room.cpu.to_string()));
        let memory =
            || (self.memory > room.memory).then(|| ("memory", self.memory.rounded(), room.memory.rounded()));
        let named = || {
            let amounts = self
                .named
                .iter()
                .map(|(name, amount)| (name, *amount, room.named.get(name).copied().unwrap_or(0)));
            let mut excesses = amounts.filter(|(_, amount, most)| amount > most);
            excesses
                .next()
                .map(|(name, amount, most)| (name.as_str(), format!("{amount} {name}"), most.to_string()))
        };
        cpu.or_else(memory).or_else(named)
    }

    pub fn fits_in(&self, room: &Self) -> bool {
        self.excess(room).is_none()
    }

    /// The larger amount of each resource.
    pub fn widen(&mut self, other: &Self) {
        self.combine(other, u64::max);
    }

    fn combine(&mut self, other: &Self, combine: fn(u64, u64) -> u64) {
        (self.cpu.0, self.memory.0) =
            (combine(self.cpu.0, other.cpu.0), combine(self.memory.0, other.memory.0));
        for (name, amount) in &other.named {
            let own = self.named.entry(name.clone()).or_default();
            *own = combine(*own, *amount);
        }
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} CPU", self.cpu)?;
        // That one task is one pod goes without saying.
        let mut named = self.named.iter().filter(|(name, amount)| (name.as_str(), **amount) != ("pods", 1));
        named.try_for_each(|(name, amount)| write!(f, ", {amount} {name}"))?;
        write!(f, " and {}", self.memory.rounded())
    }
}

/// A number of devices, licences or the like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count(pub u64);

impl FromStr for Count {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refusal = |_| {
            Invalid::new(format!("{} is not a whole number", quoted(text)))
                .hint("named resources are not split")
        };
        text.trim().parse::<u32>().map(|count| Self(count.into())).map_err(refusal)
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Read for Count {
    fn read(field: &Field) -> Option<Self> {
        field.accept(field.text()?.parse())
    }
}

/// `resources: {NAME: …}`, and `gpu: …`, which is short for one of them.
pub(crate) fn read_named<T: Read>(fields: &mut Fields) -> BTreeMap<Name, T> {
    let name = |text: &str| match text {
        "cpu" | "memory" => {
            Err(Invalid::new(format!("`{text}` is not a named resource")).hint("put it beside `resources`"))
        }
        _ => text.parse(),
    };
    let gpu = fields.optional("gpu").and_then(|amount| Some(("gpu".parse().ok()?, amount)));
    let others: IndexMap<_, _> =
        fields.get("resources").and_then(|named| named.map(name, T::read)).unwrap_or_default();
    others.into_iter().chain(gpu).collect()
}

pub trait Amount: Copy + fmt::Display + FromStr<Err = Invalid> {
    fn units(self) -> u64;
}

impl Amount for Cpu {
    fn units(self) -> u64 {
        self.0
    }
}

impl Amount for Memory {
    fn units(self) -> u64 {
        self.0
    }
}

impl Amount for Count {
    fn units(self) -> u64 {
        self.0
    }
}

/// An amount, or a percentage of some whole.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String", bound = "T: Amount")]
pub enum Share<T> {
    Exactly(T),
    Percent(f64),
}

impl<T: Amount> Share<T> {
    pub fn of(self, whole: u64) -> u64 {
        match self {
            Self::Exactly(amount) => amount.units(),
            Self::Percent(percent) => (whole as f64 * percent / 100.0) as u64,
        }
    }
}

impl<T: Amount> TryFrom<String> for Share<T> {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let Some(percent) = text.trim().strip_suffix('%') else { return text.parse().map(Self::Exactly) };
        let percent = percent.trim().parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(Self::Percent).ok_or_else(|| {
            Invalid::new(format!("{} is not a percentage", quoted(&text))).hint("give from `0%` to `100%`")
        })
    }
}

impl<T: Amount> From<Share<T>> for String {
    fn from(share: Share<T>) -> Self {
        match share {
            Share::Exactly(amount) => amount.to_string(),
            Share::Percent(percent) => format!("{percent}%"),
        }
    }
}

impl<T: Amount> Read for Share<T> {
    fn read(field: &Field) -> Option<Self> {
        field.accept(field.text()?.to_string().try_into())
    }
}

/// Amounts or percentages of some resources. It says nothing of the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Limit {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub cpu: Option<Share<Cpu>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub memory: Option<Share<Memory>>,
    #[serde(rename = "resources", skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = IndexMap<String, String>)]
    pub named: BTreeMap<Name, Share<Count>>,
}

impl Limit {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// `resources`, cut down to this limit, whose percentages are of `whole`.
    pub fn cap(&self, resources: &Resources, whole: &Resources) -> Resources {
        fn capped<T: Amount>(amount: u64, limit: Option<&Share<T>>, whole: u64) -> u64 {
            limit.map_or(amount, |limit| amount.min(limit.of(whole)))
        }
        let named = resources.named.iter().map(|(name, amount)| {
            (name.clone(), capped(*amount, self.named.get(name), whole.named.get(name).copied().unwrap_or(0)))
        });
        Resources {
            cpu: Cpu(capped(resources.cpu.0, self.cpu.as_ref(), whole.cpu.0)),
            memory: Memory(capped(resources.memory.0, self.memory.as_ref(), whole.memory.0)),
            named: named.collect(),
        }
    }
}

/// A percentage alone is of both CPU and memory.
impl Read for Limit {
    fn read(field: &Field) -> Option<Self> {
        if field.is_scalar() && field.text()?.trim().ends_with('%') {
            return Some(Self {
                cpu: Some(Share::read(field)?),
                memory: Share::read(field),
                named: BTreeMap::new(),
            });
        }
        let mut fields = field.fields()?;
        let limit = Self {
            cpu: fields.optional("cpu"),
            memory: fields.optional("memory"),
            named: read_named(&mut fields),
        };
        fields.finish(&[]);
        Some(limit)
    }
}
