//! Setting, listing and deleting secrets. Nothing here gives a value back, not even in a refusal.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use neap_api as api;
use neap_core::{Core, Rights};
use neap_model::Secret;
use neap_spec::{FullPath, QueueRule, limits};

use super::Shared;
use super::catalog::deleted;
use super::extract::{Path, Query};
use super::gate::Who;
use super::pages::{PageQuery, page_by_key};
use crate::engine::Turn;
use crate::failure::{Failure, Result};

fn view(Secret { path, set_by, set_at, .. }: &Secret) -> api::Secret {
    api::Secret {
        name: path.name.clone(),
        tenant: path.queue.clone(),
        set_by: set_by.clone(),
        set_at: *set_at,
    }
}

/// A name alone is in the tenant that the user's work goes to.
fn full_path(text: &str, core: &Core, rights: &Rights, rules: &[QueueRule]) -> Result<FullPath> {
    let mut path: FullPath = text.parse().map_err(Failure::bad_request)?;
    if !text.contains('/') {
        path.queue = core.catalog().tenant(&core.usual_queue(rights, rules).0);
    }
    Ok(path)
}

/// List the secrets that you can use, without their values
#[utoipa::path(get, path = "/api/v1/secrets", tag = "secrets", operation_id = "list_secrets", params(PageQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::Secret>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn list(
    State(app): Shared,
    who: Who,
    uri: Uri,
    Query(query): Query<PageQuery>,
) -> Result<Response> {
    let list = move |turn: &mut Turn, rights: &Rights| {
        let secrets = turn.core.secrets_for(rights).map(|secret| (secret.path.clone(), view(secret)));
        page_by_key(secrets, &uri, query)
    };
    app.call_as(who, list).await
}

/// Set a secret, named `TENANT/NAME`
#[utoipa::path(put, path = "/api/v1/secrets/{*path}", tag = "secrets", operation_id = "set_secret", params(("path" = FullPath, Path)),
    request_body(content = String, content_type = "text/plain"), responses(
    (status = 200, description = "Tasks that start from now on get it", body = api::Secret),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn set(
    State(app): Shared,
    who: Who,
    Path(name): Path<String>,
    request: Request,
) -> Result<Json<api::Secret>> {
    let bytes = axum::body::to_bytes(request.into_body(), limits::SECRET_BYTES).await.map_err(|_| {
        Failure::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("a secret may be {} KiB", limits::SECRET_BYTES >> 10),
        )
    })?;
    let value = String::from_utf8(bytes.into()).ok().filter(|text| !text.is_empty() && !text.contains('\0'));
    let value = value.ok_or_else(|| {
        Failure::bad_request(
            "a secret is UTF-8 text that is not empty and has no NUL; put other data in base64",
        )
    })?;
    let (vault, rules) = (app.vault.clone(), app.queue_rules.clone());
    let set = move |turn: &mut Turn, rights: &Rights| {
        let path = full_path(&name, turn.core, rights, &rules)?;
        let sealed = vault.seal(&path, &value).map_err(Failure::unavailable)?;
        let secret = Secret { path, sealed, set_by: rights.user.name.clone(), set_at: turn.now };
        turn.core.set_secret(rights, secret.clone())?;
        turn.audit(rights, "set secret", &secret.path, Some(&secret.path.queue));
        Ok(Json(view(&secret)))
    };
    app.call_as(who, set).await
}

/// Delete a secret
#[utoipa::path(delete, path = "/api/v1/secrets/{*path}", tag = "secrets", operation_id = "delete_secret", params(("path" = FullPath, Path)), responses(
    (status = 200, description = "It is gone, and tasks that need it fail to start", body = api::Applied),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn delete(
    State(app): Shared,
    who: Who,
    Path(name): Path<String>,
) -> Result<Json<api::Applied>> {
    let rules = app.queue_rules.clone();
    let delete = move |turn: &mut Turn, rights: &Rights| {
        let path = full_path(&name, turn.core, rights, &rules)?;
        turn.core.delete_secret(rights, &path)?;
        turn.audit(rights, "delete secret", &path, Some(&path.queue));
        Ok(Json(deleted("secret", path)))
    };
    app.call_as(who, delete).await
}
