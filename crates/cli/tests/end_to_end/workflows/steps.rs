//! Fan-out, waits, approvals, twins and repairs, with real processes.

use std::sync::atomic::Ordering;

use serde_json::json;

use super::receivers::Web;
use crate::harness::{Neap, gate, kill, until};
use crate::spark::servers::S3;
use crate::tenant::as_root;

#[test]
fn items_values_and_parameters_stay_text_wherever_they_go() {
    let neap = Neap::new();
    let hostile = [
        "$(touch pwned); `id`",
        "'; DROP TABLE runs; --",
        "{{ run_id }}",
        "=cmd|' /C calc'!A0",
        "\x1b]0;x\x07<script>",
    ];
    neap.write("list", &json!(hostile).to_string());
    neap.apply("{kind: Job, name: say, params: {word: }, run: [printf, '%s', '{{ word }}']}").expect(0);
    let steps = json!({
        "list": {"run": "true", "files": "list", "values": "list"},
        "each": {"after": "list", "each": "{{ steps.list.list }}", "run": "printf %s \"$NEAP_ITEM\" > got", "values": "got"},
        "child": {"after": "each", "if": "steps.each.got != ''", "workflow": {"name": "say", "params": {"word": "{{ steps.each.got }}"}}},
        "ask": {"after": "child", "each": hostile[4..], "approve": "{{ item }}", "timeout": "200ms", "allow_failure": true},
    });
    let outcome = neap.run(&json!({"kind": "Workflow", "name": "w", "steps": steps}).to_string()).expect(0);
    assert!(!outcome.stderr.contains('\x1b'), "{outcome:?}");
    assert_eq!(neap.ok("logs r2"), json!(hostile).to_string());
    assert_eq!(
        (&neap.get("r1")["steps"][1]["items"], &neap.get("r2")["parent"]),
        (&json!(hostile), &json!("r1"))
    );
    assert!(
        !walkdir::WalkDir::new(neap.path("")).into_iter().flatten().any(|entry| entry.file_name() == "pwned")
    );
}

#[test]
fn waits_for_a_file_a_url_and_a_command_keep_only_their_last_check() {
    let (neap, web) = (Neap::with_settings("cpu: 1"), Web::start(404));
    let run = neap.submit(&format!(
        "{{kind: Workflow, name: w, steps: {{file: {{wait: {{file: '$HERE/in [1]/*.csv', every: 100ms}}}},
          url: {{wait: {{url: '{}/{{{{ run_id }}}}', every: 100ms}}}}, command: {{wait: {{run: 'echo >> $HERE/checks; test -e $HERE/go', every: 100ms}}}}}}}}",
        web.url
    ));
    neap.write("in [1]/.part.csv", "");
    until(|| neap.read("checks").len() > 3 && web.requests().len() > 3);
    assert_eq!(neap.ok("run --cpu 1 -- echo the whole machine"), "the whole machine\n");
    kill(neap.server_pid());
    neap.until_why(&run, "in [1]/*.csv, until");
    web.status.store(200, Ordering::SeqCst);
    ["in [1]/a.csv", "go"].iter().for_each(|file| neap.write(file, ""));
    neap.ok(&format!("wait {run}"));
    web.wait_for("GET /r1 ", 200);
    assert!(
        neap.get(&run)["steps"].as_array().unwrap().iter().all(|step| step["attempts"]
            .as_array()
            .unwrap()
            .len()
            == 1)
    );
    neap.run("{kind: Job, name: a, wait: {file: $HERE/never, every: 100ms}, timeout: 300ms}")
        .expect(1)
        .says("it waited 300ms for");
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_wait_for_an_object_in_s3_uses_the_tasks_own_keys() {
    let (neap, s3) = (Neap::new(), S3::start_at(&S3::install(), "127.0.0.1"));
    neap.call_with_input("secret set s3", S3::SECRET).expect(0);
    let env = json!({"AWS_ENDPOINT_URL": s3.endpoint, "AWS_ACCESS_KEY_ID": S3::KEY, "AWS_SECRET_ACCESS_KEY": {"secret": "s3"}});
    let [object, folder] = ["day=1/_SUCCESS", "day=1/"]
        .map(|key| json!({"wait": {"s3": format!("s3://lake/{key}"), "every": "100ms"}}));
    s3.put("lake/day=10/_SUCCESS");
    let run = neap.submit(
        &json!({"kind": "Workflow", "name": "w", "env": env, "steps": {"object": object, "folder": folder}})
            .to_string(),
    );
    until(|| {
        neap.get(&run)["steps"]
            .as_array()
            .unwrap()
            .iter()
            .all(|step| step["attempts"][0]["cause"] == "not_yet")
    });
    assert_eq!(neap.call(&format!("logs {run}")).stdout, "");
    s3.put("lake/day=1/_SUCCESS");
    neap.ok(&format!("wait {run}"));
}

