//! Logins to registries, from Docker's `config.json`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use neap_spec::Image;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::Environment;

/// What Docker Hub is called among logins.
const HUB: &str = "https://index.docker.io/v1/";
const HELPERS_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

/// The default is nobody's.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Login {
    #[serde(skip_serializing)]
    auth: String,
    #[serde(alias = "Username", skip_serializing_if = "String::is_empty")]
    username: String,
    #[serde(alias = "Secret", skip_serializing_if = "String::is_empty")]
    password: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    identitytoken: String,
}

impl Login {
    pub fn header(mut self, is_podman: bool) -> Result<String> {
        // Given no name, Podman uses its own user's login. With a name and no password it asks as a stranger.
        if is_podman && self.username.is_empty() && self.identitytoken.is_empty() {
            (self.username, self.password) = ("anonymous".into(), String::new());
        }
        Ok(URL_SAFE.encode(serde_json::to_vec(&self)?))
    }

    /// Its helpers are never run, since it is a tenant's.
    pub fn from_secret(config: &str, image: &Image) -> Result<Self> {
        let login = Config::parse(config).and_then(|config| config.login(image));
        Ok(login.context("its `pull_secret` is not Docker's `config.json`")?.unwrap_or_default())
    }

    /// What `docker login` has left for the owner.
    pub async fn of_owner(environment: &Environment, image: &Image) -> Result<Option<Self>> {
        let usual = || Some(Path::new(environment.get("HOME")?).join(".docker"));
        let file = environment
            .get("DOCKER_CONFIG")
            .map(Into::into)
            .or_else(usual)
            .map(|folder| folder.join("config.json"));
        let Some((text, file)) = file.and_then(|file| Some((std::fs::read_to_string(&file).ok()?, file)))
        else {
            return Ok(None);
        };
        let unreadable = || format!("cannot read {}", file.display());
        let config = Config::parse(&text).with_context(unreadable)?;
        let server = if image.registry() == Image::HUB { HUB } else { image.registry() };
        match config.cred_helpers.get(server).or(config.creds_store.as_ref()).filter(|name| !name.is_empty())
        {
            // With none, a public image can still be pulled.
            Some(helper) => {
                let asked =
                    tokio::time::timeout(HELPERS_PATIENCE, ask_helper(helper, server, environment)).await;
                Ok(asked.ok().flatten())
            }
            None => config.login(image).with_context(unreadable),
        }
    }
}

async fn ask_helper(helper: &str, server: &str, environment: &Environment) -> Option<Login> {
    let mut command = tokio::process::Command::new(format!("docker-credential-{helper}"));
    command.arg("get").envs(environment).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut helper = command.kill_on_drop(true).spawn().ok()?;
    _ = helper.stdin.take()?.write_all(server.as_bytes()).await;
    let login: Login = serde_json::from_slice(&helper.wait_with_output().await.ok()?.stdout).ok()?;
    Some(if login.username == "<token>" {
        Login { identitytoken: login.password, ..Login::default() }
    } else {
        login
    })
}

impl Config {
    /// The parser's own words may quote a password.
    fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| anyhow::anyhow!("line {} is not as expected", error.line()))
    }

    /// The one for the longest start of the image's name.
    fn login(self, image: &Image) -> Result<Option<Login>> {
        let scope = |key: &str| {
            let key = key.split_once("://").map_or(key, |(_, rest)| rest).trim_end_matches('/');
            match key.trim_end_matches("/v1").trim_end_matches("/v2") {
                "index.docker.io" | "registry-1.docker.io" => Image::HUB.to_string(),
                scope => scope.into(),
            }
        };
        let scoped = self.auths.into_iter().map(|(key, login)| (scope(&key), login));
        let fitting =
            scoped.filter(|(scope, _)| format!("{}/", image.repository()).starts_with(&format!("{scope}/")));
        let Some((_, mut login)) = fitting.max_by_key(|(scope, _)| scope.len()) else { return Ok(None) };
        if !login.auth.is_empty() {
            let pair = STANDARD.decode(login.auth.trim()).ok().and_then(|pair| String::from_utf8(pair).ok());
            let pair = pair.as_ref().and_then(|pair| pair.split_once(':'));
            let (username, password) = pair.context("an `auth` is not USER:PASSWORD in base64")?;
            (login.username, login.password) = (username.into(), password.into());
        }
        Ok(Some(login))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let config = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
            "example.com": {"username": "all"}, "example.com/team": {"username": "team"}}}"#;
        let login = |image: &str| Login::from_secret(config, &image.parse().unwrap()).unwrap();
        assert_eq!((&*login("python:3").username, &*login("python:3").password), ("hub", "a:b"));
        let images =
            ["example.com/team/a", "example.com/teams/a", "example.com.evil.test/a", "example.com:5000/a"];
        assert_eq!(images.map(|image| login(image).username), ["team", "all", "", ""]);
    }
}
