//! A simulated cluster around the scheduler: tasks end when their time is up, and evicted ones ask again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use neap_sched::{Decision, HoldId, Job, Outcome, Request, Role, Scheduler};
use neap_spec::{Cpu, Memory, Name, Period, Resources, RunId, Time};
use rustc_hash::FxHashMap;

pub fn name(text: impl ToString) -> Name {
    text.to_string().parse().expect("the benchmark's names are valid")
}

pub fn size(millicores: u64, gib: u64, gpus: u64) -> Resources {
    Resources {
        cpu: Cpu(millicores),
        memory: Memory::mib(gib << 10),
        named: (gpus > 0).then(|| (name("gpu"), gpus)).into_iter().collect(),
    }
}

/// A job of one step, or one gang.
pub struct Work {
    pub job: Job,
    pub request: Request,
    /// Each of its tasks takes up to this long, and at least half of it.
    pub takes: Period,
}

struct Open {
    request: Request,
    takes: Period,
    unfinished: u32,
    running: u32,
}

pub struct Started {
    pub run: RunId,
    pub since: Time,
    pub millicores: u64,
    ends_at: Time,
    is_evicted: bool,
}

pub enum Happened<'a> {
    Started(&'a Started),
    Finished(&'a Started),
    Evicted,
}

#[derive(Default)]
pub struct Cluster {
    pub scheduler: Scheduler,
    pub now: Time,
    pub waiting: u64,
    open: FxHashMap<RunId, Open>,
    running: FxHashMap<HoldId, Started>,
    ends: BinaryHeap<Reverse<(Time, HoldId)>>,
}

impl Work {
    pub fn tasks(&self) -> u32 {
        self.request.parts.iter().map(|part| part.count).sum()
    }
}

/// The same for every scheduler that is compared. A gang's members end together.
pub fn duration(takes: Period, run: RunId, task: u32) -> Period {
    Period(takes.0 / 2 + fastrand::Rng::with_seed(run.0 << 20 | u64::from(task)).u64(..=takes.0 / 2))
}

impl Cluster {
    pub fn submit(&mut self, work: Work) {
        let (run, unfinished) = (work.request.ticket.run, work.tasks());
        self.waiting += u64::from(unfinished);
        self.scheduler.open(run, &work.job);
        self.scheduler.ask(work.request.clone());
        self.open.insert(run, Open { request: work.request, takes: work.takes, unfinished, running: 0 });
    }

    pub fn next_event(&self) -> Option<Time> {
        self.ends.peek().map(|Reverse((at, _))| *at).into_iter().chain(self.scheduler.next_timer()).min()
    }

    /// Ends the tasks that are due by a time, and schedules once.
    pub fn advance(&mut self, to: Time, mut observe: impl FnMut(Happened)) {
        self.now = self.now.max(to);
        while let Some(&Reverse((at, hold))) = self.ends.peek().filter(|Reverse((at, _))| *at <= self.now) {
            self.ends.pop();
            if self.running.get(&hold).is_some_and(|task| task.ends_at == at) {
                self.end(hold, &mut observe);
            }
        }
        for decision in self.scheduler.schedule(self.now, usize::MAX) {
            match decision {
                Decision::Start { ticket, step, hold, .. } => {
                    let open = self.open.get_mut(&ticket.run).expect("it was submitted");
                    let task = if ticket.role == Role::Gang { 0 } else { open.unfinished - open.running };
                    let (ends_at, millicores) = (
                        self.now + duration(open.takes, ticket.run, task),
                        open.request.parts[step].resources.cpu.0,
                    );
                    (open.running, self.waiting) = (open.running + 1, self.waiting - 1);
                    let started =
                        Started { run: ticket.run, since: self.now, millicores, ends_at, is_evicted: false };
                    observe(Happened::Started(&started));
                    self.running.insert(hold, started);
                    self.ends.push(Reverse((ends_at, hold)));
                }
                Decision::Evict { hold, .. } => {
                    let task = self.running.get_mut(&hold).expect("it is running");
                    (task.ends_at, task.is_evicted) = (self.now + Period::seconds(1), true);
                    self.ends.push(Reverse((task.ends_at, hold)));
                    observe(Happened::Evicted);
                }
            }
        }
    }

    fn end(&mut self, hold: HoldId, observe: &mut impl FnMut(Happened)) {
        let Some(task) = self.running.remove(&hold) else { return };
        self.scheduler.release(hold, Outcome::Succeeded, self.now);
        let open = self.open.get_mut(&task.run).expect("it was submitted");
        open.running -= 1;
        if !task.is_evicted {
            open.unfinished -= 1;
            observe(Happened::Finished(&task));
        } else if open.request.ticket.role != Role::Gang || open.running == 0 {
            // As in the core, what was evicted is no longer taken at its word.
            let mut again = Request { estimate: None, ..open.request.clone() };
            if again.ticket.role != Role::Gang {
                again.parts[0].count = 1;
            }
            self.waiting += again.parts.iter().map(|part| u64::from(part.count)).sum::<u64>();
            self.scheduler.ask(again);
        }
        if open.unfinished == 0 {
            self.open.remove(&task.run);
            self.scheduler.close(task.run);
        }
    }
}
