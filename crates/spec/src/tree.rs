//! YAML or JSON as a tree that remembers where each value stood.
//!
//! Scalars stay as they were typed, so `version: 4.10`, `010` and `no` mean what their field wants.
//! Anchors are shared rather than copied, and their expanded size is bounded before anything reads it.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, Span};
use indexmap::IndexMap;

use crate::problem::quoted;
use crate::{Invalid, Problem, limits};

pub(crate) struct Node {
    pub value: Value,
    pub bytes: Range<usize>,
}

pub(crate) enum Value {
    Scalar { text: String, quoted: bool },
    List(Vec<Rc<Node>>),
    Map(IndexMap<String, Entry>),
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub key_bytes: Range<usize>,
    pub node: Rc<Node>,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar { text, quoted: false } if matches!(&**text, "" | "~" | "null" | "Null" | "NULL"))
    }

    pub fn from_json(json: &serde_json::Value) -> Rc<Self> {
        use serde_json::Value as Json;
        let entry =
            |(key, json): (&String, _)| (key.clone(), Entry { key_bytes: 0..0, node: Self::from_json(json) });
        let value = match json {
            Json::Array(items) => Value::List(items.iter().map(Self::from_json).collect()),
            Json::Object(entries) => Value::Map(entries.iter().map(entry).collect()),
            Json::String(text) => Value::Scalar { text: text.clone(), quoted: true },
            Json::Null => Value::Scalar { text: String::new(), quoted: false },
            Json::Bool(_) | Json::Number(_) => Value::Scalar { text: json.to_string(), quoted: false },
        };
        Rc::new(Self { value, bytes: 0..0 })
    }

    /// Where `field` stands, or failing that the nearest thing above it.
    pub fn locate(&self, field: &[String], in_key: bool) -> Range<usize> {
        let (mut node, mut key) = (self, None);
        for part in field {
            (node, key) = match &node.value {
                Value::Map(entries) if let Some(entry) = entries.get(part) => {
                    (&*entry.node, Some(&entry.key_bytes))
                }
                Value::List(items)
                    if let Some(item) = part.parse().ok().and_then(|at: usize| items.get(at)) =>
                {
                    (&**item, None)
                }
                _ => break,
            };
        }
        let is_shown = !in_key && matches!(node.value, Value::Scalar { .. }) && !node.is_null();
        key.filter(|_| !is_shown).unwrap_or(&node.bytes).clone()
    }
}

/// The documents of a file that are not empty. After a syntax error, those that came before it.
pub(crate) fn parse(text: &str) -> (Vec<Rc<Node>>, Vec<Problem>) {
    let mut builder = Builder {
        events: Parser::new_from_str(text),
        anchors: HashMap::new(),
        size: Size::default(),
        problems: vec![],
    };
    let mut documents = Vec::new();
    if let Err(problem) = builder.documents(&mut documents) {
        builder.problems.push(problem);
    }
    (documents, builder.problems)
}

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
}

struct Builder<'a> {
    events: Parser<'a, granit_parser::StrInput<'a>>,
    anchors: HashMap<usize, (Rc<Node>, Size)>,
    size: Size,
    problems: Vec<Problem>,
}

fn problem_at(bytes: Range<usize>, invalid: Invalid) -> Problem {
    Problem { bytes: Some(bytes), ..invalid.at::<&str>([]) }
}

