//! A Spark task with every choice made: where it runs, with which settings, and what it is charged.

use neap_spec::{
    Cluster, DeployMode, Invalid, LogLevel, Master, Memory, Problem, Resources, Runtime, Spark, SparkVersion,
    Task, TaskSize,
};

use crate::conf::{is_same, mebibytes};
use crate::pods::Crew;
use crate::{Conf, outside, presets, sizing};

/// The origin of a setting that follows from what the task is granted.
pub(crate) const SIZED: &str = "Neap, by the task's size";

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub runtime: Option<&'a Runtime>,
    pub cluster: Option<&'a Cluster>,
    /// The most that a task can get on one of Neap's nodes.
    pub ceiling: &'a Resources,
    /// The most that its queue allows in all, with what is in an outside cluster.
    pub quota: TaskSize,
    /// Its driver will be a pod.
    pub is_pod: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Application {
    pub master: Master,
    pub mode: DeployMode,
    pub version: Option<SparkVersion>,
    pub main: String,
    pub class: Option<String>,
    pub args: Vec<String>,
    pub proxy_user: Option<String>,
    pub log_level: Option<LogLevel>,
    pub reads_defaults: bool,
    pub conf: Conf,
    /// The driver's.
    pub heap: Memory,
    /// What it holds on the node that it is started from, and what in an outside cluster.
    pub here: Resources,
    pub outside: Option<Resources>,
    /// On Kubernetes.
    pub crew: Option<Crew>,
}

/// An uploaded file by its place in the task's directory, or a URL as it is.
fn resource(written: &str) -> String {
    let uploaded = Spark::upload(written).and_then(Result::ok);
    let link = written.find('#').map_or("", |at| &written[at..]);
    uploaded
        .and_then(|source| Some(format!("./{}{link}", source.destination()?)))
        .unwrap_or_else(|| written.into())
}

fn respect_locks(runtime: &Runtime, conf: &Conf) -> Result<(), Problem> {
    for (name, value) in &runtime.locked {
        if let Some(given) =
            conf.0.get(name).filter(|given| !is_same(&given.value, value) && given.origin != SIZED)
        {
            let message =
                format!("the runtime `{}` locks `{name}`, and {} changes it", runtime.name, given.origin);
            return Err(Invalid::new(message).hint("remove it there").at(["spark", "conf", name]));
        }
    }
    Ok(())
}

/// From the lowest to the highest: the runtime's, the cluster's, the task's `conf`, and its fields.
fn gather(spark: &Spark, context: Context) -> Result<Conf, Problem> {
    let mut conf = Conf::default();
    if let Some(runtime) = context.runtime {
        presets::apply(runtime, &mut conf);
        conf.set_all(&runtime.conf, &format!("runtime {}", runtime.name));
    }
    if let Some(cluster) = context.cluster {
        let origin = format!("cluster {}", cluster.name);
        conf.set_all(cluster.yarn_queue.iter().map(|queue| ("spark.yarn.queue", queue)), &origin);
        conf.set_all(
            cluster.node_label.iter().flat_map(|label| outside::NODE_LABELS.map(|name| (name, label))),
            &origin,
        );
        conf.set_all(&cluster.conf, &origin);
    }
    let mut own = Conf::default();
    let mut set = |name: &str, value: String, field: &str| {
        let origin = spark.origins.get(name).cloned().unwrap_or_else(|| format!("the manifest's `{field}`"));
        own.set(name, value, &origin);
    };
    spark.conf.iter().for_each(|(name, value)| set(name, value.clone(), "conf"));
    for (field, name, list) in spark.lists().into_iter().filter(|(.., list)| !list.is_empty()) {
        set(name, list.iter().map(|one| resource(one)).collect::<Vec<_>>().join(","), field);
    }
    for (role, process) in [("driver", spark.driver), ("executor", spark.executor)] {
        let process = process.unwrap_or_default();
        process.cores.inspect(|cores| set(&format!("spark.{role}.cores"), cores.to_string(), role));
        process.memory.inspect(|heap| set(&format!("spark.{role}.memory"), mebibytes(*heap), role));
    }
    context.runtime.map_or(Ok(()), |runtime| respect_locks(runtime, &own))?;
    conf.0.extend(own.0);
    context
        .runtime
        .inspect(|runtime| conf.set_all(&runtime.locked, &format!("runtime {}, locked", runtime.name)));
    Ok(conf)
}

