//! What the engine is told of a task's container. It is pure, and the whole list of what a task can have.

use std::net::Ipv4Addr;
use std::path::Path;

use neap_model::{DATA, Launch, Program};
use neap_spec::Port;
use serde_json::{Map, Value, json};

use crate::Environment;

/// As in a pod.
const WORK: &str = "/neap/work";
pub const LOGS: &str = "/neap/logs";
/// Processes and threads of a tenant's task. The machine's own supply is shared by all.
const TENANTS_PROCESSES: u32 = 8192;

/// If it runs in a container. Neap's own program does not, whatever image the run names.
pub fn image_of(launch: &Launch) -> Option<&str> {
    matches!(launch.program, Program::Command(_)).then(|| launch.task().image.as_deref()).flatten()
}

/// A task that has no files of Neap's runs where its image says.
pub fn working_directory(launch: &Launch) -> Option<&'static str> {
    (launch.has_files() || !launch.outputs.is_empty() || !launch.task().values.is_empty()).then_some(WORK)
}

/// A task's own, or those of an instance.
fn ports(launch: &Launch) -> Vec<Port> {
    let of_instance = launch
        .instance
        .iter()
        .zip(&launch.plan.serving)
        .flat_map(|(instance, serving)| instance.ports.iter().zip(serving.inner_ports(&instance.ports)));
    let of_instance = of_instance.map(|(outside, inside)| Port {
        address: None,
        outside: Some(*outside),
        inside,
        is_udp: false,
    });
    launch.task().ports.iter().copied().chain(of_instance).collect()
}

pub struct Description<'a> {
    pub launch: &'a Launch,
    pub image_id: &'a str,
    pub environment: &'a Environment,
    /// The task's folders on this machine.
    pub work: &'a Path,
    pub logs: &'a Path,
    /// One for each of its volumes.
    pub volumes: &'a [std::path::PathBuf],
    pub network: Option<&'a str>,
}

/// The ids of those that it holds. Neap's variable comes after any of the manifest's.
pub fn gpus(launch: &Launch) -> Vec<&str> {
    let holds_any = launch.resources.named.keys().any(|name| name.as_str() == "gpu");
    let ids = launch.env.iter().rfind(|(name, _)| holds_any && name == "NEAP_DEVICES_GPU");
    ids.into_iter().flat_map(|(_, ids)| ids.split_terminator(',')).collect()
}

impl Description<'_> {
    pub fn json(&self) -> Value {
        let (launch, task) = (self.launch, self.launch.task());
        let (pod, account) =
            (task.pod.as_deref().cloned().unwrap_or_default(), &launch.plan.identity.account);
        let user = match (account, pod.user, pod.group) {
            (Some(account), ..) => Some(format!("{}:{}", account.uid, account.gid)),
            (None, Some(user), Some(group)) => Some(format!("{user}:{group}")),
            (None, user, _) => user.map(|user| user.to_string()),
        };
        let mut labels = pod.labels;
        labels.insert("neap.attempt".into(), launch.attempt.to_string());
        labels.insert("neap.queue".into(), launch.plan.workflow.queue.to_string());
        let exposed: Map<_, _> =
            ports(launch).iter().map(|port| (port.inside_with_protocol(), json!({}))).collect();
        let words = if let Program::Command(words) = &launch.program { &words[..] } else { &[] };
        json!({
            "Image": self.image_id,
            "Entrypoint": (!words.is_empty()).then_some(words),
            "Env": self.variables(),
            "WorkingDir": working_directory(launch),
            "User": user,
            "Labels": labels,
            "ExposedPorts": exposed,
            "AttachStdout": true,
            "AttachStderr": true,
            "HostConfig": self.host(),
        })
    }

    fn variables(&self) -> Vec<String> {
        let (mut variables, gpus) = (self.environment.clone(), gpus(self.launch));
        // NVIDIA's runtime gives a container what this names, and its images name all.
        let visible = if gpus.is_empty() { "void".into() } else { gpus.join(",") };
        variables.insert("NVIDIA_VISIBLE_DEVICES".into(), visible);
        if !gpus.is_empty() {
            // Inside, they are numbered anew.
            variables.remove("CUDA_VISIBLE_DEVICES");
        }
        variables.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    fn host(&self) -> Value {
        let (launch, task) = (self.launch, self.launch.task());
        let bind = |source: &Path, target: &str, is_read_only: bool| json!({"Type": "bind", "Source": source, "Target": target, "ReadOnly": is_read_only});
        let volumes = task.volumes.iter().zip(self.volumes);
        let volumes = volumes.map(|((target, volume), source)| bind(source, target, volume.read_only));
        let data = launch
            .instance
            .iter()
            .flat_map(|instance| &instance.volume)
            .map(|volume| bind(volume.as_ref(), DATA, false));
        let mounts: Vec<_> = [bind(self.work, WORK, false), bind(self.logs, LOGS, false)]
            .into_iter()
            .chain(volumes)
            .chain(data)
            .collect();
        let mut bindings = std::collections::BTreeMap::<_, Vec<_>>::new();
        for port in ports(launch) {
            bindings.entry(port.inside_with_protocol()).or_default().push(json!({
                "HostIp": port.address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
                "HostPort": port.outside.map(|port| port.to_string()).unwrap_or_default(),
            }));
        }
        let memory = launch.memory_limit.map(|limit| limit.0);
        let mut host = json!({
            "Mounts": mounts,
            "PortBindings": bindings,
            "NetworkMode": self.network.unwrap_or("bridge"),
            "Memory": memory,
            "MemorySwap": memory,
            // A share and never a limit, as in a pod.
            "CpuShares": (launch.resources.cpu.0 * 1024 / 1000).clamp(2, 262_144),
            // The keeper has its output, with secrets hidden.
            "LogConfig": {"Type": "none"},
            "CapDrop": ["MKNOD", "NET_RAW"],
        });
        if let Some(account) = &launch.plan.identity.account {
            (host["CapDrop"], host["SecurityOpt"]) = (json!(["ALL"]), json!(["no-new-privileges"]));
            host["GroupAdd"] = account.groups.iter().map(u32::to_string).collect();
            host["PidsLimit"] = TENANTS_PROCESSES.into();
        }
        if let ids @ [_, ..] = &gpus(launch)[..] {
            host["DeviceRequests"] =
                json!([{"Driver": "nvidia", "DeviceIDs": ids, "Capabilities": [["gpu"]]}]);
        }
        host
    }
}
