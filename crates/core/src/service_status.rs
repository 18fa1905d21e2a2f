//! How a service stands, worked out when it is asked for.

use std::ops::Bound;
use std::sync::Arc;

use neap_model::{Attempt, Definition, Instance, ServiceRecord};
use neap_spec::{FullPath, QueuePath, RunId, ServiceState, Serving, Time};

use crate::rollout::Slot;
use crate::{Core, Waiting};

pub struct ServiceStatus<'a> {
    /// `None` once it is deleted, while its instances stop.
    pub definition: Option<&'a Arc<Definition>>,
    pub record: &'a ServiceRecord,
    pub state: ServiceState,
    /// How many of its instances are ready, and of its latest version.
    pub upgraded: u32,
    /// That of its latest version.
    pub run: Option<RunId>,
    pub members: Vec<Member<'a>>,
}

pub struct Member<'a> {
    pub attempt: &'a Attempt,
    pub instance: &'a Instance,
    pub serving: &'a Serving,
    pub version: u32,
}

impl Core {
    /// In the order of the tree. Those that are deleted but have volumes are among them.
    pub fn service_paths(
        &self,
        top: Option<&QueuePath>,
        after: Option<&FullPath>,
    ) -> impl Iterator<Item = &FullPath> {
        let all = self
            .outside
            .services
            .all
            .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
            .map(|(path, _)| path);
        all.skip_while(move |path| top.is_some_and(|top| path.queue < *top))
            .take_while(move |path| top.is_none_or(|top| path.queue.is_within(top)))
    }

    pub fn service_status(&self, path: &FullPath, now: Time) -> Option<ServiceStatus<'_>> {
        let (record, service) = (&self.outside.services.all.get(path)?.record, self.service(path));
        let (run, slots) = (self.run_of(path, record.generation), self.slots(path, now));
        let (aim, mut members) = (self.aim(path, run), Vec::new());
        for run in self.runs_of(path) {
            let (serving, version) = (run.serving(), run.record.version.unwrap_or_default());
            members.extend(run.instances().map(|(attempt, instance)| Member {
                attempt,
                instance,
                serving,
                version,
            }));
        }
        members.sort_by_key(|member| (member.attempt.index, member.attempt.id));
        let count = |least| Self::count_slots(&slots, run, least, aim.wanted);
        let state = match &record.rollout {
            _ if aim.wanted == 0 && !slots.is_empty() => ServiceState::Stopping,
            _ if service.is_none() => ServiceState::Deleted,
            _ if aim.wanted == 0
                && service.is_some_and(|service| {
                    record.scaled.unwrap_or(service.instances) > 0 && service.idle.is_some()
                }) =>
            {
                ServiceState::Idle
            }
            _ if aim.wanted == 0 => ServiceState::Stopped,
            Some(_) if record.failure.as_ref().is_some_and(|failure| failure.rolled_back_to.is_none()) => {
                ServiceState::Failed
            }
            Some(_)
                if self.trial(path).is_some()
                    && count(Slot::Steady) >= aim.upgraded
                    && slots.values().all(|slots| slots.len() == 1) =>
            {
                ServiceState::Canary
            }
            Some(rollout) if rollout.fallback.is_some() => ServiceState::Upgrading,
            Some(_) => ServiceState::Starting,
            None if count(Slot::Ready) < aim.wanted => ServiceState::Degraded,
            None if slots.len() > aim.wanted as usize => ServiceState::Stopping,
            None => ServiceState::Ready,
        };
        let definition = self.catalog.definitions.get(path).filter(|_| service.is_some());
        Some(ServiceStatus { definition, record, state, upgraded: count(Slot::Ready), run, members })
    }

    pub(crate) fn silent_instance(&self, path: &FullPath) -> Option<String> {
        let mut instances = self
            .runs_of(path)
            .take_while(|_| !self.cluster.silent.is_empty())
            .flat_map(|run| run.instances());
        let (attempt, _) = instances.find(|(attempt, _)| self.cluster.silent.contains_key(&attempt.node))?;
        Some(format!(
            "the node {} of instance {} does not answer, and with `on_lost: wait` it is not replaced until that is back or known to be dead",
            attempt.node, attempt.index
        ))
    }

    /// Why it lacks an instance of its latest version, if it does.
    pub fn service_waiting(&self, path: &FullPath, now: Time) -> Option<String> {
        let live = self.outside.services.all.get(path)?;
        if let Some(reason) = live.obstacle.clone().or_else(|| self.silent_instance(path)) {
            return Some(reason);
        }
        let run = &self.runs[&self.run_of(path, live.record.generation)?];
        let last = |index: u32| run.past(index).and_then(|past| past.failure.as_ref());
        let failed = run.steps[0].backing_off.iter().next().map(|(index, (at, _))| {
            format!(
                "instance {index} {}: {}",
                Waiting::Backoff { left: neap_spec::Period::about(at.since(now)) }
                    .to_string()
                    .trim_start_matches("it "),
                last(*index).map_or("", String::as_str)
            )
        });
        let unready = || {
            let (attempt, instance) = run
                .instances()
                .find(|(attempt, instance)| instance.ready_since.is_none() && attempt.stop.is_none())?;
            let reason = instance.trouble.clone().or_else(|| {
                last(attempt.index).map(|failure| format!("its last start ended with {failure}"))
            });
            Some(format!(
                "instance {} is not ready{}",
                attempt.index,
                reason.map(|reason| format!(": {reason}")).unwrap_or_default()
            ))
        };
        failed
            .or_else(|| {
                self.outside
                    .scheduler
                    .blocked(run.ticket(0))
                    .map(|blocked| Waiting::Room(blocked).to_string())
            })
            .or_else(unready)
    }

    /// What a live instance was started with.
    pub fn launch_of(&mut self, id: neap_model::AttemptId) -> Option<neap_model::Launch> {
        let run = self.runs.get_mut(&id.run)?;
        let attempt = run.attempts.get(&id.serial)?.record.clone();
        Some(run.launch(&attempt))
    }
}
