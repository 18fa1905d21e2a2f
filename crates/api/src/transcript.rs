//! Turns a watch's output into text to read. Tasks and streams never mix within a line.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;

use neap_spec::{Name, Stream};
use regex::bytes::Regex;

use crate::{Event, Output, Run, WatchQuery};

/// The logs cut lines well below this. Only a progress bar's carriage returns let one grow longer.
const LONGEST_HELD: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct Layout {
    pub timestamps: bool,
    pub grep: Option<Regex>,
}

/// A line, or where one task is shown with no layout, whatever it wrote.
pub struct Piece<'a> {
    /// Its `time` is that of the line's first byte.
    pub source: &'a Output,
    /// With the line's ending, if it has one.
    pub text: &'a [u8],
    prefix: &'a str,
    has_timestamp: bool,
    is_line: bool,
}

impl Piece<'_> {
    pub fn write(&self, to: &mut Vec<u8>) {
        if self.has_timestamp {
            _ = write!(to, "{} ", self.source.time);
        }
        to.extend_from_slice(self.prefix.as_bytes());
        to.extend_from_slice(self.text);
        if self.is_line && !self.text.ends_with(b"\n") {
            to.push(b'\n');
        }
    }
}

pub struct Transcript {
    layout: Layout,
    /// Whether each step has several tasks. Empty if only one task is shown.
    steps: HashMap<Name, bool>,
    prefix_width: usize,
    is_by_line: bool,
    /// How far each attempt has been shown, by serial, so that a new connection repeats nothing.
    shown: HashMap<u32, u64>,
    unfinished: BTreeMap<(u32, Stream), (Output, Vec<u8>)>,
}

impl Transcript {
    pub fn new(run: &Run, query: &WatchQuery, layout: Layout) -> Self {
        let steps = run.steps.iter().filter(|step| query.step.as_ref().is_none_or(|name| *name == step.name));
        let mut steps: HashMap<_, _> =
            steps.map(|step| (step.name.clone(), step.count > 1 && query.index.is_none())).collect();
        if steps.len() == 1 && !steps.values().any(|has_several| *has_several) {
            steps.clear();
        }
        let prefix_width = steps.keys().map(|name| name.as_str().chars().count()).max().unwrap_or(0).min(24);
        let has_executors = query.executors && run.steps.iter().any(|step| !step.executors.is_empty());
        let is_by_line = has_executors || !steps.is_empty() || layout.timestamps || layout.grep.is_some();
        Self { layout, steps, prefix_width, is_by_line, shown: HashMap::new(), unfinished: BTreeMap::new() }
    }

    /// Gives whole lines even of a single task.
    pub fn by_line(self) -> Self {
        Self { is_by_line: true, ..self }
    }

    pub fn add(&mut self, event: Event, mut each: impl FnMut(Piece)) {
        match event {
            Event::Output(output) => self.add_output(output, &mut each),
            Event::Step { step, count: Some(2..), .. } => {
                self.steps.get_mut(&step).into_iter().for_each(|has_several| *has_several = true)
            }
            Event::Attempt { attempt, .. } if attempt.state.has_ended() => {
                self.finish_attempt(attempt.serial, &mut each)
            }
            _ => {}
        }
    }

    /// Gives up the lines that were never ended.
    pub fn finish(&mut self, mut each: impl FnMut(Piece)) {
        for (source, line) in std::mem::take(&mut self.unfinished).into_values() {
            self.show(&source, &self.prefix(&source), &line, &mut each);
        }
    }

    fn finish_attempt(&mut self, serial: u32, each: &mut impl FnMut(Piece)) {
        for stream in [Stream::Stdout, Stream::Stderr, Stream::File] {
            if let Some((source, line)) = self.unfinished.remove(&(serial, stream)) {
                self.show(&source, &self.prefix(&source), &line, each);
            }
        }
    }

    fn add_output(&mut self, mut output: Output, each: &mut impl FnMut(Piece)) {
        let shown = self.shown.entry(output.serial).or_default();
        if output.position <= *shown {
            return;
        }
        *shown = output.position;
        let bytes = output.take_bytes();
        self.is_by_line |= output.executor.is_some();
        if !self.is_by_line {
            return self.show(&output, "", &bytes, each);
        }
        if output.stream == Stream::Note {
            self.finish_attempt(output.serial, each);
        }
        let (key, prefix) = ((output.serial, output.stream), self.prefix(&output));
        let mut held = self.unfinished.remove(&key);
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            let is_whole = part.ends_with(b"\n");
            match held.take() {
                None if is_whole => self.show(&output, &prefix, part, each),
                None => held = Some((output.clone(), part.to_vec())),
                Some((source, mut line)) => {
                    line.extend_from_slice(part);
                    match is_whole || line.len() > LONGEST_HELD {
                        true => self.show(&source, &prefix, &line, each),
                        false => held = Some((source, line)),
                    }
                }
            }
        }
        self.unfinished.extend(held.map(|held| (key, held)));
    }

    fn prefix(&self, source: &Output) -> String {
        let task = match self.steps.get(&source.step) {
            None => String::new(),
            Some(false) => format!("{:1$} | ", source.step, self.prefix_width),
            Some(true) => {
                format!("{:1$} | ", format!("{}[{}]", source.step, source.index), self.prefix_width)
            }
        };
        task + &source.executor.as_ref().map(|id| format!("executor {id} | ")).unwrap_or_default()
    }

    fn show(&self, source: &Output, prefix: &str, text: &[u8], each: &mut impl FnMut(Piece)) {
        let line = text.strip_suffix(b"\n").map_or(text, |line| line.strip_suffix(b"\r").unwrap_or(line));
        if self.layout.grep.as_ref().is_none_or(|pattern| pattern.is_match(line)) {
            each(Piece {
                source,
                text,
                prefix,
                has_timestamp: self.layout.timestamps,
                is_line: self.is_by_line,
            });
        }
    }
}
