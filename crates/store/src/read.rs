//! Loading the live state, and paging through history.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_model::{Attempt, Definition, Notice, Plan, Run, RunHistory, Snapshot};
use neap_spec::{FullPath, Period, RunId, Time};

use crate::sql::Value::{self, Number, Text};
use crate::write::id;
use crate::{Result, Store};

impl Store {
    /// For a leader, a commit that is not in this, be it its own doubtful one or another's, will never be stored.
    pub fn load(&mut self) -> Result<Snapshot> {
        self.connection.shut_out_earlier_writes()?;
        self.reading(|store| {
            let newest = store.number("SELECT id FROM runs ORDER BY id DESC LIMIT 1")?;
            let deleted = store.number("SELECT value FROM meta WHERE name = 'last_deleted_run'")?;
            Ok(Snapshot {
                queues: store.records("SELECT record FROM queues ORDER BY path", &[])?,
                definitions: store.records("SELECT record FROM definitions ORDER BY path", &[])?,
                cursors: store.records("SELECT record FROM cursors ORDER BY path", &[])?,
                services: store.records("SELECT record FROM services ORDER BY path", &[])?,
                pools: store.records("SELECT record FROM pools ORDER BY path", &[])?,
                runtimes: store.records("SELECT record FROM runtimes ORDER BY path", &[])?,
                clusters: store.records("SELECT record FROM clusters ORDER BY path", &[])?,
                cordoned: store.records("SELECT record FROM cordons ORDER BY path", &[])?,
                durations: store.rows("SELECT hash, milliseconds FROM durations", &[], |row| {
                    Ok((row.number(0)? as u64, Period(row.number(1)? as u64)))
                })?,
                runs: store
                    .histories("IN (SELECT id FROM runs WHERE state IN ('waiting', 'running'))", &[])?,
                bookings: store.records("SELECT record FROM bookings ORDER BY path", &[])?,
                last_run: newest.max(deleted).unwrap_or(0) as u64,
                tenancy: store.load_tenancy()?,
            })
        })
    }

    pub fn run(&mut self, run: RunId) -> Result<Option<Run>> {
        Ok(self.records("SELECT record FROM runs WHERE id = $1", &[id(run)])?.pop())
    }

    pub fn run_with_key(&mut self, key: &str) -> Result<Option<RunId>> {
        let read = |row: &dyn crate::sql::Row| Ok(RunId(row.number(0)? as u64));
        Ok(self.rows("SELECT id FROM runs WHERE request_key = $1", &[Text(key)], read)?.pop())
    }

    /// A run as it stood at one instant.
    pub fn history(&mut self, run: RunId) -> Result<Option<RunHistory>> {
        self.reading(|store| Ok(store.histories("= $1", &[id(run)])?.pop()))
    }

    /// Of the runs whose ids meet a condition. It takes three queries however many they are, since a failover waits for it.
    fn histories(&mut self, condition: &str, values: &[Value]) -> Result<Vec<RunHistory>> {
        let query =
            format!("SELECT runs.record, plans.record FROM runs JOIN plans ON run = id WHERE id {condition}");
        let histories = self.rows(&query, values, |row| {
            let (run, plan): (Run, Arc<Plan>) =
                (serde_json::from_str(row.text(0)?)?, serde_json::from_str(row.text(1)?)?);
            Ok((run.id.0 as i64, RunHistory::new(run, plan)))
        })?;
        let mut histories = BTreeMap::from_iter(histories);
        let query = format!("SELECT run, step, record FROM steps WHERE run {condition}");
        self.connection.query(&query, values, &mut |row| {
            if let Some(history) = histories.get_mut(&row.number(0)?) {
                history.steps[row.number(1)? as usize] = serde_json::from_str(row.text(2)?)?;
            }
            Ok(())
        })?;
        let query = format!("SELECT run, record FROM attempts WHERE run {condition} ORDER BY run, serial");
        self.connection.query(&query, values, &mut |row| {
            if let Some(history) = histories.get_mut(&row.number(0)?) {
                history.attempts.push(serde_json::from_str(row.text(1)?)?);
            }
            Ok(())
        })?;
        Ok(histories.into_values().collect())
    }

    /// Of a job or workflow, those for the due times from `first` to `last`.
    pub fn runs_due(&mut self, path: &FullPath, first: Time, last: Time) -> Result<Vec<Run>> {
        self.records(
            "SELECT record FROM runs WHERE name = $1 AND due BETWEEN $2 AND $3 AND queue = $4",
            &[Text(path.name.as_str()), Number(first.0), Number(last.0), Text(path.queue.as_str())],
        )
    }

    /// The oldest first.
    pub fn versions(&mut self, path: &FullPath) -> Result<Vec<Definition>> {
        self.records(
            "SELECT record FROM versions WHERE path = $1 ORDER BY version",
            &[Text(&path.to_string())],
        )
    }

    pub fn notices(&mut self) -> Result<Vec<Notice>> {
        self.records("SELECT record FROM notices", &[])
    }

    pub fn plan(&mut self, run: RunId) -> Result<Option<Arc<Plan>>> {
        Ok(self.records("SELECT record FROM plans WHERE run = $1", &[id(run)])?.pop())
    }

    /// In order, from the one after serial `after`.
    pub fn attempts(&mut self, run: RunId, after: u32, limit: usize) -> Result<Vec<Attempt>> {
        let query = "SELECT record FROM attempts WHERE run = $1 AND serial > $2 ORDER BY serial LIMIT $3";
        self.records(query, &[id(run), Number(after.into()), Number(limit as i64)])
    }
}
