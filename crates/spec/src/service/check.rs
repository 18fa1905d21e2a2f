//! How an instance is asked whether it is well.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::queue::is_default;
use crate::read::{Field, Read};
use crate::{Command, Invalid, Period};

/// It has one of `http`, `tcp` and `run`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Check {
    /// A path whose GET must be answered with 200 to 399.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub tcp: bool,
    /// It runs inside the instance, and must exit with 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Command>,
    /// The first by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// 5s by default, as is `timeout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub every: Option<Period>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Period>,
    /// How many in a row count; 3 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failures: Option<u32>,
    /// How long `health` may take to pass for the first time; 5m by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Period>,
}

impl Check {
    pub fn every(&self) -> Period {
        self.every.unwrap_or(Period::seconds(5))
    }

    pub fn timeout(&self) -> Period {
        self.timeout.unwrap_or(Period::seconds(5))
    }

    pub fn failures(&self) -> u32 {
        self.failures.unwrap_or(3)
    }

    pub fn start(&self) -> Period {
        self.start.unwrap_or(Period::seconds(300))
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.http {
            Some(path) => write!(f, "its check of {path}"),
            None => f.write_str(if self.tcp { "its check of its port" } else { "its check's command" }),
        }
    }
}

/// Text alone is `http`.
impl Read for Check {
    fn read(field: &Field) -> Option<Self> {
        let path = |field: &Field| {
            let path = field.text()?.trim();
            let is_path = path.starts_with('/') && path.chars().all(|c| c.is_ascii_graphic());
            field.accept(
                is_path
                    .then(|| path.to_string())
                    .ok_or_else(|| Invalid::new("this is not a URL's path").hint("write it as `/health`")),
            )
        };
        if field.is_scalar() {
            return Some(Self { http: Some(path(field)?), ..Self::default() });
        }
        let mut fields = field.fields()?;
        let check = Self {
            http: fields.get("http").and_then(|http| path(&http)),
            tcp: fields.or_default("tcp"),
            run: fields.optional("run"),
            port: fields.optional("port"),
            every: fields.optional("every"),
            timeout: fields.optional("timeout"),
            failures: fields.number("failures", 1..=1000),
            start: fields.optional("start"),
        };
        let kinds = [fields.has("http"), check.tcp, fields.has("run")].into_iter().filter(|has| *has).count();
        fields.finish(&[]);
        let (message, hint) = match () {
            _ if kinds != 1 => (
                "a check has one of `http`, `tcp` and `run`",
                "write `{http: /health}`, `{tcp: true}` or `{run: COMMAND}`",
            ),
            _ if check.run.is_some() && check.port.is_some() => ("a command has no `port`", "remove it"),
            _ if check.every().min(check.timeout()) < Period(100) => {
                ("`every` or `timeout` is out of range", "give at least `100ms`")
            }
            _ => return Some(check),
        };
        field.refuse(Invalid::new(message).hint(hint))
    }
}
