//! What an autoscaler could help with: tasks that their queues would admit, and for which no node has room.

use neap_spec::{Name, NodeRules, Resources};
use rustc_hash::FxHashMap;

use crate::Scheduler;
use crate::tree::ROOT;
use crate::vector::Vector;

impl Scheduler {
    /// At most `most` tasks, each with the first of its queue's pools that `can_grow`. Ask after `schedule`.
    pub fn shortfall(
        &self,
        can_grow: impl Fn(&Name) -> bool,
        most: usize,
    ) -> Vec<(Name, Resources, NodeRules)> {
        let (mut tasks, mut taken) = (Vec::new(), FxHashMap::<usize, Vector>::default());
        for (_, ask) in &self.asks {
            let pool = self.tree.policy(ask.lane).pools.iter().find(|pool| can_grow(pool));
            let Some(pool) = pool.filter(|_| !ask.request.parts[0].is_outside()) else { continue };
            let size = self.classes.all[ask.class].size;
            let rooms: Vec<_> = self.tree.rooms(ask.lane, true).filter(|(id, _)| *id != ROOT).collect();
            for _ in ask.promised..ask.left {
                let fits = |(id, room): &(usize, Vector)| {
                    size.fits_in(&(*room - taken.get(id).copied().unwrap_or_default()))
                };
                if !rooms.iter().all(fits) {
                    break;
                }
                rooms.iter().for_each(|(id, _)| *taken.entry(*id).or_default() += size);
                for part in &ask.request.parts {
                    let nodes =
                        part.placement.as_ref().map(|placement| placement.nodes.clone()).unwrap_or_default();
                    let count =
                        if ask.request.ticket.role == crate::Role::Gang { part.count as usize } else { 1 };
                    tasks.extend(std::iter::repeat_n(
                        (pool.clone(), part.resources.clone(), nodes),
                        count.min(most - tasks.len()),
                    ));
                }
                if tasks.len() == most {
                    return tasks;
                }
            }
        }
        tasks
    }
}
