//! `neap run`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::Result;
use neap_api::{Error, Preview, Run, Submission};
use neap_spec::{Caller, Command, Job, Manifest, Overrides, RunId, Task, suggest};
use serde::de::DeserializeOwned;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::arguments::{self, Format};
use crate::connection::{Connection, is_local_owner};
use crate::exit::{Status, bad_input, is_broken_pipe};
use crate::manifests::{Manifests, Origin, has_manifests_ending};
use crate::progress::{Display, Showing};
use crate::terminal::{self, table};

pub async fn run(arguments: arguments::Run, format: Format) -> Result<Status> {
    let arguments::Run { cpu, memory, count, retries, timeout, gpu, gang, priority, .. } = arguments;
    let mut submission = Submission {
        queue: arguments.queue.clone(),
        params: arguments.params.iter().cloned().collect(),
        overrides: Overrides {
            cpu,
            memory,
            count,
            retries,
            timeout,
            gpu,
            gang,
            priority,
            runtime: arguments.runtime.clone(),
            image: arguments.image.clone(),
            spark_version: arguments.spark_version.clone(),
            cluster: arguments.cluster.clone(),
        },
        caller: caller(!arguments.command.is_empty())?,
        key: Some(arguments.key.clone().map_or_else(new_key, Ok)?),
        due: arguments.due,
        ..Submission::default()
    };
    let mut file = None;
    match arguments.target.as_deref() {
        None => submission.manifest = Some(serde_json::to_value(command_job(&arguments)?)?),
        Some(target) if is_file(target) => {
            file = Some(read_file(target.into(), &arguments, &mut submission)?)
        }
        Some(_) if arguments.name.is_some() => {
            return Err(bad_input("--name is for a command or a file; what was applied has its name"));
        }
        Some(name) => submission.name = Some(name.into()),
    }

    if !arguments.command.is_empty()
        && rustix::io::ioctl_fionread(std::io::stdin()).is_ok_and(|waiting| waiting > 0)
        && !std::io::stdin().is_terminal()
    {
        terminal::note(
            "warning: standard input does not reach a task; redirect it inside the command instead",
        );
    }
    let connection = Connection::open()?;
    if let Some((manifests, _)) = &file {
        manifests.uploader.upload(&connection.client).await?;
    }
    let mut explain = |error| match &mut file {
        Some((manifests, sent)) => manifests.locate(error, sent),
        None => anyhow::Error::from(error),
    };
    if arguments.dry_run {
        let preview = submit(&connection, "runs/preview", &submission).await.map_err(explain)?;
        return terminal::report(format, &preview, preview_text);
    }
    // Caught from before the submission, so that no Ctrl-C leaves a run behind.
    let interrupts = (!arguments.detach).then(|| signal(SignalKind::interrupt())).transpose()?;
    let run: Run = submit(&connection, "runs", &submission).await.map_err(&mut explain)?;
    match interrupts {
        Some(interrupts) => attend(&connection, run.id, interrupts, format).await,
        None => terminal::report(format, &run, |run| format!("{}\n", run.id)),
    }
}

pub fn new_key() -> Result<String> {
    let random = || getrandom::u64().map_err(|error| anyhow::anyhow!(error));
    Ok(format!("{:016x}{:016x}", random()?, random()?))
}

pub fn is_file(target: &str) -> bool {
    let path = Path::new(target);
    target == "-" || has_manifests_ending(target) || (path.exists() && !path.is_dir())
}

/// A command runs as it would in this shell. A manifest takes only the way to the user's tools.
pub fn caller(is_command: bool) -> Result<Caller> {
    if !is_local_owner() {
        return Ok(Caller::default());
    }
    if !is_command {
        return Ok(Caller { env: neap_local::inherited_environment(), ..Caller::default() });
    }
    let directory =
        std::env::current_dir().map_err(|error| bad_input(format!("cannot use this directory: {error}")))?;
    let directory = directory.to_str().ok_or_else(|| bad_input("this directory's path is not UTF-8"))?.into();
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        let variable = name.to_str().zip(value.to_str()).map(|(name, value)| (name.into(), value.into()));
        variable
            .ok_or_else(|| {
                terminal::note(format!("warning: ${} is not UTF-8, and is left out", name.display()))
            })
            .ok()
    };
    // It can be read only by setting it.
    let umask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(umask);
    Ok(Caller {
        directory: Some(directory),
        env: std::env::vars_os().filter_map(text).collect(),
        umask: Some(umask.bits()),
    })
}

fn command_job(arguments: &arguments::Run) -> Result<Manifest> {
    let words = &arguments.command;
    let script = Command::script_position(words);
    // The shell has had its turn with the words, so they hold no templates.
    let verbatim = |(at, word): (_, &String)| {
        if Some(at) == script { word.clone() } else { neap_spec::template::verbatim(word) }
    };
    let program = words[0].rsplit('/').next().and_then(|program| program.parse().ok());
    Ok(Manifest::Job(Job {
        name: arguments.name.clone().or(program).map_or_else(|| "command".parse(), Ok)?,
        queue: Default::default(),
        priority: 0,
        routine: Default::default(),
        params: arguments.params.iter().map(|(name, _)| (name.clone(), None)).collect(),
        task: Task {
            run: Some(Command::Arguments(words.iter().enumerate().map(verbatim).collect())),
            ..Task::default()
        },
    }))
}

