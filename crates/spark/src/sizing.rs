//! How an application that describes a cluster is fitted into one JVM.

use neap_spec::{Cpu, Invalid, Memory, Problem, Resources, Spark, Task};

const DEFAULT_HEAP: Memory = Memory::mib(1024);
/// Spark refuses to start with less than 450 MiB.
const LEAST_HEAP: Memory = Memory::mib(480);
const LEAST_OVERHEAD: Memory = Memory::mib(384);

/// The size of a `local[N,4]` application.
#[derive(Clone, Debug, PartialEq)]
pub struct LocalSize {
    pub cores: u32,
    pub heap: Memory,
    /// What its queue is charged.
    pub resources: Resources,
}

/// Memory beside the heap, by the rule that Spark has for pods.
struct Overhead {
    stated: Option<Memory>,
    factor: f64,
    off_heap: Memory,
}

impl Overhead {
    fn total(&self, heap: Memory) -> Memory {
        let by_factor = Memory::mib(((heap.0 >> 20) as f64 * self.factor) as u64).max(LEAST_OVERHEAD);
        Memory(heap.0 + self.stated.unwrap_or(by_factor).0 + self.off_heap.0)
    }

    /// The largest heap, in whole MiB, whose total is within `memory`.
    fn heap_within(&self, memory: Memory) -> Memory {
        let room = memory.0.saturating_sub(self.off_heap.0);
        let heap = match self.stated {
            Some(stated) => room.saturating_sub(stated.0),
            None => room.saturating_sub(LEAST_OVERHEAD.0).min((room as f64 / (1.0 + self.factor)) as u64),
        };
        Memory::mib(heap >> 20)
    }
}

/// Reads settings that bear on size, as Spark spells them.
struct Conf<'a>(&'a Spark);

impl Conf<'_> {
    fn get<T>(
        &self,
        name: &str,
        example: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Problem> {
        let refusal = || {
            let hint = format!("write it as `{example}`, with no template: it decides the task's size");
            Invalid::new(format!("`{name}` cannot be read")).hint(hint).at(["spark", "conf", name])
        };
        self.0.conf.get(name).map(|text| parse(text.trim()).ok_or_else(refusal)).transpose()
    }

    fn count(&self, name: &str) -> Result<Option<u32>, Problem> {
        self.get(name, "2", |text| text.parse().ok().filter(|count| (1..=100_000).contains(count)))
    }

    fn memory(&self, name: &str, bare_unit: &str) -> Result<Option<Memory>, Problem> {
        self.get(name, "4g", |text| text.parse().or_else(|_| format!("{text}{bare_unit}").parse()).ok())
    }

    fn overhead(&self) -> Result<Overhead, Problem> {
        let factor = |text: &str| text.parse().ok().filter(|factor| (0.0..=100.0).contains(factor));
        let has_off_heap =
            self.get("spark.memory.offHeap.enabled", "true", |text| text.to_lowercase().parse().ok())?;
        let off_heap = self.memory("spark.memory.offHeap.size", "b")?.filter(|_| has_off_heap == Some(true));
        let usual_factor = if self.0.is_python() { 0.4 } else { 0.1 };
        Ok(Overhead {
            stated: self.memory("spark.driver.memoryOverhead", "m")?,
            factor: self.get("spark.driver.memoryOverheadFactor", "0.2", factor)?.unwrap_or(usual_factor),
            off_heap: off_heap.unwrap_or_default(),
        })
    }
}

