//! What moves runs on: reports from runners, cancellation, timers and grants.

use neap_model::{Cleared, Order, Report, Run};
use neap_sched::{Decision, Eviction};
use neap_spec::{Cause, RunId, State, Time};

use crate::gate::Counts;
use crate::run::LiveRun;
use crate::{Core, Errand, Outside, Question, Refusal, Timer};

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
            Report::Checked(id, health) => {
                self.change(id.run, |run, outside| run.checked(id.serial, health, now, outside))
            }
            Report::Removed(path, removal) => self.service_removed(&path, removal),
            Report::Preparing(..) | Report::Wrote(_) => {}
        }
    }

    /// Does nothing to a run that has ended.
    pub fn cancel(&mut self, id: RunId, now: Time) {
        self.change(id, |run, outside| run.stop(Cause::Cancelled, now, outside));
    }

    /// No gateway has a caller at this instance any more.
    pub fn drained(&mut self, id: neap_model::AttemptId) {
        self.change(id.run, |run, outside| run.signal(id.serial, outside));
    }

    pub fn delete_run(&mut self, id: RunId) -> Result<(), Refusal> {
        if let Some(run) = self.runs.get(&id) {
            let hint = if run.plan.serving.is_some() { "scale its service to 0" } else { "cancel it" };
            return Err(Refusal::Conflict(format!("{id} has not ended; {hint} first")));
        }
        self.outside.effects.changes.deleted_runs.insert(id);
        Ok(())
    }

    /// Whether a run, or one that it has come of, has not ended.
    pub fn is_using(&self, run: &Run) -> bool {
        self.runs.contains_key(&run.id)
            || run
                .parent()
                .map(|parent| parent.run)
                .into_iter()
                .chain(run.top)
                .any(|above| self.runs.contains_key(&above))
    }

    /// Notes that some of an ended run's files are about to go.
    pub fn clear_run(&mut self, run: Run, cleared: Cleared) {
        self.outside.effects.changes.runs.insert(run.id, Run { cleared, ..run });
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
                        run.stop_attempt(id.serial, Cause::Timeout, None, None, outside);
                        run.stop_vigil(id.serial, Cause::Timeout, None, now, outside);
                    });
                }
                Timer::GangRetry { run, gang } => {
                    self.change(run, |run, outside| run.retry_gang(gang, outside))
                }
                Timer::Late(run) => self.be_late(run, now),
                Timer::LongWait(run) => self.look_at_wait(run, now),
                Timer::Stragglers { run, step } => {
                    let has_other_nodes = self.runs_in_pods() || self.cluster.nodes.len() > 1;
                    self.change(run, |run, outside| {
                        run.look_for_stragglers(step, has_other_nodes, now, outside)
                    })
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
        self.run_errands(now);
        let decisions = self.outside.scheduler.schedule(now, GRANTS_IN_A_PASS);
        // A gang that has started asks for its elastic part, which takes another pass.
        let has_gang = decisions.iter().any(|decision| matches!(decision, Decision::Start { ticket, .. } if ticket.role == neap_sched::Role::Gang));
        let has_more = has_gang || decisions.len() >= GRANTS_IN_A_PASS;
        decisions.into_iter().for_each(|decision| self.carry_out(decision, now));
        self.wish(now);
        self.run_errands(now) || has_more
    }

    /// Returns whether there were any.
    fn run_errands(&mut self, now: Time) -> bool {
        let mut had_any = false;
        loop {
            self.open_lines();
            self.open_gates();
            self.grant_locks();
            let Some(errand) = self.outside.errands.pop_front() else {
                // What a service asks for takes another pass of the scheduler.
                if !self.tend_next_service(now) {
                    return had_any;
                }
                had_any = true;
                continue;
            };
            had_any = true;
            match errand {
                Errand::Advance(run) => self.change(run, |run, outside| run.advance(now, outside)),
                Errand::AdmitVigils { run, step, tasks } => {
                    self.change(run, |run, outside| run.admit_vigils(step, tasks, now, outside))
                }
                Errand::BeginVigil(id) => self.begin_vigil(id, now),
                Errand::Stop(run, why) => self.change(run, |run, outside| run.stop(why, now, outside)),
                Errand::ChildEnded(id, state) => {
                    self.change(id.run, |run, outside| run.child_ended(id.serial, state, now, outside))
                }
                Errand::Succeeded(path, time) => self.succeeded(&path, &[time], now),
            }
        }
    }

    fn carry_out(&mut self, decision: Decision, now: Time) {
        match decision {
            Decision::Start { ticket, step, node, hold } => {
                let run =
                    self.runs.get_mut(&ticket.run).expect("a run withdraws its requests before it ends");
                run.stir_service(&mut self.outside);
                if let Some(straggler) = run.straggler_of(ticket) {
                    let (place, node) =
                        ((node.clone(), self.cluster.session(&node)), self.cluster.nodes.get(&node));
                    return run.admit_twin(straggler, place, hold, node, now, &mut self.outside);
                }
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
                run.release_rooms(|_, _, room| room == hold, outside);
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
        run.stir_service(&mut self.outside);
        self.gate.recount(&run.record.queue, before, Counts::of(run));
        if run.record.state.has_ended() {
            match run.record.own_due_time().map(|time| (run.record.path(), time)) {
                Some((path, time)) if run.record.state == State::Succeeded => {
                    self.outside.errands.push_back(Errand::Succeeded(path, time))
                }
                // If it never began, an earlier run stands for its time again.
                Some((path, time))
                    if run.record.started_at.is_none() && self.outside.awaited.contains_key(&path) =>
                {
                    self.outside.effects.questions.push(Question { path, first: time, last: time })
                }
                _ => {}
            }
            if self.cluster.expired.iter().any(|queue| run.record.queue.is_within(queue)) {
                self.review_catalog_soon();
            }
            self.let_out(id);
        }
    }
}
