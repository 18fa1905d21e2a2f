//! Calls to the API server. Objects go out as JSON and come back as the few fields that Neap reads.

use std::sync::Arc;
use std::time::Duration;

use axum::http::{Method, Request, Response, header};
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::io::AsyncBufRead;
use tokio::sync::Semaphore;

/// Calls that are under way at once. Watches and logs are not counted.
const AT_ONCE: usize = 64;
const DEADLINE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub const JSON: &str = "application/json";
pub const MERGE: &str = "application/strategic-merge-patch+json";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Refused { code: u16, message: String },
    /// It may or may not have been carried out.
    #[error("cannot reach Kubernetes: {0}")]
    Unreachable(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }

    /// A token that has just expired is read again, and a quota that two have counted in at once is counted again.
    pub fn is_passing(&self) -> bool {
        match self {
            Self::Refused { code: 409, message } => message.contains("on resourcequotas"),
            Self::Refused { code, .. } => matches!(code, 401 | 429 | 500..),
            Self::Unreachable(_) => true,
        }
    }

    pub fn unreachable(error: impl std::error::Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        Self::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
    }
}

/// Whether this replica can be sure that it still leads.
pub type Leads = Arc<dyn Fn() -> bool + Send + Sync>;

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    turns: Arc<Semaphore>,
    leads: Leads,
}

pub fn pods(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods")
}

/// Where objects of this one's kind and namespace are.
fn collection(object: &Value) -> String {
    let (version, kind) =
        (object["apiVersion"].as_str().unwrap_or_default(), object["kind"].as_str().unwrap_or_default());
    let namespace = object["metadata"]["namespace"]
        .as_str()
        .map(|name| format!("/namespaces/{name}"))
        .unwrap_or_default();
    let plural = kind.to_lowercase().replace("policy", "policie") + "s";
    format!("/{}/{version}{namespace}/{plural}", if version == "v1" { "api" } else { "apis" })
}

impl Api {
    /// By `KUBECONFIG` or `~/.kube/config`, or else as the pod's service account.
    pub async fn connect(leads: Leads) -> anyhow::Result<Self> {
        _ = neap_api::crypto().install_default();
        let mut config = kube::Config::infer().await?;
        // A log may be quiet for days. Every other call has a deadline of its own.
        config.read_timeout = None;
        Self::with(config, leads)
    }

    pub fn with(config: kube::Config, leads: Leads) -> anyhow::Result<Self> {
        Ok(Self { client: config.try_into()?, turns: Semaphore::new(AT_ONCE).into(), leads })
    }

    pub fn pods(&self, namespace: &str) -> kube::Api<k8s_openapi::api::core::v1::Pod> {
        kube::Api::namespaced(self.client.clone(), namespace)
    }

    /// A leader that was paused would otherwise take its successor's pods for strays.
    pub async fn while_leading(&self) {
        while !(self.leads)() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn send(&self, method: Method, path: &str, body: Option<(&str, &Value)>) -> Result<Response<Body>> {
        #[derive(Deserialize)]
        struct Status {
            message: String,
        }
        let (kind, bytes) = body.map_or((JSON, Vec::new()), |(kind, body)| (kind, body.to_string().into()));
        let request = Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, kind);
        let request = request
            .body(bytes.into())
            .map_err(|error| Error::Refused { code: 400, message: error.to_string() })?;
        let response = self.client.send(request).await.map_err(Error::unreachable)?;
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        let bytes = response.into_body().collect().await.map_err(Error::unreachable)?.to_bytes();
        let message =
            serde_json::from_slice(&bytes).map_or(code.to_string(), |status: Status| status.message);
        Err(Error::Refused { code: code.as_u16(), message })
    }

    pub async fn once<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<T> {
        let _turn = self.turns.acquire().await;
        if method != Method::GET {
            self.while_leading().await;
        }
        let exchange = async {
            let body = self.send(method, path, body).await?.into_body();
            serde_json::from_slice(&body.collect().await.map_err(Error::unreachable)?.to_bytes())
                .map_err(Error::unreachable)
        };
        tokio::time::timeout(DEADLINE, exchange).await.map_err(Error::unreachable)?
    }

    /// Until it is answered or refused for good, so it must be safe to repeat.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<T> {
        let mut pause = Duration::from_millis(100);
        loop {
            match self.once(method.clone(), path, body).await {
                Err(error) if error.is_passing() => {
                    if pause < LONGEST_PAUSE && pause * 2 >= LONGEST_PAUSE {
                        tracing::warn!("{method} {path} is tried until it works: {error}");
                    }
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
                answer => return answer,
            }
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(Method::GET, path, None).await
    }

    /// Gives the one that is there already, if one is.
    pub async fn create<T: DeserializeOwned>(&self, object: &Value) -> Result<T> {
        match self.call(Method::POST, &collection(object), Some((JSON, object))).await {
            Err(error) if error.is(409) => {
                self.get(&format!(
                    "{}/{}",
                    collection(object),
                    object["metadata"]["name"].as_str().unwrap_or_default()
                ))
                .await
            }
            created => created,
        }
    }

    /// Makes it, or makes these fields so. What another `manager` has applied to it stays.
    pub async fn apply(&self, object: &Value, manager: &str) -> Result<()> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let path = format!("{}/{name}?fieldManager={manager}&force=true", collection(object));
        self.call(Method::PATCH, &path, Some(("application/apply-patch+yaml", object)))
            .await
            .map(|IgnoredAny| ())
    }

    pub async fn patch(&self, path: &str, change: &Value) -> Result<()> {
        self.call(Method::PATCH, path, Some((MERGE, change))).await.map(|IgnoredAny| ())
    }

    /// That very object, and no later one of its name. It is no error if it has gone.
    pub async fn delete(&self, path: &str, uid: &str, grace_seconds: Option<u64>) -> Result<()> {
        let options = json!({"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_seconds});
        match self.call(Method::DELETE, path, Some((JSON, &options))).await {
            Err(error) if error.is(404) || error.is(409) => Ok(()),
            deleted => deleted.map(|IgnoredAny| ()),
        }
    }

    pub async fn stream(&self, path: &str) -> Result<impl AsyncBufRead + Unpin + use<>> {
        let response = tokio::time::timeout(DEADLINE, self.send(Method::GET, path, None))
            .await
            .map_err(Error::unreachable)??;
        Ok(tokio_util::io::StreamReader::new(
            response.into_body().into_data_stream().map_err(std::io::Error::other),
        ))
    }
}
