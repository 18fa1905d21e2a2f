//! `neap retry`, `mark`, `approve`, `reject`, `versions`, `diff` and `rollback`.

use anyhow::Result;
use neap_api::{
    Applied, ApproveRequest, DiffQuery, MarkRequest, RetryRequest, RollbackRequest, Run, Version,
};
use serde::Serialize;

use super::apply::describe;
use super::{backfill, schedule};
use crate::arguments::Format;
use crate::arguments::workflows::{Decision, Mark, Resumed, Workflows};
use crate::connection::Connection;
use crate::exit::Status;
use crate::progress::{Display, Showing};
use crate::terminal::{self, local_time};

pub async fn dispatch(command: Workflows, format: Format) -> Result<Status> {
    match command {
        Workflows::Retry { run, from } => take_up(run, "retry", &RetryRequest { from }, format).await,
        Workflows::Mark { run, step, mark } => {
            let mark = if mark == Mark::Done { neap_api::Mark::Done } else { neap_api::Mark::Skipped };
            take_up(run, "mark", &MarkRequest { step, mark }, format).await
        }
        Workflows::Approve(decision) => decide(decision, false, format).await,
        Workflows::Reject(decision) => decide(decision, true, format).await,
        Workflows::Schedule { target, from, next, name } => {
            schedule::show(target, name, from, next as usize, format).await
        }
        Workflows::Backfill(arguments) => backfill::backfill(arguments, format).await,
        Workflows::Pause { name } => schedule::pause(&name, true, format).await,
        Workflows::Resume { name } => schedule::pause(&name, false, format).await,
        Workflows::Versions { name } => {
            let versions: Vec<Version> = Connection::open()?.client.get(&format!("versions/{name}")).await?;
            terminal::report(format, &versions, |versions| versions.iter().map(version_text).collect())
        }
        Workflows::Diff { name, from, to } => {
            let diff: Applied =
                Connection::open()?.client.get_with(&format!("diff/{name}"), &DiffQuery { from, to }).await?;
            terminal::report(format, &diff, |diff| {
                diff.changes.iter().map(|change| format!("{change}\n")).collect()
            })
        }
        Workflows::Rollback { name, to, dry_run, wait } => {
            let connection = Connection::open()?;
            let applied: Vec<Applied> =
                connection.client.post("rollback", &RollbackRequest { name, to, dry_run }).await?;
            terminal::report(format, &applied.first(), |one| {
                one.iter().map(|one| describe(one, dry_run)).collect()
            })?;
            super::apply::follow(&connection, if wait { &applied } else { &[] }).await
        }
    }
}

async fn take_up(
    Resumed { run, detach }: Resumed,
    action: &str,
    request: &impl Serialize,
    format: Format,
) -> Result<Status> {
    let connection = Connection::open()?;
    let id = connection.find_run(&run).await?;
    let run: Run = connection.client.post(&format!("runs/{id}/{action}"), request).await?;
    if detach {
        return terminal::report(format, &run, |_| format!("{id}\n"));
    }
    let mut display = Display::open(&connection, id, Showing::Progress, format).await?;
    display.follow().await?;
    display.finish().await
}

async fn decide(Decision { run, step, comment }: Decision, reject: bool, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    let id = connection.find_run(&run).await?;
    let run: Run = connection
        .client
        .post(&format!("runs/{id}/approve"), &ApproveRequest { step, reject, comment })
        .await?;
    terminal::report(format, &run, |_| format!("{id} {}\n", if reject { "rejected" } else { "approved" }))
}

fn version_text(Version { version, applied_at, applied_by, changes, .. }: &Version) -> String {
    let changes: String = changes.iter().map(|change| format!("  {change}\n")).collect();
    format!("version {version}, applied {} by {applied_by}\n{changes}", local_time(*applied_at))
}
