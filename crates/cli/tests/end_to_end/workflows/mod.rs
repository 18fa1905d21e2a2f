//! Schedules, control flow, repairs, notifications and retention.

mod definitions;
mod night;
mod notifications;
mod receivers;
mod retention;
mod schedules;
mod steps;

use serde_json::Value;

use crate::harness::{Neap, until};

impl Neap {
    /// The oldest first.
    pub fn runs_of(&self, name: &str) -> Vec<Value> {
        self.json(&format!("get runs --of {name}")).as_array().unwrap().iter().rev().cloned().collect()
    }

    #[track_caller]
    pub fn until_why(&self, run: &str, text: &str) {
        until(|| self.ok(&format!("why {run}")).contains(text));
    }
}
