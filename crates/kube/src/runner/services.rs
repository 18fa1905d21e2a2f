//! What only services need of the cluster: their instances' health, commands inside those, and removing what outlasts them.

use anyhow::{Context, Result, bail};
use axum::http::Method;
use futures_util::SinkExt;
use kube::api::AttachParams;
use neap_api::{ExecSession, Frame, TerminalSize};
use neap_model::{Health, Identity, Launch, PodId, Removal, Report};
use neap_spec::FullPath;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::Shared;
use crate::objects::{self, SERVICE};
use crate::seen::{Pod, condition};

/// As the kubelet's probes have it. `None` if it has none.
pub fn health(launch: &Launch, pod: &Pod) -> Option<Health> {
    let check = launch.instance.as_ref().and(launch.plan.serving.as_ref())?.readiness()?;
    let is_ready = condition(&pod.status.conditions, "Ready").is_some_and(|ready| ready.status == "True");
    Some(
        pod.status
            .pod_ip
            .parse()
            .ok()
            .filter(|_| is_ready)
            .map_or_else(|| Health::Unready(format!("{check} does not pass")), Health::Ready),
    )
}

impl Shared {
    /// Only an event tells that the kubelet has stopped a container. If nobody has asked it to, that was for its probe.
    pub(super) async fn failed_check(&self, launch: &Launch, pod: &PodId) -> Option<String> {
        let check = launch.instance.as_ref().and(launch.plan.serving.as_ref())?.health.as_ref()?;
        let path = format!(
            "/api/v1/namespaces/{}/events?fieldSelector=involvedObject.uid%3D{},reason%3DKilling",
            pod.namespace, pod.uid
        );
        let events: Value = self.api.once(Method::GET, &path, None).await.ok()?;
        let own = format!("spec.containers{{{}}}", objects::container(&launch.program)?);
        let is_own = |event: &Value| event["involvedObject"]["fieldPath"] == own;
        events["items"].as_array()?.iter().any(is_own).then(|| format!("{check} fails"))
    }

    pub(super) async fn remove_service(&self, path: FullPath, identity: Identity, removal: Removal) {
        let remove = async {
            self.open_namespace(&identity.tenant).await?;
            let namespace = objects::namespace_of(&identity.tenant, &self.config.settings.name);
            for kind in
                ["services"].into_iter().chain((removal == Removal::All).then_some("persistentvolumeclaims"))
            {
                let all = format!(
                    "/api/v1/namespaces/{namespace}/{kind}?labelSelector={SERVICE}%3D{}",
                    path.label_in(&identity.tenant)
                );
                self.api.call::<IgnoredAny>(Method::DELETE, &all, None).await?;
            }
            anyhow::Ok(())
        };
        match remove.await {
            Ok(()) => self.report(Report::Removed(path, removal)),
            Err(error) => tracing::warn!("what is left of {path} stays until the next start: {error:#}"),
        }
    }

    pub async fn exec(
        &self,
        launch: &Launch,
        ExecSession { command, terminal, input, output }: ExecSession,
    ) -> Result<u8> {
        let (pod, container) =
            launch.pod.as_ref().zip(objects::container(&launch.program)).context("it has no pod yet")?;
        let wishes = AttachParams::default()
            .container(container)
            .stdin(true)
            .tty(terminal.is_some())
            .stderr(terminal.is_none());
        let mut process = self.api.pods(&pod.namespace).exec(&pod.name, command, &wishes).await?;
        let (status, sizes) =
            (process.take_status().context("Kubernetes gives no status")?, process.terminal_size());
        let resize = |TerminalSize { rows, columns }| {
            let sizes = sizes.clone();
            async move {
                if let Some(mut sizes) = sizes {
                    _ = sizes.send(kube::api::TerminalSize { width: columns, height: rows }).await;
                }
            }
        };
        let ((stdin, stdout), stderr) =
            (process.stdin().zip(process.stdout()).context("Kubernetes gives no streams")?, process.stderr());
        let errors = async {
            match (stderr, terminal) {
                (Some(stderr), _) => Frame::send_all(stderr, Frame::Errors, &output).await,
                (_, Some(size)) => resize(size).await,
                _ => {}
            }
        };
        input
            .feed(stdin, resize, async {
                tokio::join!(Frame::send_all(stdout, Frame::Output, &output), errors)
            })
            .await;
        let status = status.await.context("its end was not seen")?;
        let causes = status.details.and_then(|details| details.causes).unwrap_or_default();
        match causes
            .into_iter()
            .find(|cause| cause.reason.as_deref() == Some("ExitCode"))
            .and_then(|cause| cause.message?.parse().ok())
        {
            Some(code) => Ok(code),
            None if status.status.as_deref() == Some("Success") => Ok(0),
            None => bail!("{}", status.message.unwrap_or_default()),
        }
    }
}
