//! The server: one loop that owns the live state, and the routes around it. Of several replicas, one has these at a time.

mod accounts;
mod archive;
mod attachments;
mod audit;
mod credentials;
mod discovery;
mod election;
mod engine;
mod failure;
mod front;
mod home;
mod hub;
mod inspector;
mod leader;
mod listeners;
mod machine;
mod moving;
mod notify;
mod readers;
mod retention;
mod role;
mod routes;
mod service_views;
mod shared;
mod sites;
mod tenure;
mod term;
mod tls_listener;
mod trace;
mod vault;
mod views;
mod watch;
mod workplace;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_api::Info;
use neap_blobs::{Blobs, Bucket};
use neap_local::Places;
use neap_spec::{Digest, QueueRule, Settings};
use neap_store::{Coordinator, Location, PostgresUrl, Store};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub use home::{Address, Home};
pub use moving::{Moved, move_home};
pub use workplace::local_size;

use crate::accounts::Accounts;
use crate::audit::RefusalCounts;
use crate::election::{Election, Holder};
use crate::engine::Engine;
use crate::hub::Hub;
use crate::inspector::Inspector;
use crate::listeners::Listeners;
use crate::readers::Readers;
use crate::role::Role;
use crate::shared::Shared;
use crate::term::Term;
use crate::vault::Vault;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// For requests under way when the server is told to stop.
const DRAIN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct AlreadyRunning(pub Option<Address>);

/// What a server has for as long as it runs, whether it leads or not.
struct Server {
    settings: Settings,
    location: Location,
    shared: Shared,
    bucket: Option<Bucket>,
    mailer: Option<notify::Mailer>,
    info: Info,
    holder: Holder,
    /// Where the gateway listens.
    gateway_address: std::net::IpAddr,
    role: tokio::sync::watch::Sender<Role>,
    stopping: CancellationToken,
}

/// What every route can reach, for one term.
struct App {
    info: Info,
    /// Its hash.
    owners_token: Digest,
    queue_rules: Arc<[QueueRule]>,
    accounts: Arc<Accounts>,
    vault: Arc<Vault>,
    refusals: RefusalCounts,
    large_bodies: routes::LargeBodies,
    engine: Engine,
    readers: Readers,
    runner: Inspector,
    attachments: attachments::Attachments,
    /// Of the gateway's sites.
    domain: String,
    hub: Arc<Hub>,
    blobs: Blobs,
    places: Places,
    /// Held while a run's files are removed, or counted on by a retry.
    clearing: tokio::sync::Mutex<()>,
    /// The term is ending.
    stopping: CancellationToken,
}

/// `None` means SQLite, in the home.
pub fn database_url(settings: &Settings) -> Result<Option<PostgresUrl>> {
    Ok(settings.database.as_ref().map(|url| url.0.parse()).transpose()?)
}

fn bucket(settings: &Settings) -> Result<Option<Bucket>> {
    settings.s3.as_ref().map(Bucket::new).transpose().context("cannot use `s3`")
}

/// Runs until it is told to stop. `on_ready` is called once requests can be sent.
pub fn serve(home: &Home, settings: &Settings, on_ready: impl FnOnce(&Info)) -> Result<()> {
    let _lock = home.claim()?;
    neap_local::raise_open_files();
    let (location, shared, database) = open_database(home, settings)?;
    let listeners = Listeners::bind(settings, home)?;
    let address = Address {
        pid: Some(std::process::id()),
        listen: listeners.api.local_addr()?,
        http: listeners.gateway.local_addr()?,
        size: local_size(settings),
        token_file: Some(shared.credentials.token.file.clone()).filter(|file| *file != home.own_token_file()),
        work: Some(shared.home.path().to_owned()).filter(|work| work != home.path()),
        is_supervised: settings.database.is_some() && !settings.is_automatic,
    };
    let holder = listeners.holder(settings, home)?;
    let server = Arc::new(Server {
        settings: settings.clone(),
        location,
        shared,
        bucket: bucket(settings)?,
        mailer: settings.mail.as_ref().map(notify::Mailer::new).transpose()?,
        info: Info {
            url: listeners::url(address.listen, holder.certificate.is_some()),
            http: address.http.to_string(),
            pid: std::process::id(),
            version: VERSION.into(),
            home: home.to_string(),
            format: neap_store::FORMAT,
            kubernetes: settings.kubernetes.is_some(),
            replica: None,
        },
        holder,
        gateway_address: address.http.ip(),
        role: tokio::sync::watch::Sender::new(Role::Waiting),
        stopping: CancellationToken::new(),
    });

    let workers = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let election = match database {
        Database::Own(store) => {
            let _within = runtime.enter();
            server.role.send_replace(Role::Leading(Term::begin(&server, store, Arc::default())?.into()));
            None
        }
        Database::Shared(coordinator) => {
            Some(Election::join(*coordinator, &server.holder, server.stopping.clone())?)
        }
    };
    // First, since a command that finds the socket looks here for the token.
    home.publish(&address);
    let served = runtime.block_on(answer(&server, listeners, election.as_ref(), home, on_ready));
    if let Role::Leading(term) = server.role.send_replace(Role::Waiting) {
        runtime.block_on(term.end());
    }
    election.into_iter().for_each(Election::resign);
    runtime.shutdown_timeout(DRAIN);
    home.publish(&Address { pid: None, ..address });
    served
}

enum Database {
    Own(Store),
    Shared(Box<Coordinator>),
}

/// It comes first of all, so that a home of a newer format is left as it is.
fn open_database(home: &Home, settings: &Settings) -> Result<(Location, Shared, Database)> {
    let Some(url) = database_url(settings)? else {
        ensure!(!settings.replaces_shared, "`--replace-shared` is for a replica, and so needs `--database`");
        home.expect_database(None)?;
        let location = Location::Sqlite(home.database()?);
        let store = Store::open(&location).with_context(|| format!("cannot open the database in {home}"))?;
        return Ok((location, Shared::alone(settings, home)?, Database::Own(store)));
    };
    shared::refuse_unmoved_state(home)?;
    let location = Location::Postgres(url.clone());
    let coordinator = Store::open(&location).and_then(|_| Coordinator::connect(&url));
    let mut coordinator = coordinator.with_context(|| format!("cannot open the database {url}"))?;
    Ok((
        location,
        Shared::join(&mut coordinator, &url, settings, home)?,
        Database::Shared(coordinator.into()),
    ))
}

async fn answer(
    server: &Arc<Server>,
    listeners: Listeners,
    election: Option<&Election>,
    home: &Home,
    on_ready: impl FnOnce(&Info),
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let drained = listeners.open(server, home)?;
    on_ready(&server.info);
    let roles = async {
        match (election, &server.location) {
            (Some(election), Location::Postgres(url)) => {
                role::play(server, url, election.standing.clone()).await
            }
            _ => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        refusal = roles => refusal,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = server.stopping.cancelled() => Ok(()),
    };
    server.stopping.cancel();
    _ = tokio::time::timeout(DRAIN, drained).await;
    outcome
}

impl std::fmt::Display for AlreadyRunning {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("this home's server is already running")?;
        self.0
            .iter()
            .filter_map(|address| address.pid)
            .try_for_each(|pid| write!(f, ", as process {pid}"))?;
        f.write_str("; stop it with `neap server stop`")
    }
}

impl std::error::Error for AlreadyRunning {}
