//! What a user's submission or `apply` must pass first: its queue is chosen, and the roles are checked.

use neap_model::Identity;
use neap_spec::{
    Access, Caller, Invalid, Limit, Manifest, Name, Principal, Queue, QueuePath, QueueRule, Role, Task,
    Uploads, limits,
};

use crate::catalog::QueueDraft;
use crate::{Accounts, Core, Refusal, Rights, Submission, Target};

fn require_few(rights: &Rights, manifests: usize) -> Result<(), Refusal> {
    if manifests <= limits::MANIFESTS_AT_ONCE || rights.user.is_admin {
        return Ok(());
    }
    let invalid = Invalid::new(format!("{} manifests may be sent at once", limits::MANIFESTS_AT_ONCE));
    Err(Refusal::Invalid(vec![invalid.hint("apply them in parts").at::<&str>([])]))
}

impl Core {
    /// Refuses a submission that the user may not make, and settles its queue and its identity.
    pub fn authorize_run(
        &self,
        rights: &Rights,
        submission: &mut Submission,
        rules: &[QueueRule],
        accounts: &dyn Accounts,
    ) -> Result<(), Refusal> {
        if !rights.is_owner() && submission.caller != Caller::default() {
            return Err(rights.refuse("cannot send `caller`, which is for the owner alone".into(), None));
        }
        require_few(rights, submission.queues.len())?;
        self.authorize_queues(rights, &submission.queues)?;
        submission.user = rights.user.name.clone();
        let (definition, mut personal) = (&mut None, None);
        let (manifest, author) = match &mut submission.target {
            Target::Given(manifest, _) => {
                if submission.queue.is_none() {
                    personal = self.place(rights, manifest, rules);
                }
                (&**manifest, &rights.user.name)
            }
            Target::Called(..) => return Ok(()),
            Target::Applied(name) => {
                let definition = definition.insert(self.catalog.find_for(rights, name)?);
                *name = definition.manifest.full_name();
                (&definition.manifest, &definition.applied_by)
            }
        };
        let Some(written) = manifest.path().map(|path| path.queue) else { return Ok(()) };
        let queue = submission.queue.as_ref().unwrap_or(&written);
        match personal {
            Some(personal) => submission.queues.insert(0, personal),
            None => self.require_queue(rights, queue, &submission.queues)?,
        }

        let draft = QueueDraft::new(&self.catalog, &submission.queues);
        let tenant = draft.tenant(queue);
        let is_owners = *author == Name::owner();
        if !is_owners && *author != rights.user.name && tenant != draft.tenant(&written) {
            let lack = format!("cannot run what `{author}` applied with the secrets of another tenant");
            return Err(rights.refuse(lack, Some(queue)));
        }
        self.require_secrets(manifest, &tenant)?;
        let has_servers_rights = is_owners && rights.is_owner();
        // A pod is a boundary by itself, and the owner's shell is on another machine.
        if self.runs_in_pods() {
            submission.caller = Caller::default();
        }
        let stays_contained = |task: &Task| match () {
            _ if task.is_passive() => task.workflow.is_none(),
            _ if task.wait.as_ref().is_some_and(|wait| wait.run.is_none()) => false,
            _ => task.image.is_some() || submission.overrides.image.is_some(),
        };
        let has_only_containers = manifest.tasks().iter().all(|(_, task)| stays_contained(task));
        let account = (!has_servers_rights && !self.runs_in_pods())
            .then(|| draft.account_for(manifest, queue, has_only_containers, accounts))
            .transpose()?;
        if account.is_some() {
            // The owner's shell is not for another's code to read.
            submission.caller = Caller::default();
        }
        submission.identity = Identity { tenant, account, is_owners: has_servers_rights };
        self.authorize_links(rights, submission)
    }

    /// Refuses documents that the user may not apply, and settles the queues of those that name none.
    pub fn authorize_apply(
        &self,
        rights: &Rights,
        documents: &mut Vec<(Manifest, Uploads)>,
        rules: &[QueueRule],
    ) -> Result<(), Refusal> {
        require_few(rights, documents.len())?;
        let queues: Vec<_> =
            documents.iter().filter_map(|(manifest, _)| manifest.as_queue()).cloned().collect();
        self.authorize_queues(rights, &queues)?;
        let (mut personal, mut checked) = (None, std::collections::BTreeSet::new());
        for (number, (manifest, _)) in documents.iter_mut().enumerate() {
            let made = self.place(rights, manifest, rules);
            match manifest.path() {
                Some(_) if made.is_some() => personal = made,
                Some(path) if checked.insert(path.queue.clone()) => {
                    self.require_queue(rights, &path.queue, &queues).map_err(|refusal| match refusal {
                        Refusal::Invalid(problems) => Refusal::Invalid(
                            problems.into_iter().map(|one| one.in_document(number)).collect(),
                        ),
                        other => other,
                    })?
                }
                Some(_) => {}
                None if manifest.as_queue().is_some() => {}
                None => rights.require_server_admin(&format!("apply a {}", manifest.kind()), None)?,
            }
        }
        let personal = personal.filter(|personal| queues.iter().all(|queue| queue.name != personal.name));
        documents.extend(personal.map(|queue| (Manifest::Queue(queue), Uploads::new())));
        Ok(())
    }

