//! Services: restarts, kept room, upgrades, drains and volumes.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use neap_model::{AttemptId, Health, Node, Removal, Report, RolloutFailure};
use neap_spec::{Cause, FullPath, ServiceState};

use crate::rig::Rig;

fn path(name: &str) -> FullPath {
    format!("default/{name}").parse().unwrap()
}

fn web(version: &str, fields: &str) -> String {
    format!("{{kind: Service, name: web, run: [{version}], ports: [http], {fields}}}")
}

impl Rig {
    fn version(&self, id: AttemptId) -> String {
        let neap_model::Program::Command(words) = &self.running[&id].program else { panic!() };
        words[0].clone()
    }

    fn is_ready(&self, id: AttemptId) -> bool {
        self.attempt(id).instance.as_ref().is_some_and(|instance| instance.ready_since.is_some())
    }

    /// Each instance as its version and index, with `?` if it is not ready and `-` if it is leaving.
    fn fleet(&self) -> String {
        let describe = |id: &AttemptId| {
            let attempt = self.attempt(*id);
            let mark = if attempt.stop.is_some() { "-" } else { ["?", ""][usize::from(self.is_ready(*id))] };
            attempt.instance.as_ref().map(|_| format!("{}{}{mark}", self.version(*id), attempt.index))
        };
        let mut all: Vec<_> = self.running.keys().filter_map(describe).collect();
        all.sort();
        all.join(" ")
    }

    #[track_caller]
    fn instance(&self, label: &str) -> AttemptId {
        let is_meant =
            |id: &&AttemptId| format!("{}{}", self.version(**id), self.attempt(**id).index) == label;
        *self.running.keys().find(is_meant).unwrap_or_else(|| panic!("no {label} in {}", self.fleet()))
    }

    fn pass_check(&mut self, id: AttemptId) {
        self.report(Report::Checked(id, Health::Ready(Ipv4Addr::LOCALHOST.into())));
    }

    fn finish_drains(&mut self) {
        std::mem::take(&mut self.draining).into_iter().for_each(|id| self.core.drained(id));
        self.settle();
    }

    /// One second in which checks pass, but for the version `bad`, and drains and stops end.
    fn tick(&mut self) {
        let good: Vec<_> = self.running.keys().copied().filter(|id| self.version(*id) != "bad").collect();
        good.into_iter().for_each(|id| self.pass_check(id));
        self.pass("1s");
        self.finish_drains();
        self.obey_stops();
    }

    fn ticks(&mut self, count: usize) {
        (0..count).for_each(|_| self.tick());
    }

    fn deploy(&mut self, manifest: &str) {
        self.apply(manifest);
        self.ticks(12);
    }

    fn service_state(&self, name: &str) -> ServiceState {
        self.core.service_status(&path(name), self.now).unwrap().state
    }

    fn failure(&self) -> RolloutFailure {
        self.core.service_status(&path("web"), self.now).unwrap().record.failure.clone().unwrap()
    }

    fn waiting(&self, name: &str) -> String {
        self.core.service_waiting(&path(name), self.now).unwrap_or_default()
    }

    fn scale(&mut self, instances: u32) {
        self.act(|core, rights, _| core.scale(rights, &path("web"), Some(instances))).unwrap();
    }

    fn env(&self, label: &str, name: &str) -> String {
        self.running[&self.instance(label)].env.iter().rfind(|(other, _)| other == name).unwrap().1.clone()
    }

    fn crash(&mut self, label: &str) {
        self.end(self.instance(label), Some(1), None);
    }
}

#[test]
fn an_instance_comes_back_at_once_and_then_ever_later_until_it_has_lasted() {
    let mut rig = Rig::with_cores(4);
    rig.deploy(&web("a", ""));
    rig.crash("a0");
    assert_eq!(rig.fleet(), "a0?");
    for pause in ["1s", "2s", "4s", "8s", "16s", "32s"] {
        rig.crash("a0");
        assert!(rig.fleet().is_empty() && rig.waiting("web").contains(pause), "{}", rig.waiting("web"));
        rig.restart();
        rig.pass(pause);
    }
    assert_eq!(rig.history(rig.instance("a0").run).attempts.len(), 6);
    rig.ticks(30);
    rig.end(rig.instance("a0"), Some(0), None);
    assert_eq!((rig.fleet().as_str(), rig.service_state("web")), ("a0?", ServiceState::Degraded));
}

#[test]
fn a_failed_instances_room_is_kept_from_batch_work_for_the_time_stated() {
    let mut rig = Rig::with_cores(1);
    rig.deploy(&web("a", "cpu: 1, backoff: 40s, hold: 1m"));
    let batch = rig.job("batch", "cpu: 1");
    rig.crash("a0");
    rig.crash("a0");
    rig.restart();
    rig.pass("40s");
    assert_eq!(rig.fleet(), "a0?");
    rig.crash("a0");
    rig.pass("59s");
    assert_eq!(rig.states(batch), "waiting: waiting");
    rig.pass("1s");
    assert_eq!(rig.running(), ["batch"]);
}

