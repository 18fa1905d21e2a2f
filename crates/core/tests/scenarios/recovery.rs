//! Retrying and marking by hand, and that restarts change nothing about how a run ends.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use neap_model::{AttemptId, Ending, Report};
use neap_spec::{Cause, Name, RunId, State};

use crate::rig::Rig;

const STEPS: &str = "steps: {a: {run: x, outputs: out}, b: {run: x, after: a, count: 3}, c: {run: x, after: b}, side: {run: x}}";

#[test]
fn a_retry_runs_only_the_tasks_that_failed_and_what_follows_them() {
    let mut rig = Rig::with_cores(4);
    let run = rig.workflow(STEPS);
    for (label, code) in [("a", 0), ("b.0", 1), ("b.1", 0), ("b.2", 1)] {
        rig.exit(label, code);
    }
    assert_eq!(rig.states(run), "running: succeeded failed skipped running");
    rig.retry(run, None).unwrap();
    assert_eq!(
        (rig.running(), rig.launch("b.0").inputs[0].from.serial),
        (vec!["side".into(), "b.0".into(), "b.2".into()], 1)
    );
    for (label, code) in [("side", 0), ("b.0", 1), ("b.2", 0)] {
        rig.exit(label, code);
    }
    assert_eq!(rig.state(run), State::Failed);
    rig.job("hog", "cpu: 4");
    rig.retry(run, None).unwrap();
    rig.restart();
    rig.exit("hog", 0);
    assert_eq!(rig.running(), ["b.0"]);
    rig.succeed_all();
    assert_eq!(rig.states(run), "succeeded: succeeded succeeded succeeded succeeded");

    assert!(rig.retry(run, None).unwrap_err().to_string().contains("--from"));
    rig.retry(run, Some("b")).unwrap();
    assert_eq!(rig.running(), ["b.0", "b.1", "b.2"]);
    assert!(rig.retry(run, Some("a")).unwrap_err().to_string().contains("`b` of r1 is running"));
}

#[test]
fn a_retry_makes_again_the_outputs_that_were_cleared_away() {
    let mut rig = Rig::with_cores(4);
    let run = rig.workflow(STEPS);
    rig.exit("a", 0);
    rig.exit("b.0", 1);
    rig.succeed_all();
    rig.core.clear_run(rig.history(run).run, neap_model::Cleared::Directories);
    rig.settle();
    rig.retry(run, None).unwrap();
    assert_eq!(rig.running(), ["a"]);
}

#[test]
fn a_step_is_marked_whether_it_has_failed_runs_or_has_yet_to() {
    let mut rig = Rig::with_cores(4);
    let run = rig.workflow(STEPS);
    rig.mark(run, "side", State::Skipped).unwrap();
    rig.restart();
    rig.obey_stops();
    rig.exit("a", 1);
    assert_eq!(rig.states(run), "failed: failed skipped skipped skipped");
    assert!(rig.mark(run, "b", State::Succeeded).unwrap_err().to_string().contains("comes after `a`"));
    rig.mark(run, "a", State::Succeeded).unwrap();
    rig.mark(run, "c", State::Succeeded).unwrap();
    rig.restart();
    assert_eq!(rig.states(run), "running: succeeded running waiting skipped");
    rig.succeed_all();
    assert_eq!(rig.states(run), "succeeded: succeeded succeeded succeeded skipped");
    assert!(rig.history(run).attempts.iter().all(|attempt| attempt.step != 2));
    assert!(rig.mark(run, "b", State::Skipped).is_err());
}

fn random_workflow(random: &mut Rng) -> String {
    let step = |step: usize| {
        let after: Vec<_> =
            (0..step).filter(|_| random.u8(..3) == 0).map(|earlier| format!("s{earlier}")).collect();
        let mut bodies = vec![
            "run: x, values: v, count: 3, retries: 1".to_string(),
            "run: x, values: v, each: [p, q, r], locks: {db: 2}".into(),
            "run: x, values: v, locks: [db, ftp], memory: 1Gi, retry_memory: 4Gi".into(),
            "run: x, values: v, count: 2, gang: true, retries: 1".into(),
            "run: x, values: v, count: 40".into(),
            "run: x, values: v, count: 2, speculate: {after: 2s}".into(),
            "workflow: child, each: [p, q]".into(),
            "wait: {run: x, every: 1s}, fail_on: 1".into(),
        ];
        let rules = after.first().map(|earlier| {
            bodies.push(format!("run: x, each: '{{{{ steps.{earlier}.state }}}}'"));
            ["when: always".into(), "when: failure".into(), format!("if: steps.{earlier}.state == 'skipped'")]
        });
        let rule = random.choice(
            rules
                .into_iter()
                .flatten()
                .chain(["", "", "", "allow_failure: true"].map(String::from))
                .collect::<Vec<_>>(),
        );
        format!("s{step}: {{after: {after:?}, {}, {}}}", random.choice(bodies).unwrap(), rule.unwrap())
    };
    format!("steps: {{{}}}", (0..6).map(step).collect::<Vec<_>>().join(", "))
}

