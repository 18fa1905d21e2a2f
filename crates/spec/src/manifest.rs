//! Files of manifests, and the way back from a problem to its place in the text.

use std::ops::Range;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::read::{self, Field, Read};
use crate::tree::{self, Node};
use crate::{
    Cluster, FullPath, Invalid, Job, Name, Pool, Problem, Queue, Routine, Runtime, Schedule, Service, Source,
    Task, Workflow, limits,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind")]
#[expect(clippy::large_enum_variant, reason = "most are jobs, which are the largest")]
pub enum Manifest {
    Queue(Queue),
    Pool(Pool),
    Runtime(Runtime),
    Cluster(Cluster),
    Job(Job),
    Workflow(Workflow),
    Service(Box<Service>),
}

impl Manifest {
    /// Reads one that came as JSON through the API, by the same rules as a file.
    pub fn from_json(json: &serde_json::Value) -> Result<Self, Vec<Problem>> {
        read::faultless(&Node::from_json(json))
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Queue(_) => "queue",
            Self::Pool(_) => "pool",
            Self::Runtime(_) => "runtime",
            Self::Cluster(_) => "cluster",
            Self::Job(_) => "job",
            Self::Workflow(_) => "workflow",
            Self::Service(_) => "service",
        }
    }

    pub fn as_queue(&self) -> Option<&Queue> {
        if let Self::Queue(queue) = self { Some(queue) } else { None }
    }

    pub fn as_service(&self) -> Option<&Service> {
        if let Self::Service(service) = self { Some(service) } else { None }
    }

    /// `QUEUE/NAME` for a job, workflow or service, and otherwise its name.
    pub fn full_name(&self) -> String {
        match self {
            Self::Queue(queue) => queue.name.to_string(),
            Self::Pool(Pool { name, .. })
            | Self::Runtime(Runtime { name, .. })
            | Self::Cluster(Cluster { name, .. }) => name.to_string(),
            Self::Job(_) | Self::Workflow(_) | Self::Service(_) => {
                self.path().map(|path| path.to_string()).unwrap_or_default()
            }
        }
    }

    /// Those that define again what an earlier one of them does.
    pub fn duplicates<'a>(manifests: impl Iterator<Item = &'a Self>) -> impl Iterator<Item = Problem> {
        let mut seen = std::collections::HashSet::new();
        let again = manifests.enumerate().filter(move |(_, one)| {
            !seen.insert((one.path().is_none().then(|| one.kind()), one.full_name()))
        });
        again.map(|(number, one)| {
            let invalid = Invalid::new(format!("`{}` is defined twice", one.full_name()));
            invalid.hint("rename one, or keep only one").at(["name"]).in_document(number)
        })
    }

    /// The full path of a job, workflow or service.
    pub fn path(&self) -> Option<FullPath> {
        match self {
            Self::Service(service) => Some(service.path()),
            Self::Queue(_) | Self::Pool(_) | Self::Runtime(_) | Self::Cluster(_) => None,
            Self::Job(Job { name, queue, .. }) | Self::Workflow(Workflow { name, queue, .. }) => {
                Some(FullPath { queue: queue.clone(), name: name.clone() })
            }
        }
    }

    pub fn routine(&self) -> Option<&Routine> {
        match self {
            Self::Queue(_) | Self::Pool(_) | Self::Runtime(_) | Self::Cluster(_) | Self::Service(_) => None,
            Self::Job(Job { routine, .. }) | Self::Workflow(Workflow { routine, .. }) => Some(routine),
        }
    }

    pub fn schedule(&self) -> Option<&Schedule> {
        self.routine()?.schedule.as_deref()
    }

    /// What a run of it does.
    pub fn to_workflow(&self) -> Option<Workflow> {
        match self {
            Self::Queue(_) | Self::Pool(_) | Self::Runtime(_) | Self::Cluster(_) => None,
            Self::Job(job) => Some(job.clone().into()),
            Self::Workflow(workflow) => Some(workflow.clone()),
            Self::Service(service) => Some(service.to_workflow()),
        }
    }

    /// The field under which a step is written.
    pub fn step_field(&self, step: &Name) -> Vec<String> {
        if matches!(self, Self::Workflow(_)) { vec!["steps".into(), step.to_string()] } else { Vec::new() }
    }

    /// Everything that is uploaded for it, each with the field that names it.
    pub fn sources(&self) -> Vec<(Vec<String>, Source)> {
        if let Self::Runtime(runtime) = self {
            let jars = runtime.jars.iter().enumerate();
            return jars.map(|(at, jar)| (vec!["jars".into(), at.to_string()], jar.clone())).collect();
        }
        let of_task = |(step, task): (Vec<String>, &Task)| {
            task.sources().into_iter().map(move |(field, source)| ([step.clone(), field].concat(), source))
        };
        self.tasks().into_iter().flat_map(of_task).collect()
    }

    /// In the order of `tasks`.
    pub fn tasks_mut(&mut self) -> Vec<&mut Task> {
        match self {
            Self::Queue(_) | Self::Pool(_) | Self::Runtime(_) | Self::Cluster(_) => Vec::new(),
            Self::Job(job) => vec![&mut job.task],
            Self::Service(service) => vec![&mut service.task],
            Self::Workflow(workflow) => workflow.steps.values_mut().map(|step| &mut step.task).collect(),
        }
    }

    /// Its tasks, each with the field under which it is written.
    pub fn tasks(&self) -> Vec<(Vec<String>, &Task)> {
        match self {
            Self::Queue(_) | Self::Pool(_) | Self::Runtime(_) | Self::Cluster(_) => Vec::new(),
            Self::Job(job) => vec![(Vec::new(), &job.task)],
            Self::Service(service) => vec![(Vec::new(), &service.task)],
            Self::Workflow(workflow) => {
                workflow.steps.iter().map(|(name, step)| (self.step_field(name), &step.task)).collect()
            }
        }
    }
}

