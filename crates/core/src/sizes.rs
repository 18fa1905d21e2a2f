//! What a task holds, and whether it ever could.

use std::sync::Arc;

use neap_model::{Plan, SparkPlan, StoredRuntime};
use neap_spark::{Application, Context};
use neap_spec::{
    Cluster, Cpu, Invalid, Manifest, Memory, Problem, Queue, Resources, Spark, Task, TaskSize, limits,
};

use crate::spark::{BOUNDLESS, outside_node};

/// Charged for each CPU of a task that states no memory, in a queue that has no default.
const MEMORY_PER_CPU: Memory = Memory::mib(256);

/// The size of the cluster.
#[derive(Clone, Debug, Default)]
pub struct Room {
    /// The most that any node has of each resource.
    pub largest: Resources,
    pub total: Resources,
}

/// What a task's size depends on, beside itself.
#[derive(Clone, Copy)]
pub(crate) struct Sizing<'a> {
    ceiling: &'a Resources,
    default: TaskSize,
    spark: Option<&'a SparkPlan>,
}

impl<'a> Sizing<'a> {
    pub fn of(plan: &'a Plan) -> Self {
        Self { ceiling: &plan.ceiling, default: plan.default_task, spark: plan.spark.as_deref() }
    }

    pub fn runtime(self, spark: &Spark) -> Option<&'a Arc<StoredRuntime>> {
        self.spark?.runtimes.get(spark.runtime.as_ref()?)
    }

    pub fn cluster(self, spark: &Spark) -> Option<&'a Cluster> {
        self.spark?.clusters.get(spark.cluster.as_ref()?)
    }

    pub fn application(self, task: &Task, spark: &Spark) -> Result<Application, Problem> {
        let (runtime, cluster) = (self.runtime(spark).map(|runtime| &runtime.spec), self.cluster(spark));
        let quota = self.spark.map(|spark| spark.quota).unwrap_or_default();
        Application::of(task, spark, Context { runtime, cluster, ceiling: self.ceiling, quota })
    }
}

/// What a task holds on its node, and what in an outside cluster.
pub(crate) fn size(task: &Task, sizing: Sizing) -> Result<(Resources, Option<Resources>), Problem> {
    if let Some(spark) = &task.spark {
        return sizing.application(task, spark).map(|application| (application.here, application.outside));
    }
    let Sizing { ceiling, default, .. } = sizing;
    let cpu = task.cpu.or(default.cpu).unwrap_or(Cpu::cores(1));
    let usual = Memory((MEMORY_PER_CPU.0 / 1024).saturating_mul(cpu.0) / 1000 * 1024)
        .min(ceiling.memory)
        .max(Memory(1));
    Ok((
        Resources {
            cpu,
            memory: task.memory.or(default.memory).unwrap_or(usual),
            named: task.resources.clone(),
        },
        None,
    ))
}

/// What each task of a planned step is charged.
pub fn task_size(task: &Task, plan: &Plan) -> Resources {
    let (mut here, outside) = size(task, Sizing::of(plan)).unwrap_or_default();
    here += &outside.unwrap_or_default();
    here
}

pub(crate) fn default_task(lineage: &[&Queue]) -> TaskSize {
    let (cpu, memory) = (
        lineage.iter().find_map(|queue| queue.default_task.cpu),
        lineage.iter().find_map(|queue| queue.default_task.memory),
    );
    TaskSize { cpu, memory }
}

/// A limit on a queue's tasks: its queue, its field, and what it comes to.
type Bound<'a> = (&'a Queue, &'static str, Resources);

/// `lineage` is a queue and then each above it. Percentages are of `total`, and what nobody limits is `unstated`.
fn bounds<'a>(lineage: &[&'a Queue], total: &Resources, unstated: &Resources) -> Vec<Bound<'a>> {
    let (mut bounds, mut max) = (Vec::new(), total.clone());
    for queue in lineage.iter().rev() {
        bounds.push((*queue, "max", queue.max.cap(unstated, &max)));
        max = queue.max.cap(&max, &max);
        bounds.push((*queue, "max_task", queue.max_task.cap(unstated, &max)));
    }
    let per_user = lineage.iter().find(|queue| !queue.per_user.is_empty());
    bounds.extend(per_user.map(|queue| (*queue, "per_user", queue.per_user.cap(unstated, &max))));
    bounds
}

fn narrow(ceiling: Resources, (.., most): Bound) -> Resources {
    Resources { cpu: ceiling.cpu.min(most.cpu), memory: ceiling.memory.min(most.memory), ..ceiling }
}

fn boundless(room: &Room) -> Resources {
    Resources { named: room.total.named.clone(), ..BOUNDLESS }
}

