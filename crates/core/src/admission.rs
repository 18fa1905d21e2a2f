//! From a submission to a plan: sizes, parameters, and refusing what could never run.

use std::sync::Arc;

use indexmap::IndexMap;
use neap_model::{Identity, Plan, Run};
use neap_spark::LocalSize;
use neap_spec::{
    Caller, Cpu, Invalid, Manifest, Memory, Name, Overrides, Problem, Queue, QueuePath, Resources, RunId,
    State, Task, Time, Uploads, limits,
};

use crate::catalog::QueueDraft;
use crate::run::LiveRun;
use crate::{Core, Refusal, launch};

/// Charged for each CPU of a task that states no memory.
const MEMORY_PER_CPU: Memory = Memory::mib(256);

#[derive(Clone, Debug)]
pub enum Target {
    Applied(String),
    Given(Box<Manifest>, Uploads),
}

#[derive(Clone, Debug)]
pub struct Submission {
    pub target: Target,
    pub user: Name,
    /// Settled by `authorize_run`.
    pub identity: Identity,
    /// Applied along with it.
    pub queues: Vec<Queue>,
    pub queue: Option<QueuePath>,
    pub params: IndexMap<String, String>,
    pub overrides: Overrides,
    pub caller: Caller,
    pub key: Option<String>,
}

/// What a task holds, and how Spark uses that.
pub(crate) fn size(task: &Task, ceiling: Resources) -> Result<(Resources, Option<LocalSize>), Problem> {
    if let Some(spark) = &task.spark {
        return LocalSize::of(task, spark, ceiling).map(|size| (size.resources, Some(size)));
    }
    let cpu = task.cpu.unwrap_or(Cpu::cores(1));
    let usual = Memory((MEMORY_PER_CPU.0 / 1024).saturating_mul(cpu.0) / 1000 * 1024).min(ceiling.memory);
    Ok((Resources { cpu, memory: task.memory.unwrap_or(usual.max(Memory(1))) }, None))
}

/// What each task of a planned step holds.
pub fn task_size(task: &Task, plan: &Plan) -> Resources {
    size(task, plan.ceiling).map(|(resources, _)| resources).unwrap_or_default()
}

fn ceiling(lineage: &[&Queue], node: Resources) -> Resources {
    lineage.iter().fold(node, |ceiling, queue| queue.max.cap(ceiling))
}

/// The tasks of a manifest that the largest `node`, or one of the queues, could never hold.
pub fn size_problems(manifest: &Manifest, lineage: &[&Queue], node: Resources) -> Vec<Problem> {
    let problem = |task: &Task| {
        let asked = match size(task, ceiling(lineage, node)) {
            Ok((asked, _)) => asked,
            Err(problem) => return Some(problem),
        };
        let shortfall = |most: Resources| match () {
            _ if asked.cpu > most.cpu => Some(("cpu", format!("{} CPU", asked.cpu), most.cpu.to_string())),
            _ if asked.memory > most.memory => {
                Some(("memory", asked.memory.rounded(), most.memory.rounded()))
            }
            _ => None,
        };
        if let Some((field, asked, most)) = shortfall(node) {
            let message = format!("no node could ever hold {asked}: the largest has {most}");
            return Some(Invalid::new(message).hint(format!("lower `{field}`")).at([field]));
        }
        lineage.iter().find_map(|queue| {
            let (field, asked, most) = shortfall(queue.max.cap(node))?;
            let message = format!("the queue `{}` could never admit {asked}: its max is {most}", queue.name);
            Some(Invalid::new(message).hint(format!("lower `{field}`, or choose another queue")).at([field]))
        })
    };
    let tasks = manifest.tasks().into_iter();
    tasks.filter_map(|(field, task)| Some(problem(task)?.under(&field))).take(limits::PROBLEMS).collect()
}

