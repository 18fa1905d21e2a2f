//! What one user may do. A role is judged by a queue's path alone, so no answer tells whether it exists.

use std::sync::Arc;

use neap_model::{Definition, Origin, Run, Token, User};
use neap_spec::{FullPath, Name, Principal, Queue, QueuePath, QueueRule, Role, RunId, Time};

use crate::{Catalog, Core, Policy, Refusal};

#[derive(Clone)]
pub struct Rights {
    pub user: Arc<User>,
    /// Of the token that was shown.
    pub expires_at: Option<Time>,
    pub(crate) policy: Arc<Policy>,
}

impl Rights {
    pub fn is_owner(&self) -> bool {
        self.user.name == Name::owner()
    }

    pub(crate) fn is(&self, principal: &Principal) -> bool {
        match principal {
            Principal::User(name) => *name == self.user.name,
            Principal::Group(name) => self.user.groups.contains(name),
            Principal::Everyone => true,
        }
    }

    /// `*` is meant of the users who were added, and so leaves the owner's work where it is.
    pub fn follows(&self, rule: &QueueRule) -> bool {
        rule.users.iter().any(|who| self.is(who) && !(self.is_owner() && *who == Principal::Everyone))
    }

    /// Whether the user has this role or a higher one, on the queue or above it.
    pub fn may(&self, role: Role, queue: &QueuePath) -> bool {
        let given = |queue| self.policy.access.get(&queue)?.role(|principal| self.is(principal));
        self.user.is_admin || queue.lineage().any(|queue| given(queue) >= Some(role))
    }

    pub fn require(&self, role: Role, queue: &QueuePath) -> Result<(), Refusal> {
        let refusal = || self.refuse(format!("needs the role {role} on the queue `{queue}`"), Some(queue));
        self.may(role, queue).then_some(()).ok_or_else(refusal)
    }

    /// `deed` reads as in "to delete users".
    pub fn require_server_admin(&self, deed: &str, queue: Option<&QueuePath>) -> Result<(), Refusal> {
        let refusal = || self.refuse(format!("must be a server admin to {deed}"), queue);
        self.user.is_admin.then_some(()).ok_or_else(refusal)
    }

    pub fn require_somewhere(&self, role: Role) -> Result<(), Refusal> {
        let refusal = || self.refuse(format!("needs the role {role} on some queue"), None);
        (self.user.is_admin || self.roles().any(|(_, given)| given >= role)).then_some(()).ok_or_else(refusal)
    }

    pub(crate) fn refuse(&self, lack: String, queue: Option<&QueuePath>) -> Refusal {
        Refusal::Forbidden { message: format!("`{}` {lack}", self.user.name), queue: queue.cloned() }
    }

    /// The queues whose `access` names the user, in tree order.
    pub fn roles(&self) -> impl Iterator<Item = (&QueuePath, Role)> {
        let all = self.policy.access.iter();
        all.filter_map(|(queue, access)| Some((queue, access.role(|principal| self.is(principal))?)))
    }

    /// The highest queues on which the user was given a role.
    pub fn tops(&self, role: Role) -> Vec<QueuePath> {
        let mut tops: Vec<_> =
            self.roles().filter(|(_, given)| *given >= role).map(|(queue, _)| queue.clone()).collect();
        tops.dedup_by(|queue, top| queue.is_within(top));
        tops
    }

    /// What lists are to be narrowed to. `None` is everything.
    pub fn reach(&self, role: Role) -> Option<Vec<QueuePath>> {
        (!self.user.is_admin).then(|| self.tops(role))
    }

    /// Whether the user still sees all that they did with the `earlier` rights.
    pub fn sees_all_of(&self, earlier: &Self) -> bool {
        let sees = |tops: Vec<_>| tops.iter().all(|top| self.may(Role::Viewer, top));
        self.user.is_admin || earlier.reach(Role::Viewer).is_some_and(sees)
    }

    /// The user's own, or all for a server admin.
    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.policy.tokens.values().filter(|token| self.user.is_admin || token.user == self.user.name)
    }

    /// To cancel, retry or delete it. What a schedule started is any submitter's, as the schedule is.
    pub fn require_control(&self, run: &Run) -> Result<(), Refusal> {
        self.require(
            if run.user == self.user.name || run.origin == Origin::Schedule {
                Role::Submitter
            } else {
                Role::Admin
            },
            &run.queue,
        )
    }

    /// A queue's share is its parent's to give, so its own admins may change only who has access.
    pub fn require_queue_change(&self, before: Option<&Queue>, after: Option<&Queue>) -> Result<(), Refusal> {
        let Some(path) = before.or(after).map(|queue| &queue.name) else { return Ok(()) };
        if let Some((before, after)) = before.zip(after).filter(|_| self.may(Role::Viewer, path)) {
            if before == after {
                return Ok(());
            }
            if *before == (Queue { access: before.access.clone(), ..after.clone() }) {
                return self.require(Role::Admin, path);
            }
        }
        match path.parent() {
            Some(parent) if !self.may(Role::Admin, &parent) => {
                let lack = format!("needs the role admin on `{parent}` to create, change or delete `{path}`");
                return Err(self.refuse(lack, Some(path)));
            }
            Some(_) => {}
            None => self.require_server_admin("create, change or delete a top-level queue", Some(path))?,
        }
        let boundary = |queue: Option<&Queue>| {
            (queue.is_some_and(|queue| queue.tenant), queue.and_then(|queue| queue.run_as.clone()))
        };
        if boundary(before) != boundary(after) {
            self.require_server_admin("set or remove `run_as` and `tenant`", Some(path))?;
        }
        Ok(())
    }
}

impl Catalog {
    /// All that the user may know of, for searches and for the hints of refusals.
    pub(crate) fn seen_by(&self, rights: &Rights) -> Self {
        let mut seen = Self::default();
        let queues = self.queues.iter().filter(|(path, _)| rights.may(Role::Viewer, path));
        seen.queues.extend(queues.map(|(path, queue)| (path.clone(), queue.clone())));
        let definitions = self.definitions.iter().filter(|(path, _)| rights.may(Role::Viewer, &path.queue));
        seen.definitions.extend(definitions.map(|(path, definition)| (path.clone(), definition.clone())));
        seen
    }

    /// As `queue`, as if there were only what the user may see.
    pub fn queue_for(&self, rights: &Rights, path: &QueuePath) -> Result<&Queue, Refusal> {
        if !self.queues.contains_key(path) || !rights.may(Role::Viewer, path) {
            self.seen_by(rights).queue(path)?;
        }
        self.queue(path)
    }

    /// As `find`, as if there were only what the user may see.
    pub fn find_for(&self, rights: &Rights, name: &str) -> Result<Arc<Definition>, Refusal> {
        let path = name.parse().ok().filter(|path: &FullPath| rights.may(Role::Viewer, &path.queue));
        match path.and_then(|path| self.definitions.get(&path)) {
            Some(definition) => Ok(definition.clone()),
            None if rights.user.is_admin => self.find(name).cloned(),
            None => self.seen_by(rights).find(name).cloned(),
        }
    }
}

impl Core {
    /// The queue of a run that has not ended.
    pub fn queue_of(&self, run: RunId) -> Option<&QueuePath> {
        self.runs.get(&run).map(|run| &run.record.queue)
    }
}
