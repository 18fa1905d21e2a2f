//! Hides secrets in output, however the reads split them. The cost is linear in the output, whatever it holds.

use serde::{Deserialize, Serialize};

const MARK: &[u8] = b"***";

/// For one stream. It holds back whatever could be the start of a secret.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Mask {
    searches: Vec<Search>,
    /// Each byte, and whether it is part of a secret.
    held: Vec<(u8, bool)>,
    is_in_secret: bool,
}

/// Knuth, Morris and Pratt's, which can stop after any byte.
#[derive(Clone, Serialize, Deserialize)]
struct Search {
    secret: Vec<u8>,
    /// For each length of a match, that of the next shorter one that ends at the same place.
    fallback: Vec<usize>,
    matched: usize,
}

impl Search {
    fn new(secret: &[u8]) -> Self {
        let mut search = Self { secret: secret.into(), fallback: vec![0, 0], matched: 0 };
        for byte in &secret[1..] {
            search.step(*byte);
            search.fallback.push(search.matched);
        }
        Self { matched: 0, ..search }
    }

    fn step(&mut self, byte: u8) {
        while self.matched > 0 && self.secret[self.matched] != byte {
            self.matched = self.fallback[self.matched];
        }
        self.matched += usize::from(self.secret[self.matched] == byte);
    }
}

impl Mask {
    pub fn new(secrets: &[String]) -> Self {
        let searches = secrets.iter().filter(|secret| !secret.is_empty());
        let searches = searches.map(|secret| Search::new(secret.as_bytes())).collect();
        Self { searches, held: Vec::new(), is_in_secret: false }
    }

    /// Returns what can be shown now.
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        let start = self.held.len();
        self.held.extend(bytes.iter().map(|byte| (*byte, false)));
        for search in &mut self.searches {
            let mut hidden_to = 0;
            for (end, byte) in (start + 1..).zip(bytes) {
                search.step(*byte);
                if search.matched == search.secret.len() {
                    let from = hidden_to.max(end - search.matched);
                    self.held[from..end].iter_mut().for_each(|(_, is_secret)| *is_secret = true);
                    (hidden_to, search.matched) = (end, search.fallback[search.matched]);
                }
            }
        }
        self.release(self.searches.iter().map(|search| search.matched).max().unwrap_or(0))
    }

    /// Returns what was held back, at the end of the stream.
    pub fn finish(&mut self) -> Vec<u8> {
        self.searches.iter_mut().for_each(|search| search.matched = 0);
        self.release(0)
    }

    fn release(&mut self, kept: usize) -> Vec<u8> {
        let mut shown = Vec::with_capacity(self.held.len());
        for (byte, is_secret) in self.held.drain(..self.held.len() - kept) {
            match (is_secret, std::mem::replace(&mut self.is_in_secret, is_secret)) {
                (false, _) => shown.push(byte),
                (true, false) => shown.extend_from_slice(MARK),
                (true, true) => {}
            }
        }
        shown
    }
}

impl std::fmt::Debug for Mask {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Mask").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::Mask;

    #[test]
    fn secrets_are_hidden_wherever_the_reads_end() {
        let secrets = ["abab", "babc", "two\nlines", "x"].map(String::from);
        let output = b"aabababc, aba, x two\nlines two\nlin";
        for size in 1..=output.len() {
            let mut mask = Mask::new(&secrets);
            let mut shown: Vec<_> = output.chunks(size).flat_map(|read| mask.feed(read)).collect();
            shown.extend(mask.finish());
            assert_eq!(String::from_utf8(shown).unwrap(), "a***, aba, *** *** two\nlin", "reads of {size}");
        }
    }

    #[test]
    fn only_a_possible_start_is_held_back() {
        assert_eq!(Mask::new(&["hunter2".into()]).feed(b"a line\nhun"), b"a line\n");
    }
}
