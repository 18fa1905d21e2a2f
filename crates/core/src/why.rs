//! Why work waits, and what would help. It is worked out when asked, so a backlog costs nothing while nobody looks.

use std::fmt;
use std::sync::Arc;

use neap_model::{Attempt, Plan, Run};
use neap_sched::{Blocked, Explanation, Holder, Job, Rejection, Ticket};
use neap_spec::{FullPath, Name, Period, QueuePath, Resources, RunId, Time};

use crate::Core;
use crate::attempt::LiveAttempt;
use crate::gang::Round;
use crate::run::LiveRun;

/// A full explanation takes a pass over the backlog, so only a run's first steps get one.
const EXPLAINED: usize = 20;
pub(crate) const NAMED: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub enum Waiting {
    Room(Blocked),
    /// Its queue has this many runs running, which is all that it may.
    RunLimit {
        queue: QueuePath,
        most: u32,
        ahead: usize,
    },
    /// Neap's applications have as much of an outside cluster as they may.
    Cluster {
        asked: Resources,
    },
    Backoff {
        left: Period,
    },
    Upstream {
        steps: Vec<Name>,
    },
    /// Elastic tasks, or a gang whose last round is still being stopped.
    Gang,
    /// One of its tasks is on a node that has stopped answering.
    Silent {
        node: Name,
        since: Time,
    },
    /// A driver's executors above its least.
    Executors(Blocked),
    /// Earlier runs of its schedule, or of its backfill.
    Line {
        most: u32,
        is_backfill: bool,
        runs: Vec<RunId>,
    },
    Lock {
        name: Name,
        holders: Vec<RunId>,
    },
    /// Between the checks of a `wait`.
    Check {
        sought: String,
        until: Time,
    },
    Approval {
        run: RunId,
        step: Name,
        message: String,
    },
    /// Another workflow's runs, for these due times and `more`.
    Runs {
        path: FullPath,
        times: Vec<Time>,
        more: usize,
    },
    Child(RunId),
}

#[derive(Clone, Debug, PartialEq)]
pub struct StepWait {
    pub step: Name,
    pub tasks: u32,
    pub waiting: Waiting,
    pub explanation: Option<Explanation>,
    /// The runs that have what it waits for.
    pub holders: Vec<Holder>,
}

/// What a step waits for, before the scheduler is asked about it.
enum Wait {
    Known(Waiting),
    Room(Ticket),
}

impl Core {
    /// Every step of a run that has tasks waiting, in the manifest's order.
    pub fn why(&self, id: RunId, now: Time) -> Vec<StepWait> {
        let Some(run) = self.runs.get(&id) else { return Vec::new() };
        let (scheduler, mut explained) = (&self.outside.scheduler, 0);
        let explain = |position| {
            let (tasks, wait) = self.wait_of(run, position, now)?;
            let (waiting, explanation) = match wait {
                Wait::Known(waiting) => (waiting, None),
                Wait::Room(ticket) => {
                    explained += 1;
                    (
                        run.waiting(position, scheduler.blocked(ticket)?),
                        (explained <= EXPLAINED).then(|| scheduler.explain(ticket)).flatten(),
                    )
                }
            };
            Some(self.step_wait(run.plan.workflow.step(position).0.clone(), tasks, waiting, explanation))
        };
        let mut waits: Vec<_> = (0..run.steps.len()).filter_map(explain).collect();
        let of_live = run.attempts.values().filter_map(|LiveAttempt { record, crew, .. }| {
            let ticket = run.crew_ticket(record.id.serial, record.step);
            let executors = || {
                Some((
                    crew.as_ref()?.waiting(),
                    Waiting::Executors(scheduler.blocked(ticket)?),
                    scheduler.explain(ticket),
                ))
            };
            let (tasks, waiting, explanation) =
                self.silence(record).map(|waiting| (1, waiting, None)).or_else(executors)?;
            Some(self.step_wait(record.step_name.clone(), tasks, waiting, explanation))
        });
        waits.extend(of_live.take(EXPLAINED));
        waits
    }

