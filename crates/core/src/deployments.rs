//! What people ask of a service: a new version, another size, a restart, its end. And how each rollout turns out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_model::{Definition, Fallback, Identity, Removal, Rollout, RolloutFailure, ServiceRecord};
use neap_spec::{FullPath, Invalid, Manifest, Name, Problem, Role, Service, Time, Uploads, linked};

use crate::catalog::QueueDraft;
use crate::rollout::Slot;
use crate::services::LiveService;
use crate::{Core, Refusal, Rights, containers};

/// A new instance that has failed so often in a row is not given the rest of the deadline.
const HOPELESS: u32 = 5;

fn runs_alike(one: &Definition, other: &Definition) -> bool {
    let services = one.manifest.as_service().zip(other.manifest.as_service());
    services.is_some_and(|(one, other)| one.runs_alike(other)) && one.uploads == other.uploads
}

impl Core {
    /// The rights that each of these services would run with, unless one of them cannot be had.
    pub(crate) fn admit_services(
        &self,
        documents: &[(Manifest, Uploads)],
        user: &Name,
        draft: &QueueDraft,
    ) -> Result<BTreeMap<FullPath, Identity>, Refusal> {
        let (mut identities, mut ports) = (BTreeMap::new(), BTreeSet::new());
        let sent: BTreeSet<_> = documents.iter().filter_map(|(manifest, _)| manifest.path()).collect();
        for (number, (manifest, _)) in documents.iter().enumerate() {
            let Some(service) = manifest.as_service() else { continue };
            let (is_owners, refuse) = (*user == Name::owner(), |problem: Problem| {
                Refusal::Invalid(vec![problem.in_document(number)])
            });
            let account = (!is_owners && !self.runs_in_pods())
                .then(|| {
                    draft.account_for(
                        manifest,
                        &service.queue,
                        service.task.image.is_some(),
                        &*self.outside.machine,
                    )
                })
                .transpose()?;
            let identity = Identity { tenant: draft.tenant(&service.queue), account, is_owners };
            let is_taken = |port: &u16| {
                let holder = self.outside.services.gateway_ports.get(port);
                !ports.insert(*port)
                    || self.is_port_reserved(*port, &service.path())
                    || holder.map_or_else(
                        || !self.outside.machine.is_port_free(*port),
                        |holder| !sent.contains(holder),
                    )
            };
            if let Some(port) = service.gateway_ports().find(is_taken) {
                return Err(refuse(
                    Invalid::new(format!("the gateway's port {port} is taken"))
                        .hint("choose another for `listen`")
                        .at(["ports"]),
                ));
            }
            self.service_problem(service)
                .or_else(|| self.volume_problem(service, &identity))
                .map_or(Ok(()), |problem| Err(refuse(problem)))?;
            identities.insert(service.path(), identity);
        }
        Ok(identities)
    }

    fn volume_problem(&self, service: &Service, identity: &Identity) -> Option<Problem> {
        let record = &self.outside.services.all.get(&service.path())?.record;
        let keeper = |identity: &Identity| {
            (identity.tenant.clone(), identity.account.as_ref().map(|account| account.uid))
        };
        let (message, hint) = match () {
            _ if record.removal == Some(Removal::All) => {
                ("the data of an earlier service of this name is being deleted", "try again in a moment")
            }
            _ if record.has_volumes && keeper(&record.identity) != keeper(identity) => (
                "its volumes belong to another account",
                "apply it as whoever made it, or delete it with `--data`",
            ),
            _ => return None,
        };
        Some(Invalid::new(message).hint(hint).at(["name"]))
    }

    /// What depends on its size, and on the nodes.
    fn service_problem(&self, service: &Service) -> Option<Problem> {
        let fit = if self.runs_in_pods() { Ok(()) } else { containers::fit_service(service) };
        service.conflict().or(fit.err()).or_else(|| self.spare_problem(service))
    }

