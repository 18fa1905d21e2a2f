use neap_model::Program;
use neap_spec::{Cause, State};

use crate::rig::Rig;

const DIAMOND: &str =
    "steps: {a: {run: x}, b: {run: x, after: a}, c: {run: x, after: a}, d: {run: x, after: [b, c]}}";

#[test]
fn a_step_waits_for_all_before_it() {
    let mut rig = Rig::with_cores(4);
    let run = rig.workflow(DIAMOND);
    for (running, ending) in [(&["a"][..], "a"), (&["b", "c"], "b"), (&["c"], "c"), (&["d"], "d")] {
        assert_eq!(rig.running(), running);
        rig.exit(ending, 0);
    }
    assert_eq!(rig.state(run), State::Succeeded);
    assert_eq!(rig.core.live_runs().count(), 0);
}

#[test]
fn a_failure_skips_what_follows_and_lets_other_branches_finish() {
    let mut rig = Rig::with_cores(4);
    let run = rig.workflow(DIAMOND);
    rig.exit("a", 0);
    rig.exit("b", 1);
    assert_eq!(rig.states(run), "running: succeeded failed running waiting");
    rig.exit("c", 0);
    assert_eq!(rig.states(run), "failed: succeeded failed succeeded skipped");
}

#[test]
fn one_failed_index_fails_the_step_once_the_others_have_run() {
    let mut rig = Rig::with_cores(2);
    let run = rig.job("a", "count: 3");
    rig.exit("a.0", 1);
    assert_eq!(rig.running(), ["a.1", "a.2"]);
    rig.exit("a.1", 0);
    rig.exit("a.2", 0);
    assert_eq!(rig.state(run), State::Failed);
}

#[test]
fn retries_back_off_and_hold_no_room_meanwhile() {
    let mut rig = Rig::with_cores(1);
    let run = rig.job("a", "retries: 2, backoff: 10s");
    for wait in ["9s", "19s"] {
        rig.exit("a", 1);
        rig.job("other", "");
        rig.exit("other", 0);
        rig.pass(wait);
        assert_eq!(rig.why(run), "it failed, and is retried in 1s");
        rig.restart();
        rig.pass("1s");
    }
    rig.exit("a", 1);
    assert_eq!((rig.state(run), rig.core.next_timer()), (State::Failed, None));
}

#[test]
fn a_timeout_stops_the_attempt_and_its_room_is_held_until_it_has_ended() {
    let mut rig = Rig::with_cores(1);
    let run = rig.job("slow", "timeout: 1m, retries: 1");
    rig.job("next", "");
    rig.pass("59s");
    assert_eq!(rig.told_to_stop, []);
    rig.pass("1s");
    assert_eq!(rig.running(), ["slow"]);
    rig.obey_stops();
    assert_eq!(rig.running(), ["next"]);
    assert_eq!((rig.state(run), rig.causes(run)), (State::Running, vec![Some(Cause::Timeout)]));
}

#[test]
fn a_task_that_finished_before_the_stop_reached_it_has_succeeded() {
    let mut rig = Rig::with_cores(1);
    let run = rig.job("a", "timeout: 1s");
    rig.pass("1h");
    rig.exit("a", 0);
    assert_eq!(rig.state(run), State::Succeeded);
}

#[test]
fn a_workflows_timeout_fails_the_whole_run() {
    let mut rig = Rig::with_cores(1);
    let run = rig.workflow("timeout: 1m, steps: {a: {run: x, retries: 9}, b: {run: x, after: a}}");
    rig.pass("1m");
    rig.obey_stops();
    assert_eq!(rig.states(run), "failed: failed cancelled");
}

#[test]
fn cancelling_ends_a_run_once_its_processes_have() {
    let mut rig = Rig::with_cores(1);
    let (run, waiting) = (rig.workflow(DIAMOND), rig.job("later", ""));
    rig.exit("a", 0);
    rig.cancel(waiting);
    rig.cancel(run);
    rig.restart();
    assert_eq!(rig.states(waiting), "cancelled: cancelled");
    assert_eq!(rig.states(run), "running: succeeded running cancelled waiting");
    rig.obey_stops();
    assert_eq!(rig.states(run), "cancelled: succeeded cancelled cancelled cancelled");
    assert_eq!(rig.started.len(), 2);
}

