//! Copies the logs and event logs of runs that have ended to S3, and brings them back if the home has lost them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use neap_api::Event;
use neap_blobs::Bucket;
use neap_logs::Log;
use neap_spec::RunId;

use crate::App;
use crate::failure::Result;
use crate::inspector::Inspector;

/// In a run's folder and in its archive, where it is the last to arrive.
const MARK: &str = "archived";
const PAUSE: Duration = Duration::from_secs(1);
const AFTER_A_FAILURE: Duration = Duration::from_secs(30);

fn folder(run: RunId) -> String {
    format!("logs/{run}")
}

impl App {
    fn log_directory(&self, run: RunId) -> PathBuf {
        Log::directory(&self.places.logs(), run)
    }

    async fn archive(&self, bucket: &Bucket, run: RunId) -> Result<()> {
        let directory = self.log_directory(run);
        let is_due = directory.exists() && !directory.join(MARK).exists();
        if !is_due
            || !self.readers.read(move |store| store.run(run)).await?.is_some_and(|run| run.state.has_ended())
        {
            return Ok(());
        }
        bucket.put_all(&folder(run), &directory).await?;
        bucket.put(&format!("{}/{MARK}", folder(run)), "/dev/null".as_ref()).await?;
        Ok(std::fs::write(directory.join(MARK), "")?)
    }

    pub(crate) async fn restore_logs(&self, run: RunId, has_ended: bool) -> Result<()> {
        if let Inspector::Pods(pods) = &self.runner {
            // What has been stored is better than nothing.
            _ = pods
                .restore_logs(run)
                .await
                .inspect_err(|error| tracing::warn!("cannot fetch the logs of {run}: {error}"));
            return Ok(());
        }
        let directory = self.log_directory(run);
        let Some(bucket) = self.blobs.bucket().filter(|_| has_ended && !directory.exists()) else {
            return Ok(());
        };
        let names = bucket.list(&folder(run)).await?;
        if names.iter().any(|(name, _)| name == MARK) {
            std::fs::create_dir_all(self.places.logs())?;
            let unfinished = tempfile::tempdir_in(self.places.logs())?;
            for (name, _) in &names {
                let file = unfinished.path().join(name);
                std::fs::create_dir_all(file.parent().unwrap_or(&file))?;
                bucket.get(&format!("{}/{name}", folder(run)), &file).await?;
            }
            // Another reader may have been quicker.
            _ = std::fs::rename(unfinished.path(), directory);
        }
        Ok(())
    }

    /// For a run that may go on. Its logs are archived again when it ends.
    pub(crate) async fn unarchive(&self, run: &neap_model::Run) -> Result<()> {
        self.restore_logs(run.id, run.state.has_ended()).await?;
        _ = std::fs::remove_file(self.log_directory(run.id).join(MARK));
        Ok(())
    }

    pub(crate) async fn delete_archived(
        &self,
        run: RunId,
        with_logs: bool,
        is_meant: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let Some(bucket) = self.blobs.bucket() else { return Ok(()) };
        for folder in [format!("tasks/{run}")].into_iter().chain(with_logs.then(|| folder(run))) {
            for (name, _) in
                bucket.list(&folder).await?.into_iter().filter(|(name, _)| is_meant(name)).collect::<Vec<_>>()
            {
                bucket.delete(&format!("{folder}/{name}")).await?;
            }
        }
        Ok(())
    }
}

pub(crate) async fn keep_archiving(app: Arc<App>) {
    // The runner of pods stores each log by itself, before the pod goes.
    let (Some(bucket), Inspector::Machine(_)) = (app.blobs.bucket(), &app.runner) else { return };
    let (mut latest, mut seen, mut due) = (app.hub.latest(), None, BTreeSet::new());
    loop {
        for (number, (_, event)) in app.hub.events_after(seen) {
            seen = Some(number);
            match event {
                Event::Run { run } if run.state.has_ended() => _ = due.insert(run.id),
                Event::Reset => {
                    let folders = std::fs::read_dir(app.places.logs()).into_iter().flatten().flatten();
                    due.extend(
                        folders.filter_map(|folder| folder.file_name().to_str()?.parse::<RunId>().ok()),
                    );
                }
                _ => {}
            }
        }
        while let Some(run) = due.pop_first() {
            if let Err(failure) = app.archive(bucket, run).await {
                tracing::warn!("cannot archive the logs of {run} yet: {}", failure.body.error);
                due.insert(run);
                break;
            }
        }
        tokio::time::sleep(if due.is_empty() { PAUSE } else { AFTER_A_FAILURE }).await;
        if due.is_empty() && latest.changed().await.is_err() {
            return;
        }
    }
}
