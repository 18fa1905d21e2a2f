//! The work before an attempt's process and after it. It is shared with the jobs that do the slow parts.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, bail, ensure};
use neap_container::{Containers, image_of};
use neap_logs::{Log, Position, Writer};
use neap_model::{Account, AttemptId, Ending, Launch, Program, Report, SparkLaunch};
use neap_packages::Cache;
use neap_spec::{Cause, FullPath, JvmStart, LaunchReport, Period, Progress, State, limits};
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::spawn_blocking;

use super::directories::LOG_DIRECTORY;
use super::report::report;
use super::standbys::{self, Recipe, Standbys};
use super::{Config, Values, check_values, files, read_values, tenants, volumes};
use crate::Places;
use crate::accounts::act_as;
use crate::environment::{Environment, inherited_environment};
use crate::protocol::{Spawn, Standby};
use crate::spark::{Invocation, Place, Sparks, remains};

/// A supervisor outlasts its container's grace by this, to kill that and remove it.
const SUPERVISORS_GRACE: Period = Period::seconds(10);

pub struct Stager {
    pub config: Config,
    /// What a task has unless its caller or manifest says otherwise.
    environment: Environment,
    pub packages: Cache,
    pub containers: Containers,
    sparks: Sparks,
    tenants_sparks: Sparks,
    standbys: Mutex<Standbys>,
    /// The secrets that live attempts were given, which may have been changed since.
    given: Mutex<HashMap<AttemptId, Vec<String>>>,
    /// Unbounded, but it holds a few reports for each live attempt at most: the reader shares this thread.
    reports: UnboundedSender<Report>,
}

impl Stager {
    pub fn new(config: Config, reports: UnboundedSender<Report>) -> Self {
        let environment = inherited_environment();
        let [sparks, tenants_sparks] = [&config.places, &config.tenant_places].map(|places| {
            Sparks::new(places.spark(), config.blobs.clone(), config.s3.clone(), config.fast_start)
        });
        let standbys = Standbys::new(config.standbys).into();
        let containers = Containers::new(&config.places.home, config.containers.clone());
        let packages = Cache::new(config.places.packages());
        Self {
            packages,
            containers,
            sparks,
            tenants_sparks,
            standbys,
            given: Mutex::default(),
            config,
            environment,
            reports,
        }
    }

    pub fn standbys(&self) -> MutexGuard<'_, Standbys> {
        self.standbys.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn report(&self, report: Report) {
        _ = self.reports.send(report);
    }

    pub fn log(&self, attempt: AttemptId) -> Log {
        Log::new(&self.config.places.logs(), attempt.run, attempt.serial)
    }

    pub fn places(&self, account: Option<&Account>) -> &Places {
        if account.is_some() { &self.config.tenant_places } else { &self.config.places }
    }

    pub fn forget(&self, attempt: AttemptId) {
        _ = self.given.lock().map(|mut given| given.remove(&attempt));
    }

    fn environment(&self, launch: &Launch) -> Environment {
        if image_of(launch).is_some() {
            let pair = |name: &str, value: &str| [(name.to_string(), value.to_string())];
            let given = pair("PYTHONUNBUFFERED", "1").into_iter().chain(launch.env.iter().cloned());
            return given.chain(pair("NEAP_LOG_DIR", neap_container::LOGS)).collect();
        }
        let (caller, task) =
            (&launch.plan.caller, self.places(launch.plan.identity.account.as_ref()).task(launch.attempt));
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
        if let Program::Spark(spark) = &launch.program {
            environment.extend(admins_variables(spark));
        }
        environment.extend(launch.env.iter().cloned());
        environment.insert("NEAP_LOG_DIR".into(), task.join(LOG_DIRECTORY).display().to_string());
        environment
    }

    /// Where it works.
    fn directory(&self, launch: &Launch) -> PathBuf {
        let own = || self.places(launch.plan.identity.account.as_ref()).work(launch.attempt);
        launch
            .plan
            .caller
            .directory
            .as_ref()
            .filter(|_| image_of(launch).is_none())
            .map_or_else(own, Into::into)
    }

