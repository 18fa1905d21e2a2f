//! What Spark's scripts and launcher take from the shell and from the files around it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use neap_local::{Release, conf_directory, read_spark_env};
use neap_spark::submit::CommandLine;
use neap_spark::{Conf, DEFAULT_VERSION, parse_properties};

use crate::exit::bad_input;

type Environment = BTreeMap<String, String>;

/// That of the `spark-submit` that the command would have run without Neap in front of it.
fn home_on_path(environment: &Environment) -> Option<PathBuf> {
    let programs = std::env::split_paths(environment.get("PATH")?)
        .filter_map(|folder| folder.join(super::COMMAND).canonicalize().ok());
    let folder = programs
        .into_iter()
        .find(|program| std::env::current_exe().is_ok_and(|own| own != *program))?
        .parent()?
        .to_owned();
    // pip keeps the scripts apart from the rest, with one that says where that is.
    let by_pip = || {
        Some(PathBuf::from(
            String::from_utf8(
                std::process::Command::new(folder.join("find_spark_home.py")).output().ok()?.stdout,
            )
            .ok()?
            .trim(),
        ))
    };
    let is_home = |home: &PathBuf| Release::at(home).is_some();
    folder.parent().map(Path::to_owned).filter(is_home).or_else(|| by_pip().filter(is_home))
}

/// This shell's, with `SPARK_HOME` found and `spark-env.sh` read.
pub fn environment() -> Result<Environment> {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut environment: Environment = variables.collect();
    if environment.get("SPARK_HOME").is_none_or(String::is_empty) {
        environment
            .extend(home_on_path(&environment).map(|home| ("SPARK_HOME".into(), home.display().to_string())));
    }
    for name in ["SPARK_HOME", "SPARK_CONF_DIR", "HADOOP_CONF_DIR", "YARN_CONF_DIR"] {
        let absolute = environment.get(name).and_then(|folder| std::path::absolute(folder).ok());
        environment.extend(absolute.map(|folder| (name.into(), folder.display().to_string())));
    }
    environment.extend(read_spark_env(&environment).map_err(bad_input)?);
    Ok(environment)
}

/// Of `spark-defaults.conf` and the files that the command line names.
pub fn properties(line: &CommandLine, environment: &Environment) -> Result<Conf> {
    let defaults = conf_directory(environment).map(|conf| conf.join("spark-defaults.conf"));
    let defaults = defaults.filter(|file| line.reads_defaults() && file.is_file());
    let mut conf = Conf::default();
    for file in defaults.into_iter().chain(line.properties_files().map(PathBuf::from)) {
        let refuse = |reason: String| bad_input(format!("cannot read {}: {reason}", file.display()));
        let bytes = std::fs::read(&file).map_err(|error| refuse(error.to_string()))?;
        conf.set_all(
            parse_properties(&bytes).map_err(|invalid| refuse(invalid.to_string()))?,
            &file.display().to_string(),
        );
    }
    Ok(conf)
}

pub fn version(environment: &Environment) -> String {
    let release = environment.get("SPARK_HOME").and_then(|home| Release::at(home.as_ref()));
    let spark = release.map_or(DEFAULT_VERSION.into(), |release| {
        format!("{}, with Scala {}", release.version, release.scala)
    });
    format!("Spark version {spark}, unless a runtime says otherwise, through Neap {}\n", neap_server::VERSION)
}
