//! What it costs to leave a server running with nothing to do.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::benchmark::Setting;
use crate::neap::Neap;
use crate::peers::nomad::Nomad;
use crate::processes::{Snapshot, Usage};
use crate::report::{Row, three_digits};

const MEMORY_TARGET_MIB: f64 = 30.0;

/// For the job's own clearing up.
const SETTLING: Duration = Duration::from_secs(2);

pub fn after_one_job(setting: &Setting) -> Result<Row> {
    let seconds = setting.scale(10, 2);
    let agent = Nomad::warm(setting)?;
    let server = Neap::warm(setting)?;
    let (neap_pids, nomad_pids) = (server.server_and_keeper()?, [agent.pid()]);
    sleep(SETTLING);
    let (neap_before, nomad_before) = (Snapshot::take(&neap_pids)?, Snapshot::take(&nomad_pids)?);
    sleep(Duration::from_secs(seconds));
    let neap = Snapshot::take(&neap_pids)?.since(&neap_before);
    let nomad = Snapshot::take(&nomad_pids)?.since(&nomad_before);
    server.verify(1, 1)?;
    Ok(Row {
        work: format!("Idle server plus keeper, over {seconds} s"),
        neap: describe(&neap),
        baseline: format!("Nomad's agent: {} MiB", three_digits(nomad.resident_mib)),
        ratio: format!("{} ×", three_digits(neap.resident_mib / nomad.resident_mib)),
        target: format!("no CPU, < {MEMORY_TARGET_MIB} MiB"),
        is_met: Some(neap.cpu.is_zero() && neap.resident_mib < MEMORY_TARGET_MIB),
        hyperqueue: None,
        nomad: Some(describe(&nomad)),
    })
}

fn describe(usage: &Usage) -> String {
    let [memory, private] = [usage.resident_mib, usage.private_mib].map(three_digits);
    format!(
        "{memory} MiB, {private} of it private, {} ms of CPU, {} context switches",
        usage.cpu.as_millis(),
        usage.context_switches
    )
}