#[test]
fn v4_an_instance_leaves_discovery_and_drains_before_it_is_signalled() {
    let mut rig = Rig::with_cores(4);
    rig.deploy(&web("a", "instances: 3, drain: 20s"));
    let (second, third) = (rig.instance("a1"), rig.instance("a2"));
    rig.scale(1);
    assert!(!rig.is_ready(second) && rig.draining == [second, third] && rig.told_to_stop.is_empty());
    rig.core.drained(second);
    rig.pass("19s");
    assert_eq!(rig.told_to_stop, [second]);
    rig.pass("1s");
    assert_eq!(rig.told_to_stop, [second, third]);
    rig.obey_stops();
    assert_eq!((rig.fleet().as_str(), rig.service_state("web")), ("a0", ServiceState::Ready));
}

#[test]
fn an_upgrade_starts_each_successor_before_it_retires_anything() {
    let mut rig = Rig::with_cores(8);
    rig.deploy(&web("a", "instances: 2"));
    rig.apply(&web("b", "instances: 2"));
    assert_eq!(rig.fleet(), "a0 a1 b0?");
    rig.pass_check(rig.instance("b0"));
    assert_eq!(rig.fleet(), "a0 a1 b0");
    rig.pass("1s");
    assert_eq!(rig.fleet(), "a0- a1 b0");
    rig.ticks(3);
    assert_eq!((rig.fleet().as_str(), rig.service_state("web")), ("b0 b1", ServiceState::Ready));
    let before: Vec<_> = rig.running.keys().copied().collect();
    rig.deploy(&web("b", "instances: 3, public: true"));
    assert!(before.iter().all(|id| rig.running.contains_key(id)) && rig.fleet() == "b0 b1 b2");
}

#[test]
fn canaries_wait_to_be_promoted_or_soak_and_going_back_keeps_the_rest() {
    let mut rig = Rig::with_cores(8);
    let fields = "instances: 3, upgrade: {canary: 1}";
    rig.deploy(&web("a", fields));
    let kept = rig.instance("a2");
    rig.deploy(&web("b", fields));
    rig.pass("1h");
    assert_eq!((rig.fleet().as_str(), rig.service_state("web")), ("a1 a2 b0", ServiceState::Canary));
    rig.crash("a1");
    assert_eq!(rig.fleet(), "a1? a2 b0");
    rig.deploy(&web("a", fields));
    assert_eq!((rig.fleet().as_str(), rig.instance("a2")), ("a0 a1 a2", kept));
    rig.deploy(&web("c", fields));
    rig.act(|core, rights, _| core.promote(rights, &path("web"))).unwrap();
    rig.ticks(6);
    assert_eq!(rig.fleet(), "c0 c1 c2");
    rig.deploy(&web("d", "instances: 3, upgrade: {canary: 1, soak: 20s}"));
    assert_eq!(rig.fleet(), "c1 c2 d0");
    rig.ticks(15);
    assert_eq!(rig.fleet(), "d0 d1 d2");
}

#[test]
fn a_version_that_never_gets_ready_or_keeps_failing_is_rolled_back() {
    let mut rig = Rig::with_cores(8);
    rig.deploy(&web("a", "instances: 2"));
    let before: Vec<_> = rig.running.keys().copied().collect();
    rig.apply(&web("bad", "instances: 2, upgrade: {deadline: 30s}"));
    rig.report(Report::Checked(rig.instance("bad0"), Health::Unready("it answered 500".into())));
    rig.ticks(15);
    rig.restart();
    rig.ticks(32);
    let cause = "it came no further for 30s: instance 0 is not ready: it answered 500".into();
    assert_eq!(
        rig.failure(),
        RolloutFailure { version: 2, cause, run: Some(neap_spec::RunId(2)), rolled_back_to: Some(1) }
    );
    rig.apply(&web("bad", "instances: 2"));
    for pause in ["1ms", "1s", "2s", "4s", "1s"] {
        rig.crash("bad0");
        rig.pass(pause);
    }
    assert!(rig.failure().cause.starts_with("instance 0 failed 5 times in a row: exit code 1"));
    assert!(rig.running.keys().eq(&before) && rig.service_state("web") == ServiceState::Ready);
}

#[test]
fn neither_a_stop_nor_a_smaller_size_promotes_a_canary() {
    let (mut rig, fields) = (Rig::with_cores(8), "instances: 3, upgrade: {canary: 1}");
    rig.deploy(&web("a", fields));
    rig.deploy(&web("b", fields));
    for size in [0, 1] {
        rig.scale(size);
        rig.ticks(5);
        rig.restart();
        rig.scale(3);
        rig.ticks(5);
        assert_eq!((rig.fleet().as_str(), rig.service_state("web")), ("a1 a2 b0", ServiceState::Canary));
    }
}

