//! The command line: its output, its exit statuses and its messages.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Neap, Outcome, PROGRAM, gate, is_alive, signal, until};

#[test]
fn a_command_runs_as_it_would_in_the_shell() {
    let neap = Neap::new();
    neap.ok("info");
    let mut run = neap.command(
        r#"run -- sh -c 'echo "$PWD $WHO $0 {{.Id}}"; echo oops >&2; printf end; exit 7' '{{ date }} $HOME'"#,
    );
    let outcome = Outcome::of(run.env("WHO", "me")).expect(1).says("oops\n").says("exit code 7");
    assert_eq!(
        outcome.stdout,
        format!("{} me {{{{ date }}}} $HOME {{{{.Id}}}}\nend", neap.directory.path().display())
    );
    let masked =
        Outcome::of(neap.program("sh").args(["-c", &format!("umask 027; {PROGRAM} run -- sh -c umask")]));
    assert_eq!(masked.stdout, "0027\n");
    neap.call("run -- no-such-program").expect(1).says("cannot start `no-such-program`: no such program");
    assert_eq!(neap.attempts("r3")[0]["exit_code"], 127);
}

#[test]
fn a_run_in_json_has_the_promised_fields_and_nothing_else_is_on_stdout() {
    let neap = Neap::new();
    let run = neap.json("run --count 2 --name pair -- echo noise");
    assert_eq!(
        [&run["id"], &run["name"], &run["queue"], &run["state"], &run["waiting"]],
        [&json!("r1"), &json!("pair"), &json!("default"), &json!("succeeded"), &json!(null)]
    );
    let attempt = &run["steps"][0]["attempts"][1];
    assert_eq!(
        [&attempt["index"], &attempt["exit_code"], &attempt["cause"], &attempt["node"]],
        [&json!(1), &json!(0), &json!(null), &json!("local")]
    );
    assert!(attempt["started_at"].as_str().unwrap() < attempt["ended_at"].as_str().unwrap());
    assert_eq!(neap.json("get runs"), json!([run]));
    let mut alone = neap.get("default/pair");
    for attempt in alone["steps"][0]["attempts"].as_array_mut().unwrap() {
        let launch = attempt.as_object_mut().unwrap().remove("launch").unwrap();
        assert_eq!(launch["command"], json!(["echo", "noise"]));
    }
    assert_eq!(alone, run);
}

#[test]
fn check_shows_every_problem_in_place_with_no_server() {
    let neap = Neap::untouched();
    neap.write(
        "bad.yaml",
        "kind: Job\r\nname: 名前\r\nrun: x\r\ncpu: 9999\r\nmemroy: 1Gi\r\nfiles: [gone.py]\r\n",
    );
    for command in ["check", "apply", "run"] {
        let outcome = neap.call(&format!("{command} bad.yaml")).expect(2).says("3 problems");
        let outcome = outcome.says("bad.yaml:4:6").says("no node could ever hold 9999 CPU");
        outcome
            .says("bad.yaml:5:1")
            .says("hint: did you mean `memory`?")
            .says("bad.yaml:6:9")
            .says("there is no file `gone.py`");
    }
    let problems = neap.call("check -o json bad.yaml").expect(2).json();
    assert_eq!(
        problems[1],
        json!({"file": "bad.yaml", "line": 5, "column": 1, "message": "unknown field `memroy`", "hint": "did you mean `memory`?"})
    );
    neap.call("check /dev/zero").expect(2).says("larger than 16 MiB");
    neap.call("run missing.yaml").expect(2).says("cannot read missing.yaml");
    assert!(!neap.home.exists());
}

#[test]
fn the_servers_refusal_is_shown_in_the_file_and_nothing_is_applied() {
    let neap = Neap::new();
    neap.write("a.yaml", "kind: Queue\nname: retail");
    neap.write("b.yaml", "---\n---\nkind: Job\nname: j\nrun: x\nqueue: retial");
    neap.call("apply a.yaml b.yaml").expect(2).says("b.yaml:6:8").says("did you mean `retail`?");
    assert_eq!(neap.json("get queues").as_array().unwrap().len(), 1);
    neap.call("run --cpu 5 -- true").expect(2).says("the largest has 4");
    neap.call("run --count 0 -- true").expect(2).says("`count` is out of range");
}

