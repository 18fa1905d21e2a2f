//! What templates and `NEAP_` variables carry, and the values that steps leave for later ones.

use std::borrow::Cow;
use std::collections::BTreeMap;

use neap_model::{Attempt, Ending, Plan, Run};
use neap_spec::template::{self, param_variable};
use neap_spec::{Cause, Due, EnvValue, InstanceFacts, Invalid, Name, Task, limits};

use crate::run::{LiveRun, LiveStep};

pub(crate) struct Values<'a> {
    run: &'a Run,
    plan: &'a Plan,
    steps: &'a [LiveStep],
    due: Due,
    index: u32,
    number: u32,
    item: Option<&'a String>,
    pub instance: Option<InstanceFacts>,
}

/// The longest of some texts, and all together.
type Lengths = (usize, usize);

impl<'a> Values<'a> {
    pub fn get(&self, name: &str) -> Option<Cow<'a, str>> {
        Some(match name {
            _ if let Some(value) = self.plan.params.get(name) => value.into(),
            "run_id" => self.run.id.to_string().into(),
            "index" => self.index.to_string().into(),
            "attempt" => self.number.to_string().into(),
            "item" => self.item?.into(),
            _ if let Some((position, value)) = template::step_value(name, &self.plan.workflow) => match value
            {
                Some(value) => self.steps.get(position)?.values.get(value)?.into(),
                None => self.steps.get(position)?.record.state.to_string().into(),
            },
            _ if let Some((serving, facts)) = self.plan.serving.as_ref().zip(self.instance.as_ref())
                && let Some(value) = serving.evaluate(facts, name) =>
            {
                value.ok()?.into()
            }
            _ => self.due.evaluate(name)?.ok()?.into(),
        })
    }

    pub fn with_item(self, item: Option<&'a String>) -> Self {
        Self { item, ..self }
    }

    pub fn fill(&self, text: &str) -> String {
        template::fill(text, |name| self.get(name)).collect()
    }

    /// Once it is filled. That is not done, since it may be huge.
    pub fn length(&self, text: &str) -> usize {
        template::fill(text, |name| self.get(name)).map(|piece| piece.len()).sum()
    }

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let built_in = [
            ("NEAP_DATE", self.due.date()),
            ("NEAP_DUE_TIME", self.due.time.plain()),
            ("NEAP_INTERVAL_START", self.due.interval_start.plain()),
            ("NEAP_RUN_ID", self.run.id.to_string()),
            ("NEAP_INDEX", self.index.to_string()),
            ("NEAP_ATTEMPT", self.number.to_string()),
        ];
        let built_in = built_in.into_iter().chain(self.item.map(|item| ("NEAP_ITEM", item.clone())));
        let params = self.plan.params.iter().map(|(name, value)| (param_variable(name), value.clone()));
        built_in.map(|(name, value)| (name.into(), value)).chain(params)
    }

    /// Refuses a command that the system would. `shared` is what every task of the run has.
    pub fn check_size(&self, task: &Task, shared: Lengths) -> Result<(), Invalid> {
        let own = task.templates().map(|(.., text)| self.length(text)).chain(self.item.map(String::len));
        let (longest, total) = own.fold(shared, measure);
        if longest <= limits::ARGUMENT_BYTES && total <= limits::COMMAND_BYTES {
            return Ok(());
        }
        let (one, all) = (limits::ARGUMENT_BYTES >> 10, limits::COMMAND_BYTES >> 10);
        let message =
            format!("arguments and variables may be {one} KiB each and {all} KiB together, once filled");
        Err(Invalid::new(message).hint("pass large values in files"))
    }
}

fn measure((longest, total): Lengths, length: usize) -> Lengths {
    (longest.max(length), total + length + 1)
}

/// The first step whose command is too large, even before other steps' values are in it.
pub(crate) fn oversized_step<'a>(run: &Run, plan: &'a Plan) -> Option<(&'a Name, Invalid)> {
    let values = Values {
        run,
        plan,
        steps: &[],
        due: run.due(),
        index: u32::MAX,
        number: u32::MAX,
        item: None,
        instance: None,
    };
    let env = plan.workflow.env.values().filter_map(EnvValue::text).map(|text| values.length(text));
    let shared = env.chain(plan.params.values().map(String::len)).fold((0, 0), measure);
    plan.workflow
        .steps
        .iter()
        .find_map(|(name, step)| Some((name, values.check_size(&step.task, shared).err()?)))
}

fn bytes(values: &BTreeMap<Name, String>) -> usize {
    values.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
}

impl LiveRun {
    pub fn values(&self, position: usize, index: u32, number: u32) -> Values<'_> {
        let item = self.steps[position].record.items.as_ref().and_then(|items| items.get(index as usize));
        Values {
            run: &self.record,
            plan: &self.plan,
            steps: &self.steps,
            due: self.record.due(),
            index,
            number,
            item,
            instance: None,
        }
    }

    /// Fails an attempt whose values the run has no room for.
    pub fn limit_values(&self, ending: &mut Ending) {
        if !ending.values.is_empty() && self.value_bytes + bytes(&ending.values) > limits::VALUE_BYTES_IN_RUN
        {
            let message = format!(
                "a run's values may be {} MiB together; use `outputs`",
                limits::VALUE_BYTES_IN_RUN >> 20
            );
            (ending.cause, ending.message, ending.values) =
                (Some(Cause::Outputs), Some(message), BTreeMap::new());
        }
    }

    pub fn keep_values(&mut self, attempt: &Attempt, ending: &Ending) {
        if !ending.values.is_empty() {
            self.value_bytes += bytes(&ending.values);
            self.steps[attempt.step].value_bytes += bytes(&ending.values);
            self.steps[attempt.step].own_values.insert(attempt.index, ending.values.clone());
        }
    }

    /// For a step that has ended. One of several tasks gives each value as a JSON array, by index.
    pub fn wind_up(&mut self, position: usize) {
        let (task, step) = (&self.plan.workflow.step(position).1.task, &mut self.steps[position]);
        let mut own = std::mem::take(&mut step.own_values);
        let count = step.count;
        let mut gather = |name: &Name| {
            let mut all = (0..count).map(|index| own.get_mut(&index)?.remove(name));
            if task.each.is_some() || task.count() > 1 {
                serde_json::Value::from_iter(all).to_string()
            } else {
                all.next().flatten().unwrap_or_default()
            }
        };
        step.values = task.values.iter().map(|name| (name.clone(), gather(name))).collect();
        step.inputs = None;
    }
}
