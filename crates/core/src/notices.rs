//! Who is to be told what. A notice is committed with the change that it tells of, and the server delivers it.

use neap_model::{Attempt, Notice, Origin};
use neap_spec::{Cause, FullPath, Invalid, Manifest, Occasion, Problem, QueuePath, RunId, Time};

use crate::run::LiveRun;
use crate::{Core, Outside, Timer};

impl LiveRun {
    pub fn tell(
        &mut self,
        occasion: Occasion,
        detail: Option<String>,
        attempt: Option<&Attempt>,
        now: Time,
        outside: &mut Outside,
    ) {
        for receiver in
            self.plan.workflow.routine.notify.iter().filter(|receiver| receiver.on.contains(&occasion))
        {
            self.record.notices += 1;
            let notice = Notice {
                run: self.record.clone(),
                occasion,
                at: now,
                receiver: receiver.clone(),
                identity: self.plan.identity.clone(),
                detail: detail.clone(),
                attempt: attempt.cloned(),
            };
            outside.effects.changes.notices.insert((self.record.id, self.record.notices), Some(notice));
            self.save(outside);
        }
    }

    pub fn tell_of_failure(&mut self, position: usize, now: Time, outside: &mut Outside) {
        let (name, failure) = (self.plan.workflow.step(position).0, self.steps[position].failure.take());
        let detail = match &self.steps[position].record.note {
            _ if self.record.stop == Some(Cause::Timeout) => Some("the workflow's timeout has passed".into()),
            Some(note) => Some(format!("{name}: {note}")),
            None => None,
        };
        self.tell(Occasion::Failure, detail, failure.as_deref(), now, outside);
    }

    /// Of a step's many tasks, only the first to need each further attempt is told of.
    pub fn tell_of_retry(&mut self, attempt: &Attempt, now: Time, outside: &mut Outside) {
        if attempt.number > self.steps[attempt.step].told_retries {
            self.steps[attempt.step].told_retries = attempt.number;
            self.tell(Occasion::Retry, None, Some(attempt), now, outside);
        }
    }

    /// A backfill is late, and waits, by its nature.
    pub fn reminders(&self) -> impl Iterator<Item = (Time, Timer)> + use<> {
        let (routine, run) = (&self.plan.workflow.routine, &self.record);
        let is_wanted = |occasion| {
            routine.tells_of(occasion)
                && !run.told.contains(&occasion)
                && !matches!(run.origin, Origin::Backfill { .. })
        };
        let late = routine
            .deadline
            .filter(|_| is_wanted(Occasion::Late))
            .map(|deadline| (run.due().time + deadline, Timer::Late(run.id)));
        let waiting = is_wanted(Occasion::Waiting)
            .then(|| (self.busy_at + routine.long_wait(), Timer::LongWait(run.id)));
        late.into_iter().chain(waiting)
    }

    fn remind(&mut self, occasion: Occasion, detail: Option<String>, now: Time, outside: &mut Outside) {
        self.record.told.push(occasion);
        self.tell(occasion, detail, None, now, outside);
    }
}

impl Core {
    pub(crate) fn be_late(&mut self, id: RunId, now: Time) {
        let why = self.why_idle(id, now).map(|waiting| waiting.to_string());
        self.change(id, |run, outside| run.remind(Occasion::Late, why, now, outside));
    }

    /// The checks of a `wait` are waiting too.
    pub(crate) fn look_at_wait(&mut self, id: RunId, now: Time) {
        let why = self.why_idle(id, now).map(|waiting| waiting.to_string());
        self.change(id, |run, outside| {
            let mut live = run.attempts.values().map(|attempt| &attempt.record).chain(run.vigils.values());
            let is_busy = live.any(|attempt| {
                run.task(attempt.step).wait.is_none() && run.task(attempt.step).approve.is_none()
            });
            let busy_at = if is_busy { now } else { run.last_work.unwrap_or(run.busy_at).max(run.busy_at) };
            if busy_at + run.plan.workflow.routine.long_wait() <= now {
                return run.remind(Occasion::Waiting, why, now, outside);
            }
            run.busy_at = busy_at;
            outside.timers.extend(run.reminders());
        });
    }

    /// It was delivered, or is given up.
    pub fn forget_notice(&mut self, run: RunId, number: u32) {
        self.outside.effects.changes.notices.insert((run, number), None);
    }

    pub(crate) fn require_receivers(&self, manifest: &Manifest, tenant: &QueuePath) -> Result<(), Problem> {
        for (at, receiver) in manifest.routine().iter().flat_map(|routine| &routine.notify).enumerate() {
            let mut paths =
                receiver.secrets().map(|name| FullPath { queue: tenant.clone(), name: name.clone() });
            let invalid = match paths.find(|path| !self.policy.secrets.contains_key(path)) {
                Some(path) => Invalid::new(format!("the tenant `{tenant}` has no secret `{}`", path.name))
                    .hint(format!("set it with `neap secret set {path}`")),
                None if !receiver.email.is_empty() && !self.can_mail => {
                    Invalid::new("this server cannot send mail")
                        .hint("set `mail: {url: …, from: …}` in its settings")
                }
                None => continue,
            };
            return Err(invalid.at(["notify", &at.to_string()]));
        }
        Ok(())
    }
}
