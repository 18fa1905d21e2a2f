//! Copying SQLite into PostgreSQL.

use neap_model::{AuditEntry, Changes};
use neap_spec::{RunId, State, Time};
use neap_store::{AuditFilter, Coordinator, Copied, Location, Result, Store};

use crate::databases::Database;
use crate::{creating, history};

fn noting(target: &str) -> Changes {
    let mut changes = Changes::default();
    changes.tenancy.audit.push(AuditEntry {
        at: Time(1),
        user: None,
        action: "stop".into(),
        target: target.into(),
        queue: None,
        is_refused: false,
        detail: None,
    });
    changes
}

/// With more attempts than are checked in one page.
fn filled() -> (Database, Store) {
    let database = Database::sqlite();
    let mut store = Store::open(&database.location).unwrap();
    let runs: Vec<_> =
        (1..=400).map(|id| history(id, "小売/x", [State::Failed, State::Running][id as usize % 2])).collect();
    let deleting = Changes { deleted_runs: [RunId(400)].into(), ..Changes::default() };
    [creating(&runs), deleting, noting("one"), noting("two")]
        .iter()
        .for_each(|changes| store.commit(changes).unwrap());
    (database, store)
}

fn copy(from: &Database, to: &Database) -> Result<Copied> {
    let (Location::Sqlite(file), Location::Postgres(url)) = (&from.location, &to.location) else { panic!() };
    neap_store::copy(file, url, &[("colour", "red".into())])
}

#[test]
fn all_is_copied_and_ids_go_on_where_they_were() {
    let ((from, mut source), to) = (filled(), Database::postgres());
    let copied = copy(&from, &to).unwrap();
    assert!(copied.rows.contains(&("attempts".into(), 1197)));

    let mut target = Store::open(&to.location).unwrap();
    let [before, after] = [&mut source, &mut target].map(|store| {
        store.commit(&noting("three")).unwrap();
        (
            store.load().unwrap(),
            store.history(RunId(2)).unwrap(),
            store.audit(&AuditFilter::default(), 9).unwrap(),
        )
    });
    assert!(before == after && after.0.last_run == 400 && after.2.len() == 3);
    let Location::Postgres(url) = &to.location else { panic!() };
    let mut coordinator = Coordinator::connect(url).unwrap();
    assert_eq!(
        (coordinator.id().unwrap(), coordinator.fact("colour").unwrap()),
        (copied.id, Some("red".into()))
    );
    assert!(copy(&from, &to).unwrap_err().to_string().contains("not empty"));
}

#[test]
fn a_copy_that_reads_back_otherwise_leaves_the_database_empty() {
    let ((from, _), to) = (filled(), Database::postgres());
    to.execute(
        "CREATE FUNCTION garble() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.step = 9; RETURN NEW; END $$;
         CREATE FUNCTION plant() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
             IF to_regclass('steps') IS NOT NULL THEN
                 CREATE OR REPLACE TRIGGER garble BEFORE INSERT ON steps FOR EACH ROW WHEN (NEW.run = 7) EXECUTE FUNCTION garble();
             END IF;
         END $$;
         CREATE EVENT TRIGGER plant ON ddl_command_end WHEN TAG IN ('CREATE TABLE') EXECUTE FUNCTION plant()",
    );
    assert_eq!(
        copy(&from, &to).unwrap_err().to_string(),
        "the table `steps` did not read back as it was sent"
    );
    to.execute("DROP EVENT TRIGGER plant");
    copy(&from, &to).unwrap();
}
