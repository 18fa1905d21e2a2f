//! Tenants on one machine, under real Unix accounts.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::api::Api;
use crate::harness::{Neap, Outcome, gate, is_alive, until};
use crate::spark::spark_home;
use crate::tenant::as_root;

fn script(text: &str) -> String {
    format!("kind: Job\nname: a\nrun: |\n  {}\n", text.replace('\n', "\n  "))
}

#[test]
fn two_tenants_cannot_read_each_others_files_logs_or_secrets_or_the_home() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        Outcome::of(
            neap.command("info")
                .env("HTTPS_PROXY", "http://me:private@127.0.0.1:1")
                .env("PIP_KEY", "private"),
        )
        .expect(0);
        let (retail, ads) = (neap.tenant("retail", "nobody", ""), neap.tenant("ads", "daemon", ""));
        retail.call_with_input("secret set db", "retail's password").expect(0);
        let work = format!("echo sales > file; echo said; echo $$ > $HERE/pid; {}", gate("never"));
        let run = retail.submit(&(script(&work) + "env: {DB: {secret: db}}"));
        let pid = retail.pids("pid", 1)[0];
        until(|| retail.ok(&format!("logs {run}")) == "said\n");

        let theirs = [neap.path("tenants/tasks/r1-1/work/file"), format!("/proc/{pid}/environ").into()];
        let keepers = format!("/proc/{}/environ", neap.keeper_pids()[0]).into();
        let servers = ["token", "secrets.key", "neap.db", "logs/r1/1.0"].map(|file| neap.home.join(file));
        let files: Vec<_> = theirs.into_iter().chain(servers).chain([keepers]).collect();
        assert!(files.iter().all(|file| !fs::read(file).unwrap().is_empty()));
        let reads = files
            .iter()
            .map(|file| format!("cat {} >/dev/null 2>&1 && echo read || echo denied", file.display()));
        let reads = script(&reads.collect::<Vec<_>>().join("\n"));
        assert_eq!(ads.run(&reads).expect(0).stdout, "denied\n".repeat(7));
        assert_eq!(retail.run(&reads).expect(0).stdout, "read\n".repeat(2) + &"denied\n".repeat(5));
        ads.call(&format!("logs {run}")).expect(3).says("there is no run");
        ads.run(&(script("true") + "env: {DB: {secret: db}}")).expect(2).says("`ads` has no secret `db`");
        ads.run(&script(&format!("kill -0 {pid}"))).expect(1);

        let real = |arguments: &str| Outcome::of(Command::new("sh").args(["-c", arguments])).expect(0).stdout;
        assert_eq!(ads.run(&script("id; echo $HOME")).expect(0).stdout, real("id daemon; echo ~daemon"));
        let environment = ads.ok("run -- env");
        assert!(!environment.contains("private") && !environment.contains("NEAP_HOME"), "{environment}");
        assert_eq!(ads.run(&script("ls /proc/self/fd")).expect(0).stdout, "0\n1\n2\n3\n");
        assert!(
            ads.call("run -- no-such-program")
                .expect(1)
                .says("exit code 127")
                .stderr
                .contains("no-such-program")
        );

        neap.ok("server stop");
        neap.ok("info");
        retail.ok(&format!("cancel {run}"));
        assert!(!is_alive(pid));
        retail.ok(&format!("delete run {run}"));
        assert_eq!(fs::read_dir(neap.path("tenants/tasks")).unwrap().count(), 0);
    });
}

#[test]
fn files_pass_between_steps_and_no_link_leads_the_server_to_its_own() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let retail = neap.tenant("retail", "nobody", "");
        let token = neap.ok("token").trim().to_string();
        let home = neap.home.display();
        retail.write("lib/in.txt", "uploaded\n");
        let passed = retail.run(&format!(
            "kind: Workflow\nname: w\nsteps:
  a:
    run: mkdir out; cat lib/in.txt > out/f; echo more >> lib/in.txt; ln -s {home}/token out/link; cd $NEAP_LOG_DIR; ln -s {home}/token link; ln -s {home} folder; echo kept > real
    files: lib
    outputs: out
  b: {{after: a, run: 'echo more >> out/f; cat out/f; test -L out/link && ! cat out/link'}}"
        ));
        passed.expect(0);
        let logs = retail.ok("logs r1");
        assert!(
            ["kept", "uploaded", "more"].iter().all(|text| logs.contains(text)) && !logs.contains(&token),
            "{logs}"
        );

        // The second step turns the first one's output, which has been checked by then, into a way to the home.
        let swapped = retail.run(&format!(
            "kind: Workflow\nname: w\nsteps:
  a: {{run: mkdir out; echo mine > out/token; pwd > $HERE/first, outputs: out/token}}
  b: {{after: a, run: cd $(cat $HERE/first); rm -r out; ln -s {home} out}}
  c: {{after: b, run: cat out/token}}"
        ));
        assert!(!swapped.expect(1).says("cannot lay the output `out/token`").stdout.contains(&token));
        retail
            .run(&script(&format!("cd ..; rmdir work logs; ln -s {home} work; ln -s {home} logs")))
            .expect(0);
        assert_eq!(retail.ok("logs r3"), "");
        retail.ok("delete run r1 r2 r3");
        assert_eq!(neap.read("home/token"), token);
    });
}

