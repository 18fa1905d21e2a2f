//! When a job or workflow is due, and what happens when times are missed or runs overlap.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use croner::parser::{CronParser, FixedTimeRule, Seconds};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::queue::is_default;
use crate::read::{Field, Read};
use crate::{Due, Interval, Invalid, Moment, Time, Zone, limits, written_as_text};

/// Where an interval with no start counts from: a Monday, and the first of a year.
const USUAL_ANCHOR: Moment = Moment::Day(jiff::civil::date(2024, 1, 1));
const SECOND: i64 = 1_000_000;

/// It has one of `cron`, `every` and `repeat`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Schedule {
    /// Five fields, or Quartz's six or seven.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cron: Option<Cron>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub every: Option<Interval>,
    /// ISO 8601's `Rn/START/PERIOD`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat: Option<Repeat>,
    pub zone: Zone,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Moment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<Moment>,
    #[serde(skip_serializing_if = "is_default")]
    pub overlap: Overlap,
    /// How many of its runs may go at once; 1 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_running: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub missed: Missed,
}

/// What a due time does while `max_running` earlier runs have not ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Overlap {
    #[default]
    Queue,
    Skip,
    Replace,
    Allow,
}

/// Which of the due times that passed while no server was up are run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Missed {
    #[default]
    Latest,
    All,
    Skip,
}

#[derive(Clone, Debug)]
pub struct Cron {
    text: String,
    pattern: Arc<croner::Cron>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Repeat {
    times: Option<u32>,
    start: Option<Moment>,
    period: Interval,
}

written_as_text!(Cron, "30 2 * * *");
written_as_text!(Repeat, "R10/2027-01-02T08:00:00Z/PT1H");

impl Schedule {
    /// The first due time after this one.
    pub fn next(&self, after: Time) -> Option<Time> {
        let (first, last) = self.bounds();
        self.next_by_rule(after.max(first.just_before())).filter(|due| *due <= last)
    }

    /// The last due time before this one.
    pub fn previous(&self, before: Time) -> Option<Time> {
        let (first, last) = self.bounds();
        self.previous_by_rule(before.min(last.just_after())).filter(|due| *due >= first)
    }

    /// The due times after this one, in order.
    pub fn after(&self, time: Time) -> impl Iterator<Item = Time> {
        std::iter::successors(self.next(time), |due| self.next(*due))
    }

    /// Even the first due time has an interval, as if the schedule had always been there.
    pub fn due(&self, time: Time) -> Due {
        Due { time, interval_start: self.previous_by_rule(time).unwrap_or(time), zone: self.zone.clone() }
    }

    /// A day stands for its first due time, if it has one.
    pub fn meant_by(&self, moment: Moment) -> Time {
        let (first, last) = (moment.first(&self.zone), moment.last(&self.zone));
        self.next(first.just_before()).filter(|due| *due <= last).unwrap_or(first)
    }

    pub fn most_at_once(&self) -> u32 {
        if self.overlap == Overlap::Allow { u32::MAX } else { self.max_running.unwrap_or(1) }
    }

    fn interval(&self) -> Option<(Interval, Moment)> {
        let (period, start) = self
            .repeat
            .map(|repeat| (repeat.period, repeat.start))
            .or(self.every.map(|every| (every, None)))?;
        Some((period, start.or(self.start).unwrap_or(USUAL_ANCHOR)))
    }

    fn bounds(&self) -> (Time, Time) {
        let starts = [self.start, self.repeat.and_then(|repeat| repeat.start)].into_iter().flatten();
        let repeated = self
            .repeat
            .and_then(|repeat| repeat.period.step(repeat.start?, i64::from(repeat.times?) - 1, &self.zone));
        let ends = self.end.map(|end| end.last(&self.zone)).into_iter().chain(repeated);
        (
            starts.map(|start| start.first(&self.zone)).max().unwrap_or_default(),
            ends.min().unwrap_or(jiff::Timestamp::MAX.into()),
        )
    }

    fn next_by_rule(&self, after: Time) -> Option<Time> {
        if let Some(cron) = &self.cron {
            let from = after.whole_seconds().timestamp().to_zoned_datetime(self.zone.0.clone());
            return Some(cron.pattern.find_next_occurrence(&from, false).ok()?.timestamp().into());
        }
        let (period, anchor) = self.interval()?;
        let about = (after.0 - anchor.first(&self.zone).0).div_euclid(period.about_seconds() * SECOND);
        (about - 2..about + 4)
            .filter_map(|times| period.step(anchor, times, &self.zone))
            .find(|due| *due > after)
    }

