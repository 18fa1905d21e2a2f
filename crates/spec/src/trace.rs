//! Traces for the simulator: nodes, queues, pools, and work that arrives and takes a known time.

use indexmap::IndexMap;

use crate::read::{self, Field, Fields, Read};
use crate::tree::Node as Tree;
use crate::{
    Command, Cpu, Graph, Invalid, ManifestFile, Memory, Name, NodeTraits, Period, Pool, Problem, Queue, Step,
    Task, Time, Workflow, limits, workflow,
};

#[derive(Clone, Debug, PartialEq)]
pub enum TraceEntry {
    Nodes(Nodes),
    Queue(Box<Queue>),
    Pool(Pool),
    Arrival(Box<Arrival>),
}

/// Some nodes that are alike.
#[derive(Clone, Debug, PartialEq)]
pub struct Nodes {
    pub name: Name,
    pub count: u32,
    pub cpu: Cpu,
    pub memory: Memory,
    pub traits: NodeTraits,
}

/// A run that is submitted once or at intervals.
#[derive(Clone, Debug, PartialEq)]
pub struct Arrival {
    pub at: Time,
    /// Each interval with how often it repeats, the innermost first.
    pub repeats: Vec<(Period, u32)>,
    pub user: Name,
    pub workflow: Workflow,
    /// For each step, how long its tasks take, by index and round again.
    pub takes: Vec<Vec<Period>>,
}

impl Arrival {
    pub fn times(&self) -> Vec<Time> {
        let repeat = |times: Vec<Time>, (every, count): &(Period, u32)| {
            (0..u64::from(*count))
                .flat_map(|turn| times.iter().map(move |time| *time + Period(every.0.saturating_mul(turn))))
                .collect()
        };
        self.repeats.iter().fold(vec![self.at], repeat)
    }
}

impl TraceEntry {
    pub fn parse(bytes: &[u8]) -> ManifestFile<Self> {
        ManifestFile::read(bytes, read::document)
    }

    pub fn from_json(json: &serde_json::Value) -> Result<Self, Vec<Problem>> {
        read::faultless(&Tree::from_json(json))
    }
}

impl Read for TraceEntry {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        fields.require("kind", "Arrival");
        let readers: [(_, fn(_) -> _); 4] = [
            ("Nodes", |fields| read_nodes(fields).map(Self::Nodes)),
            ("Queue", |fields| Queue::read_from(fields).map(|queue| Self::Queue(queue.into()))),
            ("Pool", |fields| Pool::read_from(fields).map(Self::Pool)),
            ("Arrival", |fields| read_arrival(fields).map(|arrival| Self::Arrival(arrival.into()))),
        ];
        fields.get("kind")?.choice("kind", &readers)?(fields)
    }
}

fn read_nodes(mut fields: Fields) -> Option<Nodes> {
    let (name, count) = (fields.required("name", "fixed"), fields.number("count", 0..=100_000).unwrap_or(1));
    let (cpu, memory, traits) =
        (fields.required("cpu", "16"), fields.required("memory", "64Gi"), NodeTraits::read_from(&mut fields));
    fields.finish(&[]);
    Some(Nodes { name: name?, count, cpu: cpu?, memory: memory?, traits })
}

fn read_step(fields: &mut Fields) -> (Step, Vec<Period>) {
    let takes: Vec<_> = fields.required("takes", "5m").unwrap_or_default();
    let task = Task { run: Some(Command::Script(String::new())), ..Task::read_demands(fields) };
    task.range_problems().for_each(|problem| fields.field.note(|| problem));
    (Step { task, ..Step::default() }, if takes.is_empty() { vec![Period(0)] } else { takes })
}

struct Repeat(Period, u32);

impl Read for Repeat {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        fields.require("times", "24");
        let (every, times) = (fields.required("every", "1h"), fields.number("times", 1..=limits::ARRIVALS));
        fields.finish(&[]);
        Some(Self(every?, times?))
    }
}

fn read_arrival(mut fields: Fields) -> Option<Arrival> {
    let field = fields.field;
    let (name, at): (Option<Name>, _) =
        (fields.required("name", "nightly"), fields.required("at", "2027-01-04T22:00:00Z"));
    let repeats: Vec<_> = fields
        .or_default::<Vec<Repeat>>("repeat")
        .into_iter()
        .map(|Repeat(every, times)| (every, times))
        .collect();
    let (queue, priority, user) =
        (fields.or_default("queue"), workflow::read_priority(&mut fields), fields.optional("user"));
    let read_one_of_several = |field: &Field| {
        let mut fields = field.fields()?;
        let (after, (step, takes)) = (fields.or_default("after"), read_step(&mut fields));
        fields.finish(&[]);
        Some((Step { after, ..step }, takes))
    };
    let steps = match fields.get("steps") {
        Some(steps) => steps.map(str::parse, read_one_of_several),
        None => Some(read_step(&mut fields)).zip(name.clone()).map(|(step, name)| [(name, step)].into()),
    };
    fields.finish(&[]);
    if repeats.iter().fold(1u32, |total, (_, times)| total.saturating_mul(*times)) > limits::ARRIVALS {
        return field.refuse(
            Invalid::new(format!("it arrives more than {} times", limits::ARRIVALS)).hint("repeat it less"),
        );
    }
    let (steps, takes): (IndexMap<_, _>, _) =
        steps?.into_iter().map(|(name, (step, takes))| ((name, step), takes)).unzip();
    if steps.is_empty() {
        return field.refuse(Invalid::new("it has no step").hint("add one, or leave `steps` out"));
    }
    let workflow = Workflow {
        routine: Default::default(),
        name: name?,
        queue,
        priority,
        params: IndexMap::new(),
        env: IndexMap::new(),
        timeout: None,
        steps,
    };
    Graph::problems(&workflow)
        .chain(workflow.range_problem())
        .take(limits::PROBLEMS)
        .for_each(|problem| field.note(|| problem));
    Some(Arrival { at: at?, repeats, user: user.unwrap_or_else(Name::owner), workflow, takes })
}