/// Puts the file's one job or workflow, and its queues, into the submission.
fn read_file(
    path: PathBuf,
    arguments: &arguments::Run,
    submission: &mut Submission,
) -> Result<(Manifests, Vec<Origin>)> {
    let mut manifests = Manifests::load(&[path])?;
    manifests.accept()?;
    if let Some((_, other)) = manifests
        .all()
        .find(|(_, one)| (one.path().is_none() && one.as_queue().is_none()) || one.as_service().is_some())
    {
        let (kind, next) = (
            other.kind(),
            if other.as_service().is_some() { "" } else { "; apply it, and then run by name" },
        );
        return Err(bad_input(format!("the file has a {kind}, which only `neap apply` takes{next}")));
    }
    let (queues, runnable): (Vec<_>, Vec<_>) =
        manifests.all().partition(|(_, manifest)| manifest.as_queue().is_some());
    let names: Vec<_> =
        runnable.iter().filter_map(|(_, manifest)| manifest.path()).map(|path| path.name).collect();
    let choice = || {
        suggest(
            arguments.name.as_ref().map_or("", |name| name.as_str()),
            names.iter().map(|name| name.as_str()),
        )
    };
    let chosen = match (&arguments.name, names.len()) {
        (_, 0) => Err("the file has no job or workflow; for queues, use `neap apply`".into()),
        (None, 1) => Ok(0),
        (None, _) => Err(format!("the file has several things to run; with --name, {}", choice())),
        (Some(name), _) => names
            .iter()
            .position(|other| other == name)
            .ok_or_else(|| format!("the file has no `{name}`; {}", choice())),
    };
    let (origin, manifest) = runnable[chosen.map_err(bad_input)?];
    let sent = [origin].into_iter().chain(queues.iter().map(|(origin, _)| *origin)).collect();
    submission.queues =
        queues.iter().map(|(_, queue)| serde_json::to_value(queue)).collect::<Result<_, _>>()?;
    submission.manifest = Some(serde_json::to_value(manifest)?);
    let manifest = manifest.clone();
    submission.files = manifests.uploader.describe(&manifest, &manifests.files[0].folder)?;
    Ok((manifests, sent))
}

/// Its key makes it safe to send again when the answer was lost.
pub async fn submit<T: DeserializeOwned>(
    connection: &Connection,
    path: &str,
    submission: &Submission,
) -> Result<T, Error> {
    let send = || neap_api::outlasting_failover(async || connection.client.post(path, submission).await);
    for pause in [50, 250, 1000] {
        match send().await {
            Err(Error::Unreachable(_)) => tokio::time::sleep(std::time::Duration::from_millis(pause)).await,
            answered => return answered,
        }
        _ = connection.revive();
    }
    send().await
}

async fn attend(
    connection: &Connection,
    id: RunId,
    mut interrupts: Signal,
    format: Format,
) -> Result<Status> {
    let cancel = async || connection.client.post::<Run>(&format!("runs/{id}/cancel"), &()).await;
    let mut display = Display::open(connection, id, Showing::Output, format).await?;
    let followed = tokio::select! {
        followed = display.follow() => followed,
        _ = interrupts.recv() => {
            connection.revive()?;
            cancel().await?;
            display.say(&format!("cancelling {id}; press Ctrl-C again to stop waiting for its processes to end"))?;
            tokio::select! {
                followed = display.follow() => followed,
                _ = interrupts.recv() => return Ok(Status::RunFailed),
            }
        }
    };
    match followed {
        Err(error) if is_broken_pipe(&error) => {
            let state = cancel().await?.state;
            terminal::note(format!(
                "{id}: its output was closed{}",
                if state.has_ended() { "" } else { ", so it is cancelled" }
            ));
            Ok(if state == neap_spec::State::Succeeded { Status::Done } else { Status::RunFailed })
        }
        followed => {
            followed?;
            display.finish().await
        }
    }
}

pub fn preview_text(preview: &Preview) -> String {
    let params: String = preview.params.iter().map(|(name, value)| format!(" {name}={value}")).collect();
    let steps = preview.steps.iter().map(|step| {
        let after: Vec<_> = step.after.iter().map(|name| name.as_str()).collect();
        [
            step.name.to_string(),
            step.count.to_string(),
            step.resources.cpu.to_string(),
            step.resources.memory.rounded(),
            after.join(", "),
        ]
    });
    let steps = table(["STEP", "TASKS", "CPU", "MEMORY", "AFTER"], steps);
    let launch = |step: &neap_api::PreviewStep| match (&step.launch, &step.obstacle) {
        (_, Some(obstacle)) => Some(format!("{} could not start: {obstacle}\n", step.name)),
        // A plain command's launch says little beyond the manifest; `-o json` has it.
        (Some(launch), _) if !launch.settings.is_empty() => {
            Some(format!("{}:\n{}", step.name, crate::launch::text(launch)))
        }
        _ => None,
    };
    let steps = steps + &preview.steps.iter().filter_map(launch).collect::<String>();
    let start = if preview.reasons.is_empty() { "it would start at once" } else { "it would wait:" };
    format!(
        "would run {}/{}{params}\n{steps}{start}\n{}",
        preview.queue,
        preview.name,
        super::runs::reasons_text(&preview.reasons)
    )
}
