//! Where a PostgreSQL is, and how far to trust it. Nothing here ever shows the password.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use neap_tls::Trust;
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::session::with_causes;
use crate::{Error, Result};

const EXAMPLE: &str = "write it as `postgres://USER:PASSWORD@HOST:5432/DATABASE`";
/// The URL's own come later, and win.
const DEFAULTS: &str = "application_name=neap&connect_timeout=3&tcp_user_timeout=10000\
    &keepalives_idle=10&keepalives_interval=3&keepalives_retries=3";

#[derive(Clone)]
pub struct PostgresUrl {
    config: Arc<Config>,
    check: Check,
    /// The system's, if there is no file.
    authorities: Option<PathBuf>,
}

/// Of the database's certificate.
#[derive(Clone, Copy, PartialEq)]
enum Check {
    Nothing,
    Authority,
    AuthorityAndName,
}

impl FromStr for PostgresUrl {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        let unfit = |why: &str| Error::Unfit(format!("the database's URL {why}"));
        let url = url.trim();
        let rest = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"));
        let rest = rest.ok_or_else(|| unfit(&format!("is not PostgreSQL's; {EXAMPLE}")))?;
        // Otherwise a part of the password would be taken for a name, and shown.
        let (account, place) = rest.split_once('@').unwrap_or(("", rest));
        if place.contains('@') || account.contains('?') {
            return Err(unfit("has a stray `@` or `?`; in a password, write them as `%40` and `%3F`"));
        }

        // The driver knows neither `sslrootcert` nor the modes that verify.
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut others, mut mode, mut file) = (vec![DEFAULTS], None, None);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = Some(value),
                Some(("sslrootcert", value)) => file = Some(percent_decode_str(value).decode_utf8_lossy()),
                _ => others.push(pair),
            }
        }
        let config = format!("{base}?{}", others.join("&")).parse::<Config>();
        let mut config = config.map_err(|error| unfit(&format!("is wrong: {}", with_causes(&error))))?;
        if config.get_hosts().is_empty() {
            return Err(unfit(&format!("names no host; {EXAMPLE}")));
        }
        let (mode, check) = match (mode, &file) {
            (Some("disable"), _) => (SslMode::Disable, Check::Nothing),
            (None | Some("prefer"), None) => (SslMode::Prefer, Check::Nothing),
            (Some("require"), None) => (SslMode::Require, Check::Nothing),
            (Some("prefer"), Some(_)) => (SslMode::Prefer, Check::Authority),
            (Some("require" | "verify-ca"), Some(_)) => (SslMode::Require, Check::Authority),
            (Some("verify-full"), _) | (None, Some(_)) => (SslMode::Require, Check::AuthorityAndName),
            (Some("verify-ca"), None) => return Err(unfit("needs `sslrootcert=FILE` for `verify-ca`")),
            (Some(_), _) => {
                return Err(unfit(
                    "has an unknown `sslmode`; use disable, prefer, require, verify-ca or verify-full",
                ));
            }
        };
        config.ssl_mode(mode);
        Ok(Self { config: config.into(), check, authorities: file.map(|file| file.as_ref().into()) })
    }
}

impl PostgresUrl {
    pub(super) fn config(&self) -> &Config {
        &self.config
    }

    /// Read for each connection, so that a renewed file needs no restart.
    pub(super) fn tls(&self) -> Result<MakeRustlsConnect> {
        if self.check == Check::Nothing {
            return Ok(MakeRustlsConnect::new(Trust::Anyone.client()));
        }
        let file = self.authorities.as_deref();
        let authorities = neap_tls::authorities(file).map_err(|error| {
            let source = file.map_or("the system's authorities".into(), |file| file.display().to_string());
            Error::Unfit(format!("cannot read {source}, for `sslrootcert`: {error}"))
        })?;
        let trust = Trust::SignedBy { authorities, checks_name: self.check == Check::AuthorityAndName };
        Ok(MakeRustlsConnect::new(trust.client()))
    }
}

/// Without the password and the options.
impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ports = self.config.get_ports().iter().chain(std::iter::repeat(&5432));
        let hosts = self.config.get_hosts().iter().zip(ports).map(|(host, port)| match host {
            Host::Tcp(name) if name.contains(':') => format!("[{name}]:{port}"),
            Host::Tcp(name) => format!("{name}:{port}"),
            Host::Unix(path) => format!("{}:{port}", path.to_string_lossy().replace('/', "%2F")),
        });
        let user = self.config.get_user().map(|user| format!("{user}@")).unwrap_or_default();
        let (hosts, name) =
            (hosts.collect::<Vec<_>>().join(","), self.config.get_dbname().unwrap_or_default());
        write!(f, "postgres://{user}{hosts}/{name}")
    }
}

impl fmt::Debug for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_url_nor_its_refusal_shows_the_password() {
        for (url, expected) in [
            ("postgres://ann:hunter2@db/neap?sslmode=verify-full", "postgres://ann@db:5432/neap"),
            ("postgresql://a:1,[::1]:2/neap?password=hunter2", "postgres://a:1,[::1]:2/neap"),
            ("postgres://ann:x@hunter2@db/neap", "stray `@`"),
            ("postgres://db/neap?password=hunter2@x", "stray `@`"),
            ("postgres://ann:hunter2", "`port`"),
            ("mysql://ann:hunter2@db/neap", "is not PostgreSQL's"),
            ("postgres://ann:hunter2@/neap", "names no host"),
            ("postgres://ann:hunter2@db/neap?sslmode=on", "unknown `sslmode`"),
            ("postgres://ann:hunter2@db/neap?sslmode=verify-ca", "needs `sslrootcert"),
            ("postgres://ann:hunter2@db/neap?colour=red", "`colour`"),
        ] {
            let shown =
                url.parse::<PostgresUrl>().map_or_else(|error| error.to_string(), |url| format!("{url:?}"));
            assert!(shown.contains(expected) && !shown.contains("hunter2"), "{shown}");
        }
    }
}
