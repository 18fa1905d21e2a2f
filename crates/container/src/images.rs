//! Brings a task's image here.
//!
//! An engine lets anybody use what it has. So a tenant gets an image that is here only if it has pulled that
//! very image itself, with its own login or none, or if the settings share it.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use neap_spec::{Image, Progress};

use crate::Order;
use crate::credentials::Login;
use crate::engine::{Bytes, Engine, Pulling};

const BETWEEN_REPORTS: Duration = Duration::from_millis(100);

/// Returns its id. `receipt` is the tenant's file for this name, if it needs one.
pub async fn bring(
    engine: &Engine,
    image: &Image,
    receipt: Option<&Path>,
    order: &Order<'_>,
) -> Result<String> {
    let policy = order.launch.task().pod.as_ref().and_then(|pod| pod.pull_policy.as_deref());
    // Podman finds its own builds by their short names.
    let name = if receipt.is_some() { image.full_name() } else { image.to_string() };
    let is_theirs =
        |id: &String| receipt.is_none_or(|receipt| fs::read_to_string(receipt).is_ok_and(|had| had == *id));
    match (engine.image_id(&name).await?.filter(is_theirs), policy) {
        (Some(id), None | Some("IfNotPresent" | "Never")) => return Ok(id),
        (None, Some("Never")) if receipt.is_none() => {
            bail!("the image `{image}` is not here, and its `pull_policy` is Never")
        }
        (None, Some("Never")) => {
            bail!("this tenant has not pulled the image `{image}`, and its `pull_policy` is Never")
        }
        _ => {}
    }
    // Podman answers a pull of such a name with what it has.
    ensure!(
        receipt.is_none() || image.registry() != "localhost",
        "`{image}` is this machine's own; a server admin can add it to `containers.shared_images`"
    );
    pull(engine, image, order).await.with_context(|| format!("cannot pull the image `{image}`"))?;
    let id = engine.image_id(&image.full_name()).await?;
    let id = id.with_context(|| format!("the image `{image}` is not here after its pull"))?;
    if let Some(receipt) = receipt {
        receipt.parent().map(fs::create_dir_all).transpose()?;
        fs::write(receipt, &id)?;
    }
    Ok(id)
}

async fn pull(engine: &Engine, image: &Image, order: &Order<'_>) -> Result<()> {
    let show = |bytes| (order.show)(Progress { activity: format!("pulling {image}"), bytes });
    show(None);
    let login = match &order.pull_secret {
        Some(config) => Some(Login::from_secret(config, image)?),
        None if order.launch.plan.identity.account.is_some() => Some(Login::default()),
        None => Login::of_owner(&order.owners_environment, image).await?,
    };
    let is_podman = engine.podman().await?.is_some();
    let login = login.map(|login| login.header(is_podman)).transpose()?;
    let (mut layers, mut shown_at) = (HashMap::<String, Bytes>::new(), None::<Instant>);
    let count = |Pulling { id, status, progress_detail, .. }| {
        match (status.as_str(), layers.get_mut(&id)) {
            ("Downloading", _) => _ = layers.insert(id, progress_detail),
            ("Download complete", Some(layer)) => layer.current = layer.total,
            _ => return,
        }
        let sum = |part: fn(&Bytes) -> i64| layers.values().map(|layer| part(layer).max(0) as u64).sum();
        let (done, total): (u64, u64) = (sum(|layer| layer.current), sum(|layer| layer.total));
        if total > 0 && (done == total || shown_at.is_none_or(|at| at.elapsed() > BETWEEN_REPORTS)) {
            shown_at = Some(Instant::now());
            show(Some((done.min(total), total)));
        }
    };
    engine.pull((image.repository(), image.version()), login, count).await
}
