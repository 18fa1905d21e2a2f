//! Which node: rules, pools, cordons and nodes that fail.

use neap_spec::Cause;

use crate::rig::Rig;

fn racks() -> Rig {
    Rig::with_nodes(
        "{kind: Nodes, name: a, count: 2, cpu: 4, memory: 16Gi, labels: {rack: a}}\n---
         {kind: Nodes, name: b, count: 2, cpu: 4, memory: 16Gi, labels: {rack: b, disk: ssd}}\n---
         {kind: Nodes, name: olap, cpu: 4, memory: 16Gi, labels: {role: olap}, taints: olap}",
    )
}

#[test]
fn each_rule_decides_the_nodes() {
    for (count, placement, expected) in [
        (3, "", "a1 a1 a1"),
        (4, "strategy: spread", "a1 a2 b1 b2"),
        (9, "nodes: {disk: ssd}", "b1 b1 b1 b1 b2 b2 b2 b2"),
        (5, "prefer: {node: b2}", "a1 b2 b2 b2 b2"),
        (1, "exclude: {rack: a, node: [b1]}", "b2"),
        (1, "nodes: {role: olap}", ""),
        (1, "nodes: {role: olap}, tolerate: olap", "olap"),
        (9, "unique: node", "a1 a2 b1 b2"),
        (9, "max_per: {rack: 2}", "a1 a1 b1 b1"),
    ] {
        let mut rig = racks();
        rig.job("t", &format!("count: {count}, placement: {{{placement}}}"));
        assert_eq!(rig.nodes_of("t").join(" "), expected, "{placement}");
    }
    let mut rig = racks();
    rig.job("t", "count: 6, gang: true, placement: {spread: rack}");
    assert_eq!(rig.nodes_of("t").iter().filter(|node| node.starts_with('a')).count(), 3);
}

#[test]
fn a_task_that_a_rule_kept_waiting_starts_when_its_sibling_ends() {
    let mut rig = racks();
    rig.job("t", "count: 3, placement: {unique: rack}");
    rig.restart();
    rig.exit("t.1", 0);
    assert_eq!(rig.nodes_of("t"), ["a1", "b1"]);
}

#[test]
fn tasks_keep_near_and_away_from_tags_of_their_own_tenant() {
    let mut rig = racks();
    rig.apply("{kind: Queue, name: other}");
    rig.job("foreign", "queue: other, placement: {tags: db}");
    let cache = rig.job("cache", "placement: {near: {db: node}}");
    assert!(
        rig.why(cache).contains("4 nodes are ruled out by `near: {db: node}`, 1 node is tainted olap"),
        "{}",
        rig.why(cache)
    );
    rig.job("noisy", "placement: {away: {db: rack}}");
    rig.job("db", "placement: {tags: db}");
    assert_eq!(["noisy", "db", "cache"].map(|job| rig.nodes_of(job).concat()), ["a1", "b1", "b1"]);
}

#[test]
fn a_night_pool_is_used_after_the_fixed_one_only_in_its_hours_and_is_given_back() {
    for (closing, evicted) in [("preempt", 4), ("finish", 0)] {
        let mut rig = racks();
        rig.apply(&format!(
            "{{kind: Pool, name: fixed, nodes: {{node: a1}}}}\n---\n{{kind: Queue, name: etl, pools: [fixed, night]}}\n---
             {{kind: Pool, name: night, nodes: {{role: olap}}, tolerate: [olap], open: {{hours: 22:00-07:00, zone: Asia/Shanghai}}, closing: {closing}}}"
        ));
        rig.job("t", "queue: etl, count: 8");
        let later = rig.job("later", "queue: etl");
        assert!(rig.why(later).contains("1 node is short of CPU, 1 node is in the closed pool night, 3 nodes are outside its queue's pools"));
        rig.pass("5h 29m");
        assert_eq!(rig.running().len(), 4);
        rig.pass("1m");
        assert_eq!(rig.nodes_of("t").join(" "), "a1 a1 a1 a1 olap olap olap olap");
        rig.restart();
        rig.pass("9h");
        assert_eq!(rig.stopping().len(), evicted);
        rig.obey_stops();
        assert_eq!(rig.running().len(), 8 - evicted);
    }
}

