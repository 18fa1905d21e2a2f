//! One module for each group of commands.

pub mod apply;
pub mod doctor;
pub mod get;
pub mod logs;
pub mod nodes;
pub mod run;
pub mod runs;
pub mod server;
pub mod sim;
pub mod spark_submit;
pub mod tenancy;
