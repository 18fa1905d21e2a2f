//! The one task body that jobs and workflow steps share.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::container::{read_image, read_ports, read_sidecars, read_volumes};
use crate::flow::read_locks;
use crate::placement::read_gang;
use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::resources::read_named;
use crate::retry::read_speculation;
use crate::template::Scope;
use crate::{
    Approval, Call, Cause, Count, Cpu, Each, EnvValue, Failure, Gang, Invalid, Memory, Name, OnLost, Period,
    Placement, PodSettings, Port, Problem, RelativePath, Sidecar, Source, Spark, SparkVersion, Speculation,
    Volume, Wait, limits,
};

/// Fields of a task that belong to features this version lacks.
pub(crate) const UNBUILT: &[&str] = &["sql"];
const OF_PROCESSES: &[&str] = &[
    "cpu",
    "memory",
    "gpu",
    "resources",
    "gang",
    "placement",
    "env",
    "files",
    "outputs",
    "values",
    "retry_on",
    "fail_on",
    "retry_memory",
    "speculate",
    "grace",
    "image",
    "volumes",
    "ports",
    "sidecars",
    "pod",
    "on_lost",
];

/// What to run, with what, and how often. It has one of `run`, `spark`, `wait`, `approve` and `workflow`, or only an `image`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Task {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Command>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spark: Option<Box<Spark>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<Box<Wait>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approve: Option<Box<Approval>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workflow: Option<Box<Call>>,
    /// A copy runs for each item, which it has as `{{ item }}` and `NEAP_ITEM`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub each: Option<Box<Each>>,
    /// How many of the tenant's tasks may hold each at once.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = IndexMap<String, u32>)]
    pub locks: BTreeMap<Name, u32>,
    /// How many copies run, each with its own `NEAP_INDEX`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// Charged to the queue, and enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    /// Such as `gpu`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = IndexMap<String, u64>)]
    pub resources: BTreeMap<Name, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gang: Option<Gang>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<Arc<Placement>>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub env: IndexMap<String, EnvValue>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<Source>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<RelativePath>,
    /// Small files that it writes in its directory, for later steps' templates.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    /// Only these failures are retried.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retry_on: Vec<Failure>,
    /// These never are.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fail_on: Vec<Failure>,
    /// After an `oom` it runs again with twice the `memory`, up to this. That spends no retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_memory: Option<Memory>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculate: Option<Speculation>,
    /// The wait before the first retry; it doubles for each one after.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backoff: Option<Period>,
    /// For each attempt, from when its process starts. For a `wait`, it is for all of its checks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Period>,
    /// From SIGTERM to SIGKILL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<Period>,
    /// It runs in a container of this image. The fields after it are about that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// By the path at which each is mounted.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub volumes: BTreeMap<String, Volume>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sidecars: BTreeMap<String, Sidecar>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Box<PodSettings>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_lost: Option<OnLost>,
}

/// A shell script, or a program and its arguments.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Command {
    Script(String),
    Arguments(Vec<String>),
}

/// Changes to every step of one run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Overrides {
    pub cpu: Option<Cpu>,
    pub memory: Option<Memory>,
    pub count: Option<u32>,
    pub retries: Option<u32>,
    pub timeout: Option<Period>,
    pub gpu: Option<u32>,
    /// Makes each step that is in no gang a gang of its own.
    pub gang: bool,
    pub priority: Option<i32>,
    /// For the steps that name none.
    pub image: Option<String>,
    /// For the steps that run Spark, as are the next two.
    pub runtime: Option<Name>,
    pub spark_version: Option<SparkVersion>,
    pub cluster: Option<Name>,
}

/// What a run takes from the shell that submitted it, on the server's own machine. It is never shown again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Caller {
    /// Tasks run here, with `env` as their whole environment, instead of in directories of their own.
    pub directory: Option<String>,
    pub env: BTreeMap<String, String>,
    /// 0o022 by default.
    pub umask: Option<u32>,
}

impl Task {
    /// A list that is worked out later counts as one.
    pub fn count(&self) -> u32 {
        self.count.or(self.each.as_ref().map(|each| each.templates().len() as u32)).unwrap_or(1)
    }

