//! Due times, overlap, backfills, and waits for other workflows. The clock starts at 08:30 on 2 January.

use neap_core::{Backfill, Filling, Submission, Target};
use neap_spec::{Name, Period, RunId, State};

use crate::rig::Rig;

fn hourly(fields: &str) -> String {
    format!("{{kind: Job, name: hourly, run: x, schedule: {{cron: '0 * * * *', {fields}}}}}")
}

impl Rig {
    /// Each run as `HH:MM state`.
    fn due_runs(&self) -> Vec<String> {
        self.runs().iter().map(|run| format!("{} {}", &run.due().time.plain()[11..16], run.state)).collect()
    }

    fn running_dues(&self) -> Vec<String> {
        self.running.keys().map(|id| self.history(id.run).run.due().time.plain()[8..16].into()).collect()
    }

    fn be_down(&mut self, time: &str) {
        self.now = self.now + time.parse::<Period>().unwrap();
        self.restart();
    }

    fn backfill(
        &mut self,
        name: &str,
        (from, to): (&str, &str),
        change: impl Fn(&mut Backfill),
    ) -> Result<Vec<Filling>, String> {
        let (from, to) = (from.parse().unwrap(), to.parse().unwrap());
        let mut backfill =
            Backfill { from, to, parallel: None, is_newest_first: false, reruns: false, is_dry_run: false };
        change(&mut backfill);
        let (submission, stored) = (Submission::of(Target::Applied(name.into()), Name::owner()), self.runs());
        let path = name.parse().unwrap();
        let stored = stored.into_iter().filter(|run| run.path() == path).collect();
        let filled = self.act(|core, _, now| {
            let times = backfill.due_times(core.schedule(&path)?, now)?;
            core.backfill(&submission, &backfill, &times, stored, now)
        });
        filled.map_err(|refusal| refusal.to_string())
    }
}

#[test]
fn each_policy_for_overlap_does_what_it_says() {
    let cases = [
        ("", ["09:00 running", "10:00 waiting", "11:00 waiting"]),
        ("max_running: 2", ["09:00 running", "10:00 running", "11:00 waiting"]),
        ("overlap: skip", ["09:00 running", "10:00 skipped", "11:00 skipped"]),
        ("overlap: replace", ["09:00 cancelled", "10:00 cancelled", "11:00 running"]),
        ("overlap: allow", ["09:00 running", "10:00 running", "11:00 running"]),
    ];
    for (fields, expected) in cases {
        let mut rig = Rig::with_cores(4);
        rig.apply(&hourly(fields));
        rig.pass("3h");
        rig.restart();
        // What replaces a run starts only once that has gone.
        assert!(rig.told_to_stop.is_empty() || rig.running.len() == 1);
        rig.obey_stops();
        assert_eq!(rig.due_runs(), expected, "{fields}");
    }
}

#[test]
fn after_a_long_outage_each_due_time_is_run_or_recorded_and_by_default_only_the_latest_runs() {
    for (fields, skipped, run) in [("", 99, 1), ("missed: skip", 100, 0), ("missed: all", 0, 100)] {
        let mut rig = Rig::with_cores(4);
        rig.apply(&hourly(fields));
        rig.be_down("100h");
        rig.restart();
        rig.succeed_all();
        let runs = rig.runs();
        assert!(runs.is_sorted_by(|one, next| one.due().time + Period::seconds(3600) == next.due().time));
        assert_eq!(
            runs.iter().map(|run| run.state).collect::<Vec<_>>(),
            [vec![State::Skipped; skipped], vec![State::Succeeded; run]].concat()
        );
    }
    let mut rig = Rig::with_cores(4);
    rig.apply("{kind: Job, name: often, run: x, schedule: 1s}");
    rig.be_down("365d");
    assert_eq!(rig.runs().len(), 102);
    assert!(rig.runs()[0].note.as_ref().unwrap().ends_with("every due time from 2027-01-02T08:30:01Z"));
}

