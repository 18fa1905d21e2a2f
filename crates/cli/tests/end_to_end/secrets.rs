//! Secrets reach their tasks, and nothing else.

use std::fs;

use serde_json::{Value, json};

use crate::api::Api;
use crate::harness::{Neap, gate, until};

#[test]
fn a_secret_is_in_no_argument_list_reply_event_file_or_log() {
    const VALUE: &str = "correct-horse-battery";
    let neap = Neap::new();
    let api = Api::of(&neap);
    neap.call_with_input("secret set db", &format!("{VALUE}\n")).expect(0);
    let manifest = format!(
        r#"kind: Workflow
name: w
env: {{DB: {{secret: db}}}}
steps:
  a:
    run: |
      printf %s "$DB" > $HERE/got; echo "whole $DB"; echo "$DB" >&2; echo "file $DB" > $NEAP_LOG_DIR/f
      printf 'split %s' "${{DB%-*}}"; {}
      printf -- '-%s, then corr' "${{DB##*-}}""#,
        gate("go")
    );
    neap.apply(&manifest).expect(0);
    let run_it = || {
        neap.ok("run --detach w");
        until(|| neap.ok("logs r1").contains("split"));
        let arguments =
            fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| fs::read(entry.path().join("cmdline")));
        assert!(!arguments.into_iter().any(|line| String::from_utf8_lossy(&line).contains(VALUE)));
        neap.call_with_input("secret set db", "changed meanwhile").expect(0);
        neap.write("go", "");
    };
    let events = api.events(None, run_it, |event| event["run"]["state"] == "succeeded");
    assert_eq!(neap.read("got"), VALUE);
    let log = neap.ok("logs r1");
    assert!(["whole ***\n", "***, then corr", "file ***\n"].iter().all(|text| log.contains(text)), "{log}");

    let paths = ["runs", "runs/r1/watch?output=true", "runs/r1/why", "workflows/w", "secrets", "audit"];
    let replies = paths.map(|path| api.get(&format!("/api/v1/{path}"))).map(|reply| {
        assert_eq!(reply.status, 200);
        reply.text
    });
    let told = replies.concat() + &Value::from_iter(events.into_iter().map(|(_, event)| event)).to_string();
    assert!(!told.contains("horse"), "{told}");
    let tasks_own_file = neap.path("home/tasks/r1-1/logs/f").display().to_string();
    assert_eq!(
        [neap.stored_copies("horse"), neap.stored_copies("changed meanwhile")].concat(),
        [tasks_own_file]
    );
}

#[test]
fn secrets_belong_to_the_nearest_tenant_and_a_missing_one_is_refused() {
    let neap = Neap::new();
    neap.apply("{kind: Queue, name: a/b}\n---\n{kind: Queue, name: a/own, tenant: true}").expect(0);
    neap.write("value", "two\nlines\n");
    neap.ok("secret set a/db --file value");
    neap.call("secret set a/b/db --file value").expect(2).says("name it `a/db`");
    neap.call_with_input("secret set a/db", "").expect(2).says("not empty");
    neap.call_with_input("secret set a/db", &"x".repeat(70_000)).expect(2).says("may be 64 KiB");
    let job = |queue| {
        format!("kind: Job\nname: j\nqueue: {queue}\nenv: {{DB: {{secret: db}}}}\nrun: echo ${{#DB}}\n")
    };
    neap.ok("server stop");
    assert_eq!(neap.run(&job("a/b")).expect(0).stdout, "10\n");
    neap.run(&job("a/own")).expect(2).says("`a/own` has no secret `db`").says("manifest.yaml:4");

    neap.ok("secret set a/own/db --file value");
    neap.ok("delete queue a/own");
    neap.ok("server stop");
    fs::remove_file(neap.path("home/secrets.key")).unwrap();
    neap.run(&job("a/b")).expect(1).says("no longer in the server's `secrets.key`");
    neap.ok("secret delete a/db");
    assert_eq!(neap.json("secret list"), json!([]));
}
