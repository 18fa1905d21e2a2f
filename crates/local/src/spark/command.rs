//! Puts together the command, environment and files that start one application.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use neap_model::SparkLaunch;
use neap_spark::{Application, java_options, parse_properties, presets};
use neap_spec::DeployMode;

use super::{Equipment, conf_directory, outside};
use crate::environment::Environment;
use crate::runner::open_to_read;

pub(super) const SETTINGS_FILE: &str = "settings.properties";
/// Of a file in Spark's `conf`.
const LONGEST_FILE: u64 = 1 << 20;

/// Where a task is, and whose.
pub struct Place<'a> {
    pub task: &'a Path,
    pub has_own_directory: bool,
    pub is_owners: bool,
    /// The variables that the task and its runtime state, which a driver in an outside cluster needs too.
    pub own_variables: Vec<&'a str>,
}

pub struct Invocation {
    /// As it would be typed. For an outside cluster, `wrapper` is run instead and runs this in turn.
    pub command: Vec<String>,
    pub wrapper: Option<Vec<String>>,
    pub application: Application,
    /// To be written in the task's directory, by name.
    pub files: Vec<(&'static str, Vec<u8>)>,
    pub has_archive: bool,
    /// If a standby may run it.
    pub jvm: Option<Jvm>,
}

/// What a standby has to have in common with a command.
#[derive(Clone, Debug, PartialEq)]
pub struct Jvm {
    /// The words before the main class.
    pub command: Vec<String>,
    pub quiet_logging: String,
    /// The files in Spark's `conf`, each with when it was changed.
    pub conf_files: Vec<(PathBuf, Option<SystemTime>)>,
}

fn read_conf_file(path: &Path) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    match fs::canonicalize(path)
        .and_then(|path| open_to_read(&path)?.take(LONGEST_FILE).read_to_end(&mut bytes))
    {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        read => read.map(|_| Some(bytes)).with_context(|| format!("cannot read {}", path.display())),
    }
}

fn prepend(environment: &mut Environment, name: &str, entries: impl IntoIterator<Item = String>) {
    let all: Vec<_> =
        entries.into_iter().chain(environment.get(name).cloned()).filter(|entry| !entry.is_empty()).collect();
    if !all.is_empty() {
        environment.insert(name.into(), all.join(":"));
    }
}

/// An agent, a log file or a port in a standby would get in the way of the application that is running.
fn is_harmless(option: &str) -> bool {
    let is_property = option.starts_with("-D") && !option.starts_with("-Dcom.sun.management");
    is_property || ["-Xms", "-Xss", "-XX:+Use", "-XX:-Use"].iter().any(|start| option.starts_with(start))
}

