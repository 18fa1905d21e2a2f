//! `neap logs`.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::Result;
use futures_util::stream::{FuturesUnordered, StreamExt};
use neap_api::{Layout, Piece, Transcript, WatchQuery};
use neap_spec::RunId;
use serde_json::json;
use tokio::time::timeout;

use crate::arguments::{Format, Logs};
use crate::connection::Connection;
use crate::exit::Status;
use crate::follow::Follower;
use crate::terminal::write_output;

pub async fn logs(logs: Logs, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    let mut runs = runs_of(&connection, &logs.run).await?;
    let query = WatchQuery {
        follow: logs.follow,
        output: true,
        step: logs.step,
        index: logs.index,
        executors: !logs.driver,
        attach: false,
    };
    let layout = Layout { timestamps: logs.timestamps, grep: logs.grep };
    // JSON is written as it comes too: a log may be larger than memory.
    let is_first = Cell::new(true);
    let write = |piece: Piece, to: &mut Vec<u8>| match format {
        Format::Text => piece.write(to),
        Format::Json => {
            let (source, text) =
                (piece.source, String::from_utf8_lossy(piece.text.strip_suffix(b"\n").unwrap_or(piece.text)));
            let line = json!({"time": source.time, "step": source.step, "index": source.index, "serial": source.serial, "stream": source.stream, "text": text});
            to.extend(format!("{}\n  {line}", if is_first.replace(false) { "[" } else { "," }).bytes());
        }
    };
    let print = |bytes: &mut Vec<u8>| write_output(&mut std::io::stdout().lock(), &std::mem::take(bytes));
    let show = &async |id| {
        let ((mut follower, run), mut bytes) =
            (Follower::open(&connection, id, query.clone()).await?, Vec::new());
        let mut transcript = Transcript::new(&run, &query, layout.clone());
        if format == Format::Json {
            transcript = transcript.by_line();
        }
        while let Some(events) = follower.next().await? {
            events.into_iter().for_each(|event| transcript.add(event, |piece| write(piece, &mut bytes)));
            print(&mut bytes)?;
        }
        transcript.finish(|piece| write(piece, &mut bytes));
        print(&mut bytes)?;
        anyhow::Ok(())
    };
    if logs.follow && connection.find_service(&logs.run).await.is_some() {
        // All of its versions at once, and those that come later.
        let mut shown: FuturesUnordered<_> = runs.iter().copied().map(show).collect();
        while !shown.is_empty() {
            timeout(Duration::from_secs(1), shown.next()).await.ok().flatten().transpose()?;
            let latest = runs_of(&connection, &logs.run).await.unwrap_or_default();
            shown.extend(latest.into_iter().filter(|id| runs.insert(*id)).map(show));
        }
    } else {
        for id in runs {
            show(id).await?;
        }
    }
    if format == Format::Json {
        print(&mut if is_first.get() { "[\n]\n" } else { "\n]\n" }.into())?;
    }
    Ok(Status::Done)
}

/// A service has a run for each version that has instances.
async fn runs_of(connection: &Connection, name: &str) -> Result<BTreeSet<RunId>> {
    let members = connection.find_service(name).await.and_then(|service| service.members);
    Ok(members
        .into_iter()
        .flatten()
        .map(|member| member.run)
        .chain([connection.find_run(name).await?])
        .collect())
}

/// Of the attempt that wrote last.
pub async fn last_lines(connection: &Connection, id: RunId) -> Result<VecDeque<String>> {
    const SHOWN: usize = 10;
    let query = WatchQuery { output: true, ..WatchQuery::default() };
    let (mut follower, run) = Follower::open(connection, id, query.clone()).await?;
    let mut transcript = Transcript::new(&run, &query, Layout::default()).by_line();
    let (mut lines, mut writer) = (VecDeque::new(), None);
    let mut keep = |piece: Piece| {
        let is_another = writer.replace(piece.source.serial) != Some(piece.source.serial);
        lines.drain(..if is_another { lines.len() } else { (lines.len() + 1).saturating_sub(SHOWN) });
        lines.push_back(String::from_utf8_lossy(piece.text).trim_end().chars().take(300).collect());
    };
    while let Some(events) = follower.next().await? {
        events.into_iter().for_each(|event| transcript.add(event, &mut keep));
    }
    transcript.finish(&mut keep);
    Ok(lines)
}
