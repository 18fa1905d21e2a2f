use neap_spec::{Cause, State};

use crate::rig::Rig;

#[test]
fn applications_that_would_deadlock_run_in_turn() {
    let mut rig = Rig::with_cores(3);
    let application = "steps: {driver: {run: x, gang: app}, executor: {run: x, cpu: 2, gang: app}}";
    let [first, second] = [(); 2].map(|()| rig.workflow(application));
    rig.exit("driver", 0);
    assert_eq!(rig.running(), ["executor"]);
    assert!(
        rig.why(second).starts_with("there is room for only 0 of its gang's 2 tasks"),
        "{}",
        rig.why(second)
    );
    rig.exit("executor", 0);
    assert_eq!((rig.state(first), rig.running().len()), (State::Succeeded, 2));
}

#[test]
fn a_gang_waits_for_what_any_of_its_steps_does() {
    let mut rig = Rig::with_cores(8);
    rig.workflow("steps: {data: {run: x}, a: {run: x, gang: g, after: data}, b: {run: x, gang: g}, end: {run: x, after: b}}");
    for (running, ending) in [(&["data"][..], "data"), (&["a", "b"], "b"), (&["a"], "a"), (&["end"], "end")] {
        assert_eq!(rig.running(), running);
        rig.exit(ending, 0);
    }
}

#[test]
fn when_a_member_fails_all_are_stopped_and_all_go_again() {
    let mut rig = Rig::with_cores(4);
    let run = rig.job("g", "count: 4, gang: {min: 3}, retries: 1");
    rig.exit("g.0", 0);
    rig.exit("g.1", 9);
    rig.restart();
    assert_eq!(rig.stopping(), ["g.2", "g.3"]);
    rig.obey_stops();
    rig.restart();
    assert_eq!(rig.why(run), "it failed, and is retried in 1s");
    rig.pass("1s");
    assert_eq!(rig.running(), ["g.0", "g.1", "g.2", "g.3"]);
    rig.exit("g.2", 9);
    rig.obey_stops();
    assert_eq!(rig.states(run), "failed: failed");
    assert_eq!(rig.causes(run)[..4], [None, None, Some(Cause::Gang), Some(Cause::Gang)]);
}

#[test]
fn the_elastic_part_starts_as_there_is_room_and_fails_on_its_own() {
    let mut rig = Rig::with_cores(3);
    let run = rig.job("g", "count: 4, gang: {min: 2}, retries: 1, backoff: 0s");
    assert_eq!(rig.running(), ["g.0", "g.1", "g.2"]);
    rig.exit("g.2", 1);
    assert_eq!(rig.stopping(), [""; 0]);
    ["g.0", "g.1", "g.2", "g.3"].into_iter().for_each(|task| rig.exit(task, 0));
    assert_eq!(rig.state(run), State::Succeeded);
}

#[test]
fn a_gang_that_could_never_fit_is_refused() {
    let refusal =
        Rig::with_cores(3).try_submit("{kind: Job, name: g, run: x, count: 4, gang: true}", &[]).unwrap_err();
    assert!(
        refusal.to_string().contains("the gang needs 4 CPU at once, and the nodes have 3 together"),
        "{refusal}"
    );
}

#[test]
fn a_mixed_gang_that_packing_would_not_fit_starts_all_the_same() {
    let mixed = "steps: {a: {run: x, cpu: 3, count: 2, gang: g}, b: {run: x, cpu: 2, count: 4, gang: g}}";
    let together = "steps: {a: {run: x, cpu: 3, gang: g, placement: {tags: db}}, b: {run: x, cpu: 2, gang: g, placement: {near: {db: node}}}}";
    for (cores, steps, expected) in [([7, 7], mixed, "m n, m m n n"), ([4, 16], together, "n, n")] {
        let node = |name, cpu| format!("{{kind: Nodes, name: {name}, cpu: {cpu}, memory: 64Gi}}");
        let mut rig = Rig::with_nodes(&format!("{}\n---\n{}", node("m", cores[0]), node("n", cores[1])));
        rig.workflow(steps);
        assert_eq!([rig.nodes_of("a").join(" "), rig.nodes_of("b").join(" ")].join(", "), expected);
    }
}

/// Only 5 + 3 + 2 and 4 + 3 + 3 fill two nodes of 10, and neither packing nor spreading finds that.
const PUZZLE: &str = "steps: {a: {run: x, cpu: 5, gang: g}, b: {run: x, cpu: 4, gang: g}, \
                      c: {run: x, cpu: 3, count: 3, gang: g}, d: {run: x, cpu: 2, gang: g}}";

#[test]
fn a_gang_that_fits_in_only_one_arrangement_starts_reserves_and_preempts_in_it() {
    let nodes = || Rig::with_nodes("{kind: Nodes, name: n, count: 2, cpu: 10, memory: 64Gi}");
    let is_arranged = |rig: &Rig| rig.nodes_of("a").len() == 1 && rig.nodes_of("a") == rig.nodes_of("d");
    let mut idle = nodes();
    idle.workflow(PUZZLE);
    assert!(is_arranged(&idle));

    let mut busy = nodes();
    busy.job("first", "count: 20");
    busy.workflow(PUZZLE);
    busy.job("later", "count: 100");
    (0..20).for_each(|index| busy.exit(&format!("first.{index}"), 0));
    assert!(is_arranged(&busy));

    let mut taken = nodes();
    taken.job("first", "count: 20");
    taken.workflow(&format!("priority: 1, {PUZZLE}"));
    taken.pass("11s");
    taken.obey_stops();
    assert!(is_arranged(&taken));
}
