//! What is wrong with an input, and what to do about it.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A refused value, wherever it came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    pub message: String,
    pub hint: Option<String>,
}

impl Invalid {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Ties the refusal to a field of the first document.
    pub fn at<S: ToString>(self, field: impl IntoIterator<Item = S>) -> Problem {
        let field = field.into_iter().map(|part| part.to_string()).collect();
        Problem { message: self.message, hint: self.hint, document: 0, field, in_key: false, bytes: None }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, "; {hint}"))
    }
}

impl std::error::Error for Invalid {}

/// A refused field of a manifest. Whoever holds the file turns `field` into a line and column.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub message: String,
    pub hint: Option<String>,
    /// Which of the manifests, from 0.
    pub document: usize,
    /// The keys and list positions that lead to the field.
    pub field: Vec<String>,
    /// The key is at fault, rather than its value.
    #[serde(skip)]
    pub(crate) in_key: bool,
    /// Set where there is no field to name, as for a syntax error.
    #[serde(skip)]
    pub(crate) bytes: Option<std::ops::Range<usize>>,
}

impl Problem {
    pub fn in_document(self, document: usize) -> Self {
        Self { document, ..self }
    }

    /// Reads `field` as relative to `parent`.
    pub fn under(mut self, parent: &[String]) -> Self {
        self.field.splice(..0, parent.iter().cloned());
        self
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field.join("."))?;
        }
        Invalid { message: self.message.clone(), hint: self.hint.clone() }.fmt(f)
    }
}

/// The known word that `typed` most likely is a slip for.
pub(crate) fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.chars().take(crate::limits::NAME_CHARS).collect::<String>().to_lowercase();
    let length = typed.chars().count();
    let allowed = (length / 3).clamp(1, 3);
    known
        .into_iter()
        .filter(|word| word.chars().count().abs_diff(length) <= allowed)
        .map(|word| (strsim::osa_distance(&typed, &word.to_lowercase()), word))
        .filter(|(distance, _)| *distance <= allowed)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, word)| word)
}

/// A hint for an unknown word: the nearest known one, or else what there is to choose from.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED: usize = 24;
    let known: Vec<_> = known.into_iter().collect();
    match nearest(typed, known.iter().copied()) {
        Some(word) => format!("did you mean `{word}`?"),
        None if known.is_empty() => "there are none".into(),
        None => {
            let more = if known.len() > LISTED { ", …" } else { "" };
            format!("choose from: {}{more}", known[..known.len().min(LISTED)].join(", "))
        }
    }
}

/// Users' text for a message: short, and free of control characters.
pub(crate) fn quoted(text: &str) -> String {
    const SHOWN: usize = 60;
    let visible = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    let shown: String = text.chars().take(SHOWN).map(visible).collect();
    format!("`{shown}{}`", if text.chars().nth(SHOWN).is_some() { "…" } else { "" })
}
