//! One task in the keeper: starting it, taking its output, and saying how it ended.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use neap_logs::{Position, Writer};
use neap_model::{AttemptId, Ending, Start};
use neap_spec::{Cause, Memory, Period, Stream, Time};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Rlimit, Uid};
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::handover::Descriptor;
use crate::accounts;
use crate::environment::find_program;
use crate::protocol::{Spawn, Standby};
use crate::system::{self, Child};

/// The positions in `Task::descriptors`.
pub const PIPES: [usize; 2] = [0, 1];
pub const ALARM: usize = 2;

#[derive(Serialize, Deserialize)]
pub struct Task {
    /// Its place among the keeper's tasks, and in the ledger.
    pub slot: u32,
    pub start: Start,
    /// Times here are `system::uptime`s, which no change of the clock moves.
    pub started: u64,
    pub is_announced: bool,
    pub grace: Period,
    pub memory_limit: Option<Memory>,
    pub cgroup: Option<Cgroup>,
    /// Its stdout, its stderr and its cgroup's alarm, each until it closes.
    pub descriptors: [Option<Descriptor>; 3],
    /// The task's ends of its pipes, held while it is young, so that a short task wakes the keeper only by its exit.
    #[serde(skip)]
    pub write_ends: Option<[OwnedFd; 2]>,
    pub log: Writer,
    pub has_news: bool,
    /// How its first process ended, once it has.
    pub exit: Option<Exit>,
    /// Descendants that outlived the first process, and are now the keeper's children.
    pub strays: BTreeSet<u32>,
    /// When whatever is left of it is killed. Set once it has been asked to stop.
    pub kill_at: Option<u64>,
    /// When its processes are to be asked to end.
    pub ask_at: Option<u64>,
    /// It ended by itself, and what it left running was stopped.
    pub has_lost_strays: bool,
    /// Why the keeper ended it, if the keeper did.
    pub cause: Option<Cause>,
    /// Told to stop, even if too late to change its verdict.
    pub is_unwanted: bool,
    /// Whose marker its processes have: a standby's, if it was one.
    pub spawned_as: AttemptId,
    /// A standby's input, on which it is told to begin.
    #[serde(skip)]
    pub trigger: Option<OwnedFd>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Exit {
    pub at: Time,
    pub code: i32,
    pub signal: Option<i32>,
}

/// What every task is started with.
pub struct Setting<'a> {
    pub null: BorrowedFd<'a>,
    pub ledger: (BorrowedFd<'a>, u64),
    pub open_files: Rlimit,
    pub slot: u32,
    pub cgroup: Option<Cgroup>,
}

fn output_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    Ok((reader, writer))
}

impl Task {
    pub fn start(spawn: Spawn, setting: Setting) -> Result<Self, Ending> {
        let at = Time::now();
        let alarm = setting.cgroup.as_ref().and_then(Cgroup::alarm);
        let input =
            (spawn.standby == Some(Standby::Waits)).then(|| pipe_with(PipeFlags::CLOEXEC).ok()).flatten();
        let stdin = input.as_ref().map_or(setting.null, |(stdin, _)| stdin.as_fd());
        let (pid, [stdout, stderr], write_ends) =
            start_process(&spawn, &setting, stdin).map_err(|error| {
                setting.cgroup.iter().for_each(Cgroup::remove);
                failure_to_start(&spawn, &error)
            })?;
        Ok(Self {
            slot: setting.slot,
            start: Start { at, pid },
            started: system::uptime(),
            is_announced: false,
            grace: spawn.grace,
            memory_limit: spawn.memory_limit,
            cgroup: setting.cgroup,
            descriptors: [Some(stdout), Some(stderr), alarm].map(|descriptor| descriptor.map(Descriptor)),
            write_ends: Some(write_ends),
            log: Writer::new(spawn.log, spawn.rotation, Position::default()).hiding(&spawn.secrets),
            has_news: false,
            exit: None,
            strays: BTreeSet::new(),
            kill_at: None,
            ask_at: None,
            has_lost_strays: false,
            cause: None,
            is_unwanted: false,
            spawned_as: spawn.attempt,
            trigger: input.map(|(_, trigger)| trigger),
        })
    }

    /// Has a standby begin as an attempt. Returns whether it could.
    pub fn claim(&mut self, spawn: &Spawn) -> bool {
        let trigger = self.trigger.as_ref().filter(|_| self.exit.is_none() && self.kill_at.is_none());
        if trigger.is_none_or(|trigger| rustix::io::write(trigger, b"!").is_err()) {
            return false;
        }
        (self.start.at, self.started, self.is_announced) = (Time::now(), system::uptime(), false);
        (self.trigger, self.grace) = (None, spawn.grace);
        self.log = Writer::new(spawn.log.clone(), spawn.rotation, Position::default()).hiding(&spawn.secrets);
        true
    }

    /// The keeper's children that belong to it.
    pub fn roots(&self) -> impl Iterator<Item = u32> {
        self.exit.is_none().then_some(self.start.pid).into_iter().chain(self.strays.iter().copied())
    }

    /// Whether its limit has to be enforced by looking.
    pub fn is_watched(&self) -> bool {
        self.memory_limit.is_some()
            && self.cgroup.is_none()
            && self.exit.is_none()
            && self.cause != Some(Cause::Oom)
    }

