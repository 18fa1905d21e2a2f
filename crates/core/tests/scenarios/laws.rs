//! What holds after every event of random histories, with restarts among them.

use fastrand::Rng;
use neap_spec::{Cause, Resources, RunId, State};

use crate::rig::Rig;

const QUEUES: [&str; 3] = ["a", "a/b", "c"];

fn random_workflow(random: &mut Rng) -> String {
    let step = |step: usize| {
        let after: Vec<_> =
            (0..step).filter(|_| random.u8(..3) == 0).map(|earlier| format!("s{earlier}")).collect();
        let (count, gang, retries) =
            (random.u32(1..4), ["no", "no", "yes", "{min: 1}"][random.usize(..4)], random.u32(..3));
        let count = if gang == "no" && random.u8(..4) == 0 { 15 * count } else { count };
        let cpu = if gang == "yes" { 1 } else { random.u32(1..3) };
        format!(
            "s{step}: {{run: x, after: {after:?}, count: {count}, cpu: {cpu}, gang: {gang}, retries: {retries}, timeout: 9s}}"
        )
    };
    let steps: Vec<_> = (0..5).map(step).collect();
    format!(
        "queue: {}, priority: {}, steps: {{{}}}",
        QUEUES[random.usize(..3)],
        random.u8(..2),
        steps.join(", ")
    )
}

fn check_accounts(rig: &Rig) {
    for (queue, most) in [("a", 3000), ("a/b", 3000), ("c", 4000)] {
        let queue = queue.parse().unwrap();
        let held = rig.running.iter().filter(|(_, launch)| launch.plan.workflow.queue.is_within(&queue));
        let recount = held.fold(Resources::default(), |mut sum, (id, _)| {
            sum += &rig.attempt(*id).resources;
            sum
        });
        assert_eq!(rig.core.queue_status(&queue).used, recount);
        assert!(recount.cpu.0 <= most);
    }
    assert!(rig.core.nodes().all(|status| status.used.fits_in(&status.node.size)));
}

fn check_history(rig: &Rig, run: RunId) {
    let history = rig.history(run);
    assert!(history.run.state.has_ended() && history.steps.iter().all(|step| step.state.has_ended()));
    for (position, step) in history.plan.workflow.steps.values().enumerate() {
        let attempts: Vec<_> = history.attempts.iter().filter(|attempt| attempt.step == position).collect();
        let mut succeeded: Vec<_> =
            attempts.iter().filter(|one| one.state() == State::Succeeded).map(|one| one.index).collect();
        succeeded.sort_unstable();
        assert!(
            step.task.gang.is_some() || succeeded.is_sorted_by(|one, next| one < next),
            "a task succeeded twice"
        );
        let last_try =
            |index| attempts.iter().rfind(|attempt| attempt.index == index).map(|attempt| attempt.state());
        assert_eq!(
            history.steps[position].state == State::Succeeded,
            (0..step.task.count()).all(|index| last_try(index) == Some(State::Succeeded))
        );
        // Only its own failures spend a task's retries.
        let is_own = |attempt: &&&neap_model::Attempt| {
            attempt.state() == State::Failed
                && !matches!(attempt.ending().unwrap().cause, Some(Cause::Lost | Cause::Preempted))
        };
        let has_spent_all = attempts.iter().filter(is_own).count() as u32 > step.task.retries.unwrap();
        assert!(
            history.steps[position].state != State::Failed || has_spent_all || history.run.stop.is_some()
        );
        assert!(
            attempts
                .iter()
                .all(|one| one.number - one.faults - one.evictions <= step.task.retries.unwrap() + 1)
        );
        let has_succeeded = |name| {
            history.steps[history.plan.workflow.steps.get_index_of(name).unwrap()].state == State::Succeeded
        };
        assert!(attempts.is_empty() || step.after.iter().all(has_succeeded));
    }
}

#[test]
fn accounts_equal_a_recount_and_every_run_ends_properly() {
    let mut booked_starts = 0;
    for seed in 0..60 {
        println!("seed {seed}");
        let (mut random, mut rig, mut runs) = (Rng::with_seed(seed), Rig::with_cores(4), Vec::new());
        rig.apply("{kind: Queue, name: a, max: {cpu: 3}}\n---\n{kind: Queue, name: a/b}\n---\n{kind: Queue, name: c, guarantee: {cpu: 2}, max_running_runs: 2, preemption: {after: 1s}}");
        for event in 0.. {
            match (random.u8(..20), random.choice(rig.running.keys().copied())) {
                (0..2, _) if event < 100 => runs.push(rig.workflow(&random_workflow(&mut random))),
                (2, _) => rig.restart(),
                (3, Some(id)) if random.u8(..4) == 0 => rig.cancel(id.run),
                (4, Some(id)) => rig.end(id, None, Some(Cause::Lost)),
                (5..7, Some(id)) => rig.end(id, Some(1), None),
                (7..9, _) => rig.obey_stops(),
                (9, Some(id)) => {
                    booked_starts += rig.crash_after(id);
                    // The keeper has held the exit.
                    rig.restart_hearing_of(Some(id));
                }
                (10..17, Some(id)) => rig.end(id, Some(0), None),
                _ => rig.pass("3s"),
            }
            check_accounts(&rig);
            if event >= 100 && rig.core.live_runs().count() == 0 {
                break;
            }
            assert!(event < 20_000, "some run never ends");
        }
        runs.iter().for_each(|run| check_history(&rig, *run));
        assert_eq!(rig.core.next_timer(), None);
        assert!(!rig.has_bookings());
    }
    assert!(booked_starts > 100, "crashes hardly met a booking");
}
