//! The folders that stay with stateful instances. These calls block.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::Path;

use anyhow::Result;
use neap_container::image_of;
use neap_model::Launch;

use super::tenants;

/// If it has one, and that is missing. Only the server can write above it, so no account can put a link in its place.
pub fn make(launch: &Launch) -> Result<()> {
    let Some(volume) =
        launch.instance.as_ref().and_then(|instance| instance.volume.as_deref()).map(Path::new)
    else {
        return Ok(());
    };
    if volume.exists() {
        return Ok(());
    }
    tenants::make_passage(volume.parent().unwrap_or(volume))?;
    // It gets its name last, so that a crash leaves none with the wrong owner.
    let unfinished = volume.with_extension("new");
    DirBuilder::new().recursive(true).mode(0o700).create(&unfinished)?;
    match &launch.plan.identity.account {
        Some(account) => chown(&unfinished, Some(account.uid), Some(account.gid))?,
        // Only its image knows who it runs as, and nobody else can enter the home.
        None if image_of(launch).is_some() => {
            fs::set_permissions(&unfinished, Permissions::from_mode(0o777))?
        }
        None => {}
    }
    fs::rename(unfinished, volume)?;
    Ok(volume.ancestors().take(4).try_for_each(|folder| File::open(folder)?.sync_all())?)
}