impl Read for Manifest {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        fields.require("kind", "Job");
        let kind = fields.get("kind")?;
        let readers: [(_, fn(_) -> _); 7] = [
            ("Service", |fields| Service::read_from(fields).map(|service| Self::Service(service.into()))),
            ("Runtime", |fields| Runtime::read_from(fields).map(Self::Runtime)),
            ("Cluster", |fields| Cluster::read_from(fields).map(Self::Cluster)),
            ("Pool", |fields| Pool::read_from(fields).map(Self::Pool)),
            ("Queue", |fields| Queue::read_from(fields).map(Self::Queue)),
            ("Job", |fields| Job::read_from(fields).map(Self::Job)),
            ("Workflow", |fields| Workflow::read_from(fields).map(Self::Workflow)),
        ];
        kind.choice("kind", &readers)?(fields)
    }
}

/// A file as it was read.
pub struct ManifestFile<T = Manifest> {
    pub text: String,
    /// What could be understood of each document, by its number. Act on it only if there are no problems.
    pub manifests: Vec<(usize, T)>,
    pub problems: Vec<Problem>,
    documents: Vec<Rc<Node>>,
}

impl ManifestFile {
    pub fn parse(bytes: &[u8]) -> Self {
        let mut file = Self::read(bytes, read::document);
        if file.documents.is_empty() && file.problems.is_empty() {
            let empty = Invalid::new("the file holds no manifest").hint("start one with `kind: Job`");
            file.problems.push(empty.at::<&str>([]));
        }
        file
    }

    /// Whether it looks meant as manifests, though it may not even be YAML.
    pub fn has_kind(&self) -> bool {
        let is_kind = |line: &str| line.trim_start_matches(['{', ' ']).starts_with("kind:");
        !self.manifests.is_empty() || self.text.lines().any(is_kind) && !self.text.contains("apiVersion")
    }
}

impl<T> ManifestFile<T> {
    pub(crate) fn read(bytes: &[u8], read: fn(&Node) -> (Option<T>, Vec<Problem>)) -> Self {
        let mut file = Self { text: String::new(), manifests: vec![], problems: vec![], documents: vec![] };
        if bytes.len() > limits::FILE_BYTES {
            let message = format!("the file is larger than {} MiB", limits::FILE_BYTES >> 20);
            file.problems
                .push(Invalid::new(message).hint("split it, and keep data in `files`").at::<&str>([]));
            return file;
        }
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        file.text = text.into();
        if is_malformed {
            let at = file.text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
            let problem =
                Invalid::new("this is not UTF-8 text").hint("save the file as UTF-8").at::<&str>([]);
            file.problems.push(Problem { bytes: Some(at..at), ..problem });
            return file;
        }
        (file.documents, file.problems) = tree::parse(&file.text);
        for (number, node) in file.documents.iter().enumerate() {
            if file.problems.len() >= limits::PROBLEMS {
                break;
            }
            let (manifest, problems) = read(node);
            file.manifests.extend(manifest.map(|manifest| (number, manifest)));
            file.problems.extend(problems.into_iter().map(|problem| problem.in_document(number)));
        }
        // Text that was copied from a web page looks right, and fails in ways that do not point to the cause.
        if let Some(at) = file.text.find('\u{a0}').filter(|_| !file.problems.is_empty()) {
            let problem = Invalid::new("this is a no-break space, which YAML does not take for a space");
            file.problems.push(Problem {
                bytes: Some(at..at + 2),
                ..problem.hint("replace each with a plain one").at::<&str>([])
            });
        }
        file
    }

    /// The bytes of `text` that a problem is about.
    pub fn locate(&self, problem: &Problem) -> Range<usize> {
        let in_field = || Some(self.documents.get(problem.document)?.locate(&problem.field, problem.in_key));
        problem.bytes.clone().or_else(in_field).unwrap_or_default()
    }

    /// The line and column of a problem, from 1.
    pub fn position(&self, problem: &Problem) -> (usize, usize) {
        let before = &self.text[..self.text.floor_char_boundary(self.locate(problem).start)];
        let line = before.rsplit('\n').next().unwrap_or_default();
        (before.matches('\n').count() + 1, line.chars().count() + 1)
    }
}
