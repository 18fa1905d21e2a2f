//! Queues and applied definitions: `apply` and `delete`.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_model::Definition;
use neap_spec::{
    Expiry, FullPath, Invalid, Manifest, Name, Pool, Problem, Queue, QueuePath, RelativePath, Time, Uploads,
    limits, suggest,
};

use crate::{Core, Platform, Refusal, admission};

#[derive(Default)]
pub struct Catalog {
    pub queues: BTreeMap<QueuePath, Queue>,
    pub definitions: BTreeMap<FullPath, Arc<Definition>>,
    pub pools: BTreeMap<Name, Pool>,
    pub platform: Platform,
}

/// What `apply` does to one thing.
#[derive(Clone, Debug, PartialEq)]
pub struct Applied {
    pub before: Option<Manifest>,
    pub after: Manifest,
    /// The uploads that are new, changed or gone.
    pub files: Vec<RelativePath>,
}

pub(crate) fn changed_files(before: &Uploads, after: &Uploads) -> Vec<RelativePath> {
    let [old, new] = [before, after]
        .map(|uploads| uploads.values().flatten().map(|file| (&file.path, file)).collect::<BTreeMap<_, _>>());
    let paths = old.keys().chain(new.keys().filter(|path| !old.contains_key(*path)));
    paths.filter(|path| old.get(*path) != new.get(*path)).map(|path| (*path).clone()).collect()
}

impl Applied {
    pub fn of(before: Option<&Definition>, after: Manifest, uploads: &Uploads) -> Self {
        let files = before.map(|before| changed_files(&before.uploads, uploads)).unwrap_or_default();
        Self { before: before.map(|before| before.manifest.clone()), after, files }
    }

    pub fn is_change(&self) -> bool {
        self.before.as_ref() != Some(&self.after) || !self.files.is_empty()
    }
}

/// The queues as they would be with some more applied.
pub(crate) struct QueueDraft<'a> {
    stored: &'a BTreeMap<QueuePath, Queue>,
    pub changed: BTreeMap<QueuePath, Queue>,
}

impl<'a> QueueDraft<'a> {
    pub fn new<'q>(catalog: &'a Catalog, queues: impl IntoIterator<Item = &'q Queue>) -> Self {
        let mut draft = Self { stored: &catalog.queues, changed: BTreeMap::new() };
        for queue in queues {
            for parent in queue.name.lineage().skip(1) {
                if draft.get(&parent).is_none() {
                    draft.changed.insert(parent.clone(), Queue::named(parent));
                }
            }
            draft.changed.insert(queue.name.clone(), queue.clone());
        }
        draft
    }

    pub fn get(&self, path: &QueuePath) -> Option<&Queue> {
        self.changed.get(path).or_else(|| self.stored.get(path))
    }

    pub fn all(&self) -> impl Iterator<Item = &Queue> {
        let kept = self.stored.values().filter(|queue| !self.changed.contains_key(&queue.name));
        kept.chain(self.changed.values())
    }

    /// The queue and each above it.
    pub fn lineage(&self, path: &QueuePath) -> Result<Vec<&Queue>, Problem> {
        path.lineage().map(|path| self.get(&path)).collect::<Option<_>>().ok_or_else(|| {
            let known = self.stored.keys().chain(self.changed.keys()).map(QueuePath::as_str);
            let hint = format!("apply a `kind: Queue` of that name, or {}", suggest(path.as_str(), known));
            Invalid::new(format!("there is no queue `{path}`")).hint(hint).at(["queue"])
        })
    }
}

impl Catalog {
    pub fn queue(&self, path: &QueuePath) -> Result<&Queue, Refusal> {
        self.queues.get(path).ok_or_else(|| {
            let hint = suggest(path.as_str(), self.queues.keys().map(QueuePath::as_str));
            Refusal::NotFound(format!("there is no queue `{path}`; {hint}"))
        })
    }

