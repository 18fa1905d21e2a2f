//! `neap scale`, `restart`, `promote` and `deploy`, and what `get` shows of services.

use anyhow::Result;
use neap_api::{Event, Info, Member, ScaleRequest, Service, ServiceQuery, ServiceRequest};
use neap_spec::{FullPath, ManifestFile, QueuePath, ServiceState};
use serde_json::{Value, json};

use super::get::LARGEST_PAGE;
use super::{apply, exec, gateway, rollouts};
use crate::arguments::services::{Deploy, Named, Services};
use crate::arguments::{Format, Get};
use crate::connection::Connection;
use crate::exit::Status;
use crate::manifests::{Loaded, Manifests};
use crate::terminal::{self, counted, defused, elapsed, table};

pub fn dispatch(command: Services, format: Format) -> Result<Status> {
    match command {
        Services::Scale { name, instances, tree, wait } => {
            crate::block_on(scale(ScaleRequest { name, tree, instances: instances.0 }, wait, format))
        }
        Services::Restart(named) => crate::block_on(act("restart", "is being restarted", named, format)),
        Services::Promote(named) => {
            crate::block_on(act("promote", "goes on past its canaries", named, format))
        }
        Services::Deploy(arguments) => crate::block_on(deploy(*arguments, format)),
        Services::Exec { name, index, command } => crate::block_on(exec::exec(name, index, command)),
        Services::Gateway(arguments) => gateway::serve(arguments),
    }
}

pub fn path(service: &Service) -> FullPath {
    FullPath { queue: service.queue.clone(), name: service.name.clone() }
}

async fn scale(request: ScaleRequest, wait: bool, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    let scaled: Vec<Service> = connection.client.post("scale", &request).await?;
    let text = |service: &Service| {
        format!("service {} scaled to {}\n", path(service), counted(service.instances as usize, "instance"))
    };
    match &scaled[..] {
        [one] if request.name.is_some() => terminal::report(format, one, text),
        _ => terminal::report(format, &scaled, |all| all.iter().map(text).collect()),
    }?;
    rollouts::wait(
        &connection,
        scaled.iter().filter(|_| wait).map(|service| (path(service).to_string(), service.failure.clone())),
    )
    .await
}

async fn act(action: &str, news: &str, Named { name, wait }: Named, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    let service: Service = connection.client.post(action, &ServiceRequest { name }).await?;
    terminal::report(format, &service, |service| format!("service {} {news}\n", path(service)))?;
    rollouts::wait(&connection, wait.then(|| (path(&service).to_string(), None))).await
}

async fn deploy(
    Deploy { name, archive, command, instances, queue, ports, cpu, memory, volume, image, print }: Deploy,
    format: Format,
) -> Result<Status> {
    // One machine is one node.
    let has_nodes = print || Connection::open()?.client.get::<Info>("info").await?.kubernetes;
    let mut manifest = json!({
        "kind": "Service", "name": name, "queue": queue, "instances": instances, "image": image, "cpu": cpu, "memory": memory,
        "files": [{"from": archive, "unpack": true}], "run": command, "ports": ports,
        "stateful": volume.map_or(Value::Bool(true), |volume| json!({"volume": volume})),
        "placement": has_nodes.then(|| json!({"unique": "node"})),
    });
    manifest.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    let text = serde_json::to_string_pretty(&manifest)? + "\n";
    if print {
        return terminal::print(text).map(|()| Status::Done);
    }
    let loaded = Loaded {
        name: "(the manifest that --print shows)".into(),
        folder: ".".into(),
        file: ManifestFile::parse(text.as_bytes()),
    };
    apply::send(Manifests::of(vec![loaded]), Default::default(), true, format).await
}

fn remark(service: &Service) -> String {
    let failure = service.failure.as_ref().map(rollouts::failure_text);
    defused(&service.waiting.clone().or(failure).unwrap_or_default())
}

