//! Memory beside the heap, and how an application that describes a cluster is fitted into one JVM.

use neap_spec::{Cpu, Invalid, Master, Memory, Problem, Resources, Spark, Task};

use crate::application::SIZED;
use crate::conf::mebibytes;
use crate::{Application, Conf};

pub(crate) const DEFAULT_HEAP: Memory = Memory::mib(1024);
pub(crate) const DRIVERS_HEAP: &str = "spark.driver.memory";
/// Spark refuses to start with less than 450 MiB.
const LEAST_HEAP: Memory = Memory::mib(480);
const LEAST_OVERHEAD: Memory = Memory::mib(384);

/// By the rule that Spark has for containers and pods.
pub(crate) struct Overhead {
    stated: Option<Memory>,
    factor: f64,
    least: Memory,
    /// Off-heap memory and Python's, where they count.
    extra: Memory,
}

impl Overhead {
    /// `role` is `driver` or `executor`.
    pub fn of(application: &Application, role: &str, usual_factor: f64) -> Result<Self, Problem> {
        let conf = &application.conf;
        // Before Spark 4 the least cannot be set.
        let has_least = application.version.as_ref().is_none_or(|version| version.major() >= 4);
        let least = conf.memory(&format!("spark.{role}.minMemoryOverhead"))?.filter(|_| has_least);
        Ok(Self {
            stated: conf.memory(&format!("spark.{role}.memoryOverhead"))?,
            factor: conf.factor(&format!("spark.{role}.memoryOverheadFactor"))?.unwrap_or(usual_factor),
            least: least.unwrap_or(LEAST_OVERHEAD),
            extra: Memory(0),
        })
    }

    /// Of YARN's application master in client mode, whose factor and least are fixed.
    pub fn of_application_master(conf: &Conf) -> Result<Self, Problem> {
        let stated = conf.memory("spark.yarn.am.memoryOverhead")?;
        Ok(Self { stated, factor: 0.1, least: LEAST_OVERHEAD, extra: Memory(0) })
    }

    /// Of a driver on one of Neap's nodes, whose Python runs beside it.
    pub fn of_driver_here(application: &Application) -> Result<Self, Problem> {
        Self::of_pod(application, "driver")
    }

    pub fn of_pod(application: &Application, role: &str) -> Result<Self, Problem> {
        let is_jvm = !application.is_python() && !application.main.ends_with(".R");
        let stated = application.conf.factor("spark.kubernetes.memoryOverheadFactor")?;
        let stated = stated.filter(|_| application.master == Master::Kubernetes);
        Self::of(application, role, stated.unwrap_or(if is_jvm { 0.1 } else { 0.4 }))
    }

    pub fn with(self, extra: Memory) -> Self {
        Self { extra, ..self }
    }

    pub fn total(&self, heap: Memory) -> Memory {
        let by_factor = Memory::mib(((heap.0 >> 20) as f64 * self.factor) as u64).max(self.least);
        Memory(heap.0 + self.stated.unwrap_or(by_factor).0 + self.extra.0)
    }

    /// The largest heap, in whole MiB, whose total is within `memory`.
    fn heap_within(&self, memory: Memory) -> Memory {
        let room = memory.0.saturating_sub(self.extra.0);
        let heap = match self.stated {
            Some(stated) => room.saturating_sub(stated.0),
            None => room.saturating_sub(self.least.0).min((room as f64 / (1.0 + self.factor)) as u64),
        };
        Memory::mib(heap >> 20)
    }

    /// The driver's heap in a task that states its `memory`: what that leaves, unless less is wanted.
    pub fn heap_for(&self, memory: Memory, wanted: Option<Memory>, conf: &Conf) -> Result<Memory, Problem> {
        let locked = wanted.filter(|_| conf.is_locked(DRIVERS_HEAP));
        let least = locked.unwrap_or(LEAST_HEAP);
        if self.total(least) > memory {
            let message = format!("Spark needs at least {}", self.total(least).rounded());
            return Err(Invalid::new(message).hint("raise `memory`").at(["memory"]));
        }
        let room = self.heap_within(memory).max(least);
        Ok(wanted.map_or(room, |wanted| wanted.min(room)))
    }
}

