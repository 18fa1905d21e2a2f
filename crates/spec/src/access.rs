//! Who may do what on a queue, which account its tasks run as, and where a user's work goes.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Read};
use crate::{Invalid, Name, QueuePath, written_as_text};

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Viewer,
    Submitter,
    Admin,
}

/// `ann`, `group:etl`, or `*` for every user.
#[derive(Clone, Debug, PartialEq)]
pub enum Principal {
    User(Name),
    Group(Name),
    Everyone,
}

/// The roles on a queue and on all beneath it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Access {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub viewers: Vec<Principal>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub submitters: Vec<Principal>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub admins: Vec<Principal>,
}

/// A Unix account, by its name or as `UID:GID`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum RunAs {
    Named(String),
    Ids { uid: u32, gid: u32 },
}

/// Where the work of some users goes when it names no queue.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueRule {
    pub users: Vec<Principal>,
    pub queue: QueuePath,
    /// It was written `QUEUE/%user`: each user has a queue of their own beneath `queue`.
    pub is_personal: bool,
}

written_as_text!(Principal, "group:etl");
written_as_text!(RunAs, "retail");

impl Access {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The highest role of somebody who is each principal that `is_them` accepts.
    pub fn role(&self, is_them: impl Fn(&Principal) -> bool) -> Option<Role> {
        [(Role::Admin, &self.admins), (Role::Submitter, &self.submitters), (Role::Viewer, &self.viewers)]
            .into_iter()
            .find_map(|(role, holders)| holders.iter().any(&is_them).then_some(role))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Principal {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().split_once(':') {
            None if text.trim() == "*" => Ok(Self::Everyone),
            None => text.parse().map(Self::User),
            Some(("group", name)) => name.parse().map(Self::Group),
            Some(_) => Err(Invalid::new(format!("{} is neither a user nor a group", quoted(text)))
                .hint("write `ann`, `group:etl`, or `'*'` for every user")),
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::User(name) => name.fmt(f),
            Self::Group(name) => write!(f, "group:{name}"),
            Self::Everyone => f.write_str("*"),
        }
    }
}

impl FromStr for RunAs {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // To the kernel the highest id means "leave it as it is", which would be root.
        let id = |text: &str| text.parse().ok().filter(|id| *id != u32::MAX);
        let account = match text.split_once(':') {
            Some((uid, gid)) => id(uid).zip(id(gid)).map(|(uid, gid)| Self::Ids { uid, gid }),
            None if text.parse::<u64>().is_ok() => None,
            None => text.parse().ok().map(|name: Name| Self::Named(name.to_string())),
        };
        account.ok_or_else(|| {
            Invalid::new(format!("{} is not a Unix account", quoted(text)))
                .hint("give its name, or its ids as `1500:1500`")
        })
    }
}

impl fmt::Display for RunAs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Named(name) => f.write_str(name),
            Self::Ids { uid, gid } => write!(f, "{uid}:{gid}"),
        }
    }
}

impl Read for Access {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let access = Self {
            viewers: fields.or_default("viewers"),
            submitters: fields.or_default("submitters"),
            admins: fields.or_default("admins"),
        };
        fields.finish(&[]);
        Some(access)
    }
}

impl Read for QueueRule {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let users = fields.required("for", "group:etl");
        let written: Option<QueuePath> = fields.required("queue", "retail/etl");
        fields.finish(&[]);
        let written = written?;
        let parent = written.parent().filter(|_| written.as_str().ends_with("/%user"));
        let (is_personal, queue) = (parent.is_some(), parent.unwrap_or(written));
        if queue.as_str().contains("%user") {
            let invalid = Invalid::new("`%user` can only be the last part, beneath another queue");
            field.note(|| invalid.hint("write it as `people/%user`").at(["queue"]));
        }
        Some(Self { users: users?, queue, is_personal })
    }
}