fn state(state: ServiceState) -> String {
    let like = match state {
        ServiceState::Ready => neap_spec::State::Succeeded,
        ServiceState::Failed | ServiceState::Degraded => neap_spec::State::Failed,
        ServiceState::Starting | ServiceState::Upgrading | ServiceState::Stopping => {
            neap_spec::State::Running
        }
        ServiceState::Canary => neap_spec::State::Waiting,
        ServiceState::Stopped | ServiceState::Idle | ServiceState::Deleted => neap_spec::State::Skipped,
    };
    terminal::colour(like).apply_to(state).to_string()
}

fn row(service: &Service) -> [String; 7] {
    let version = service.version.map(|version| version.to_string()).unwrap_or_default();
    let ready = format!("{}/{}", service.ready, service.instances);
    [
        service.name.to_string(),
        service.queue.to_string(),
        state(service.state),
        ready,
        version,
        service.host.clone().unwrap_or_default(),
        remark(service),
    ]
}

pub fn text(service: &Service, info: &Info) -> String {
    let (scheme, port) =
        (info.url.split(':').next().unwrap_or_default(), info.http.rsplit(':').next().unwrap_or_default());
    let door = if service.public { "" } else { " (it needs a token; `neap ui` signs you in)" };
    let facts = terminal::facts([
        ("service", path(service).to_string()),
        ("state", state(service.state)),
        ("ready", format!("{} of {}", service.ready, service.instances)),
        ("version", service.version.map(|version| version.to_string()).unwrap_or_default()),
        (
            "url",
            service.host.as_ref().map(|host| format!("{scheme}://{host}:{port}/{door}")).unwrap_or_default(),
        ),
        ("waiting", service.waiting.clone().unwrap_or_default()),
        ("failure", service.failure.as_ref().map(rollouts::failure_text).unwrap_or_default()),
        ("note", service.note.clone().unwrap_or_default()),
    ]);
    let row = |member: &Member| {
        let endpoints: Vec<_> =
            member.endpoints.iter().map(|(name, address)| format!("{name}={address}")).collect();
        let process = member.pod.clone().or(member.pid.map(|pid| pid.to_string())).unwrap_or_default();
        [
            member.index.to_string(),
            member.state.to_string(),
            member.version.to_string(),
            member.run.to_string(),
            member.attempt.to_string(),
            member.node.to_string(),
            process,
            elapsed(member.started_at, None),
            endpoints.join(" "),
            member.trouble.clone().unwrap_or_default(),
        ]
    };
    match service.members.as_deref() {
        None | Some([]) => facts,
        Some(members) => format!(
            "{facts}\n{}",
            table(
                ["INDEX", "STATE", "VERSION", "RUN", "ATTEMPT", "NODE", "PROCESS", "UP", "ENDPOINTS", ""],
                members.iter().map(row)
            )
        ),
    }
}

pub async fn show(connection: &Connection, name: &str, format: Format) -> Result<Status> {
    let (service, info): (Service, _) =
        (connection.client.get(&format!("services/{name}")).await?, connection.client.get("info").await?);
    terminal::report(format, &service, |service| text(service, &info))
}

pub async fn list(connection: &Connection, get: Get, format: Format) -> Result<Status> {
    // First, so that nothing falls between the two.
    let events = if get.watch { Some(connection.client.events().await?) } else { None };
    let query = ServiceQuery { queue: get.queue.clone(), after: None, limit: Some(LARGEST_PAGE) };
    let all: Vec<Service> =
        connection.client.list("services", &query, get.limit.unwrap_or(usize::MAX)).await?;
    terminal::report(format, &all, |all| {
        table(["NAME", "QUEUE", "STATE", "READY", "VERSION", "HOST", ""], all.iter().map(row))
    })?;
    let Some(mut events) = events else { return Ok(Status::Done) };
    let is_meant = |queue: &QueuePath| get.queue.as_ref().is_none_or(|top| queue.is_within(top));
    while let Some(events) = events.next().await? {
        for event in events {
            if let Event::Service { service } = event
                && is_meant(&service.queue)
            {
                terminal::report(format, &service, |service| {
                    terminal::columns(&[row(service).into()]).concat() + "\n"
                })?;
            }
        }
    }
    anyhow::bail!("the server has stopped")
}
