//! Draws a run as a tree of its steps. Pure, but for the clock.

use console::style;
use neap_spec::{Period, State, Time};

use super::tracker::{Step, Tracker};
use crate::terminal::{colour, columns, counted, defused, elapsed};

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];

/// At most `height` lines. If the steps do not fit, those that need no attention are summed up.
pub fn draw(tracker: &Tracker, height: usize) -> Vec<String> {
    let run = &tracker.run;
    let title =
        format!("{} {} {}/{}", symbol(run.state), style(run.id).for_stderr().bold(), run.queue, run.name);
    let heading = [title, dim(elapsed(run.started_at, run.ended_at))];
    if let [step] = tracker.steps.as_slice() {
        return columns(&[[&heading[..], &[detail(tracker, 0, step)]].concat()]);
    }

    let room = height.saturating_sub(2).max(1);
    let urgency = |step: &Step| match step.state {
        State::Failed => 0,
        State::Running => 1,
        State::Waiting => 2,
        State::Succeeded | State::Cancelled | State::Skipped => 3,
    };
    let mut shown: Vec<_> = (0..tracker.steps.len()).collect();
    shown.sort_by_key(|position| urgency(&tracker.steps[*position]));
    let hidden = shown.split_off(room.min(shown.len()));
    shown.sort_unstable();

    let rows = shown.iter().enumerate().map(|(row, position)| {
        let step = &tracker.steps[*position];
        let branch = if row + 1 == tracker.steps.len() { "└─" } else { "├─" };
        let time = elapsed(step.started_at, step.ended_at.filter(|_| step.state.has_ended()));
        vec![
            format!("{} {} {}", dim(branch), symbol(step.state), step.name),
            dim(time),
            detail(tracker, *position, step),
        ]
    });
    let mut lines = vec![heading.join("  ")];
    lines.extend(columns(&rows.collect::<Vec<_>>()));
    if !hidden.is_empty() {
        let done =
            hidden.iter().filter(|position| tracker.steps[**position].state == State::Succeeded).count();
        lines.push(dim(format!("└─ {}, of which {done} succeeded", counted(hidden.len(), "more step"))));
    }
    lines
}

fn dim(text: impl ToString) -> String {
    let text = text.to_string();
    if text.is_empty() { text } else { style(text).for_stderr().dim().to_string() }
}

fn symbol(state: State) -> String {
    let symbol = match state {
        State::Waiting => '○',
        State::Running => SPINNER[(Time::now().0 / 100_000) as usize % SPINNER.len()],
        State::Succeeded => '✓',
        State::Failed => '✗',
        State::Cancelled | State::Skipped => '–',
    };
    colour(state).for_stderr().apply_to(symbol).to_string()
}

fn bar(done: u64, total: u64) -> String {
    const WIDTH: u64 = 20;
    let filled = (done * WIDTH / total.max(1)).min(WIDTH) as usize;
    format!("{}{}", style("━".repeat(filled)).for_stderr().cyan(), dim("─".repeat(WIDTH as usize - filled)))
}

fn detail(tracker: &Tracker, position: usize, step: &Step) -> String {
    if let Some(progress) = tracker.preparing(position) {
        let bytes = progress.bytes.map(|(done, total)| {
            format!(" {} {} of {} MB", bar(done, total), done / 1_000_000, total / 1_000_000)
        });
        return format!("{}{}", progress.activity, bytes.unwrap_or_default());
    }
    let one_line = |text: &String| defused(text).replace(['\n', '\r'], " ");
    let failure = step.last_failure.as_ref().map(|attempt| one_line(&attempt.verdict()));
    let waiting = tracker.run.waiting.as_ref().map(one_line);
    let open = step
        .after
        .iter()
        .map(|earlier| &tracker.steps[*earlier])
        .filter(|earlier| !earlier.state.has_ended());
    let open: Vec<_> = open.take(8).map(|earlier| earlier.name.as_str()).collect();
    match (step.state, step.retry_at()) {
        (State::Waiting, _) if !open.is_empty() => dim(format!("after {}", open.join(", "))),
        (State::Waiting, _) => waiting.unwrap_or("waiting".into()),
        _ if let Some(note) = &step.note => dim(one_line(note)),
        (State::Running, None) if waiting.is_some() => waiting.unwrap_or_default(),
        (State::Cancelled | State::Skipped, _) => dim(step.state),
        _ if step.count > 1 => {
            let notes = [(step.live.len(), "running"), (step.failed as usize, "failed")];
            let notes: String = notes
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, what)| format!(", {count} {what}"))
                .collect();
            format!(
                "{} {} of {}{notes}",
                bar((step.succeeded + step.failed).into(), step.count.into()),
                step.succeeded,
                step.count
            )
        }
        (_, Some(at)) => format!(
            "{}; retrying in {}",
            failure.unwrap_or_default(),
            Period::seconds(at.since(Time::now()).as_secs() + 1)
        ),
        (State::Failed, _) => failure.unwrap_or_default(),
        (_, None) => step
            .last_failure
            .as_ref()
            .map(|failed| dim(format!("attempt {}", failed.attempt + 1)))
            .unwrap_or_default(),
    }
}
