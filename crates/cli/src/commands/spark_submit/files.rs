//! The files that a command line names: used where they are if the driver runs in this very directory, and otherwise uploaded.

use std::path::{Path, PathBuf};

use anyhow::Result;
use neap_api::Url;
use neap_spec::{Spark, template};

use crate::exit::bad_input;

/// `None` for what Spark is to fetch, or finds on its own machines.
fn local_path(resource: &str) -> Option<PathBuf> {
    match resource.starts_with("file:") {
        true => Url::parse(resource).ok()?.to_file_path().ok(),
        false => (!Spark::is_url(resource) && resource != Spark::NO_FILE).then(|| resource.into()),
    }
}

pub fn leave_in_place(spark: &mut Spark) -> Result<()> {
    if let Some(path) = local_path(&spark.main) {
        let path =
            path.canonicalize().map_err(|_| bad_input(format!("there is no file `{}`", spark.main)))?;
        spark.main = Url::from_file_path(path).map_or_else(|()| spark.main.clone(), String::from);
    }
    Ok(())
}

/// With its pattern expanded, and with absolute paths, so that each lies in the task's directory under its own name.
fn expand(resource: &str) -> Result<Vec<String>> {
    let (file, link) = resource.split_at(resource.find('#').unwrap_or(resource.len()));
    let Some(path) = local_path(file) else { return Ok(vec![resource.into()]) };
    let found: Vec<_> = match path.exists() {
        true => vec![path],
        false => glob::glob(&path.to_string_lossy()).into_iter().flatten().flatten().collect(),
    };
    if found.is_empty() {
        return Err(bad_input(format!("there is no file `{file}`")));
    }
    found
        .iter()
        .map(|path: &PathBuf| Ok(format!("{}{link}", std::path::absolute(Path::new(path))?.display())))
        .collect()
}

pub fn list_for_upload(spark: &mut Spark) -> Result<()> {
    spark.main = expand(&spark.main)?.swap_remove(0);
    let mut take = |names: [&str; 2]| {
        let lists =
            names.into_iter().filter_map(|name| spark.conf.shift_remove(name)).collect::<Vec<_>>().join(",");
        let lists: String = template::fill(&lists, |_| None::<&str>).collect();
        let resources = lists.split(',').map(str::trim).filter(|resource| !resource.is_empty());
        Ok::<_, anyhow::Error>(resources.map(expand).collect::<Result<Vec<_>>>()?.concat())
    };
    let (jars, files) =
        (take(["spark.jars", "spark.yarn.dist.jars"])?, take(["spark.files", "spark.yarn.dist.files"])?);
    let py_files = take(["spark.submit.pyFiles", "spark.yarn.dist.pyFiles"])?;
    let archives = take(["spark.archives", "spark.yarn.dist.archives"])?;
    let keytab = take(["spark.yarn.keytab", "spark.kerberos.keytab"])?.pop();
    (spark.jars, spark.files, spark.py_files, spark.archives, spark.keytab) =
        (jars, files, py_files, archives, keytab);
    Ok(())
}
