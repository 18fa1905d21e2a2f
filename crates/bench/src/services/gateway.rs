//! Requests through `neap gateway` and through HAProxy, each with one thread, to the same nginx.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::benchmark::Setting;
use crate::neap::Neap;
use crate::peers::haproxy;
use crate::report::{Comparison, Row, Target, Timing};
use crate::timing::{self, interleaved_medians};

const NGINX: &str = r#"daemon off; master_process off; user root; pid nginx.pid; events {}
http {
  access_log off; keepalive_requests 10000000;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  server { listen 127.0.0.1:{{ port }}; return 200 "ok\n"; }
}"#;
/// The harness has a network of its own.
const DOORS: [&str; 2] = ["127.0.0.1:8081", "127.0.0.1:8082"];
/// Medians are taken of the time for so many requests.
const REQUESTS: usize = 1_000_000;

struct Proxy(Child);

impl Proxy {
    fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdin(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn requests(setting: &Setting) -> Result<Row> {
    let (neap, directory, programs) =
        (Neap::warm(setting)?, setting.empty_directory()?, haproxy::folder(setting));
    let service = json!({
        "kind": "Service", "name": "web", "public": true, "ports": ["http"], "config": {"nginx.conf": NGINX}, "env": {"LD_LIBRARY_PATH": programs},
        "run": [programs.join("nginx"), "-p", ".", "-c", "nginx.conf", "-e", "stderr"],
    });
    fs::write(directory.join("web.json"), service.to_string())?;
    neap.time(&["apply", "--wait", &directory.join("web.json").to_string_lossy()])?;
    let service = neap.connect()?.get("/api/v1/services/web")?.json()?;
    let (host, backend) =
        service["host"].as_str().zip(service["endpoints"][0].as_str()).context("nginx is not ready")?;
    // As the gateway does, it tells the service who is calling.
    let rules = format!(
        "global\n nbthread 1\n maxconn 400\nlisten web\n mode http\n http-reuse always\n option forwardfor\n bind {}\n server nginx {backend}\n",
        DOORS[1]
    );
    fs::write(directory.join("haproxy.cfg"), rules)?;
    let _proxies = [
        Proxy::start(neap.command().args(["gateway", "--threads", "1", "--listen", DOORS[0]]))?,
        Proxy::start(haproxy::command(setting, "haproxy").arg("-f").arg(directory.join("haproxy.cfg")))?,
    ];
    std::thread::sleep(Duration::from_secs(1));
    let (samples, length) = setting.scale((7, "-d4s"), (1, "-d1s"));
    let call = |door: &str| {
        let options = ["-t1", "-c64", length, "-H", &format!("Host: {host}"), &format!("http://{door}/")];
        let report = timing::run(haproxy::command(setting, "wrk").args(options))?.stdout;
        ensure!(
            !report.contains("Non-2xx") && !report.contains("Socket errors"),
            "requests failed:\n{report}"
        );
        let rate =
            report.lines().find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse::<f64>().ok());
        Ok(Duration::try_from_secs_f64(REQUESTS as f64 / rate.context("wrk gave no rate")?)?)
    };
    let (own, peers) = interleaved_medians(samples, || call(DOORS[0]), || call(DOORS[1]))?;
    let comparison = Comparison {
        work: "HTTP through the gateway, with one thread".into(),
        target: Target::AtLeastPercent(100.0),
        neap: Timing { tasks: REQUESTS, took: own },
        baseline_name: "HAProxy".into(),
        baseline: Timing { tasks: REQUESTS, took: peers },
        hyperqueue: None,
        nomad: None,
    };
    Ok(comparison.row())
}
