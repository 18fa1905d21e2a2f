//! Finds Spark, or installs it from Apache's `pyspark` package.
//!
//! pip does the download, since it knows the user's mirror, proxy and credentials.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use neap_spark::DEFAULT_VERSION;
use neap_spec::{Progress, SparkVersion};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::{Mutex, watch};

use super::once;
use super::release::Release;
use crate::environment::{Environment, find_program};

const NEEDS_PIP: &str =
    "it needs Python 3 with pip; on Debian or Ubuntu, run `sudo apt-get install python3-pip`";

pub struct Installations {
    pub directory: PathBuf,
    /// A home has one server, so this is all the locking that installing needs.
    installing: Mutex<()>,
    /// Shown by every task that waits for the lock.
    progress: watch::Sender<Option<Progress>>,
}

/// `pip install`, to be given a target.
pub fn pip(environment: &Environment, directory: &Path) -> Result<Command> {
    let python = environment.get("PYSPARK_PYTHON").map_or("python3", String::as_str);
    let mut pip =
        once::tool(find_program(python, environment, directory).context(NEEDS_PIP)?, environment, directory);
    pip.args([
        "-u",
        "-m",
        "pip",
        "install",
        "--no-input",
        "--disable-pip-version-check",
        "--progress-bar",
        "off",
    ]);
    pip.env("PIP_REQUIRE_VIRTUALENV", "false").env("PIP_USER", "false");
    Ok(pip)
}

impl Installations {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, installing: Mutex::new(()), progress: watch::Sender::new(None) }
    }

    /// That at `home`, unless another version is wanted than it holds. With nothing to `show` to, none is installed.
    pub async fn find(
        &self,
        home: Option<&Path>,
        wanted: Option<&SparkVersion>,
        environment: &Environment,
        show: Option<&(dyn Fn(Progress) + Sync)>,
    ) -> Result<Release> {
        if let Some(home) = home {
            let found = Release::at(home)
                .with_context(|| format!("SPARK_HOME is {}, which holds no Spark", home.display()))?;
            if wanted.is_none_or(|wanted| wanted.admits(&found.version)) {
                return Ok(found);
            }
        }
        let wanted = wanted.cloned().map_or_else(|| DEFAULT_VERSION.parse(), Ok)?;
        if let Some(release) = self.installed(&wanted) {
            return Ok(release);
        }
        let Some(show) = show else {
            let home = self.directory.join(format!("{wanted}, once it is installed"));
            return Ok(Release { home, version: wanted, scala: String::new(), jars: Vec::new() });
        };
        let mut progress = self.progress.subscribe();
        progress.mark_changed();
        let mut install = std::pin::pin!(async {
            let _turn = self.installing.lock().await;
            match self.installed(&wanted) {
                Some(release) => Ok(release),
                None => self
                    .install(&wanted, environment)
                    .await
                    .with_context(|| format!("cannot install Spark {wanted}")),
            }
        });
        loop {
            tokio::select! {
                biased;
                release = &mut install => return release,
                _ = progress.changed() => progress.borrow_and_update().clone().into_iter().for_each(show),
            }
        }
    }

    fn installed(&self, wanted: &SparkVersion) -> Option<Release> {
        let releases = fs::read_dir(&self.directory)
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let newest: SparkVersion = releases.filter(|release| wanted.admits(release)).max()?;
        Release::at(&self.directory.join(newest.to_string()))
    }

    /// Works in a folder of its own and renames the result, so a release is either whole or absent.
    async fn install(&self, wanted: &SparkVersion, environment: &Environment) -> Result<Release> {
        let show = |activity: &str, bytes| {
            self.progress
                .send_replace(Some(Progress { activity: format!("{activity} Spark {wanted}"), bytes }));
        };
        show("installing", None);
        let unfinished = self.directory.join("unfinished");
        _ = tokio::fs::remove_dir_all(&unfinished).await;
        fs::create_dir_all(&unfinished)?;
        fs::set_permissions(&unfinished, Permissions::from_mode(0o700))?;
        let folder = tempfile::tempdir_in(&unfinished)?;
        let (temporary, errors) = (folder.path().join("tmp"), folder.path().join("errors"));
        fs::create_dir(&temporary)?;

        let mut pip = pip(environment, folder.path())?
            .args(["--no-deps", "--no-compile", "--target", "package", &format!("pyspark=={wanted}.*")])
            .env("TMPDIR", &temporary)
            .stdout(Stdio::piped())
            .stderr(fs::File::create(&errors)?)
            .spawn()
            .context(NEEDS_PIP)?;
        let mut lines = BufReader::new(pip.stdout.take().context("pip has no output")?).lines();
        let mut download = None;
        loop {
            // pip draws a bar only on a terminal, so the download is measured on disk.
            match tokio::time::timeout(Duration::from_millis(200), lines.next_line()).await {
                Ok(Ok(Some(line))) => download = download_size(&line),
                Ok(_) => break,
                Err(_) => {}
            }
            match download
                .map(|total| (downloaded(&temporary), total))
                .filter(|(done, total)| *done < total / 100 * 99)
            {
                Some(bytes) => show("downloading", Some(bytes)),
                None => show("installing", None),
            }
        }
        if !pip.wait().await?.success() {
            let errors = String::from_utf8_lossy(&fs::read(errors)?).into_owned();
            let last = errors
                .lines()
                .rfind(|line| line.starts_with("ERROR"))
                .or(errors.lines().last())
                .unwrap_or_default();
            bail!(if errors.contains("No module named pip") {
                NEEDS_PIP.into()
            } else {
                format!("pip says: {last}")
            });
        }

        let package = folder.path().join("package/pyspark");
        let home = self
            .directory
            .join(Release::at(&package).context("the package holds no Spark")?.version.to_string());
        let target = home.clone();
        tokio::task::spawn_blocking(move || once::publish(&package, &target).and(folder.close())).await??;
        Release::at(&home).context("it has gone again")
    }
}

/// From pip's `Downloading pyspark-4.1.4.tar.gz (455.9 MB)`.
fn download_size(line: &str) -> Option<u64> {
    let megabytes = line.trim().strip_prefix("Downloading ")?.strip_suffix(" MB)")?.rsplit_once('(')?.1;
    Some((megabytes.parse::<f64>().ok()? * 1e6) as u64)
}

fn downloaded(temporary: &Path) -> u64 {
    let files = walkdir::WalkDir::new(temporary).max_depth(2).into_iter().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).max().unwrap_or(0)
}