/// How an attempt ends goes by what it is, and not by when it ran.
fn end_as_fated(rig: &mut Rig, id: AttemptId, random: &mut Rng) {
    let (attempt, run, mut hasher) = (rig.attempt(id), rig.history(id.run).run, DefaultHasher::new());
    let parent = run.parent().map(|parent| (parent.run, rig.attempt(parent).step, rig.attempt(parent).index));
    let task = rig.running[&id].task();
    // Which of a gang's members fails first is a matter of timing, as is how large a later task has become.
    let index = if task.gang.is_some() { 0 } else { attempt.index };
    (parent.unwrap_or((run.id, 0, 0)), run.retried, attempt.step, index, attempt.number - attempt.evictions)
        .hash(&mut hasher);
    let (code, cause) = match hasher.finish() % if task.count() > 3 { 200 } else { 8 } {
        _ if rig.told_to_stop.contains(&id) => (143, Some(Cause::Cancelled)),
        _ if task.wait.is_some() && random.bool() => (3, None),
        0 => (1, None),
        1..4 if task.retry_memory.is_some() => (137, Some(Cause::Oom)),
        _ => (0, None),
    };
    let values = (code == 0 && !task.values.is_empty()).then(|| (Name::like("v"), attempt.index.to_string()));
    rig.running.remove(&id);
    rig.told_to_stop.retain(|other| *other != id);
    rig.report(Report::Ended(
        id,
        Ending { cause, values: values.into_iter().collect(), ..Ending::exit(None, code, rig.now) },
    ));
}

/// Three runs to their ends, and again after each of two rounds of retries.
fn outcomes(seed: u64, with_restarts: bool) -> Vec<String> {
    let (mut shapes, mut random) = (Rng::with_seed(seed), Rng::with_seed(seed + u64::from(with_restarts)));
    let (mut rig, mut outcomes) =
        (Rig::with_nodes("{kind: Nodes, name: n, count: 2, cpu: 3, memory: 16Gi}"), Vec::new());
    rig.apply("{kind: Workflow, name: child, steps: {one: {run: x}, two: {run: x, after: one}}}");
    let workflows: Vec<_> = (0..3).map(|_| random_workflow(&mut shapes)).collect();
    let runs = workflows
        .iter()
        .map(|fields| crate::rig::submission(&format!("{{kind: Workflow, name: w, {fields}}}"), &[]));
    let runs: Vec<RunId> = runs.map(|submission| rig.core.submit(&submission, rig.now).unwrap()).collect();
    rig.settle();
    for _ in 0..3 {
        for event in 0.. {
            assert!(event < 20_000, "some run never ends");
            match (random.u8(..10), random.choice(rig.running.keys().copied())) {
                _ if rig.core.live_runs().count() == 0 => break,
                (0, _) if with_restarts => rig.restart(),
                (2.., Some(id)) => end_as_fated(&mut rig, id, &mut random),
                _ => rig.pass("1s"),
            }
            let limits: Vec<_> = rig
                .running
                .values()
                .filter_map(|launch| launch.task().locks.get(&Name::like("db")))
                .collect();
            assert!(
                limits.iter().all(|limit| limits.len() <= **limit as usize),
                "a lock is held by too many"
            );
        }
        assert_eq!(rig.core.next_timer(), None);
        for run in &runs {
            let history = rig.history(*run);
            let counted =
                history.attempts.iter().filter(|one| one.state() == State::Succeeded && !one.is_superseded);
            let mut tasks: Vec<_> = counted
                .filter(|one| history.plan.workflow.step(one.step).1.task.gang.is_none())
                .map(|one| (one.step, one.index))
                .collect();
            tasks.sort_unstable();
            assert!(tasks.is_sorted_by(|one, next| one < next), "a task counts twice");
            outcomes.push(format!("{} {tasks:?}", rig.states(*run)));
        }
        runs.iter().for_each(|run| _ = rig.retry(*run, None));
    }
    outcomes
}

#[test]
fn restarts_and_the_order_of_events_change_nothing_about_how_runs_end() {
    let mut repaired = 0;
    for seed in 0..40 {
        println!("seed {seed}");
        let plain = outcomes(seed, false);
        assert_eq!(plain, outcomes(seed, true));
        repaired += (0..3)
            .filter(|run| plain[*run].starts_with("failed") && plain[run + 6].starts_with("succeeded"))
            .count();
    }
    assert!(repaired > 20, "retries hardly met a failure");
}

#[test]
fn cleared_outputs_are_made_again_for_whatever_a_retry_reaches_then_or_later() {
    let mut rig = Rig::with_cores(4);
    let run = rig.workflow("steps: {a: {run: x, outputs: a}, b: {run: x, outputs: b}, c: {run: x, after: a}, d: {run: x, after: [a, b]}, side: {run: x}}");
    rig.succeed_all();
    rig.core.clear_run(rig.history(run).run, neap_model::Cleared::Directories);
    rig.settle();
    rig.retry(run, Some("side")).unwrap();
    assert_eq!(rig.running(), ["side"]);
    rig.succeed_all();
    rig.retry(run, Some("c")).unwrap();
    assert_eq!(rig.running(), ["a", "b"]);
    rig.succeed_all();
    rig.retry(run, Some("c")).unwrap();
    assert_eq!(rig.running(), ["c"]);
}

#[test]
fn neither_a_mark_nor_an_allowed_failure_hides_why_a_run_was_stopped() {
    let mut rig = Rig::with_cores(4);
    let cancelled = rig.workflow("steps: {a: {run: x}, b: {run: x}}");
    rig.cancel(cancelled);
    rig.obey_stops();
    rig.mark(cancelled, "a", State::Succeeded).unwrap();
    let late = rig.workflow("timeout: 1s, steps: {c: {run: x, allow_failure: true}}");
    rig.pass("2s");
    rig.obey_stops();
    assert_eq!([cancelled, late].map(|run| rig.state(run)), [State::Cancelled, State::Failed]);
}