impl Application {
    pub fn of(task: &Task, spark: &Spark, context: Context) -> Result<Self, Problem> {
        let master = context.cluster.map(|cluster| &cluster.master).or(spark.master.as_ref());
        let mode = spark.mode.or(context.cluster.and_then(|cluster| cluster.mode));
        let usual =
            if context.is_pod { Master::Kubernetes } else { Master::Local { threads: None, tries: None } };
        let mut application = Self {
            master: master.cloned().unwrap_or(usual),
            mode: mode.filter(|_| master.is_some_and(Master::is_outside)).unwrap_or_default(),
            version: spark.version.clone().or_else(|| context.runtime?.version.clone()),
            main: resource(&spark.main),
            class: spark.class.clone(),
            args: spark.args.clone(),
            proxy_user: spark.proxy_user.clone(),
            log_level: spark.log_level,
            reads_defaults: spark.defaults.unwrap_or(true),
            conf: gather(spark, context)?,
            heap: Memory(0),
            here: Resources::default(),
            outside: None,
            crew: None,
        };
        match application.master.is_outside() || application.master == Master::Kubernetes {
            true => outside::size(&mut application, task, spark, context)?,
            false => sizing::fit_into_one_jvm(&mut application, task, spark, context.ceiling)?,
        }
        context.runtime.map_or(Ok(()), |runtime| respect_locks(runtime, &application.conf))?;
        application.here.named = task.resources.clone();
        Ok(application)
    }

    pub fn is_python(&self) -> bool {
        self.main.ends_with(".py")
    }

    pub fn has_driver_here(&self) -> bool {
        self.mode == DeployMode::Client
    }

    /// From the server's `spark-defaults.conf`, which has no say in where it runs or in what it was charged for.
    pub fn add_defaults(&mut self, defaults: Vec<(String, String)>) {
        const SETTLED: [&str; 9] = [
            "spark.master",
            "spark.remote",
            "spark.submit.deployMode",
            "spark.driver.memory",
            "spark.driver.cores",
            "spark.yarn.am.",
            "spark.memory.offHeap.",
            "spark.executor.pyspark.memory",
            "spark.dynamicAllocation.",
        ];
        let is_settled = |name: &str| {
            name.contains("emoryOverhead") || SETTLED.iter().any(|start| name.starts_with(start))
        };
        // The last of a name wins.
        let usable =
            defaults.iter().rev().filter(|(name, _)| name.starts_with("spark.") && !is_settled(name));
        usable
            .for_each(|(name, value)| self.conf.set_beneath(name, value, "the server's spark-defaults.conf"));
    }

    /// Spark's ports take no token, so on one machine they are on loopback and behind its secret.
    ///
    /// `task` is its directory.
    pub fn add_machines_settings(&mut self, task: &str, has_own_directory: bool) {
        let (is_here, conf) = (self.has_driver_here(), &mut self.conf);
        if !self.master.is_outside() {
            conf.set_default("spark.driver.bindAddress", "127.0.0.1");
            conf.set_default("spark.driver.host", "localhost");
            conf.set_default("spark.authenticate", true);
            if has_own_directory && !task.contains(',') {
                conf.set_default("spark.local.dir", format!("{task}/scratch"));
            }
        }
        if is_here {
            conf.set("spark.neap.facts", format!("{task}/facts"), "Neap");
        }
        self.add_neaps_settings(task);
    }

    /// For its UI and its event log, which goes into `task` unless the driver is in an outside cluster.
    pub fn add_neaps_settings(&mut self, task: &str) {
        let (is_here, conf) = (self.has_driver_here(), &mut self.conf);
        conf.set_default("spark.ui.port", 0);
        // Whoever may only see a run can open its UI.
        conf.set_default("spark.ui.killEnabled", false);
        conf.append("spark.extraListeners", "neap.Listener", "Neap");
        // YARN has a filter of its own, which lets in only its proxy.
        if self.master != Master::Yarn {
            conf.append("spark.ui.filters", "neap.UiGuard", "Neap");
        }
        if let Some(level) = self.log_level.filter(|_| !is_here) {
            conf.insist("spark.log.level", format!("{level:?}").to_uppercase(), "the log level");
        }
        conf.set_default("spark.eventLog.enabled", true);
        if conf.get("spark.eventLog.dir").is_none() {
            let directory = match self.master {
                _ if is_here => format!("{task}/events"),
                Master::Yarn => "file:${system:spark.yarn.app.container.log.dir}".into(),
                _ => "events".into(),
            };
            conf.set_default("spark.eventLog.dir", directory);
            conf.insist("spark.eventLog.rolling.enabled", false, "Neap");
            conf.insist("spark.eventLog.compress", false, "Neap");
        }
    }

    /// Whether a JVM that has run other work gives just what a new one would.
    pub fn suits_a_standby(&self) -> bool {
        // Spark or Hadoop reads these once in a JVM's life.
        const READ_ONCE: [&str; 9] = [
            "spark.kerberos.",
            "spark.hadoop.hadoop.",
            "spark.hadoop.io.compression.",
            "spark.log.structuredLogging.",
            "spark.sql.codegen.cache.",
            "spark.sql.broadcastExchange.maxThreadThreshold",
            "spark.sql.subquery.maxThreadThreshold",
            "spark.driver.userClassPathFirst",
            "spark.shutdown.",
        ];
        matches!(self.master, Master::Local { .. })
            && self.proxy_user.is_none()
            && self.class.as_deref() != Some(crate::helpers::HISTORY_CLASS)
            && !self.conf.iter().any(|(name, _)| READ_ONCE.iter().any(|start| name.starts_with(start)))
    }
}
