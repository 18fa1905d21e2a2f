//! The one way that anything is written.

use neap_model::{Changes, Definition};
use neap_spec::{Period, RunId};
use serde::Serialize;
use serde_json::to_string as json;

use crate::sql::Value::{self, Null, Number, Text};
use crate::{Result, Store};

/// Of each definition.
const VERSIONS_KEPT: i64 = 100;

pub(crate) fn id(run: RunId) -> Value<'static> {
    Number(run.0 as i64)
}

impl Store {
    /// Stores all of the changes or none, with one sync.
    pub fn commit(&mut self, changes: &Changes) -> Result<()> {
        self.writing(|store| {
            for (path, queue) in &changes.queues {
                store.set("queues", path.as_str(), queue.as_ref())?;
            }
            changes.versions.iter().try_for_each(|version| store.add_version(version))?;
            for (path, definition) in &changes.definitions {
                store.set("definitions", &path.to_string(), definition.as_ref())?;
                if definition.is_none() {
                    store.execute("DELETE FROM versions WHERE path = $1", &[Text(&path.to_string())])?;
                }
            }
            for (path, cursor) in &changes.cursors {
                store.set("cursors", &path.to_string(), cursor.as_ref())?;
            }
            for (path, service) in &changes.services {
                store.set("services", &path.to_string(), service.as_ref())?;
            }
            for ((run, number), notice) in &changes.notices {
                store.set("notices", &format!("{run}/{number}"), notice.as_ref())?;
            }
            for (name, pool) in &changes.pools {
                store.set("pools", name.as_str(), pool.as_ref())?;
            }
            for (name, runtime) in &changes.runtimes {
                store.set("runtimes", name.as_str(), runtime.as_ref())?;
            }
            for (name, cluster) in &changes.clusters {
                store.set("clusters", name.as_str(), cluster.as_ref())?;
            }
            for (node, is_cordoned) in &changes.cordons {
                store.set("cordons", node.as_str(), is_cordoned.then_some(node))?;
            }
            changes.durations.iter().try_for_each(|(hash, duration)| store.set_duration(*hash, *duration))?;
            store.write_tenancy(&changes.tenancy)?;
            store.write_runs(changes)?;
            changes.deleted_runs.iter().try_for_each(|run| store.delete_run(*run))
        })
    }

    pub(crate) fn set(&mut self, table: &str, path: &str, record: Option<&impl Serialize>) -> Result<()> {
        self.execute(&format!("DELETE FROM {table} WHERE path = $1"), &[Text(path)])?;
        let Some(record) = record else { return Ok(()) };
        self.execute(&format!("INSERT INTO {table} VALUES ($1, $2)"), &[Text(path), Text(&json(record)?)])
    }

    fn add_version(&mut self, definition: &Definition) -> Result<()> {
        let (path, version) = (definition.manifest.full_name(), i64::from(definition.version));
        // Higher ones are of a namesake that was deleted in this same commit.
        self.execute(
            "DELETE FROM versions WHERE path = $1 AND (version >= $2 OR version <= $3)",
            &[Text(&path), Number(version), Number(version - VERSIONS_KEPT)],
        )?;
        self.execute(
            "INSERT INTO versions VALUES ($1, $2, $3)",
            &[Text(&path), Number(version), Text(&json(definition)?)],
        )
    }

    fn set_duration(&mut self, hash: u64, duration: Option<Period>) -> Result<()> {
        match duration {
            Some(duration) => self.execute(
                "INSERT INTO durations VALUES ($1, $2) ON CONFLICT (hash) DO UPDATE SET milliseconds = $2",
                &[Number(hash as i64), Number(duration.0 as i64)],
            ),
            None => self.execute("DELETE FROM durations WHERE hash = $1", &[Number(hash as i64)]),
        }
    }

    fn write_runs(&mut self, changes: &Changes) -> Result<()> {
        for (run, plan) in &changes.plans {
            self.execute("INSERT INTO plans VALUES ($1, $2)", &[id(*run), Text(&json(plan)?)])?;
        }
        for run in changes.runs.values() {
            let (state, key) = (run.state.to_string(), run.key.as_deref().map_or(Null, Text));
            let [due, ended] =
                [run.own_due_time(), run.ended_at].map(|time| time.map_or(Null, |time| Number(time.0)));
            let (queue, name, record) = (Text(run.queue.as_str()), Text(run.name.as_str()), json(run)?);
            self.execute(
                "INSERT INTO runs VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
                 ON CONFLICT (id) DO UPDATE SET state = $4, record = $6, ended = $8, cleared = $9",
                &[
                    id(run.id),
                    queue,
                    name,
                    Text(&state),
                    key,
                    Text(&record),
                    due,
                    ended,
                    Number(run.cleared as i64),
                ],
            )?;
        }
        for ((run, step), (_, record)) in &changes.steps {
            self.execute(
                "INSERT INTO steps VALUES ($1, $2, $3) ON CONFLICT (run, step) DO UPDATE SET record = $3",
                &[id(*run), Number(*step as i64), Text(&json(record)?)],
            )?;
        }
        for ((run, step), booking) in &changes.bookings {
            self.set("bookings", &format!("{run}/{step}"), booking.as_ref())?;
        }
        for attempt in changes.attempts.values() {
            self.execute(
                "INSERT INTO attempts VALUES ($1, $2, $3) ON CONFLICT (run, serial) DO UPDATE SET record = $3",
                &[id(attempt.id.run), Number(attempt.id.serial.into()), Text(&json(attempt)?)],
            )?;
        }
        for attempt in &changes.dropped_attempts {
            self.execute(
                "DELETE FROM attempts WHERE run = $1 AND serial = $2",
                &[id(attempt.run), Number(attempt.serial.into())],
            )?;
        }
        Ok(())
    }

    fn delete_run(&mut self, run: RunId) -> Result<()> {
        [
            // Its id must never be given out again, even if it was the latest.
            "INSERT INTO meta SELECT 'last_deleted_run', id FROM runs WHERE id = $1
             ON CONFLICT (name) DO UPDATE SET value = $1 WHERE meta.value < $1",
            "DELETE FROM attempts WHERE run = $1",
            "DELETE FROM steps WHERE run = $1",
            "DELETE FROM plans WHERE run = $1",
            "DELETE FROM runs WHERE id = $1",
        ]
        .iter()
        .try_for_each(|statement| self.execute(statement, &[id(run)]))
    }
}
