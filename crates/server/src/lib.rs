//! The server: one loop that owns the live state, and the routes around it.

mod accounts;
mod archive;
mod attachments;
mod audit;
mod engine;
mod failure;
mod home;
mod hub;
mod readers;
mod routes;
mod sites;
mod tls;
mod trace;
mod vault;
mod views;
mod watch;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::serve::ListenerExt;
use neap_api::Info;
use neap_blobs::{Blobs, Bucket};
use neap_local::{Inspector, Places};
use neap_logs::Rotation;
use neap_spec::{Digest, Node, QueueRule, Settings};
use neap_store::{Location, Store};
use tokio::signal::unix::{SignalKind, signal};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

pub use home::{Address, Home};

use crate::accounts::Accounts;
use crate::audit::RefusalCounts;
use crate::engine::Engine;
use crate::hub::Hub;
use crate::readers::Readers;
use crate::tls::TlsListener;
use crate::vault::Vault;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// For requests under way when the server is told to stop.
const DRAIN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct AlreadyRunning(pub Option<Address>);

/// What every route can reach.
struct App {
    info: Info,
    /// Its hash.
    owners_token: Digest,
    queue_rules: Arc<[QueueRule]>,
    accounts: Accounts,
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
    stopping: CancellationToken,
}

/// This machine, as it is scheduled.
pub fn local_node(settings: &Settings) -> Node {
    let machine = neap_local::machine_size();
    settings.node.node(
        "local".parse().expect("it is a valid name"),
        settings.cpu.unwrap_or(machine.cpu),
        settings.memory.unwrap_or(machine.memory),
    )
}

/// Runs until it is told to stop. `on_ready` is called once requests can be sent.
pub fn serve(home: &Home, settings: &Settings, on_ready: impl FnOnce(&Info)) -> Result<()> {
    let _lock = home.claim()?;
    let (node, rotation) = (local_node(settings), rotation(settings)?);
    ensure!(node.size.cpu.0 > 0 && node.size.memory.0 > 0, "`cpu` and `memory` must be more than zero");
    // First of all, so that a home of a newer format is left as it is.
    let location = Location::Sqlite(home.database()?);
    let store = Store::open(&location).with_context(|| format!("cannot open the database in {home}"))?;

    let owners_token = neap_blobs::digest_of(home.create_token()?);
    let vault = home.create_keys().map_err(Into::into).and_then(|keys| Vault::new(&keys));
    let vault = Arc::new(vault.with_context(|| format!("cannot use `secrets.key` in {home}"))?);
    let tls = tls::acceptor(settings)?;
    let before = home.address();
    let api = listen(
        settings.listen,
        Ipv4Addr::LOCALHOST.into(),
        before.as_ref().map(|before| before.listen),
        settings,
    )?;
    let gateway =
        listen(settings.http_listen, api.local_addr()?.ip(), before.map(|before| before.http), settings)?;
    let (pid, size) = (Some(std::process::id()), node.size.clone());
    let address = Address { pid, listen: api.local_addr()?, http: gateway.local_addr()?, size };
    let places = Places { home: home.path().into() };
    _ = neap_api::crypto().install_default();
    let bucket = settings.s3.as_ref().map(Bucket::new).transpose().context("cannot use `s3`")?;
    let fast_start = settings.fast_start.unwrap_or(true);
    let blobs = Blobs::open(&home.path().join("blobs"), bucket).context("cannot open the uploads")?;
    let hub = Arc::new(Hub::default());
    let runner = neap_local::Config {
        places: places.clone(),
        tenant_places: Places { home: tenant_directory(settings, home)? },
        secrets: secrets(hub.clone(), vault.clone()),
        blobs: blobs.clone(),
        node,
        devices: settings.node.devices.clone(),
        rotation,
        has_own_environment: !settings.is_automatic,
        s3: settings.s3.clone(),
        fast_start,
        standbys: settings.standbys.unwrap_or(2) as usize,
    };
    let (engine, runner, engine_thread) = Engine::start(store, runner, hub.clone())?;
    let info = Info {
        url: format!("{}://{}", if tls.is_some() { "https" } else { "http" }, address.listen),
        http: address.http.to_string(),
        pid: std::process::id(),
        version: VERSION.into(),
        home: home.to_string(),
        format: neap_store::FORMAT,
    };
    let readers = Readers::new(location);
    let app = Arc::new(App {
        info,
        owners_token,
        queue_rules: settings.queue_rules.clone().into(),
        accounts: Accounts::default(),
        vault,
        refusals: RefusalCounts::default(),
        large_bodies: Default::default(),
        engine,
        readers,
        runner,
        attachments: Default::default(),
        domain: settings.domain.clone().unwrap_or("localhost".into()),
        hub,
        blobs,
        places,
        stopping: CancellationToken::new(),
    });

    let workers = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let served = runtime.block_on(answer(&app, [api, gateway], tls, home, || {
        home.publish(&address);
        on_ready(&app.info);
    }));
    runtime.shutdown_timeout(DRAIN);
    app.engine.stop();
    _ = engine_thread.join();
    home.publish(&Address { pid: None, ..address });
    served
}

