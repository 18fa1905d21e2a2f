//! Runs tasks on this machine, under Linux.
//!
//! The `keeper` is a small process of its own that spawns every task, owns its pipes and holds its exit,
//! so that tasks outlive the server. The `Runner` is the server's side: it prepares each task's
//! directory, talks to the keeper, and collects what the task leaves.

mod accounts;
pub mod enter;
mod environment;
pub mod keeper;
pub mod log_files;
mod machine;
mod places;
mod ports;
mod protocol;
mod runner;
mod spark;
mod system;

pub use accounts::find_account;
pub use environment::inherited_environment;
pub use machine::{machine_size, wait_for_exit};
pub use places::{Places, SocketPath, remove_directory};
pub use ports::{Ports, is_port_free};
pub use runner::{
    Config, Inspector, Runner, Secrets, Values, check_output, check_values, lay_into, read_values,
    write_config,
};
pub use spark::remains::{facts as read_facts, launch as noted_launch, note_launch};
pub use spark::{Release, conf_directory, read_spark_env};
pub use system::{keep_freed_memory, own_program_detached, raise_open_files};

/// To the keeper's child this is Neap itself, whatever has become of its file and whoever may reach that.
const OWN_PROGRAM: &str = "/proc/self/exe";
