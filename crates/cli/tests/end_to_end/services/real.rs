//! The services in `examples/`, with the real programs.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;

use super::fetch;
use crate::harness::{Neap, Outcome, kill, repository, until, within};
use crate::spark::conda_package;
use crate::tenant::as_root;

fn example(name: &str) -> String {
    fs::read_to_string(repository().join("examples").join(name)).unwrap()
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn etcd_keeps_its_data_and_its_quorum_through_a_killed_member_and_an_upgrade() {
    let prefix = conda_package("etcd=3.4");
    let neap = Neap::new();
    let path = format!("{}/bin:{}", prefix.display(), std::env::var("PATH").unwrap());
    Outcome::of(neap.command("info").env("PATH", path)).expect(0);
    neap.deploy(&example("etcd.yaml")).expect(0);
    let members = neap.ok("exec etcd -- printenv NEAP_PEERS_CLIENT");
    let control = |endpoints: &str, words: &str| {
        let mut control = neap.program(prefix.join("bin/etcdctl"));
        Outcome::of(
            control.env("NO_PROXY", "*").args(["--endpoints", endpoints.trim()]).args(words.split(' ')),
        )
    };
    let is_done = AtomicBool::new(false);
    let written = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            // A write that a dying leader had is lost, and its second try needs a quorum.
            let put = |key: &u32| (0..2).any(|_| control(&members, &format!("put k{key} v")).code == 0);
            (0..100_000).take_while(|_| !is_done.load(Relaxed)).inspect(|key| assert!(put(key))).count()
        });
        kill(neap.instance_pid("etcd", 1));
        until(|| neap.members("etcd", "attempt") == [1, 2, 1] && neap.service("etcd")["state"] == "ready");
        let upgrade =
            neap.deploy(&example("etcd.yaml").replace("    name:", "    snapshot-count: 5000\n    name:"));
        is_done.store(true, Relaxed);
        assert!(!upgrade.expect(0).stderr.contains(", 0 ready"));
        writer.join().unwrap()
    });
    assert_eq!(neap.members("etcd", "version"), [2, 2, 2]);
    for member in members.split(',') {
        assert_eq!(control(member, "get k --prefix -w json").expect(0).json()["count"], written);
    }
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn each_team_has_an_opensearch_cluster_of_its_own() {
    let prefix = conda_package("opensearch=3.5");
    fs::create_dir_all(prefix.join("libexec/opensearch/plugins")).unwrap();
    as_root(|| two_teams_search(&prefix));
}

fn two_teams_search(prefix: &Path) {
    let neap = Neap::for_tenants("memory: 16Gi");
    let manifest =
        example("opensearch.yaml").replace("/opt/search", neap.share(prefix, "programs").to_str().unwrap());
    let (retail, ads) = (neap.tenant("retail", "nobody", ""), neap.tenant("ads", "daemon", ""));
    retail.deploy(&manifest).expect(0);
    ads.deploy(&manifest.replace("instances: 3", "instances: 1")).expect(0);
    let (gateway, token) = (neap.gateway(), format!("-HAuthorization: Bearer {}", neap.ok("token").trim()));
    let ask = |team: &str, path: &str, more: &[&str]| -> Value {
        let options = [&[token.as_str(), "-w", "", "-HContent-Type: application/json"], more].concat();
        fetch(&gateway, &format!("search.{team}.localhost/{path}"), &options).parse().unwrap()
    };
    let clusters = ["retail", "ads"].map(|team| ask(team, "_cluster/health", &[]));
    assert_eq!(
        clusters.map(|one| format!("{} {}", one["cluster_name"], one["number_of_nodes"])),
        ["\"retail\" 3", "\"ads\" 1"]
    );
    assert_eq!(
        ask("retail", "products/_doc?refresh", &["-d", r#"{"name": "green tea"}"#])["result"],
        "created"
    );
    until(|| ask("retail", "_cluster/health", &[])["status"] == "green");
    kill(neap.instance_pid("retail/search", 0));
    within(300, || {
        neap.members("retail/search", "attempt") == [2, 1, 1]
            && neap.service("retail/search")["state"] == "ready"
    });
    neap.ok("restart retail/search --wait");
    assert_eq!(ask("retail", "products/_search?q=tea", &[])["hits"]["total"]["value"], 1);
    assert_eq!(ask("ads", "products/_search?q=tea", &[])["status"], 404);
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_stream_resumes_from_its_checkpoint() {
    let neap = Neap::with_spark("4.1");
    neap.ok(&format!("apply --wait {}", repository().join("examples/stream").display()));
    // Each file is gone once it is counted, so only the checkpoint has the sum.
    let order = |batch: u32, amount: u32, total: u32| {
        neap.ok(&format!(
            "exec totals -- sh -c 'echo north,{amount} > order && mv order $NEAP_DATA/inbox/{batch}.csv'"
        ));
        until(|| {
            neap.call(&format!("exec totals -- sh -c 'test -e $NEAP_DATA/checkpoint/commits/{batch}'")).code
                == 0
        });
        until(|| neap.ok("logs totals").replace(' ', "").contains(&format!("|north|{total}|")));
        neap.ok(&format!("exec totals -- sh -c 'rm $NEAP_DATA/inbox/{batch}.csv'"));
    };
    order(0, 12, 12);
    kill(neap.instance_pid("totals", 0));
    until(|| neap.members("totals", "attempt") == [2] && neap.service("totals")["state"] == "ready");
    order(1, 30, 42);
    neap.ok("restart totals --wait");
    order(2, 58, 100);
}
