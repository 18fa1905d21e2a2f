//! The scheduler, with real processes.

use serde_json::json;

use crate::harness::{Neap, gate, is_alive, until};
use crate::tenant::as_root;

#[test]
fn one_tenant_borrows_is_preempted_for_the_other_and_runs_again() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let lender =
            neap.tenant("lender", "nobody", "guarantee: {cpu: 50%}, preemption: {after: 200ms, grace: 1s}");
        let borrower = neap.tenant("borrower", "daemon", "");
        // It ignores the request to stop, and its own grace would be an hour.
        let borrowed = borrower.submit(&format!(
            "kind: Job\nname: wide\ncount: 4\ngrace: 1h\nrun: trap '' TERM; echo $$ >> $HERE/pids; {}",
            gate("go")
        ));
        let pids = borrower.pids("pids", 4);
        let preview = lender.json("run --dry-run --cpu 2 -- true");
        assert_eq!(
            preview["reasons"][0]["holders"],
            json!([{"run": null, "queue": null, "resources": {"cpu": "4", "memory": "1Gi"}}])
        );

        let peek = format!(
            "ls {0} {1} 2>&1 | grep -c 'Permission denied' > $HERE/denied",
            borrower.path("").display(),
            neap.home.display()
        );
        let own = lender.submit(&format!(
            "kind: Job\nname: own\ncpu: 2\nrun: {peek}; echo $$ > $HERE/pid; {}",
            gate("go")
        ));
        lender.pids("pid", 1);
        assert_eq!(
            (lender.read("denied").as_str(), pids.into_iter().filter(|pid| is_alive(*pid)).count()),
            ("2\n", 2)
        );
        lender.call(&format!("logs {borrowed}")).expect(3);
        for (user, run) in [(&lender, &own), (&borrower, &borrowed)] {
            user.write("go", "");
            user.ok(&format!("wait {run}"));
        }
        let attempts = borrower.attempts(&borrowed);
        let preempted: Vec<_> = attempts.iter().filter(|attempt| attempt["cause"] == "preempted").collect();
        assert_eq!(
            (attempts.len(), preempted.len(), &preempted[0]["message"]),
            (6, 2, &json!("another queue took back its guarantee"))
        );
    });
}

#[test]
fn a_delegated_admin_hands_out_only_what_was_handed_to_them() {
    let neap = Neap::new();
    neap.apply("{kind: Pool, name: day}\n---\n{kind: Pool, name: night}\n---\n{kind: Queue, name: team, guarantee: {cpu: 2}, pools: day, access: {admins: ann}}").expect(0);
    let ann = neap.user("ann");
    for (fields, field) in [
        ("guarantee: {memory: 1Gi}", "guarantee"),
        ("reserve: {cpu: 1}", "reserve"),
        ("pools: night", "pools"),
    ] {
        ann.apply(&format!("{{kind: Queue, name: team/own, {fields}}}"))
            .expect(3)
            .says(&format!("only `{field}`"));
    }
    ann.apply("{kind: Pool, name: mine}").expect(3);
    ann.apply("{kind: Queue, name: team/own, guarantee: {cpu: 100}, pools: day}").expect(0);
    assert_eq!(ann.json("get queues team/own")["guaranteed"]["cpu"], "2");
}

#[test]
fn a_gangs_members_meet_and_each_has_its_own_gpu() {
    let neap = Neap::with_settings("{cpu: 4, gpu: 3}");
    let holder = neap.submit(&format!("kind: Job\nname: holder\ngpu: 2\nrun: {}", gate("go")));
    let meet = "echo $CUDA_VISIBLE_DEVICES >> met; until [ $(wc -l < met) = 3 ]; do sleep 0.02; done";
    let gang = neap.ok(&format!("run --detach --gang --count 3 --gpu 1 -- sh -c '{meet}'"));
    assert!(
        neap.ok(&format!("why {gang}")).contains("room for only 1 of its gang's 3 tasks")
            && neap.attempts(&gang).is_empty()
    );
    assert_eq!(neap.ok("run -- sh -c 'echo \"[$CUDA_VISIBLE_DEVICES]\"'"), "[]\n");
    neap.write("go", "");
    [holder, gang].iter().for_each(|run| _ = neap.ok(&format!("wait {run}")));
    let mut devices = neap.pids("met", 3);
    devices.sort_unstable();
    assert_eq!(devices, [0, 1, 2]);
    neap.call("run --gpu 4 -- true").expect(2).says("no node could ever hold 4 gpu: the largest has 3");
}

