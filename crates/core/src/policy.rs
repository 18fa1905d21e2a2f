//! Users, tokens, secrets and who has access to which queue.
//!
//! The policy is copied on write, so that the server can hand each committed one to its routes.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_model::{AuditEntry, Secret, Tenancy, Token, User};
use neap_spec::{Access, Digest, FullPath, Invalid, Name, Principal, Queue, QueuePath, Role, Time, suggest};

use crate::{Catalog, Core, Refusal, Rights};

#[derive(Clone, Default)]
pub struct Policy {
    pub users: BTreeMap<Name, Arc<User>>,
    pub tokens: BTreeMap<Digest, Token>,
    pub secrets: BTreeMap<FullPath, Arc<Secret>>,
    /// Of the queues that give any role.
    pub(crate) access: BTreeMap<QueuePath, Access>,
}

/// What a request has shown.
#[derive(Clone, Debug)]
pub enum Credential {
    /// The home's own token.
    Owner,
    /// The hash of any other.
    Token(Digest),
}

impl Policy {
    pub(crate) fn restore(tenancy: Tenancy, catalog: &Catalog) -> Arc<Self> {
        let queues = catalog.queues.values().filter(|queue| !queue.access.is_empty());
        Arc::new(Self {
            users: tenancy.users.into_iter().map(|user| (user.name.clone(), user.into())).collect(),
            tokens: tenancy.tokens.into_iter().map(|token| (token.hash.clone(), token)).collect(),
            secrets: tenancy.secrets.into_iter().map(|secret| (secret.path.clone(), secret.into())).collect(),
            access: queues.map(|queue| (queue.name.clone(), queue.access.clone())).collect(),
        })
    }

    pub fn rights(self: &Arc<Self>, credential: &Credential, now: Time) -> Result<Rights, Refusal> {
        let (user, expires_at) = match credential {
            Credential::Owner => return self.rights_of(&Name::owner()),
            Credential::Token(hash) => {
                let known =
                    self.tokens.get(hash).and_then(|token| Some((token, self.users.get(&token.user)?)));
                let (token, user) =
                    known.ok_or_else(|| Refusal::Unauthenticated("the token is not valid here".into()))?;
                if token.expires_at <= now {
                    let at = token.expires_at.timestamp();
                    let message = format!("the token expired at {at:.0}; ask a server admin for a new one");
                    return Err(Refusal::Unauthenticated(message));
                }
                (user.clone(), Some(token.expires_at))
            }
        };
        Ok(Rights { user, expires_at, policy: self.clone() })
    }

    /// For what is done in a user's name, with no token.
    pub(crate) fn rights_of(self: &Arc<Self>, name: &Name) -> Result<Rights, Refusal> {
        let owner = (*name == Name::owner())
            .then(|| Arc::new(User { name: Name::owner(), groups: Default::default(), is_admin: true }));
        let gone =
            || Refusal::NotFound(format!("`{name}`, who applied it, is no longer a user; apply it again"));
        Ok(Rights {
            user: owner.or_else(|| self.users.get(name).cloned()).ok_or_else(gone)?,
            expires_at: None,
            policy: self.clone(),
        })
    }

    pub fn user(&self, name: &Name) -> Result<&Arc<User>, Refusal> {
        self.users.get(name).ok_or_else(|| {
            let hint = suggest(name.as_str(), self.users.keys().map(Name::as_str));
            Refusal::NotFound(format!("there is no user `{name}`; {hint}"))
        })
    }
}

impl Core {
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// It is committed with whatever else has changed.
    pub fn audit(&mut self, entry: AuditEntry) {
        self.outside.effects.changes.tenancy.audit.push(entry);
    }

    pub fn set_user(&mut self, user: User) -> Result<(), Refusal> {
        let rule = match user.name.as_str().parse() {
            _ if user.name == Name::owner() => "it is the name of whoever has the home's own token",
            Ok(Principal::User(_)) => {
                self.outside.effects.changes.tenancy.users.insert(user.name.clone(), Some(user.clone()));
                Arc::make_mut(&mut self.policy).users.insert(user.name.clone(), user.into());
                return Ok(());
            }
            _ => "in `access`, `*` and names with `:` mean something else",
        };
        let invalid = Invalid::new(format!("a user cannot be named `{}`", user.name)).hint(rule);
        Err(Refusal::Invalid(vec![invalid.at(["name"])]))
    }

