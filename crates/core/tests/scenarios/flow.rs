//! Conditions, handlers, fan-out, values, locks, waits, approvals, workflows as steps, and retries by cause.

use neap_model::Program;
use neap_spec::{Cause, Memory, Occasion, RunId, State};

use crate::rig::Rig;

#[test]
fn handlers_run_on_failure_or_always_once_everything_before_them_has_ended() {
    for (code, running, states) in [
        (1, ["alert", "clean"], "failed: failed succeeded skipped succeeded succeeded"),
        (0, ["load", ""], "succeeded: succeeded succeeded succeeded skipped succeeded"),
    ] {
        let mut rig = Rig::with_cores(4);
        let run = rig.workflow(
            "steps: {a: {run: x}, b: {run: x}, load: {run: x, after: [a, b]},
             alert: {run: x, after: load, when: failure}, clean: {run: x, after: load, when: always}}",
        );
        rig.exit("a", code);
        assert_eq!(rig.running(), ["b"]);
        rig.exit("b", 0);
        assert_eq!(rig.running().join(" "), running.join(" ").trim());
        rig.succeed_all();
        assert_eq!(rig.states(run), states);
    }
}

#[test]
fn a_runs_timeout_spares_its_handlers_and_a_cancellation_does_not() {
    let mut rig = Rig::with_cores(4);
    let steps = "steps: {a: {run: x}, b: {run: x, after: a}, clean: {run: x, after: b, when: always}}";
    let run = rig.workflow(&format!("timeout: 1m, {steps}"));
    rig.pass("1m");
    assert_eq!(rig.running(), ["a"]);
    rig.restart();
    rig.obey_stops();
    rig.exit("clean", 0);
    assert_eq!(rig.states(run), "failed: failed cancelled succeeded");

    let run = rig.workflow(steps);
    rig.cancel(run);
    rig.obey_stops();
    assert_eq!(rig.states(run), "cancelled: cancelled cancelled cancelled");
}

#[test]
fn a_branch_that_is_not_taken_is_skipped_up_to_where_it_joins_another() {
    let mut rig = Rig::with_cores(4);
    let run = rig.workflow(
        "steps: {count: {run: x, values: rows}, optional: {run: x, allow_failure: true},
         full: {run: x, after: count, if: steps.count.rows > 100}, index: {run: x, after: full},
         quick: {run: [x, '{{ steps.count.rows }}', '{{ steps.optional.state }}'], after: [count, optional]},
         join: {run: x, after: [index, quick]}}",
    );
    rig.leave("count", &[("rows", "20")]);
    rig.restart();
    rig.exit("optional", 1);
    assert_eq!(rig.launch("quick").program, Program::Command(["x", "20", "failed"].map(String::from).into()));
    rig.succeed_all();
    assert_eq!(rig.states(run), "succeeded: succeeded failed skipped skipped succeeded succeeded");
}

#[test]
fn a_step_fans_out_over_what_an_earlier_one_found_and_a_later_one_gathers_the_values() {
    let mut rig = Rig::with_cores(2);
    let steps = "steps: {list: {run: x, values: shops},
         load: {run: [x, '{{ item }}'], after: list, each: '{{ steps.list.shops }}', values: rows},
         sum: {run: x, after: load, env: {ROWS: '{{ steps.load.rows }}'}}}";
    let run = rig.workflow(steps);
    rig.leave("list", &[("shops", "a, b\r\n\n{{ run_id }}\n$(c)")]);
    assert_eq!([rig.variable("load.0", "NEAP_ITEM"), rig.variable("load.1", "NEAP_COUNT")], ["a, b", "3"]);
    assert_eq!(
        rig.launch("load.1").program,
        Program::Command(["x", "{{ run_id }}"].map(String::from).into())
    );
    rig.leave("load.1", &[("rows", "2")]);
    rig.restart();
    rig.leave("load.2", &[("rows", "\"3\"")]);
    rig.leave("load.0", &[("rows", "1")]);
    assert_eq!(rig.variable("sum", "ROWS"), r#"["1","2","\"3\""]"#);
    rig.succeed_all();
    assert_eq!(rig.state(run), State::Succeeded);

    let empty = rig.workflow(steps);
    rig.leave("list", &[("shops", "[]")]);
    assert_eq!(rig.variable("sum", "ROWS"), "[]");
    let broken = rig.workflow(steps);
    rig.leave("list", &[("shops", "[a")]);
    rig.succeed_all();
    assert_eq!(
        (rig.state(empty), &*rig.states(broken)),
        (State::Succeeded, "failed: succeeded failed skipped")
    );
    assert!(rig.history(broken).steps[1].note.as_ref().unwrap().contains("is not JSON"));
}

