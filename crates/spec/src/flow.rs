//! What a task may be or do beside running a command once: fan out, wait, ask a person, or run another workflow.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::read::{Field, Fields, Read};
use crate::task::argument;
use crate::{Command, FullPath, Invalid, Name, Period, Principal, QueuePath, limits};

/// What must have come of the steps before it, for a step to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum When {
    #[default]
    Success,
    Failure,
    Always,
}

/// A list, or a template that gives one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Each {
    From(String),
    Of(Vec<String>),
}

/// It has one of `file`, `url`, `s3`, `run` and `workflow`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Wait {
    /// An absolute path, which may have `*`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// Until it answers a GET with success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// As `s3://bucket/key`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3: Option<String>,
    /// Until it exits with 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Command>,
    /// Between checks; 30s by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub every: Option<Period>,
    /// Until it has succeeded for each of its due times after `from` and up to `to`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workflow: Option<String>,
    /// The start of this run's interval by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// This run's due time by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Approval {
    pub message: String,
    /// Any submitter of the queue by default.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub by: Vec<Principal>,
}

/// An applied job or workflow, run as a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Call {
    pub name: String,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub params: IndexMap<String, String>,
}

/// A workflow that another names is in that one's queue, unless the name is a full path.
pub fn linked(name: &str, queue: &QueuePath) -> Option<FullPath> {
    let path: FullPath = name.parse().ok()?;
    Some(if name.contains('/') { path } else { FullPath { queue: queue.clone(), ..path } })
}

fn read_link(field: &Field) -> Option<String> {
    FullPath::read(field).and(field.text()).map(|text| text.trim().into())
}

impl Each {
    /// The items of a filled template: a JSON array, or else its lines. Commas part them too where `by_commas`.
    pub fn split(text: &str, by_commas: bool) -> Result<Vec<String>, Invalid> {
        if !text.trim_start().starts_with('[') {
            let items = text.split(|c| c == '\n' || by_commas && c == ',').map(str::trim);
            return Ok(items.filter(|item| !item.is_empty()).map(String::from).collect());
        }
        let items: Vec<&RawValue> = serde_json::from_str(text)
            .map_err(|error| Invalid::new(format!("its list begins with `[` and is not JSON: {error}")))?;
        // Numbers stay as they were written. A `null` is what a failed task leaves.
        let items = items.iter().map(|item| item.get()).filter(|item| *item != "null");
        items.map(|item| argument(&serde_json::from_str(item).unwrap_or_else(|_| item.to_string()))).collect()
    }

    pub fn templates(&self) -> &[String] {
        match self {
            Self::From(template) => std::slice::from_ref(template),
            Self::Of(items) => items,
        }
    }
}

impl Wait {
    pub const USUAL_TIMEOUT: Period = Period::seconds(86_400);

    pub fn every(&self) -> Period {
        self.every.unwrap_or(Period::seconds(30))
    }

    /// What Neap's own program looks for: its kind, and where.
    pub fn sought(&self) -> Option<(&'static str, &String)> {
        [("file", &self.file), ("url", &self.url), ("s3", &self.s3)]
            .into_iter()
            .find_map(|(kind, place)| Some((kind, place.as_ref()?)))
    }

    pub(crate) fn templates(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let window = [("from", &self.from), ("to", &self.to)].into_iter();
        self.sought().into_iter().chain(window.filter_map(|(field, text)| Some((field, text.as_ref()?))))
    }
}

impl Read for When {
    fn read(field: &Field) -> Option<Self> {
        let choices = [("success", Self::Success), ("failure", Self::Failure), ("always", Self::Always)];
        if field.text()?.contains(['=', '<', '>', '{']) {
            return field.refuse(
                Invalid::new("`when` is `success`, `failure` or `always`").hint("put a condition under `if`"),
            );
        }
        field.choice("choice", &choices)
    }
}