#[test]
fn four_thousand_schedules_that_are_due_together_each_get_one_run() {
    let mut rig = Rig::with_cores(4);
    let jobs: Vec<_> = (0..4000)
        .map(|number| format!("{{kind: Job, name: j{number}, run: x, schedule: '0 9 * * *'}}"))
        .collect();
    rig.apply(&jobs.join("\n---\n"));
    rig.pass("31m");
    rig.restart();
    let names: std::collections::BTreeSet<_> = rig.runs().into_iter().map(|run| run.name).collect();
    assert_eq!((rig.runs().len(), names.len()), (4000, 4000));
}

#[test]
fn an_edit_or_a_backfill_keeps_the_limit_and_the_order_and_replays_nothing() {
    let mut rig = Rig::with_cores(4);
    rig.apply(&hourly(""));
    rig.pass("2h");
    rig.apply(&hourly("start: 2027-01-01").replace("'0 ", "'*/30 "));
    rig.pass("1m");
    assert_eq!(rig.due_runs(), ["09:00 running", "10:00 waiting"]);
    assert_eq!(rig.why(RunId(2)), "its schedule lets 1 run at once, and has r1");

    let filled = rig.backfill("hourly", ("2027-01-02T08:00", "2027-01-02T09:00"), |_| {}).unwrap();
    assert_eq!(
        filled,
        [Filling::New(Some(RunId(3))), Filling::New(Some(RunId(4))), Filling::Unfinished(RunId(1))]
    );
    assert!(
        rig.backfill("hourly", ("2027-01-02", "2027-01-02"), |it| it.parallel = Some(2))
            .unwrap_err()
            .contains("max_running")
    );
    for due in ["02T09:00", "02T08:00", "02T08:30", "02T10:00"] {
        rig.restart();
        assert_eq!(rig.running_dues(), [due]);
        rig.exit("hourly", 0);
    }
}

#[test]
fn a_backfill_is_bounded_and_ordered_and_leaves_what_has_succeeded() {
    let mut rig = Rig::with_cores(8);
    rig.apply("{kind: Job, name: daily, run: x, schedule: {cron: '30 2 * * *', zone: Asia/Shanghai, overlap: allow}}");
    let days = ("2026-12-29", "2027-01-09");
    assert_eq!(rig.backfill("daily", days, |it| it.is_dry_run = true).unwrap(), [Filling::New(None); 5]);
    assert_eq!(rig.runs(), []);
    rig.backfill("daily", days, |it| (it.parallel, it.is_newest_first) = (Some(2), true)).unwrap();
    rig.restart();
    assert_eq!(
        (rig.running_dues(), &*rig.variable("daily", "NEAP_DATE")),
        (vec!["01T18:30".into(), "31T18:30".into()], "2027-01-02")
    );
    rig.exit("daily", 1);
    assert_eq!(rig.running_dues(), ["31T18:30", "30T18:30"]);
    rig.succeed_all();
    let again = rig.backfill("daily", days, |_| {}).unwrap();
    assert_eq!(again[3..], [Filling::Succeeded(RunId(2)), Filling::New(Some(RunId(6)))]);
    let reruns = rig.backfill("daily", days, |it| it.reruns = true).unwrap();
    assert_eq!(reruns[3..], [Filling::New(Some(RunId(10))), Filling::Unfinished(RunId(6))]);
    assert!(rig.backfill("daily", ("2027-02-01", "2027-02-02"), |_| {}).unwrap_err().contains("has passed"));
}

#[test]
fn nothing_is_due_while_paused_or_twice_when_the_clock_goes_back() {
    let (mut rig, path) = (Rig::with_cores(4), "hourly".parse().unwrap());
    rig.apply(&hourly("overlap: allow"));
    rig.act(|core, _, now| core.pause(&path, true, now)).unwrap();
    rig.apply(&hourly("overlap: allow, zone: Etc/UTC"));
    rig.be_down("5h");
    rig.act(|core, _, now| core.pause(&path, false, now)).unwrap();
    rig.pass("1h");
    rig.now = rig.now - Period::seconds(2 * 3600);
    rig.restart();
    rig.pass("2h");
    assert_eq!(rig.due_runs(), ["14:00 running"]);
}

