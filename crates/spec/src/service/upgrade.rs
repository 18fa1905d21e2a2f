//! The bounds within which one version of a service replaces another.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Read};
use crate::{Invalid, Period, Service, limits, written_as_text};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Upgrade {
    /// All by default, or all but one where there is no surplus.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_healthy: Option<Portion>,
    /// 25% by default. Stateful and Spark services have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_surplus: Option<Portion>,
    /// Only so many are replaced until `neap promote`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<Portion>,
    /// Canaries that have been ready for this long promote themselves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub soak: Option<Period>,
    /// How long a new instance must have been ready to count; 1s by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steady: Option<Period>,
    /// It fails if no further instance gets ready for this long; 5m by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Period>,
    /// Whether one that fails is undone, as it is by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback: Option<bool>,
}

/// Of a service's instances.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Portion {
    Count(u32),
    Percent(u32),
}

written_as_text!(Portion, "25%");

impl Portion {
    /// Rounded up.
    pub fn of(self, instances: u32) -> u32 {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (instances * percent).div_ceil(100),
        }
    }
}

impl Upgrade {
    pub fn steady(&self) -> Period {
        self.steady.unwrap_or(Period::seconds(1))
    }

    pub fn deadline(&self) -> Period {
        self.deadline.unwrap_or(Period::seconds(300))
    }

    /// Whether it lets none of them be away. A percentage below 100 always spares one.
    pub fn needs_all(&self, instances: u32) -> bool {
        instances > 0
            && self.min_healthy.is_none_or(|least| {
                !matches!(least, Portion::Percent(..100)) && least.of(instances) >= instances
            })
    }
}

impl Service {
    /// How many of so many instances stay healthy in an upgrade, and how many more may run.
    pub fn upgrade_bounds(&self, instances: u32) -> (u32, u32) {
        let surplus = if self.is_exclusive() {
            0
        } else {
            self.upgrade.max_surplus.unwrap_or(Portion::Percent(25)).of(instances)
        };
        let most = if surplus > 0 && self.upgrade.needs_all(instances) {
            instances
        } else {
            instances.saturating_sub(1)
        };
        (self.upgrade.min_healthy.map_or(most, |least| least.of(instances).min(most)), surplus)
    }
}

impl Read for Upgrade {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let upgrade = Self {
            min_healthy: fields.optional("min_healthy"),
            max_surplus: fields.optional("max_surplus"),
            canary: fields.optional("canary"),
            soak: fields.optional("soak"),
            steady: fields.optional("steady"),
            deadline: fields.optional("deadline"),
            rollback: fields.optional("rollback"),
        };
        fields.finish(&[]);
        let (message, hint) = match () {
            _ if upgrade.soak.is_some() && upgrade.canary.is_none() => {
                ("`soak` is for canaries", "add `canary: 1`")
            }
            _ if upgrade.deadline() <= upgrade.steady() => {
                ("the `deadline` would pass before any instance is `steady`", "give a longer one")
            }
            _ => return Some(upgrade),
        };
        field.refuse(Invalid::new(message).hint(hint))
    }
}

impl FromStr for Portion {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let up_to = |digits: &str, most| digits.trim().parse().ok().filter(|number| *number <= most);
        let portion = match text.trim().strip_suffix('%') {
            Some(digits) => up_to(digits, 100).map(Self::Percent),
            None => up_to(text, limits::INSTANCES).map(Self::Count),
        };
        portion.ok_or_else(|| {
            Invalid::new(format!("{} is not a number of instances", quoted(text)))
                .hint("write it as `2` or `25%`")
        })
    }
}

impl fmt::Display for Portion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}
