//! Named locks, each of one tenant. A task takes all of its locks at once, before it asks for room, and in its turn.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::{FullPath, Name, QueuePath, RunId};

use crate::run::LiveRun;
use crate::{Core, Outside};

#[derive(Default)]
pub(crate) struct Locks {
    all: BTreeMap<FullPath, Lock>,
    /// Those whose first waiter may be able to go.
    stirred: BTreeSet<FullPath>,
    turns: u64,
}

type StepId = (RunId, usize);

#[derive(Default)]
struct Lock {
    /// How many tasks of each step hold it.
    holders: BTreeMap<StepId, u32>,
    /// How many holders have stated each limit. The lowest counts.
    limits: BTreeMap<u32, u32>,
    /// By turn.
    waiters: BTreeMap<u64, StepId>,
}

fn add<K: Ord>(counts: &mut BTreeMap<K, u32>, key: K, change: i32) {
    let count = counts.remove(&key).unwrap_or(0).saturating_add_signed(change);
    counts.extend((count > 0).then_some((key, count)));
}

impl Lock {
    fn admits(&self, turn: u64, limit: u32) -> bool {
        let limit = self.limits.keys().next().map_or(limit, |lowest| limit.min(*lowest));
        self.waiters.keys().next() == Some(&turn) && self.limits.values().sum::<u32>() < limit
    }
}

fn path(tenant: &QueuePath, name: &Name) -> FullPath {
    FullPath { queue: tenant.clone(), name: name.clone() }
}

impl LiveRun {
    fn change_locks(&self, position: usize, locks: &mut Locks, change: impl Fn(&mut Lock, u32)) {
        for (name, limit) in &self.task(position).locks {
            let path = path(&self.plan.identity.tenant, name);
            change(locks.all.entry(path.clone()).or_default(), *limit);
            locks.stirred.insert(path);
        }
    }

    /// For this many more of the step's tasks, or fewer.
    pub fn hold_locks(&self, position: usize, tasks: i32, outside: &mut Outside) {
        self.change_locks(position, &mut outside.locks, |lock, limit| {
            add(&mut lock.holders, (self.record.id, position), tasks);
            add(&mut lock.limits, limit, tasks);
        });
    }

    /// If it has a task that lacks them.
    pub fn wait_for_locks(&mut self, position: usize, outside: &mut Outside) {
        let step = &mut self.steps[position];
        if step.lock_turn.is_none() && step.wanting() > step.permitted {
            outside.locks.turns += 1;
            let turn = *step.lock_turn.insert(outside.locks.turns);
            self.change_locks(position, &mut outside.locks, |lock, _| {
                _ = lock.waiters.insert(turn, (self.record.id, position))
            });
        }
    }

    fn leave_lock_lines(&mut self, position: usize, outside: &mut Outside) {
        if let Some(turn) = self.steps[position].lock_turn.take() {
            self.change_locks(position, &mut outside.locks, |lock, _| _ = lock.waiters.remove(&turn));
        }
    }

    /// Gives up the locks of the step's tasks that have not started.
    pub fn give_up_locks(&mut self, position: usize, outside: &mut Outside) {
        self.leave_lock_lines(position, outside);
        let permitted = std::mem::take(&mut self.steps[position].permitted);
        self.hold_locks(position, -(permitted as i32), outside);
    }

    /// The first that keeps the step's next task back, with the runs that hold it.
    pub fn awaited_lock<'a>(&'a self, position: usize, locks: &Locks) -> Option<(&'a Name, Vec<RunId>)> {
        let turn = self.steps[position].lock_turn?;
        self.task(position).locks.iter().find_map(|(name, limit)| {
            let lock = locks
                .all
                .get(&path(&self.plan.identity.tenant, name))
                .filter(|lock| !lock.admits(turn, *limit))?;
            Some((name, lock.holders.keys().map(|(run, _)| *run).take(crate::why::NAMED).collect()))
        })
    }
}

impl Core {
    /// A step goes to the back after each task, so that a large one shuts no other out.
    pub(crate) fn grant_locks(&mut self) {
        while let Some(path) = self.outside.locks.stirred.pop_first() {
            let Some(lock) = self.outside.locks.all.get(&path) else { continue };
            match lock.waiters.values().next().copied() {
                Some((run, position)) => self.change(run, |run, outside| {
                    if run.awaited_lock(position, &outside.locks).is_none() {
                        run.leave_lock_lines(position, outside);
                        run.hold_locks(position, 1, outside);
                        run.steps[position].permitted += 1;
                        run.ask_for_room(position, 1, outside);
                        run.wait_for_locks(position, outside);
                    }
                }),
                None if lock.holders.is_empty() => _ = self.outside.locks.all.remove(&path),
                None => {}
            }
        }
    }
}
