//! Tasks in containers, on a real Podman and a real Docker.

mod engine;

use rustix::process::Signal;
use serde_json::{Value, json};

pub use self::engine::{Engine, IMAGE, Kind, as_real_root};
use self::engine::{LOGIN, REGISTRY};
use crate::harness::{Neap, Outcome, is_alive, kill, signal, until};
use crate::packages::make_archives;
use crate::values::stored_values;

/// Each case as two slow tests, one for each engine.
macro_rules! on_both_engines {
    ($($case:ident),*) => {$(
        mod $case {
            #[test]
            #[ignore = "slow: `make test-cluster` runs it"]
            fn podman() {
                super::as_real_root(|| super::$case(super::Kind::Podman));
            }

            #[test]
            #[ignore = "slow: `make test-cluster` runs it"]
            fn docker() {
                super::as_real_root(|| super::$case(super::Kind::Docker));
            }
        }
    )*};
}

on_both_engines!(
    fields_are_honoured,
    crashes_leave_nothing,
    the_engine_restarts,
    private_images_are_pulled,
    tenants_are_confined,
    a_service_is_checked_and_entered
);

fn job(mut fields: Value) -> String {
    (fields["kind"], fields["name"]) = ("Job".into(), "a".into());
    fields.as_object_mut().unwrap().entry("image").or_insert(IMAGE.into());
    fields.to_string()
}

fn last_attempt(neap: &Neap) -> Value {
    neap.attempts("a").pop().unwrap()
}

#[track_caller]
fn wait_for(neap: &Neap, run: &str, text: &str) -> String {
    let log = || Some(neap.call(&format!("logs {run}"))).map(|log| log.stdout + &log.stderr).unwrap();
    until(|| log().contains(text) || neap.get(run)["ended_at"].is_string());
    assert!(log().contains(text), "{}\n{}", log(), neap.get(run));
    log()
}

#[track_caller]
fn assert_nothing_is_left(engine: &Engine, neap: &Neap) {
    until(|| neap.home.join("containers").read_dir().unwrap().count() == 0);
    assert_eq!(engine.containers(), Vec::<Value>::new());
}

fn a_workflow_runs(kind: Kind) {
    let engine = Engine::start(kind);
    let neap = Neap::with_settings(&engine.settings(""));
    let echoed = neap.call(&format!(
        "run --image {IMAGE} -- sh -c 'echo $0 $FROM_IMAGE $NEAP_HOME; pwd >&2; exit 7' '$A b'"
    ));
    assert_eq!(echoed.expect(1).says("/bin\n").says("exit code 7").stdout, "$A b yes\n");

    make_archives(&neap);
    neap.call_with_input("secret set db", "hunter2").expect(0);
    let make = "bin/tool > made; echo 7 > rows; echo more >> word; echo $DB $(id -u) $PWD; echo $DB > $NEAP_LOG_DIR/own.log";
    let steps = json!({
        "make": {"image": IMAGE, "run": make, "files": "tool.zip", "outputs": "made", "values": "rows",
                 "env": {"DB": {"secret": "db"}}, "pod": {"user": 1234}},
        "use": {"after": "make", "run": "cat made"},
        "own": {"image": IMAGE},
    });
    neap.run(&json!({"kind": "Workflow", "name": "w", "steps": steps}).to_string()).expect(0);
    assert_eq!(neap.ok("logs r2 make"), "*** 1234 /neap/work\n==> own.log <==\n***\n");
    assert_eq!([neap.ok("logs r2 use"), neap.ok("logs r2 own")], ["tool ran\n", "its own command\n"]);
    assert_eq!(stored_values(&neap.home, "r2"), json!({"rows": "7"}));
    assert_nothing_is_left(&engine, &neap);
}

