//! What schedules, versions, notifications and retention keep in the store.

use std::collections::HashSet;
use std::sync::Arc;

use neap_model::{Changes, Cleared, Cursor, Definition, Notice, Run};
use neap_spec::{Digest, Due, Name, Occasion, RunId, State, Time};
use neap_store::Store;
use serde_json::{from_value, json};

use crate::databases::Database;
use crate::{creating, history, manifest};

fn digest(number: u32) -> Digest {
    format!("{number:064}").parse().unwrap()
}

pub fn cursors_versions_and_notices_are_kept_until_they_are_deleted(database: &Database) {
    let (mut store, path, run) = (
        Store::open(&database.location).unwrap(),
        manifest().path().unwrap(),
        history(1, "a/x", State::Failed),
    );
    let version = |version| {
        let uploads = from_value(json!({"a.py": [{"path": "a.py", "digest": digest(version)}]})).unwrap();
        Arc::new(Definition {
            manifest: manifest(),
            uploads,
            version,
            applied_at: Time(5),
            applied_by: Name::owner(),
            set: None,
        })
    };
    let cursor = Cursor { path: path.clone(), at: Time(7), is_paused: true };
    let (receiver, identity, attempt) =
        (Default::default(), run.plan.identity.clone(), run.attempts.first().cloned());
    let notice = Notice {
        run: run.run,
        occasion: Occasion::Failure,
        at: Time(9),
        receiver,
        identity,
        detail: None,
        attempt,
    };
    let mut changes = Changes { versions: (1..=102).map(version).collect(), ..Changes::default() };
    changes.cursors.insert(path.clone(), Some(cursor.clone()));
    changes.notices.insert((RunId(1), 0), Some(notice.clone()));
    store.commit(&changes).unwrap();
    assert_eq!(
        store.versions(&path).unwrap().into_iter().map(Arc::new).collect::<Vec<_>>(),
        changes.versions[2..]
    );
    assert_eq!((store.load().unwrap().cursors, store.notices().unwrap()), (vec![cursor], vec![notice]));
    let mut uploads = HashSet::from([1, 3, 102, 103].map(digest));
    store.keep_unnamed(&mut uploads).unwrap();
    assert_eq!(uploads, [1, 103].map(digest).into());

    let (definitions, cursors, notices) =
        ([(path.clone(), None)].into(), [(path.clone(), None)].into(), [((RunId(1), 0), None)].into());
    store.commit(&Changes { definitions, cursors, notices, ..Changes::default() }).unwrap();
    assert_eq!(
        (store.versions(&path).unwrap(), store.load().unwrap().cursors, store.notices().unwrap()),
        (vec![], vec![], vec![])
    );
}

pub fn runs_are_found_by_due_time_and_by_age(database: &Database) {
    let (mut store, path) =
        (Store::open(&database.location).unwrap(), "a/x".parse::<neap_spec::FullPath>().unwrap());
    let histories =
        [(1, "a/x", 30), (2, "a/x", 10), (3, "b/x", 20), (4, "a/x", 20)].map(|(id, path, time)| {
            let mut history = history(id, path, State::Succeeded);
            history.run.version = Some(1);
            (history.run.due, history.run.ended_at) = (Some(Due::at(Time(time))), Some(Time(time)));
            history
        });
    let mut changes = creating(&histories);
    changes.dropped_attempts.insert(histories[0].attempts[2].id);
    changes.cursors.insert(path.clone(), Some(Cursor { path: path.clone(), at: Time(0), is_paused: false }));
    store.commit(&changes).unwrap();
    let ids = |runs: Vec<Run>| runs.iter().map(|run| run.id.0).collect::<Vec<_>>();
    assert_eq!(ids(store.runs_due(&path, Time(11), Time(20)).unwrap()), [4]);
    assert_eq!(
        [&path, &"b/x".parse().unwrap()].map(|path| store.latest_due(path).unwrap()),
        [Some(RunId(1)), None]
    );
    assert_eq!([1, 2, 9].map(|run| store.last_serial(RunId(run)).unwrap()), [2, 3, 0]);
    assert_eq!(ids(store.ended_runs(Cleared::Nothing, (Time(0), RunId(0)), Time(30), 2).unwrap()), [2, 3]);
    assert_eq!(ids(store.ended_runs(Cleared::Nothing, (Time(20), RunId(3)), Time(30), 2).unwrap()), [4]);

    let runs = [(RunId(2), Run { cleared: Cleared::Logs, ..histories[1].run.clone() })].into();
    store.commit(&Changes { runs, ..Changes::default() }).unwrap();
    assert_eq!(ids(store.ended_runs(Cleared::Logs, (Time(0), RunId(0)), Time(99), 9).unwrap()), [2]);
}
