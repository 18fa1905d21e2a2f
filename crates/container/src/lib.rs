//! Runs a task in a container of this machine's Docker or Podman, through the Docker API.
//!
//! The server pulls the image and makes the container. The task's process under the keeper is a *supervisor*, which
//! starts it, relays its output and stops it, so logs, adoption and "at most once" are the keeper's as for any task.
//! The supervisor has the server's rights, and so gets nothing of the task's: it reads only the container's `Note`.

mod containers;
mod credentials;
mod description;
mod engine;
mod exec;
mod images;
mod note;
mod supervisor;
mod turns;
mod volumes;

pub use containers::{Containers, Order};
pub use description::{LOGS, image_of, working_directory};
pub use supervisor::supervise;
pub use volumes::open_to_all;

/// The hidden command of the `neap` program that calls `supervise`, with a note's folder as its argument.
pub const COMMAND: &str = "container";

type Environment = std::collections::BTreeMap<String, String>;
