//! Finds the server: the one that `NEAP_URL` or `neap login` names, or the home's, which is started if need be.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use neap_api::{Client, Detail, Run, RunQuery, Service, Trigger};
use neap_local::SocketPath;
use neap_server::Home;
use neap_spec::RunId;

use crate::exit::bad_input;
use crate::login::{Login, read_authority};

/// What a server in the background says when there is one to talk to, be it itself or a rival.
pub const READY: &str = "ready";

pub struct Connection {
    pub client: Client,
    /// If the server is the local one.
    pub home: Option<Home>,
    _socket: Option<SocketPath>,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_string()).filter(|value| !value.is_empty())
}

pub fn remote_url() -> Option<String> {
    variable("NEAP_URL").or_else(|| Some(Login::load().ok()??.url))
}

/// Only then may a run take this shell's directory and environment.
pub fn is_local_owner() -> bool {
    let is_homes = |token| Home::locate().is_ok_and(|home| home.token().is_ok_and(|own| own == token));
    remote_url().is_none() && variable("NEAP_TOKEN").is_none_or(is_homes)
}

pub fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

pub fn authority_from_environment() -> Result<Option<String>> {
    variable("NEAP_CA").map(|file| read_authority(file.as_ref())).transpose()
}

pub fn is_listening(home: &Home) -> bool {
    home.socket().and_then(UnixStream::connect).is_ok()
}

impl Connection {
    pub fn open() -> Result<Self> {
        let token = variable("NEAP_TOKEN");
        if token.as_ref().is_some_and(|token| !is_token(token)) {
            return Err(bad_input("NEAP_TOKEN holds something other than a token"));
        }
        let login = Login::load()?;
        if let Some(url) = remote_url() {
            // A stored token goes to no other server than its own.
            let login = login.filter(|login| login.url == url.trim_end_matches('/'));
            let (stored, authority) = login.map(|login| (login.token, login.authority)).unzip();
            let token = token.or(stored).context(
                "NEAP_URL is set, so NEAP_TOKEN must be too; `neap token` prints it on the server",
            )?;
            let authority = authority_from_environment()?.or(authority.flatten());
            return Ok(Self {
                client: Client::new(&url, token, authority.as_deref())?,
                home: None,
                _socket: None,
            });
        }
        let home = Home::locate()?;
        if !is_listening(&home) {
            start_server(&home)?;
        }
        let token = token
            .map_or_else(|| home.token(), Ok)
            .with_context(|| format!("cannot read the token in {home}"))?;
        let socket = home.socket()?;
        Ok(Self { client: Client::local(socket.as_ref(), token)?, home: Some(home), _socket: Some(socket) })
    }

    /// Starts the local server again if it has died. One that was stopped on purpose stays stopped, and a
    /// replica is left to whoever runs it.
    pub fn revive(&self) -> Result<()> {
        let has_died = |home: &&Home| {
            home.address().is_some_and(|address| address.pid.is_some() && !address.is_supervised)
                && !is_listening(home)
        };
        self.home.iter().filter(has_died).try_for_each(start_server)
    }

    /// The service of this name, unless it is a run's id.
    pub async fn find_service(&self, text: &str) -> Option<Service> {
        self.client.get(&format!("services/{}", text.parse::<RunId>().err().map(|_| text)?)).await.ok()
    }

    /// An id, or the latest run of a name. After a rollback, a service's own is not its latest.
    pub async fn find_run(&self, text: &str) -> Result<RunId> {
        if let Ok(id) = text.parse() {
            return Ok(id);
        }
        let query =
            RunQuery { name: Some(text.into()), limit: Some(1), detail: Detail::Run, ..RunQuery::default() };
        let latest = self.client.list::<Run>("runs", &query, 1).await?.pop();
        let latest =
            latest.with_context(|| format!("no run has the id or name `{text}`; see `neap get runs`"))?;
        let service = if latest.trigger == Trigger::Service { self.find_service(text).await } else { None };
        Ok(service.and_then(|service| service.run).unwrap_or(latest.id))
    }
}

/// Commands may race to do this. The home's lock lets one server win, and the others say that it is ready.
fn start_server(home: &Home) -> Result<()> {
    if neap_local::keeper::is_inside_task(home.path()) {
        // A server that this started would be stopped with the task, so it has to be somebody else's doing.
        let is_back = (0..200).any(|_| {
            is_listening(home) || {
                std::thread::sleep(std::time::Duration::from_millis(50));
                false
            }
        });
        anyhow::ensure!(is_back, "the server is not running, and one of its own tasks cannot start it");
        return Ok(());
    }
    home.prepare()?;
    let log = home.open(home.log()).map_or_else(|_| Stdio::null(), Stdio::from);
    let mut command = neap_local::own_program_detached();
    command.args(["server", "--background"]).env("NEAP_HOME", home.path());
    command.envs(variable("NEAP_DATABASE").map(|url| ("NEAP_DATABASE", url)));
    let mut server = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()
        .context("cannot start the server")?;
    let mut answer = String::new();
    server.stdout.take().context("the server has no output")?.read_to_string(&mut answer)?;
    match answer.trim() {
        READY => Ok(()),
        "" => bail!("the server ended as it started ({}); see {}", server.wait()?, home.log().display()),
        reason => bail!("cannot start the server: {reason}"),
    }
}
