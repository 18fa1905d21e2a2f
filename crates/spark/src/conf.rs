//! Spark's settings, each with where it came from, and read as Spark reads them.

use indexmap::IndexMap;
use neap_spec::{Invalid, Memory, Problem, Sourced};

/// The origin of what anybody else may override.
const DEFAULT: &str = "Neap's default";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conf(pub IndexMap<String, Sourced>);

/// A file such as `spark-defaults.conf`, which is UTF-8 and whose values are trimmed.
pub fn parse_properties(bytes: &[u8]) -> Result<Vec<(String, String)>, Invalid> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(Invalid::new("it is not UTF-8 text").hint("save it as UTF-8"));
    }
    let mut properties = Vec::new();
    let read = java_properties::PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8)
        .read_into(|name, value| properties.push((name, value.trim_matches([' ', '\t']).to_string())));
    read.map(|()| properties).map_err(|error| Invalid::new(error.to_string()))
}

/// A whole number and a binary suffix, in any case. Spark takes neither `4Gi` nor `1.5g`.
fn parse_size(text: &str, bare_unit: &str) -> Option<Memory> {
    let text = text.to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = if unit.is_empty() { bare_unit } else { unit };
    let power =
        ["b", "kb", "mb", "gb", "tb", "pb"].iter().position(|known| [*known, &known[..1]].contains(&unit))?;
    number.parse::<u64>().ok()?.checked_mul(1 << (10 * power)).filter(|bytes| *bytes <= 8 << 50).map(Memory)
}

pub(crate) fn mebibytes(memory: Memory) -> String {
    format!("{}m", memory.0 >> 20)
}

impl Conf {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|setting| setting.value.as_str())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, setting)| (name.as_str(), setting.value.as_str()))
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
    }

    pub fn set(&mut self, name: &str, value: impl ToString, origin: &str) {
        self.0.insert(name.into(), Sourced { value: value.to_string(), origin: origin.into() });
    }

    pub fn set_all<N: AsRef<str>>(
        &mut self,
        settings: impl IntoIterator<Item = (N, impl ToString)>,
        origin: &str,
    ) {
        settings.into_iter().for_each(|(name, value)| self.set(name.as_ref(), value, origin));
    }

    pub fn set_default(&mut self, name: &str, value: impl ToString) {
        self.set_beneath(name, value, DEFAULT);
    }

    /// Where nobody but Neap has said anything.
    pub fn set_beneath(&mut self, name: &str, value: impl ToString, origin: &str) {
        if self.0.get(name).is_none_or(|setting| setting.origin == DEFAULT) {
            self.set(name, value, origin);
        }
    }

    /// To the end of a list that commas part.
    pub fn append(&mut self, name: &str, item: &str, origin: &str) {
        match self.0.get_mut(name).filter(|list| !list.value.is_empty()) {
            Some(list) if list.origin.ends_with(origin) => list.value += &format!(",{item}"),
            Some(list) => {
                (list.value, list.origin) =
                    (format!("{},{item}", list.value), format!("{} and {origin}", list.origin))
            }
            None => self.set(name, item, origin),
        }
    }

    fn read<T>(
        &self,
        name: &str,
        example: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Problem> {
        let refusal = |setting: &Sourced| {
            let message =
                format!("`{name}` cannot be `{}` (from {})", setting.value.escape_debug(), setting.origin);
            Invalid::new(message)
                .hint(format!("write it as {example}, with no template"))
                .at(["spark", "conf", name])
        };
        self.0
            .get(name)
            .map(|setting| parse(setting.value.trim()).ok_or_else(|| refusal(setting)))
            .transpose()
    }

    pub(crate) fn count(&self, name: &str, least: u32) -> Result<Option<u32>, Problem> {
        let parse = |text: &str| text.parse::<i32>().ok()?.try_into().ok().filter(|count| *count >= least);
        self.read(name, "`2`", parse)
    }

    pub(crate) fn memory(&self, name: &str) -> Result<Option<Memory>, Problem> {
        self.read(name, "`512m` or `4g`", |text| parse_size(text, "m"))
    }

    pub(crate) fn factor(&self, name: &str) -> Result<Option<f64>, Problem> {
        self.read(name, "`0.2`", |text| text.parse().ok().filter(|factor| (0.0..=100.0).contains(factor)))
    }

    pub(crate) fn off_heap(&self) -> Result<Memory, Problem> {
        let size = self.read("spark.memory.offHeap.size", "`512m` or `4g`", |text| parse_size(text, "b"))?;
        Ok(size.filter(|_| self.is_true("spark.memory.offHeap.enabled")).unwrap_or_default())
    }
}
