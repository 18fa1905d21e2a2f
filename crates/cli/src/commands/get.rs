//! `neap get`.

use anyhow::{Context, Result};
use neap_api::{Definition, Detail, Node, Queue, Run, RunQuery, Step};
use neap_spec::{Memory, State};

use crate::arguments::{Format, Get, Kind};
use crate::connection::Connection;
use crate::exit::{Status, bad_input};
use crate::terminal::{self, coloured, elapsed, local_time, report, table};

const RUNS_IN_A_TABLE: usize = 30;
pub const LARGEST_PAGE: usize = 1000;

pub async fn get(get: Get, format: Format) -> Result<Status> {
    let is_filtered = get.queue.is_some() || get.state.is_some() || get.of.is_some();
    if is_filtered && (get.kind != Kind::Runs || get.name.is_some()) {
        return Err(bad_input("--queue, --state and --of narrow the list of runs, and nothing else"));
    }
    let connection = Connection::open()?;
    let (client, path) = (&connection.client, get.kind.plural());
    let (most, pages) = (get.limit.unwrap_or(usize::MAX), [("limit", LARGEST_PAGE)]);
    match (get.kind, &get.name) {
        (Kind::Runs, None) => list_runs(&connection, get, format).await,
        (Kind::Runs, Some(name)) => {
            let run = client.get(&format!("runs/{}", connection.find_run(name).await?)).await?;
            report(format, &run, |run| run_text(run, &connection))
        }
        (Kind::Queues, None) => {
            report(format, &client.list(&path, &pages, most).await?, |queues| queue_table(queues))
        }
        (Kind::Queues, Some(name)) => {
            report(format, &client.get(&format!("{path}/{name}")).await?, |queue| {
                queue_table(std::slice::from_ref(queue))
            })
        }
        (Kind::Jobs | Kind::Workflows, None) => {
            report(format, &client.list(&path, &pages, most).await?, |all| definition_table(all))
        }
        (Kind::Jobs | Kind::Workflows, Some(name)) => {
            report(format, &client.get(&format!("{path}/{name}")).await?, definition_text)
        }
        (Kind::Nodes, None) => {
            report(format, &client.get::<Vec<Node>>(&path).await?, |nodes| node_table(nodes))
        }
        (Kind::Nodes, Some(name)) => {
            let node =
                client.get::<Vec<Node>>(&path).await?.into_iter().find(|node| node.name.as_str() == name);
            report(format, &node.with_context(|| format!("there is no node `{name}`"))?, |node| {
                node_table(std::slice::from_ref(node))
            })
        }
    }
}

async fn list_runs(connection: &Connection, get: Get, format: Format) -> Result<Status> {
    let (detail, usual) =
        if format == Format::Json { (Detail::Attempts, usize::MAX) } else { (Detail::Run, RUNS_IN_A_TABLE) };
    let most = get.limit.unwrap_or(usual);
    // One more than is shown tells whether there are more.
    let asked = most.saturating_add(1);
    let query = RunQuery {
        queue: get.queue,
        name: get.of,
        state: get.state,
        before: None,
        limit: Some(asked.min(LARGEST_PAGE)),
        detail,
    };
    let mut runs: Vec<Run> = connection.client.list("runs", &query, asked).await?;
    let has_more = runs.len() > most;
    runs.truncate(most);
    let row = |run: &Run| {
        let (took, waiting) =
            (elapsed(run.started_at, run.ended_at), run.waiting.clone().unwrap_or_default());
        [
            run.id.to_string(),
            run.name.to_string(),
            run.queue.to_string(),
            coloured(run.state),
            local_time(run.created_at),
            took,
            waiting,
        ]
    };
    report(format, &runs, |runs| {
        table(["ID", "NAME", "QUEUE", "STATE", "SUBMITTED", "TOOK", ""], runs.iter().map(row))
    })?;
    if has_more && get.limit.is_none() {
        terminal::note(format!("these are the latest {most}; for more, use --limit"));
    }
    Ok(Status::Done)
}

fn run_text(run: &Run, connection: &Connection) -> String {
    let facts = [
        ("run", format!("{} {}/{}", run.id, run.queue, run.name)),
        (
            "state",
            [coloured(run.state)].into_iter().chain(run.waiting.clone()).collect::<Vec<_>>().join(": "),
        ),
        ("submitted", local_time(run.created_at)),
        ("took", elapsed(run.started_at, run.ended_at)),
        ("params", run.params.iter().map(|(name, value)| format!("{name}={value} ")).collect()),
    ];
    let row = |step: &Step| {
        let done = step.attempts.iter().filter(|attempt| attempt.state == State::Succeeded).count();
        let start = step.attempts.iter().map(|attempt| attempt.started_at).min();
        let end = step
            .attempts
            .iter()
            .filter_map(|attempt| attempt.ended_at)
            .max()
            .filter(|_| step.state.has_ended());
        let failure = step
            .attempts
            .iter()
            .rfind(|attempt| attempt.state == State::Failed && step.state != State::Succeeded);
        let directory = connection.home.as_ref().zip(step.attempts.last().filter(|_| step.count == 1));
        let directory = directory
            .map(|(home, attempt)| home.task_directory(run.id, attempt.serial))
            .filter(|path| path.exists());
        let notes = failure
            .map(|attempt| attempt.verdict())
            .into_iter()
            .chain(directory.map(|path| format!("files in {}", path.display())));
        let (tasks, attempts) = (format!("{done}/{}", step.count), step.attempts.len().to_string());
        [
            step.name.to_string(),
            coloured(step.state),
            tasks,
            attempts,
            elapsed(start, end),
            notes.collect::<Vec<_>>().join("; "),
        ]
    };
    let steps = table(["STEP", "STATE", "DONE", "ATTEMPTS", "TOOK", ""], run.steps.iter().map(row));
    format!("{}\n{steps}", terminal::facts(facts))
}

fn queue_table(queues: &[Queue]) -> String {
    let of =
        |used: String, most: Option<String>| most.map_or(used.clone(), |most| format!("{used} of {most}"));
    let row = |queue: &Queue| {
        let cpu = of(queue.used.cpu.to_string(), queue.max.cpu.map(|cpu| cpu.to_string()));
        let memory = of(queue.used.memory.rounded(), queue.max.memory.map(Memory::rounded));
        [queue.name.to_string(), queue.weight.to_string(), cpu, memory, queue.waiting.to_string()]
    };
    table(["QUEUE", "WEIGHT", "CPU", "MEMORY", "WAITING"], queues.iter().map(row))
}

fn node_table(nodes: &[Node]) -> String {
    let row = |Node { name, size, used }: &Node| {
        [
            name.to_string(),
            format!("{} of {}", used.cpu, size.cpu),
            format!("{} of {}", used.memory.rounded(), size.memory.rounded()),
        ]
    };
    table(["NODE", "CPU", "MEMORY"], nodes.iter().map(row))
}

fn definition_table(definitions: &[Definition]) -> String {
    let row = |one: &Definition| {
        let steps = one.manifest.tasks().len().to_string();
        [
            one.name.to_string(),
            one.queue.to_string(),
            steps,
            one.version.to_string(),
            local_time(one.applied_at),
        ]
    };
    table(["NAME", "QUEUE", "STEPS", "VERSION", "APPLIED"], definitions.iter().map(row))
}

/// It can be applied again as it is.
fn definition_text(definition: &Definition) -> String {
    let manifest = serde_json::to_string_pretty(&definition.manifest).unwrap_or_default();
    format!("# version {}, applied {}\n{manifest}\n", definition.version, local_time(definition.applied_at))
}
