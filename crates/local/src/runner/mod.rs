//! The local runner: brings this machine to what the store wants, by way of the keeper.

mod directories;
mod files;
mod inspector;
mod link;
mod monitor;
mod report;
mod stager;
mod standbys;
mod tenants;
mod values;
mod volumes;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_blobs::Blobs;
use neap_container::image_of;
use neap_logs::{Position, Rotation};
use neap_model::{
    AttemptId, Devices, Ending, Identity, Launch, Node, Order, Program, Removal, Report, Session, Wanted,
};
use neap_spec::{Cause, Containers, Cpu, FullPath, Memory, Period, Resources, S3, Time};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::directories::Directories;
pub use self::files::{check_output, lay_into, write_config};
pub(crate) use self::files::{open, open_to_read};
pub use self::inspector::Inspector;
use self::link::Link;
use self::stager::{Stager, keepers_grace};
pub use self::values::{Values, check_values, read_values};
use crate::Places;
use crate::places::remove_untrusted;
use crate::protocol::{FromKeeper, Spawn, Standby, Status, ToKeeper};

/// Between tries to remove a container whose engine is away.
const BETWEEN_DISCARDS: Duration = Duration::from_secs(5);

/// Gives a secret's value as it is now.
pub type Secrets = Box<dyn Fn(&FullPath) -> Result<String> + Send + Sync>;

pub struct Config {
    pub places: Places,
    /// For tasks of other accounts, outside the home.
    pub tenant_places: Places,
    pub secrets: Secrets,
    pub blobs: Blobs,
    pub node: neap_spec::Node,
    pub devices: Devices,
    pub rotation: Rotation,
    /// A server that some command happened to start must not pass that command's choices on to other callers.
    pub has_own_environment: bool,
    pub s3: Option<S3>,
    pub containers: Containers,
    pub fast_start: bool,
    pub standbys: usize,
    /// The keeper obeys the highest. It is 0 for a server that has no replicas.
    pub epoch: u64,
    pub is_leading: Box<dyn Fn() -> bool + Send + Sync>,
}

impl Config {
    /// Comes right before a task's directory is cleared or filled. A leader that was paused may find the next one's task there.
    fn ensure_leading(&self) -> std::io::Result<()> {
        (self.is_leading)().then_some(()).ok_or_else(|| std::io::Error::other("this replica no longer leads"))
    }
}

pub struct Runner {
    stager: Arc<Stager>,
    directories: Directories,
    session: Session,
    tasks: HashMap<AttemptId, Task>,
    /// Work on files, which must not hold up other tasks.
    jobs: JoinSet<(AttemptId, Outcome)>,
    /// The server's other threads, on which thousands of checks hold up no decision.
    elsewhere: tokio::runtime::Handle,
}

struct Task {
    launch: Arc<Launch>,
    /// The grace, once it has been told to stop.
    stop: Option<Period>,
    stage: Stage,
    /// The one that it was given.
    standby: Option<AttemptId>,
    /// Of an instance, while it runs.
    monitor: Option<AbortOnDropHandle<()>>,
}

enum Stage {
    Preparing(AbortHandle),
    /// The keeper has it, or the next survey will tell.
    WithKeeper,
    /// The keeper may have it. If not, it is not to be started.
    InDoubt,
    Collecting,
    Ended(Ending),
}

enum Outcome {
    Prepared(Box<Result<Spawn>>),
    Collected(Ending),
    /// Whether nothing is left of its container.
    Discarded(bool),
}

impl Runner {
    pub fn new(config: Config, reports: UnboundedSender<Report>) -> Result<Self> {
        let directories =
            Directories::open(config.places.clone()).context("cannot make the tasks' directory")?;
        standbys::sweep(&config.places);
        let stager = Arc::new(Stager::new(config, reports));
        Ok(Self {
            stager,
            directories,
            session: Session::default(),
            tasks: HashMap::new(),
            jobs: JoinSet::new(),
            elsewhere: tokio::runtime::Handle::current(),
        })
    }

    pub fn inspector(&self) -> Inspector {
        Inspector(self.stager.clone())
    }

    /// Obeys orders until there are no more. The first must be `Adopt`. Tasks run on afterwards.
    pub async fn run(mut self, mut orders: UnboundedReceiver<Order>) {
        if let Some(Order::Adopt(wanted)) = orders.recv().await {
            self.adopt(wanted);
        }
        let stager = self.stager.clone();
        tokio::task::spawn_blocking(move || stager.packages.trim());
        let mut pause = Duration::ZERO;
        loop {
            let session = self.session;
            let Err(error) = self.serve(&mut orders).await else { return };
            tracing::warn!("lost the keeper: {error:#}");
            pause = if self.session == session {
                (2 * pause).clamp(Duration::from_millis(5), Duration::from_secs(1))
            } else {
                Duration::ZERO
            };
            tokio::time::sleep(pause).await;
            if orders.is_closed() {
                return;
            }
        }
    }

