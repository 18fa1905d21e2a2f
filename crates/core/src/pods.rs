//! What is decided only where tasks are pods: what a task may be there, pods that admission has enlarged, pods that
//! others have made, and what autoscalers are asked for.

use std::sync::Arc;

use neap_model::{Applicant, ApplicantKind, AttemptId, Identity, Node, Order, PODS, PodId, SparkPlan, Wish};
use neap_spec::{
    Cause, Cpu, Invalid, Job, Kubernetes, Manifest, Master, Memory, Name, Period, Placement, Pool, Problem,
    Queue, QueuePath, Resources, Task, Time, Uploads,
};

use crate::run::LiveRun;
use crate::{Core, Outside, Submission, Target};

/// The most pods that ask an autoscaler for nodes. As those come, the next tasks take their place.
const WISHES: usize = 100;
const BETWEEN_WISHES: Period = Period::seconds(1);

#[derive(Default)]
pub(crate) struct Wishes {
    told: Option<Vec<Wish>>,
    told_at: Time,
    pub due: Option<Time>,
}

pub(crate) fn refuse(field: &str, message: &str, hint: &str) -> Result<(), Problem> {
    Err(Invalid::new(message).hint(hint).at([field]))
}

/// Gives a task its image, and refuses what cannot be had in a pod or is not a tenant's to have.
pub(crate) fn fit(
    task: &mut Task,
    serving: Option<&neap_spec::Serving>,
    spark: Option<&SparkPlan>,
    kubernetes: &Kubernetes,
) -> Result<(), Problem> {
    neap_spark::pods::take_pod_settings(task)?;
    let runtime = task
        .spark
        .as_ref()
        .and_then(|own| spark?.runtimes.get(own.runtime.as_ref()?))
        .map(|runtime| &runtime.spec);
    task.image =
        task.image.take().or(runtime.and_then(|runtime| runtime.image.clone())).or(kubernetes.image.clone());
    let pod = task.pod.as_deref().cloned().unwrap_or_default();
    let forbidden = pod.labels.keys().chain(pod.annotations.keys()).find(|key| !kubernetes.allows(key));
    let is_outside = |spark: &neap_spec::Spark| {
        spark.cluster.is_some() || spark.master.as_ref().is_some_and(Master::is_outside)
    };
    let has_files = !task.sources().is_empty()
        || !task.outputs.is_empty()
        || !task.values.is_empty()
        || serving.is_some_and(|serving| !serving.config.is_empty())
        || runtime.is_some_and(|runtime| !runtime.jars.is_empty());
    let is_plain = |placement: &Arc<Placement>| {
        let mut told = Placement { nodes: placement.nodes.clone(), ..Placement::default() };
        if serving.is_some() && placement.max_per.values().all(|most| *most == 1) {
            (told.max_per, told.spread) = (placement.max_per.clone(), placement.spread.clone());
        }
        placement.nodes.tolerate.is_empty() && **placement == told
    };
    match () {
        _ if task.image.is_none() => refuse(
            "image",
            "on Kubernetes a task needs an image",
            "add `image`, pass `--image`, or have the server or the runtime name one",
        ),
        _ if let Some(key) = forbidden => refuse(
            "pod",
            &format!("a task may not set `{key}`"),
            "a server admin can add it to `kubernetes.allowed_keys`",
        ),
        _ if pod.runtime_class.is_some_and(|class| !kubernetes.runtime_classes.contains(&class)) => refuse(
            "pod",
            "a task may not have this runtime class",
            "a server admin can add it to `kubernetes.runtime_classes`",
        ),
        _ if task.spark.as_deref().is_some_and(is_outside) => refuse(
            "spark",
            "a server on Kubernetes submits to no outside cluster",
            "remove `cluster` or `master`",
        ),
        _ if runtime.is_some_and(|runtime| !runtime.python.is_empty()) => refuse(
            "spark",
            "the runtime's `python` packages would be missing in the image",
            "put them into the image, and use a runtime without them",
        ),
        _ if has_files && kubernetes.courier.is_none() => refuse(
            "files",
            "this server cannot bring files to pods or fetch them",
            "set `kubernetes.neap_image` and `kubernetes.url`, as the chart does",
        ),
        _ if task.ports.iter().any(|port| port.outside.is_some()) => refuse(
            "ports",
            "a pod may not have a port of its node",
            "give only the container's port, which is then open at the pod's address",
        ),
        _ if (task.has_claims() || serving.is_some_and(|serving| serving.volume().is_some()))
            && !task.placement.as_ref().is_none_or(is_plain) =>
        {
            refuse(
                "placement",
                "kube-scheduler places a task that has a claim, and is not told this",
                "keep only `nodes`, `prefer` and `exclude`, and in a service, `unique` and `spread`",
            )
        }
        _ => Ok(()),
    }
}