impl Read for Each {
    fn read(field: &Field) -> Option<Self> {
        if !field.is_scalar() {
            return Vec::read(field).map(Self::Of);
        }
        String::read(field).filter(|text| text.contains("{{")).map(Self::From).or_else(|| {
            field.refuse(
                Invalid::new("expected a list, or a template")
                    .hint("write `[north, south]` or \"{{ regions }}\""),
            )
        })
    }
}

impl Read for Wait {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let mut place = |name, starts: &[&str], example: &str| {
            let field = fields.get(name)?;
            let text = String::read(&field)?;
            let is_one = starts.iter().chain(&["{{"]).any(|start| text.starts_with(start));
            let refusal = || {
                Invalid::new(format!("this does not begin with `{}`", starts[0]))
                    .hint(format!("write it as `{example}`"))
            };
            field.accept(is_one.then_some(text).ok_or_else(refusal))
        };
        let wait = Self {
            file: place("file", &["/"], "/data/ready"),
            url: place("url", &["https://", "http://"], "https://example.com/ready"),
            s3: place("s3", &["s3://", "s3a://"], "s3://bucket/sales/_SUCCESS"),
            run: fields.optional("run"),
            every: fields.optional("every"),
            workflow: fields.get("workflow").and_then(|name| read_link(&name)),
            from: fields.optional("from"),
            to: fields.optional("to"),
        };
        let kinds = ["file", "url", "s3", "run", "workflow"].iter().filter(|kind| fields.has(kind)).count();
        let (is_workflow, has_window) = (fields.has("workflow"), fields.has("from") || fields.has("to"));
        fields.finish(&[]);
        let (message, hint) = match () {
            _ if kinds != 1 => {
                ("a wait has one of `file`, `url`, `s3`, `run` and `workflow`", "give each a step of its own")
            }
            _ if has_window && !is_workflow => ("`from` and `to` are for a `workflow`", "remove them"),
            _ if is_workflow && wait.every.is_some() => {
                ("a workflow's success is seen at once", "remove `every`")
            }
            _ if wait.every() < Period(100) => ("`every` is out of range", "give at least `100ms`"),
            _ => return Some(wait),
        };
        field.refuse(Invalid::new(message).hint(hint))
    }
}

/// Text alone is the message.
impl Read for Approval {
    fn read(field: &Field) -> Option<Self> {
        if field.is_scalar() {
            let message = String::read(field)?;
            if message == "false" {
                return field.refuse(
                    Invalid::new("a step with `approve` always asks")
                        .hint("remove the step, or give it an `if`"),
                );
            }
            return Some(Self {
                message: if message == "true" { String::new() } else { message },
                by: Vec::new(),
            });
        }
        let mut fields = field.fields()?;
        let approval = Self { message: fields.or_default("message"), by: fields.or_default("by") };
        fields.finish(&[]);
        Some(approval)
    }
}

/// Text alone is the name.
impl Read for Call {
    fn read(field: &Field) -> Option<Self> {
        if field.is_scalar() {
            return Some(Self { name: read_link(field)?, params: IndexMap::new() });
        }
        let mut fields = field.fields()?;
        fields.require("name", "load-region");
        let name = fields.get("name").and_then(|name| read_link(&name));
        let params = fields.get("params").and_then(|params| params.map(argument, String::read));
        fields.finish(&[]);
        Some(Self { name: name?, params: params.unwrap_or_default() })
    }
}

/// How many tasks may hold each. In a list, one may.
pub(crate) fn read_locks(fields: &mut Fields) -> BTreeMap<Name, u32> {
    let read = |field: Field| {
        let locks: BTreeMap<_, _> = match field.entry_count() {
            Some(_) => {
                field.map(str::parse, |most| most.number(1..=limits::TASKS_IN_RUN))?.into_iter().collect()
            }
            None => Vec::read(&field)?.into_iter().map(|name| (name, 1)).collect(),
        };
        let refusal = || Invalid::new(format!("a task may have {} locks", limits::LOCKS)).hint("use fewer");
        field.accept((locks.len() <= limits::LOCKS).then_some(locks).ok_or_else(refusal))
    };
    fields.get("locks").and_then(read).unwrap_or_default()
}