#[test]
fn a_lock_caps_its_holders_across_runs_and_goes_round_in_turn() {
    let mut rig = Rig::with_cores(8);
    rig.job("many", "count: 5, locks: {db: 2}");
    let one = rig.job("one", "locks: {db: 2}");
    let alone = rig.job("alone", "locks: [db, ftp]");
    rig.job("free", "locks: other");
    assert_eq!(
        (rig.running(), &*rig.why(one)),
        (vec!["many.0".into(), "many.1".into(), "free".into()], "the lock db is held by r1")
    );
    rig.exit("many.0", 0);
    rig.exit("many.1", 0);
    assert_eq!(rig.running(), ["many.2", "one", "free"]);
    rig.exit("many.2", 0);
    assert_eq!(rig.running(), ["one", "free"]);
    rig.exit("one", 0);
    rig.restart();
    assert_eq!(rig.running(), ["alone", "free"]);
    rig.cancel(alone);
    rig.obey_stops();
    assert_eq!(rig.running(), ["many.3", "many.4", "free"]);
}

#[test]
fn a_wait_holds_nothing_between_its_checks_and_ends_at_its_deadline() {
    let mut rig = Rig::with_cores(1);
    let run = rig.workflow("steps: {ready: {wait: {file: '/data/{{ date }}', every: 1m}, timeout: 150s}}");
    assert_eq!(
        rig.launch("ready").program,
        Program::Own(["look", "file", "--", "/data/2027-01-02"].map(String::from).into())
    );
    for pause in ["1m", "1m", "30s"] {
        rig.exit("ready", 1);
        rig.restart();
        assert_eq!(rig.core.queue_status(&Default::default()).used, Default::default());
        assert_eq!(rig.why(run), "it waits for /data/2027-01-02, until 2027-01-02T08:32:30Z");
        rig.pass(pause);
    }
    rig.exit("ready", 1);
    assert_eq!((rig.state(run), rig.causes(run)), (State::Failed, vec![Some(Cause::Timeout)]));

    let run = rig.workflow("steps: {ready: {wait: {run: x}, fail_on: 2}}");
    rig.pass("1m");
    rig.obey_stops();
    rig.pass("30s");
    rig.exit("ready", 2);
    assert_eq!((rig.state(run), rig.causes(run)), (State::Failed, vec![None]));
}

#[test]
fn an_approval_takes_no_room_and_outlasts_a_restart() {
    let mut rig = Rig::with_cores(1);
    let steps = "steps: {ok: {approve: 'Publish {{ date }}?', timeout: 1h}, publish: {run: x, after: ok}}";
    let [given, refused, forgotten] = [(); 3].map(|()| rig.workflow(steps));
    rig.restart();
    assert_eq!(rig.why(given), "it waits for approval: Publish 2027-01-02?");
    rig.act(|core, rights, now| core.approve(rights, (given, None), true, None, now)).unwrap();
    rig.act(|core, rights, now| core.approve(rights, (refused, None), false, Some("no"), now)).unwrap();
    assert!(rig.act(|core, rights, now| core.approve(rights, (given, None), false, None, now)).is_err());
    rig.exit("publish", 0);
    rig.pass("1h");
    assert_eq!(
        [given, refused, forgotten].map(|run| rig.causes(run)),
        [vec![None, None], vec![Some(Cause::Rejected)], vec![Some(Cause::Timeout)]]
    );
}

#[test]
fn a_workflow_runs_as_a_step_as_it_was_when_its_parent_began() {
    let mut rig = Rig::with_cores(4);
    let load = |command| {
        format!("{{kind: Job, name: load, params: {{region: }}, run: [{command}, '{{{{ region }}}}']}}")
    };
    rig.apply(&format!("{{kind: Queue, name: default, max_running_runs: 1}}\n---\n{}", load("old")));
    let steps = "steps: {first: {run: x}, all: {after: first, each: [n, s], workflow: {name: load, params: {region: '{{ item }}'}}}}";
    let run = rig.workflow(steps);
    rig.apply(&load("new"));
    rig.exit("first", 0);
    rig.restart();
    let commands: Vec<_> = rig.running.values().map(|launch| launch.program.clone()).collect();
    assert_eq!(commands, ["n", "s"].map(|region| Program::Command(vec!["old".into(), region.into()])));
    rig.exit("load", 0);
    rig.exit("load", 1);
    assert_eq!((rig.state(run), rig.causes(run)), (State::Failed, vec![None, None, Some(Cause::Child)]));

    assert!(rig.retry(RunId(3), None).unwrap_err().to_string().contains("is a step of r1"));
    rig.retry(run, None).unwrap();
    rig.restart();
    assert_eq!(rig.running.keys().map(|id| id.run).collect::<Vec<_>>(), [RunId(3)]);
    rig.cancel(run);
    assert_eq!(rig.state(run), State::Running);
    rig.obey_stops();
    assert_eq!([run, RunId(3)].map(|run| rig.state(run)), [State::Cancelled; 2]);
}