    /// An upgrade that keeps every instance healthy needs a place for one more.
    fn spare_problem(&self, service: &Service) -> Option<Problem> {
        let (placement, (min_healthy, _)) =
            (service.task.placement.as_ref()?, service.upgrade_bounds(service.instances));
        if service.instances == 0
            || min_healthy < service.instances
            || !self.cluster.room.elastic_pools.is_empty()
        {
            return None;
        }
        let rules = &placement.nodes;
        let nodes = || {
            self.cluster.nodes.values().map(|node| &node.spec).filter(|node| {
                rules.required.mismatches(node).next().is_none() && !rules.exclude.matches_any(node)
            })
        };
        placement.max_per.iter().find_map(|(label, most)| {
            let places = nodes().filter_map(|node| node.label(label)).collect::<BTreeSet<_>>().len() as u32 * most;
            let message = format!("no upgrade could begin: at most {most} per {label} leaves places for {places} instances, and all {} must stay healthy beside a new one", service.instances);
            (places <= service.instances).then(|| Invalid::new(message).hint(format!("add `upgrade: {{min_healthy: {}}}`, have fewer instances, or add a {label}", service.instances - 1)).at(["placement"]))
        })
    }

    /// Follows each `apply` of a service, even one that changes nothing.
    pub(crate) fn deploy(&mut self, path: &FullPath, before: Option<Arc<Definition>>, identity: Identity) {
        let after = self.catalog.definitions[path].clone();
        let new = || {
            let (scaled, is_awake, rollout, failure, note, ports, started, has_volumes, removal) =
                Default::default();
            LiveService::new(ServiceRecord {
                path: path.clone(),
                identity: identity.clone(),
                generation: 0,
                last_generation: 0,
                scaled,
                is_awake,
                rollout,
                failure,
                note,
                ports,
                started,
                has_volumes,
                removal,
            })
        };
        self.outside.services.all.entry(path.clone()).or_insert_with(new);
        self.outside.change_service(path, |record| {
            let before = before.filter(|before| before.manifest.as_service().is_some());
            if !before
                .as_ref()
                .is_some_and(|before| runs_alike(before, &after) && record.identity == identity)
            {
                begin_rollout(record, before, |fallback| {
                    runs_alike(&fallback.definition, &after) && fallback.identity == identity
                });
            } else if record.failure.is_some() {
                record.rollout.iter_mut().for_each(|rollout| rollout.progress_at = None);
            }
            (record.identity, record.scaled, record.failure, record.removal) = (identity, None, None, None);
        });
    }

    /// Must follow each change to a definition.
    pub(crate) fn note_service(&mut self, path: &FullPath, before: Option<&Service>) {
        let ports: Option<Vec<_>> = self.service(path).map(|service| service.gateway_ports().collect());
        let services = &mut self.outside.services;
        for port in before
            .into_iter()
            .flat_map(Service::gateway_ports)
            .filter(|port| services.gateway_ports.get(port) == Some(path))
            .collect::<Vec<_>>()
        {
            services.gateway_ports.remove(&port);
        }
        services.stirred.extend((before.is_some() || ports.is_some()).then(|| path.clone()));
        match ports {
            Some(ports) => services.gateway_ports.extend(ports.into_iter().map(|port| (port, path.clone()))),
            None if before.is_some() => self.outside.change_service(path, |record| {
                (record.removal, record.rollout, record.failure) = (Some(Removal::AllButData), None, None)
            }),
            None => {}
        }
    }

    /// Of a service that has been deleted.
    pub fn delete_volumes(&mut self, path: &FullPath) {
        self.outside.change_service(path, |record| record.removal = Some(Removal::All));
    }

