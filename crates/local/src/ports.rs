//! Ports for services' instances.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// Below those that Linux gives to outgoing connections, one of which could take a port whose instance is down.
const RANGE: Range<u16> = 20_000..32_768;

pub struct Ports {
    /// Each with a socket whose name tells the servers of other homes that it is taken.
    taken: HashMap<u16, Option<UnixDatagram>>,
    last: u16,
}

fn claim(port: u16) -> Option<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("neap-port-{port}")).ok()?).ok()
}

/// On every address. With `reuses`, connections that have closed are not in the way.
pub fn is_port_free(port: u16, reuses: bool) -> bool {
    let bind = || {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        rustix::net::sockopt::set_socket_reuseaddr(&socket, reuses)?;
        rustix::net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port))
    };
    bind().is_ok()
}

impl Default for Ports {
    fn default() -> Self {
        Self {
            taken: HashMap::new(),
            last: RANGE.start + (getrandom::u32().unwrap_or(0) % RANGE.len() as u32) as u16,
        }
    }
}

impl Ports {
    /// In turn, so that a caller who still has an old address meets no other service there.
    pub fn take(&mut self) -> Option<u16> {
        let untaken = (self.last + 1..RANGE.end)
            .chain(RANGE.start..=self.last)
            .filter(|port| !self.taken.contains_key(port));
        let (port, claim) = untaken
            .filter_map(|port| Some((port, claim(port)?)))
            .find(|(port, _)| is_port_free(*port, false))?;
        self.taken.insert(port, Some(claim));
        self.last = port;
        Some(port)
    }

    pub fn keep(&mut self, port: u16) {
        self.taken.entry(port).or_insert_with(|| claim(port));
    }

    pub fn free(&mut self, port: u16) {
        self.taken.remove(&port);
    }
}