#[test]
fn a_version_is_judged_only_while_it_has_instances_and_a_server() {
    let mut rig = Rig::with_cores(4);
    rig.deploy(&web("a", ""));
    rig.apply(&web("b", "upgrade: {deadline: 5s}"));
    rig.now = rig.now + neap_spec::Period::seconds(3600);
    rig.restart();
    rig.ticks(3);
    assert_eq!(rig.fleet(), "b0");
    rig.deploy(&web("bad", "idle: 1h, upgrade: {deadline: 5s}"));
    rig.pass("1d");
    rig.act(|core, _, now| core.use_service(&path("web"), now));
    rig.ticks(9);
    assert_eq!((rig.fleet().as_str(), rig.failure().rolled_back_to), ("b0", Some(2)));
}

#[test]
fn a_rollback_takes_no_port_of_anothers_opens_nothing_and_needs_nothing_that_is_gone() {
    let (mut rig, open) = (Rig::with_cores(4), "run: [a], public: true, ports: {http: {listen: 5000}}");
    rig.deploy(&format!(
        "{{kind: Service, name: db, run: [db]}}\n---\n{{kind: Service, name: web, after: db, {open}}}"
    ));
    rig.apply(&web("bad", "upgrade: {deadline: 5s}"));
    let other = format!("{{kind: Service, name: other, {open}}}");
    assert!(rig.try_apply(&other).unwrap_err().to_string().contains("port 5000 is taken"));
    rig.act(|core, _, now| core.delete_definition(&path("db"), now));
    rig.ticks(9);
    let service = rig.core.catalog().definitions[&path("web")].manifest.as_service().unwrap();
    assert!(rig.fleet() == "a0" && !service.public && service.after.is_empty());
    rig.apply(&other);
}

const HOSTS: &str = "{kind: Nodes, name: host, count: 3, cpu: 4, memory: 16Gi}";

#[test]
fn v1_one_a_host_with_no_spare_is_explained_and_the_rule_spans_versions() {
    let mut rig = Rig::with_nodes(HOSTS);
    let refusal = rig.try_apply(&web("a", "instances: 3, placement: {unique: node}")).unwrap_err();
    assert!(
        refusal.to_string().contains("leaves places for 3 instances, and all 3 must stay healthy"),
        "{refusal}"
    );
    let fields = "instances: 3, placement: {unique: node}, upgrade: {min_healthy: 2}";
    rig.deploy(&web("a", fields));
    rig.apply(&web("b", fields));
    for _ in 0..12 {
        let nodes = rig.nodes_of("web");
        assert!(nodes.len() >= 2 && BTreeSet::from_iter(&nodes).len() == nodes.len(), "{nodes:?}");
        rig.tick();
    }
    assert_eq!(rig.fleet(), "b0 b1 b2");
}

#[test]
fn v2_an_upgrade_waits_for_a_vanished_node_only_so_long_and_says_what_it_did() {
    let mut rig = Rig::with_nodes(HOSTS);
    let fields = "instances: 2, stateful: true, placement: {unique: node}, upgrade: {deadline: 1m}";
    rig.deploy(&web("a", fields));
    let lost = rig.instance("a0");
    let node = rig.nodes.iter().find(|node| node.spec.name == rig.attempt(lost).node).unwrap().clone();
    rig.apply(&web("b", fields));
    rig.report(Report::Node(Node { is_closed: true, silent_since: Some(rig.now), ..node }));
    rig.pass("1m");
    assert_eq!((rig.fleet().as_str(), rig.service_state("web")), ("a0- a1", ServiceState::Failed));
    assert!(rig.failure().cause.contains("does not answer, and with `on_lost: wait` it is not replaced"));
    rig.end(lost, None, Some(Cause::Lost));
    let note = rig.core.service_status(&path("web"), rig.now).unwrap().record.note.clone();
    assert!(note.unwrap().starts_with("instance 0 was given up, and is replaced"));
    rig.ticks(8);
    assert_eq!((rig.fleet().as_str(), rig.service_state("web")), ("b0 b1", ServiceState::Ready));
}

