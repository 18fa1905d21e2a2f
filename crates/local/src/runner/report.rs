//! Shows how an attempt is started, with secrets hidden.

use neap_model::{Launch, Program};
use neap_spark::secrecy::{HIDDEN, is_sensitive, shown};
use neap_spec::{LaunchReport, Sourced};

use crate::environment::is_about_tools;
use crate::protocol::Spawn;
use crate::spark::Invocation;

const SHELL: &str = "the submitter's shell";

fn origin(launch: &Launch, name: &str, value: &str) -> String {
    let is_this = |(other, given): (&String, &String)| other == name && given == value;
    let spark = if let Program::Spark(spark) = &launch.program { Some(spark) } else { None };
    let runtime =
        spark.and_then(|spark| spark.runtime.as_ref()).filter(|runtime| runtime.spec.env.iter().any(is_this));
    let cluster =
        spark.and_then(|spark| spark.cluster.as_ref()).filter(|cluster| cluster.env.iter().any(is_this));
    match (launch.secrets.iter().find(|(variable, _)| variable == name), cluster, runtime) {
        (Some((_, path)), ..) => format!("the secret {path}"),
        _ if name.starts_with("NEAP_")
            && launch.plan.caller.env.get(name).is_none_or(|given| given != value) =>
        {
            "Neap".into()
        }
        _ if launch.env.iter().any(|(name, value)| is_this((name, value))) => "the manifest's `env`".into(),
        (_, Some(cluster), _) => format!("cluster {}", cluster.name),
        (.., Some(runtime)) => format!("runtime {}", runtime.spec.name),
        _ if launch.plan.caller.env.iter().any(is_this) => SHELL.into(),
        _ => "Neap".into(),
    }
}

pub fn report(launch: &Launch, spawn: &Spawn, spark: Option<&Invocation>) -> LaunchReport {
    let mask = |text: &str| {
        spawn
            .secrets
            .iter()
            .filter(|secret| !secret.is_empty())
            .fold(text.to_string(), |text, secret| text.replace(secret, HIDDEN))
    };
    let word = |word: &String| match word.split_once('=') {
        Some((name, value)) if is_sensitive(name, value) => format!("{name}={HIDDEN}"),
        _ => mask(shown("", word)),
    };
    let variable = |(name, value): (&String, &String)| {
        let origin = origin(launch, name, value);
        // Nobody can tell what else in a shell is secret.
        let is_private = origin == SHELL && !is_about_tools(name);
        (
            name.clone(),
            Sourced { value: if is_private { HIDDEN.into() } else { mask(shown(name, value)) }, origin },
        )
    };
    let settings = spark.iter().flat_map(|spark| &spark.application.conf.0).map(|(name, setting)| {
        (name.clone(), Sourced { value: mask(shown(name, &setting.value)), origin: setting.origin.clone() })
    });
    let image = neap_container::image_of(launch);
    let mut report = LaunchReport {
        image: image.map(String::from),
        command: spark.map_or(&spawn.arguments, |spark| &spark.command).iter().map(word).collect(),
        directory: match image {
            Some(_) => neap_container::working_directory(launch).unwrap_or("its image's").into(),
            None => spawn.directory.display().to_string(),
        },
        environment: spawn.environment.iter().map(variable).collect(),
        settings: settings.collect(),
        start: None,
    };
    report.settings.sort_keys();
    report
}
