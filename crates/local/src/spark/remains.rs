//! What is kept of a Spark attempt beside its log: how it was launched, its application's id, and its event log.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use neap_logs::Log;
use neap_model::Account;
use neap_spark::Facts;
use neap_spec::LaunchReport;

use crate::accounts::act_as;
use crate::runner::open_to_read;

/// In the task's directory, and then beside its log.
const FACTS: &str = "facts";
pub const EVENTS: &str = "events";
const LAUNCH: &str = "launch.json";
const LONGEST_FACTS: u64 = 16 << 20;
/// Of another account's event logs, where a sparse file could fill the home.
const LONGEST_EVENTS: u64 = 16 << 30;

pub fn note_launch(log: &Log, report: &LaunchReport) -> io::Result<()> {
    fs::create_dir_all(log.annex())?;
    fs::write(log.annex().join(LAUNCH), serde_json::to_vec(report)?)
}

pub fn launch(log: &Log) -> Option<LaunchReport> {
    serde_json::from_slice(&fs::read(log.annex().join(LAUNCH)).ok()?).ok()
}

/// From a live task's directory, or from a log's annex.
pub fn facts(directory: &Path, account: Option<&Account>) -> Facts {
    let mut bytes = Vec::new();
    _ = act_as(account, || open_to_read(&directory.join(FACTS))?.take(LONGEST_FACTS).read_to_end(&mut bytes));
    Facts::parse(&String::from_utf8_lossy(&bytes))
}

/// It may be done again after a crash.
pub fn keep(task: &Path, account: Option<&Account>, log: &Log) -> io::Result<()> {
    let (events, kept) = (task.join(EVENTS), log.annex().join(EVENTS));
    let facts = facts(task, account).lasting();
    if facts.is_empty() {
        return Ok(());
    }
    fs::create_dir_all(log.annex())?;
    fs::write(log.annex().join(FACTS), facts)?;
    let files: Vec<_> =
        act_as(account, || fs::read_dir(&events)).into_iter().flatten().flatten().take(1000).collect();
    let mut left = account.map_or(u64::MAX, |_| LONGEST_EVENTS);
    for file in files.iter().filter(|file| file.file_type().is_ok_and(|kind| kind.is_file())) {
        fs::create_dir_all(&kept)?;
        let (from, mut to) =
            (act_as(account, || open_to_read(&file.path()))?, File::create(kept.join(file.file_name()))?);
        left -= io::copy(&mut from.take(left), &mut to)?;
        to.sync_all()?;
        act_as(account, || fs::remove_file(file.path()))?;
    }
    Ok(())
}

/// Gives a History Server its copy of an event log, if one was kept.
pub fn lay_events(log: &Log, work: &Path, account: Option<&Account>) -> io::Result<()> {
    for file in fs::read_dir(log.annex().join(EVENTS)).into_iter().flatten() {
        let (file, folder) = (file?, work.join(EVENTS));
        let mut to = act_as(account, || {
            fs::create_dir_all(&folder).and_then(|()| File::create_new(folder.join(file.file_name())))
        })?;
        io::copy(&mut File::open(file.path())?, &mut to)?;
    }
    Ok(())
}
