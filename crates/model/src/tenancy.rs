//! The stored records of users, tokens, secrets and the audit trail.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::{Digest, FullPath, Name, QueuePath, Time};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub name: Name,
    pub groups: BTreeSet<Name>,
    /// Admin of every queue, of users, and of the server.
    pub is_admin: bool,
}

/// The token itself is never stored. It is random, so a plain hash is enough.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub hash: Digest,
    pub user: Name,
    pub label: Option<Name>,
    pub created_at: Time,
    pub expires_at: Time,
}

impl Token {
    /// What people call it by.
    pub fn id(&self) -> &str {
        &self.hash.as_str()[..12]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    /// `TENANT/NAME`.
    pub path: FullPath,
    pub sealed: Sealed,
    pub set_by: Name,
    pub set_at: Time,
}

/// An encrypted value. Each field is hex.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sealed {
    pub key_id: String,
    pub nonce: String,
    pub ciphertext: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuditEntry {
    pub at: Time,
    /// Absent if the request had no valid token.
    pub user: Option<Name>,
    pub action: String,
    pub target: String,
    /// Its admins may read the entry. Without one, only server admins may.
    pub queue: Option<QueuePath>,
    pub is_refused: bool,
    /// What changed, or why it was refused.
    pub detail: Option<String>,
}

/// A Unix account, as the machine knew it when a run was submitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: Option<String>,
}

impl Account {
    /// One that was given as `UID:GID` goes by its id.
    pub fn has_name(&self) -> bool {
        self.name != self.uid.to_string()
    }
}

/// What a run's tasks act as.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// Whose secrets they get.
    pub tenant: QueuePath,
    /// On one machine, unless it is the owner's own work, which runs as the server does.
    pub account: Option<Account>,
    #[serde(default)]
    pub is_owners: bool,
}

/// The part of `Changes` that is about these records.
#[derive(Debug, Default, PartialEq)]
pub struct TenancyChanges {
    pub users: BTreeMap<Name, Option<User>>,
    pub tokens: BTreeMap<Digest, Option<Token>>,
    pub secrets: BTreeMap<FullPath, Option<Secret>>,
    pub audit: Vec<AuditEntry>,
}

/// The part of a `Snapshot` that is about these records.
#[derive(Debug, Default, PartialEq)]
pub struct Tenancy {
    pub users: Vec<User>,
    pub tokens: Vec<Token>,
    pub secrets: Vec<Secret>,
}