    /// Its own, or that of its checks.
    pub fn command(&self) -> Option<&Command> {
        self.run.as_ref().or_else(|| self.wait.as_ref()?.run.as_ref())
    }

    /// The workflow whose runs it waits for.
    pub fn awaited(&self) -> Option<&str> {
        self.wait.as_ref()?.workflow.as_deref()
    }

    /// The workflow that it runs, or waits for.
    pub fn linked(&self) -> Option<&str> {
        self.awaited().or(self.workflow.as_ref().map(|call| call.name.as_str()))
    }

    /// It has no process, and takes no room.
    pub fn is_passive(&self) -> bool {
        self.approve.is_some() || self.workflow.is_some() || self.awaited().is_some()
    }

    /// What it gets after running out of `memory`, if that is more.
    pub fn more_memory(&self, raised: Option<Memory>) -> Option<Memory> {
        let had = raised.or(self.memory)?;
        Some(Memory(had.0.saturating_mul(2)).min(self.retry_memory?)).filter(|more| *more > had)
    }

    /// Whether such a failure is one that may be tried again.
    pub fn may_retry(&self, exit_code: Option<i32>, cause: Option<Cause>) -> bool {
        let is_among = |failures: &[Failure]| failures.iter().any(|failure| failure.is(exit_code, cause));
        (self.retry_on.is_empty() || is_among(&self.retry_on)) && !is_among(&self.fail_on)
    }

    /// How many of its tasks start together with their gang. They have the lowest indexes.
    pub fn gang_members(&self) -> u32 {
        self.gang.as_ref().map_or(0, |gang| gang.min.unwrap_or(self.count()))
    }

    pub fn grace(&self) -> Period {
        self.grace.unwrap_or(Period::seconds(10))
    }

    /// Where a claim can be mounted is known to kube-scheduler alone, which then places the task.
    pub fn has_claims(&self) -> bool {
        self.volumes.values().any(|volume| volume.claim.is_some())
    }

    /// How long to wait after the given number of failures, or `None` if no retry is left.
    pub fn retry_delay(&self, failures: u32) -> Option<Period> {
        let first = self.backoff.unwrap_or(Period::seconds(1));
        let doubled = Period(first.0.saturating_mul(2u64.saturating_pow(failures.saturating_sub(1))));
        (failures <= self.retries.unwrap_or(0)).then(|| doubled.min(first.max(Period::seconds(300))))
    }

    /// Everything that is uploaded for it, each with the field that names it.
    pub fn sources(&self) -> Vec<(Vec<String>, Source)> {
        let files = self
            .files
            .iter()
            .enumerate()
            .map(|(at, file)| (vec!["files".into(), at.to_string()], file.clone()));
        files.chain(self.spark.iter().flat_map(|spark| spark.sources())).collect()
    }

