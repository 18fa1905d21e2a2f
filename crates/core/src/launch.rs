//! Turns an attempt into what a runner needs: its command, environment, files and inputs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_model::{Attempt, Input, Launch, Plan, Program, Run, RunHistory, Session, SparkLaunch};
use neap_spec::{Command, FullPath, Name, RelativePath, Task};

use crate::attempt::Try;
use crate::run::LiveRun;
use crate::sizes::Sizing;
use crate::values::Values;

/// Each member gets the list, so its cost grows with the square of this.
const LISTED_PEERS: usize = 256;

type Pair = (String, String);

/// What some of a run's attempts were given, but for the outputs of earlier steps.
pub fn launches_of(history: RunHistory, attempts: &[Attempt]) -> Vec<Option<Launch>> {
    let (mut run, _) = LiveRun::restore(history, Vec::new(), &mut Default::default());
    attempts.iter().map(|attempt| run.launch_if_any(attempt)).collect()
}

/// What the first task of each of the first `most` steps would be given.
pub fn first_launches(run: Run, plan: Arc<Plan>, most: usize) -> Vec<Option<Launch>> {
    let most = most.min(plan.workflow.steps.len());
    let mut run = LiveRun::new(run, plan, &Default::default());
    let first = |position: usize| {
        let attempt = run.attempt(
            position,
            position as u32 + 1,
            Try::first(0),
            (Name::like("any"), Session(0)),
            run.record.created_at,
        );
        run.launch_if_any(&attempt)
    };
    (0..most).map(first).collect()
}

impl LiveRun {
    fn launch_if_any(&mut self, attempt: &Attempt) -> Option<Launch> {
        (!self.task(attempt.step).is_passive()).then(|| self.launch(attempt))
    }

    pub fn launch(&mut self, attempt: &Attempt) -> Launch {
        let inputs = self.steps[attempt.step].inputs.take().unwrap_or_else(|| self.inputs(attempt.step));
        self.steps[attempt.step].inputs = Some(inputs.clone());

        let (name, step) = (self.plan.workflow.step(attempt.step).0, &self.steps[attempt.step]);
        let task = self.task_with(attempt.step, attempt.memory);
        let resources = if attempt.memory == step.memory {
            step.resources.clone()
        } else {
            self.size_with(attempt.step, attempt.memory)
        };
        let mut values = self.values(attempt.step, attempt.index, attempt.number);
        values.instance = self.facts(attempt);
        let serving = self.plan.serving.as_deref().zip(values.instance.as_ref());
        let shared = self.plan.workflow.env.iter().filter(|(name, _)| !task.env.contains_key(*name));
        let env = shared.chain(&task.env);
        let users = env.clone().filter_map(|(name, value)| Some((name.clone(), values.fill(value.text()?))));
        let secret = |name: &Name| FullPath { queue: self.plan.identity.tenant.clone(), name: name.clone() };
        // Only the owner may hold more memory than is charged.
        let is_held =
            self.plan.identity.account.is_some() || self.plan.runs_in_pods && !self.plan.identity.is_owners;
        let charged = is_held.then_some(resources.memory);
        let ours = [
            ("NEAP_STEP", name.to_string()),
            ("NEAP_COUNT", step.count.to_string()),
            ("NEAP_QUEUE", self.record.queue.to_string()),
            ("NEAP_CPU", resources.cpu.to_string()),
        ];
        let devices = attempt.devices.iter().flat_map(|(resource, ids)| {
            let ours = format!(
                "NEAP_DEVICES_{}",
                resource.as_str().to_uppercase().replace(|c: char| !c.is_alphanumeric(), "_")
            );
            let nvidias = (resource.as_str() == "gpu").then(|| "CUDA_VISIBLE_DEVICES".to_string());
            [ours].into_iter().chain(nvidias).map(|variable| (variable, ids.join(",")))
        });
        let uploads = task.sources().into_iter().filter_map(|(_, source)| self.plan.uploads.get(&source));
        let (host, peers) = self.peers(attempt).unzip();
        Launch {
            attempt: attempt.id,
            stamp: format!("{:05x}", self.record.created_at.0 & 0xfffff),
            node: attempt.node.clone(),
            step: attempt.step,
            index: attempt.index,
            instance: attempt.instance.clone(),
            pod: attempt.pod.clone(),
            host: host.flatten(),
            session: attempt.session,
            plan: self.plan.clone(),
            program: self.program(attempt, &task, &values),
            env: users
                .chain(values.variables())
                .chain(devices)
                .chain(peers.into_iter().flatten())
                .chain(ours.map(|(name, value)| (name.into(), value)))
                .chain(serving.into_iter().flat_map(|(serving, facts)| serving.variables(facts)))
                .collect(),
            secrets: env.filter_map(|(name, value)| Some((name.clone(), secret(value.secret()?)))).collect(),
            resources,
            memory_limit: task.memory.or(charged),
            grace: task.grace(),
            files: uploads.flatten().cloned().collect(),
            config: serving
                .into_iter()
                .flat_map(|(serving, _)| &serving.config)
                .map(|(path, text)| (path.clone(), values.fill(text)))
                .collect(),
            inputs,
            outputs: task.outputs.clone(),
        }
    }

