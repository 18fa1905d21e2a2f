//! Copies a SQLite database into an empty PostgreSQL, table by table, whatever tables there are.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use crate::postgres::PROPOSE;
use crate::sql::Value::{self, Text};
use crate::sql::{Access, Row};
use crate::{Error, FORMAT, Location, PostgresUrl, Result, Store};

#[derive(Debug)]
pub struct Copied {
    /// As `Coordinator::id` gives it.
    pub id: String,
    /// Of each table.
    pub rows: Vec<(String, u64)>,
}

/// Of a table's rows, in any order.
#[derive(Default, PartialEq)]
struct Tally {
    rows: u64,
    sum: u64,
}

impl Tally {
    fn add<'r>(&mut self, row: &'r dyn Row, width: usize) -> Result<Vec<Value<'r>>> {
        let values = (0..width).map(|column| row.value(column)).collect::<Result<Vec<_>>>()?;
        let mut hasher = DefaultHasher::new();
        values.hash(&mut hasher);
        (self.rows, self.sum) = (self.rows + 1, self.sum.wrapping_add(hasher.finish()));
        Ok(values)
    }
}

/// In one transaction, with `facts`, and only if all reads back the same. The file is not written to.
pub fn copy(file: &Path, url: &PostgresUrl, facts: &[(&str, String)]) -> Result<Copied> {
    let mut source = Store::connect(&Location::Sqlite(file.into()))?;
    if source.format()? != FORMAT {
        return Err(Error::Unfit(
            "the SQLite file is of an older format; start and stop its server once".into(),
        ));
    }
    let mut target = Store::connect(&Location::Postgres(url.clone()))?;
    target.transaction(Access::Migrate, |target| {
        if let Some(table) = target.tables()?.first() {
            return Err(Error::Unfit(format!(
                "it is not empty: it has the table `{table}`; create a new database"
            )));
        }
        target.apply_migrations()?;
        target.execute("DELETE FROM meta", &[])?;
        let rows = source.reading(|source| {
            let tables = source.tables()?.into_iter();
            tables.map(|table| copy_table(source, target, &table).map(|rows| (table, rows))).collect()
        })?;
        target.execute("SELECT setval(pg_get_serial_sequence('audit', 'id'), max(id)) FROM audit", &[])?;
        facts.iter().try_for_each(|(name, value)| target.execute(PROPOSE, &[Text(name), Text(value)]))?;
        let id = target
            .rows("SELECT value FROM facts WHERE name = 'id'", &[], |row| Ok(row.text(0)?.to_owned()))?;
        Ok(Copied { id: id.concat(), rows })
    })
}

fn copy_table(source: &mut Store, target: &mut Store, table: &str) -> Result<u64> {
    let columns = source
        .rows("SELECT name FROM pragma_table_info($1)", &[Text(table)], |row| Ok(row.text(0)?.to_owned()))?;
    let (width, columns) = (columns.len(), columns.join(", "));
    let places: Vec<_> = (1..=width).map(|place| format!("${place}")).collect();
    let select = format!("SELECT {columns} FROM {table}");
    let insert = format!("INSERT INTO {table} ({columns}) VALUES ({})", places.join(", "));
    let (mut sent, mut stored) = (Tally::default(), Tally::default());
    source.connection.query(&select, &[], &mut |row| target.execute(&insert, &sent.add(row, width)?))?;

    // By pages, since history may be larger than memory.
    target.connection.script(&format!("DECLARE copied_{table} CURSOR FOR {select}"))?;
    let (fetch, mut before) = (format!("FETCH 1000 FROM copied_{table}"), None);
    while before.replace(stored.rows) != Some(stored.rows) {
        target.connection.query(&fetch, &[], &mut |row| stored.add(row, width).map(drop))?;
    }
    match stored == sent {
        true => Ok(sent.rows),
        false => Err(Error::Unfit(format!("the table `{table}` did not read back as it was sent"))),
    }
}
