//! How long steps have taken before. It decides which may fill reserved room, and which path is the longest.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::time::Duration;

use neap_model::Changes;
use neap_spec::{Period, Workflow};

const REMEMBERED: usize = 100_000;
/// Anything shorter counts as this, so that the jitter of tiny tasks is not written down.
const SHORTEST: Period = Period(100);

#[derive(Default)]
pub(crate) struct Durations(pub BTreeMap<u64, Period>);

/// A step is the same one while its full name and its command are, whatever its parameters.
pub(crate) fn key(workflow: &Workflow, position: usize) -> u64 {
    let (name, step) = workflow.step(position);
    let spark = step.task.spark.as_ref().map(|spark| (&spark.main, &spark.class, &spark.args));
    rustc_hash::FxBuildHasher.hash_one((&workflow.queue, &workflow.name, name, &step.task.run, spark))
}

impl Durations {
    /// With a margin, since running over costs an eviction.
    pub fn estimate(&self, key: u64) -> Option<Period> {
        self.0.get(&key).map(|known| Period(known.0 + known.0 / 4))
    }

    /// Rises at once and falls slowly. A change of less than a tenth is not worth a write.
    pub fn record(&mut self, key: u64, took: Duration, changes: &mut Changes) {
        let took = (took.as_millis() as u64).max(SHORTEST.0);
        let known = self.0.get(&key).map(|known| known.0);
        let new = known.map_or(took, |known| took.max((3 * known + took) / 4));
        if known.is_some_and(|known| known.abs_diff(new) * 10 <= known) {
            return;
        }
        if known.is_none() && self.0.len() >= REMEMBERED {
            // Keys are hashes, so a neighbour is as good as one picked at random.
            let dropped = self.0.range(key..).next().or(self.0.first_key_value()).map(|(key, _)| *key);
            changes.durations.extend(dropped.inspect(|key| _ = self.0.remove(key)).map(|key| (key, None)));
        }
        self.0.insert(key, Period(new));
        changes.durations.insert(key, Some(Period(new)));
    }
}
