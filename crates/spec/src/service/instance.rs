//! What an instance is told of itself and of its peers, in templates and in variables.

use super::Serving;
use crate::template::literal;
use crate::{Invalid, suggest};

#[derive(Clone, Default)]
pub struct Peer {
    pub index: u32,
    pub name: String,
    pub host: String,
    /// In the order of the service's.
    pub ports: Vec<u16>,
}

#[derive(Default)]
pub struct InstanceFacts {
    pub own: Peer,
    /// Of a stateful service: all of its instances, this one too.
    pub peers: Vec<Peer>,
    pub count: u32,
    /// The address to listen on.
    pub bind: &'static str,
    pub data: String,
    pub is_recovery: bool,
}

impl InstanceFacts {
    fn start(&self) -> &'static str {
        if self.is_recovery { "recovery" } else { "first" }
    }
}

fn suffix(port: &str) -> String {
    port.to_uppercase().replace('-', "_")
}

impl Serving {
    /// `None` if the expression is not about an instance.
    pub fn evaluate(&self, facts: &InstanceFacts, expression: &str) -> Option<Result<String, Invalid>> {
        let (name, format) = expression
            .split_once('|')
            .map_or((expression, None), |(name, format)| (name.trim(), Some(format.trim())));
        let (word, port) = name.split_once('.').map_or((name, None), |(word, port)| (word, Some(port)));
        let lacks =
            |what: &str, hint: &str| Err(Invalid::new(format!("this service has no {what}")).hint(hint));
        let position = || match port
            .map_or((!self.ports.is_empty()).then_some(0), |port| self.ports.get_index_of(port))
        {
            Some(position) => Ok(position),
            None => Err(Invalid::new("this service has no such port").hint(format!(
                "list it under `ports`, or {}",
                suggest(port.unwrap_or_default(), self.ports.keys().map(String::as_str))
            ))),
        };
        Some(match (word, port, format) {
            ("peers" | "start", ..) if self.stateful.is_none() => {
                lacks("lasting instances", "add `stateful: true`")
            }
            ("data", ..) if self.volume().is_none() => lacks("volume", "add `stateful: true`"),
            ("port", _, None) => position().map(|at| number(&facts.own, at)),
            ("peers", _, None) => position().map(|at| addresses(facts, at)),
            ("peers", None, Some(format)) => self.list_peers(facts, format),
            ("instance", None, None) => Ok(facts.own.name.clone()),
            ("host", None, None) => Ok(facts.own.host.clone()),
            ("bind", None, None) => Ok(facts.bind.into()),
            ("count", None, None) => Ok(facts.count.to_string()),
            ("data", None, None) => Ok(facts.data.clone()),
            ("start", None, None) => Ok(facts.start().into()),
            _ => return None,
        })
    }

    /// From `'FORMAT'`, which commas join, or `'FORMAT' | lines`.
    fn list_peers(&self, facts: &InstanceFacts, format: &str) -> Result<String, Invalid> {
        let by_lines = format.strip_suffix("lines").and_then(|format| format.trim_end().strip_suffix('|'));
        let refusal = || {
            Invalid::new("this is not a format of peers").hint("write `'{instance}={host}:{PORT}'` with a port's name for PORT, or `{index}`; `| lines` after it parts them by lines")
        };
        let format = literal(by_lines.unwrap_or(format).trim()).ok_or_else(refusal)?;
        let describe = |peer: &Peer| {
            let mut pieces = format.split('{');
            let start = pieces.next().unwrap_or_default().to_string();
            pieces.try_fold(start, |text, piece| {
                let (name, rest) = piece.split_once('}')?;
                let value = match name {
                    "index" => peer.index.to_string(),
                    "instance" => peer.name.clone(),
                    "host" => peer.host.clone(),
                    port => number(peer, self.ports.get_index_of(port)?),
                };
                Some(text + &value + rest)
            })
        };
        describe(&facts.own).ok_or_else(refusal)?;
        Ok(facts.peers.iter().filter_map(describe).collect::<Vec<_>>().join(if by_lines.is_some() {
            "\n"
        } else {
            ","
        }))
    }

    pub fn variables(&self, facts: &InstanceFacts) -> Vec<(String, String)> {
        let plain = [
            ("NEAP_INSTANCE", facts.own.name.clone()),
            ("NEAP_HOST", facts.own.host.clone()),
            ("NEAP_BIND", facts.bind.into()),
            ("NEAP_COUNT", facts.count.to_string()),
        ];
        let lasting = [
            self.stateful.as_ref().map(|_| ("NEAP_START", facts.start().into())),
            self.volume().map(|_| ("NEAP_DATA", facts.data.clone())),
        ];
        let mut variables: Vec<_> = plain
            .into_iter()
            .chain(lasting.into_iter().flatten())
            .map(|(name, value)| (name.into(), value))
            .collect();
        let named = self.ports.keys().enumerate().map(|(at, name)| (at, format!("_{}", suffix(name))));
        for (at, ending) in self.ports.first().map(|_| (0, String::new())).into_iter().chain(named) {
            variables.push((format!("PORT{ending}"), number(&facts.own, at)));
            variables.extend(
                self.stateful.as_ref().map(|_| (format!("NEAP_PEERS{ending}"), addresses(facts, at))),
            );
        }
        variables
    }
}

fn number(peer: &Peer, position: usize) -> String {
    peer.ports.get(position).map(u16::to_string).unwrap_or_default()
}

fn addresses(facts: &InstanceFacts, position: usize) -> String {
    facts
        .peers
        .iter()
        .map(|peer| format!("{}:{}", peer.host, number(peer, position)))
        .collect::<Vec<_>>()
        .join(",")
}
