//! Every test of the store runs on SQLite and on a real PostgreSQL, but for those of what only PostgreSQL has.

mod databases;
mod moving;
mod postgres_server;
mod replicas;
mod schedules;
mod spark;
mod tenancy;

use std::sync::Arc;

use databases::Database;
use neap_model::{Attempt, AttemptId, Changes, Definition, Phase, Plan, Run, RunHistory, Snapshot};
use neap_spec::{Manifest, ManifestFile, Queue, RunId, State, Time};
use neap_store::{Error, FORMAT, RunFilter, Store};
use schedules::*;
use serde_json::{from_value, json};
use spark::*;
use tenancy::*;

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod sqlite { $(#[test] fn $test() { super::$test(&super::Database::sqlite()) })* }
        mod postgres { $(#[test] fn $test() { super::$test(&super::Database::postgres()) })* }
    };
}
on_both!(
    live_state_is_loaded_as_it_was_committed,
    runs_are_filtered_and_paged,
    a_quiet_tree_of_queues_is_found_behind_a_busy_one,
    a_failed_commit_stores_nothing,
    a_deleted_runs_id_is_not_used_again,
    a_newer_format_is_refused,
    a_very_large_commit_is_stored_whole_or_not_at_all,
    the_longest_path_is_stored_and_replaced,
    runtimes_clusters_and_spark_plans_are_loaded_as_committed,
    cursors_versions_and_notices_are_kept_until_they_are_deleted,
    runs_are_found_by_due_time_and_by_age,
    users_tokens_and_secrets_are_loaded_as_committed,
    the_audit_trail_is_filtered_and_shares_its_changes_fate,
    only_the_latest_refusals_of_each_user_are_kept,
);

fn manifest() -> Manifest {
    let text =
        "{kind: Workflow, name: 日次, steps: {a: {run: \"'; DROP TABLE runs; --\"}, b: {run: x, after: a}}}";
    ManifestFile::parse(text.as_bytes()).manifests.remove(0).1
}

/// Records are written as they are stored, so that a change to the format shows here.
fn history(id: u64, path: &str, state: State) -> RunHistory {
    let (queue, name) = path.rsplit_once('/').unwrap();
    let (id, time, size) =
        (RunId(id), "2027-01-02T08:30:00.000001Z", json!({"cpu": "0.5", "memory": "128Mi"}));
    let run: Run = from_value(json!({
        "id": id, "name": name, "queue": queue, "user": "ann", "state": state, "created_at": time, "key": format!("key of {id}"),
    }))
    .unwrap();
    let plan: Plan = from_value(json!({
        "workflow": manifest().to_workflow(), "params": {"p": "1"}, "uploads": {}, "caller": {}, "ceiling": size, "default_task": {},
        "identity": {"tenant": "a", "account": {"name": "etl", "uid": 900, "gid": 900, "groups": [900]}},
    }))
    .unwrap();
    let attempt = |serial: u32| -> Attempt {
        from_value(json!({
            "id": {"run": id, "serial": serial}, "step": 0, "step_name": "a", "index": 0, "number": serial, "faults": 0,
            "node": "local", "session": 7, "resources": size, "admitted_at": time,
            "phase": {"running": {"at": time, "pid": 42}},
        }))
        .unwrap()
    };
    RunHistory {
        run,
        plan: plan.into(),
        steps: vec![from_value(json!({"state": "running", "items": ["north"]})).unwrap(), Default::default()],
        attempts: (1..=3).map(attempt).collect(),
    }
}

fn creating(histories: &[RunHistory]) -> Changes {
    let mut changes = Changes::default();
    for RunHistory { run, plan, steps, attempts } in histories {
        changes.runs.insert(run.id, run.clone());
        changes.plans.insert(run.id, plan.clone());
        changes.steps.insert((run.id, 0), (plan.workflow.step(0).0.clone(), steps[0].clone()));
        changes.attempts.extend(attempts.iter().map(|attempt| (attempt.id, attempt.clone())));
    }
    changes
}

fn live_state_is_loaded_as_it_was_committed(database: &Database) {
    let mut store = Store::open(&database.location).unwrap();
    let [mut live, done] = [history(1, "a/x", State::Running), history(2, "a/x", State::Succeeded)];
    let [kept, dropped] = ["kept", "dropped"].map(|name| Queue::named(name.parse().unwrap()));
    let definition = Definition {
        manifest: manifest(),
        uploads: Default::default(),
        version: 3,
        applied_at: Time(5),
        applied_by: neap_spec::Name::owner(),
        set: None,
    };
    let mut changes = creating(&[live.clone(), done.clone()]);
    changes.queues.extend([&kept, &dropped].map(|queue| (queue.name.clone(), Some(queue.clone()))));
    changes.definitions.insert(manifest().path().unwrap(), Some(Arc::new(definition.clone())));
    let pool: neap_spec::Pool =
        from_value(json!({"name": "night", "open": {"hours": ["22:00-07:00"], "zone": "Asia/Shanghai"}}))
            .unwrap();
    changes.pools.insert(pool.name.clone(), Some(pool.clone()));
    changes.cordons.insert(pool.name.clone(), true);
    changes.durations.extend([(u64::MAX, Some(neap_spec::Period(5))), (1, Some(neap_spec::Period(6)))]);
    let Attempt { id: first, node, session, .. } = live.attempts[0].clone();
    let booking = neap_model::Booking { first, step: 0, indexes: 3..9, node, session, made_at: Time(7) };
    changes.bookings.extend([0, 1].map(|step| ((first.run, step), Some(booking.clone()))));
    store.commit(&changes).unwrap();

    (live.attempts[1].phase, live.steps[0].state, live.run.started_at) =
        (Phase::Admitted, State::Failed, Some(Time(9)));
    let mut changes = Changes { plans: Default::default(), ..creating(&[live.clone()]) };
    changes.queues.insert(dropped.name, None);
    changes.durations.insert(1, None);
    changes.bookings.insert((first.run, 1), None);
    store.commit(&changes).unwrap();

    let mut store = Store::open(&database.location).unwrap();
    let expected = Snapshot {
        queues: vec![kept],
        definitions: vec![definition],
        cordoned: vec![pool.name.clone()],
        pools: vec![pool],
        durations: vec![(u64::MAX, neap_spec::Period(5))],
        runs: vec![live],
        bookings: vec![booking],
        last_run: 2,
        ..Snapshot::default()
    };
    assert_eq!(store.load().unwrap(), expected);
    assert_eq!(store.history(RunId(2)).unwrap(), Some(done));
    assert_eq!(store.run_with_key("key of r2").unwrap(), Some(RunId(2)));
    assert_eq!(store.run_with_key("another").unwrap(), None);
    let page = store.attempts(RunId(2), 1, 1).unwrap();
    assert_eq!(
        page.iter().map(|attempt| attempt.id).collect::<Vec<_>>(),
        [AttemptId { run: RunId(2), serial: 2 }]
    );
}

fn runs_are_filtered_and_paged(database: &Database) {
    let mut store = Store::open(&database.location).unwrap();
    let runs = [
        ("小売/x", State::Failed),
        ("小売/etl/x", State::Running),
        ("小売2/x", State::Failed),
        ("%/y", State::Failed),
    ];
    let runs: Vec<_> = (1..).zip(runs).map(|(id, (path, state))| history(id, path, state)).collect();
    store.commit(&creating(&runs)).unwrap();
    let mut ids =
        |filter, limit| store.runs(&filter, limit).unwrap().iter().map(|run| run.id.0).collect::<Vec<_>>();
    let in_queue = |queue: &str| RunFilter { queue: queue.parse().ok(), ..RunFilter::default() };
    assert_eq!(ids(RunFilter::default(), 3), [4, 3, 2]);
    assert_eq!(ids(RunFilter { before: Some(RunId(2)), ..RunFilter::default() }, 3), [1]);
    assert_eq!(ids(in_queue("小売"), 9), [2, 1]);
    assert_eq!(ids(in_queue("%"), 9), [4]);
    assert_eq!(ids(RunFilter { is_exact: true, ..in_queue("小売") }, 9), [1]);
    assert_eq!(
        ids(RunFilter { name: "x".parse().ok(), state: Some(State::Failed), ..RunFilter::default() }, 9),
        [3, 1]
    );
}

fn a_quiet_tree_of_queues_is_found_behind_a_busy_one(database: &Database) {
    let mut store = Store::open(&database.location).unwrap();
    let long = ["長".repeat(120), "b".repeat(79)].join("/");
    let (beneath, beside) = (format!("{long}/c/x"), format!("{long}c/x"));
    let quiet = ["a/b/x", "a/x", "a/c/d/x", "a-b/x", "a/b/x", "a0/x", &beneath, &beside];
    let paths = quiet.into_iter().chain(std::iter::repeat_n("busy/x", 100));
    store
        .commit(&creating(
            &(1..).zip(paths).map(|(id, path)| history(id, path, State::Failed)).collect::<Vec<_>>(),
        ))
        .unwrap();
    let mut ids = |tops: &[&str], before: Option<u64>| {
        let within = Some(tops.iter().map(|top| top.parse().unwrap()).collect());
        let runs =
            store.runs(&RunFilter { within, before: before.map(RunId), ..RunFilter::default() }, 3).unwrap();
        runs.iter().map(|run| run.id.0).collect::<Vec<_>>()
    };
    assert_eq!(
        [ids(&["a"], None), ids(&["a"], Some(2)), ids(&[&long, "a0"], None)],
        [vec![5, 3, 2], vec![1], vec![7, 6]]
    );
}

fn a_failed_commit_stores_nothing(database: &Database) {
    let mut store = Store::open(&database.location).unwrap();
    let mut runs = [history(1, "a/x", State::Running), history(2, "a/x", State::Running)];
    runs[1].run.key = runs[0].run.key.clone();
    assert!(store.commit(&creating(&runs)).is_err());
    assert_eq!(store.load().unwrap(), Snapshot::default());
    runs.iter_mut().for_each(|history| history.run.key = None);
    store.commit(&creating(&runs)).unwrap();
    assert_eq!(store.load().unwrap().runs, runs);
}

fn a_very_large_commit_is_stored_whole_or_not_at_all(database: &Database) {
    let mut store = Store::open(&database.location).unwrap();
    let mut runs: Vec<_> = (1..=2200).map(|id| history(id, "a/x", State::Running)).collect();
    let key = runs[2199].run.key.replace("key of r1".into());
    assert!(store.commit(&creating(&runs)).is_err());
    assert_eq!(store.load().unwrap(), Snapshot::default());
    runs[2199].run.key = key;
    store.commit(&creating(&runs)).unwrap();
    assert!(store.load().unwrap().runs == runs);
}

fn the_longest_path_is_stored_and_replaced(database: &Database) {
    use neap_spec::limits::{NAME_CHARS, QUEUE_DEPTH};
    // Scattered, so that PostgreSQL cannot compress it.
    let letter = |at: usize| char::from_u32(0x4e00 + (at * at * 7919 % 20_000) as u32).unwrap();
    let name = |level: usize| (0..NAME_CHARS).map(|at| letter(level * NAME_CHARS + at)).collect::<String>();
    let queue = Queue::named((0..QUEUE_DEPTH).map(name).collect::<Vec<_>>().join("/").parse().unwrap());
    let changes =
        Changes { queues: [(queue.name.clone(), Some(queue.clone()))].into(), ..Changes::default() };
    let mut store = Store::open(&database.location).unwrap();
    (0..2).for_each(|_| store.commit(&changes).unwrap());
    assert_eq!(store.load().unwrap().queues, [queue]);
}

fn a_deleted_runs_id_is_not_used_again(database: &Database) {
    let mut store = Store::open(&database.location).unwrap();
    store.commit(&creating(&[history(1, "a/x", State::Failed), history(2, "a/x", State::Failed)])).unwrap();
    for id in [2, 1, 99] {
        store.commit(&Changes { deleted_runs: [RunId(id)].into(), ..Changes::default() }).unwrap();
    }
    assert_eq!(store.load().unwrap().last_run, 2);
    assert_eq!((store.history(RunId(2)).unwrap(), store.attempts(RunId(2), 0, 9).unwrap()), (None, vec![]));
}

fn a_newer_format_is_refused(database: &Database) {
    Store::open(&database.location).unwrap();
    database.execute("UPDATE meta SET value = value + 1 WHERE name = 'format'");
    let bytes = || {
        if let neap_store::Location::Sqlite(path) = &database.location {
            std::fs::read(path).ok()
        } else {
            None
        }
    };
    let before = bytes();
    for _ in 0..2 {
        assert!(
            matches!(Store::open(&database.location), Err(Error::NewerFormat { found }) if found == FORMAT + 1)
        );
    }
    assert!(bytes() == before);
}
