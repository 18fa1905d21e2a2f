//! The other workflows that a manifest names: those that its steps run, and those that they wait for.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexMap;
use neap_model::{Called, Definition};
use neap_spec::{FullPath, Invalid, Manifest, Name, Problem, Role, Service, Task, limits, linked};

use crate::catalog::QueueDraft;
use crate::{Core, Refusal, Rights, Submission, Target, containers};

pub(crate) type Lookup<'a> = &'a dyn Fn(&FullPath) -> Option<Arc<Definition>>;

/// Makes each name a full path, so that it means the same in whatever queue the manifest is run.
pub(crate) fn resolve(manifest: &mut Manifest) {
    let queue = manifest.path().map(|path| path.queue).unwrap_or_default();
    for task in manifest.tasks_mut() {
        let awaited = task.wait.iter_mut().filter_map(|wait| wait.workflow.as_mut());
        for name in task.workflow.iter_mut().map(|call| &mut call.name).chain(awaited) {
            linked(name, &queue).inspect(|path| *name = path.to_string());
        }
    }
}

/// All that it runs, however indirectly. Those that it waits for must be there too, if `checks_waits`.
pub(crate) fn gather(manifest: &Manifest, lookup: Lookup, checks_waits: bool) -> Result<Called, Problem> {
    let mut search =
        Search { lookup, checks_waits, found: Called::new(), callers: Vec::from_iter(manifest.path()) };
    search.visit(manifest).map(|()| search.found)
}

/// Those in its `after` must be services of its tenant, and none may need it in turn.
pub(crate) fn check_needs(service: &Service, lookup: Lookup, queues: &QueueDraft) -> Option<Problem> {
    let (mut open, mut seen) = (Vec::from_iter(service.needs()), BTreeSet::new());
    let refuse = |message: String, hint: &str| Some(Invalid::new(message).hint(hint).at(["after"]));
    while let Some(path) = open.pop() {
        let other = lookup(&path).filter(|_| queues.tenant(&path.queue) == queues.tenant(&service.queue));
        match other.as_ref().and_then(|other| other.manifest.as_service()) {
            _ if path == service.path() => {
                return refuse(
                    format!("`{path}` would wait for itself, by way of its `after`"),
                    "remove one of the links",
                );
            }
            Some(other) => open.extend(seen.insert(path).then(|| other.needs()).into_iter().flatten()),
            None if service.needs().any(|own| own == path) => {
                return refuse(
                    format!("its tenant has no service `{path}`"),
                    "apply it first, or with this one; for one in another queue, give its full path",
                );
            }
            None => {}
        }
    }
    None
}

struct Search<'a> {
    lookup: Lookup<'a>,
    checks_waits: bool,
    found: Called,
    callers: Vec<FullPath>,
}

impl Search<'_> {
    fn find(&self, path: &FullPath) -> Result<Arc<Definition>, Invalid> {
        let missing = || Invalid::new(format!("there is no job or workflow `{path}`"));
        (self.lookup)(path).filter(|found| found.manifest.as_service().is_none()).ok_or_else(|| {
            missing().hint("apply it first, or with this one; for one in another queue, give its full path")
        })
    }

    fn visit(&mut self, manifest: &Manifest) -> Result<(), Problem> {
        let queue = manifest.path().map(|path| path.queue).unwrap_or_default();
        for (field, task) in manifest.tasks() {
            if let Some(path) =
                task.awaited().and_then(|name| linked(name, &queue)).filter(|_| self.checks_waits)
            {
                if manifest.path().as_ref() == Some(&path)
                    && task.wait.as_ref().is_some_and(|wait| wait.to.is_none())
                {
                    let hint = "for its previous run, give `from` and `to` as \"{{ interval_start }}\"";
                    return Err(Invalid::new("this run would wait for itself")
                        .hint(hint)
                        .at(["wait"])
                        .under(&field));
                }
                let unscheduled = || {
                    Invalid::new(format!("`{path}` has no schedule, and so no due times"))
                        .hint("give it one, or run it as a step with `workflow`")
                };
                let found = self
                    .find(&path)
                    .and_then(|other| other.manifest.schedule().map(drop).ok_or_else(unscheduled));
                found.map_err(|invalid| invalid.at(["wait", "workflow"]).under(&field))?;
            }
            if let Some((call, path)) =
                task.workflow.as_ref().and_then(|call| Some((call, linked(&call.name, &queue)?)))
            {
                self.follow(path.clone(), &call.params)
                    .map_err(|invalid| invalid.at(["workflow"]).under(&field))?;
                if let Some(lock) = self.shared_lock(task, path) {
                    let invalid = Invalid::new(format!(
                        "this step would hold the lock `{lock}` while its own run waits for it"
                    ));
                    return Err(invalid.hint("take it in only one of them").at(["locks"]).under(&field));
                }
            }
        }
        Ok(())
    }

    /// One of a step's that is also taken in what it runs, however indirectly.
    fn shared_lock<'t>(&self, step: &'t Task, called: FullPath) -> Option<&'t Name> {
        let (mut open, mut seen) =
            (Vec::from_iter((!step.locks.is_empty()).then_some(called)), BTreeSet::new());
        while let Some(path) = open.pop() {
            for (_, task) in self
                .found
                .get(&path)
                .filter(|_| seen.insert(path.clone()))
                .iter()
                .flat_map(|one| one.manifest.tasks())
            {
                if let Some(lock) = step.locks.keys().find(|lock| task.locks.contains_key(*lock)) {
                    return Some(lock);
                }
                open.extend(task.workflow.as_ref().and_then(|call| linked(&call.name, &path.queue)));
            }
        }
        None
    }

    fn follow(&mut self, path: FullPath, params: &IndexMap<String, String>) -> Result<(), Invalid> {
        if self.callers.contains(&path) || self.callers.len() > limits::CALL_DEPTH {
            let chain: Vec<_> = self.callers.iter().chain([&path]).map(FullPath::to_string).collect();
            let hint = format!("none may run itself, and they nest at most {} deep", limits::CALL_DEPTH);
            return Err(
                Invalid::new(format!("these workflows run one another: {}", chain.join(" → "))).hint(hint)
            );
        }
        let (called, within) = (self.find(&path)?, |problem: Problem| Invalid {
            message: format!("in `{path}`, {}", problem.message),
            hint: problem.hint,
        });
        let unbound = called.manifest.to_workflow().and_then(|workflow| workflow.bind(params).err()?.pop());
        if let Some(problem) = unbound {
            return Err(within(problem).hint("give each that has no default under `params`, and no others"));
        }
        if self.found.insert(path.clone(), called.clone()).is_none() {
            self.callers.push(path.clone());
            self.visit(&called.manifest).map_err(within)?;
            self.callers.pop();
        }
        Ok(())
    }
}

