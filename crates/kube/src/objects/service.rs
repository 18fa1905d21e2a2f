//! What a service adds to an instance's pod, and the objects that outlast its pods: its Services and its claims.

use neap_model::{DATA, Instance};
use neap_spec::{Check, Period, Serving};
use serde_json::{Value, json};

use super::pod::{bytes, literal};
use super::{Made, Maker, object, placement, push};

/// On all that is a service's, with its name in its tenant.
pub const SERVICE: &str = "neap/service";
/// On a pod until its drain begins.
pub const SERVING: &str = "neap/serving";

fn seconds(period: Period) -> u64 {
    period.0.div_ceil(1000).max(1)
}

fn probe(check: &Check, serving: &Serving, instance: &Instance) -> Value {
    let mut probe = json!({"periodSeconds": seconds(check.every()), "timeoutSeconds": seconds(check.timeout()), "failureThreshold": check.failures()});
    let port = instance.ports.get(serving.port_of(check));
    match (&check.http, &check.run) {
        (Some(path), _) => probe["httpGet"] = json!({"path": path, "port": port}),
        (_, Some(command)) => {
            probe["exec"]["command"] = command.words().iter().map(|word| literal(word)).collect()
        }
        _ => probe["tcpSocket"] = json!({"port": port}),
    }
    probe
}

impl Maker<'_> {
    pub(super) fn serve(&self, made: &mut Made) {
        let launch = self.launch;
        let Some((instance, serving)) = launch.instance.as_deref().zip(launch.plan.serving.as_deref()) else {
            return;
        };
        let (namespace, name) = (self.namespace(), launch.path().label_in(&launch.plan.identity.tenant));
        let lasting = |kind, own: &str, spec: Value| {
            object(
                "v1",
                kind,
                (&namespace, own),
                json!({"metadata": {"labels": {SERVICE: name}}, "spec": spec}),
            )
        };
        let labels = &mut made.pod["metadata"]["labels"];
        (labels[SERVICE], labels[SERVING]) = (name.clone().into(), "true".into());
        let (spec, ports) = (&mut made.pod["spec"], || serving.ports.iter().zip(&instance.ports));
        let own = &mut spec["containers"][0];
        push(
            &mut own["ports"],
            ports().map(|((name, _), number)| json!({"name": name, "containerPort": number})),
        );
        if let Some(check) = serving.readiness() {
            let is_stated = serving.ready.is_some() || serving.health.is_some();
            own["readinessProbe"] = probe(
                &Check { every: check.every.or((!is_stated).then_some(Period::seconds(1))), ..check },
                serving,
                instance,
            );
        }
        if let Some(check) = &serving.health {
            let starting = Check {
                every: Some(Period::seconds(1)),
                failures: Some(seconds(check.start()) as u32),
                ..check.clone()
            };
            (own["startupProbe"], own["livenessProbe"]) =
                (probe(&starting, serving, instance), probe(check, serving, instance));
            for fatal in ["startupProbe", "livenessProbe"] {
                own[fatal]["terminationGracePeriodSeconds"] = seconds(launch.grace).into();
            }
        }
        let host = format!("{name}-{}", launch.index);
        if let Some(stateful) = serving.volume() {
            let claim = format!("{name}--{}", launch.index);
            push(&mut own["volumeMounts"], [json!({"name": "neap-data", "mountPath": DATA})]);
            push(
                &mut spec["volumes"],
                [json!({"name": "neap-data", "persistentVolumeClaim": {"claimName": claim}})],
            );
            let room = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": stateful.storage_class, "resources": {"requests": {"storage": bytes(stateful.volume)}}});
            made.lasting.push(lasting("PersistentVolumeClaim", &claim, room));
        }
        if let Some(rules) =
            launch.task().placement.as_ref().filter(|_| launch.node.as_str() == neap_model::KUBE_SCHEDULER)
        {
            placement::keep_apart(spec, rules, &json!({"matchLabels": {SERVICE: name}}));
        }
        if serving.stateful.is_some() {
            let domain = format!("{name}--peers");
            (spec["hostname"], spec["subdomain"]) = (host.into(), domain.clone().into());
            made.lasting.push(lasting(
                "Service",
                &domain,
                json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {SERVICE: name}}),
            ));
        }
        if !serving.ports.is_empty() {
            let ports: Vec<_> = ports()
                .map(|((name, _), number)| json!({"name": name, "port": number, "targetPort": name}))
                .collect();
            made.lasting.push(lasting(
                "Service",
                &name,
                json!({"ports": ports, "selector": {SERVICE: name, SERVING: "true"}}),
            ));
        }
    }
}