#[test]
fn elastic_nodes_take_only_the_overflow_of_queues_that_list_them() {
    let mut rig = racks();
    rig.apply(
        "{kind: Pool, name: cloud, nodes: {rack: a}, elastic: true}\n---\n{kind: Pool, name: fixed, nodes: {node: b1}}\n---
         {kind: Queue, name: etl, pools: [cloud, fixed]}",
    );
    rig.job("etl", "queue: etl, count: 6");
    rig.job("plain", "count: 9");
    assert_eq!(
        [rig.nodes_of("etl").join(" "), rig.nodes_of("plain").join(" ")],
        ["a1 a1 b1 b1 b1 b1", "b2 b2 b2 b2"]
    );
}

#[test]
fn a_drained_node_loses_its_tasks_and_stays_cordoned() {
    let mut rig = racks();
    let run = rig.job("t", "");
    rig.core.cordon(&"a1".parse().unwrap(), true, true).unwrap();
    rig.settle();
    rig.restart();
    rig.obey_stops();
    assert_eq!((rig.nodes_of("t").concat().as_str(), rig.causes(run)), ("a2", vec![Some(Cause::Preempted)]));
}

#[test]
fn a_node_that_keeps_failing_tasks_is_set_aside_for_a_while_unless_it_is_the_only_one() {
    let mut rig = racks();
    let mut alone = Rig::with_cores(1);
    for _ in 0..5 {
        for rig in [&mut rig, &mut alone] {
            rig.job("bad", "");
            rig.exit("bad", 1);
        }
        rig.job("good", "placement: {nodes: {rack: b}}");
        rig.exit("good", 0);
    }
    alone.job("next", "");
    let pinned = rig.job("pinned", "placement: {nodes: {node: a1}}");
    assert!(rig.why(pinned).contains("1 node is set aside after failures") && alone.running() == ["next"]);
    rig.pass("5m");
    assert_eq!(rig.running(), ["pinned"]);
}

#[test]
fn a_stream_of_tagged_tasks_does_not_starve_one_that_keeps_away_from_them() {
    let mut rig = Rig::with_cores(8);
    rig.job("first", "placement: {tags: t}");
    rig.job("shy", "placement: {away: {t: node}}");
    let later = rig.job("later", "placement: {tags: t}");
    assert!(rig.why(later).contains("for a task that has waited longer"), "{}", rig.why(later));
    for (running, ending) in [("first", "first"), ("shy", "shy"), ("later", "later")] {
        assert_eq!(rig.running(), [running]);
        rig.exit(ending, 0);
    }

    rig.job("first", "placement: {tags: t}");
    let shy = rig.job("shy", "placement: {away: {t: node}}");
    rig.job("later", "placement: {tags: t}");
    rig.cancel(shy);
    assert_eq!(rig.running(), ["first", "later"]);
}

#[test]
fn tagged_tasks_that_keep_coming_starve_neither_a_gang_nor_a_large_task_that_keeps_away_from_them() {
    for (shy, members) in
        [("count: 2, gang: true, placement: {unique: node,", 2), ("cpu: 4, placement: {", 1)]
    {
        let mut rig = Rig::with_nodes("{kind: Nodes, name: n, count: 3, cpu: 4, memory: 16Gi}");
        rig.job("first", "count: 3, placement: {tags: t, unique: node}");
        rig.job("shy", &format!("{shy} away: {{t: node}}}}"));
        rig.job("later", "count: 1000, placement: {tags: t, strategy: spread}");
        for _ in 0..20 {
            if rig.nodes_of("shy").is_empty() {
                rig.pass("1s");
                rig.end(*rig.running.keys().next().unwrap(), Some(0), None);
            }
        }
        let taken = rig.nodes_of("shy");
        assert_eq!(taken.len(), members, "{shy}");
        assert!(rig.nodes_of("later").iter().all(|node| !taken.contains(node)));
    }
}