#[test]
fn a_due_time_that_is_refused_is_a_failure_that_somebody_is_told_of() {
    let mut rig = Rig::with_cores(4);
    rig.apply("{kind: Queue, name: default, draining: true}\n---\n{kind: Job, name: a, run: x, schedule: 1h, notify: {webhook: 'http://a'}}");
    rig.pass("1h");
    assert_eq!(rig.due_runs(), ["09:00 failed"]);
    assert!(rig.notices()[0].detail.as_ref().unwrap().contains("draining"));
}

#[test]
fn a_daily_run_waits_for_its_twenty_four_hourly_ones_and_goes_on_when_the_last_is_repaired() {
    let mut rig = Rig::with_cores(4);
    let daily = "{kind: Workflow, name: daily, schedule: '30 0 * * *', steps: {hours: {wait: {workflow: hourly}}, sum: {run: x, after: hours}}}";
    rig.apply(&format!("{}\n---\n{daily}", hourly("")));
    rig.backfill("hourly", ("2027-01-01T00:00", "2027-01-01T05:00"), |_| {}).unwrap();
    for code in [1, 0, 0, 1, 0, 0] {
        rig.exit("hourly", code);
    }
    let [Filling::New(Some(run))] = rig.backfill("daily", ("2027-01-02", "2027-01-02"), |_| {}).unwrap()[..]
    else {
        panic!()
    };
    assert_eq!(
        rig.why(run),
        "it waits for default/hourly to succeed for 2027-01-01T03:00:00Z, 2027-01-01T06:00:00Z, and 18 more"
    );
    rig.backfill("hourly", ("2027-01-01T06:00", "2027-01-02T00:00"), |_| {}).unwrap();
    rig.succeed_all();
    rig.restart();
    assert_eq!(
        (&*rig.why(run), rig.running()),
        ("it waits for default/hourly to succeed for 2027-01-01T03:00:00Z", vec![])
    );
    rig.retry(RunId(4), None).unwrap();
    rig.exit("hourly", 0);
    assert_eq!(rig.running(), ["sum"]);
}

#[test]
fn a_frequent_run_waits_for_the_latest_of_a_rare_one_until_its_deadline() {
    let mut rig = Rig::with_cores(4);
    rig.apply("{kind: Job, name: weekly, run: x, schedule: 1w}");
    let run = rig.workflow("steps: {a: {wait: {workflow: weekly}, timeout: 2h}}");
    assert_eq!(rig.why(run), "it waits for default/weekly to succeed for 2026-12-28T00:00:00Z");
    rig.be_down("2h");
    assert_eq!(rig.causes(run), [Some(neap_spec::Cause::Timeout)]);
}

#[test]
fn a_repair_passes_the_later_run_that_waits_for_it() {
    let mut rig = Rig::with_cores(4);
    let previous = "{workflow: inc, from: '{{ interval_start }}', to: '{{ interval_start }}'}";
    rig.apply(&format!("{{kind: Workflow, name: inc, schedule: 1d, steps: {{before: {{wait: {previous}}}, add: {{run: x, after: before}}}}}}"));
    rig.backfill("inc", ("2027-01-01", "2027-01-02"), |_| {}).unwrap();
    rig.mark(RunId(1), "before", State::Succeeded).unwrap();
    rig.exit("add", 1);
    rig.retry(RunId(1), None).unwrap();
    rig.succeed_all();
    assert_eq!([1, 2].map(|run| rig.state(RunId(run))), [State::Succeeded; 2]);
}

#[test]
fn a_wait_follows_an_edit_of_the_other_schedule() {
    let mut rig = Rig::with_cores(4);
    rig.apply("{kind: Job, name: up, run: x, schedule: '0 * * * *'}");
    let run = rig.workflow("steps: {a: {wait: {workflow: up}}}");
    rig.apply("{kind: Job, name: up, run: x, schedule: '15 * * * *'}");
    assert_eq!(rig.why(run), "it waits for default/up to succeed for 2027-01-02T08:15:00Z");
}
