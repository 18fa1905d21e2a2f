//! Guarantees, preemption, priority and backfill.

use neap_spec::{Cause, State};

use crate::rig::Rig;

fn queues(rig: &mut Rig, queues: &[&str]) {
    rig.apply(
        &queues
            .iter()
            .map(|queue| format!("{{kind: Queue, name: {queue}}}\n"))
            .collect::<Vec<_>>()
            .join("---\n"),
    );
}

#[test]
fn a_lender_gets_its_guarantee_back_in_time_and_the_borrower_runs_again_with_no_retries() {
    let mut rig = Rig::with_cores(4);
    queues(&mut rig, &["etl, guarantee: {cpu: 50%}", "adhoc"]);
    rig.job("old", "queue: adhoc, count: 2");
    rig.pass("1h");
    let new = rig.job("new", "queue: adhoc, count: 2");
    rig.pass("1s");
    let load = rig.job("load", "queue: etl, count: 3");
    rig.pass("9s");
    assert_eq!(rig.stopping(), [""; 0]);
    rig.pass("1s");
    assert_eq!(
        (rig.stopping(), rig.why(load)),
        (vec!["new.0".into(), "new.1".into()], "tasks that were evicted for it are stopping".into())
    );
    rig.obey_stops();
    // The freed room is the lender's, although the borrower asks again at once; and then it all rests.
    rig.pass("1h");
    assert_eq!(rig.running(), ["old.0", "old.1", "load.0", "load.1"]);
    for task in ["load.0", "load.1", "load.2", "new.0", "new.1"] {
        rig.exit(task, 0);
    }
    assert_eq!((rig.state(new), &rig.causes(new)[..2]), (State::Succeeded, &[Some(Cause::Preempted); 2][..]));
}

#[test]
fn a_guarantee_is_taken_back_under_a_parents_max_too() {
    let mut rig = Rig::with_cores(16);
    queues(
        &mut rig,
        &[
            "retail, max: {cpu: 4}",
            "retail/etl, guarantee: {cpu: 1}, preemption: {after: 0s, grace: 2s}",
            "retail/adhoc",
        ],
    );
    rig.job("borrower", "queue: retail/adhoc, count: 4, grace: 1h");
    rig.job("load", "queue: retail/etl");
    rig.pass("1s");
    let [evicted] = rig.told_to_stop[..] else { panic!("{:?}", rig.stopping()) };
    assert_eq!(rig.attempt(evicted).stop.as_ref().unwrap().grace.0, 2000);
    rig.restart();
    rig.pass("1s");
    assert_eq!(rig.stopping().len(), 1);
    rig.obey_stops();
    assert!(rig.running().contains(&"load".into()));
}

#[test]
fn extreme_weights_and_guarantees_have_defined_results_and_a_tie_evicts_nobody() {
    let mut rig = Rig::with_cores(4);
    queues(
        &mut rig,
        &[
            "a, guarantee: {cpu: 1000}, weight: 0",
            "b, guarantee: {cpu: 1000}, weight: 10000000",
            "idle, weight: 0",
        ],
    );
    rig.job("idle", "queue: idle, count: 9");
    rig.job("a", "queue: a, count: 9");
    rig.job("b", "queue: b, count: 9");
    rig.pass("11s");
    rig.obey_stops();
    rig.pass("1h");
    assert_eq!(
        (rig.running(), rig.stopping()),
        (["a.0", "a.1", "b.0", "b.1"].map(String::from).into(), vec![])
    );

    rig.nodes[0].spec.size.cpu.0 = 2000;
    rig.restart();
    rig.pass("1h");
    assert_eq!(
        (rig.core.queue_status(&"a".parse().unwrap()).guarantee.cpu.0, rig.stopping()),
        (1000, vec![])
    );
}

#[test]
fn nobody_is_evicted_for_what_could_not_be_placed_anyway() {
    let mut rig = Rig::with_nodes("{kind: Nodes, name: n, cpu: 4, memory: 16Gi, gpu: 1}");
    queues(&mut rig, &["a, guarantee: {cpu: 2, gpu: 1}", "b, guarantee: {cpu: 2, gpu: 1}", "c"]);
    rig.job("holder", "queue: a, gpu: 1");
    rig.job("filler", "queue: c, count: 3");
    rig.job("wants-gpu", "queue: b, gpu: 1");
    rig.job("wants-ssd", "queue: b, placement: {nodes: {disk: ssd}}");
    rig.pass("1h");
    assert_eq!(rig.stopping(), [""; 0]);
}