#[test]
fn a_lost_task_spends_a_budget_of_its_own() {
    let mut rig = Rig::with_cores(1);
    let run = rig.job("a", "");
    while rig.state(run) == State::Running {
        rig.end(rig.find("a"), None, Some(Cause::Lost));
        rig.pass("1h");
    }
    assert_eq!((rig.state(run), rig.causes(run)), (State::Failed, vec![Some(Cause::Lost); 6]));
}

#[test]
fn an_exit_that_is_reported_again_or_late_acts_once() {
    let mut rig = Rig::with_cores(1);
    let run = rig.job("a", "retries: 1, backoff: 0s");
    let first = rig.find("a");
    rig.exit("a", 1);
    let before = rig.history(run);
    rig.end(first, Some(0), None);
    assert_eq!((rig.history(run), rig.running()), (before, vec!["a".to_string()]));
}

#[test]
fn templates_fill_arguments_and_variables() {
    let mut rig = Rig::with_cores(2);
    let job = "{kind: Job, name: a, count: 2, params: {region: north, who: }, env: {E: '{{ who }}'},
                run: [echo, '{{ region }}', '{{ date }}', '{{ run_id }}.{{ index }}.{{ attempt }}']}";
    let refusal = rig.try_submit(job, &[("regoin", "x")]).unwrap_err().to_string();
    assert!(
        refusal.contains("did you mean `region`?") && refusal.contains("`who` has no default"),
        "{refusal}"
    );
    rig.try_submit(job, &[("who", "{{ region }}; $(id)")]).unwrap();
    let launch = &rig.running[&rig.find("a.1")];
    assert_eq!(
        launch.program,
        Program::Command(["echo", "north", "2027-01-02", "r1.1.1"].map(String::from).into())
    );
    let variable = |name| launch.env.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str());
    assert_eq!(["E", "NEAP_PARAM_WHO"].map(variable), [Some("{{ region }}; $(id)"); 2]);
    assert_eq!(variable("NEAP_DUE_TIME"), Some("2027-01-02T08:30:00Z"));
}

#[test]
fn a_command_that_would_be_huge_once_filled_is_refused() {
    let job = format!("{{kind: Job, name: a, params: {{p: }}, run: [echo, '{}']}}", "{{p}}".repeat(20_000));
    let refusal = Rig::with_cores(1).try_submit(&job, &[("p", &"x".repeat(100_000))]).unwrap_err();
    assert!(refusal.to_string().contains("127 KiB each"), "{refusal}");
}

#[test]
fn outputs_reach_every_later_step_and_a_later_one_replaces_an_earlier() {
    let mut rig = Rig::with_cores(4);
    rig.workflow(
        "steps: {a: {run: x, outputs: [raw, data]}, b: {run: x, after: a, outputs: [data], retries: 1, backoff: 0s},
                 c: {run: x, after: b}, d: {run: x, after: [a, c]}}",
    );
    [("a", 0), ("b", 1), ("b", 0)].into_iter().for_each(|(step, code)| rig.exit(step, code));
    rig.restart();
    rig.exit("c", 0);
    let inputs =
        rig.running[&rig.find("d")].inputs.iter().map(|input| format!("{} from {}", input.path, input.from));
    assert_eq!(inputs.collect::<Vec<_>>(), ["data from r1-3", "raw from r1-1"]);
}

#[test]
fn after_a_power_cut_every_task_that_may_have_started_counts_as_lost() {
    let mut rig = Rig::with_cores(1);
    let run = rig.job("a", "count: 100");
    rig.exit("a.0", 0);
    assert_eq!(rig.crash_after(rig.find("a.1")), 1, "the next start waited for a commit");
    rig.reboot();
    assert_eq!(rig.causes(run)[1..], [Some(Cause::Lost); 33]);
    while let Some(id) = rig.running.keys().next() {
        rig.end(*id, Some(0), None);
    }
    let succeeded = rig.history(run).attempts.into_iter().filter(|one| one.state() == State::Succeeded);
    let mut tries: Vec<_> = succeeded.map(|one| (one.index, one.number)).collect();
    tries.sort_unstable();
    assert!(tries.into_iter().eq((0..100).map(|index| (index, 1 + u32::from((1..34).contains(&index))))));
}

#[test]
fn slow_tasks_are_not_booked() {
    let mut rig = Rig::with_cores(1);
    rig.job("a", "count: 100");
    rig.pass("1s");
    rig.exit("a.0", 0);
    assert!(!rig.has_bookings());
}
