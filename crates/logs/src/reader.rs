//! Reads a log from a position. It holds no file open between calls, so a run may have any number of logs.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};

use neap_spec::{Stream, Time};

use crate::frame::{HEADER, Header};
use crate::{Chunk, Log, Position};

/// More than any frame.
const BATCH: u64 = 512 << 10;

/// The next chunks, each with the position after it. None means that there is no more for now.
pub fn read(log: &Log, mut position: Position) -> io::Result<Vec<(Chunk, Position)>> {
    let mut chunks = Vec::new();
    while chunks.is_empty() {
        let mut file = match File::open(log.file(position.file)) {
            Ok(file) => file,
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(_) if position.file == 0 => break,
            Err(_) => return Ok(past_the_gap(log, position.file)?.into_iter().collect()),
        };
        let mut batch =
            Vec::with_capacity(file.metadata()?.len().saturating_sub(position.offset).min(BATCH) as usize);
        file.seek(SeekFrom::Start(position.offset))?;
        file.take(BATCH).read_to_end(&mut batch)?;

        let mut rest = &batch[..];
        loop {
            let frame = Header::read(rest)
                .and_then(|header| Some((rest[HEADER..].split_at_checked(header.length)?, header)));
            let Some(((bytes, after), Header { stream, time, length })) = frame else { return Ok(chunks) };
            let Some(stream) = stream else { break };
            (rest, position.offset) = (after, position.offset + (HEADER + length) as u64);
            chunks.push((Chunk { stream, time, bytes: bytes.to_vec() }, position));
        }
        position = Position { file: position.file + 1, offset: 0 };
    }
    Ok(chunks)
}

/// A note of what rotation has dropped, and the position at which the log goes on.
fn past_the_gap(log: &Log, missing: u32) -> io::Result<Option<(Chunk, Position)>> {
    let prefix = format!("{}.", log.serial);
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(&prefix)?.parse::<u32>().ok();
    let next =
        fs::read_dir(&log.directory)?.flatten().filter_map(number).filter(|number| *number > missing).min();
    Ok(next.map(|file| {
        let mut first = [0; HEADER];
        _ = File::open(log.file(file)).and_then(|mut file| file.read_exact(&mut first));
        let time = Header::read(&first).map_or(Time(0), |header| header.time);
        let note = format!(
            "[neap: the log passed its size limit; {} of its files are dropped here]\n",
            file - missing
        );
        (Chunk { stream: Stream::Note, time, bytes: note.into() }, Position { file, offset: 0 })
    }))
}