#[test]
fn the_least_that_suffices_is_evicted_elastic_tasks_first_and_a_gang_only_whole() {
    let mut rig = Rig::with_cores(8);
    queues(&mut rig, &["a, guarantee: {cpu: 100%}", "b"]);
    rig.job("gang", "queue: b, count: 4, gang: {min: 3}");
    rig.pass("1h");
    rig.job("small", "queue: b");
    rig.job("large", "queue: b, cpu: 3");
    for expected in
        [&["gang.3"][..], &["small"], &["large"], &[], &["gang.3"], &["gang.0", "gang.1", "gang.2"]]
    {
        rig.job("claim", "queue: a");
        rig.pass("11s");
        assert_eq!(rig.stopping(), expected);
        let evicted: Vec<_> = rig.told_to_stop.iter().map(|id| id.run).filter(|run| run.0 > 1).collect();
        rig.obey_stops();
        evicted.into_iter().for_each(|run| rig.cancel(run));
    }
}

#[test]
fn priority_orders_a_queue_and_evicts_only_inside_it() {
    let mut rig = Rig::with_cores(2);
    queues(&mut rig, &["other", "plain, order: fifo"]);
    rig.job("foreign", "queue: other, priority: -5");
    rig.job("low", "");
    rig.job("equal", "");
    rig.job("ignored", "queue: plain, priority: 9");
    rig.pass("1m");
    assert_eq!(rig.stopping(), [""; 0]);
    rig.job("high", "priority: 1, count: 2");
    rig.pass("1m");
    assert_eq!(rig.stopping(), ["low"]);
    rig.obey_stops();
    rig.pass("1h");
    assert_eq!((rig.running(), rig.stopping()), (vec!["foreign".into(), "high.0".into()], vec![]));
}

#[test]
fn a_reserve_is_never_lent() {
    let mut rig = Rig::with_cores(4);
    queues(&mut rig, &["team/urgent, reserve: {cpu: 1}", "team/bulk"]);
    rig.job("bulk", "queue: team/bulk, count: 2");
    rig.job("outside", "");
    let run = rig.job("more", "");
    assert_eq!(rig.why(run), "the free room is other queues' reserve of 1 CPU, which is never lent");
    rig.job("urgent", "queue: team/urgent");
    assert_eq!(rig.running(), ["bulk.0", "bulk.1", "outside", "urgent"]);
}

fn whole_node_job_is_not_starved(mut rig: Rig, queue: &str) {
    rig.job("first", &format!("{queue}, count: 2, timeout: 10m"));
    let large = rig.job("large", &format!("{queue}, cpu: 4"));
    let unknown = rig.job("unknown", queue);
    rig.job("long", &format!("{queue}, timeout: 11m"));
    rig.job("short", &format!("{queue}, timeout: 9m"));
    assert_eq!(rig.running(), ["first.0", "first.1", "short"]);
    assert_eq!(rig.why(unknown), "the free room is reserved for r2, whose turn came first");
    let explanation = rig.core.why(large, rig.now).remove(0).explanation.unwrap();
    assert_eq!(
        (explanation.start.map(|at| at.since(rig.now).as_secs()), explanation.holders[0].run.0),
        (Some(600), 1)
    );

    rig.exit("first.0", 0);
    assert_eq!(rig.stopping(), [""; 0]);
    rig.exit("first.1", 0);
    assert_eq!(rig.stopping(), ["short"]);
    rig.obey_stops();
    assert_eq!(rig.running(), ["large"]);
}

#[test]
fn a_large_job_reserves_its_node_and_only_what_cannot_delay_it_gets_in() {
    whole_node_job_is_not_starved(Rig::with_cores(4), "queue: default");
}

#[test]
fn the_same_holds_under_a_queues_max_and_other_queues_go_on() {
    let mut rig = Rig::with_cores(64);
    queues(&mut rig, &["q, max: {cpu: 4}"]);
    whole_node_job_is_not_starved(rig, "queue: q");
}

#[test]
fn past_durations_let_a_task_into_reserved_room_also_after_a_restart() {
    let mut rig = Rig::with_cores(2);
    rig.job("quick", "");
    rig.pass("1m");
    rig.exit("quick", 0);
    rig.restart();
    rig.job("first", "timeout: 10m");
    rig.job("large", "cpu: 2");
    rig.job("new", "");
    rig.job("quick", "");
    assert_eq!(rig.running(), ["first", "quick"]);
}

