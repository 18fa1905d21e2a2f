//! Users and their tokens.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use neap_api::{self as api, TokenRequest};
use neap_core::{Refusal, Rights};
use neap_model::{Token, User};
use neap_spec::{Name, Period};

use super::Shared;
use super::catalog::deleted;
use super::extract::{Body, Path, Query};
use super::gate::Who;
use super::pages::{PageQuery, page_by_key};
use crate::engine::Turn;
use crate::failure::{Failure, Result};
use crate::home::new_token;

const USUAL_LIFE: Period = Period::seconds(90 * 86_400);

fn user_view(User { name, groups, is_admin }: &User) -> api::User {
    api::User { name: name.clone(), groups: groups.clone(), admin: *is_admin }
}

fn token_view(token: &Token) -> api::Token {
    let Token { user, label, created_at, expires_at, .. } = token.clone();
    api::Token { id: token.id().into(), user, label, created_at, expires_at, token: None }
}

/// Ask who you are, and what you may do
#[utoipa::path(get, path = "/api/v1/me", tag = "users", operation_id = "get_me", responses(
    (status = 200, description = "The caller", body = api::Me),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn me(State(app): Shared, who: Who) -> Result<Json<api::Me>> {
    let rules = app.queue_rules.clone();
    let describe = move |turn: &mut Turn, rights: &Rights| {
        Ok(Json(api::Me {
            user: user_view(&rights.user),
            roles: rights.roles().map(|(queue, role)| (queue.clone(), role)).collect(),
            queue: turn.core.usual_queue(rights, &rules).0,
            expires_at: rights.expires_at,
        }))
    };
    app.call_as(who, describe).await
}

/// List the users
#[utoipa::path(get, path = "/api/v1/users", tag = "users", operation_id = "list_users", params(PageQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::User>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn list(State(app): Shared, uri: Uri, Query(query): Query<PageQuery>) -> Result<Response> {
    let policy = app.hub.policy();
    page_by_key(policy.users.iter().map(|(name, user)| (name.clone(), user_view(user))), &uri, query)
}

fn store(turn: &mut Turn, rights: &Rights, action: &str, user: api::User) -> Result<Json<api::User>> {
    rights.require_server_admin("change users", None)?;
    turn.core.set_user(User {
        name: user.name.clone(),
        groups: user.groups.clone(),
        is_admin: user.admin,
    })?;
    let groups: Vec<_> = user.groups.iter().map(Name::as_str).collect();
    let detail = format!("admin: {}, groups: [{}]", user.admin, groups.join(", "));
    turn.audit_in_detail(rights, action, &user.name, None, &detail);
    Ok(Json(user))
}

/// Add a user
#[utoipa::path(post, path = "/api/v1/users", tag = "users", operation_id = "add_user", request_body = api::User, responses(
    (status = 201, description = "The user, who has no token yet", body = api::User),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn add(State(app): Shared, who: Who, body: Body) -> Result<(StatusCode, Json<api::User>)> {
    let user: api::User = body.read(Ok)?;
    let add = move |turn: &mut Turn, rights: &Rights| match turn.core.policy().user(&user.name) {
        Ok(_) => {
            Err(Refusal::Conflict(format!("there is a user `{}` already; see `neap user set`", user.name))
                .into())
        }
        Err(_) => store(turn, rights, "add user", user),
    };
    Ok((StatusCode::CREATED, app.call_as(who, add).await?))
}

/// Replace a user's groups, and whether they are a server admin
#[utoipa::path(put, path = "/api/v1/users/{name}", tag = "users", operation_id = "set_user", params(("name" = Name, Path)), request_body = api::User, responses(
    (status = 200, description = "The user", body = api::User),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn set(
    State(app): Shared,
    who: Who,
    Path(name): Path<Name>,
    body: Body,
) -> Result<Json<api::User>> {
    let user: api::User = body.read(Ok)?;
    if user.name != name {
        return Err(Failure::bad_request("a user cannot be renamed"));
    }
    let set = move |turn: &mut Turn, rights: &Rights| {
        turn.core.policy().user(&name)?;
        store(turn, rights, "update user", user)
    };
    app.call_as(who, set).await
}

/// Delete a user and their tokens; their runs go on
#[utoipa::path(delete, path = "/api/v1/users/{name}", tag = "users", operation_id = "delete_user", params(("name" = Name, Path)), responses(
    (status = 200, description = "They are gone", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete(
    State(app): Shared,
    who: Who,
    Path(name): Path<Name>,
) -> Result<Json<api::Applied>> {
    let delete = move |turn: &mut Turn, rights: &Rights| {
        turn.core.delete_user(&name)?;
        turn.audit(rights, "delete user", &name, None);
        Ok(Json(deleted("user", name)))
    };
    app.call_as(who, delete).await
}

/// List your tokens, or as a server admin, everybody's
#[utoipa::path(get, path = "/api/v1/tokens", tag = "users", operation_id = "list_tokens", params(PageQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Token>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn tokens(who: Who, uri: Uri, Query(query): Query<PageQuery>) -> Result<Response> {
    page_by_key(who.tokens().map(|token| (token.id().to_string(), token_view(token))), &uri, query)
}

/// Make a token for a user
///
/// Only server admins can, or a stolen token could outlive itself.
#[utoipa::path(post, path = "/api/v1/tokens", tag = "users", request_body = TokenRequest, responses(
    (status = 201, description = "The token, which is never shown again", body = api::Token),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn create_token(
    State(app): Shared,
    who: Who,
    body: Body,
) -> Result<(StatusCode, Json<api::Token>)> {
    who.require_server_admin("make tokens", None)?;
    let (TokenRequest { user, expires_in, label }, text) = (body.read(Ok)?, new_token()?);
    if expires_in == Some(Period(0)) {
        return Err(Failure::bad_request("a token must last for more than zero"));
    }
    let create = move |turn: &mut Turn, rights: &Rights| {
        rights.require_server_admin("make tokens", None)?;
        let (hash, expires_at) = (neap_blobs::digest_of(&text), turn.now + expires_in.unwrap_or(USUAL_LIFE));
        let token = Token { hash, user, label, created_at: turn.now, expires_at };
        turn.core.add_token(token.clone())?;
        turn.audit_in_detail(rights, "create token", token.id(), None, &format!("for {}", token.user));
        Ok(Json(api::Token { token: Some(text), ..token_view(&token) }))
    };
    Ok((StatusCode::CREATED, app.call_as(who, create).await?))
}

/// Revoke a token, and end its streams
#[utoipa::path(delete, path = "/api/v1/tokens/{id}", tag = "users", params(("id" = String, Path)), responses(
    (status = 200, description = "It is gone", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn revoke_token(
    State(app): Shared,
    who: Who,
    Path(id): Path<String>,
) -> Result<Json<api::Applied>> {
    let revoke = move |turn: &mut Turn, rights: &Rights| {
        let token = turn.core.revoke_token(rights, &id)?;
        turn.audit_in_detail(rights, "revoke token", &id, None, &format!("of {}", token.user));
        Ok(Json(deleted("token", id)))
    };
    app.call_as(who, revoke).await
}
