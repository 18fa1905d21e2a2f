//! What an application on YARN, Standalone or Kubernetes is charged, and the settings that hold it to that.

use neap_spec::{Cpu, DeployMode, Invalid, Master, Memory, Name, Problem, Resources, Spark, Task, TaskSize};

use crate::application::SIZED;
use crate::conf::mebibytes;
use crate::pods::{Crew, requested_cpu};
use crate::sizing::{DEFAULT_HEAP, DRIVERS_HEAP, Overhead, executors_extra};
use crate::{Application, Conf, Context};

pub(crate) const NODE_LABELS: [&str; 2] =
    ["spark.yarn.am.nodeLabelExpression", "spark.yarn.executor.nodeLabelExpression"];
/// Spark's default on YARN. One that sets no bound is charged for as many.
const USUAL_EXECUTORS: u32 = 2;
/// What submits a driver and follows it.
const SUBMITTER: Resources = Resources::new(Cpu(0), Memory::mib(512));
const DYNAMIC: &str = "spark.dynamicAllocation.enabled";
const CORES: &str = "spark.cores.max";
const INSTANCES: &str = "spark.executor.instances";
const LEAST: &str = "spark.dynamicAllocation.minExecutors";
const MOST: &str = "spark.dynamicAllocation.maxExecutors";

fn process(cores: u32, memory: Memory) -> Resources {
    Resources::new(Cpu::cores(cores.into()), memory)
}

fn unsupported(task: &Task, application: &Application, context: Context) -> Option<Problem> {
    let has_pythons =
        context.runtime.is_some_and(|runtime| !runtime.python.is_empty()) && application.is_python();
    let (field, message, hint) = match () {
        _ if task.gang.is_some() => {
            ("gang", "an application with executors cannot be in a gang", "remove it")
        }
        _ if !task.outputs.is_empty() && !application.has_driver_here() => (
            "outputs",
            "a driver in an outside cluster leaves no files here",
            "write to shared storage, or use `mode: client`",
        ),
        _ if has_pythons => (
            "spark",
            "the runtime's `python` packages would be missing on the cluster's machines",
            "install them there and use a runtime without them, or send an environment in `archives`",
        ),
        _ => return None,
    };
    Some(Invalid::new(message).hint(hint).at([field]))
}

/// What the driver holds here, and what it or YARN's application master holds there.
fn size_driver(application: &Application) -> Result<(Resources, Resources), Problem> {
    let (conf, heap) = (&application.conf, application.heap);
    let cores = conf.count("spark.driver.cores", 1)?.unwrap_or(1);
    let here = || Ok(process(cores, Overhead::of_driver_here(application)?.total(heap)));
    Ok(match (&application.master, application.mode) {
        (Master::Yarn, DeployMode::Cluster) => {
            (SUBMITTER, process(cores, Overhead::of(application, "driver", 0.1)?.total(heap)))
        }
        (Master::Yarn, DeployMode::Client) if !conf.switch("spark.yarn.unmanagedAM.enabled")? => {
            let heap = conf.memory("spark.yarn.am.memory")?.unwrap_or(Memory::mib(512));
            let memory = Overhead::of_application_master(conf)?.total(heap);
            (here()?, process(conf.count("spark.yarn.am.cores", 1)?.unwrap_or(1), memory))
        }
        (_, DeployMode::Cluster) => (SUBMITTER, process(cores, heap)),
        (_, DeployMode::Client) => (here()?, Resources::default()),
    })
}

/// How many executors dynamic allocation begins with, and the most that it may have.
fn dynamic_range(conf: &Conf) -> Result<(u32, Option<u32>), Problem> {
    let (mut first, most) = (0, conf.count(MOST, 1)?.filter(|most| *most < i32::MAX as u32));
    for name in [LEAST, "spark.dynamicAllocation.initialExecutors", INSTANCES] {
        first = first.max(conf.count(name, 0)?.unwrap_or(0));
        if let Some(most) = most.filter(|most| first > *most) {
            return Err(conf.refusal(name, format!("`{MOST}` allows only {most}")));
        }
    }
    Ok((first, most))
}

