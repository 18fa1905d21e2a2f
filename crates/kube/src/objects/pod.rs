//! An attempt's pod, and the objects that go with it.

use std::collections::BTreeMap;

use neap_model::{KUBE_SCHEDULER, Launch, PODS, Program};
use neap_spark::Conf;
use neap_spec::{Command, Cpu, Kubernetes, Memory, Port, Resources, S3};
use serde_json::{Value, json};

use super::{
    ATTEMPT, GATE, KEEPER, ROOT, SCHEDULER, container, namespace_of, object, placement, pod_name, push,
};
use crate::courier;

/// Beyond the task's own grace, for the courier to hand in what it leaves.
const HANDING_IN_SECONDS: u64 = 600;

pub struct Maker<'a> {
    pub launch: &'a Launch,
    pub settings: &'a Kubernetes,
    /// Variables whose values must be in no pod's spec.
    pub secrets: BTreeMap<String, String>,
    pub pull_secret: Option<String>,
    pub s3: Option<&'a S3>,
    /// What lets this attempt's courier in.
    pub pass: String,
    /// The most that an instance keeps in its `NEAP_LOG_DIR`.
    pub log_bytes: u64,
}

pub struct Made {
    pub pod: Value,
    /// To be owned by the pod, and to be there before it is bound.
    pub others: Vec<Value>,
    /// To be there before the pod, and to outlast it.
    pub lasting: Vec<Value>,
    /// Spark's.
    pub conf: Conf,
}

/// Kubernetes would fill in `$(NAME)`.
pub(super) fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

pub(super) fn variable(name: &str, value: &str) -> Value {
    json!({"name": name, "value": literal(value)})
}

pub(super) fn bytes(Memory(bytes): Memory) -> String {
    if bytes % (1 << 20) == 0 { format!("{}Mi", bytes >> 20) } else { bytes.to_string() }
}

/// CPU is never limited: a request is a share, and what is idle is anybody's.
pub(super) fn requirements(size: &Resources, limit: Option<Memory>, settings: &Kubernetes) -> Value {
    let mut all = json!({"requests": {"cpu": format!("{}m", size.cpu.0), "memory": bytes(size.memory)}});
    limit.inspect(|limit| all["limits"]["memory"] = bytes(*limit).into());
    for (name, count) in size.named.iter().filter(|(name, _)| name.as_str() != PODS) {
        all["limits"][settings.resources.get(name).map_or(name.as_str(), String::as_str)] =
            count.to_string().into();
    }
    all
}

pub(super) fn mount(name: &str, is_read_only: bool) -> Value {
    json!({"name": format!("neap-{name}"), "mountPath": format!("{ROOT}/{name}"), "readOnly": is_read_only})
}

pub(super) fn empty_volume(name: &str) -> Value {
    json!({"name": format!("neap-{name}"), "emptyDir": {}})
}

