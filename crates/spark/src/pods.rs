//! An application whose driver is a pod: what its `spark.kubernetes.*` settings come to, and the settings that Neap adds.

use neap_spec::{Cpu, Invalid, Master, PodSettings, Problem, Resources, Task};

use crate::{Application, Conf};

const PREFIX: &str = "spark.kubernetes.";
pub const DRIVER_PORT: u16 = 7078;
pub const BLOCK_PORT: u16 = 7079;
pub const UI_PORT: u16 = 4040;
/// Beside its least executors, a driver may have this many pods waiting for room.
const PENDING: u32 = 10;

/// What a driver acts on by itself, within what its namespace admits.
const DRIVERS_OWN: [&str; 21] = [
    "allocation.batch.",
    "allocation.executor.",
    "allocation.driver.readinessTimeout",
    "allocation.maxPendingPods",
    "configMap.maxSize",
    "decommission.script",
    "driver.connectionTimeout",
    "driver.requestTimeout",
    "dynamicAllocation.",
    "executor.annotation.",
    "executor.apiPollingInterval",
    "executor.container.image",
    "executor.deleteOnTermination",
    "executor.eventProcessingInterval",
    "executor.label.",
    "executor.limit.cores",
    "executor.podNamePrefix",
    "executor.request.cores",
    "local.dirs.tmpfs",
    "memoryOverheadFactor",
    "driver.request.cores",
];
/// These steer only a `spark-submit`, whose work Neap does in its own way.
const SUBMITTERS: [&str; 7] = [
    "submission.",
    "report.interval",
    "file.upload.path",
    "context",
    "authenticate.submission.",
    "namespace",
    "authenticate.driver.serviceAccountName",
];

/// The executors that start with a driver.
#[derive(Clone, Debug, PartialEq)]
pub struct Crew {
    pub each: Resources,
    pub least: u32,
}

/// Moves what a task says of its pods as Spark's settings into its own fields. Refuses what would have no effect.
pub fn take_pod_settings(task: &mut Task) -> Result<(), Problem> {
    let Some(spark) = &mut task.spark else { return Ok(()) };
    let (mut pod, mut placement) = (task.pod.take().unwrap_or_default(), task.placement.clone());
    let is_drivers = |name: &str| DRIVERS_OWN.iter().any(|start| name.starts_with(start));
    let settings =
        spark.conf.extract_if(.., |name, _| name.strip_prefix(PREFIX).is_some_and(|name| !is_drivers(name)));
    for (setting, value) in settings.collect::<Vec<_>>() {
        let name = &setting[PREFIX.len()..];
        let beneath = |start: &str| name.strip_prefix(start).map(String::from);
        if let Some(key) = beneath("driver.label.") {
            pod.labels.insert(key, value);
        } else if let Some(key) = beneath("driver.annotation.") {
            pod.annotations.insert(key, value);
        } else if let Some(variable) = beneath("driverEnv.") {
            task.env.insert(variable, neap_spec::EnvValue::Text(value));
        } else if let Some(label) = beneath("node.selector.") {
            std::sync::Arc::make_mut(placement.get_or_insert_default())
                .nodes
                .required
                .0
                .insert(label, vec![value]);
        } else if name == "driver.container.image" || name == "container.image" {
            task.image = task.image.take().filter(|_| name == "container.image").or(Some(value));
        } else if name == "container.image.pullPolicy" && PodSettings::PULL_POLICIES.contains(&value.as_str())
        {
            pod.pull_policy = Some(value);
        } else if !SUBMITTERS.iter().any(|start| name.starts_with(start)) {
            let hint = "remove it; a task has `image`, `volumes`, `sidecars`, `placement` and `pod` for that";
            return Err(Invalid::new(format!("Neap makes the pods, and takes no `{setting}`"))
                .hint(hint)
                .at(["spark", "conf", &setting]));
        }
    }
    (task.pod, task.placement) = (Some(pod).filter(|pod| **pod != PodSettings::default()), placement);
    Ok(())
}