#[test]
fn a_job_that_waits_for_a_gpu_does_not_hold_up_one_that_needs_none() {
    let mut rig = Rig::with_nodes("{kind: Nodes, name: n, cpu: 3, memory: 16Gi, gpu: [a, b]}");
    rig.job("holder", "gpu: 1, count: 2");
    let waiting = rig.job("waiting", "gpu: 1");
    rig.job("plain", "");
    let devices = |rig: &Rig, task| {
        rig.running[&rig.find(task)]
            .env
            .iter()
            .find(|(name, _)| name == "CUDA_VISIBLE_DEVICES")
            .unwrap()
            .1
            .clone()
    };
    assert_eq!(["holder.0", "holder.1", "plain"].map(|task| devices(&rig, task)), ["a", "b", ""]);
    assert!(rig.why(waiting).contains("1 node is short of"));
    rig.restart();
    rig.exit("holder.1", 0);
    assert_eq!(devices(&rig, "waiting"), "b");
}

#[test]
fn dominant_shares_are_evened_out() {
    let mut rig = Rig::with_nodes("{kind: Nodes, name: n, cpu: 9, memory: 18Gi}");
    queues(&mut rig, &["a", "b"]);
    rig.job("hog", "cpu: 9");
    rig.job("a", "queue: a, count: 9, cpu: 1, memory: 4Gi");
    rig.job("b", "queue: b, count: 9, cpu: 3, memory: 1Gi");
    rig.exit("hog", 0);
    assert_eq!((rig.nodes_of("a").len(), rig.nodes_of("b").len()), (3, 2));
}

#[test]
fn started_runs_and_their_longest_paths_go_first() {
    let mut rig = Rig::with_cores(1);
    let held_back = rig.job("older", "placement: {nodes: {ready: 1}}");
    rig.workflow("steps: {start: {run: x}, leaf: {run: x, after: start}, trunk: {run: x, after: start}, end: {run: x, after: trunk}}");
    rig.nodes[0].spec.labels.insert("ready".into(), "1".into());
    rig.restart();
    for step in ["start", "trunk", "leaf", "end", "older"] {
        rig.exit(step, 0);
    }
    assert_eq!(rig.state(held_back), State::Succeeded);
}

#[test]
fn a_fair_queue_shares_between_users_and_then_between_their_runs_within_each_users_limit() {
    let mut rig = Rig::with_cores(8);
    queues(&mut rig, &["q, order: fair, per_user: {cpu: 75%}"]);
    rig.job("hog", "cpu: 8");
    rig.job("a1", "queue: q, count: 9");
    rig.job("a2", "queue: q, count: 9");
    rig.user = "bob".parse().unwrap();
    let bobs = rig.job("b", "queue: q, count: 9");
    rig.exit("hog", 0);
    assert_eq!(["a1", "a2", "b"].map(|job| rig.nodes_of(job).len()), [2, 2, 4]);
    rig.cancel(bobs);
    rig.obey_stops();
    assert_eq!(rig.running().len(), 6);
    rig.user = neap_spec::Name::owner();
    let run = rig.job("a3", "queue: q");
    assert_eq!(
        rig.why(run),
        "owner is at the limit for one user in queue q, with 6 of 6 CPU, and this needs 1"
    );
}

#[test]
fn limits_on_runs_hold_some_back_and_refuse_the_rest() {
    let mut rig = Rig::with_cores(8);
    queues(
        &mut rig,
        &["q, max_running_runs: 1, max_waiting_runs: 2, default_task: {cpu: 2}, max_task: {cpu: 3}", "q/sub"],
    );
    let refusal = |rig: &mut Rig, fields| {
        rig.try_submit(&format!("{{kind: Job, name: x, run: x, queue: q/sub, {fields}}}"), &[])
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(&mut rig, "cpu: 4").contains("its max_task is 3"));
    rig.job("first", "queue: q/sub");
    let second = rig.job("second", "queue: q");
    rig.job("urgent", "queue: q, priority: 1");
    assert!(refusal(&mut rig, "").contains("has its most of 2 runs waiting"));
    rig.restart();
    assert_eq!(
        (rig.why(second).as_str(), rig.attempt(rig.find("first")).resources.cpu.0),
        ("queue q has its most of 1 running runs", 2000)
    );
    queues(&mut rig, &["q, max_running_runs: 1, draining: true"]);
    assert!(refusal(&mut rig, "").contains("is draining"));
    for job in ["first", "urgent", "second"] {
        assert_eq!(rig.running(), [job]);
        rig.exit(job, 0);
    }
}

#[test]
fn a_queue_that_expires_has_its_runs_cancelled_and_is_removed() {
    let mut rig = Rig::with_cores(8);
    queues(&mut rig, &["trial, reserve: {cpu: 4, memory: 4Gi}, max: {cpu: 4}, expires: 2h"]);
    let run = rig.job("test", "queue: trial");
    rig.job("other", "count: 8");
    rig.pass("119m");
    rig.restart();
    assert_eq!(rig.running().len(), 5);
    rig.pass("1m");
    rig.obey_stops();
    assert_eq!(
        (rig.state(run), rig.running().len(), rig.core.catalog().queues.len()),
        (State::Cancelled, 8, 1)
    );
}

