//! Copies a container's output into its attempt's log as it comes, since the kubelet keeps only the newest part.
//!
//! Each line becomes a frame with the kubelet's time, so that a log is the same whoever has copied it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use neap_logs::{COLLECTED_BYTES, Position, Writer};
use neap_model::{AttemptId, Launch, Program};
use neap_spark::Facts;
use neap_spec::{Stream, Time};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::sync::watch;

use super::Shared;
use crate::api::{Error, Result};
use crate::objects;
use crate::seen::Pod;

const LONGEST_READ: u64 = 64 << 10;
/// The kubelet starts a new file at 10 MiB, and another replica could then not read the old one.
const STORED_EVERY: u64 = 4 << 20;
const LAST_TRIES: u32 = 5;
const AFTER_A_FAILURE: Duration = Duration::from_secs(1);

pub struct Output {
    shared: Arc<Shared>,
    attempt: AttemptId,
    writer: Writer,
    /// The time of the latest line, and how many lines have it.
    latest: (Time, usize),
    /// A driver's facts are taken out of its output.
    is_driver: bool,
    unstored: u64,
    stored: Vec<(PathBuf, u64)>,
}

fn count_in(latest: &mut (Time, usize), time: Time) {
    *latest = (time, if latest.0 == time { latest.1 + 1 } else { 1 });
}

/// The task's word is taken only for the port and the path, so that it cannot send the gateway to another's address.
fn at_address(fact: &str, address: &str) -> Option<String> {
    let Some(ui) = fact.strip_prefix("ui ") else { return Some(fact.into()) };
    let (authority, rest) = ui.strip_prefix("http://")?.split_once('/')?;
    let address =
        std::net::SocketAddr::new(address.parse().ok()?, authority.rsplit_once(':')?.1.parse().ok()?);
    Some(format!("ui http://{address}/{rest}"))
}

impl Output {
    /// Goes on after what an earlier server has copied.
    pub async fn open(shared: Arc<Shared>, launch: &Launch, secrets: &[String], is_adopted: bool) -> Self {
        let (attempt, log) = (launch.attempt, shared.shelf.log(launch.attempt));
        let (mut end, mut latest, mut next) = (Position::default(), (Time(0), 0), Position::default());
        if is_adopted {
            while let Err(error) = shared.shelf.restore(attempt.run, Some(attempt.serial)).await {
                tracing::warn!("cannot fetch the log of {attempt} yet: {error}");
                tokio::time::sleep(5 * AFTER_A_FAILURE).await;
            }
            while let Some(chunks) = neap_logs::read(&log, next).ok().filter(|chunks| !chunks.is_empty()) {
                for (chunk, after) in chunks {
                    next = after;
                    if chunk.stream == Stream::Stdout {
                        end = after;
                        chunk.bytes.ends_with(b"\n").then(|| count_in(&mut latest, chunk.time));
                    }
                }
                tokio::task::yield_now().await;
            }
        }
        let writer = Writer::new(log, shared.config.rotation, end).hiding(secrets);
        let is_driver = matches!(launch.program, Program::Spark(_));
        Self { shared, attempt, writer, latest, is_driver, unstored: 0, stored: Vec::new() }
    }

    /// Until it has read to the end once `is_over` says that the container has.
    pub async fn follow(&mut self, pod: &Pod, container: &str, mut is_over: watch::Receiver<bool>) {
        let mut tries = 0;
        loop {
            let was_over = *is_over.borrow_and_update();
            match self.read(pod, container).await {
                Err(error) if was_over && error.is_passing() && tries < LAST_TRIES => tries += 1,
                Err(error) if was_over && error.is_passing() => {
                    return self.note(&format!("the end of this log could not be read: {error}"));
                }
                _ if was_over => return,
                _ => {}
            }
            _ = tokio::time::timeout(AFTER_A_FAILURE, is_over.changed()).await;
        }
    }