/// `role` is `driver` or `executor`. A pod may ask for another amount of CPU than it has threads.
pub(crate) fn requested_cpu(conf: &Conf, role: &str) -> Result<Option<Cpu>, Problem> {
    conf.cpu(&format!("{PREFIX}{role}.request.cores"))
}

/// What Neap has chosen for one attempt.
pub struct Placed<'a> {
    /// Of the driver's pod and Service, and how those of its executors begin.
    pub name: &'a str,
    pub namespace: &'a str,
    pub id: &'a str,
    pub image: &'a str,
    pub pull_policy: Option<&'a str>,
    /// The file of the executors' pod template.
    pub template: &'a str,
}

impl Application {
    /// `spark.properties`. To Spark the driver is a client, which finds its files where they were laid, as on one machine.
    pub fn properties(&self) -> String {
        let master = self.master.to_string();
        let key = if matches!(self.master, Master::Connect(_)) { "spark.remote" } else { "spark.master" };
        String::from_utf8_lossy(&crate::conf::write_properties(self.conf.iter().chain([(key, &*master)])))
            .into()
    }

    /// Those that `spark-submit` would add, and those that make the application safe and fair without a network policy.
    pub fn add_pods_settings(&mut self, placed: &Placed) {
        let (is_python, conf) = (self.is_python(), &mut self.conf);
        conf.set_default("spark.authenticate", true);
        conf.set("spark.ui.port", UI_PORT, "Neap");
        conf.set("spark.neap.watchMain", true, "Neap");
        let Some(crew) = self.crew.as_ref().filter(|_| self.master == Master::Kubernetes) else { return };
        let Placed { name, namespace, id, .. } = *placed;
        let ours = [
            ("spark.app.id", id),
            ("spark.driver.host", &format!("{name}.{namespace}.svc")),
            ("spark.driver.port", &DRIVER_PORT.to_string()),
            ("spark.driver.blockManager.port", &BLOCK_PORT.to_string()),
            ("spark.kubernetes.namespace", namespace),
            ("spark.kubernetes.driver.pod.name", name),
            (
                "spark.kubernetes.resource.type",
                if is_python {
                    "python"
                } else if self.main.ends_with(".R") {
                    "r"
                } else {
                    "java"
                },
            ),
            ("spark.kubernetes.container.image", placed.image),
            ("spark.kubernetes.executor.podTemplateFile", placed.template),
            ("spark.kubernetes.executor.podNamePrefix", name),
            ("spark.kubernetes.authenticate.executor.serviceAccountName", "default"),
        ];
        conf.set_all(ours, "Neap");
        conf.set_all(
            placed.pull_policy.map(|policy| ("spark.kubernetes.container.image.pullPolicy", policy)),
            "the task's `pod`",
        );
        conf.set_default(
            "spark.kubernetes.memoryOverheadFactor",
            if self.main.ends_with(".jar") || self.class.is_some() { 0.1 } else { 0.4 },
        );
        // Neap deletes an executor's pod once its end and its output are stored, and counts only failures that are its own.
        conf.set_default("spark.kubernetes.executor.deleteOnTermination", false);
        conf.set_default("spark.executor.maxNumFailures", i32::MAX);
        conf.set_default("spark.kubernetes.driver.reusePersistentVolumeClaim", false);
        // A sidecar that fails is no reason to give an executor up.
        conf.set_default("spark.kubernetes.executor.checkAllContainers", false);
        let pending = conf.count("spark.kubernetes.allocation.maxPendingPods", 1).ok().flatten();
        let most = crew.least + PENDING;
        conf.set(
            "spark.kubernetes.allocation.maxPendingPods",
            pending.map_or(most, |pending| pending.min(most)),
            "Neap",
        );
        conf.set_default("spark.kubernetes.allocation.batch.size", most);
        if conf.is_true("spark.dynamicAllocation.enabled") {
            ["spark.decommission.enabled", "spark.storage.decommission.enabled"]
                .iter()
                .for_each(|name| conf.set_default(name, true));
        }
    }
}
