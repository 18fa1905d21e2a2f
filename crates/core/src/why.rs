//! Why work waits. It is worked out when asked, so a backlog costs nothing while nobody looks.

use std::fmt;

use neap_sched::Blocked;
use neap_spec::{Name, Period, RunId, Time};

use crate::Core;
use crate::run::LiveRun;

#[derive(Clone, Debug, PartialEq)]
pub enum Waiting {
    Room(Blocked),
    Backoff { left: Period },
    Upstream { steps: Vec<Name> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct StepWait {
    pub step: Name,
    pub tasks: u32,
    pub waiting: Waiting,
}

impl Core {
    /// Every step of a run that has tasks waiting, in the manifest's order.
    pub fn why(&self, id: RunId, now: Time) -> Vec<StepWait> {
        let Some(run) = self.runs.get(&id) else { return Vec::new() };
        (0..run.steps.len()).filter_map(|step| self.why_step(run, step, now)).collect()
    }

    /// Why a run has nothing running, if so.
    pub fn why_idle(&self, id: RunId, now: Time) -> Option<Waiting> {
        let run = self.runs.get(&id).filter(|run| run.attempts.is_empty())?;
        let mut ready = (0..run.steps.len()).filter(|step| run.steps[*step].unmet == 0);
        ready.find_map(|step| self.why_step(run, step, now)).map(|wait| wait.waiting)
    }

    fn why_step(&self, run: &LiveRun, position: usize, now: Time) -> Option<StepWait> {
        let step = &run.steps[position];
        let name = |position| run.plan.workflow.step(position).0.clone();
        let asking = (step.untried.len() + step.due.len()) as u32;
        let waiting = if step.state.has_ended() || run.record.stop.is_some() {
            return None;
        } else if step.unmet > 0 {
            let open =
                run.graph.before(position).iter().filter(|earlier| !run.steps[**earlier].state.has_ended());
            Waiting::Upstream { steps: open.map(|earlier| name(*earlier)).collect() }
        } else if asking > 0 {
            Waiting::Room(self.outside.scheduler.why(&run.record.queue, step.resources))
        } else {
            Waiting::Backoff {
                left: Period::about(step.backing_off.values().map(|(at, _)| *at).min()?.since(now)),
            }
        };
        Some(StepWait { step: name(position), tasks: asking + step.backing_off.len() as u32, waiting })
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const NAMED: usize = 5;
        match self {
            Self::Room(blocked) => blocked.fmt(f),
            Self::Backoff { left } => write!(f, "it failed, and is retried in {left}"),
            Self::Upstream { steps } => {
                let names: Vec<_> = steps.iter().take(NAMED).map(Name::as_str).collect();
                write!(f, "it comes after {}", names.join(", "))?;
                if steps.len() > NAMED { write!(f, " and {} more", steps.len() - NAMED) } else { Ok(()) }
            }
        }
    }
}