#[test]
fn what_a_tenant_applied_never_has_the_owners_rights() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let retail = neap.tenant("retail", "nobody", "");
        let manifest = script("id -un; echo ${PIP_KEY:-none}");
        retail.apply(&manifest).expect(0);
        let owner_runs =
            || Outcome::of(neap.command("run retail/a").env("PIP_KEY", "private")).expect(0).stdout;
        assert_eq!(owner_runs(), "nobody\nnone\n");
        neap.call("run retail/a --queue default").expect(3).says("another tenant");
        neap.apply(&(manifest + "queue: retail\ncpu: 0.5")).expect(0);
        assert_eq!((owner_runs(), retail.ok("run a")), ("root\nprivate\n".into(), "nobody\nnone\n".into()));

        let uid = Outcome::of(Command::new("id").args(["-u", "nobody"])).stdout;
        neap.apply(&format!("{{kind: Queue, name: ads, run_as: '{}:5'}}", uid.trim())).expect(0);
        retail.call("run a").expect(3).says("another tenant also runs as `nobody`");
    });
}

#[test]
fn a_tenants_spark_runs_as_its_account_and_cannot_steer_an_installation() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        neap.share_spark(&spark_home("4.1"));
        let retail = neap.tenant("retail", "nobody", "");
        retail.write("app.py", "import getpass, pyspark\nprint(getpass.getuser(), pyspark.SparkContext().parallelize(range(10), 2).sum())");
        let spark = |fields: &str, env: &str| {
            retail.run(&format!("{{kind: Job, name: s, spark: {{main: app.py, {fields}}}, env: {{{env}}}}}"))
        };
        assert_eq!(spark("log_level: error", "").expect(0).stdout, "nobody 45\n");

        retail.write("python3", "#!/bin/sh\ntouch $HERE/ran");
        Outcome::of(Command::new("chmod").arg("+x").arg(retail.path("python3"))).expect(0);
        spark("version: '1.0'", "PYSPARK_PYTHON: $HERE/python3, PATH: '$HERE:/usr/bin:/bin'")
            .expect(1)
            .says("cannot install Spark 1.0");
        assert!(!retail.path("ran").exists());
        spark("", "SPARK_HOME: $HERE").expect(1).says("takes `SPARK_HOME` from its runtime");
    });
}

#[test]
fn one_tenants_excess_is_refused_or_cut_while_another_goes_on() {
    as_root(|| {
        let neap = Neap::for_tenants("log_file_size: 1Mi\nlog_files: 2");
        let (loud, calm) =
            (neap.tenant("loud", "nobody", "max: {cpu: 2}"), neap.tenant("calm", "daemon", ""));
        let flood = loud.submit(&script("head -c 300000 /dev/zero | tr '\\0' x; echo; exec yes flood"));
        let api = Api::of(&loud);
        let workflow = |steps: String| {
            format!(r#"{{"manifest": {{"kind": "Workflow", "name": "w", "steps": {{{steps}}}}}}}"#)
        };
        let steps = |count: usize| {
            let step = |step| format!(r#""s{step}": {{"run": "x", "after": "s{}"}}"#, (step + 1) % count);
            (0..count).map(step).collect::<Vec<_>>().join(",")
        };
        for (body, cause) in [
            (workflow(steps(100_001)), "a workflow may have 100000"),
            (workflow(steps(20_000)), "cycle"),
            (workflow(format!(r#""a": {}"#, "[".repeat(1_000_000))), "recursion limit"),
            (workflow(format!(r#""a": [{}0]"#, "0,".repeat(3_000_000))), "may have 2000000 values"),
            (
                json!({"name": "a", "queues": vec![json!({"kind": "Queue", "name": "loud/a"}); 1001]})
                    .to_string(),
                "at once",
            ),
            (" ".repeat(65 << 20), "length limit"),
        ] {
            loud.write("body", &body);
            let mut post = api.curl("/api/v1/runs");
            post.arg("--data-binary").arg(format!("@{}", loud.path("body").display()));
            let answer = std::thread::scope(|threads| {
                let answer = threads.spawn(|| Outcome::of(&mut post).stdout);
                assert_eq!(calm.ok("run -- echo calm"), "calm\n");
                answer.join().unwrap()
            });
            assert!(answer.contains(cause) && answer.len() < 100_000, "{cause}: {answer:.300}");
        }
        let is_past_the_third =
            |file: fs::DirEntry| !["1.0", "1.1", "1.2"].iter().any(|name| file.file_name() == *name);
        until(|| {
            fs::read_dir(neap.path("home/logs/r1")).is_ok_and(|files| files.flatten().any(is_past_the_third))
        });
        loud.ok(&format!("cancel {flood}"));
        let log = loud.ok(&format!("logs {flood}"));
        assert!(log.contains("[neap: line cut") && log.len() < 3 << 20);

        let greedy = loud.submit(&script("head -c 600m /dev/zero | tail | sleep 600"));
        loud.call(&format!("wait {greedy}")).expect(1);
        assert_eq!(loud.attempts(&greedy)[0]["cause"], json!("oom"));
    });
}
