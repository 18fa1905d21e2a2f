//! What moves runs on: reports from runners, cancellation, timers and grants.

use neap_model::{Order, Report};
use neap_sched::{Decision, Eviction};
use neap_spec::{Cause, RunId, Time};

use crate::gate::Counts;
use crate::run::LiveRun;
use crate::{Core, Outside, Refusal, Timer};

/// Keeps one commit small however much room has opened. The next pass follows at once.
const GRANTS_IN_A_PASS: usize = 1024;

impl Core {
    /// A report that is late or repeated changes nothing.
    pub fn report(&mut self, report: Report, now: Time) {
        match report {
            Report::Node(node) => self.set_node(node),
            Report::NodeGone(name) => self.remove_node(&name),
            Report::Kubernetes(kubernetes, nodes) => self.use_kubernetes(kubernetes, nodes, now),
            Report::Created(id, pod, size) => {
                self.change(id.run, |run, outside| run.pod_created(id.serial, pod, &size, outside))
            }
            Report::Applies(applicant) => self.applies(*applicant, now),
            Report::Withdrew(applicant) => self.withdrew(&applicant, now),
            Report::Started(id, start) => {
                self.change(id.run, |run, outside| run.started(id.serial, start, now, outside))
            }
            Report::Ended(id, ending) => {
                self.change(id.run, |run, outside| {
                    if ending.cause == Some(Cause::Cancelled) && run.is_unstopped_guest() {
                        run.stop(Cause::Cancelled, now, outside);
                    }
                    run.ended(id.serial, ending, now, outside)
                });
                self.outside.effects.orders.push(Order::Release(id));
            }
            Report::NeverStarted(id) => {
                self.change(id.run, |run, outside| run.never_started(id.serial, now, outside))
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
                    self.change(id.run, |run, outside| {
                        run.stop_attempt(id.serial, Cause::Timeout, None, None, outside)
                    });
                }
                Timer::GangRetry { run, gang } => {
                    self.change(run, |run, outside| run.retry_gang(gang, outside))
                }
                Timer::Crew(driver) => self.tend_crew(driver, now),
                Timer::Retry { run, step, index } => {
                    self.change(run, |run, outside| run.retry(step, index, outside))
                }
            }
        }
        if self.cluster.review_at.is_some_and(|at| at <= now) {
            self.review_catalog(now);
        }
        self.open_gates();
        let decisions = self.outside.scheduler.schedule(now, GRANTS_IN_A_PASS);
        // A gang that has started asks for its elastic part, which takes another pass.
        let has_gang = decisions.iter().any(|decision| matches!(decision, Decision::Start { ticket, .. } if ticket.role == neap_sched::Role::Gang));
        let has_more = has_gang || decisions.len() >= GRANTS_IN_A_PASS;
        decisions.into_iter().for_each(|decision| self.carry_out(decision, now));
        self.wish(now);
        has_more
    }

    fn carry_out(&mut self, decision: Decision, now: Time) {
        match decision {
            Decision::Start { ticket, step, node, hold } => {
                let run =
                    self.runs.get_mut(&ticket.run).expect("a run withdraws its requests before it ends");
                if let Some(driver) = run.driver_of(ticket) {
                    run.executor_granted(
                        driver,
                        (self.cluster.session(&node), node, hold),
                        now,
                        &mut self.outside,
                    );
                    return;
                }
                let Some(grant) = run.gather(step, node, hold) else { return };
                let before = Counts::of(run);
                run.admit(ticket.role, grant, &self.cluster, now, &mut self.outside);
                self.gate.recount(&run.record.queue, before, Counts::of(run));
            }
            Decision::Evict { run, hold, grace, reason } => self.change(run, |run, outside| {
                let message = match &reason {
                    // One tenant is not told another's queues.
                    Eviction::Guarantee(queue)
                        if queue.lineage().last() != run.record.queue.lineage().last() =>
                    {
                        "another queue took back its guarantee".into()
                    }
                    reason => reason.to_string(),
                };
                run.serials.get(&hold).copied().inspect(|serial| {
                    run.stop_attempt(*serial, Cause::Preempted, Some(message), Some(grace), outside)
                });
            }),
        }
    }

    /// A run leaves memory as soon as it has ended.
    pub(crate) fn change(&mut self, id: RunId, change: impl FnOnce(&mut LiveRun, &mut Outside)) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let before = Counts::of(run);
        change(run, &mut self.outside);
        self.gate.recount(&run.record.queue, before, Counts::of(run));
        if run.record.state.has_ended() {
            if self.cluster.expired.iter().any(|queue| run.record.queue.is_within(queue)) {
                self.review_catalog_soon();
            }
            self.let_out(id);
        }
    }
}
