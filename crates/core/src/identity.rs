//! Which tenant a queue is in, and so which secrets and which Unix account its tasks get.

use neap_model::Account;
use neap_spec::{EnvValue, FullPath, Invalid, Manifest, Name, QueuePath, RunAs, limits, suggest};

use crate::catalog::QueueDraft;
use crate::{Catalog, Core, Refusal};

const ROOT: u32 = 0;
/// No account has these ids, and systemd leaves them unused.
const CONTAINERS_IDS: std::ops::Range<u32> = 0x7000_0000..0x7ffe_0000;

/// What the machine says of its accounts.
pub trait Accounts {
    fn server_is_root(&self) -> bool;
    fn find(&self, account: &RunAs) -> Option<Account>;
}

impl Catalog {
    pub fn tenant(&self, queue: &QueuePath) -> QueuePath {
        QueueDraft::new(self, []).tenant(queue)
    }
}

impl QueueDraft<'_> {
    /// The nearest queue that is marked as one, or else the top-level one.
    pub fn tenant(&self, queue: &QueuePath) -> QueuePath {
        let is_tenant =
            |path: &QueuePath| path.parent().is_none() || self.get(path).is_some_and(|queue| queue.tenant);
        queue.lineage().find(is_tenant).unwrap_or_default()
    }

    /// The account that a user's manifest runs as, if it can do so.
    pub fn account_for(
        &self,
        manifest: &Manifest,
        queue: &QueuePath,
        has_only_containers: bool,
        accounts: &dyn Accounts,
    ) -> Result<Account, Refusal> {
        let account = self.account(queue, has_only_containers, accounts)?;
        if !account.has_name() && manifest.tasks().iter().any(|(_, task)| task.spark.is_some()) {
            return Err(Refusal::Conflict(format!(
                "Spark needs an account with a name, and the `run_as` of `{queue}` gives only ids"
            )));
        }
        let problems = crate::containers::tenants_problems(manifest, &account);
        if problems.is_empty() { Ok(account) } else { Err(Refusal::Invalid(problems)) }
    }

    /// The account that users' tasks run as, if it is a boundary.
    fn account(
        &self,
        queue: &QueuePath,
        has_only_containers: bool,
        accounts: &dyn Accounts,
    ) -> Result<Account, Refusal> {
        let refuse = |reason: String| {
            let message = format!("only the owner's own work can run in `{queue}`: {reason}");
            Err(Refusal::Forbidden { message, queue: Some(queue.clone()) })
        };
        let tenant = self.tenant(queue);
        let mut lineage = queue.lineage().take_while(|path| path.is_within(&tenant));
        let for_containers = has_only_containers.then(|| ids_for_containers(&tenant));
        let Some(run_as) =
            lineage.find_map(|path| self.get(&path)?.run_as.as_ref()).or(for_containers.as_ref())
        else {
            return refuse(format!(
                "it has no Unix account; give every task an `image`, or have a server admin set `run_as` on `{tenant}`"
            ));
        };
        if !accounts.server_is_root() {
            return refuse(format!("the server must run as root to start tasks as `{run_as}`"));
        }
        let Some(account) = accounts.find(run_as) else {
            return refuse(format!("its `run_as` is `{run_as}`, and this machine has no such account"));
        };
        if account.uid == ROOT || account.gid == ROOT || account.groups.contains(&ROOT) {
            return refuse(format!("its `run_as`, `{run_as}`, is root or in root's group"));
        }
        let is_shared = self.all().any(|other| {
            let uid = other.run_as.as_ref().and_then(|run_as| Some(accounts.find(run_as)?.uid));
            uid == Some(account.uid) && self.tenant(&other.name) != tenant
        });
        if is_shared {
            return refuse(format!(
                "another tenant also runs as `{run_as}`; each needs an account of its own"
            ));
        }
        Ok(account)
    }
}

/// For a tenant that has no account. Two may get the same, which is harmless: a container sees only its own files.
fn ids_for_containers(tenant: &QueuePath) -> RunAs {
    // FNV-1a, which no release of a library can change under the tenant's volumes.
    let hash = tenant
        .as_str()
        .bytes()
        .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    let id = CONTAINERS_IDS.start + hash % (CONTAINERS_IDS.end - CONTAINERS_IDS.start);
    RunAs::Ids { uid: id, gid: id }
}

impl Core {
    pub(crate) fn require_secrets(&self, manifest: &Manifest, tenant: &QueuePath) -> Result<(), Refusal> {
        let shared = if let Manifest::Workflow(workflow) = manifest { Some(&workflow.env) } else { None };
        let in_every_task = shared.map_or(0, |env| env.values().filter_map(EnvValue::secret).count());
        let tasks = manifest.tasks().into_iter().map(|(field, task)| (field, &task.env, in_every_task));
        let mut problems = Vec::new();
        for (step, env, others) in shared.map(|env| (Vec::new(), env, 0)).into_iter().chain(tasks) {
            let used = env.iter().filter_map(|(variable, value)| Some((variable, value.secret()?)));
            if others + used.clone().count() > limits::SECRETS_IN_TASK {
                let invalid = Invalid::new(format!("a task may have {} secrets", limits::SECRETS_IN_TASK));
                problems.push(invalid.hint("keep several values in one").at(["env"]).under(&step));
                break;
            }
            let missing = used.filter_map(|(variable, name)| {
                Some(self.missing_secret(tenant, name)?.at(["env", variable]).under(&step))
            });
            problems.extend(missing.take(limits::PROBLEMS - problems.len()));
            if problems.len() == limits::PROBLEMS {
                break;
            }
        }
        let pull_secrets = manifest.tasks().into_iter().filter_map(|(step, task)| {
            Some(
                self.missing_secret(tenant, task.pod.as_ref()?.pull_secret.as_ref()?)?
                    .at(["pod", "pull_secret"])
                    .under(&step),
            )
        });
        problems.extend(pull_secrets.take(1));
        if problems.is_empty() { Ok(()) } else { Err(Refusal::Invalid(problems)) }
    }

    fn missing_secret(&self, tenant: &QueuePath, name: &Name) -> Option<Invalid> {
        let path = FullPath { queue: tenant.clone(), name: name.clone() };
        (!self.policy.secrets.contains_key(&path)).then(|| {
            let known = self.policy.secrets.keys().filter(|other| other.queue == *tenant);
            let hint = suggest(name.as_str(), known.map(|other| other.name.as_str()));
            Invalid::new(format!("the tenant `{tenant}` has no secret `{name}`"))
                .hint(format!("set it with `neap secret set {path}`; of those it has, {hint}"))
        })
    }
}
