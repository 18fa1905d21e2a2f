//! Where tasks run, and where their work is kept. This is the one place that knows which runner the server has.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use neap_blobs::Blobs;
use neap_local::Places;
use neap_logs::Rotation;
use neap_model::{Order, Report};
use neap_spec::{Node, Resources, Settings};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::Home;
use crate::inspector::Inspector;
use crate::tenure::Tenure;

/// The database of replicas records it, so that whichever leads finds the same tasks.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Workplace {
    /// Tasks are processes of the keeper of one home, which also has their logs and uploads.
    Machine { id: String, host: String, home: PathBuf },
    /// Tasks are pods, and the replica's own home is only a cache of the bucket.
    Kubernetes { name: String },
}

/// What a runner is given for one term.
pub(crate) struct Supplies<'a> {
    pub settings: &'a Settings,
    /// As `Workplace::home` gave it.
    pub home: &'a Home,
    pub blobs: Blobs,
    pub secrets: neap_local::Secrets,
    /// What couriers' passes are made from.
    pub key: String,
    pub tenure: Arc<Tenure>,
}

pub(crate) struct Runner {
    pub orders: UnboundedSender<Order>,
    pub reports: UnboundedReceiver<Report>,
    /// For the loop's thread, which polls it only while the tenure holds. It ends when the orders do.
    pub work: BoxFuture<'static, ()>,
}

impl Workplace {
    /// What this server has when it is alone, or the first.
    pub fn own(settings: &Settings, home: &Home) -> Result<Self> {
        let size = local_node(settings).size;
        ensure!(size.cpu.0 > 0 && size.memory.0 > 0, "`cpu` and `memory` must be more than zero");
        rotation(settings)?;
        if let Some(kubernetes) = &settings.kubernetes {
            let has_place = settings.database.is_none() || settings.s3.is_some();
            ensure!(
                has_place,
                "with `kubernetes` and `database`, uploads, outputs and logs need a place that every replica has; set `s3`"
            );
            return Ok(Self::Kubernetes { name: kubernetes.name.clone() });
        }
        tenant_directory(settings, home)?;
        let id = std::fs::read_to_string("/etc/machine-id").ok().map(|id| id.trim().to_owned());
        let id = id.filter(|id| !id.is_empty()).unwrap_or_else(host_name);
        // Hashed, as systemd asks of those who pass it on.
        let id = neap_blobs::digest_of(format!("neap {id}")).to_string();
        Ok(Self::Machine { id, host: host_name(), home: home.path().into() })
    }

    /// The home with the logs, the uploads, and the token and keys unless the settings name others.
    pub fn home(&self, own: &Home) -> Home {
        match self {
            Self::Machine { home, .. } => Home::at(home.clone()),
            Self::Kubernetes { .. } => own.clone(),
        }
    }

    /// Whether a replica can work here. `own` is what it would have alone, and `database` is that one's id.
    pub fn admit(&self, own: &Self, database: &str) -> Result<()> {
        let (Self::Machine { id, host, home }, Self::Machine { id: own_id, .. }) = (self, own) else {
            ensure!(
                self == own,
                "this database's replicas have another `kubernetes` setting; to change it, let every run end, and start once with `--replace-shared`"
            );
            return Ok(());
        };
        // Containers of one image share an id, but not their homes.
        let is_here = Home::at(home.clone())
            .database_note()
            .is_ok_and(|note| note.is_some_and(|note| note.id == database));
        ensure!(
            id == own_id && is_here,
            "this database's tasks are processes of the machine `{host}`, kept in {}, which is out of this replica's reach; \
             replicas on several machines need `--kubernetes`. If that home is gone for good, start once with `--replace-shared`",
            home.display()
        );
        Ok(())
    }

    pub fn runner(&self, supplies: Supplies) -> Result<(Runner, Inspector)> {
        let Supplies { settings, home, blobs, secrets, key, tenure } = supplies;
        let ((orders, its_orders), (its_reports, reports)) = (unbounded_channel(), unbounded_channel());
        let (inspector, work) = match &settings.kubernetes {
            Some(kubernetes) => {
                let config = neap_kube::Config {
                    settings: kubernetes.clone().into(),
                    places: Places { home: home.path().into() },
                    blobs,
                    secrets,
                    rotation: rotation(settings)?,
                    s3: settings.s3.clone(),
                    key,
                    leads: Arc::new(move || tenure.holds()),
                };
                let (inspector, work) = neap_kube::start(config, its_orders, its_reports)?;
                (Inspector::Pods(inspector), work.boxed())
            }
            None => {
                let config = neap_local::Config {
                    places: Places { home: home.path().into() },
                    tenant_places: Places { home: tenant_directory(settings, home)? },
                    secrets,
                    blobs,
                    node: local_node(settings),
                    devices: settings.node.devices.clone(),
                    rotation: rotation(settings)?,
                    has_own_environment: !settings.is_automatic,
                    s3: settings.s3.clone(),
                    containers: settings.containers.clone().unwrap_or_default(),
                    fast_start: settings.fast_start.unwrap_or(true),
                    standbys: settings.standbys.unwrap_or(2) as usize,
                    epoch: tenure.epoch.0,
                    is_leading: Box::new(move || tenure.holds()),
                };
                let runner = neap_local::Runner::new(config, its_reports)
                    .with_context(|| format!("cannot work in {home}"))?;
                (Inspector::Machine(runner.inspector()), runner.run(its_orders).boxed())
            }
        };
        Ok((Runner { orders, reports, work }, inspector))
    }
}

/// Unless tasks are pods.
pub fn local_size(settings: &Settings) -> Option<Resources> {
    settings.kubernetes.is_none().then(|| local_node(settings).size)
}

/// This machine, as it is scheduled.
fn local_node(settings: &Settings) -> Node {
    let machine = neap_local::machine_size();
    settings.node.node(
        "local".parse().expect("it is a valid name"),
        settings.cpu.unwrap_or(machine.cpu),
        settings.memory.unwrap_or(machine.memory),
    )
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

pub(crate) fn tenant_directory(settings: &Settings, home: &Home) -> Result<PathBuf> {
    let directory = settings.tenant_directory.clone();
    ensure!(
        !directory.as_ref().is_some_and(|directory| directory.starts_with(home.path())),
        "`tenant_directory` must be outside the home, which other accounts cannot enter"
    );
    Ok(directory.unwrap_or_else(|| home.usual_tenant_directory()))
}

fn rotation(settings: &Settings) -> Result<Rotation> {
    let usual = Rotation::default();
    let file_bytes = settings.log_file_size.map_or(usual.file_bytes, |size| size.0);
    ensure!((1 << 10..=1 << 30).contains(&file_bytes), "`log_file_size` must be from 1Ki to 1Gi");
    Ok(Rotation { file_bytes, files: settings.log_files.unwrap_or(usual.files) })
}
