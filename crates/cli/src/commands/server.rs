//! `neap server`, `server stop`, `server move` and `info`.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use neap_api::{Info, Leader, Replica, StopRequest};
use neap_server::{AlreadyRunning, Home};
use neap_spec::{DatabaseUrl, Settings};
use serde_json::json;

use crate::arguments::{Format, Server};
use crate::connection::{Connection, READY, is_listening, remote_url};
use crate::exit::{Status, bad_input};
use crate::{manifests, terminal};

/// Those of the file, with the database that a flag or the environment names.
fn read_settings(home: &Home, file: Option<PathBuf>, database: Option<String>) -> Result<Settings> {
    let file = file.or_else(|| Some(home.settings()).filter(|file| file.exists()));
    let mut settings = file.map(|file| manifests::settings(&file)).transpose()?.unwrap_or_default();
    settings.database = database.filter(|url| !url.is_empty()).map(DatabaseUrl).or(settings.database);
    neap_server::database_url(&settings).map_err(bad_input)?;
    Ok(settings)
}

pub fn log_to_stderr() {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

pub fn serve(server: Server) -> Result<Status> {
    log_to_stderr();
    let answer_starter = |answer: &str| {
        // Closing the pipe is what lets the command that started this server go on.
        _ = terminal::print(answer);
        _ = File::options().write(true).open("/dev/null").map(rustix::stdio::dup2_stdout);
    };
    let serve = || {
        let home = Home::locate()?;
        let Server { listen, allow_plaintext, tls_cert, tls_key, cpu, memory, .. } = server;
        let mut settings = Settings {
            listen,
            advertise: server.advertise,
            replaces_shared: server.replace_shared,
            allow_plaintext,
            tls_cert,
            tls_key,
            cpu,
            memory,
            is_automatic: server.background,
            ..Settings::default()
        }
        .or(read_settings(&home, server.config, server.database)?);
        settings.kubernetes = settings.kubernetes.or(server.kubernetes.then(Default::default));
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
    let info = shut_down(all).await?;
    let tasks = if all { "every run was cancelled" } else { "any tasks run on" };
    terminal::report(format, &json!({"stopped": true, "pid": info.pid}), |_| {
        format!("the server has stopped; {tasks}\n")
    })
}

pub async fn shut_down(all: bool) -> Result<Info> {
    let connection = Connection::open()?;
    let info: Info = connection.client.post("server/stop", &StopRequest { all }).await?;
    if connection.home.is_some() {
        neap_local::wait_for_exit(info.pid, Duration::from_secs(30))?;
    }
    Ok(info)
}

pub fn move_home(database: Option<String>, config: Option<PathBuf>, format: Format) -> Result<Status> {
    let home = Home::locate()?;
    let settings = read_settings(&home, config, database)?;
    let url = neap_server::database_url(&settings)?
        .ok_or_else(|| bad_input("say where to, with `--database URL`"))?;
    let moved = neap_server::move_home(&home, &settings, &url)?;
    terminal::report(format, &moved, |moved| {
        let uploads =
            moved.uploads.map(|count| format!(", and {} to S3", terminal::counted(count, "upload")));
        format!(
            "copied and checked {} into {url}{}; `neap.db` is as it was\n\
             next, put the URL in {} as `database`, or in NEAP_DATABASE, and run `neap server`; it adopts any running tasks\n",
            terminal::counted(moved.rows.values().sum::<u64>() as usize, "row"),
            uploads.unwrap_or_default(),
            home.settings().display(),
        )
    })
}

pub async fn info(format: Format) -> Result<Status> {
    let info: Info = Connection::open()?.client.get("info").await?;
    terminal::report(format, &info, |Info { url, http, pid, version, home, replica, .. }| {
        let replica = replica.as_ref().map(replica_text).unwrap_or_default();
        format!(
            "url:      {url}\nhttp:     {http}\npid:      {pid}\nversion:  {version}\nhome:     {home}\n{replica}"
        )
    })
}

fn replica_text(Replica { database, is_leader, leader }: &Replica) -> String {
    let leader = match leader {
        Some(Leader { host, .. }) if *is_leader => format!("this replica, on {host}"),
        Some(Leader { url, host, home, .. }) => format!("{url}, on {host} in {home}"),
        None => "none at the moment".into(),
    };
    format!("database: {database}\nleader:   {leader}\n")
}
