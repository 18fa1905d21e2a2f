//! `neap get`.

use anyhow::Result;
use neap_api::{Client, Cluster, Definition, Detail, Node, Pool, Queue, Run, RunQuery, Step};
use neap_spec::{Runtime, State, Time};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::arguments::{Format, Get, Kind};
use crate::connection::Connection;
use crate::exit::{Status, bad_input};
use crate::terminal::{self, coloured, elapsed, local_time, report, table};

const RUNS_IN_A_TABLE: usize = 30;
pub const LARGEST_PAGE: usize = 1000;

pub async fn get(get: Get, format: Format) -> Result<Status> {
    let (is_of_runs, is_filtered) = (get.state.is_some() || get.of.is_some(), get.queue.is_some());
    if (is_of_runs || is_filtered && get.kind != Kind::Services) && get.kind != Kind::Runs
        || (is_of_runs || is_filtered) && get.name.is_some()
    {
        return Err(bad_input(
            "--queue, --state and --of narrow the list of runs, and --queue that of services",
        ));
    }
    if get.watch && get.kind != Kind::Services {
        return Err(bad_input("--watch is for services; `neap wait` follows a run"));
    }
    let connection = Connection::open()?;
    let (client, path) = (&connection.client, get.kind.plural());
    let (most, pages) = (get.limit.unwrap_or(usize::MAX), [("limit", LARGEST_PAGE)]);
    match (get.kind, &get.name) {
        (Kind::Runs, None) => list_runs(&connection, get, format).await,
        (Kind::Runs, Some(name)) => {
            let (path, launch) =
                (format!("runs/{}", connection.find_run(name).await?), get.launch || format == Format::Json);
            let run = client.get_with(&path, &[("launch", launch)]).await?;
            report(format, &run, |run| run_text(run, &connection))
        }
        (Kind::Services, None) => super::services::list(&connection, get, format).await,
        (Kind::Services, Some(name)) => super::services::show(&connection, name, format).await,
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
        (Kind::Nodes, name) => show_few(client, &path, name, format, node_table).await,
        (Kind::Pools, name) => show_few(client, &path, name, format, pool_table).await,
        (Kind::Runtimes, name) => show_few(client, &path, name, format, runtime_table).await,
        (Kind::Clusters, name) => show_few(client, &path, name, format, cluster_table).await,
    }
}

