//! What the server may ask of the local runner at any time, from any thread.

use std::sync::Arc;

use anyhow::Result;
use neap_model::{Account, AttemptId, Launch, Program};
use neap_spark::Facts;
use neap_spec::{LaunchReport, Memory};

use super::stager::Stager;
use crate::spark::remains;

#[derive(Clone)]
pub struct Inspector(pub(super) Arc<Stager>);

impl Inspector {
    /// How it would be started. Nothing is downloaded for this.
    pub async fn preview(&self, launch: Launch) -> Result<LaunchReport> {
        self.0.clone().rehearse(launch.into()).await
    }

    /// How it was started. Only Spark's is written down: another task's follows from its plan.
    pub async fn launch(&self, launch: Launch) -> Option<LaunchReport> {
        match launch.program {
            Program::Spark(_) => remains::launch(&self.0.log(launch.attempt)),
            _ => self.preview(launch).await.ok(),
        }
    }

    /// Of a Spark attempt. It blocks.
    pub fn facts(&self, attempt: AttemptId, account: Option<&Account>, is_live: bool) -> Facts {
        match is_live {
            true => remains::facts(&self.0.places(account).task(attempt), account),
            false => remains::facts(&self.0.log(attempt).annex(), None),
        }
    }

    pub async fn exec(&self, launch: &Launch, pid: u32, session: neap_api::ExecSession) -> Result<u8> {
        self.0.exec(launch, pid, session).await
    }

    /// Each with its memory, and whether it has warmed up.
    pub fn standbys(&self) -> Vec<(Memory, bool)> {
        self.0.standbys().waiting().collect()
    }
}
