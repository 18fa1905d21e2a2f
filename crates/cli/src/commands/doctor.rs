//! `neap doctor`.

use anyhow::Result;
use console::style;
use neap_api::Finding;

use crate::arguments::Format;
use crate::connection::Connection;
use crate::exit::Status;
use crate::terminal;

pub async fn doctor(format: Format) -> Result<Status> {
    let findings: Vec<Finding> = Connection::open()?.client.post("doctor", &()).await?;
    let line = |Finding { check, is_fine, detail, remedy }: &Finding| {
        let mark = if *is_fine { style("ok ").green() } else { style("FIX").red() };
        let remedy = remedy.as_ref().map(|remedy| format!("    {:15} {remedy}\n", "")).unwrap_or_default();
        format!("{mark} {check:15} {detail}\n{remedy}")
    };
    terminal::report(format, &findings, |findings| findings.iter().map(line).collect())?;
    Ok(if findings.iter().all(|finding| finding.is_fine) { Status::Done } else { Status::RunFailed })
}
