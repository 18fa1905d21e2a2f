//! What a task may say about its container where tasks run on the server's own machine.

use neap_spec::{Master, Problem, Task};

use crate::pods::refuse;

pub(crate) fn fit(task: &mut Task) -> Result<(), Problem> {
    let has_master = task.spark.as_ref().is_some_and(|spark| spark.master == Some(Master::Kubernetes));
    let stated = [
        ("image", task.image.is_some()),
        ("volumes", !task.volumes.is_empty()),
        ("sidecars", !task.sidecars.is_empty()),
        ("pod", task.pod.is_some()),
        ("spark", has_master),
    ];
    stated.iter().find(|(_, is_stated)| *is_stated).map_or(Ok(()), |(field, _)| {
        refuse(
            field,
            "this is for Kubernetes, and the server runs tasks on its own machine",
            "remove it, or use a server that was started with `--kubernetes`",
        )
    })
}
