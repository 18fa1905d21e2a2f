//! What this replica is at the moment. It begins and ends terms as the election goes.

use std::sync::Arc;

use anyhow::Result;
use neap_store::{Coordinator, Error, PostgresUrl, Store};
use tokio::sync::watch;

use crate::Server;
use crate::election::Standing;
use crate::leader::Leader;
use crate::tenure::Tenure;
use crate::term::Term;

#[derive(Clone)]
pub(crate) enum Role {
    /// For a leader, or for its own term to begin.
    Waiting,
    Following(Arc<Leader>),
    Leading(Arc<Term>),
}

impl Role {
    /// Whether a request can go by it now.
    pub fn can_serve(&self) -> bool {
        match self {
            Self::Waiting => false,
            Self::Following(leader) => !leader.gone.is_cancelled(),
            Self::Leading(term) => term.tenure.holds(),
        }
    }
}

/// Returns only if this replica can never lead.
pub(crate) async fn play(
    server: &Arc<Server>,
    url: &PostgresUrl,
    mut standing: watch::Receiver<Standing>,
) -> Result<()> {
    loop {
        let now = standing.borrow_and_update().clone();
        match now {
            Standing::NoLeader => {}
            Standing::Following(lease) => match Leader::of(&lease) {
                Ok(leader) => {
                    tracing::info!("following the leader at {}, in epoch {}", leader.holder.api, lease.epoch);
                    server.role.send_replace(Role::Following(leader.into()));
                }
                Err(_) => {
                    tracing::warn!("the lease is held by one that cannot be followed: {}", lease.holder)
                }
            },
            Standing::Leading(tenure) => lead(server, url, tenure).await?,
        }
        standing.changed().await?;
        if let Role::Following(leader) = server.role.send_replace(Role::Waiting) {
            leader.gone.cancel();
        }
    }
}

async fn lead(server: &Arc<Server>, url: &PostgresUrl, tenure: Arc<Tenure>) -> Result<()> {
    let (own, url, held) = (server.clone(), url.clone(), tenure.clone());
    let begin = move || {
        let store = Store::lead(&url, held.epoch)?;
        own.shared.confirm(&mut Coordinator::connect(&url)?, held.epoch)?;
        Term::begin(&own, store, held)
    };
    let is_databases = |error: &Error| error.is_passing() || matches!(error, Error::Postgres(_));
    match tokio::task::spawn_blocking(begin).await?.map(Arc::new) {
        Ok(term) => {
            tracing::info!("leading, in epoch {}", tenure.epoch);
            server.role.send_replace(Role::Leading(term.clone()));
            tenure.ended().await;
            tracing::warn!("no longer leading: the lease has run out, or another replica has it");
            server.role.send_replace(Role::Waiting);
            // Its loop may be stuck in a call to the database, and the next role must not wait for that.
            tokio::spawn(async move { term.end().await });
        }
        Err(error) if error.downcast_ref().is_some_and(is_databases) => {
            tracing::warn!("cannot take up the lead: {error:#}");
            tenure.end();
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
