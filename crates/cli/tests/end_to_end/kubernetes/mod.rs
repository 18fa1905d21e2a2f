//! Neap installed from its chart, on a real cluster of two nodes with two cores each.
//!
//! Each test has a cluster of its own from `scripts/kube-lab`, and moves into that cluster's network. With
//! `NEAP_TEST_KUBECONFIG`, they use that `kind` cluster instead; `NEAP_TEST_ADDRESS` is then this machine's for its pods.

mod faults;
mod isolation;
mod services;
mod spark;
mod tasks;
mod workflows;

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Neap, Outcome, PROGRAM, repository, until, within};

const BUSYBOX: &str = "lab.test/busybox:1";
const SPARK: &str = "lab.test/spark:1";
/// That of the tenant `default`.
const NAMESPACE: &str = "-n neap-default";

fn state() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("kube-lab")
}

#[track_caller]
fn lab(arguments: &[&str]) -> String {
    let mut lab = Command::new(repository().join("scripts/kube-lab"));
    let mutation = "--feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true";
    lab.env("KUBE_LAB_APISERVER_FLAGS", mutation)
        .env("KUBE_LAB_CONTROLLER_FLAGS", "--node-monitor-grace-period=25s");
    Outcome::of(lab.arg(state()).args(arguments)).expect(0).stdout.trim().into()
}

pub struct Kube {
    /// A client, logged in as the owner once Neap is installed.
    pub neap: Neap,
    is_lab: bool,
    kubeconfig: PathBuf,
    /// At which pods reach what a test serves.
    pub address: String,
    pub nodes: Vec<String>,
    _turn: File,
}

impl Kube {
    /// Whatever must be downloaded has to be before this.
    fn start(spark: Option<&Path>) -> Self {
        let turn = File::create(state().with_added_extension("lock")).unwrap();
        turn.lock().unwrap();
        if !state().join("images/pause.tar").exists() {
            lab(&["install"]);
        }
        lab(&["neap-image", PROGRAM]);
        spark.inspect(|home| _ = lab(&["spark-image", home.to_str().unwrap()]));
        let given = std::env::var_os("NEAP_TEST_KUBECONFIG");
        let (is_lab, kubeconfig) =
            (given.is_none(), given.map_or(state().join("run/admin.conf"), PathBuf::from));
        let address = if is_lab { "10.200.0.1".into() } else { std::env::var("NEAP_TEST_ADDRESS").unwrap() };
        let mut kube =
            Self { neap: Neap::untouched(), is_lab, kubeconfig, address, nodes: Vec::new(), _turn: turn };
        if is_lab {
            [["down"], ["up"]].iter().for_each(|verb| _ = lab(verb));
            rustix::thread::move_into_link_name_space(File::open(lab(&["network"])).unwrap().as_fd(), None)
                .unwrap();
        }
        for image in ["busybox", "neap"].into_iter().chain(spark.map(|_| "spark")) {
            match is_lab {
                true => _ = lab(&["load", image]),
                false => {
                    _ = Outcome::of(
                        Command::new("kind")
                            .args(["load", "image-archive"])
                            .arg(state().join(format!("images/{image}.tar"))),
                    )
                    .expect(0)
                }
            }
        }
        kube.nodes = kube.names("nodes -l !node-role.kubernetes.io/control-plane");
        kube
    }

    /// With SQLite on a volume.
    fn with_neap(spark: Option<&Path>) -> Self {
        let kube = Self::start(spark);
        kube.volume("neap", "system");
        kube.install(json!({}));
        kube
    }

