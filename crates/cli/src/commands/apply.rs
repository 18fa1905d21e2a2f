//! `neap check`, `apply` and `delete`.

use std::path::PathBuf;

use anyhow::Result;
use neap_api::{Action, Applied, ApplyRequest, Document};
use neap_spec::Name;

use crate::arguments::{Apply, Format, Kind};
use crate::connection::Connection;
use crate::exit::{Status, bad_input};
use crate::manifests::{Loaded, Manifests, refuse_problems};
use crate::terminal::{self, counted};

pub fn check(paths: &[PathBuf], format: Format) -> Result<Status> {
    let mut manifests = Manifests::load(paths)?;
    manifests.check_as_a_server_would();
    let problems: Vec<_> = manifests.files.iter().flat_map(Loaded::located_problems).collect();
    if format == Format::Text {
        refuse_problems(&manifests.files)?;
    }
    terminal::report(format, &problems, |_| {
        let verdict = |loaded: &Loaded| {
            format!("{}: ok, {}\n", loaded.name, counted(loaded.file.manifests.len(), "manifest"))
        };
        manifests.files.iter().map(verdict).collect()
    })?;
    Ok(if problems.is_empty() { Status::Done } else { Status::BadInput })
}

pub async fn apply(Apply { files, dry_run, prune, set }: Apply, format: Format) -> Result<Status> {
    let folder = if let [folder] = &files[..] {
        folder.canonicalize().ok().filter(|path| path.is_dir())
    } else {
        None
    };
    let set = set.or_else(|| Some(Name::like(&folder?.file_name()?.to_string_lossy())));
    if prune && set.is_none() {
        return Err(bad_input("--prune must know what these belong to: give one folder, or --set NAME"));
    }
    let mut manifests = Manifests::load(&files)?;
    manifests.accept()?;
    let mut documents = Vec::new();
    for loaded in &manifests.files {
        for (_, manifest) in &loaded.file.manifests {
            let files = manifests.uploader.describe(manifest, &loaded.folder)?;
            documents.push(Document { manifest: serde_json::to_value(manifest)?, files });
        }
    }
    let connection = Connection::open()?;
    manifests.uploader.upload(&connection.client).await?;
    let sent: Vec<_> = manifests.all().map(|(origin, _)| origin).collect();
    let applied = connection.client.post("apply", &ApplyRequest { documents, dry_run, set, prune }).await;
    let applied: Vec<Applied> = applied.map_err(|error| manifests.locate(error, &sent))?;
    terminal::report(format, &applied, |applied| applied.iter().map(|one| describe(one, dry_run)).collect())
}

pub async fn delete(kind: Kind, names: &[String], format: Format) -> Result<Status> {
    if kind == Kind::Nodes {
        return Err(bad_input("a node cannot be deleted"));
    }
    let connection = Connection::open()?;
    let mut deleted = Vec::new();
    for name in names {
        if kind == Kind::Runs {
            name.parse::<neap_spec::RunId>().map_err(bad_input)?;
        }
        let one: Applied = connection.client.delete(&format!("{}/{name}", kind.plural())).await?;
        if format == Format::Text {
            terminal::print(describe(&one, false))?;
        }
        deleted.push(one);
    }
    match deleted.as_slice() {
        [one] => terminal::report(format, one, |_| String::new()),
        _ => terminal::report(format, &deleted, |_| String::new()),
    }
}

pub fn describe(applied: &Applied, dry_run: bool) -> String {
    let action = match applied.action {
        Action::Created => "created",
        Action::Updated => "updated",
        Action::Unchanged => "unchanged",
        Action::Deleted => "deleted",
    };
    let changes: String = applied.changes.iter().map(|change| format!("  {change}\n")).collect();
    format!("{} {} {}{action}\n{changes}", applied.kind, applied.name, if dry_run { "would be " } else { "" })
}
