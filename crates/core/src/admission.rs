//! From a submission to a plan: sizes, parameters, and refusing what could never run.

use std::sync::Arc;

use indexmap::IndexMap;
use neap_model::{AttemptId, Called, Identity, Origin, Plan, PodId, Run, SparkPlan};
use neap_spec::{
    Caller, Due, FullPath, Invalid, Manifest, Moment, Name, Overrides, Problem, Queue, QueuePath, Resources,
    RunId, TaskSize, Time, Uploads, limits,
};

use crate::catalog::{QueueDraft, fix_expiry};
use crate::run::LiveRun;
use crate::sizes::{self, Room};
use crate::{Core, Platform, Refusal, checks, containers, links, pods, values};

#[derive(Clone, Debug)]
pub enum Target {
    Applied(String),
    Given(Box<Manifest>, Uploads),
    /// One of those that a parent's plan has.
    Called(FullPath, Called),
}

#[derive(Clone, Debug)]
pub struct Submission {
    pub target: Target,
    pub user: Name,
    /// Settled by `authorize_run`.
    pub identity: Identity,
    /// Applied along with it.
    pub queues: Vec<Queue>,
    pub queue: Option<QueuePath>,
    pub params: IndexMap<String, String>,
    pub overrides: Overrides,
    pub caller: Caller,
    pub key: Option<String>,
    pub is_attached: bool,
    /// For a History Server.
    pub replays: Option<AttemptId>,
    pub guest: Option<PodId>,
    pub origin: Origin,
    pub due: Option<Due>,
    /// In place of `due`, as a user gave it. The schedule has the zone and the interval.
    pub due_at: Option<Moment>,
}

impl Submission {
    /// With nothing overridden, and the server's own rights.
    pub fn of(target: Target, user: Name) -> Self {
        let (queues, params, overrides, caller, identity) = Default::default();
        Self {
            target,
            user,
            queues,
            queue: None,
            params,
            overrides,
            caller,
            identity,
            key: None,
            is_attached: false,
            replays: None,
            guest: None,
            origin: Origin::Manual,
            due: None,
            due_at: None,
        }
    }
}

/// Each file that a manifest names and that was not sent with it.
pub(crate) fn missing_uploads(manifest: &Manifest, uploads: &Uploads) -> impl Iterator<Item = Problem> {
    manifest.sources().into_iter().filter(|(_, source)| !uploads.contains_key(source)).map(
        |(field, source)| {
            let hint = "upload it to /api/v1/blobs, and list it under `files` beside the manifest";
            Invalid::new(format!("`{source}` was not uploaded")).hint(hint).at(field)
        },
    )
}

/// What a plan takes from the server's state.
pub(crate) struct Fit {
    ceiling: Resources,
    default_task: TaskSize,
    spark: Option<SparkPlan>,
}

/// Checks a job or workflow against the server's state, and binds its Spark tasks.
pub(crate) fn check(
    manifest: &mut Manifest,
    uploads: &Uploads,
    caller: &Caller,
    (queues, platform): (&QueueDraft, &Platform),
    room: &Room,
) -> Result<Fit, Vec<Problem>> {
    let queue = manifest.path().map(|path| path.queue).unwrap_or_default();
    let (lineage, mut problems) = queues
        .lineage(&queue)
        .map_or_else(|problem| (Vec::new(), vec![problem]), |lineage| (lineage, Vec::new()));
    let spark = platform.bind(manifest, caller).map_err(|unbound| problems.extend(unbound)).ok().flatten();
    let spark = spark.map(|spark| SparkPlan { quota: sizes::quota(&lineage, room), ..spark });
    for (step, task) in manifest.tasks() {
        problems.extend(task.range_problems().map(|problem| problem.under(&step)));
    }
    let serving = manifest.as_service().map(|service| service.serving.clone());
    let fields: Vec<_> = manifest.tasks().into_iter().map(|(field, _)| field).collect();
    for (task, field) in manifest.tasks_mut().into_iter().zip(fields).filter(|(task, _)| !task.is_passive()) {
        let fitted = checks::fit(task, room.kubernetes.as_deref()).and_then(|()| match &room.kubernetes {
            Some(kubernetes) => pods::fit(task, serving.as_ref(), spark.as_ref(), kubernetes),
            None => containers::fit(task),
        });
        problems.extend(fitted.err().map(|problem| problem.under(&field)));
    }
    problems.extend(sizes::size_problems(manifest, &lineage, Some(room), spark.as_ref()));

    problems.extend(missing_uploads(manifest, uploads));
    problems.truncate(limits::PROBLEMS);
    if problems.is_empty() {
        Ok(Fit {
            ceiling: sizes::ceiling(&lineage, room),
            default_task: sizes::default_task(&lineage),
            spark,
        })
    } else {
        Err(problems)
    }
}

