//! The database. One set of queries serves SQLite and PostgreSQL; only the migrations differ.
//!
//! Calls block. A commit that returns `Ok` is on disk, and one that returns an error may or may not be.

mod conditions;
mod copy;
mod list;
mod migrate;
mod postgres;
mod read;
mod retention;
mod sql;
mod sqlite;
mod tenancy;
mod write;

use std::path::PathBuf;

pub use copy::{Copied, copy};
pub use list::RunFilter;
pub use migrate::FORMAT;
pub use tenancy::{AuditFilter, REFUSALS_KEPT};

pub use self::postgres::{Coordinator, Epoch, Lease, PostgresUrl};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the database has format {found}, and this version of Neap reads up to {FORMAT}; upgrade Neap to open it"
    )]
    NewerFormat { found: i64 },
    #[error("the database holds a record that cannot be read: {0}")]
    Record(#[from] serde_json::Error),
    #[error("{0}")]
    Sqlite(#[from] rusqlite::Error),
    #[error("{0}")]
    Postgres(String),
    /// The connection has failed. The next call makes another.
    #[error("{0}")]
    Disconnected(String),
    #[error("another replica has taken the lead")]
    Deposed,
    #[error("{0}")]
    Unfit(String),
}

impl Error {
    /// Whether the same may well work in a moment, here or on another replica.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Disconnected(_) | Self::Deposed)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(PostgresUrl),
}

/// One connection. Only one should write; others may read beside it.
pub struct Store {
    connection: Box<dyn sql::Connection>,
}

impl Store {
    /// Creates or migrates the database. One of a newer format is refused, and left as it was.
    pub fn open(location: &Location) -> Result<Self> {
        let mut store = Self::connect(location)?;
        store.migrate()?;
        Ok(store)
    }

    /// The leader's connection, which must `load` before it commits. Its commits fail once the epoch is over.
    ///
    /// No other can write to a database that has had a leader.
    pub fn lead(url: &PostgresUrl, epoch: Epoch) -> Result<Self> {
        let mut store = Self { connection: Box::new(postgres::Postgres::connect(url, Some(epoch))?) };
        store.migrate()?;
        Ok(store)
    }

    /// A further connection to a database that `open` has accepted.
    pub fn connect(location: &Location) -> Result<Self> {
        let connection: Box<dyn sql::Connection> = match location {
            Location::Sqlite(path) => Box::new(sqlite::connect(path)?),
            Location::Postgres(url) => Box::new(postgres::Postgres::connect(url, None)?),
        };
        Ok(Self { connection })
    }
}
