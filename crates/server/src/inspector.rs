//! What routes may ask of the runner, whichever the server has.

use neap_api::Finding;
use neap_model::{Account, AttemptId, Launch};
use neap_spark::Facts;
use neap_spec::{LaunchReport, Memory};

#[derive(Clone)]
pub(crate) enum Inspector {
    Machine(neap_local::Inspector),
    Pods(neap_kube::Inspector),
}

impl Inspector {
    /// How it would be started.
    pub async fn preview(&self, launch: Launch) -> anyhow::Result<LaunchReport> {
        match self {
            Self::Machine(machine) => machine.preview(launch).await,
            Self::Pods(pods) => pods.preview(&launch),
        }
    }

    /// How it was started.
    pub async fn launch(&self, launch: Launch) -> Option<LaunchReport> {
        match self {
            Self::Machine(machine) => machine.launch(launch).await,
            Self::Pods(pods) => pods.launch(&launch),
        }
    }

    /// Of a Spark attempt. It blocks.
    pub fn facts(&self, attempt: AttemptId, account: Option<&Account>, is_live: bool) -> Facts {
        match self {
            Self::Machine(machine) => machine.facts(attempt, account, is_live),
            Self::Pods(pods) => pods.facts(attempt),
        }
    }

    /// Inside an instance whose first process this is. Returns the command's exit code.
    pub async fn exec(
        &self,
        launch: &Launch,
        pid: u32,
        session: neap_api::ExecSession,
    ) -> anyhow::Result<u8> {
        match self {
            Self::Machine(machine) => machine.exec(launch, pid, session).await,
            Self::Pods(pods) => pods.exec(launch, session).await,
        }
    }

    pub fn standbys(&self) -> Vec<(Memory, bool)> {
        if let Self::Machine(machine) = self { machine.standbys() } else { Vec::new() }
    }

    pub fn routes(&self) -> axum::Router {
        if let Self::Pods(pods) = self { pods.routes() } else { axum::Router::new() }
    }

    pub async fn examine(&self) -> Vec<Finding> {
        if let Self::Pods(pods) = self { pods.examine().await } else { Vec::new() }
    }
}
