//! The format version. A released migration is never edited; a change is one more.

use crate::sql::Value::Number;
use crate::{Error, Result, Store};

pub const FORMAT: i64 = 1;

impl Store {
    pub(crate) fn migrate(&mut self) -> Result<()> {
        let dialect = self.connection.dialect();
        let found = match self.number(dialect.find_meta_table)? {
            Some(_) => self.number("SELECT value FROM meta WHERE name = 'format'")?.unwrap_or(0),
            None => 0,
        };
        let pending = dialect.migrations.get(found as usize..).ok_or(Error::NewerFormat { found })?;
        self.connection.allow_writing()?;
        if pending.is_empty() {
            return Ok(());
        }
        self.writing(|store| {
            pending.iter().try_for_each(|migration| store.connection.script(migration))?;
            let record = "INSERT INTO meta VALUES ('format', $1) ON CONFLICT (name) DO UPDATE SET value = $1";
            store.execute(record, &[Number(FORMAT)])
        })
    }
}
