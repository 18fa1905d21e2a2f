//! Spark's settings, each with where it came from, and read as Spark reads them.

use indexmap::IndexMap;
use java_properties::{LineContent, PropertiesIter};
use neap_spec::{Cpu, Invalid, Memory, Problem, Runtime, Sourced};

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
    // Without an end to its last line, the parser would lose a setting that ends in a backslash.
    let text = text.replace("\r\n", "\n").replace('\r', "\n") + "\n";
    let is_comment = |number: usize| {
        text.lines()
            .nth(number.saturating_sub(1))
            .is_some_and(|line| line.trim_start().starts_with(['#', '!']))
    };
    let is_blank = |c: char| c <= ' ' && !matches!(c, '\r' | '\n');
    let mut properties = Vec::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        let line = match line {
            Ok(line) => line,
            // Java reads no escapes in a comment, such as one with `C:\users`.
            Err(error) if error.line_number().is_some_and(is_comment) => continue,
            Err(error) => {
                let message =
                    format!("line {} has a `\\u` that is no character", error.line_number().unwrap_or(0));
                return Err(
                    Invalid::new(message).hint("write the character itself, or `\\\\` for a backslash")
                );
            }
        };
        let number = line.line_number();
        let LineContent::KVPair(name, value) = line.consume_content() else { continue };
        // Pasted from a web page, it would make the value a part of the name.
        if name.trim_start().starts_with("spark.")
            && name.contains(|c: char| c.is_whitespace() && !c.is_ascii())
        {
            let message = format!("line {number} has a no-break or wide space at a setting's name");
            return Err(Invalid::new(message).hint("type an ordinary space"));
        }
        properties.push((name, value.trim_matches(is_blank).to_string()));
    }
    Ok(properties)
}

pub(crate) fn write_properties<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = java_properties::PropertiesWriter::new_with_encoding(&mut bytes, encoding_rs::UTF_8);
    let written = settings.into_iter().try_for_each(|(name, value)| writer.write(name, value));
    written.and_then(|()| writer.finish()).expect("memory takes any write");
    bytes
}

/// A whole number and a binary suffix, in any case. Spark takes neither `4Gi` nor `1.5g`, and requests whole MiB.
fn parse_size(text: &str, bare_unit: &str) -> Option<Memory> {
    let text = text.to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = if unit.is_empty() { bare_unit } else { unit };
    let power =
        ["b", "kb", "mb", "gb", "tb", "pb"].iter().position(|known| [*known, &known[..1]].contains(&unit))?;
    let bytes = number.parse::<u64>().ok()?.checked_mul(1 << (10 * power))?;
    (bytes <= 8 << 50).then_some(Memory::mib(bytes >> 20))
}

/// A heap that a field gives is written in MiB, whatever it was given in.
pub(crate) fn is_same(given: &str, other: &str) -> bool {
    given == other || parse_size(other, "").is_some_and(|size| mebibytes(size) == given)
}

pub(crate) fn mebibytes(memory: Memory) -> String {
    format!("{}m", memory.0 >> 20)
}

impl Conf {
    /// With the name that it was given under, which may be an old one.
    fn find(&self, name: &str) -> Option<(&String, &Sourced)> {
        let by_former_name = || Runtime::former_names(name).find_map(|former| self.0.get_key_value(&former));
        self.0.get_key_value(name).or_else(by_former_name)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.find(name).map(|(_, setting)| setting.value.as_str())
    }

    pub(crate) fn is_locked(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|setting| setting.origin.ends_with(", locked"))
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

    /// Over anything but a lock.
    pub(crate) fn insist(&mut self, name: &str, value: impl ToString, origin: &str) {
        if !self.is_locked(name) {
            self.set(name, value, origin);
        }
    }

    pub fn set_default(&mut self, name: &str, value: impl ToString) {
        self.set_beneath(name, value, DEFAULT);
    }

    /// Where nobody but Neap has said anything.
    pub fn set_beneath(&mut self, name: &str, value: impl ToString, origin: &str) {
        if self.find(name).is_none_or(|(_, setting)| setting.origin == DEFAULT) {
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
        let refusal = || self.refusal(name, format!("write it as {example}, with no template"));
        self.get(name).map(|value| parse(value.trim()).ok_or_else(refusal)).transpose()
    }

    /// Of a setting that is there.
    pub(crate) fn refusal(&self, name: &str, hint: String) -> Problem {
        let (name, value, origin) = self
            .find(name)
            .map_or((name, "", DEFAULT), |(name, setting)| (name, &setting.value, &setting.origin));
        let message = format!("`{name}` cannot be `{}` (from {origin})", value.escape_debug());
        Invalid::new(message).hint(hint).at(["spark", "conf", name])
    }

    /// For one that bears on size: a template that is filled later must not pass for `false`.
    pub(crate) fn switch(&self, name: &str) -> Result<bool, Problem> {
        Ok(self.read(name, "`true` or `false`", |text| text.to_lowercase().parse().ok())?.unwrap_or(false))
    }

    pub(crate) fn count(&self, name: &str, least: u32) -> Result<Option<u32>, Problem> {
        let parse = |text: &str| text.parse::<i32>().ok()?.try_into().ok().filter(|count| *count >= least);
        self.read(name, "`2`", parse)
    }

    pub(crate) fn memory(&self, name: &str) -> Result<Option<Memory>, Problem> {
        self.read(name, "`512m` or `4g`", |text| parse_size(text, "m"))
    }

    /// `role` is `driver` or `executor`.
    pub(crate) fn heap(&self, role: &str) -> Result<Option<Memory>, Problem> {
        let parse = |text: &str| parse_size(text, "m").filter(|heap| heap.0 > 0);
        self.read(&format!("spark.{role}.memory"), "`512m` or `4g`", parse)
    }

    pub(crate) fn cpu(&self, name: &str) -> Result<Option<Cpu>, Problem> {
        self.read(name, "`0.5` or `500m`", |text| text.parse().ok().filter(|cpu: &Cpu| cpu.0 > 0))
    }

    pub(crate) fn factor(&self, name: &str) -> Result<Option<f64>, Problem> {
        self.read(name, "`0.2`", |text| text.parse().ok().filter(|factor| (0.0..=100.0).contains(factor)))
    }

    pub(crate) fn off_heap(&self) -> Result<Memory, Problem> {
        let size = self.read("spark.memory.offHeap.size", "`512m` or `4g`", |text| parse_size(text, "b"))?;
        let is_enabled = self.switch("spark.memory.offHeap.enabled")?;
        Ok(size.filter(|_| is_enabled).unwrap_or_default())
    }
}
