//! What every request passes: who is asking, and for how long an answer may go on.

use std::ops::Deref;
use std::sync::Arc;

use async_stream::stream;
use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use neap_core::{Credential, Refusal, Rights};
use neap_model::{AuditEntry, Run};
use neap_spec::{Digest, Role, RunId, Time};

use super::Shared;
use crate::App;
use crate::engine::Turn;
use crate::failure::{Denial, Failure, Result};

/// Tokens expire at dates, and sleeping stops while a laptop does.
const LONGEST_SLEEP: std::time::Duration = std::time::Duration::from_secs(30);

/// The caller, with the rights that they had as the request arrived.
#[derive(Clone, FromRequestParts)]
#[from_request(via(Extension))]
pub(crate) struct Who {
    /// The hash of what was shown.
    pub token: Digest,
    credential: Credential,
    rights: Rights,
}

impl Deref for Who {
    type Target = Rights;

    fn deref(&self) -> &Rights {
        &self.rights
    }
}

impl Who {
    /// A change is judged by these, since a body can take as long to arrive as its sender likes.
    pub fn rights_in(&self, turn: &Turn) -> Result<Rights> {
        Ok(turn.core.policy().rights(&self.credential, turn.now)?)
    }

    pub fn rights_now(&self, app: &App) -> Result<Rights> {
        Ok(app.hub.policy().rights(&self.credential, Time::now())?)
    }

    /// Returns once the token is revoked or has expired, or the user may no longer see all that they could.
    pub(super) async fn lapse(self, app: Arc<App>) {
        let (mut policies, mut earlier) = (app.hub.policies(), self.rights.clone());
        while let Some(rights) = self.rights_now(&app).ok().filter(|now| now.sees_all_of(&earlier)) {
            let left = rights.expires_at.map_or(LONGEST_SLEEP, |at| at.since(Time::now()).min(LONGEST_SLEEP));
            earlier = rights;
            _ = tokio::time::timeout(left, policies.changed()).await;
        }
    }
}

pub(crate) fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl App {
    fn identify(&self, headers: &HeaderMap) -> Result<Who> {
        let Some(token) = bearer_token(headers) else {
            let error =
                "a token is required: send `Authorization: Bearer TOKEN`, with what `neap token` prints";
            return Err(Refusal::Unauthenticated(error.into()).into());
        };
        self.identify_by(neap_blobs::digest_of(token))
    }

    /// Only hashes are compared, so that the time it takes tells nothing of a token.
    pub(crate) fn identify_by(&self, token: Digest) -> Result<Who> {
        let credential =
            if token == self.owners_token { Credential::Owner } else { Credential::Token(token.clone()) };
        Ok(Who { rights: self.hub.policy().rights(&credential, Time::now())?, token, credential })
    }

    /// Gives `decide` a turn in the loop, with the rights that the caller has then.
    pub(crate) async fn call_as<T: Send + 'static>(
        &self,
        who: Who,
        decide: impl FnOnce(&mut Turn, &Rights) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.engine.call(move |turn| who.rights_in(turn).and_then(|rights| decide(turn, &rights))).await
    }

    /// Refuses a user who has nowhere to run anything, before their files or manifests cost the server much.
    pub(crate) fn require_work(&self, who: &Who) -> Result<()> {
        let mut personal = self.queue_rules.iter().filter(|rule| rule.is_personal);
        if personal.any(|rule| who.follows(rule)) {
            Ok(())
        } else {
            Ok(who.require_somewhere(Role::Submitter)?)
        }
    }

    /// A run that the caller may not see is answered for as one that does not exist.
    pub(crate) async fn visible_run(&self, who: &Who, id: RunId) -> Result<Run> {
        match self.readers.read(move |store| store.run(id)).await? {
            Some(run) if who.may(Role::Viewer, &run.queue) => Ok(run),
            Some(run) => {
                let reason = format!("`{}` may not see the runs of `{}`", who.user.name, run.queue);
                Err(Failure {
                    denial: Some(Denial { reason, queue: Some(run.queue) }),
                    ..Failure::no_run(id)
                })
            }
            None => Err(Failure::no_run(id)),
        }
    }
}

pub(super) async fn admit(State(app): Shared, mut request: Request, next: Next) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let who = app.identify(request.headers());
    let mut response = match &who {
        Ok(who) => {
            request.extensions_mut().insert(who.clone());
            next.run(request).await
        }
        Err(failure) => failure.clone().into_response(),
    };
    if let Some(Denial { reason, queue }) = response.extensions_mut().remove() {
        app.audit_refusal(AuditEntry {
            at: Time::now(),
            user: who.as_ref().ok().map(|who| who.user.name.clone()),
            action: method.to_string(),
            target: uri.path().into(),
            queue,
            is_refused: true,
            detail: Some(reason),
        });
    }
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    match who {
        Ok(who) if !who.is_owner() && response.body().size_hint().exact().is_none() => {
            response.map(|body| cut_short(body, who.lapse(app)))
        }
        _ => response,
    }
}

/// With an error, which breaks the connection, so that no client takes a part for the whole.
pub(crate) fn cut_short(body: Body, end: impl Future<Output = ()> + Send + 'static) -> Body {
    Body::from_stream(stream! {
        let mut parts = body.into_data_stream().take_until(Box::pin(end));
        while let Some(part) = parts.next().await {
            yield part;
        }
        if parts.take_result().is_some() {
            yield Err(axum::Error::new("the answer was cut short"));
        }
    })
}

pub(super) async fn server_admins_only(who: Who, request: Request, next: Next) -> Result<Response> {
    who.require_server_admin("do this", None)?;
    Ok(next.run(request).await)
}
