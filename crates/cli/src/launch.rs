//! How an attempt was started, or would be, for people.

use indexmap::IndexMap;
use neap_spec::{JvmStart, LaunchReport, Sourced};

fn section(title: &str, values: &IndexMap<String, Sourced>) -> String {
    let lines = values.iter().map(|(name, Sourced { value, origin })| {
        format!("    {name}={value}  {}\n", console::style(format!("({origin})")).dim())
    });
    if values.is_empty() { String::new() } else { format!("  {title}:\n{}", lines.collect::<String>()) }
}

pub fn text(launch: &LaunchReport) -> String {
    let command = shlex::try_join(launch.command.iter().map(String::as_str)).unwrap_or_default();
    let start = launch.start.map(|start| match start {
        JvmStart::Cold => "cold",
        JvmStart::Archive => "cold, from a class-data archive",
        JvmStart::Warming => "on a standby that was still warming up",
        JvmStart::Standby => "on a standby",
    });
    let start = start.map(|start| format!("  started: {start}\n")).unwrap_or_default();
    let (settings, environment) =
        (section("settings", &launch.settings), section("environment", &launch.environment));
    let image = launch.image.as_ref().map(|image| format!("  image: {image}\n")).unwrap_or_default();
    format!("{image}  command: {command}\n  directory: {}\n{start}{settings}{environment}", launch.directory)
}