#[test]
fn a_task_that_a_lowered_max_shuts_out_says_so_and_holds_nobody_up() {
    let mut rig = Rig::with_cores(2);
    queues(&mut rig, &["q"]);
    rig.job("first", "queue: q");
    let run = rig.job("large", "queue: q, cpu: 2");
    queues(&mut rig, &["q, max: {cpu: 1}"]);
    rig.exit("first", 0);
    rig.job("small", "queue: q");
    assert_eq!(
        (rig.why(run).as_str(), rig.running()),
        ("it can never start: it needs 2 CPU, and queue q now allows 1", vec!["small".into()])
    );
}

#[test]
fn a_large_job_that_is_stuck_leaves_other_queues_their_reservations() {
    let mut rig = Rig::with_nodes(
        "{kind: Nodes, name: a, cpu: 2, memory: 8Gi}\n---\n{kind: Nodes, name: fat, cpu: 16, memory: 64Gi}",
    );
    rig.apply("{kind: Queue, name: ml}\n---\n{kind: Queue, name: big}");
    rig.job("long", "queue: ml, cpu: 16");
    rig.job("stuck", "queue: ml, cpu: 16");
    rig.job("small", "count: 9");
    rig.job("big", "queue: big, cpu: 2");
    rig.exit("small.0", 0);
    rig.exit("small.1", 0);
    assert_eq!(rig.nodes_of("big"), ["a"]);
}

#[test]
fn priority_preempts_a_users_own_tasks_at_the_limit_for_one_user() {
    let mut rig = Rig::with_cores(8);
    rig.apply("{kind: Queue, name: q, per_user: {cpu: 1}}");
    rig.job("low", "queue: q");
    rig.job("high", "queue: q, priority: 9");
    rig.pass("11s");
    rig.obey_stops();
    assert_eq!(rig.running(), ["high"]);
}

#[test]
fn users_of_a_fair_queue_take_turns_at_its_limit_on_runs() {
    let mut rig = Rig::with_cores(8);
    rig.apply("{kind: Queue, name: q, order: fair, max_running_runs: 1}");
    ["a1", "a2", "a3", "a4"].into_iter().for_each(|job| _ = rig.job(job, "queue: q"));
    rig.user = "bob".parse().unwrap();
    let [_, last] = ["b1", "b2"].map(|job| rig.job(job, "queue: q"));
    assert!(matches!(rig.core.why_idle(last, rig.now), Some(neap_core::Waiting::RunLimit { ahead: 3, .. })));
    for job in ["a1", "a2", "b1", "a3", "b2", "a4"] {
        assert_eq!(rig.running(), [job]);
        rig.exit(job, 0);
    }
}

#[test]
fn a_large_job_that_waits_for_a_task_without_end_lets_the_next_one_reserve() {
    let mut rig = Rig::with_cores(8);
    rig.job("endless", "");
    rig.job("first", "count: 7");
    rig.job("whole", "cpu: 8");
    rig.job("half", "cpu: 4");
    (0..20).for_each(|number| _ = rig.job(&format!("small.{number}"), ""));
    let mut until = |wanted: &str, first: &[&str]| {
        first.iter().for_each(|label| rig.exit(label, 0));
        let has_started = (0..200).any(|minute| {
            rig.job(&format!("{wanted}.{minute}"), "");
            rig.pass("1m");
            rig.running().iter().find(|label| label.contains('.')).inspect(|label| rig.exit(label, 0));
            rig.running().contains(&wanted.to_string())
        });
        assert!(has_started, "{wanted} starves");
    };
    until("half", &[]);
    until("whole", &["half", "endless"]);
}

#[test]
fn a_held_run_counts_as_waiting_and_is_told_who_has_the_slots() {
    let mut rig = Rig::with_cores(8);
    rig.apply("{kind: Queue, name: default, max_running_runs: 1}");
    let (first, held) = (rig.job("first", "cpu: 2"), rig.job("held", "count: 5"));
    let holders = rig.core.why(held, rig.now).remove(0).holders;
    assert_eq!(holders.iter().map(|one| (one.run, one.resources.cpu.0)).collect::<Vec<_>>(), [(first, 2000)]);
    assert_eq!(rig.core.queue_status(&Default::default()).waiting, 5);
    rig.cancel(held);
    assert_eq!(rig.core.queue_status(&Default::default()).waiting, 0);
}
