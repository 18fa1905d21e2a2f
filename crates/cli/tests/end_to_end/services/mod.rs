//! Services with real processes, and real callers through the gateway.

mod gateway;
mod instances;
pub mod load;
mod real;
mod tenants;
mod upgrades;

use std::process::Command;

use serde_json::Value;

use crate::harness::{Neap, Outcome};

pub const WEB: &str = "web.default.localhost";

/// `programs/web.py`, which answers with its version and index.
fn web(version: &str, fields: &str) -> String {
    format!(
        "{{kind: Service, name: web, cpu: 0.1, run: [python3, $HERE/web.py, {version}, $HERE], {fields}}}"
    )
}

fn with_web(neap: Neap) -> Neap {
    neap.write("web.py", include_str!("../../programs/web.py"));
    neap
}

impl Neap {
    pub fn deploy(&self, manifests: &str) -> Outcome {
        self.write("applied.yaml", manifests);
        self.call("apply --wait applied.yaml")
    }

    #[track_caller]
    pub fn service(&self, name: &str) -> Value {
        self.json(&format!("get services {name}"))
    }

    /// One field of each of its instances.
    #[track_caller]
    pub fn members(&self, name: &str, field: &str) -> Vec<Value> {
        self.service(name)["members"].as_array().unwrap().iter().map(|member| member[field].clone()).collect()
    }

    #[track_caller]
    fn instance_pid(&self, name: &str, index: usize) -> u32 {
        self.members(name, "pid")[index].as_u64().unwrap() as u32
    }

    /// The address of the server's own gateway.
    fn gateway(&self) -> String {
        self.json("info")["http"].as_str().unwrap().into()
    }
}

/// `options` are `curl`'s. It prints the answer and its status.
pub fn curl(gateway: &str, url: &str, options: &[&str]) -> Command {
    let mut curl = Command::new("curl");
    curl.args([
        "-sS",
        "--noproxy",
        "*",
        "-m",
        "100",
        "-w",
        " %{http_code}",
        "--connect-to",
        &format!("::{gateway}"),
        url,
    ]);
    curl.args(options);
    curl
}

#[track_caller]
pub fn fetch(gateway: &str, url: &str, options: &[&str]) -> String {
    Outcome::of(&mut curl(gateway, url, options)).expect(0).stdout
}