    async fn serve(&mut self, orders: &mut UnboundedReceiver<Order>) -> Result<()> {
        let mut link = Link::connect(&self.stager.config.places, self.stager.config.epoch).await?;
        self.reconcile(&mut link).await?;
        loop {
            let next_look = self.cull_standbys(&mut link);
            if orders.is_empty() {
                link.flush().await?;
            }
            tokio::select! {
                biased;
                order = orders.recv() => match order {
                    Some(order) => self.obey(order, &mut link).await?,
                    None => return link.flush().await,
                },
                Some(job) = self.jobs.join_next() => match job {
                    Ok((id, Outcome::Prepared(spawn))) => self.hand_over(id, *spawn, &mut link),
                    Ok((id, Outcome::Collected(ending))) => self.end(id, ending),
                    Ok((id, Outcome::Discarded(false))) => self.discard(id),
                    Ok((_, Outcome::Discarded(true))) | Err(_) => {}
                },
                message = link.receive() => match message? {
                    FromKeeper::Status(id, status) => self.observe(id, status, &mut link),
                    FromKeeper::Wrote(id) => self.stager.report(Report::Wrote(id)),
                    FromKeeper::Hello { .. } | FromKeeper::Survey { .. } => {}
                },
                () = async { tokio::time::sleep_until(next_look.unwrap_or_else(Instant::now)).await }, if next_look.is_some() => {
                    self.add_standby(&mut link)
                }
            }
        }
    }

    async fn obey(&mut self, order: Order, link: &mut Link) -> Result<()> {
        match order {
            Order::Adopt(wanted) => {
                self.adopt(wanted);
                self.reconcile(link).await?;
            }
            Order::Start(launch) if self.tasks.contains_key(&launch.attempt) => {}
            Order::Start(launch) => {
                let id = launch.attempt;
                self.tasks.insert(
                    id,
                    Task {
                        launch: launch.into(),
                        stop: None,
                        stage: Stage::WithKeeper,
                        standby: None,
                        monitor: None,
                    },
                );
                self.start(id, link);
            }
            Order::Stop(id, grace) => self.stop(id, grace, link),
            Order::Bind(_) | Order::Refuse(..) | Order::Wish(_) | Order::Drain(_) => {}
            Order::Remove(path, identity, removal) => self.remove_service(path, &identity, removal),
            Order::Release(id) => {
                if let Some(task) = self.tasks.remove(&id) {
                    task.standby.inspect(|standby| self.tidy(*standby));
                    image_of(&task.launch).inspect(|_| self.discard(id));
                }
                self.directories.forget(id);
                self.stager.forget(id);
                link.send(&ToKeeper::Release(id));
            }
        }
        Ok(())
    }

    fn remove_service(&self, path: FullPath, identity: &Identity, removal: Removal) {
        let (stager, volumes) =
            (self.stager.clone(), self.stager.places(identity.account.as_ref()).volumes(&path));
        tokio::task::spawn_blocking(move || {
            match (removal == Removal::All)
                .then(|| stager.config.ensure_leading().and_then(|()| remove_untrusted(&volumes)))
            {
                Some(Err(error)) => {
                    tracing::warn!("the volumes of {path} stay until the next start: {error}")
                }
                _ => stager.report(Report::Removed(path, removal)),
            }
        });
    }

    fn adopt(&mut self, wanted: Vec<Wanted>) {
        let mut before = std::mem::take(&mut self.tasks);
        for Wanted { launch, stop, is_in_doubt } in wanted {
            let stage = match before.remove(&launch.attempt).map(|task| task.stage) {
                None | Some(Stage::WithKeeper | Stage::InDoubt) if is_in_doubt => Stage::InDoubt,
                stage => stage.unwrap_or(Stage::WithKeeper),
            };
            self.tasks.insert(
                launch.attempt,
                Task { launch: launch.into(), stop, stage, standby: None, monitor: None },
            );
        }
    }

