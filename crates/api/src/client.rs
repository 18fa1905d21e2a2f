//! A client of the REST API.

use std::path::Path;
use std::time::{Duration, Instant};

use neap_spec::{Digest, RunId};
use reqwest::header::{CONNECTION, LINK, RETRY_AFTER, UPGRADE};
use reqwest::{Certificate, Method, RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Event, Failure, WatchQuery};

const FAILOVER: Duration = Duration::from_secs(30);
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request may or may not have been carried out.
    #[error("cannot reach the server: {0}")]
    Unreachable(String),
    /// By a change of leader, or a restart of the database. It may or may not have been carried out.
    #[error("{0}")]
    Interrupted(String),
    #[error("{}", failure.error)]
    Refused { status: u16, failure: Failure },
    #[error("the server's answer cannot be read: {0}")]
    Garbled(#[from] serde_json::Error),
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        Self::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
    }
}

type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    token: String,
}

fn builder() -> reqwest::ClientBuilder {
    _ = neap_tls::crypto().install_default();
    reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10))
        .tcp_keepalive(Duration::from_secs(30))
}

/// `authority` is the PEM of the certificates to trust, in place of the system's.
pub fn http_for(url: &str, authority: Option<&str>) -> Result<reqwest::ClientBuilder> {
    // Loading the system's certificates takes longer than a whole local run.
    Ok(match (url.starts_with("https:"), authority) {
        (true, Some(pem)) => builder().tls_certs_only(Certificate::from_pem_bundle(pem.as_bytes())?),
        (true, None) => builder(),
        (false, _) => builder().tls_certs_only([]).no_proxy(),
    })
}

impl Client {
    pub fn new(url: &str, token: String, authority: Option<&str>) -> Result<Self> {
        let url =
            if url.contains("://") { url.trim_end_matches('/').into() } else { format!("http://{url}") };
        Ok(Self { http: http_for(&url, authority)?.build()?, url, token })
    }

    /// Through the socket in a server's home, where no other user can be listening for the token.
    pub fn local(socket: &Path, token: String) -> Result<Self> {
        let http = builder().tls_certs_only([]).no_proxy().unix_socket(socket).build()?;
        Ok(Self { http, url: "http://localhost".into(), token })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        // A name may hold any character but `/`.
        let path = path.replace('%', "%25").replace('?', "%3F").replace('#', "%23").replace('\\', "%5C");
        self.http.request(method, format!("{}/api/v1/{path}", self.url)).bearer_auth(&self.token)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.get_with(path, &()).await
    }

    pub async fn get_with<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        outlasting_failover(async || body(send(self.request(Method::GET, path).query(query)).await?).await)
            .await
    }

    /// Follows the pages of a list until it ends or has `most` items.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &impl Serialize,
        most: usize,
    ) -> Result<Vec<T>> {
        let (mut items, mut request) = (Vec::new(), self.request(Method::GET, path).query(query));
        loop {
            let response = send(request).await?;
            let link = response
                .headers()
                .get(LINK)
                .and_then(|link| link.to_str().ok()?.strip_prefix('<')?.split_once('>'));
            let next = link.map(|(next, _)| format!("{}{next}", self.url));
            items.extend(body::<Vec<T>>(response).await?);
            items.truncate(most);
            match next.filter(|_| items.len() < most) {
                Some(next) => request = self.http.get(next).bearer_auth(&self.token),
                None => return Ok(items),
            }
        }
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, content: &impl Serialize) -> Result<T> {
        body(send(self.request(Method::POST, path).json(content)).await?).await
    }

    pub async fn put<T: DeserializeOwned>(&self, path: &str, content: Vec<u8>) -> Result<T> {
        body(send(self.request(Method::PUT, path).body(content)).await?).await
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        body(send(self.request(Method::DELETE, path)).await?).await
    }

    pub async fn delete_with<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        body(send(self.request(Method::DELETE, path).query(query)).await?).await
    }

    /// The connection then carries `Frame`s.
    pub async fn exec(&self, exec: &crate::ExecRequest) -> Result<reqwest::Upgraded> {
        let request = self
            .request(Method::POST, "exec")
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, crate::EXEC_PROTOCOL);
        Ok(send(request.json(exec)).await?.upgrade().await?)
    }

    /// Every change from now on.
    pub async fn events(&self) -> Result<Events> {
        Ok(Events { response: send(self.request(Method::GET, "events")).await?, unread: Vec::new() })
    }

    pub async fn upload(&self, digest: &Digest, file: tokio::fs::File) -> Result<()> {
        let content =
            reqwest::Body::wrap_stream(tokio_util::io::ReaderStream::with_capacity(file, 256 << 10));
        send(self.request(Method::PUT, &format!("blobs/{digest}")).body(content)).await.map(drop)
    }

    pub async fn watch(&self, run: RunId, query: &WatchQuery) -> Result<Events> {
        let response = send(self.request(Method::GET, &format!("runs/{run}/watch")).query(query)).await?;
        Ok(Events { response, unread: Vec::new() })
    }
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await?;
    let status = response.status();
    if status.is_success() || status.is_informational() {
        return Ok(response);
    }
    let other = |_| Failure { error: format!("the server answered {status}"), problems: Vec::new() };
    // The last two are from a load balancer whose replica has gone.
    let is_passing = match status.as_u16() {
        503 => response.headers().contains_key(RETRY_AFTER),
        other => [502, 504].contains(&other),
    };
    let failure = body(response).await.unwrap_or_else(other);
    Err(if is_passing {
        Error::Interrupted(failure.error)
    } else {
        Error::Refused { status: status.as_u16(), failure }
    })
}

/// For a call that is safe to repeat.
pub async fn outlasting_failover<T>(call: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + FAILOVER;
    loop {
        match call().await {
            Err(Error::Interrupted(_)) if Instant::now() < deadline => {
                tokio::time::sleep(BETWEEN_TRIES).await
            }
            answered => return answered,
        }
    }
}

async fn body<T: DeserializeOwned>(response: Response) -> Result<T> {
    Ok(serde_json::from_slice(&response.bytes().await?)?)
}

/// JSON, one event to a line. Server-sent events have `data:` before that, and other lines in between.
pub struct Events {
    response: Response,
    unread: Vec<u8>,
}

impl Events {
    /// The events that have arrived, or `None` at the end. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Vec<Event>>> {
        let Some(chunk) = self.response.chunk().await? else { return Ok(None) };
        let whole =
            chunk.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| self.unread.len() + last + 1);
        self.unread.extend_from_slice(&chunk);
        let lines = memchr::memchr_iter(b'\n', &self.unread[..whole])
            .scan(0, |start, end| Some(&self.unread[std::mem::replace(start, end + 1)..end]));
        let lines = lines
            .map(|line| line.strip_prefix(b"data: ").unwrap_or(line))
            .filter(|line| line.starts_with(b"{"));
        let events = lines.map(serde_json::from_slice).collect::<serde_json::Result<_>>()?;
        self.unread.drain(..whole);
        Ok(Some(events))
    }
}
