//! A runtime's jars and Python packages, each set fetched once. Spark's own Ivy and the user's pip do the
//! downloads, since they know the mirrors, proxies and credentials.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use neap_blobs::Blobs;
use neap_model::StoredRuntime;
use neap_spec::Progress;

use super::once::{self, output_of, tool};
use super::release::Release;
use crate::environment::Environment;

pub struct Libraries<'a> {
    pub directory: &'a Path,
    pub environment: &'a Environment,
    pub runtime: Option<&'a StoredRuntime>,
    /// With none, nothing is fetched, and only what is here already is given.
    pub show: Option<&'a (dyn Fn(Progress) + Sync)>,
}

fn jars_in(folder: &Path) -> Vec<PathBuf> {
    let mut jars: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|jar| jar.path()).collect();
    jars.sort();
    jars
}

impl Libraries<'_> {
    async fn fetch(
        &self,
        folder: &Path,
        what: &str,
        fetch: impl AsyncFnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let Some(show) = self.show.filter(|_| !folder.exists()) else { return Ok(()) };
        show(Progress { activity: format!("fetching {what}"), bytes: None });
        once::make(folder, fetch).await.with_context(|| format!("cannot fetch {what}"))
    }

    /// Under their own names, where every account can read them.
    pub async fn uploaded_jars(&self, blobs: &Blobs) -> Result<Vec<PathBuf>> {
        let files: Vec<_> =
            self.runtime.iter().flat_map(|runtime| runtime.uploads.values().flatten()).collect();
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let folder = once::named(self.directory, "jars", &files);
        self.fetch(&folder, "the runtime's jars", async |folder| {
            for file in &files {
                let name = file.path.as_ref().file_name().context("a jar has no name")?;
                tokio::fs::copy(blobs.fetch(&file.digest).await?, folder.join(name)).await?;
            }
            Ok(())
        })
        .await?;
        Ok(jars_in(&folder))
    }

    /// With what they depend on.
    pub async fn packages(
        &self,
        packages: &[String],
        release: &Release,
        java: &Path,
    ) -> Result<Vec<PathBuf>> {
        if packages.is_empty() {
            return Ok(Vec::new());
        }
        let (folder, list) =
            (once::named(self.directory, "packages", (packages, &release.scala)), packages.join(","));
        self.fetch(&folder, &list, async |folder| {
            let mut spark = tool(java, self.environment, folder);
            spark.env("SPARK_HOME", &release.home).arg("-cp").arg(release.home.join("jars/*"));
            spark.args([
                "org.apache.spark.deploy.SparkSubmit",
                "--master",
                "local",
                "--deploy-mode",
                "client",
                "--packages",
                &list,
            ]);
            let settings =
                self.runtime.iter().flat_map(|runtime| runtime.spec.conf.iter().chain(&runtime.spec.locked));
            let of_ivy = ["spark.jars.repositories", "spark.jars.ivySettings", "spark.jars.excludes"];
            for (name, value) in settings.filter(|(name, _)| of_ivy.contains(&name.as_str())) {
                spark.args(["--conf", &format!("{name}={value}")]);
            }
            // Any main class that does nothing will do.
            let ivy = format!("spark.jars.ivy={}", folder.join("ivy").display());
            output_of(spark.args([
                "--conf",
                &ivy,
                "--class",
                "org.apache.hadoop.util.VersionInfo",
                neap_spec::Spark::NO_FILE,
            ]))
            .await?;
            for jar in jars_in(&folder.join("ivy/jars")) {
                fs::rename(&jar, folder.join(jar.file_name().unwrap_or_default()))?;
            }
            Ok(tokio::fs::remove_dir_all(folder.join("ivy")).await?)
        })
        .await?;
        Ok(jars_in(&folder))
    }

    /// The folder to put on Python's path.
    pub async fn python(&self) -> Result<Option<PathBuf>> {
        let Some(wanted) =
            self.runtime.map(|runtime| &runtime.spec.python).filter(|wanted| !wanted.is_empty())
        else {
            return Ok(None);
        };
        let python = self.environment.get("PYSPARK_PYTHON").map_or("python3", String::as_str);
        let found = crate::environment::find_program(python, self.environment, self.directory);
        let folder = once::named(
            self.directory,
            "python",
            (wanted, found.and_then(|python| python.canonicalize().ok())),
        );
        self.fetch(&folder, &wanted.join(", "), async |folder| {
            output_of(super::install::pip(self.environment, folder)?.args(["--target", "."]).args(wanted))
                .await
                .map(drop)
        })
        .await?;
        Ok(Some(folder))
    }
}
