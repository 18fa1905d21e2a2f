//! The part of the harness that makes users and tenants. Each is a `Neap` of their own, logged in to the server.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Neap, Outcome, run_this_test_under};

/// Runs `body` as root, which it takes to start tasks under other accounts, if need be by running the test again.
pub fn as_root(body: impl FnOnce()) {
    if rustix::process::geteuid().is_root() {
        return body();
    }
    let path = format!("PATH={}", std::env::var("PATH").unwrap_or_default());
    let ways: [&[&str]; 2] =
        [&["unshare", "--map-auto", "--map-root-user"], &["sudo", "-n", "-E", "env", &path]];
    let command = |way: &[&str]| {
        let mut command = Command::new(way[0]);
        command.args(&way[1..]);
        command
    };
    let works = |way: &&[&str]| command(way).arg("true").output().is_ok_and(|output| output.status.success());
    let way = ways.into_iter().find(works).expect(
        "this test needs root: run it as root, allow `sudo -n`, or install `uidmap` and give your account \
         65,536 ids in /etc/subuid and /etc/subgid",
    );
    run_this_test_under(&mut command(way));
}

impl Neap {
    /// A server whose tenants' tasks can start. `settings` are more lines of its `config.yaml`. Needs `as_root`.
    pub fn for_tenants(settings: &str) -> Self {
        let neap = Self::with_settings(&format!("cpu: 4\ntenant_directory: $HERE/tenants\n{settings}"));
        fs::set_permissions(neap.path(""), Permissions::from_mode(0o755)).unwrap();
        neap
    }

    /// A copy, since the build's folders may lie where other accounts cannot go.
    pub fn share(&self, folder: &Path, name: &str) -> PathBuf {
        let copy = |how| Outcome::of(Command::new("cp").args(["-RT", how]).arg(folder).arg(self.path(name)));
        assert!(copy("-dl").code == 0 || copy("--force").code == 0);
        self.path(name)
    }

    /// Starts the server with this Spark, and with no way to install another.
    pub fn share_spark(&self, home: &Path) {
        let offline = [("PIP_NO_INDEX", "1"), ("PIP_FIND_LINKS", "")];
        Outcome::of(self.command("info").env("SPARK_HOME", self.share(home, "spark")).envs(offline))
            .expect(0);
    }

    /// A top-level queue with more `fields`, and a user of the same name who is its admin and whose work goes there.
    ///
    /// Its tasks run as `account`, such as `nobody` or `daemon`. They, and no others, can use the user's `$HERE`.
    pub fn tenant(&self, name: &str, account: &str, fields: &str) -> Self {
        self.apply(&format!(
            "{{kind: Queue, name: {name}, run_as: {account}, access: {{admins: {name}}}, {fields}}}"
        ))
        .expect(0);
        let user = self.user(name);
        Outcome::of(Command::new("chown").arg(account).arg(user.path(""))).expect(0);
        fs::set_permissions(user.path(""), Permissions::from_mode(0o700)).unwrap();
        user
    }

    /// `arguments` are those of `neap user add`.
    pub fn user(&self, arguments: &str) -> Self {
        let name = self.json(&format!("user add {arguments}"))["name"].clone();
        self.log_in(&self.ok(&format!("token create {name}")))
    }

    pub fn log_in(&self, token: &str) -> Self {
        Self::log_in_at(self.json("info")["url"].as_str().unwrap(), token)
    }

    pub fn log_in_at(url: &str, token: &str) -> Self {
        let user = Self::untouched();
        user.call_with_input(&format!("login --allow-plaintext {url}"), token).expect(0);
        user
    }

    pub fn apply(&self, manifests: &str) -> Outcome {
        self.write("applied.yaml", manifests);
        self.call("apply applied.yaml")
    }

    pub fn call_with_input(&self, arguments: &str, input: &str) -> Outcome {
        self.write("input", input);
        let outcome = Outcome::of(self.command(arguments).stdin(fs::File::open(self.path("input")).unwrap()));
        fs::remove_file(self.path("input")).unwrap();
        outcome
    }

    /// The files under the home that hold this text.
    pub fn stored_copies(&self, text: &str) -> Vec<String> {
        let grep = Outcome::of(Command::new("grep").args(["-rlaF", "-Dskip", "--", text]).arg(&self.home));
        assert!(grep.code < 2, "{grep:?}");
        grep.stdout.lines().map(String::from).collect()
    }
}
