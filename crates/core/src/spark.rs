//! Runtimes and outside clusters: keeping them, and binding each Spark task to its own.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use indexmap::IndexMap;
use neap_model::{AttemptId, Plan, SparkPlan, StoredRuntime};
use neap_spark::Facts;
use neap_spark::helpers::HISTORY_CLASS;
use neap_spec::template::verbatim;
use neap_spec::{
    Caller, Cluster, Cpu, EnvValue, Invalid, Job, Manifest, Master, Memory, Name, Node, Period, Problem,
    QueuePath, Resources, RunId, Spark, Task, Time, Uploads, suggest,
};
use rustc_hash::FxBuildHasher;

use crate::catalog::changed_files;
use crate::{Applied, Core, Refusal, Submission, Target};

/// More than any cluster has.
pub(crate) const BOUNDLESS: Resources = Resources::new(Cpu(1 << 44), Memory(1 << 56));
/// An outside cluster has to be asked to stop an application, and then be seen to have.
const OUTSIDE_GRACE: Period = Period::seconds(60);
const HISTORY_IDLE_SECONDS: u32 = 600;

#[derive(Clone, Default)]
pub struct Platform {
    pub runtimes: BTreeMap<Name, Arc<StoredRuntime>>,
    pub clusters: BTreeMap<Name, Cluster>,
}

/// What the scheduler knows a cluster as. Those that are named only by a master share one.
pub(crate) fn outside_node(cluster: Option<&Cluster>) -> Node {
    let max = cluster.map(|cluster| cluster.max).unwrap_or_default();
    let size = Resources::new(max.cpu.unwrap_or(BOUNDLESS.cpu), max.memory.unwrap_or(BOUNDLESS.memory));
    // A long name is cut, and the hash keeps it apart from others that begin alike.
    let name = cluster.map_or("", |cluster| cluster.name.as_str());
    let name = Name::like(&format!("outside:{:x}:{name}", FxBuildHasher.hash_one(name)));
    Node { size, is_outside: true, ..Node::named(name) }
}

fn find<'a, T>(all: &'a BTreeMap<Name, T>, kind: &str, name: &Name) -> Result<&'a T, Invalid> {
    let hint = || suggest(name.as_str(), all.keys().map(Name::as_str));
    all.get(name).ok_or_else(|| Invalid::new(format!("there is no {kind} `{name}`")).hint(hint()))
}

impl Platform {
    pub fn runtime(&self, name: &Name) -> Result<&Arc<StoredRuntime>, Refusal> {
        find(&self.runtimes, "runtime", name).map_err(|invalid| Refusal::NotFound(invalid.to_string()))
    }

    pub fn cluster(&self, name: &Name) -> Result<&Cluster, Refusal> {
        find(&self.clusters, "cluster", name).map_err(|invalid| Refusal::NotFound(invalid.to_string()))
    }

    /// Takes in a runtime or a cluster, and says what that changes.
    pub(crate) fn put(&mut self, manifest: &Manifest, uploads: &Uploads) -> Option<Applied> {
        let (before, files) = match manifest {
            Manifest::Runtime(runtime) => {
                let stored = StoredRuntime { spec: runtime.clone(), uploads: uploads.clone() };
                let before = self.runtimes.insert(runtime.name.clone(), stored.into());
                let files =
                    before.as_ref().map(|before| changed_files(&before.uploads, uploads)).unwrap_or_default();
                (before.map(|before| Manifest::Runtime(before.spec.clone())), files)
            }
            Manifest::Cluster(cluster) => (
                self.clusters.insert(cluster.name.clone(), cluster.clone()).map(Manifest::Cluster),
                Vec::new(),
            ),
            _ => return None,
        };
        Some(Applied { before, after: manifest.clone(), files })
    }

    pub(crate) fn cluster_problem(&self, cluster: &Cluster) -> Option<Problem> {
        find(&self.runtimes, "runtime", cluster.runtime.as_ref()?)
            .err()
            .map(|invalid| invalid.at(["runtime"]))
    }

    /// The cluster that a master stands for, if it has been applied, so that its limits and settings hold either way.
    fn cluster_at(&self, master: &Master, hadoop_conf: Option<&String>) -> Result<Option<Name>, Invalid> {
        let is_meant = |cluster: &&Cluster| {
            let has_conf = |given: &String| cluster.hadoop_conf.as_deref() == Some(given.as_ref());
            master.leads_to(&cluster.master) && (*master != Master::Yarn || hadoop_conf.is_none_or(has_conf))
        };
        let names: Vec<_> = self.clusters.values().filter(is_meant).map(|cluster| &cluster.name).collect();
        match names[..] {
            [] if *master == Master::Yarn && hadoop_conf.is_none() => {
                Err(Invalid::new("nothing says which YARN is meant")
                    .hint("set HADOOP_CONF_DIR or YARN_CONF_DIR, or apply a `kind: Cluster`"))
            }
            [] => Ok(None),
            [name] => Ok(Some(name.clone())),
            _ => Err(Invalid::new(format!("several clusters have the master `{master}`")).hint(format!(
                "name one as the cluster; {}",
                suggest("", names.iter().map(|name| name.as_str()))
            ))),
        }
    }

