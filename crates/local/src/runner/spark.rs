//! Finds Spark, or installs it from Apache's `pyspark` package, and makes its command line.
//!
//! pip does the download, since it knows the user's mirror, proxy and credentials.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use neap_model::{Account, SparkLaunch};
use neap_spark::{DEFAULT_VERSION, LocalMode, log_configuration};
use neap_spec::{Progress, SparkVersion};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::{Mutex, watch};

use crate::accounts::act_as;
use crate::environment::{Environment, find_program};

pub struct Installations {
    directory: PathBuf,
    /// A home has one server, so this is all the locking that installing needs.
    installing: Mutex<()>,
    /// Shown by every task that waits for the lock.
    progress: watch::Sender<Option<Progress>>,
}

/// A task of another account. Its paths are looked at with its rights, and it has no say in an installation.
#[derive(Clone, Copy)]
pub struct Guest<'a> {
    pub account: &'a Account,
    pub servers: &'a Environment,
}

impl Guest<'_> {
    /// Lends it the server's Java and Spark, where it can reach them and names no others.
    fn lend_tools(self, environment: &mut Environment) {
        for (name, part) in [("JAVA_HOME", "bin"), ("SPARK_HOME", "jars")] {
            let is_open = |home: &&String| {
                act_as(Some(self.account), || fs::read_dir(Path::new(home).join(part))).is_ok()
            };
            if let Some(home) = self.servers.get(name).filter(is_open) {
                environment.entry(name.into()).or_insert_with(|| home.clone());
            }
        }
    }
}

/// At paths that a task chose, which may be slow, and so not on the loop's thread.
async fn look<T: Send + 'static>(
    guest: Option<Guest<'_>>,
    look: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let account = guest.map(|guest| guest.account.clone());
    tokio::task::spawn_blocking(move || act_as(account.as_ref(), || Ok(look()))).await?
}

/// The release in a Spark home.
fn release(home: &Path) -> Option<SparkVersion> {
    fs::read_dir(home.join("jars")).ok()?.flatten().find_map(|jar| {
        jar.file_name()
            .to_str()?
            .strip_prefix("spark-core_")?
            .strip_suffix(".jar")?
            .split('-')
            .nth(1)?
            .parse()
            .ok()
    })
}

