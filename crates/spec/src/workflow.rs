//! The Job and Workflow manifests. A job is a workflow of one step.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::task::{self, argument};
use crate::template::{Scope, param_variable};
use crate::{
    EnvValue, FullPath, Graph, Invalid, Name, Period, Problem, QueuePath, Routine, Task, When, limits,
    suggest,
};

/// Each parameter's default, or nothing if a run must give it.
pub type Params = IndexMap<String, Option<String>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub name: Name,
    #[serde(default)]
    pub queue: QueuePath,
    /// Higher goes first inside its queue, and may evict lower.
    #[serde(default, skip_serializing_if = "crate::queue::is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = IndexMap<String, Option<String>>)]
    pub params: Params,
    #[serde(flatten)]
    pub routine: Routine,
    #[serde(flatten)]
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Workflow {
    pub name: Name,
    #[serde(default)]
    pub queue: QueuePath,
    /// Higher goes first inside its queue, and may evict lower.
    #[serde(default, skip_serializing_if = "crate::queue::is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = IndexMap<String, Option<String>>)]
    pub params: Params,
    #[serde(flatten)]
    pub routine: Routine,
    /// For every step; a step's own `env` wins.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub env: IndexMap<String, EnvValue>,
    /// For the whole run, from when its first step is admitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Period>,
    #[schema(value_type = IndexMap<String, Step>)]
    pub steps: IndexMap<Name, Step>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Step {
    /// The steps that must end first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<Name>,
    #[serde(default, skip_serializing_if = "crate::queue::is_default")]
    pub when: When,
    /// It is skipped unless this holds.
    #[serde(rename = "if", default, skip_serializing_if = "Option::is_none")]
    pub condition: Option<String>,
    /// Its failure fails neither the run nor the steps after it.
    #[serde(default, skip_serializing_if = "crate::queue::is_default")]
    pub allow_failure: bool,
    #[serde(flatten)]
    pub task: Task,
}

impl From<Job> for Workflow {
    fn from(Job { name, queue, priority, params, routine, task }: Job) -> Self {
        let steps = [(name.clone(), Step { task, ..Step::default() })].into();
        Self { name, queue, priority, params, routine, env: IndexMap::new(), timeout: None, steps }
    }
}

/// Stands in for a refused name, so that the rest of the manifest can be checked.
pub(crate) fn read_name(fields: &mut Fields) -> Option<Name> {
    fields.required("name", "nightly").or_else(|| "unnamed".parse().ok())
}

/// Nobody is there to give a parameter when a schedule starts a run.
fn unattended_problem(routine: &Routine, params: &Params) -> Option<Problem> {
    let (name, _) = params.iter().find(|(_, default)| routine.schedule.is_some() && default.is_none())?;
    Some(
        Invalid::new(format!("a scheduled run would have no `{name}`"))
            .hint("give it a default")
            .at(["params", name]),
    )
}

impl Job {
    pub fn new(name: Name, queue: QueuePath, task: Task) -> Self {
        Self { name, queue, priority: 0, params: Params::new(), routine: Routine::default(), task }
    }

    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let field = fields.field;
        let job = Self {
            name: read_name(&mut fields)?,
            queue: fields.or_default("queue"),
            priority: read_priority(&mut fields),
            params: read_params(&mut fields),
            routine: Routine::read_from(&mut fields),
            task: Task::read_from(&mut fields),
        };
        fields.finish(task::UNBUILT);
        job.task
            .template_problems(Scope::of(&job.params))
            .chain(unattended_problem(&job.routine, &job.params))
            .take(limits::PROBLEMS)
            .for_each(|problem| field.note(|| problem));
        Some(job)
    }
}

impl Workflow {
    pub fn empty(FullPath { queue, name }: FullPath) -> Self {
        let (priority, params, routine, env, timeout, steps) = Default::default();
        Self { name, queue, priority, params, routine, env, timeout, steps }
    }

    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let field = fields.field;
        let workflow = Self {
            name: read_name(&mut fields)?,
            queue: fields.or_default("queue"),
            priority: read_priority(&mut fields),
            params: read_params(&mut fields),
            routine: Routine::read_from(&mut fields),
            env: task::read_env(&mut fields),
            timeout: fields.optional("timeout"),
            steps: read_steps(&mut fields),
        };
        fields.finish(&[]);

