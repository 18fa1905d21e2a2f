//! Builds the query for a page of a filtered list. Users' text goes only into its values.

use neap_spec::QueuePath;

use crate::sql::Value::{self, Number, Text};

#[derive(Default)]
pub(crate) struct Conditions<'a> {
    text: String,
    values: Vec<Value<'a>>,
}

impl<'a> Conditions<'a> {
    /// Each `?` stands for the value. Without one there is no condition.
    pub fn and(mut self, condition: &str, value: Option<Value<'a>>) -> Self {
        if let Some(value) = value {
            let condition = self.bind(condition, value);
            self.text += &format!(" AND {condition}");
        }
        self
    }

    /// The column `queue` is one of these, or beneath one.
    pub fn within(mut self, tops: Option<&'a [QueuePath]>) -> Self {
        if let Some(tops) = tops {
            let condition = self.any_of(tops);
            self.text += &format!(" AND {condition}");
        }
        self
    }

    pub fn newest(mut self, select: &str, limit: usize) -> (String, Vec<Value<'a>>) {
        let limit = self.bind("LIMIT ?", Number(limit as i64));
        (format!("{select} WHERE TRUE{} ORDER BY id DESC {limit}", self.text), self.values)
    }

    /// In halves, since SQLite limits the depth of an expression.
    fn any_of(&mut self, tops: &'a [QueuePath]) -> String {
        match tops {
            [] => "FALSE".into(),
            [top] => self.bind("substr(queue || '/', 1, length(?) + 1) = ? || '/'", Text(top.as_str())),
            _ => {
                let (first, second) = tops.split_at(tops.len() / 2);
                format!("({} OR {})", self.any_of(first), self.any_of(second))
            }
        }
    }

    fn bind(&mut self, condition: &str, value: Value<'a>) -> String {
        self.values.push(value);
        condition.replace('?', &format!("${}", self.values.len()))
    }
}
