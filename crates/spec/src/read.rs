//! Turns a tree into typed values. A refused field is noted and reads as absent, so the rest is still checked.

use std::cell::RefCell;
use std::hash::Hash;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::str::FromStr;

use indexmap::IndexMap;

use crate::problem::{nearest, quoted};
use crate::tree::{Entry, Node, Value};
use crate::{Invalid, Problem, limits, suggest};

pub(crate) trait Read: Sized {
    fn read(field: &Field) -> Option<Self>;
}

/// Reads a whole document.
pub(crate) fn document<T: Read>(node: &Node) -> (Option<T>, Vec<Problem>) {
    let problems = RefCell::default();
    let value = T::read(&Field { node, above: None, problems: &problems });
    (value, problems.into_inner())
}

/// Reads a whole document that must have no problems.
pub(crate) fn faultless<T: Read>(node: &Node) -> Result<T, Vec<Problem>> {
    match document(node) {
        (Some(value), problems) if problems.is_empty() => Ok(value),
        (_, problems) => Err(problems),
    }
}

/// A value, and the way to it.
pub(crate) struct Field<'a> {
    node: &'a Node,
    above: Option<(&'a Field<'a>, Key<'a>)>,
    problems: &'a RefCell<Vec<Problem>>,
}

#[derive(Clone, Copy)]
enum Key<'a> {
    Name(&'a str),
    Position(usize),
}

impl<'a> Field<'a> {
    fn child(&'a self, key: Key<'a>, node: &'a Rc<Node>) -> Self {
        Self { node, above: Some((self, key)), problems: self.problems }
    }

    fn path(&self) -> Vec<String> {
        let Some((parent, key)) = self.above else { return Vec::new() };
        let mut path = parent.path();
        path.push(match key {
            Key::Name(name) => name.into(),
            Key::Position(position) => position.to_string(),
        });
        path
    }

    /// Notes a problem whose field is relative to this one. It is worked out only if it will be shown.
    pub fn note(&self, problem: impl FnOnce() -> Problem) {
        if self.problems.borrow().len() < limits::PROBLEMS {
            self.problems.borrow_mut().push(problem().under(&self.path()));
        }
    }

    pub fn refuse<T>(&self, invalid: Invalid) -> Option<T> {
        self.note(|| invalid.at::<&str>([]));
        None
    }

    pub fn accept<T>(&self, result: Result<T, Invalid>) -> Option<T> {
        result.map_or_else(|invalid| self.refuse(invalid), Some)
    }

    fn mismatch<T>(&self, expected: &str, example: &str) -> Option<T> {
        let found = match &self.node.value {
            Value::Scalar { text, .. } if text.is_empty() => "nothing".into(),
            Value::Scalar { text, .. } => quoted(text),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a map".into(),
        };
        self.refuse(Invalid::new(format!("expected {expected}, found {found}")).hint(example))
    }

    pub fn is_scalar(&self) -> bool {
        matches!(self.node.value, Value::Scalar { .. })
    }

    pub fn is_map_with(&self, key: &str) -> bool {
        matches!(&self.node.value, Value::Map(entries) if entries.contains_key(key))
    }

    /// `None` unless it is a map.
    pub fn entry_count(&self) -> Option<usize> {
        if let Value::Map(entries) = &self.node.value { Some(entries.len()) } else { None }
    }

    pub fn text(&self) -> Option<&'a str> {
        match &self.node.value {
            Value::Scalar { text, .. } => Some(text),
            _ => self.mismatch("text", "put quotes around text that holds `: ` or starts with `[` or `{`"),
        }
    }

    pub fn number(&self, range: RangeInclusive<u32>) -> Option<u32> {
        let text = self.text()?.trim();
        let number =
            text.strip_suffix(".0").unwrap_or(text).parse().ok().filter(|number| range.contains(number));
        let allowed = format!("give one from {} to {}", range.start(), range.end());
        number.or_else(|| self.mismatch("a whole number in range", &allowed))
    }

    /// One of a fixed set of words, in any case.
    pub fn choice<T: Copy>(&self, what: &str, choices: &[(&str, T)]) -> Option<T> {
        let text = self.text()?.trim();
        let chosen =
            choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
        chosen.or_else(|| {
            let hint = suggest(text, choices.iter().map(|(word, _)| *word));
            self.refuse(Invalid::new(format!("unknown {what} {}", quoted(text))).hint(hint))
        })
    }

    fn entries(&self) -> Option<&'a IndexMap<String, Entry>> {
        match &self.node.value {
            Value::Map(entries) => Some(entries),
            _ => self.mismatch("a map", "write `key: value` pairs, with a space after each colon"),
        }
    }

    /// A map with fixed keys.
    pub fn fields(&'a self) -> Option<Fields<'a>> {
        Some(Fields { field: self, entries: self.entries()?, known: Vec::new() })
    }

    /// A map whose keys the user chooses.
    pub fn map<K: Hash + Eq, V>(
        &self,
        parse_key: impl Fn(&str) -> Result<K, Invalid>,
        read: impl Fn(&Field) -> Option<V>,
    ) -> Option<IndexMap<K, V>> {
        let mut map = IndexMap::new();
        for (text, entry) in self.entries()? {
            let refusal = match (parse_key(text), read(&self.child(Key::Name(text), &entry.node))) {
                (Err(invalid), _) => invalid,
                (Ok(key), _) if map.contains_key(&key) => {
                    Invalid::new(format!("{} is given twice", quoted(text))).hint("keep one of them")
                }
                (Ok(key), value) => {
                    map.extend(value.map(|value| (key, value)));
                    continue;
                }
            };
            self.note(|| Problem { in_key: true, ..refusal.at([text]) });
        }
        Some(map)
    }
}