#[test]
fn definitions_are_applied_compared_run_by_name_and_deleted() {
    let neap = Neap::new();
    let manifest = "kind: Queue\nname: 小売/etl\n---\nkind: Job\nname: 'a#b?'\nqueue: 小売/etl\nparams: {p: 1}\nfiles: f\nrun: cat f; echo $NEAP_PARAM_P";
    neap.write("m.yaml", manifest);
    neap.write("f", "first ");
    assert_eq!(
        neap.ok("apply m.yaml"),
        "queue 小売 created\nqueue 小売/etl created\njob 小売/etl/a#b? created\n"
    );
    assert_eq!(neap.ok("apply m.yaml"), "queue 小売/etl unchanged\njob 小売/etl/a#b? unchanged\n");
    neap.write("m.yaml", &manifest.replace("p: 1", "p: 2"));
    neap.write("f", "second ");
    assert!(
        neap.ok("apply --dry-run m.yaml")
            .ends_with("would be updated\n  params.p: \"1\" → \"2\"\n  the file f differs\n")
    );
    assert!(neap.ok("run 'a#b?' --dry-run --cpu 2").contains("would run 小売/etl/a#b? p=1"));
    neap.ok("server stop");
    assert_eq!(neap.ok("run '小売/etl/a#b?' --param p=3"), "first 3\n");
    assert_eq!(neap.json("get jobs '小売/etl/a#b?'")["version"], 1);

    neap.call("delete queue 小売/etl").expect(3).says("delete `小売/etl/a#b?` first");
    assert_eq!(neap.ok("delete job 'a#b?'"), "job 小売/etl/a#b? deleted\n");
    neap.ok("delete queue 小売/etl 小売");
    neap.ok("delete run r1");
    assert!(!neap.home.join("logs/r1").exists() && !neap.home.join("tasks/r1-1").exists());
    neap.call("get runs r1").expect(3).says("there is no run r1");
    neap.ok("server stop");
    assert_eq!(neap.ok("run --detach -- true"), "r2\n");
}

#[test]
fn why_explains_a_wait_and_a_failure() {
    let neap = Neap::new();
    let holder = neap.submit(&format!(
        "kind: Queue\nname: q\nmax: {{cpu: 1}}\n---\nkind: Job\nname: holder\nqueue: q\nrun: {}",
        gate("go")
    ));
    let run =
        neap.submit("kind: Workflow\nname: w\nqueue: q\nsteps: {a: {run: exit 3}, b: {run: x, after: a}}");
    assert!(neap.get(&run)["waiting"].as_str().unwrap().contains("uses 1 of 1 CPU"));
    assert!(neap.ok(&format!("why {run}")).contains("b waiting: it comes after a"));
    neap.call(&format!("delete run {holder}")).expect(3).says("cancel it first");
    neap.call(&format!("wait {run} --timeout 50ms")).expect(3).says("has not ended after 50ms");
    neap.write("go", "");
    neap.call(&format!("wait {run}")).expect(1).says("  a: exit code 3");
    assert!(neap.ok(&format!("why {run}")).contains("a failed: exit code 3"));
    assert_eq!(neap.get(&run)["steps"][1]["state"], "skipped");
    assert_eq!(neap.ok(&format!("cancel {run}")), "r2 had already failed\n");
}

#[test]
fn ctrl_c_cancels_a_foreground_run_and_says_so() {
    let neap = Neap::new();
    let command = neap.spawn("run -- sh -c 'echo $$ > pid; exec sleep 1000'");
    let task = neap.pids("pid", 1)[0];
    signal(command.id(), Signal::INT);
    Outcome::from(command.wait_with_output().unwrap()).expect(1).says("cancelling r1").says("r1 cancelled");
    assert!(!is_alive(task));
    assert_eq!(neap.attempts("r1")[0]["cause"], "cancelled");
}