    /// Every text that templates fill, each with its field.
    pub fn templates(&self) -> impl Iterator<Item = (&'static [&'static str], String, &str)> {
        fn listed<'a>(
            field: &'static [&'static str],
            texts: impl Iterator<Item = (impl ToString, &'a String)>,
        ) -> impl Iterator<Item = (&'static [&'static str], String, &'a str)> {
            texts.map(move |(key, text)| (field, key.to_string(), text.as_str()))
        }
        let arguments = self.command().into_iter().flat_map(|command| command.templates());
        listed(self.command_field(), arguments)
            .chain(listed(&["wait"], self.wait.iter().flat_map(|wait| wait.templates())))
            .chain(listed(&["approve"], self.approve.iter().map(|approval| ("message", &approval.message))))
            .chain(listed(&["workflow", "params"], self.workflow.iter().flat_map(|call| &call.params)))
            .chain(listed(&["env"], self.env.iter().filter_map(|(name, value)| Some((name, value.text()?)))))
            .chain(listed(
                &["spark", "args"],
                self.spark.iter().flat_map(|spark| spark.args.iter().enumerate()),
            ))
            .chain(listed(&["spark", "conf"], self.spark.iter().flat_map(|spark| &spark.conf)))
    }

    fn command_field(&self) -> &'static [&'static str] {
        if self.wait.is_some() { &["wait", "run"] } else { &["run"] }
    }

    pub fn apply(&mut self, overrides: &Overrides) {
        if self.is_passive() || self.wait.as_ref().is_some_and(|wait| wait.run.is_none()) {
            return;
        }
        self.image = self.image.take().or(overrides.image.clone());
        if self.wait.is_some() {
            return;
        }
        self.cpu = overrides.cpu.or(self.cpu);
        self.memory = overrides.memory.or(self.memory);
        self.count = overrides.count.or(self.count);
        self.retries = overrides.retries.or(self.retries);
        self.timeout = overrides.timeout.or(self.timeout);
        self.resources.extend("gpu".parse().ok().zip(overrides.gpu.map(u64::from)));
        self.resources.retain(|_, count| *count > 0);
        if let Some(spark) = &mut self.spark {
            if overrides.runtime.is_some() {
                (spark.runtime, spark.version) = (overrides.runtime.clone(), None);
            }
            if overrides.cluster.is_some() {
                (spark.cluster, spark.master) = (overrides.cluster.clone(), None);
            }
            spark.version = overrides.spark_version.clone().or(spark.version.take());
        }
        self.gang = self.gang.take().or(overrides.gang.then(Gang::default));
    }

    /// Values out of range, which overrides can bring too.
    pub fn range_problems(&self) -> impl Iterator<Item = Problem> {
        let counted = |number: Option<u32>, least, most| {
            number
                .filter(|number| !(least..=most).contains(number))
                .map(|_| format!("give from {least} to {most}"))
        };
        let positive = |is_zero: bool| is_zero.then(|| "give more than zero, or leave it out".to_string());
        let hints = [
            ("count", counted(self.count, 1, limits::TASKS_IN_RUN)),
            ("retries", counted(self.retries, 0, limits::RETRIES)),
            (
                "gang",
                (self.gang_members() > limits::GANG.min(self.count()))
                    .then(|| format!("a gang needs no more than `count`, and at most {}", limits::GANG)),
            ),
            ("cpu", positive(self.cpu == Some(Cpu(0)))),
            ("memory", positive(self.memory == Some(Memory(0)))),
            (
                "retry_memory",
                (self.retry_memory.is_some() && self.memory.is_none())
                    .then(|| "it is the most that `memory` grows to, so give that too".into()),
            ),
            ("timeout", positive(self.timeout == Some(Period(0)))),
        ];
        let refuse = |(name, hint): (_, Option<_>)| {
            Some(Invalid::new(format!("`{name}` is out of range")).hint(hint?).at([name]))
        };
        hints.into_iter().filter_map(refuse).chain(self.conflict())
    }

    /// Two fields that cannot go together.
    fn conflict(&self) -> Option<Problem> {
        let (gang, speculate) = (("gang", self.gang.is_some()), ("speculate", self.speculate.is_some()));
        let (wait, each, locks) =
            (("wait", self.wait.is_some()), ("each", self.each.is_some()), ("locks", !self.locks.is_empty()));
        let pairs = [
            (each, ("count", self.count.is_some())),
            (each, gang),
            (locks, gang),
            (speculate, gang),
            (speculate, locks),
            (speculate, ("spark", self.spark.is_some())),
            (wait, gang),
            (wait, speculate),
            (wait, ("retries", self.retries.is_some())),
            (
                wait,
                ("image", self.image.is_some() && self.wait.as_ref().is_some_and(|wait| wait.run.is_none())),
            ),
            (("approve", self.approve.is_some()), ("retries", self.retries.is_some())),
        ];
        let ((one, _), (other, _)) =
            pairs.into_iter().find(|((_, has_one), (_, has_other))| *has_one && *has_other)?;
        Some(
            Invalid::new(format!("a task cannot have both `{one}` and `{other}`"))
                .hint("remove one of them")
                .at([other]),
        )
    }

    /// The fields that the scheduler goes by.
    pub(crate) fn read_demands(fields: &mut Fields) -> Self {
        Self {
            count: fields.number("count", 1..=limits::TASKS_IN_RUN),
            cpu: fields.optional("cpu"),
            memory: fields.optional("memory"),
            resources: read_named(fields)
                .into_iter()
                .map(|(name, Count(count))| (name, count))
                .filter(|(_, count)| *count > 0)
                .collect(),
            gang: fields.get("gang").and_then(|gang| read_gang(&gang)),
            placement: fields.optional("placement").map(Arc::new),
            timeout: fields.optional("timeout"),
            ..Self::default()
        }
    }

    pub(crate) fn read_from(fields: &mut Fields) -> Self {
        Self { ports: read_ports(fields), ..Self::read_body(fields) }
    }

    /// All but `ports`, which are another thing in a service.
    pub(crate) fn read_body(fields: &mut Fields) -> Self {
        let task = Self {
            run: fields.optional("run"),
            spark: fields.optional("spark").map(Box::new),
            wait: fields.optional("wait").map(Box::new),
            approve: fields.optional("approve").map(Box::new),
            workflow: fields.optional("workflow").map(Box::new),
            each: fields.optional("each").map(Box::new),
            locks: read_locks(fields),
            retry_on: fields.or_default("retry_on"),
            fail_on: fields.or_default("fail_on"),
            retry_memory: fields.optional("retry_memory"),
            speculate: fields.get("speculate").and_then(|field| read_speculation(&field)),
            env: read_env(fields),
            files: fields.or_default("files"),
            outputs: fields.or_default("outputs"),
            retries: fields.number("retries", 0..=limits::RETRIES),
            backoff: fields.optional("backoff"),
            grace: fields.optional("grace"),
            image: fields.get("image").and_then(|image| read_image(&image)),
            volumes: read_volumes(fields),
            values: fields.or_default("values"),
            sidecars: read_sidecars(fields),
            pod: fields.optional("pod").map(Box::new),
            on_lost: fields.optional("on_lost"),
            ..Self::read_demands(fields)
        };
        let kinds: Vec<_> = ["run", "spark", "wait", "approve", "workflow"]
            .into_iter()
            .filter(|kind| fields.has(kind))
            .collect();
        match kinds[..] {
            [one, other, ..] => fields.field.note(|| {
                Invalid::new(format!("a task has `{one}` or `{other}`, not both"))
                    .hint("make them two steps")
                    .at([other])
            }),
            [] if !fields.has("sql") && !fields.has("image") => fields.field.note(|| {
                Invalid::new("there is nothing to run")
                    .hint("add `run: COMMAND` or `spark: {main: FILE}`")
                    .at::<&str>([])
            }),
            [kind] if task.is_passive() => {
                for field in OF_PROCESSES.iter().filter(|field| fields.has(field)) {
                    let invalid =
                        Invalid::new(format!("this `{kind}` has no process, and so takes no `{field}`"));
                    fields.field.note(|| invalid.hint("remove it").at([field]));
                }
            }
            _ => {}
        }
        if !task.retry_on.is_empty() && task.retries.is_none() {
            let invalid = Invalid::new("`retry_on` only says which failures are retried");
            fields.field.note(|| invalid.hint("say how often with `retries`").at(["retry_on"]));
        }
        task.range_problems().chain(task.colliding_files()).for_each(|problem| fields.field.note(|| problem));
        task
    }

    fn colliding_files(&self) -> impl Iterator<Item = Problem> {
        let mut placed = HashMap::new();
        self.sources().into_iter().filter_map(move |(field, source)| {
            let earlier = placed.entry(source.destination()?.clone()).or_insert_with(|| source.clone());
            let plain = |source: &Source| std::path::PathBuf::from("./").join(source.as_str());
            (plain(earlier) != plain(&source)).then(|| {
                let message =
                    format!("`{earlier}` and `{source}` would have one name in the task's directory");
                Invalid::new(message).hint("rename one of them").at(field)
            })
        })
    }

    /// `outer` is what is known before it has an item.
    pub(crate) fn template_problems<'a>(&'a self, outer: Scope<'a>) -> impl Iterator<Item = Problem> {
        let scope = Scope { has_item: self.each.is_some(), ..outer };
        let in_script = self.command().and_then(Command::scripts).and_then(|(position, script)| {
            let field = self.command_field().iter().map(|part| part.to_string());
            Some(scope.check_script(script)?.at(field.chain(position.map(|at| at.to_string()))))
        });
        let items = self.each.iter().flat_map(|each| each.templates()).enumerate();
        let in_items =
            items.filter_map(move |(at, text)| Some(outer.check(text)?.at(["each", &at.to_string()])));
        let in_texts = self.templates().filter_map(move |(field, key, text)| {
            Some(scope.check(text)?.at(field.iter().chain([&key.as_str()])))
        });
        in_script.into_iter().chain(in_items).chain(in_texts)
    }
}

