//! The Job and Workflow manifests. A job is a workflow of one step.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::task::{self, argument};
use crate::template::{Scope, param_variable};
use crate::{EnvValue, Graph, Invalid, Name, Period, Problem, QueuePath, Task, limits, suggest};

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
    /// The steps that must succeed first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<Name>,
    #[serde(flatten)]
    pub task: Task,
}

impl From<Job> for Workflow {
    fn from(Job { name, queue, priority, params, task }: Job) -> Self {
        let steps = [(name.clone(), Step { after: Vec::new(), task })].into();
        Self { name, queue, priority, params, env: IndexMap::new(), timeout: None, steps }
    }
}

/// Stands in for a refused name, so that the rest of the manifest can be checked.
fn read_name(fields: &mut Fields) -> Option<Name> {
    fields.required("name", "nightly").or_else(|| "unnamed".parse().ok())
}

impl Job {
    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let field = fields.field;
        let job = Self {
            name: read_name(&mut fields)?,
            queue: fields.or_default("queue"),
            priority: read_priority(&mut fields),
            params: read_params(&mut fields),
            task: Task::read_from(&mut fields),
        };
        fields.finish(&[task::UNBUILT, &["schedule"]].concat());
        job.task
            .template_problems(&Scope(&job.params))
            .take(limits::PROBLEMS)
            .for_each(|problem| field.note(|| problem));
        Some(job)
    }
}

impl Workflow {
    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let field = fields.field;
        let workflow = Self {
            name: read_name(&mut fields)?,
            queue: fields.or_default("queue"),
            priority: read_priority(&mut fields),
            params: read_params(&mut fields),
            env: task::read_env(&mut fields),
            timeout: fields.optional("timeout"),
            steps: read_steps(&mut fields),
        };
        fields.finish(&["schedule"]);

        if workflow.gangs().iter().any(|gang| gang.len() > limits::GANG_STEPS) {
            let invalid = Invalid::new(format!("a gang may have {} steps", limits::GANG_STEPS));
            return field.refuse(invalid.hint("give like tasks one step, with `count`"));
        }
        let scope = Scope(&workflow.params);
        let in_env = workflow
            .env
            .iter()
            .filter_map(|(name, value)| Some(scope.check(value.text()?)?.at(["env", name])));
        let in_steps = workflow.steps.iter().flat_map(|(name, step)| {
            step.task
                .template_problems(&scope)
                .map(move |problem| problem.under(&["steps".into(), name.to_string()]))
        });
        let problems =
            Graph::problems(&workflow).chain(workflow.range_problem()).chain(in_env).chain(in_steps);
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

/// A refused step still exists, so that those after it are not reported as well.
impl Read for Step {
    fn read(field: &Field) -> Option<Self> {
        let Some(mut fields) = field.fields() else { return Some(Self::default()) };
        let step = Self { after: fields.or_default("after"), task: Task::read_from(&mut fields) };
        fields.finish(&[task::UNBUILT, &["when"]].concat());
        Some(step)
    }
}
