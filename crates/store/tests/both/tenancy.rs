//! Users, tokens, secrets and the audit trail.

use neap_model::{AuditEntry, Changes, Secret, Tenancy, Token, User};
use neap_spec::{QueuePath, State, Time};
use neap_store::{AuditFilter, REFUSALS_KEPT, Store};
use serde_json::{from_value, json};

use crate::databases::Database;
use crate::{creating, history};

fn entry(user: Option<&str>, queue: Option<&str>, is_refused: bool, target: impl ToString) -> AuditEntry {
    let (user, queue) = (user.map(|user| user.parse().unwrap()), queue.map(|queue| queue.parse().unwrap()));
    AuditEntry {
        at: Time(1),
        user,
        action: "do".into(),
        target: target.to_string(),
        queue,
        is_refused,
        detail: None,
    }
}

fn targets(store: &mut Store, filter: AuditFilter) -> Vec<String> {
    store.audit(&filter, 10_000).unwrap().into_iter().map(|(_, entry)| entry.target).collect()
}

pub fn users_tokens_and_secrets_are_loaded_as_committed(database: &Database) {
    let time = "2027-01-02T08:30:00Z";
    let user: User = from_value(json!({"name": "安", "groups": ["etl"], "is_admin": false})).unwrap();
    let token: Token =
        from_value(json!({"hash": "ab".repeat(32), "user": "安", "created_at": time, "expires_at": time}))
            .unwrap();
    let sealed = json!({"key_id": "01", "nonce": "02", "ciphertext": "03"});
    let secret: Secret =
        from_value(json!({"path": "a/db", "sealed": sealed, "set_by": "安", "set_at": time})).unwrap();
    let mut store = Store::open(&database.location).unwrap();
    let mut changes = Changes::default();
    changes.tenancy.users.insert(user.name.clone(), Some(user.clone()));
    changes.tenancy.tokens.insert(token.hash.clone(), Some(token.clone()));
    changes.tenancy.secrets.insert(secret.path.clone(), Some(secret.clone()));
    store.commit(&changes).unwrap();
    let mut expected = Tenancy { users: vec![user], tokens: vec![token.clone()], secrets: vec![secret] };
    assert_eq!(store.load().unwrap().tenancy, expected);

    changes.tenancy.tokens.insert(token.hash, None);
    store.commit(&changes).unwrap();
    expected.tokens.clear();
    assert_eq!(store.load().unwrap().tenancy, expected);
}

pub fn the_audit_trail_is_filtered_and_shares_its_changes_fate(database: &Database) {
    let mut store = Store::open(&database.location).unwrap();
    let mut runs = [history(1, "a/x", State::Running), history(2, "a/x", State::Running)];
    runs[1].run.key = runs[0].run.key.clone();
    let mut doomed = creating(&runs);
    doomed.tenancy.audit.push(entry(Some("ann"), Some("a"), false, "lost"));
    assert!(store.commit(&doomed).is_err());

    let mut changes = Changes::default();
    changes.tenancy.audit = vec![
        entry(Some("ann"), Some("a/b"), false, 1),
        entry(Some("bob"), Some("ab"), false, 2),
        entry(None, None, true, 3),
        entry(Some("bob"), Some("a"), true, 4),
    ];
    store.commit(&changes).unwrap();
    let within = |tops: Vec<QueuePath>| AuditFilter { within: Some(tops), ..AuditFilter::default() };
    let many = (0..2000).map(|number| format!("q{number}")).chain(["a".into()]);
    assert_eq!(targets(&mut store, AuditFilter::default()), ["4", "3", "2", "1"]);
    assert_eq!(targets(&mut store, within(many.map(|top| top.parse().unwrap()).collect())), ["4", "1"]);
    assert_eq!(targets(&mut store, within(Vec::new())), [""; 0]);
    let newest = store.audit(&AuditFilter::default(), 1).unwrap()[0].0;
    let older = AuditFilter { user: "bob".parse().ok(), before: Some(newest), ..AuditFilter::default() };
    assert_eq!(targets(&mut store, older), ["2"]);
}

pub fn only_the_latest_refusals_of_each_user_are_kept(database: &Database) {
    let mut store = Store::open(&database.location).unwrap();
    let mut changes = Changes::default();
    let others = [entry(Some("bob"), None, false, "allowed"), entry(Some("ann"), None, true, "ann's")];
    let flood = (0..REFUSALS_KEPT + 5).map(|number| entry(Some("bob"), None, true, number));
    changes.tenancy.audit = others.into_iter().chain(flood).collect();
    store.commit(&changes).unwrap();
    assert_eq!(targets(&mut store, AuditFilter::default())[REFUSALS_KEPT - 1..], ["5", "ann's", "allowed"]);
}
