//! `neap doctor`: whether the cluster really does what Neap relies on. It tries each thing, in a tenant of its own.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::Method;
use neap_api::Finding;
use neap_spec::{QueuePath, Time};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::api::{self, JSON};
use crate::objects::{self, PLACEHOLDER};
use crate::runner::Shared;
use crate::seen::Pod;

/// For a probe's pod, whose image may have to be pulled.
const PATIENCE: Duration = Duration::from_secs(40);
const ANY_PORT: u16 = 7070;
const REINSTALL: &str = "install Neap from its chart, or upgrade the release";

struct Doctor<'a> {
    shared: &'a Shared,
    /// Of two tenants.
    namespaces: [String; 2],
}

pub async fn examine(shared: &Shared) -> Vec<Finding> {
    let tenants: [QueuePath; 2] = [QueuePath::default(), "doctor".parse().unwrap_or_default()];
    let doctor = Doctor {
        shared,
        namespaces: tenants
            .each_ref()
            .map(|tenant| objects::namespace_of(tenant, &shared.config.settings.name)),
    };
    let opened =
        futures_util::future::try_join_all(tenants.iter().map(|tenant| shared.open_namespace(tenant))).await;
    let rights = Finding::of("rights", async { opened.and(doctor.rights().await) }.await, REINSTALL);
    if !rights.is_fine {
        return vec![rights];
    }
    let reached = doctor.probe().await;
    let outcome = |line: usize| {
        reached
            .as_ref()
            .map(|lines| lines.get(line).map_or("", String::as_str))
            .map_err(|error| anyhow!("{error:#}"))
    };
    let judge = |line, is_fine: fn(&str) -> bool, fine: &str, bad: &str| {
        outcome(line).and_then(|found| {
            is_fine(found).then(|| fine.to_string()).with_context(|| format!("{bad} ({found})"))
        })
    };
    vec![
        rights,
        Finding::of("admission", doctor.admission().await, REINSTALL),
        Finding::of(
            "DNS",
            judge(
                0,
                |found| found != "unknown",
                "pods find Services by name",
                "pods cannot find `kubernetes.default.svc`",
            ),
            "mend the cluster's DNS: executors find their driver by it",
        ),
        Finding::of(
            "courier",
            judge(1, |found| found == "open", "pods reach the server", "pods cannot reach `kubernetes.url`"),
            "set `kubernetes.url` to the server's Service, and let tenants' pods reach that",
        ),
        Finding::of(
            "network policy",
            judge(
                2,
                |found| found == "blocked",
                "one tenant's pods cannot reach another's",
                "it is not enforced: one tenant's pods can reach another's",
            ),
            "use a network plugin that enforces it; Spark's own ports are safe without, but those that tasks open are not",
        ),
    ]
}

impl Doctor<'_> {
    async fn rights(&self) -> Result<String> {
        let everywhere =
            [("pods", "list watch"), ("nodes", "list watch"), ("namespaces", "list watch create")];
        let in_tenants = [
            ("pods", "get create patch delete deletecollection"),
            ("pods/binding", "create"),
            ("pods/log", "get"),
            ("pods/status", "patch"),
            ("secrets", "create patch"),
            ("configmaps", "create patch"),
            ("services", "create patch"),
        ];
        let all = everywhere
            .map(|right| ("", right))
            .into_iter()
            .chain(in_tenants.map(|right| (&*self.namespaces[0], right)));
        let mut lacks = Vec::new();
        for (namespace, (what, verbs)) in all {
            let (resource, subresource) = what.split_once('/').unwrap_or((what, ""));
            for verb in verbs.split(' ') {
                let review = json!({"spec": {"resourceAttributes": {"namespace": namespace, "resource": resource, "subresource": subresource, "verb": verb}}});
                let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
                let answer: Value = self.shared.api.once(Method::POST, path, Some((JSON, &review))).await?;
                lacks.extend((answer["status"]["allowed"] != true).then(|| format!("{verb} {what}")));
            }
        }
        ensure!(lacks.is_empty(), "the server may not: {}", lacks.join(", "));
        Ok("the server may do all that it needs to".into())
    }

    /// It is not for Neap's own scheduling.
    fn pod(&self, tenant: usize, spec: Value) -> Value {
        let metadata = json!({"namespace": self.namespaces[tenant], "name": format!("doctor-{:x}", Time::now().0), "labels": {PLACEHOLDER: "doctor"}});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }

    async fn admission(&self) -> Result<String> {
        let (api, name) = (&self.shared.api, &self.shared.config.settings.name);
        for (what, field, value) in [
            ("the host's network", "hostNetwork", json!(true)),
            ("a node of its own choice", "nodeName", json!("any")),
        ] {
            let pod = self.pod(
                1,
                json!({"schedulerName": name, "containers": [{"name": "any", "image": "any"}], field: value}),
            );
            match api
                .once::<IgnoredAny>(
                    Method::POST,
                    &format!("{}?dryRun=All", api::pods(&self.namespaces[1])),
                    Some((JSON, &pod)),
                )
                .await
            {
                Ok(_) => bail!("a tenant's pod may have {what}"),
                Err(error) if error.is(403) || error.is(422) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok("a tenant's pod can neither take the host nor choose its node".into())
    }

    /// What a pod finds of DNS, of the server, and of another tenant's pod.
    async fn probe(&self) -> Result<Vec<String>> {
        let (image, url) = self
            .shared
            .config
            .settings
            .courier
            .as_ref()
            .context("`kubernetes.neap_image` is not set, so no pod can be asked")?;
        let url: reqwest::Url = url.parse()?;
        let server = format!(
            "{}:{}",
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or_default()
        );
        let spec = |errand: &[&str]| {
            let container = json!({"name": "probe", "image": image, "args": ([crate::courier::COMMAND].iter().chain(errand).collect::<Vec<_>>())});
            json!({"restartPolicy": "Never", "activeDeadlineSeconds": 3 * PATIENCE.as_secs(), "containers": [container]})
        };
        let mut made = Vec::new();
        let mut run = async |pod: Value, is_there: fn(&Pod) -> bool| {
            let id = self.shared.api.create::<Pod>(&pod).await?.id();
            made.push(id.clone());
            let wait = async {
                loop {
                    match self.shared.api.get::<Pod>(&objects::path(&id)).await? {
                        pod if is_there(&pod) => return anyhow::Ok(pod),
                        _ => tokio::time::sleep(Duration::from_millis(200)).await,
                    }
                }
            };
            tokio::time::timeout(PATIENCE, wait)
                .await
                .with_context(|| format!("a pod of `{image}` did not start"))?
        };
        let lines = async {
            // It listens on nothing: a refusal shows just as well that the packets arrive.
            let target = run(self.pod(0, spec(&["keep"])), |pod| pod.status.phase == "Running").await?;
            let other = std::net::SocketAddr::new(target.status.pod_ip.parse()?, ANY_PORT).to_string();
            let probe = run(
                self.pod(1, spec(&["probe", "kubernetes.default.svc:443", &server, &other])),
                Pod::has_ended,
            )
            .await?;
            let end =
                probe.status.container_statuses.first().and_then(|status| status.state.terminated.as_ref());
            anyhow::Ok(end.context("the probe did not run")?.message.lines().map(String::from).collect())
        };
        let lines = lines.await;
        for pod in made {
            self.shared.api.delete(&objects::path(&pod), &pod.uid, Some(1)).await?;
        }
        lines
    }
}
