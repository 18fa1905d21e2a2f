//! What a task holds, and whether it ever could.

use neap_model::Plan;
use neap_spark::LocalSize;
use neap_spec::{Cpu, Invalid, Manifest, Memory, Problem, Queue, Resources, Task, TaskSize, limits};

/// Charged for each CPU of a task that states no memory, in a queue that has no default.
const MEMORY_PER_CPU: Memory = Memory::mib(256);

/// The size of the cluster.
#[derive(Clone, Debug, Default)]
pub struct Room {
    /// The most that any node has of each resource.
    pub largest: Resources,
    pub total: Resources,
}

/// What a task holds, and how Spark uses that.
pub(crate) fn size(
    task: &Task,
    ceiling: &Resources,
    default: TaskSize,
) -> Result<(Resources, Option<LocalSize>), Problem> {
    if let Some(spark) = &task.spark {
        return LocalSize::of(task, spark, ceiling).map(|size| (size.resources.clone(), Some(size)));
    }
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

/// What each task of a planned step holds.
pub fn task_size(task: &Task, plan: &Plan) -> Resources {
    size(task, &plan.ceiling, plan.default_task).map(|(resources, _)| resources).unwrap_or_default()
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

/// `lineage` is a queue and then each above it.
fn bounds<'a>(lineage: &[&'a Queue], total: &Resources) -> Vec<Bound<'a>> {
    let (mut bounds, mut max) = (Vec::new(), total.clone());
    for queue in lineage.iter().rev() {
        max = queue.max.cap(&max, &max);
        bounds.extend([(*queue, "max", max.clone()), (*queue, "max_task", queue.max_task.cap(total, &max))]);
    }
    let per_user = lineage.iter().find(|queue| !queue.per_user.is_empty());
    bounds.extend(per_user.map(|queue| (*queue, "per_user", queue.per_user.cap(total, &max))));
    bounds
}

/// The most that one task can get.
pub(crate) fn ceiling(lineage: &[&Queue], room: &Room) -> Resources {
    let narrow = |ceiling: Resources, (.., most): Bound| Resources {
        cpu: ceiling.cpu.min(most.cpu),
        memory: ceiling.memory.min(most.memory),
        ..ceiling
    };
    bounds(lineage, &room.total).into_iter().fold(room.largest.clone(), narrow)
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
pub fn size_problems(manifest: &Manifest, lineage: &[&Queue], room: Option<&Room>) -> Vec<Problem> {
    let tasks = manifest.tasks();
    let room = room.cloned().unwrap_or_else(|| {
        let named =
            tasks.iter().flat_map(|(_, task)| task.resources.keys()).map(|name| (name.clone(), 1 << 50));
        let boundless = Resources { cpu: Cpu(1 << 60), memory: Memory(1 << 60), named: named.collect() };
        Room { largest: boundless.clone(), total: boundless }
    });
    let (bounds, ceiling, default) =
        (bounds(lineage, &room.total), ceiling(lineage, &room), default_task(lineage));
    let of_task = |task: &Task| {
        let asked = match size(task, &ceiling, default) {
            Ok((asked, _)) => asked,
            Err(problem) => return Some(problem),
        };
        let beyond_nodes = asked.excess(&room.largest).map(|(field, asked, most)| {
            let is_unknown = task
                .resources
                .keys()
                .any(|name| name.as_str() == field && !room.largest.named.contains_key(name));
            let hint = if is_unknown {
                format!("declare `{field}` in the server's settings")
            } else {
                format!("lower `{field}`")
            };
            Invalid::new(format!("no node could ever hold {asked}: the largest has {most}"))
                .hint(hint)
                .at([field])
        });
        beyond_nodes.or_else(|| beyond_a_queue(&asked, "", bounds.iter()))
    };
    let mut problems: Vec<_> = tasks
        .iter()
        .filter_map(|(field, task)| Some(of_task(task)?.under(field)))
        .take(limits::PROBLEMS)
        .collect();

    let of_gang = |gang: Vec<usize>| {
        let mut asked = Resources::default();
        for (_, task) in gang.iter().map(|step| &tasks[*step]) {
            asked += &size(task, &ceiling, default).ok()?.0.times(task.gang_members());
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