    /// Their tokens go too. Their runs go on.
    pub fn delete_user(&mut self, name: &Name) -> Result<(), Refusal> {
        self.policy.user(name)?;
        let (policy, changes) = (Arc::make_mut(&mut self.policy), &mut self.outside.effects.changes.tenancy);
        policy.users.remove(name);
        changes.users.insert(name.clone(), None);
        let tokens = policy.tokens.extract_if(.., |_, token| token.user == *name);
        changes.tokens.extend(tokens.map(|(hash, _)| (hash, None)));
        Ok(())
    }

    pub fn add_token(&mut self, token: Token) -> Result<(), Refusal> {
        self.policy.user(&token.user)?;
        self.outside.effects.changes.tenancy.tokens.insert(token.hash.clone(), Some(token.clone()));
        Arc::make_mut(&mut self.policy).tokens.insert(token.hash.clone(), token);
        Ok(())
    }

    pub fn revoke_token(&mut self, rights: &Rights, id: &str) -> Result<Token, Refusal> {
        let token = rights.tokens().find(|token| token.id() == id).cloned();
        let token =
            token.ok_or_else(|| Refusal::NotFound("there is no such token; see `neap token list`".into()))?;
        self.outside.effects.changes.tenancy.tokens.insert(token.hash.clone(), None);
        Arc::make_mut(&mut self.policy).tokens.remove(&token.hash);
        Ok(token)
    }

    pub fn set_secret(&mut self, rights: &Rights, secret: Secret) -> Result<(), Refusal> {
        let FullPath { queue, name } = &secret.path;
        rights.require(Role::Admin, queue)?;
        self.catalog.queue_for(rights, queue)?;
        let tenant = self.catalog.tenant(queue);
        if tenant != *queue {
            let invalid = Invalid::new(format!("secrets belong to tenants, and `{queue}` is not one"));
            return Err(Refusal::Invalid(vec![
                invalid.hint(format!("name it `{tenant}/{name}`")).at(["name"]),
            ]));
        }
        self.outside.effects.changes.tenancy.secrets.insert(secret.path.clone(), Some(secret.clone()));
        Arc::make_mut(&mut self.policy).secrets.insert(secret.path.clone(), secret.into());
        Ok(())
    }

    pub fn delete_secret(&mut self, rights: &Rights, path: &FullPath) -> Result<(), Refusal> {
        rights.require(Role::Admin, &path.queue)?;
        if Arc::make_mut(&mut self.policy).secrets.remove(path).is_none() {
            return Err(Refusal::NotFound(format!("there is no secret `{path}`; see `neap secret list`")));
        }
        self.outside.effects.changes.tenancy.secrets.insert(path.clone(), None);
        Ok(())
    }

    /// Those that the user could give to a task.
    pub fn secrets_for<'a>(&'a self, rights: &'a Rights) -> impl Iterator<Item = &'a Arc<Secret>> {
        let tenants: Vec<_> =
            rights.tops(Role::Submitter).iter().map(|top| self.catalog.tenant(top)).collect();
        self.policy.secrets.values().filter(move |secret| {
            rights.may(Role::Submitter, &secret.path.queue) || tenants.contains(&secret.path.queue)
        })
    }

    /// Must follow every change to a queue.
    pub(crate) fn note_access(&mut self, queue: &Queue) {
        let access = Some(&queue.access).filter(|access| !access.is_empty());
        if self.policy.access.get(&queue.name) != access {
            let all = &mut Arc::make_mut(&mut self.policy).access;
            all.remove(&queue.name);
            all.extend(access.map(|access| (queue.name.clone(), access.clone())));
        }
    }

    /// Must follow the deletion of a queue, so that a later one of that name inherits no role and no secret.
    pub(crate) fn forget_access(&mut self, queue: &QueuePath) {
        let policy = Arc::make_mut(&mut self.policy);
        policy.access.remove(queue);
        let secrets = policy.secrets.extract_if(.., |path, _| path.queue == *queue);
        self.outside.effects.changes.tenancy.secrets.extend(secrets.map(|(path, _)| (path, None)));
    }
}
