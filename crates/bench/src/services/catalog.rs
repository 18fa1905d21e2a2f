//! How the API keeps up as services multiply. A tenth of them run, as real processes.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::benchmark::Setting;
use crate::http::Connection;
use crate::neap::Neap;
use crate::processes;
use crate::report::{Row, three_digits};
use crate::timing::timed;

const CALLS: [&str; 4] = ["update", "scale", "get", "a page of 100"];
/// Of defined services to running ones.
const STRIDE: usize = 10;
const TEAMS: usize = 20;

struct Catalog {
    connection: Connection,
    size: usize,
    _server: Neap,
}

fn path(number: usize) -> String {
    format!("team-{}/app-{number}", number / STRIDE % TEAMS)
}

fn document(number: usize, version: usize) -> Value {
    let path = path(number);
    let (queue, name) = path.split_once('/').unwrap_or_default();
    let instances = u32::from(number.is_multiple_of(STRIDE));
    let run = ["sleep", &(100_000 + version).to_string()];
    json!({"manifest": {"kind": "Service", "name": name, "queue": queue, "instances": instances, "cpu": 0.01, "memory": "32Mi", "run": run}})
}

impl Catalog {
    fn new(setting: &Setting, size: usize) -> Result<Self> {
        let server = Neap::at(setting, &format!("catalog-{size}"), "{cpu: 100, memory: 1Ti}")?;
        let (mut connection, start) = (server.connect()?, Instant::now());
        let queues =
            (0..TEAMS).map(|team| json!({"manifest": {"kind": "Queue", "name": format!("team-{team}")}}));
        let documents: Vec<_> = queues.chain((0..size).map(|number| document(number, 0))).collect();
        for some in documents.chunks(1000) {
            connection.post("/api/v1/apply", &json!({"documents": some}).to_string())?;
        }
        let [_, keeper] = server.server_and_keeper()?;
        while processes::family(keeper)?.len() <= size / STRIDE {
            ensure!(start.elapsed() < Duration::from_secs(300), "not all of its instances have started");
            sleep(Duration::from_millis(200));
        }
        Ok(Self { connection, size, _server: server })
    }

    /// Each of `CALLS`, on services that run. An update replaces an instance, and a scale starts or stops one.
    fn sample(&mut self, round: usize) -> Result<[Duration; 4]> {
        let (connection, any) = (&mut self.connection, || fastrand::usize(..self.size / STRIDE) * STRIDE);
        let update = json!({"documents": [document(any(), round + 1)]}).to_string();
        let scale = json!({"name": path(1), "instances": 1 - round % 2}).to_string();
        let (one, page) = (
            format!("/api/v1/services/{}", path(any())),
            format!("/api/v1/services?after={}", path(fastrand::usize(..TEAMS / 10) * STRIDE)),
        );
        // What a call sets off must not be charged to the next.
        let time =
            |call: &mut dyn FnMut() -> Result<()>| timed(call).inspect(|_| sleep(Duration::from_millis(10)));
        Ok([
            time(&mut || connection.post("/api/v1/apply", &update).map(drop))?,
            time(&mut || connection.post("/api/v1/scale", &scale).map(drop))?,
            time(&mut || connection.get(&one).map(drop))?,
            time(&mut || connection.get(&page).map(drop))?,
        ])
    }
}

pub fn at_scale(setting: &Setting) -> Result<Row> {
    let (sizes, rounds) = setting.scale(([22_000, 220], 1500), ([2200, 220], 100));
    let mut catalogs = [Catalog::new(setting, sizes[0])?, Catalog::new(setting, sizes[1])?];
    sleep(Duration::from_secs(3));
    setting.settle_disk()?;
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        for (catalog, samples) in catalogs.iter_mut().zip(&mut samples) {
            samples.push(catalog.sample(round)?);
        }
    }
    let [large, small] = samples.map(|mut samples| {
        [0, 1, 2, 3].map(|call| {
            samples.sort_by_key(|sample| sample[call]);
            samples[rounds * 99 / 100][call].as_secs_f64() * 1e3
        })
    });
    let (ratios, listed) = ([0, 1, 2, 3].map(|call| large[call] / small[call]), |all: [f64; 4]| {
        all.map(three_digits).join(", ")
    });
    Ok(Row {
        work: format!("p99 with {} services, {} running: {}", sizes[0], sizes[0] / STRIDE, CALLS.join(", ")),
        neap: format!("{} ms", listed(large)),
        baseline: format!("with {}: {} ms", sizes[1], listed(small)),
        ratio: format!("{} ×", listed(ratios)),
        target: "each ≤ 2 ×".into(),
        is_met: Some(ratios.iter().all(|ratio| *ratio <= 2.0)),
        hyperqueue: None,
        nomad: None,
    })
}
