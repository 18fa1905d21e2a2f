//! Spark's settings, precedence, sizing and command line. Pure: finding and starting Spark is the runners' work.

mod application;
mod arguments;
mod conf;
mod facts;
pub mod helpers;
mod outside;
pub mod pods;
pub mod presets;
pub mod secrecy;
mod sizing;
pub mod submit;

pub use application::{Application, Context};
pub use arguments::{java_options, log_configuration};
pub use conf::{Conf, parse_properties};
pub use facts::Facts;

/// What a task gets if it names no version and there is no `SPARK_HOME`.
pub const DEFAULT_VERSION: &str = "4.1";
