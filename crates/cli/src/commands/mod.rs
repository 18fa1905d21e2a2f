//! One module for each group of commands.

pub mod apply;
pub mod backfill;
pub mod doctor;
pub mod exec;
pub mod gateway;
pub mod get;
pub mod install;
pub mod logs;
pub mod look;
pub mod nodes;
pub mod rollouts;
pub mod run;
pub mod runs;
pub mod schedule;
pub mod server;
pub mod services;
pub mod sim;
pub mod spark_submit;
pub mod tenancy;
pub mod workflows;
