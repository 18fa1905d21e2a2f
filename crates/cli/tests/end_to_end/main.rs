//! The built `neap` program, used as people use it, with real processes and real Spark.

mod api;
mod commands;
mod durability;
mod examples;
mod harness;
mod logs;
mod spark;
mod tasks;
mod terminal;