    /// A folder that every account can write to, for the claim of this name.
    fn volume(&self, name: &str, namespace: &str) {
        let folder = self.neap.path(name);
        fs::create_dir(&folder).unwrap();
        Outcome::of(Command::new("chmod").arg("777").arg(&folder)).expect(0);
        self.create(&format!(
            "{{apiVersion: v1, kind: PersistentVolume, metadata: {{name: {name}}}, spec: {{capacity: {{storage: 50Gi}},
              accessModes: [ReadWriteOnce], hostPath: {{path: '{}'}}, claimRef: {{name: {name}, namespace: {namespace}}}}}}}",
            folder.display()
        ))
        .expect(0);
    }

    fn install(&self, values: Value) {
        let usual = json!({
            "image": "lab.test/neap:1",
            "service": {"type": "NodePort"},
            "resources": {"requests": {"cpu": 0}},
            "nodeSelector": {"kubernetes.io/hostname": self.nodes[0]},
            "settings": {"kubernetes": {"image": BUSYBOX, "start_timeout": "20s"}},
        });
        self.neap.write("usual.json", &usual.to_string());
        self.neap.write("values.json", &values.to_string());
        let chart = repository().join("chart");
        self.tool(&format!(
            "helm install neap {} -n system --create-namespace -f usual.json -f values.json",
            chart.display()
        ))
        .expect(0);
        self.ok("rollout status -n system deployment/neap --timeout=2m");
        let token = self.ok("get -n system secret/neap-keys -o go-template='{{.data.token | base64decode}}'");
        until(|| {
            self.neap
                .call_with_input(&format!("login --allow-plaintext http://{}", self.service("api")), &token)
                .code
                == 0
        });
    }

    /// Where one of the server's ports is.
    fn service(&self, port: &str) -> String {
        self.port_of("neap", port)
    }

    fn port_of(&self, service: &str, port: &str) -> String {
        let node =
            self.ok(&format!("get node {} -o jsonpath={{.status.addresses[0].address}}", self.nodes[0]));
        format!(
            "{node}:{}",
            self.ok(&format!(
                "get -n system service/{service} -o 'jsonpath={{.spec.ports[?(@.name==\"{port}\")].nodePort}}'"
            ))
        )
    }

    fn tool(&self, line: &str) -> Outcome {
        let words = shlex::split(line).unwrap();
        let mut tool = self.neap.program(state().join("tools/bin").join(&words[0]));
        Outcome::of(
            tool.args(&words[1..])
                .env("KUBECONFIG", &self.kubeconfig)
                .env("KUBECACHEDIR", self.neap.path("cache"))
                .env("NO_PROXY", "*"),
        )
    }

    /// Of `kubectl`.
    #[track_caller]
    fn ok(&self, arguments: &str) -> String {
        self.tool(&format!("kubectl {arguments}")).expect(0).stdout
    }

    fn create(&self, manifest: &str) -> Outcome {
        self.create_as("", manifest)
    }

    fn create_as(&self, options: &str, manifest: &str) -> Outcome {
        self.neap.write("object.yaml", &format!("---\n{manifest}"));
        self.tool(&format!("kubectl create {options} -f object.yaml"))
    }

    #[track_caller]
    fn items(&self, what: &str) -> Vec<Value> {
        self.tool(&format!("kubectl get {what} -o json")).expect(0).json()["items"]
            .as_array()
            .unwrap()
            .clone()
    }

    fn names(&self, what: &str) -> Vec<String> {
        self.items(what).iter().map(|item| item["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    /// The process of one of the server's pods.
    fn server_pid(&self, pod: &str) -> u32 {
        let pids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let holds = |pid: &u32, file: &str, text: &str| {
            fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|all| all.contains(text))
        };
        pids.into_iter()
            .find(|pid| {
                holds(pid, "environ", &format!("HOSTNAME={pod}\0")) && holds(pid, "cmdline", "neap\0server\0")
            })
            .unwrap()
    }

    /// Returns once a server answers again.
    fn kill_server(&self) {
        crate::harness::kill(
            self.server_pid(&self.names("-n system pods -l app.kubernetes.io/name=neap")[0]),
        );
        until(|| self.neap.call("get queues").code == 0);
    }

    #[track_caller]
    fn wait_for(&self, run: &str, text: &str) {
        within(300, || {
            self.neap.call(&format!("logs {run}")).stdout.contains(text)
                || self.neap.get(run)["ended_at"].is_string()
        });
        assert!(
            self.neap.ok(&format!("logs {run}")).contains(text),
            "{}{}",
            self.neap.ok(&format!("why {run}")),
            self.neap.ok(&format!("logs {run}"))
        );
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        until(|| {
            self.names(&format!("{NAMESPACE} pods,services,configmaps,secrets")) == ["kube-root-ca.crt"]
        });
        assert_eq!(self.neap.json("get queues default")["used"]["cpu"], "0");
    }
}

impl Drop for Kube {
    fn drop(&mut self) {
        // Or the client's own end would stop the server.
        _ = fs::remove_dir_all(&self.neap.home);
        if std::thread::panicking() {
            eprintln!(
                "{}",
                self.tool("kubectl get pods -A -o wide").stdout
                    + &self.tool("kubectl logs -n system -l app.kubernetes.io/name=neap").stdout
            );
        }
        if self.is_lab {
            lab(&["down"]);
        } else {
            self.tool("helm uninstall neap -n system");
            self.tool("kubectl delete namespace -l neap/scheduler=neap");
            self.tool("kubectl delete --ignore-not-found namespace/system pv/neap pv/data");
        }
    }
}
