//! How much sooner a job ends through Neap: cold, on a standby, and as submissions happen to come.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::jobs::{self, Job, LONG, PI, Q1, Q5, Q18, WORDS};
use super::sides::Sides;
use crate::benchmark::Setting;
use crate::report::{Row, three_digits};
use crate::timing::median;

const SMALL: &[Job] = &[WORDS, PI];
const TPCH: &[Job] = &[Q1, Q5, Q18];

const COLD_TARGET: f64 = 1.5;
const STANDBY_TARGET: f64 = 3.0;

/// Each job, with the seconds from the end of the one before it.
const ARRIVALS: &[(u64, Job)] =
    &[(0, WORDS), (10, Q1), (0, Q5), (5, PI), (30, Q18), (2, WORDS), (0, PI), (15, Q1), (5, Q18), (10, Q5)];

#[derive(Clone, Copy)]
struct Medians {
    plain: Duration,
    cold: Duration,
    standby: Duration,
}

/// Several rows share them.
static MEDIANS: Mutex<BTreeMap<Job, Medians>> = Mutex::new(BTreeMap::new());

pub fn small_cold(setting: &Setting) -> Result<Row> {
    compare(setting, "Small Spark jobs, cold", SMALL, COLD_TARGET, |times| times.cold)
}

pub fn small_on_standby(setting: &Setting) -> Result<Row> {
    compare(setting, "Small Spark jobs, on a standby", SMALL, STANDBY_TARGET, |times| times.standby)
}

pub fn tpch_cold(setting: &Setting) -> Result<Row> {
    compare(setting, "TPC-H queries, cold", TPCH, COLD_TARGET, |times| times.cold)
}

pub fn tpch_on_standby(setting: &Setting) -> Result<Row> {
    compare(setting, "TPC-H queries, on a standby", TPCH, STANDBY_TARGET, |times| times.standby)
}

/// It starts on a server that has its archive and no standby. The pauses are off the clock.
pub fn arrivals(setting: &Setting) -> Result<Row> {
    let arrivals = setting.scale(ARRIVALS, &ARRIVALS[..3]);
    let plain =
        arrivals.iter().map(|&(_, job)| Ok(medians(setting, job)?.plain)).sum::<Result<Duration>>()?;
    let sides = Sides::start(setting)?;
    let (mut neap, mut starts) = (Duration::ZERO, Vec::new());
    for &(pause, job) in arrivals {
        sleep(Duration::from_secs(pause));
        let (took, start) = sides.as_it_comes(job)?;
        neap += took;
        starts.push(start);
    }
    let [ready, warming] =
        ["standby", "warming"].map(|kind| starts.iter().filter(|&start| start == kind).count());
    let (count, none) = (starts.len(), starts.len() - ready - warming);
    let pauses = list(arrivals[1..].iter().map(|(pause, _)| pause.to_string()));
    let work = format!("{count} mixed Spark jobs from one shell, with pauses of {pauses} s");
    let row = row(work, &[(neap, plain)], None);
    Ok(Row {
        neap: format!("{}; standby ready for {ready}, warming for {warming}, none for {none}", row.neap),
        ..row
    })
}

/// On a standby, where all that Neap does to a JVM applies: the archive, the compiler's thresholds and the warm-up.
pub fn long_job(setting: &Setting) -> Result<Row> {
    let sides = Sides::start(setting)?;
    sides.as_it_comes(WORDS)?;
    sides.wait_for_standby()?;
    let plain = sides.plain(LONG)?;
    let neap = sides.on_standby(LONG)?;
    let work =
        format!("Spark SQL over {} million rows, on a standby", jobs::long_jobs_rows(setting) / 1_000_000);
    Ok(row(work, &[(neap, plain)], Some(1.0)))
}

fn compare(
    setting: &Setting,
    work: &str,
    jobs: &[Job],
    target: f64,
    side: fn(Medians) -> Duration,
) -> Result<Row> {
    let times = jobs.iter().map(|&job| medians(setting, job).map(|times| (side(times), times.plain)));
    let times = times.collect::<Result<Vec<_>>>()?;
    Ok(row(format!("{work}: {}", list(jobs.iter().map(|job| job.name.into()))), &times, Some(target)))
}

/// The three sides take turns.
fn medians(setting: &Setting, job: Job) -> Result<Medians> {
    let mut known = MEDIANS.lock().expect("there is one thread");
    if let Some(&medians) = known.get(&job) {
        return Ok(medians);
    }
    let sides = Sides::start(setting)?;
    // A standby is started only for a kind of job that has run.
    sides.as_it_comes(job)?;
    let (mut plain, mut cold, mut standby) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..setting.scale(3, 1) {
        sides.wait_for_standby()?;
        plain.push(sides.plain(job)?);
        cold.push(sides.cold(job)?);
        standby.push(sides.on_standby(job)?);
    }
    let medians = Medians { plain: median(plain)?, cold: median(cold)?, standby: median(standby)? };
    known.insert(job, medians);
    Ok(medians)
}

/// Each pair is Neap's time and plain Spark's, and every one must reach the target.
fn row(work: String, times: &[(Duration, Duration)], target: Option<f64>) -> Row {
    let seconds = |time: Duration| three_digits(time.as_secs_f64());
    let speed_ups = || times.iter().map(|&(neap, plain)| plain.div_duration_f64(neap));
    Row {
        work,
        neap: format!("{} s", list(times.iter().map(|&(neap, _)| seconds(neap)))),
        baseline: format!("`spark-submit`: {} s", list(times.iter().map(|&(_, plain)| seconds(plain)))),
        ratio: format!("{} × as fast", list(speed_ups().map(three_digits))),
        target: target.map_or("–".into(), |least| format!("≥ {least} ×")),
        is_met: target.map(|least| speed_ups().all(|speed_up| speed_up >= least)),
        hyperqueue: None,
        nomad: None,
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_job_misses_the_target_for_its_group() {
        let times =
            [(1, 10), (4, 10)].map(|(neap, plain)| (Duration::from_secs(neap), Duration::from_secs(plain)));
        let both = row("work".into(), &times, Some(3.0));
        assert_eq!((&*both.ratio, both.is_met), ("10.0, 2.50 × as fast", Some(false)));
        assert_eq!(row("work".into(), &times[..1], Some(3.0)).is_met, Some(true));
    }
}
