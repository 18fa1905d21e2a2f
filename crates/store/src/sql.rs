//! The little that a database must do, and the helpers that the queries are written with.

use serde::de::DeserializeOwned;

use crate::{Result, Store};

/// For a `$1` in a query. Columns are BIGINT or TEXT, which both databases treat alike.
#[derive(Clone, Copy, Hash)]
pub(crate) enum Value<'a> {
    Number(i64),
    Text(&'a str),
    Null,
}

pub(crate) trait Row {
    fn number(&self, column: usize) -> Result<i64>;
    fn text(&self, column: usize) -> Result<&str>;
    fn value(&self, column: usize) -> Result<Value<'_>>;
}

pub(crate) struct Dialect {
    /// The one at position `n` leads from format `n` to `n + 1`.
    pub migrations: [&'static str; crate::FORMAT as usize],
    pub list_tables: &'static str,
}

#[derive(Clone, Copy)]
pub(crate) enum Access {
    /// Sees one instant.
    Read,
    Write,
    /// One at a time, even in an empty database.
    Migrate,
}

pub(crate) trait Connection: Send {
    fn dialect(&self) -> &'static Dialect;
    /// Called once the format is known to be ours; until then, nothing may be written.
    fn allow_writing(&mut self) -> Result<()>;
    fn script(&mut self, statements: &str) -> Result<()>;
    fn query(
        &mut self,
        statement: &str,
        values: &[Value],
        each: &mut dyn FnMut(&dyn Row) -> Result<()>,
    ) -> Result<()>;
    /// Within a transaction. It may be put off, and its error with it, until the next query or the commit.
    fn execute(&mut self, statement: &str, values: &[Value]) -> Result<()>;
    fn begin(&mut self, access: Access) -> Result<()>;
    fn commit(&mut self) -> Result<()>;
    fn roll_back(&mut self);
    /// Makes sure that no write that was sent before now, by anybody, is stored later.
    fn shut_out_earlier_writes(&mut self) -> Result<()>;
}

impl Store {
    pub(crate) fn execute(&mut self, statement: &str, values: &[Value]) -> Result<()> {
        self.connection.execute(statement, values)
    }

    pub(crate) fn rows<T>(
        &mut self,
        query: &str,
        values: &[Value],
        read: impl Fn(&dyn Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.connection.query(query, values, &mut |row| read(row).map(|row| rows.push(row)))?;
        Ok(rows)
    }

    /// For a query that selects one column of JSON.
    pub(crate) fn records<T: DeserializeOwned>(&mut self, query: &str, values: &[Value]) -> Result<Vec<T>> {
        self.rows(query, values, |row| Ok(serde_json::from_str(row.text(0)?)?))
    }

    pub(crate) fn number(&mut self, query: &str) -> Result<Option<i64>> {
        Ok(self.rows(query, &[], |row| row.number(0))?.pop())
    }

    pub(crate) fn reading<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.transaction(Access::Read, work)
    }

    pub(crate) fn writing<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.transaction(Access::Write, work)
    }

    pub(crate) fn transaction<T>(
        &mut self,
        access: Access,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.connection.begin(access)?;
        let result = work(self).and_then(|value| self.connection.commit().map(|()| value));
        if result.is_err() {
            self.connection.roll_back();
        }
        result
    }
}