pub(crate) fn size(
    application: &mut Application,
    task: &Task,
    spark: &Spark,
    context: Context,
) -> Result<(), Problem> {
    unsupported(task, application, context).map_or(Ok(()), Err)?;
    let is_in_pods = application.master == Master::Kubernetes;
    // Both count executors and their overhead, where Standalone counts cores and heaps.
    let has_containers = is_in_pods || application.master == Master::Yarn;
    let wanted = application.conf.heap("driver")?;
    application.heap = wanted.unwrap_or(DEFAULT_HEAP);
    if let Some(memory) = task.memory.filter(|_| application.has_driver_here()) {
        application.heap =
            Overhead::of_driver_here(application)?.heap_for(memory, wanted, &application.conf)?;
        if wanted != Some(application.heap) {
            application.conf.set(DRIVERS_HEAP, mebibytes(application.heap), SIZED);
        }
    }
    let (here, mut there) = size_driver(application)?;
    let requested = |role| if is_in_pods { requested_cpu(&application.conf, role) } else { Ok(None) };
    let executors_cpu = requested("executor")?;
    let here = Resources::new(
        task.cpu.or(requested("driver")?).unwrap_or(here.cpu.min(context.ceiling.cpu)),
        task.memory.unwrap_or(here.memory),
    );

    let overhead = if is_in_pods {
        Overhead::of_pod(application, "executor")
    } else {
        Overhead::of(application, "executor", 0.1)
    };
    let overhead = overhead?.with(executors_extra(application)?);
    let conf = &mut application.conf;
    let cores = conf.count("spark.executor.cores", 1)?.unwrap_or(1);
    let heap = conf.heap("executor")?.unwrap_or(DEFAULT_HEAP);
    let memory = if has_containers { overhead.total(heap) } else { heap };
    let mut executor = Resources::new(executors_cpu.unwrap_or(Cpu::cores(cores.into())), memory);
    let cores_of = |count: u32| u64::from(count) * u64::from(cores);
    let field = "the manifest's `executors`";
    match spark.executors {
        Some(range) if range.min < range.max => {
            conf.set(DYNAMIC, true, field);
            conf.set_all([(LEAST, range.min), (MOST, range.max)], field);
        }
        Some(fixed) if has_containers => conf.set(INSTANCES, fixed.max, field),
        Some(fixed) => conf.set(CORES, cores_of(fixed.max), field),
        None => {}
    }

    let by_cores = conf.count(CORES, 1)?.filter(|_| !has_containers).map(|most| most / cores);
    if by_cores == Some(0) {
        return Err(conf.refusal(CORES, format!("one executor needs {cores} cores")));
    }
    let is_dynamic = conf.switch(DYNAMIC)?;
    let (first, stated_most) = match is_dynamic {
        true => dynamic_range(conf)?,
        false if has_containers => {
            let count = conf.count(INSTANCES, 1)?.unwrap_or(USUAL_EXECUTORS);
            (count, Some(count))
        }
        false => (by_cores.unwrap_or(1), None),
    };
    // A fixed number of `executors` holds even where a runtime or a cluster turns dynamic allocation on.
    let by_field = spark.executors.map(|executors| executors.max.max(first));
    let (least, most) = (first.max(1), [stated_most, by_cores, by_field].into_iter().flatten().min());
    let max = context.cluster.map(|cluster| cluster.max).unwrap_or_default();
    let fitting = |limit: TaskSize, taken: &Resources| {
        let by_cpu = limit.cpu.map(|most| most.0.saturating_sub(taken.cpu.0) / executor.cpu.0);
        by_cpu.into_iter().chain(limit.memory.map(|most| most.0.saturating_sub(taken.memory.0) / memory.0))
    };
    let mut both = here.clone();
    both += &there;
    let room =
        fitting(max, &there).chain(fitting(context.quota, &both)).min().and_then(|room| room.try_into().ok());
    // What would grow beyond its limits is held to them. What could not even begin is refused by its size.
    let count = most.into_iter().chain(room.map(|room: u32| room.max(least))).min();
    if let Some(count) = count {
        if is_dynamic && stated_most != Some(count.max(first)) {
            conf.set(MOST, count.max(first), SIZED);
        }
        if !has_containers && by_cores != Some(count) {
            conf.set(CORES, cores_of(count), SIZED);
        }
    }
    // Stated, so that no default from elsewhere makes it larger than it is charged for.
    let stated = [("spark.executor.memory", mebibytes(heap)), (DRIVERS_HEAP, mebibytes(application.heap))];
    let of_containers = [("spark.executor.cores", "1".into()), (INSTANCES, first.to_string())];
    let fixed = [(DYNAMIC, "false".into())];
    for (name, value) in
        stated.into_iter().chain(fixed).chain(of_containers.into_iter().filter(|_| has_containers))
    {
        conf.set_beneath(name, value, SIZED);
    }
    if is_in_pods {
        let gpus = conf.count("spark.executor.resource.gpu.amount", 0)?.filter(|gpus| *gpus > 0);
        executor.named.extend(gpus.map(|gpus| (Name::like("gpu"), gpus.into())));
        application.crew = Some(Crew { each: executor, least });
    } else {
        there += &executor.times(count.unwrap_or(USUAL_EXECUTORS.max(least)));
        application.outside = Some(there);
    }
    application.here = here;
    Ok(())
}