#[test]
fn a_workflow_runs_in_podman() {
    as_real_root(|| a_workflow_runs(Kind::Podman));
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_workflow_runs_in_docker() {
    as_real_root(|| a_workflow_runs(Kind::Docker));
}

#[test]
fn what_cannot_be_honoured_is_refused_and_a_missing_engine_is_named() {
    let neap = Neap::with_settings("containers: {engine: $HERE/none.sock}");
    for (fields, reason) in [
        (json!({"sidecars": {"b": {"image": IMAGE}}}), "this is for Kubernetes"),
        (json!({"volumes": {"/a": {"config_map": "a"}}}), "this is for Kubernetes"),
        (json!({"gang": true}), "this is for Kubernetes"),
        (json!({"image": "dir:/etc"}), "not an image's name"),
        (json!({"image": null, "run": "true", "ports": 80}), "for a task in a container"),
        (json!({"volumes": {"/a": {"claim": "../.."}}}), "not a valid name"),
        (json!({"volumes": {"/a,source=/": {"size": "1Mi"}}}), "path cannot hold"),
        (json!({"ports": "8080:80", "count": 2}), "cannot share a port"),
        (json!({"pod": {"labels": {"traefik.enable": "true"}}}), "may not set"),
    ] {
        neap.run(&job(fields)).expect(2).says(reason);
    }
    neap.run(&job(json!({}))).expect(1).says("cannot reach the container engine at").says("none.sock");
    assert_eq!(last_attempt(&neap)["cause"], "start");
}

fn fields_are_honoured(kind: Kind) {
    let engine = Engine::start(kind);
    let neap =
        Neap::with_settings(&format!("gpu: 1\n{}", engine.settings("claims: {default/given: $HERE/given}")));
    let fails = |fields: Value, cause: &str, reason: &str| {
        neap.run(&job(fields)).expect(1).says(reason);
        assert_eq!(last_attempt(&neap)["cause"], cause);
    };
    let greedy = ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"];
    fails(json!({"run": greedy, "memory": "32Mi"}), "oom", "memory limit of 32Mi");
    fails(json!({"run": ["no-such-program"]}), "start", "no-such-program");
    fails(json!({"image": "absent:1", "pod": {"pull_policy": "Never"}}), "start", "`absent:1` is not here");
    fails(json!({"run": "true", "outputs": "gone"}), "outputs", "did not make its output");
    fails(json!({"run": "sleep 1000", "timeout": "1s", "grace": "1s"}), "timeout", "timeout");
    fails(json!({"gpu": 1}), "start", if kind == Kind::Docker { "nvidia" } else { "does not give GPUs" });
    let fill = "head -c 2000000 /dev/zero > /scratch/a; sleep 1000";
    fails(
        json!({"run": fill, "volumes": {"/scratch": {"size": "1Mi"}}}),
        "signal",
        "/scratch passed its size of 1Mi",
    );

    neap.write("given/word", "given\n");
    let volumes = json!({"/kept": {"claim": "kept"}, "/given": {"claim": "given", "read_only": true}});
    neap.run(&job(json!({"run": "cp /given/word /kept/ && ! touch /given/more", "volumes": volumes})))
        .expect(0);
    assert_eq!(
        neap.run(&job(json!({"run": "cat /kept/word", "volumes": volumes}))).expect(0).stdout,
        "given\n"
    );

    let flood = neap.run(&job(json!({"run": r"seq 1000000; printf 'no end\0'"}))).expect(0).stdout;
    let expected: String = (1..=1_000_000).map(|number| format!("{number}\n")).collect();
    assert!(flood.trim_end_matches('\n') == expected + "no end\0", "{} bytes", flood.len());

    let serve = "trap 'echo asked to stop; exit' TERM; echo served > /index.html; httpd -p 80 -h /; httpd -p 81 -h /; echo up; sleep 1000 & wait";
    let run = neap.submit(&job(
        json!({"run": serve, "ports": ["8080:80", 81], "cpu": 0.5, "pod": {"labels": {"team": "search"}}}),
    ));
    wait_for(&neap, &run, "up\n");
    let log = wait_for(&neap, &run, "port 81/tcp is at 127.0.0.1:");
    let floating = log.split_once("is at ").unwrap().1.split(']').next().unwrap();
    assert_eq!([engine.fetch("127.0.0.1:8080"), engine.fetch(floating)], ["served\n", "served\n"]);
    let container = &engine.containers()[0];
    assert_eq!(container["HostConfig"]["PortBindings"]["80/tcp"][0]["HostIp"], "127.0.0.1");
    assert_eq!(
        [&container["HostConfig"]["CpuShares"], &container["Config"]["Labels"]["team"]],
        [&json!(512), &json!("search")]
    );
    fails(json!({"ports": "8080:80"}), "start", "8080");
    neap.ok(&format!("cancel {run}"));
    assert!(neap.ok(&format!("logs {run}")).ends_with("asked to stop\n"));
    assert_nothing_is_left(&engine, &neap);
}

fn crashes_leave_nothing(kind: Kind) {
    let engine = Engine::start(kind);
    let neap = Neap::with_settings(&engine.settings("claims: {default/here: $HERE/here}"));
    neap.call_with_input("secret set db", "hunter2-of-containers").expect(0);
    let script = "echo $NEAP_ATTEMPT >> /here/starts; echo begun $NEAP_ATTEMPT; until [ -e /here/go ]; do sleep 0.05; done; echo $DB; exit 3";
    let start = || {
        _ = std::fs::remove_file(neap.path("here/go"));
        neap.write("here/starts", "");
        let fields = json!({"run": script, "volumes": {"/here": {"claim": "here"}}, "env": {"DB": {"secret": "db"}}, "grace": "1s"});
        let run = neap.submit(&job(fields));
        wait_for(&neap, &run, "begun 1");
        run
    };
    let supervisor = |run: &str| {
        let ending = format!("\0container\0{}/containers/{run}-", neap.home.display());
        command_lines().find(|(_, line)| line.contains(&ending)).unwrap().0
    };

    let run = start();
    assert!(command_lines().all(|(_, line)| !line.contains("hunter2-of-containers")));
    kill(neap.server_pid());
    assert_eq!(neap.get(&run)["state"], "running");
    let (server, process) = (neap.server_pid(), supervisor(&run));
    kill(server);
    neap.write("here/go", "");
    until(|| !is_alive(process));
    assert!(engine.containers().is_empty());
    neap.call(&format!("wait {run}")).expect(1);
    assert_eq!(
        (neap.ok(&format!("logs {run}")), neap.read("here/starts")),
        ("begun 1\n***\n".into(), "1\n".into())
    );
    assert_eq!(last_attempt(&neap)["exit_code"], 3);

    for victim in ["supervisor", "keeper", "server and keeper"] {
        let run = start();
        let pids = match victim {
            "supervisor" => vec![supervisor(&run)],
            "keeper" => neap.keeper_pids(),
            _ => [vec![neap.server_pid()], neap.keeper_pids()].concat(),
        };
        pids.into_iter().for_each(kill);
        wait_for(&neap, &run, "begun 2");
        assert_eq!((neap.attempts(&run)[0]["cause"].clone(), engine.containers().len()), (json!("lost"), 1));
        neap.ok(&format!("cancel {run}"));
        assert_eq!(neap.read("here/starts"), "1\n2\n");
        assert_nothing_is_left(&engine, &neap);
    }
}

/// Podman's containers outlast its service. Docker stops its own, and this one then exits with 0.
fn the_engine_restarts(kind: Kind) {
    let engine = Engine::start(kind);
    let neap = Neap::with_settings(&engine.settings("claims: {default/here: $HERE/here}"));
    neap.write("here/go", "");
    let script = "trap 'exit 0' TERM; echo begun; while [ -e /here/go ]; do sleep 0.05; done; echo finished";
    let run = neap.submit(&job(json!({"run": script, "volumes": {"/here": {"claim": "here"}}})));
    wait_for(&neap, &run, "begun");
    let socket = format!("unix://{}\0", engine.socket().display());
    let service = command_lines().find(|(_, line)| line.ends_with(&socket)).unwrap().0;
    if kind == Kind::Podman {
        kill(service);
        wait_for(&neap, &run, "output may be missing");
    } else {
        signal(service, Signal::TERM);
        until(|| neap.attempts(&run)[0]["cause"] == "lost");
    }
    std::fs::remove_file(neap.path("here/go")).unwrap();
    neap.ok(&format!("wait {run}"));
    assert!(neap.ok(&format!("logs {run}")).ends_with("finished\n"));
    assert_eq!(neap.attempts(&run).len(), if kind == Kind::Podman { 1 } else { 2 });
    assert_nothing_is_left(&engine, &neap);
}

fn command_lines() -> impl Iterator<Item = (u32, String)> {
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(|process| {
        let line = std::fs::read_to_string(process.path().join("cmdline")).ok()?;
        Some((process.file_name().to_str()?.parse().ok()?, line))
    })
}

fn docker_config(password: &str) -> String {
    json!({"auths": {REGISTRY: {"username": LOGIN.0, "password": password}}}).to_string()
}

fn private_images_are_pulled(kind: Kind) {
    let engine = Engine::with_registry(kind);
    let neap = Neap::with_settings("cpu: 4");
    let run = |fields: Value| {
        neap.write("manifest.yaml", &job(fields));
        let path = format!("{}:{}", neap.path("bin").display(), std::env::var("PATH").unwrap());
        let mut command = neap.command("run manifest.yaml");
        command.env("DOCKER_HOST", format!("unix://{}", engine.socket().display()));
        Outcome::of(command.env("DOCKER_CONFIG", neap.path("docker")).env("PATH", path))
    };
    let image = engine.publish("private:1");
    let refusal = format!("cannot pull the image `{image}`");
    run(json!({"image": image})).expect(1).says(&refusal);
    let with_secret = json!({"image": image, "pod": {"pull_secret": "login"}, "count": 3, "cpu": 0.1});
    for (secret, reason) in
        [(&*docker_config("wrong"), &*refusal), ("ann:sesame", "is not Docker's `config.json`")]
    {
        neap.call_with_input("secret set login", secret).expect(0);
        run(with_secret.clone()).expect(1).says(reason);
    }
    neap.call_with_input("secret set login", &docker_config(LOGIN.1)).expect(0);
    run(with_secret).expect(0).says(&format!("pulling {image}"));
    assert!(!run(json!({"image": image})).expect(0).stderr.contains("pulling"));

    let always = json!({"image": image, "pod": {"pull_policy": "Always"}});
    run(always.clone()).expect(1).says(&refusal);
    neap.write("docker/config.json", &docker_config(LOGIN.1));
    run(always.clone()).expect(0);
    neap.write("docker/config.json", r#"{"credsStore": "lab"}"#);
    let answer = json!({"Username": LOGIN.0, "Secret": LOGIN.1});
    neap.write(
        "bin/docker-credential-lab",
        &format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {REGISTRY}' ] && echo '{answer}'"),
    );
    Outcome::of(neap.program("chmod").args(["+x", "bin/docker-credential-lab"])).expect(0);
    run(always).expect(0);
    run(json!({"image": format!("{REGISTRY}/absent:1")}))
        .expect(1)
        .says("absent:1`: ")
        .says("manifest unknown");
    assert_nothing_is_left(&engine, &neap);
}

fn tenants_are_confined(kind: Kind) {
    let engine = Engine::with_registry(kind);
    let neap = Neap::for_tenants(&format!(
        "containers: {{engine: '{}', shared_images: '{IMAGE}'}}",
        engine.socket().display()
    ));
    let retail = neap.tenant("retail", "nobody", "");
    neap.apply("{kind: Queue, name: ads, access: {admins: ads}}").expect(0);
    let ads = neap.user("ads");
    ads.call("run -- true").expect(3).says("give every task an `image`");
    let id: u32 = ads.ok(&format!("run --image {IMAGE} -- id -u")).trim().parse().unwrap();
    assert!(id > 1 << 30);

    let look = "id -u; grep -E 'CapBnd|NoNewPrivs' /proc/self/status; echo $NEAP_QUEUE >> /data/word; cp /data/word out; cat out";
    let fields =
        json!({"run": look, "volumes": {"/data": {"claim": "data"}}, "outputs": "out", "values": "out"});
    let confined = "CapBnd:\t0000000000000000\nNoNewPrivs:\t1";
    assert_eq!(retail.run(&job(fields.clone())).expect(0).stdout, format!("65534\n{confined}\nretail\n"));
    assert_eq!(ads.run(&job(fields)).expect(0).stdout, format!("{id}\n{confined}\nads\n"));
    let swap = format!("mv {0}/tasks/r2-1/work {0}/tasks/r2-1/old", neap.path("tenants").display());
    retail.call(&format!("run -- {swap}")).expect(1).says("Permission denied");
    retail.run(&job(json!({"pod": {"user": 0}}))).expect(2).says("containers run as 65534:65534");
    for port in ["0.0.0.0:8080:80", "80:80"] {
        retail.run(&job(json!({"ports": port}))).expect(2).says("only the owner's own work may publish");
    }

    let image = engine.publish("private:1");
    engine.log_in();
    retail.call_with_input("secret set retail/login", &docker_config(LOGIN.1)).expect(0);
    retail.run(&job(json!({"image": image, "pod": {"pull_secret": "login"}}))).expect(0);
    retail.run(&job(json!({"image": image, "pod": {"pull_policy": "Never"}}))).expect(0);
    ads.run(&job(json!({"image": image}))).expect(1).says("cannot pull the image");
    ads.run(&job(json!({"image": image, "pod": {"pull_policy": "Never"}}))).expect(1).says("has not pulled");
    engine.import("localhost/owners:1");
    ads.run(&job(json!({"image": "localhost/owners:1"}))).expect(1).says("this machine's own");
    assert_nothing_is_left(&engine, &neap);
}

/// Its ports are in the engine's network, where the server is not, so a command checks it.
fn a_service_is_checked_and_entered(kind: Kind) {
    let engine = Engine::start(kind);
    let neap = Neap::with_settings(&engine.settings(""));
    let service = json!({
        "kind": "Service", "name": "a", "image": IMAGE, "stateful": true, "ports": {"http": 80}, "grace": "1s", "config": {"page": "{{ start }}"},
        "run": "cat page >> $NEAP_DATA/index.html; exec httpd -f -p $PORT -h $NEAP_DATA", "ready": {"run": "wget -qO- 127.0.0.1"},
    });
    neap.deploy(&service.to_string()).expect(0);
    neap.ok("restart a --wait");
    assert_eq!(engine.fetch(neap.service("a")["endpoints"][0].as_str().unwrap()), "firstrecovery");
    let answer = neap.call_with_input("exec a -- sh -c 'cat; echo $FROM_IMAGE >&2; exit 9'", "some input");
    assert_eq!(answer.expect(9).says("yes").stdout, "some input");
    neap.ok("delete service a --data");
    until(|| neap.json("get services") == json!([]));
    assert_nothing_is_left(&engine, &neap);
}
