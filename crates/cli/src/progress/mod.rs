//! Shows a run as it goes: a live tree on a terminal and plain lines elsewhere, with the tasks' output above.

mod tracker;
mod tree;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use console::Term;
use neap_api::{Event, Layout, Piece, Run, Transcript, WatchQuery};
use neap_spec::{RunId, State, Stream};

use self::tracker::Tracker;
use crate::arguments::Format;
use crate::connection::Connection;
use crate::exit::Status;
use crate::follow::Follower;
use crate::terminal::{self, write_output};

const FRAME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Showing {
    Progress,
    Output,
    /// What its one task writes, without the log files that are collected after it. The run lives as long as this watch.
    Driver,
}

pub struct Display<'a> {
    connection: &'a Connection,
    follower: Follower<'a>,
    tracker: Tracker,
    transcript: Transcript,
    showing: Showing,
    format: Format,
    /// The terminal, if stderr is one.
    screen: Option<Term>,
    lines_drawn: usize,
    drawn_at: Instant,
    /// A single task has the terminal to itself while it runs, as it would in a shell.
    is_yielding: bool,
    /// Output that is about to be written, and whether each part is for stdout.
    pending: Vec<(bool, Vec<u8>)>,
    writing: Option<tokio::task::JoinHandle<io::Result<()>>>,
    is_mid_line: bool,
    has_cut_line: bool,
}

impl<'a> Display<'a> {
    pub async fn open(
        connection: &'a Connection,
        id: RunId,
        showing: Showing,
        format: Format,
    ) -> Result<Self> {
        let with_output = showing != Showing::Progress;
        let query = WatchQuery {
            follow: true,
            output: with_output,
            attach: showing == Showing::Driver,
            ..WatchQuery::default()
        };
        let (follower, run) = Follower::open(connection, id, query.clone()).await?;
        let transcript = Transcript::new(&run, &query, Layout::default());
        let tracker = Tracker::new(run);
        let screen = Some(Term::buffered_stderr())
            .filter(|term| term.is_term() && std::env::var("TERM").is_ok_and(|kind| kind != "dumb"));
        if screen.is_none() {
            tracker.opening_lines().iter().for_each(|line| terminal::note(terminal::defused(line)));
        }
        let is_yielding = with_output && tracker.is_one_task();
        let (lines_drawn, drawn_at, pending) = (0, Instant::now(), Vec::new());
        Ok(Self {
            connection,
            follower,
            tracker,
            transcript,
            showing,
            format,
            screen,
            lines_drawn,
            drawn_at,
            is_yielding,
            pending,
            writing: None,
            is_mid_line: false,
            has_cut_line: false,
        })
    }

    /// Until the run has ended. Safe to cancel, and to call again.
    pub async fn follow(&mut self) -> Result<()> {
        loop {
            let next_frame = (self.drawn_at + FRAME).into();
            let events = tokio::select! {
                events = self.follower.next() => events?,
                () = async { tokio::time::sleep_until(next_frame).await }, if self.screen.is_some() => Some(Vec::new()),
            };
            let Some(events) = events else { return Ok(()) };
            events.into_iter().for_each(|event| self.take(event));
            if !self.pending.is_empty() || self.drawn_at.elapsed() >= FRAME {
                self.erase()?;
                self.flush().await?;
                self.draw()?;
            }
        }
    }

    fn take(&mut self, event: Event) {
        if self.showing == Showing::Driver
            && matches!(&event, Event::Output(output) if matches!(output.stream, Stream::File | Stream::Note))
        {
            return;
        }
        let is_retry = matches!(&event, Event::Attempt { attempt, .. } if attempt.retry_at.is_some());
        let line = self.tracker.update(&event).filter(|_| self.screen.is_none() || is_retry);
        self.transcript.add(event, |piece| queue(&mut self.pending, self.format, &piece));
        self.pending.extend(line.map(|line| (false, format!("{}\n", terminal::defused(&line)).into())));
    }