impl Equipment {
    /// It adds to the environment. It reads files that the task names, so call it with the task's rights.
    pub fn invocation(
        &self,
        launch: &SparkLaunch,
        place: &Place,
        environment: &mut Environment,
    ) -> Result<Invocation> {
        let (kit, mut application) = (&self.kit, launch.application.clone());
        self.set_variables(&application, place, environment);
        let conf_directory = conf_directory(environment).unwrap_or_default();
        if application.reads_defaults {
            let file = conf_directory.join("spark-defaults.conf");
            let defaults = parse_properties(&read_conf_file(&file)?.unwrap_or_default());
            application.add_defaults(defaults.with_context(|| format!("cannot read {}", file.display()))?);
        }
        if let Some(((s3, _), hadoop)) = self.s3.as_ref().zip(kit.release.hadoop()) {
            presets::s3(s3, hadoop, &mut application.conf);
        }
        application.add_machines_settings(&place.task.display().to_string(), place.has_own_directory);
        let shipped = outside::equip(self, &mut application, place, environment);

        let is_here = application.has_driver_here();
        let setting = |name| application.conf.get(name).filter(|_| is_here).map(String::from);
        prepend(environment, "LD_LIBRARY_PATH", setting("spark.driver.extraLibraryPath"));
        let first: Vec<_> = ["spark.driver.extraClassPath", "spark.driver.defaultExtraClassPath"]
            .into_iter()
            .filter_map(setting)
            .collect();
        let last: Vec<_> = ["HADOOP_CONF_DIR", "YARN_CONF_DIR", "SPARK_DIST_CLASSPATH"]
            .iter()
            .filter_map(|name| environment.get(*name).cloned())
            .collect();
        let s3_jars = self.s3.iter().flat_map(|(_, jars)| jars);
        let middle = [&conf_directory].into_iter().chain(s3_jars).map(|path| path.display().to_string());
        let class_path = [first.clone(), kit.class_path(), middle.collect(), last.clone()].concat();

        let from_file =
            String::from_utf8(read_conf_file(&conf_directory.join("java-opts"))?.unwrap_or_default())?;
        let mut users = java_options(&format!(
            "{from_file}\n{}",
            environment.get("SPARK_SUBMIT_OPTS").map_or("", String::as_str)
        ))?;
        if is_here {
            users.extend(application.driver_java_options()?);
        }
        let mut command = vec![kit.java.display().to_string(), "-cp".into(), class_path.join(":")];
        command.push(if is_here { format!("-Xmx{}m", application.heap.0 >> 20) } else { "-Xmx256m".into() });
        let is_fast = self.is_fast && first.is_empty();
        command.extend(is_fast.then(|| kit.fast_options()).into_iter().flatten());
        command.extend(
            application
                .log_level
                .map(|level| format!("-Dlog4j2.configurationFile={}", kit.log_configuration(Some(level)))),
        );
        command.extend(users.iter().cloned().chain(kit.options()));

        let entries = fs::read_dir(&conf_directory).into_iter().flatten().flatten().take(1000);
        let mut conf_files: Vec<_> = entries
            .map(|entry| (entry.path(), fs::metadata(entry.path()).and_then(|found| found.modified()).ok()))
            .collect();
        conf_files.sort();
        // Hadoop takes its security and more from its files once in a JVM's life.
        let has_hadoops_files = !last.is_empty()
            || conf_files.iter().any(|(file, _)| file.extension().is_some_and(|ending| ending == "xml"));
        let has_hidden_options = ["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"]
            .iter()
            .any(|name| environment.contains_key(*name));
        let suits_a_standby =
            is_fast && application.suits_a_standby() && users.iter().all(|option| is_harmless(option));
        let jvm = (suits_a_standby && !has_hadoops_files && !has_hidden_options).then(|| Jvm {
            command: command.clone(),
            quiet_logging: kit.log_configuration(None),
            conf_files,
        });

        let (arguments, hidden) =
            application.arguments(application.mode, &place.task.join(SETTINGS_FILE).display().to_string());
        let mut invocation = Invocation {
            command: [command.clone(), vec!["neap.Main".into()], arguments].concat(),
            wrapper: None,
            application,
            files: vec![(SETTINGS_FILE, hidden)],
            has_archive: is_fast && kit.has_archive(),
            jvm,
        };
        if invocation.application.master.is_outside() {
            let link = (invocation.application.mode == DeployMode::Cluster).then_some(command);
            outside::supervise(&mut invocation, link, shipped, (self, launch, place), environment)?;
        }
        Ok(invocation)
    }

    /// As Spark's scripts would, and what Neap adds.
    fn set_variables(&self, application: &Application, place: &Place, environment: &mut Environment) {
        let release = &self.kit.release;
        environment.extend(self.variables.clone());
        environment.insert("SPARK_HOME".into(), release.home.display().to_string());
        let conf_directory = conf_directory(environment).unwrap_or_default().display().to_string();
        let scripts = [
            ("SPARK_CONF_DIR", &*conf_directory),
            ("SPARK_SCALA_VERSION", &release.scala),
            ("SPARK_ENV_LOADED", "1"),
            ("PYTHONHASHSEED", "0"),
        ];
        environment.extend(scripts.map(|(name, value)| (name.into(), value.into())));
        if !application.master.is_outside() {
            environment.entry("SPARK_LOCAL_IP".into()).or_insert("127.0.0.1".into());
        }
        if application.is_python() && application.has_driver_here() {
            let folders = [self.kit.python_hook()].into_iter().chain(self.python.clone());
            prepend(environment, "PYTHONPATH", folders.map(|folder| folder.display().to_string()));
        }
        // With the server's keys a tenant could read every other tenant's uploads and logs.
        if let Some((s3, _)) =
            self.s3.as_ref().filter(|_| place.is_owners && !environment.contains_key("AWS_ACCESS_KEY_ID"))
        {
            environment.insert("AWS_ACCESS_KEY_ID".into(), s3.access_key.clone());
            environment.insert("AWS_SECRET_ACCESS_KEY".into(), s3.secret_key.clone());
        }
    }
}
