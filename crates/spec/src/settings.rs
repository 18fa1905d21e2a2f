//! The server's settings file.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use crate::container::read_kubernetes;
use crate::read::{self, Field, Read};
use crate::{Containers, Cpu, Invalid, Kubernetes, ManifestFile, Memory, NodeTraits, Period, QueueRule};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub listen: Option<SocketAddr>,
    /// PostgreSQL's URL. Without one, the state is in the home.
    pub database: Option<DatabaseUrl>,
    /// Where other replicas reach this one, if not where it listens.
    pub advertise: Option<IpAddr>,
    /// In place of the home's `token` and `secrets.key`.
    pub token_file: Option<PathBuf>,
    pub secrets_key_file: Option<PathBuf>,
    /// Tasks are pods of the cluster that `KUBECONFIG` names, or that the server is in.
    pub kubernetes: Option<Kubernetes>,
    pub containers: Option<Containers>,
    /// Not in the file: what the database says that replicas share gives way to what this one has.
    pub replaces_shared: bool,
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
    /// Of the gateway's HTTP proxy.
    pub http_listen: Option<SocketAddr>,
    /// Under which the gateway's sites are named.
    pub domain: Option<String>,
    pub s3: Option<S3>,
    pub mail: Option<Mail>,
    pub retention: Option<Retention>,
    /// Whether Spark gets class-data archives, compiled PySpark and standbys.
    pub fast_start: Option<bool>,
    /// The most JVMs that wait for a Spark task.
    pub standbys: Option<u32>,
    /// Not in the file: a command started the server because it needed one.
    pub is_automatic: bool,
}

/// It may hold a password, so it is never shown.
#[derive(Clone, PartialEq)]
pub struct DatabaseUrl(pub String);

impl std::fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("DatabaseUrl")
    }
}

/// A bucket for uploads and archives, and the store that `s3a://` means in Spark.
#[derive(Clone, Debug, PartialEq)]
pub struct S3 {
    pub bucket: String,
    /// Empty, or with a slash at its end.
    pub prefix: String,
    /// Absent for Amazon's.
    pub endpoint: Option<String>,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
}

/// The server that notifications are mailed through.
#[derive(Clone, Debug, PartialEq)]
pub struct Mail {
    pub url: String,
    pub from: String,
}

/// How long after a run's end each part of it is kept. `None` is for ever.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retention {
    pub directories: Option<Period>,
    pub logs: Option<Period>,
    pub runs: Option<Period>,
}

impl Default for Retention {
    fn default() -> Self {
        let days = |days: u64| Some(Period::seconds(days * 86_400));
        Self { directories: days(30), logs: days(90), runs: days(400) }
    }
}

impl Read for Retention {
    fn read(field: &Field) -> Option<Self> {
        let (mut fields, usual) = (field.fields()?, Self::default());
        let read = |field: Field| if field.text()? == "forever" { None } else { Period::read(&field) };
        let mut period = |name, usual| fields.get(name).map_or(usual, read);
        // What is kept of a run is kept for no less than what goes first.
        let at_most = |own: Option<Period>, longer: Option<Period>| own.into_iter().chain(longer).min();
        let runs = period("runs", usual.runs);
        let logs = period("logs", at_most(usual.logs, runs));
        let directories = period("directories", at_most(usual.directories, logs));
        fields.finish(&[]);
        if at_most(logs, runs) != logs || at_most(directories, logs) != directories {
            let invalid =
                Invalid::new("`directories` cannot be kept longer than `logs`, nor `logs` than `runs`");
            return field
                .refuse(invalid.hint("state the longer ones too; by default they are 30d, 90d and 400d"));
        }
        Some(Self { directories, logs, runs })
    }
}

impl Read for Mail {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let url = fields.required("url", "smtps://USER:PASSWORD@mail.example.com");
        let from = fields.required("from", "neap@example.com");
        fields.finish(&[]);
        Some(Self { url: url?, from: from? })
    }
}

