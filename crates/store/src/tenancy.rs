//! Users, tokens, secrets and the audit trail.

use neap_model::{AuditEntry, Tenancy, TenancyChanges};
use neap_spec::{Name, QueuePath};

use crate::conditions::Conditions;
use crate::sql::Value::{Null, Number, Text};
use crate::{Result, Store};

/// For each user, and for all strangers together, so that nobody can fill the disk or push out another's.
pub const REFUSALS_KEPT: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct AuditFilter {
    /// Only these queues and those beneath them.
    pub within: Option<Vec<QueuePath>>,
    /// This queue and those beneath it.
    pub queue: Option<QueuePath>,
    pub user: Option<Name>,
    /// Only older entries than the one with this id.
    pub before: Option<i64>,
}

impl Store {
    pub(crate) fn load_tenancy(&mut self) -> Result<Tenancy> {
        Ok(Tenancy {
            users: self.records("SELECT record FROM users ORDER BY path", &[])?,
            tokens: self.records("SELECT record FROM tokens ORDER BY path", &[])?,
            secrets: self.records("SELECT record FROM secrets ORDER BY path", &[])?,
        })
    }

    pub(crate) fn write_tenancy(&mut self, changes: &TenancyChanges) -> Result<()> {
        for (name, user) in &changes.users {
            self.set("users", name.as_str(), user.as_ref())?;
        }
        for (hash, token) in &changes.tokens {
            self.set("tokens", hash.as_str(), token.as_ref())?;
        }
        for (path, secret) in &changes.secrets {
            self.set("secrets", &path.to_string(), secret.as_ref())?;
        }
        changes.audit.iter().try_for_each(|entry| self.write_audit(entry))
    }

    fn write_audit(&mut self, entry: &AuditEntry) -> Result<()> {
        let who = Text(entry.user.as_ref().map_or("", Name::as_str));
        let queue = entry.queue.as_ref().map_or(Null, |queue| Text(queue.as_str()));
        self.execute(
            "INSERT INTO audit (queue, who, refused, record) VALUES ($1, $2, $3, $4)",
            &[queue, who, if entry.is_refused { who } else { Null }, Text(&serde_json::to_string(entry)?)],
        )?;
        if entry.is_refused {
            self.execute(
                "DELETE FROM audit WHERE refused = $1
                 AND id <= (SELECT id FROM audit WHERE refused = $1 ORDER BY id DESC LIMIT 1 OFFSET $2)",
                &[who, Number(REFUSALS_KEPT as i64)],
            )?;
        }
        Ok(())
    }

    /// The newest first, each with its id.
    pub fn audit(&mut self, filter: &AuditFilter, limit: usize) -> Result<Vec<(i64, AuditEntry)>> {
        let (query, values) = Conditions::default()
            .within(filter.within.as_deref())
            .within(filter.queue.as_ref().map(std::slice::from_ref))
            .and("who = ?", filter.user.as_ref().map(|user| Text(user.as_str())))
            .and("id < ?", filter.before.map(Number))
            .newest("SELECT id, record FROM audit", limit);
        self.rows(&query, &values, |row| Ok((row.number(0)?, serde_json::from_str(row.text(1)?)?)))
    }
}
