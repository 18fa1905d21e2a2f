//! `neap logs`.

use std::collections::VecDeque;

use anyhow::Result;
use neap_api::{Layout, Piece, Transcript, Trigger, WatchQuery};
use neap_spec::RunId;
use serde_json::json;

use crate::arguments::{Format, Logs};
use crate::connection::Connection;
use crate::exit::Status;
use crate::follow::Follower;
use crate::terminal::write_output;

pub async fn logs(logs: Logs, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    let mut next = Some(connection.find_run(&logs.run).await?);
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
    let mut is_first = true;
    let mut write = |piece: Piece, to: &mut Vec<u8>| match format {
        Format::Text => piece.write(to),
        Format::Json => {
            let (source, text) =
                (piece.source, String::from_utf8_lossy(piece.text.strip_suffix(b"\n").unwrap_or(piece.text)));
            let line = json!({"time": source.time, "step": source.step, "index": source.index, "serial": source.serial, "stream": source.stream, "text": text});
            to.extend(format!("{}\n  {line}", if std::mem::take(&mut is_first) { "" } else { "," }).bytes());
        }
    };
    let (opening, closing) = if format == Format::Json { ("[", "\n]\n") } else { ("", "") };
    let mut bytes = Vec::from(opening);
    while let Some(id) = next {
        let (mut follower, run) = Follower::open(&connection, id, query.clone()).await?;
        let mut transcript = Transcript::new(&run, &query, layout.clone());
        if format == Format::Json {
            transcript = transcript.by_line();
        }
        while let Some(events) = follower.next().await? {
            events.into_iter().for_each(|event| transcript.add(event, |piece| write(piece, &mut bytes)));
            write_output(&mut std::io::stdout().lock(), &std::mem::take(&mut bytes))?;
        }
        transcript.finish(|piece| write(piece, &mut bytes));
        // A service is followed into its next version.
        let service = if logs.follow && run.trigger == Trigger::Service {
            connection.find_service(&logs.run).await
        } else {
            None
        };
        next = service.and_then(|service| service.run).filter(|other| *other != id);
    }
    bytes.extend(closing.bytes());
    write_output(&mut std::io::stdout().lock(), &bytes)?;
    Ok(Status::Done)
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
