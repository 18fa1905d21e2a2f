//! What jobs and workflows have alike around their tasks: when they run, and who is told what.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::read::{Field, Fields, Read};
use crate::{EnvValue, Invalid, Name, Period, Schedule, limits};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Routine {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Box<Schedule>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notify: Vec<Notify>,
    /// A run that has not ended this long after its due time is `late`. It goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Period>,
    /// A run that has had no task running for this long is `waiting`; 30m by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long_wait: Option<Period>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Occasion {
    Failure,
    Success,
    Retry,
    Late,
    Waiting,
    Approval,
}

/// One receiver. It has one of `webhook`, `slack`, `dingtalk`, `feishu` and `email`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Notify {
    /// `failure` and `late` by default.
    pub on: Vec<Occasion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhook: Option<EnvValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slack: Option<EnvValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dingtalk: Option<EnvValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub feishu: Option<EnvValue>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub email: Vec<String>,
    /// The secret that a `webhook`, `dingtalk` or `feishu` message is signed with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sign: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Plain,
    Slack,
    DingTalk,
    Feishu,
}

impl Routine {
    pub fn tells_of(&self, occasion: Occasion) -> bool {
        self.notify.iter().any(|receiver| receiver.on.contains(&occasion))
    }

    pub fn long_wait(&self) -> Period {
        self.long_wait.unwrap_or(Period::seconds(1800))
    }

    pub(crate) fn read_from(fields: &mut Fields) -> Self {
        let receivers = |field: Field| match field.entry_count() {
            Some(_) => Some(vec![Notify::read(&field)?]),
            None => Vec::read(&field),
        };
        let routine = Self {
            schedule: fields.optional("schedule").map(Box::new),
            notify: fields.get("notify").and_then(receivers).unwrap_or_default(),
            deadline: fields.optional("deadline"),
            long_wait: fields.optional("long_wait"),
        };
        if routine.notify.len() > limits::RECEIVERS {
            let invalid = Invalid::new(format!("there may be {} receivers", limits::RECEIVERS));
            fields.field.note(|| invalid.hint("send to a list or a channel").at(["notify"]));
        }
        routine
    }
}

impl Notify {
    /// With its URL.
    pub fn hook(&self) -> Option<(Hook, &EnvValue)> {
        let hooks = [
            (Hook::Plain, &self.webhook),
            (Hook::Slack, &self.slack),
            (Hook::DingTalk, &self.dingtalk),
            (Hook::Feishu, &self.feishu),
        ];
        hooks.into_iter().find_map(|(hook, url)| Some((hook, url.as_ref()?)))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Name> {
        self.hook().and_then(|(_, url)| url.secret()).into_iter().chain(&self.sign)
    }
}

impl fmt::Display for Occasion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl Read for Occasion {
    fn read(field: &Field) -> Option<Self> {
        let choices = [
            ("failure", Self::Failure),
            ("success", Self::Success),
            ("retry", Self::Retry),
            ("late", Self::Late),
            ("waiting", Self::Waiting),
            ("approval", Self::Approval),
        ];
        field.choice("occasion", &choices)
    }
}

impl Read for Notify {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let receiver = Self {
            on: fields.optional("on").unwrap_or(vec![Occasion::Failure, Occasion::Late]),
            webhook: fields.optional("webhook"),
            slack: fields.optional("slack"),
            dingtalk: fields.optional("dingtalk"),
            feishu: fields.optional("feishu"),
            email: fields.or_default("email"),
            sign: fields.optional("sign"),
        };
        let kinds = ["webhook", "slack", "dingtalk", "feishu", "email"]
            .iter()
            .filter(|kind| fields.has(kind))
            .count();
        fields.finish(&[]);
        let is_url = |url: &String| url.starts_with("https://") || url.starts_with("http://");
        let is_address = |text: &String| {
            text.split('@').count() == 2
                && !text.starts_with('@')
                && !text.ends_with('@')
                && !text.contains(|c: char| c.is_whitespace() || c.is_control() || ",;<>".contains(c))
        };
        let (message, hint) = match receiver.hook() {
            _ if kinds != 1 => (
                "a receiver has one of `webhook`, `slack`, `dingtalk`, `feishu` and `email`",
                "list each by itself",
            ),
            Some((_, url)) if !url.text().is_none_or(is_url) => {
                ("this is not a URL", "begin it with `https://`, or write `{secret: NAME}`")
            }
            None | Some((Hook::Slack, _)) if receiver.sign.is_some() => {
                ("Slack's messages and mail are not signed", "remove `sign`")
            }
            _ if !receiver.email.iter().all(is_address) || receiver.email.len() > limits::RECEIVERS => {
                ("this is not a short list of addresses", "write it as `[ops@example.com, ann@example.com]`")
            }
            _ => return Some(receiver),
        };
        field.refuse(Invalid::new(message).hint(hint))
    }
}
