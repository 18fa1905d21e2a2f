//! The built `neap` program, used as people use it, with real processes and real Spark.

mod access;
mod accounts;
mod api;
mod commands;
mod containers;
mod durability;
mod examples;
mod harness;
mod kubernetes;
mod logs;
mod packages;
#[path = "../../../store/tests/both/postgres_server.rs"]
mod postgres_server;
mod replicas;
mod secrets;
mod services;
mod sharing;
mod spark;
mod tasks;
mod tenant;
mod terminal;
mod tls;
mod values;
mod workflows;
