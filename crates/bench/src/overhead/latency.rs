//! How long a user waits for tasks that cannot overlap. Neap's clock covers its whole command.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::benchmark::Setting;
use crate::neap::Neap;
use crate::peers::hyperqueue::{self, Work};
use crate::peers::nomad::Nomad;
use crate::report::{Comparison, Row, Target, Timing};
use crate::timing::{self, interleaved_medians, median_of};

const ONE_JOB: &[&str] = &["run", "--", "true"];

pub fn chain(setting: &Setting) -> Result<Row> {
    let (steps, samples) = setting.scale((200, 11), (20, 1));
    let directory = setting.empty_directory()?;
    let workflow = directory.join("chain.yaml");
    fs::write(&workflow, chain_workflow(steps))?;
    fs::write(directory.join("Makefile"), chain_makefile(steps))?;
    let workflow = workflow.to_str().context("the scratch directory's path is not UTF-8")?;
    let mut make = Command::new("make");
    make.args(["--no-builtin-rules", &format!("step{steps}")]).current_dir(&directory);

    let server = Neap::warm(setting)?;
    setting.settle_disk()?;
    let (neap, make) = interleaved_medians(
        samples,
        || server.time(&["run", workflow]),
        || {
            let finished = timing::run(&mut make)?;
            let ran = finished.stdout.lines().filter(|&line| line == "/bin/true").count();
            ensure!(ran == steps, "make ran {ran} of {steps} steps");
            Ok(finished.took)
        },
    )?;
    server.verify(1 + samples, 1 + samples * steps)?;
    let hyperqueue = hyperqueue::median(setting, Work::Chain(steps), 1)?;
    let timing = |took| Timing { tasks: steps, took };
    let comparison = Comparison {
        work: format!("Chain of {steps} steps"),
        target: Target::AtMostTimes(2.5),
        neap: timing(neap),
        baseline_name: "`make`".into(),
        baseline: timing(make),
        hyperqueue: Some(timing(hyperqueue)),
        // It has no dependencies between jobs.
        nomad: None,
    };
    Ok(comparison.row())
}

pub fn chain_workflow(steps: usize) -> String {
    let later =
        (2..=steps).map(|step| format!("  step{step}: {{run: [/bin/true], after: [step{}]}}\n", step - 1));
    format!(
        "kind: Workflow\nname: chain\nsteps:\n  step1: {{run: [/bin/true]}}\n{}",
        later.collect::<String>()
    )
}

/// Recipes this plain are run with no shell, as Neap's are.
fn chain_makefile(steps: usize) -> String {
    let later = (2..=steps).map(|step| format!("step{step}: step{}\n\t/bin/true\n", step - 1));
    format!("step1:\n\t/bin/true\n{}", later.collect::<String>())
}

pub fn warm_job(setting: &Setting) -> Result<Row> {
    let samples = setting.scale(301, 11);
    let server = Neap::warm(setting)?;
    setting.settle_disk()?;
    let spawn = || Ok(timing::run(&mut Command::new("/bin/true"))?.took);
    let (neap, spawn) = interleaved_medians(samples, || server.time(ONE_JOB), spawn)?;
    server.verify(1 + samples, 1 + samples)?;
    let hyperqueue = hyperqueue::median(setting, Work::Array(1), setting.scale(11, 3))?;
    let mut agent = Nomad::warm(setting)?;
    let nomad = median_of(setting.scale(5, 1), || agent.time_jobs(1, 1, 1))?;
    let timing = |took| Timing { tasks: 1, took };
    let comparison = Comparison {
        work: "`neap run -- true`, warm".into(),
        target: Target::AtMostTimes(8.0),
        neap: timing(neap),
        baseline_name: "spawning `/bin/true`".into(),
        baseline: timing(spawn),
        hyperqueue: Some(timing(hyperqueue)),
        nomad: Some(timing(nomad)),
    };
    Ok(comparison.row())
}

/// Neap's clock covers the start of its three processes. HyperQueue's starts once Python is up and has
/// imported it, which is the reading kindest to HyperQueue.
pub fn first_job(setting: &Setting) -> Result<Row> {
    let (neap, hyperqueue) = interleaved_medians(
        setting.scale(11, 1),
        || {
            let neap = Neap::with_empty_home(setting)?;
            setting.settle_disk()?;
            let took = neap.time(ONE_JOB)?;
            neap.verify(1, 1)?;
            Ok(took)
        },
        || {
            setting.settle_disk()?;
            hyperqueue::median(setting, Work::FirstJob, 1)
        },
    )?;
    let nomad = median_of(setting.scale(3, 1), || Ok(Nomad::warm(setting)?.first_job))?;
    let timing = |took| Timing { tasks: 1, took };
    let comparison = Comparison {
        work: "`neap run -- true`, from an empty home".into(),
        target: Target::AtMostTimes(1.0),
        neap: timing(neap),
        baseline_name: "HyperQueue's first job".into(),
        baseline: timing(hyperqueue),
        hyperqueue: Some(timing(hyperqueue)),
        nomad: Some(timing(nomad)),
    };
    Ok(comparison.row())
}
