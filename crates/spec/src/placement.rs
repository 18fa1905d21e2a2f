//! Nodes, and what a task may say about which of them it gets.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::queue::is_default;
use crate::read::{Field, Fields, Read};
use crate::resources::{Count, read_named};
use crate::task::argument;
use crate::{Cpu, Invalid, Memory, Name, Resources, limits};

/// The label that every node has, with its name as the value.
pub const NODE_LABEL: &str = "node";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: Name,
    pub size: Resources,
    pub labels: BTreeMap<String, String>,
    /// Only a task or a pool that tolerates all of them may use it.
    pub taints: Vec<String>,
    /// It stands for an outside cluster: it takes only what asks for it by name, and is no part of Neap's own size.
    #[serde(skip)]
    pub is_outside: bool,
}

impl Node {
    pub fn named(name: Name) -> Self {
        Self {
            name,
            size: Resources::default(),
            labels: BTreeMap::new(),
            taints: Vec::new(),
            is_outside: false,
        }
    }

    pub fn label(&self, label: &str) -> Option<&str> {
        if label == NODE_LABEL {
            Some(self.name.as_str())
        } else {
            self.labels.get(label).map(String::as_str)
        }
    }
}

/// What a node has beside CPU and memory, in the server's settings and in a trace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeTraits {
    /// The ids of each named resource's devices.
    pub devices: BTreeMap<Name, Vec<String>>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<String>,
}

/// A number of devices, which then have the ids from 0, or a list of ids.
struct Devices(Vec<String>);

impl Read for Devices {
    fn read(field: &Field) -> Option<Self> {
        match field.is_scalar() {
            true => {
                field.number(0..=100_000).map(|count| Self((0..count).map(|id| id.to_string()).collect()))
            }
            false => Vec::read(field).map(Self),
        }
    }
}

impl NodeTraits {
    pub(crate) fn read_from(fields: &mut Fields) -> Self {
        let devices = read_named(fields).into_iter().map(|(name, Devices(ids))| (name, ids)).collect();
        let traits = Self {
            devices,
            labels: by_label(fields, "labels", String::read),
            taints: fields.or_default("taints"),
        };
        if traits.devices.len() > limits::NAMED_RESOURCES {
            let message = format!("a cluster may have {} kinds of named resource", limits::NAMED_RESOURCES);
            fields.field.note(|| Invalid::new(message).hint("use labels for the others").at(["resources"]));
        }
        traits
    }

    pub fn node(&self, name: Name, cpu: Cpu, memory: Memory) -> Node {
        let named = self.devices.iter().map(|(name, ids)| (name.clone(), ids.len() as u64)).collect();
        Node {
            is_outside: false,
            name,
            size: Resources { cpu, memory, named },
            labels: self.labels.clone(),
            taints: self.taints.clone(),
        }
    }
}

/// For each label, the values that will do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Selector(pub BTreeMap<String, Vec<String>>);

impl Selector {
    /// The labels by which a node fails it.
    pub fn mismatches<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a str> {
        let is_met = |label: &str, values: &[String]| {
            node.label(label).is_some_and(|value| values.iter().any(|wanted| wanted == value))
        };
        self.0.iter().filter(move |(label, values)| !is_met(label, values)).map(|(label, _)| label.as_str())
    }

    pub fn matches_any(&self, node: &Node) -> bool {
        self.mismatches(node).count() < self.0.len()
    }
}

fn by_label<T>(
    fields: &mut Fields,
    name: &'static str,
    read: impl Fn(&Field) -> Option<T>,
) -> BTreeMap<String, T> {
    fields.get(name).and_then(|field| field.map(argument, read)).into_iter().flatten().collect()
}

pub(crate) fn read_selector(fields: &mut Fields, name: &'static str) -> Selector {
    Selector(by_label(fields, name, Vec::read))
}

/// The rules that depend on nothing but the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct NodeRules {
    /// A node must match every label.
    #[serde(rename = "nodes", skip_serializing_if = "is_default")]
    pub required: Selector,
    /// The more of these that a node matches, the better.
    #[serde(skip_serializing_if = "is_default")]
    pub prefer: Selector,
    /// A node must match none of these.
    #[serde(skip_serializing_if = "is_default")]
    pub exclude: Selector,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerate: Vec<String>,
    /// The outside node that is wanted. No manifest sets it.
    #[serde(skip)]
    pub outside: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Placement {
    #[serde(flatten)]
    pub nodes: NodeRules,
    /// The most of the step's tasks that may share a value of each label.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub max_per: BTreeMap<String, u32>,
    /// Labels over whose values the step's tasks are kept as even as there is room for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spread: Vec<String>,
    /// For other tasks' `near` and `away`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<Name>,
    /// For each tag, the label whose value it must share with a task that has the tag.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = IndexMap<String, String>)]
    pub near: IndexMap<Name, String>,
    /// For each tag, the label whose value it must not share with one.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = IndexMap<String, String>)]
    pub away: IndexMap<Name, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
}

/// Among the nodes that would do: the fullest, or the emptiest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    #[default]
    Pack,
    Spread,
}

impl Read for Placement {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let mut placement = Self {
            nodes: NodeRules {
                outside: None,
                required: read_selector(&mut fields, "nodes"),
                prefer: read_selector(&mut fields, "prefer"),
                exclude: read_selector(&mut fields, "exclude"),
                tolerate: fields.or_default("tolerate"),
            },
            max_per: by_label(&mut fields, "max_per", |most| most.number(1..=limits::TASKS_IN_RUN)),
            spread: fields.or_default("spread"),
            tags: fields.or_default("tags"),
            near: fields.or_default("near"),
            away: fields.or_default("away"),
            strategy: fields.get("strategy").and_then(|one| {
                one.choice("strategy", &[("pack", Strategy::Pack), ("spread", Strategy::Spread)])
            }),
        };
        placement
            .max_per
            .extend(fields.or_default::<Vec<String>>("unique").into_iter().map(|label| (label, 1)));
        fields.finish(&[]);
        let Self {
            nodes: NodeRules { required, prefer, exclude, tolerate, outside: _ },
            max_per,
            spread,
            tags,
            near,
            away,
            ..
        } = &placement;
        let rules = [required, prefer, exclude].map(|selector| selector.0.len()).iter().sum::<usize>();
        if rules + tolerate.len() + max_per.len() + spread.len() + tags.len() + near.len() + away.len()
            > limits::PLACEMENT_RULES
        {
            return field.refuse(
                Invalid::new(format!("a placement may have {} rules", limits::PLACEMENT_RULES))
                    .hint("group nodes by a label"),
            );
        }
        Some(placement)
    }
}

/// Tasks that start together or not at all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Gang {
    /// The steps of a workflow that have one name here are one gang.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
    /// How many of the step's tasks the gang needs. The others start as there is room. All of them by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<u32>,
}

/// `true`, a name, or a map.
pub(crate) fn read_gang(field: &Field) -> Option<Gang> {
    if field.is_scalar() {
        return match field.text()?.to_lowercase().as_str() {
            "true" | "yes" | "on" => Some(Gang::default()),
            "false" | "no" | "off" => None,
            digits if digits.parse::<Count>().is_ok() => field.refuse(
                Invalid::new("a gang is `true` or a name")
                    .hint(format!("for a minimum, write `{{min: {digits}}}`")),
            ),
            _ => Some(Gang { name: Some(Name::read(field)?), min: None }),
        };
    }
    let mut fields = field.fields()?;
    let gang = Gang { name: fields.optional("name"), min: fields.number("min", 1..=limits::GANG) };
    fields.finish(&[]);
    Some(gang)
}