    fn silence(&self, attempt: &Attempt) -> Option<Waiting> {
        self.cluster
            .silent
            .get(&attempt.node)
            .map(|since| Waiting::Silent { node: attempt.node.clone(), since: *since })
    }

    /// Why a run has nothing running, if so, or why it may be that it has not.
    pub fn why_idle(&self, id: RunId, now: Time) -> Option<Waiting> {
        let run = self.runs.get(&id)?;
        if !run.attempts.is_empty() {
            let is_check = |one: &LiveAttempt| run.task(one.record.step).wait.is_some();
            if let Some(check) = run.attempts.values().next().filter(|_| run.attempts.values().all(is_check))
            {
                return run.check(check.record.step, check.record.index);
            }
            return run
                .attempts
                .values()
                .take_while(|_| !self.cluster.silent.is_empty())
                .find_map(|one| self.silence(&one.record));
        }
        let mut ready = (0..run.steps.len()).filter(|step| run.steps[*step].unmet == 0);
        ready.find_map(|step| match self.wait_of(run, step, now)?.1 {
            Wait::Known(waiting) => Some(waiting),
            Wait::Room(ticket) => {
                self.outside.scheduler.blocked(ticket).map(|blocked| run.waiting(step, blocked))
            }
        })
    }

    /// What the first steps of a previewed run would wait for, if it were submitted now.
    pub fn why_preview(&mut self, record: Run, plan: Arc<Plan>) -> Vec<StepWait> {
        self.describe_clusters(&plan);
        let run = LiveRun::new(record, plan, &self.outside.durations);
        // A queue that comes with the submission is not there yet; the nearest that is stands in for it.
        let queue = run
            .record
            .queue
            .lineage()
            .find(|queue| self.catalog.queues.contains_key(queue))
            .unwrap_or_default();
        let limit = self.run_limit(&queue, &run);
        let job = Job { queue, ..run.job() };
        let explain = |position: usize| {
            let (step, tasks) = (run.plan.workflow.step(position).0.clone(), run.task(position).count());
            if let Some(waiting) = limit.clone() {
                return Some(self.step_wait(step, tasks, waiting, None));
            }
            let durations = &self.outside.durations;
            let request = run.steps[position].gang.map_or_else(
                || run.request(position, tasks, durations),
                |gang| run.gang_request(gang, durations),
            );
            let explanation = self
                .outside
                .scheduler
                .explain_new(&job, request)
                .filter(|found| found.blocked != Blocked::Ready)?;
            Some(self.step_wait(
                step,
                tasks,
                run.waiting(position, explanation.blocked.clone()),
                Some(explanation),
            ))
        };
        (0..run.steps.len())
            .filter(|position| run.steps[*position].unmet == 0 && !run.task(*position).is_passive())
            .take(EXPLAINED)
            .filter_map(explain)
            .collect()
    }

    fn step_wait(
        &self,
        step: Name,
        tasks: u32,
        waiting: Waiting,
        explanation: Option<Explanation>,
    ) -> StepWait {
        let holders = match &waiting {
            Waiting::RunLimit { queue, .. } => self.slot_holders(queue),
            _ => explanation.iter().flat_map(|explanation| explanation.holders.clone()).collect(),
        };
        StepWait { step, tasks, waiting, explanation, holders }
    }

    fn wait_of_vigil(&self, run: &LiveRun, vigil: &Attempt) -> Option<Waiting> {
        if let Some(approval) = &run.task(vigil.step).approve {
            let message = run.values(vigil.step, vigil.index, 1).fill(&approval.message);
            return Some(Waiting::Approval { run: vigil.id.run, step: vigil.step_name.clone(), message });
        }
        vigil.child.map(Waiting::Child).or_else(|| {
            let path = run.linked(vigil.step)?;
            let lacking = self.outside.awaited.get(&path)?.get(&vigil.id)?;
            Some(Waiting::Runs {
                path,
                times: lacking.iter().take(2).copied().collect(),
                more: lacking.len().saturating_sub(2),
            })
        })
    }

