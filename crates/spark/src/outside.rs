//! What an application on YARN or Standalone is charged, and the settings that hold it to that.

use neap_spec::{Cpu, DeployMode, Invalid, Master, Memory, Problem, Resources, Spark, Task, TaskSize};

use crate::application::SIZED;
use crate::conf::mebibytes;
use crate::sizing::{DEFAULT_HEAP, Overhead, executors_extra};
use crate::{Application, Context};

pub(crate) const NODE_LABELS: [&str; 2] =
    ["spark.yarn.am.nodeLabelExpression", "spark.yarn.executor.nodeLabelExpression"];
/// Spark's default on YARN. One that sets no bound is charged for as many.
const USUAL_EXECUTORS: u32 = 2;
/// What submits a driver and follows it.
const SUBMITTER: Resources = Resources::new(Cpu(0), Memory::mib(384));
const DYNAMIC: &str = "spark.dynamicAllocation.enabled";
const MOST: &str = "spark.dynamicAllocation.maxExecutors";

fn process(cores: u32, memory: Memory) -> Resources {
    Resources::new(Cpu::cores(cores.into()), memory)
}

fn unsupported(task: &Task, application: &Application, context: Context) -> Option<Problem> {
    let has_pythons =
        context.runtime.is_some_and(|runtime| !runtime.python.is_empty()) && application.is_python();
    let (field, message, hint) = match () {
        _ if task.gang.is_some() => {
            ("gang", "an outside cluster's application cannot be in a gang", "remove it")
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
            (SUBMITTER, process(cores, Overhead::of(conf, "spark.driver", 0.1)?.total(heap)))
        }
        (Master::Yarn, DeployMode::Client) => {
            let heap = conf.memory("spark.yarn.am.memory")?.unwrap_or(Memory::mib(512));
            let memory = Overhead::of(conf, "spark.yarn.am", 0.1)?.total(heap);
            (here()?, process(conf.count("spark.yarn.am.cores", 1)?.unwrap_or(1), memory))
        }
        (_, DeployMode::Cluster) => (SUBMITTER, process(cores, heap)),
        (_, DeployMode::Client) => (here()?, Resources::default()),
    })
}

pub(crate) fn size(
    application: &mut Application,
    task: &Task,
    spark: &Spark,
    context: Context,
) -> Result<(), Problem> {
    unsupported(task, application, context).map_or(Ok(()), Err)?;
    let is_yarn = application.master == Master::Yarn;
    application.heap = application.conf.memory("spark.driver.memory")?.unwrap_or(DEFAULT_HEAP);
    let (here, mut there) = size_driver(application)?;
    let here = Resources::new(
        task.cpu.unwrap_or(here.cpu.min(context.ceiling.cpu)),
        task.memory.unwrap_or(here.memory),
    );

    let (extra, conf) = (executors_extra(application)?, &mut application.conf);
    let (cores, heap) = (
        conf.count("spark.executor.cores", 1)?,
        conf.memory("spark.executor.memory")?.unwrap_or(DEFAULT_HEAP),
    );
    // Standalone counts heaps alone.
    let memory =
        if is_yarn { Overhead::of(conf, "spark.executor", 0.1)?.with(extra).total(heap) } else { heap };
    let executor = process(cores.unwrap_or(1), memory);
    let field = "the manifest's `executors`";
    match spark.executors {
        Some(range) if range.min < range.max => {
            conf.set(DYNAMIC, true, field);
            conf.set_all([("spark.dynamicAllocation.minExecutors", range.min), (MOST, range.max)], field);
        }
        Some(fixed) if is_yarn => conf.set("spark.executor.instances", fixed.max, field),
        Some(fixed) => conf.set("spark.cores.max", u64::from(fixed.max) * executor.cpu.0 / 1000, field),
        None => {}
    }

    let by_cores =
        conf.count("spark.cores.max", 1)?.filter(|_| !is_yarn).map(|most| most / cores.unwrap_or(1));
    let (least, most) = match conf.is_true(DYNAMIC) {
        true => {
            let first = [
                "spark.dynamicAllocation.minExecutors",
                "spark.dynamicAllocation.initialExecutors",
                "spark.executor.instances",
            ];
            let first = first
                .into_iter()
                .try_fold(1, |most, name| Ok(conf.count(name, 0)?.unwrap_or(0).max(most)))?;
            (
                first,
                conf.count(MOST, 1)?.into_iter().chain(by_cores).min().filter(|most| *most < i32::MAX as u32),
            )
        }
        false if is_yarn => conf
            .count("spark.executor.instances", 1)?
            .or(Some(USUAL_EXECUTORS))
            .map_or((0, None), |count| (count, Some(count))),
        false => (by_cores.unwrap_or(1), by_cores),
    };
    let max = context.cluster.map(|cluster| cluster.max).unwrap_or_default();
    let fitting = |limit: TaskSize, taken: &Resources| {
        let by_cpu = limit.cpu.map(|most| most.0.saturating_sub(taken.cpu.0) / executor.cpu.0);
        by_cpu
            .into_iter()
            .chain(limit.memory.map(|most| most.0.saturating_sub(taken.memory.0) / memory.0.max(1)))
    };
    let mut both = here.clone();
    both += &there;
    let room =
        fitting(max, &there).chain(fitting(context.quota, &both)).min().and_then(|room| room.try_into().ok());
    // What would grow beyond its limits is held to them. What could not even begin is refused by its size.
    let count = most.into_iter().chain(room).min().map(|count| count.max(least));
    if let Some(count) = count {
        if conf.is_true(DYNAMIC) && Some(count) != most {
            conf.set(MOST, count, SIZED);
        }
        if !is_yarn && by_cores != Some(count) {
            conf.set("spark.cores.max", u64::from(count) * executor.cpu.0 / 1000, SIZED);
        }
    }
    // Stated, so that no default from elsewhere makes it larger than it is charged for.
    let stated =
        [("spark.executor.memory", mebibytes(heap)), ("spark.driver.memory", mebibytes(application.heap))];
    let of_yarn = [("spark.executor.cores", "1".into()), ("spark.executor.instances", least.to_string())];
    let fixed = [(DYNAMIC, "false".into())];
    for (name, value) in stated.into_iter().chain(fixed).chain(of_yarn.into_iter().filter(|_| is_yarn)) {
        conf.set_beneath(name, value, SIZED);
    }
    there += &executor.times(count.unwrap_or(USUAL_EXECUTORS.max(least)));
    (application.here, application.outside) = (here, Some(there));
    Ok(())
}