    /// It is found by searching forwards, so that the two directions cannot disagree at a change of the clocks.
    fn previous_by_rule(&self, before: Time) -> Option<Time> {
        let earlier_after = |from: i64| self.next_by_rule(Time(from)).filter(|due| *due < before);
        let gap = self.next_by_rule(before).map_or(SECOND, |next| (next.0 - before.0).max(SECOND));
        let reaches =
            std::iter::successors(Some(gap + SECOND), |reach| (*reach < before.0).then(|| reach * 2));
        let mut found = reaches.into_iter().find_map(|reach| earlier_after((before.0 - reach).max(-1)))?;
        // There is none after `empty`.
        let mut empty = before.0;
        while let Some(later) = earlier_after(found.0) {
            let middle = later.0.midpoint(empty);
            (found, empty) = earlier_after(middle).map_or((later, middle), |latest| (latest, empty));
        }
        Some(found)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.cron.iter().try_for_each(|cron| cron.fmt(f))?;
        self.every.iter().try_for_each(|every| write!(f, "every {every}"))?;
        self.repeat.iter().try_for_each(|repeat| repeat.fmt(f))?;
        write!(f, " {}", self.zone)
    }
}

/// Text alone is a rule in UTC.
impl Read for Schedule {
    fn read(field: &Field) -> Option<Self> {
        if field.is_scalar() {
            let text = field.text()?.trim();
            return Some(match text.parse() {
                Ok(every) => Self { every: Some(every), ..Self::default() },
                _ if text.starts_with('R') => Self { repeat: Some(Repeat::read(field)?), ..Self::default() },
                _ => Self { cron: Some(read_cron(field)?), ..Self::default() },
            });
        }
        let mut fields = field.fields()?;
        let overlaps = [
            ("queue", Overlap::Queue),
            ("skip", Overlap::Skip),
            ("replace", Overlap::Replace),
            ("allow", Overlap::Allow),
        ];
        let misses = [("latest", Missed::Latest), ("all", Missed::All), ("skip", Missed::Skip)];
        let schedule = Self {
            cron: fields.get("cron").and_then(|cron| read_cron(&cron)),
            every: fields.optional("every"),
            repeat: fields.optional("repeat"),
            zone: fields.or_default("zone"),
            start: fields.optional("start"),
            end: fields.optional("end"),
            overlap: fields
                .get("overlap")
                .and_then(|one| one.choice("policy", &overlaps))
                .unwrap_or_default(),
            max_running: fields.number("max_running", 1..=limits::DUE_TIMES as u32),
            missed: fields.get("missed").and_then(|one| one.choice("policy", &misses)).unwrap_or_default(),
        };
        let rules = ["cron", "every", "repeat"].iter().filter(|rule| fields.has(rule)).count();
        fields.finish(&[]);
        let (first, last) = schedule.bounds();
        let (message, hint) = match () {
            _ if rules != 1 => (
                "a schedule has one of `cron`, `every` and `repeat`",
                "write `cron: \"30 2 * * *\"` or `every: 1h`",
            ),
            _ if last < first => ("the schedule ends before it starts", "move `start` or `end`"),
            _ if schedule.overlap == Overlap::Allow && schedule.max_running.is_some() => {
                ("`overlap: allow` has no limit", "remove it, or `max_running`")
            }
            _ => return Some(schedule),
        };
        field.refuse(Invalid::new(message).hint(hint))
    }
}

/// The search for a day that never comes is long, so such a rule is not kept.
fn read_cron(field: &Field) -> Option<Cron> {
    let schedule = Schedule { cron: Some(Cron::read(field)?), ..Schedule::default() };
    let never =
        || field.refuse(Invalid::new("this rule is never due").hint("no month that it names has that day"));
    schedule.next_by_rule(Time(0)).and(schedule.cron).or_else(never)
}

impl PartialEq for Cron {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl FromStr for Cron {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refusal = |reason: &dyn fmt::Display| {
            Invalid::new(format!("{} is not a cron rule: {reason}", quoted(text))).hint(
                "give minute, hour, day, month and weekday, as in `30 2 * * *`; Quartz's has seconds first",
            )
        };
        let fields: Vec<_> = text.split_whitespace().collect();
        if !text.is_ascii() || text.len() > limits::CRON_BYTES {
            return Err(refusal(&"it is too long, or has a character that no field takes"));
        }
        if !(5..=7).contains(&fields.len()) && !text.trim().starts_with('@') {
            let invalid = refusal(&format!("it has {} fields", fields.len()));
            return Err(if fields.len() == 1 {
                refusal(&"it is one word").hint("write `@daily`, an interval such as `1mo`, or five fields")
            } else {
                invalid
            });
        }
        let minutes = fields
            .get(usize::from(fields.len() > 5))
            .and_then(|field| field.split_once('/')?.1.parse::<u32>().ok());
        if let Some(minutes @ 61..) = minutes {
            return Err(
                refusal(&"its minutes begin again each hour").hint(format!("write `every: {minutes}m`"))
            );
        }
        let (is_quartz, text) = (fields.len() > 5, fields.join(" "));
        let parser = CronParser::builder()
            .seconds(if is_quartz { Seconds::Required } else { Seconds::Disallowed })
            .alternative_weekdays(is_quartz)
            .sloppy_ranges(true)
            .fixed_time_rule(FixedTimeRule::NoWildcard);
        let pattern = parser
            .build()
            .parse(&text)
            .map_err(|error| refusal(&error.to_string().to_lowercase().trim_end_matches('.')))?;
        Ok(Self { text, pattern: pattern.into() })
    }
}

impl fmt::Display for Cron {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl FromStr for Repeat {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refusal = || {
            Invalid::new(format!("{} is not an ISO 8601 repeat", quoted(text)))
                .hint("write it as `R10/2027-01-02T08:00:00Z/PT1H`; a number of times needs a start")
        };
        let parts: Vec<_> = text.trim().strip_prefix('R').ok_or_else(refusal)?.splitn(3, '/').collect();
        let ([times, start, period], _) = parts.split_first_chunk().ok_or_else(refusal)?;
        let times = (!times.is_empty())
            .then(|| times.parse().ok().filter(|times| *times > 0).ok_or_else(refusal))
            .transpose()?;
        let start = (!start.is_empty()).then(|| start.parse()).transpose()?;
        if times.is_some() && start.is_none() {
            return Err(refusal());
        }
        Ok(Self { times, start, period: period.parse()? })
    }
}

impl fmt::Display for Repeat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (times, start) =
            (self.times.map(|times| times.to_string()), self.start.map(|start| start.to_string()));
        write!(f, "R{}/{}/{}", times.unwrap_or_default(), start.unwrap_or_default(), self.period.0)
    }
}
