//! From how a service stands to what the API, the gateways and Prometheus are shown. Pure.

use std::net::SocketAddr;

use neap_api::{self as api, Door, MemberState, Route, Target, TargetGroup};
use neap_core::{Member, ServiceStatus};
use neap_spec::{Protocol, Service, ServicePort, ServiceState};

use crate::discovery::Published;

fn service<'a>(status: &ServiceStatus<'a>) -> Option<&'a Service> {
    status.definition?.manifest.as_service()
}

fn ready<'a>(status: &'a ServiceStatus) -> impl Iterator<Item = &'a Member<'a>> {
    status.members.iter().filter(|member| member.instance.ready_since.is_some())
}

/// Each with its name.
fn endpoints<'a>(
    member: &Member<'a>,
) -> impl Iterator<Item = (&'a String, &'a ServicePort, SocketAddr)> + use<'a> {
    let (address, ports) = (member.instance.address, member.serving.ports.iter().zip(&member.instance.ports));
    ports.filter_map(move |((name, port), number)| Some((name, port, (address?, *number).into())))
}

pub(crate) fn summary(status: &ServiceStatus) -> api::Service {
    let (record, service) = (status.record, service(status));
    let failure = record.failure.clone().map(|failure| api::RolloutFailure {
        version: failure.version,
        cause: failure.cause,
        run: failure.run,
        rolled_back_to: failure.rolled_back_to,
    });
    api::Service {
        name: record.path.name.clone(),
        queue: record.path.queue.clone(),
        state: status.state,
        instances: service.map_or(0, |service| record.scaled.unwrap_or(service.instances)),
        ready: ready(status).count() as u32,
        upgraded: status.upgraded,
        endpoints: ready(status).filter_map(|member| Some(endpoints(member).next()?.2)).collect(),
        host: service.and_then(|service| service.serving.web_port()).map(|_| record.path.host()),
        public: service.is_some_and(|service| service.public),
        version: status.definition.map(|definition| definition.version),
        run: status.run,
        waiting: None,
        failure,
        note: record.note.clone(),
        members: None,
        manifest: None,
    }
}

pub(crate) fn whole(status: &ServiceStatus) -> api::Service {
    let member = |one @ Member { attempt, instance, version, .. }: &Member| api::Member {
        index: attempt.index,
        state: match () {
            _ if instance.is_draining => MemberState::Draining,
            _ if attempt.stop.is_some() => MemberState::Stopping,
            _ if instance.ready_since.is_some() => MemberState::Ready,
            _ if instance.address.is_some() => MemberState::Unready,
            _ => MemberState::Starting,
        },
        version: *version,
        run: attempt.id.run,
        attempt: attempt.number,
        node: attempt.node.clone(),
        pid: attempt.start().map(|start| start.pid).filter(|pid| *pid != 0),
        pod: attempt.pod.as_ref().map(|pod| format!("{}/{}", pod.namespace, pod.name)),
        endpoints: endpoints(one).map(|(name, _, address)| (name.clone(), address)).collect(),
        volume: instance.volume.clone(),
        started_at: attempt.start().map(|start| start.at),
        trouble: instance.trouble.clone(),
    };
    let manifest = status.definition.map(|definition| definition.manifest.clone().into());
    api::Service { members: Some(status.members.iter().map(member).collect()), manifest, ..summary(status) }
}

fn target(member: &Member, (_, port, address): (&String, &ServicePort, SocketAddr)) -> Target {
    Target { instance: member.attempt.id.to_string(), address, is_http2: port.protocol == Protocol::Http2 }
}

pub(crate) fn published(status: &ServiceStatus) -> Published {
    let (summary, path, service) = (summary(status), &status.record.path, service(status));
    let of_web = |member: &Member| Some(target(member, endpoints(member).nth(member.serving.web_port()?.0)?));
    let web =
        summary.host.clone().map(|key| Door { key, targets: ready(status).filter_map(of_web).collect() });
    let own_ports =
        service.into_iter().flat_map(|service| &service.serving.ports).filter_map(|(name, port)| {
            let of_member =
                |member: &Member| Some(target(member, endpoints(member).find(|(own, ..)| *own == name)?));
            Some(Door {
                key: format!(":{}", port.listen?),
                targets: ready(status).filter_map(of_member).collect(),
            })
        });
    let route = Route {
        service: path.clone(),
        is_public: summary.public,
        is_on_demand: service.is_some_and(|service| service.idle.is_some()),
        is_expected: summary.instances > 0 && summary.state != ServiceState::Failed,
        doors: web.into_iter().chain(own_ports).collect(),
    };
    let groups = |member: &Member| {
        let labels = [
            ("service", path.name.to_string()),
            ("queue", path.queue.to_string()),
            ("index", member.attempt.index.to_string()),
            ("version", member.version.to_string()),
            ("node", member.attempt.node.to_string()),
        ];
        let group = |(name, _, address): (&String, _, SocketAddr)| {
            let labels = labels
                .iter()
                .cloned()
                .chain([("port", name.clone())])
                .map(|(label, value)| (format!("__meta_neap_{label}"), value));
            TargetGroup { targets: vec![address.to_string()], labels: labels.collect() }
        };
        endpoints(member).map(group).collect::<Vec<_>>()
    };
    Published { targets: ready(status).flat_map(groups).collect(), summary, route }
}