    /// With no number, it has what its definition says again.
    pub fn scale(&mut self, rights: &Rights, path: &FullPath, instances: Option<u32>) -> Result<(), Refusal> {
        rights.require(Role::Submitter, &path.queue)?;
        let scaled = self
            .service(path)
            .zip(instances)
            .map(|(service, instances)| Service { instances, ..service.clone() });
        // Nothing is in the way of making it smaller.
        let problem = scaled
            .filter(|scaled| scaled.instances > self.wanted(path))
            .and_then(|scaled| self.service_problem(&scaled));
        problem.map_or(Ok(()), |problem| Err(Refusal::Invalid(vec![problem])))?;
        self.outside.change_service(path, |record| {
            record.scaled = instances;
            record.rollout.iter_mut().for_each(|rollout| (rollout.progress_at, rollout.best) = (None, 0));
        });
        Ok(())
    }

    /// Replaces its instances, as an upgrade does.
    pub fn restart_service(&mut self, rights: &Rights, path: &FullPath) -> Result<(), Refusal> {
        rights.require(Role::Submitter, &path.queue)?;
        let definition = self.catalog.definitions.get(path).cloned();
        self.outside.change_service(path, |record| {
            let is_on_trial = record.rollout.as_ref().is_some_and(|rollout| !rollout.is_promoted);
            begin_rollout(record, definition, |_| false);
            record.rollout.iter_mut().for_each(|rollout| rollout.is_promoted = !is_on_trial);
            record.failure = None;
        });
        Ok(())
    }

    pub fn promote(&mut self, rights: &Rights, path: &FullPath) -> Result<(), Refusal> {
        rights.require(Role::Submitter, &path.queue)?;
        if self.trial(path).is_none() {
            return Err(Refusal::Conflict(format!("`{path}` has no canary to promote")));
        }
        self.change_rollout(path, |rollout| (rollout.is_promoted, rollout.progress_at) = (true, None));
        Ok(())
    }

    /// Going back by itself opens no door that has been shut since, and needs nothing that is gone.
    fn brought_back(&self, old: &Definition) -> Manifest {
        let mut manifest = old.manifest.clone();
        if let Manifest::Service(service) = &mut manifest {
            service.public &= self.service(&old.path()).is_some_and(|latest| latest.public);
            service
                .serving
                .ports
                .values_mut()
                .for_each(|port| port.listen = port.listen.filter(|_| service.public));
            service.after.retain(|name| {
                linked(name, &service.queue).is_some_and(|other| self.service(&other).is_some())
            });
        }
        manifest
    }

    /// A rollback would need it again.
    fn is_port_reserved(&self, port: u16, asker: &FullPath) -> bool {
        let others = self.outside.services.all.iter().filter(|(path, _)| *path != asker);
        let fallbacks = others.filter_map(|(_, one)| {
            one.record.rollout.as_ref()?.fallback.as_ref()?.definition.manifest.as_service()
        });
        fallbacks.flat_map(Service::gateway_ports).any(|other| other == port)
    }

    fn change_rollout(&mut self, path: &FullPath, change: impl FnOnce(&mut Rollout)) {
        self.outside.change_service(path, |record| _ = record.rollout.as_mut().map(change));
    }