impl<'a> Builder<'a> {
    fn documents(&mut self, documents: &mut Vec<Rc<Node>>) -> Result<(), Problem> {
        loop {
            match self.next()? {
                (Event::StreamEnd { .. }, _) => return Ok(()),
                (event, bytes) if event.is_node() => {
                    documents.extend(Some(self.node(event, bytes, 0)?).filter(|node| !node.is_null()));
                }
                _ => {}
            }
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, Range<usize>), Problem> {
        loop {
            return match self.events.next().unwrap_or(Ok((Event::stream_end(), Span::default()))) {
                Ok((Event::Comment { .. }, _)) => continue,
                Ok((event, span)) => Ok((event, span.byte_range().unwrap_or_default())),
                Err(error) => {
                    let at = error.marker().byte_offset().unwrap_or_default();
                    let hint = "indent with spaces, and quote text that holds `: ` or starts with a symbol";
                    Err(problem_at(
                        at..at,
                        Invalid::new(format!("not valid YAML: {}", error.info())).hint(hint),
                    ))
                }
            };
        }
    }

    fn node(&mut self, event: Event<'a>, bytes: Range<usize>, depth: usize) -> Result<Rc<Node>, Problem> {
        let refuse =
            |message: String, hint: &str| Err(problem_at(bytes.clone(), Invalid::new(message).hint(hint)));
        if depth > limits::NESTING {
            return refuse(
                format!("values nest more than {} deep", limits::NESTING),
                "look for unclosed brackets",
            );
        }
        if let Some(tag) = event.tag().filter(|tag| !tag.is_yaml_core_schema()) {
            return refuse(
                format!("the tag {} has no meaning here", quoted(&tag.original())),
                "quote the value",
            );
        }
        if let Some(anchor) = event.alias_id() {
            let Some((node, size)) = self.anchors.get(&anchor).cloned() else {
                return refuse(
                    "an anchor is used inside itself".into(),
                    "an alias must come after its anchor's value",
                );
            };
            self.grow(size, &bytes)?;
            return Ok(node);
        }

        let (before, anchor) = (self.size, event.anchor_id());
        self.grow(Size { values: 1, bytes: event.scalar().map_or(0, |(text, _)| text.len()) }, &bytes)?;
        let value = match event {
            // The parser gives `~` for a value that was left out.
            Event::Scalar { value, .. } if value == "~" && bytes.is_empty() => {
                Value::Scalar { text: String::new(), quoted: false }
            }
            Event::Scalar { value, style, .. } => {
                Value::Scalar { text: value.into(), quoted: !matches!(style, ScalarStyle::Plain { .. }) }
            }
            Event::SequenceStart { .. } => {
                let mut items = Vec::new();
                while let Some(item) = self.child(depth)? {
                    items.push(item);
                }
                Value::List(items)
            }
            _ => Value::Map(self.entries(depth)?),
        };
        let node = Rc::new(Node { value, bytes });
        if let Some(anchor) = anchor {
            let size =
                Size { values: self.size.values - before.values, bytes: self.size.bytes - before.bytes };
            self.anchors.insert(anchor, (node.clone(), size));
        }
        Ok(node)
    }

    /// The next value of the open list or map, or `None` at its end.
    fn child(&mut self, depth: usize) -> Result<Option<Rc<Node>>, Problem> {
        let (event, bytes) = self.next()?;
        event.is_node().then(|| self.node(event, bytes, depth + 1)).transpose()
    }

    fn entries(&mut self, depth: usize) -> Result<IndexMap<String, Entry>, Problem> {
        let (mut entries, mut merged) = (IndexMap::new(), Vec::new());
        while let Some(key) = self.child(depth)?
            && let Some(node) = self.child(depth)?
        {
            match (&key.value, &node.value) {
                (Value::Scalar { text, quoted: false }, Value::List(maps)) if text == "<<" => {
                    merged.extend(maps.clone())
                }
                (Value::Scalar { text, quoted: false }, _) if text == "<<" => merged.push(node),
                (Value::Scalar { text, .. }, _) if entries.contains_key(text) => {
                    self.note(
                        &key,
                        Invalid::new(format!("{} is given twice", quoted(text))).hint("keep one of them"),
                    );
                }
                (Value::Scalar { text, .. }, _) => {
                    entries.insert(text.clone(), Entry { key_bytes: key.bytes.clone(), node });
                }
                _ => {
                    let hint = "put quotes around a value that starts with a template: \"{{ name }}\"";
                    return Err(problem_at(key.bytes.clone(), Invalid::new("a key must be text").hint(hint)));
                }
            }
        }
        for map in merged {
            match &map.value {
                Value::Map(more) => more.iter().for_each(|(key, entry)| {
                    entries.entry(key.clone()).or_insert_with(|| entry.clone());
                }),
                _ => self.note(&map, Invalid::new("`<<` merges only maps").hint("write `<<: *anchor`")),
            }
        }
        Ok(entries)
    }

    fn note(&mut self, node: &Node, invalid: Invalid) {
        if self.problems.len() < limits::PROBLEMS {
            self.problems.push(problem_at(node.bytes.clone(), invalid));
        }
    }

    fn grow(&mut self, by: Size, bytes: &Range<usize>) -> Result<(), Problem> {
        self.size = Size { values: self.size.values + by.values, bytes: self.size.bytes + by.bytes };
        if self.size.values <= limits::VALUES && self.size.bytes <= limits::EXPANDED_BYTES {
            return Ok(());
        }
        let (values, mib) = (limits::VALUES, limits::EXPANDED_BYTES >> 20);
        let message =
            format!("with its anchors expanded, the file holds more than {values} values or {mib} MiB");
        Err(problem_at(bytes.clone(), Invalid::new(message).hint("split it, or repeat a task with `count`")))
    }
}
