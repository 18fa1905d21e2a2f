//! Instants and lengths of time. The clock itself is read only at the edges.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use crate::problem::quoted;
use crate::{Invalid, written_as_text};

/// Microseconds since 1970, UTC. Written with six decimals always, so that the texts sort as the times do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub i64);

/// Milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Period(pub u64);

written_as_text!(Time, "2027-01-02T08:30:00.000000Z");
written_as_text!(Period, "2h 30m");

impl Time {
    pub fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64)
    }

    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros((self.0 - earlier.0).max(0) as u64)
    }

    /// As `2027-01-02T08:30:00Z`.
    pub fn plain(self) -> String {
        format!("{:.0}", self.timestamp())
    }

    pub fn whole_seconds(self) -> Self {
        Self(self.0 - self.0.rem_euclid(1_000_000))
    }

    pub fn just_before(self) -> Self {
        Self(self.0 - 1)
    }

    pub fn just_after(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn timestamp(self) -> jiff::Timestamp {
        jiff::Timestamp::from_microsecond(self.0).unwrap_or(jiff::Timestamp::MAX)
    }
}

impl From<jiff::Timestamp> for Time {
    fn from(timestamp: jiff::Timestamp) -> Self {
        Self(timestamp.as_microsecond())
    }
}

impl Sub<Period> for Time {
    type Output = Self;

    fn sub(self, period: Period) -> Self {
        Self(self.0.saturating_sub_unsigned(period.0.saturating_mul(1000)))
    }
}

impl Add<Period> for Time {
    type Output = Self;

    fn add(self, period: Period) -> Self {
        Self(self.0.saturating_add_unsigned(period.0.saturating_mul(1000)))
    }
}

impl FromStr for Time {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.parse().map(|time: jiff::Timestamp| time.into()).map_err(|_| {
            Invalid::new(format!("{} is not a time", quoted(text))).hint("write it as `2027-01-02T08:30:00Z`")
        })
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.6}", self.timestamp())
    }
}

impl Period {
    const LONGEST: Self = Self::seconds(100 * 365 * 86_400);

    pub const fn seconds(seconds: u64) -> Self {
        Self(seconds * 1000)
    }

    /// Keeps the two or three figures that a person wants.
    pub fn about(duration: Duration) -> Self {
        let millis = duration.as_millis() as u64;
        let step = match millis {
            0..1000 => 1,
            1000..10_000 => 100,
            10_000..3_600_000 => 1000,
            3_600_000..86_400_000 => 60_000,
            _ => 3_600_000,
        };
        Self((millis + step / 2) / step * step)
    }
}

impl From<Period> for Duration {
    fn from(period: Period) -> Self {
        Self::from_millis(period.0)
    }
}

impl FromStr for Period {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let span = text.trim().parse::<jiff::Span>().ok();
        span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok())
            .and_then(|duration| u64::try_from(duration.as_millis()).ok())
            .map(Self)
            .filter(|period| *period <= Self::LONGEST)
            .ok_or_else(|| {
                Invalid::new(format!("{} is not a duration", quoted(text)))
                    .hint("write it as `90s`, `5m` or `2h 30m`, up to 100 years")
            })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if (1..1000).contains(&self.0) {
            return f.pad(&format!("{}ms", self.0));
        }
        let mut parts = Vec::new();
        let mut rest = self.0;
        for (unit, millis) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000)] {
            if rest >= millis {
                parts.push(format!("{}{unit}", rest / millis));
                rest %= millis;
            }
        }
        if rest > 0 || parts.is_empty() {
            parts.push(format!("{}s", rest as f64 / 1000.0));
        }
        f.pad(&parts.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit() {
        for (text, seconds) in
            [("90s", 90), ("5m", 300), ("2h 30m", 9000), ("1.5h", 5400), ("1d", 86_400), ("0s", 0)]
        {
            assert_eq!(text.parse(), Ok(Period::seconds(seconds)), "{text}");
        }
        for text in ["90", "-5m", "1 month", "soon", ""] {
            assert!(text.parse::<Period>().is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn times_and_periods_read_back_exactly(amount in 0u64..3_000_000_000_000) {
            assert_eq!(Period(amount).to_string().parse(), Ok(Period(amount)));
            assert_eq!(Time(amount as i64 * 997).to_string().parse(), Ok(Time(amount as i64 * 997)));
        }
    }
}
