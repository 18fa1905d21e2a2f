//! What replicas settle through the database: who leads, by the database's clock, and the facts that they share.

use std::fmt;
use std::time::Duration;

use super::{Postgres, PostgresUrl};
use crate::sql::Row;
use crate::sql::Value::{self, Number, Text};
use crate::{Error, Result};

/// A renewal that hangs must leave time for another.
const PATIENCE: Duration = Duration::from_secs(2);

/// The first value stays.
pub(crate) const PROPOSE: &str =
    "INSERT INTO facts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = facts.value RETURNING value";

/// Of one leader's term. It is never below the time of the takeover in milliseconds, so that it rises even in a
/// database that was restored from a backup: the keeper remembers the highest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub epoch: Epoch,
    pub holder: String,
}

/// A connection of its own, so that no commit delays a renewal.
pub struct Coordinator(Postgres);

impl Epoch {
    pub(super) fn value(self) -> Value<'static> {
        Number(self.0 as i64)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn milliseconds(duration: Duration) -> Value<'static> {
    Number(duration.as_millis() as i64)
}

impl Coordinator {
    /// To a database that `Store::open` has accepted.
    pub fn connect(url: &PostgresUrl) -> Result<Self> {
        Postgres::with_patience(url, PATIENCE).map(Self)
    }

    /// `None` if it has run out or was given up.
    pub fn lease(&mut self) -> Result<Option<Lease>> {
        let rows = self.0.ask("SELECT epoch, holder FROM lease WHERE expires > clock_timestamp()", &[])?;
        rows.first()
            .map(|row| Ok(Lease { epoch: Epoch(row.number(0)? as u64), holder: row.text(1)?.into() }))
            .transpose()
    }

    /// Begins a new epoch, unless another holder's lease still runs.
    pub fn take(&mut self, holder: &str, duration: Duration) -> Result<Option<Epoch>> {
        let rows = self.0.write_unfenced(
            "UPDATE lease SET holder = $1, expires = clock_timestamp() + $2::BIGINT * INTERVAL '1 ms',
                 epoch = greatest(epoch + 1, (extract(EPOCH FROM clock_timestamp()) * 1000)::BIGINT)
             WHERE expires <= clock_timestamp() OR holder = $1 RETURNING epoch",
            &[Text(holder), milliseconds(duration)],
        )?;
        rows.first().map(|row| Ok(Epoch(row.number(0)? as u64))).transpose()
    }

    pub fn renew(&mut self, epoch: Epoch, duration: Duration) -> Result<()> {
        self.as_leader(
            "UPDATE lease SET expires = clock_timestamp() + $2::BIGINT * INTERVAL '1 ms'
             WHERE epoch = $1 AND holder IS NOT NULL RETURNING epoch",
            &[epoch.value(), milliseconds(duration)],
        )
    }

    /// Lets another take it at once. It does nothing if another has.
    pub fn release(&mut self, epoch: Epoch) -> Result<()> {
        let release =
            "UPDATE lease SET holder = NULL, expires = '-infinity', writer = writer + 1 WHERE epoch = $1";
        self.0.write_unfenced(release, &[epoch.value()]).map(drop)
    }

    /// Tells this database from any other, under whatever URL.
    pub fn id(&mut self) -> Result<String> {
        Ok(self.fact("id")?.unwrap_or_default())
    }

    pub fn fact(&mut self, name: &str) -> Result<Option<String>> {
        let rows = self.0.ask("SELECT value FROM facts WHERE name = $1", &[Text(name)])?;
        rows.first().map(|row| Ok(row.text(0)?.into())).transpose()
    }

    /// Gives the fact's value, which is this one only if it had none.
    pub fn propose(&mut self, name: &str, value: &str) -> Result<String> {
        let rows = self.0.write_unfenced(PROPOSE, &[Text(name), Text(value)])?;
        Ok(rows.first().map_or(Ok(value), |row| row.text(0))?.into())
    }

    /// Only the leader may change a fact.
    pub fn replace(&mut self, epoch: Epoch, name: &str, value: &str) -> Result<()> {
        self.as_leader(
            "INSERT INTO facts SELECT $2, $3 FROM lease WHERE epoch = $1 FOR SHARE
             ON CONFLICT (name) DO UPDATE SET value = $3 RETURNING name",
            &[epoch.value(), Text(name), Text(value)],
        )
    }

    fn as_leader(&mut self, statement: &str, values: &[Value]) -> Result<()> {
        self.0.write_unfenced(statement, values)?.first().map(drop).ok_or(Error::Deposed)
    }
}