/// The fixed keys of a map. Whatever was not asked for by `finish` is refused.
pub(crate) struct Fields<'a> {
    pub field: &'a Field<'a>,
    entries: &'a IndexMap<String, Entry>,
    known: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    pub fn get(&mut self, name: &'static str) -> Option<Field<'a>> {
        self.known.push(name);
        let entry = self.entries.get(name).filter(|entry| !entry.node.is_null())?;
        Some(self.field.child(Key::Name(name), &entry.node))
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| !entry.node.is_null())
    }

    pub fn optional<T: Read>(&mut self, name: &'static str) -> Option<T> {
        T::read(&self.get(name)?)
    }

    pub fn or_default<T: Read + Default>(&mut self, name: &'static str) -> T {
        self.optional(name).unwrap_or_default()
    }

    pub fn required<T: Read>(&mut self, name: &'static str, example: &str) -> Option<T> {
        self.require(name, example);
        self.optional(name)
    }

    pub fn require(&self, name: &str, example: &str) {
        if !self.has(name) {
            self.field.refuse::<()>(
                Invalid::new(format!("`{name}` is missing")).hint(format!("add `{name}: {example}`")),
            );
        }
    }

    pub fn number(&mut self, name: &'static str, range: RangeInclusive<u32>) -> Option<u32> {
        self.get(name)?.number(range)
    }

    /// Refuses the other keys. `unbuilt` ones belong to features that this version lacks.
    pub fn finish(self, unbuilt: &[&str]) {
        // `x-` keys hold anchors at the top of a document, as in Compose files.
        let holds_anchors = |key: &str| self.field.above.is_none() && key.starts_with("x-");
        for key in
            self.entries.keys().filter(|key| !self.known.contains(&key.as_str()) && !holds_anchors(key))
        {
            self.field.note(|| {
                let invalid = if unbuilt.contains(&key.as_str()) {
                    Invalid::new(format!("`{key}` is not supported by this version of Neap"))
                        .hint("remove it")
                } else {
                    let meant = nearest(key, self.known.iter().copied()).or_else(|| self.synonym(key));
                    let hint = suggest(meant.unwrap_or(key), self.known.iter().copied());
                    Invalid::new(format!("unknown field {}", quoted(key))).hint(hint)
                };
                Problem { in_key: true, ..invalid.at([key]) }
            });
        }
    }

    /// Our word for what other systems call `key`.
    fn synonym(&self, key: &str) -> Option<&'static str> {
        let ours = match key {
            "command" | "cmd" | "script" => "run",
            "needs" | "depends" | "depends_on" | "dependsOn" | "dependencies" => "after",
            "mem" | "ram" => "memory",
            "cores" => "cpu",
            "retry" => "retries",
            "environment" => "env",
            "parameters" => "params",
            "replicas" if self.known.contains(&"instances") => "instances",
            "replicas" | "instances" => "count",
            "tasks" | "jobs" => "steps",
            "deadline" => "timeout",
            "sla" => "deadline",
            "timezone" | "time_zone" | "timeZone" | "tz" => "zone",
            "condition" => "if",
            "foreach" | "for_each" | "matrix" | "with_items" => "each",
            _ => return None,
        };
        self.known.contains(&ours).then_some(ours)
    }
}

/// Text that a process can be given.
impl Read for String {
    fn read(field: &Field) -> Option<Self> {
        field.accept(crate::task::argument(field.text()?))
    }
}

impl Read for bool {
    fn read(field: &Field) -> Option<Self> {
        field.choice(
            "switch",
            &[("true", true), ("false", false), ("yes", true), ("no", false), ("on", true), ("off", false)],
        )
    }
}

/// A single value stands for a list of one.
impl<T: Read> Read for Vec<T> {
    fn read(field: &Field) -> Option<Self> {
        match &field.node.value {
            Value::List(items) => {
                let read = |(position, item)| T::read(&field.child(Key::Position(position), item));
                Some(items.iter().enumerate().filter_map(read).collect())
            }
            Value::Scalar { .. } => Some(vec![T::read(field)?]),
            Value::Map(_) => field.mismatch("a list", "write it as `[a, b]`"),
        }
    }
}

impl<T: Read> Read for Option<T> {
    fn read(field: &Field) -> Option<Self> {
        if field.node.is_null() { Some(None) } else { T::read(field).map(Some) }
    }
}

impl<K: FromStr<Err = Invalid> + Hash + Eq, V: Read> Read for IndexMap<K, V> {
    fn read(field: &Field) -> Option<Self> {
        field.map(str::parse, V::read)
    }
}
