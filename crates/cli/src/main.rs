//! The `neap` program: the command line, and under four of its commands, the server, the keeper, a pod's courier,
//! and what follows an application in an outside cluster.

mod arguments;
mod commands;
mod connection;
mod exit;
mod follow;
mod launch;
mod login;
mod manifests;
mod progress;
mod terminal;
mod uploads;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use neap_kube::courier;

use crate::arguments::{Arguments, Command, Errand, ServerCommand};
use crate::exit::Status;

fn main() -> ExitCode {
    let status = match commands::spark_submit::arguments() {
        Some(words) => block_on(commands::spark_submit::spark_submit(words)),
        None => dispatch(Arguments::parse()),
    };
    status.unwrap_or_else(exit::report).into()
}

fn dispatch(Arguments { command, output }: Arguments) -> Result<Status> {
    match command {
        Command::Run(run) => block_on(commands::run::run(*run, output)),
        Command::Apply(apply) => block_on(commands::apply::apply(apply, output)),
        Command::Workflows(command) => block_on(commands::workflows::dispatch(command, output)),
        Command::Services(command) => commands::services::dispatch(command, output),
        Command::Enter => neap_local::enter::run().map(Status::Programs),
        Command::Look { kind, place } => block_on(commands::look::look(kind, &place)),
        Command::Schema => {
            terminal::report(arguments::Format::Json, &neap_spec::json_schema(), |_| String::new())
        }
        Command::Check { files } => commands::apply::check(&files, output),
        Command::Get(get) => block_on(commands::get::get(get, output)),
        Command::Wait { run, timeout } => block_on(commands::runs::wait(&run, timeout, output)),
        Command::Cancel { run, detach } => block_on(commands::runs::cancel(&run, detach, output)),
        Command::Logs(logs) => block_on(commands::logs::logs(logs, output)),
        Command::Why { run } => block_on(commands::runs::why(&run, output)),
        Command::Delete(delete) => block_on(commands::apply::delete(delete, output)),
        Command::Sim(sim) => block_on(commands::sim::sim(sim, output)),
        Command::Cordon { node } => block_on(commands::nodes::cordon(&node, true, false, output)),
        Command::Drain { node } => block_on(commands::nodes::cordon(&node, true, true, output)),
        Command::Uncordon { node } => block_on(commands::nodes::cordon(&node, false, false, output)),
        Command::SparkSubmit { words } => block_on(commands::spark_submit::spark_submit(words)),
        Command::Ui { run, step } => block_on(commands::runs::ui(&run, step, output)),
        Command::Container { folder } => {
            block_on(async { neap_container::supervise(&folder).await.map(Status::Programs) })
        }
        Command::Outside { order } => {
            block_on(async { neap_remote::run(&order).await.map(Status::Programs) })
        }
        Command::Courier(errand) => block_on(async {
            match errand {
                Errand::Fetch => courier::fetch().await?,
                Errand::Keep { outputs } => courier::keep(&outputs).await?,
                Errand::Probe { addresses } => courier::probe(&addresses).await?,
            }
            Ok(Status::Done)
        }),
        Command::Doctor => block_on(commands::doctor::doctor(output)),
        Command::Info => block_on(commands::server::info(output)),
        Command::Tenancy(command) => block_on(commands::tenancy::dispatch(command, output)),
        Command::Server(mut server) => match server.command.take() {
            Some(ServerCommand::Stop { all }) => block_on(commands::server::stop(all, output)),
            Some(ServerCommand::Move { database, config }) => {
                commands::server::move_home(database, config, output)
            }
            Some(ServerCommand::Install { print }) => block_on(commands::install::install(print, output)),
            None => commands::server::serve(server),
        },
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "neap", &mut script);
            terminal::print(&script).map(|()| Status::Done)
        }
        Command::Keeper { home } => neap_local::keeper::run(&home).map(|()| Status::Done),
    }
}

fn block_on(command: impl Future<Output = Result<Status>>) -> Result<Status> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = runtime.block_on(command);
    // A write to a reader that has stopped reading would never be over.
    runtime.shutdown_background();
    status
}
