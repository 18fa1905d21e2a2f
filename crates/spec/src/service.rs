//! The Service manifest: a task that is kept running, and how it is reached and replaced.

mod check;
mod instance;
mod upgrade;

use std::collections::HashSet;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::check::Check;
pub use self::instance::{InstanceFacts, Peer};
pub use self::upgrade::{Portion, Upgrade};
use crate::problem::quoted;
use crate::queue::is_default;
use crate::read::{Field, Fields, Read};
use crate::template::Scope;
use crate::workflow::{read_name, read_priority};
use crate::{
    FullPath, Invalid, Job, Memory, Name, OnLost, Params, Period, Problem, QueuePath, RelativePath, Task,
    Workflow, limits, linked, suggest,
};

/// A task's fields that are about work that ends.
const OF_BATCHES: [&str; 15] = [
    "count",
    "each",
    "gang",
    "retries",
    "retry_on",
    "fail_on",
    "retry_memory",
    "timeout",
    "outputs",
    "values",
    "speculate",
    "locks",
    "wait",
    "approve",
    "workflow",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Service {
    pub name: Name,
    #[serde(default)]
    pub queue: QueuePath,
    /// Higher goes first inside its queue, and may evict lower.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(default = "one")]
    pub instances: u32,
    /// Its callers need no token.
    #[serde(default, skip_serializing_if = "is_default")]
    pub public: bool,
    /// Services that must be ready before it starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    /// It starts when it is called, and stops once it has not been for this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle: Option<Period>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub upgrade: Upgrade,
    #[serde(flatten)]
    pub serving: Serving,
    #[serde(flatten)]
    pub task: Task,
}

fn one() -> u32 {
    1
}

/// What each instance has beside its task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Serving {
    /// The first is `$PORT`, and each is `$PORT_NAME`.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub ports: IndexMap<String, ServicePort>,
    /// An instance that fails it is restarted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Check>,
    /// An instance gets requests while it passes this, or else `health`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready: Option<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stateful: Option<Stateful>,
    /// Templates of files, by their paths in the instance's directory.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = IndexMap<String, String>)]
    pub config: IndexMap<RelativePath, String>,
    /// How long a failed instance's room is kept for it; 1m by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<Period>,
    /// The longest that a stopping instance's requests are waited for; 30s by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain: Option<Period>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ServicePort {
    /// For an image that listens on a port of its own choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<u16>,
    #[serde(skip_serializing_if = "is_default")]
    pub protocol: Protocol,
    /// The gateway's port whose connections go to this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Http,
    /// With no TLS, as gRPC has it.
    Http2,
    Tcp,
}

/// Each instance keeps its ports and its volume, knows its peers, and never runs beside its successor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Stateful {
    /// The size of each claim on Kubernetes; 1Gi by default. With `0Mi` there is no volume.
    #[serde(default = "usual_volume")]
    pub volume: Memory,
    /// Of those claims.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage_class: Option<String>,
}

fn usual_volume() -> Memory {
    Memory::mib(1024)
}

impl Serving {
    pub fn hold(&self) -> Period {
        self.hold.unwrap_or(Period::seconds(60))
    }

    pub fn drain(&self) -> Period {
        self.drain.unwrap_or(Period::seconds(30))
    }

    pub fn volume(&self) -> Option<&Stateful> {
        self.stateful.as_ref().filter(|stateful| stateful.volume.0 > 0)
    }

    /// Where its host name leads: the position of a port, and that port.
    pub fn web_port(&self) -> Option<(usize, &ServicePort)> {
        self.ports.values().enumerate().find(|(_, port)| port.protocol != Protocol::Tcp)
    }

    /// The position of the port that a check calls.
    pub fn port_of(&self, check: &Check) -> usize {
        check.port.as_ref().and_then(|name| self.ports.get_index_of(name)).unwrap_or(0)
    }

    /// With none, an instance is ready once it runs.
    pub fn readiness(&self) -> Option<Check> {
        let listens = || (!self.ports.is_empty()).then(|| Check { tcp: true, ..Check::default() });
        self.ready.clone().or(self.health.clone()).or_else(listens)
    }

    /// `outer` has a free port for each that states no number.
    pub fn inner_ports(&self, outer: &[u16]) -> Vec<u16> {
        self.ports.values().zip(outer).map(|(port, outer)| port.number.unwrap_or(*outer)).collect()
    }

    /// In a pod, which has an address of its own.
    pub fn pod_ports(&self) -> Vec<u16> {
        let mut free = (8080..).filter(|number| self.ports.values().all(|port| port.number != Some(*number)));
        self.ports.values().filter_map(|port| port.number.or_else(|| free.next())).collect()
    }
}

impl Service {
    pub fn path(&self) -> FullPath {
        FullPath { queue: self.queue.clone(), name: self.name.clone() }
    }

    /// Two copies of one instance never run at once. A stream's would share a checkpoint.
    pub fn is_exclusive(&self) -> bool {
        self.serving.stateful.is_some() || self.task.spark.is_some()
    }

