//! Replays work through the real core on a simulated clock, to compare queues, pools and nodes. Pure.
//!
//! Every task succeeds, and takes the time that its trace says wherever it runs. An evicted one stops at once, and starts over.

mod replay;
mod report;

use std::collections::BTreeMap;

use neap_spec::{Arrival, Name, Nodes, Pool, Queue, QueuePath, TraceEntry};

pub use replay::replay;
pub use report::{Outcome, Report, Waits};

#[derive(Clone, Default)]
pub struct Scenario {
    nodes: BTreeMap<Name, Nodes>,
    queues: BTreeMap<QueuePath, Queue>,
    pools: BTreeMap<Name, Pool>,
    arrivals: Vec<Arrival>,
}

/// Nodes, queues and pools replace those of their name. Arrivals are added.
impl Extend<TraceEntry> for Scenario {
    fn extend<I: IntoIterator<Item = TraceEntry>>(&mut self, entries: I) {
        for entry in entries {
            match entry {
                TraceEntry::Nodes(nodes) => _ = self.nodes.insert(nodes.name.clone(), nodes),
                TraceEntry::Queue(queue) => _ = self.queues.insert(queue.name.clone(), *queue),
                TraceEntry::Pool(pool) => _ = self.pools.insert(pool.name.clone(), pool),
                TraceEntry::Arrival(arrival) => self.arrivals.push(*arrival),
            }
        }
    }
}
