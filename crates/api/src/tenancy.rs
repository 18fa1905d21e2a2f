//! Users, tokens, secrets and the audit trail, on the wire.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::{Name, Period, QueuePath, Role, Time};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub name: Name,
    #[serde(default)]
    pub groups: BTreeSet<Name>,
    /// Admin of every queue, of users, and of the server.
    #[serde(default)]
    pub admin: bool,
}

/// Who the caller is.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Me {
    pub user: User,
    /// Each holds for the queues beneath too.
    #[schema(value_type = BTreeMap<String, Role>)]
    pub roles: BTreeMap<QueuePath, Role>,
    /// Where their work goes if it names no queue.
    pub queue: QueuePath,
    /// Of the token that was sent.
    pub expires_at: Option<Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    pub user: Name,
    /// 90 days by default.
    pub expires_in: Option<Period>,
    /// What it is for.
    pub label: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub id: String,
    pub user: Name,
    pub label: Option<Name>,
    pub created_at: Time,
    pub expires_at: Time,
    /// Only in the answer that creates it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

/// No route gives its value.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    pub name: Name,
    pub tenant: QueuePath,
    pub set_by: Name,
    pub set_at: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub id: i64,
    pub at: Time,
    /// Null if the request had no valid token.
    pub user: Option<Name>,
    /// Such as `submit` or `set secret`. Of a refused request, its method.
    pub action: String,
    /// A run's id or a full name. Of a refused request, its path.
    pub target: String,
    pub queue: Option<QueuePath>,
    pub allowed: bool,
    /// What changed, or why it was refused.
    pub detail: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AuditQuery {
    /// This queue and those beneath it.
    pub queue: Option<QueuePath>,
    pub user: Option<Name>,
    /// Only older entries than the one with this id.
    pub before: Option<i64>,
    /// From 1 to 1,000; 100 by default.
    pub limit: Option<usize>,
}
