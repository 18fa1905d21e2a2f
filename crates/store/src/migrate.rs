//! The format version. A released migration is never edited; a change is one more.

use crate::sql::Access;
use crate::sql::Value::Number;
use crate::{Error, Result, Store};

pub const FORMAT: i64 = 1;

impl Store {
    pub(crate) fn migrate(&mut self) -> Result<()> {
        let is_current = self.format()? == FORMAT;
        self.connection.allow_writing()?;
        if is_current { Ok(()) } else { self.transaction(Access::Migrate, Self::apply_migrations) }
    }

    /// It looks again, since another server may have had its turn first.
    pub(crate) fn apply_migrations(&mut self) -> Result<()> {
        let pending = &self.connection.dialect().migrations[self.format()? as usize..];
        pending.iter().try_for_each(|migration| self.connection.script(migration))?;
        let record = "INSERT INTO meta VALUES ('format', $1) ON CONFLICT (name) DO UPDATE SET value = $1";
        self.execute(record, &[Number(FORMAT)])
    }

    /// 0 if it is empty. A newer one is an error.
    pub(crate) fn format(&mut self) -> Result<i64> {
        let found = match self.tables()?.iter().any(|table| table == "meta") {
            true => self.number("SELECT value FROM meta WHERE name = 'format'")?.unwrap_or(0),
            false => 0,
        };
        if (0..=FORMAT).contains(&found) { Ok(found) } else { Err(Error::NewerFormat { found }) }
    }

    pub(crate) fn tables(&mut self) -> Result<Vec<String>> {
        self.rows(self.connection.dialect().list_tables, &[], |row| Ok(row.text(0)?.into()))
    }
}
