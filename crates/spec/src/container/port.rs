//! A port of a task's container, written as Docker does: `[[ADDRESS:]OUTSIDE:]INSIDE[/udp]`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::problem::quoted;
use crate::read::Fields;
use crate::{Invalid, limits, written_as_text};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Port {
    /// Loopback, unless it is stated.
    pub address: Option<IpAddr>,
    /// The machine's. Any free one, unless it is stated.
    pub outside: Option<u16>,
    pub inside: u16,
    pub is_udp: bool,
}

written_as_text!(Port, "8080:80");

impl Port {
    pub fn inside_with_protocol(&self) -> String {
        format!("{}/{}", self.inside, if self.is_udp { "udp" } else { "tcp" })
    }

    fn parse(text: &str) -> Option<Self> {
        let number = |text: &str| text.parse().ok().filter(|number| *number > 0);
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let is_udp = ["tcp", "udp"].contains(&protocol).then_some(protocol == "udp")?;
        let Some((outside, inside)) = ports.rsplit_once(':') else {
            return Some(Self { address: None, outside: None, inside: number(ports)?, is_udp });
        };
        let (address, outside) = match outside.parse::<SocketAddr>() {
            Ok(socket) if socket.port() > 0 => (Some(socket.ip()), socket.port()),
            _ => (None, number(outside)?),
        };
        Some(Self { address, outside: Some(outside), inside: number(inside)?, is_udp })
    }
}

impl FromStr for Port {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(&text.trim().to_lowercase()).ok_or_else(|| {
            Invalid::new(format!("{} is not a port", quoted(text)))
                .hint("write it as `80`, `8080:80` or `0.0.0.0:8080:80`, with `/udp` after it if need be")
        })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.address, self.outside) {
            (Some(address), Some(outside)) => write!(f, "{}:", SocketAddr::new(address, outside))?,
            (_, Some(outside)) => write!(f, "{outside}:")?,
            _ => {}
        }
        write!(f, "{}{}", self.inside, if self.is_udp { "/udp" } else { "" })
    }
}

pub(crate) fn read_ports(fields: &mut Fields) -> Vec<Port> {
    let ports: Vec<Port> = fields.or_default("ports");
    if ports.len() > limits::POD_PARTS {
        let invalid = Invalid::new(format!("a task may have {} ports", limits::POD_PARTS));
        fields.field.note(|| invalid.hint("use fewer").at(["ports"]));
    }
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_comes_back_from_its_text() {
        for text in ["80", "8080:80", "53/udp", "0.0.0.0:8080:80", "[::1]:53:53/udp"] {
            assert_eq!(text.parse::<Port>().unwrap().to_string(), text);
        }
        for text in ["", "0", "65536", "http", "80/sctp", "host:1:2", "1-2:3"] {
            assert!(text.parse::<Port>().is_err(), "{text}");
        }
    }
}
