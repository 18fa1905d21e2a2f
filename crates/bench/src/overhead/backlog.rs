//! What waiting work costs a whole server, which holds each run's definition beside its place in line.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::benchmark::Setting;
use crate::http;
use crate::neap::Neap;
use crate::processes::Snapshot;
use crate::report::Row;

const TASKS_IN_A_JOB: usize = 10;

pub fn in_a_server(setting: &Setting) -> Result<Row> {
    let (jobs, neap) = (setting.scale(100_000, 5000), Neap::warm(setting)?);
    neap.time(&["cordon", "local"])?;
    let mut connections = (0..8).map(|_| neap.connect()).collect::<Result<Vec<_>>>()?;
    let pids = neap.server_and_keeper()?;
    let resident_mib = || Snapshot::take(&pids).map(|now| now.since(&now).resident_mib);
    let before = resident_mib()?;
    http::post_all(&mut connections, "/api/v1/runs", jobs, |job| {
        let (name, memory) = (format!("job-{job}"), format!("{}Mi", 64 + job % 200));
        let run = ["python3", "work.py", "--part", "{{ index }}"];
        json!({"manifest": {"kind": "Job", "name": name, "run": run, "count": TASKS_IN_A_JOB, "memory": memory}}).to_string()
    })?;
    let of_job = ((resident_mib()? - before) * f64::from(1 << 20)) as usize / jobs;
    let queue = connections[0].get("/api/v1/queues")?.json()?;
    ensure!(queue[0]["waiting"] == jobs * TASKS_IN_A_JOB, "not all of them wait: {queue}");
    Ok(Row {
        work: format!("Memory of a waiting task in a server that has {jobs} jobs of {TASKS_IN_A_JOB}"),
        neap: format!("{} bytes; {of_job} for each job", of_job / TASKS_IN_A_JOB),
        baseline: "–".into(),
        ratio: "–".into(),
        target: "< 1024 bytes".into(),
        is_met: Some(of_job / TASKS_IN_A_JOB < 1024),
        hyperqueue: None,
        nomad: None,
    })
}