    /// Has its processes asked to end at a time, and killed `grace` later, unless either is due sooner.
    pub fn wind_down(&mut self, at: u64, grace: Period) {
        if self.kill_at.is_none() || self.ask_at.is_some() {
            self.ask_at = Some(self.ask_at.map_or(at, |earlier| earlier.min(at)));
        }
        self.kill_at = self.kill_at.into_iter().chain([at + grace.0 * 1_000_000]).min();
    }

    pub fn run_out_of_memory(&mut self, now: u64) {
        (self.cause, self.kill_at) = (self.cause.or(Some(Cause::Oom)), Some(now));
    }

    /// Moves one read from a pipe into the log's buffer. Returns whether there may be more.
    pub fn read(&mut self, pipe: usize, buffer: &mut [u8]) -> bool {
        let Some(descriptor) = &self.descriptors[pipe] else { return false };
        match rustix::io::read(&descriptor.0, &mut *buffer) {
            Err(Errno::AGAIN) => false,
            Ok(0) | Err(_) => {
                self.descriptors[pipe] = None;
                false
            }
            Ok(_) if self.trigger.is_some() => true,
            Ok(length) => {
                self.log.append([Stream::Stdout, Stream::Stderr][pipe], Time::now(), &buffer[..length]);
                self.has_news = true;
                true
            }
        }
    }

    /// Takes what is left in its pipes, once its processes are gone.
    pub fn drain(&mut self, buffer: &mut [u8]) {
        for pipe in PIPES {
            // Bounded, since it may have passed the pipe to some other process, which writes on.
            _ = (0..32).all(|_| self.read(pipe, buffer));
        }
        self.log.finish(Time::now());
        if std::mem::take(&mut self.has_lost_strays) {
            self.log.append(
                Stream::Note,
                Time::now(),
                b"[neap: processes that the task left running were stopped]\n",
            );
        }
    }

    pub fn ending(&self, exit: Exit) -> Ending {
        let was_killed = || self.cgroup.as_ref().is_some_and(Cgroup::has_killed).then_some(Cause::Oom);
        let cause = self.cause.or_else(was_killed).or(exit.signal.map(|_| Cause::Signal));
        let message = match cause {
            Some(Cause::Oom) => {
                self.memory_limit.map(|limit| format!("it passed its memory limit of {}", limit.rounded()))
            }
            Some(Cause::Signal) => exit.signal.map(|signal| format!("it was ended by signal {signal}")),
            _ => None,
        };
        Ending { cause, message, ..Ending::exit(Some(self.start), exit.code, exit.at) }
    }
}

fn start_process(
    spawn: &Spawn,
    setting: &Setting,
    stdin: BorrowedFd,
) -> io::Result<(u32, [OwnedFd; 2], [OwnedFd; 2])> {
    let name = spawn.arguments.first().map_or("", String::as_str);
    let program = find_program(name, &spawn.environment, &spawn.directory).ok_or(Errno::NOENT)?;
    let arguments = spawn.arguments.iter().map(|argument| CString::new(argument.as_str()));
    let environment = spawn.environment.iter().map(|(name, value)| CString::new([name, "=", value].concat()));
    let ((stdout, stdout_end), (stderr, stderr_end)) = (output_pipe()?, output_pipe()?);
    let entrance = setting.cgroup.as_ref().map(Cgroup::entrance).transpose()?;
    let pid = system::spawn(&Child {
        program: &CString::new(program.into_os_string().into_vec())?,
        arguments: &arguments.collect::<Result<Vec<_>, _>>()?,
        environment: &environment.collect::<Result<Vec<_>, _>>()?,
        directory: &CString::new(spawn.directory.clone().into_os_string().into_vec())?,
        stdio: [stdin, stdout_end.as_fd(), stderr_end.as_fd()],
        cgroup: entrance.as_ref().map(AsFd::as_fd),
        ledger: setting.ledger,
        open_files: setting.open_files,
        umask: spawn.umask,
        account: (spawn.account.as_ref()).map(|account| {
            (Uid::from_raw(account.uid), Gid::from_raw(account.gid), accounts::groups(account))
        }),
    })?;
    Ok((pid, [stdout, stderr], [stdout_end, stderr_end]))
}

/// With the exit codes that a shell gives.
fn failure_to_start(spawn: &Spawn, error: &io::Error) -> Ending {
    let name = spawn.arguments.first().map_or("", String::as_str);
    let exists =
        || find_program(name, &spawn.environment, &spawn.directory).is_some_and(|program| program.exists());
    let (code, reason) = match error.kind() {
        _ if !spawn.directory.is_dir() => {
            (126, format!("the directory {} is gone", spawn.directory.display()))
        }
        io::ErrorKind::NotFound if exists() => {
            (127, "the interpreter on its `#!` line is missing, or it has Windows line endings".into())
        }
        io::ErrorKind::NotFound if name.contains(' ') => {
            (127, "no such program; give each argument on its own".into())
        }
        io::ErrorKind::NotFound => (127, "no such program".into()),
        io::ErrorKind::PermissionDenied => (126, "it is not executable".into()),
        _ => (126, error.to_string()),
    };
    let message = Some(format!("cannot start `{name}`: {reason}"));
    Ending { exit_code: Some(code), ..Ending::without_exit(Cause::Start, message, Time::now()) }
}
