//! Amounts of CPU and memory, and weights. All are integers inside, so that accounts add up exactly.

use std::fmt;
use std::str::FromStr;

use crate::problem::quoted;
use crate::{Invalid, written_as_text};

/// Thousandths of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cpu(pub u64);

/// Bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Memory(pub u64);

/// A queue's claim beside its siblings', in thousandths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Weight(pub u64);

written_as_text!(Cpu, "0.5");
written_as_text!(Memory, "512Mi");
written_as_text!(Weight, "2");

/// Splits `1.5 Gi` into its number and its unit.
fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    if let Some(number) = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0) {
        return Some((number, ""));
    }
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim_start()))
}

/// Rounds, but never a small amount down to none.
fn whole(amount: f64, most: u64) -> Option<u64> {
    (amount <= most as f64).then(|| (amount.round() as u64).max((amount > 0.0).into()))
}

fn thousandths(amount: u64, f: &mut fmt::Formatter) -> fmt::Result {
    f.pad(&(amount as f64 / 1000.0).to_string())
}

impl Cpu {
    pub const fn cores(cores: u64) -> Self {
        Self(cores * 1000)
    }
}

impl FromStr for Cpu {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let millicores = match number_and_unit(text) {
            Some((cores, "")) => Some(cores * 1000.0),
            Some((millicores, "m")) => Some(millicores),
            _ => None,
        };
        millicores.and_then(|amount| whole(amount, Self::cores(1_000_000_000).0)).map(Self).ok_or_else(|| {
            Invalid::new(format!("{} is not an amount of CPU", quoted(text)))
                .hint("write it as `2`, `0.5` or `500m`")
        })
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        thousandths(self.0, f)
    }
}

impl Memory {
    const PREFIXES: [&str; 6] = ["", "K", "M", "G", "T", "P"];

    pub const fn mib(mib: u64) -> Self {
        Self(mib << 20)
    }

    /// To three figures or so, for people; `Display` is exact.
    pub fn rounded(self) -> String {
        let power = (self.0.max(1).ilog2() as usize / 10).min(Self::PREFIXES.len() - 1);
        let tenths = (self.0 as f64 / (1u64 << (10 * power)) as f64 * 10.0).round();
        format!("{}{}", tenths / 10.0, Self::unit(power))
    }

    fn unit(power: usize) -> String {
        if power == 0 { "B".into() } else { format!("{}i", Self::PREFIXES[power]) }
    }
}

impl FromStr for Memory {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refusal = || {
            Invalid::new(format!("{} is not an amount of memory", quoted(text)))
                .hint("write it as `512Mi` or `4Gi`")
        };
        let (number, unit) = number_and_unit(text).ok_or_else(refusal)?;
        if unit.is_empty() {
            let hint = format!("say which, as in `{number}Mi` or `{number}Gi`");
            return Err(Invalid::new(format!("{} has no unit", quoted(text))).hint(hint));
        }
        let unit = unit.to_ascii_uppercase();
        let spells = |prefix: &&str| match unit.strip_prefix(prefix) {
            Some("B") => true,
            Some("" | "I" | "IB") => !prefix.is_empty(),
            _ => false,
        };
        let power = Self::PREFIXES.iter().position(spells).ok_or_else(refusal)?;
        whole(number * (1u64 << (10 * power)) as f64, 8 << 50).map(Self).ok_or_else(refusal)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() as usize / 10).min(5) };
        f.pad(&format!("{}{}", self.0 >> (10 * power), Self::unit(power)))
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self(1000)
    }
}

impl FromStr for Weight {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let weight = number_and_unit(text).filter(|(_, unit)| unit.is_empty());
        weight.and_then(|(weight, _)| whole(weight * 1000.0, 1_000_000_000_000)).map(Self).ok_or_else(|| {
            Invalid::new(format!("{} is not a weight", quoted(text)))
                .hint("give a number from 0 to a billion")
        })
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        thousandths(self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_binary_in_every_spelling() {
        for text in ["512m", "512M", "512Mi", "512mb", "512 MiB", "0.5g", "524288k"] {
            assert_eq!(text.parse(), Ok(Memory::mib(512)), "{text}");
        }
        for text in ["512", "", "Gi", "-1g", "1,5g", "4 gigs", "1e3m", "4i", "99999p"] {
            assert!(text.parse::<Memory>().is_err(), "{text}");
        }
        assert_eq!(Memory(25_282_318_336).rounded(), "23.5Gi");
    }

    #[test]
    fn cpu_is_cores_or_millicores() {
        for (text, millicores) in
            [("2", 2000), ("0.5", 500), (".5", 500), ("5e-1", 500), ("500m", 500), ("0.0001", 1)]
        {
            assert_eq!(text.parse(), Ok(Cpu(millicores)));
        }
        for text in ["two", "0,5", "-1", "2M", "NaN", "1.2.3"] {
            assert!(text.parse::<Cpu>().is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn amounts_read_back_exactly(amount in 0u64..1_000_000_000_000, shift in 0u32..13) {
            assert_eq!(Cpu(amount).to_string().parse(), Ok(Cpu(amount)));
            assert_eq!(Weight(amount).to_string().parse(), Ok(Weight(amount)));
            assert_eq!(Memory(amount << shift).to_string().parse(), Ok(Memory(amount << shift)));
        }
    }
}