impl Core {
    pub fn runs_in_pods(&self) -> bool {
        self.cluster.room.kubernetes.is_some()
    }

    pub(crate) fn use_kubernetes(&mut self, kubernetes: Arc<Kubernetes>, nodes: Vec<Node>, now: Time) {
        self.outside.scheduler.set_node(crate::cluster::kube_scheduler(&kubernetes));
        self.cluster.room.kubernetes = Some(kubernetes);
        nodes.into_iter().for_each(|node| self.set_node(node));
        for run in self.runs.values_mut() {
            let started =
                run.attempts.iter().filter(|(_, one)| one.crew.is_some() && one.record.start().is_some());
            for driver in started.map(|(serial, _)| *serial).collect::<Vec<_>>() {
                run.expect_executors(driver, now, &mut self.outside);
            }
        }
    }

    /// Those that kube-scheduler may use for a queue. It knows nothing of hours.
    pub(crate) fn pools_for_claims(&self, lineage: &[&Queue]) -> Result<Vec<Pool>, Problem> {
        let Some(names) = lineage.iter().map(|queue| &queue.pools).find(|pools| !pools.is_empty()) else {
            return Ok(Vec::new());
        };
        let pools =
            names.iter().filter_map(|name| self.catalog.pools.get(name)).filter(|pool| pool.open.is_none());
        let refusal = || {
            Invalid::new("a task that has a claim needs a pool without hours, and its queue has none")
                .hint("choose another queue")
                .at(["queue"])
        };
        Some(pools.cloned().collect::<Vec<_>>()).filter(|pools| !pools.is_empty()).ok_or_else(refusal)
    }

    pub(crate) fn applies(&mut self, applicant: Applicant, now: Time) {
        match applicant.kind.clone() {
            _ if !self.runs_in_pods() || self.guests.contains_key(&applicant.pod.uid) => {}
            ApplicantKind::Executor { driver, .. } => {
                self.change(driver.run, |run, _| run.executor_applies(driver.serial, applicant));
                self.tend_crew(driver, now);
            }
            ApplicantKind::Guest { tenant, queue, placement } => {
                let pod = applicant.pod.clone();
                if let Err(reason) = self.admit_guest(applicant, tenant, queue, *placement, now) {
                    self.outside.effects.orders.push(Order::Refuse(pod, reason));
                }
            }
        }
    }

    /// As a job of one task, so that it is queued, explained and evicted as any is.
    fn admit_guest(
        &mut self,
        Applicant { pod, mut resources, .. }: Applicant,
        tenant: QueuePath,
        queue: Option<QueuePath>,
        placement: Placement,
        now: Time,
    ) -> Result<(), String> {
        let queue = queue.unwrap_or(tenant.clone());
        if self.catalog.tenant(&queue) != tenant {
            return Err(format!(
                "the queue `{queue}` is not of the tenant `{tenant}`, whose namespace this is"
            ));
        }
        resources.named.remove(&Name::like(PODS));
        let task = Task {
            image: Some("its own".into()),
            cpu: Some(resources.cpu.max(Cpu(1))),
            memory: Some(resources.memory.max(Memory(1))),
            resources: resources.named,
            placement: (placement != Placement::default()).then(|| placement.into()),
            ..Task::default()
        };
        let job = Job::new(Name::like(&pod.name), queue, task);
        let submission = Submission {
            identity: Identity { tenant, ..Identity::default() },
            guest: Some(pod),
            ..Submission::of(
                Target::Given(Manifest::Job(job).into(), Uploads::new()),
                Name::like("kubernetes"),
            )
        };
        self.submit(&submission, now).map(drop).map_err(|refusal| refusal.to_string())
    }

