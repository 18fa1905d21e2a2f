//! Names for DNS. One that would not do as it is, or could be taken for another, gets a hash. No plain one has `--`.

use crate::container::is_label;
use crate::{FullPath, QueuePath};

/// Kubernetes allows 63 characters, and an instance's names add to its service's.
const LONGEST: usize = 40;

/// FNV-1a, which no release of a library can change.
fn hashed(text: &str, whole: &str) -> String {
    let hash = whole.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    let lower = text.to_lowercase();
    let words: Vec<_> =
        lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let stem: String =
        words.join("-").trim_start_matches(|c: char| !c.is_ascii_lowercase()).chars().take(26).collect();
    format!("{}--{:012x}", if stem.is_empty() { "x" } else { stem.trim_end_matches('-') }, hash >> 16)
}

fn is_plain(text: &str) -> bool {
    is_label(text) && !text.contains("--")
}

impl FullPath {
    /// Its path backwards, as `web.search.retail`. The top-level name `ui` is kept for Spark's.
    pub fn host(&self) -> String {
        let label = |(depth, part): (usize, &str)| {
            if is_plain(part) && (depth, part) != (0, "ui") { part.into() } else { hashed(part, part) }
        };
        let mut labels: Vec<_> =
            self.queue.as_str().split('/').chain([self.name.as_str()]).enumerate().map(label).collect();
        labels.reverse();
        labels.join(".")
    }

    /// One word that nothing else in its tenant has. Runs' own objects begin with their ids.
    pub fn label_in(&self, tenant: &QueuePath) -> String {
        let name = self.name.as_str();
        let is_like_a_run = name.split('-').next().is_some_and(|first| first.parse::<crate::RunId>().is_ok());
        let is_own = self.queue == *tenant
            && is_plain(name)
            && name.len() <= LONGEST
            && name.starts_with(|c: char| c.is_ascii_lowercase())
            && !is_like_a_run;
        if is_own { name.into() } else { hashed(name, &self.to_string()) }
    }
}
