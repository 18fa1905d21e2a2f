//! Command lines and manifests in; sizes, settings and Spark's own arguments out.

mod properties;
mod settings;
mod sizing;
mod submit;

use std::collections::BTreeMap;

use neap_spark::submit::{CommandLine, Translation};
use neap_spark::{Application, Conf, Context};
use neap_spec::{Cpu, Job, Manifest, ManifestFile, Memory, Resources, TaskSize};

/// What a task finds on a machine of 4 cores and 8 GiB.
#[derive(Clone, Copy, Default)]
struct Setup<'a> {
    runtime: &'a str,
    cluster: &'a str,
    quota: TaskSize,
}

#[track_caller]
fn manifest(kind: &str, fields: &str) -> Manifest {
    let mut file = ManifestFile::parse(format!("{{kind: {kind}, name: x, {fields}}}").as_bytes());
    assert_eq!(file.problems, []);
    file.manifests.remove(0).1
}

impl Setup<'_> {
    fn fit(self, job: &Job) -> Result<Application, String> {
        let Manifest::Runtime(runtime) = manifest("Runtime", self.runtime) else { panic!() };
        let cluster = (!self.cluster.is_empty()).then(|| manifest("Cluster", self.cluster));
        let cluster = if let Some(Manifest::Cluster(cluster)) = &cluster { Some(cluster) } else { None };
        let ceiling = &Resources::new(Cpu::cores(4), Memory::mib(8192));
        let context = Context { runtime: Some(&runtime), cluster, ceiling, quota: self.quota, is_pod: false };
        Application::of(&job.task, job.task.spark.as_ref().unwrap(), context)
            .map_err(|problem| problem.to_string())
    }

    /// `input` is a job's fields, or else `spark-submit`'s arguments.
    fn application(self, input: &str) -> Result<Application, String> {
        if !input.contains("spark: ") {
            return self.fit(&translate(input)?.job);
        }
        let Manifest::Job(job) = manifest("Job", input) else { panic!() };
        self.fit(&job)
    }
}

fn application(input: &str) -> Result<Application, String> {
    Setup::default().application(input)
}

fn parse(line: &str) -> Result<CommandLine, String> {
    CommandLine::parse(shlex::split(line).unwrap()).map_err(|invalid| invalid.to_string())
}

fn translate(line: &str) -> Result<Translation, String> {
    translate_with(line, &[], &[])
}

fn translate_with(
    line: &str,
    file: &[(&str, &str)],
    variables: &[(&str, &str)],
) -> Result<Translation, String> {
    let mut files = Conf::default();
    files.set_all(file.iter().copied(), "a file");
    let variables: BTreeMap<_, _> =
        variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let translation = parse(line)?.translate(files, &variables).map_err(|invalid| invalid.to_string())?;
    // The server reads it as it would any manifest.
    let job = Manifest::Job(translation.job.clone());
    assert_eq!(Manifest::from_json(&serde_json::to_value(&job).unwrap()), Ok(job), "{line}");
    Ok(translation)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, String>, expected: &str) {
    let refusal = result.err().unwrap_or_else(|| panic!("not refused: {expected}"));
    assert!(refusal.contains(expected), "{refusal}\nlacks: {expected}");
}
