//! The `values` that a task leaves, as far as its stored attempt.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Neap, gate, kill, until};
use crate::tenant::as_root;

/// Those of a run's first attempt, in the database of this home.
pub fn stored_values(home: &Path, run: &str) -> Value {
    fn find(record: &Value) -> Option<&Value> {
        record.get("values").or_else(|| record.as_object()?.values().find_map(find))
    }
    let database = rusqlite::Connection::open(home.join("neap.db")).unwrap();
    let query = "SELECT record FROM attempts WHERE run = CAST(?1 AS INTEGER) AND serial = 1";
    let record: String = database.query_row(query, [&run[1..]], |row| row.get(0)).unwrap();
    find(&serde_json::from_str(&record).unwrap()).cloned().unwrap_or_default()
}

fn job(script: &str) -> String {
    json!({"kind": "Job", "name": "a", "values": ["rows", "regions"], "run": script, "env": {"DB": {"secret": "db"}}})
        .to_string()
}

#[test]
fn values_are_trimmed_and_stored_even_if_the_server_was_away() {
    let neap = Neap::new();
    neap.call_with_input("secret set db", "hunter2").expect(0);
    let write = r"printf '\357\273\277 42\r\n' > rows; printf 'north\n東\n' > regions";
    let run = neap.submit(&job(&format!("touch $HERE/begun; {}; {write}; touch $HERE/done", gate("go"))));
    until(|| neap.path("begun").exists());
    kill(neap.server_pid());
    neap.write("go", "");
    until(|| neap.path("done").exists());
    neap.ok(&format!("wait {run}"));
    assert_eq!(stored_values(&neap.home, &run), json!({"rows": "42", "regions": "north\n東"}));
}

#[test]
fn a_value_that_cannot_be_used_fails_its_attempt() {
    let neap = Neap::new();
    neap.call_with_input("secret set db", "hunter2").expect(0);
    let cases = [
        ("true", "it did not write its value `rows`"),
        ("ln -s $NEAP_HOME/token rows", "must be a plain file"),
        ("mkfifo rows", "must be a plain file"),
        (r"printf '\377' > rows", "`rows` is not UTF-8"),
        (r"printf 'a\0b' > rows; touch regions", "`rows` holds a NUL"),
        ("yes | head -c 40000 | tee rows > regions", "more than 64 KiB together"),
        ("touch rows; echo user:$DB > regions", "`regions` holds one of its secrets"),
    ];
    for (number, (script, message)) in (1..).zip(cases) {
        neap.run(&job(script)).expect(1).says(message);
        assert_eq!(neap.attempts(&format!("r{number}"))[0]["cause"], "outputs");
        assert_eq!(stored_values(&neap.home, &format!("r{number}")), Value::Null);
    }
    neap.run(&job("exit 3")).expect(1).says("exit code 3");
}

#[test]
fn a_tenants_value_is_read_with_its_own_rights() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let user = neap.tenant("retail", "nobody", "");
        user.run("{kind: Job, name: a, values: rows, run: echo 7 > rows}").expect(0);
        assert_eq!(stored_values(&neap.home, "r1"), json!({"rows": "7"}));
        let swap = format!("cd ..; mv work old; ln -s {} work", neap.home.display());
        user.run(&format!("{{kind: Job, name: a, values: token, run: '{swap}'}}"))
            .expect(1)
            .says("Permission denied");
    });
}