        if workflow.gangs().iter().any(|gang| gang.len() > limits::GANG_STEPS) {
            let invalid = Invalid::new(format!("a gang may have {} steps", limits::GANG_STEPS));
            return field.refuse(invalid.hint("give like tasks one step, with `count`"));
        }
        let scope = Scope::of(&workflow.params);
        let in_env = workflow
            .env
            .iter()
            .filter_map(|(name, value)| Some(scope.check(value.text()?)?.at(["env", name])));
        let in_steps = workflow.steps.iter().flat_map(|(name, step)| {
            let scope = Scope { earlier: Some((&workflow, &step.after)), ..scope };
            let in_condition =
                step.condition.as_ref().and_then(|text| Some(scope.check_condition(text)?.at(["if"])));
            let problems = step.task.template_problems(scope).chain(in_condition).chain(step.flow_problem());
            problems.map(move |problem| problem.under(&["steps".into(), name.to_string()]))
        });
        let problems =
            Graph::problems(&workflow).chain(workflow.range_problem()).chain(in_env).chain(in_steps);
        let problems = problems.chain(unattended_problem(&workflow.routine, &workflow.params));
        problems.take(limits::PROBLEMS).for_each(|problem| field.note(|| problem));
        Some(workflow)
    }

    /// The step at a position that `Graph` gave.
    pub fn step(&self, position: usize) -> (&Name, &Step) {
        self.steps.get_index(position).expect("positions come from this workflow")
    }

    /// The positions of the steps of each gang.
    pub fn gangs(&self) -> Vec<Vec<usize>> {
        let mut gangs = IndexMap::<_, Vec<usize>>::new();
        for (position, gang) in self
            .steps
            .values()
            .enumerate()
            .filter_map(|(position, step)| Some((position, step.task.gang.as_ref()?)))
        {
            gangs.entry(gang.name.as_ref().ok_or(position)).or_default().push(position);
        }
        gangs.into_values().collect()
    }

    /// A value out of range, which overrides can bring too.
    pub fn range_problem(&self) -> Option<Problem> {
        let tasks: u64 = self.steps.values().map(|step| u64::from(step.task.count())).sum();
        if tasks > limits::TASKS_IN_RUN.into() {
            let message =
                format!("the steps add up to {tasks} tasks, and a run may have {}", limits::TASKS_IN_RUN);
            return Some(
                Invalid::new(message).hint("lower `count`, and let each task do more").at(["steps"]),
            );
        }
        if self.priority.unsigned_abs() > limits::PRIORITY as u32 {
            return Some(priority_refusal().at(["priority"]));
        }
        let members =
            |gang: &Vec<usize>| gang.iter().map(|step| self.step(*step).1.task.gang_members()).sum::<u32>();
        if let Some(gang) = self.gangs().iter().find(|gang| gang.len() > 1 && members(gang) > limits::GANG) {
            let invalid = Invalid::new(format!("a gang may need {} members", limits::GANG))
                .hint("lower `count` or `min`");
            return Some(invalid.at(["steps", self.step(gang[0]).0.as_str(), "gang"]));
        }
        let zero = Invalid::new("`timeout` is out of range").hint("give more than zero, or leave it out");
        (self.timeout == Some(Period(0))).then(|| zero.at(["timeout"]))
    }

    /// The value of every parameter for a run that was `given` these.
    pub fn bind(&self, given: &IndexMap<String, String>) -> Result<IndexMap<String, String>, Vec<Problem>> {
        let refused = given.iter().filter_map(|(name, value)| {
            let invalid = if self.params.contains_key(name) {
                argument(value).err()?
            } else {
                let hint = suggest(name, self.params.keys().map(String::as_str));
                Invalid::new(format!("`{}` has no parameter {}", self.name, quoted(name))).hint(hint)
            };
            Some(invalid.at(["params"]))
        });
        let mut problems: Vec<_> = refused.take(limits::PROBLEMS).collect();
        let mut values = IndexMap::new();
        for (name, default) in &self.params {
            match given.get(name).or(default.as_ref()) {
                Some(value) => drop(values.insert(name.clone(), value.clone())),
                None => problems.push(
                    Invalid::new(format!("the parameter `{name}` has no default"))
                        .hint(format!("give it with `--param {name}=VALUE`"))
                        .at(["params", name]),
                ),
            }
        }
        if problems.is_empty() { Ok(values) } else { Err(problems) }
    }
}