    /// By full path, or by a name that only one queue has.
    pub fn find(&self, name: &str) -> Result<&Arc<Definition>, Refusal> {
        let path: FullPath =
            name.parse().map_err(|invalid: Invalid| Refusal::NotFound(invalid.to_string()))?;
        if let Some(definition) = self.definitions.get(&path) {
            return Ok(definition);
        }
        let namesakes =
            self.definitions.iter().filter(|(other, _)| !name.contains('/') && other.name == path.name);
        match namesakes.collect::<Vec<_>>().as_slice() {
            [(_, definition)] => Ok(definition),
            [] => {
                let in_full = name.contains('/');
                let spell = |path: &FullPath| if in_full { path.to_string() } else { path.name.to_string() };
                let known: Vec<_> = self.definitions.keys().map(spell).collect();
                let hint = suggest(name, known.iter().map(String::as_str));
                Err(Refusal::NotFound(format!("no job, workflow or service is named `{name}`; {hint}")))
            }
            several => {
                let paths: Vec<_> = several.iter().map(|(path, _)| path.to_string()).collect();
                Err(Refusal::NotFound(format!(
                    "`{name}` is in several queues; say which: {}",
                    paths.join(", ")
                )))
            }
        }
    }
}

/// "In two hours" is counted from when it is applied.
pub(crate) fn fix_expiry(queue: &mut Queue, now: Time) {
    queue.expires = queue.expires.map(|expiry| Expiry::At(expiry.time(now)));
}

impl Core {
    /// Creates or updates all of the documents, or none.
    pub fn apply(
        &mut self,
        mut documents: Vec<(Manifest, Uploads)>,
        user: &Name,
        dry_run: bool,
        now: Time,
    ) -> Result<Vec<Applied>, Refusal> {
        for (manifest, _) in &mut documents {
            if let Manifest::Queue(queue) = manifest {
                fix_expiry(queue, now);
            }
        }
        let draft =
            QueueDraft::new(&self.catalog, documents.iter().filter_map(|(manifest, _)| manifest.as_queue()));
        let mut platform = self.catalog.platform.clone();
        let of_platform: Vec<_> =
            documents.iter().filter_map(|(manifest, uploads)| platform.put(manifest, uploads)).collect();
        let problems = self.problems_applying(&documents, &draft, &platform, now);
        if !problems.is_empty() {
            return Err(Refusal::Invalid(problems));
        }

        let mut identities = self.admit_services(&documents, user, &draft)?;
        let queues = draft.changed;
        let mut applied: Vec<_> =
            queues.values().map(|queue| self.queue_change(queue)).chain(of_platform).collect();
        for (manifest, uploads) in documents {
            if let Manifest::Pool(pool) = &manifest {
                let before = self.catalog.pools.get(&pool.name).cloned().map(Manifest::Pool);
                if !dry_run && before.as_ref() != Some(&manifest) {
                    self.store_pool(pool.clone());
                }
                applied.push(Applied { before, after: manifest.clone(), files: Vec::new() });
            }
            let Some(path) = manifest.path() else { continue };
            let before = self.catalog.definitions.get(&path).cloned();
            let scaled = self.outside.services.all.get(&path).and_then(|service| service.record.scaled);
            let mut change = self.define((manifest, uploads), user, dry_run, now);
            if let Some((Manifest::Service(before), scaled)) =
                change.as_mut().and_then(|change| change.before.as_mut()).zip(scaled)
            {
                before.instances = scaled;
            }
            applied.extend(change);
            if let Some(identity) = identities.remove(&path).filter(|_| !dry_run) {
                self.deploy(&path, before, identity);
            }
        }
        if !dry_run {
            self.store_queues(queues);
            self.store_platform(platform);
        }
        Ok(applied)
    }

