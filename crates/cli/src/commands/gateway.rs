//! `neap gateway`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_api::{Error, Me};
use neap_gateway::{Gateway, Remote, Tls};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::arguments::services;
use crate::connection::Connection;
use crate::exit::{Status, bad_input};

/// For the requests that are under way when it is told to stop.
const DRAIN: Duration = Duration::from_secs(30);

pub fn serve(
    services::Gateway { listen, tls_cert, tls_key, allow_plaintext, threads }: services::Gateway,
) -> Result<Status> {
    let tls = Tls::load(tls_cert.as_deref(), tls_key.as_deref())
        .map_err(|error| bad_input(format!("{error:#}")))?;
    if !listen.ip().is_loopback() && tls.is_none() && !allow_plaintext {
        return Err(bad_input(format!(
            "on {listen}, tokens would cross the network in the clear; pass --tls-cert and --tls-key, or --allow-plaintext"
        )));
    }
    super::server::log_to_stderr();
    neap_local::raise_open_files();
    neap_local::keep_freed_memory();
    let mut runtime = match threads.map_or_else(std::thread::available_parallelism, Ok)?.get() {
        1 => tokio::runtime::Builder::new_current_thread(),
        threads => {
            let mut runtime = tokio::runtime::Builder::new_multi_thread();
            runtime.worker_threads(threads);
            runtime
        }
    };
    runtime.enable_all().build()?.block_on(async {
        let connection = Connection::open()?;
        match connection.client.get::<Me>("me").await {
            Err(Error::Unreachable(_) | Error::Interrupted(_)) => {}
            me => ensure!(me?.user.admin, "a gateway needs a server admin's token"),
        }
        let listener = neap_gateway::listen(listen).with_context(|| format!("cannot listen on {listen}"))?;
        tracing::info!("the gateway is listening on {}", listener.local_addr()?);
        let (gateway, stopping) = (Gateway::new(Remote::new(connection.client.clone()), tls.is_some()), CancellationToken::new());
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (id, router) = (super::run::new_key()?, gateway.clone());
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            stopping.cancel();
            tokio::time::sleep(DRAIN).await;
        };
        tokio::select! {
            () = neap_gateway::serve(listener, tls.as_ref(), stopping.clone(), move |request| router.clone().answer(request)) => {}
            () = gateway.follow(&id, listen.ip()) => {}
            () = stop => {}
        }
        Ok(Status::Done)
    })
}
