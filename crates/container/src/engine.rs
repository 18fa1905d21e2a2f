//! The few calls of the Docker API that Neap makes. Their paths name no version, so that each engine uses its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{Method, RequestBuilder, Response, Upgraded};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Environment;

/// For an answer, and between the lines of a pull. A large image takes its time to be unpacked or removed.
const PATIENCE: Duration = Duration::from_secs(600);
const PATIENCE_TO_LOOK: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the container engine at {}: {cause}", socket.display())]
    Unreachable { socket: PathBuf, cause: String },
    #[error("{message}")]
    Refused { status: u16, message: String },
}

type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Engine {
    http: reqwest::Client,
    pub socket: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    pub state: State,
    pub network_settings: Network,
    pub host_config: Limits,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Limits {
    pub memory: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct State {
    pub status: String,
    pub exit_code: i32,
    #[serde(rename = "OOMKilled")]
    pub is_out_of_memory: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Network {
    /// By `PORT/PROTOCOL` inside.
    pub ports: Option<BTreeMap<String, Option<Vec<Binding>>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Binding {
    pub host_ip: String,
    pub host_port: String,
}

/// One line of a pull.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pulling {
    pub id: String,
    pub status: String,
    pub progress_detail: Bytes,
    error: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Bytes {
    pub current: i64,
    pub total: i64,
}

/// Turns "there is no such thing" into `None`.
fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Refused { status: 404, .. }) => Ok(None),
        result => result.map(Some),
    }
}

/// The one that is named, or else the first of the usual ones that exists.
pub fn find_socket(setting: Option<&Path>, environment: &Environment) -> anyhow::Result<PathBuf> {
    let variable = |name: &str| environment.get(name).filter(|value| !value.is_empty());
    if let Some(socket) = setting {
        return Ok(socket.into());
    }
    if let Some((name, url)) =
        ["DOCKER_HOST", "CONTAINER_HOST"].iter().find_map(|name| Some((name, variable(name)?)))
    {
        let socket = url.strip_prefix("unix://").map(PathBuf::from);
        return socket.with_context(|| {
            format!("`{name}` must be a `unix://` socket, since tasks' files are on this machine")
        });
    }
    let users = variable("XDG_RUNTIME_DIR").map(Path::new);
    let users = users
        .into_iter()
        .flat_map(|folder| ["docker.sock", "podman/podman.sock"].map(|name| folder.join(name)));
    let usual = users.chain(["/var/run/docker.sock", "/run/podman/podman.sock"].map(PathBuf::from));
    usual.into_iter().find(|socket| socket.exists()).context(
        "there is no container engine here; start Docker, or Podman's socket with `systemctl --user start podman.socket`, \
         or name a socket in the setting `containers.engine`",
    )
}

impl Engine {
    /// Each call has a connection of its own, so that an engine that is shutting down is seen to be.
    pub fn new(socket: &Path) -> anyhow::Result<Self> {
        let http = neap_api::http_for("http:", None)?.unix_socket(socket).pool_max_idle_per_host(0);
        Ok(Self { http: http.read_timeout(PATIENCE).build()?, socket: socket.into() })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("http://engine/{path}"))
    }

    fn unreachable(&self, error: reqwest::Error) -> Error {
        Error::Unreachable {
            socket: self.socket.clone(),
            cause: anyhow::Error::from(error).root_cause().to_string(),
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.unreachable(error))?;
        let status = response.status();
        if status.as_u16() < 400 {
            return Ok(response);
        }
        let text = response.text().await.unwrap_or_default();
        let stated = serde_json::from_str::<Value>(&text).ok();
        let message = stated.as_ref().and_then(|stated| stated["message"].as_str()).unwrap_or(&text).trim();
        Err(Error::Refused { status: status.as_u16(), message: message.chars().take(1000).collect() })
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let response = self.send(self.request(Method::GET, path).timeout(PATIENCE_TO_LOOK)).await?;
        response.json().await.map_err(|error| self.unreachable(error))
    }

    /// Its major version, if it is Podman.
    pub async fn podman(&self) -> Result<Option<u32>> {
        let pong = self.send(self.request(Method::GET, "_ping")).await?;
        Ok(pong
            .headers()
            .get("libpod-api-version")
            .and_then(|version| version.to_str().ok()?.split('.').next()?.parse().ok()))
    }

    /// `name` must have been parsed as an image's.
    pub async fn image_id(&self, name: &str) -> Result<Option<String>> {
        let image = if_found(self.get::<Value>(&format!("images/{name}/json")).await)?;
        Ok(image.and_then(|image| Some(image["Id"].as_str()?.into())))
    }

    pub async fn pull(
        &self,
        (repository, version): (&str, &str),
        login: Option<String>,
        mut show: impl FnMut(Pulling),
    ) -> anyhow::Result<()> {
        let request =
            self.request(Method::POST, "images/create").query(&[("fromImage", repository), ("tag", version)]);
        let request =
            login.into_iter().fold(request, |request, login| request.header("X-Registry-Auth", login));
        let (mut response, mut unread) = (self.send(request).await?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(|error| self.unreachable(error))? {
            unread.extend_from_slice(&chunk);
            let whole = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            for line in serde_json::Deserializer::from_slice(&unread[..whole]).into_iter() {
                match line? {
                    Pulling { error: Some(error), .. } => bail!(error),
                    line => show(line),
                }
            }
            unread.drain(..whole);
        }
        Ok(())
    }

    pub async fn create(&self, name: &str, description: &Value) -> Result<()> {
        self.send(self.request(Method::POST, "containers/create").query(&[("name", name)]).json(description))
            .await
            .map(drop)
    }

    /// Its output from now on, in frames.
    pub async fn attach(&self, name: &str) -> Result<Upgraded> {
        self.switch(
            self.request(Method::POST, &format!("containers/{name}/attach?stream=1&stdout=1&stderr=1")),
        )
        .await
    }

    /// Starts a further command in it. Gives that one's id, and its input and output.
    pub async fn exec(&self, name: &str, description: &Value) -> Result<(String, Upgraded)> {
        let made = self
            .send(self.request(Method::POST, &format!("containers/{name}/exec")).json(description))
            .await?;
        let made: Value = made.json().await.map_err(|error| self.unreachable(error))?;
        let id = made["Id"].as_str().unwrap_or_default();
        let start = self
            .request(Method::POST, &format!("exec/{id}/start"))
            .json(&serde_json::json!({"Tty": description["Tty"]}));
        Ok((id.into(), self.switch(start).await?))
    }

    pub async fn resize(&self, exec: &str, size: neap_api::TerminalSize) -> Result<()> {
        self.send(
            self.request(Method::POST, &format!("exec/{exec}/resize?h={}&w={}", size.rows, size.columns)),
        )
        .await
        .map(drop)
    }

    /// Once it has ended.
    pub async fn exit_of(&self, exec: &str) -> Result<Option<u8>> {
        let found: Value = self.get(&format!("exec/{exec}/json")).await?;
        Ok(found["ExitCode"].as_i64().filter(|_| found["Running"] == false).map(|code| code as u8))
    }

    async fn switch(&self, request: RequestBuilder) -> Result<Upgraded> {
        let response = self.send(request.header(CONNECTION, "Upgrade").header(UPGRADE, "tcp")).await?;
        response.upgrade().await.map_err(|error| self.unreachable(error))
    }

    /// `verb` is `start`, `kill` or `stop?t=SECONDS`.
    pub async fn order(&self, name: &str, verb: &str) -> Result<()> {
        self.send(self.request(Method::POST, &format!("containers/{name}/{verb}"))).await.map(drop)
    }

    pub async fn inspect(&self, name: &str) -> Result<Option<Container>> {
        if_found(self.get(&format!("containers/{name}/json")).await)
    }

    /// With the volumes that its image asked for.
    pub async fn remove(&self, name: &str) -> Result<()> {
        if_found(self.send(self.request(Method::DELETE, &format!("containers/{name}?force=1&v=1"))).await)
            .map(drop)
    }
}

impl State {
    pub fn has_exited(&self) -> bool {
        ["exited", "stopped"].contains(&self.status.as_str())
    }

    pub fn is_live(&self) -> bool {
        ["running", "paused", "stopping"].contains(&self.status.as_str())
    }
}
