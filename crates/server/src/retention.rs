//! Removes what is old: first a run's directories, then its logs, then the run, and uploads that nothing names.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use neap_logs::Log;
use neap_model::{AttemptId, Cleared, Run};
use neap_spec::{Digest, Period, Retention, RunId, Time};
use tokio::task::spawn_blocking;

use crate::App;
use crate::engine::Turn;
use crate::failure::Result;

const PAGE: usize = 200;
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// From an upload to the request that names it.
const UPLOAD_GRACE: Duration = Duration::from_secs(86_400);

impl App {
    /// Its directories, which hold its outputs, and perhaps its logs. What is gone already does not matter.
    pub(crate) async fn remove_files(&self, run: RunId, with_logs: bool) -> Result<()> {
        self.delete_archived(run, with_logs, |_| true).await?;
        let (last, places) =
            (self.readers.read(move |store| store.last_serial(run)).await?, self.places.clone());
        let remove = move || {
            (1..=last).try_for_each(|serial| places.remove_task(AttemptId { run, serial }))?;
            if with_logs {
                neap_local::remove_directory(&Log::directory(&places.logs(), run))
            } else {
                Ok(())
            }
        };
        Ok(spawn_blocking(remove).await??)
    }

    /// Takes the runs that are cleared as far as `from` one stage on, if they ended before `until`.
    async fn clear(&self, from: Cleared, until: Time) -> Result<()> {
        let mut after = (Time(0), RunId(0));
        loop {
            let _no_retries = self.clearing.lock().await;
            let (runs, last) = self.readers.read(move |store| unneeded(store, from, after, until)).await?;
            let Some(last) = last else { return Ok(()) };
            after = last;
            // It is noted first, so that a retry never counts on files that are half gone.
            let note = move |turn: &mut Turn| {
                let runs: Vec<_> = runs.into_iter().filter(|run| !turn.core.is_using(run)).collect();
                let next = if from == Cleared::Nothing { Cleared::Directories } else { Cleared::Logs };
                runs.iter().filter(|_| next != from).for_each(|run| turn.core.clear_run(run.clone(), next));
                Ok(runs.into_iter().map(|run| run.id).collect::<Vec<_>>())
            };
            let mut emptied = Vec::new();
            for run in self.engine.call(note).await? {
                match self.remove_files(run, from != Cleared::Nothing).await {
                    Ok(()) => emptied.push(run),
                    Err(failure) => tracing::warn!("the files of {run} stay: {}", failure.body.error),
                }
            }
            if from == Cleared::Logs {
                self.engine
                    .call(move |turn| {
                        Ok(emptied.into_iter().try_for_each(|run| turn.core.delete_run(run))?)
                    })
                    .await?;
            }
        }
    }

    /// Those in a bucket stay: another replica may be counting on them.
    async fn remove_unnamed_uploads(&self) -> Result<()> {
        let (blobs, since) = (self.blobs.clone(), SystemTime::now() - UPLOAD_GRACE);
        let is_old = move |digest: &Digest| {
            blobs.path(digest).metadata().and_then(|found| found.modified()).is_ok_and(|at| at < since)
        };
        let (blobs, folder) = (self.blobs.clone(), crate::Home::at(self.places.home.clone()).blobs());
        let remove = move |store: &mut neap_store::Store| {
            let names = std::fs::read_dir(folder).into_iter().flatten().flatten();
            let mut old: HashSet<_> =
                names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(&is_old).collect();
            if !old.is_empty() {
                store.keep_unnamed(&mut old)?;
            }
            old.into_iter().filter(is_old).for_each(|digest| _ = std::fs::remove_file(blobs.path(&digest)));
            Ok(())
        };
        self.readers.read(remove).await
    }
}

type Place = (Time, RunId);

/// A page of old runs, less those that a notification or a wait may still need, and where the page ends.
fn unneeded(
    store: &mut neap_store::Store,
    from: Cleared,
    after: Place,
    until: Time,
) -> neap_store::Result<(Vec<Run>, Option<Place>)> {
    let mut runs = store.ended_runs(from, after, until, PAGE)?;
    let Some(last) = runs.last().and_then(|run| Some((run.ended_at?, run.id))) else {
        return Ok((runs, None));
    };
    let mut needed: BTreeSet<_> = store.notices()?.into_iter().map(|notice| notice.run.id).collect();
    for path in runs
        .iter()
        .filter(|run| from == Cleared::Logs && run.due.is_some())
        .map(Run::path)
        .collect::<BTreeSet<_>>()
    {
        needed.extend(store.latest_due(&path)?);
    }
    runs.retain(|run| !needed.contains(&run.id));
    Ok((runs, Some(last)))
}

/// Removes the files of attempts whose records have gone while their runs go on.
pub(crate) async fn keep_forgetting(app: Arc<App>) {
    loop {
        for id in app.hub.dropped_attempts().await {
            let (places, log) = (app.places.clone(), Log::new(&app.places.logs(), id.run, id.serial));
            let forget = async {
                app.delete_archived(id.run, true, |name| log.has(name)).await?;
                Result::Ok(
                    spawn_blocking(move || {
                        log.remove();
                        places.remove_task(id)
                    })
                    .await??,
                )
            };
            _ = forget
                .await
                .inspect_err(|failure| tracing::warn!("the files of {id} stay: {}", failure.body.error));
        }
    }
}

pub(crate) async fn keep_clearing(app: Arc<App>, Retention { directories, logs, runs }: Retention) {
    let stages = [(Cleared::Nothing, directories), (Cleared::Directories, logs), (Cleared::Logs, runs)];
    let pause = directories
        .map_or(LONGEST_PAUSE, |shortest| Duration::from(shortest.max(Period::seconds(2))) / 2)
        .min(LONGEST_PAUSE);
    tokio::time::sleep(pause.min(FIRST_PAUSE)).await;
    // Finding what names an upload reads every plan, so it is done once in 24 turns.
    for turn in (0..24).cycle() {
        let sweep = async {
            for (from, kept) in stages.into_iter().filter_map(|(from, kept)| Some((from, kept?))) {
                app.clear(from, Time::now() - kept).await?;
            }
            if turn == 0 { app.remove_unnamed_uploads().await } else { Ok(()) }
        };
        _ = sweep
            .await
            .inspect_err(|failure| tracing::warn!("cannot remove old runs yet: {}", failure.body.error));
        tokio::time::sleep(pause).await;
    }
}
