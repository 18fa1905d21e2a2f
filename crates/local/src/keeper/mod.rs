//! The keeper: the parent of every task. It decides nothing, and must never lose an exit or start an attempt twice.
//!
//! It has three threads and one lock. One lets servers in; one reads the server's orders and spawns; the main thread
//! waits for output, exits and its one timer. The kernel hands orphans to the main thread, which spawns nothing,
//! so one system call tells whether a task left anything behind.

pub(crate) mod cgroup;
mod door;
mod handover;
mod ledger;
mod outbox;
pub(crate) mod processes;
mod supervisor;
mod task;

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use rustix::buffer::spare_capacity;
use rustix::event::epoll;

use self::supervisor::Supervisor;
use crate::Places;

/// The hidden command of the `neap` program that calls `run`, with the home as its argument.
pub const COMMAND: &str = "keeper";

/// Serves the listening socket that it is given as standard input. It exits once there is neither a
/// server nor a running task.
pub fn run(home: &Path) -> Result<()> {
    let listener = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let supervisor = Mutex::new(Supervisor::new(Places { home: home.into() }.keeper(), &poller)?);
    let (admitted, servers) = mpsc::channel();
    std::thread::scope(|threads| {
        threads.spawn(|| door::admit(&listener, |epoch| lock(&supervisor).admits(epoch), admitted));
        threads.spawn(|| take_orders(servers, &supervisor));
        let mut events = Vec::with_capacity(256);
        loop {
            // A stop signal or a debugger interrupts the wait, which then returns no events.
            _ = epoll::wait(&poller, spare_capacity(&mut events), None);
            let mut supervisor = lock(&supervisor);
            events.drain(..).for_each(|event| supervisor.handle(event.data.u64()));
            supervisor.flush();
        }
    })
}

/// Whether this process belongs to a task of that home, and so ends when that task does.
pub fn is_inside_task(home: &Path) -> bool {
    let ledger = Places { home: home.into() }.keeper().join(handover::LEDGER_FILE);
    let is_its = |marker: String| {
        ledger::Ledger::session(&ledger)
            .is_some_and(|session| marker.starts_with(&processes::marker(session, None)))
    };
    std::env::var(processes::MARKER).is_ok_and(is_its)
}

/// One server after another, so all that a deposed one had said is done before the next one's survey.
fn take_orders(servers: Receiver<door::Server>, supervisor: &Mutex<Supervisor>) {
    let mut next = servers.recv().ok();
    while let Some(server) = next {
        if let Some(server) = server
            && let Ok(writer) = server.try_clone()
        {
            lock(supervisor).attach(Some(writer));
            door::orders(&server).for_each(|order| lock(supervisor).obey(order));
        }
        // A keeper that finds itself alone and idle exits, so it must not do so between a leader and the next.
        next = servers.try_recv().ok().or_else(|| {
            lock(supervisor).attach(None);
            servers.recv().ok()
        });
    }
}

fn lock<'a, 'p>(supervisor: &'a Mutex<Supervisor<'p>>) -> MutexGuard<'a, Supervisor<'p>> {
    supervisor.lock().unwrap_or_else(|_| std::process::abort())
}
