//! What survives the death of the server, the death of the keeper, an upgrade and a full disk.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::time::Duration;

use serde_json::json;

use crate::harness::{Neap, Outcome, PROGRAM, gate, in_own_mounts, is_alive, kill, mount_tmpfs, until};
use crate::tasks::brood;

/// Each attempt notes that it began, with its pid, before it does anything else.
const NOTE_START: &str = "echo $NEAP_RUN_ID $NEAP_STEP $NEAP_INDEX $NEAP_ATTEMPT $$ >> $HERE/starts";

/// Twelve layers of five steps of four tasks. Each reads the layer before, and a fifth fail once.
fn large_workflow() -> String {
    let mut text = "kind: Workflow\nname: large\nsteps:\n".to_string();
    for (layer, step) in (0..12).flat_map(|layer| (0..5).map(move |step| (layer, step))) {
        let after: Vec<_> =
            (0..5).filter(|_| layer > 0).map(|other| format!("s{}-{other}", layer - 1)).collect();
        let read = if layer > 0 {
            format!("[ $(cat out{}/* | wc -l) = 20 ] || exit 99", layer - 1)
        } else {
            ":".into()
        };
        let script = format!(
            "{NOTE_START}; {read}; echo begun $$; sleep 0.0{step}; echo ended $$; [ {step}$NEAP_ATTEMPT != 01 ] || exit 7; \
             mkdir out{layer}; echo > out{layer}/{step}-$NEAP_INDEX"
        );
        text += &format!(
            "  s{layer}-{step}: {{after: {after:?}, count: 4, retries: 1, backoff: 5ms, outputs: out{layer}, run: {script:?}}}\n"
        );
    }
    text
}

#[test]
fn killing_the_server_at_random_points_loses_nothing_and_doubles_nothing() {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let (neap, mut random) = (Neap::with_settings("cpu: 6"), fastrand::Rng::with_seed(seed));
    let long = neap.submit(&format!(
        "kind: Job\nname: long\nrun: {NOTE_START}; echo begun $$; {}; echo ended $$; exit 7",
        gate("go")
    ));
    neap.write(
        "small.yaml",
        &format!("kind: Job\nname: small\nrun: {NOTE_START}; echo begun $$; echo ended $$"),
    );
    let (mut acknowledged, mut kills, mut large) = (BTreeSet::new(), 0, None::<String>);
    while kills < 60 || large.as_ref().is_some_and(|large| neap.get(large)["state"] == "running") {
        if kills < 60 && large.as_ref().is_none_or(|large| neap.get(large)["state"] != "running") {
            acknowledged.insert(large.insert(neap.submit(&large_workflow())).clone());
        }
        let server = neap.server_pid();
        let submitter = neap.spawn("run --detach small.yaml");
        // The pause only picks the point of the kill; nothing depends on its length.
        std::thread::sleep(Duration::from_micros(random.u64(..60_000)));
        kill(server);
        kills += 1;
        neap.call("info");
        let outcome = Outcome::from(submitter.wait_with_output().unwrap());
        assert!(
            outcome.code != 0 || acknowledged.insert(outcome.stdout.trim().into()),
            "an id was given out twice"
        );
    }
    neap.write("go", "");
    neap.call(&format!("wait {long}")).expect(1).says("exit code 7");
    acknowledged.iter().for_each(|run| _ = neap.ok(&format!("wait {run}")));
    until(|| neap.json("get runs").as_array().unwrap().iter().all(|run| run["ended_at"].is_string()));

    let mut recorded = Vec::new();
    for run in neap.json("get runs").as_array().unwrap() {
        let id = run["id"].as_str().unwrap();
        let lines = neap.json(&format!("logs {id}"));
        for attempt in
            run["steps"].as_array().unwrap().iter().flat_map(|step| step["attempts"].as_array().unwrap())
        {
            let (step, pid) = (attempt["step"].as_str().unwrap(), &attempt["pid"]);
            recorded.push(format!("{id} {step} {} {} {pid}", attempt["index"], attempt["attempt"]));
            let fails = step == "long" || (step.ends_with("-0") && attempt["attempt"] == 1);
            assert_eq!(
                (&attempt["exit_code"], &attempt["cause"]),
                (&json!(if fails { 7 } else { 0 }), &json!(null)),
                "{attempt}"
            );
            let own = lines.as_array().unwrap().iter().filter(|line| line["serial"] == attempt["serial"]);
            assert_eq!(
                own.map(|line| line["text"].as_str().unwrap()).collect::<Vec<_>>(),
                [format!("begun {pid}"), format!("ended {pid}")]
            );
        }
    }
    let mut started: Vec<_> = neap.read("starts").lines().map(String::from).collect();
    started.sort();
    recorded.sort();
    assert_eq!(started, recorded);
    assert!(started.len() > 288 && acknowledged.len() > 30);
    assert_eq!(neap.json("get nodes")[0]["used"]["cpu"], "0");
}

