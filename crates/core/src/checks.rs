//! A `wait` for a file, an object, a URL or a command. Each check is a small task, so that it has the tenant's
//! rights and place, and nothing is held between two of them.

use neap_model::{Attempt, Ending};
use neap_spec::{Cause, Command, Cpu, Invalid, Kubernetes, Memory, Period, Problem, State, Task, Time, Wait};

use crate::run::LiveRun;

/// The hidden command that looks once.
pub const LOOK: &str = "look";

/// Gives a check its size, and in a pod, Neap's own image if it needs Neap's program.
pub(crate) fn fit(task: &mut Task, kubernetes: Option<&Kubernetes>) -> Result<(), Problem> {
    let Some(wait) = &task.wait else { return Ok(()) };
    task.cpu = task.cpu.or(Some(Cpu(100)));
    if wait.run.is_none() {
        task.memory = task.memory.or(Some(Memory::mib(64)));
        let lack = || {
            Invalid::new("this server has no image to look with")
                .hint("set `kubernetes.neap_image` and `kubernetes.url`, as the chart does")
        };
        let image =
            kubernetes.map(|kubernetes| kubernetes.courier.clone().ok_or_else(|| lack().at(["wait"])));
        task.image = image.transpose()?.map(|(image, _)| image);
    }
    Ok(())
}

/// One that takes longer has found nothing. The last begins at the wait's deadline, and has a moment.
pub(crate) fn end_of_check(wait: &Wait, start: Time, deadline: Time) -> Time {
    (start + wait.every().max(Period::seconds(60))).min(deadline.max(start + Period::seconds(1)))
}

impl LiveRun {
    pub fn wait_deadline(&self, position: usize) -> Option<Time> {
        Some(
            self.steps[position].record.waits_since?
                + self.task(position).timeout.unwrap_or(Wait::USUAL_TIMEOUT),
        )
    }

    /// For people. `index` says whose item is in it.
    pub fn sought(&self, position: usize, index: u32) -> Option<String> {
        let wait = self.task(position).wait.as_ref()?;
        Some(match (wait.sought(), &wait.run) {
            (Some((_, place)), _) => self.values(position, index, 1).fill(place),
            (None, Some(Command::Script(_) | Command::Arguments(_))) => "its command to succeed".into(),
            (None, None) => format!("`{}`", wait.workflow.as_ref()?),
        })
    }

    /// If this was a check that found nothing, says so in its ending. Gives the time of the next, if there is to be one.
    pub fn judge_check(&self, attempt: &Attempt, ending: &mut Ending, now: Time) -> Option<Time> {
        let task = self.task(attempt.step);
        let wait = task.wait.as_ref()?;
        let is_failure = ending.state() == State::Failed
            && matches!(ending.cause, None | Some(Cause::Timeout | Cause::Signal));
        if !is_failure || self.is_stopped(attempt.step) || !task.may_retry(ending.exit_code, ending.cause) {
            return None;
        }
        let (deadline, sought) =
            (self.wait_deadline(attempt.step)?, self.sought(attempt.step, attempt.index)?);
        if now >= deadline {
            let waited = task.timeout.unwrap_or(Wait::USUAL_TIMEOUT);
            (ending.cause, ending.message) =
                (Some(Cause::Timeout), Some(format!("it waited {waited} for {sought}")));
            return None;
        }
        ending.cause = Some(Cause::NotYet);
        Some((now + wait.every()).min(deadline))
    }
}
