//! What the keeper does on each order, each event and each tick of its timer.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::Result;
use neap_logs::Position;
use neap_model::AttemptId;
use neap_spec::{Cause, Period, Time};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Resource, Rlimit, Signal, WaitOptions};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::cgroup::Cgroup;
use super::handover::{LEDGER_FILE, Memory};
use super::ledger::Ledger;
use super::outbox::Outbox;
use super::processes::{self, Processes};
use super::task::{ALARM, Exit, PIPES, Setting, Task};
use crate::protocol::{self, FromKeeper, Spawn, Standby, Status, ToKeeper};
use crate::system::{self, uptime};

const MILLISECOND: u64 = 1_000_000;
/// A start or new output is reported this late, so that a short task costs the server one commit.
const NEWS_DELAY: u64 = 10 * MILLISECOND;
/// Between looks at memory where there are no cgroups, between kills, and between tries at a full disk.
const AGAIN: u64 = 100 * MILLISECOND;

/// What a task leaves behind gets this long to end by itself: it may be a filter that its output goes through.
const LINGER: u64 = 1000 * MILLISECOND;

/// Any other event is a task's slot times four, plus the position of its descriptor.
const CHILD_ENDED: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;
const SERVER_READY: u64 = u64::MAX - 2;

pub struct Supervisor<'p> {
    memory: Memory,
    directory: PathBuf,
    ledger: Ledger,
    /// Looked for at the first task that has a limit.
    cgroups: LazyCell<Option<Cgroup>>,
    slots: Vec<Option<AttemptId>>,
    /// The first process of each running task.
    leaders: HashMap<u32, AttemptId>,
    /// Tasks whose first process has ended, in that order.
    closing: Vec<AttemptId>,
    outbox: Option<Outbox<'p>>,
    has_had_server: bool,
    poller: &'p OwnedFd,
    signals: OwnedFd,
    timer: OwnedFd,
    timer_at: Option<u64>,
    memory_checked_at: u64,
    null: File,
    most_open_files: Option<u64>,
    buffer: Vec<u8>,
}

