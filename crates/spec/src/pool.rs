//! The Pool manifest: nodes chosen by their labels, and the hours in which they may be used.

use std::fmt;
use std::str::FromStr;

use jiff::civil::{Date, Weekday};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::placement::read_selector;
use crate::problem::quoted;
use crate::queue::is_default;
use crate::read::{Field, Fields, Read};
use crate::{Invalid, Name, Node, Selector, Time, Zone, written_as_text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub name: Name,
    /// With no labels, every node.
    #[serde(default)]
    pub nodes: Selector,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerate: Vec<String>,
    /// Always, by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open: Option<Opening>,
    /// Its nodes are used only by queues that list it, and only when their other pools are full.
    #[serde(default, skip_serializing_if = "is_default")]
    pub elastic: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub closing: Closing,
}

/// What becomes of running tasks when the pool closes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Closing {
    #[default]
    Finish,
    Preempt,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Opening {
    pub hours: Vec<Hours>,
    /// The days on which those hours begin. Every day, by default.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub days: Vec<Day>,
    pub zone: Zone,
}

/// Minutes of the day. An end that is not after the start is on the next day.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hours(u16, u16);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Day(Weekday);

written_as_text!(Hours, "22:00-07:00");
written_as_text!(Day, "sat");

impl Pool {
    pub fn holds(&self, node: &Node) -> bool {
        self.nodes.mismatches(node).next().is_none()
    }

    /// Whether it is open at a time, and when that next changes.
    pub fn state(&self, now: Time) -> (bool, Option<Time>) {
        let Some(opening) = &self.open else { return (true, None) };
        let today = opening.zone.clock(now).date();
        let days = std::iter::successors(today.yesterday().ok(), |day| day.tomorrow().ok()).take(10);
        let spans: Vec<_> = days.flat_map(|day| opening.spans(day)).collect();
        let is_open = |at: Time| spans.iter().any(|(start, end)| (*start..*end).contains(&at));
        let edges = spans.iter().flat_map(|(start, end)| [*start, *end]).filter(|edge| *edge > now);
        (is_open(now), edges.filter(|edge| is_open(*edge) != is_open(now)).min())
    }

    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let name = fields.required("name", "night");
        let (nodes, tolerate) = (read_selector(&mut fields, "nodes"), fields.or_default("tolerate"));
        let (open, elastic) = (fields.optional("open"), fields.or_default("elastic"));
        let closing = fields.get("closing").and_then(|one| {
            one.choice("choice", &[("finish", Closing::Finish), ("preempt", Closing::Preempt)])
        });
        fields.finish(&[]);
        Some(Self { name: name?, nodes, tolerate, open, elastic, closing: closing.unwrap_or_default() })
    }
}

impl Opening {
    fn spans(&self, day: Date) -> impl Iterator<Item = (Time, Time)> {
        let at = move |minutes: u16| {
            let civil =
                day.at(0, 0, 0, 0).checked_add(jiff::SignedDuration::from_mins(minutes.into())).ok()?;
            self.zone.time(civil)
        };
        let hours = self
            .hours
            .iter()
            .filter(move |_| self.days.is_empty() || self.days.contains(&Day(day.weekday())));
        hours.filter_map(move |Hours(start, end)| {
            Some((at(*start)?, at(if end > start { *end } else { end + 1440 })?))
        })
    }
}

impl fmt::Display for Opening {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.days.iter().try_for_each(|day| write!(f, "{day} "))?;
        self.hours.iter().try_for_each(|hours| write!(f, "{hours} "))?;
        self.zone.fmt(f)
    }
}

impl Read for Opening {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let hours: Option<Vec<_>> = fields.required("hours", "\"22:00-07:00\"");
        // There is no default, since a server's own zone is rarely the one that people mean.
        let (days, zone) = (fields.or_default("days"), fields.required("zone", "UTC"));
        fields.finish(&[]);
        if hours.as_ref().is_some_and(|hours| hours.len() > 48) {
            return field.refuse(Invalid::new("a day may have 48 spans of hours").hint("join some of them"));
        }
        Some(Self { hours: hours?, days, zone: zone? })
    }
}

impl FromStr for Hours {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let minutes = |time: &str| {
            let (hour, minute) = time.trim().split_once(':')?;
            let (hour, minute): (u8, u8) = (hour.parse().ok()?, minute.parse().ok()?);
            Some(u16::from(hour) * 60 + u16::from(minute)).filter(|minutes| minute < 60 && *minutes <= 1440)
        };
        let hours = text
            .split_once(['-', '–'])
            .and_then(|(start, end)| Some(Self(minutes(start)? % 1440, minutes(end)?)));
        hours.ok_or_else(|| {
            Invalid::new(format!("{} is not a span of hours", quoted(text))).hint("write it as `22:00-07:00`")
        })
    }
}

impl fmt::Display for Hours {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:02}:{:02}-{:02}:{:02}", self.0 / 60, self.0 % 60, self.1 / 60, self.1 % 60)
    }
}

impl FromStr for Day {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let typed = text.trim().to_lowercase();
        let is_meant =
            |day: &Weekday| typed.len() >= 3 && format!("{day:?}").to_lowercase().starts_with(&typed);
        let day = Weekday::Monday.cycle_forward().take(7).find(is_meant);
        day.map(Self).ok_or_else(|| {
            Invalid::new(format!("{} is not a day", quoted(text))).hint("list them as `[sat, sun]`")
        })
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{:?}", self.0).to_lowercase()[..3])
    }
}

#[cfg(test)]
mod tests {
    use crate::{Manifest, ManifestFile};

    fn state(open: &str, now: &str) -> (bool, String) {
        let file = ManifestFile::parse(format!("{{kind: Pool, name: p, open: {open}}}").as_bytes());
        let [(_, Manifest::Pool(pool))] = &file.manifests[..] else { panic!("{:?}", file.problems) };
        let (is_open, change) = pool.state(now.parse().unwrap());
        (is_open, change.unwrap().to_string()[..16].into())
    }

    #[test]
    fn hours_follow_the_clock_on_the_wall() {
        let night = "{hours: 22:00-07:00, zone: Europe/Berlin}";
        assert_eq!(state(night, "2027-03-27T20:59:59Z"), (false, "2027-03-27T21:00".into()));
        assert_eq!(state(night, "2027-03-27T21:00:00Z"), (true, "2027-03-28T05:00".into()));
        assert_eq!(state(night, "2027-10-31T01:30:00Z"), (true, "2027-10-31T06:00".into()));
        let weekend = "{hours: 00:00-24:00, days: [Saturday, sun], zone: Asia/Shanghai}";
        assert_eq!(state(weekend, "2027-01-02T00:00:00Z"), (true, "2027-01-03T16:00".into()));
        assert_eq!(state(weekend, "2027-01-03T16:00:00Z"), (false, "2027-01-08T16:00".into()));
    }
}