    /// On another thread, so that Ctrl-C is heard while a pager is not reading.
    async fn flush(&mut self) -> io::Result<()> {
        self.finish_writing().await?;
        let pending = std::mem::take(&mut self.pending);
        let Some((_, last)) = pending.last() else { return Ok(()) };
        self.is_mid_line = !last.ends_with(b"\n");
        let is_cut = |(is_stdout, bytes): &(bool, Vec<u8>)| {
            *is_stdout && memchr::memmem::find(bytes, neap_logs::CUT_MARK.as_bytes()).is_some()
        };
        self.has_cut_line |= pending.iter().any(is_cut);
        self.writing = Some(tokio::task::spawn_blocking(move || {
            pending.into_iter().try_for_each(|(is_stdout, bytes)| match is_stdout {
                true => write_output(&mut io::stdout().lock(), &bytes),
                false => write_output(&mut io::stderr().lock(), &bytes).or(Ok(())),
            })
        }));
        self.finish_writing().await
    }

    async fn finish_writing(&mut self) -> io::Result<()> {
        let Some(writing) = &mut self.writing else { return Ok(()) };
        let written = writing.await;
        self.writing = None;
        written?
    }

    fn erase(&mut self) -> io::Result<()> {
        let Some(screen) = self.screen.as_ref().filter(|_| self.lines_drawn > 0) else { return Ok(()) };
        // A new frame is written along with the erasure of the last, so that it does not flicker.
        screen.clear_last_lines(std::mem::take(&mut self.lines_drawn))?;
        if self.pending.is_empty() { Ok(()) } else { screen.flush() }
    }

    fn draw(&mut self) -> io::Result<()> {
        self.drawn_at = Instant::now();
        let Some(mut screen) = self.screen.as_ref() else { return Ok(()) };
        let is_running = self.tracker.steps.first().is_some_and(|step| !step.live.is_empty())
            && self.tracker.run.waiting.is_none()
            && self.tracker.preparing(0).is_none();
        if !(self.is_yielding && (is_running || self.is_mid_line || self.tracker.run.state.has_ended())) {
            let (height, width) = screen.size();
            for line in tree::draw(&self.tracker, usize::from(height).saturating_sub(2).min(30)) {
                writeln!(
                    screen,
                    "{}",
                    console::truncate_str(&line, usize::from(width).saturating_sub(1), "…")
                )?;
                self.lines_drawn += 1;
            }
        }
        Term::flush(screen)
    }

    /// A line of the command's own, above the tree.
    pub fn say(&mut self, line: &str) -> io::Result<()> {
        self.erase()?;
        self.screen.iter().try_for_each(Term::flush)?;
        terminal::note(format!("{}{line}", if self.screen.is_some() { "\r\x1b[K" } else { "" }));
        Ok(())
    }

    /// Leaves the verdict, and with `-o json` the run.
    pub async fn finish(mut self) -> Result<Status> {
        self.transcript.finish(|piece| queue(&mut self.pending, self.format, &piece));
        self.erase()?;
        self.flush().await?;
        self.draw()?;
        let state = self.tracker.run.state;
        let mut lines = self.tracker.closing_lines();
        lines[0] = terminal::colour(state).for_stderr().apply_to(&lines[0]).to_string();
        lines.extend(self.has_cut_line.then(|| {
            "warning: a line of its output was too long, and is cut; write such data to a file".into()
        }));
        let line_break = if self.is_mid_line && self.screen.is_some() { "\n" } else { "" };
        terminal::note(line_break.to_string() + &terminal::defused(&lines.join("\n")));
        if self.format == Format::Json {
            let run: Run = self.connection.client.get(&format!("runs/{}", self.tracker.run.id)).await?;
            terminal::report(self.format, &run, |_| String::new())?;
        }
        Ok(if state == State::Succeeded { Status::Done } else { Status::RunFailed })
    }
}

/// A task's stdout goes to ours, unless that is kept for JSON.
fn queue(pending: &mut Vec<(bool, Vec<u8>)>, format: Format, piece: &Piece) {
    let is_stdout = piece.source.stream == Stream::Stdout && format == Format::Text;
    if pending.last().is_none_or(|(was_stdout, _)| *was_stdout != is_stdout) {
        pending.push((is_stdout, Vec::new()));
    }
    pending.last_mut().into_iter().for_each(|(_, bytes)| piece.write(bytes));
}