impl Read for S3 {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let url: Option<String> = fields.required("url", "s3://bucket/neap");
        let (endpoint, region): (Option<String>, _) =
            (fields.optional("endpoint"), fields.optional("region"));
        let (access_key, secret_key) =
            (fields.required("access_key", "KEY"), fields.required("secret_key", "SECRET"));
        fields.finish(&[]);
        let refuse = |name: &str, example: &str| {
            field.note(|| {
                Invalid::new("this is not such a URL").hint(format!("write it as `{example}`")).at([name])
            })
        };
        if endpoint.as_ref().is_some_and(|url| !url.starts_with("http://") && !url.starts_with("https://")) {
            refuse("endpoint", "https://s3.example.com");
        }
        let url = url?;
        let path = url.strip_prefix("s3://").or(url.strip_prefix("s3a://")).unwrap_or_default();
        let mut parts = path.split('/').filter(|part| !part.is_empty());
        let bucket = parts.next().ok_or_else(|| refuse("url", "s3://bucket/neap")).ok()?.into();
        let (prefix, region) =
            (parts.map(|part| format!("{part}/")).collect(), region.unwrap_or("us-east-1".into()));
        Some(Self { bucket, prefix, endpoint, region, access_key: access_key?, secret_key: secret_key? })
    }
}

impl Settings {
    pub fn parse(bytes: &[u8]) -> ManifestFile<Self> {
        ManifestFile::read(bytes, read::document)
    }

    /// These, and `others` where these say nothing.
    pub fn or(self, others: Self) -> Self {
        Self {
            listen: self.listen.or(others.listen),
            database: self.database.or(others.database),
            advertise: self.advertise.or(others.advertise),
            token_file: self.token_file.or(others.token_file),
            secrets_key_file: self.secrets_key_file.or(others.secrets_key_file),
            kubernetes: self.kubernetes.or(others.kubernetes),
            containers: self.containers.or(others.containers),
            replaces_shared: self.replaces_shared,
            allow_plaintext: self.allow_plaintext || others.allow_plaintext,
            tls_cert: self.tls_cert.or(others.tls_cert),
            tls_key: self.tls_key.or(others.tls_key),
            tenant_directory: self.tenant_directory.or(others.tenant_directory),
            queue_rules: [self.queue_rules, others.queue_rules].concat(),
            cpu: self.cpu.or(others.cpu),
            memory: self.memory.or(others.memory),
            node: if self.node == NodeTraits::default() { others.node } else { self.node },
            log_file_size: self.log_file_size.or(others.log_file_size),
            http_listen: self.http_listen.or(others.http_listen),
            domain: self.domain.or(others.domain),
            s3: self.s3.or(others.s3),
            mail: self.mail.or(others.mail),
            retention: self.retention.or(others.retention),
            fast_start: self.fast_start.or(others.fast_start),
            standbys: self.standbys.or(others.standbys),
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
            database: fields.optional("database").map(DatabaseUrl),
            advertise: fields.optional("advertise"),
            token_file: fields.optional("token_file"),
            secrets_key_file: fields.optional("secrets_key_file"),
            kubernetes: fields.get("kubernetes").and_then(|field| read_kubernetes(&field)),
            containers: fields.optional("containers"),
            replaces_shared: false,
            allow_plaintext: fields.or_default("allow_plaintext"),
            tls_cert: fields.optional("tls_cert"),
            tls_key: fields.optional("tls_key"),
            tenant_directory: fields.optional("tenant_directory"),
            queue_rules: fields.or_default("queue_rules"),
            cpu: fields.optional("cpu"),
            memory: fields.optional("memory"),
            node: NodeTraits::read_from(&mut fields),
            log_file_size: fields.optional("log_file_size"),
            http_listen: fields.optional("http_listen"),
            domain: fields.optional("domain"),
            s3: fields.optional("s3"),
            mail: fields.optional("mail"),
            retention: fields.optional("retention"),
            fast_start: fields.optional("fast_start"),
            standbys: fields.number("standbys", 0..=64),
            is_automatic: false,
            log_files: fields.number("log_files", 2..=1_000_000),
        };
        fields.finish(&[]);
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

impl Read for IpAddr {
    fn read(field: &Field) -> Option<Self> {
        let refusal = |_| Invalid::new("expected an IP address, with no port").hint("write it as `10.0.0.7`");
        field.accept(field.text()?.parse().map_err(refusal))
    }
}

impl Read for SocketAddr {
    fn read(field: &Field) -> Option<Self> {
        let refusal = |_| Invalid::new("expected an address and a port").hint("write it as `127.0.0.1:7070`");
        field.accept(field.text()?.parse().map_err(refusal))
    }
}