fn priority_refusal() -> Invalid {
    Invalid::new("`priority` is out of range")
        .hint(format!("give a whole number from -{0} to {0}", limits::PRIORITY))
}

pub(crate) fn read_priority(fields: &mut Fields) -> i32 {
    let read = |field: Field| {
        let priority = field
            .text()?
            .trim()
            .parse()
            .ok()
            .filter(|priority: &i32| priority.unsigned_abs() <= limits::PRIORITY as u32);
        field.accept(priority.ok_or_else(priority_refusal))
    };
    fields.get("priority").and_then(read).unwrap_or(0)
}

fn read_params(fields: &mut Fields) -> Params {
    let name = |text: &str| {
        let is_word = !text.is_empty()
            && text.chars().count() <= limits::NAME_CHARS
            && text.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-') || !c.is_ascii());
        let refusal = Invalid::new(format!("{} is not a parameter's name", quoted(text)));
        if is_word { Ok(text.to_string()) } else { Err(refusal.hint("use letters, digits, `_` and `-`")) }
    };
    let params: Params =
        fields.get("params").and_then(|params| params.map(name, Read::read)).unwrap_or_default();
    let mut variables = std::collections::HashMap::new();
    for name in params.keys() {
        if let Some(other) = variables.insert(param_variable(name), name) {
            let message = format!("`{other}` and `{name}` would both be ${}", param_variable(name));
            fields.field.note(|| Invalid::new(message).hint("rename one of them").at(["params", name]));
        }
    }
    params
}

fn read_steps(fields: &mut Fields) -> IndexMap<Name, Step> {
    fields.require("steps", "{first: {run: COMMAND}}");
    let read =
        |field: Field| match field.entry_count() {
            None => field
                .refuse(Invalid::new("expected a map of steps").hint("write each as `NAME: {run: COMMAND}`")),
            Some(0) => field
                .refuse(Invalid::new("a workflow needs a step").hint("write it as `NAME: {run: COMMAND}`")),
            Some(count) if count > limits::STEPS => field.refuse(
                Invalid::new(format!("there are {count} steps, and a workflow may have {}", limits::STEPS))
                    .hint("split the workflow, or repeat a step with `count`"),
            ),
            Some(_) => IndexMap::read(&field),
        };
    fields.get("steps").and_then(read).unwrap_or_default()
}

impl Step {
    fn flow_problem(&self) -> Option<Problem> {
        let is_shared = self.task.gang.as_ref().is_some_and(|gang| gang.name.is_some());
        let (field, message, hint) = match () {
            _ if self.when != When::Success && self.after.is_empty() => {
                ("when", "`when` is about the steps in `after`, and there are none", "list them")
            }
            _ if is_shared && (self.when != When::Success || self.condition.is_some()) => (
                "gang",
                "the steps of one gang all run, or none does",
                "put `if` or `when` on a step before them",
            ),
            _ => return None,
        };
        Some(Invalid::new(message).hint(hint).at([field]))
    }
}

/// A refused step still exists, so that those after it are not reported as well.
impl Read for Step {
    fn read(field: &Field) -> Option<Self> {
        let Some(mut fields) = field.fields() else { return Some(Self::default()) };
        let step = Self {
            after: fields.or_default("after"),
            when: fields.or_default("when"),
            condition: fields.optional("if"),
            allow_failure: fields.or_default("allow_failure"),
            task: Task::read_from(&mut fields),
        };
        fields.finish(task::UNBUILT);
        Some(step)
    }
}
