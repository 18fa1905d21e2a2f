//! `{{ name }}` in arguments, `env` values and settings. Filled values are never read as templates again.

use crate::due::DATES;
use crate::problem::{nearest, quoted, suggest};
use crate::{Due, Invalid, Name, Params, Serving, Time, Workflow, condition};

/// What every template may use beside the parameters and the dates. A parameter of the same name wins.
const BUILT_IN: [&str; 3] = ["run_id", "index", "attempt"];

const OF_INSTANCES: [&str; 8] = ["port", "instance", "host", "bind", "count", "peers", "data", "start"];

enum Piece<'a> {
    Text(&'a str),
    Variable(&'a str),
    /// From a `{{` that is never closed.
    Unclosed(&'a str),
}

fn pieces(mut rest: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let Some(inside) = rest.strip_prefix("{{") else {
            let text;
            (text, rest) = rest.split_at(rest.find("{{").unwrap_or(rest.len()));
            return (!text.is_empty()).then_some(Piece::Text(text));
        };
        let Some((expression, after)) = inside.split_once("}}") else {
            return Some(Piece::Unclosed(std::mem::take(&mut rest)));
        };
        rest = after;
        let expression = expression.trim();
        Some(literal(expression).map_or(Piece::Variable(expression), Piece::Text))
    })
}

pub(crate) fn literal(expression: &str) -> Option<&str> {
    ['\'', '"'].iter().find_map(|quote| expression.strip_prefix(*quote)?.strip_suffix(*quote))
}

/// The parts of `text` once it is filled, to be joined or only measured.
pub fn fill<'a, T: From<&'a str>>(
    text: &'a str,
    value: impl Fn(&str) -> Option<T>,
) -> impl Iterator<Item = T> {
    pieces(text).map(move |piece| match piece {
        Piece::Text(text) | Piece::Unclosed(text) => text.into(),
        Piece::Variable(name) => value(name).unwrap_or("".into()),
    })
}

/// The position of the step that `steps.STEP.VALUE` names, and the value. That is `None` for the step's state.
pub fn step_value<'a>(expression: &str, workflow: &'a Workflow) -> Option<(usize, Option<&'a Name>)> {
    let rest = expression.strip_prefix("steps.")?;
    // Either name may have dots.
    rest.match_indices('.').take(crate::limits::NAME_CHARS).find_map(|(at, _)| {
        let (position, _, step) = workflow.steps.get_full(&rest[..at].parse::<Name>().ok()?)?;
        let value = step.task.values.iter().find(|name| name.as_str() == &rest[at + 1..]);
        (value.is_some() || &rest[at + 1..] == "state").then_some((position, value))
    })
}

/// A template that fills to just this text.
pub fn verbatim(text: &str) -> String {
    text.replace("{{", "{{ '{{' }}")
}

/// The variable that holds a parameter in a task's environment.
pub fn param_variable(param: &str) -> String {
    format!("NEAP_PARAM_{}", param.to_uppercase().replace('-', "_"))
}

/// The names that one task's templates may use.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub params: &'a Params,
    /// Of a step: its workflow, and the steps in its `after`.
    pub earlier: Option<(&'a Workflow, &'a [Name])>,
    pub has_item: bool,
    pub serving: Option<&'a Serving>,
}

impl<'a> Scope<'a> {
    pub fn of(params: &'a Params) -> Self {
        Self { params, earlier: None, has_item: false, serving: None }
    }

    fn has(&self, name: &str) -> bool {
        self.params.contains_key(name) || BUILT_IN.contains(&name) || self.has_item && name == "item"
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.params
            .keys()
            .map(String::as_str)
            .chain(DATES)
            .chain(BUILT_IN)
            .chain(self.has_item.then_some("item"))
            .chain(self.serving.iter().flat_map(|_| OF_INSTANCES))
    }

    fn check_expression(&self, name: &str, last_hint: &str) -> Result<(), Invalid> {
        let unknown = || Invalid::new(format!("unknown name {} in a template", quoted(name)));
        match self.earlier {
            _ if self.has(name) => Ok(()),
            _ if let Some(value) =
                self.serving.and_then(|serving| serving.evaluate(&Default::default(), name)) =>
            {
                value.map(drop)
            }
            _ if let Some(date) = Due::at(Time(0)).evaluate(name) => date.map(drop),
            Some((workflow, after)) if name.starts_with("steps.") => {
                let hint = "write `steps.STEP.state`, or `steps.STEP.NAME` for one that the step lists under `values`";
                let step = workflow.step(step_value(name, workflow).ok_or_else(|| unknown().hint(hint))?.0).0;
                let early = || {
                    Invalid::new(format!("this is known only after `{step}`"))
                        .hint("add that step to `after`")
                };
                after.contains(step).then_some(()).ok_or_else(early)
            }
            _ if name == "item" => Err(unknown().hint("only the tasks of an `each` have an item")),
            _ => Err(unknown().hint(match nearest(name, self.names()) {
                Some(_) => suggest(name, self.names()),
                None => format!("declare it under `params`, or {}; {last_hint}", suggest(name, self.names())),
            })),
        }
    }

    /// The first mistake in a text that will be filled.
    pub fn check(&self, text: &str) -> Option<Invalid> {
        let escape = "for the braces themselves write `{{ '{{' }}`";
        pieces(text).find_map(|piece| match piece {
            Piece::Variable(name) => self.check_expression(name, escape).err(),
            Piece::Unclosed(_) => Some(Invalid::new("a template is not closed with `}}`").hint(escape)),
            Piece::Text(_) => None,
        })
    }

    pub fn check_condition(&self, text: &str) -> Option<Invalid> {
        let hint = "put text in quotes, and only a date's arithmetic in `{{ }}`";
        condition::check(text, |name| self.check_expression(name, hint))
    }

    /// Refuses what was meant as a template in a script. Other braces, as in `docker -f '{{.Id}}'`, may stay.
    pub fn check_script(&self, script: &str) -> Option<Invalid> {
        let name = script.split("{{").skip(1).find_map(|rest| {
            let inside = rest.split_once("}}")?.0;
            let is_spaced_word = inside.starts_with(' ') && inside.trim().starts_with(char::is_alphabetic);
            Some(inside.trim())
                .filter(|name| self.check_expression(name, "").is_ok() || name.starts_with("steps."))
                .or_else(|| is_spaced_word.then(|| nearest(inside.trim(), self.names()))?)
        })?;
        let hint = match name {
            _ if self.params.contains_key(name) => format!("read it as \"${}\"", param_variable(name)),
            "port" => "read it as \"$PORT\"".into(),
            "interval_end" => "read it as \"$NEAP_DUE_TIME\"".into(),
            _ if self.names().any(|known| known == name) => {
                format!("read it as \"$NEAP_{}\"", name.to_uppercase())
            }
            _ => "put it under `env` and read that variable".into(),
        };
        let message = "templates never fill shell text, where a value could run as a command";
        Some(Invalid::new(message).hint(format!("{hint}, or give `run` a list of arguments")))
    }
}
#[cfg(test)]
mod tests {
    #[test]
    fn values_and_literals_are_filled_once() {
        let value = |name: &str| (name == "region").then_some("{{ date }}");
        let filled: String = super::fill("${#x} {{region}}/{{ region }} {{ '{{' }}.Id}}", value).collect();
        assert_eq!(filled, "${#x} {{ date }}/{{ date }} {{.Id}}");
    }
}
