//! The applications. Each prints how many threads Spark gave it, and then a result that never varies.
//! None may be part of a standby's warm-up or of the archive's training.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::install;
use crate::benchmark::Setting;
use crate::timing;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job {
    pub name: &'static str,
    pub arguments: &'static [&'static str],
}

pub const WORDS: Job = Job { name: "word count", arguments: &["count_words.py"] };
pub const PI: Job = Job { name: "Pi", arguments: &["--class", "Pi", "pi.jar"] };
pub const Q1: Job = Job { name: "Q1", arguments: &["run_query.py", "q1.sql"] };
pub const Q5: Job = Job { name: "Q5", arguments: &["run_query.py", "q5.sql"] };
pub const Q18: Job = Job { name: "Q18", arguments: &["run_query.py", "q18.sql"] };
pub const LONG: Job = Job { name: "the long job", arguments: &["run_query.py", "long.sql"] };

const SOURCES: [(&str, &str); 6] = [
    ("count_words.py", include_str!("jobs/count_words.py")),
    ("Pi.java", include_str!("jobs/Pi.java")),
    ("run_query.py", include_str!("jobs/run_query.py")),
    ("q1.sql", include_str!("jobs/q1.sql")),
    ("q5.sql", include_str!("jobs/q5.sql")),
    ("q18.sql", include_str!("jobs/q18.sql")),
];

/// So that the long job takes minutes however many cores there are.
pub fn long_jobs_rows(setting: &Setting) -> usize {
    setting.cores * setting.scale(140_000_000, 2_000_000)
}

/// Makes the directory that all are submitted from.
pub fn lay_out(setting: &Setting, directory: &Path) -> Result<()> {
    fs::create_dir(directory)?;
    SOURCES.iter().try_for_each(|(name, source)| fs::write(directory.join(name), source))?;
    let long = include_str!("jobs/long.sql").replace("$ROWS", &long_jobs_rows(setting).to_string());
    fs::write(directory.join("long.sql"), long)?;
    std::os::unix::fs::symlink(install::tables(&setting.tools), directory.join("tpch"))?;
    // The package has no jar of examples.
    let mut javac = Command::new("javac");
    javac.args(["-proc:none", "-cp"]).arg(install::home(&setting.tools).join("jars/*"));
    timing::run(javac.arg("Pi.java").current_dir(directory))?;
    timing::run(Command::new("jar").args(["cf", "pi.jar", "Pi.class"]).current_dir(directory)).map(drop)
}
