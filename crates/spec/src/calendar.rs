//! Time zones, times as people type them, and steps of the calendar.

use std::fmt;
use std::str::FromStr;

use jiff::Span;
use jiff::civil::{Date, DateTime};
use jiff::tz::{AmbiguousOffset, TimeZone};

use crate::problem::quoted;
use crate::{Invalid, Time, written_as_text};

#[derive(Clone, Debug, PartialEq)]
pub struct Zone(pub(crate) TimeZone);

/// A whole day or a time on the wall, in a zone that is given elsewhere, or else an instant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    Day(Date),
    Clock(DateTime),
    Exact(Time),
}

/// Days and longer go by the calendar, and the rest by elapsed time.
#[derive(Clone, Copy, Debug)]
pub struct Interval(pub(crate) Span);

written_as_text!(Zone, "Asia/Shanghai");
written_as_text!(Moment, "2027-01-02");
written_as_text!(Interval, "15m");

impl Zone {
    pub(crate) fn clock(&self, time: Time) -> DateTime {
        self.0.to_datetime(time.timestamp())
    }

    /// A time that a change of the clocks skips is the end of the gap, and one that it repeats is the first.
    pub(crate) fn time(&self, clock: DateTime) -> Option<Time> {
        let found = self.0.to_ambiguous_timestamp(clock);
        let instant = match found.offset() {
            AmbiguousOffset::Gap { .. } => self.0.following(found.earlier().ok()?).next()?.timestamp(),
            _ => found.earlier().ok()?,
        };
        Some(instant.into())
    }

    /// As `2027-01-02 08:30:00`.
    pub fn show(&self, time: Time) -> String {
        self.clock(time).strftime("%F %T").to_string()
    }
}

impl Default for Zone {
    fn default() -> Self {
        Self(TimeZone::UTC)
    }
}

impl FromStr for Zone {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        TimeZone::get(text.trim()).map(Self).map_err(|_| {
            Invalid::new(format!("{} is not a time zone", quoted(text)))
                .hint("give a name such as `Europe/Berlin` or `UTC`")
        })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

impl Moment {
    pub fn first(self, zone: &Zone) -> Time {
        match self {
            Self::Day(day) => Self::Clock(day.into()).first(zone),
            Self::Clock(clock) => zone.time(clock).unwrap_or(jiff::Timestamp::MAX.into()),
            Self::Exact(time) => time,
        }
    }

    pub fn last(self, zone: &Zone) -> Time {
        match self {
            Self::Day(day) => Self::Day(day.tomorrow().unwrap_or(day)).first(zone).just_before(),
            _ => self.first(zone),
        }
    }
}

impl FromStr for Moment {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let on_the_wall = |clock: DateTime| match text.contains(['T', 't', ' ']) {
            true => Self::Clock(clock),
            false => Self::Day(clock.date()),
        };
        text.parse().map(Self::Exact).or_else(|_| text.parse().map(on_the_wall)).map_err(|_| {
            Invalid::new(format!("{} is not a date or a time", quoted(text)))
                .hint("write it as `2027-01-02`, `2027-01-02T08:30` or `2027-01-02T08:30:00Z`")
        })
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Day(day) => day.fmt(f),
            Self::Clock(clock) => clock.fmt(f),
            Self::Exact(time) => time.timestamp().fmt(f),
        }
    }
}

impl Interval {
    /// Months are taken at their average.
    pub(crate) fn about_seconds(self) -> i64 {
        let span = self.0;
        let months = i64::from(span.get_years()) * 12 + i64::from(span.get_months());
        let days = i64::from(span.get_weeks()) * 7 + i64::from(span.get_days());
        let minutes = (days * 24 + i64::from(span.get_hours())) * 60 + span.get_minutes();
        months * 2_629_746 + minutes * 60 + span.get_seconds()
    }

    /// `times` of it after `anchor`, or before.
    pub(crate) fn step(self, anchor: Moment, times: i64, zone: &Zone) -> Option<Time> {
        let span = self.0;
        if span.get_years() == 0 && span.get_months() + span.get_weeks() + span.get_days() == 0 {
            let micros = self.about_seconds().checked_mul(times)?.checked_mul(1_000_000)?;
            return jiff::Timestamp::from_microsecond(anchor.first(zone).0.checked_add(micros)?)
                .ok()
                .map(Time::from);
        }
        let clock = match anchor {
            Moment::Day(day) => day.into(),
            Moment::Clock(clock) => clock,
            Moment::Exact(time) => zone.clock(time),
        };
        zone.time(clock.checked_add(span.checked_mul(times).ok()?).ok()?)
    }
}

impl PartialEq for Interval {
    fn eq(&self, other: &Self) -> bool {
        self.0.fieldwise() == other.0.fieldwise()
    }
}

impl FromStr for Interval {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_whole = |Self(span): &Self| {
            span.get_milliseconds() | span.get_microseconds() | span.get_nanoseconds() == 0
        };
        let interval = text.trim().parse().map(Self).ok().filter(is_whole);
        interval.filter(|interval| (1..100 * 366 * 86_400).contains(&interval.about_seconds())).ok_or_else(
            || {
                Invalid::new(format!("{} is not an interval", quoted(text)))
                    .hint("write whole seconds or more, as `30s`, `15m`, `1d`, `2w`, `1mo` or `PT1H`")
            },
        )
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}
