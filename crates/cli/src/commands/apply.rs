//! `neap check`, `apply` and `delete`.

use std::path::PathBuf;

use anyhow::Result;
use neap_api::{Action, Applied, ApplyRequest, DeleteServiceQuery, Document};
use neap_spec::Name;

use crate::arguments::{Apply, Delete, Format, Kind};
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

pub async fn apply(Apply { files, dry_run, prune, set, wait }: Apply, format: Format) -> Result<Status> {
    let folder = if let [folder] = &files[..] {
        folder.canonicalize().ok().filter(|path| path.is_dir())
    } else {
        None
    };
    let set = set.or_else(|| Some(Name::like(&folder?.file_name()?.to_string_lossy())));
    if prune && set.is_none() {
        return Err(bad_input("--prune must know what these belong to: give one folder, or --set NAME"));
    }
    send(Manifests::load(&files)?, ApplyRequest { documents: Vec::new(), dry_run, set, prune }, wait, format)
        .await
}

/// `request` has no documents yet.
pub async fn send(
    mut manifests: Manifests,
    mut request: ApplyRequest,
    wait: bool,
    format: Format,
) -> Result<Status> {
    manifests.accept()?;
    for loaded in &manifests.files {
        for (_, manifest) in &loaded.file.manifests {
            let files = manifests.uploader.describe(manifest, &loaded.folder)?;
            request.documents.push(Document { manifest: serde_json::to_value(manifest)?, files });
        }
    }
    let connection = Connection::open()?;
    manifests.uploader.upload(&connection.client).await?;
    let sent: Vec<_> = manifests.all().map(|(origin, _)| origin).collect();
    let applied: Vec<Applied> =
        connection.client.post("apply", &request).await.map_err(|error| manifests.locate(error, &sent))?;
    terminal::report(format, &applied, |applied| {
        applied.iter().map(|one| describe(one, request.dry_run)).collect()
    })?;
    follow(&connection, if wait { &applied } else { &[] }).await
}

/// The rollouts of those that are services.
pub async fn follow(connection: &Connection, applied: &[Applied]) -> Result<Status> {
    let services = applied.iter().filter(|one| one.kind == "service" && one.action != Action::Deleted);
    super::rollouts::wait(connection, services.map(|one| (one.name.clone(), None))).await
}

pub async fn delete(Delete { kind, names, tree, data }: Delete, format: Format) -> Result<Status> {
    if (tree || data) && kind != Kind::Services {
        return Err(bad_input("--tree and --data are for services"));
    }
    if kind == Kind::Nodes {
        return Err(bad_input("a node cannot be deleted"));
    }
    let connection = Connection::open()?;
    let mut deleted = Vec::new();
    for name in &names {
        if kind == Kind::Runs {
            name.parse::<neap_spec::RunId>().map_err(bad_input)?;
        }
        let (client, query) = (&connection.client, DeleteServiceQuery { data });
        let some: Vec<Applied> = match kind {
            Kind::Services if tree => client.delete_with(&format!("trees/{name}"), &query).await?,
            Kind::Services => vec![client.delete_with(&format!("services/{name}"), &query).await?],
            _ => vec![client.delete(&format!("{}/{name}", kind.plural())).await?],
        };
        if format == Format::Text {
            some.iter().try_for_each(|one| terminal::print(describe(one, false)))?;
        }
        deleted.extend(some);
    }
    match deleted.as_slice() {
        [one] if !tree => terminal::report(format, one, |_| String::new()),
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
