//! Runs tasks as pods, and is their scheduler.
//!
//! Every pod goes one way: it is made unbound, Neap sees it as admission left it, its UID is committed, and only then is
//! it bound, on that UID. So an attempt starts at most once, whoever leads. A pod is deleted only once its end and its
//! output are stored.
//!
//! `objects`, `seen`, `verdict`, `nodes` and `applicants` are pure. The `runner` watches the cluster and gives each
//! attempt a task of its own. The `courier` is this program inside a pod, which brings files and takes outputs.

mod api;
mod applicants;
pub mod courier;
mod doctor;
mod nodes;
mod objects;
mod runner;
mod seen;
mod verdict;
mod watch;

pub use runner::{Config, Inspector, start, store_home};
