//! Reads the logs of containers, drivers and executors from the web servers of the nodes that have them.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use memchr::memmem;
use neap_spark::Facts;

pub const STREAMS: [&str; 2] = ["stdout", "stderr"];
/// The most that is asked for at once. YARN serves only a file's end, so what has grown more than this has a gap.
const WINDOW: u64 = 64 << 20;

/// Where one process's files are.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// On one of these nodes.
    Container { nodes: Vec<String>, id: String },
    /// With the query that names the process.
    Worker { url: String, query: String },
}

impl Source {
    /// From the address of its page for people.
    pub fn of_page(page: &str) -> Option<Self> {
        if let Some((node, rest)) = page.split_once("/node/containerlogs/") {
            return Some(Self::Container { nodes: vec![node.into()], id: rest.split('/').next()?.into() });
        }
        let (url, query) = page.split_once("/logPage")?;
        let query = query.split_once('?')?.1.split('&').filter(|pair| !pair.starts_with("logType="));
        Some(Self::Worker { url: url.into(), query: query.collect::<Vec<_>>().join("&") })
    }

    pub fn container(&self) -> Option<&str> {
        if let Self::Container { id, .. } = self { Some(id) } else { None }
    }
}

/// The length of a file, and as much of its end as was asked for, from between the lines that YARN puts around them.
pub fn unwrap_containers(page: &[u8], asked: u64) -> Option<(u64, &[u8])> {
    let after = |mark: &[u8]| Some(&page[memmem::find(page, mark)? + mark.len()..]);
    let length: u64 = str::from_utf8(after(b"\nLogLength:")?.split(|byte| *byte == b'\n').next()?)
        .ok()?
        .trim()
        .parse()
        .ok()?;
    Some((length, after(b"\nLogContents:\n")?.get(..length.min(asked) as usize)?))
}

/// Where a worker's answer ends in the file, the file's length, and the bytes.
fn unwrap_workers(page: &[u8]) -> Option<(u64, u64, &[u8])> {
    let (heading, bytes) = page.split_at(memchr::memchr(b'\n', page)? + 1);
    let mut words = str::from_utf8(heading).ok()?.strip_prefix("==== Bytes ")?.split(' ');
    Some((words.next()?.split_once('-')?.1.parse().ok()?, words.nth(1)?.parse().ok()?, bytes))
}

/// One file, and how far it has been read.
pub struct Tail {
    pub source: Source,
    pub file: String,
    offset: u64,
    /// Why the latest read failed.
    pub failure: Option<String>,
}

async fn get(http: &reqwest::Client, url: String) -> Result<Vec<u8>> {
    Ok(http.get(url).send().await?.error_for_status()?.bytes().await?.into())
}

pub fn client() -> Result<reqwest::Client> {
    _ = neap_api::crypto().install_default();
    Ok(reqwest::Client::builder()
        .no_proxy()
        .connect_timeout(Duration::from_secs(3))
        .read_timeout(Duration::from_secs(15))
        .build()?)
}

impl Tail {
    pub fn new(source: Source, file: &str) -> Self {
        Self { source, file: file.into(), offset: 0, failure: None }
    }

    /// Passes on what is new. Safe to cancel.
    pub async fn read(&mut self, http: &reqwest::Client, mut take: impl FnMut(&[u8])) {
        let read = match self.source.clone() {
            Source::Container { nodes, id } => self.read_container(http, nodes, &id, &mut take).await,
            Source::Worker { url, query } => {
                self.read_worker(http, &format!("{url}/log/?{query}"), &mut take).await
            }
        };
        self.failure = read.err().map(|error| format!("{error:#}"));
    }