    /// For a Spark task, it has no command yet.
    pub fn spawn(&self, launch: &Launch) -> Result<Spawn> {
        ensure!(
            launch.instance.iter().all(|instance| !instance.ports.contains(&0)),
            "this machine has no free port for it"
        );
        let spawn = self.describe(launch)?;
        if !spawn.secrets.is_empty() {
            _ = self.given.lock().map(|mut given| given.insert(launch.attempt, spawn.secrets.clone()));
        }
        Ok(spawn)
    }

    fn describe(&self, launch: &Launch) -> Result<Spawn> {
        let mut environment = self.environment(launch);
        let mut secrets = Vec::new();
        for (variable, path) in &launch.secrets {
            let value = (self.config.secrets)(path)?;
            environment.insert(variable.clone(), value.clone());
            secrets.push(value);
        }
        let most = limits::SECRET_BYTES_IN_TASK;
        ensure!(
            secrets.iter().map(String::len).sum::<usize>() <= most,
            "its secrets are more than {} KiB together",
            most >> 10
        );
        let account = launch.plan.identity.account.clone();
        Ok(Spawn {
            attempt: launch.attempt,
            arguments: match &launch.program {
                Program::Command(arguments) if image_of(launch).is_some() => arguments.clone(),
                Program::Command(arguments) => looked_up_by(account.as_ref(), arguments.clone()),
                Program::Own(arguments) => [&[crate::OWN_PROGRAM.into()], &arguments[..]].concat(),
                Program::Spark(_) | Program::Guest | Program::Executor => Vec::new(),
            },
            directory: self.directory(launch),
            environment,
            umask: if account.is_some() { 0o077 } else { launch.plan.caller.umask.unwrap_or(0o022) },
            account,
            secrets,
            memory_limit: launch.memory_limit,
            grace: launch.grace,
            log: self.log(launch.attempt),
            rotation: self.config.rotation,
            standby: None,
        })
    }

    pub async fn prepare(self: Arc<Self>, launch: Arc<Launch>) -> Result<Spawn> {
        if let Some(account) = launch.plan.identity.account.clone() {
            let (stager, id) = (self.clone(), launch.attempt);
            let create_directory = if image_of(&launch).is_some() {
                tenants::create_directory_to_mount
            } else {
                tenants::create_directory
            };
            let create = move || {
                stager.config.ensure_leading()?;
                create_directory(id, &account, &stager.config.tenant_places, &stager.config.places)
            };
            spawn_blocking(create).await?.context("cannot make its directory")?;
        }
        for file in &launch.files {
            self.config
                .blobs
                .fetch(&file.digest)
                .await
                .with_context(|| format!("cannot fetch the file `{}`", file.path))?;
        }
        let show = |progress| self.report(Report::Preparing(launch.attempt, progress));
        let (mut spawn, spark) =
            self.clone().invoke(launch.clone(), self.spawn(&launch)?, Some(&show)).await?;
        let (stager, laid) = (self.clone(), launch.clone());
        let lay = move || {
            stager.config.ensure_leading()?;
            volumes::make(&laid).context("cannot make its volume")?;
            spark.map(|spark| stager.lay_spark(&laid, spark, &mut spawn)).transpose()?;
            let places = stager.places(spawn.account.as_ref());
            files::lay(&laid, places, &stager.config.blobs, &stager.packages).map(|()| spawn)
        };
        let spawn = spawn_blocking(lay).await??;
        if image_of(&launch).is_some() { self.contain(&launch, spawn, &show).await } else { Ok(spawn) }
    }