    pub(crate) fn withdrew(&mut self, applicant: &Applicant, now: Time) {
        if let ApplicantKind::Executor { driver, .. } = applicant.kind {
            self.change(driver.run, |run, _| run.executor_withdrew(driver.serial, &applicant.pod.uid));
            self.tend_crew(driver, now);
        } else if let Some(run) = self.guests.get(&applicant.pod.uid) {
            self.cancel(*run, now);
        }
    }

    pub(crate) fn tend_crew(&mut self, driver: AttemptId, now: Time) {
        if let Some(run) = self.runs.get_mut(&driver.run) {
            run.tend_crew(driver.serial, &self.cluster, now, &mut self.outside);
        }
    }

    /// Follows each pass of the scheduler.
    pub(crate) fn wish(&mut self, now: Time) {
        let is_idle = self.cluster.room.elastic_pools.is_empty()
            && self.wishes.told.as_ref().is_some_and(Vec::is_empty);
        self.wishes.due = None;
        if !self.runs_in_pods() || is_idle {
            return;
        }
        if now < self.wishes.told_at + BETWEEN_WISHES {
            return self.wishes.due = Some(self.wishes.told_at + BETWEEN_WISHES);
        }
        let can_grow =
            |pool: &Name| self.cluster.room.elastic_pools.contains(pool) && self.cluster.is_pool_open(pool);
        let shortfall = self.outside.scheduler.shortfall(can_grow, WISHES).into_iter();
        let wishes: Vec<_> = shortfall
            .map(|(pool, resources, nodes)| Wish {
                pool: self.catalog.pools[&pool].clone(),
                resources,
                nodes,
            })
            .collect();
        self.wishes.told_at = now;
        if self.wishes.told.replace(wishes.clone()).as_ref() != Some(&wishes) {
            self.outside.effects.orders.push(Order::Wish(wishes));
        }
    }
}

impl LiveRun {
    /// If its pod is deleted now, its maker has done that.
    pub fn is_unstopped_guest(&self) -> bool {
        self.plan.guest.is_some() && self.attempts.values().all(|attempt| attempt.record.stop.is_none())
    }

    pub fn pod_created(&mut self, serial: u32, pod: PodId, size: &Resources, outside: &mut Outside) {
        let Some(attempt) = self.attempts.get_mut(&serial).filter(|one| one.record.stop.is_none()) else {
            return;
        };
        if attempt.record.pod.as_ref().is_some_and(|earlier| **earlier != pod) {
            return;
        }
        let (id, position) = (attempt.record.id, attempt.record.step);
        if !size.fits_in(&attempt.record.resources) {
            let has_room = outside.scheduler.grow(attempt.holds.here, size);
            if has_room {
                attempt.record.resources.widen(size);
            }
            self.learn_size(position, size, outside);
            if !has_room {
                let message = format!("admission made its pod {size}, for which there was no room");
                return self.stop_attempt(serial, Cause::Preempted, Some(message), None, outside);
            }
        }
        let Some(attempt) = self.attempts.get_mut(&serial).map(|one| &mut one.record) else { return };
        attempt.pod = Some(pod.into());
        outside.effects.changes.attempts.insert(id, attempt.clone());
        outside.effects.orders.push(Order::Bind(id));
    }

    /// The step's later tasks ask for what this one's pod came to.
    fn learn_size(&mut self, position: usize, size: &Resources, outside: &mut Outside) {
        if !size.fits_in(self.steps[position].charge()) {
            let mut enlarged = self.steps[position].charge().clone();
            enlarged.widen(size);
            self.steps[position].enlarged = Some(enlarged.into());
            self.ask_afresh(position, outside);
        }
    }
}