impl Core {
    /// The run that `submit` would make, with nothing changed.
    pub fn preview(&self, submission: &Submission, now: Time) -> Result<(Run, Plan), Refusal> {
        let refuse = |problem| Refusal::Invalid(vec![problem]);
        let parts = |one: &Arc<neap_model::Definition>| {
            (one.manifest.clone(), one.uploads.clone(), Some(one.version))
        };
        let ((mut manifest, uploads, version), known) = match &submission.target {
            Target::Given(manifest, uploads) => {
                (((**manifest).clone(), uploads.clone(), None), &self.catalog.definitions)
            }
            Target::Applied(name) => (parts(self.catalog.find(name)?), &self.catalog.definitions),
            Target::Called(path, called) => (parts(&called[path]), called),
        };
        let called = links::gather(&manifest, &|path| known.get(path).cloned(), false).map_err(refuse)?;
        links::resolve(&mut manifest);
        let (queue, priority) = match &mut manifest {
            Manifest::Job(job) => (&mut job.queue, &mut job.priority),
            Manifest::Workflow(workflow) => (&mut workflow.queue, &mut workflow.priority),
            Manifest::Service(service) if matches!(submission.origin, Origin::Service { .. }) => {
                (&mut service.queue, &mut service.priority)
            }
            Manifest::Queue(_)
            | Manifest::Pool(_)
            | Manifest::Runtime(_)
            | Manifest::Cluster(_)
            | Manifest::Service(_) => {
                return Err(refuse(
                    Invalid::new("only a job or a workflow can be run").hint("apply it instead").at(["kind"]),
                ));
            }
        };
        submission.queue.iter().for_each(|other| *queue = other.clone());
        *priority = submission.overrides.priority.unwrap_or(*priority);
        manifest.tasks_mut().into_iter().for_each(|task| task.apply(&submission.overrides));

        let queues = QueueDraft::new(&self.catalog, &submission.queues);
        for (position, queue) in submission.queues.iter().enumerate() {
            let problem = self.queue_problems(queue, &[], now).into_iter().next();
            problem.map_or(Ok(()), |problem| Err(refuse(problem.in_document(position + 1))))?;
        }
        let fit = check(
            &mut manifest,
            &uploads,
            &submission.caller,
            (&queues, &self.catalog.platform),
            &self.cluster.room,
        );
        let workflow = manifest.to_workflow().expect("queues were refused above");
        let (Fit { ceiling, default_task, spark }, params) = match (fit, workflow.bind(&submission.params)) {
            (Ok(fit), Ok(params)) => (fit, params),
            (fit, params) => {
                return Err(Refusal::Invalid(
                    [fit.err(), params.err()].into_iter().flatten().flatten().collect(),
                ));
            }
        };
        workflow.range_problem().map_or(Ok(()), |problem| Err(refuse(problem)))?;

        let lineage = queues.lineage(&workflow.queue).unwrap_or_default();
        // A step's run is work that the queue has already taken.
        if !matches!(submission.origin, Origin::Parent(_)) {
            self.gate.check_entry(&lineage, 1, now)?;
        }
        let serving = manifest.as_service().map(|service| Box::new(service.serving.clone()));
        let has_volumes = serving.as_ref().is_some_and(|serving| serving.volume().is_some());
        let has_claims = self.runs_in_pods()
            && (has_volumes || workflow.steps.values().any(|step| step.task.has_claims()));
        let pools = if has_claims { self.pools_for_claims(&lineage).map_err(refuse)? } else { Vec::new() };

        let path = FullPath { queue: workflow.queue.clone(), name: workflow.name.clone() };
        let due = submission.due.clone().or_else(|| match &workflow.routine.schedule {
            Some(schedule) => {
                Some(schedule.due(submission.due_at.map_or(now.whole_seconds(), |at| schedule.meant_by(at))))
            }
            None => submission.due_at.map(|at| Due::at(at.first(&Default::default()))),
        });
        let (key, origin) = (submission.key.clone(), submission.origin.clone());
        let run = Run {
            key,
            origin,
            due,
            version,
            ..Run::new(RunId(self.last_run + 1), path, submission.user.clone(), now)
        };
        let (caller, identity) = (submission.caller.clone(), submission.identity.clone());
        let spark = spark.map(|spark| Box::new(SparkPlan { replays: submission.replays, ..spark }));
        let (is_attached, runs_in_pods, guest) =
            (submission.is_attached, self.runs_in_pods(), submission.guest.clone().map(Box::new));
        let plan = Plan {
            workflow,
            params,
            uploads,
            caller,
            identity,
            ceiling,
            default_task,
            spark,
            is_attached,
            runs_in_pods,
            guest,
            pools,
            called,
            serving,
        };
        match values::oversized_step(&run, &plan) {
            Some((step, invalid)) => Err(refuse(invalid.at(manifest.step_field(step)))),
            None => Ok((run, plan)),
        }
    }

    pub fn submit(&mut self, submission: &Submission, now: Time) -> Result<RunId, Refusal> {
        let (record, plan) = self.preview(submission, now)?;
        let mut queues = QueueDraft::new(&self.catalog, &submission.queues).changed;
        queues.values_mut().for_each(|queue| fix_expiry(queue, now));
        self.store_queues(queues);
        Ok(self.start_run(record, plan.into()))
    }

    pub(crate) fn start_run(&mut self, record: Run, plan: Arc<Plan>) -> RunId {
        let id = record.id;
        self.last_run = id.0;
        self.outside.effects.changes.plans.insert(id, plan.clone());
        let run = LiveRun::new(record, plan, &self.outside.durations);
        run.save(&mut self.outside);
        self.take_in(run);
        id
    }
}
