//! An image's name, by Docker's rules. One that has been parsed is safe in a URL, and means nothing else to an engine.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;
use crate::problem::quoted;

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    written: String,
    /// With its registry.
    repository: String,
    /// A tag, or a digest.
    version: String,
}

impl Image {
    pub const HUB: &str = "docker.io";

    pub fn registry(&self) -> &str {
        self.repository.split('/').next().unwrap_or_default()
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn full_name(&self) -> String {
        format!("{}{}{}", self.repository, if self.version.contains(':') { '@' } else { ':' }, self.version)
    }
}

fn is_word(text: &str, is_letter: fn(&u8) -> bool, marks: &[u8]) -> bool {
    let is_plain = |byte: &u8| is_letter(byte) || byte.is_ascii_digit();
    text.as_bytes().first().is_some_and(is_plain)
        && text.bytes().all(|byte| is_plain(&byte) || marks.contains(&byte))
}

impl FromStr for Image {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let is_registry = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, path) =
            name.split_once('/').filter(|(first, _)| is_registry(first)).unwrap_or((Self::HUB, name));
        let registry = if registry == "index.docker.io" { Self::HUB } else { registry };
        let (host, port) = registry.split_once(':').unwrap_or((registry, "443"));
        let is_valid = text.len() <= 512
            && is_word(host, u8::is_ascii_alphabetic, b".-")
            && is_word(port, u8::is_ascii_digit, b"")
            && path.split('/').all(|part| is_word(part, u8::is_ascii_lowercase, b"._-"))
            && is_word(tag.trim_start_matches('_'), u8::is_ascii_alphabetic, b"._-")
            && digest.is_none_or(|digest| {
                digest.strip_prefix("sha256:").is_some_and(|hex| hex.parse::<crate::Digest>().is_ok())
            });
        if !is_valid {
            return Err(Invalid::new(format!("{} is not an image's name", quoted(text)))
                .hint("write it as `python:3.13` or `example.com/team/app:1`, with its path in lower case"));
        }
        let library = if registry == Self::HUB && !path.contains('/') { "library/" } else { "" };
        Ok(Self {
            written: text.into(),
            repository: format!("{registry}/{library}{path}"),
            version: digest.unwrap_or(tag).into(),
        })
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_completed_as_docker_does_or_refused() {
        let full = |text: &str| text.parse::<Image>().ok().map(|image| image.full_name());
        let digest = format!("sha256:{}", "0".repeat(64));
        assert_eq!(full("python").unwrap(), "docker.io/library/python:latest");
        assert_eq!(full("apache/spark:4.1.1-python3").unwrap(), "docker.io/apache/spark:4.1.1-python3");
        assert_eq!(
            full(&format!("localhost:5000/a:1@{digest}")).unwrap(),
            format!("localhost:5000/a@{digest}")
        );
        for text in
            ["", "Python", "a/../../containers", "a?all=1", "dir:/etc", "oci-archive:../a/b", "a:", "a@b"]
        {
            assert_eq!(full(text), None, "{text}");
        }
    }
}