#[test]
fn killing_the_server_among_quick_tasks_starts_each_once() {
    let neap = Neap::with_settings("cpu: 3");
    let run = neap.submit(&format!("kind: Job\nname: quick\ncount: 3000\nrun: {NOTE_START}"));
    let started = || fs::read_to_string(neap.path("starts")).unwrap_or_default().lines().count();
    while started() < 2900 {
        let (server, next) = (neap.server_pid(), started() + fastrand::usize(1..100));
        until(|| started() >= next.min(3000));
        kill(server);
        neap.call("info");
    }
    neap.ok(&format!("wait {run}"));
    let line = |attempt: &serde_json::Value| format!("{run} quick {} 1 {}", attempt["index"], attempt["pid"]);
    let recorded: BTreeSet<_> = neap.attempts(&run).iter().map(line).collect();
    assert_eq!((started(), recorded.len()), (3000, 3000));
    assert_eq!(neap.read("starts").lines().map(String::from).collect::<BTreeSet<_>>(), recorded);
}

#[test]
fn an_exit_is_held_while_there_is_no_server_and_even_no_keeper() {
    let neap = Neap::new();
    let run = neap.submit(&format!(
        "kind: Job\nname: a\ntimeout: 1h\nrun: echo $$ > $HERE/pid; {}; echo alone; exit 42",
        gate("go")
    ));
    let pid = neap.pids("pid", 1)[0];
    neap.ok("server stop");
    assert!(is_alive(pid));
    neap.write("go", "");
    until(|| neap.keeper_pids().is_empty());
    neap.call(&format!("wait {run}")).expect(1).says("exit code 42");
    assert_eq!((neap.ok("logs r1"), &neap.attempts(&run)[0]["pid"]), ("alone\n".into(), &json!(pid)));
}

#[test]
fn stopping_everything_stops_tasks_that_outlived_their_server() {
    let neap = Neap::new();
    neap.submit(&brood("wait"));
    let pids = neap.pids("pids", 5);
    neap.ok("server stop");
    neap.ok("server stop --all");
    assert!(!pids.into_iter().any(is_alive));
    until(|| neap.keeper_pids().is_empty());
    assert_eq!(neap.get("r1")["state"], "cancelled");
}

