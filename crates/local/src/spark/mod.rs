//! Starting Spark on this machine: what it needs is found or fetched, and then its JVM's command is put together.
//!
//! Neap runs Spark's main class itself, as `spark-submit` would, since only so can it order the class path for an archive.

mod command;
mod install;
mod kit;
mod libraries;
mod once;
mod outside;
mod release;
pub mod remains;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use neap_blobs::Blobs;
use neap_model::SparkLaunch;
use neap_spark::presets;
use neap_spec::{Progress, S3};

pub use self::command::{Invocation, Jvm, Place};
use self::install::Installations;
use self::kit::Kit;
use self::libraries::Libraries;
pub use self::release::{Release, conf_directory, read_spark_env};
use crate::environment::{Environment, find_program};

/// The Sparks of the owner's tasks, or those of all other accounts'.
pub struct Sparks {
    installations: Installations,
    blobs: Blobs,
    s3: Option<S3>,
    fast_start: bool,
    /// The kits that this server has begun to speed up.
    accelerated: Mutex<HashSet<PathBuf>>,
}

/// All that an application needs on this machine.
pub struct Equipment {
    kit: Kit,
    python: Option<PathBuf>,
    s3: Option<(S3, Vec<PathBuf>)>,
    is_fast: bool,
    /// What `spark-env.sh` has set.
    variables: Environment,
}

impl Sparks {
    pub fn new(directory: PathBuf, blobs: Blobs, s3: Option<S3>, fast_start: bool) -> Self {
        Self {
            installations: Installations::new(directory),
            blobs,
            s3,
            fast_start,
            accelerated: Mutex::default(),
        }
    }

    /// Programs that `environment` leads to run with the server's rights, so no tenant may have a say in it.
    /// With nothing to `show` progress to, nothing is downloaded.
    pub async fn equip(
        &self,
        launch: &SparkLaunch,
        mut environment: Environment,
        show: Option<&(dyn Fn(Progress) + Sync)>,
    ) -> Result<Equipment> {
        let (runtime, directory) = (launch.runtime.as_deref(), &*self.installations.directory);
        let usual = environment.get("SPARK_HOME").filter(|home| !home.is_empty()).map(Path::new);
        let home = runtime.and_then(|runtime| runtime.spec.home.as_deref()).or(usual).map(Path::to_owned);
        let find_java = |environment: &Environment| {
            let java = environment.get("JAVA_HOME").map_or("java".into(), |home| format!("{home}/bin/java"));
            find_program(&java, environment, directory).filter(|java| java.exists()).with_context(|| {
                format!("Spark needs Java 17 or later, and `{java}` is not there; on Debian or Ubuntu, run `sudo apt-get install openjdk-17-jre-headless`")
            })
        };
        // Before a long download, unless a home's `spark-env.sh` may yet say where Java is.
        home.is_none().then(|| find_java(&environment)).transpose()?;
        let release = self
            .installations
            .find(home.as_deref(), launch.application.version.as_ref(), &environment, show)
            .await?;
        environment.insert("SPARK_HOME".into(), release.home.display().to_string());
        let before = environment.clone();
        let variables = tokio::task::spawn_blocking(move || read_spark_env(&before)).await??;
        environment.extend(variables.clone());
        let java = find_java(&environment)?;

        let libraries = Libraries { directory, environment: &environment, runtime, show };
        let packages =
            runtime.map(|runtime| presets::packages(&runtime.spec, &release.version, &release.scala));
        let packaged = libraries.packages(&packages.unwrap_or_default(), &release, &java).await?;
        let lacks_s3 = self.s3.is_some() && !release.jars.iter().any(|jar| jar.starts_with("hadoop-aws-"));
        let s3_package = release.hadoop().filter(|_| lacks_s3).map(presets::s3_package);
        let s3_jars = libraries.packages(s3_package.as_slice(), &release, &java).await?;
        let python = libraries.python().await?;
        let kit = Kit::new(directory, release, java, libraries.uploaded_jars(&self.blobs).await?, packaged);
        if !kit.release.jars.is_empty() {
            kit.make(&environment)
                .await
                .with_context(|| format!("cannot use Spark {}", kit.release.version))?;
        }
        if self.fast_start && show.is_some() && launch.application.has_driver_here() {
            self.accelerate(&kit, environment);
        }
        Ok(Equipment {
            kit,
            python,
            s3: self.s3.clone().map(|s3| (s3, s3_jars)),
            is_fast: self.fast_start,
            variables,
        })
    }

    fn accelerate(&self, kit: &Kit, environment: Environment) {
        if !kit.has_archive()
            && self.accelerated.lock().is_ok_and(|mut begun| begun.insert(kit.directory.clone()))
        {
            let kit = kit.clone();
            tokio::spawn(async move {
                if let Err(error) = kit.accelerate(&environment).await {
                    tracing::warn!("Spark {} starts without an archive: {error:#}", kit.release.version);
                }
            });
        }
    }
}
