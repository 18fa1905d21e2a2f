//! One service of many instances, on Neap and on Nomad. Each instance tells the harness its pid, and then sleeps.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode};
use serde_json::json;

use crate::benchmark::Setting;
use crate::neap::Neap;
use crate::peers::nomad::Nomad;
use crate::processes;
use crate::report::{Row, three_digits};
use crate::timing::{median, timed};

/// For what a platform does after a start.
const SETTLING: Duration = Duration::from_secs(2);

enum Platform {
    Neap(Neap),
    Nomad(Nomad),
}

struct Fleet {
    pids: Vec<u32>,
    news: BufReader<File>,
    /// From the request until the last instance ran.
    took: Duration,
}

impl Platform {
    fn start(&mut self, setting: &Setting, count: usize) -> Result<Fleet> {
        let pipe = setting.empty_directory()?.join("pids");
        rustix::fs::mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0)?;
        let news = BufReader::new(File::options().read(true).write(true).open(&pipe)?);
        let script = format!("echo $$ > {}; exec sleep 100000", pipe.display());
        let start;
        match self {
            Self::Neap(neap) => {
                let manifest = json!({"kind": "Service", "name": "many", "instances": count, "cpu": 0.001, "memory": "32Mi", "run": script});
                let mut connection = neap.connect()?;
                start = Instant::now();
                connection
                    .post("/api/v1/apply", &json!({"documents": [{"manifest": manifest}]}).to_string())?;
            }
            Self::Nomad(nomad) => {
                start = Instant::now();
                nomad.start_service(&script, count)?;
            }
        }
        let mut fleet = Fleet { pids: Vec::new(), news, took: Duration::ZERO };
        fleet.pids = (0..count).map(|_| fleet.next_pid()).collect::<Result<_>>()?;
        fleet.took = start.elapsed();
        sleep(SETTLING);
        Ok(fleet)
    }

    /// Of all its processes but the instances.
    fn memory_kib(&self, instances: &[u32]) -> Result<u64> {
        let top = match self {
            Self::Neap(neap) => neap.pid()?,
            Self::Nomad(nomad) => nomad.pid(),
        };
        processes::family(top)?
            .into_iter()
            .filter(|pid| !instances.contains(pid))
            .map(processes::proportional_kib)
            .sum()
    }
}

impl Fleet {
    fn next_pid(&mut self) -> Result<u32> {
        let mut line = String::new();
        self.news.read_line(&mut line)?;
        Ok(line.trim().parse()?)
    }
}

/// Neap's figure and Nomad's, one after the other.
fn on_both(setting: &Setting, measure: impl Fn(&mut Platform) -> Result<f64>) -> Result<[f64; 2]> {
    let neap = measure(&mut Platform::Neap(Neap::at(
        setting,
        &format!("fleet-{}", fastrand::u64(..)),
        "memory: 1Ti",
    )?))?;
    Ok([neap, measure(&mut Platform::Nomad(Nomad::warm(setting)?))?])
}

fn faster(work: String, [neap, nomad]: [f64; 2], least: f64) -> Row {
    Row {
        work,
        neap: format!("{} ms", three_digits(neap * 1e3)),
        baseline: format!("Nomad: {} ms", three_digits(nomad * 1e3)),
        ratio: format!("{} × faster", three_digits(nomad / neap)),
        target: format!("≥ {least} ×"),
        is_met: Some(nomad / neap >= least),
        hyperqueue: None,
        nomad: None,
    }
}

pub fn start(setting: &Setting) -> Result<Row> {
    let count = setting.scale(200, 10);
    let times = on_both(setting, |platform| Ok(platform.start(setting, count)?.took.as_secs_f64()))?;
    Ok(faster(format!("{count} instances running"), times, 10.0))
}

pub fn footprint(setting: &Setting) -> Result<Row> {
    const MOST_KIB: f64 = 100.0;
    let count = setting.scale(200, 10);
    let [neap, nomad] = on_both(setting, |platform| {
        sleep(SETTLING);
        let (before, fleet) = (platform.memory_kib(&[])?, platform.start(setting, count)?);
        Ok((platform.memory_kib(&fleet.pids)? as f64 - before as f64) / count as f64)
    })?;
    Ok(Row {
        work: format!("The platform's memory (PSS) for each of {count} instances"),
        neap: format!("{} KiB", three_digits(neap)),
        baseline: format!("Nomad: {} KiB", three_digits(nomad)),
        ratio: format!("{} × less", three_digits(nomad / neap)),
        target: format!("< {MOST_KIB} KiB"),
        is_met: Some(neap < MOST_KIB),
        hyperqueue: None,
        nomad: None,
    })
}

pub fn restart(setting: &Setting) -> Result<Row> {
    let times = on_both(setting, |platform| {
        let mut fleet = platform.start(setting, setting.scale(21, 3))?;
        let pids = fleet.pids.clone();
        let sample = |pid: u32| {
            sleep(Duration::from_millis(200));
            timed(|| {
                processes::kill(pid)?;
                fleet.next_pid().map(drop)
            })
        };
        Ok(median(pids.into_iter().map(sample).collect::<Result<_>>()?)?.as_secs_f64())
    })?;
    Ok(faster("A new process after `kill -9`".into(), times, 5.0))
}