    fn run_limit(&self, queue: &QueuePath, run: &LiveRun) -> Option<Waiting> {
        self.full_gate(queue).map(|(full, most)| Waiting::RunLimit {
            queue: full.clone(),
            most,
            ahead: self.held_ahead_of(run),
        })
    }

    /// With how many of the step's tasks wait.
    fn wait_of(&self, run: &LiveRun, position: usize, now: Time) -> Option<(u32, Wait)> {
        let step =
            Some(&run.steps[position]).filter(|step| !step.record.state.has_ended() && !step.is_abandoned)?;
        let gang = step.gang.map(|gang| (gang, run.gangs[gang].round));
        let members = if matches!(gang, Some((_, Round::Running | Round::Succeeded))) {
            0
        } else {
            run.task(position).gang_members()
        };
        let backoff = |at: Time| Wait::Known(Waiting::Backoff { left: Period::about(at.since(now)) });
        let wait = match gang {
            _ if step.unmet > 0 => {
                let open = run
                    .graph
                    .before(position)
                    .iter()
                    .filter(|earlier| !run.steps[**earlier].record.state.has_ended());
                Wait::Known(Waiting::Upstream {
                    steps: open.map(|earlier| run.plan.workflow.step(*earlier).0.clone()).collect(),
                })
            }
            _ if run.is_in_line => Wait::Known(self.wait_in_line(run)?),
            _ if run.held_at.is_some() => Wait::Known(self.run_limit(&run.record.queue, run)?),
            Some((gang, Round::Asked)) => Wait::Room(run.gang_ticket(gang)),
            Some((_, Round::BackingOff(at))) => backoff(at),
            Some((gang, _)) if !run.gangs[gang].allows_elastic() => Wait::Known(Waiting::Gang),
            _ if let Some(vigil) = run.vigils.values().find(|vigil| vigil.step == position) => {
                return Some((step.unsettled, Wait::Known(self.wait_of_vigil(run, vigil)?)));
            }
            _ if let Some((name, holders)) =
                run.awaited_lock(position, &self.outside.locks).filter(|_| step.permitted == 0) =>
            {
                Wait::Known(Waiting::Lock { name: name.clone(), holders })
            }
            _ if step.wanting() > 0 => Wait::Room(run.ticket(position)),
            _ if run.task(position).wait.is_some() => {
                let checking =
                    run.attempts.values().find(|one| one.record.step == position).map(|one| one.record.index);
                return Some((
                    step.unsettled,
                    Wait::Known(run.check(position, step.backing_off.keys().next().copied().or(checking)?)?),
                ));
            }
            _ => backoff(step.backing_off.values().map(|(at, _)| *at).min()?),
        };
        Some((members + step.wanting() + step.backing_off.len() as u32, wait))
    }
}

impl LiveRun {
    fn check(&self, position: usize, index: u32) -> Option<Waiting> {
        Some(Waiting::Check { sought: self.sought(position, index)?, until: self.wait_deadline(position)? })
    }

    /// A task and its share of an outside cluster are no gang to the user.
    fn waiting(&self, position: usize, blocked: Blocked) -> Waiting {
        let far = self.steps[position].companions.as_ref().filter(|companions| !companions.are_seats);
        match (far, blocked) {
            (Some(far), Blocked::Nodes { asked, .. }) if asked == far.part.resources => {
                Waiting::Cluster { asked }
            }
            (Some(_), Blocked::Nodes { asked, rejections, .. }) => {
                Waiting::Room(Blocked::Nodes { asked, rejections, placed: 0, members: 1 })
            }
            (_, blocked) => Waiting::Room(blocked),
        }
    }
}

