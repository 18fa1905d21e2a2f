//! Which failures are tried again, and when a slow task gets a twin.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Read};
use crate::{Cause, Invalid, Period, written_as_text};

/// A way for an attempt to fail by its own doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Exit(u8),
    By(Cause),
}

written_as_text!(Failure, "oom");

/// It declares that two copies of the task may run at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Speculation {
    /// By default, once it has run half as long again as its like usually do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<Period>,
}

impl Failure {
    const CAUSES: [Cause; 5] = [Cause::Oom, Cause::Timeout, Cause::Signal, Cause::Start, Cause::Outputs];

    /// The exit code of a task that Neap itself has stopped says nothing.
    pub fn is(self, exit_code: Option<i32>, cause: Option<Cause>) -> bool {
        match self {
            Self::Exit(code) => {
                exit_code == Some(code.into()) && !matches!(cause, Some(Cause::Oom | Cause::Timeout))
            }
            Self::By(own) => cause == Some(own),
        }
    }
}

impl FromStr for Failure {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let cause =
            || Self::CAUSES.into_iter().find(|cause| cause.to_string().eq_ignore_ascii_case(text.trim()));
        text.trim()
            .parse()
            .ok()
            .filter(|code| *code != 0)
            .map(Self::Exit)
            .or_else(|| cause().map(Self::By))
            .ok_or_else(|| {
                Invalid::new(format!("{} is not a way to fail", quoted(text))).hint(
                    "give an exit code from 1 to 255, or `oom`, `timeout`, `signal`, `start` or `outputs`",
                )
            })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exit(code) => code.fmt(f),
            Self::By(cause) => cause.fmt(f),
        }
    }
}

/// A switch, or a map.
pub(crate) fn read_speculation(field: &Field) -> Option<Speculation> {
    if field.is_scalar() {
        return bool::read(field)?.then(Speculation::default);
    }
    let mut fields = field.fields()?;
    let speculation = Speculation { after: fields.optional("after") };
    fields.finish(&[]);
    Some(speculation)
}