    /// Makes the container that `task` describes, and returns the supervisor of that.
    async fn contain(&self, launch: &Launch, task: Spawn, show: &(dyn Fn(Progress) + Sync)) -> Result<Spawn> {
        let (plan, id) = (&launch.plan, launch.attempt);
        let pull_secret = launch.task().pod.as_ref().and_then(|pod| pod.pull_secret.clone());
        let pull_secret = pull_secret
            .map(|name| (self.config.secrets)(&FullPath { queue: plan.identity.tenant.clone(), name }));
        let order = neap_container::Order {
            launch,
            environment: &task.environment,
            owners_environment: self.environment.clone().into_iter().chain(plan.caller.env.clone()).collect(),
            pull_secret: pull_secret.transpose()?,
            work: task.directory.clone(),
            logs: self.places(task.account.as_ref()).task(id).join(LOG_DIRECTORY),
            show,
            ensure_leading: &|| self.config.ensure_leading(),
        };
        self.containers.create(order).await?;
        let folder = self.containers.folder(id).display().to_string();
        Ok(Spawn {
            arguments: vec![crate::OWN_PROGRAM.into(), neap_container::COMMAND.into(), folder],
            directory: "/".into(),
            environment: Environment::new(),
            umask: 0o077,
            account: None,
            memory_limit: None,
            ..task
        })
    }

    /// Runs a command inside an instance whose first process this is. Returns its exit code.
    pub async fn exec(&self, launch: &Launch, pid: u32, session: neap_api::ExecSession) -> Result<u8> {
        if image_of(launch).is_some() {
            return self.containers.exec(launch.attempt, session).await;
        }
        let own = self.describe(launch)?;
        crate::enter::exec(
            Spawn { arguments: looked_up_by(own.account.as_ref(), session.command.clone()), ..own },
            pid,
            session,
        )
        .await
    }

    /// How it would be started.
    pub async fn rehearse(self: Arc<Self>, launch: Arc<Launch>) -> Result<LaunchReport> {
        if launch.plan.identity.account.is_some() && matches!(launch.program, Program::Spark(_)) {
            tenants::create_passages(&self.config.tenant_places)?;
        }
        let (spawn, spark) = self.clone().invoke(launch.clone(), self.describe(&launch)?, None).await?;
        Ok(report(&launch, &spawn, spark.as_ref()))
    }

    /// Gives a Spark task its command.
    async fn invoke(
        self: Arc<Self>,
        launch: Arc<Launch>,
        mut spawn: Spawn,
        show: Option<&(dyn Fn(Progress) + Sync)>,
    ) -> Result<(Spawn, Option<Invocation>)> {
        let Program::Spark(spark) = &launch.program else { return Ok((spawn, None)) };
        let equipment = match spawn.account {
            None => self.sparks.equip(spark, spawn.environment.clone(), show).await?,
            Some(_) => {
                if let Some((name, _)) =
                    launch.env.iter().find(|(name, _)| ["SPARK_HOME", "JAVA_HOME"].contains(&&**name))
                {
                    bail!(
                        "a task that runs as another account takes `{name}` from its runtime; remove it from `env`"
                    );
                }
                let servers = self.environment.clone().into_iter().chain(admins_variables(spark)).collect();
                self.tenants_sparks.equip(spark, servers, show).await.map_err(withheld)?
            }
        };
        let spark = spark.clone();
        spawn_blocking(move || {
            let (account, task) =
                (spawn.account.as_ref(), self.places(spawn.account.as_ref()).task(launch.attempt));
            let of_runtime = spark.runtime.iter().flat_map(|runtime| runtime.spec.env.keys());
            let own_variables = of_runtime
                .filter(|name| !["PATH", "JAVA_HOME"].contains(&name.as_str()))
                .chain(launch.env.iter().map(|(name, _)| name))
                .chain(launch.secrets.iter().map(|(name, _)| name));
            let place = Place {
                task: &task,
                has_own_directory: launch.plan.caller.directory.is_none(),
                is_owners: account.is_none(),
                own_variables: own_variables.map(String::as_str).collect(),
            };
            let invocation =
                act_as(account, || equipment.invocation(&spark, &place, &mut spawn.environment))?;
            let s3_key = self.config.s3.iter().map(|s3| s3.secret_key.clone());
            spawn.secrets.extend(s3_key.filter(|_| place.is_owners));
            spawn.arguments = invocation
                .wrapper
                .clone()
                .unwrap_or_else(|| looked_up_by(account, invocation.command.clone()));
            Ok((spawn, Some(invocation)))
        })
        .await?
    }

