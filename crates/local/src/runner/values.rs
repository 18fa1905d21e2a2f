//! A task's `values`: small files that it writes, which become text for later steps.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use neap_spec::{Name, limits};

use super::files::open_to_read;

pub type Values = BTreeMap<Name, String>;

fn ensure_small(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= limits::VALUE_BYTES,
        "its values are more than {} KiB together; pass large data as `outputs`",
        limits::VALUE_BYTES >> 10
    );
    Ok(())
}

/// With the rights of the calling thread. It blocks.
pub fn read_values(work: &Path, names: &[Name]) -> Result<Values> {
    let (mut values, mut total) = (Values::new(), 0);
    for name in names {
        if values.contains_key(name) {
            continue;
        }
        let (path, unreadable) = (work.join(name.as_str()), || format!("cannot read its value `{name}`"));
        let found = match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("it did not write its value `{name}`, as a file of that name in its directory")
            }
            found => found.with_context(unreadable)?,
        };
        ensure!(found.is_file(), "its value `{name}` must be a plain file, and no link, folder or pipe");
        let mut bytes = Vec::new();
        total += open_to_read(&path)
            .and_then(|file| file.take(limits::VALUE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .with_context(unreadable)?;
        ensure_small(total)?;
        let text = str::from_utf8(&bytes).ok().with_context(|| format!("its value `{name}` is not UTF-8"))?;
        values.insert(name.clone(), text.trim_start_matches('\u{feff}').trim().into());
    }
    Ok(values)
}

/// Whether these may be stored, shown, and given to processes.
pub fn check_values(values: &Values, names: &[Name], secrets: &[String]) -> Result<()> {
    let is_complete = names.iter().all(|name| values.contains_key(name));
    ensure!(is_complete && values.keys().all(|name| names.contains(name)), "these are not its values");
    ensure_small(values.values().map(String::len).sum())?;
    // A value has lost the white space around it, and so would a secret that is all of it.
    let secrets = secrets.iter().map(|secret| secret.trim()).filter(|secret| !secret.is_empty());
    for (name, value) in values {
        ensure!(!value.contains('\0'), "its value `{name}` holds a NUL character");
        ensure!(
            !secrets.clone().any(|secret| value.contains(secret)),
            "its value `{name}` holds one of its secrets; give the later step that secret instead"
        );
    }
    Ok(())
}