    fn bind_task(
        &self,
        task: &mut Task,
        queue: &QueuePath,
        (shared, caller): (&IndexMap<String, EnvValue>, &Caller),
        plan: &mut SparkPlan,
    ) -> Result<(), Problem> {
        let variable = |name: &str| {
            task.env.get(name).or(shared.get(name)).and_then(EnvValue::text).or(caller.env.get(name)).cloned()
        };
        let hadoop_conf = variable("HADOOP_CONF_DIR").or_else(|| variable("YARN_CONF_DIR"));
        let Some(spark) = &mut task.spark else { return Ok(()) };
        if let Some(master) = spark.master.as_ref().filter(|master| master.is_outside()) {
            spark.cluster = self
                .cluster_at(master, hadoop_conf.as_ref())
                .map_err(|invalid| invalid.at(["spark", "master"]))?;
            spark.master = spark.master.take().filter(|_| spark.cluster.is_none());
        }
        if let Some(name) = &spark.cluster {
            let refuse = |invalid: Invalid| invalid.at(["spark", "cluster"]);
            let cluster = find(&self.clusters, "cluster", name).map_err(refuse)?;
            if !cluster.queues.is_empty() && !cluster.queues.iter().any(|top| queue.is_within(top)) {
                let invalid = Invalid::new(format!("the cluster `{name}` is not for the queue `{queue}`"));
                return Err(refuse(invalid.hint("a server admin can add it to the cluster's `queues`")));
            }
            spark.runtime = spark.runtime.take().or(cluster.runtime.clone());
            plan.clusters.entry(name.clone()).or_insert_with(|| cluster.clone());
        }
        spark.runtime = spark
            .runtime
            .take()
            .or_else(|| self.runtimes.keys().find(|name| name.as_str() == "default").cloned());
        if let Some(name) = &spark.runtime {
            let runtime =
                find(&self.runtimes, "runtime", name).map_err(|invalid| invalid.at(["spark", "runtime"]))?;
            plan.runtimes.insert(name.clone(), runtime.clone());
        }
        if spark.cluster.is_some() || spark.master.as_ref().is_some_and(Master::is_outside) {
            task.grace = task.grace.or(Some(OUTSIDE_GRACE));
        }
        Ok(())
    }

    /// Names each Spark task's runtime and cluster outright, and gives those as they are now.
    pub(crate) fn bind(
        &self,
        manifest: &mut Manifest,
        caller: &Caller,
    ) -> Result<Option<SparkPlan>, Vec<Problem>> {
        if manifest.tasks().iter().all(|(_, task)| task.spark.is_none()) {
            return Ok(None);
        }
        let (mut plan, queue) =
            (SparkPlan::default(), manifest.path().map(|path| path.queue).unwrap_or_default());
        let shared =
            if let Manifest::Workflow(workflow) = manifest { workflow.env.clone() } else { IndexMap::new() };
        let fields: Vec<_> = manifest.tasks().into_iter().map(|(field, _)| field).collect();
        let refusals = manifest.tasks_mut().into_iter().zip(fields).filter_map(|(task, field)| {
            self.bind_task(task, &queue, (&shared, caller), &mut plan)
                .err()
                .map(|problem| problem.under(&field))
        });
        let problems: Vec<_> = refusals.take(neap_spec::limits::PROBLEMS).collect();
        if problems.is_empty() { Ok(Some(plan)) } else { Err(problems) }
    }
}

impl Core {
    pub(crate) fn store_platform(&mut self, platform: Platform) {
        let (before, changes) = (&self.catalog.platform, &mut self.outside.effects.changes);
        let runtimes =
            platform.runtimes.iter().filter(|(name, runtime)| before.runtimes.get(name) != Some(runtime));
        changes.runtimes.extend(runtimes.map(|(name, runtime)| (name.clone(), Some(runtime.clone()))));
        for cluster in
            platform.clusters.values().filter(|cluster| before.clusters.get(&cluster.name) != Some(cluster))
        {
            changes.clusters.insert(cluster.name.clone(), Some(cluster.clone()));
            self.outside.scheduler.set_node(outside_node(Some(cluster)));
        }
        self.catalog.platform = platform;
    }

    /// Runs that have it go on, as they do after `delete_cluster`.
    pub fn delete_runtime(&mut self, name: &Name) -> Result<(), Refusal> {
        let platform = &mut self.catalog.platform;
        platform.runtime(name)?;
        if let Some(cluster) =
            platform.clusters.values().find(|cluster| cluster.runtime.as_ref() == Some(name))
        {
            let reason =
                format!("the runtime `{name}` cannot be deleted: the cluster `{}` names it", cluster.name);
            return Err(Refusal::Conflict(reason));
        }
        platform.runtimes.remove(name);
        self.outside.effects.changes.runtimes.insert(name.clone(), None);
        Ok(())
    }

