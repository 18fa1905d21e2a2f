//! Reading the audit trail.

use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use neap_api::{self as api, AuditQuery};
use neap_model::AuditEntry;
use neap_spec::Role;
use neap_store::AuditFilter;

use super::Shared;
use super::extract::Query;
use super::gate::Who;
use super::pages::{page, page_size};
use crate::failure::Result;

/// List what was done and refused in the queues that you are an admin of, the newest first
#[utoipa::path(get, path = "/api/v1/audit", tag = "users", operation_id = "list_audit_entries", params(AuditQuery), responses(
    (status = 200, description = "A page; the `Link` header leads to the next", body = Vec<api::AuditEntry>),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn list(
    State(app): Shared,
    who: Who,
    uri: Uri,
    Query(query): Query<AuditQuery>,
) -> Result<Response> {
    who.require_somewhere(Role::Admin)?;
    let (size, AuditQuery { queue, user, before, .. }) = (page_size(query.limit)?, query);
    let filter = AuditFilter { within: who.reach(Role::Admin), queue, user, before };
    let entries = app.readers.read(move |store| store.audit(&filter, size + 1)).await?;
    let next = entries.get(size).map(|_| ("before", entries[size - 1].0.to_string()));
    let view = |(id, AuditEntry { at, user, action, target, queue, is_refused, detail })| api::AuditEntry {
        id,
        at,
        user,
        action,
        target,
        queue,
        allowed: !is_refused,
        detail,
    };
    Ok(page(entries.into_iter().take(size).map(view).collect(), &uri, next))
}
