//! What the runner, its attempts and the server's routes all use.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_model::{AttemptId, Launch, Program, Report};
use neap_spark::secrecy::{HIDDEN, shown};
use neap_spec::{FullPath, LaunchReport, QueuePath, Sourced};
use serde_json::Value;
use tokio::sync::OnceCell;
use tokio::sync::mpsc::UnboundedSender;

use super::Config;
use super::shelf::Shelf;
use crate::api::Api;
use crate::objects::{self, Made, Maker, SCHEDULER, TENANT};
use crate::seen::Namespace;

/// How often a new namespace's objects are tried, while the server's rights there reach every API server.
const TRIES: u32 = 50;

pub struct Shared {
    pub config: Config,
    pub api: Api,
    pub shelf: Shelf,
    reports: UnboundedSender<Report>,
    launches: Mutex<HashMap<AttemptId, Arc<Launch>>>,
    namespaces: Mutex<HashMap<QueuePath, Arc<OnceCell<()>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Shared {
    pub(super) fn new(config: Config, api: Api, reports: UnboundedSender<Report>) -> Self {
        let shelf = Shelf { places: config.places.clone(), bucket: config.blobs.bucket().cloned() };
        Self { config, api, shelf, reports, launches: Mutex::default(), namespaces: Mutex::default() }
    }

    pub fn report(&self, report: Report) {
        _ = self.reports.send(report);
    }

    pub fn launch(&self, attempt: AttemptId) -> Option<Arc<Launch>> {
        lock(&self.launches).get(&attempt).cloned()
    }

    pub(super) fn launches(&self) -> MutexGuard<'_, HashMap<AttemptId, Arc<Launch>>> {
        lock(&self.launches)
    }

    pub fn pass(&self, attempt: &str) -> String {
        neap_blobs::digest_of(format!("courier {attempt} {}", self.config.key)).to_string()
    }

    /// It is set up again when it is next needed.
    pub(super) fn forget_namespace(&self, tenant: &QueuePath) {
        lock(&self.namespaces).remove(tenant);
    }

    /// Makes a tenant's namespace, or brings it up to date, once in this server's life.
    pub async fn open_namespace(&self, tenant: &QueuePath) -> Result<()> {
        let (once, settings) =
            (lock(&self.namespaces).entry(tenant.clone()).or_default().clone(), &self.config.settings);
        let open = async || {
            let Namespace { metadata } = self.api.create(&objects::namespace(tenant, settings)).await?;
            let is_its_own = metadata.labels.get(SCHEDULER) == Some(&settings.name)
                && metadata.annotations.get(TENANT) == Some(&tenant.to_string());
            ensure!(is_its_own, "`{}` is there already, and Neap has not made it", metadata.name);
            for object in objects::inside_namespace(&metadata.name, settings) {
                let mut tries = 1..TRIES;
                while let Err(error) = self.api.apply(&object, "neap").await {
                    ensure!(error.is(403) && tries.next().is_some(), error);
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
            Ok(())
        };
        once.get_or_try_init(open).await.copied().context("cannot set up the tenant's namespace")
    }

    /// By variable.
    pub fn secrets(&self, launch: &Launch) -> Result<BTreeMap<String, String>> {
        // With the server's keys a tenant could read every other tenant's uploads and logs.
        let has_own_keys = launch.env.iter().any(|(name, _)| name == "AWS_ACCESS_KEY_ID");
        let gets_keys = launch.plan.identity.is_owners && launch.task().spark.is_some() && !has_own_keys;
        let keys = self.config.s3.iter().filter(|_| gets_keys).flat_map(|s3| {
            [("AWS_ACCESS_KEY_ID", &s3.access_key), ("AWS_SECRET_ACCESS_KEY", &s3.secret_key)]
        });
        let own = launch
            .secrets
            .iter()
            .map(|(variable, path)| Ok((variable.clone(), (self.config.secrets)(path)?)));
        keys.map(|(name, key)| Ok((name.into(), key.clone()))).chain(own).collect()
    }

    fn maker<'a>(&'a self, launch: &'a Launch) -> Result<Maker<'a>> {
        let pull_secret = launch.task().pod.as_ref().and_then(|pod| pod.pull_secret.clone());
        let pull_secret = pull_secret.map(|name| {
            (self.config.secrets)(&FullPath { queue: launch.plan.identity.tenant.clone(), name })
        });
        Ok(Maker {
            launch,
            settings: &self.config.settings,
            secrets: self.secrets(launch)?,
            pull_secret: pull_secret.transpose()?,
            s3: self.config.s3.as_ref(),
            pass: self.pass(&launch.attempt.to_string()),
            log_bytes: self.config.rotation.of_log_directory(),
        })
    }

    /// With how it is launched, if that is to be written down: only Spark's does not follow from its plan.
    pub(super) fn make(&self, launch: &Launch) -> Result<(Made, Option<LaunchReport>)> {
        let made = self.maker(launch)?.make();
        let report = matches!(launch.program, Program::Spark(_)).then(|| describe(&made));
        Ok((made, report))
    }

    pub(super) fn rehearse(&self, launch: &Launch) -> Result<LaunchReport> {
        Ok(describe(&self.maker(launch)?.make()))
    }
}

fn describe(Made { pod, conf, .. }: &Made) -> LaunchReport {
    let container = &pod["spec"]["containers"][0];
    let list = |field: &str| container[field].as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().map(|text| text.replace("$$", "$"));
    let variable = |variable: Value| {
        let name = text(&variable["name"])?;
        let (value, origin) = match (text(&variable["value"]), variable["valueFrom"].get("secretKeyRef")) {
            (Some(value), _) => (shown(&name, &value).into(), "its pod"),
            (_, Some(_)) => (HIDDEN.into(), "a secret"),
            _ => ("its pod's address".into(), "Kubernetes"),
        };
        Some((name, Sourced { value, origin: origin.into() }))
    };
    let words = list("command")
        .into_iter()
        .chain(list("args"))
        .filter_map(|word| Some(shown("", &text(&word)?).into()));
    let settings = conf.0.iter().map(|(name, setting)| {
        (name.clone(), Sourced { value: shown(name, &setting.value).into(), ..setting.clone() })
    });
    let mut report = LaunchReport {
        image: text(&container["image"]),
        command: words.collect(),
        directory: text(&container["workingDir"]).unwrap_or("its image's".into()),
        environment: list("env").into_iter().filter_map(variable).collect(),
        settings: settings.collect(),
        start: None,
    };
    report.settings.sort_keys();
    report
}