impl<'p> Supervisor<'p> {
    pub fn new(directory: PathBuf, poller: &'p OwnedFd) -> Result<Self> {
        let signals = system::child_signals()?;
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let memory = Memory::recall(&directory)?;
        let most_open_files = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit { current: most_open_files, maximum: most_open_files },
        )?;
        let timer = rustix::time::timerfd_create(
            TimerfdClockId::Boottime,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        epoll::add(poller, &signals, EventData::new_u64(CHILD_ENDED), EventFlags::IN)?;
        epoll::add(poller, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;

        let mut supervisor = Self {
            ledger: Ledger::open(&directory.join(LEDGER_FILE), memory.session, &memory.boot)?,
            memory,
            directory,
            cgroups: LazyCell::new(Cgroup::parent),
            slots: Vec::new(),
            leaders: HashMap::new(),
            closing: Vec::new(),
            outbox: None,
            has_had_server: false,
            poller,
            signals,
            timer,
            timer_at: None,
            memory_checked_at: 0,
            null: File::open("/dev/null")?,
            most_open_files,
            buffer: vec![0; 64 << 10],
        };
        std::mem::take(&mut supervisor.memory.running)
            .into_iter()
            .for_each(|(id, task)| supervisor.track(id, task));
        supervisor.reap();
        Ok(supervisor)
    }

    /// Whether a server of this epoch is to be obeyed from now on.
    pub fn admits(&mut self, epoch: u64) -> bool {
        let is_latest = epoch == 0 || epoch >= self.memory.epoch;
        if is_latest {
            self.memory.epoch = epoch;
        }
        is_latest
    }

    /// A server has come, or gone.
    pub fn attach(&mut self, server: Option<UnixStream>) {
        self.outbox = server.map(|server| Outbox::new(server, self.poller, SERVER_READY));
        self.has_had_server = true;
        let standbys =
            self.memory.running.iter().filter(|(_, task)| task.trigger.is_some()).map(|(id, _)| *id);
        standbys.collect::<Vec<_>>().into_iter().for_each(|id| self.stop(id, Period(0)));
        self.send(&FromKeeper::Hello { protocol: protocol::VERSION, build: protocol::build() });
        self.flush();
    }

    pub fn obey(&mut self, order: ToKeeper) {
        match order {
            ToKeeper::Lead(_) => {}
            ToKeeper::Start(spawn) => self.start(*spawn),
            ToKeeper::Stop(id, grace) => self.stop(id, grace),
            ToKeeper::Release(id) => drop(self.memory.ended.remove(&id)),
            ToKeeper::Survey => {
                let running = self.memory.running.iter().map(|(id, task)| (*id, Status::Running(task.start)));
                let tasks = running.chain(self.memory.ended.clone()).collect();
                self.send(&FromKeeper::Survey { session: self.memory.session, tasks });
            }
            ToKeeper::Upgrade(program) => {
                if let Err(error) = self.memory.upgrade(&program) {
                    eprintln!("cannot upgrade the keeper to {}: {error}", program.display());
                }
                self.send(&FromKeeper::Hello { protocol: protocol::VERSION, build: protocol::build() });
            }
        }
        self.flush();
    }

    fn stop(&mut self, id: AttemptId, grace: Period) {
        if let Some(task) = self.memory.running.get_mut(&id) {
            task.is_unwanted = true;
            task.cause = task.cause.or(task.exit.is_none().then_some(Cause::Cancelled));
            task.wind_down(uptime(), grace);
            self.wake_at(uptime());
        }
    }

    fn start(&mut self, mut spawn: Spawn) {
        let (id, session) = (spawn.attempt, self.memory.session);
        if self.memory.running.contains_key(&id) || self.memory.ended.contains_key(&id) {
            return;
        }
        if let Some(Standby::Claims(standby)) = spawn.standby
            && self.memory.running.get_mut(&standby).is_some_and(|task| task.claim(&spawn))
            && let Some(task) = self.memory.running.remove(&standby)
        {
            return self.track(id, task);
        }
        spawn.environment.insert(processes::MARKER.into(), processes::marker(session, Some(id)));
        let slot = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len()) as u32;
        let setting = Setting {
            null: self.null.as_fd(),
            ledger: self.ledger.entry(slot),
            open_files: Rlimit { current: self.memory.open_files, maximum: self.most_open_files },
            slot,
            cgroup: spawn
                .memory_limit
                .and_then(|limit| self.cgroups.as_ref()?.create(session, id, limit).ok()),
        };
        match Task::start(spawn, setting) {
            Ok(task) => self.track(id, task),
            Err(ending) => self.hold(id, Status::Ended { ending, log_end: Position::default() }),
        }
    }

    fn track(&mut self, id: AttemptId, task: Task) {
        self.slots.resize(self.slots.len().max(task.slot as usize + 1), None);
        self.slots[task.slot as usize] = Some(id);
        match task.exit {
            None => drop(self.leaders.insert(task.start.pid, id)),
            Some(_) => self.closing.push(id),
        }
        listen(self.poller, &task, [PIPES[0], PIPES[1], ALARM]);
        self.wake_at(task.started + NEWS_DELAY);
        self.memory.running.insert(id, task);
    }

    pub fn handle(&mut self, event: u64) {
        match event {
            CHILD_ENDED => {
                _ = rustix::io::read(&self.signals, &mut *self.buffer);
                self.reap();
            }
            TIMER => {
                _ = rustix::io::read(&self.timer, &mut *self.buffer);
                self.timer_at = None;
                self.tick();
            }
            SERVER_READY => {}
            _ => self.handle_descriptor(event as usize / 4, event as usize % 4),
        }
    }