impl Core {
    /// What the user may not see is not there.
    pub(crate) fn seen_definition(&self, rights: &Rights, path: &FullPath) -> Option<Arc<Definition>> {
        self.catalog.definitions.get(path).filter(|_| rights.may(Role::Viewer, &path.queue)).cloned()
    }

    /// Refuses to delete what a definition that stays still names. One that the user cannot change does not stand in the way.
    pub fn require_unnamed(
        &self,
        rights: &Rights,
        leaving: &[Arc<Definition>],
        replaced: &BTreeSet<FullPath>,
    ) -> Result<(), Refusal> {
        let leaving: BTreeSet<_> = leaving.iter().map(|one| one.path()).collect();
        let staying = self
            .catalog
            .definitions
            .iter()
            .take_while(|_| !leaving.is_empty())
            .filter(|(path, _)| !leaving.contains(*path) && !replaced.contains(*path));
        for (path, definition) in staying {
            let tasks = definition.manifest.tasks();
            let needs = definition.manifest.as_service().into_iter().flat_map(Service::needs);
            let mut named =
                tasks.iter().filter_map(|(_, task)| linked(task.linked()?, &path.queue)).chain(needs);
            if let Some(gone) =
                named.find(|other| leaving.contains(other) && rights.may(Role::Submitter, &path.queue))
            {
                return Err(Refusal::Conflict(format!(
                    "`{path}` needs `{gone}`; change or delete that first"
                )));
            }
        }
        Ok(())
    }

    /// What a run runs has the run's rights, so it must be of the same tenant, and for the server's rights, the owner's.
    pub(crate) fn authorize_links(&self, rights: &Rights, submission: &Submission) -> Result<(), Refusal> {
        let manifest = match &submission.target {
            Target::Given(manifest, _) => manifest,
            Target::Applied(name) => &self.catalog.find(name)?.manifest,
            Target::Called(..) => return Ok(()),
        };
        let called = gather(manifest, &|path| self.seen_definition(rights, path), true)
            .map_err(|problem| Refusal::Invalid(vec![problem]))?;
        let identity = &submission.identity;
        for (path, definition) in &called {
            let lack = match () {
                _ if self.catalog.tenant(&path.queue) != identity.tenant => {
                    format!("cannot run `{path}` as a step in another tenant")
                }
                _ if identity.is_owners && definition.applied_by != Name::owner() => {
                    format!(
                        "cannot run `{path}`, which `{}` applied, with the server's rights; apply it yourself",
                        definition.applied_by
                    )
                }
                _ if let Some(account) = &identity.account
                    && let Some(problem) =
                        containers::tenants_problems(&definition.manifest, account).pop() =>
                {
                    format!("cannot run `{path}`: {problem}")
                }
                _ => {
                    self.require_secrets(&definition.manifest, &identity.tenant)?;
                    continue;
                }
            };
            return Err(rights.refuse(lack, Some(&path.queue)));
        }
        self.require_receivers(manifest, &identity.tenant).map_err(|problem| Refusal::Invalid(vec![problem]))
    }
}
