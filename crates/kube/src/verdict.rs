//! What a pod's status says of its task. Only an exit code of 0 that was seen is a success.

use neap_model::{Ending, Start};
use neap_spec::{Cause, Period, Time};

use crate::objects::KEEPER;
use crate::seen::{ContainerStatus, Detail, Pod, condition};

/// No wait mends these.
const HOPELESS: [&str; 2] = ["InvalidImageName", "ErrImageNeverPull"];
const USUAL_WAITS: [&str; 2] = ["ContainerCreating", "PodInitializing"];
/// The kubelet's words for a container whose end it did not see.
const UNKNOWN: [&str; 2] = ["ContainerStatusUnknown", "Unknown"];
const LONGEST_MESSAGE: usize = 1000;

#[derive(Debug, PartialEq)]
pub enum Standing {
    /// With what kube-scheduler says of it, if that has no place for it.
    Waiting(Option<String>),
    Troubled {
        reason: String,
        is_hopeless: bool,
    },
    Running(Start),
    /// Other containers may still be running.
    Over(Ending),
}

/// Kubernetes gives whole seconds by the node's clock, so what has only just happened is dated by ours.
fn dated(stated: Option<Time>, now: Time) -> Time {
    stated.filter(|stated| *stated + Period::seconds(3) < now).unwrap_or(now)
}

fn short(text: &str) -> String {
    let text = text.trim();
    text[text.ceil_char_boundary(text.len().saturating_sub(LONGEST_MESSAGE))..].into()
}

fn all_containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.init_container_statuses.iter().chain(&pod.status.container_statuses)
}

/// Why others have stopped the pod, if they had begun to by the time that the task ended.
fn disruption(pod: &Pod, ended_at: Option<Time>) -> Option<String> {
    let is_in_time = |at: Option<Time>| at.zip(ended_at).is_none_or(|(at, ended_at)| at <= ended_at);
    let target =
        condition(&pod.status.conditions, "DisruptionTarget").filter(|target| target.status == "True");
    let asked_at = pod
        .metadata
        .deletion_timestamp
        .map(|at| Time(at.0 - pod.metadata.deletion_grace_period_seconds * 1_000_000));
    let deletion = asked_at.filter(|at| is_in_time(Some(*at))).map(|_| "its pod was deleted".into());
    target
        .filter(|target| is_in_time(target.last_transition_time))
        .map(|target| target.message.clone())
        .or(deletion)
}

fn exit(pod: &Pod, end: &Detail, now: Time) -> Ending {
    let (at, start) = (dated(end.finished_at, now), Start { at: dated(end.started_at, now), pid: 0 });
    let exited = Ending::exit(Some(start), end.exit_code, at);
    let with =
        |cause, message: &str| Ending { cause: Some(cause), message: Some(short(message)), ..exited.clone() };
    match (end.reason.as_str(), disruption(pod, end.finished_at)) {
        ("OOMKilled", _) if end.exit_code != 0 => with(Cause::Oom, "it passed its pod's memory limit"),
        ("StartError" | "ContainerCannotRun", _) => {
            Ending { start: None, ..with(Cause::Start, &end.message) }
        }
        (_, Some(reason)) => Ending { exit_code: None, ..with(Cause::Lost, &reason) },
        // With no disruption, it was for filling its own volumes.
        _ if pod.status.reason == "Evicted" => with(Cause::Signal, &pod.status.message),
        (reason, _) if UNKNOWN.contains(&reason) => {
            Ending::without_exit(Cause::Lost, Some("its node lost track of it".into()), now)
        }
        _ => Ending {
            message: Some(short(&end.message)).filter(|text| !text.is_empty() && end.exit_code != 0),
            ..exited
        },
    }
}

/// Of a pod that has ended before its task began.
fn failure_to_start(pod: &Pod, now: Time) -> Ending {
    let failed = all_containers(pod).filter(|status| status.name != KEEPER).find_map(|status| {
        let end = status
            .state
            .terminated
            .as_ref()
            .filter(|end| end.exit_code != 0 && !UNKNOWN.contains(&end.reason.as_str()))?;
        Some(format!(
            "`{}` failed before it, with exit code {}: {}",
            status.name,
            end.exit_code,
            short(&end.message)
        ))
    });
    let (cause, message) = match (disruption(pod, None), failed) {
        (Some(reason), _) => (Cause::Lost, reason),
        (_, Some(failure)) => (Cause::Start, failure),
        _ => (
            Cause::Lost,
            format!("its node did not run it: {} {}", pod.status.reason, short(&pod.status.message)),
        ),
    };
    Ending::without_exit(cause, Some(message), now)
}

