//! The server's side: makes each attempt's container, and sees to it that it is gone afterwards.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_model::{AttemptId, Ending, Launch};
use neap_spec::{FullPath, Image, Progress};
use tokio::task::spawn_blocking;

use crate::description::{Description, gpus, image_of};
use crate::engine::{Engine, Error, find_socket};
use crate::note::{self, Note};
use crate::turns::Turns;
use crate::volumes::{self, Scratch};
use crate::{Environment, images};

/// For an engine that is restarting.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Containers {
    home: PathBuf,
    settings: neap_spec::Containers,
    /// For each attempt, and for each tenant's pull of an image.
    turns: Turns,
}

/// What a container is made from.
pub struct Order<'a> {
    pub launch: &'a Launch,
    /// The task's, with its secrets.
    pub environment: &'a Environment,
    /// Where the engine is, and the owner's logins.
    pub owners_environment: Environment,
    pub pull_secret: Option<String>,
    /// The task's folders, with its files laid. No tenant can put another in the place of either.
    pub work: PathBuf,
    pub logs: PathBuf,
    pub show: &'a (dyn Fn(Progress) + Sync),
    /// Comes right before a container of the same attempt is replaced.
    pub ensure_leading: &'a (dyn Fn() -> std::io::Result<()> + Sync),
}

impl Containers {
    pub fn new(home: &Path, settings: neap_spec::Containers) -> Self {
        Self { home: home.into(), settings, turns: Turns::default() }
    }

    fn notes(&self) -> PathBuf {
        self.home.join("containers")
    }

    /// Holds its note and its volumes of a `size`.
    pub fn folder(&self, attempt: AttemptId) -> PathBuf {
        self.notes().join(attempt.to_string())
    }

