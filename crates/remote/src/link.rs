//! The JVM that speaks the cluster's own protocol. It is started when needed, and again if it has died.

use std::process::Stdio;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::Submission;

pub struct Link<'a> {
    submission: &'a Submission,
    jvm: Option<(Child, ChildStdin, Lines<BufReader<ChildStdout>>)>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    error: Option<String>,
    pub id: Option<String>,
    pub state: String,
    pub message: Option<String>,
    /// The page of the driver's log; or its container, and the addresses of the nodes that may have had it.
    pub log: Option<String>,
    pub container: Option<String>,
    pub nodes: String,
    pub archives_logs: bool,
}

impl<'a> Link<'a> {
    pub fn new(submission: &'a Submission) -> Self {
        Self { submission, jvm: None }
    }

    pub async fn ask(&mut self, request: Value) -> Result<Reply> {
        let line = self.exchange(request).await.inspect_err(|_| self.jvm = None)?;
        match serde_json::from_str(&line)? {
            Reply { error: Some(error), .. } => bail!(error),
            reply => Ok(reply),
        }
    }

    async fn exchange(&mut self, request: Value) -> Result<String> {
        let mut lines = format!("{request}\n");
        if self.jvm.is_none() {
            // It must outlast the signal that stops the task, since it is what stops the application.
            let mut command = Command::new("/bin/sh");
            command.args(["-c", r#"trap '' TERM; exec "$@""#, "link"]).args(&self.submission.link);
            let mut jvm = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
            let (input, output) = jvm.stdin.take().zip(jvm.stdout.take()).context("the link has no pipes")?;
            self.jvm = Some((jvm, input, BufReader::new(output).lines()));
            lines.insert_str(0, &(serde_json::to_string(&self.submission.description)? + "\n"));
        }
        let (_, input, output) = self.jvm.as_mut().context("there is no link")?;
        input.write_all(lines.as_bytes()).await?;
        loop {
            // The JVM writes warnings of its own there too.
            let line = output.next_line().await?.context("the JVM that speaks to the cluster has ended")?;
            if line.starts_with('{') {
                return Ok(line);
            }
        }
    }

    /// So that the task has no process left.
    pub async fn close(self) {
        if let Some((mut jvm, ..)) = self.jvm {
            _ = jvm.kill().await;
        }
    }
}
