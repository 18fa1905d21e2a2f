//! Names, queue paths and run ids. Names may be in any script, and never become file names.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use unicode_normalization::UnicodeNormalization;

use crate::problem::quoted;
use crate::{Invalid, limits, written_as_text};

/// The name of a job, workflow or step, or one part of a queue's path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

/// A place in the queue tree, such as `retail/etl`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct QueuePath(Arc<str>);

/// `QUEUE/NAME`. A name alone is in the default queue.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FullPath {
    pub queue: QueuePath,
    pub name: Name,
}

/// Counts up from `r1`, and is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(pub u64);

written_as_text!(Name, "nightly");
written_as_text!(QueuePath, "retail/etl");
written_as_text!(FullPath, "retail/etl/nightly");
written_as_text!(RunId, "r42");

impl Name {
    /// The user who has the home's own token.
    pub fn owner() -> Self {
        Self("owner".into())
    }

    /// The nearest valid name to any text.
    pub fn like(text: &str) -> Self {
        let is_allowed = |c: char| format!("a{c}a").parse::<Self>().is_ok();
        let plain: String =
            text.nfc().take(limits::NAME_CHARS).map(|c| if is_allowed(c) { c } else { '-' }).collect();
        plain
            .trim_start_matches(|c: char| c == '-' || c.is_whitespace())
            .parse()
            .unwrap_or_else(|_| Self("unnamed".into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_hidden = |c: char| {
            c.is_control()
                || matches!(c, '\u{200b}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
        };
        let text = text.trim();
        let rule: String = if text.is_empty() {
            "a name cannot be empty".into()
        } else if text.chars().nth(limits::NAME_CHARS).is_some() {
            format!("a name has at most {} characters", limits::NAME_CHARS)
        } else if text.contains('/') {
            "`/` parts a queue from a name; put the queue in `queue`".into()
        } else if text.contains(is_hidden) {
            "a name cannot hold control or invisible characters".into()
        } else if text.starts_with('-') || matches!(text, "." | "..") {
            "a name cannot start with `-`, or be `.` or `..`".into()
        } else {
            // One keyboard types é as one character and another as two.
            return Ok(Self(text.nfc().collect::<String>().into()));
        };
        Err(Invalid::new(format!("{} is not a valid name", quoted(text))).hint(rule))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl QueuePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn parent(&self) -> Option<Self> {
        self.0.rsplit_once('/').map(|(parent, _)| Self(parent.into()))
    }

    /// This queue, then each above it.
    pub fn lineage(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), Self::parent)
    }

    /// Whether this is `top` or a queue beneath it.
    pub fn is_within(&self, top: &Self) -> bool {
        self.0.strip_prefix(&*top.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl Default for QueuePath {
    fn default() -> Self {
        Self("default".into())
    }
}

/// Tree order: a queue comes right before its descendants.
impl Ord for QueuePath {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.split('/').cmp(other.0.split('/'))
    }
}

impl PartialOrd for QueuePath {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for QueuePath {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refusal = || Invalid::new(format!("{} is not a queue's path", quoted(text)));
        let parts = text.trim().trim_matches('/').split('/');
        if parts.clone().nth(limits::QUEUE_DEPTH).is_some() {
            return Err(refusal().hint(format!("queues nest at most {} deep", limits::QUEUE_DEPTH)));
        }
        let names: Result<Vec<_>, Invalid> =
            parts.map(|part| part.parse().map(|name: Name| name.0)).collect();
        names
            .map(|names| Self(names.join("/").into()))
            .map_err(|invalid| Invalid { hint: invalid.hint, ..refusal() })
    }
}

impl fmt::Display for QueuePath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl FromStr for FullPath {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Ok(match text.rsplit_once('/') {
            Some((queue, name)) => Self { queue: queue.parse()?, name: name.parse()? },
            None => Self { queue: QueuePath::default(), name: text.parse()? },
        })
    }
}

impl fmt::Display for FullPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.queue, self.name)
    }
}

impl FromStr for RunId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let number = text.strip_prefix('r').and_then(|digits| digits.parse::<i64>().ok());
        number.and_then(|number| number.try_into().ok()).map(Self).ok_or_else(|| {
            Invalid::new(format!("{} is not a run's id", quoted(text)))
                .hint("ids look like `r42`; see `neap get runs`")
        })
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "r{}", self.0)
    }
}
