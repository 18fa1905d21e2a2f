//! `neap server move`: from a stopped SQLite home into PostgreSQL.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use neap_blobs::Blobs;
use neap_local::Places;
use neap_spec::Settings;
use neap_store::PostgresUrl;
use serde::Serialize;

use crate::Home;
use crate::home::DatabaseNote;
use crate::shared::Shared;

#[derive(Serialize)]
pub struct Moved {
    /// Without its password.
    pub database: String,
    /// By table.
    pub rows: BTreeMap<String, u64>,
    /// How many went to S3, if that is set.
    pub uploads: Option<usize>,
}

pub fn move_home(home: &Home, settings: &Settings, url: &PostgresUrl) -> Result<Moved> {
    ensure!(home.has_sqlite(), "{home} has nothing to move; start its server with `--database` instead");
    let _lock = home.claim()?;
    home.expect_database(None)?;
    let facts = Shared::alone(settings, home)?.facts()?;
    // First, since it is harmless to repeat and the copy cannot be.
    let blobs = Blobs::open(&home.blobs(), crate::bucket(settings)?).context("cannot open the uploads")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let uploads = blobs.bucket().map(|_| runtime.block_on(blobs.back_up_all())).transpose();
    let uploads = uploads.context("cannot store the uploads in S3")?;
    if let Some(bucket) = blobs.bucket().filter(|_| settings.kubernetes.is_some()) {
        let stored = runtime.block_on(neap_kube::store_home(&Places { home: home.path().into() }, bucket));
        stored.context("cannot store the logs and outputs in S3")?;
    }

    let copied = neap_store::copy(&home.database()?, url, &facts)
        .with_context(|| format!("cannot move into {url}"))?;
    home.note_database(&DatabaseNote { id: copied.id, url: url.to_string() })?;
    Ok(Moved { database: url.to_string(), rows: copied.rows.into_iter().collect(), uploads })
}