    /// Compares what is wanted with what the keeper has, and reports everything afresh.
    async fn reconcile(&mut self, link: &mut Link) -> Result<()> {
        let (session, kept) = link.survey().await?;
        self.session = session;
        self.stager.standbys().forget_all();
        let Config { node, devices, .. } = &self.stager.config;
        self.stager.report(Report::Node(Node::new(node.clone(), devices.clone(), session)));

        let mut kept: HashMap<_, _> = kept.into_iter().collect();
        let mut wanted: Vec<_> = self.tasks.keys().copied().collect();
        wanted.sort_unstable();
        for id in wanted {
            match (&self.tasks[&id].stage, kept.remove(&id)) {
                (Stage::Ended(ending), _) => self.stager.report(Report::Ended(id, ending.clone())),
                (Stage::Preparing(_) | Stage::Collecting, _) => {}
                (Stage::WithKeeper | Stage::InDoubt, Some(status)) => self.observe(id, status, link),
                (Stage::InDoubt, None) if self.tasks[&id].launch.session == session => {
                    self.tasks.remove(&id);
                    self.stager.report(Report::NeverStarted(id));
                    continue;
                }
                (Stage::WithKeeper | Stage::InDoubt, None) => self.start(id, link),
            }
            if let Some(grace) = self.tasks[&id].stop {
                self.stop(id, grace, link);
            }
        }
        kept.into_iter().for_each(|(id, status)| self.observe(id, status, link));
        self.stager.containers.attempts().into_iter().for_each(|id| self.discard(id));
        Ok(())
    }

    /// Removes what is left of an attempt's container, unless that is wanted.
    fn discard(&mut self, id: AttemptId) {
        if self.tasks.contains_key(&id) {
            return;
        }
        let stager = self.stager.clone();
        self.jobs.spawn(async move {
            let remove =
                |folder: &Path| _ = remove_untrusted(folder).inspect_err(|error| tracing::warn!("{error}"));
            let is_done = stager.containers.discard(id, remove).await.is_ok();
            if !is_done {
                tokio::time::sleep(BETWEEN_DISCARDS).await;
            }
            (id, Outcome::Discarded(is_done))
        });
    }

