//! Pages of runs, at a cost that does not grow with the history.

use neap_model::Run;
use neap_spec::{Name, QueuePath, RunId, State};

use crate::conditions::Conditions;
use crate::sql::Value::{Number, Text};
use crate::write::id;
use crate::{Result, Store};

/// A whole path may be too long for PostgreSQL's index, so this much of it is indexed.
const KEY: &str = "substr(queue, 1, 200)";
const KEY_CHARS: usize = 200;
/// Times the size of a page.
const LATEST_SEARCHED: usize = 10;

#[derive(Clone, Debug, Default)]
pub struct RunFilter {
    /// Only these queues and those beneath them.
    pub within: Option<Vec<QueuePath>>,
    /// This queue and those beneath it.
    pub queue: Option<QueuePath>,
    pub name: Option<Name>,
    pub state: Option<State>,
    /// Only older runs than this one.
    pub before: Option<RunId>,
    /// Leaves out the queues beneath `queue`.
    pub is_exact: bool,
}

impl Store {
    /// The newest first.
    pub fn runs(&mut self, filter: &RunFilter, limit: usize) -> Result<Vec<Run>> {
        // A name or a state has an index that gives its runs in order. A tree of queues has none.
        let tops = filter.queue.as_ref().map(std::slice::from_ref).or(filter.within.as_deref());
        let Some(tops) = tops.filter(|_| filter.name.is_none() && filter.state.is_none()) else {
            return self.page(filter, None, 0, limit);
        };
        let newest = self.number("SELECT id FROM runs ORDER BY id DESC LIMIT 1")?.unwrap_or(0);
        let floor = filter.before.map_or(newest, |before| newest.min(before.0 as i64))
            - (LATEST_SEARCHED * limit) as i64;
        let latest = self.page(filter, None, floor, limit)?;
        if latest.len() == limit || floor <= 0 {
            return Ok(latest);
        }
        let mut runs: Vec<Run> = Vec::new();
        for key in self.queue_keys(tops)? {
            let floor = runs.get(limit - 1).map_or(0, |last| last.id.0 as i64);
            runs.extend(self.page(filter, Some(&key), floor, limit)?);
            runs.sort_by_key(|run| std::cmp::Reverse(run.id));
            runs.truncate(limit);
        }
        Ok(runs)
    }

    /// Of the runs whose ids are above `floor`.
    fn page(&mut self, filter: &RunFilter, key: Option<&str>, floor: i64, limit: usize) -> Result<Vec<Run>> {
        let (state, queue) = (filter.state.map(|state| state.to_string()), filter.queue.as_ref());
        let (query, values) = Conditions::default()
            .within(filter.within.as_deref())
            .within(queue.map(std::slice::from_ref))
            .and("queue = ?", queue.filter(|_| filter.is_exact).map(|queue| Text(queue.as_str())))
            .and(&format!("{KEY} = ?"), key.map(Text))
            .and("name = ?", filter.name.as_ref().map(|name| Text(name.as_str())))
            .and("state = ?", state.as_deref().map(Text))
            .and("id < ?", filter.before.map(id))
            .and("id > ?", (floor > 0).then_some(Number(floor)))
            .newest("SELECT record FROM runs", limit);
        self.records(&query, &values)
    }

    /// Those that runs in or beneath these queues have, each found by one look into the index.
    fn queue_keys(&mut self, tops: &[QueuePath]) -> Result<std::collections::BTreeSet<String>> {
        let next = format!("SELECT {KEY} FROM runs WHERE {KEY} > $1 ORDER BY {KEY} LIMIT 1");
        let mut keys = std::collections::BTreeSet::new();
        for top in tops {
            let [own, beneath] = [top.to_string(), format!("{top}/")]
                .map(|path| path.chars().take(KEY_CHARS).collect::<String>());
            keys.extend([own, beneath.clone()]);
            let mut last = beneath.clone();
            while let Some(key) = self
                .rows(&next, &[Text(&last)], |row| Ok(row.text(0)?.to_owned()))?
                .pop()
                .filter(|key| key.starts_with(&beneath))
            {
                keys.insert(key.clone());
                last = key;
            }
        }
        Ok(keys)
    }
}
