//! What a notice says, to people and to programs. Pure.

use neap_api::Notification;
use neap_model::Notice;
use neap_spec::{Occasion, State};

use crate::views;

const TAIL_LINES: usize = 20;
const CAUSE_BYTES: usize = 1000;

pub(super) struct Message {
    pub notification: Notification,
    /// The title, and all else.
    pub text: String,
}

/// Without colours, and without what could drive a terminal.
fn plain(text: &str) -> String {
    console::strip_ansi_codes(text)
        .replace('\r', "\n")
        .replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "")
}

impl Message {
    pub fn of(notice: &Notice, log_tail: Vec<u8>) -> Self {
        let (run, attempt) = (views::summary(&notice.run), notice.attempt.as_ref().map(views::attempt));
        let news = match notice.occasion {
            Occasion::Failure => "failed",
            Occasion::Success => "succeeded",
            Occasion::Retry => "is retrying a step",
            Occasion::Late => "has missed its deadline",
            Occasion::Waiting => "has been waiting for long",
            Occasion::Approval => "waits for approval",
        };
        let title = format!("{}/{} {news} ({})", run.queue, run.name, run.id);
        let of_attempt = attempt
            .as_ref()
            .map(|attempt| format!("{}, attempt {}: {}", attempt.step, attempt.attempt, attempt.verdict()));
        let cause = notice
            .detail
            .clone()
            .or(of_attempt)
            .map(|cause| plain(&cause[..cause.floor_char_boundary(CAUSE_BYTES)]));
        let tail = plain(&String::from_utf8_lossy(&log_tail));
        let lines: Vec<_> = tail.lines().filter(|line| !line.trim().is_empty()).collect();
        let log_tail =
            (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"));
        let parts = [
            Some(title.clone()),
            notice.run.due.as_ref().map(|due| format!("Due {} {}", due.zone.show(due.time), due.zone)),
            cause.clone(),
            log_tail.as_ref().map(|tail| format!("\n{tail}\n")),
            (run.state == State::Failed && attempt.is_some())
                .then(|| format!("See `neap logs {0}`, and repair it with `neap retry {0}`.", run.id)),
        ];
        let (id, text) = (
            format!("{}-{}", run.id, notice.run.notices),
            parts.into_iter().flatten().collect::<Vec<_>>().join("\n"),
        );
        Self {
            notification: Notification {
                id,
                event: notice.occasion,
                at: notice.at,
                title,
                cause,
                log_tail,
                run,
                attempt,
            },
            text,
        }
    }
}
