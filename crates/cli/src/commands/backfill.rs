//! `neap backfill`.

use anyhow::Result;
use neap_api::{BackfillRequest, Definition, Event, Filled, Filling, Run, WatchQuery};
use neap_spec::{RunId, State, Zone};
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments::Format;
use crate::arguments::workflows::Backfill;
use crate::connection::Connection;
use crate::exit::Status;
use crate::follow::Follower;
use crate::terminal::{self, coloured, counted, elapsed, table};

pub async fn backfill(arguments: Backfill, format: Format) -> Result<Status> {
    let Backfill { name, from, to, parallel, newest_first, rerun, params, detach, dry_run, cancel } =
        arguments;
    let connection = Connection::open()?;
    let definition: Definition = connection.client.get(&format!("schedules/{name}")).await?;
    let zone = definition.manifest.schedule().map(|schedule| schedule.zone.clone()).unwrap_or_default();
    let request = BackfillRequest {
        name,
        from,
        to,
        parallel,
        newest_first,
        rerun,
        dry_run,
        params: params.into_iter().collect(),
    };
    let send = async |path| {
        neap_api::outlasting_failover(async || connection.client.post::<Vec<Filled>>(path, &request).await)
            .await
    };
    // Caught from before the request, so that no Ctrl-C leaves runs behind.
    let interrupts = (!detach && !dry_run && !cancel).then(|| signal(SignalKind::interrupt())).transpose()?;
    let filled = send(if cancel { "backfills/cancel" } else { "backfills" }).await?;
    let Some(mut interrupts) = interrupts else {
        return terminal::report(format, &filled, |filled| plan_text(filled, &zone, dry_run));
    };
    let awaited: Vec<_> =
        filled.iter().filter(|one| one.action != Filling::Succeeded).filter_map(|one| one.run).collect();
    let skipped = Some(filled.len() - awaited.len()).filter(|count| *count > 0);
    let skipped =
        skipped.map(|count| format!("; {count} had succeeded, which --rerun runs again")).unwrap_or_default();
    terminal::note(format!("{} to run{skipped}", counted(awaited.len(), "due time")));
    let runs = tokio::select! {
        runs = follow(&connection, &awaited, &zone) => runs?,
        _ = interrupts.recv() => {
            terminal::note(format!("cancelled {}", counted(send("backfills/cancel").await?.len(), "run")));
            return Ok(Status::RunFailed);
        }
    };
    let failed: Vec<_> =
        runs.iter().filter(|run| run.state != State::Succeeded).map(|run| run.id.to_string()).collect();
    if !failed.is_empty() {
        let named = failed[..failed.len().min(20)].join(" ");
        terminal::note(format!(
            "{} of {} did not succeed: {named}; `neap retry ID` repairs one",
            failed.len(),
            runs.len()
        ));
    }
    terminal::report(format, &runs, |_| String::new())?;
    Ok(if failed.is_empty() { Status::Done } else { Status::RunFailed })
}

/// A line for each as it ends, in the order in which they start.
async fn follow(connection: &Connection, ids: &[RunId], zone: &Zone) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for id in ids {
        let (mut follower, mut run) =
            Follower::open(connection, *id, WatchQuery { follow: true, ..WatchQuery::default() }).await?;
        let (due, mut told) = (zone.show(run.due_time.unwrap_or(run.created_at)), None);
        let mut tell = |reason: Option<String>| {
            if let Some(reason) =
                reason.filter(|reason| told.replace(reason.clone()).as_ref() != Some(reason))
            {
                terminal::note(terminal::defused(&format!("{due}  {id} waiting: {reason}")));
            }
        };
        tell(run.waiting.take());
        while let Some(events) = follower.next().await? {
            for event in events {
                match event {
                    Event::Run { run: later } => run = *later,
                    Event::Waiting { reason } => tell(Some(reason)),
                    _ => {}
                }
            }
        }
        let (state, took) = (coloured(run.state), elapsed(run.started_at, run.ended_at));
        terminal::note(format!("{due}  {id} {state}  {took}  ({} of {})", runs.len() + 1, ids.len()));
        runs.push(Run { steps: Vec::new(), ..run });
    }
    Ok(runs)
}

fn plan_text(filled: &[Filled], zone: &Zone, dry_run: bool) -> String {
    let row = |one: &Filled| {
        let action = match (one.action, dry_run) {
            (Filling::Run, true) => "would run",
            (Filling::Run, false) => "runs",
            (Filling::Cancel, true) => "would be cancelled",
            (Filling::Cancel, false) => "is cancelled",
            (Filling::Succeeded, _) => "has succeeded",
            (Filling::Unfinished, _) => "has not ended",
        };
        [zone.show(one.due_time), one.run.map(|run| run.to_string()).unwrap_or_default(), action.into()]
    };
    table([&format!("DUE ({zone})"), "RUN", ""], filled.iter().map(row))
}