impl Command {
    /// As a program and its arguments, with nothing filled in.
    pub fn words(&self) -> Vec<String> {
        match self {
            Self::Script(script) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
            Self::Arguments(words) => words.clone(),
        }
    }

    /// Where the script of `[sh, -c, SCRIPT]` stands. It is shell text, however it is given.
    pub fn script_position(arguments: &[String]) -> Option<usize> {
        let is_shell = |word: &String| {
            matches!(word.rsplit('/').next(), Some("sh" | "bash" | "dash" | "zsh" | "ksh" | "ash"))
        };
        let is_option = |word: &str| word.starts_with(['-', '+']);
        let mut takes_script = false;
        let mut words = arguments.iter().enumerate().skip(arguments.iter().position(is_shell)? + 1);
        while let Some((position, word)) = words.next() {
            if !is_option(word) {
                return takes_script.then_some(position);
            }
            let is_short = !word.starts_with("--");
            takes_script |= is_short && word.contains('c');
            if is_short && word.ends_with(['o', 'O']) {
                words.next();
            }
        }
        None
    }

    fn scripts(&self) -> Option<(Option<usize>, &str)> {
        match self {
            Self::Script(script) => Some((None, script)),
            Self::Arguments(arguments) => {
                Self::script_position(arguments).map(|at| (Some(at), arguments[at].as_str()))
            }
        }
    }