fn keeper_death(server_dies_too: bool) {
    let neap = Neap::new();
    let second_try = "[ $NEAP_ATTEMPT = 1 ] || { for pid in $(cat $HERE/pids); do grep -hs State /proc/$pid/status; done | grep -v zombie; exit 0; }";
    let run = neap.submit(
        &brood("exec env -i sleep 1000").replace("run: |", &format!("memory: 100Mi\nrun: |\n  {second_try}")),
    );
    let pids = neap.pids("pids", 5);
    if server_dies_too {
        kill(neap.server_pid());
    }
    kill(neap.keeper_pids()[0]);
    neap.ok(&format!("wait {run}"));
    let attempts = neap.attempts(&run);
    assert_eq!(
        [&attempts[0]["state"], &attempts[0]["cause"], &attempts[1]["state"]],
        ["failed", "lost", "succeeded"]
    );
    assert_eq!(neap.ok(&format!("logs {run}")), "", "the second attempt ran beside the first");
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn a_dead_keepers_orphans_are_stopped_marked_lost_and_rerun() {
    keeper_death(false);
}

#[test]
fn the_server_and_the_keeper_may_die_together() {
    keeper_death(true);
}

#[test]
fn the_keeper_upgrades_in_place_and_its_tasks_notice_nothing() {
    let neap = Neap::new();
    let run = neap.submit(&format!(
        "kind: Job\nname: a\nmemory: 100Mi\nrun: echo before; echo $$ > $HERE/pid; {}; echo after; exit 5",
        gate("go")
    ));
    neap.pids("pid", 1);
    let keeper = neap.keeper_pids();
    neap.ok("server stop");
    // Copied by another process, so that no thread here holds it open for writing as it is executed.
    Outcome::of(neap.program("cp").args([PROGRAM, "newer"])).expect(0);
    assert_eq!(
        Outcome::of(neap.program(neap.path("newer")).args(["run", "--", "echo", "new"])).expect(0).stdout,
        "new\n"
    );
    assert_eq!(fs::read_link(format!("/proc/{}/exe", keeper[0])).unwrap(), neap.path("newer"));
    neap.write("go", "");
    neap.call(&format!("wait {run}")).expect(1).says("exit code 5");
    assert_eq!((neap.ok("logs r1"), neap.keeper_pids()), ("before\nafter\n".into(), keeper));
}

#[test]
fn first_commands_that_race_share_one_server() {
    for _ in 0..5 {
        let neap = Neap::untouched();
        let racers: Vec<_> = (0..6).map(|_| neap.spawn("run -o json -- true")).collect();
        let runs =
            racers.into_iter().map(|racer| Outcome::from(racer.wait_with_output().unwrap()).expect(0).json());
        assert_eq!(runs.map(|run| run["id"].to_string()).collect::<BTreeSet<_>>().len(), 6);
        assert_eq!(
            (neap.read("home/server.log").matches("is listening").count(), neap.keeper_pids().len()),
            (1, 1)
        );
    }
}

#[test]
fn a_full_disk_refuses_new_work_and_loses_none_of_the_old() {
    in_own_mounts(|| {
        let neap = Neap::untouched();
        fs::create_dir(&neap.home).unwrap();
        mount_tmpfs(&neap.home, "16m");
        let run = neap.submit(&format!(
            "kind: Workflow\nname: w\nsteps:
              quiet: {{cpu: 0.1, run: 'echo $$ >> $HERE/pids; {0}'}}
              loud: {{cpu: 0.1, run: 'echo $$ >> $HERE/pids; {0}; seq 200000'}}
              last: {{after: [quiet, loud], run: echo done}}",
            gate("go")
        ));
        let pids = neap.pids("pids", 2);
        let mut filler = fs::File::create(neap.home.join("filler")).unwrap();
        while filler.write_all(&[1; 4096]).is_ok() {}

        let accepted = std::iter::from_fn(|| Some(neap.call("run --detach --cpu 0.1 -- true")));
        let accepted: Vec<_> = accepted
            .map_while(|outcome| if outcome.code == 0 { Some(outcome.stdout) } else { None })
            .take(100)
            .collect();
        neap.call("run --detach -- touch never").expect(3).says("disk is full");
        neap.write("go", "");
        until(|| pids.iter().filter(|pid| is_alive(**pid)).count() == 1);
        assert_eq!(neap.get(&run)["state"], "running");
        kill(neap.server_pid());
        assert_eq!(neap.get(&run)["state"], "running");

        filler.set_len(0).unwrap();
        accepted.iter().chain([&run]).for_each(|run| _ = neap.ok(&format!("wait {run}")));
        assert!(
            neap.ok(&format!("logs {run} loud"))
                .lines()
                .map(|line| line.parse::<u32>().unwrap())
                .eq(1..=200_000)
        );
        assert_eq!((neap.pids("pids", 2), neap.ok(&format!("logs {run} last"))), (pids, "done\n".into()));
        assert!(!neap.path("never").exists());
    });
}

#[test]
fn a_home_of_a_newer_format_is_refused_untouched() {
    let neap = Neap::new();
    neap.ok("run -- true");
    neap.ok("server stop");
    let upgrade = "import sqlite3; c = sqlite3.connect('home/neap.db'); c.execute(\"UPDATE meta SET value = 99 WHERE name = 'format'\"); c.commit(); c.close()";
    Outcome::of(neap.program("python3").args(["-c", upgrade])).expect(0);
    let before = fs::read(neap.home.join("neap.db")).unwrap();
    neap.call("get runs").expect(3).says("has format 99").says("upgrade Neap");
    assert!(fs::read(neap.home.join("neap.db")).unwrap() == before);
}