impl Waiting {
    /// What would help.
    pub fn hint(&self) -> Option<String> {
        let blocked = match self {
            Self::Room(blocked) | Self::Executors(blocked) => blocked,
            Self::Silent { node, .. } => {
                return Some(format!(
                    "if it is dead, run `kubectl taint node {node} node.kubernetes.io/out-of-service=:NoExecute` or delete it; `on_lost: replace` does not wait"
                ));
            }
            Self::RunLimit { .. } => {
                return Some("runs that wait for room count too; wait, cancel one, or raise the queue's `max_running_runs`".into());
            }
            Self::Cluster { .. } => return Some("ask for less, or have the cluster's `max` raised".into()),
            Self::Line { is_backfill: false, .. } => {
                return Some("wait, cancel one, or raise the schedule's `max_running`".into());
            }
            Self::Approval { run, step, .. } => {
                return Some(format!("run `neap approve {run} {step}`, or `neap reject`"));
            }
            Self::Runs { path, times, .. } => {
                return Some(format!(
                    "retry those that failed; `neap backfill {path} --from {} --to …` starts those that are missing",
                    times.first()?.plain()
                ));
            }
            Self::Child(run) => return Some(format!("see `neap why {run}`")),
            Self::Backoff { .. }
            | Self::Upstream { .. }
            | Self::Gang
            | Self::Line { .. }
            | Self::Lock { .. }
            | Self::Check { .. } => return None,
        };
        Some(match blocked {
            Blocked::Ready | Blocked::Reclaiming => return None,
            Blocked::Limit { user, is_too_large, .. } => {
                let (limit, first) = (if user.is_some() { "per_user" } else { "max" }, if *is_too_large { "cancel it and ask for less" } else { "ask for less" });
                format!("{first}, or raise the queue's `{limit}`")
            }
            Blocked::OthersReserve { .. } => "ask for less, or have those queues' `reserve` lowered".into(),
            Blocked::Reserved { until: None, .. } => "it can fill that room meanwhile if it and the running tasks each have a `timeout`".into(),
            Blocked::Reserved { .. } => "give it a `timeout` that ends before that room is needed".into(),
            Blocked::Nodes { rejections, members, .. } => match &rejections.first()?.0 {
                Rejection::Short(_) | Rejection::Reserved if *members > 1 => "let it start smaller, with `gang: {min: N}`".into(),
                Rejection::Short(_) | Rejection::Reserved => "ask for less; or a higher `priority`, or a `guarantee` of this CPU and memory, takes room from others".into(),
                Rejection::PoolClosed(_) => "wait for the pool's hours (`neap get pools`), or give its queue another pool".into(),
                Rejection::SetAside => "the node is tried again within five minutes".into(),
                Rejection::Cordoned => "`neap uncordon NODE` lets a node take tasks again".into(),
                Rejection::Closed => "`kubectl get nodes` shows how they are".into(),
                Rejection::TooSmall => "cancel it, and ask for less".into(),
                Rejection::Taint(taint) => format!("add `placement: {{tolerate: [{taint}]}}`, or use a pool that does"),
                Rejection::OutsidePools => "change its queue's `pools`, or the nodes' labels".into(),
                Rejection::Constraint(_) | Rejection::Label(_) | Rejection::Excluded => "loosen its `placement`; `neap get nodes` shows the labels".into(),
            },
        })
    }
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn describe(rejection: &Rejection) -> String {
    match rejection {
        Rejection::Short(resource) => format!("short of {resource}"),
        Rejection::Reserved => "reserved for other runs".into(),
        Rejection::Constraint(rule) => format!("ruled out by {rule}"),
        Rejection::PoolClosed(pool) => format!("in the closed pool {pool}"),
        Rejection::SetAside => "set aside after failures".into(),
        Rejection::Cordoned => "cordoned".into(),
        Rejection::Closed => "not ready or not schedulable".into(),
        Rejection::TooSmall => "too small".into(),
        Rejection::Taint(taint) => format!("tainted {taint}"),
        Rejection::Label(label) => format!("without the wanted `{label}`"),
        Rejection::Excluded => "excluded".into(),
        Rejection::OutsidePools => "outside its queue's pools".into(),
    }
}

fn write_blocked(blocked: &Blocked, f: &mut fmt::Formatter) -> fmt::Result {
    match blocked {
        Blocked::Ready => f.write_str("it is next in line"),
        Blocked::Reclaiming => f.write_str("tasks that were evicted for it are stopping"),
        Blocked::Limit { queue, resource, max, asked, is_too_large: true, .. } => {
            write!(f, "it can never start: it needs {asked} {resource}, and queue {queue} now allows {max}")
        }
        Blocked::Limit { queue, user, resource, used, max, asked, .. } => {
            match user {
                Some(user) => write!(f, "{user} is at the limit for one user in queue {queue}, with")?,
                None => write!(f, "queue {queue} is at its max: it uses")?,
            }
            write!(f, " {used} of {max} {resource}, and this needs {asked}")
        }
        Blocked::OthersReserve { resource, idle } => {
            write!(f, "the free room is other queues' reserve of {idle} {resource}, which is never lent")
        }
        Blocked::Reserved { run, .. } => {
            write!(f, "the free room is reserved for {run}, whose turn came first")
        }
        Blocked::Nodes { asked, rejections, placed, members } => {
            match members {
                1 => write!(f, "no node has room for {asked}")?,
                _ => write!(
                    f,
                    "there is room for only {placed} of its gang's {members} tasks; the next needs {asked}"
                )?,
            }
            let nodes =
                |count: usize| if count == 1 { "1 node is".into() } else { format!("{count} nodes are") };
            let counts: Vec<_> = rejections
                .iter()
                .take(2 * NAMED)
                .map(|(rejection, count)| format!("{} {}", nodes(*count), describe(rejection)))
                .collect();
            write!(f, ": {}", if counts.is_empty() { "there are no nodes".into() } else { counts.join(", ") })
        }
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Room(blocked) => write_blocked(blocked, f),
            Self::Executors(blocked) => {
                f.write_str("more executors wait: ").and_then(|()| write_blocked(blocked, f))
            }
            Self::Silent { node, since } => {
                write!(
                    f,
                    "its node {node} has not answered since {:.0}, and may still be running it",
                    since.timestamp()
                )
            }
            Self::RunLimit { queue, most, .. } => {
                write!(f, "queue {queue} has its most of {most} running runs")
            }
            Self::Cluster { asked } => write!(f, "its cluster's `max` leaves no room for {asked}"),
            Self::Backoff { left } => write!(f, "it failed, and is retried in {left}"),
            Self::Line { most, is_backfill, runs } => {
                write!(
                    f,
                    "its {} lets {most} run at once, and has {}",
                    if *is_backfill { "backfill" } else { "schedule" },
                    listed(runs)
                )
            }
            Self::Lock { name, holders } if holders.is_empty() => {
                write!(f, "others came first for the lock {name}")
            }
            Self::Lock { name, holders } => write!(f, "the lock {name} is held by {}", listed(holders)),
            Self::Check { sought, until } => write!(f, "it waits for {sought}, until {}", until.plain()),
            Self::Approval { message, .. } if message.is_empty() => f.write_str("it waits for approval"),
            Self::Approval { message, .. } => write!(f, "it waits for approval: {message}"),
            Self::Runs { path, times, more } => {
                let (times, more) =
                    (times.iter().map(|time| time.plain()), (*more > 0).then(|| format!("and {more} more")));
                write!(f, "it waits for {path} to succeed for {}", listed(times.chain(more)))
            }
            Self::Child(run) => write!(f, "it runs as {run}"),
            Self::Gang => f.write_str("its gang is being stopped, and then goes again"),
            Self::Upstream { steps } => {
                let names: Vec<_> = steps.iter().take(NAMED).map(Name::as_str).collect();
                write!(f, "it comes after {}", names.join(", "))?;
                if steps.len() > NAMED { write!(f, " and {} more", steps.len() - NAMED) } else { Ok(()) }
            }
        }
    }
}