    pub fn delete_cluster(&mut self, name: &Name) -> Result<(), Refusal> {
        self.catalog.platform.cluster(name)?;
        self.catalog.platform.clusters.remove(name);
        self.outside.effects.changes.clusters.insert(name.clone(), None);
        Ok(())
    }

    /// What Neap's applications hold in it.
    pub fn cluster_use(&self, cluster: &Cluster) -> Resources {
        self.outside.scheduler.outside_use(&outside_node(Some(cluster)).name)
    }

    /// Tells the scheduler of the clusters that a run may wait for.
    pub(crate) fn describe_clusters(&mut self, plan: &Plan) {
        let Some(spark) = &plan.spark else { return };
        let named = spark
            .clusters
            .values()
            .map(|then| Some(self.catalog.platform.clusters.get(&then.name).unwrap_or(then)));
        named.chain([None]).for_each(|cluster| self.outside.scheduler.set_node(outside_node(cluster)));
    }

    /// The run that is serving an attempt's history.
    pub fn replay_of(&self, attempt: AttemptId) -> Option<RunId> {
        let replays = |plan: &Plan| plan.spark.as_ref().is_some_and(|spark| spark.replays == Some(attempt));
        self.runs
            .values()
            .find(|run| replays(&run.plan) && run.record.stop.is_none())
            .map(|run| run.record.id)
    }

    /// Its client has gone. Does nothing to a run that was not to end with one.
    pub fn cancel_attached(&mut self, run: RunId, now: Time) {
        if self.runs.get(&run).is_some_and(|run| run.plan.is_attached) {
            self.cancel(run, now);
        }
    }

    /// The runs that end with their clients.
    pub fn attached_runs(&self) -> Vec<RunId> {
        self.runs.values().filter(|run| run.plan.is_attached).map(|run| run.record.id).collect()
    }
}

/// A History Server for one attempt: an ordinary run, in that attempt's queue and with its rights and its Spark.
pub fn replay(
    plan: &Plan,
    attempt: AttemptId,
    step: usize,
    facts: &Facts,
    viewer: Name,
) -> Option<Submission> {
    let task = &plan.workflow.step(step).1.task;
    let (spark, bound) = (task.spark.as_ref()?, plan.spark.as_ref()?);
    let cluster = spark.cluster.as_ref().and_then(|name| bound.clusters.get(name));
    let hadoop_conf =
        cluster.and_then(|cluster| Some(("HADOOP_CONF_DIR".into(), cluster.hadoop_conf.as_ref()?.to_str()?)));
    let runtime = spark.runtime.as_ref().and_then(|name| bound.runtimes.get(name));
    let is_locked = |name: &String| runtime.is_some_and(|runtime| runtime.spec.locked.contains_key(name));
    // A cluster's settings are no templates, and give way to locks, but these become a task's own.
    let of_cluster = cluster.iter().flat_map(|cluster| &cluster.conf).filter(|(name, _)| !is_locked(name));
    let conf = of_cluster.map(|(name, value)| (name.clone(), verbatim(value))).chain(spark.conf.clone());
    let history = Spark {
        main: Spark::NO_FILE.into(),
        class: Some(HISTORY_CLASS.into()),
        args: vec![
            verbatim(facts.application.as_ref()?),
            verbatim(facts.events.as_ref()?),
            HISTORY_IDLE_SECONDS.to_string(),
        ],
        conf: conf.filter(|(name, _)| name.starts_with("spark.hadoop.")).collect(),
        master: Some(Master::Local { threads: Some(1), tries: None }),
        version: spark.version.clone(),
        runtime: spark.runtime.clone(),
        ..Spark::default()
    };
    let mut env = plan.workflow.env.clone();
    env.extend(
        hadoop_conf
            .map(|(name, folder)| (name, EnvValue::Text(verbatim(folder))))
            .into_iter()
            .chain(task.env.clone()),
    );
    let job = Job {
        routine: Default::default(),
        name: Name::like(&format!("history of {attempt}")),
        queue: plan.workflow.queue.clone(),
        priority: 0,
        params: plan.workflow.params.clone(),
        // It is idle nearly all the time, and must not keep a whole core from real work.
        task: Task {
            spark: Some(history.into()),
            cpu: Some(Cpu(1)),
            env,
            image: task.image.clone(),
            pod: task.pod.clone(),
            ..Task::default()
        },
    };
    Some(Submission {
        identity: plan.identity.clone(),
        params: plan.params.clone(),
        caller: Caller { directory: None, ..plan.caller.clone() },
        replays: Some(attempt),
        ..Submission::of(Target::Given(Manifest::Job(job).into(), Uploads::new()), viewer)
    })
}