/// One or all of a kind whose list has no pages.
async fn show_few<T: DeserializeOwned + Serialize>(
    client: &Client,
    path: &str,
    name: &Option<String>,
    format: Format,
    table: fn(&[T]) -> String,
) -> Result<Status> {
    match name {
        None => report(format, &client.get::<Vec<T>>(path).await?, |all| table(all)),
        Some(name) => report(format, &client.get(&format!("{path}/{name}")).await?, |one| {
            table(std::slice::from_ref(one))
        }),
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
        let (took, waiting) = (
            elapsed(run.started_at, run.ended_at),
            run.waiting.clone().or(run.note.clone()).unwrap_or_default(),
        );
        [
            run.id.to_string(),
            run.name.to_string(),
            run.queue.to_string(),
            coloured(run.state),
            local_time(run.created_at),
            run.due_time.map(local_time).unwrap_or_default(),
            took,
            waiting,
        ]
    };
    report(format, &runs, |runs| {
        let due = if runs.iter().any(|run| run.due_time.is_some()) { "DUE" } else { "" };
        table(["ID", "NAME", "QUEUE", "STATE", "SUBMITTED", due, "TOOK", ""], runs.iter().map(row))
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
            [coloured(run.state)]
                .into_iter()
                .chain(run.waiting.clone())
                .chain(run.note.clone())
                .collect::<Vec<_>>()
                .join(": "),
        ),
        ("version", run.version.map(|version| version.to_string()).unwrap_or_default()),
        ("step of", run.parent.map(|parent| parent.to_string()).unwrap_or_default()),
        ("due", run.due_time.map(local_time).unwrap_or_default()),
        ("submitted", local_time(run.created_at)),
        ("took", elapsed(run.started_at, run.ended_at)),
        (
            "spark ui",
            run.ui
                .as_ref()
                .map(|url| format!("{url} (`neap ui {}` signs you in)", run.id))
                .unwrap_or_default(),
        ),
        ("params", run.params.iter().map(|(name, value)| format!("{name}={value} ")).collect()),
    ];
    let row = |step: &Step| {
        let counting = || step.attempts.iter().filter(|attempt| !attempt.superseded);
        let done = counting().filter(|attempt| attempt.state == State::Succeeded).count();
        let start = counting().map(|attempt| attempt.started_at).min();
        let end = counting().filter_map(|attempt| attempt.ended_at).max().filter(|_| step.state.has_ended());
        let failure =
            counting().rfind(|attempt| attempt.state == State::Failed && step.state != State::Succeeded);
        let directory = connection.home.as_ref().zip(counting().next_back().filter(|_| step.count == 1));
        let directory = directory
            .map(|(home, attempt)| home.task_directory(run.id, attempt.serial))
            .filter(|path| path.exists());
        let notes = failure
            .map(|attempt| attempt.verdict())
            .or(step.note.clone())
            .into_iter()
            .chain(counting().filter(|_| step.count == 1).flat_map(|attempt| &attempt.values).map(
                |(name, value)| {
                    format!("{name}={}", console::truncate_str(&value.replace('\n', ", "), 40, "…"))
                },
            ))
            .chain(
                Some(listed(counting().filter_map(|attempt| attempt.child).take(10)))
                    .filter(|runs| !runs.is_empty())
                    .map(|runs| format!("as {runs}")),
            )
            .chain((!step.executors.is_empty()).then(|| {
                let running = step.executors.iter().filter(|executor| !executor.state.has_ended()).count();
                format!("{running} of {} executors running", step.executors.len())
            }))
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
    let launch = |attempt: &neap_api::Attempt| {
        let ids: String = [&attempt.driver, &attempt.application]
            .into_iter()
            .flatten()
            .map(|id| format!(", {id}"))
            .collect();
        let launch = crate::launch::text(attempt.launch.as_ref()?);
        Some(format!(
            "\n{}, index {}, attempt {}{ids}:\n{launch}",
            attempt.step, attempt.index, attempt.attempt
        ))
    };
    let launches: String = run.steps.iter().flat_map(|step| &step.attempts).filter_map(launch).collect();
    format!("{}\n{steps}{launches}", terminal::facts(facts))
}

fn of(used: String, most: Option<String>) -> String {
    most.map_or(used.clone(), |most| format!("{used} of {most}"))
}

fn queue_table(queues: &[Queue]) -> String {
    let row = |Queue { spec, guaranteed, used, waiting }: &Queue| {
        let (cpu, memory) = (
            of(used.cpu.to_string(), spec.max.cpu.map(String::from)),
            of(used.memory.rounded(), spec.max.memory.map(String::from)),
        );
        let guaranteed = [
            (guaranteed.cpu.0 > 0).then(|| format!("{} CPU", guaranteed.cpu)),
            (guaranteed.memory.0 > 0).then(|| guaranteed.memory.rounded()),
        ]
        .into_iter()
        .flatten()
        .chain(guaranteed.named.iter().map(|(name, count)| format!("{count} {name}")));
        let expiry = spec.expires.map(|expiry| expiry.time(Time::now()));
        let expiry = expiry.map(|at| {
            format!("{} {}", if at <= Time::now() { "expired" } else { "expires" }, local_time(at))
        });
        let notes = used
            .named
            .iter()
            .map(|(name, count)| format!("{count} {name}"))
            .chain(spec.draining.then(|| "draining".into()))
            .chain(expiry);
        [
            spec.name.to_string(),
            spec.weight.to_string(),
            listed(guaranteed),
            cpu,
            memory,
            waiting.to_string(),
            listed(notes),
        ]
    };
    table(["QUEUE", "WEIGHT", "GUARANTEE", "CPU", "MEMORY", "WAITING", ""], queues.iter().map(row))
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn node_table(nodes: &[Node]) -> String {
    let row = |node: &Node| {
        let Node { name, size, used, .. } = node;
        let named = size
            .named
            .iter()
            .map(|(name, count)| format!("{} of {count} {name}", used.named.get(name).unwrap_or(&0)));
        let aside = node.set_aside_until.map(|until| format!("set aside until {}", local_time(until)));
        let notes = named
            .chain(node.taints.iter().map(|taint| format!("tainted {taint}")))
            .chain(node.cordoned.then(|| "cordoned".into()))
            .chain(aside)
            .chain(node.standbys.iter().map(|standby| {
                format!(
                    "a Spark standby of {}{}",
                    standby.memory.rounded(),
                    if standby.ready { "" } else { ", warming up" }
                )
            }));
        let (cpu, memory) = (
            format!("{} of {}", used.cpu, size.cpu),
            format!("{} of {}", used.memory.rounded(), size.memory.rounded()),
        );
        [
            name.to_string(),
            cpu,
            memory,
            listed(&node.pools),
            // Every node of a cluster has several of Kubernetes' own.
            listed(
                node.labels
                    .iter()
                    .filter(|(label, _)| !label.trim_start_matches("beta.").starts_with("kubernetes.io/"))
                    .map(|(label, value)| format!("{label}={value}")),
            ),
            listed(notes),
        ]
    };
    table(["NODE", "CPU", "MEMORY", "POOLS", "LABELS", ""], nodes.iter().map(row))
}

fn pool_table(pools: &[Pool]) -> String {
    let row = |Pool { spec, is_open, changes_at, members }: &Pool| {
        let until = changes_at.map(|at| format!(" until {}", local_time(at))).unwrap_or_default();
        let (state, hours) = (
            if *is_open { "open" } else { "closed" },
            spec.open.as_ref().map_or("always".into(), ToString::to_string),
        );
        [
            spec.name.to_string(),
            members.len().to_string(),
            hours,
            format!("{state}{until}"),
            listed(spec.elastic.then_some("elastic")),
        ]
    };
    table(["POOL", "NODES", "HOURS", "STATE", ""], pools.iter().map(row))
}

fn runtime_table(runtimes: &[Runtime]) -> String {
    let row = |runtime: &Runtime| {
        let spark = runtime
            .version
            .as_ref()
            .map(ToString::to_string)
            .or(runtime.home.as_ref().map(|home| home.display().to_string()));
        let presets =
            [runtime.juicefs.as_ref().map(|_| "JuiceFS"), runtime.celeborn.as_ref().map(|_| "Celeborn")];
        let jars = runtime.jars.iter().filter_map(|jar| jar.as_str().rsplit('/').next());
        let libraries = jars
            .chain(runtime.packages.iter().chain(&runtime.python).map(String::as_str))
            .chain(presets.into_iter().flatten());
        [
            runtime.name.to_string(),
            spark.unwrap_or_default(),
            listed(libraries),
            listed(runtime.locked.keys()),
        ]
    };
    table(["RUNTIME", "SPARK", "LIBRARIES", "LOCKED"], runtimes.iter().map(row))
}

fn cluster_table(clusters: &[Cluster]) -> String {
    let row = |Cluster { spec, used }: &Cluster| {
        let cpu = of(used.cpu.to_string(), spec.max.cpu.map(|cpu| cpu.to_string()));
        let memory = of(used.memory.rounded(), spec.max.memory.map(|memory| memory.rounded()));
        [
            spec.name.to_string(),
            spec.master.to_string(),
            spec.mode.unwrap_or_default().to_string(),
            cpu,
            memory,
            listed(&spec.queues),
        ]
    };
    table(["CLUSTER", "MASTER", "MODE", "CPU", "MEMORY", "QUEUES"], clusters.iter().map(row))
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
            one.manifest.schedule().map(ToString::to_string).unwrap_or_default(),
            if one.paused { "paused".into() } else { one.next_due_time.map(local_time).unwrap_or_default() },
        ]
    };
    table(["NAME", "QUEUE", "STEPS", "VERSION", "APPLIED", "SCHEDULE", "NEXT"], definitions.iter().map(row))
}

/// It can be applied again as it is.
fn definition_text(definition: &Definition) -> String {
    let manifest = serde_json::to_string_pretty(&definition.manifest).unwrap_or_default();
    format!("# version {}, applied {}\n{manifest}\n", definition.version, local_time(definition.applied_at))
}
