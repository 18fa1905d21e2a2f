//! An empty database of each kind.

use std::path::PathBuf;

use neap_store::Location;
use tempfile::TempDir;

use crate::postgres_server::PostgresServer;

pub struct Database {
    pub location: Location,
    kind: Kind,
}

enum Kind {
    Sqlite { file: PathBuf, _directory: TempDir },
    Postgres(PostgresServer),
}

impl Database {
    pub fn sqlite() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("neap.db");
        Self { location: Location::Sqlite(file.clone()), kind: Kind::Sqlite { file, _directory: directory } }
    }

    pub fn postgres() -> Self {
        let server = PostgresServer::new();
        Self { location: Location::Postgres(server.url().parse().unwrap()), kind: Kind::Postgres(server) }
    }

    /// Behind the store's back.
    pub fn execute(&self, statement: &str) {
        match &self.kind {
            Kind::Sqlite { file, .. } => {
                rusqlite::Connection::open(file).unwrap().execute_batch(statement).unwrap()
            }
            Kind::Postgres(server) => server.client().batch_execute(statement).unwrap(),
        }
    }
}
