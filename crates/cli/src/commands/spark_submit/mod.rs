//! `neap spark-submit`. It translates to a job, and has no logic of its own about running one.

mod files;
mod shell;
mod status;

use std::ffi::OsString;

use anyhow::Result;
use futures_util::FutureExt;
use neap_api::{Preview, Run, Submission};
use neap_spark::submit::{CommandLine, Translation};
use neap_spec::{DeployMode, Manifest, Master, State};
use tokio::signal::unix::{SignalKind, signal};

use super::run::{caller, new_key, preview_text, submit};
use crate::arguments::Format;
use crate::connection::{Connection, is_local_owner};
use crate::exit::{Status, bad_input};
use crate::progress::{Display, Showing};
use crate::terminal;
use crate::uploads::Uploader;

pub const COMMAND: &str = "spark-submit";
const HELP: &str = include_str!("help.txt");

/// Its arguments, if this program was called as `spark-submit` or with that command. They follow Spark's rules, not ours.
pub fn arguments() -> Option<Vec<OsString>> {
    let mut words = std::env::args_os();
    let program = std::path::PathBuf::from(words.next()?);
    let is_link = [COMMAND, "spark2-submit", "spark3-submit"].iter().any(|name| program.ends_with(name));
    (is_link || words.next()? == COMMAND).then(|| words.collect())
}

pub async fn spark_submit(words: Vec<OsString>) -> Result<Status> {
    let words = words
        .into_iter()
        .map(|word| word.into_string().map_err(|word| bad_input(format!("{} is not UTF-8", word.display()))));
    let words = words.collect::<Result<Vec<_>>>()?;
    let (is_bare, line) = (words.is_empty(), CommandLine::parse(words).map_err(bad_input)?);
    if is_bare || line.has("--help") || line.has("-h") {
        return terminal::print(HELP).map(|()| if is_bare { Status::BadInput } else { Status::Done });
    }
    if let Some(id) = line.value("--status") {
        return status::show(id).await;
    }
    if let Some(id) = line.value("--kill") {
        return status::kill(id).await;
    }
    let environment = shell::environment()?;
    if line.has("--version") {
        return terminal::print(shell::version(&environment)).map(|()| Status::Done);
    }
    let Translation { mut job, yarn_queue, mode, waits, ignored } =
        line.translate(shell::properties(&line, &environment)?, &environment).map_err(bad_input)?;
    ignored
        .iter()
        .for_each(|name| terminal::note(format!("warning: `{name}` is not a Spark setting, and is ignored")));

    let connection = Connection::open()?;
    if let Some(queue) = yarn_queue.filter(|_| job.queue == Default::default())
        && connection.client.get::<neap_api::Queue>(&format!("queues/{queue}")).await.is_ok()
    {
        job.queue = queue;
    }
    let spark = job.task.spark.get_or_insert_default();
    let cluster = match &spark.cluster {
        Some(name) => {
            Some(connection.client.get::<neap_api::Cluster>(&format!("clusters/{name}")).await?.spec)
        }
        None => None,
    };
    let mode =
        *spark.mode.insert(mode.or(cluster.as_ref().and_then(|cluster| cluster.mode)).unwrap_or_default());
    let master = cluster.as_ref().map(|cluster| &cluster.master).or(spark.master.as_ref());
    let is_standalone = matches!(master, Some(Master::Standalone(_)));
    // `--supervise` means nothing to YARN, which tries again by itself.
    job.task.retries = job.task.retries.filter(|_| master != Some(&Master::Yarn));
    let (is_client, mut caller) = (mode == DeployMode::Client, caller(true)?);
    if is_local_owner() && connection.client.get::<neap_api::Info>("info").await?.kubernetes {
        caller = Default::default();
    } else if is_local_owner() {
        (caller.env, caller.directory) = (environment, caller.directory.filter(|_| is_client));
    }
    if caller.directory.is_some() {
        files::leave_in_place(spark)?
    } else {
        files::list_for_upload(spark)?
    }

    let (manifest, mut uploader, here) = (Manifest::Job(job), Uploader::default(), std::path::Path::new(""));
    uploader.find(&manifest, here).first().map_or(Ok(()), |problem| Err(bad_input(&problem.message)))?;
    let submission = Submission {
        files: uploader.describe(&manifest, here)?,
        manifest: Some(serde_json::to_value(&manifest)?),
        caller,
        key: Some(new_key()?),
        attached: is_client,
        ..Submission::default()
    };
    uploader.upload(&connection.client).await?;
    if ["--dry-run", "--verbose", "-v"].iter().any(|switch| line.has(switch)) {
        let text = preview_text(&submit::<Preview>(&connection, "runs/preview", &submission).await?);
        if line.has("--dry-run") {
            return terminal::print(terminal::defused(&text)).map(|()| Status::Done);
        }
        terminal::note(terminal::defused(&text));
    }
    // As in Spark, only a Standalone cluster's client goes at once unless it is told otherwise.
    if is_client {
        attend(&connection, &submission).await
    } else {
        detach(&connection, &submission, waits.unwrap_or(!is_standalone)).await
    }
}

async fn exit_status(connection: &Connection, run: &Run) -> Result<Status> {
    let run: Run = connection.client.get(&format!("runs/{}", run.id)).await?;
    let code = run.steps.iter().flat_map(|step| step.attempts.last()?.exit_code).find(|code| *code != 0);
    Ok(if run.state == State::Succeeded { Status::Done } else { Status::Programs(code.unwrap_or(1) as u8) })
}

/// Cluster mode: whatever becomes of this process, the run goes on.
async fn detach(connection: &Connection, submission: &Submission, waits: bool) -> Result<Status> {
    let run: Run = submit(connection, "runs", submission).await?;
    terminal::print(format!("{}\n", run.id))?;
    terminal::note(format!("{0} goes on by itself; see `neap logs {0} -f` and `neap ui {0}`", run.id));
    if !waits {
        return Ok(Status::Done);
    }
    let mut display = Display::open(connection, run.id, Showing::Progress, Format::Text).await?;
    display.follow().await?;
    display.finish().await?;
    exit_status(connection, &run).await
}

/// Client mode: the driver's output and exit code are this process's, and it ends when this does.
async fn attend(connection: &Connection, submission: &Submission) -> Result<Status> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    // What `nohup` or a shell's `&` has had ignored must stay so.
    let ignored = procfs::process::Process::myself()?.status()?.sigign;
    let heeded = kinds.into_iter().filter(|kind| ignored & 1 << (kind.as_raw_value() - 1) == 0);
    let mut signals = heeded.map(|kind| Ok((kind, signal(kind)?))).collect::<Result<Vec<_>>>()?;
    let mut next_signal = async || {
        let waits = signals.iter_mut().map(|(kind, signal)| signal.recv().map(|_| *kind).boxed_local());
        let (kind, ..) =
            futures_util::future::select_all(waits.chain([std::future::pending().boxed_local()])).await;
        Status::Programs(128 + kind.as_raw_value() as u8)
    };
    let run: Run = submit(connection, "runs", submission).await?;
    let mut display = Display::open(connection, run.id, Showing::Driver, Format::Text).await?;
    let stopped = tokio::select! {
        followed = display.follow() => followed.map(|()| None)?,
        status = next_signal() => Some(status),
    };
    if let Some(status) = stopped {
        connection.client.post::<Run>(&format!("runs/{}/cancel", run.id), &()).await?;
        tokio::select! {
            followed = display.follow() => followed?,
            _ = next_signal() => return Ok(status),
        }
    }
    display.finish().await?;
    match stopped {
        Some(status) => Ok(status),
        None => exit_status(connection, &run).await,
    }
}
