//! The `spark:` body of a task.

use std::fmt;
use std::str::FromStr;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Read};
use crate::{Invalid, Memory, Source, written_as_text};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Spark {
    /// A Python file or a jar. Like `jars` and `py_files`, it is uploaded unless it is a URL.
    pub main: String,
    /// A jar's main class, if the jar names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<SparkVersion>,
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
    pub fn is_python(&self) -> bool {
        self.main.ends_with(".py")
    }

    /// The file to upload for `main` or a library, or `None` for a URL, which Spark fetches itself.
    pub fn upload(resource: &str) -> Option<Result<Source, Invalid>> {
        let is_url =
            resource.contains("://") || resource.starts_with("local:/") || resource.starts_with("file:/");
        (!is_url).then(|| resource.parse())
    }

    fn resources(&self) -> impl Iterator<Item = (Vec<String>, &String)> {
        let libraries =
            [("jars", &self.jars), ("py_files", &self.py_files)].into_iter().flat_map(|(name, list)| {
                list.iter()
                    .enumerate()
                    .map(move |(at, resource)| (vec![name.into(), at.to_string()], resource))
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
            Invalid::new(format!("`{text}` is set by Neap")).hint("size the task with `cpu` or `executors`")
        );
    }
    crate::task::argument(text)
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
            conf: fields
                .get("conf")
                .and_then(|conf| conf.map(setting_name, String::read))
                .unwrap_or_default(),
            jars: fields.or_default("jars"),
            py_files: fields.or_default("py_files"),
            log_level: fields.optional("log_level"),
        };
        fields.finish(&["runtime", "cluster"]);
        for (path, resource) in spark.resources().filter(|_| has_main) {
            let refusal = match Self::upload(resource) {
                Some(Err(invalid)) => invalid,
                // Spark reads these as a list, a link's name and a URL's scheme.
                Some(Ok(source))
                    if source.destination().is_none_or(|path| path.as_str().contains([',', '#', ':'])) =>
                {
                    Invalid::new(format!("Spark cannot take the file {}", quoted(resource)))
                        .hint("name a file without `,`, `#` or `:`")
                }
                _ if path == ["main"] && !spark.is_python() && !resource.ends_with(".jar") => {
                    Invalid::new(format!("{} is neither Python nor a jar", quoted(resource)))
                        .hint("name a `.py` or `.jar` file")
                }
                _ => continue,
            };
            field.note(|| refusal.at(path));
        }
        if spark.class.is_some() && spark.is_python() {
            field.note(|| Invalid::new("a Python program has no `class`").hint("remove it").at(["class"]));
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
        field.choice(
            "level",
            &[("error", Self::Error), ("warn", Self::Warn), ("info", Self::Info), ("debug", Self::Debug)],
        )
    }
}
