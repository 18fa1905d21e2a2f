//! What a task holds, and whether it ever could.

use std::collections::BTreeSet;
use std::sync::Arc;

use neap_model::{PODS, Plan, SparkPlan, StoredRuntime};
use neap_spark::pods::Crew;
use neap_spark::{Application, Context};
use neap_spec::{
    Cluster, Cpu, Invalid, Kubernetes, Manifest, Memory, Name, Problem, Queue, Resources, Spark, Task,
    TaskSize, limits,
};

use crate::spark::{BOUNDLESS, outside_node};

/// Charged for each CPU of a task that states no memory, in a queue that has no default.
const MEMORY_PER_CPU: Memory = Memory::mib(256);

/// What a node that has yet to come is taken to have at least.
const USUAL_NODE: Resources = Resources::new(Cpu::cores(4), Memory::mib(8192));

/// The size of the cluster.
#[derive(Clone, Debug, Default)]
pub struct Room {
    /// The most that any node has of each resource.
    pub largest: Resources,
    pub total: Resources,
    /// If tasks are pods.
    pub kubernetes: Option<Arc<Kubernetes>>,
    pub elastic_pools: BTreeSet<Name>,
}

impl Room {
    /// Whether nodes may yet come, of sizes that nobody can tell.
    fn may_grow(&self, lineage: &[&Queue]) -> bool {
        let pools = lineage.iter().map(|queue| &queue.pools).find(|pools| !pools.is_empty());
        let is_elastic = pools.into_iter().flatten().any(|pool| self.elastic_pools.contains(pool));
        self.kubernetes.is_some() && (is_elastic || self.total.cpu == Cpu(0))
    }
}

/// What a task holds.
#[derive(Default)]
pub(crate) struct Size {
    pub here: Resources,
    /// In an outside cluster.
    pub outside: Option<Resources>,
    pub crew: Option<Crew>,
}

impl Size {
    /// The least with which it can run.
    fn least(&self) -> Resources {
        let mut least = self.here.clone();
        self.outside.iter().for_each(|outside| least += outside);
        self.crew.iter().for_each(|crew| least += &crew.each.times(crew.least));
        least
    }
}

/// What a task's size depends on, beside itself.
#[derive(Clone, Copy)]
pub(crate) struct Sizing<'a> {
    ceiling: &'a Resources,
    default: TaskSize,
    spark: Option<&'a SparkPlan>,
    is_pod: bool,
}

impl<'a> Sizing<'a> {
    pub fn of(plan: &'a Plan) -> Self {
        Self {
            ceiling: &plan.ceiling,
            default: plan.default_task,
            spark: plan.spark.as_deref(),
            is_pod: plan.runs_in_pods,
        }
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
        Application::of(
            task,
            spark,
            Context { runtime, cluster, ceiling: self.ceiling, quota, is_pod: self.is_pod },
        )
    }
}

pub(crate) fn size(task: &Task, sizing: Sizing) -> Result<Size, Problem> {
    let mut size = match &task.spark {
        _ if task.is_passive() => return Ok(Size::default()),
        Some(spark) => sizing
            .application(task, spark)
            .map(|Application { here, outside, crew, .. }| Size { here, outside, crew })?,
        None => Size { here: size_of_command(task, sizing), ..Size::default() },
    };
    for pod in [&mut size.here].into_iter().chain(size.crew.as_mut().map(|crew| &mut crew.each)) {
        task.sidecars.values().for_each(|sidecar| *pod += &sidecar.size());
        pod.named.extend(sizing.is_pod.then(|| (Name::like(PODS), 1)));
    }
    Ok(size)
}

fn size_of_command(task: &Task, sizing: Sizing) -> Resources {
    let Sizing { ceiling, default, .. } = sizing;
    let cpu = task.cpu.or(default.cpu).unwrap_or(Cpu::cores(1));
    let usual = Memory((MEMORY_PER_CPU.0 / 1024).saturating_mul(cpu.0) / 1000 * 1024)
        .min(ceiling.memory)
        .max(Memory(1));
    Resources { cpu, memory: task.memory.or(default.memory).unwrap_or(usual), named: task.resources.clone() }
}

