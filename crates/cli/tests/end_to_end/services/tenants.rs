//! A tenant's services, and their tree.

use serde_json::{Value, json};

use crate::harness::{Neap, until};
use crate::tenant::as_root;

#[test]
fn a_subtrees_admin_runs_it_and_exec_is_for_admins_and_authors() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let (retail, other) = (neap.tenant("retail", "nobody", ""), neap.tenant("other", "daemon", ""));
        let (sam, dev) = (neap.user("sam"), neap.user("dev"));
        retail.apply("{kind: Queue, name: retail/search, access: {admins: sam, submitters: dev}}\n---\n{kind: Queue, name: retail/search/index}").expect(0);
        let service = |name: &str, queue: &str| {
            format!(
                "{{kind: Service, name: {name}, queue: {queue}, cpu: 0.1, stateful: true, run: sleep 1000}}"
            )
        };
        retail.deploy(&service("shop", "retail")).expect(0);
        sam.deploy(&service("query", "retail/search")).expect(0);
        dev.deploy(&service("shard", "retail/search/index")).expect(0);
        neap.deploy(&service("agent", "retail/search")).expect(0);
        other.deploy(&service("theirs", "other")).expect(0);

        assert_eq!(dev.ok("exec shard -- sh -c 'id -un; touch $NEAP_DATA/kept'"), "nobody\n");
        dev.call("exec query -- true").expect(3).says("needs the role admin");
        other.call("exec retail/shop -- true").expect(3).says("no job, workflow or service is named");
        sam.call("exec agent -- true").expect(3).says("only the owner");
        let volume = dev.members("shard", "volume")[0].clone();
        other.call(&format!("exec theirs -- ls {volume}")).says("Permission denied");
        let states = |user: &Neap, options: &str| -> Value {
            let all = user.json(&format!("get services {options}"));
            all.as_array()
                .unwrap()
                .iter()
                .map(|one| (one["name"].as_str().unwrap(), one["state"].clone()))
                .collect()
        };
        dev.call("scale --tree retail/search 0").expect(3).says("needs the role admin");
        sam.call("scale --tree retail 0").expect(3);
        sam.ok("scale --tree retail/search 0 --wait");
        assert_eq!(
            states(&retail, ""),
            json!({"shop": "ready", "agent": "stopped", "query": "stopped", "shard": "stopped"})
        );
        sam.ok("scale --tree retail/search/index reset --wait");
        assert_eq!(states(&neap, "--queue retail/search/index"), json!({"shard": "ready"}));
        assert_eq!(dev.ok("exec shard -- sh -c 'ls $NEAP_DATA'"), "kept\n");
        dev.call("delete service shard --data").expect(3).says("needs the role admin");
        sam.ok("delete services --tree retail/search --data");
        until(|| states(&neap, "") == json!({"shop": "ready", "theirs": "ready"}));
    });
}
