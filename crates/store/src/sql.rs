//! The little that a database must do, and the helpers that the queries are written with.

use serde::de::DeserializeOwned;

use crate::{Result, Store};

/// For a `$1` in a query. Columns are BIGINT or TEXT, which both databases treat alike.
#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Number(i64),
    Text(&'a str),
    Null,
}

pub(crate) trait Row {
    fn number(&self, column: usize) -> Result<i64>;
    fn text(&self, column: usize) -> Result<&str>;
}

pub(crate) struct Dialect {
    /// The one at position `n` leads from format `n` to `n + 1`.
    pub migrations: [&'static str; crate::FORMAT as usize],
    pub find_meta_table: &'static str,
    pub begin_reading: &'static str,
    pub begin_writing: &'static str,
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
}

impl Store {
    pub(crate) fn execute(&mut self, statement: &str, values: &[Value]) -> Result<()> {
        self.connection.query(statement, values, &mut |_| Ok(()))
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
        self.transaction(self.connection.dialect().begin_reading, work)
    }

    pub(crate) fn writing<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.transaction(self.connection.dialect().begin_writing, work)
    }

    fn transaction<T>(&mut self, begin: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.execute(begin, &[])?;
        let result = work(self).and_then(|value| self.execute("COMMIT", &[]).map(|()| value));
        if result.is_err() {
            // The database may have rolled back already, and then refuses this.
            _ = self.execute("ROLLBACK", &[]);
        }
        result
    }
}