/// Checks a job or workflow against the server's state, and gives the most that one of its tasks can get.
pub(crate) fn check(
    manifest: &Manifest,
    uploads: &Uploads,
    queues: &QueueDraft,
    node: Resources,
) -> Result<Resources, Vec<Problem>> {
    let queue = manifest.path().map(|path| path.queue).unwrap_or_default();
    let (lineage, mut problems) = queues
        .lineage(&queue)
        .map_or_else(|problem| (Vec::new(), vec![problem]), |lineage| (lineage, Vec::new()));
    problems.extend(size_problems(manifest, &lineage, node));
    for (step, task) in manifest.tasks() {
        let missing = task.sources().into_iter().filter(|(_, source)| !uploads.contains_key(source));
        let missing = missing.map(|(field, source)| {
            let hint = "upload it to /api/v1/blobs, and list it under `files` beside the manifest";
            Invalid::new(format!("`{source}` was not uploaded")).hint(hint).at(field)
        });
        problems.extend(task.range_problems().chain(missing).map(|problem| problem.under(&step)));
    }
    problems.truncate(limits::PROBLEMS);
    if problems.is_empty() { Ok(ceiling(&lineage, node)) } else { Err(problems) }
}

impl Core {
    pub(crate) fn largest_node(&self) -> Resources {
        self.nodes.values().map(|node| node.size).max().unwrap_or_default()
    }

    /// The run that `submit` would make, with nothing changed.
    pub fn preview(&self, submission: &Submission, now: Time) -> Result<(Run, Plan), Refusal> {
        let (mut manifest, uploads) = match &submission.target {
            Target::Given(manifest, uploads) => ((**manifest).clone(), uploads.clone()),
            Target::Applied(name) => self
                .catalog
                .find(name)
                .map(|definition| (definition.manifest.clone(), definition.uploads.clone()))?,
        };
        let refuse = |problem| Refusal::Invalid(vec![problem]);
        let (queue, tasks): (_, Vec<_>) = match &mut manifest {
            Manifest::Job(job) => (&mut job.queue, vec![&mut job.task]),
            Manifest::Workflow(workflow) => {
                (&mut workflow.queue, workflow.steps.values_mut().map(|step| &mut step.task).collect())
            }
            Manifest::Queue(_) => {
                return Err(refuse(
                    Invalid::new("a queue cannot be run").hint("apply it instead").at(["kind"]),
                ));
            }
        };
        submission.queue.iter().for_each(|other| *queue = other.clone());
        tasks.into_iter().for_each(|task| task.apply(&submission.overrides));

        let queues = QueueDraft::new(&self.catalog, &submission.queues);
        let ceiling = check(&manifest, &uploads, &queues, self.largest_node());
        let workflow = manifest.to_workflow().expect("queues were refused above");
        let (ceiling, params) = match (ceiling, workflow.bind(&submission.params)) {
            (Ok(ceiling), Ok(params)) => (ceiling, params),
            (ceiling, params) => {
                return Err(Refusal::Invalid(
                    [ceiling.err(), params.err()].into_iter().flatten().flatten().collect(),
                ));
            }
        };
        workflow.range_problem().map_or(Ok(()), |problem| Err(refuse(problem)))?;

        let run = Run {
            id: RunId(self.last_run + 1),
            name: workflow.name.clone(),
            queue: workflow.queue.clone(),
            user: submission.user.clone(),
            state: State::Waiting,
            created_at: now,
            started_at: None,
            ended_at: None,
            stop: None,
            key: submission.key.clone(),
        };
        let (caller, identity) = (submission.caller.clone(), submission.identity.clone());
        let plan = Plan { workflow, params, uploads, caller, identity, ceiling };
        match launch::oversized_step(&run, &plan) {
            Some((step, invalid)) => Err(refuse(invalid.at(manifest.step_field(step)))),
            None => Ok((run, plan)),
        }
    }

    pub fn submit(&mut self, submission: &Submission, now: Time) -> Result<RunId, Refusal> {
        let (record, plan) = self.preview(submission, now)?;
        self.store_queues(QueueDraft::new(&self.catalog, &submission.queues).changed);
        let (id, plan) = (record.id, Arc::new(plan));
        self.last_run = id.0;
        self.outside.effects.changes.plans.insert(id, plan.clone());
        self.runs.entry(id).or_insert(LiveRun::new(record, plan)).begin(&mut self.outside);
        Ok(id)
    }
}
