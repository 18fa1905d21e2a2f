//! Placements a second on a full cluster with a deep backlog, as tasks end and jobs arrive.
//!
//! The clock covers everything: ending tasks, submitting jobs, and the simulation's own bookkeeping.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use neap_sched::{Job, Part, Request, Role, Ticket};
use neap_spec::{Limit, Name, Node, Period, Placement, Queue, QueuePath, Resources, RunId, Share, Weight};

use super::workload::{Cluster, Happened, Work, name, size};
use crate::benchmark::Setting;
use crate::report::Row;

const SHAPES: usize = 240;

#[derive(Clone, Copy)]
struct Scale {
    nodes: usize,
    waiting: u64,
    /// With gangs, constraints, guarantees and priorities.
    is_hard: bool,
}

struct Load {
    cluster: Cluster,
    scale: Scale,
    random: Rng,
    queues: Vec<QueuePath>,
    users: Vec<Name>,
    shapes: Vec<Resources>,
    placements: Vec<Arc<Placement>>,
    runs: u64,
}

impl Load {
    fn new(scale: Scale) -> Self {
        let (mut cluster, mut random) = (Cluster::default(), Rng::with_seed(1));
        for number in 0..scale.nodes {
            let (cores, gib, gpus) =
                [(16, 64, 0), (32, 128, 0), (32, 256, 0), (64, 256, 0), (96, 768, 8)][number % 5];
            let labels = [("zone", number % 3), ("rack", number / 40)]
                .map(|(label, value)| (label.into(), value.to_string()));
            cluster.scheduler.set_node(Node {
                size: size(cores * 1000, gib, gpus),
                labels: labels.into(),
                ..Node::named(name(number))
            });
        }
        let queues: Vec<QueuePath> = (0..1000)
            .filter_map(|number| {
                format!("{}/{}/{}", number / 100, number / 10 % 10, number % 10).parse().ok()
            })
            .collect();
        for path in queues.iter().flat_map(QueuePath::lineage).collect::<std::collections::BTreeSet<_>>() {
            let percent = |percent: f64| Limit { cpu: Some(Share::Percent(percent)), ..Limit::default() };
            let max = if random.u8(..5) == 0 { percent(30.0) } else { Limit::default() };
            let guarantee = if scale.is_hard && random.bool() { percent(12.0) } else { Limit::default() };
            cluster.scheduler.set_queue(Queue {
                max,
                guarantee,
                weight: Weight(random.u64(1..5) * 1000),
                ..Queue::named(path)
            });
        }
        let shape =
            |number: u64| size(500 * (1 + number % 16), 1 + number / 16 * 2, u64::from(number % 40 == 7));
        let mut placements = vec![Placement::default(); 5];
        placements[0].nodes.required.0.insert("zone".into(), vec!["0".into(), "1".into()]);
        placements[1].nodes.prefer.0.insert("zone".into(), vec!["2".into()]);
        placements[2].max_per.insert("node".into(), 1);
        placements[3].max_per.insert("rack".into(), 2);
        placements[4].spread.push("zone".into());
        let (shapes, placements) =
            ((0..SHAPES as u64).map(shape).collect(), placements.into_iter().map(Arc::new).collect());
        Self {
            cluster,
            scale,
            random,
            queues,
            users: (0..3).map(name).collect(),
            shapes,
            placements,
            runs: 0,
        }
    }

    /// Keeps the backlog at its size, with jobs of nine tasks on average.
    fn refill(&mut self) {
        while self.cluster.waiting < self.scale.waiting {
            let (random, is_hard) = (&mut self.random, self.scale.is_hard);
            self.runs += 1;
            let is_gang = is_hard && random.u8(..10) == 0;
            let placement =
                (is_hard && random.u8(..4) == 0).then(|| self.placements[random.usize(..5)].clone());
            let part = |step, count, shape: usize| Part {
                step,
                count,
                resources: self.shapes[shape].clone(),
                placement: placement.clone(),
            };
            let parts = match is_gang {
                true => vec![part(0, 1, 17), part(1, 1 << random.u32(1..5), 16 * random.usize(1..5) + 3)],
                false => vec![part(0, random.u32(1..18), random.usize(..SHAPES))],
            };
            let (takes, priority) =
                (Period::seconds(random.u64(30..600)), i32::from(is_hard && random.u8(..20) == 0));
            let ticket = Ticket {
                run: RunId(self.runs),
                step: 0,
                role: if is_gang { Role::Gang } else { Role::Single },
            };
            let job = Job {
                queue: self.queues[random.usize(..1000)].clone(),
                user: self.users[random.usize(..3)].clone(),
                priority,
            };
            self.cluster.submit(Work {
                job,
                request: Request {
                    ticket,
                    parts,
                    estimate: random.bool().then_some(takes),
                    remaining: takes,
                },
                takes,
            });
        }
    }

