//! Services as pods.

use super::{Kube, NAMESPACE};
use crate::harness::until;
use crate::services::load::answers_during;
use crate::services::{WEB, fetch};

/// BusyBox's server, which dies at once when it is signalled. `work` takes a while, and the version `bad` has no `ready`.
fn web(version: &str, fields: &str) -> String {
    format!(
        r#"
kind: Service
name: web
instances: 2
public: true
cpu: 0.1
grace: 1s
ports: [http]
ready: {{http: /ready, every: 1s}}
run: |
  mkdir -p /tmp/cgi-bin; cd /tmp
  printf '#!/bin/sh\nsleep 0.1; echo; echo {version} $NEAP_INDEX' > cgi-bin/work; chmod +x cgi-bin/work
  [ {version} = bad ] || touch ready
  httpd -f -p $PORT & trap 'kill -9 -1; exit' TERM; wait
{fields}"#
    )
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn pods_are_upgraded_scaled_down_and_rolled_back_with_no_request_dropped() {
    let kube = Kube::start(None);
    kube.volume("neap", "system");
    kube.install(serde_json::json!({"gateways": 1}));
    kube.ok("rollout status -n system deployment/neap-gateway --timeout=2m");
    let (neap, gateway) = (&kube.neap, kube.port_of("neap-gateway", "gateway"));
    neap.deploy(&web("one", "placement: {unique: node}")).expect(2).says("no upgrade could begin");
    neap.deploy(&web("one", "")).expect(0);
    let answers = answers_during(&format!("http://{gateway}/cgi-bin/work"), WEB, || {
        let pods = neap.members("web", "pod");
        kube.kill_server();
        assert_eq!(neap.members("web", "pod"), pods);
        neap.deploy(&web("two", "")).expect(0);
        neap.deploy(&web("bad", "upgrade: {deadline: 10s}")).expect(1).says("was rolled back to 2");
        until(|| neap.service("web")["state"] == "ready");
        neap.ok("scale web 1 --wait");
    });
    assert_eq!(Vec::from_iter(answers), ["one 0", "one 1", "two 0", "two 1"]);
    assert_eq!(neap.ok("run -- wget -qO- http://web:8080/cgi-bin/work"), "two 0\n");
    assert_eq!(fetch(&kube.service("gateway"), &format!("{WEB}/cgi-bin/work"), &[]), "two 0\n 200");
    neap.ok("delete service web");
    kube.assert_nothing_is_left();
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn stateful_pods_find_their_peers_and_keep_their_claims() {
    let kube = Kube::with_neap(None);
    let neap = &kube.neap;
    ["db--0", "db--1"].iter().for_each(|claim| kube.volume(claim, "neap-default"));
    let store = |version: u32| {
        format!(
            "{{kind: Service, name: db, instances: 2, stateful: true, cpu: 0.1, grace: 1s, ports: [peer], placement: {{unique: node}},
              config: {{peers: '{{{{ peers }}}}'}}, health: {{run: 'test ! -e sick', every: 1s, failures: 1}}, ready: {{tcp: true, every: 1s}},
              run: 'echo {version} $NEAP_START >> $NEAP_DATA/starts; exec httpd -f -p $PORT -h $NEAP_DATA'}}"
        )
    };
    let starts = || {
        neap.call("exec db --index 0 -- sh -c 'timeout 2 wget -qO- http://$(cut -d, -f2 peers)/starts'")
            .stdout
    };
    neap.deploy(&store(1)).expect(0);
    assert_eq!(neap.ok("exec db -- cat peers"), "db-0.db--peers:8080,db-1.db--peers:8080");
    until(|| starts() == "1 first\n");
    let placed = kube.items(&format!("{NAMESPACE} pods"));
    assert_ne!(placed[0]["spec"]["nodeName"], placed[1]["spec"]["nodeName"]);
    let answer = neap.call_with_input("exec db --index 1 -- sh -c 'cat; touch sick; exit 9'", "some input");
    assert_eq!(answer.expect(9).stdout, "some input");
    until(|| starts() == "1 first\n1 recovery\n");
    let attempts = neap.attempts("r1");
    assert!(attempts.iter().any(|attempt| attempt["cause"] == "unhealthy"), "{attempts:?}");
    neap.deploy(&store(2)).expect(0);
    until(|| starts() == "1 first\n1 recovery\n2 recovery\n");
    neap.ok("delete service db");
    kube.assert_nothing_is_left();
    assert_eq!(kube.names(&format!("{NAMESPACE} pvc")), ["db--0", "db--1"]);
    neap.ok("delete service db --data");
    until(|| kube.names(&format!("{NAMESPACE} pvc")).is_empty());
}
