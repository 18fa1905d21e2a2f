//! What is old goes, and what is in use stays.

use std::fs::File;
use std::time::{Duration, SystemTime};

use crate::harness::{Neap, gate, until};

#[test]
fn directories_logs_and_runs_go_in_turn_but_nothing_that_is_in_use() {
    let neap = Neap::with_settings("{cpu: 4, retention: {directories: 1s, logs: forever, runs: forever}}");
    let upload = |word: &str| neap.home.join("blobs").join(neap_blobs::digest_of(word).as_str());
    ["kept", "stray"].iter().for_each(|word| neap.write(word, word));
    neap.apply("{kind: Job, name: rare, run: cat kept, files: kept, schedule: {every: 1d, end: 2026-12-31}}")
        .expect(0);
    neap.write("applied.yaml", "{kind: Job, name: b, run: x, files: stray}");
    neap.ok("apply --dry-run applied.yaml");
    let steps = format!(
        "make: {{run: echo data > out, outputs: out}}, child: {{workflow: rare}}, use: {{after: [make, child], run: '{}; cat out'}}",
        gate("go")
    );
    let live = neap.submit(&format!("{{kind: Workflow, name: live, steps: {{{steps}}}}}"));
    neap.ok("backfill rare --from 2026-12-01 --to 2026-12-02");
    neap.run("{kind: Workflow, name: w, steps: {make: {run: echo data > out, outputs: out}, use: {after: make, run: 'cat out; test -e $HERE/go'}}}").expect(1);
    until(|| !neap.home.join("tasks/r5-1").exists());
    assert_eq!(neap.ok("logs r5 use"), "data\n");

    neap.ok("server stop");
    for word in ["kept", "stray"] {
        File::open(upload(word))
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(90_000))
            .unwrap();
    }
    neap.write("home/config.yaml", "{cpu: 4, retention: {logs: 1s}}");
    until(|| neap.ok("logs r5").is_empty() && !upload("stray").exists());
    assert!(upload("kept").exists() && neap.ok("logs r2") == "kept");
    neap.ok("server stop");
    neap.write("home/config.yaml", "{cpu: 4, retention: {runs: 1s}}");
    let ids = || {
        neap.json("get runs")
            .as_array()
            .unwrap()
            .iter()
            .map(|run| run["id"].as_str().unwrap().to_string())
            .collect::<Vec<_>>()
    };
    until(|| ids() == ["r4", "r2", "r1"]);
    assert!(
        neap.home
            .join("tasks")
            .read_dir()
            .unwrap()
            .flatten()
            .any(|task| task.path().join("work/out").exists())
    );
    neap.ok("server stop");
    neap.write("home/config.yaml", "cpu: 4");
    neap.write("go", "");
    neap.ok(&format!("wait {live}"));
}
