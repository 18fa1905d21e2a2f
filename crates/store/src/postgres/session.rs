//! One connection to PostgreSQL, driven by a thread of its own, so that any thread may block on it, tokio's too.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::{FutureExt, TryStreamExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};

use super::PostgresUrl;
use crate::sql::Value;
use crate::{Error, Result};

/// For all of the hosts, with TLS and signing in.
const CONNECTING: Duration = Duration::from_secs(10);
/// Lets the database's own timeout come first, since that says more.
const MARGIN: Duration = Duration::from_secs(1);
/// Raised by `fence`.
const DEPOSED: &str = "NP001";

pub type Rows = Vec<Row>;

pub struct Statement {
    text: String,
    values: Vec<Option<Box<dyn ToSql + Send + Sync>>>,
}

enum Job {
    Script(String),
    Pipeline(Vec<Statement>),
}

type Errand = (Job, mpsc::Sender<Result<Vec<Rows>>>);

/// The connection closes when this is dropped.
pub struct Session {
    client: Arc<Client>,
    errands: UnboundedSender<Errand>,
}

impl Statement {
    pub fn new(text: &str, values: &[Value]) -> Self {
        let own = |value: &Value| -> Option<Box<dyn ToSql + Send + Sync>> {
            match *value {
                Value::Number(number) => Some(Box::new(number)),
                Value::Text(text) => Some(Box::new(text.to_owned())),
                Value::Null => None,
            }
        };
        Self { text: text.into(), values: values.iter().map(own).collect() }
    }

    fn values_as(&self, types: &[Type]) -> Vec<&dyn ToSql> {
        let typed = self.values.iter().zip(types).map(|(value, wanted)| -> &dyn ToSql {
            match value {
                Some(value) => value.as_ref(),
                None if *wanted == Type::INT8 => &None::<i64>,
                None => &None::<&str>,
            }
        });
        typed.collect()
    }
}

impl Session {
    /// `patience` is for each statement.
    pub fn open(url: &PostgresUrl, patience: Duration) -> Result<Self> {
        let (url, (errands, inbox), (connected, connection)) =
            (url.clone(), unbounded_channel(), mpsc::channel());
        let drive = async move || match Driver::connect(&url, patience).await {
            Ok(driver) => {
                _ = connected.send(Ok(driver.client.clone()));
                driver.run(inbox).await;
            }
            Err(error) => _ = connected.send(Err(error)),
        };
        let thread = std::thread::Builder::new().name("postgres".into());
        let run = move || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map(|own| own.block_on(drive()))
        };
        thread.spawn(run).map_err(|error| Error::Disconnected(format!("cannot start a thread: {error}")))?;
        Ok(Self { client: connection.recv().map_err(|_| closed())??, errands })
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    pub fn script(&self, statements: &str) -> Result<()> {
        self.call(Job::Script(statements.into())).map(drop)
    }

    /// Sends them all before it waits for any.
    pub fn pipeline(&self, statements: Vec<Statement>) -> Result<Vec<Rows>> {
        self.call(Job::Pipeline(statements))
    }

    fn call(&self, job: Job) -> Result<Vec<Rows>> {
        let (answer, answered) = mpsc::channel();
        _ = self.errands.send((job, answer));
        answered.recv().map_err(|_| closed())?
    }
}

struct Driver {
    client: Arc<Client>,
    prepared: HashMap<String, tokio_postgres::Statement>,
    deadline: Duration,
}

impl Driver {
    async fn connect(url: &PostgresUrl, patience: Duration) -> Result<Self> {
        let (client, connection) = within(CONNECTING, url.config().connect(url.tls()?)).await?;
        tokio::spawn(connection);
        // Read-only by default: if a `BEGIN` fails, the statements that were sent behind it must not be stored.
        let settings = format!(
            "SET default_transaction_read_only = on; SET synchronous_commit = on; SET statement_timeout = {};
             SET idle_in_transaction_session_timeout = '60s'; SET tcp_keepalives_idle = 60; SET jit = off",
            patience.as_millis()
        );
        within(CONNECTING, client.batch_execute(&settings)).await?;
        Ok(Self { client: client.into(), prepared: HashMap::new(), deadline: patience + MARGIN })
    }

    async fn run(mut self, mut errands: UnboundedReceiver<Errand>) {
        while let Some((job, answer)) = errands.recv().await {
            _ = answer.send(match job {
                Job::Script(text) => {
                    within(self.deadline, self.client.batch_execute(&text)).await.map(|()| Vec::new())
                }
                Job::Pipeline(statements) => self.pipeline(&statements).await,
            });
        }
    }

    async fn pipeline(&mut self, statements: &[Statement]) -> Result<Vec<Rows>> {
        for Statement { text, .. } in statements {
            if !self.prepared.contains_key(text) {
                self.prepared.insert(text.clone(), within(self.deadline, self.client.prepare(text)).await?);
            }
        }
        let mut sent = Vec::with_capacity(statements.len());
        for statement in statements {
            let (client, prepared) = (&self.client, &self.prepared[&statement.text]);
            let mut rows = Box::pin(async move {
                client
                    .query_raw(prepared, statement.values_as(prepared.params()))
                    .await?
                    .try_collect::<Rows>()
                    .await
            });
            // The first poll queues it, and ends only if that fails. Then no `COMMIT` may follow.
            if let Some(unsent) = rows.as_mut().now_or_never() {
                return Err(unsent.err().map_or_else(closed, classify));
            }
            sent.push(rows);
        }
        let mut answers = Vec::with_capacity(sent.len());
        for rows in sent {
            answers.push(within(self.deadline, rows).await?);
        }
        Ok(answers)
    }
}

/// TCP's timeouts do not notice a database that is frozen, since its kernel still answers.
async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    let silence =
        |_| Error::Disconnected(format!("PostgreSQL has not answered in {} seconds", deadline.as_secs()));
    tokio::time::timeout(deadline, call).await.map_err(silence)?.map_err(classify)
}

pub fn closed() -> Error {
    Error::Disconnected("the connection to PostgreSQL has closed".into())
}

fn classify(error: tokio_postgres::Error) -> Error {
    let Some(refusal) = error.as_db_error() else { return Error::Disconnected(with_causes(&error)) };
    // Without its detail, which may quote a record.
    let message = refusal.message().into();
    match refusal.code().code() {
        DEPOSED => Error::Deposed,
        // The connection's state, the transaction's (as on a demoted primary), and shutdowns and timeouts.
        code if ["08", "25", "57"].iter().any(|class| code.starts_with(class)) => {
            Error::Disconnected(message)
        }
        _ => Error::Postgres(message),
    }
}

pub fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
