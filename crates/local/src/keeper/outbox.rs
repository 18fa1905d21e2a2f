//! Messages on their way to the server. Sending never blocks, so a stalled server cannot stall the tasks.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::protocol::{self, FromKeeper};

pub struct Outbox<'p> {
    server: UnixStream,
    unsent: Vec<u8>,
    poller: &'p OwnedFd,
    /// The event that says that the server can take more.
    token: u64,
    is_waiting: bool,
}

impl<'p> Outbox<'p> {
    pub fn new(server: UnixStream, poller: &'p OwnedFd, token: u64) -> Self {
        Self { server, unsent: Vec::new(), poller, token, is_waiting: false }
    }

    pub fn is_backed_up(&self) -> bool {
        self.is_waiting
    }

    pub fn push(&mut self, message: &FromKeeper) {
        protocol::encode(message, &mut self.unsent);
    }

    pub fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match rustix::net::send(&self.server, &self.unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(Errno::AGAIN) => break,
                // The server is gone. The next one begins with a survey.
                Err(_) => self.unsent.clear(),
            }
        }
        if self.is_waiting == self.unsent.is_empty() {
            self.is_waiting = !self.is_waiting;
            _ = match self.is_waiting {
                true => {
                    epoll::add(self.poller, &self.server, EventData::new_u64(self.token), EventFlags::OUT)
                }
                false => epoll::delete(self.poller, &self.server),
            };
        }
    }
}