impl Maker<'_> {
    pub(super) fn namespace(&self) -> String {
        namespace_of(&self.launch.plan.identity.tenant, &self.settings.name)
    }

    /// One of the attempt's objects, by what follows the pod's name in its own.
    pub(super) fn object(&self, kind: &str, ending: &str, fields: Value) -> Value {
        object("v1", kind, (&self.namespace(), &format!("{}{ending}", pod_name(self.launch))), fields)
    }

    pub fn make(&self) -> Made {
        let (launch, task) = (self.launch, self.launch.task());
        let (is_spark, has_cargo) = (task.spark.is_some(), courier::Cargo::of(launch).has_any());
        let mut pod = self.shell(container(&launch.program).unwrap_or_default(), false);
        let labels = &mut pod["metadata"]["labels"];
        (labels[SCHEDULER], labels[ATTEMPT]) =
            (self.settings.name.clone().into(), launch.attempt.to_string().into());
        // Cluster Autoscaler leaves a pod without a controller alone by itself.
        pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] = "true".into();

        let (spec, folders) = (&mut pod["spec"], if is_spark { &["logs", "events"][..] } else { &["logs"] });
        let own = &mut spec["containers"][0];
        let mut size = launch.resources.clone();
        for sidecar in task.sidecars.values() {
            (size.cpu, size.memory) =
                (Cpu(size.cpu.0 - sidecar.cpu.0), Memory(size.memory.0 - sidecar.memory.0));
        }
        own["resources"] = requirements(
            &size,
            (is_spark || launch.memory_limit.is_some()).then_some(size.memory),
            self.settings,
        );
        if let Program::Command(words) = &launch.program {
            push(&mut own["command"], words.iter().map(|word| literal(word).into()));
        }
        if let Program::Own(words) = &launch.program {
            push(&mut own["args"], words.iter().map(|word| literal(word).into()));
        }
        // A task that has no files of Neap's runs where its image says.
        if is_spark || has_cargo || courier::owes_files(launch) {
            own["workingDir"] = format!("{ROOT}/work").into();
        }
        let port = |port: &Port| json!({"containerPort": port.inside, "protocol": if port.is_udp { "UDP" } else { "TCP" }});
        push(&mut own["ports"], task.ports.iter().map(port));
        push(&mut own["env"], [variable("NEAP_LOG_DIR", &format!("{ROOT}/logs"))]);
        push(&mut own["volumeMounts"], folders.iter().map(|folder| mount(folder, false)));
        push(&mut spec["volumes"], folders.iter().map(|folder| empty_volume(folder)));
        if let Some(mut keeper) = self.courier(KEEPER, "keep") {
            push(&mut keeper["args"], launch.outputs.iter().map(|output| literal(output.as_str()).into()));
            let names: String = task.values.iter().map(|name| format!("{name}/")).collect();
            push(&mut keeper["env"], (!names.is_empty()).then(|| variable(courier::VALUE_NAMES, &names)));
            push(
                &mut keeper["volumeMounts"],
                folders.iter().map(|folder| mount(folder, launch.instance.is_none())),
            );
            push(
                &mut keeper["env"],
                launch.instance.as_ref().map(|_| variable(courier::LOG_BYTES, &self.log_bytes.to_string())),
            );
            (keeper["restartPolicy"], keeper["terminationMessagePolicy"]) = ("Always".into(), "File".into());
            push(&mut spec["initContainers"], [keeper]);
        }
        let hands_in = if is_spark || courier::owes_files(launch) { HANDING_IN_SECONDS } else { 10 };
        spec["terminationGracePeriodSeconds"] = (launch.grace.0.div_ceil(1000) + hands_in).into();

        let mut made = Made {
            pod: self.object("Pod", "", pod),
            others: Vec::new(),
            lasting: Vec::new(),
            conf: Conf::default(),
        };
        self.add_secrets(&mut made);
        self.join_gang(&mut made);
        self.serve(&mut made);
        if let Program::Spark(spark) = &launch.program {
            self.make_driver(spark, &mut made);
        }
        made
    }

    /// What a task's pod and its executors' pods have in common.
    pub(super) fn shell(&self, name: &str, is_executor: bool) -> Value {
        let (launch, task) = (self.launch, self.launch.task());
        let wishes = task.pod.as_deref().cloned().unwrap_or_default();
        let of_runtime =
            if let Program::Spark(spark) = &launch.program { spark.runtime.as_ref() } else { None };
        let of_runtime = of_runtime
            .into_iter()
            .flat_map(|runtime| &runtime.spec.env)
            .map(|(name, value)| (name.as_str(), value.as_str()));
        let given = launch.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        // Python holds back output to a pipe, and the log would not be live.
        let plain: BTreeMap<_, _> =
            [("PYTHONUNBUFFERED", "1")].into_iter().chain(of_runtime).chain(given).collect();
        let plain = plain
            .into_iter()
            .filter(|(name, _)| !self.secrets.contains_key(*name))
            .map(|(name, value)| variable(name, value));
        let hidden = self.secrets.keys().enumerate().map(|(at, name)| {
            json!({"name": name, "valueFrom": {"secretKeyRef": {"name": pod_name(launch), "key": at.to_string()}}})
        });
        let shared = task.volumes.iter().enumerate().map(|(at, (path, volume))| {
            json!({"name": format!("volume-{at}"), "mountPath": path, "readOnly": volume.read_only})
        });
        // What an executor wrote there would never reach the driver, and so must fail.
        let mounts: Vec<_> = shared.chain([mount("work", is_executor)]).collect();
        let own = json!({
            "name": name,
            "image": task.image,
            "imagePullPolicy": wishes.pull_policy,
            "env": plain.chain(hidden).collect::<Vec<_>>(),
            "volumeMounts": mounts,
            "terminationMessagePolicy": if is_executor { "FallbackToLogsOnError" } else { "File" },
        });
        let volumes = task.volumes.values().enumerate().map(|(at, volume)| {
            let (kind, source) = match (&volume.claim, &volume.config_map) {
                (Some(claim), _) => ("persistentVolumeClaim", json!({"claimName": claim})),
                (_, Some(name)) => ("configMap", json!({"name": name})),
                _ => ("emptyDir", json!({"sizeLimit": volume.size.map(bytes)})),
            };
            json!({"name": format!("volume-{at}"), kind: source})
        });
        let sidecars = task.sidecars.iter().map(|(name, sidecar)| {
            let words = sidecar.run.iter().flat_map(Command::words);
            json!({
                "name": name,
                "image": sidecar.image,
                "restartPolicy": "Always",
                "command": words.map(|word| literal(&word)).collect::<Vec<_>>(),
                "env": sidecar.env.iter().map(|(name, value)| variable(name, value)).collect::<Vec<_>>(),
                "resources": requirements(&sidecar.size(), Some(sidecar.memory), self.settings),
                "volumeMounts": mounts,
            })
        });
        let fetch = self.courier("neap-fetch", "fetch").filter(|_| courier::Cargo::of(launch).has_any());
        // With no time on these, Kubernetes leaves the pod of a silent node alone, and `on_lost` decides.
        let patience = ["not-ready", "unreachable"].map(|state| {
            json!({"key": format!("node.kubernetes.io/{state}"), "operator": "Exists", "effect": "NoExecute"})
        });
        let mut spec = json!({
            "schedulerName": self.settings.name,
            "restartPolicy": "Never",
            "enableServiceLinks": false,
            "automountServiceAccountToken": false,
            "runtimeClassName": wishes.runtime_class,
            "securityContext": {"runAsUser": wishes.user, "runAsGroup": wishes.group, "fsGroup": wishes.group},
            "imagePullSecrets": self.pull_secret.as_ref().map(|_| [json!({"name": format!("{}-pull", pod_name(launch))})]),
            "tolerations": patience,
            "volumes": volumes.chain([empty_volume("work")]).collect::<Vec<_>>(),
            "initContainers": fetch.into_iter().chain(sidecars).collect::<Vec<_>>(),
            "containers": [own],
        });
        if launch.node.as_str() == KUBE_SCHEDULER {
            (spec["schedulerName"], spec["schedulingGates"]) =
                ("default-scheduler".into(), json!([{"name": GATE}]));
            let rules = task.placement.as_ref().map(|placement| placement.nodes.clone()).unwrap_or_default();
            placement::confine(&mut spec, &rules, &launch.plan.pools);
        }
        json!({"metadata": {"labels": wishes.labels, "annotations": wishes.annotations}, "spec": spec})
    }

    /// It must read what the task has written, whoever that runs as.
    fn courier(&self, name: &str, errand: &str) -> Option<Value> {
        let (image, url) = self.settings.courier.as_ref()?;
        let user = self.launch.task().pod.as_ref().and_then(|pod| pod.user).unwrap_or(0);
        Some(json!({
            "name": name,
            "image": image,
            "args": [courier::COMMAND, errand, "--"],
            "env": [variable(courier::URL, &format!("{url}/pods/{}/{}", self.launch.attempt, self.pass))],
            "securityContext": {"runAsUser": user},
            "volumeMounts": [mount("work", errand == "keep")],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }))
    }

    fn add_secrets(&self, made: &mut Made) {
        let values: BTreeMap<_, _> =
            self.secrets.values().enumerate().map(|(at, value)| (at.to_string(), value)).collect();
        made.others
            .extend((!values.is_empty()).then(|| self.object("Secret", "", json!({"stringData": values}))));
        made.others.extend(self.pull_secret.iter().map(|config| {
            self.object("Secret", "-pull", json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": config}}))
        }));
    }

    /// Every member owns the gang's Service, which so lasts until the last of them has gone.
    fn join_gang(&self, made: &mut Made) {
        let Some((host, domain)) = &self.launch.host else { return };
        (made.pod["spec"]["hostname"], made.pod["spec"]["subdomain"]) =
            (host.as_str().into(), domain.as_str().into());
        made.pod["metadata"]["labels"]["neap/gang"] = domain.as_str().into();
        let spec =
            json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"neap/gang": domain}});
        made.others.push(object("v1", "Service", (&self.namespace(), domain), json!({"spec": spec})));
    }
}