    fn problems_applying(
        &self,
        documents: &[(Manifest, Uploads)],
        draft: &QueueDraft,
        platform: &Platform,
        now: Time,
    ) -> Vec<Problem> {
        let new_pools = documents.iter().filter_map(|(manifest, _)| {
            if let Manifest::Pool(pool) = manifest { Some(&pool.name) } else { None }
        });
        let new_pools: Vec<_> = new_pools.collect();
        let refused = documents.iter().enumerate().flat_map(|(number, (manifest, uploads))| {
            let problems = match manifest {
                Manifest::Queue(queue) => self.queue_problems(queue, &new_pools, now),
                Manifest::Pool(_) => Vec::new(),
                Manifest::Job(_) | Manifest::Workflow(_) | Manifest::Service(_) => {
                    let (caller, room) = (Default::default(), &self.cluster.room);
                    admission::check(&mut manifest.clone(), uploads, &caller, (draft, platform), room)
                        .err()
                        .unwrap_or_default()
                }
                Manifest::Runtime(_) => admission::missing_uploads(manifest, uploads).collect(),
                Manifest::Cluster(cluster) => platform.cluster_problem(cluster).into_iter().collect(),
            };
            problems.into_iter().map(move |problem| problem.in_document(number))
        });
        refused
            .chain(Manifest::duplicates(documents.iter().map(|(manifest, _)| manifest)))
            .take(limits::PROBLEMS)
            .collect()
    }

    pub(crate) fn queue_problems(&self, queue: &Queue, new_pools: &[&Name], now: Time) -> Vec<Problem> {
        let known = || self.catalog.pools.keys().chain(new_pools.iter().copied());
        let unknown = queue
            .pools
            .iter()
            .enumerate()
            .filter(|(_, pool)| !known().any(|other| other == *pool))
            .map(|(at, pool)| {
                let hint = format!(
                    "apply a `kind: Pool` of that name first, or {}",
                    suggest(pool.as_str(), known().map(Name::as_str))
                );
                Invalid::new(format!("there is no pool `{pool}`")).hint(hint).at(["pools", &at.to_string()])
            });
        let is_past = queue.expires.is_some_and(|expiry| expiry.time(now) <= now);
        let past = is_past.then(|| {
            Invalid::new("this time has passed").hint("give a later one, or a duration").at(["expires"])
        });
        unknown.take(limits::PROBLEMS).chain(past).collect()
    }

    pub fn queue_change(&self, queue: &Queue) -> Applied {
        let before = self.catalog.queues.get(&queue.name).cloned().map(Manifest::Queue);
        Applied { before, after: Manifest::Queue(queue.clone()), files: Vec::new() }
    }

    pub(crate) fn store_queues(&mut self, queues: BTreeMap<QueuePath, Queue>) {
        for (path, queue) in queues {
            if self.catalog.queues.insert(path.clone(), queue.clone()).as_ref() != Some(&queue) {
                self.note_access(&queue);
                self.outside.effects.changes.queues.insert(path, Some(queue.clone()));
                self.outside.scheduler.set_queue(queue);
                self.review_catalog_soon();
            }
        }
    }

    pub fn delete_queue(&mut self, path: &QueuePath) -> Result<(), Refusal> {
        self.catalog.queue(path)?;
        let child = self.catalog.queues.keys().find(|other| other.parent().as_ref() == Some(path));
        let definition = self.catalog.definitions.keys().find(|other| other.queue == *path);
        let run = self.runs.values().find(|run| run.record.queue == *path);
        let obstacle = (*path == QueuePath::default())
            .then(|| "it takes the work that names no queue".to_string())
            .or(child.map(|child| format!("delete the queue `{child}` first")))
            .or(definition.map(|definition| format!("delete `{definition}` first")))
            .or(self.service_paths(Some(path), None).next().map(|service| {
                format!("`{service}` still has instances or volumes; see `neap delete service --data`")
            }))
            .or(run.map(|run| format!("wait for {}, or cancel it", run.record.id)));
        if let Some(obstacle) = obstacle {
            return Err(Refusal::Conflict(format!("the queue `{path}` cannot be deleted: {obstacle}")));
        }
        self.catalog.queues.remove(path);
        self.forget_access(path);
        self.outside.scheduler.remove_queue(path);
        self.outside.effects.changes.queues.insert(path.clone(), None);
        Ok(())
    }
}
