//! SQLite, called on the caller's own thread: a hop to a driver's thread for each statement costs more than the statement.

use std::path::Path;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as NO_CHECKPOINT_ON_CLOSE;
use rusqlite::types::{ToSqlOutput, ValueRef};

use crate::Result;
use crate::sql::{Access, Connection, Dialect, Row, Value};

const DIALECT: Dialect = Dialect {
    migrations: [include_str!("../migrations/sqlite/1.sql")],
    list_tables: "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%' ORDER BY name",
};

pub(crate) fn connect(path: &Path) -> Result<rusqlite::Connection> {
    let connection = rusqlite::Connection::open(path)?;
    connection.set_db_config(NO_CHECKPOINT_ON_CLOSE, true)?;
    connection.set_prepared_statement_cache_capacity(64);
    Ok(connection)
}

impl Connection for rusqlite::Connection {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn allow_writing(&mut self) -> Result<()> {
        self.set_db_config(NO_CHECKPOINT_ON_CLOSE, false)?;
        self.script(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216",
        )
    }

    fn script(&mut self, statements: &str) -> Result<()> {
        Ok(self.execute_batch(statements)?)
    }

    fn query(
        &mut self,
        statement: &str,
        values: &[Value],
        each: &mut dyn FnMut(&dyn Row) -> Result<()>,
    ) -> Result<()> {
        let mut statement = self.prepare_cached(statement)?;
        // To SQLite `$2` is a name, numbered by where it first appears.
        for position in 1..=statement.parameter_count() {
            let number = statement.parameter_name(position).and_then(|name| name[1..].parse::<usize>().ok());
            let value = match values[number.expect("placeholders are `$1`, `$2` and so on") - 1] {
                Value::Number(number) => ValueRef::Integer(number),
                Value::Text(text) => text.into(),
                Value::Null => ValueRef::Null,
            };
            statement.raw_bind_parameter(position, ToSqlOutput::Borrowed(value))?;
        }
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next()? {
            each(row)?;
        }
        Ok(())
    }

    fn execute(&mut self, statement: &str, values: &[Value]) -> Result<()> {
        self.query(statement, values, &mut |_| Ok(()))
    }

    fn begin(&mut self, access: Access) -> Result<()> {
        let statement = match access {
            Access::Read => "BEGIN",
            Access::Write | Access::Migrate => "BEGIN IMMEDIATE",
        };
        Connection::execute(self, statement, &[])
    }

    fn commit(&mut self) -> Result<()> {
        Connection::execute(self, "COMMIT", &[])
    }

    fn roll_back(&mut self) {
        // The database may have rolled back already, and then refuses this.
        _ = Connection::execute(self, "ROLLBACK", &[]);
    }

    /// A write is over when its call returns.
    fn shut_out_earlier_writes(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Row for rusqlite::Row<'_> {
    fn number(&self, column: usize) -> Result<i64> {
        Ok(self.get(column)?)
    }

    fn text(&self, column: usize) -> Result<&str> {
        Ok(self.get_ref(column)?.as_str().map_err(rusqlite::Error::from)?)
    }

    fn value(&self, column: usize) -> Result<Value<'_>> {
        Ok(match self.get_ref(column)? {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(number) => Value::Number(number),
            _ => Value::Text(self.text(column)?),
        })
    }
}
