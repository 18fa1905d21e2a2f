//! Real clusters and stores on loopback, each of which ends with its test.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;

use super::{PROGRAMS, QUICK, kept, spark_home};
use crate::harness::{Outcome, until};

pub struct Server {
    process: Child,
    pub directory: TempDir,
}

impl Server {
    fn start(command: &mut Command) -> Self {
        let directory = tempfile::tempdir().unwrap();
        command.current_dir(&directory).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        command
            .env("SPARK_LOCAL_IP", "127.0.0.1")
            .stderr(File::create(directory.path().join("log")).unwrap());
        Self { process: command.spawn().unwrap(), directory }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    #[track_caller]
    fn until(mut self, mut is_ready: impl FnMut(&Self) -> bool) -> Self {
        until(|| {
            assert!(self.process.try_wait().unwrap().is_none(), "{}", self.log());
            is_ready(&self)
        });
        self
    }

    /// The word that follows `text` in its log.
    fn logged(&self, text: &str) -> Option<String> {
        Some(self.log().split_once(text)?.1.split_once('\n')?.0.trim_end_matches('.').into())
    }

    fn line(&mut self) -> String {
        let line = BufReader::new(self.process.stdout.as_mut().unwrap()).lines().next();
        line.unwrap_or_else(|| panic!("{}", self.log())).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        _ = rustix::process::kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        _ = self.process.wait();
    }
}

fn java(jars: &Path) -> Command {
    let mut java = Command::new("java");
    // Containers and executors are started with this very Java.
    let program =
        Outcome::of(Command::new("sh").args(["-c", "readlink -f $(command -v java)"])).expect(0).stdout;
    java.env("JAVA_HOME", program.trim_end().trim_end_matches("/bin/java"));
    java.args(QUICK.split(' '))
        .args(["-Xmx512m", "--add-opens=java.base/java.lang=ALL-UNNAMED", "-cp"])
        .arg(jars.join("*"));
    java
}

fn curl(arguments: &[&str]) -> Outcome {
    Outcome::of(Command::new("curl").args(["--silent", "--fail", "--noproxy", "*"]).args(arguments))
}

pub fn free_ports<const N: usize>() -> [u16; N] {
    [(); N]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().port())
}

pub enum Cluster {
    Standalone { master: Server, _worker: Server },
    Yarn(Server),
}

impl Cluster {
    pub fn standalone(version: &str) -> Self {
        let home = spark_home(version);
        let daemon = |class: &str, more: &[&str]| {
            let mut java = java(&home.join("jars"));
            java.env("SPARK_HOME", &home)
                .env("SPARK_SCALA_VERSION", if version < "4" { "2.12" } else { "2.13" });
            java.arg(format!("org.apache.spark.deploy.{class}"));
            Server::start(java.args(["--host", "127.0.0.1", "--port", "0", "--webui-port", "0"]).args(more))
        };
        let master = daemon("master.Master", &[]).until(|master| master.log().contains("state: ALIVE"));
        let url = master.logged("Starting Spark master at ").unwrap();
        let worker = daemon("worker.Worker", &["-c", "2", "-m", "4g", "-d", "work", &url]);
        Self::Standalone {
            master,
            _worker: worker.until(|worker| worker.log().contains("Successfully registered")),
        }
    }

    pub fn yarn(settings: &[&str]) -> Self {
        let fetch = |folder: &Path| {
            let mut maven = Command::new("mvn");
            maven.args(["--quiet", "--batch-mode", "--file", PROGRAMS, "dependency:copy-dependencies"]);
            Outcome::of(maven.arg(format!("-DoutputDirectory={}", folder.display()))).expect(0);
        };
        let mut yarn = Server::start(
            java(&kept("yarn-3.4.2", fetch)).arg(format!("{PROGRAMS}/Yarn.java")).args(settings),
        );
        assert_eq!(yarn.line(), "ready");
        Self::Yarn(yarn)
    }

    /// The fields of its `kind: Cluster` that say where it is.
    pub fn fields(&self) -> String {
        match self {
            Self::Standalone { master, .. } => {
                format!("master: '{}'", master.logged("Starting Spark master at ").unwrap())
            }
            Self::Yarn(yarn) => {
                format!(
                    "master: yarn, hadoop_conf: {}/conf, yarn_queue: etl, node_label: fast",
                    yarn.directory.path().display()
                )
            }
        }
    }

