//! Applied jobs, workflows and services: their versions, and the sets that they are pruned from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_model::{Definition, Set};
use neap_spec::{FullPath, Manifest, Name, Problem, Role, Time, Uploads, limits};

use crate::catalog::QueueDraft;
use crate::{Applied, Core, Refusal, Rights, links};

impl Core {
    pub(crate) fn define(
        &mut self,
        (manifest, uploads): (Manifest, Uploads),
        user: &Name,
        dry_run: bool,
        now: Time,
    ) -> Option<Applied> {
        let path = manifest.path()?;
        let stored = self.catalog.definitions.get(&path).cloned();
        let change = Applied::of(stored.as_deref(), manifest.clone(), &uploads);
        // A schedule runs as whoever applied it. Applying it again takes over one whose user has gone, and the owner, any.
        let is_taken_over = stored.as_ref().is_some_and(|stored| {
            *user == Name::owner() && stored.applied_by != *user
                || !self
                    .policy
                    .rights_of(&stored.applied_by)
                    .is_ok_and(|rights| rights.may(Role::Submitter, &path.queue))
        });
        if !dry_run
            && (change.is_change()
                || is_taken_over
                || stored.as_ref().is_some_and(|stored| stored.uploads != uploads))
        {
            let (version, set) = stored.map_or((1, None), |stored| (stored.version + 1, stored.set.clone()));
            let definition = Arc::new(Definition {
                manifest,
                uploads,
                version,
                applied_at: now,
                applied_by: user.clone(),
                set,
            });
            self.outside.effects.changes.versions.push(definition.clone());
            self.store_definition(&path, Some(definition));
            if change.before.as_ref().and_then(Manifest::schedule) != change.after.schedule() {
                self.restart_schedule(&path, now);
            }
        }
        Some(change)
    }

    fn store_definition(&mut self, path: &FullPath, definition: Option<Arc<Definition>>) {
        let before = self.catalog.definitions.remove(path);
        self.catalog.definitions.extend(definition.clone().map(|definition| (path.clone(), definition)));
        self.outside.effects.changes.definitions.insert(path.clone(), definition);
        self.note_service(path, before.as_ref().and_then(|before| before.manifest.as_service()));
    }

    /// Its runs go on, with the plans that they have.
    pub fn delete_definition(&mut self, path: &FullPath, now: Time) {
        self.store_definition(path, None);
        self.restart_schedule(path, now);
    }

    /// Notes that these were applied together.
    pub fn join_set(&mut self, paths: &BTreeSet<FullPath>, set: &Set) {
        for path in paths {
            if let Some(stored) =
                self.catalog.definitions.get(path).filter(|stored| stored.set.as_ref() != Some(set))
            {
                self.store_definition(
                    path,
                    Some(Definition { set: Some(set.clone()), ..(**stored).clone() }.into()),
                );
            }
        }
    }

    /// Those of the set that are not `kept`, and that the user may delete.
    pub fn strays(&self, rights: &Rights, set: &Set, kept: &BTreeSet<FullPath>) -> Vec<Arc<Definition>> {
        let all = self
            .catalog
            .definitions
            .iter()
            .filter(|(path, one)| one.set.as_ref() == Some(set) && !kept.contains(*path));
        all.filter(|(path, _)| rights.may(Role::Submitter, &path.queue)).map(|(_, one)| one.clone()).collect()
    }

    /// As a new version. Another's work gains no rights by the owner bringing it back.
    pub fn roll_back(
        &mut self,
        rights: &Rights,
        old: Definition,
        dry_run: bool,
        now: Time,
    ) -> Result<Vec<Applied>, Refusal> {
        let author = if rights.is_owner() { &old.applied_by } else { &rights.user.name };
        let (path, documents) = (old.path(), vec![(old.manifest, old.uploads)]);
        self.check_references(rights, &documents, &[])?;
        // A service stays at the size that it was scaled to.
        let scaled =
            self.outside.services.all.get_mut(&path).and_then(|service| service.record.scaled.take());
        let applied = self.apply(documents, author, dry_run, now);
        self.outside.change_service(&path, |record| record.scaled = scaled);
        applied
    }

    /// Finds now what would otherwise fail in the night: missing workflows, and the secrets of schedules and receivers.
    /// `pruned` are about to be deleted.
    pub fn check_references(
        &self,
        rights: &Rights,
        documents: &[(Manifest, Uploads)],
        pruned: &[Arc<Definition>],
    ) -> Result<(), Refusal> {
        let sent = |(manifest, _): &(Manifest, Uploads)| {
            let (uploads, version, applied_at, set) = Default::default();
            Arc::new(Definition {
                manifest: manifest.clone(),
                uploads,
                version,
                applied_at,
                applied_by: rights.user.name.clone(),
                set,
            })
        };
        let by_path: BTreeMap<_, _> =
            documents.iter().filter_map(|document| Some((document.0.path()?, document))).collect();
        let pruned: BTreeSet<_> = pruned.iter().map(|one| one.path()).collect();
        let lookup = |path: &FullPath| {
            by_path
                .get(path)
                .map(|one| sent(one))
                .or_else(|| self.seen_definition(rights, path).filter(|_| !pruned.contains(path)))
        };
        let draft =
            QueueDraft::new(&self.catalog, documents.iter().filter_map(|(manifest, _)| manifest.as_queue()));
        let problems_of = |manifest: &Manifest| -> Vec<Problem> {
            let Some(path) = manifest.path() else { return Vec::new() };
            let tenant = draft.tenant(&path.queue);
            // A tenant that is being made can have no secrets yet.
            let is_new = !self.catalog.queues.contains_key(&tenant);
            let is_unattended = manifest.schedule().is_some() || manifest.as_service().is_some();
            let of_secrets = match (is_unattended && !is_new).then(|| self.require_secrets(manifest, &tenant))
            {
                Some(Err(Refusal::Invalid(problems))) => problems,
                _ => Vec::new(),
            };
            let of_receivers = self.require_receivers(manifest, &tenant).err().filter(|_| !is_new);
            links::gather(manifest, &lookup, true)
                .err()
                .into_iter()
                .chain(manifest.as_service().and_then(|service| links::check_needs(service, &lookup, &draft)))
                .chain(of_receivers)
                .chain(of_secrets)
                .collect()
        };
        let problems = documents.iter().enumerate().flat_map(|(number, (manifest, _))| {
            problems_of(manifest).into_iter().map(move |problem| problem.in_document(number))
        });
        let problems: Vec<_> = problems.take(limits::PROBLEMS).collect();
        if problems.is_empty() { Ok(()) } else { Err(Refusal::Invalid(problems)) }
    }
}
