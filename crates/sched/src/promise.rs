//! Room that belongs to a request already, and only waits for evicted tasks to leave it.

use slab::Slab;

use crate::Scheduler;
use crate::place::{Draft, Places};
use crate::vector::Vector;

struct Promise {
    ask: usize,
    places: Places,
    needs: Vec<(usize, Vector)>,
    size: Vector,
}

#[derive(Default)]
pub(crate) struct Promises {
    all: Slab<Promise>,
    /// One of them may have become due, or impossible.
    pub are_dirty: bool,
}

impl Scheduler {
    /// The evictions that make room for it must have been ordered.
    pub(crate) fn promise(&mut self, id: usize, places: Places) {
        self.asks[id].reservation.inspect(|reservation| self.drop_reservation(*reservation));
        let ask = &self.asks[id];
        let promise = Promise {
            ask: id,
            needs: self.needs(ask, &places),
            places,
            size: self.classes.all[ask.class].size,
        };
        self.book(&promise, |account, amount| *account += amount);
        self.promises.all.insert(promise);
        self.promises.are_dirty = true;
        self.change_ask(id, |ask| (ask.left, ask.promised) = (ask.left - 1, ask.promised + 1));
    }

    fn book(&mut self, promise: &Promise, change: fn(&mut Vector, Vector)) {
        for &(node, need) in &promise.needs {
            change(&mut self.cluster.nodes[node].promised, need);
            self.node_changed(node);
            self.classes.note_gain(node);
        }
        self.tree.charge(self.asks[promise.ask].lane, &self.classes, |branch| {
            change(&mut branch.promised, promise.size);
            change(&mut branch.standing, promise.size);
        });
    }

    /// Puts its grant back in line.
    fn take_back(&mut self, id: usize) -> Promise {
        let promise = self.promises.all.remove(id);
        self.book(&promise, |account, amount| *account -= amount);
        self.change_ask(promise.ask, |ask| (ask.left, ask.promised) = (ask.left + 1, ask.promised - 1));
        promise
    }

    pub(crate) fn keep_promises(&mut self) {
        if !std::mem::take(&mut self.promises.are_dirty) {
            return;
        }
        for id in self.promises.all.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let promise = &self.promises.all[id];
            let ask = &self.asks[promise.ask];
            let on_nodes = promise.needs.iter().map(|(node, need)| (&self.cluster.nodes[*node], need));
            let on_nodes = on_nodes.map(|(node, need)| (*need - node.free(), node.leaving));
            let in_queues = self
                .tree
                .path(ask.lane)
                .map(|id| &self.tree.branches[id])
                .filter(|branch| branch.limits.is_capped);
            let in_queues =
                in_queues.map(|branch| (promise.size - (branch.limits.max - branch.used), branch.leaving));
            // One that is short of more than is leaving can no longer be kept: a node or a limit has shrunk.
            let shortages: Vec<_> =
                on_nodes.chain(in_queues).filter(|(short, _)| *short != Vector::ZERO).collect();
            if !shortages.is_empty() && shortages.iter().all(|(short, leaving)| short.fits_in(leaving)) {
                continue;
            }
            let is_due = shortages.is_empty() && Draft::new(self, ask).allows(&promise.places);
            let promise = self.take_back(id);
            if is_due {
                self.grant(promise.ask, &promise.places);
            }
        }
    }

    pub(crate) fn break_promises_to(&mut self, ask: usize) {
        while self.asks[ask].promised > 0
            && let Some((id, _)) = self.promises.all.iter().find(|(_, promise)| promise.ask == ask)
        {
            self.take_back(id);
        }
    }
}
