//! Exit statuses, and how an error becomes one.

use std::process::ExitCode;

use console::style;

use crate::terminal;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Done,
    RunFailed,
    BadInput,
    ServerSaidNo,
    /// The exit code of a program that this one stands for.
    Programs(u8),
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(match status {
            Status::Done => 0,
            Status::RunFailed => 1,
            Status::BadInput => 2,
            Status::ServerSaidNo => 3,
            Status::Programs(code) => code,
        })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BadInput {
    #[error("{0}")]
    Message(String),
    /// Diagnostics that are ready to print.
    #[error("{0}")]
    Rendered(String),
}

pub fn bad_input(message: impl ToString) -> anyhow::Error {
    BadInput::Message(message.to_string()).into()
}

/// Whoever read the output has had enough, as with `| head`.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}

pub fn report(error: anyhow::Error) -> Status {
    if is_broken_pipe(&error) {
        return Status::Done;
    }
    match error.downcast_ref() {
        Some(BadInput::Rendered(diagnostics)) => terminal::note(diagnostics),
        _ => terminal::note(format!(
            "{} {}",
            style("error:").for_stderr().red().bold(),
            terminal::defused(&format!("{error:#}"))
        )),
    }
    match error.downcast_ref() {
        Some(neap_api::Error::Refused { status: 400 | 413 | 422, .. }) => Status::BadInput,
        _ if error.is::<BadInput>() => Status::BadInput,
        _ => Status::ServerSaidNo,
    }
}
