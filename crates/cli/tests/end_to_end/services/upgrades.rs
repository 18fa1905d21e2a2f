//! Replacing instances under load.

use std::process::Stdio;

use super::load::answers_during;
use super::{WEB, curl, fetch, web, with_web};
use crate::harness::{Neap, Outcome, is_alive, until};

const CHECKED: &str = "public: true, ports: [http], ready: {http: /ready}";

#[test]
fn an_upgrade_a_scale_down_and_a_bad_version_drop_no_request() {
    let (neap, fields) = (with_web(Neap::new()), format!("instances: 3, {CHECKED}"));
    neap.deploy(&web("one", &fields)).expect(0).says("ready: 3 of 3 ready");
    let answers = answers_during(&format!("http://{}/work", neap.gateway()), WEB, || {
        neap.deploy(&web("two", &fields)).expect(0).says("upgrading: 2 of 3 replaced");
        neap.deploy(&web("bad", &format!("{fields}, upgrade: {{deadline: 5s}}")))
            .expect(1)
            .says("version 3 failed, and was rolled back to 2: it came no further for 5s");
        until(|| neap.service("web")["state"] == "ready");
        neap.call("rollback web").expect(3).says("has been rolled back already");
        neap.ok("scale web 1 --wait");
        neap.ok("rollback web --to 1 --wait");
        assert_eq!(fetch(&neap.gateway(), WEB, &[]), "one 0 200");
    });
    assert_eq!(Vec::from_iter(answers), ["one 0", "one 1", "one 2", "two 0", "two 1", "two 2"]);
    assert!(neap.ok("diff web --from 1 --to 2").contains("two"));
}

#[test]
fn v4_an_instance_is_signalled_only_once_its_last_caller_is_answered() {
    let neap = with_web(Neap::new());
    neap.deploy(&web("one", &format!("{CHECKED}, drain: 10m"))).expect(0);
    let held = curl(&neap.gateway(), &format!("{WEB}/hold"), &[]).stdout(Stdio::piped()).spawn().unwrap();
    let holder = neap.pids("holder", 1)[0];
    neap.apply(&web("two", &format!("{CHECKED}, drain: 10m"))).expect(0);
    until(|| neap.members("web", "state") == ["draining", "ready"]);
    assert_eq!(neap.service("web")["endpoints"][0], neap.members("web", "endpoints")[1]["http"]);
    // Another service's whole drain is the measure of time here.
    neap.deploy("{kind: Service, name: other, run: [python3, $HERE/web.py, x, $HERE], ports: [http]}")
        .expect(0);
    neap.ok("scale other 0 --wait");
    assert!(is_alive(holder) && fetch(&neap.gateway(), WEB, &[]) == "two 0 200");
    neap.write("go", "");
    assert_eq!(Outcome::from(held.wait_with_output().unwrap()).stdout, "one 0 200");
    until(|| !is_alive(holder));
}

#[test]
fn a_canary_waits_for_its_promotion_and_a_first_version_that_fails_says_why() {
    let (neap, fields) = (with_web(Neap::new()), format!("instances: 2, {CHECKED}, upgrade: {{canary: 1}}"));
    neap.deploy(
        "{kind: Service, name: broken, run: 'echo no database >&2; exit 7', ports: [http], backoff: 10ms}",
    )
    .expect(1)
    .says("version 1 failed: instance 0 failed 5 times in a row: exit code 7\n  | no database\n  see `neap logs r1`");
    neap.ok("delete service broken");
    neap.deploy(&web("one", &fields)).expect(0);
    neap.apply("{kind: Service, name: a, run: x, after: wbe}").expect(2).says("has no service `default/wbe`");
    neap.apply(&format!("{{kind: Service, name: a, run: x, after: web}}\n---\n{}", web("one", "after: a")))
        .expect(2)
        .says("would wait for itself");
    neap.call("promote web").expect(3).says("has no canary");
    neap.deploy(&web("two", &fields)).expect(0).says("go on with `neap promote default/web`");
    assert_eq!(neap.members("web", "version"), [2, 1]);
    until(|| ["serving one 1", "serving two 0"].iter().all(|line| neap.ok("logs web").contains(line)));
    neap.ok("promote web --wait");
    assert_eq!(neap.members("web", "version"), [2, 2]);
    let before = neap.members("web", "pid");
    neap.ok("restart web --wait");
    assert!(neap.members("web", "pid").iter().all(|pid| !before.contains(pid)));
}
