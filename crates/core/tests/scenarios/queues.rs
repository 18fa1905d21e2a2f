use crate::rig::Rig;

fn share(rig: &Rig, job: &str) -> usize {
    rig.running().iter().filter(|label| label.starts_with(job)).count()
}

/// Ends the oldest task, again and again, and counts those of `job`.
fn churn(rig: &mut Rig, rounds: usize, job: &str) -> usize {
    let end_oldest = |_: &_| {
        let oldest = *rig.started.iter().find(|id| rig.running.contains_key(id)).unwrap();
        let is_its = rig.history(oldest.run).run.name.as_str() == job;
        rig.end(oldest, Some(0), None);
        is_its
    };
    (0..rounds).filter(end_oldest).count()
}

#[test]
fn room_is_shared_by_weight() {
    let mut rig = Rig::with_cores(8);
    rig.apply("{kind: Queue, name: a, weight: 3}\n---\n{kind: Queue, name: b}");
    rig.job("light", "queue: b, count: 100");
    rig.job("heavy", "queue: a, count: 100");
    assert_eq!(share(&rig, "light"), 8);
    churn(&mut rig, 16, "");
    assert_eq!((share(&rig, "heavy"), share(&rig, "light")), (6, 2));
}

#[test]
fn queues_take_turns_by_weight_on_a_single_core() {
    let mut rig = Rig::with_cores(1);
    rig.apply("{kind: Queue, name: a, weight: 3}\n---\n{kind: Queue, name: b}");
    rig.job("heavy", "queue: a, count: 200");
    churn(&mut rig, 50, "");
    rig.job("light", "queue: b, count: 200");
    let turns = churn(&mut rig, 80, "light");
    assert!((19..=22).contains(&turns), "{turns}");
}

#[test]
fn a_parents_max_binds_its_children_and_can_be_raised_live() {
    let mut rig = Rig::with_cores(8);
    rig.apply("{kind: Queue, name: retail, max: {cpu: 2}}\n---\n{kind: Queue, name: retail/etl}");
    rig.job("a", "queue: retail, count: 2");
    let run = rig.job("b", "queue: retail/etl");
    assert!(
        rig.why(run).starts_with("queue retail is at its max: it uses 2 of 2 CPU, and this needs 1"),
        "{}",
        rig.why(run)
    );
    rig.apply("{kind: Queue, name: retail, max: {cpu: 3}}");
    assert_eq!(rig.running(), ["a.0", "a.1", "b"]);
}

#[test]
fn what_could_never_run_is_refused_and_apply_is_all_or_nothing() {
    let mut rig = Rig::with_cores(4);
    let refusal = rig.try_apply(
        "{kind: Queue, name: small, max: {memory: 1Gi}}\n---\n{kind: Job, name: a, run: x, cpu: 5}\n---
         {kind: Job, name: b, queue: small, run: x, memory: 2Gi}\n---\n{kind: Job, name: c, queue: smal, run: x}",
    );
    assert_eq!(
        refusal.unwrap_err().to_string(),
        "cpu: no node could ever hold 5 CPU: the largest has 4; lower `cpu`
memory: the queue `small` could never admit 2Gi: its max is 1Gi; lower `memory`, or choose another queue
queue: there is no queue `smal`; apply a `kind: Queue` of that name, or did you mean `small`?"
    );
    assert_eq!((rig.core.catalog().queues.len(), rig.core.catalog().definitions.len()), (1, 0));
}
