//! Every kind of receiver, and delivery across a crash.

use std::process::Command;
use std::sync::atomic::Ordering;

use serde_json::json;

use super::receivers::{Mail, Web};
use crate::harness::{Neap, Outcome, gate, kill, until};
use crate::tenant::as_root;

/// As the receiver's own makers describe it, by another implementation.
fn signature(key: &str, text: &str, encoding: &str) -> String {
    let script = format!(
        "import base64, hmac, sys; print(base64.{encoding}(hmac.digest(*map(str.encode, sys.argv[1:]), 'sha256')).decode(), end='')"
    );
    Outcome::of(Command::new("python3").args(["-c", &script, key, text])).expect(0).stdout
}

#[test]
fn a_failure_reaches_each_kind_of_receiver_with_its_cause_and_the_end_of_its_log() {
    let (neap, web) = (Neap::new(), Web::start(200));
    let mail = Mail::start(&neap.path("mail"));
    neap.write(
        "home/config.yaml",
        &format!("mail: {{url: 'smtp://127.0.0.1:{}', from: neap@example.test}}", mail.port),
    );
    neap.call_with_input("secret set key", "sesame").expect(0);
    neap.call_with_input("secret set hook", &format!("{}/slack", web.url)).expect(0);
    let url = |path| format!("{}/{path}", web.url);
    let notify = json!([
        {"webhook": url("plain"), "sign": "key"}, {"slack": {"secret": "hook"}}, {"dingtalk": url("ding?access_token=1"), "sign": "key"},
        {"feishu": url("feishu"), "sign": "key"}, {"email": ["ops@example.test", "ann@example.test"]},
    ]);
    let script =
        r#"seq 100000; printf '\033[31m<!channel> <at user_id="all"> \033]0;x\007%s\n' $KEY; exit 3"#;
    let job = json!({"kind": "Job", "name": "夜 <b>", "notify": notify, "env": {"KEY": {"secret": "key"}}, "run": script});
    neap.run(&job.to_string()).expect(1);

    let plain = web.wait_for("POST /plain", 200);
    let (body, signed) = (plain.json(), signature("sesame", &plain.body, "b16encode").to_lowercase());
    assert!(plain.head.contains(&format!("x-neap-signature: sha256={signed}")));
    assert_eq!(
        [&body["event"], &body["cause"], &body["run"]["state"]],
        ["failure", "夜 <b>, attempt 1: exit code 3", "failed"]
    );
    let tail = body["log_tail"].as_str().unwrap();
    assert!(
        tail.contains("\n100000\n<!channel>")
            && tail.ends_with("***")
            && !tail.contains(['\x1b', '\x07'])
            && tail.len() < 200,
        "{tail:?}"
    );

    assert!(web.wait_for("POST /slack", 200).json()["text"].as_str().unwrap().contains("&lt;!channel&gt;"));
    let ding = web.wait_for("POST /ding?access_token=1&", 200);
    let query: Vec<_> = reqwest::Url::parse(&url(ding.head.split(' ').nth(1).unwrap()))
        .unwrap()
        .query_pairs()
        .into_owned()
        .collect();
    assert_eq!(query[2].1, signature("sesame", &format!("{}\nsesame", query[1].1), "b64encode"));
    assert!(ding.json()["text"]["content"].as_str().unwrap().contains("exit code 3"));
    let feishu = web.wait_for("POST /feishu", 200).json();
    assert_eq!(
        feishu["sign"],
        signature(&format!("{}\nsesame", feishu["timestamp"].as_str().unwrap()), "", "b64encode")
    );
    assert!(!feishu["content"]["text"].as_str().unwrap().contains("<at"));
    let letter = mail.first();
    assert!(
        letter.starts_with("ops@example.test, ann@example.test\ndefault/夜 <b> failed (r1)\n")
            && letter.contains("100000"),
        "{letter}"
    );
}

#[test]
fn what_a_receiver_could_not_take_is_delivered_after_a_crash_and_then_forgotten() {
    let (neap, web) = (Neap::new(), Web::start(503));
    let notify = format!("{{webhook: '{}', on: [retry, late, waiting, approval, success]}}", web.url);
    let steps = format!(
        "a: {{run: 'test $NEAP_ATTEMPT = 2 && {}', retries: 1, backoff: 0s}}, b: {{approve: Go?, after: a}}",
        gate("go")
    );
    let run = neap.submit(&format!(
        "{{kind: Workflow, name: w, deadline: 1s, long_wait: 1s, notify: {notify}, steps: {{{steps}}}}}"
    ));
    let refused = web.wait_for("\"retry\"", 503).json();
    kill(neap.server_pid());
    web.status.store(200, Ordering::SeqCst);
    neap.write("go", "");
    neap.until_why(&run, "waits for approval");
    assert_eq!(web.wait_for("\"retry\"", 200).json(), refused);
    for text in
        ["has missed its deadline", "has been waiting for long", "`neap approve r1 b` lets it go on. Go?"]
    {
        web.wait_for(text, 200);
    }
    neap.ok(&format!("approve {run}"));
    web.wait_for("\"success\"", 200);
    let database = rusqlite::Connection::open(neap.home.join("neap.db")).unwrap();
    until(|| {
        database.query_one("SELECT count(*) FROM notices", [], |row| row.get::<_, i64>(0)).unwrap() == 0
    });
}

#[test]
fn a_tenant_cannot_have_the_server_call_its_own_machine() {
    as_root(|| {
        let (neap, web) = (Neap::for_tenants(""), Web::start(200));
        let user = neap.tenant("retail", "nobody", "");
        user.run(&format!("{{kind: Job, name: a, run: 'false', notify: {{webhook: '{}'}}}}", web.url))
            .expect(1);
        until(|| user.ok("audit").contains("the server's own machine"));
        assert!(web.requests().is_empty());
        user.run("{kind: Job, name: a, run: x, notify: {email: a@b.test}}")
            .expect(2)
            .says("cannot send mail");
        user.run("{kind: Job, name: a, run: x, notify: {slack: {secret: gone}}}")
            .expect(2)
            .says("no secret `gone`");
    });
}
