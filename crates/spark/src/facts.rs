//! What a driver tells Neap about itself: lines of a name and a value. It is the task's own word, so none is trusted.

use std::fmt::Write;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub application: Option<String>,
    /// What a Standalone cluster calls its driver.
    pub driver: Option<String>,
    /// The directory of its event log.
    pub events: Option<String>,
    /// The first page of its web UI, and the key that opens it.
    pub ui: Option<(String, String)>,
    /// Each with the URL of its log.
    pub executors: Vec<(String, String)>,
    pub exit_code: Option<u8>,
}

impl Facts {
    /// Comes before one on a driver's stderr.
    pub const MARK: &str = "neap-fact: ";

    /// A later line wins, and one that is not finished is left out.
    pub fn parse(text: &str) -> Self {
        let mut facts = Self::default();
        let lines = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.split_once(' '));
        for (name, value) in lines {
            let pair = || value.split_once(' ').map(|(one, other)| (one.into(), other.into()));
            match name {
                "application" => facts.application = Some(value.into()),
                "driver" => facts.driver = Some(value.into()),
                "events" => facts.events = Some(value.into()),
                "ui" => facts.ui = pair(),
                "executor" => facts.executors.extend(pair()),
                "exit" => facts.exit_code = value.parse().ok(),
                _ => {}
            }
        }
        facts
    }

    /// Those that still hold once the application has ended, as lines.
    pub fn lasting(&self) -> String {
        let mut lines = String::new();
        for (name, value) in
            [("application", &self.application), ("driver", &self.driver), ("events", &self.events)]
        {
            value.iter().for_each(|value| _ = writeln!(lines, "{name} {value}"));
        }
        lines
    }
}