    /// Writes what its command names, gives it a standby if one suits, and notes how it starts.
    fn lay_spark(&self, launch: &Launch, spark: Invocation, spawn: &mut Spawn) -> Result<()> {
        let (account, id) = (launch.plan.identity.account.as_ref(), launch.attempt);
        let (places, task) = (self.places(account), self.places(account).task(id));
        act_as(account, || {
            fs::create_dir(task.join(remains::EVENTS))?;
            spark.files.iter().try_for_each(|(name, content)| write_private(&task.join(name), content))
        })?;
        if let Program::Spark(launch) = &launch.program
            && let Some(replayed) = launch.replays
        {
            remains::lay_events(&self.log(replayed), &places.work(id), account)?;
        }
        let cold = if spark.has_archive { JvmStart::Archive } else { JvmStart::Cold };
        let start = self.claim_standby(launch, &spark, spawn).unwrap_or(cold);
        let start = Some(start).filter(|_| spark.application.has_driver_here());
        Ok(remains::note_launch(
            &self.log(id),
            &LaunchReport { start, ..report(launch, spawn, Some(&spark)) },
        )?)
    }

    fn claim_standby(&self, launch: &Launch, spark: &Invocation, spawn: &mut Spawn) -> Option<JvmStart> {
        let (account, jvm) = (launch.plan.identity.account.as_ref(), spark.jvm.clone()?);
        let (places, mut environment) = (self.places(account), spawn.environment.clone());
        let late = standbys::take_late_variables(&mut environment, &places.task(launch.attempt));
        let order =
            [&late[..], &[String::new()], &spark.command[jvm.command.len() + 1..]].concat().join("\0");
        let directory = match &launch.plan.caller.directory {
            Some(directory) => Some((directory.into(), fs::metadata(directory).ok()?.ino())),
            None => None,
        };
        let (has_own_directory, memory) = (directory.is_none(), launch.resources.memory);
        let Spawn { umask, memory_limit, .. } = *spawn;
        let recipe =
            Recipe { jvm, environment, directory, umask, account: account.cloned(), memory_limit, memory };
        let (standby, is_ready) = self.standbys().take(recipe, launch.attempt)?;
        let hand_over = || {
            write_private(&places.task(standby).join("order"), order.as_bytes())?;
            has_own_directory
                .then(|| standbys::hand_over_directory(&places.work(standby), &places.work(launch.attempt)))
                .transpose()
        };
        act_as(account, hand_over).ok()?;
        spawn.standby = Some(Standby::Claims(standby));
        Some(if is_ready { JvmStart::Standby } else { JvmStart::Warming })
    }

    /// Makes its directory.
    pub fn standby(&self, id: AttemptId, recipe: &Recipe) -> Result<Spawn> {
        let (account, places) = (recipe.account.as_ref(), self.places(recipe.account.as_ref()));
        match account {
            Some(account) => tenants::create_directory(id, account, places, &self.config.places)?,
            None => fs::create_dir_all(places.work(id))?,
        }
        let own =
            ["neap.Standby".into(), places.task(id).display().to_string(), recipe.jvm.quiet_logging.clone()];
        Ok(Spawn {
            attempt: id,
            arguments: looked_up_by(account, recipe.jvm.command.iter().cloned().chain(own).collect()),
            directory: recipe
                .directory
                .as_ref()
                .map_or_else(|| places.work(id), |(directory, _)| directory.clone()),
            environment: recipe.environment.clone(),
            umask: recipe.umask,
            account: account.cloned(),
            secrets: Vec::new(),
            memory_limit: recipe.memory_limit,
            grace: Period(0),
            log: self.log(id),
            rotation: self.config.rotation,
            standby: Some(Standby::Waits),
        })
    }