    /// Schedules after every single end of a task, until so many have been placed. Returns how many were evicted.
    fn churn(&mut self, placements: u64) -> Result<u64> {
        let (mut placed, mut evicted) = (0, 0);
        while placed < placements {
            self.refill();
            let next = self.cluster.next_event().unwrap_or(self.cluster.now);
            self.cluster.advance(next, |happened| match happened {
                Happened::Started(_) => placed += 1,
                Happened::Evicted => evicted += 1,
                Happened::Finished(_) => {}
            });
            ensure!(self.cluster.next_event().is_some(), "nothing runs");
        }
        Ok(evicted)
    }

    fn cpu_use(&self) -> f64 {
        let (used, total) = self
            .cluster
            .scheduler
            .nodes()
            .fold((0, 0), |(used, total), node| (used + node.used.cpu.0, total + node.node.size.cpu.0));
        used as f64 / total as f64
    }
}

struct Pace {
    rate: f64,
    detail: String,
}

fn scale(setting: &Setting, is_hard: bool) -> Scale {
    let divisor = setting.scale(1, 10);
    Scale { nodes: 5000 / divisor, waiting: 1_000_000 / divisor as u64, is_hard }
}

fn pace(setting: &Setting, scale: Scale) -> Result<Pace> {
    let mut load = Load::new(scale);
    // The cluster fills, and its first tasks are replaced, before the clock starts.
    load.churn(30 * scale.nodes as u64)?;
    let placements = setting.scale(200_000, 20_000);
    let started = Instant::now();
    let evicted = load.churn(placements)?;
    let rate = placements as f64 / started.elapsed().as_secs_f64();
    ensure!(!scale.is_hard || evicted > 0, "nothing was preempted");
    Ok(Pace {
        rate,
        detail: format!("{rate:.0}/s, at {:.0}% CPU use, with {evicted} evictions", 100.0 * load.cpu_use()),
    })
}

pub fn row(work: &str, neap: String, baseline: String, ratio: String, target: &str, is_met: bool) -> Row {
    Row {
        work: work.into(),
        neap,
        baseline,
        ratio,
        target: target.into(),
        is_met: Some(is_met),
        hyperqueue: None,
        nomad: None,
    }
}

pub fn plain(setting: &Setting) -> Result<Row> {
    let scale = scale(setting, false);
    let Pace { rate, detail } = pace(setting, scale)?;
    let work = format!(
        "Placements: {} nodes, 1000 queues, {} tasks waiting, {SHAPES} shapes",
        scale.nodes, scale.waiting
    );
    Ok(row(&work, detail, "–".into(), "–".into(), "≥ 100000/s", rate >= 100_000.0))
}

pub fn hard(setting: &Setting) -> Result<Row> {
    let Pace { rate, detail } = pace(setting, scale(setting, true))?;
    Ok(row(
        "The same with gangs, constraints and preemption",
        detail,
        "–".into(),
        "–".into(),
        "≥ 20000/s",
        rate >= 20_000.0,
    ))
}

fn grown(setting: &Setting, work: &str, grow: fn(Scale) -> Scale) -> Result<Row> {
    let usual = scale(setting, false);
    let (before, after) = (pace(setting, usual)?, pace(setting, grow(usual))?);
    let ratio = before.rate / after.rate;
    Ok(row(
        work,
        after.detail,
        format!("as above: {:.0}/s", before.rate),
        format!("{ratio:.2} × the cost"),
        "< 2 ×",
        ratio < 2.0,
    ))
}

pub fn more_nodes(setting: &Setting) -> Result<Row> {
    grown(setting, "Placements with ten times the nodes", |scale| Scale { nodes: 10 * scale.nodes, ..scale })
}

pub fn more_backlog(setting: &Setting) -> Result<Row> {
    grown(setting, "Placements with ten times the backlog", |scale| Scale {
        waiting: 10 * scale.waiting,
        ..scale
    })
}

/// It comes first in its group: memory that another benchmark had freed would be used again, and not be seen.
pub fn memory(setting: &Setting) -> Result<Row> {
    let resident = || -> Result<u64> {
        let pages = std::fs::read_to_string("/proc/self/statm")?
            .split(' ')
            .nth(1)
            .context("no resident size")?
            .parse::<u64>()?;
        Ok(pages * rustix::param::page_size() as u64)
    };
    let mut load = Load::new(scale(setting, true));
    let before = resident()?;
    load.refill();
    let grown = resident()? - before;
    let (each, job) = (grown / load.cluster.waiting, grown / load.runs);
    let detail = format!("{each} bytes; {job} for each of {} jobs", load.runs);
    Ok(row(
        "Memory of a waiting task, with the simulation's own",
        detail,
        "–".into(),
        "–".into(),
        "< 1024 bytes",
        each < 1024,
    ))
}