    async fn read(&mut self, pod: &Pod, container: &str) -> Result<()> {
        let (since, mut repeated) = self.latest;
        let from =
            if since == Time(0) { String::new() } else { format!("&sinceTime={:.0}", since.timestamp()) };
        let path = format!(
            "{}/log?container={container}&follow=true&timestamps=true{from}",
            objects::path(&pod.id())
        );
        let mut stream =
            tokio::io::BufReader::with_capacity(LONGEST_READ as usize, self.shared.api.stream(&path).await?);
        let (mut piece, mut open_line, mut is_old) = (Vec::new(), None, true);
        loop {
            piece.clear();
            if (&mut stream)
                .take(LONGEST_READ)
                .read_until(b'\n', &mut piece)
                .await
                .map_err(Error::unreachable)?
                == 0
            {
                return Ok(());
            }
            let stamped = || {
                let space = piece.iter().take(40).position(|byte| *byte == b' ')?;
                Some((str::from_utf8(&piece[..space]).ok()?.parse::<Time>().ok()?, &piece[space + 1..]))
            };
            // What has no time is the kubelet's own complaint, such as that the container has been removed.
            let Some((time, text)) = open_line.map(|time| (time, &piece[..])).or_else(stamped) else {
                continue;
            };
            is_old &= time < since || time == since && repeated > 0;
            open_line = Some(time).filter(|_| !text.ends_with(b"\n"));
            if is_old {
                repeated -= usize::from(time == since && open_line.is_none());
            } else {
                self.take(
                    time,
                    text,
                    open_line.is_none() || piece.len() < LONGEST_READ as usize,
                    &pod.status.pod_ip,
                );
            }
            if !stream.buffer().contains(&b'\n') {
                self.flush().await;
            }
        }
    }

    fn take(&mut self, time: Time, text: &[u8], ends_line: bool, address: &str) {
        let fact = text
            .strip_prefix(Facts::MARK.as_bytes())
            .filter(|_| self.is_driver)
            .and_then(|fact| str::from_utf8(fact).ok());
        if let Some(fact) = fact {
            let (annex, fact) = (self.shared.shelf.log(self.attempt).annex(), at_address(fact, address));
            let note = |fact: String| {
                File::options()
                    .append(true)
                    .create(true)
                    .open(annex.join("facts"))?
                    .write_all(fact.as_bytes())
            };
            _ = fs::create_dir_all(&annex).and_then(|()| fact.map_or(Ok(()), note));
            return;
        }
        self.writer.append(Stream::Stdout, time, text);
        self.unstored += text.len() as u64;
        ends_line.then(|| count_in(&mut self.latest, time));
    }

    fn note(&mut self, text: &str) {
        self.writer.append(Stream::Note, Time::now(), format!("[neap: {text}]\n").as_bytes());
    }

    /// A full disk delays output, and loses none that the kubelet still has.
    async fn flush(&mut self) {
        while self.writer.flush().is_err() {
            tokio::time::sleep(AFTER_A_FAILURE).await;
        }
        self.shared.report(neap_model::Report::Wrote(self.attempt));
        if self.unstored >= STORED_EVERY && self.shared.shelf.bucket.is_some() {
            self.unstored = 0;
            self.shared.api.while_leading().await;
            _ = self.shared.shelf.store_log(self.attempt, self.writer.end(), &mut self.stored).await;
        }
    }

    /// Adds the log files in a courier's parcel, and keeps its event log beside the log. It blocks.
    pub fn unpack(&mut self, parcel: &Path, time: Time) -> io::Result<()> {
        let (events, mut left) =
            (self.shared.shelf.log(self.attempt).annex().join("events"), COLLECTED_BYTES);
        self.writer.finish(time);
        for entry in tar::Archive::new(File::open(parcel)?).entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            match (path.strip_prefix("logs"), path.file_name()) {
                _ if !entry.header().entry_type().is_file() => {}
                (Ok(name), _) if left > 0 => left = self.writer.append_file(name, entry, left, time)?,
                (Err(_), Some(name)) if self.is_driver => {
                    fs::create_dir_all(&events)?;
                    io::copy(&mut entry, &mut File::create(events.join(name))?)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns once all of it is stored.
    pub async fn close(mut self, time: Time) {
        self.writer.finish(time);
        self.flush().await;
        loop {
            self.shared.api.while_leading().await;
            let Err(error) =
                self.shared.shelf.store_log(self.attempt, self.writer.end(), &mut self.stored).await
            else {
                return;
            };
            tracing::warn!("cannot store the log of {} yet: {error}", self.attempt);
            tokio::time::sleep(5 * AFTER_A_FAILURE).await;
        }
    }
}
