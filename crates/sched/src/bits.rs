//! A set of small numbers. Sets of classes are made at each step of a decision, so they stay off the heap.

use smallvec::SmallVec;

#[derive(Clone, Debug, Default)]
pub(crate) struct Bits(SmallVec<[u64; 12]>);

impl Bits {
    pub fn from_words(words: impl Iterator<Item = u64>) -> Self {
        Self(words.collect())
    }

    pub fn contains(&self, number: usize) -> bool {
        self.word(number / 64) >> (number % 64) & 1 == 1
    }

    pub fn set(&mut self, number: usize, is_in: bool) {
        if self.0.len() <= number / 64 {
            self.0.resize(number / 64 + 1, 0);
        }
        let word = &mut self.0[number / 64];
        *word = *word & !(1 << (number % 64)) | u64::from(is_in) << (number % 64);
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| *word == 0)
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(one, other)| one & other != 0)
    }

    pub fn and(&self, other: &Self) -> Self {
        Self::from_words(self.0.iter().zip(&other.0).map(|(one, other)| one & other))
    }

    pub fn without(&self, other: &Self) -> Self {
        Self::from_words(self.0.iter().enumerate().map(|(at, word)| word & !other.word(at)))
    }

    pub fn add(&mut self, other: &Self) {
        if self.0.len() < other.0.len() {
            self.0.resize(other.0.len(), 0);
        }
        self.0.iter_mut().zip(&other.0).for_each(|(word, more)| *word |= more);
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(at, word)| members(at, *word))
    }

    /// The members of both, from about `start` and round to before it.
    pub fn common_from<'a>(&'a self, other: &'a Self, start: usize) -> impl Iterator<Item = usize> {
        let length = self.0.len().min(other.0.len());
        let first = start / 64 % length.max(1);
        let words = |range: std::ops::Range<usize>| {
            let words =
                self.0[range.clone()].iter().zip(&other.0[range.clone()]).map(|(one, other)| one & other);
            range.zip(words).filter(|(_, word)| *word != 0)
        };
        let turn = (start % 64) as u32;
        words(first..length).chain(words(0..first)).flat_map(move |(at, word)| {
            members(0, word.rotate_right(turn)).map(move |bit| at * 64 + (bit + turn as usize) % 64)
        })
    }

    fn word(&self, at: usize) -> u64 {
        self.0.get(at).copied().unwrap_or(0)
    }
}

impl PartialEq for Bits {
    fn eq(&self, other: &Self) -> bool {
        (0..self.0.len().max(other.0.len())).all(|at| self.word(at) == other.word(at))
    }
}

fn members(at: usize, mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(at * 64 + bit)
    })
}
