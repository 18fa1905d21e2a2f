//! A real control plane from `scripts/kube-lab`, with nodes that are only objects.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};
use serde_json::json;

use crate::benchmark::Setting;
use crate::http::{self, Connection};
use crate::neap::Neap;
use crate::peers::Peer;
use crate::{processes, timing};

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/kube-lab");
pub const SERVER: &str = "10.200.0.1:6443";
/// That of Neap's tenant `default`.
pub const NAMESPACE: &str = "neap-default";
pub const IMAGE: &str = "lab.test/busybox:1";
const CONNECTIONS: usize = 64;

fn lab(state: &Path) -> Command {
    let mut lab = Command::new(LAB);
    lab.arg(state).env("KUBE_LAB_CONTROLLER_FLAGS", "--node-monitor-grace-period=1h");
    lab
}

pub fn install(directory: &Path) -> Result<()> {
    timing::run(lab(directory).arg("install")).map(drop)
}

pub fn pods(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods")
}

pub fn until(mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(300);
    while !holds()? {
        ensure!(Instant::now() < deadline, "the cluster never came to what was waited for");
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

pub fn signal(pid: u32, signal: Signal) -> Result<()> {
    Ok(rustix::process::kill_process(Pid::from_raw(pid as i32).context("there is no such process")?, signal)?)
}

/// The thread that starts it is in its network until it is dropped.
pub struct Cluster {
    state: PathBuf,
    own_network: File,
    /// Killed at the end, since no pod of a fake node ever stops.
    servers: Vec<u32>,
}

impl Cluster {
    pub fn with_fake_nodes(setting: &Setting, count: usize) -> Result<Self> {
        let cluster = Self::start(setting, 0, "")?;
        let size = json!({"cpu": "32", "memory": "128Gi", "pods": "110"});
        let status = json!({"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]});
        let node =
            |number| json!({"metadata": {"name": format!("fake-{number}")}, "status": status}).to_string();
        http::post_all(&mut cluster.connections()?, "/api/v1/nodes", count, node)?;
        let mut connection = cluster.connect()?;
        until(|| Ok(!connection.get("/api/v1/nodes")?.has("not-ready")))?;
        Ok(cluster)
    }

    pub fn start(setting: &Setting, real_nodes: usize, flags: &str) -> Result<Self> {
        let state = Peer::Kubernetes.directory(&setting.tools);
        let cluster =
            Self { state, own_network: File::open("/proc/thread-self/ns/net")?, servers: Vec::new() };
        timing::run(
            lab(&cluster.state).env("KUBE_LAB_APISERVER_FLAGS", flags).args(["up", &real_nodes.to_string()]),
        )?;
        let network = File::open(timing::run(lab(&cluster.state).arg("network"))?.stdout.trim())?;
        rustix::thread::move_into_link_name_space(network.as_fd(), None)?;
        Ok(cluster)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.state.join("run/admin.conf")
    }

    pub fn connect(&self) -> Result<Connection> {
        let tokens = fs::read_to_string(self.state.join("run/tokens.csv"))?;
        Connection::open_securely(SERVER.parse()?, tokens.split(',').next(), &self.state.join("run/ca.crt"))
    }

    /// Each has shaken hands already.
    pub fn connections(&self) -> Result<Vec<Connection>> {
        (0..CONNECTIONS)
            .map(|_| self.connect().and_then(|mut one| one.get("/version").map(|_| one)))
            .collect()
    }

    pub fn scheduler(&self) -> Result<u32> {
        processes::with_argument("scheduler.yaml")
    }

    /// With the pods that the chart would have it make, once its tenant's namespace takes them.
    pub fn neap(&mut self, setting: &Setting, has_courier: bool) -> Result<Neap> {
        let courier = if has_courier {
            "neap_image: 'lab.test/neap:1', url: 'http://neap.system.svc:7070'"
        } else {
            ""
        };
        let neap = Neap::on_kubernetes(
            setting,
            &format!("kubernetes: {{image: '{IMAGE}', {courier}}}"),
            &self.kubeconfig(),
        )?;
        self.servers.push(neap.pid()?);
        let mut connection = self.connect()?;
        let quota = format!("/api/v1/namespaces/{NAMESPACE}/resourcequotas");
        until(|| Ok(connection.get(&quota)?.has("\"used\"")))?;
        Ok(neap)
    }

    /// From the start of `work` until a watch has seen so many more pods that the selector takes.
    pub fn time_until(
        &self,
        count: usize,
        selector: &'static str,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Duration> {
        let mut connection = self.connect()?;
        let mut version = connection.get("/api/v1/pods?limit=1")?.json()?["metadata"]["resourceVersion"]
            .as_str()
            .unwrap_or_default()
            .to_string();
        let watch = move || {
            let mut seen = HashSet::new();
            // In a burst the API server ends such a watch without a word.
            while seen.len() < count {
                let path =
                    format!("/api/v1/pods?watch=true&fieldSelector={selector}&resourceVersion={version}");
                connection.follow(&path, |line| {
                    let field = |name: &str| line.split_once(name)?.1.split('"').next().map(String::from);
                    seen.extend(field("\"uid\":\"").filter(|_| line.starts_with("{\"type\":\"ADDED\"")));
                    version = field("\"resourceVersion\":\"").unwrap_or(version.clone());
                    seen.len() < count
                })?;
            }
            anyhow::Ok(Instant::now())
        };
        let (watcher, start) = (std::thread::spawn(watch), Instant::now());
        work()?;
        Ok(watcher.join().ok().context("the watch panicked")?? - start)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.servers.iter().for_each(|pid| _ = signal(*pid, Signal::KILL));
        _ = rustix::thread::move_into_link_name_space(self.own_network.as_fd(), None);
        if let Err(error) = timing::run(lab(&self.state).arg("down")) {
            eprintln!("A cluster may disturb the samples that follow: {error:#}");
        }
    }
}
