//! `neap sim`.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use neap_sim::{Report, Scenario, Waits, replay};
use neap_spec::{Period, Time, TraceEntry};
use serde::Serialize;

use crate::arguments::{Format, Sim};
use crate::connection::Connection;
use crate::exit::{Status, bad_input};
use crate::manifests::{Loaded, refuse_problems};
use crate::terminal::{self, columns};

#[derive(Serialize)]
struct Comparison {
    before: Report,
    /// With the changes, if there are any.
    after: Option<Report>,
}

fn read(path: &Path) -> Result<Vec<TraceEntry>> {
    let loaded = [Loaded::read(path, TraceEntry::parse)?];
    refuse_problems(&loaded)?;
    Ok(loaded.into_iter().flat_map(|loaded| loaded.file.manifests).map(|(_, entry)| entry).collect())
}

pub async fn sim(sim: Sim, format: Format) -> Result<Status> {
    let changes = sim.with.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    let mut before = Scenario::default();
    if let Some(path) = &sim.trace {
        before.extend(read(path)?);
    } else {
        let since = [("since", Time(Time::now().0 - sim.since.0 as i64 * 1000))];
        let history: Vec<serde_json::Value> =
            Connection::open()?.client.list("trace", &since, usize::MAX).await?;
        if sim.print_trace {
            return terminal::report(format, &history, |history| {
                history.iter().map(|entry| format!("---\n{entry}\n")).collect()
            });
        }
        for entry in &history {
            before.extend([TraceEntry::from_json(entry)
                .map_err(|problems| anyhow!("the server's history cannot be read: {}", problems[0]))?]);
        }
    }
    let mut after = before.clone();
    after.extend(changes.into_iter().flatten());

    let (before, after) = std::thread::scope(|threads| {
        let after = (!sim.with.is_empty()).then(|| threads.spawn(|| replay(&after)));
        (
            replay(&before),
            after.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        )
    });
    let (before, after) = (before.map_err(bad_input)?, after.transpose().map_err(bad_input)?);
    let end = after.as_ref().map_or(before.end, |after| after.end.max(before.end));
    terminal::report(
        format,
        &Comparison { before: before.report(end), after: after.map(|after| after.report(end)) },
        describe,
    )
}

fn describe(Comparison { before, after }: &Comparison) -> String {
    let reports: Vec<_> = [before].into_iter().chain(after).collect();
    let mut rows = vec![
        ["", "AS IT IS", "CHANGED", ""][..2 * reports.len()].iter().map(|title| title.to_string()).collect(),
    ];
    let mut row = |label: String, figure: &dyn Fn(&Report) -> f64, show: fn(f64) -> String| {
        let figures: Vec<_> = reports.iter().map(|report| figure(report)).collect();
        let change = figures.get(1).filter(|after| figures[0] > 0.0 && show(**after) != show(figures[0]));
        let change = change.map(|after| format!("{:+.0}%", (after / figures[0] - 1.0) * 100.0));
        rows.push(
            [label].into_iter().chain(figures.iter().map(|figure| show(*figure))).chain(change).collect(),
        );
    };
    let time: fn(f64) -> String = |seconds| Period::about(Duration::from_secs_f64(seconds)).to_string();
    let whole: fn(f64) -> String = |count| format!("{count:.0}");
    let hours: fn(f64) -> String =
        |hours| format!("{hours:.*}", if hours > 0.0 && hours < 10.0 { 3 } else { 0 });

    row("runs".into(), &|report| report.runs as f64, whole);
    row("  unfinished".into(), &|report| report.unfinished_runs as f64, whole);
    row("  median, start to end".into(), &|report| report.turnarounds.median, time);
    row("median wait of a task".into(), &|report| report.waits.median, time);
    row("longest wait".into(), &|report| report.waits.longest, time);
    row("95th percentile wait".into(), &|report| report.waits.p95, time);
    for queue in reports.iter().flat_map(|report| report.waits_by_queue.keys()).collect::<BTreeSet<_>>() {
        row(
            format!("  {queue}"),
            &|report| report.waits_by_queue.get(queue).map_or(0.0, |waits: &Waits| waits.p95),
            time,
        );
    }
    row("CPU use".into(), &|report| report.cpu_use, |share| format!("{:.0}%", share * 100.0));
    row("node-hours".into(), &|report| report.node_hours, hours);
    for group in reports.iter().flat_map(|report| report.node_hours_by_group.keys()).collect::<BTreeSet<_>>()
    {
        row(
            format!("  {group}"),
            &|report| report.node_hours_by_group.get(group).copied().unwrap_or(0.0),
            hours,
        );
    }
    row("tasks stopped early".into(), &|report| report.stopped_tasks as f64, whole);
    row("  core-hours lost".into(), &|report| report.lost_core_hours, hours);
    let notes = reports
        .iter()
        .zip(["as it is", "changed"])
        .flat_map(|(report, which)| report.notes.iter().map(move |note| format!("{which}: {note}")));
    columns(&rows).into_iter().chain(notes).map(|line| line + "\n").collect()
}
