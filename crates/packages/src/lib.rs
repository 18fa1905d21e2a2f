//! Packages: what `files` names by a URL, and archives.
//!
//! Only the command line downloads, with its user's rights, so the server never fetches what a tenant names.
//! Only runners unpack, and they trust no archive.

mod archive;
mod cache;
mod download;
mod tree;

pub use cache::{Cache, Unpacked};
pub use download::{download, list};