#[test]
fn workflows_that_run_one_another_or_lack_a_parameter_are_refused() {
    let mut rig = Rig::with_cores(1);
    rig.apply("{kind: Job, name: b, workflow: w}\n---\n{kind: Job, name: w, run: x}\n---\n{kind: Job, name: c, params: {p: }, run: x}");
    let refusal = |rig: &mut Rig, name| {
        rig.try_submit(&format!("{{kind: Job, name: w, workflow: {name}}}"), &[]).unwrap_err().to_string()
    };
    assert!(refusal(&mut rig, "b").contains("default/w → default/b → default/w"));
    assert!(refusal(&mut rig, "c").contains("`p` has no default"));
    assert!(refusal(&mut rig, "d").contains("there is no job or workflow `default/d`"));
}

#[test]
fn only_the_failures_that_are_named_are_retried() {
    let mut rig = Rig::with_cores(4);
    let only = rig.job("only", "retries: 9, backoff: 0s, retry_on: [75, timeout]");
    let but = rig.job("but", "retries: 9, backoff: 0s, fail_on: 2");
    for (label, code) in [("only", 75), ("only", 1), ("but", 1), ("but", 2)] {
        rig.exit(label, code);
    }
    assert_eq!([only, but].map(|run| (rig.state(run), rig.causes(run).len())), [(State::Failed, 2); 2]);
}

#[test]
fn memory_doubles_after_an_oom_up_to_its_cap_and_spends_no_retry() {
    let mut rig = Rig::with_cores(1);
    let run = rig.job("a", "memory: 1Gi, retry_memory: 3Gi, retries: 1, backoff: 0s");
    for gib in [1, 2, 3, 3] {
        let memory = Memory::mib(gib << 10);
        assert_eq!(
            (rig.launch("a").memory_limit, rig.core.queue_status(&Default::default()).used.memory),
            (Some(memory), memory)
        );
        rig.restart();
        rig.end(rig.find("a"), Some(137), Some(Cause::Oom));
    }
    assert_eq!(rig.state(run), State::Failed);
    assert!(rig.try_submit("{kind: Job, name: a, run: x, memory: 1Gi, retry_memory: 1Ti}", &[]).is_err());
}

#[test]
fn a_straggler_gets_a_twin_on_another_node_and_only_the_winner_counts() {
    for restarts in [false, true] {
        let mut rig = Rig::with_nodes("{kind: Nodes, name: n, count: 2, cpu: 4, memory: 16Gi}");
        let run = rig
            .workflow("steps: {a: {run: x, count: 3, speculate: true, outputs: out}, b: {run: x, after: a}}");
        rig.pass("20s");
        rig.exit("a.0", 0);
        rig.exit("a.1", 0);
        rig.pass("9s");
        assert_eq!(rig.nodes_of("a"), ["n1"]);
        rig.pass("2s");
        if restarts {
            rig.restart();
        }
        rig.pass("1h");
        assert_eq!(rig.nodes_of("a"), ["n1", "n2"]);
        let (straggler, twin) = (rig.find("a.2"), *rig.running.keys().last().unwrap());
        rig.end(twin, Some(0), None);
        assert_eq!(rig.told_to_stop, [straggler]);
        assert_eq!(
            rig.launch("b").inputs.iter().map(|input| input.from.serial).collect::<Vec<_>>(),
            [1, 2, twin.serial]
        );
        rig.exit("b", 0);
        if restarts {
            rig.restart();
        }
        assert_eq!(rig.state(run), State::Running);
        rig.end(straggler, Some(0), None);
        assert!(rig.state(run) == State::Succeeded && rig.attempt(straggler).is_superseded);
    }
}

#[test]
fn a_twin_that_fails_costs_its_straggler_nothing() {
    let mut rig = Rig::with_cores(2);
    let run = rig.job("a", "speculate: {after: 1m}");
    rig.pass("61s");
    rig.end(*rig.running.keys().nth(1).unwrap(), Some(1), None);
    rig.pass("1h");
    rig.exit("a", 0);
    assert_eq!((rig.state(run), rig.causes(run).len()), (State::Succeeded, 2));
}

#[test]
fn each_occasion_is_told_of_once_whatever_restarts() {
    let mut rig = Rig::with_cores(1);
    rig.job("hog", "");
    let notify = "notify: {webhook: 'http://a', on: [failure, success, retry, late, waiting]}";
    let run = rig.job("a", &format!("{notify}, deadline: 1h, long_wait: 10m, retries: 1, count: 2"));
    for _ in 0..3 {
        rig.pass("40m");
        rig.restart();
    }
    rig.exit("hog", 0);
    for label in ["a.0", "a.1", "a.0", "a.1"] {
        rig.exit(label, 3);
        rig.pass("1s");
    }
    rig.retry(run, None).unwrap();
    rig.succeed_all();
    let told: Vec<_> = rig.notices().iter().map(|notice| notice.occasion).collect();
    assert_eq!(
        told,
        [Occasion::Waiting, Occasion::Late, Occasion::Retry, Occasion::Failure, Occasion::Success]
    );
    assert!(rig.notices()[0].detail.as_ref().unwrap().contains("no node has room"));
    assert_eq!(rig.notices()[3].attempt.as_ref().unwrap().ending().unwrap().exit_code, Some(3));
}
