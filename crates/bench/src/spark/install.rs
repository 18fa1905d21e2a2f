//! Apache's `pyspark` package, a Python to run it with, and TPC-H's tables.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::peers::Peer;
use crate::timing;

pub const LINE: &str = "4.1";

const GENERATOR: &str = "tpchgen-cli==4.0.0";
const SCALE_FACTOR: &str = "0.1";

pub fn install(directory: &Path) -> Result<()> {
    timing::run(Command::new("python3").args(["-m", "venv"]).arg(directory))?;
    let packages = directory.join("packages");
    let mut pip = Command::new(directory.join("bin/pip"));
    pip.args(["install", "--quiet", "--disable-pip-version-check", "--target"]).arg(&packages);
    timing::run(pip.args([&format!("pyspark=={LINE}.*"), GENERATOR]))?;
    let mut generator = Command::new(packages.join("bin/tpchgen-cli"));
    generator.args(["parquet", "-s", SCALE_FACTOR, "--output-dir=tpch"]);
    timing::run(generator.current_dir(directory)).map(drop)
}

pub fn home(tools: &Path) -> PathBuf {
    Peer::Spark.directory(tools).join("packages/pyspark")
}

pub fn python(tools: &Path) -> PathBuf {
    Peer::Spark.directory(tools).join("bin/python")
}

pub fn tables(tools: &Path) -> PathBuf {
    Peer::Spark.directory(tools).join("tpch")
}

pub fn conditions(tools: &Path) -> Result<String> {
    let source = fs::read_to_string(home(tools).join("version.py"))?;
    let version = source.split(['\'', '"']).nth(1).context("PySpark's `version.py` names no version")?;
    let java = timing::run(Command::new("java").arg("--version"))?.stdout;
    Ok(format!(
        "Spark {version} runs on {}, with TPC-H's tables in Parquet at scale factor {SCALE_FACTOR}.",
        java.lines().next().unwrap_or_default()
    ))
}