/// The most that one task can get with what is in an outside cluster.
pub(crate) fn quota(lineage: &[&Queue], room: &Room) -> TaskSize {
    let Resources { cpu, memory, .. } =
        bounds(lineage, &room.total, &boundless(room)).into_iter().fold(BOUNDLESS, narrow);
    TaskSize {
        cpu: (cpu < BOUNDLESS.cpu).then_some(cpu),
        memory: (memory < BOUNDLESS.memory).then_some(memory),
    }
}

/// The most that one task can get.
pub(crate) fn ceiling(lineage: &[&Queue], room: &Room) -> Resources {
    bounds(lineage, &room.total, &room.total).into_iter().fold(room.largest.clone(), narrow)
}

fn beyond_a_queue<'a>(
    asked: &Resources,
    what: &str,
    mut bounds: impl Iterator<Item = &'a Bound<'a>>,
) -> Option<Problem> {
    bounds.find_map(|(queue, limit, most)| {
        let (field, asked, most) = asked.excess(most)?;
        let message =
            format!("the queue `{}` could never admit {what}{asked}: its {limit} is {most}", queue.name);
        Some(Invalid::new(message).hint(format!("lower `{field}`, or choose another queue")).at([field]))
    })
}

/// The tasks and gangs of a manifest that the nodes, or one of the queues, could never hold.
/// With no `room`, the cluster is taken to be large enough for anything.
pub fn size_problems(
    manifest: &Manifest,
    lineage: &[&Queue],
    room: Option<&Room>,
    spark: Option<&SparkPlan>,
) -> Vec<Problem> {
    let tasks = manifest.tasks();
    let room = room.cloned().unwrap_or_else(|| {
        let named =
            tasks.iter().flat_map(|(_, task)| task.resources.keys()).map(|name| (name.clone(), 1 << 50));
        let boundless = Resources { cpu: Cpu(1 << 60), memory: Memory(1 << 60), named: named.collect() };
        Room { largest: boundless.clone(), total: boundless }
    });
    let (bounds, ceiling) = (bounds(lineage, &room.total, &boundless(&room)), ceiling(lineage, &room));
    let sizing = Sizing { ceiling: &ceiling, default: default_task(lineage), spark };
    let of_task = |task: &Task| {
        let cluster = task.spark.as_ref().map(|spark| (spark.cluster.is_some(), sizing.cluster(spark)));
        let (mut asked, outside) = match (size(task, sizing), cluster) {
            // Only a server knows its clusters.
            (_, Some((true, None))) => return None,
            (Ok(size), _) => size,
            (Err(problem), _) => return Some(problem),
        };
        let beyond_cluster = cluster.and_then(|(_, cluster)| {
            let (_, asked, most) = outside.as_ref()?.excess(&outside_node(cluster).size)?;
            let message = format!("the cluster could never hold {asked}: its `max` is {most}");
            Some(Invalid::new(message).hint("ask for fewer or smaller executors").at(["spark"]))
        });
        let beyond_nodes = asked.excess(&room.largest).map(|(field, asked, most)| {
            let is_unknown = task
                .resources
                .keys()
                .any(|name| name.as_str() == field && !room.largest.named.contains_key(name));
            let hint = if is_unknown {
                format!("declare `{field}` in the server's settings")
            } else if task.spark.is_some() && task.memory.is_none() && field == "memory" {
                "give the driver less memory".into()
            } else {
                format!("lower `{field}`")
            };
            Invalid::new(format!("no node could ever hold {asked}: the largest has {most}"))
                .hint(hint)
                .at([field])
        });
        asked += &outside.unwrap_or_default();
        beyond_nodes.or(beyond_cluster).or_else(|| beyond_a_queue(&asked, "", bounds.iter()))
    };
    let mut problems: Vec<_> = tasks
        .iter()
        .filter_map(|(field, task)| Some(of_task(task)?.under(field)))
        .take(limits::PROBLEMS)
        .collect();

    let of_gang = |gang: Vec<usize>| {
        let mut asked = Resources::default();
        for (_, task) in gang.iter().map(|step| &tasks[*step]) {
            asked += &size(task, sizing).ok()?.0.times(task.gang_members());
        }
        let beyond_nodes = asked.excess(&room.total).map(|(_, asked, most)| {
            let invalid =
                Invalid::new(format!("the gang needs {asked} at once, and the nodes have {most} together"));
            invalid.hint("lower `count`, or set a lower minimum with `gang: {min: N}`").at(["gang"])
        });
        let together = bounds.iter().filter(|(_, limit, _)| *limit != "max_task");
        Some(
            beyond_nodes.or_else(|| beyond_a_queue(&asked, "a gang of ", together))?.under(&tasks[gang[0]].0),
        )
    };
    if problems.is_empty() && tasks.iter().any(|(_, task)| task.gang.is_some()) {
        let gangs = manifest.to_workflow().map(|workflow| workflow.gangs()).unwrap_or_default();
        problems.extend(gangs.into_iter().filter_map(of_gang).take(limits::PROBLEMS));
    }
    problems
}