    /// Whether an instance of the one would do for the other.
    pub fn runs_alike(&self, other: &Self) -> bool {
        (&self.task, &self.serving, self.priority) == (&other.task, &other.serving, other.priority)
    }

    pub fn needs(&self) -> impl Iterator<Item = FullPath> {
        self.after.iter().filter_map(|name| linked(name, &self.queue))
    }

    pub fn gateway_ports(&self) -> impl Iterator<Item = u16> {
        self.serving.ports.values().filter_map(|port| port.listen)
    }

    pub fn most_instances(&self) -> u32 {
        if self.serving.stateful.is_some() { limits::STATEFUL_INSTANCES } else { limits::INSTANCES }
    }

    pub(crate) fn to_workflow(&self) -> Workflow {
        let on_lost = self.task.on_lost.or((!self.is_exclusive()).then_some(OnLost::Replace));
        Job {
            priority: self.priority,
            ..Job::new(self.name.clone(), self.queue.clone(), Task { on_lost, ..self.task.clone() })
        }
        .into()
    }

    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let field = fields.field;
        let service = Self {
            name: read_name(&mut fields)?,
            queue: fields.or_default("queue"),
            priority: read_priority(&mut fields),
            instances: fields.number("instances", 0..=limits::INSTANCES).unwrap_or(1),
            public: fields.or_default("public"),
            after: fields.or_default("after"),
            idle: fields.optional("idle"),
            upgrade: fields.or_default("upgrade"),
            serving: Serving {
                ports: fields.get("ports").and_then(|ports| read_ports(&ports)).unwrap_or_default(),
                health: fields.optional("health"),
                ready: fields.optional("ready"),
                stateful: fields.get("stateful").and_then(|stateful| read_stateful(&stateful)),
                config: fields.or_default("config"),
                hold: fields.optional("hold"),
                drain: fields.optional("drain"),
            },
            task: Task::read_body(&mut fields),
        };
        for name in OF_BATCHES.iter().filter(|name| fields.has(name)) {
            let hint = if *name == "count" {
                "write `instances`"
            } else {
                "remove it; an instance is restarted whenever it ends"
            };
            field.note(|| Invalid::new(format!("a service takes no `{name}`")).hint(hint).at([name]));
        }
        fields.finish(crate::task::UNBUILT);
        service
            .template_problems()
            .into_iter()
            .chain(service.check_problems())
            .chain(service.conflict())
            .for_each(|problem| field.note(|| problem));
        Some(service)
    }

    fn template_problems(&self) -> Vec<Problem> {
        let params = Params::new();
        let scope = Scope { serving: Some(&self.serving), ..Scope::of(&params) };
        let in_files = self
            .serving
            .config
            .iter()
            .filter_map(|(path, text)| Some(scope.check(text)?.at(["config", path.as_str()])));
        self.task.template_problems(scope).chain(in_files).take(limits::PROBLEMS).collect()
    }

    fn check_problems(&self) -> impl Iterator<Item = Problem> {
        let Serving { ports, health, ready, .. } = &self.serving;
        [("health", health), ("ready", ready)].into_iter().filter_map(move |(field, check)| {
            match check.as_ref().filter(|check| check.run.is_none())?.port.as_ref() {
                _ if ports.is_empty() => Some(
                    Invalid::new("this check has no port to call").hint("add `ports: [http]`").at([field]),
                ),
                Some(name) if !ports.contains_key(name) => Some(
                    Invalid::new(format!("the service has no port {}", quoted(name)))
                        .hint(suggest(name, ports.keys().map(String::as_str)))
                        .at([field, "port"]),
                ),
                _ => None,
            }
        })
    }

    /// Fields that cannot go together, which scaling can bring about too.
    pub fn conflict(&self) -> Option<Problem> {
        let (ports, upgrade) = (&self.serving.ports, &self.upgrade);
        let is_reachable = self.serving.web_port().is_some() || self.gateway_ports().next().is_some();
        let repeats = |numbers: Vec<u16>| (1..numbers.len()).any(|at| numbers[..at].contains(&numbers[at]));
        let files: HashSet<_> = self.serving.config.keys().map(RelativePath::as_str).collect();
        let is_in_a_file = |path: &&RelativePath| {
            path.as_str().match_indices('/').any(|(at, _)| files.contains(&path.as_str()[..at]))
        };
        let has_no_surplus =
            self.is_exclusive() || upgrade.max_surplus.is_some_and(|surplus| surplus.of(1) == 0);
        let (field, message, hint) = match () {
            _ if self.instances > self.most_instances() => (
                "instances",
                format!("this service may have {} instances", self.most_instances()),
                "split it",
            ),
            _ if let Some(name) = self.after.iter().find(|name| name.parse::<FullPath>().is_err()) => (
                "after",
                format!("{} is not a service's name", quoted(name)),
                "give its name, or its full path",
            ),
            _ if self.gateway_ports().next().is_some() && !self.public => {
                ("ports", "a TCP caller cannot show a token".into(), "add `public: true`, or remove `listen`")
            }
            _ if repeats(self.gateway_ports().collect())
                || repeats(ports.values().filter_map(|port| port.number).collect()) =>
            {
                ("ports", "two ports have one number".into(), "change one")
            }
            _ if !ports.is_empty() && self.task.env.contains_key("PORT") => (
                "env",
                "`PORT` is set by Neap".into(),
                "remove it; for an image's own port, write `ports: {http: NUMBER}`",
            ),
            _ if let Some(path) = self.serving.config.keys().find(is_in_a_file) => {
                ("config", format!("{} would be inside another file", quoted(path.as_str())), "rename one")
            }
            _ if self.idle.is_some() && !is_reachable => (
                "idle",
                "no call could ever start this service".into(),
                "give it an HTTP port, or one with `listen`",
            ),
            _ if self.idle.is_some_and(|idle| idle < Period::seconds(2)) => {
                ("idle", "`idle` is out of range".into(), "give at least `2s`")
            }
            _ if self.is_exclusive() && upgrade.max_surplus.is_some_and(|surplus| surplus.of(1) > 0) => (
                "upgrade",
                "a stateful or Spark instance never runs beside its successor".into(),
                "remove `max_surplus`",
            ),
            _ if has_no_surplus
                && (!self.is_exclusive() || upgrade.min_healthy.is_some())
                && upgrade.needs_all(self.instances) =>
            {
                (
                    "upgrade",
                    "no upgrade could begin: every instance must stay healthy, and there may be no surplus"
                        .into(),
                    "lower `min_healthy`",
                )
            }
            _ => return None,
        };
        Some(Invalid::new(message).hint(hint).at([field]))
    }
}

