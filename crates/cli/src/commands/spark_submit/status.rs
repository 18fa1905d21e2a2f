//! `--status` and `--kill`, which answer in the form that Spark's do, since scripts read that.

use anyhow::{Context, Result};
use neap_api::{Detail, Run, RunQuery};
use neap_spec::State;

use crate::connection::Connection;
use crate::exit::Status;
use crate::terminal;

/// How many of the latest runs are looked through for an outside cluster's id, beside those that are running.
const SEARCHED: usize = 100;

/// By Neap's id or name, or by YARN's or Standalone's id.
async fn find(connection: &Connection, id: &str) -> Result<Run> {
    let client = &connection.client;
    if !["application_", "driver-", "app-"].iter().any(|start| id.starts_with(start)) {
        return Ok(client.get(&format!("runs/{}", connection.find_run(id).await?)).await?);
    }
    for (state, most) in [(Some(State::Running), usize::MAX), (None, SEARCHED)] {
        for run in client
            .list::<Run>("runs", &RunQuery { state, detail: Detail::Run, ..RunQuery::default() }, most)
            .await?
        {
            let run: Run = client.get_with(&format!("runs/{}", run.id), &[("launch", true)]).await?;
            let attempts = run.steps.iter().flat_map(|step| &step.attempts);
            if attempts
                .flat_map(|attempt| [&attempt.application, &attempt.driver])
                .flatten()
                .any(|other| other == id)
            {
                return Ok(run);
            }
        }
    }
    None.with_context(|| format!("no recent run of Neap's has submitted {id}"))
}

fn answer(action: &str, id: &str, more: (&str, &str)) -> Result<Status> {
    let fields = [("action", action), more, ("submissionId", id)];
    let fields: String = fields
        .iter()
        .map(|(name, value)| format!("  \"{name}\" : {},\n", serde_json::json!(value)))
        .collect();
    terminal::print(format!("{{\n{fields}  \"success\" : true\n}}\n")).map(|()| Status::Done)
}

pub async fn show(id: &str) -> Result<Status> {
    let state = match find(&Connection::open()?, id).await?.state {
        State::Waiting => "SUBMITTED",
        State::Running => "RUNNING",
        State::Succeeded => "FINISHED",
        State::Failed | State::Skipped => "FAILED",
        State::Cancelled => "KILLED",
    };
    answer("SubmissionStatusResponse", id, ("driverState", state))
}

pub async fn kill(id: &str) -> Result<Status> {
    let connection = Connection::open()?;
    let run = crate::commands::runs::cancel_and_wait(&connection, find(&connection, id).await?.id).await?;
    answer("KillSubmissionResponse", id, ("message", &format!("{} has ended: {}", run.id, run.state)))
}