    /// Those that may have a container.
    pub fn attempts(&self) -> Vec<AttemptId> {
        let folders = fs::read_dir(self.notes()).into_iter().flatten().flatten();
        folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).collect()
    }

    /// For an attempt that has never started. The container is not started either.
    pub async fn create(&self, order: Order<'_>) -> Result<()> {
        let (launch, folder) = (order.launch, self.folder(order.launch.attempt));
        let engine = Engine::new(&find_socket(self.settings.engine.as_deref(), &order.owners_environment)?)?;
        let podman = engine.podman().await.map_err(|error| match error {
            Error::Unreachable { .. } => {
                anyhow::anyhow!("{error}; is it running, and may the server's user use it?")
            }
            Error::Refused { .. } => {
                anyhow::anyhow!("{} is no container engine: {error}", engine.socket.display())
            }
        })?;
        ensure!(
            podman.is_none() || gpus(launch).is_empty(),
            "Podman does not give GPUs through the Docker API; use Docker"
        );
        let image_id = self.image(&engine, &order).await?;

        let turn = self.turns.take(launch.attempt).await;
        (order.ensure_leading)()?;
        self.remove(launch.attempt, Duration::ZERO).await?;
        let (volumes, scratch) = self.volumes(launch)?;
        let ports = launch.task().ports.iter();
        let home = neap_blobs::digest_of(self.home.as_os_str().as_encoded_bytes());
        let note = Note {
            socket: engine.socket.clone(),
            name: format!("neap-{}-{}{}", launch.attempt, &home.as_str()[..8], launch.stamp),
            grace: launch.grace,
            scratch,
            floating_ports: ports
                .filter(|port| port.outside.is_none())
                .map(|port| port.inside_with_protocol())
                .collect(),
            hides_oom: podman.is_some_and(|major| major < 5),
            outcome: None,
            is_removed: false,
        };
        let Order { environment, work, logs, .. } = order;
        let network = self.settings.network.as_deref();
        let description = Description {
            launch,
            image_id: &image_id,
            environment,
            work: &work,
            logs: &logs,
            volumes: &volumes,
            network,
        }
        .json();
        let (name, is_owners) = (note.name.clone(), launch.plan.identity.account.is_none());
        let ours: Vec<_> = volumes
            .into_iter()
            .filter(|volume| !self.settings.claims.values().any(|given| given == volume))
            .collect();
        let has_limit = launch.memory_limit.is_some();
        let write = move || {
            fs::create_dir_all(&folder)?;
            ours.iter().try_for_each(|volume| volumes::make(volume))?;
            if is_owners {
                volumes::open_work(&work).and(volumes::make(&logs))?;
            }
            note.write(&folder)
        };
        // Even if the attempt is cancelled, or the container could appear after its removal.
        let create = tokio::spawn(async move {
            let _turn = turn;
            spawn_blocking(write).await?.context("cannot make its volumes")?;
            engine.create(&name, &description).await.context("the engine refuses its container")?;
            // An engine drops a limit that it has no cgroup for.
            let made = if has_limit { engine.inspect(&name).await? } else { None };
            ensure!(
                made.is_none_or(|made| made.host_config.memory > 0),
                "this container engine cannot limit memory"
            );
            Ok(())
        });
        create.await?
    }

    async fn image(&self, engine: &Engine, order: &Order<'_>) -> Result<String> {
        let (image, identity): (Image, _) =
            (image_of(order.launch).unwrap_or_default().parse()?, &order.launch.plan.identity);
        let pull = format!("{} {}", image.full_name(), identity.tenant);
        let needs_receipt = identity.account.is_some() && !self.settings.shares(&image);
        let receipt =
            needs_receipt.then(|| self.home.join("images").join(neap_blobs::digest_of(&pull).as_str()));
        // The copies of a step wait for one of them to pull it.
        let _turn = self.turns.take(pull).await;
        images::bring(engine, &image, receipt.as_deref(), order).await
    }

    /// The folder of each, and those that have a size.
    fn volumes(&self, launch: &Launch) -> Result<(Vec<PathBuf>, Vec<Scratch>)> {
        let (tenant, mut folders, mut scratch) = (&launch.plan.identity.tenant, Vec::new(), Vec::new());
        for (position, (target, volume)) in launch.task().volumes.iter().enumerate() {
            let folder = match &volume.claim {
                Some(claim) => {
                    let path = FullPath { queue: tenant.clone(), name: claim.parse()? };
                    let given = self.settings.claims.get(&path).cloned();
                    ensure!(
                        given.as_ref().is_none_or(|given| given.exists()),
                        "the folder of the claim `{path}` is missing"
                    );
                    given.unwrap_or_else(|| {
                        self.home.join("volumes").join(volumes::folder_of(tenant)).join(path.name.as_str())
                    })
                }
                None => self.folder(launch.attempt).join(position.to_string()),
            };
            scratch.extend(volume.size.map(|size| Scratch {
                folder: folder.clone(),
                target: target.clone(),
                size,
            }));
            folders.push(folder);
        }
        Ok((folders, scratch))
    }

    async fn remove(&self, attempt: AttemptId, patience: Duration) -> Result<()> {
        match Note::read(&self.folder(attempt))? {
            Some(note) if !note.is_removed => note.remove_container(patience).await,
            _ => Ok(()),
        }
    }

    /// Once its supervisor is gone: removes the container if that has not, and says how the attempt ended.
    pub async fn conclude(&self, launch: &Launch, supervisors: Ending) -> Ending {
        let _turn = self.turns.take(launch.attempt).await;
        let outcome = Note::read(&self.folder(launch.attempt)).ok().flatten().and_then(|note| note.outcome);
        let is_over = matches!(outcome, Some(note::Outcome::Exited { .. }));
        let mut ending = note::ending(supervisors, outcome, launch.memory_limit);
        if !is_over && let Err(error) = self.remove(launch.attempt, PATIENCE).await {
            let warning = format!("its container is removed as soon as that can be done ({error})");
            ending.message =
                Some(ending.message.map_or(warning.clone(), |message| format!("{message}; {warning}")));
        }
        ending
    }

    /// Removes what is left of an attempt, unless its engine is away. `remove_folder` blocks.
    pub async fn discard(&self, attempt: AttemptId, remove_folder: fn(&Path)) -> Result<()> {
        let (_turn, folder) = (self.turns.take(attempt).await, self.folder(attempt));
        self.remove(attempt, Duration::ZERO).await?;
        Ok(spawn_blocking(move || remove_folder(&folder)).await?)
    }
}
