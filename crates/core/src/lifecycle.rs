//! What moves runs on: reports from runners, cancellation, timers and grants.

use neap_model::{Order, Report};
use neap_spec::{Cause, RunId, Time};

use crate::run::LiveRun;
use crate::{Core, Outside, Refusal, Timer};

/// Keeps one commit small however much room has opened. The next pass follows at once.
const GRANTS_IN_A_PASS: usize = 1024;

impl Core {
    /// A report that is late or repeated changes nothing.
    pub fn report(&mut self, report: Report, now: Time) {
        match report {
            Report::Node(node) => {
                self.outside.scheduler.set_node(node.name.clone(), node.size);
                self.nodes.insert(node.name.clone(), node);
            }
            Report::Started(id, start) => {
                self.change(id.run, |run, outside| run.started(id.serial, start, outside))
            }
            Report::Ended(id, ending) => {
                self.change(id.run, |run, outside| run.ended(id.serial, ending, now, outside));
                self.outside.effects.orders.push(Order::Release(id));
            }
            Report::Preparing(..) | Report::Wrote(_) => {}
        }
    }

    /// Does nothing to a run that has ended.
    pub fn cancel(&mut self, id: RunId, now: Time) {
        self.change(id, |run, outside| run.stop(Cause::Cancelled, now, outside));
    }

    pub fn delete_run(&mut self, id: RunId) -> Result<(), Refusal> {
        if self.runs.contains_key(&id) {
            return Err(Refusal::Conflict(format!("{id} has not ended; cancel it first")));
        }
        self.outside.effects.changes.deleted_runs.insert(id);
        Ok(())
    }

    /// Acts on the timers that are due, and starts what fits. Returns whether there may be more to start.
    pub fn settle(&mut self, now: Time) -> bool {
        while let Some(&(at, timer)) = self.outside.timers.first()
            && at <= now
        {
            self.outside.timers.pop_first();
            match timer {
                Timer::RunTimeout(id) => {
                    self.change(id, |run, outside| run.stop(Cause::Timeout, now, outside))
                }
                Timer::AttemptTimeout(id) => {
                    self.change(id.run, |run, outside| run.stop_attempt(id.serial, Cause::Timeout, outside));
                }
                Timer::Retry { run, step, index } => {
                    self.change(run, |run, outside| run.retry(step, index, outside))
                }
            }
        }
        for _ in 0..GRANTS_IN_A_PASS {
            let Some(grant) = self.outside.scheduler.grant() else { return false };
            let run =
                self.runs.get_mut(&grant.ticket.run).expect("a run withdraws its requests before it ends");
            run.admit(grant.ticket.step, &self.nodes[&grant.node], now, &mut self.outside);
        }
        true
    }

    /// A run leaves memory as soon as it has ended.
    fn change(&mut self, id: RunId, change: impl FnOnce(&mut LiveRun, &mut Outside)) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        change(run, &mut self.outside);
        if run.record.state.has_ended() {
            self.runs.remove(&id);
        }
    }
}