/// What each task of a planned step is charged.
pub fn task_size(task: &Task, plan: &Plan) -> Resources {
    size(task, Sizing::of(plan)).unwrap_or_default().least()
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
    let (mut largest, mut total) = (room.largest.clone(), room.total.clone());
    if room.may_grow(lineage) {
        [&mut largest, &mut total].into_iter().for_each(|size| size.widen(&USUAL_NODE));
    }
    bounds(lineage, &total, &total).into_iter().fold(largest, narrow)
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
    let is_pod = room.is_some_and(|room| room.kubernetes.is_some());
    let room = room.filter(|room| !room.may_grow(lineage)).cloned().unwrap_or_else(|| {
        let named = tasks
            .iter()
            .flat_map(|(_, task)| task.resources.keys().cloned())
            .chain([PODS, "gpu"].map(Name::like));
        let boundless = Resources {
            cpu: Cpu(1 << 60),
            memory: Memory(1 << 60),
            named: named.map(|name| (name, 1 << 50)).collect(),
        };
        Room { largest: boundless.clone(), total: boundless, ..Room::default() }
    });
    let (bounds, ceiling) = (bounds(lineage, &room.total, &boundless(&room)), ceiling(lineage, &room));
    let sizing = Sizing { ceiling: &ceiling, default: default_task(lineage), spark, is_pod };
    let of_task = |task: &Task| {
        let cluster = task.spark.as_ref().map(|spark| (spark.cluster.is_some(), sizing.cluster(spark)));
        let size = match (size(task, sizing), cluster) {
            // Only a server knows its clusters.
            (_, Some((true, None))) => return None,
            (Ok(size), _) => size,
            (Err(problem), _) => return Some(problem),
        };
        let beyond_cluster = cluster.and_then(|(_, cluster)| {
            let (_, asked, most) = size.outside.as_ref()?.excess(&outside_node(cluster).size)?;
            let message = format!("the cluster could never hold {asked}: its `max` is {most}");
            Some(Invalid::new(message).hint("ask for fewer or smaller executors").at(["spark"]))
        });
        let mut pods = [&size.here].into_iter().chain(size.crew.as_ref().map(|crew| &crew.each));
        let beyond_nodes = pods.find_map(|pod| pod.excess(&room.largest)).map(|(field, asked, most)| {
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
        let beyond_all = size.crew.as_ref().and_then(|_| {
            let (least, hint) =
                (size.least(), "ask for fewer or smaller executors, or give `executors` a lower `min`");
            let (_, asked, most) = least.excess(&room.total)?;
            let message = format!(
                "the driver and its first executors need {asked} at once, and the nodes have {most} together"
            );
            Some(Invalid::new(message).hint(hint).at(["spark"]))
        });
        beyond_nodes
            .or(beyond_cluster)
            .or(beyond_all)
            .or_else(|| beyond_a_queue(&size.least(), "", bounds.iter()))
    };
    let at_its_largest = |task: &Task| {
        let problem = of_task(&Task { memory: Some(task.retry_memory?), ..task.clone() })?;
        Some(Invalid::new(problem.message).hint("lower `retry_memory`").at(["retry_memory"]))
    };
    let mut problems: Vec<_> = tasks
        .iter()
        .filter_map(|(field, task)| Some(of_task(task).or_else(|| at_its_largest(task))?.under(field)))
        .take(limits::PROBLEMS)
        .collect();

    let of_gang = |gang: Vec<usize>| {
        let mut asked = Resources::default();
        for (_, task) in gang.iter().map(|step| &tasks[*step]) {
            asked += &size(task, sizing).ok()?.here.times(task.gang_members());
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