    async fn read_worker(
        &mut self,
        http: &reqwest::Client,
        url: &str,
        take: &mut impl FnMut(&[u8]),
    ) -> Result<()> {
        loop {
            let page =
                get(http, format!("{url}&logType={}&offset={}&byteLength={WINDOW}", self.file, self.offset))
                    .await?;
            let (end, length, bytes) = unwrap_workers(&page).context("the worker's answer is not a log")?;
            if end <= self.offset {
                return Ok(());
            }
            take(bytes);
            self.offset = end;
            if end >= length {
                return Ok(());
            }
        }
    }

    async fn read_container(
        &mut self,
        http: &reqwest::Client,
        nodes: Vec<String>,
        id: &str,
        take: &mut impl FnMut(&[u8]),
    ) -> Result<()> {
        let mut outcome = Err(anyhow::anyhow!("no node has its container"));
        for node in nodes {
            let mut asked = 4096;
            outcome = loop {
                let page = match get(
                    http,
                    format!("{node}/ws/v1/node/containers/{id}/logs/{}?size=-{asked}", self.file),
                )
                .await
                {
                    Ok(page) => page,
                    Err(error) => break Err(error),
                };
                let Some((length, end)) = unwrap_containers(&page, asked) else {
                    break Err(anyhow::anyhow!("the node's answer is not a log"));
                };
                let new = length.saturating_sub(self.offset);
                if new <= asked || asked == WINDOW {
                    self.source = Source::Container { nodes: vec![node], id: id.into() };
                    self.catch_up(length, end, take);
                    return Ok(());
                }
                asked = (2 * new).min(WINDOW);
            };
        }
        outcome
    }

    /// Passes on what is new of the end of a file that now has this length.
    pub fn catch_up(&mut self, length: u64, end: &[u8], take: &mut impl FnMut(&[u8])) {
        let new = length.saturating_sub(self.offset) as usize;
        if new > end.len() {
            take(
                format!("\n[neap: {} bytes were written faster than YARN serves them]\n", new - end.len())
                    .as_bytes(),
            );
        }
        take(&end[end.len().saturating_sub(new)..]);
        (self.offset, self.failure) = (self.offset.max(length), None);
    }
}

/// Copies the logs of the executors that the driver names into the task's `logs`.
pub struct Executors {
    task: PathBuf,
    pub http: reqwest::Client,
    /// Each with its copy.
    pub tails: Vec<(Tail, PathBuf)>,
}

/// The file is made at the first output.
pub fn append(file: &Path, bytes: &[u8]) {
    if !bytes.is_empty() {
        _ = File::options().append(true).create(true).open(file).and_then(|mut file| file.write_all(bytes));
    }
}

pub fn facts(task: &Path) -> Facts {
    Facts::parse(&std::fs::read_to_string(task.join("facts")).unwrap_or_default())
}

impl Executors {
    pub fn new(task: &Path) -> Result<Self> {
        Ok(Self { task: task.into(), http: client()?, tails: Vec::new() })
    }

    /// Safe to cancel.
    pub async fn read(&mut self) {
        let named = facts(&self.task)
            .executors
            .into_iter()
            .filter_map(|(id, page)| Some((id.parse::<u32>().ok()?, Source::of_page(&page)?)));
        for (id, source) in named.skip(self.tails.len() / STREAMS.len()).collect::<Vec<_>>() {
            let copy = |stream| self.task.join(format!("logs/executor-{id}.{stream}"));
            self.tails.extend(STREAMS.map(|stream| (Tail::new(source.clone(), stream), copy(stream))));
        }
        let http = &self.http;
        let reads = self.tails.iter_mut().map(|(tail, copy)| tail.read(http, |bytes| append(copy, bytes)));
        futures_util::StreamExt::for_each_concurrent(futures_util::stream::iter(reads), 16, |read| read)
            .await;
    }

    pub fn explain_gaps(&self) {
        for (failure, copy) in
            self.tails.iter().filter_map(|(tail, copy)| Some((tail.failure.as_ref()?, copy)))
        {
            append(copy, format!("[neap: the end of this log could not be read: {failure}]\n").as_bytes());
        }
    }
}
