//! `{{ name }}` in arguments, `env` values and settings. Filled values are never read as templates again.

use crate::Invalid;
use crate::problem::{nearest, quoted, suggest};

/// What every template may use beside the parameters. A parameter of the same name wins.
pub const BUILT_IN: [&str; 5] = ["date", "due_time", "run_id", "index", "attempt"];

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
        let literal =
            ['\'', '"'].iter().find_map(|quote| expression.strip_prefix(*quote)?.strip_suffix(*quote));
        Some(literal.map_or(Piece::Variable(expression), Piece::Text))
    })
}

/// The parts of `text` once it is filled, to be joined or only measured.
pub fn fill<'a>(text: &'a str, value: impl Fn(&str) -> Option<&'a str>) -> impl Iterator<Item = &'a str> {
    pieces(text).map(move |piece| match piece {
        Piece::Text(text) | Piece::Unclosed(text) => text,
        Piece::Variable(name) => value(name).unwrap_or_default(),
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

/// The names that a manifest's templates may use.
pub(crate) struct Scope<'a>(pub &'a crate::Params);

impl Scope<'_> {
    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name) || BUILT_IN.contains(&name)
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).chain(BUILT_IN)
    }

    /// The first mistake in a text that will be filled.
    pub fn check(&self, text: &str) -> Option<Invalid> {
        let escape = "for the braces themselves write `{{ '{{' }}`";
        pieces(text).find_map(|piece| match piece {
            Piece::Variable(name) if !self.has(name) => {
                let hint = match nearest(name, self.names()) {
                    Some(_) => suggest(name, self.names()),
                    None => {
                        format!("declare it under `params`, or {}; {escape}", suggest(name, self.names()))
                    }
                };
                Some(Invalid::new(format!("unknown name {} in a template", quoted(name))).hint(hint))
            }
            Piece::Unclosed(_) => Some(Invalid::new("a template is not closed with `}}`").hint(escape)),
            Piece::Text(_) | Piece::Variable(_) => None,
        })
    }

    /// Refuses what was meant as a template in a script. Other braces, as in `docker -f '{{.Id}}'`, may stay.
    pub fn check_script(&self, script: &str) -> Option<Invalid> {
        let name = script.split("{{").skip(1).find_map(|rest| {
            let inside = rest.split_once("}}")?.0;
            let is_spaced_word = inside.starts_with(' ') && inside.trim().starts_with(char::is_alphabetic);
            Some(inside.trim())
                .filter(|name| self.has(name))
                .or_else(|| is_spaced_word.then(|| nearest(inside.trim(), self.names()))?)
        })?;
        let variable = match name {
            _ if self.0.contains_key(name) => param_variable(name),
            "date" => "NEAP_DATE".into(),
            _ => format!("NEAP_{}", name.to_uppercase()),
        };
        let message = "templates never fill shell text, where a value could run as a command";
        Some(
            Invalid::new(message)
                .hint(format!("read it as \"${variable}\", or give `run` a list of arguments")),
        )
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