    /// In a gang: the attempt's own host and domain if it is a pod, and the variables that name its fellows' hosts.
    fn peers(&self, attempt: &Attempt) -> Option<(Option<Pair>, Vec<Pair>)> {
        let gang = self.steps[attempt.step].gang?;
        let host = |step: usize, index: u32| {
            self.plan
                .runs_in_pods
                .then(|| (format!("s{step}-{index}"), format!("{}-gang-{gang}", self.record.id)))
        };
        let members = self.gangs[gang]
            .steps
            .iter()
            .flat_map(|step| (0..self.task(*step).gang_members()).map(|index| (*step, index)));
        let address = |(step, index)| {
            host(step, index).map_or("localhost".into(), |(host, domain)| format!("{host}.{domain}"))
        };
        let addresses: Vec<_> = members.take(LISTED_PEERS + 1).map(address).collect();
        let all = (addresses.len() <= LISTED_PEERS).then(|| ("NEAP_PEERS".into(), addresses.join(",")));
        let leader = addresses.into_iter().next().map(|first| ("NEAP_LEADER".into(), first));
        Some((host(attempt.step, attempt.index), leader.into_iter().chain(all).collect()))
    }

    fn program(&self, attempt: &Attempt, task: &Task, values: &Values) -> Program {
        match () {
            _ if attempt.executor.is_some() => return Program::Executor,
            _ if self.plan.guest.is_some() => return Program::Guest,
            _ => {}
        }
        if let Some((kind, place)) = task.wait.as_ref().and_then(|wait| wait.sought()) {
            return Program::Own(vec![crate::LOOK.into(), kind.into(), "--".into(), values.fill(place)]);
        }
        let name = &attempt.step_name;
        if let Some(spark) = &task.spark {
            let (mut spark, sizing, Run { id, created_at, .. }) =
                ((**spark).clone(), Sizing::of(&self.plan), &self.record);
            spark.args.iter_mut().chain(spark.conf.values_mut()).for_each(|text| *text = values.fill(text));
            if let Ok(mut application) = sizing.application(task, &spark) {
                application.conf.set_default("spark.app.name", format!("{id} {name}"));
                if attempt.instance.is_some() {
                    // It would grow for as long as the stream runs.
                    application.conf.set_default("spark.eventLog.enabled", false);
                }
                let own_try = format!("{}-{}", self.record.retried, attempt.number - attempt.faults);
                return Program::Spark(Box::new(SparkLaunch {
                    application,
                    runtime: sizing.runtime(&spark).cloned(),
                    cluster: sizing.cluster(&spark).cloned(),
                    tag: format!("neap-{id}-{}-{}-{own_try}-{:x}", attempt.step, attempt.index, created_at.0),
                    follows_a_fault: attempt.faults > 0,
                    replays: self.plan.spark.as_ref().and_then(|spark| spark.replays),
                }));
            }
        }
        Program::Command(match task.command() {
            Some(script @ Command::Script(_)) => script.words(),
            Some(Command::Arguments(arguments)) => {
                let script = Command::script_position(arguments);
                let fill = |(at, text): (_, &String)| {
                    if Some(at) == script { text.clone() } else { values.fill(text) }
                };
                arguments.iter().enumerate().map(fill).collect()
            }
            None => Vec::new(),
        })
    }

    /// The outputs of every step before this one. Of two at one path, the later step's replaces the earlier's.
    fn inputs(&self, step: usize) -> Arc<[Input]> {
        let mut makers: BTreeMap<&RelativePath, Vec<usize>> = BTreeMap::new();
        if self.has_outputs && self.task(step).wait.as_ref().is_none_or(|wait| wait.run.is_some()) {
            for earlier in self.graph.ancestors(&[step]) {
                self.task(earlier)
                    .outputs
                    .iter()
                    .for_each(|path| makers.entry(path).or_default().push(earlier));
            }
        }
        let mut inputs = Vec::new();
        for (path, own) in &makers {
            let is_inside = |outer: &&RelativePath| path.as_ref().starts_with(outer);
            let rivals = || {
                makers
                    .range::<&RelativePath, _>(..=path)
                    .filter(|(outer, _)| is_inside(outer))
                    .flat_map(|(_, makers)| makers)
                    .copied()
            };
            let is_alone = own.len() == 1 && (!path.as_str().contains('/') || rivals().count() == 1);
            let rivals: BTreeSet<_> = if is_alone { BTreeSet::new() } else { rivals().collect() };
            let replaced: BTreeSet<_> = if is_alone {
                BTreeSet::new()
            } else {
                self.graph.ancestors(&Vec::from_iter(rivals.clone())).into_iter().collect()
            };
            for &maker in
                own.iter().collect::<BTreeSet<_>>().into_iter().filter(|maker| !replaced.contains(maker))
            {
                let replaces = rivals.iter().any(|rival| !own.contains(rival))
                    && self
                        .graph
                        .ancestors(&[maker])
                        .iter()
                        .any(|earlier| rivals.contains(earlier) && !own.contains(earlier));
                let step = self.plan.workflow.step(maker).0;
                let input = |(index, from): (usize, &_)| Input {
                    from: *from,
                    step: step.clone(),
                    path: (*path).clone(),
                    replaces: replaces && index == 0,
                };
                inputs.extend(self.steps[maker].results.values().enumerate().map(input));
            }
        }
        inputs.into()
    }
}