#[test]
fn why_and_a_dry_run_name_the_holder_the_place_in_line_and_the_start() {
    let neap = Neap::new();
    assert!(neap.ok("run --dry-run -- true").contains("it would start at once"));
    neap.submit(&format!("kind: Job\nname: holder\ncpu: 3\ntimeout: 1h\nrun: {}", gate("go")));
    let large = neap.ok("run --detach --cpu 4 --timeout 1h -- true");
    let small = neap.ok("run --detach -- true");
    let why = neap.ok(&format!("why {large}"));
    for part in [
        "no node has room for 4 CPU and 1Gi: 1 node is short of CPU",
        "held by: r1 in default (3 CPU",
        "number 1 in its queue; room is reserved",
        "starts: in about",
    ] {
        assert!(why.contains(part), "{why}");
    }
    let urgent = neap.ok("run --dry-run --priority 5 --cpu 4 -- true");
    assert!(urgent.contains("evicts others: in about") && !urgent.contains("hint"), "{urgent}");
    let preview = neap.ok("run --dry-run -- true");
    assert!(
        preview.contains("reserved for r2")
            && preview.contains("number 3 in its queue")
            && preview.contains("give it a `timeout`"),
        "{preview}"
    );
    assert_eq!(neap.ok("run --timeout 1m -- echo between"), "between\n");
    assert_eq!(neap.ok("run --priority 1 -- echo first"), "first\n");
    neap.write("go", "");
    neap.ok(&format!("wait {small}"));
    assert!(neap.get(&large)["ended_at"].as_str() < neap.get(&small)["started_at"].as_str());
}

#[test]
fn a_drained_node_and_a_closed_pool_keep_work_waiting_and_say_so() {
    let neap = Neap::with_settings("{cpu: 4, labels: {role: olap}}");
    let run = neap.submit(&format!("kind: Job\nname: a\nrun: echo $$ >> $HERE/pids; {}", gate("go")));
    neap.pids("pids", 1);
    neap.ok("drain local");
    until(|| neap.get(&run)["waiting"].as_str().is_some_and(|why| why.contains("1 node is cordoned")));
    neap.ok("server stop");
    assert!(neap.ok("get nodes").contains("role=olap  cordoned"));
    neap.ok("uncordon local");
    neap.write("go", "");
    neap.ok(&format!("wait {run}"));

    let hour = (neap_spec::Time::now().0 / 3_600_000_000 + 6) % 24;
    let pool = format!(
        "{{kind: Pool, name: night, nodes: {{role: olap}}, open: {{hours: '{hour}:00-{hour}:30', zone: UTC}}}}"
    );
    neap.apply(&format!("{pool}\n---\n{{kind: Queue, name: etl, pools: night}}")).expect(0);
    let run = neap.json("run --detach --queue etl -- true");
    assert!(
        run["waiting"].as_str().unwrap().ends_with("1 node is in the closed pool night")
            && neap.ok("get pools").contains("closed until")
    );
    neap.call("delete pool night").expect(3).says("the queue `etl` lists it");
    neap.apply("{kind: Pool, name: night}").expect(0);
    neap.ok("wait r2");
}

#[test]
fn the_servers_own_history_is_replayed_against_a_changed_machine() {
    let neap = Neap::with_settings("cpu: 1");
    neap.run("kind: Workflow\nname: w\nsteps: {a: {run: sleep 0.1, count: 4}, b: {run: exit 1, after: a}, c: {run: x, after: b}}").expect(1);
    neap.write("larger.yaml", "{kind: Nodes, name: local, cpu: 4, memory: 8Gi}");
    let compared = neap.json("sim --with larger.yaml");
    let [before, after] = [&compared["before"], &compared["after"]];
    assert_eq!(
        [&before["waits"]["count"], &before["unfinished_runs"], &after["waits"]["longest"]],
        [&json!(5), &json!(0), &json!(0.0)]
    );
    assert!(before["waits"]["longest"].as_f64().unwrap() >= 0.3);

    neap.write("trace.yaml", &neap.ok("sim --print-trace"));
    assert_eq!(neap.json("sim trace.yaml --with larger.yaml"), compared);
    neap.write("smaller.yaml", "{kind: Nodes, name: local, cpu: 0.5, memory: 8Gi}");
    assert!(
        neap.ok("sim --with smaller.yaml")
            .contains("changed: w is refused: steps.a.cpu: no node could ever hold 1 CPU")
    );
}
