//! Resources as a row of numbers: CPU, memory, and then the named ones in the order that they were met.

use std::array::from_fn;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use neap_spec::{Cpu, Memory, Name, Resources, limits};

/// The last stands for every name beyond the limit. No node has any of it.
pub(crate) const WIDTH: usize = 2 + limits::NAMED_RESOURCES + 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Vector(pub [u64; WIDTH]);

impl Vector {
    pub const ZERO: Self = Self([0; WIDTH]);
    /// Large enough that nothing reaches it, and small enough to add to.
    pub const UNLIMITED: Self = Self([u64::MAX >> 2; WIDTH]);

    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self(from_fn(|at| combine(self.0[at], other.0[at])))
    }

    pub fn min(self, other: Self) -> Self {
        self.zip(other, u64::min)
    }

    pub fn max(self, other: Self) -> Self {
        self.zip(other, u64::max)
    }

    pub fn times(self, count: u32) -> Self {
        Self(self.0.map(|amount| amount.saturating_mul(count.into())))
    }

    pub fn fits_in(&self, room: &Self) -> bool {
        self.0.iter().zip(&room.0).all(|(asked, free)| asked <= free)
    }

    /// How many of `size` there is room for.
    pub fn holds(&self, size: &Self) -> u64 {
        self.0
            .iter()
            .zip(&size.0)
            .filter_map(|(room, each)| room.checked_div(*each))
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Whether there is a resource of which both have some.
    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(one, other)| *one > 0 && *other > 0)
    }

    pub fn first_resource(&self) -> Option<usize> {
        self.0.iter().position(|amount| *amount > 0)
    }

    /// Its largest fraction of `whole`, among the resources that `whole` has.
    pub fn share_of(&self, whole: &Self) -> f64 {
        let amounts = self.0.iter().zip(&whole.0).filter(|(part, whole)| **part > 0 && **whole > 0);
        amounts.map(|(part, whole)| *part as f64 / *whole as f64).fold(0.0, f64::max)
    }
}

impl Add for Vector {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

/// Stops at zero: a node or a limit may shrink beneath what is in use.
impl Sub for Vector {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

impl AddAssign for Vector {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Vector {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl std::iter::Sum for Vector {
    fn sum<I: Iterator<Item = Self>>(vectors: I) -> Self {
        vectors.fold(Self::ZERO, Add::add)
    }
}

/// The names of the resources beyond CPU and memory. Only nodes bring new ones, so tenants cannot use them up.
#[derive(Default)]
pub(crate) struct Dimensions(Vec<Name>);

impl Dimensions {
    pub fn learn(&mut self, resources: &Resources) {
        for name in resources.named.keys() {
            if self.position(name).is_none() && self.0.len() < limits::NAMED_RESOURCES {
                self.0.push(name.clone());
            }
        }
    }

    pub fn position(&self, name: &Name) -> Option<usize> {
        self.0.iter().position(|known| known == name).map(|at| at + 2)
    }

    pub fn vector(&self, resources: &Resources) -> Vector {
        let mut vector = Vector::ZERO;
        (vector.0[0], vector.0[1]) = (resources.cpu.0, resources.memory.0);
        for (name, amount) in &resources.named {
            vector.0[self.position(name).unwrap_or(WIDTH - 1)] += amount;
        }
        vector
    }

    pub fn resources(&self, vector: Vector) -> Resources {
        let named =
            self.0.iter().cloned().zip(vector.0[2..].iter().copied()).filter(|(_, amount)| *amount > 0);
        Resources { cpu: Cpu(vector.0[0]), memory: Memory(vector.0[1]), named: named.collect() }
    }

    /// What the resource at a position is called, and an amount of it, for people.
    pub fn describe(&self, position: usize, amount: u64) -> (String, String) {
        match position {
            0 => ("CPU".into(), Cpu(amount).to_string()),
            1 => ("memory".into(), Memory(amount).rounded()),
            _ => (
                self.0.get(position - 2).map_or("a named resource".into(), Name::to_string),
                amount.to_string(),
            ),
        }
    }
}
