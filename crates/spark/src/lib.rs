//! Spark's sizing and command line. Pure: finding and starting Spark is the runners' work.

mod command;
mod sizing;

pub use command::{LocalMode, log_configuration};
pub use sizing::LocalSize;

/// What a task gets if it names no version and there is no `SPARK_HOME`.
pub const DEFAULT_VERSION: &str = "4.1";
