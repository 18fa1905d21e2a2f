//! `neap server`, `server stop` and `info`.

use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use neap_api::{Info, StopRequest};
use neap_server::{AlreadyRunning, Home};
use neap_spec::Settings;
use serde_json::json;

use crate::arguments::{Format, Server};
use crate::connection::{Connection, READY, is_listening, remote_url};
use crate::exit::Status;
use crate::{manifests, terminal};

pub fn serve(server: Server) -> Result<Status> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let answer_starter = |answer: &str| {
        // Closing the pipe is what lets the command that started this server go on.
        _ = terminal::print(answer);
        _ = File::options().write(true).open("/dev/null").map(rustix::stdio::dup2_stdout);
    };
    let serve = || {
        let home = Home::locate()?;
        let Server { listen, allow_plaintext, tls_cert, tls_key, cpu, memory, .. } = server;
        let file = server.config.clone().or_else(|| Some(home.settings()).filter(|file| file.exists()));
        let from_file = file.map(|file| manifests::settings(&file)).transpose()?.unwrap_or_default();
        let settings = Settings {
            listen,
            allow_plaintext,
            tls_cert,
            tls_key,
            cpu,
            memory,
            is_automatic: server.background,
            ..Settings::default()
        }
        .or(from_file);
        let mut settings = settings;
        settings.node.devices.extend(
            "gpu".parse().ok().zip(server.gpu.map(|count| (0..count).map(|id| id.to_string()).collect())),
        );
        neap_server::serve(&home, &settings, |info| {
            tracing::info!("Neap {} is listening on {}, with its home in {home}", info.version, info.url);
            if server.background {
                answer_starter(READY);
            }
        })
    };
    match serve() {
        Err(error) if server.background && error.is::<AlreadyRunning>() => answer_starter(READY),
        Err(error) if server.background => {
            answer_starter(&format!("{error:#}"));
            return Err(error);
        }
        served => served?,
    }
    Ok(Status::Done)
}

pub async fn stop(all: bool, format: Format) -> Result<Status> {
    if remote_url().is_none() {
        let home = Home::locate()?;
        // Tasks may have outlived the last server, and it takes a server to stop them.
        let may_have_tasks = all && home.address().is_some();
        if !is_listening(&home) && !may_have_tasks {
            return terminal::report(format, &json!({"stopped": false}), |_| {
                "the server is not running\n".into()
            });
        }
    }
    let connection = Connection::open()?;
    let info: Info = connection.client.post("server/stop", &StopRequest { all }).await?;
    if connection.home.is_some() {
        neap_local::wait_for_exit(info.pid, Duration::from_secs(30))?;
    }
    let tasks = if all { "every run was cancelled" } else { "any tasks run on" };
    terminal::report(format, &json!({"stopped": true, "pid": info.pid}), |_| {
        format!("the server has stopped; {tasks}\n")
    })
}

pub async fn info(format: Format) -> Result<Status> {
    let info: Info = Connection::open()?.client.get("info").await?;
    terminal::report(format, &info, |Info { url, http, pid, version, home, .. }| {
        format!("url:      {url}\nhttp:     {http}\npid:      {pid}\nversion:  {version}\nhome:     {home}\n")
    })
}
