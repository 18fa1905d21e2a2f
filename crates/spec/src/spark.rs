//! The `spark:` body of a task.

use std::fmt;
use std::str::FromStr;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::{DeployMode, Invalid, Master, Memory, Name, Source, written_as_text};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Spark {
    /// A Python or R file, or a jar. Like the other files here, it is uploaded unless it is a URL.
    pub main: String,
    /// A jar's main class, if the jar names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<SparkVersion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Name>,
    /// An outside cluster to run on. `master` names one by its address instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub master: Option<Master>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<DeployMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<SparkProcess>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executor: Option<SparkProcess>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executors: Option<Executors>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub conf: IndexMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jars: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub py_files: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_level: Option<LogLevel>,
    /// For every executor's directory, as are `archives`. `#NAME` after one gives it that name there.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub archives: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keytab: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_user: Option<String>,
    /// Whether the server's `spark-defaults.conf` is read; it is by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defaults: Option<bool>,
    /// Where each setting came from, if not from this manifest. It is only shown.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub origins: IndexMap<String, String>,
}

/// The size of the driver or of one executor. `memory` is the heap, as in Spark.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SparkProcess {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Executors {
    #[schema(required = false)]
    pub min: u32,
    pub max: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

/// A release such as `4.1.4`, or the newest of a line such as `4.1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SparkVersion(Vec<u16>);

written_as_text!(SparkVersion, "4.1");

impl SparkVersion {
    pub fn major(&self) -> u16 {
        self.0[0]
    }

    /// Whether `release` is this one, or of this line.
    pub fn admits(&self, release: &Self) -> bool {
        release.0.starts_with(&self.0)
    }
}

impl FromStr for SparkVersion {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let numbers: Option<Vec<u16>> = text.trim().split('.').map(|part| part.parse().ok()).collect();
        numbers.filter(|numbers| numbers.len() <= 3).map(Self).ok_or_else(|| {
            Invalid::new(format!("{} is not a Spark version", quoted(text)))
                .hint("write it as `4.1` or `3.5.10`")
        })
    }
}

impl fmt::Display for SparkVersion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.iter().map(u16::to_string).collect::<Vec<_>>().join("."))
    }
}

impl Spark {
    /// Spark's word for a `main` that is on the class path already.
    pub const NO_FILE: &str = "spark-internal";

    pub fn is_python(&self) -> bool {
        self.main.ends_with(".py")
    }

    pub fn is_url(resource: &str) -> bool {
        let is_scheme = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
        resource.split_once(":/").is_some_and(|(scheme, _)| is_scheme(scheme))
    }

    /// The file to upload for `main` or a library, or `None` for a URL, which Spark fetches itself.
    pub fn upload(resource: &str) -> Option<Result<Source, Invalid>> {
        let file = resource.split_once('#').map_or(resource, |(file, _)| file);
        (!Self::is_url(resource) && resource != Self::NO_FILE).then(|| Source::packed(file))
    }

    /// Each list of files, with its field and the setting that it becomes.
    pub fn lists(&self) -> [(&'static str, &'static str, &[String]); 5] {
        [
            ("jars", "spark.jars", &self.jars),
            ("py_files", "spark.submit.pyFiles", &self.py_files),
            ("files", "spark.files", &self.files),
            ("archives", "spark.archives", &self.archives),
            ("keytab", "spark.kerberos.keytab", self.keytab.as_slice()),
        ]
    }