    /// Notes a rollout's progress, its end or its failure. Returns when to look again.
    pub(crate) fn judge_rollout(
        &mut self,
        path: &FullPath,
        definition: &Definition,
        now: Time,
    ) -> Option<Time> {
        let (live, upgrade) = (&self.outside.services.all[path], self.service(path)?.upgrade);
        let rollout = live.record.rollout.as_ref().filter(|_| !self.outside.services.are_closed)?;
        let (current, slots) = (self.run_of(path, live.record.generation), self.slots(path, now));
        let aim = self.aim(path, current);
        let steady = Self::count_slots(&slots, current, Slot::Steady, aim.wanted);
        // With no instance, a version has not been shown to work.
        if aim.wanted == 0 {
            self.change_rollout(path, |rollout| (rollout.best, rollout.progress_at) = (0, None));
            return None;
        }
        let is_on_trial = self.trial(path).is_some();
        if !is_on_trial
            && steady == aim.wanted
            && slots.values().flatten().all(|(run, _)| Some(*run) == current)
        {
            let is_history = |failure: &RolloutFailure| failure.rolled_back_to.is_some();
            self.outside.change_service(path, |record| {
                (record.rollout, record.failure) = (None, record.failure.take().filter(is_history))
            });
            return None;
        }
        let run = current.map(|id| &self.runs[&id]);
        if is_on_trial && steady >= aim.upgraded {
            let since = run?.instances().filter_map(|(_, instance)| instance.ready_since).max()?;
            let promotes_at = upgrade.soak.map(|soak| since + soak);
            // A canary that fails later has the whole deadline to come back.
            self.change_rollout(path, |rollout| {
                (rollout.is_promoted, rollout.progress_at) = (promotes_at.is_some_and(|at| at <= now), None)
            });
            return promotes_at.filter(|at| *at > now);
        }
        if steady > rollout.best || rollout.progress_at.is_none() {
            self.change_rollout(path, |rollout| {
                (rollout.best, rollout.progress_at) = (rollout.best.max(steady), Some(now))
            });
            return None;
        }
        let is_failing = |index: &u32| {
            !slots.get(index).is_some_and(|slots| {
                slots.iter().any(|(other, slot)| Some(*other) == current && *slot >= Slot::Ready)
            })
        };
        let pasts =
            run.into_iter().flat_map(|run| run.fleet.iter().flat_map(|fleet| fleet.past.range(..aim.wanted)));
        let hopeless = pasts.into_iter().find(|(index, past)| past.failures >= HOPELESS && is_failing(index));
        let (deadline, silent) = (rollout.progress_at? + upgrade.deadline(), self.silent_instance(path));
        let cause = match hopeless {
            _ if live.record.failure.is_some() => return None,
            Some((index, past)) => format!(
                "instance {index} failed {} times in a row: {}",
                past.failures,
                past.failure.clone().unwrap_or_default()
            ),
            None if now < deadline => return Some(deadline),
            None => format!(
                "it came no further for {}: {}",
                upgrade.deadline(),
                self.service_waiting(path, now).unwrap_or("an old instance has not ended".into())
            ),
        };
        // Going back would wait for that node just the same.
        let fallback = rollout.fallback.clone().filter(|fallback| {
            fallback.generation != live.record.generation
                && upgrade.rollback != Some(false)
                && (silent.is_none() || hopeless.is_some())
        });
        let failure = RolloutFailure {
            version: definition.version,
            cause,
            run: current,
            rolled_back_to: fallback.as_ref().map(|fallback| fallback.definition.version),
        };
        let scaled = live.record.scaled;
        if let Some(Fallback { definition, identity, generation }) = fallback {
            self.define(
                (self.brought_back(&definition), definition.uploads.clone()),
                &definition.applied_by,
                false,
                now,
            );
            self.outside.change_service(path, |record| {
                begin_rollout(record, None, |fallback| fallback.generation == generation);
                (record.identity, record.scaled) = (identity, scaled);
            });
        }
        self.outside.change_service(path, |record| record.failure = Some(failure));
        None
    }
}

/// `before` is what it is leaving. If the last generation that worked will do, that one's instances stay.
fn begin_rollout(
    record: &mut ServiceRecord,
    before: Option<Arc<Definition>>,
    will_do: impl Fn(&Fallback) -> bool,
) {
    let own = || {
        before.map(|definition| Fallback {
            definition,
            identity: record.identity.clone(),
            generation: record.generation,
        })
    };
    let fallback = record.rollout.clone().map_or_else(own, |rollout| rollout.fallback);
    let known = fallback.as_ref().filter(|fallback| will_do(fallback)).map(|fallback| fallback.generation);
    record.last_generation += 1;
    (record.generation, record.note) = (known.unwrap_or(record.last_generation), None);
    record.rollout = Some(Rollout { fallback, progress_at: None, best: 0, is_promoted: known.is_some() });
}