    pub fn collect(&self, launch: &Launch, mut ending: Ending, log_end: Position) -> Ending {
        let account = launch.plan.identity.account.as_ref();
        let places = self.places(account);
        let directory = places.task(launch.attempt).join(LOG_DIRECTORY);
        let given = self.given.lock().ok().and_then(|given| given.get(&launch.attempt).cloned());
        let current = || launch.secrets.iter().flat_map(|(_, path)| (self.config.secrets)(path)).collect();
        let secrets = given.unwrap_or_else(current);
        let log = Writer::new(self.log(launch.attempt), self.config.rotation, log_end).hiding(&secrets);
        if launch.instance.is_some() {
            _ = act_as(account, || {
                crate::log_files::close_holes(&directory, self.config.rotation.of_log_directory());
                std::io::Result::Ok(())
            });
        }
        if directory.exists()
            && let Err(error) = files::collect_logs(&directory, account, log, ending.at)
        {
            tracing::warn!("the log files of {} stay in {}: {error:#}", launch.attempt, directory.display());
        }
        if matches!(launch.program, Program::Spark(_))
            && let Err(error) =
                remains::keep(&places.task(launch.attempt), account, &self.log(launch.attempt))
        {
            tracing::warn!("the event log of {} stays in its directory: {error}", launch.attempt);
        }
        if ending.state() == State::Succeeded {
            match files::keep_outputs(launch, places).and_then(|()| self.values(launch, secrets)) {
                Ok(values) => ending.values = values,
                Err(error) => {
                    (ending.cause, ending.message) = (Some(Cause::Outputs), Some(format!("{error:#}")))
                }
            }
        }
        if (account.is_some() || image_of(launch).is_some()) && launch.outputs.is_empty() {
            tenants::remove_if_empty(launch.attempt, places, &self.config.places);
        }
        ending
    }

    fn values(&self, launch: &Launch, mut secrets: Vec<String>) -> Result<Values> {
        let (names, account) = (&launch.task().values, launch.plan.identity.account.as_ref());
        let has_s3_key = account.is_none() && matches!(launch.program, Program::Spark(_));
        secrets.extend(self.config.s3.iter().filter(|_| has_s3_key).map(|s3| s3.secret_key.clone()));
        let values = act_as(account, || read_values(&self.directory(launch), names))?;
        check_values(&values, names, &secrets).map(|()| values)
    }
}

/// What the keeper gives a task's process. With less than its own grace, the runner kills its container instead.
pub fn keepers_grace(launch: &Launch, grace: Period) -> Period {
    let is_supervised = image_of(launch).is_some() && grace >= launch.grace;
    if is_supervised { Period(grace.0.saturating_add(SUPERVISORS_GRACE.0)) } else { grace }
}

/// Those of a Spark task's runtime and cluster.
fn admins_variables(spark: &SparkLaunch) -> Environment {
    let of_runtime = spark.runtime.iter().flat_map(|runtime| runtime.spec.env.clone());
    let hadoop_conf = spark.cluster.iter().flat_map(|cluster| &cluster.hadoop_conf);
    let hadoop_conf = hadoop_conf.flat_map(|folder| {
        ["HADOOP_CONF_DIR", "YARN_CONF_DIR"].map(|name| (name.into(), folder.display().to_string()))
    });
    of_runtime
        .chain(hadoop_conf)
        .chain(spark.cluster.iter().flat_map(|cluster| cluster.env.clone()))
        .collect()
}

/// Another account's program is looked for by that account, and not with the keeper's rights.
fn looked_up_by(account: Option<&Account>, mut arguments: Vec<String>) -> Vec<String> {
    arguments.splice(..0, account.iter().flat_map(|_| ["/usr/bin/env".into(), "--".into()]));
    arguments
}

fn write_private(file: &Path, content: &[u8]) -> std::io::Result<()> {
    File::options().write(true).create_new(true).mode(0o600).open(file)?.write_all(content)
}

/// What pip or Ivy says may name the server's mirror, and is for its admins.
fn withheld(error: anyhow::Error) -> anyhow::Error {
    tracing::warn!("cannot set Spark up: {error:#}");
    anyhow::anyhow!("{error}: the server's log says more")
}
