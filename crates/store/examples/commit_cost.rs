//! Prints the median time of a commit of new attempts: `commit_cost postgres://…`, in an empty database, or
//! `commit_cost FILE` for SQLite.

use std::time::{Duration, Instant};

use neap_model::{Attempt, Changes};
use neap_store::{Location, Store};
use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let place = std::env::args().nth(1).ok_or("name a database")?;
    let location = if place.contains("://") {
        Location::Postgres(place.parse()?)
    } else {
        Location::Sqlite(place.into())
    };
    let mut store = Store::open(&location)?;
    let time = "2027-01-02T08:30:00.000001Z";
    let mut attempt: Attempt = serde_json::from_value(json!({
        "id": {"run": "r1", "serial": 0}, "step": 0, "step_name": "a", "index": 0, "number": 1, "faults": 0,
        "node": "local", "session": 7, "resources": {"cpu": "1", "memory": "128Mi"}, "admitted_at": time,
        "phase": {"running": {"at": time, "pid": 42}},
    }))?;
    for size in [1, 100, 1000] {
        let mut times = Vec::<Duration>::new();
        for _ in 0..101 {
            let mut changes = Changes::default();
            for _ in 0..size {
                attempt.id.serial += 1;
                changes.attempts.insert(attempt.id, attempt.clone());
            }
            let started = Instant::now();
            store.commit(&changes)?;
            times.push(started.elapsed());
        }
        times.sort();
        println!("{size:>5} attempts: {:.2?}", times[times.len() / 2]);
    }
    Ok(())
}