#[test]
fn a_retry_has_the_files_and_outputs_that_its_run_began_with() {
    let neap = Neap::new();
    let workflow = "{kind: Workflow, name: w, steps: {make: {run: 'echo made >> $HERE/makes; echo data > out', outputs: out},
        use: {after: make, run: 'test -e $HERE/mended && cat out word', files: word}, last: {after: use, run: 'false'}}}";
    neap.write("word", "old\n");
    neap.apply(workflow).expect(0);
    neap.call("run w").expect(1);
    neap.write("word", "new\n");
    assert!(neap.apply(workflow).expect(0).stdout.contains("the file word differs"));
    neap.write("mended", "");
    neap.ok("server stop");
    neap.call("retry r1").expect(1).says("last: exit code 1");
    assert_eq!((&*neap.ok("logs r1 use"), &*neap.read("makes")), ("data\nold\n", "made\n"));
    neap.call("mark r1 last done").expect(0).says("r1 succeeded");
    assert_eq!(neap.get("r1")["steps"][2]["note"], "owner marked it done");
    neap.call("retry r1 --from mak").expect(3).says("did you mean `make`");
    neap.call("retry r1 --from make").expect(1);
    assert_eq!(neap.read("makes"), "made\nmade\n");
}

#[test]
fn a_task_that_runs_out_of_memory_goes_again_with_more() {
    let neap = Neap::new();
    neap.run("{kind: Job, name: a, memory: 40Mi, retry_memory: 1Gi, run: [python3, -c, 'import time; x = b\"x\" * (100 << 20); time.sleep(1)']}").expect(0);
    let attempts: Vec<_> =
        neap.attempts("r1").iter().map(|one| json!([one["cause"], one["memory"]])).collect();
    assert_eq!(json!(attempts), json!([["oom", null], ["oom", "80Mi"], [null, "160Mi"]]));
}

#[test]
fn only_the_outputs_of_the_twin_that_won_count() {
    let neap = Neap::new();
    let script =
        format!("if mkdir $HERE/first; then echo slow > out; {}; else echo quick > out; fi", gate("never"));
    let steps = format!(
        "a: {{run: '{script}', outputs: out, speculate: {{after: 100ms}}}}, b: {{after: a, run: cat out}}"
    );
    assert!(
        neap.run(&format!("{{kind: Workflow, name: w, steps: {{{steps}}}}}"))
            .expect(0)
            .stdout
            .ends_with("quick\n")
    );
    assert_eq!(neap.attempts("r1")[0]["cause"], "twin");
}

#[test]
fn only_those_who_are_named_approve_and_nobody_gets_round_them() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        neap.apply("{kind: Queue, name: retail, run_as: nobody, access: {submitters: [ann, bob]}}").expect(0);
        let (ann, bob) = (neap.user("ann"), neap.user("bob"));
        let run = ann.submit("{kind: Workflow, name: w, steps: {ok: {approve: {by: bob}}, mid: {after: ok, run: 'true'}, publish: {after: mid, run: echo out}}}");
        ann.call(&format!("approve {run}")).expect(3).says("not among those who decide this: bob");
        ann.call(&format!("mark {run} ok done")).expect(3).says("not among those");
        ann.ok(&format!("mark {run} mid done --detach"));
        bob.ok(&format!("reject {run} -m 'north is missing'"));
        ann.call(&format!("wait {run}")).expect(1).says("bob rejected it: north is missing");
        ann.call(&format!("retry {run} --from publish")).expect(3).says("did not succeed");
        assert_eq!(ann.ok(&format!("logs {run}")), "");
        ann.ok(&format!("retry {run} --detach"));
        bob.ok(&format!("approve {run} ok"));
        ann.ok(&format!("wait {run}"));
        let run = ann.submit("{kind: Workflow, name: w, steps: {test: {run: sleep 1000}, ok: {after: test, approve: {by: bob}}}}");
        ann.call(&format!("mark {run} test skipped")).expect(3).says("not among those");
        ann.run("{kind: Job, name: a, wait: {file: /etc/hostname}}").expect(0);
        ann.run(&format!(
            "{{kind: Job, name: a, wait: {{file: '{}/token'}}, timeout: 1ms}}",
            neap.home.display()
        ))
        .expect(1);
    });
}
