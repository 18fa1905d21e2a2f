//! `neap schedule`, `pause` and `resume`.

use anyhow::Result;
use neap_api::{Definition, PauseRequest};
use neap_spec::{FullPath, Manifest, Moment, Name, Schedule, Time};
use serde::Serialize;

use super::get::LARGEST_PAGE;
use crate::arguments::Format;
use crate::connection::Connection;
use crate::exit::{Status, bad_input};
use crate::manifests::{Loaded, refuse_problems};
use crate::terminal::{self, local_time, table};

#[derive(Serialize)]
struct Coming<'a> {
    due_time: String,
    name: &'a Name,
    queue: &'a neap_spec::QueuePath,
    schedule: String,
    #[serde(skip)]
    time: Time,
}

fn due_times(schedule: &Schedule, from: Option<Moment>) -> impl Iterator<Item = Time> {
    schedule.after(match from {
        None => Time::now(),
        Some(day @ Moment::Day(_)) => day.first(&schedule.zone).just_before(),
        Some(time) => time.first(&schedule.zone),
    })
}

pub async fn show(
    target: Option<String>,
    name: Option<Name>,
    from: Option<Moment>,
    most: usize,
    format: Format,
) -> Result<Status> {
    let manifest = match target {
        None => return show_all(from, most, format).await,
        Some(file) if super::run::is_file(&file) => in_file(&file, name)?,
        Some(name) => {
            let definition: Definition = Connection::open()?.client.get(&format!("schedules/{name}")).await?;
            if definition.paused {
                terminal::note(format!("{name} is paused, so nothing runs at these times"));
            }
            definition.manifest
        }
    };
    let times: Vec<_> = manifest
        .schedule()
        .into_iter()
        .flat_map(|schedule| due_times(schedule, from))
        .take(most)
        .map(Time::plain)
        .collect();
    if times.is_empty() {
        terminal::note("it has no further due time");
    }
    terminal::report(format, &times, |times| times.iter().map(|time| format!("{time}\n")).collect())
}

fn in_file(path: &str, name: Option<Name>) -> Result<Manifest> {
    let loaded = [Loaded::read(path.as_ref(), neap_spec::ManifestFile::parse)?];
    refuse_problems(&loaded)?;
    let [loaded] = loaded;
    let is_meant = |one: &Manifest| {
        one.schedule().is_some()
            && one.path().is_some_and(|path| name.as_ref().is_none_or(|name| *name == path.name))
    };
    let mut found: Vec<_> = loaded.file.manifests.into_iter().map(|(_, one)| one).filter(is_meant).collect();
    if found.len() > 1 {
        let names: Vec<_> =
            found.iter().filter_map(Manifest::path).map(|path| path.name.to_string()).collect();
        return Err(bad_input(format!(
            "the file has several schedules; with --name, choose from: {}",
            names.join(", ")
        )));
    }
    found.pop().ok_or_else(|| bad_input("the file has no such job or workflow with a `schedule`"))
}

async fn show_all(from: Option<Moment>, most: usize, format: Format) -> Result<Status> {
    let all: Vec<Definition> =
        Connection::open()?.client.list("schedules", &[("limit", LARGEST_PAGE)], usize::MAX).await?;
    let mut coming: Vec<Coming> = Vec::new();
    for (one, schedule) in
        all.iter().filter(|one| !one.paused).filter_map(|one| Some((one, one.manifest.schedule()?)))
    {
        let last = coming.get(most - 1).map(|last| last.time);
        let times =
            due_times(schedule, from).take(most).take_while(|time| last.is_none_or(|last| *time < last));
        coming.extend(times.map(|time| Coming {
            due_time: time.plain(),
            name: &one.name,
            queue: &one.queue,
            schedule: schedule.to_string(),
            time,
        }));
        coming.sort_by_key(|one| one.time);
        coming.truncate(most);
    }
    let row = |one: &Coming| {
        [local_time(one.time), one.name.to_string(), one.queue.to_string(), one.schedule.clone()]
    };
    terminal::report(format, &coming, |coming| {
        table(["DUE (LOCAL TIME)", "NAME", "QUEUE", "SCHEDULE"], coming.iter().map(row))
    })
}

pub async fn pause(name: &str, paused: bool, format: Format) -> Result<Status> {
    let definition: Definition =
        Connection::open()?.client.post(&format!("schedules/{name}"), &PauseRequest { paused }).await?;
    terminal::report(format, &definition, |one| {
        let path = FullPath { queue: one.queue.clone(), name: one.name.clone() };
        match one.next_due_time {
            _ if paused => format!("{path} is paused\n"),
            Some(next) => format!("{path} is next due at {}\n", local_time(next)),
            None => format!("{path} is resumed, and has no further due time\n"),
        }
    })
}
