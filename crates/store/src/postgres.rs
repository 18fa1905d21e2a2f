//! PostgreSQL. The tests run every query on it, so that none comes to depend on SQLite.

use std::collections::HashMap;

use postgres::types::ToSql;
use postgres::{Client, NoTls, Statement};

use crate::Result;
use crate::sql::{Connection, Dialect, Row, Value};

const DIALECT: Dialect = Dialect {
    migrations: [include_str!("../migrations/postgres/1.sql")],
    find_meta_table: "SELECT 1::BIGINT WHERE to_regclass('meta') IS NOT NULL",
    begin_reading: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    begin_writing: "BEGIN",
};

pub(crate) struct Postgres {
    client: Client,
    prepared: HashMap<String, Statement>,
}

impl Postgres {
    pub fn connect(url: &str) -> Result<Self> {
        Ok(Self { client: Client::connect(url, NoTls)?, prepared: HashMap::new() })
    }
}

impl Connection for Postgres {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn allow_writing(&mut self) -> Result<()> {
        self.script("SET synchronous_commit = on")
    }

    fn script(&mut self, statements: &str) -> Result<()> {
        Ok(self.client.batch_execute(statements)?)
    }

    fn query(
        &mut self,
        statement: &str,
        values: &[Value],
        each: &mut dyn FnMut(&dyn Row) -> Result<()>,
    ) -> Result<()> {
        if !self.prepared.contains_key(statement) {
            self.prepared.insert(statement.into(), self.client.prepare(statement)?);
        }
        let values = values.iter().map(|value| -> &(dyn ToSql + Sync) {
            match value {
                Value::Number(number) => number,
                Value::Text(text) => text,
                Value::Null => &None::<&str>,
            }
        });
        self.client
            .query(&self.prepared[statement], &values.collect::<Vec<_>>())?
            .iter()
            .try_for_each(|row| each(row))
    }
}

impl Row for postgres::Row {
    fn number(&self, column: usize) -> Result<i64> {
        Ok(self.try_get(column)?)
    }

    fn text(&self, column: usize) -> Result<&str> {
        Ok(self.try_get(column)?)
    }
}
