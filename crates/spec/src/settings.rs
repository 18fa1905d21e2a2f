//! The server's settings file.

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::read::{self, Field, Read};
use crate::{Cpu, Invalid, ManifestFile, Memory, NodeTraits, QueueRule};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub listen: Option<SocketAddr>,
    /// Lets `listen` be beyond loopback, although tokens then cross the network in the clear.
    pub allow_plaintext: bool,
    /// PEM files: the certificate with its chain, and its key.
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// Where tasks that run as other accounts work, since they cannot enter the home.
    pub tenant_directory: Option<PathBuf>,
    /// The first that matches wins.
    pub queue_rules: Vec<QueueRule>,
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
            tls_cert: self.tls_cert.or(others.tls_cert),
            tls_key: self.tls_key.or(others.tls_key),
            tenant_directory: self.tenant_directory.or(others.tenant_directory),
            queue_rules: [self.queue_rules, others.queue_rules].concat(),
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
            tls_cert: fields.optional("tls_cert"),
            tls_key: fields.optional("tls_key"),
            tenant_directory: fields.optional("tenant_directory"),
            queue_rules: fields.or_default("queue_rules"),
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

/// A server in the background has no working directory to speak of.
impl Read for PathBuf {
    fn read(field: &Field) -> Option<Self> {
        let path = Some(Self::from(String::read(field)?)).filter(|path| path.is_absolute());
        path.or_else(|| field.refuse(Invalid::new("expected an absolute path").hint("start it with `/`")))
    }
}

impl Read for SocketAddr {
    fn read(field: &Field) -> Option<Self> {
        let refusal = |_| Invalid::new("expected an address and a port").hint("write it as `127.0.0.1:7070`");
        field.accept(field.text()?.parse().map_err(refusal))
    }
}
