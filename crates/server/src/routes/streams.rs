//! The routes whose answers go on: a run's watch, its logs, and the stream of all events.

use std::convert::Infallible;

use async_stream::stream;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use neap_api::{self as api, Event, Layout, Transcript, WatchQuery};
use neap_spec::{Name, Role, RunId};
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use super::extract::{Path, Query};
use super::gate::Who;
use crate::failure::{Failure, Result};
use crate::watch::Watch;

/// An error breaks the connection, so that no client takes a part for the whole.
fn batches(mut watch: Watch) -> impl Stream<Item = std::io::Result<Vec<Event>>> {
    stream! {
        while let Some(batch) = watch.next().await.transpose() {
            yield batch.map_err(|failure| std::io::Error::other(failure.body.error));
        }
    }
}

/// Watch a run
///
/// JSON, one event to a line. The first is the whole run. With `follow`, it ends once the run has;
/// if it ends before that, connect again.
#[utoipa::path(get, path = "/api/v1/runs/{id}/watch", tag = "runs", operation_id = "watch_run", params(("id" = RunId, Path), WatchQuery), responses(
    (status = 200, description = "The events", body = Event, content_type = "application/x-ndjson"),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn watch(
    State(app): Shared,
    who: Who,
    Path(id): Path<RunId>,
    Query(query): Query<WatchQuery>,
) -> Result<Response> {
    let (watch, run) = Watch::open(app, &who, id, query).await?;
    let first = futures_util::stream::iter([Ok(vec![Event::Run { run: run.into() }])]);
    let lines = first.chain(batches(watch)).map(|events| {
        let mut lines = Vec::new();
        for event in events? {
            serde_json::to_writer(&mut lines, &event)?;
            lines.push(b'\n');
        }
        std::io::Result::Ok(lines)
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// Goes on until the run has ended.
    follow: bool,
    step: Option<Name>,
    index: Option<u32>,
    /// Puts its time before each line.
    timestamps: bool,
    /// Only lines that match this regular expression.
    grep: Option<String>,
}

/// Read a run's output as text
#[utoipa::path(get, path = "/api/v1/runs/{id}/logs", tag = "runs", operation_id = "read_logs", params(("id" = RunId, Path), LogQuery), responses(
    (status = 200, description = "As written; lines have a prefix only when several tasks are shown", body = String, content_type = "text/plain"),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn logs(
    State(app): Shared,
    who: Who,
    Path(id): Path<RunId>,
    Query(query): Query<LogQuery>,
) -> Result<Response> {
    let LogQuery { follow, step, index, timestamps, grep } = query;
    let grep = grep.map(|pattern| pattern.parse()).transpose().map_err(Failure::bad_request)?;
    let query = WatchQuery { follow, output: true, step, index, executors: true, attach: false };
    let (watch, run) = Watch::open(app, &who, id, query.clone()).await?;
    let mut transcript = Transcript::new(&run, &query, Layout { timestamps, grep });
    let text = stream! {
        for await events in batches(watch) {
            let mut text = Vec::new();
            yield events.map(|events| {
                events.into_iter().for_each(|event| transcript.add(event, |line| line.write(&mut text)));
                text
            });
        }
        let mut text = Vec::new();
        transcript.finish(|line| line.write(&mut text));
        yield Ok(text);
    };
    let headers = [(CONTENT_TYPE, "text/plain; charset=utf-8"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(text)).into_response())
}

/// Follow every change in the queues that you may see
///
/// Server-sent events. A client that sends `Last-Event-ID` resumes where it was, or gets a `reset`.
#[utoipa::path(get, path = "/api/v1/events", tag = "server", operation_id = "follow_events", responses(
    (status = 200, description = "The events", body = Event, content_type = "text/event-stream"),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn events(State(app): Shared, who: Who, headers: HeaderMap) -> Response {
    let mut latest = app.hub.latest();
    let mut seen = match headers.get("last-event-id") {
        Some(id) => {
            id.to_str().ok().and_then(|id| id.strip_prefix(&format!("{}-", app.hub.epoch))?.parse().ok())
        }
        None => Some(*latest.borrow_and_update()),
    };
    let events = stream! {
        yield Ok::<_, Infallible>(sse::Event::default().comment("connected"));
        while let Ok(rights) = who.rights_now(&app) {
            for (number, (queue, event)) in app.hub.events_after(seen) {
                seen = Some(number);
                let is_for_all = matches!(event, Event::Reset);
                if !queue.map_or(is_for_all || rights.user.is_admin, |queue| rights.may(Role::Viewer, &queue)) {
                    continue;
                }
                let event = if let Event::Service { service } = event { Event::Service { service: app.with_domain(*service).into() } } else { event };
                let json = serde_json::to_string(&event).unwrap_or_default();
                yield Ok(sse::Event::default().id(format!("{}-{number}", app.hub.epoch)).data(json));
            }
            if app.stopping.run_until_cancelled(latest.changed()).await.is_none() {
                break;
            }
        }
    };
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}
