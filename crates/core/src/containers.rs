//! What a task may say about its container where tasks run on the server's own machine.

use neap_model::Account;
use neap_spec::{Image, Manifest, Master, Name, Port, Problem, Service, Serving, Task};

use crate::pods::refuse;

/// Linux keeps the ports below it for root.
const FIRST_USERS_PORT: u16 = 1024;
/// Docker's own.
const LEAST_MEMORY: u64 = 6 << 20;

/// Refuses what cannot be had here.
pub(crate) fn fit(task: &mut Task) -> Result<(), Problem> {
    let pod = task.pod.as_deref().cloned().unwrap_or_default();
    let has_master = task.spark.as_ref().is_some_and(|spark| spark.master == Some(Master::Kubernetes));
    let for_pods = [
        ("sidecars", "a sidecar", !task.sidecars.is_empty()),
        ("volumes", "`config_map`", task.volumes.values().any(|volume| volume.config_map.is_some())),
        ("pod", "`annotations`", !pod.annotations.is_empty()),
        ("pod", "`runtime_class`", pod.runtime_class.is_some()),
        ("spark", "its `master`", has_master),
        ("image", "Spark in an image", task.spark.is_some() && task.image.is_some()),
        ("gang", "a gang of containers", task.gang.is_some() && task.image.is_some()),
    ];
    if let Some((field, what, _)) = for_pods.iter().find(|(.., is_stated)| *is_stated) {
        let message = format!("{what}: this is for Kubernetes, and the server runs tasks on its own machine");
        return refuse(field, &message, "remove it, or use a server that was started with `--kubernetes`");
    }
    let Some(image) = &task.image else {
        let stated = [
            ("volumes", !task.volumes.is_empty()),
            ("ports", !task.ports.is_empty()),
            ("pod", task.pod.is_some()),
        ];
        return stated.iter().find(|(_, is_stated)| *is_stated).map_or(Ok(()), |(field, _)| {
            refuse(field, "this is for a task in a container", "add `image`, or remove it")
        });
    };
    image.parse::<Image>().map_err(|invalid| invalid.at(["image"]))?;
    for claim in task.volumes.values().filter_map(|volume| volume.claim.as_ref()) {
        claim.parse::<Name>().map_err(|invalid| invalid.at(["volumes"]))?;
    }
    match () {
        // Podman reads a mount as a line of CSV, where these would begin other options.
        _ if task
            .volumes
            .keys()
            .any(|path| path.contains(|c: char| ",\"=".contains(c) || c.is_control())) =>
        {
            refuse(
                "volumes",
                "a volume's path cannot hold `,`, `=`, `\"` or a control character",
                "choose another path",
            )
        }
        // Those are what proxies and the engines themselves act on.
        _ if let Some(key) =
            pod.labels.keys().find(|key| key.is_empty() || key.contains(['.', '/', '='])) =>
        {
            refuse("pod", &format!("a task may not set `{key}`"), "use labels without `.`, `/` or `=`")
        }
        _ if task.count() > 1 && task.ports.iter().any(|port| port.outside.is_some()) => refuse(
            "ports",
            "the copies of a task cannot share a port of the machine",
            "give only the container's port, and each gets a free one",
        ),
        _ if task.memory.is_some_and(|memory| memory.0 < LEAST_MEMORY) => {
            refuse("memory", "this is too little for a container", "give 6Mi or more")
        }
        _ if pod.group.is_some() && pod.user.is_none() => {
            refuse("pod", "on one machine `group` needs `user`", "add it")
        }
        _ => Ok(()),
    }
}

pub(crate) fn fit_service(service: &Service) -> Result<(), Problem> {
    let Serving { ports, stateful, .. } = &service.serving;
    match &service.task.image {
        None if ports.values().any(|port| port.number.is_some()) => refuse(
            "ports",
            "outside a container, Neap chooses the numbers of ports",
            "listen on `$PORT`; for a fixed port at the gateway, write `{listen: NUMBER}`",
        ),
        Some(_) if stateful.is_some() && !ports.is_empty() && service.instances > 1 => refuse(
            "image",
            "on one machine, containers cannot reach their peers",
            "run it without `image`, or use a server that was started with `--kubernetes`",
        ),
        _ => Ok(()),
    }
}

/// What only the owner's own work may ask of a container.
pub(crate) fn tenants_problems(manifest: &Manifest, account: &Account) -> Vec<Problem> {
    let is_public = |port: &Port| port.address.is_some_and(|address| !address.is_loopback());
    let is_roots = |port: &Port| port.outside.is_some_and(|outside| outside < FIRST_USERS_PORT);
    let check = |task: &Task| {
        let (user, group) = task.pod.as_ref().map_or((None, None), |pod| (pod.user, pod.group));
        match () {
            _ if user.is_some_and(|user| user != account.uid)
                || group.is_some_and(|group| group != account.gid) =>
            {
                refuse(
                    "pod",
                    &format!("on one machine this queue's containers run as {}:{}", account.uid, account.gid),
                    "remove `user` and `group`",
                )
            }
            _ if task.ports.iter().any(|port| is_public(port) || is_roots(port)) => refuse(
                "ports",
                "only the owner's own work may publish a port beyond loopback, or below 1024",
                "write it as `8080:80`",
            ),
            _ => Ok(()),
        }
    };
    let problems =
        manifest.tasks().into_iter().filter_map(|(step, task)| Some(check(task).err()?.under(&step)));
    problems.take(neap_spec::limits::PROBLEMS).collect()
}