    fn templates(&self) -> impl Iterator<Item = (usize, &String)> {
        let arguments = match self {
            Self::Script(_) => &[][..],
            Self::Arguments(arguments) => arguments,
        };
        let script = Self::script_position(arguments);
        arguments.iter().enumerate().filter(move |(position, _)| Some(*position) != script)
    }
}

impl Read for Command {
    fn read(field: &Field) -> Option<Self> {
        let command = if field.is_scalar() {
            Self::Script(String::read(field)?)
        } else {
            Self::Arguments(Vec::read(field)?)
        };
        let is_empty = match &command {
            Self::Script(script) => script.trim().is_empty(),
            Self::Arguments(arguments) => arguments.first().is_none_or(String::is_empty),
        };
        if is_empty {
            return field
                .refuse(Invalid::new("the command is empty").hint("give a script, or a list of arguments"));
        }
        Some(command)
    }
}

/// Accepts text that the system would pass to a process.
pub(crate) fn argument(text: &str) -> Result<String, Invalid> {
    if text.len() > limits::ARGUMENT_BYTES {
        let message = format!("this text is longer than {} KiB", limits::ARGUMENT_BYTES >> 10);
        return Err(Invalid::new(message).hint("put it in a file, and name that under `files`"));
    }
    if text.contains('\0') {
        return Err(
            Invalid::new("this text holds a NUL character").hint("no process can be given one; remove it")
        );
    }
    Ok(text.into())
}

pub(crate) fn read_env(fields: &mut Fields) -> IndexMap<String, EnvValue> {
    read_variables(fields, EnvValue::read)
}

pub(crate) fn read_variables<V>(
    fields: &mut Fields,
    read: impl Fn(&Field) -> Option<V>,
) -> IndexMap<String, V> {
    let name = |text: &str| {
        if text.is_empty() || text.contains(['=', '\0']) {
            let message = format!("{} is not a variable's name", quoted(text));
            return Err(Invalid::new(message).hint("write `NAME: value`"));
        }
        argument(text)
    };
    fields.get("env").and_then(|env| env.map(name, read)).unwrap_or_default()
}
