//! Writing to people: tables, states, times, and tasks' bytes, which must not be able to drive the terminal.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use console::{Style, measure_text_width, style};
use neap_spec::{Period, State, Time};
use serde::Serialize;

use crate::arguments::Format;
use crate::exit::Status;

pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    Ok(stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush())?)
}

/// A line on stderr, in one write. Nobody may be reading it, and that is no reason to stop.
pub fn note(line: impl std::fmt::Display) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Prints `value` as JSON, or as `text` puts it.
pub fn report<T: Serialize>(format: Format, value: &T, text: impl FnOnce(&T) -> String) -> Result<Status> {
    match format {
        Format::Json => print(serde_json::to_string_pretty(value)? + "\n")?,
        Format::Text => write_output(&mut io::stdout().lock(), text(value).as_bytes())?,
    }
    Ok(Status::Done)
}

/// Untouched into a file or pipe, and defused on a terminal.
pub fn write_output(to: &mut (impl Write + IsTerminal), bytes: &[u8]) -> io::Result<()> {
    match to.is_terminal() {
        true => to.write_all(defused(&String::from_utf8_lossy(bytes)).as_bytes())?,
        false => to.write_all(bytes)?,
    }
    to.flush()
}

/// Colours, and erasing the line as progress bars do, may stay. Any other control is shown instead of obeyed.
pub fn defused(text: &str) -> String {
    let is_harmless = |after: &str| {
        let command = after
            .strip_prefix('[')
            .map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';'));
        command.is_some_and(|command| command.starts_with(['m', 'K']))
    };
    let shown = |(at, c): (usize, char)| match c {
        '\n' | '\r' | '\t' => c,
        '\x1b' if is_harmless(&text[at + 1..]) => c,
        '\0'..' ' => char::from_u32(0x2400 + c as u32).unwrap_or(char::REPLACEMENT_CHARACTER),
        _ if c.is_control() => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    text.char_indices().map(shown).collect()
}

/// Lines up cells, whatever their script or colour.
pub fn columns(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| measure_text_width(cell)).max()
    };
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).filter(|(_, width)| **width > 0);
        let padded: String = cells
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - measure_text_width(cell)))
            .collect();
        padded.trim_end().to_string()
    };
    rows.iter().map(line).collect()
}

pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let heading =
        heading.map(|title| if title.is_empty() { String::new() } else { style(title).dim().to_string() });
    let rows: Vec<_> = [heading].into_iter().chain(rows).map(Vec::from).collect();
    columns(&rows).join("\n") + "\n"
}

/// A line for each that has a value.
pub fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty());
    columns(&facts.map(|(name, value)| vec![format!("{name}:"), value]).collect::<Vec<_>>()).join("\n") + "\n"
}

pub fn colour(state: State) -> Style {
    match state {
        State::Waiting => Style::new().yellow(),
        State::Running => Style::new().cyan(),
        State::Succeeded => Style::new().green(),
        State::Failed => Style::new().red(),
        State::Cancelled | State::Skipped => Style::new().dim(),
    }
}

pub fn coloured(state: State) -> String {
    colour(state).apply_to(state).to_string()
}

/// How long something took, or has taken so far.
pub fn elapsed(start: Option<Time>, end: Option<Time>) -> String {
    start
        .map(|start| Period::about(end.unwrap_or_else(Time::now).since(start)).to_string())
        .unwrap_or_default()
}

/// In the user's own time zone.
pub fn local_time(time: Time) -> String {
    jiff::tz::TimeZone::system().to_datetime(time.timestamp()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_colours_and_line_erasure_reach_the_terminal() {
        assert_eq!(defused("\x1b[1;31mred\x1b[0m\r\x1b[K"), "\x1b[1;31mred\x1b[0m\r\x1b[K");
        assert_eq!(defused("\x1b]52;c;eA==\x07\x1b[2J\u{9b}6n"), "␛]52;c;eA==␇␛[2J�6n");
    }

    #[test]
    fn wide_scripts_line_up() {
        let rows = [["日次", "a"], ["daily", "b"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(columns(&rows), ["日次   a", "daily  b"]);
    }
}
