//! Appends to a log. What cannot be written is kept, so that a full disk delays output and loses none.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use neap_spec::{Stream, Time};
use serde::{Deserialize, Serialize};

use crate::frame::Header;
use crate::mask::Mask;
use crate::{CUT_MARK, LONGEST_LINE, Log, Position};

const LONGEST_FRAME: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rotation {
    /// Below 4 GiB.
    pub file_bytes: u64,
    /// How many files are kept: the first, which shows how the task began, and the latest. At least 2.
    pub files: u32,
}

impl Rotation {
    /// The most that a running instance keeps in its `NEAP_LOG_DIR`.
    pub fn of_log_directory(self) -> u64 {
        self.file_bytes * u64::from(self.files.min(4))
    }
}

impl Default for Rotation {
    fn default() -> Self {
        Self { file_bytes: 64 << 20, files: 64 }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Writer {
    log: Log,
    rotation: Rotation,
    end: Position,
    unwritten: Vec<u8>,
    /// The length so far of each stream's last line.
    open_lines: [usize; 4],
    /// For each stream that has had output, if there are secrets.
    masks: Vec<(Stream, Mask)>,
    blank_mask: Option<Mask>,
    #[serde(skip)]
    file: Option<File>,
}

impl Writer {
    /// Writes from `end` on, over anything that an interrupted writer left there.
    pub fn new(log: Log, rotation: Rotation, end: Position) -> Self {
        Self {
            log,
            rotation,
            end,
            unwritten: Vec::new(),
            open_lines: [0; 4],
            masks: Vec::new(),
            blank_mask: None,
            file: None,
        }
    }

    /// Has it write `***` for each of these. Output that could be the start of one waits for more, or for `finish`.
    pub fn hiding(self, secrets: &[String]) -> Self {
        Self { blank_mask: (!secrets.is_empty()).then(|| Mask::new(secrets)), ..self }
    }

    /// Of what has been flushed.
    pub fn end(&self) -> Position {
        self.end
    }

    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub fn append(&mut self, stream: Stream, time: Time, bytes: &[u8]) {
        let Some(blank) = &self.blank_mask else { return self.frame(stream, time, bytes) };
        let position = self.masks.iter().position(|(other, _)| *other == stream).unwrap_or_else(|| {
            self.masks.push((stream, blank.clone()));
            self.masks.len() - 1
        });
        let shown = self.masks[position].1.feed(bytes);
        self.frame(stream, time, &shown);
    }

    /// A log file of the task's, under a heading. It reads at most `most` bytes, and returns how many of those are left.
    pub fn append_file(&mut self, name: &Path, file: impl Read, most: u64, time: Time) -> io::Result<u64> {
        self.append(Stream::Note, time, format!("==> {} <==\n", name.display()).as_bytes());
        let (mut file, mut buffer, mut last) = (file.take(most), vec![0; LONGEST_FRAME], b'\n');
        while let length @ 1.. = file.read(&mut buffer)? {
            self.append(Stream::File, time, &buffer[..length]);
            self.flush()?;
            last = buffer[length - 1];
        }
        self.append(Stream::File, time, if last == b'\n' { b"" } else { b"\n" });
        self.finish(time);
        if file.limit() == 0 {
            self.append(Stream::Note, time, b"[neap: log files cut at 1 GiB]\n");
            self.finish(time);
        }
        Ok(file.limit())
    }

    /// Appends what was held back, since no more is to come.
    pub fn finish(&mut self, time: Time) {
        for (stream, mut mask) in std::mem::take(&mut self.masks) {
            self.frame(stream, time, &mask.finish());
        }
    }

    fn frame(&mut self, stream: Stream, time: Time, bytes: &[u8]) {
        // A frame is shorter than the longest line, so only the line that it continues can pass that.
        for bytes in bytes.chunks(LONGEST_FRAME) {
            let open = &mut self.open_lines[stream as usize];
            // A progress bar ends its lines with a carriage return.
            let (continued, rest) =
                bytes.split_at(memchr::memchr2(b'\n', b'\r', bytes).unwrap_or(bytes.len()));
            let kept = &continued[..continued.len().min(LONGEST_LINE.saturating_sub(*open))];
            let is_cut_here = *open <= LONGEST_LINE && kept.len() < continued.len();
            *open = memchr::memrchr2(b'\n', b'\r', rest)
                .map_or(*open + bytes.len(), |last| rest.len() - last - 1);

            let mark = if is_cut_here { CUT_MARK } else { "" };
            let parts = [kept, mark.as_bytes(), rest];
            let length = parts.iter().map(|part| part.len()).sum();
            if length > 0 {
                Header { stream: Some(stream), length, time }.write(&mut self.unwritten);
                parts.iter().for_each(|part| self.unwritten.extend_from_slice(part));
            }
        }
    }

    /// May be called again after an error: it writes the same bytes at the same place.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        if self.end.offset >= self.rotation.file_bytes {
            self.rotate()?;
        }
        let file = self.take_file()?;
        file.write_all_at(&self.unwritten, self.end.offset)?;
        self.file = Some(file);
        // Freed rather than cleared: most of thousands of tasks are quiet.
        self.end.offset += std::mem::take(&mut self.unwritten).len() as u64;
        Ok(())
    }

    fn take_file(&mut self) -> io::Result<File> {
        self.file.take().map_or_else(|| self.open(self.end.file), Ok)
    }

    fn open(&self, number: u32) -> io::Result<File> {
        fs::create_dir_all(&self.log.directory)?;
        File::options().write(true).create(true).truncate(false).open(self.log.file(number))
    }

    fn rotate(&mut self) -> io::Result<()> {
        // The next file exists before a reader is sent to it, so a missing one has been dropped.
        let next = self.open(self.end.file + 1)?;
        let mut last_frame = Vec::new();
        Header { stream: None, length: 0, time: Time(0) }.write(&mut last_frame);
        self.take_file()?.write_all_at(&last_frame, self.end.offset)?;
        (self.file, self.end) = (Some(next), Position { file: self.end.file + 1, offset: 0 });
        if let Some(oldest) =
            (self.end.file + 1).checked_sub(self.rotation.files).filter(|oldest| *oldest > 0)
        {
            _ = fs::remove_file(self.log.file(oldest));
        }
        Ok(())
    }
}
