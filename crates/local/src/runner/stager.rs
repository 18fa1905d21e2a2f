//! The work before an attempt's process and after it. It is shared with the jobs that do the slow parts.

use std::sync::Arc;

use anyhow::Result;
use neap_logs::{Log, Position, Writer};
use neap_model::{AttemptId, Ending, Launch, Program, Report};
use neap_spec::{Cause, State};
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::spawn_blocking;

use super::directories::LOG_DIRECTORY;
use super::spark::Installations;
use super::{Config, files};
use crate::environment::{Environment, inherited_environment};
use crate::protocol::Spawn;

pub struct Stager {
    pub config: Config,
    /// What a task has unless its caller or manifest says otherwise.
    environment: Environment,
    spark: Installations,
    /// Unbounded, but it holds a few reports for each live attempt at most: the reader shares this thread.
    reports: UnboundedSender<Report>,
}

impl Stager {
    pub fn new(config: Config, reports: UnboundedSender<Report>) -> Self {
        let environment = inherited_environment();
        Self { spark: Installations::new(config.places.spark()), config, environment, reports }
    }

    pub fn report(&self, report: Report) {
        _ = self.reports.send(report);
    }

    fn log(&self, attempt: AttemptId) -> Log {
        Log::new(&self.config.places.logs(), attempt.run, attempt.serial)
    }

    pub fn environment(&self, launch: &Launch) -> Environment {
        let caller = &launch.plan.caller;
        let mut environment = Environment::new();
        if caller.directory.is_none() {
            if self.config.has_own_environment || caller.env.is_empty() {
                environment.clone_from(&self.environment);
            }
            environment.insert("NEAP_HOME".into(), self.config.places.home.display().to_string());
            // Python holds back output to a pipe, and the log would not be live.
            environment.insert("PYTHONUNBUFFERED".into(), "1".into());
        }
        environment.extend(caller.env.clone());
        environment.extend(launch.env.iter().cloned());
        let log_directory = self.config.places.task(launch.attempt).join(LOG_DIRECTORY);
        environment.insert("NEAP_LOG_DIR".into(), log_directory.display().to_string());
        environment
    }

    pub fn spawn(&self, launch: &Launch, arguments: Vec<String>, environment: Environment) -> Spawn {
        let callers = launch.plan.caller.directory.as_ref();
        Spawn {
            attempt: launch.attempt,
            arguments,
            directory: callers.map_or_else(|| self.config.places.work(launch.attempt), Into::into),
            environment,
            memory_limit: launch.memory_limit,
            grace: launch.grace,
            log: self.log(launch.attempt),
            rotation: self.config.rotation,
        }
    }

    pub async fn prepare(self: Arc<Self>, launch: Arc<Launch>) -> Result<Spawn> {
        let mut environment = self.environment(&launch);
        let arguments = match &launch.program {
            Program::Command(arguments) => arguments.clone(),
            Program::Spark(spark) => {
                let show = |progress| self.report(Report::Preparing(launch.attempt, progress));
                self.spark
                    .command(spark, &self.config.places.task(launch.attempt), &mut environment, show)
                    .await?
            }
        };
        let spawn = self.spawn(&launch, arguments, environment);
        spawn_blocking(move || files::lay(&launch, &self.config.places, &self.config.blobs)).await??;
        Ok(spawn)
    }

    pub fn collect(&self, launch: &Launch, mut ending: Ending, log_end: Position) -> Ending {
        let directory = self.config.places.task(launch.attempt).join(LOG_DIRECTORY);
        let log = Writer::new(self.log(launch.attempt), self.config.rotation, log_end);
        if directory.exists()
            && let Err(error) = files::collect_logs(&directory, log, ending.at)
        {
            tracing::warn!("the log files of {} stay in {}: {error:#}", launch.attempt, directory.display());
        }
        if ending.state() == State::Succeeded
            && let Err(error) = files::keep_outputs(launch, &self.config.places)
        {
            (ending.cause, ending.message) = (Some(Cause::Outputs), Some(format!("{error:#}")));
        }
        ending
    }
}