async fn answer(
    app: &Arc<App>,
    [api, gateway]: [TcpListener; 2],
    tls: Option<TlsAcceptor>,
    home: &Home,
    on_ready: impl FnOnce(),
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let socket = home.socket()?;
    _ = std::fs::remove_file(&socket);
    let unix = tokio::net::UnixListener::bind(&socket).context("cannot listen in the home")?;
    on_ready();

    let (router, sites) =
        (routes::router(app.clone()), sites::Sites { app: app.clone(), known: Default::default() });
    let stopping = || app.stopping.clone().cancelled_owned();
    let serve = |tcp: TcpListener, router: axum::Router| {
        tcp.set_nonblocking(true)?;
        let tcp = tokio::net::TcpListener::from_std(tcp)?.tap_io(|stream| _ = stream.set_nodelay(true));
        anyhow::Ok(match tls.clone() {
            Some(tls) => tokio::spawn(
                axum::serve(TlsListener::new(tcp, tls), router)
                    .with_graceful_shutdown(stopping())
                    .into_future(),
            ),
            None => tokio::spawn(axum::serve(tcp, router).with_graceful_shutdown(stopping()).into_future()),
        })
    };
    let over_tcp = serve(api, router.clone())?;
    serve(gateway, neap_gateway::router(sites, &app.domain, tls.is_some()))?;
    tokio::spawn(archive::keep_archiving(app.clone()));
    tokio::spawn(attachments::expect_clients(app.clone()));
    let over_unix = axum::serve(unix, router).with_graceful_shutdown(stopping()).into_future();
    let deadline = async {
        tokio::select! {
            _ = terminate.recv() => app.stopping.cancel(),
            _ = interrupt.recv() => app.stopping.cancel(),
            () = app.stopping.cancelled() => {}
        }
        tokio::time::sleep(DRAIN).await;
    };
    let servers = futures_util::future::join(over_tcp, tokio::spawn(over_unix));
    tokio::select! {
        _ = servers => {}
        () = deadline => {}
    }
    Ok(())
}

/// Where it is told to, or else on the port that this home had last, if that is still free.
fn listen(
    told: Option<SocketAddr>,
    usual: IpAddr,
    last: Option<SocketAddr>,
    settings: &Settings,
) -> Result<TcpListener> {
    if let Some(address) = told {
        if !address.ip().is_loopback() && settings.tls_cert.is_none() && !settings.allow_plaintext {
            bail!(
                "on {address}, tokens would cross the network in the clear; pass --tls-cert and --tls-key, or --allow-plaintext if a proxy adds TLS"
            );
        }
        return TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"));
    }
    let ports = [last.map_or(0, |last| last.port()), 0];
    Ok(TcpListener::bind(&ports.map(|port| SocketAddr::from((usual, port)))[..])?)
}

fn tenant_directory(settings: &Settings, home: &Home) -> Result<std::path::PathBuf> {
    let directory = settings.tenant_directory.clone();
    ensure!(
        !directory.as_ref().is_some_and(|directory| directory.starts_with(home.path())),
        "`tenant_directory` must be outside the home, which other accounts cannot enter"
    );
    Ok(directory.unwrap_or_else(|| home.usual_tenant_directory()))
}

fn secrets(hub: Arc<Hub>, vault: Arc<Vault>) -> neap_local::Secrets {
    Box::new(move |path| {
        vault
            .open(hub.policy().secrets.get(path).with_context(|| format!("the secret `{path}` was deleted"))?)
    })
}

fn rotation(settings: &Settings) -> Result<Rotation> {
    let usual = Rotation::default();
    let file_bytes = settings.log_file_size.map_or(usual.file_bytes, |size| size.0);
    ensure!((1 << 10..=1 << 30).contains(&file_bytes), "`log_file_size` must be from 1Ki to 1Gi");
    Ok(Rotation { file_bytes, files: settings.log_files.unwrap_or(usual.files) })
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
