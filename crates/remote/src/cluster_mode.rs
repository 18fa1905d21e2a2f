//! Submits a driver or takes one over, relays its output, stops it when told to, and waits for the cluster's verdict.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use neap_spark::Facts;
use neap_spec::Master;
use serde_json::json;
use tokio::signal::unix::Signal;
use tokio::time::{Instant, sleep};

use crate::link::{Link, Reply};
use crate::logs::{self, Executors, STREAMS, Source, Tail, append};
use crate::{BETWEEN_EXECUTORS_READS, Submission, bundle, verdict};

const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
/// For YARN's driver to close its event log after its verdict, and for logs to reach YARN's archive.
const CLOSING: Duration = Duration::from_secs(5);
const ARCHIVING: Duration = Duration::from_secs(20);
const STOPPED: u8 = 143;

fn say(line: impl std::fmt::Display) {
    eprintln!("[neap: {line}]");
}

/// Passes a driver's output on as this process's own, but for the facts in it.
struct Driver<'a> {
    task: &'a Path,
    tails: Vec<Tail>,
    /// The part of stderr's last line that has come so far.
    open_line: Vec<u8>,
}

impl Driver<'_> {
    fn relay(task: &Path, open_line: &mut Vec<u8>, is_stdout: bool, bytes: &[u8]) {
        if is_stdout {
            return drop(std::io::stdout().write_all(bytes).and_then(|()| std::io::stdout().flush()));
        }
        open_line.extend_from_slice(bytes);
        let whole = memchr::memrchr(b'\n', open_line).map_or(0, |last| last + 1);
        let mut shown = Vec::new();
        for line in open_line.drain(..whole).as_slice().split_inclusive(|byte| *byte == b'\n') {
            let mark = memchr::memmem::find(line, Facts::MARK.as_bytes());
            mark.inspect(|at| append(&task.join("facts"), &line[at + Facts::MARK.len()..]));
            shown.extend_from_slice(&line[..mark.unwrap_or(line.len())]);
        }
        _ = std::io::stderr().write_all(&shown);
    }

    async fn read(&mut self, http: &reqwest::Client) {
        for tail in &mut self.tails {
            let is_stdout = tail.file == STREAMS[0];
            tail.read(http, |bytes| Self::relay(self.task, &mut self.open_line, is_stdout, bytes)).await;
        }
    }

    /// YARN may try the driver again, in another container.
    async fn follow(&mut self, status: &Reply, http: &reqwest::Client) {
        let on_any_node = |id: &String| Source::Container {
            nodes: status.nodes.split_whitespace().map(|node| format!("http://{node}")).collect(),
            id: id.clone(),
        };
        let source = status
            .log
            .as_deref()
            .and_then(Source::of_page)
            .or_else(|| status.container.as_ref().map(on_any_node));
        let is_new = |source: &Source| {
            self.tails.first().is_none_or(|tail| tail.source.container() != source.container())
        };
        if let Some(source) = source.filter(is_new) {
            self.read(http).await;
            self.tails = STREAMS.map(|stream| Tail::new(source.clone(), stream)).into();
        }
        self.read(http).await;
    }
}

/// The id of its application, or `None` if it was told to stop before there was one.
async fn submit(
    task: &Path,
    submission: &Submission,
    link: &mut Link<'_>,
    terminate: &mut Signal,
) -> Result<Option<String>> {
    if submission.may_exist
        && let Some(id) = link.ask(json!({"verb": "find"})).await?.id
    {
        say(format_args!("taking over {id}"));
        return Ok(Some(id));
    }
    let bundle = match &submission.master {
        Master::Standalone(master) => Some(bundle::serve(task, master, &submission.bundle).await?),
        _ => None,
    };
    if terminate.recv().now_or_never().is_some() {
        return Ok(None);
    }
    let id = match link.ask(json!({"verb": "submit", "bundle": bundle})).await {
        Ok(reply) => reply.id,
        // It may have been taken all the same, and then must not be left running unwatched.
        Err(error) => {
            Some(link.ask(json!({"verb": "find"})).await.ok().and_then(|found| found.id).ok_or(error)?)
        }
    };
    id.context("the cluster took it, and does not list it")
        .inspect(|id| say(format_args!("submitted as {id}")))
        .map(Some)
}

pub async fn run(task: &Path, submission: Submission, mut terminate: Signal) -> Result<u8> {
    let mut link = Link::new(&submission);
    let submitted = submit(task, &submission, &mut link, &mut terminate).await;
    let code = match submitted.with_context(|| format!("cannot submit to {}", submission.master)) {
        Ok(Some(id)) => {
            let fact = if submission.master == Master::Yarn { "application" } else { "driver" };
            append(&task.join("facts"), format!("{fact} {id}\n").as_bytes());
            follow(task, &id, &mut link, terminate).await
        }
        other => other.map(|_| STOPPED),
    };
    link.close().await;
    code
}