#[test]
fn v3_an_instance_keeps_its_volume_and_ports_until_its_data_is_deleted_by_name() {
    let mut rig = Rig::with_cores(4);
    let (fields, names) =
        ("instances: 2, stateful: true", ["NEAP_DATA", "PORT", "NEAP_PEERS", "NEAP_INSTANCE"]);
    rig.deploy(&web("a", fields));
    let first = names.map(|name| rig.env("a1", name));
    assert_eq!(
        (rig.env("a1", "NEAP_START").as_str(), first[2].as_str()),
        ("first", "127.0.0.1:1,127.0.0.1:2")
    );
    let changes: [&dyn Fn(&mut Rig); 4] = [
        &|rig| rig.crash("a1"),
        &Rig::reboot,
        &|rig| {
            rig.scale(0);
            rig.ticks(2);
            rig.scale(2);
        },
        &|rig| {
            rig.act(|core, _, now| core.delete_definition(&path("web"), now));
            rig.ticks(2);
            rig.restart();
            assert_eq!(rig.service_state("web"), ServiceState::Deleted);
            rig.apply(&web("a", fields));
        },
    ];
    for change in changes {
        change(&mut rig);
        rig.ticks(5);
        assert_eq!(
            (names.map(|name| rig.env("a1", name)), rig.env("a1", "NEAP_START")),
            (first.clone(), "recovery".into())
        );
    }
    rig.deploy(&web("b", fields));
    assert_eq!(
        (names.map(|name| rig.env("b1", name)), &rig.removals[..]),
        (first, &[Removal::AllButData][..])
    );
    rig.act(|core, _, now| {
        core.delete_definition(&path("web"), now);
        core.delete_volumes(&path("web"));
    });
    rig.ticks(2);
    assert_eq!(rig.removals[1..], [Removal::All]);
    rig.apply(&web("b", fields));
    assert_eq!(rig.env("b1", "NEAP_START"), "first");
}

#[test]
fn a_service_waits_for_those_it_needs_and_one_on_demand_sleeps_with_them() {
    let mut rig = Rig::with_cores(4);
    let database = "{kind: Service, name: db, run: [db], ports: [http], idle: 10s}";
    rig.deploy(&format!("{database}\n---\n{}", web("a", "after: db, idle: 30s")));
    assert_eq!((rig.fleet().as_str(), rig.service_state("web")), ("", ServiceState::Idle));
    rig.act(|core, _, now| core.use_service(&path("web"), now));
    assert_eq!(
        (rig.fleet().as_str(), rig.waiting("web").as_str()),
        ("db0?", "it waits for default/db to be ready")
    );
    rig.ticks(29);
    assert_eq!(rig.fleet(), "a0 db0");
    rig.ticks(12);
    assert_eq!(rig.fleet(), "");
}

/// Whatever happens in which order, no move of Neap's own breaks the bounds, and it ends up as it should.
#[test]
fn upgrades_keep_their_bounds_among_crashes_restarts_and_changes_of_mind() {
    for seed in 0..100 {
        let (mut random, mut rig) = (fastrand::Rng::with_seed(seed), Rig::with_cores(32));
        let count = random.u32(2..6);
        let (surplus, is_stateful) = (random.u32(0..3), random.bool());
        let surplus = if is_stateful { 0 } else { surplus };
        let least = random.u32(0..count + u32::from(surplus > 0));
        let fields = format!(
            "instances: {count}, stateful: {is_stateful}, upgrade: {{min_healthy: {least}, max_surplus: {surplus}}}"
        );
        rig.deploy(&web("a", &fields));
        let ready = |rig: &Rig| {
            let ready = rig.running.keys().filter(|id| rig.is_ready(**id));
            ready.map(|id| rig.attempt(*id).index).collect::<BTreeSet<_>>().len() as u32
        };
        for _ in 0..80 {
            let (mut before, any) = (ready(&rig), random.choice(rig.running.keys().copied()));
            match (random.u32(..12), any) {
                (0, _) => rig.apply(&web(random.choice(["a", "b", "c"]).unwrap(), &fields)),
                (1, Some(id)) => {
                    before = before.saturating_sub(1);
                    rig.end(id, Some(1), None);
                }
                (2, _) => rig.restart(),
                (3, _) => rig.finish_drains(),
                (4, _) => rig.obey_stops(),
                (5..9, Some(id)) => rig.pass_check(id),
                _ => rig.pass("600ms"),
            }
            let indexes: BTreeSet<_> = rig.running.keys().map(|id| rig.attempt(*id).index).collect();
            assert!(ready(&rig) >= before.min(least), "seed {seed}: {} of {fields}", rig.fleet());
            assert!(
                rig.running.len() <= indexes.len() + surplus as usize,
                "seed {seed}: {} of {fields}",
                rig.fleet()
            );
        }
        rig.apply(&web("z", &fields));
        rig.ticks(60);
        let expected: Vec<_> = (0..count).map(|index| format!("z{index}")).collect();
        assert_eq!(
            (rig.fleet(), rig.service_state("web")),
            (expected.join(" "), ServiceState::Ready),
            "seed {seed}"
        );
        assert_eq!(rig.runs().iter().filter(|run| !run.state.has_ended()).count(), 1, "seed {seed}");
    }
}
