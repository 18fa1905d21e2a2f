//! An entry of `files`: where it comes from, and what becomes of it.
//!
//! As text it is its place, then `#` and whatever options differ from the usual: `data.zip#to=in&sha256=…`.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};

use super::{Digest, RelativePath, parts};
use crate::Invalid;
use crate::problem::quoted;
use crate::read::{Field, Read};

const ARCHIVES: [&str; 4] = [".zip", ".tar", ".tar.gz", ".tgz"];
const OTHER_ARCHIVES: [&str; 6] = [".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".tzst"];

/// A file or folder on the submitter's disk or at a URL, as the manifest names it. The server never opens it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source {
    written: String,
    options: Options,
    path: Option<RelativePath>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Options {
    to: Option<String>,
    sha256: Option<Digest>,
    unpack: Option<bool>,
    executable: bool,
}

fn is_url(written: &str) -> bool {
    written.contains("://")
}

/// The last part of its path.
fn name(written: &str) -> String {
    let last = |path| parts(path).next_back().unwrap_or_default();
    match written.split_once("://") {
        None => last(written).into(),
        Some(("s3", rest)) => last(rest).into(),
        Some((_, rest)) => {
            let path = rest.split(['?', '#']).next().and_then(|rest| Some(rest.split_once('/')?.1));
            let decoded = percent_decode_str(path.unwrap_or_default()).decode_utf8_lossy();
            parts(&decoded).next_back().unwrap_or_default().into()
        }
    }
}

fn has_ending(written: &str, endings: &[&str]) -> bool {
    let name = name(written).to_lowercase();
    !written.ends_with('/') && endings.iter().any(|ending| name.ends_with(ending))
}

fn check_url(url: &str) -> Result<(), Invalid> {
    let Some((scheme, rest)) = url.split_once("://") else { return Ok(()) };
    let host = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let refuse = |fault: &str, hint: &str| Err(Invalid::new(format!("this URL {fault}")).hint(hint));
    match scheme {
        _ if host.contains('@') => refuse(
            "holds a password, which would be stored and shown",
            "download the file first, and name it on disk",
        ),
        _ if host.is_empty() || scheme == "s3" && !rest.contains('/') => {
            refuse("names no file", "write it as `https://HOST/FILE` or `s3://BUCKET/FILE`")
        }
        "http" | "https" if rest.contains('#') => {
            refuse("has an unknown option", "after `#` come `sha256=`, `to=`, `unpack=` and `executable=`")
        }
        "http" | "https" | "s3" => Ok(()),
        _ => {
            refuse("is of a kind that `files` does not take", "use `https://`, `http://`, `s3://` or a path")
        }
    }
}

impl Source {
    fn new(written: &str, mut options: Options) -> Result<Self, Invalid> {
        check_url(written)?;
        let (name, is_archive) = (name(written), has_ending(written, &ARCHIVES));
        if has_ending(written, &OTHER_ARCHIVES) {
            if options.unpack != Some(false) {
                return Err(Invalid::new(format!("Neap cannot unpack {}", quoted(&name)))
                    .hint("use zip, tar or tar.gz, or take it as it is with `{from: FILE, unpack: false}`"));
            }
        } else {
            options.unpack.take_if(|unpack| *unpack == is_archive);
        }
        if options.to.as_ref().is_some_and(|to| to.is_empty() || to.contains(['#', '&'])) {
            return Err(Invalid::new("`to` cannot be empty, or hold `#` or `&`").hint("choose another path"));
        }
        let nameless = |_| {
            let hint = if is_url(written) {
                "name it with `{from: URL, to: NAME}`"
            } else {
                "end the path with a name"
            };
            Invalid::new(format!("{} names no file or folder", quoted(written))).hint(hint)
        };
        let is_top = |path: &str| path.starts_with('.') && parts(path).next().is_none();
        let unpacks = options.unpack.unwrap_or(is_archive);
        let path = match options.to.as_deref() {
            Some(to) if unpacks || to.ends_with('/') && !written.ends_with('/') => {
                let folder = if is_top(to) { ".".into() } else { to.parse::<RelativePath>()?.0 };
                Some(format!("{folder}/{}", if name.is_empty() { "download" } else { &name }).parse()?)
            }
            Some(to) if is_top(to) => None,
            Some(to) => Some(to.parse()?),
            None if is_url(written) => Some(name.parse().map_err(nameless)?),
            None if is_top(written) => None,
            // A path that leads out of the manifest's folder keeps only its last part.
            None => Some(written.parse().or_else(|_| name.parse()).map_err(nameless)?),
        };
        Ok(Self { written: written.into(), options, path })
    }

    /// A file that is laid as it is, whatever its name.
    pub(crate) fn packed(path: &str) -> Result<Self, Invalid> {
        Self::new(path, Options { unpack: Some(false), ..Options::default() })
    }

    /// Its path or URL.
    pub fn as_str(&self) -> &str {
        &self.written
    }

    pub fn is_url(&self) -> bool {
        is_url(&self.written)
    }

    pub fn sha256(&self) -> Option<&Digest> {
        self.options.sha256.as_ref()
    }

    pub fn is_executable(&self) -> bool {
        self.options.executable
    }

    /// Unless it turns out to be a folder.
    pub fn is_unpacked(&self) -> bool {
        self.options.unpack.unwrap_or_else(|| has_ending(&self.written, &ARCHIVES))
    }

    /// Where it lies in the task's directory. `None` for `.` and for an archive, which may share a folder with others.
    pub fn destination(&self) -> Option<&RelativePath> {
        self.path.as_ref().filter(|_| !self.is_unpacked())
    }

    /// The `path` of its upload if it is one file, or else of the one that is at `inside` in it.
    pub fn path_of(&self, inside: Option<&str>) -> Result<RelativePath, Invalid> {
        let top = self.path.as_ref().map(RelativePath::as_str);
        match inside {
            None => top.map_or_else(|| name(&self.written), String::from).parse(),
            Some(inside) => format!("{}/{inside}", top.unwrap_or(".")).parse(),
        }
    }
}

impl Options {
    /// `None` if it is something else, such as the rest of a file's name.
    fn parse(text: &str) -> Option<Result<Self, Invalid>> {
        let mut options = Self::default();
        for option in text.split('&') {
            match option.split_once('=')? {
                ("to", to) => options.to = Some(to.into()),
                ("unpack", unpack) => options.unpack = Some(unpack.parse().ok()?),
                ("executable", executable) => options.executable = executable.parse().ok()?,
                ("sha256", digest) => match digest.parse() {
                    Ok(digest) => options.sha256 = Some(digest),
                    Err(invalid) => return Some(Err(invalid)),
                },
                _ => return None,
            }
        }
        Some(Ok(options))
    }
}

impl FromStr for Source {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.rsplit_once('#').and_then(|(written, options)| Some((written, Options::parse(options)?))) {
            Some((written, options)) => Self::new(written, options?),
            None => Self::new(text, Options::default()),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Options { to, sha256, unpack, executable } = &self.options;
        let options = [
            to.as_ref().map(|to| format!("to={to}")),
            sha256.as_ref().map(|digest| format!("sha256={digest}")),
            unpack.map(|unpack| format!("unpack={unpack}")),
            executable.then(|| "executable=true".into()),
        ];
        f.write_str(&self.written)?;
        let marks = std::iter::once('#').chain(std::iter::repeat('&'));
        marks.zip(options.iter().flatten()).try_for_each(|(mark, option)| write!(f, "{mark}{option}"))
    }
}

impl Read for Source {
    fn read(field: &Field) -> Option<Self> {
        if field.entry_count().is_none() {
            return field.accept(String::read(field)?.parse());
        }
        let mut fields = field.fields()?;
        let written: Option<String> = fields.required("from", "https://example.com/data.zip");
        let options = Options {
            to: fields.optional("to"),
            sha256: fields.optional("sha256"),
            unpack: fields.optional("unpack"),
            executable: fields.or_default("executable"),
        };
        fields.finish(&[]);
        // By way of its text, since that is what is stored.
        field.accept(Self::new(&written?, options).and_then(|source| source.to_string().parse()))
    }
}

impl Serialize for Source {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl utoipa::PartialSchema for Source {
    fn schema() -> RefOr<Schema> {
        let examples = ["extract.py", "https://example.com/data.zip#to=data"];
        ObjectBuilder::new().schema_type(Type::String).examples(examples).into()
    }
}

impl utoipa::ToSchema for Source {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_source_has_a_place_and_comes_back_from_its_text() {
        for (text, path, is_unpacked) in [
            ("lib/a.py", "lib/a.py", false),
            ("../x/A.ZIP", "A.ZIP", true),
            ("lib/a.tgz#to=.", "a.tgz", true),
            ("a.zip#to=in/deep", "in/deep/a.zip", true),
            ("a.zip#unpack=false", "a.zip", false),
            ("a.whl", "a.whl", false),
            ("notes#1.txt", "notes#1.txt", false),
            ("lib/a.py#to=.", "a.py", false),
            ("lib/a.py#to=bin/", "bin/a.py", false),
            ("https://host/v1/my%20data.tar.gz?key=a.csv", "my data.tar.gz", true),
            ("https://host/%2e%2e%2fup", "up", false),
            ("https://host/?id=7#to=in&unpack=true", "in/download", true),
            ("s3://lake/raw/a.csv#to=b.csv", "b.csv", false),
        ] {
            let source: Source = text.parse().unwrap();
            assert_eq!(
                (source.path_of(None).unwrap().as_str(), source.is_unpacked()),
                (path, is_unpacked),
                "{text}"
            );
            assert_eq!(source.to_string(), text);
        }
    }

    #[test]
    fn what_cannot_be_fetched_or_laid_is_refused() {
        for (text, reason) in [
            ("ftp://host/a", "does not take"),
            ("https://ann:secret@host/a", "password"),
            ("https://host/", "names no file"),
            ("https://host/a#md5=00", "unknown option"),
            ("a#sha256=00", "not a SHA-256"),
            ("a.zip#to=../up", "not a path inside"),
            ("a#to=/etc/a", "not a path inside"),
            ("a.tar.xz", "cannot unpack"),
        ] {
            let refusal = text.parse::<Source>().unwrap_err().to_string();
            assert!(refusal.contains(reason), "{text}: {refusal}");
        }
    }
}
