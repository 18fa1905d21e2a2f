//! PostgreSQL. A transaction's statements are gathered and sent together, so a commit is one round trip.

mod lease;
mod session;
mod url;

use std::time::Duration;

use tokio_postgres::types::Type;

pub(crate) use self::lease::PROPOSE;
pub use self::lease::{Coordinator, Epoch, Lease};
use self::session::{Rows, Session, Statement};
pub use self::url::PostgresUrl;
use crate::sql::Value::{self, Number};
use crate::sql::{Access, Connection, Dialect, Row};
use crate::{Error, Result};

const DIALECT: Dialect = Dialect {
    migrations: [include_str!("../../migrations/postgres/1.sql")],
    list_tables: "SELECT tablename::TEXT FROM pg_tables WHERE schemaname = current_schema() ORDER BY 1",
};

/// Each statement must see what was committed while the one before it waited for a lock.
const BEGIN_WRITING: &str = "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE";
/// For one statement.
const PATIENCE: Duration = Duration::from_secs(30);
/// Bounds the memory of a very large transaction.
const MOST_UNSENT: usize = 4096;

pub(crate) struct Postgres {
    url: PostgresUrl,
    patience: Duration,
    /// Given up at any error, which also rolls back.
    session: Option<Session>,
    unsent: Vec<Statement>,
    /// A new session must not go on with the transaction of one that was lost.
    has_sent_begin: bool,
    is_in_transaction: bool,
    epoch: Option<Epoch>,
    writer: i64,
}

impl Postgres {
    pub fn connect(url: &PostgresUrl, epoch: Option<Epoch>) -> Result<Self> {
        Ok(Self { epoch, ..Self::with_patience(url, PATIENCE)? })
    }

    fn with_patience(url: &PostgresUrl, patience: Duration) -> Result<Self> {
        Ok(Self {
            url: url.clone(),
            patience,
            session: Some(Session::open(url, patience)?),
            unsent: Vec::new(),
            has_sent_begin: false,
            is_in_transaction: false,
            epoch: None,
            writer: 0,
        })
    }

    fn with_session<T>(&mut self, work: impl FnOnce(&Session) -> Result<T>) -> Result<T> {
        let session = match self.session.take().filter(|session| !session.is_closed()) {
            Some(session) => session,
            None if self.has_sent_begin => return Err(session::closed()),
            None => Session::open(&self.url, self.patience)?,
        };
        self.has_sent_begin = self.is_in_transaction;
        work(&session).inspect(|_| self.session = Some(session))
    }

    fn add(&mut self, statement: &str, values: &[Value]) {
        self.unsent.push(Statement::new(statement, values));
    }

    /// Gives the rows of each statement.
    fn send(&mut self) -> Result<Vec<Rows>> {
        let statements = std::mem::take(&mut self.unsent);
        self.with_session(|session| session.pipeline(statements))
    }

    fn ask(&mut self, query: &str, values: &[Value]) -> Result<Rows> {
        self.add(query, values);
        Ok(self.send()?.pop().unwrap_or_default())
    }

    /// A transaction of one statement that does not pass the fence. It leaves in one packet, and should its
    /// end be lost all the same, the database soon frees its locks.
    fn write_unfenced(&mut self, statement: &str, values: &[Value]) -> Result<Rows> {
        self.add(BEGIN_WRITING, &[]);
        self.add("SET LOCAL idle_in_transaction_session_timeout = '1s'", &[]);
        self.add(statement, values);
        self.add("COMMIT", &[]);
        Ok(self.send()?.swap_remove(2))
    }
}

impl Connection for Postgres {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn allow_writing(&mut self) -> Result<()> {
        Ok(())
    }

    fn script(&mut self, statements: &str) -> Result<()> {
        self.send()?;
        self.with_session(|session| session.script(statements))
    }

    fn query(
        &mut self,
        statement: &str,
        values: &[Value],
        each: &mut dyn FnMut(&dyn Row) -> Result<()>,
    ) -> Result<()> {
        self.ask(statement, values)?.into_iter().try_for_each(|row| each(&row))
    }

    fn execute(&mut self, statement: &str, values: &[Value]) -> Result<()> {
        self.add(statement, values);
        if self.unsent.len() >= MOST_UNSENT { self.send().map(drop) } else { Ok(()) }
    }

    fn begin(&mut self, access: Access) -> Result<()> {
        self.is_in_transaction = true;
        match access {
            Access::Read => self.add("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", &[]),
            Access::Write => {
                self.add(BEGIN_WRITING, &[]);
                self.add(
                    "SELECT fence($1, $2)",
                    &[self.epoch.unwrap_or_default().value(), Number(self.writer)],
                );
            }
            Access::Migrate => {
                self.add(BEGIN_WRITING, &[]);
                self.add("SELECT pg_advisory_xact_lock(1852137840)", &[]);
            }
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        self.ask("COMMIT", &[])?;
        (self.is_in_transaction, self.has_sent_begin) = (false, false);
        Ok(())
    }

    fn roll_back(&mut self) {
        (self.session, self.is_in_transaction, self.has_sent_begin) = (None, false, false);
        self.unsent.clear();
    }

    fn shut_out_earlier_writes(&mut self) -> Result<()> {
        let Some(epoch) = self.epoch.map(Epoch::value) else { return Ok(()) };
        // From here on, those that have yet to reach the fence fail at it.
        let raise = "UPDATE lease SET writer = writer + 1 WHERE epoch = $1 RETURNING writer";
        self.writer = self.write_unfenced(raise, &[epoch])?.first().ok_or(Error::Deposed)?.number(0)?;
        // One that is past it may belong to a process that is paused, and would never end by itself.
        self.ask("SELECT pg_terminate_backend(pid) FROM writers, lease WHERE epoch = $1", &[epoch])?;
        self.begin(Access::Write)?;
        self.commit().inspect_err(|_| self.roll_back())
    }
}

impl Row for tokio_postgres::Row {
    fn number(&self, column: usize) -> Result<i64> {
        self.try_get(column).map_err(unreadable)
    }

    fn text(&self, column: usize) -> Result<&str> {
        self.try_get(column).map_err(unreadable)
    }

    fn value(&self, column: usize) -> Result<Value<'_>> {
        let value = match self.columns().get(column).is_some_and(|column| *column.type_() == Type::INT8) {
            true => self.try_get::<_, Option<_>>(column).map(|number| number.map(Number)),
            false => self.try_get::<_, Option<_>>(column).map(|text| text.map(Value::Text)),
        };
        Ok(value.map_err(unreadable)?.unwrap_or(Value::Null))
    }
}

fn unreadable(error: tokio_postgres::Error) -> Error {
    Error::Postgres(session::with_causes(&error))
}