/// They are parts of variables' names, and of Kubernetes' objects.
fn port_name(text: &str) -> Result<String, Invalid> {
    let is_valid = crate::container::is_label(text)
        && text.len() <= 15
        && text.starts_with(|c: char| c.is_ascii_lowercase())
        && !text.contains("--");
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return Err(Invalid::new("a service's ports have names")
            .hint(format!("write `[http]` and listen on `$PORT`, or for an image, `{{http: {text}}}`")));
    }
    if ["host", "index", "instance"].contains(&text) || !is_valid {
        return Err(Invalid::new(format!("{} cannot name a port", quoted(text)))
            .hint("use up to 15 lower-case letters, digits and `-`, but not `host`, `index` or `instance`"));
    }
    Ok(text.into())
}

struct PortName(String);

impl Read for PortName {
    fn read(field: &Field) -> Option<Self> {
        field.accept(port_name(field.text()?.trim())).map(Self)
    }
}

/// A list of names, or a map.
fn read_ports(field: &Field) -> Option<IndexMap<String, ServicePort>> {
    let ports: IndexMap<_, _> = match field.entry_count() {
        Some(_) => field.map(port_name, |port| Option::read(port).map(Option::unwrap_or_default))?,
        None => Vec::read(field)?.into_iter().map(|PortName(name)| (name, ServicePort::default())).collect(),
    };
    let refusal =
        || Invalid::new(format!("a service may have {} ports", limits::POD_PARTS)).hint("use fewer");
    field.accept((ports.len() <= limits::POD_PARTS).then_some(ports).ok_or_else(refusal))
}

/// A number alone is `number`, and a word is `protocol`.
impl Read for ServicePort {
    fn read(field: &Field) -> Option<Self> {
        let protocol = |field: &Field| {
            field.choice(
                "protocol",
                &[
                    ("http", Protocol::Http),
                    ("http2", Protocol::Http2),
                    ("grpc", Protocol::Http2),
                    ("tcp", Protocol::Tcp),
                ],
            )
        };
        let number = |field: &Field, least| field.number(least..=u16::MAX.into()).map(|number| number as u16);
        if field.is_scalar() {
            return Some(match field.text()?.starts_with(|c: char| c.is_ascii_digit()) {
                true => Self { number: Some(number(field, 1)?), ..Self::default() },
                false => Self { protocol: protocol(field)?, ..Self::default() },
            });
        }
        let mut fields = field.fields()?;
        let port = Self {
            number: fields.get("number").and_then(|field| number(&field, 1)),
            protocol: fields.get("protocol").and_then(|field| protocol(&field)).unwrap_or_default(),
            listen: fields.get("listen").and_then(|field| number(&field, 1024)),
        };
        fields.finish(&[]);
        Some(port)
    }
}

/// A switch, or a map.
fn read_stateful(field: &Field) -> Option<Stateful> {
    if field.is_scalar() {
        return bool::read(field)?.then(|| Stateful { volume: usual_volume(), storage_class: None });
    }
    let mut fields = field.fields()?;
    let stateful = Stateful {
        volume: fields.optional("volume").unwrap_or_else(usual_volume),
        storage_class: fields.optional("storage_class"),
    };
    fields.finish(&[]);
    Some(stateful)
}