impl Installations {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, installing: Mutex::new(()), progress: watch::Sender::new(None) }
    }

    /// The command that runs an application from the task directory `task`. It adds to the environment.
    pub async fn command(
        &self,
        launch: &SparkLaunch,
        task: &Path,
        environment: &mut Environment,
        guest: Option<Guest<'_>>,
        show: impl Fn(Progress),
    ) -> Result<Vec<String>> {
        let account = guest.map(|guest| guest.account);
        guest.inspect(|guest| guest.lend_tools(environment));
        let java = environment.get("JAVA_HOME").map_or("java".into(), |home| format!("{home}/bin/java"));
        let (name, variables, directory) = (java.clone(), environment.clone(), task.to_owned());
        let has_java = move || find_program(&name, &variables, &directory).is_some_and(|java| java.exists());
        if !look(guest, has_java).await? {
            bail!(
                "Spark needs Java 17 or later, and `{java}` is not there; on Debian or Ubuntu, run `sudo apt-get install openjdk-17-jre-headless`"
            );
        }
        let home = self.home(launch.spark.version.as_ref(), environment, guest, show).await?;
        environment.insert("SPARK_HOME".into(), home.display().to_string());
        environment.entry("SPARK_LOCAL_IP".into()).or_insert("127.0.0.1".into());

        // Named from the working directory, since Spark splits these on spaces and commas that the home may have.
        let log_file = launch.spark.log_level.map(|level| {
            let write = || {
                fs::File::create_new(task.join("log4j2.properties"))?
                    .write_all(log_configuration(level).as_bytes())
            };
            act_as(account, write)
        });
        let local = LocalMode {
            spark: &launch.spark,
            name: &launch.name,
            cores: launch.cores,
            heap: launch.heap,
            scratch: "../scratch",
            log_file: log_file.transpose()?.map(|()| "../log4j2.properties"),
        };
        Ok([home.join("bin/spark-submit").display().to_string()]
            .into_iter()
            .chain(local.arguments())
            .collect())
    }

    /// `SPARK_HOME`, unless the task names another version than it holds.
    async fn home(
        &self,
        wanted: Option<&SparkVersion>,
        environment: &Environment,
        guest: Option<Guest<'_>>,
        show: impl Fn(Progress),
    ) -> Result<PathBuf> {
        if let Some(home) = environment.get("SPARK_HOME").filter(|home| !home.is_empty()).map(PathBuf::from) {
            let folder = home.clone();
            let found = look(guest, move || release(&folder))
                .await?
                .with_context(|| format!("SPARK_HOME is {}, which holds no Spark", home.display()))?;
            if wanted.is_none_or(|wanted| wanted.admits(&found)) {
                return Ok(home);
            }
        }
        let wanted = wanted.cloned().map_or_else(|| DEFAULT_VERSION.parse(), Ok)?;
        if let Some(home) = self.installed(&wanted) {
            return Ok(home);
        }
        let mut progress = self.progress.subscribe();
        progress.mark_changed();
        let mut install = std::pin::pin!(async {
            let _turn = self.installing.lock().await;
            match self.installed(&wanted) {
                Some(home) => Ok(home),
                None => self
                    .install(&wanted, guest.map_or(environment, |guest| guest.servers))
                    .await
                    .map_err(|error| if guest.is_some() { withheld(error) } else { error })
                    .with_context(|| format!("cannot install Spark {wanted}")),
            }
        });
        loop {
            tokio::select! {
                biased;
                home = &mut install => return home,
                _ = progress.changed() => progress.borrow_and_update().clone().into_iter().for_each(&show),
            }
        }
    }

    fn installed(&self, wanted: &SparkVersion) -> Option<PathBuf> {
        let releases = fs::read_dir(&self.directory)
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let newest: SparkVersion = releases.filter(|release| wanted.admits(release)).max()?;
        Some(self.directory.join(newest.to_string()))
    }

    /// Works in a folder of its own and renames the result, so a release is either whole or absent.
    async fn install(&self, wanted: &SparkVersion, environment: &Environment) -> Result<PathBuf> {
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

        let needs_pip =
            "it needs Python 3 with pip; on Debian or Ubuntu, run `sudo apt-get install python3-pip`";
        let python = environment.get("PYSPARK_PYTHON").map_or("python3", String::as_str);
        let mut pip = tokio::process::Command::new(
            find_program(python, environment, folder.path()).context(needs_pip)?,
        )
        .args([
            "-u",
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-compile",
            "--no-input",
            "--disable-pip-version-check",
        ])
        .args(["--progress-bar", "off", "--target", "package", &format!("pyspark=={wanted}.*")])
        .current_dir(folder.path())
        .env_clear()
        .envs(environment)
        .env("TMPDIR", &temporary)
        .env("PIP_REQUIRE_VIRTUALENV", "false")
        .env("PIP_USER", "false")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(fs::File::create(&errors)?)
        .kill_on_drop(true)
        .spawn()
        .context(needs_pip)?;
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
                needs_pip.into()
            } else {
                format!("pip says: {last}")
            });
        }

        let package = folder.path().join("package/pyspark");
        let home = self.directory.join(release(&package).context("the package holds no Spark")?.to_string());
        let target = home.clone();
        let publish = move || {
            open_to_all(&package)?;
            rustix::fs::syncfs(fs::File::open(&package)?)?;
            fs::rename(package, target).and(folder.close())
        };
        tokio::task::spawn_blocking(publish).await??;
        Ok(home)
    }
}

/// What pip says may name the server's mirror, and is for its admins.
fn withheld(error: anyhow::Error) -> anyhow::Error {
    tracing::warn!("cannot install Spark: {error:#}");
    anyhow::anyhow!("the server's log says why")
}

/// Lets every account read and run a release, and none change it, whatever the server's umask.
fn open_to_all(package: &Path) -> std::io::Result<()> {
    walkdir::WalkDir::new(package).into_iter().try_for_each(|entry| {
        let entry = entry?;
        let mode = if entry.metadata()?.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
        fs::set_permissions(entry.path(), Permissions::from_mode(mode))
    })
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