    /// By the roles as they stand, never by those that the queues themselves would give.
    fn authorize_queues(&self, rights: &Rights, queues: &[Queue]) -> Result<(), Refusal> {
        queues.iter().try_for_each(|queue| {
            let before = self.catalog.queues.get(&queue.name);
            rights.require_queue_change(before, Some(queue))?;
            if rights.user.is_admin { Ok(()) } else { self.require_backing(rights, before, queue) }
        })
    }

    /// A queue that states no guarantee has its children's, and any queue may list a pool. So a delegated
    /// admin may hand out only what is stated on a queue above that they cannot change.
    fn require_backing(&self, rights: &Rights, before: Option<&Queue>, after: &Queue) -> Result<(), Refusal> {
        let is_fixed =
            |path: &QueuePath| path.parent().is_none_or(|parent| !rights.may(Role::Admin, &parent));
        let above: Vec<_> = after
            .name
            .lineage()
            .skip(1)
            .filter(is_fixed)
            .filter_map(|path| self.catalog.queues.get(&path))
            .collect();
        let is_unbacked = |field: fn(&Queue) -> &Limit| {
            let (limit, stated) =
                (field(after), |has: &dyn Fn(&Limit) -> bool| above.iter().any(|queue| has(field(queue))));
            let lacks = (limit.cpu.is_some() && !stated(&|limit| limit.cpu.is_some()))
                || (limit.memory.is_some() && !stated(&|limit| limit.memory.is_some()))
                || limit.named.keys().any(|name| !stated(&|limit| limit.named.contains_key(name)));
            lacks && before.is_none_or(|before| field(before) != limit)
        };
        let given = above.iter().map(|queue| &queue.pools).find(|pools| !pools.is_empty());
        let is_new = |pool: &Name| {
            !given.into_iter().chain(before.map(|before| &before.pools)).any(|pools| pools.contains(pool))
        };
        let unbacked = [
            ("guarantee", is_unbacked(|queue| &queue.guarantee)),
            ("reserve", is_unbacked(|queue| &queue.reserve)),
            ("pools", after.pools.iter().any(is_new)),
        ];
        match unbacked.iter().find(|(_, is_unbacked)| *is_unbacked) {
            Some((field, _)) => Err(rights.refuse(
                format!("can give `{}` only `{field}` that the queue handed to them has", after.name),
                Some(&after.name),
            )),
            None => Ok(()),
        }
    }

    /// A missing queue is refused here, since admission's hint would name those of others.
    fn require_queue(&self, rights: &Rights, path: &QueuePath, sent: &[Queue]) -> Result<(), Refusal> {
        if *path == QueuePath::default() && !rights.may(Role::Submitter, path) {
            let lack = "needs the role submitter on `default`; name another queue, such as one that `neap whoami` shows";
            return Err(rights.refuse(lack.into(), Some(path)));
        }
        rights.require(Role::Submitter, path)?;
        let exists =
            || self.catalog.queues.contains_key(path) || sent.iter().any(|queue| queue.name.is_within(path));
        if rights.user.is_admin || exists() {
            return Ok(());
        }
        let seen = self.catalog.seen_by(rights);
        QueueDraft::new(&seen, sent)
            .lineage(path)
            .map(drop)
            .map_err(|problem| Refusal::Invalid(vec![problem]))
    }

    /// Gives a queue to a manifest that names none, or `default`. Returns a personal one that has to be made.
    fn place(&self, rights: &Rights, manifest: &mut Manifest, rules: &[QueueRule]) -> Option<Queue> {
        let queue = match manifest {
            Manifest::Job(job) => &mut job.queue,
            Manifest::Workflow(workflow) => &mut workflow.queue,
            Manifest::Service(service) => &mut service.queue,
            _ => return None,
        };
        if *queue != QueuePath::default() {
            return None;
        }
        let personal;
        (*queue, personal) = self.usual_queue(rights, rules);
        personal
    }

    /// Where the user's work goes if it names no queue, and that queue itself if it has yet to be made.
    pub fn usual_queue(&self, rights: &Rights, rules: &[QueueRule]) -> (QueuePath, Option<Queue>) {
        let Some(rule) = rules.iter().find(|rule| rights.follows(rule)) else {
            let has_default = rights.may(Role::Submitter, &QueuePath::default());
            let only = (!has_default).then(|| rights.tops(Role::Submitter)).filter(|tops| tops.len() == 1);
            return (only.and_then(|mut tops| tops.pop()).unwrap_or_default(), None);
        };
        let personal = rule.is_personal.then(|| format!("{}/{}", rule.queue, rights.user.name).parse().ok());
        let Some(path): Option<QueuePath> = personal.flatten() else { return (rule.queue.clone(), None) };
        let access =
            Access { submitters: vec![Principal::User(rights.user.name.clone())], ..Access::default() };
        let is_new =
            self.catalog.queues.contains_key(&rule.queue) && !self.catalog.queues.contains_key(&path);
        (path.clone(), is_new.then(|| Queue { access, ..Queue::named(path) }))
    }
}
