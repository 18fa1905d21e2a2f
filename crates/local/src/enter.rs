//! A command inside an instance: with its account, directory, environment and memory limit.
//!
//! Its parent is Neap's own program, which ends all of its descendants once it, the instance or the caller is gone.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use neap_api::{ExecSession, Frame, TerminalSize};
use rustix::event::{PollFd, PollFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, pidfd_open};
use rustix::pty::OpenptFlags;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::keeper::cgroup::Cgroup;
use crate::keeper::processes::{self, Processes};
use crate::protocol::Spawn;
use crate::system;

/// The hidden command of the `neap` program that calls `run`.
pub const COMMAND: &str = "enter";

#[derive(Serialize, Deserialize)]
struct Order {
    spawn: Spawn,
    /// The instance's first process.
    pid: u32,
    has_terminal: bool,
}

fn resize(terminal: &OwnedFd, TerminalSize { rows, columns }: TerminalSize) {
    _ = rustix::termios::tcsetwinsize(
        terminal,
        rustix::termios::Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    );
}

/// Its two ends.
fn open_terminal(size: TerminalSize) -> std::io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let outer = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&outer)?;
    resize(&outer, size);
    Ok((outer.try_clone()?, rustix::pty::ioctl_tiocgptpeer(outer, flags)?))
}

/// The server's side. `spawn` is the instance's own, with the command in it.
pub(crate) async fn exec(
    mut spawn: Spawn,
    pid: u32,
    ExecSession { terminal, input, output, .. }: ExecSession,
) -> Result<u8> {
    let ((orders, lifeline), terminal) =
        (pipe_with(PipeFlags::CLOEXEC)?, terminal.map(open_terminal).transpose()?);
    let mut command = system::own_program_detached();
    system::hand_down(command.arg(COMMAND), orders);
    let end =
        || terminal.as_ref().map_or(Ok(Stdio::piped()), |(_, inner)| inner.try_clone().map(Stdio::from));
    command.stdin(end()?).stdout(end()?).stderr(end()?);
    let (mut child, terminal) =
        (tokio::process::Command::from(command).spawn()?, terminal.map(|(outer, _)| outer));
    spawn.environment.extend(terminal.as_ref().map(|_| ("TERM".into(), "xterm".into())));
    let (mut lifeline, mut order) = (tokio::net::unix::pipe::Sender::from_owned_fd(lifeline)?, Vec::new());
    crate::protocol::encode(&Order { spawn, pid, has_terminal: terminal.is_some() }, &mut order);
    lifeline.write_all(&order).await?;
    match (terminal, child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take())) {
        (Some(terminal), _) => {
            let end = || terminal.try_clone().map(|end| tokio::fs::File::from_std(end.into()));
            input
                .feed(
                    end()?,
                    |size| {
                        resize(&terminal, size);
                        async {}
                    },
                    Frame::send_all(end()?, Frame::Output, &output),
                )
                .await;
        }
        (None, pipes) => {
            let ((stdin, stdout), stderr) = pipes.context("it has no pipes")?;
            let both = async {
                tokio::join!(
                    Frame::send_all(stdout, Frame::Output, &output),
                    Frame::send_all(stderr, Frame::Errors, &output)
                )
            };
            input.feed(stdin, |_| async {}, both).await;
        }
    }
    Ok(child.wait().await?.code().unwrap_or(1) as u8)
}

/// Returns the command's exit code.
pub fn run() -> Result<u8> {
    let (mut lifeline, mut line) =
        (BufReader::new(File::open(format!("/proc/self/fd/{}", system::HANDED_DOWN))?), String::new());
    lifeline.read_line(&mut line)?;
    let Order { spawn, pid, has_terminal } =
        serde_json::from_str(&line).context("this command is for Neap's own server")?;
    let watch =
        |pid: u32| pidfd_open(Pid::from_raw(pid as i32).ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty());
    let (instance, cgroup) = (
        watch(pid).context("the instance has ended")?,
        spawn.memory_limit.and_then(|_| Cgroup::of_task(pid)),
    );
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (program, arguments) = spawn.arguments.split_first().context("the command is empty")?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(&spawn.environment);
    system::confine(&mut command, &spawn, cgroup.as_ref().map(Cgroup::entrance).transpose()?, has_terminal)?;
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            eprintln!("cannot start `{program}`: {error}");
            return Ok(127);
        }
    };
    let own = watch(child.id())?;
    let mut ends = [
        PollFd::new(&own, PollFlags::IN),
        PollFd::new(&instance, PollFlags::IN),
        PollFd::new(lifeline.get_ref(), PollFlags::IN),
    ];
    while rustix::event::poll(&mut ends, None) == Err(rustix::io::Errno::INTR) {}
    _ = child.kill();
    let status = child.wait()?;
    while rustix::process::wait(WaitOptions::NOHANG).is_ok() {
        let all = Processes::read();
        all.family(all.children(std::process::id()).to_vec())
            .into_iter()
            .for_each(|pid| processes::signal(pid, Signal::KILL));
    }
    // The keeper cannot remove it while this command is in it.
    cgroup.iter().filter(|_| !ends[1].revents().is_empty()).for_each(Cgroup::remove);
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
