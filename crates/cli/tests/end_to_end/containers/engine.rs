//! A real container engine of a test's own, from `scripts/engine-lab`, with a small image.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Outcome, repository, run_this_test_under, until};

/// BusyBox. It works in `/bin`, has `FROM_IMAGE=yes`, and by itself prints "its own command".
pub const IMAGE: &str = "lab.test/busybox:1";
/// On the engine's own network.
pub const REGISTRY: &str = "127.0.0.1:5000";
pub const LOGIN: (&str, &str) = ("ann", "sesame");

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Podman,
    Docker,
}

/// Make it before the `Neap` that uses it, so that it ends after that.
pub struct Engine {
    lab: Child,
    directory: TempDir,
}

/// An engine needs more than the root of a user namespace.
pub fn as_real_root(body: impl FnOnce()) {
    if rustix::process::geteuid().is_root() {
        return body();
    }
    let path = format!("PATH={}", std::env::var("PATH").unwrap_or_default());
    run_this_test_under(Command::new("sudo").args(["-n", "-E", "env", &path]));
}

fn lab(state: &Path, verb: &str) -> Command {
    let mut lab = Command::new(repository().join("scripts/engine-lab"));
    lab.arg(state).arg(verb);
    lab
}

/// The folder with Docker and the registry.
fn unpacked() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("engines");
    let lock = File::create(folder.with_added_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join("dockerd").exists() {
        Outcome::of(&mut lab(&folder, "unpack")).expect(0);
    }
    folder
}

impl Engine {
    /// With `IMAGE`. Needs `as_real_root`.
    pub fn start(kind: Kind) -> Self {
        Self::start_with(kind, false)
    }

    pub fn with_registry(kind: Kind) -> Self {
        Self::start_with(kind, true)
    }

    fn start_with(kind: Kind, has_registry: bool) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut lab = lab(directory.path(), if kind == Kind::Docker { "docker" } else { "podman" });
        if kind == Kind::Docker || has_registry {
            lab.env("PATH", format!("{}:{}", unpacked().display(), std::env::var("PATH").unwrap()));
        }
        lab.envs(has_registry.then(|| ("REGISTRY_LOGIN", format!("{}:{}", LOGIN.0, LOGIN.1))));
        let mut engine = Self { lab: lab.stdin(Stdio::piped()).spawn().unwrap(), directory };
        until(|| {
            assert!(engine.lab.try_wait().unwrap().is_none(), "the engine did not start");
            engine.call("GET", "_ping", &[]).code == 0
        });
        let pack = "mkdir -p root/bin root/tmp; chmod -R a+rX root; chmod 1777 root/tmp; cp $(command -v busybox) root/bin
            for name in $(busybox --list); do [ $name = busybox ] || ln -s busybox root/bin/$name; done
            tar cf root.tar -C root .";
        Outcome::of(Command::new("sh").args(["-ec", pack]).current_dir(&engine.directory)).expect(0);
        engine.import(IMAGE);
        engine
    }

    pub fn socket(&self) -> PathBuf {
        self.directory.path().join("engine.sock")
    }

    /// A server's `config.yaml`, with `more` fields of `containers`.
    pub fn settings(&self, more: &str) -> String {
        format!("cpu: 4\ncontainers: {{engine: '{}', {more}}}", self.socket().display())
    }

    fn call(&self, method: &str, path: &str, more: &[&str]) -> Outcome {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "-m", "100", "-X", method, "--unix-socket"]);
        Outcome::of(
            curl.arg(self.socket())
                .args(more)
                .arg(format!("http://engine/{path}"))
                .current_dir(&self.directory),
        )
    }

    /// Gives the engine an image like `IMAGE`, of this name.
    pub fn import(&self, name: &str) {
        let changes = [
            "ENV+PATH%3D/bin",
            "ENV+FROM_IMAGE%3Dyes",
            "WORKDIR+/bin",
            "ENTRYPOINT+%5B%22echo%22,%22its+own%22%5D",
            "CMD+%5B%22command%22%5D",
        ];
        let path = format!("images/create?fromSrc=-&repo={name}&changes={}", changes.join("&changes="));
        self.call("POST", &path, &["-HContent-Type:application/x-tar", "--data-binary", "@root.tar"])
            .expect(0);
    }

    /// Puts such an image into the registry and not into the engine, and returns its whole name.
    pub fn publish(&self, name: &str) -> String {
        let image = format!("{REGISTRY}/{name}");
        self.import(&image);
        let login = URL_SAFE.encode(json!({"username": LOGIN.0, "password": LOGIN.1}).to_string());
        let pushed =
            self.call("POST", &format!("images/{image}/push"), &[&format!("-HX-Registry-Auth:{login}")]);
        assert!(pushed.code == 0 && !pushed.stdout.contains("error"), "{pushed:?}");
        self.call("DELETE", &format!("images/{image}"), &[]).expect(0);
        image
    }

    /// As `docker login` by the engine's own user would.
    pub fn log_in(&self) {
        let config =
            json!({"auths": {REGISTRY: {"auth": STANDARD.encode(format!("{}:{}", LOGIN.0, LOGIN.1))}}});
        fs::create_dir_all(self.directory.path().join(".docker")).unwrap();
        fs::write(self.directory.path().join(".docker/config.json"), config.to_string()).unwrap();
    }

    /// All that it has, each as it describes it.
    pub fn containers(&self) -> Vec<Value> {
        let listed = self.call("GET", "containers/json?all=1", &[]).expect(0).json();
        let describe = |one: &Value| {
            self.call("GET", &format!("containers/{}/json", one["Id"].as_str().unwrap()), &[]).json()
        };
        listed.as_array().unwrap().iter().map(describe).collect()
    }

    /// A page, from the network in which the engine publishes ports.
    pub fn fetch(&self, address: &str) -> String {
        let pid = fs::read_to_string(self.directory.path().join("pid")).unwrap();
        let curl = ["curl", "-sS", "--noproxy", "*", "-m", "20", address];
        Outcome::of(Command::new("nsenter").args(["--net", "--target", pid.trim()]).args(curl))
            .expect(0)
            .stdout
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.directory.path().join("engine.log")).unwrap_or_default();
            log.lines().rev().take(10).for_each(|line| eprintln!("{line}"));
        }
        drop(self.lab.stdin.take());
        _ = self.lab.wait();
    }
}