/// What only an executor needs beside its heap and overhead.
pub(crate) fn executors_extra(application: &Application) -> Result<Memory, Problem> {
    let pythons =
        application.conf.memory("spark.executor.pyspark.memory")?.filter(|_| application.is_python());
    Ok(Memory(application.conf.off_heap()?.0 + pythons.unwrap_or_default().0))
}

/// The task's own `cpu` and `memory` are taken as they are. A task that names a local master is sized as Spark
/// would size it. Any other gets its executors' cores and heaps together, cut down to `ceiling`, so that a
/// cluster's manifest runs on a laptop.
pub(crate) fn fit_into_one_jvm(
    application: &mut Application,
    task: &Task,
    spark: &Spark,
    ceiling: &Resources,
) -> Result<(), Problem> {
    let conf = &application.conf;
    let executor_cores = conf.count("spark.executor.cores", 1)?.unwrap_or(1);
    let executors =
        spark.executors.map(|executors| executors.max).or(conf.count("spark.executor.instances", 0)?);
    let wanted_cores = match &spark.master {
        Some(Master::Local { threads, .. }) => threads.map_or(u32::MAX, |threads| threads),
        Some(_) => 1,
        None => executor_cores
            .saturating_mul(executors.unwrap_or(1))
            .max(conf.count("spark.driver.cores", 1)?.unwrap_or(1)),
    };
    let cpu = task.cpu.unwrap_or(Cpu::cores(wanted_cores.into()).min(ceiling.cpu).max(Cpu(1)));
    let cores = cpu.0.div_ceil(1000) as u32;

    let overhead = Overhead::of_driver_here(application)?.with(executors_extra(application)?);
    let (driver_heap, is_locked) = (conf.heap("driver")?, conf.is_locked(DRIVERS_HEAP));
    let executor_heap =
        conf.heap("executor")?.filter(|_| spark.master.is_none() && !is_locked).unwrap_or_default();
    let wanted_heap =
        match (driver_heap, executor_heap.0.saturating_mul(cores.div_ceil(executor_cores).into())) {
            (None, 0) => None,
            (driver, executors) => Some(Memory(driver.unwrap_or_default().0.saturating_add(executors))),
        };
    if wanted_heap.is_some_and(|heap| heap < LEAST_HEAP) && spark.master.is_none() {
        let message = format!("Spark needs a heap of at least {LEAST_HEAP}");
        return Err(Invalid::new(message)
            .hint("raise the driver's or the executor's `memory`")
            .at(["spark"]));
    }
    let heap = match (task.memory, wanted_heap) {
        (Some(memory), wanted) => overhead.heap_for(memory, wanted, conf)?,
        // A heap that is locked, or asked for beside a master, is given, or else refused as too large.
        (None, Some(heap)) if is_locked || spark.master.is_some() => heap,
        (None, wanted) => {
            wanted.unwrap_or(DEFAULT_HEAP).min(overhead.heap_within(ceiling.memory)).max(LEAST_HEAP)
        }
    };

    if heap != driver_heap.unwrap_or(DEFAULT_HEAP) {
        application.conf.set(DRIVERS_HEAP, mebibytes(heap), SIZED);
    }
    if let Master::Local { threads, tries } = &mut application.master {
        // Four tries for each of Spark's tasks, as on a cluster.
        (*threads, *tries) = (threads.or(Some(cores)), tries.or(spark.master.is_none().then_some(4)));
    }
    application.heap = heap;
    application.here = Resources::new(cpu, task.memory.unwrap_or(overhead.total(heap)));
    Ok(())
}