    fn handle_descriptor(&mut self, slot: usize, position: usize) {
        let Some(task) = self.slots[slot].and_then(|id| self.memory.running.get_mut(&id)) else { return };
        if position == ALARM {
            let has_rung = task.descriptors[ALARM]
                .as_ref()
                .is_some_and(|alarm| rustix::io::read(&alarm.0, &mut [0; 8]).is_ok());
            if has_rung && task.cgroup.as_ref().is_some_and(Cgroup::has_reached_limit) {
                task.run_out_of_memory(uptime());
                self.wake_at(uptime());
            }
        } else if task.read(position, &mut self.buffer) {
            if task.log.flush().is_err() {
                // The task blocks on its pipes until there is room, as it would on a slow disk.
                let pipes = PIPES.iter().filter_map(|pipe| task.descriptors[*pipe].as_ref());
                pipes.for_each(|pipe| _ = epoll::delete(self.poller, &pipe.0));
            }
            self.wake_at(uptime() + NEWS_DELAY);
        }
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_nonzero().get() as u32;
            if let Some(id) = self.leaders.remove(&pid)
                && let Some(task) = self.memory.running.get_mut(&id)
            {
                let signal = status.terminating_signal();
                let code = status.exit_status().or(signal.map(|signal| 128 + signal)).unwrap_or(1);
                task.exit = Some(Exit { at: Time::now(), code, signal });
                self.closing.push(id);
            }
        }
        if !self.closing.is_empty() {
            self.find_strays();
            self.close_tasks();
        }
    }

    /// Gives each child that the keeper did not start to the task that it came from.
    fn find_strays(&mut self) {
        let mut known = HashMap::new();
        for (id, task) in self.memory.running.iter_mut().filter(|(_, task)| !task.strays.is_empty()) {
            known.extend(std::mem::take(&mut task.strays).into_iter().map(|pid| (pid, *id)));
        }
        if !system::thread_has_children() {
            return;
        }
        let all = Processes::read();
        let strays = all.children(std::process::id()).iter().filter(|pid| !self.leaders.contains_key(pid));
        for pid in strays.copied().collect::<Vec<_>>() {
            let by_origin = || {
                let marker = processes::marker_of(pid);
                let is_origin = |(_, task): &(&AttemptId, &Task)| {
                    all.session(pid) == Some(task.start.pid)
                        || marker == Some(processes::marker(self.memory.session, Some(task.spawned_as)))
                };
                self.memory.running.iter().find(is_origin).map(|(id, _)| *id)
            };
            // A task's orphans reach the keeper only as it ends, so one with no trace is the latest's.
            let owner = known.get(&pid).copied().or_else(by_origin).or(self.closing.last().copied());
            if let Some(task) = owner.and_then(|id| self.memory.running.get_mut(&id)) {
                task.strays.insert(pid);
                if task.exit.is_some() && task.kill_at.is_none() {
                    task.wind_down(uptime() + LINGER, task.grace);
                    self.wake_at(uptime() + LINGER);
                }
            }
        }
    }

    /// Reports the tasks that have no process left and no output unwritten.
    fn close_tasks(&mut self) {
        for id in std::mem::take(&mut self.closing) {
            let Some(task) = self.memory.running.get_mut(&id) else { continue };
            let Some(exit) = task.exit else { continue };
            if task.strays.is_empty() {
                task.drain(&mut self.buffer);
            }
            if !task.strays.is_empty() || (task.log.flush().is_err() && !task.is_unwanted) {
                self.closing.push(id);
                self.wake_at(uptime() + AGAIN);
                continue;
            }
            let status = Status::Ended { ending: task.ending(exit), log_end: task.log.end() };
            task.cgroup.iter().for_each(Cgroup::remove);
            self.slots[task.slot as usize] = None;
            self.memory.running.remove(&id);
            self.hold(id, status);
        }
    }

    fn tick(&mut self) {
        let now = uptime();
        let all: LazyCell<Processes> = LazyCell::new(Processes::read);
        let checks_memory = now >= self.memory_checked_at + AGAIN;
        if checks_memory {
            self.memory_checked_at = now;
        }
        let mut due = BTreeSet::new();
        for (id, task) in &mut self.memory.running {
            task.write_ends = None;
            if task.is_watched() {
                due.insert(self.memory_checked_at + AGAIN);
                if checks_memory
                    && task
                        .memory_limit
                        .is_some_and(|limit| all.hold_more_than(&all.family(task.roots()), limit.0))
                {
                    task.run_out_of_memory(now);
                }
            }
            due.extend(signal_if_due(task, &all, now));
            if task.log.has_unwritten() {
                match task.log.flush() {
                    Ok(()) => listen(self.poller, task, PIPES),
                    Err(_) => drop(due.insert(now + AGAIN)),
                }
                task.has_news = true;
            }
            due.extend(tell_news(*id, task, self.outbox.as_mut(), now));
        }
        due.first().inspect(|at| self.wake_at(**at));
        self.reap();
    }

    /// Follows every order and every batch of events.
    pub fn flush(&mut self) {
        match &mut self.outbox {
            Some(outbox) => outbox.flush(),
            None if self.has_had_server && self.memory.running.is_empty() => {
                match self.memory.park(&self.directory) {
                    // A deleted home has no more use for its exits.
                    Err(error) if error.kind() != ErrorKind::NotFound => {}
                    _ => std::process::exit(0),
                }
            }
            None => {}
        }
    }

    fn hold(&mut self, id: AttemptId, status: Status) {
        self.send(&FromKeeper::Status(id, status.clone()));
        self.memory.ended.insert(id, status);
    }

    fn send(&mut self, message: &FromKeeper) {
        self.outbox.iter_mut().for_each(|outbox| outbox.push(message));
    }

    fn wake_at(&mut self, at: u64) {
        if self.timer_at.is_none_or(|set| at < set) {
            let it_value = Timespec { tv_sec: (at / 1_000_000_000) as _, tv_nsec: (at % 1_000_000_000) as _ };
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once);
            self.timer_at = Some(at);
        }
    }
}

