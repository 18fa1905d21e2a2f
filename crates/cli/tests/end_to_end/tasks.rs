//! Tasks as processes: their directories, files, limits and descendants.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::harness::{Neap, Outcome, PROGRAM, gate, in_own_mounts, is_alive, mount_tmpfs, until};

/// Leaves five processes: itself, a child, one in a session of its own, an orphan that has shed its
/// environment too, and one that ignores SIGTERM.
const BROOD: &str = "
  note='echo $$ >> $HERE/pids; exec sleep 1000'
  sh -c \"$note\" &
  setsid sh -c \"$note\" &
  (setsid env -i /bin/sh -c \"$note\" >/dev/null 2>&1 &)
  (trap '' TERM; exec setsid sh -c \"$note\") &
  echo $$ >> $HERE/pids";

pub fn brood(then: &str) -> String {
    format!("kind: Job\nname: brood\ngrace: 200ms\nrun: |{BROOD}\n  {then}\n")
}

#[test]
fn cancelling_stops_every_descendant_and_no_other_task() {
    let neap = Neap::new();
    neap.submit(&format!(
        "kind: Job\nname: other\nrun: (setsid env -i sh -c 'echo $$ > $HERE/other; exec sleep 1000' &); {}",
        gate("go")
    ));
    let run = neap.submit(&brood("wait"));
    let (pids, other) = (neap.pids("pids", 5), neap.pids("other", 1)[0]);
    assert_eq!(neap.ok(&format!("cancel {run}")), "r2 cancelled\n");
    assert!(!pids.into_iter().any(is_alive) && is_alive(other));
}

#[test]
fn what_a_task_leaves_behind_is_stopped_before_its_end_is_told() {
    let neap = Neap::new();
    let run = neap.submit(&brood(&gate("go")));
    let pids = neap.pids("pids", 5);
    neap.write("go", "");
    neap.ok(&format!("wait {run}"));
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn a_child_gets_its_grace_even_though_its_parent_has_gone() {
    let neap = Neap::new();
    neap.write(
        "child",
        &format!(
            "trap '{}; echo tidied; exit' TERM; echo $PPID > $HERE/pids; while :; do sleep 0.02; done",
            gate("go")
        ),
    );
    let run = neap.submit("kind: Job\nname: a\ngrace: 10m\nrun: sh $HERE/child & wait");
    let parent = neap.pids("pids", 1)[0];
    neap.ok(&format!("cancel --detach {run}"));
    until(|| !is_alive(parent));
    assert_eq!(neap.get(&run)["state"], "running");
    neap.write("go", "");
    neap.call(&format!("wait {run}")).expect(1);
    assert!(neap.ok(&format!("logs {run}")).ends_with("tidied\n"));
}

#[test]
fn a_timeout_is_a_failure_even_if_the_task_then_exits_with_zero() {
    let neap = Neap::new();
    neap.run("kind: Job\nname: a\ntimeout: 300ms\nretries: 1\nbackoff: 0s\nrun: trap 'exit 0' TERM; sleep 1000 & wait").expect(1).says("timeout");
    assert_eq!(
        neap.attempts("r1").iter().map(|attempt| &attempt["cause"]).collect::<Vec<_>>(),
        ["timeout"; 2]
    );
}

fn memory_is_limited(neap: &Neap) {
    let hog = "python3 -c 'import time; a = b\"x\" * (300 << 20); print(\"held\"); time.sleep(SECONDS)'";
    let outcome = neap.run(&format!(
        "kind: Job\nname: a\nmemory: 100Mi\nrun: (setsid {} &); sleep 1000",
        hog.replace("SECONDS", "1000")
    ));
    outcome.expect(1).says("oom: it passed its memory limit of 100Mi");
    assert_eq!(neap.attempts("r1")[0]["cause"], "oom");
    // Neither the charge for a task that states no memory, nor pages that are shared, count against it.
    assert_eq!(
        neap.run(&format!("kind: Job\nname: a\nrun: {}", hog.replace("SECONDS", "0.3"))).expect(0).stdout,
        "held\n"
    );
    let forks = "import os, time; a = b\"x\" * (60 << 20); os.fork(); os.fork(); os.fork(); time.sleep(0.4)";
    neap.run(&format!("kind: Job\nname: a\nmemory: 200Mi\nrun: python3 -c '{forks}'")).expect(0);
    neap.run("kind: Job\nname: a\nmemory: 100Mi\nrun: kill -9 $$").expect(1).says("ended by signal 9");
}

#[test]
fn a_task_beyond_its_memory_ends_with_cause_oom() {
    memory_is_limited(&Neap::new());
}

#[test]
fn memory_is_limited_without_cgroups_too() {
    in_own_mounts(|| {
        mount_tmpfs("/sys/fs/cgroup", "1m");
        memory_is_limited(&Neap::new());
    });
}

#[test]
fn a_task_has_a_fresh_directory_its_files_and_a_clean_environment() {
    let neap = Neap::new();
    neap.write("project/lib/deep/data", "data\n");
    neap.write("shared/tool", "#!/bin/sh\necho tool");
    std::fs::set_permissions(neap.path("shared/tool"), PermissionsExt::from_mode(0o700)).unwrap();
    neap.write("project/job.yaml", "kind: Job\nname: a\nfiles: [lib/, ../shared/tool]\nenv: {A: b}\nretries: 1\nbackoff: 0s\nrun: |
        [ $NEAP_ATTEMPT = 2 ] || { touch litter; exit 1; }
        find . -type f | sort; ./tool; echo $A $NEAP_RUN_ID $NEAP_INDEX ${SECRET:-clean}; ls /proc/self/fd | xargs; grep SigBlk /proc/self/status");
    let outcome = Outcome::of(neap.command("run project/job.yaml").env("SECRET", "leaked")).expect(0);
    assert_eq!(
        outcome.stdout,
        "./lib/deep/data\n./tool\ntool\nb r1 0 clean\n0 1 2 3\nSigBlk:\t0000000000000000\n"
    );
}

#[test]
fn outputs_are_copied_so_that_no_step_can_spoil_them_for_another() {
    let outcome = Neap::new().run(
        "kind: Workflow\nname: w\nsteps:
          make: {run: mkdir -p a/b && echo kept > a/b/f && ln -s /etc/passwd a/link && touch other, outputs: [a, a/b/f]}
          spoil: {after: make, run: echo spoilt > a/b/f}
          read: {after: spoil, run: cat a/b/f; ls; readlink a/link}",
    );
    assert_eq!(outcome.expect(0).stdout, "read  | kept\nread  | a\nread  | /etc/passwd\n");
}

#[test]
fn a_missing_or_clashing_output_is_a_failure_that_says_so() {
    let neap = Neap::new();
    neap.run("kind: Job\nname: a\nrun: 'true'\noutputs: [result]")
        .expect(1)
        .says("it did not make its output `result`");
    assert_eq!(
        [&neap.attempts("r1")[0]["exit_code"], &neap.attempts("r1")[0]["cause"]],
        [&json!(0), &json!("outputs")]
    );
    neap.run("kind: Job\nname: a\nrun: ln -s /etc up\noutputs: [up/passwd]")
        .expect(1)
        .says("lies behind a link");
    let clash = "kind: Workflow\nname: w\nsteps: {a: {run: echo $NEAP_INDEX > f, count: 2, outputs: f}, b: {run: cat f, after: a}}";
    neap.run(clash).expect(1).says("another task also made `f`");
}

#[test]
fn a_queues_max_bounds_what_really_runs() {
    let neap = Neap::new();
    let run = neap.submit(&format!("kind: Queue\nname: q\nmax: {{cpu: 1}}\n---\nkind: Job\nname: a\nqueue: q\ncount: 6\ncpu: 0.5\nrun: echo $$ >> $HERE/pids; {}", gate("go")));
    neap.pids("pids", 2);
    let queue = neap.json("get queues q");
    assert_eq!(
        (neap.attempts(&run).len(), &queue["used"]["cpu"], &queue["waiting"]),
        (2, &json!("1"), &json!(4))
    );
    neap.write("go", "");
    neap.ok(&format!("wait {run}"));
    assert_eq!(neap.pids("pids", 6).len(), 6);
}

#[test]
fn a_workflow_of_ten_thousand_steps_runs() {
    let neap = Neap::new();
    let steps: String = (1..10_000)
        .map(|step| format!("  s{step}: {{run: [/bin/true], after: s{}}}\n", (step - 1) / 3))
        .collect();
    neap.run(&format!("kind: Workflow\nname: w\nsteps:\n  s0: {{run: [/bin/true]}}\n{steps}")).expect(0);
    let run = neap.get("r1");
    assert_eq!(
        run["steps"].as_array().unwrap().iter().filter(|step| step["attempts"][0]["exit_code"] == 0).count(),
        10_000
    );
}

#[test]
fn later_steps_add_to_an_output_or_replace_a_part_and_no_uploaded_file_hides_one() {
    let neap = Neap::new();
    let outcome = neap.run(
        "kind: Workflow\nname: w\nsteps:
          make: {run: mkdir data; echo a > data/a; echo old > data/b, outputs: data}
          add: {after: make, count: 2, run: echo $NEAP_INDEX > data/c$NEAP_INDEX, outputs: data}
          mend: {after: add, run: echo new > data/b, outputs: data/b}
          read: {after: mend, run: cat data/* | xargs}",
    );
    assert_eq!(outcome.expect(0).stdout, "read | a new 0 1\n");
    neap.write("result", "stale");
    let hidden = "kind: Workflow\nname: w\nsteps: {a: {run: echo fresh > result, outputs: result}, b: {after: a, files: result, run: cat result}}";
    neap.run(hidden).expect(1).says("an earlier step has an output there");
}

#[test]
fn a_filter_that_outlives_its_task_finishes_and_a_daemon_is_stopped_with_a_note() {
    let neap = Neap::new();
    assert_eq!(neap.ok("run -- bash -c 'exec > >(sort -n); seq 3 -1 1'"), "1\n2\n3\n");
    neap.call("run -- sh -c 'sleep 1000 &'")
        .expect(0)
        .says("[neap: processes that the task left running were stopped]");
}

#[test]
fn a_task_that_calls_neap_does_not_start_a_server_that_would_end_with_it() {
    let neap = Neap::new();
    let run = neap.submit(&format!(
        "kind: Job\nname: a\nrun: {}; {PROGRAM} info 2> $HERE/said; echo $? > $HERE/status",
        gate("go")
    ));
    until(|| neap.attempts(&run)[0]["pid"].is_number());
    neap.ok("server stop");
    neap.write("go", "");
    assert!(
        neap.pids("status", 1) == [3] && neap.read("said").contains("one of its own tasks cannot start it")
    );
}