#[test]
fn ctrl_c_is_heard_while_nobody_reads_the_output() {
    let neap = Neap::new();
    let mut command = neap.spawn("run -- sh -c 'seq 1000000; echo $$ > pid; exec sleep 1000'");
    let task = neap.pids("pid", 1)[0];
    signal(command.id(), Signal::INT);
    until(|| !is_alive(task));
    drop(command.stdout.take());
    assert_eq!(command.wait().unwrap().code(), Some(1));
}

#[test]
fn a_run_whose_output_is_closed_is_cancelled() {
    let neap = Neap::new();
    let mut command = neap.spawn("run -- sh -c 'while :; do echo y; sleep 0.01; done'");
    command.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    Outcome::from(command.wait_with_output().unwrap())
        .expect(1)
        .says("its output was closed, so it is cancelled");
    neap.call("wait r1").expect(1);
}

#[test]
fn the_home_is_private_keeps_its_port_and_may_be_deep() {
    let mut neap = Neap::untouched();
    neap.home = neap.path(&"a long, 深い name/".repeat(12));
    let url = neap.json("info")["url"].clone();
    assert!(url.as_str().unwrap().starts_with("http://127.0.0.1:"));
    let mode = |name| std::fs::metadata(neap.home.join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["", "token", "neap.db"].map(mode), [0o700, 0o600, 0o600]);
    neap.call("server").expect(3).says("already running");
    neap.ok("server stop");
    until(|| neap.keeper_pids().is_empty());
    assert_eq!(neap.ok("server stop"), "the server is not running\n");
    neap.call("server --listen 0.0.0.0:0").expect(3).says("--allow-plaintext");
    assert_eq!((neap.ok("run -- echo deep"), &neap.json("info")["url"]), ("deep\n".into(), &url));
}

#[test]
fn a_remote_server_is_used_by_url_and_token() {
    let (server, client) = (Neap::new(), Neap::untouched());
    let (url, token) = (server.json("info")["url"].as_str().unwrap().to_string(), server.ok("token"));
    let call = |arguments, token: &str| {
        Outcome::of(client.command(arguments).env("NEAP_URL", &url).env("NEAP_TOKEN", token).env("MINE", "x"))
    };
    assert_eq!(call("run -- sh -c 'echo ${MINE:-not sent}'", &token).expect(0).stdout, "not sent\n");
    call("get runs", "wrong").expect(3).says("the token is not valid");
    server.ok("server stop");
    call("get runs", &token).expect(3).says("cannot reach the server");
    assert!(!client.home.exists());
}

#[test]
fn a_bad_settings_file_is_explained() {
    Neap::with_settings("cpus: 2").call("info").expect(3).says("config.yaml:1:1").says("did you mean `cpu`?");
}

#[test]
fn every_command_has_examples_and_bash_completes_them() {
    let neap = Neap::untouched();
    let help = neap.ok("--help");
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> = commands
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect();
    assert!(commands.len() >= 13, "{commands:?}");
    commands.iter().for_each(|command| {
        assert!(neap.ok(&format!("{command} --help")).contains("Examples:"), "{command}")
    });
    neap.write("neap.bash", &neap.ok("completions bash"));
    let complete = "source neap.bash; COMP_WORDS=(neap run --ret); COMP_CWORD=2; _neap neap --ret run; echo ${COMPREPLY[@]}";
    assert_eq!(Outcome::of(neap.program("bash").args(["-c", complete])).stdout, "--retries\n");
}

#[test]
fn a_folder_is_uploaded_without_the_home_that_lies_in_it() {
    let neap = Neap::new();
    neap.write("all.yaml", "{kind: Job, name: all, run: ls, files: .}");
    neap.ok("run -- true");
    assert!(neap.path("home/token").exists());
    assert_eq!(neap.ok("run all.yaml"), "all.yaml\n");
}
