//! The time that a run is for, and what templates can make of it.

use serde::{Deserialize, Serialize};

use crate::problem::quoted;
use crate::{Interval, Invalid, Moment, Time, Zone};

pub(crate) const DATES: [&str; 4] = ["date", "due_time", "interval_start", "interval_end"];

/// Its interval runs from the due time before it up to its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Due {
    pub time: Time,
    pub interval_start: Time,
    pub zone: Zone,
}

impl Due {
    /// Of a run that has no schedule.
    pub fn at(time: Time) -> Self {
        Self { time, interval_start: time, zone: Zone::default() }
    }

    pub fn date(&self) -> String {
        self.zone.clock(self.time).date().to_string()
    }

    /// Works out such as `date - 1d | '%Y%m%d'`. `None` if it does not begin with one of `DATES`.
    pub fn evaluate(&self, expression: &str) -> Option<Result<String, Invalid>> {
        let (sum, format) =
            expression.split_once('|').map_or((expression, None), |(sum, format)| (sum, Some(format.trim())));
        let (name, shifts) = sum.split_at(sum.find(['+', '-']).unwrap_or(sum.len()));
        let start = match name.trim() {
            "date" => Moment::Day(self.zone.clock(self.time).date()),
            "due_time" | "interval_end" => Moment::Exact(self.time),
            "interval_start" => Moment::Exact(self.interval_start),
            _ => return None,
        };
        Some(self.shift(start, shifts).and_then(|time| {
            match (format, start) {
                (Some(format), _) => self.format(time, crate::template::literal(format).unwrap_or(format)),
                (None, Moment::Day(_))
                    if time != Moment::Day(self.zone.clock(time).date()).first(&self.zone) =>
                {
                    Err(Invalid::new("a date moves by whole days")
                        .hint("a month is `1mo`; for hours and minutes, use `due_time`"))
                }
                (None, Moment::Day(_)) => Ok(self.zone.clock(time).date().to_string()),
                (None, _) => Ok(time.plain()),
            }
        }))
    }

    fn shift(&self, mut moment: Moment, mut shifts: &str) -> Result<Time, Invalid> {
        while let Some((sign, rest)) = shifts.split_at_checked(1) {
            let interval;
            (interval, shifts) = rest.split_at(rest.find(['+', '-']).unwrap_or(rest.len()));
            let time =
                interval.parse::<Interval>()?.step(moment, if sign == "-" { -1 } else { 1 }, &self.zone);
            moment = Moment::Exact(time.ok_or_else(|| Invalid::new("this date is out of range"))?);
        }
        Ok(moment.first(&self.zone))
    }

    fn format(&self, time: Time, format: &str) -> Result<String, Invalid> {
        let formatted =
            jiff::fmt::strtime::format(format, &time.timestamp().to_zoned_datetime(self.zone.0.clone()));
        formatted.ok().filter(|_| format.contains('%')).ok_or_else(|| {
            Invalid::new(format!("{} is not a format of dates", quoted(format)))
                .hint("write it as strftime takes it, such as `'%Y%m%d'`")
        })
    }
}
