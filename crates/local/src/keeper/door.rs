//! Lets in the server with the highest epoch, and hangs up on the one before, which may be paused and never leave.

use std::io::{BufRead, BufReader};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::protocol::ToKeeper;

/// For a caller to say who it is. One that was merely slow calls again.
const PATIENCE: Duration = Duration::from_secs(1);

/// `None` stands for a caller that was turned away, so that a keeper with no other does not wait for ever.
pub type Server = Option<Arc<UnixStream>>;

pub fn admit(listener: &UnixListener, admits: impl Fn(u64) -> bool, admitted: Sender<Server>) {
    let mut latest = Weak::<UnixStream>::new();
    for caller in listener.incoming().flatten() {
        if epoch_of(&caller).is_some_and(&admits) {
            let server = Arc::new(caller);
            let before = std::mem::replace(&mut latest, Arc::downgrade(&server));
            _ = admitted.send(Some(server));
            before.upgrade().inspect(|before| _ = before.shutdown(Shutdown::Both));
        } else if latest.strong_count() == 0 {
            _ = admitted.send(None);
        }
    }
}

fn epoch_of(caller: &UnixStream) -> Option<u64> {
    caller.set_read_timeout(Some(PATIENCE)).ok()?;
    let ToKeeper::Lead(epoch) = orders(caller).next()? else { return None };
    caller.set_read_timeout(None).ok().map(|()| epoch)
}

/// A line that a killed server left unfinished does not parse.
pub fn orders(server: &UnixStream) -> impl Iterator<Item = ToKeeper> {
    BufReader::new(server).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