    fn resources(&self) -> impl Iterator<Item = (Vec<String>, &String)> {
        let libraries = self.lists().into_iter().flat_map(|(name, _, list)| {
            list.iter().enumerate().map(move |(at, resource)| (vec![name.into(), at.to_string()], resource))
        });
        [(vec!["main".into()], &self.main)].into_iter().chain(libraries)
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = (Vec<String>, Source)> {
        self.resources().filter_map(|(mut field, resource)| {
            field.insert(0, "spark".into());
            Some((field, Self::upload(resource)?.ok()?))
        })
    }
}

fn setting_name(text: &str) -> Result<String, Invalid> {
    if !text.starts_with("spark.") || text.contains('=') {
        let hint = "Spark ignores names that do not start with `spark.`; Hadoop's go under `spark.hadoop.`";
        return Err(Invalid::new(format!("{} is not a Spark setting", quoted(text))).hint(hint));
    }
    if matches!(text, "spark.master" | "spark.submit.deployMode" | "spark.remote") {
        return Err(
            Invalid::new(format!("`{text}` is set by Neap")).hint("use `cluster`, `master` or `mode`")
        );
    }
    crate::task::argument(text)
}

pub(crate) fn read_conf(fields: &mut Fields, name: &'static str) -> IndexMap<String, String> {
    fields.get(name).and_then(|conf| conf.map(setting_name, String::read)).unwrap_or_default()
}

impl Read for Spark {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let main: Option<String> = fields.required("main", "job.py");
        let has_main = main.is_some();
        let spark = Self {
            main: main.unwrap_or_default(),
            class: fields.optional("class"),
            args: fields.or_default("args"),
            version: fields.optional("version"),
            driver: fields.optional("driver"),
            executor: fields.optional("executor"),
            executors: fields.optional("executors"),
            runtime: fields.optional("runtime"),
            cluster: fields.optional("cluster"),
            master: fields.optional("master"),
            mode: fields.optional("mode"),
            conf: read_conf(&mut fields, "conf"),
            files: fields.or_default("files"),
            archives: fields.or_default("archives"),
            keytab: fields.optional("keytab"),
            proxy_user: fields.optional("proxy_user"),
            defaults: fields.optional("defaults"),
            origins: read_conf(&mut fields, "origins"),
            jars: fields.or_default("jars"),
            py_files: fields.or_default("py_files"),
            log_level: fields.optional("log_level"),
        };
        fields.finish(&[]);
        for (path, resource) in spark.resources().filter(|_| has_main) {
            let refusal = match Self::upload(resource) {
                Some(Err(invalid)) => invalid,
                // Spark reads these as a list and as a URL's scheme.
                Some(Ok(source))
                    if source.destination().is_none_or(|path| path.as_str().contains([',', ':'])) =>
                {
                    Invalid::new(format!("Spark cannot take the file {}", quoted(resource)))
                        .hint("name a file without `,` or `:`")
                }
                _ if path == ["main"]
                    && spark.class.is_none()
                    && ![".py", ".R", ".jar"].iter().any(|ending| resource.ends_with(ending)) =>
                {
                    Invalid::new(format!("{} is neither Python, R nor a jar", quoted(resource)))
                        .hint("name a `.py`, `.R` or `.jar` file")
                }
                _ => continue,
            };
            field.note(|| refusal.at(path));
        }
        if spark.class.is_some() && spark.is_python() {
            field.note(|| Invalid::new("a Python program has no `class`").hint("remove it").at(["class"]));
        }
        if spark.cluster.is_some() && spark.master.is_some() {
            field
                .note(|| Invalid::new("a cluster has its own master").hint("remove `master`").at(["master"]));
        }
        Some(spark)
    }
}

impl Read for SparkProcess {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let process = Self { cores: fields.number("cores", 1..=10_000), memory: fields.optional("memory") };
        fields.finish(&[]);
        Some(process)
    }
}

impl Read for Executors {
    fn read(field: &Field) -> Option<Self> {
        const MOST: u32 = 100_000;
        if field.is_scalar() {
            return field.number(1..=MOST).map(|count| Self { min: count, max: count });
        }
        let mut fields = field.fields()?;
        fields.require("max", "20");
        let min = fields.number("min", 0..=MOST).unwrap_or(1);
        let max = fields.number("max", min.max(1)..=MOST);
        fields.finish(&[]);
        Some(Self { min, max: max? })
    }
}

impl Read for LogLevel {
    fn read(field: &Field) -> Option<Self> {
        field.choice("level", &Self::ALL)
    }
}

impl LogLevel {
    pub const ALL: [(&str, Self); 4] =
        [("error", Self::Error), ("warn", Self::Warn), ("info", Self::Info), ("debug", Self::Debug)];
}