/// `container` is the task's. A guest has none: its containers may restart, and it goes by its phase.
pub fn standing(pod: &Pod, container: Option<&str>, now: Time) -> Standing {
    let statuses = &pod.status.container_statuses;
    let has_failed =
        |status: &&ContainerStatus| status.state.terminated.as_ref().is_some_and(|end| end.exit_code != 0);
    let own = match container {
        Some(name) => statuses.iter().find(|status| status.name == name),
        None => statuses.iter().find(has_failed).or(statuses.first()),
    };
    let end = own.and_then(|own| own.state.terminated.as_ref());
    let has_run = end.is_some_and(|end| end.started_at.is_some() || !UNKNOWN.contains(&end.reason.as_str()));
    if let Some(end) = end.filter(|_| has_run && (container.is_some() || pod.has_ended())) {
        return Standing::Over(exit(pod, end, now));
    }
    if pod.has_ended() {
        return Standing::Over(failure_to_start(pod, now));
    }
    if let Some(running) = own.and_then(|own| own.state.running.as_ref()) {
        return Standing::Running(Start { at: dated(running.started_at, now), pid: 0 });
    }
    let mut waits = all_containers(pod).filter_map(|status| status.state.waiting.as_ref());
    match waits.find(|wait| !USUAL_WAITS.contains(&wait.reason.as_str())).filter(|_| container.is_some()) {
        Some(Detail { reason, message, .. }) => Standing::Troubled {
            reason: format!("{reason}: {}", short(message)),
            is_hopeless: HOPELESS.contains(&reason.as_str()),
        },
        None => {
            let unscheduled =
                condition(&pod.status.conditions, "PodScheduled").filter(|one| one.reason == "Unschedulable");
            Standing::Waiting(unscheduled.map(|one| short(&one.message)))
        }
    }
}

/// What the courier says that it has sent, or why it could not send it all.
pub fn receipt(pod: &Pod) -> Option<&Detail> {
    all_containers(pod).find(|status| status.name == KEEPER)?.state.terminated.as_ref()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdict(metadata: Value, status: Value) -> String {
        let pod = serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap();
        match standing(&pod, Some("task"), "2027-01-02T10:00:00Z".parse().unwrap()) {
            Standing::Over(ending) => format!("{} {:?} {:?}", ending.state(), ending.cause, ending.exit_code),
            other => format!("{other:?}"),
        }
    }

    fn ended(name: &str, reason: &str, code: i32) -> Value {
        let times = ["2027-01-02T09:00:00Z", "2027-01-02T09:00:10Z"];
        json!([{"name": name, "state": {"terminated": {"reason": reason, "exitCode": code, "startedAt": times[0], "finishedAt": times[1]}}}])
    }

    #[test]
    fn only_a_seen_exit_with_zero_that_nobody_caused_is_a_success() {
        let deleted = |at: &str| json!({"deletionTimestamp": format!("2027-01-02T09:00:{at}Z"), "deletionGracePeriodSeconds": 30});
        let task = |phase: &str, reason, code| json!({"phase": phase, "containerStatuses": ended("task", reason, code)});
        for (metadata, status, expected) in [
            (json!({}), task("Running", "Completed", 0), "succeeded None Some(0)"),
            (deleted("41"), task("Succeeded", "Completed", 0), "succeeded None Some(0)"),
            (deleted("39"), task("Succeeded", "Completed", 0), "failed Some(Lost) None"),
            (deleted("39"), task("Failed", "OOMKilled", 137), "failed Some(Oom) Some(137)"),
            (json!({}), task("Failed", "Unknown", 255), "failed Some(Lost) None"),
            (json!({}), task("Failed", "StartError", 128), "failed Some(Start) Some(128)"),
            (json!({}), json!({"phase": "Succeeded"}), "failed Some(Lost) None"),
            (json!({}), json!({"phase": "Failed", "reason": "OutOfcpu"}), "failed Some(Lost) None"),
            (
                json!({}),
                json!({"phase": "Failed", "initContainerStatuses": ended("neap-fetch", "Error", 1)}),
                "failed Some(Start) None",
            ),
            (
                json!({}),
                json!({"phase": "Running", "containerStatuses": ended("mesh", "Completed", 0)}),
                "Waiting(None)",
            ),
        ] {
            assert_eq!(verdict(metadata, status.clone()), expected, "{status}");
        }
    }
}
