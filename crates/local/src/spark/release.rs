//! What a Spark home holds, and the environment that its scripts would set up.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use neap_spec::SparkVersion;

use crate::environment::Environment;

#[derive(Clone, Debug)]
pub struct Release {
    pub home: PathBuf,
    pub version: SparkVersion,
    pub scala: String,
    /// The names in its `jars`, sorted.
    pub jars: Vec<String>,
}

impl Release {
    pub fn at(home: &Path) -> Option<Self> {
        let entries = fs::read_dir(home.join("jars")).ok()?.flatten();
        let mut jars: Vec<_> = entries.filter_map(|jar| jar.file_name().into_string().ok()).collect();
        jars.retain(|name| name.ends_with(".jar"));
        jars.sort();
        let mut parts =
            jars.iter().find_map(|jar| jar.strip_prefix("spark-core_")?.strip_suffix(".jar"))?.split('-');
        // A vendor's release has more numbers after Apache's three.
        let (scala, numbers) = (parts.next()?.into(), parts.next()?.split('.').take(3).collect::<Vec<_>>());
        Some(Self { home: home.into(), version: numbers.join(".").parse().ok()?, scala, jars })
    }

    pub fn hadoop(&self) -> Option<&str> {
        self.jars.iter().find_map(|jar| jar.strip_prefix("hadoop-client-api-")?.strip_suffix(".jar"))
    }
}

pub fn conf_directory(environment: &Environment) -> Option<PathBuf> {
    let variable = |name| environment.get(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("SPARK_CONF_DIR").or_else(|| Some(variable("SPARK_HOME")?.join("conf")))
}

/// What `spark-env.sh` changes, unless it has been read already. It blocks, and runs the script with this process's rights.
pub fn read_spark_env(environment: &Environment) -> Result<Environment> {
    let script = conf_directory(environment).map(|conf| conf.join("spark-env.sh"));
    let Some(script) =
        script.filter(|script| script.is_file() && !environment.contains_key("SPARK_ENV_LOADED"))
    else {
        return Ok(Environment::new());
    };
    let mut bash = std::process::Command::new("/bin/bash");
    bash.args([
        "-c",
        r#"set -a; SPARK_ENV_LOADED=1; SPARK_CONF_DIR=${0%/*}; . "$0" >&2; exec /usr/bin/env -0"#,
    ])
    .arg(&script);
    let output = bash.env_clear().envs(environment).stdin(std::process::Stdio::null()).output();
    let output = output.ok().filter(|output| !output.stdout.is_empty());
    let output = output.with_context(|| format!("{} did not run to its end", script.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let variables = text.split('\0').filter_map(|entry| entry.split_once('='));
    let changed = variables.filter(|(name, value)| {
        !["_", "SHLVL", "PWD", "OLDPWD"].contains(name)
            && environment.get(*name).is_none_or(|before| before != value)
    });
    Ok(changed.map(|(name, value)| (name.into(), value.into())).collect())
}
