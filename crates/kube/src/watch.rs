//! Follows all objects of a kind: a list, then changes, and a list again whenever those cannot be trusted.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::io::AsyncBufReadExt;
use tokio::sync::mpsc::Sender;

use crate::api::{Api, Error, Result};

const PAGE: usize = 500;
/// The API server is asked to end a watch after this long, so one that is silent for much longer is dead.
pub const LIFE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Change<T> {
    /// Whatever is not `There` between this and `Listed` has gone.
    Listing,
    Listed,
    There(T),
    /// As it was last.
    Gone(T),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

pub struct Watch<T, E> {
    pub api: Api,
    /// With a query, which may be empty.
    pub path: String,
    pub life: Duration,
    pub changes: Sender<E>,
    pub wrap: fn(Change<T>) -> E,
}

impl<T: DeserializeOwned, E> Watch<T, E> {
    pub async fn run(self) {
        let mut last_error = String::new();
        loop {
            let Err(error) = self.follow().await;
            if !error.is(410) && std::mem::replace(&mut last_error, error.to_string()) != last_error {
                tracing::warn!("cannot watch {}, and will list again: {error}", self.path);
            }
            tokio::time::sleep(self.life / 60).await;
        }
    }

    async fn tell(&self, change: Change<T>) {
        _ = self.changes.send((self.wrap)(change)).await;
    }

    async fn follow(&self) -> Result<std::convert::Infallible> {
        let mut version = self.list().await?;
        loop {
            // It also ends a watch at any time under load, with no error.
            let reached = self.watch(version.clone()).await?;
            if std::mem::replace(&mut version, reached) == version {
                tokio::time::sleep(self.life / 600).await;
            }
        }
    }

    async fn list(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: Position,
            items: Vec<T>,
        }
        self.tell(Change::Listing).await;
        let mut next = String::new();
        loop {
            let path = format!("{}&limit={PAGE}&continue={}", self.path, next.replace('+', "%2B"));
            let page: Page<T> = self.api.once(axum::http::Method::GET, &path, None).await?;
            for item in page.items {
                self.tell(Change::There(item)).await;
            }
            next = page.metadata.r#continue;
            if next.is_empty() {
                self.tell(Change::Listed).await;
                return Ok(page.metadata.resource_version);
            }
        }
    }

    /// Returns how far it has come.
    async fn watch(&self, mut version: String) -> Result<String> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Header {
            metadata: Position,
            code: u16,
            message: String,
        }
        let query =
            format!("watch=true&allowWatchBookmarks=true&timeoutSeconds={}", self.life.as_secs().max(1));
        let mut events = self.api.stream(&format!("{}&{query}&resourceVersion={version}", self.path)).await?;
        let mut line = Vec::new();
        loop {
            line.clear();
            let read =
                tokio::time::timeout(self.life + self.life / 4, events.read_until(b'\n', &mut line)).await;
            if read.map_err(|_| Error::Unreachable("the watch has gone silent".into()))?.is_err()
                || !line.ends_with(b"\n")
            {
                return Ok(version);
            }
            let Event { r#type, object } = serde_json::from_slice(&line).map_err(Error::unreachable)?;
            let Header { metadata, code, message } =
                serde_json::from_str(object.get()).map_err(Error::unreachable)?;
            let object = || serde_json::from_str(object.get()).map_err(Error::unreachable);
            match r#type {
                "ERROR" => return Err(Error::Refused { code, message }),
                "BOOKMARK" => {}
                "DELETED" => self.tell(Change::Gone(object()?)).await,
                _ => self.tell(Change::There(object()?)).await,
            }
            version = metadata.resource_version;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::body::Body;
    use axum::extract::RawQuery;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Deserialize, PartialEq)]
    struct Thing {
        name: char,
    }

    #[tokio::test]
    async fn a_watch_that_ends_is_resumed_and_one_that_expires_or_goes_silent_is_listed_again() {
        let page = |names: &str, version: &str, next: &str| {
            let items: Vec<_> = names.chars().map(|name| json!({"name": name})).collect();
            Body::from(
                json!({"metadata": {"resourceVersion": version, "continue": next}, "items": items})
                    .to_string(),
            )
        };
        let event = |kind: &str, object: serde_json::Value| {
            Body::from(format!("{}\n", json!({"type": kind, "object": object})))
        };
        let silence = || Body::from_stream(futures_util::stream::pending::<std::io::Result<String>>());
        let script = [
            ("continue=", page("a", "1", "more")),
            ("continue=more", page("b", "1", "")),
            (
                "resourceVersion=1",
                event("DELETED", json!({"name": "a", "metadata": {"resourceVersion": "2"}})),
            ),
            ("resourceVersion=2", event("ERROR", json!({"code": 410}))),
            ("continue=", page("c", "7", "")),
            ("resourceVersion=7", silence()),
            ("continue=", page("", "9", "")),
            ("resourceVersion=9", silence()),
        ];
        let script = Arc::new(Mutex::new(script.into_iter()));
        let answer = async move |RawQuery(query): RawQuery| {
            let (ending, body) = script.lock().unwrap().next().unwrap();
            assert!(query.unwrap().ends_with(ending));
            body
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        _ = neap_api::crypto().install_default();
        let (api, (changes, mut heard)) =
            (Api::with(config, Arc::new(|| true)).unwrap(), tokio::sync::mpsc::channel(1));
        tokio::spawn(
            Watch {
                api,
                path: "/things?".into(),
                life: Duration::from_millis(400),
                changes,
                wrap: |change| change,
            }
            .run(),
        );

        let there = |name| Change::There(Thing { name });
        let lists = [vec![there('a'), there('b')], vec![there('c')], vec![]];
        for (round, listed) in lists.into_iter().enumerate() {
            let after = (round == 0).then_some(Change::Gone(Thing { name: 'a' }));
            for expected in [Change::Listing].into_iter().chain(listed).chain([Change::Listed]).chain(after) {
                assert_eq!(
                    tokio::time::timeout(Duration::from_secs(60), heard.recv()).await.unwrap(),
                    Some(expected)
                );
            }
        }
    }
}
