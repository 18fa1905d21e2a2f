//! Schedules on the real clock, backfills, and triggers.

use std::collections::BTreeSet;
use std::process::Command;

use neap_spec::Time;
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Neap, Outcome, gate, kill, signal, until};
use crate::tenant::as_root;

impl Neap {
    /// Of a job that is due each second and writes its due time to `file`: no second is lost, doubled or run twice.
    #[track_caller]
    pub fn assert_one_run_a_second(&self, name: &str, written: impl Fn() -> String) {
        self.ok(&format!("pause {name}"));
        until(|| self.runs_of(name).iter().all(|run| run["ended_at"].is_string()));
        let (runs, due) =
            (self.runs_of(name), |run: &Value| run["due_time"].as_str().unwrap().parse::<Time>().unwrap());
        assert!(runs.is_sorted_by(|one, next| due(one).0 + 1_000_000 == due(next).0), "{runs:?}");
        let ran: Vec<_> =
            runs.iter().filter(|run| run["state"] != "skipped").map(|run| due(run).plain()).collect();
        assert_eq!(written().lines().collect::<Vec<_>>(), ran);
    }
}

#[test]
fn a_schedule_gives_one_run_or_one_skip_for_each_due_time_across_crashes() {
    let neap = Neap::new();
    neap.apply("{kind: Job, name: tick, schedule: '* * * * * ?', run: 'echo $NEAP_DUE_TIME >> $HERE/ticks'}")
        .expect(0);
    for ticks in 1..=3 {
        until(|| neap.read("ticks").lines().count() >= ticks);
        kill(neap.server_pid());
        let killed_at = Time::now();
        until(|| Time::now().since(killed_at).as_secs_f64() > 1.1 * (ticks - 1) as f64);
        neap.ok("info");
    }
    neap.assert_one_run_a_second("tick", || neap.read("ticks"));
    let skipped = neap.runs_of("tick").into_iter().find(|run| run["state"] == "skipped").unwrap();
    let id = skipped["id"].as_str().unwrap();
    assert!(neap.ok(&format!("why {id}")).contains("missed while no server was up"));
    neap.call(&format!("wait {id}")).expect(1).says("skipped");
    neap.call(&format!("retry {id}")).expect(3).says("neap backfill default/tick --from");

    assert!(neap.ok("get jobs").contains("paused"));
    let ticks = neap.read("ticks");
    neap.ok("resume tick");
    until(|| neap.read("ticks") != ticks);
    assert_eq!(neap.json("schedule --next 2").as_array().unwrap().len(), 2);
}

#[test]
fn the_coming_times_of_a_file_are_shown_with_no_server() {
    let neap = Neap::untouched();
    neap.write(
        "a.yaml",
        "{kind: Job, name: a, run: x, files: gone.py, schedule: {cron: '30 2 * * *', zone: Europe/Berlin}}",
    );
    assert_eq!(
        neap.ok("schedule a.yaml --from 2027-03-27T01:30:00Z --next 2"),
        "2027-03-28T01:00:00Z\n2027-03-29T00:30:00Z\n"
    );
    assert_eq!(neap.json("schedule a.yaml --from 2027-10-31 --next 1")[0], "2027-10-31T00:30:00Z");
    neap.call("schedule a.yaml --from tomorrow").expect(2).says("not a date");
    assert!(!neap.home.exists());
}

#[test]
fn a_backfill_shows_its_progress_skips_what_succeeded_and_can_be_called_off() {
    let neap = Neap::new();
    let script = format!(
        "echo $NEAP_DATE >> $HERE/days; test ! -e $HERE/hold || {}; test ! -e $HERE/$NEAP_DATE",
        gate("never")
    );
    neap.apply(&format!("{{kind: Job, name: day, schedule: {{cron: '0 1 * * *', zone: Asia/Tokyo, end: 2026-12-31}}, run: '{script}'}}")).expect(0);
    let range = "backfill day --from 2026-12-01 --to 2026-12-03";
    assert_eq!(neap.ok(&format!("{range} --dry-run")).matches("would run").count(), 3);
    neap.write("2026-12-02", "");
    neap.call(range).expect(1).says("2026-12-03 01:00:00  r3 succeeded").says("1 of 3 did not succeed: r2");
    std::fs::remove_file(neap.path("2026-12-02")).unwrap();
    neap.call(range).expect(0).says("1 due time to run; 2 had succeeded");
    assert_eq!(neap.read("days"), "2026-12-01\n2026-12-02\n2026-12-03\n2026-12-02\n");

    neap.write("hold", "");
    let backfill = neap.spawn(&format!("{range} --rerun --newest-first"));
    until(|| neap.read("days").ends_with("2026-12-03\n"));
    signal(backfill.id(), Signal::INT);
    Outcome::from(backfill.wait_with_output().unwrap()).expect(1).says("cancelled 3 runs");
    until(|| neap.runs_of("day")[4..].iter().all(|run| run["state"] == "cancelled"));
    assert_eq!(neap.read("days").lines().count(), 5);
}

#[test]
fn triggers_with_one_key_are_one_run_for_the_due_time_that_they_name() {
    let neap = Neap::new();
    neap.apply("{kind: Job, name: a, schedule: {cron: '0 1 * * *', end: 2026-12-31}, run: [echo, '{{ interval_start }}', '{{ date - 1mo | %b }}']}").expect(0);
    let triggers = [(); 4].map(|()| neap.spawn("run a --key event-7 --due 2026-12-05"));
    let outputs: BTreeSet<_> =
        triggers.map(|one| Outcome::from(one.wait_with_output().unwrap()).expect(0).stdout).into();
    assert_eq!((outputs, neap.runs_of("a").len()), (["2026-12-04T01:00:00Z Nov\n".into()].into(), 1));
}

#[test]
fn a_schedule_runs_as_whoever_applied_it_for_as_long_as_they_may() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let user = neap.tenant("retail", "nobody", "");
        user.apply("{kind: Job, name: who, schedule: 1s, run: id -un}").expect(0);
        until(|| user.call("logs r1").stdout == "nobody\n");
        neap.apply("{kind: Job, name: sly, queue: retail, workflow: who}").expect(0);
        neap.call("run sly").expect(3).says("with the server's rights");
        neap.ok("user delete retail");
        until(|| neap.ok("why who").contains("is no longer a user"));
        neap.apply("{kind: Job, name: who, queue: retail, schedule: 1s, run: id -un}").expect(0);
        until(|| neap.call("logs who").stdout == "root\n");
    });
}

#[test]
fn systemd_accepts_the_unit_of_a_home_with_any_name() {
    let neap = Neap::untouched();
    let unit = Outcome::of(neap.command("server install --print").env("NEAP_HOME", "/srv/100% \"my\" $home"))
        .expect(0)
        .stdout;
    assert!(unit.contains(r#"Environment="NEAP_HOME=/srv/100%% \"my\" $home""#), "{unit}");
    neap.write("neap.service", &unit);
    let verdict =
        Outcome::of(Command::new("systemd-analyze").arg("verify").arg(neap.path("neap.service"))).expect(0);
    assert!(!verdict.stderr.contains("neap.service"), "{verdict:?}");
}
