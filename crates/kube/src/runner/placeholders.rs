//! Asks autoscalers for nodes. Cluster Autoscaler and Karpenter act on a pod that has no node and whose `PodScheduled`
//! is false for the reason `Unschedulable`, whoever its scheduler is. A task that waits has no pod, so these stand in.

use std::sync::Arc;
use std::time::Duration;

use axum::http::Method;
use neap_model::{PodId, Wish};
use neap_spec::{QueuePath, Time};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::watch;

use super::Shared;
use crate::api::{self, Api};
use crate::objects::{self, PLACEHOLDER};
use crate::seen::Pod;

pub async fn mark_unscheduled(api: &Api, pod: &PodId, reason: &str, message: &str) -> api::Result<()> {
    let condition = json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": message, "lastTransitionTime": format!("{:.0}", Time::now().timestamp())});
    api.patch(
        &format!("{}/status", objects::path(pod)),
        &json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}),
    )
    .await
}

pub async fn keep(shared: Arc<Shared>, mut wishes: watch::Receiver<Vec<Wish>>) {
    let mut standing = None;
    while wishes.changed().await.is_ok() {
        let mut wanted = wishes.borrow_and_update().clone();
        while let Err(error) = bring_about(&shared, &mut standing, wanted).await {
            tracing::warn!("cannot ask for nodes yet: {error:#}");
            tokio::time::sleep(Duration::from_secs(10)).await;
            (standing, wanted) = (None, wishes.borrow_and_update().clone());
        }
    }
}

/// `standing` is `None` while an earlier server's may be there.
async fn bring_about(
    shared: &Shared,
    standing: &mut Option<Vec<(Wish, PodId)>>,
    mut wanted: Vec<Wish>,
) -> anyhow::Result<()> {
    let (api, settings, tenant) = (&shared.api, &shared.config.settings, QueuePath::default());
    let namespace = objects::namespace_of(&tenant, &settings.name);
    if standing.is_none() {
        shared.open_namespace(&tenant).await?;
        api.call::<IgnoredAny>(
            Method::DELETE,
            &format!("{}?labelSelector={PLACEHOLDER}", api::pods(&namespace)),
            None,
        )
        .await?;
    }
    let standing = standing.get_or_insert_default();
    let is_spare = |(wish, _): &mut (Wish, PodId)| {
        wanted.iter().position(|other| other == wish).map(|at| wanted.swap_remove(at)).is_none()
    };
    for (_, pod) in standing.extract_if(.., is_spare).collect::<Vec<_>>() {
        api.delete(&objects::path(&pod), &pod.uid, None).await?;
    }
    for wish in wanted {
        let name = format!("placeholder-{:x}", Time::now().0);
        let pod = api.create::<Pod>(&objects::placeholder(&wish, (&namespace, &name), settings)).await?.id();
        mark_unscheduled(
            api,
            &pod,
            "Unschedulable",
            &format!("a task waits for a node of the pool {}", wish.pool.name),
        )
        .await?;
        standing.push((wish, pod));
    }
    Ok(())
}