    /// Whether the cluster itself holds that the application of one of Neap's attempts has ended.
    pub fn has_ended(&mut self, attempt: &Value) -> bool {
        let id = attempt["application"].as_str().unwrap();
        match self {
            Self::Standalone { master, .. } => {
                let port = master.logged("service 'MasterUI' on port ").unwrap();
                let state = curl(&[&format!("http://127.0.0.1:{port}/json/")]).expect(0).json();
                let has_it = state["completedapps"].as_array().unwrap().iter().any(|other| other["id"] == id);
                has_it && state["coresused"] == 0
            }
            Self::Yarn(yarn) => {
                writeln!(yarn.process.stdin.as_ref().unwrap(), "{id}").unwrap();
                let line = yarn.line();
                let state = line.strip_prefix("root.etl ").expect(&line);
                ["FINISHED", "FAILED", "KILLED"].contains(&state)
            }
        }
    }
}

/// SeaweedFS, with the bucket `lake`.
pub struct S3 {
    _server: Server,
    pub endpoint: String,
}

impl S3 {
    pub const KEY: &str = "the-access-key";
    pub const SECRET: &str = "the-hidden-key";

    pub fn install() -> PathBuf {
        super::conda_package("seaweedfs=4").join("bin/weed")
    }

    pub fn start_at(program: &Path, address: &str) -> Self {
        let mut weed = Command::new(program);
        let ports = free_ports::<8>();
        let parts = ["s3", "master", "volume", "filer"]
            .map(|part| [format!("{part}.port"), format!("{part}.port.grpc")]);
        weed.arg("server")
            .args(parts.concat().iter().zip(ports).map(|(name, port)| format!("-{name}={port}")));
        let options = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none \
            -master.volumeSizeLimitMB=64 -volume.max=100 -filer -filer.localSocket=filer.sock \
            -s3 -s3.port.iceberg=0 -s3.iam=false -s3.localSocket=s3.sock";
        let keys = [("AWS_ACCESS_KEY_ID", Self::KEY), ("AWS_SECRET_ACCESS_KEY", Self::SECRET)];
        weed.args(options.split(' '))
            .arg(format!("-s3.ip.bind={address}"))
            .envs(keys)
            .env("AWS_EC2_METADATA_DISABLED", "true");
        let s3 =
            Self { _server: Server::start(&mut weed), endpoint: format!("http://{address}:{}", ports[0]) };
        until(|| s3.call("PUT", "lake").code == 0);
        s3
    }

    /// An empty object. This `curl` would sign a path with `=` as S3 does not.
    pub fn put(&self, path: &str) {
        self.call("PUT", &path.replace('=', "%3D")).expect(0);
    }

    pub fn call(&self, method: &str, path: &str) -> Outcome {
        let (keys, url) = (format!("{}:{}", Self::KEY, Self::SECRET), format!("{}/{path}", self.endpoint));
        curl(&[
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            &keys,
            "-Hx-amz-content-sha256:UNSIGNED-PAYLOAD",
            "-X",
            method,
            &url,
        ])
    }
}

/// A Redis with an empty JuiceFS volume whose blocks lie in `blocks`, and its URL.
///
/// The `juicefs` program is in no package registry, so the two records that it would write are written here.
pub fn juicefs_volume() -> (Server, String) {
    let [port] = free_ports();
    let redis = Server::start(Command::new("redis-server").args([
        "--bind",
        "127.0.0.1",
        "--port",
        &port.to_string(),
    ]));
    let redis = redis.until(|_| TcpStream::connect(("127.0.0.1", port)).is_ok());
    let format = serde_json::json!({
        "Name": "volume", "UUID": "11111111-2222-4333-8444-555555555555", "MetaVersion": 1, "BlockSize": 4096,
        "Storage": "file", "Bucket": format!("{}/blocks/", redis.directory.path().display()),
    });
    let (mode, links, length, parent) = (0x2000_u16 | 0o777, 2_u32, 4096_u64, 1_u64);
    let root = [
        &[0][..],
        &mode.to_be_bytes(),
        &[0; 44],
        &links.to_be_bytes(),
        &length.to_be_bytes(),
        &[0; 4],
        &parent.to_be_bytes(),
    ];
    for (key, value) in [("setting", format.to_string().into_bytes()), ("i1", root.concat())] {
        let file = redis.directory.path().join(key);
        fs::write(&file, value).unwrap();
        let mut set = Command::new("redis-cli");
        Outcome::of(set.args(["-p", &port.to_string(), "-x", "set", key]).stdin(File::open(file).unwrap()))
            .expect(0);
    }
    (redis, format!("redis://127.0.0.1:{port}/0"))
}