async fn follow(task: &Path, id: &str, link: &mut Link<'_>, mut terminate: Signal) -> Result<u8> {
    let (mut driver, mut executors) =
        (Driver { task, tails: Vec::new(), open_line: Vec::new() }, Executors::new(task)?);
    let (mut is_stopping, mut said, mut executors_read_at) = (false, String::new(), Instant::now());
    let status = loop {
        if is_stopping {
            _ = link.ask(json!({"verb": "kill", "id": id})).await;
        }
        // A cluster that cannot be reached says nothing about the application, so that is only ever waited out.
        let status = link.ask(json!({"verb": "status", "id": id})).await;
        let news = status.as_ref().map_or_else(
            |error| format!("cannot ask after {id}: {error:#}"),
            |status| format!("{id} is {}", status.state),
        );
        if let Ok(status) = status {
            driver.follow(&status, &executors.http).await;
            if verdict::exit_code(&status, None).is_some() {
                break status;
            }
        }
        if news != said {
            say(&news);
            said = news;
        }
        if !is_stopping && executors_read_at.elapsed() >= BETWEEN_EXECUTORS_READS {
            tokio::select! {
                () = executors.read() => executors_read_at = Instant::now(),
                _ = terminate.recv() => is_stopping = true,
            }
        }
        is_stopping |= tokio::time::timeout(BETWEEN_LOOKS, terminate.recv()).await.is_ok();
    };

    executors.read().await;
    let events = read_containers_events(id, &mut driver, &executors.http).await;
    executors.read().await;
    if status.archives_logs {
        read_archive(id, link, &mut driver, &mut executors, events).await;
    }
    executors.explain_gaps();
    _ = std::io::stderr().write_all(&driver.open_line);
    driver
        .tails
        .iter()
        .filter_map(|tail| tail.failure.as_ref())
        .take(1)
        .for_each(|failure| say(format_args!("the end of the driver's log could not be read: {failure}")));
    let reason = status.message.as_deref().map(str::trim).filter(|message| !message.is_empty());
    say(format_args!(
        "{id} is {}{}",
        status.state,
        reason.map(|reason| format!(": {reason}")).unwrap_or_default()
    ));
    Ok(verdict::exit_code(&status, logs::facts(task).exit_code).unwrap_or(1))
}

/// YARN's driver writes its event log among its container's logs. Gives that file, if it has yet to be read whole.
async fn read_containers_events(id: &str, driver: &mut Driver<'_>, http: &reqwest::Client) -> Option<Tail> {
    let source = driver.tails.first()?.source.clone();
    let is_among_logs = logs::facts(driver.task)
        .events
        .is_some_and(|events| source.container().is_some_and(|id| events.contains(id)));
    let attempt: u32 = source.container().filter(|_| is_among_logs)?.rsplit('_').nth(1)?.parse().ok()?;
    let (name, task, deadline) = (format!("{id}_{attempt}"), driver.task, Instant::now() + CLOSING);
    let read = async |name: &str| {
        let mut tail = Tail::new(source.clone(), name);
        tail.read(http, |bytes| append(&task.join("events").join(name), bytes)).await;
        Some(tail).filter(|tail| tail.failure.is_some())
    };
    let mut unread = read(&name).await;
    while unread.is_some() && Instant::now() < deadline {
        sleep(BETWEEN_LOOKS / 2).await;
        unread = read(&name).await;
    }
    driver.read(http).await;
    // A driver that was killed never gives it its final name.
    if unread.is_some() { read(&format!("{name}.inprogress")).await.and(unread) } else { None }
}

/// With log aggregation, nodes drop a container's files as soon as its application has ended.
async fn read_archive(
    id: &str,
    link: &mut Link<'_>,
    driver: &mut Driver<'_>,
    executors: &mut Executors,
    events: Option<Tail>,
) {
    let (task, deadline) = (driver.task, Instant::now() + ARCHIVING);
    let mut complete = async |tail: &mut Tail, mut take: &mut dyn FnMut(&[u8])| {
        let copy = task.join("archived");
        while tail.failure.is_some() && Instant::now() < deadline {
            let request = json!({"verb": "archived", "id": id, "container": tail.source.container(), "file": tail.file, "to": copy});
            let page =
                link.ask(request).await.ok().and_then(|_| std::fs::read(&copy).ok()).unwrap_or_default();
            match logs::unwrap_containers(&page, u64::MAX) {
                Some((length, bytes)) => tail.catch_up(length, bytes, &mut take),
                None => sleep(BETWEEN_LOOKS).await,
            }
        }
        _ = std::fs::remove_file(copy);
    };
    for tail in &mut driver.tails {
        let is_stdout = tail.file == STREAMS[0];
        complete(tail, &mut |bytes| Driver::relay(task, &mut driver.open_line, is_stdout, bytes)).await;
    }
    executors.read().await;
    for (tail, copy) in &mut executors.tails {
        complete(tail, &mut |bytes| append(copy, bytes)).await;
    }
    if let Some(mut tail) = events {
        let copy = task.join("events").join(&tail.file);
        complete(&mut tail, &mut |bytes| append(&copy, bytes)).await;
    }
}
