//! The work before an attempt's process and after it. It is shared with the jobs that do the slow parts.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use neap_logs::{Log, Position, Writer};
use neap_model::{AttemptId, Ending, Launch, Program, Report};
use neap_spec::{Cause, State, limits};
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::spawn_blocking;

use super::directories::LOG_DIRECTORY;
use super::spark::{Guest, Installations};
use super::{Config, files, tenants};
use crate::Places;
use crate::environment::{Environment, inherited_environment};
use crate::protocol::Spawn;

pub struct Stager {
    pub config: Config,
    /// What a task has unless its caller or manifest says otherwise.
    environment: Environment,
    spark: Installations,
    tenants_spark: Installations,
    /// The secrets that live attempts were given, which may have been changed since.
    given: Mutex<HashMap<AttemptId, Vec<String>>>,
    /// Unbounded, but it holds a few reports for each live attempt at most: the reader shares this thread.
    reports: UnboundedSender<Report>,
}

impl Stager {
    pub fn new(config: Config, reports: UnboundedSender<Report>) -> Self {
        let environment = inherited_environment();
        let spark = Installations::new(config.places.spark());
        let tenants_spark = Installations::new(config.tenant_places.spark());
        Self { spark, tenants_spark, given: Mutex::default(), config, environment, reports }
    }

    pub fn report(&self, report: Report) {
        _ = self.reports.send(report);
    }

    fn log(&self, attempt: AttemptId) -> Log {
        Log::new(&self.config.places.logs(), attempt.run, attempt.serial)
    }

    fn places(&self, launch: &Launch) -> &Places {
        if launch.plan.identity.account.is_some() { &self.config.tenant_places } else { &self.config.places }
    }

    pub fn forget(&self, attempt: AttemptId) {
        _ = self.given.lock().map(|mut given| given.remove(&attempt));
    }

    pub fn environment(&self, launch: &Launch) -> Environment {
        let (caller, task) = (&launch.plan.caller, self.places(launch).task(launch.attempt));
        let mut environment = Environment::new();
        if let Some(account) = &launch.plan.identity.account {
            environment = tenants::environment(account, &task, &self.environment);
        } else if caller.directory.is_none() {
            if self.config.has_own_environment || caller.env.is_empty() {
                environment.clone_from(&self.environment);
            }
            environment.insert("NEAP_HOME".into(), self.config.places.home.display().to_string());
            // Python holds back output to a pipe, and the log would not be live.
            environment.insert("PYTHONUNBUFFERED".into(), "1".into());
        }
        environment.extend(caller.env.clone());
        environment.extend(launch.env.iter().cloned());
        environment.insert("NEAP_LOG_DIR".into(), task.join(LOG_DIRECTORY).display().to_string());
        environment
    }

    pub fn spawn(
        &self,
        launch: &Launch,
        mut arguments: Vec<String>,
        mut environment: Environment,
    ) -> Result<Spawn> {
        let mut secrets = Vec::new();
        for (variable, path) in &launch.secrets {
            let value = (self.config.secrets)(path)?;
            environment.insert(variable.clone(), value.clone());
            secrets.push(value);
        }
        if !secrets.is_empty() {
            let most = limits::SECRET_BYTES_IN_TASK;
            ensure!(
                secrets.iter().map(String::len).sum::<usize>() <= most,
                "its secrets are more than {} KiB together",
                most >> 10
            );
            _ = self.given.lock().map(|mut given| given.insert(launch.attempt, secrets.clone()));
        }
        let account = launch.plan.identity.account.clone();
        if account.is_some() {
            // So the program is looked for by the account, and not with the keeper's rights.
            arguments.splice(..0, ["/usr/bin/env".into(), "--".into()]);
        }
        let callers = launch.plan.caller.directory.as_ref();
        Ok(Spawn {
            attempt: launch.attempt,
            arguments,
            directory: callers.map_or_else(|| self.places(launch).work(launch.attempt), Into::into),
            environment,
            umask: if account.is_some() { 0o077 } else { launch.plan.caller.umask.unwrap_or(0o022) },
            account,
            secrets,
            memory_limit: launch.memory_limit,
            grace: launch.grace,
            log: self.log(launch.attempt),
            rotation: self.config.rotation,
        })
    }

    pub async fn prepare(self: Arc<Self>, launch: Arc<Launch>) -> Result<Spawn> {
        if let Some(account) = launch.plan.identity.account.clone() {
            let (stager, id) = (self.clone(), launch.attempt);
            let create = move || {
                tenants::create_directory(id, &account, &stager.config.tenant_places, &stager.config.places)
            };
            spawn_blocking(create).await?.context("cannot make its directory")?;
        }
        let mut environment = self.environment(&launch);
        let arguments = match &launch.program {
            Program::Command(arguments) => arguments.clone(),
            Program::Spark(spark) => {
                let show = |progress| self.report(Report::Preparing(launch.attempt, progress));
                let task = self.places(&launch).task(launch.attempt);
                let guest = launch
                    .plan
                    .identity
                    .account
                    .as_ref()
                    .map(|account| Guest { account, servers: &self.environment });
                let installations = if guest.is_some() { &self.tenants_spark } else { &self.spark };
                installations.command(spark, &task, &mut environment, guest, show).await?
            }
        };
        let spawn = self.spawn(&launch, arguments, environment)?;
        spawn_blocking(move || files::lay(&launch, self.places(&launch), &self.config.blobs)).await??;
        Ok(spawn)
    }

    pub fn collect(&self, launch: &Launch, mut ending: Ending, log_end: Position) -> Ending {
        let (places, account) = (self.places(launch), launch.plan.identity.account.as_ref());
        let directory = places.task(launch.attempt).join(LOG_DIRECTORY);
        let given = self.given.lock().ok().and_then(|given| given.get(&launch.attempt).cloned());
        let current = || launch.secrets.iter().flat_map(|(_, path)| (self.config.secrets)(path)).collect();
        let log = Writer::new(self.log(launch.attempt), self.config.rotation, log_end)
            .hiding(&given.unwrap_or_else(current));
        if directory.exists()
            && let Err(error) = files::collect_logs(&directory, account, log, ending.at)
        {
            tracing::warn!("the log files of {} stay in {}: {error:#}", launch.attempt, directory.display());
        }
        if ending.state() == State::Succeeded
            && let Err(error) = files::keep_outputs(launch, places)
        {
            (ending.cause, ending.message) = (Some(Cause::Outputs), Some(format!("{error:#}")));
        }
        if account.is_some() && launch.outputs.is_empty() {
            tenants::remove_if_empty(launch.attempt, places, &self.config.places);
        }
        ending
    }
}
