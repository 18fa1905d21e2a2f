//! The server's settings file.

use std::net::SocketAddr;

use crate::read::{self, Field, Read};
use crate::{Cpu, Invalid, ManifestFile, Memory, NodeTraits};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub listen: Option<SocketAddr>,
    /// Lets `listen` be beyond loopback, although tokens then cross the network in the clear.
    pub allow_plaintext: bool,
    pub cpu: Option<Cpu>,
    pub memory: Option<Memory>,
    /// Of this machine.
    pub node: NodeTraits,
    /// The size at which an attempt's log moves on to a new file.
    pub log_file_size: Option<Memory>,
    /// How many files an attempt's log keeps: its first, and its latest.
    pub log_files: Option<u32>,
    /// Not in the file: a command started the server because it needed one.
    pub is_automatic: bool,
}

impl Settings {
    pub fn parse(bytes: &[u8]) -> ManifestFile<Self> {
        ManifestFile::read(bytes, read::document)
    }

    /// These, and `others` where these say nothing.
    pub fn or(self, others: Self) -> Self {
        Self {
            listen: self.listen.or(others.listen),
            allow_plaintext: self.allow_plaintext || others.allow_plaintext,
            cpu: self.cpu.or(others.cpu),
            memory: self.memory.or(others.memory),
            node: if self.node == NodeTraits::default() { others.node } else { self.node },
            log_file_size: self.log_file_size.or(others.log_file_size),
            is_automatic: self.is_automatic,
            log_files: self.log_files.or(others.log_files),
        }
    }
}

impl Read for Settings {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let settings = Self {
            listen: fields.optional("listen"),
            allow_plaintext: fields.or_default("allow_plaintext"),
            cpu: fields.optional("cpu"),
            memory: fields.optional("memory"),
            node: NodeTraits::read_from(&mut fields),
            log_file_size: fields.optional("log_file_size"),
            is_automatic: false,
            log_files: fields.number("log_files", 2..=1_000_000),
        };
        fields.finish(&["database", "kubernetes"]);
        Some(settings)
    }
}

impl Read for SocketAddr {
    fn read(field: &Field) -> Option<Self> {
        let refusal = |_| Invalid::new("expected an address and a port").hint("write it as `127.0.0.1:7070`");
        field.accept(field.text()?.parse().map_err(refusal))
    }
}
