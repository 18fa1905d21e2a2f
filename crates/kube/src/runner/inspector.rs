//! What the server may ask of the Kubernetes runner at any time, from any thread.

use std::sync::Arc;

use anyhow::Result;
use neap_model::{AttemptId, Launch, Program};
use neap_spark::Facts;
use neap_spec::{LaunchReport, RunId};

use super::Shared;

#[derive(Clone)]
pub struct Inspector(pub(super) Arc<Shared>);

impl Inspector {
    /// How it would be started.
    pub fn preview(&self, launch: &Launch) -> Result<LaunchReport> {
        self.0.rehearse(launch)
    }

    /// How it was started, if Neap has made its pod.
    pub fn launch(&self, launch: &Launch) -> Option<LaunchReport> {
        match launch.program {
            Program::Spark(_) => neap_local::noted_launch(&self.0.shelf.log(launch.attempt)),
            Program::Command(_) | Program::Own(_) => self.preview(launch).ok(),
            Program::Guest | Program::Executor => None,
        }
    }

    /// Of a Spark attempt. It blocks.
    pub fn facts(&self, attempt: AttemptId) -> Facts {
        neap_local::read_facts(&self.0.shelf.log(attempt).annex(), None)
    }

    /// Brings what other replicas have stored of a run's logs.
    pub async fn restore_logs(&self, run: RunId) -> std::io::Result<()> {
        self.0.shelf.restore(run, None).await
    }

    pub async fn exec(&self, launch: &Launch, session: neap_api::ExecSession) -> Result<u8> {
        self.0.exec(launch, session).await
    }

    /// What pods call, with passes of their own.
    pub fn routes(&self) -> axum::Router {
        crate::courier::routes::router(self.0.clone())
    }

    pub async fn examine(&self) -> Vec<neap_api::Finding> {
        crate::doctor::examine(&self.0).await
    }
}