impl LocalSize {
    /// The task's own `cpu` and `memory` are taken as they are. Otherwise it gets its executors'
    /// cores and heaps together, cut down to `ceiling`, so that a cluster's manifest runs on a laptop.
    pub fn of(task: &Task, spark: &Spark, ceiling: &Resources) -> Result<Self, Problem> {
        let conf = Conf(spark);
        let (driver, executor) = (spark.driver.unwrap_or_default(), spark.executor.unwrap_or_default());
        let executor_cores = executor.cores.or(conf.count("spark.executor.cores")?).unwrap_or(1);
        let executors =
            spark.executors.map(|executors| executors.max).or(conf.count("spark.executor.instances")?);
        let driver_cores = driver.cores.or(conf.count("spark.driver.cores")?).unwrap_or(1);
        let wanted_cores =
            (u64::from(executor_cores) * u64::from(executors.unwrap_or(1))).max(driver_cores.into());
        let cpu = task.cpu.unwrap_or(Cpu::cores(wanted_cores).min(ceiling.cpu).max(Cpu(1)));
        let cores = cpu.0.div_ceil(1000) as u32;

        let overhead = conf.overhead()?;
        let driver_heap = driver.memory.or(conf.memory("spark.driver.memory", "m")?);
        let executor_heap =
            executor.memory.or(conf.memory("spark.executor.memory", "m")?).unwrap_or_default();
        let executor_heaps = executor_heap.0.saturating_mul(cores.div_ceil(executor_cores).into());
        let wanted_heap = match (driver_heap, executor_heaps) {
            (None, 0) => None,
            (driver, executors) => Some(Memory(driver.unwrap_or_default().0.saturating_add(executors))),
        };
        let room = overhead.heap_within(task.memory.unwrap_or(ceiling.memory));
        let heap = wanted_heap.unwrap_or(if task.memory.is_some() { room } else { DEFAULT_HEAP });

        let least = overhead.total(LEAST_HEAP).rounded();
        if task.memory.is_some() && room < LEAST_HEAP {
            return Err(Invalid::new(format!("Spark needs at least {least}"))
                .hint("raise `memory`")
                .at(["memory"]));
        }
        if heap < LEAST_HEAP {
            let message = format!("Spark needs a heap of at least {LEAST_HEAP}");
            return Err(Invalid::new(message)
                .hint("raise the driver's or the executor's `memory`")
                .at(["spark"]));
        }
        let heap = Memory::mib(heap.min(room).max(LEAST_HEAP).0 >> 20);
        Ok(Self {
            cores,
            heap,
            resources: Resources {
                cpu,
                memory: task.memory.unwrap_or(overhead.total(heap)),
                named: task.resources.clone(),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use neap_spec::{Manifest, ManifestFile};

    use super::*;

    fn size(body: &str) -> Result<(u32, u64, u64), String> {
        let file = ManifestFile::parse(format!("{{kind: Job, name: app, {body}}}").as_bytes());
        assert_eq!(file.problems, []);
        let Manifest::Job(job) = &file.manifests[0].1 else { panic!("not a job") };
        let laptop = &Resources::new(Cpu::cores(4), Memory::mib(8192));
        let size = LocalSize::of(&job.task, job.task.spark.as_ref().unwrap(), laptop)
            .map_err(|problem| problem.message)?;
        Ok((size.cores, size.heap.0 >> 20, size.resources.memory.0 >> 20))
    }

    #[test]
    fn overhead_is_charged_as_spark_computes_it() {
        assert_eq!(size("spark: {main: a.jar}"), Ok((1, 1024, 1408)));
        assert_eq!(size("spark: {main: a.py}"), Ok((1, 1024, 1433)));
        assert_eq!(size("spark: {main: a.jar, driver: {memory: 4g}}"), Ok((1, 4096, 4505)));
        assert_eq!(size("spark: {main: a.py, conf: {spark.driver.memory: 4096}}"), Ok((1, 4096, 5734)));
        let off_heap = "spark.memory.offHeap.enabled: true, spark.memory.offHeap.size: 256m";
        assert_eq!(size(&format!("spark: {{main: a.jar, conf: {{{off_heap}}}}}")), Ok((1, 1024, 1664)));
    }

    #[test]
    fn executors_are_merged_and_cut_down_to_the_ceiling() {
        assert_eq!(size("spark: {main: a.jar, executor: {memory: 1g}, executors: 3}"), Ok((3, 3072, 3456)));
        let cluster = "spark: {main: a.py, executor: {cores: 2, memory: 4g}, executors: {min: 2, max: 20}}";
        assert_eq!(size(cluster), Ok((4, 5851, 8191)));
    }

    #[test]
    fn the_tasks_own_size_wins_and_includes_the_overhead() {
        assert_eq!(size("cpu: 1.5, memory: 2Gi, spark: {main: a.jar, executors: 8}"), Ok((2, 1664, 2048)));
        assert_eq!(size("memory: 512Mi, spark: {main: a.jar}"), Err("Spark needs at least 864Mi".into()));
    }
}
