//! Finding what is old, and which uploads are still named.

use std::collections::HashSet;

use neap_model::{Cleared, Run};
use neap_spec::{Digest, FullPath, RunId, Time};

use crate::sql::Value::{Number, Text};
use crate::write::id;
use crate::{Result, Store};

fn digests(record: &str) -> impl Iterator<Item = Digest> {
    record.split("\"digest\":\"").skip(1).filter_map(|rest| rest.get(..64)?.parse().ok())
}

impl Store {
    /// Runs that are cleared just so far and ended before `until`, in the order of their ends, from the one after `after`.
    pub fn ended_runs(
        &mut self,
        cleared: Cleared,
        after: (Time, RunId),
        until: Time,
        limit: usize,
    ) -> Result<Vec<Run>> {
        self.records(
            "SELECT record FROM runs WHERE cleared = $1 AND ended >= $2 AND ended < $4 AND (ended > $2 OR id > $3)
             ORDER BY ended, id LIMIT $5",
            &[Number(cleared as i64), Number(after.0.0), id(after.1), Number(until.0), Number(limit as i64)],
        )
    }

    /// The run that an applied job or workflow has had for its latest due time.
    pub fn latest_due(&mut self, path: &FullPath) -> Result<Option<RunId>> {
        let query = "SELECT id FROM runs WHERE name = $1 AND queue = $2 AND due IS NOT NULL
                     AND EXISTS (SELECT 1 FROM cursors WHERE path = $3) ORDER BY due DESC, id DESC LIMIT 1";
        let values = [Text(path.name.as_str()), Text(path.queue.as_str()), Text(&path.to_string())];
        Ok(self.rows(query, &values, |row| Ok(RunId(row.number(0)? as u64)))?.pop())
    }

    /// The highest of a run's serials, or 0.
    pub fn last_serial(&mut self, run: RunId) -> Result<u32> {
        let query = "SELECT serial FROM attempts WHERE run = $1 ORDER BY serial DESC LIMIT 1";
        Ok(self.rows(query, &[id(run)], |row| row.number(0))?.pop().unwrap_or(0) as u32)
    }

    /// Takes out of `uploads` those that a definition, a version, a runtime or a run names.
    pub fn keep_unnamed(&mut self, uploads: &mut HashSet<Digest>) -> Result<()> {
        let mut strike = |record: &str| digests(record).for_each(|digest| _ = uploads.remove(&digest));
        let catalog = "SELECT record FROM versions UNION ALL SELECT record FROM runtimes UNION ALL SELECT record FROM services";
        self.connection.query(catalog, &[], &mut |row| row.text(0).map(&mut strike))?;
        // By pages, and last, so that a run made meanwhile from what has since been deleted is seen too.
        let (mut last, mut before) = (0, None);
        while before.replace(last) != Some(last) {
            let page = "SELECT record, run FROM plans WHERE run > $1 ORDER BY run LIMIT 1000";
            self.connection.query(page, &[Number(last)], &mut |row| {
                last = row.number(1)?;
                row.text(0).map(&mut strike)
            })?;
        }
        Ok(())
    }
}
