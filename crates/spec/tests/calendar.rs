//! Due times, in every time zone; and the dates and conditions that are made of them.

use jiff::tz::TimeZone;
use neap_spec::{Due, ManifestFile, Period, Schedule, Time, condition};

fn schedule(text: &str) -> Result<Schedule, String> {
    let file = ManifestFile::parse(format!("{{kind: Job, name: a, run: x, schedule: {text}}}").as_bytes());
    match file.problems.first() {
        Some(problem) => Err(problem.to_string()),
        None => Ok(file.manifests[0].1.schedule().unwrap().clone()),
    }
}

fn time(text: &str) -> Time {
    text.parse().unwrap()
}

/// Each as `MM-DDTHH:MM`, in UTC.
#[track_caller]
fn next(text: &str, after: &str, count: usize) -> String {
    let times: Vec<_> = schedule(text)
        .unwrap()
        .after(time(after))
        .take(count)
        .map(|due| due.plain()[5..16].to_string())
        .collect();
    times.join(" ")
}

#[test]
fn a_time_that_the_clocks_skip_is_the_end_of_the_gap_and_a_repeated_one_is_the_first() {
    for rule in [
        "cron: '30 2 * * *'",
        "cron: '0 30 2 * * ?'",
        "every: 1d, start: 2027-01-01T02:30",
        "repeat: 'R/2027-01-01T02:30/P1D'",
    ] {
        let berlin = format!("{{{rule}, zone: Europe/Berlin}}");
        assert_eq!(next(&berlin, "2027-03-26T12:00:00Z", 3), "03-27T01:30 03-28T01:00 03-29T00:30", "{rule}");
        assert_eq!(next(&berlin, "2027-10-29T12:00:00Z", 3), "10-30T00:30 10-31T00:30 11-01T01:30", "{rule}");
        assert_eq!(next(&berlin, "2027-10-31T01:10:00Z", 1), "11-01T01:30", "{rule}");
    }
    assert_eq!(
        next("{cron: '30 2,14 * * *', zone: Europe/Berlin}", "2027-03-27T20:00:00Z", 2),
        "03-28T01:00 03-28T12:30"
    );
    for hourly in ["cron: '0 * * * *'", "every: 1h"] {
        let berlin = format!("{{{hourly}, zone: Europe/Berlin}}");
        assert_eq!(next(&berlin, "2027-10-30T23:30:00Z", 3), "10-31T00:00 10-31T01:00 10-31T02:00");
    }
}

#[test]
fn in_every_zone_due_times_strictly_increase_and_a_daily_job_runs_once_a_day() {
    let (first, last) = (time("2024-01-01T00:00:00Z"), time("2029-01-01T00:00:00Z"));
    let (mut random, mut changes_met) = (fastrand::Rng::with_seed(1), 0);
    for name in jiff::tz::db().available().map(|name| name.to_string()) {
        let zone = TimeZone::get(&name).unwrap();
        let changes = zone
            .following(first.timestamp())
            .map(|change| Time::from(change.timestamp()))
            .take_while(|at| *at < last);
        for change in changes.chain([Time(random.i64(first.0..last.0)).whole_seconds()]) {
            changes_met += 1;
            // The minute that the change itself touches, and any other.
            let touched = zone.to_datetime((change - Period::seconds(60)).timestamp())
                + jiff::SignedDuration::from_mins(random.i64(-60..60));
            for (hour, minute) in [(touched.hour(), touched.minute()), (random.i8(0..24), random.i8(0..60))] {
                let daily = [
                    format!("cron: '{minute} {hour} * * *'"),
                    format!("every: 1d, start: '2020-01-01T{hour:02}:{minute:02}'"),
                ];
                let others = [
                    format!("cron: '{minute} * * * *'"),
                    "cron: '*/20 0-3 * * *'".into(),
                    format!("every: {}m", 30 + minute),
                ];
                for rule in daily.iter().chain(&others) {
                    let (schedule, is_daily) =
                        (schedule(&format!("{{{rule}, zone: {name}}}")).unwrap(), daily.contains(rule));
                    let from = change - Period::seconds(if is_daily { 3 * 86_400 } else { 3 * 3600 });
                    let times: Vec<_> = schedule.after(from).take(6).collect();
                    assert!(times.len() == 6 && from < times[0], "{rule} in {name}");
                    for pair in times.windows(2) {
                        assert!(
                            pair[0] < pair[1] && schedule.previous(pair[1]) == Some(pair[0]),
                            "{rule} in {name}: {pair:?}"
                        );
                        // A gap that ends at midnight moves a time into the next day.
                        let day = |due: Time| {
                            let [at, before] =
                                [due, due.just_before()].map(|time| zone.to_datetime(time.timestamp()));
                            if at.hour() == hour {
                                at.date()
                            } else {
                                before
                                    .date()
                                    .max(at.date() - jiff::Span::new().days(i64::from(at.hour() < hour)))
                            }
                        };
                        assert!(
                            !is_daily || day(pair[0]).tomorrow().unwrap() == day(pair[1]),
                            "{rule} in {name}: {}",
                            pair[1]
                        );
                    }
                }
            }
        }
    }
    assert!(changes_met > 2000);
}