    /// For an attempt that the keeper does not know.
    fn start(&mut self, id: AttemptId, link: &mut Link) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        if task.launch.session != self.session {
            return self.lose(id);
        }
        if task.stop.is_some() {
            return self.end(id, Ending::without_exit(Cause::Cancelled, None, Time::now()));
        }
        let (stager, launch) = (self.stager.clone(), task.launch.clone());
        let is_owners = launch.plan.identity.account.is_none();
        let created =
            if is_owners { self.directories.create(id, || stager.config.ensure_leading()) } else { Ok(()) };
        match (created, &launch.program) {
            (Err(error), _) => self.hand_over(id, Err(error).context("cannot make its directory"), link),
            (Ok(()), Program::Command(_))
                if is_owners
                    && image_of(&launch).is_none()
                    && !launch.has_files()
                    && launch.instance.iter().all(|instance| instance.volume.is_none()) =>
            {
                self.hand_over(id, stager.spawn(&launch), link);
            }
            (Ok(()), _) => {
                task.stage = Stage::Preparing(
                    self.jobs
                        .spawn(async move { (id, Outcome::Prepared(stager.prepare(launch).await.into())) }),
                );
            }
        }
    }

    fn hand_over(&mut self, id: AttemptId, spawn: Result<Spawn>, link: &mut Link) {
        let Some(task) = self.tasks.get_mut(&id).filter(|task| task.stop.is_none()) else { return };
        match spawn {
            Ok(_) if task.launch.session != self.session => self.lose(id),
            Ok(spawn) => {
                task.stage = Stage::WithKeeper;
                if let Some(Standby::Claims(standby)) = spawn.standby {
                    task.standby = Some(standby);
                    self.stager.standbys().forget(standby, false);
                }
                // Those that are in its way are told first.
                self.cull_standbys(link);
                link.send(&ToKeeper::Start(spawn.into()));
            }
            Err(error) => {
                let is_full = |cause: &(dyn std::error::Error + 'static)| {
                    cause
                        .downcast_ref::<std::io::Error>()
                        .is_some_and(|error| error.kind() == std::io::ErrorKind::StorageFull)
                };
                let cause = if error.chain().any(is_full) { Cause::Disk } else { Cause::Start };
                self.end(id, Ending::without_exit(cause, Some(format!("{error:#}")), Time::now()));
            }
        }
    }

    fn stop(&mut self, id: AttemptId, grace: Period, link: &mut Link) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        task.stop = Some(grace);
        match &task.stage {
            Stage::Preparing(job) => {
                job.abort();
                self.end(id, Ending::without_exit(Cause::Cancelled, None, Time::now()));
            }
            Stage::WithKeeper | Stage::InDoubt => {
                link.send(&ToKeeper::Stop(id, keepers_grace(&task.launch, grace)))
            }
            Stage::Collecting | Stage::Ended(_) => {}
        }
    }

    fn observe(&mut self, id: AttemptId, status: Status, link: &mut Link) {
        match (self.tasks.get_mut(&id), status) {
            (None, Status::Running(_)) if self.stager.standbys().has(id) => {}
            (None, Status::Running(_)) => link.send(&ToKeeper::Stop(id, Period(0))),
            (None, Status::Ended { .. }) => {
                link.send(&ToKeeper::Release(id));
                if id.run == standbys::RUN {
                    self.stager.standbys().forget(id, true);
                    self.tidy(id);
                }
            }
            (Some(task), Status::Running(start)) => {
                let monitor = |_| {
                    self.elsewhere.spawn(monitor::monitor(self.stager.clone(), task.launch.clone(), start))
                };
                task.monitor = task.launch.instance.as_ref().map(monitor).map(AbortOnDropHandle::new);
                self.stager.report(Report::Started(id, start));
                self.stager.report(Report::Wrote(id));
            }
            (Some(task), Status::Ended { ending, log_end }) => {
                task.monitor = None;
                let owes_files = !task.launch.outputs.is_empty() || !task.launch.task().values.is_empty();
                if !owes_files && image_of(&task.launch).is_none() && self.directories.recycle(id) {
                    return self.end(id, ending);
                }
                self.collect(id, ending, Some(log_end));
            }
        }
    }

    /// Sees its container gone, and takes what it has left if the keeper saw it end.
    fn collect(&mut self, id: AttemptId, mut ending: Ending, log_end: Option<Position>) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let (stager, launch) = (self.stager.clone(), task.launch.clone());
        task.stage = Stage::Collecting;
        self.jobs.spawn(async move {
            if image_of(&launch).is_some() {
                ending = stager.containers.conclude(&launch, ending).await;
            }
            if let Some(log_end) = log_end {
                let collected = tokio::task::spawn_blocking(move || stager.collect(&launch, ending, log_end));
                ending = collected.await.unwrap_or_else(|error| {
                    Ending::without_exit(Cause::Lost, Some(error.to_string()), Time::now())
                });
            }
            (id, Outcome::Collected(ending))
        });
    }

    fn room(&self) -> standbys::Room {
        let (size, mut held) = (&self.stager.config.node.size, Resources::default());
        let started =
            self.tasks.values().filter(|task| matches!(task.stage, Stage::WithKeeper | Stage::InDoubt));
        started.for_each(|task| held += &task.launch.resources);
        let free = Resources::new(
            Cpu(size.cpu.0.saturating_sub(held.cpu.0)),
            Memory(size.memory.0.saturating_sub(held.memory.0)),
        );
        standbys::Room { free, is_idle: held.cpu < Cpu(100) }
    }

    /// Returns when to look at them again.
    fn cull_standbys(&self, link: &mut Link) -> Option<Instant> {
        let mut standbys = Some(self.stager.standbys()).filter(|standbys| !standbys.is_unused())?;
        let is_preparing =
            |id| self.tasks.get(&id).is_some_and(|task| matches!(task.stage, Stage::Preparing(_)));
        let (room, is_ready) = (self.room(), |id| self.stager.config.places.task(id).join("ready").is_file());
        standbys
            .cull(&room, is_preparing, is_ready)
            .into_iter()
            .for_each(|id| link.send(&ToKeeper::Stop(id, Period(0))));
        standbys.next_look(&room)
    }

    fn add_standby(&self, link: &mut Link) {
        if self.tasks.values().any(|task| matches!(task.stage, Stage::Preparing(_))) {
            return;
        }
        let Some((id, recipe)) = self.stager.standbys().add(&self.room(), &self.stager.config.places) else {
            return;
        };
        match self.stager.standby(id, &recipe) {
            Ok(spawn) => link.send(&ToKeeper::Start(spawn.into())),
            Err(_) => self.stager.standbys().forget(id, true),
        }
    }

    fn tidy(&self, standby: AttemptId) {
        let places = self.stager.config.places.clone();
        tokio::task::spawn_blocking(move || standbys::tidy(&places, standby));
    }

    fn lose(&mut self, id: AttemptId) {
        let message = "the keeper or the machine died, and any of its processes were stopped".into();
        let ending = Ending::without_exit(Cause::Lost, Some(message), Time::now());
        match self.tasks.get(&id).and_then(|task| image_of(&task.launch)) {
            Some(_) => self.collect(id, ending, None),
            None => self.end(id, ending),
        }
    }

    fn end(&mut self, id: AttemptId, ending: Ending) {
        if let Some(task) = self.tasks.get_mut(&id) {
            (task.stage, task.monitor) = (Stage::Ended(ending.clone()), None);
            self.stager.report(Report::Ended(id, ending));
        }
    }
}