fn listen<const N: usize>(poller: &OwnedFd, task: &Task, positions: [usize; N]) {
    for position in positions {
        let event = EventData::new_u64(u64::from(task.slot) * 4 + position as u64);
        task.descriptors[position]
            .iter()
            .for_each(|descriptor| _ = epoll::add(poller, &descriptor.0, event, EventFlags::IN));
    }
}

/// Returns when to look again.
fn signal_if_due(task: &mut Task, all: &LazyCell<Processes>, now: u64) -> Option<u64> {
    let kill_at = task.kill_at?;
    let signals = match task.ask_at.take_if(|at| *at <= now) {
        _ if now >= kill_at => &[Signal::KILL][..],
        // A stopped process must run to hear it.
        Some(_) => &[Signal::TERM, Signal::CONT],
        None => return Some(task.ask_at.map_or(kill_at, |at| at.min(kill_at))),
    };
    task.has_lost_strays |= task.cause.is_none() && !task.strays.is_empty();
    for pid in all.family(task.roots()) {
        signals.iter().for_each(|signal| processes::signal(pid, *signal));
    }
    Some(if now >= kill_at { now + AGAIN } else { kill_at })
}

/// Returns when to try again.
fn tell_news(id: AttemptId, task: &mut Task, outbox: Option<&mut Outbox>, now: u64) -> Option<u64> {
    let outbox = outbox.filter(|_| task.has_news || !task.is_announced)?;
    if outbox.is_backed_up() || now < task.started + NEWS_DELAY {
        return Some(now + NEWS_DELAY);
    }
    if !std::mem::replace(&mut task.is_announced, true) {
        outbox.push(&FromKeeper::Status(id, Status::Running(task.start)));
    }
    if std::mem::take(&mut task.has_news) {
        outbox.push(&FromKeeper::Wrote(id));
    }
    None
}