#[test]
fn each_way_of_writing_a_schedule_means_what_it_does_elsewhere() {
    let cases = [
        ("'0 9 * * 1'", "01-04T09:00 01-11T09:00"),
        ("'0 9 * * 7'", "01-03T09:00 01-10T09:00"),
        ("'0 9 5 * MON'", "01-04T09:00 01-05T09:00"),
        ("'0 0 9 ? * 1'", "01-03T09:00 01-10T09:00"),
        ("'0 0 9 ? * 6L'", "01-29T09:00 02-26T09:00"),
        ("'0 0 9 ? * 2#2'", "01-11T09:00 02-08T09:00"),
        ("'0 0 9 L * ?'", "01-31T09:00 02-28T09:00"),
        ("'0 0 9 16W * ?'", "01-15T09:00 02-16T09:00"),
        ("'0 5/20 * * * ?'", "01-02T08:45 01-02T09:05"),
        ("'0 0 0 1 3 ? 2027'", "03-01T00:00"),
        ("'@daily'", "01-03T00:00 01-04T00:00"),
        ("15m", "01-02T08:45 01-02T09:00"),
        ("{every: 6h, zone: Asia/Shanghai}", "01-02T10:00 01-02T16:00"),
        ("1w", "01-04T00:00 01-11T00:00"),
        ("{every: 1mo, start: 2026-10-31}", "01-31T00:00 02-28T00:00"),
        ("R3/2027-01-02T06:30:00Z/PT2H", "01-02T10:30"),
        ("R//PT1H", "01-02T09:00 01-02T10:00"),
        ("{cron: '0 0 * * *', start: 2027-02-01, end: 2027-02-01}", "02-01T00:00"),
    ];
    for (text, expected) in cases {
        assert_eq!(next(text, "2027-01-02T08:30:00Z", 2), expected, "{text}");
    }
}

#[test]
fn a_schedule_that_cannot_be_meant_is_refused() {
    let cases = [
        ("'30 2 * *'", "it has 4 fields"),
        ("'61 2 * * *'", "not a cron rule"),
        ("'@reboot'", "not a cron rule"),
        ("'0 0 30 2 *'", "is never due"),
        ("{cron: '0 0 * * *', every: 1h}", "one of `cron`"),
        ("{every: 10ms}", "not an interval"),
        ("{every: 1h, zone: Berlin}", "not a time zone"),
        ("{every: 1h, timezone: UTC}", "did you mean `zone`"),
        ("{every: 1h, start: 2027-02-01, end: 2027-01-01}", "ends before it starts"),
        ("R5//PT1H", "needs a start"),
    ];
    for (text, expected) in cases {
        assert!(schedule(text).unwrap_err().contains(expected), "{text}: {:?}", schedule(text));
    }
}

#[test]
fn dates_go_by_the_schedules_calendar() {
    let due: Due =
        schedule("{cron: '30 0 * * *', zone: Europe/Berlin}").unwrap().due(time("2027-03-28T22:30:00Z"));
    let cases = [
        ("date", "2027-03-29"),
        ("date - 1d", "2027-03-28"),
        ("date-1mo+2d | %Y%m%d", "20270302"),
        ("due_time", "2027-03-28T22:30:00Z"),
        ("due_time - 1d", "2027-03-27T23:30:00Z"),
        ("due_time - 24h", "2027-03-27T22:30:00Z"),
        ("due_time | '%F %H:%M %z'", "2027-03-29 00:30 +0200"),
        ("interval_start", "2027-03-27T23:30:00Z"),
        ("interval_end | '%a'", "Mon"),
    ];
    for (expression, expected) in cases {
        assert_eq!(due.evaluate(expression), Some(Ok(expected.into())), "{expression}");
    }
    assert!(
        ["date - 1", "date + soon", "date | YYYY", "date | '%Ö'"]
            .iter()
            .all(|wrong| due.evaluate(wrong).unwrap().is_err())
    );
    assert_eq!(due.evaluate("dated"), None);
}

#[test]
fn a_condition_compares_values_and_never_reads_them_as_more_of_itself() {
    let value = |name: &str| {
        match name {
            "rows" => "10",
            "big" => "9007199254740993",
            "sly" => "x' or 'a' == 'a",
            _ => "",
        }
        .into()
    };
    let cases = [
        ("rows > 9", true),
        ("rows == 10.0 and not (rows <= 9 or empty)", true),
        ("rows in [1, 10] and 'b' not in ['a']", true),
        ("true or false and false", true),
        ("{{ rows }}!='10'", false),
        ("big == 9007199254740992", false),
        ("sly == 'x'", false),
        ("'2027-01-02' < '2027-01-10'", true),
        ("empty", false),
        ("rows == '10.0'", false),
        ("sly == 'x' and sly > 5 or rows > 9 or sly > 5", true),
    ];
    for (text, expected) in cases {
        assert_eq!(condition::holds(text, value), Ok(expected), "{text}");
    }
    for wrong in [
        "rows = 1",
        "rows >",
        "(rows",
        "rows 1",
        "'a",
        "a && b",
        "sly > 0",
        "empty < 1",
        "'{{ rows }}' == '10'",
        "steps.a.state == 'success'",
        "",
        &"not ".repeat(100),
    ] {
        assert!(condition::holds(wrong, value).is_err(), "{wrong}");
    }
}
