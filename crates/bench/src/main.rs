//! `neap-bench`: measures Neap beside baselines and peers in one run, and prints a Markdown table.
//!
//! A missed target is a result. Work that did not happen is an error.

mod benchmark;
mod http;
mod isolation;
mod kubernetes;
mod machine;
mod neap;
mod overhead;
mod peers;
mod processes;
mod report;
mod scheduler;
mod services;
mod spark;
mod timing;
mod workflows;

use std::path::{self, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::benchmark::{Benchmark, Setting};
use crate::peers::Peer;

/// Each group is a module.
const GROUPS: &[&[Benchmark]] = &[
    overhead::BENCHMARKS,
    workflows::BENCHMARKS,
    services::BENCHMARKS,
    scheduler::BENCHMARKS,
    spark::BENCHMARKS,
    kubernetes::BENCHMARKS,
];

/// Measures Neap beside baselines and peers, and prints a Markdown table
#[derive(Parser)]
struct Arguments {
    /// The binary to measure
    #[arg(long, value_name = "PATH")]
    neap: PathBuf,
    /// Where the peers are installed, on first use
    #[arg(long, value_name = "DIR")]
    tools: PathBuf,
    /// A directory on a real disk, for state that is removed afterwards [default: the parent of --tools]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Run only these benchmarks
    #[arg(long, value_name = "NAME", num_args = 1..)]
    #[arg(value_parser = PossibleValuesParser::new(benchmarks().map(|benchmark| benchmark.name)))]
    only: Vec<String>,
    /// Do little work and take few samples, to see that everything runs
    #[arg(long)]
    quick: bool,
}

fn benchmarks() -> impl Iterator<Item = &'static Benchmark> {
    GROUPS.iter().copied().flatten()
}

impl Arguments {
    fn chosen(&self) -> impl Iterator<Item = &'static Benchmark> {
        benchmarks()
            .filter(|benchmark| self.only.is_empty() || self.only.iter().any(|name| name == benchmark.name))
    }
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let tools = path::absolute(&arguments.tools)?;
    ensure!(arguments.neap.is_file(), "there is no binary at {}; build it first", arguments.neap.display());
    match isolation::enter()? {
        Some(scratch) => {
            let neap = path::absolute(&arguments.neap)?;
            measure(
                &arguments,
                &Setting { neap, tools, scratch, cores: machine::cores(), quick: arguments.quick },
            )?;
            Ok(ExitCode::SUCCESS)
        }
        None => prepare_and_isolate(&arguments, tools),
    }
}

fn prepare_and_isolate(arguments: &Arguments, tools: PathBuf) -> Result<ExitCode> {
    let parent =
        arguments.scratch.as_deref().or(tools.parent()).context("--tools has no parent; give --scratch")?;
    std::fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
    machine::ensure_on_disk(parent)?;
    for peer in arguments.chosen().flat_map(|benchmark| benchmark.peers) {
        peer.ensure_installed(&tools)?;
    }
    let scratch = tempfile::Builder::new().prefix("bench-").tempdir_in(parent.canonicalize()?)?;
    isolation::rerun_isolated(scratch.path())
}

fn measure(arguments: &Arguments, setting: &Setting) -> Result<()> {
    let machine = machine::describe(&setting.scratch)?;
    let mut rows = Vec::new();
    for benchmark in arguments.chosen() {
        eprintln!("Measuring {}", benchmark.name);
        rows.push((benchmark.measure)(setting).with_context(|| format!("`{}` failed", benchmark.name))?);
    }
    println!("{}\n{machine}", report::table(&rows));
    let peers: Vec<_> = arguments.chosen().flat_map(|benchmark| benchmark.peers).collect();
    if peers.iter().any(|peer| matches!(peer, Peer::HyperQueue | Peer::Nomad)) {
        println!("{}", peers::conditions());
    }
    if peers.iter().any(|peer| matches!(peer, Peer::Spark)) {
        println!("{}", spark::install::conditions(&setting.tools)?);
    }
    if setting.quick {
        println!("This was a quick run: too little work and too few samples to quote.");
    }
    Ok(())
}
