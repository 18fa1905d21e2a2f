//! A day of more work than the cluster can do, under Neap and under plain first-fit, on one trace.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::OnceLock;

use anyhow::Result;
use fastrand::Rng;
use neap_sched::{Job, Part, Request, Role, Ticket};
use neap_spec::{Node, Period, QueuePath, RunId, Time};

use super::churn::row;
use super::workload::{Cluster, Happened, Work, duration, name, size};
use crate::benchmark::Setting;
use crate::report::Row;

const NODES: usize = 200;
const CORES: u64 = 32;
const GIB: u64 = 128;
const DAY: Time = Time(86_400_000_000);
/// Use is measured from here until work stops arriving.
const WARM: Time = Time(DAY.0 / 12);
/// The work that arrives, as a share of what the cluster can do.
const LOAD: f64 = 1.1;

/// Of the CPU time, about 55% is in small tasks, 25% in medium ones, and 20% in gangs of whole nodes.
fn trace() -> Vec<(Time, Work)> {
    let (mut random, mut trace, mut at) = (Rng::with_seed(2), Vec::new(), Time(0));
    while at < DAY {
        let (role, count, cores, minutes) = match random.u32(..1000) {
            0..850 => (Role::Single, random.u32(1..40), random.u64(1..5), random.u64(1..20)),
            850..985 => (Role::Single, random.u32(1..8), random.u64(6..17), random.u64(10..50)),
            _ => (Role::Gang, random.u32(1..9), CORES, random.u64(30..120)),
        };
        let resources = size(cores * 1000, (cores * random.u64(1..5)).min(GIB), 0);
        let (ticket, takes) =
            (Ticket { run: RunId(trace.len() as u64), step: 0, role }, Period::seconds(60 * minutes));
        // Seven in ten have run before, or have a timeout.
        let estimate = (random.u8(..10) < 7).then_some(takes);
        let request = Request {
            ticket,
            parts: vec![Part { step: 0, count, resources, placement: None }],
            estimate,
            remaining: takes,
        };
        let job = Job {
            queue: random.u8(..8).to_string().parse::<QueuePath>().unwrap_or_default(),
            user: name("user"),
            priority: 0,
        };
        trace.push((at, Work { job, request, takes }));
        let work = f64::from(count) * cores as f64 * 0.75 * takes.0 as f64;
        at = at + Period((2.0 * random.f64() * work / (LOAD * (NODES as u64 * CORES) as f64)) as u64);
    }
    trace
}

#[derive(Default)]
struct Figures {
    /// Millicore-microseconds of tasks that finished, within the measured span.
    useful: f64,
    gang_waits: Vec<i64>,
}

impl Figures {
    fn finished(&mut self, millicores: u64, start: Time, end: Time) {
        self.useful += millicores as f64 * (end.min(DAY).0 - start.max(WARM).0).max(0) as f64;
    }

    fn cpu_use(&self) -> f64 {
        100.0 * self.useful / ((NODES as u64 * CORES * 1000) as f64 * (DAY.0 - WARM.0) as f64)
    }

    fn p99_hours(&self) -> f64 {
        let mut waits = self.gang_waits.clone();
        waits.sort_unstable();
        waits[(waits.len() * 99).div_ceil(100) - 1] as f64 / 3.6e9
    }
}

fn under_neap() -> Figures {
    let (mut cluster, mut figures, trace) = (Cluster::default(), Figures::default(), trace());
    (0..NODES).for_each(|number| {
        cluster.scheduler.set_node(Node { size: size(CORES * 1000, GIB, 0), ..Node::named(name(number)) })
    });
    let mut gangs: Vec<_> =
        trace.iter().map(|(at, work)| (work.request.ticket.role == Role::Gang).then_some(*at)).collect();
    let mut arrivals = trace.into_iter().peekable();
    while let Some(now) = arrivals.peek().map(|(at, _)| *at).into_iter().chain(cluster.next_event()).min() {
        std::iter::from_fn(|| arrivals.next_if(|(at, _)| *at <= now))
            .for_each(|(_, work)| cluster.submit(work));
        cluster.advance(now, |happened| match happened {
            Happened::Started(task) => {
                figures.gang_waits.extend(gangs[task.run.0 as usize].take().map(|at| now.0 - at.0))
            }
            Happened::Finished(task) => figures.finished(task.millicores, task.since, now),
            Happened::Evicted => {}
        });
    }
    assert!(gangs.iter().all(Option::is_none), "a gang never started");
    figures
}

/// At every event, each waiting job in order of arrival takes the first nodes that have room.
fn under_first_fit() -> Figures {
    let (mut figures, mut arrivals) = (Figures::default(), trace().into_iter().peekable());
    let (mut free, mut waiting) = (vec![[CORES * 1000, GIB << 30]; NODES], Vec::new());
    let mut ends = BinaryHeap::<Reverse<(Time, usize, [u64; 2])>>::new();
    while let Some(now) =
        arrivals.peek().map(|(at, _)| *at).into_iter().chain(ends.peek().map(|Reverse((at, ..))| *at)).min()
    {
        waiting.extend(
            std::iter::from_fn(|| arrivals.next_if(|(at, _)| *at <= now))
                .map(|(at, work)| (at, work.tasks(), work)),
        );
        while let Some(&Reverse((_, node, held))) = ends.peek().filter(|Reverse((at, ..))| *at <= now) {
            free[node] = [free[node][0] + held[0], free[node][1] + held[1]];
            ends.pop();
        }
        let mut roomy: Vec<_> = (0..NODES).filter(|node| free[*node][0] > 0).collect();
        waiting.retain_mut(|(at, left, work): &mut (Time, u32, Work)| {
            let (Ticket { run, role, .. }, resources) =
                (work.request.ticket, &work.request.parts[0].resources);
            let need = [resources.cpu.0, resources.memory.0];
            let fits = |free: &[u64; 2]| need[0] <= free[0] && need[1] <= free[1];
            // A gang's members each take a whole node.
            if role == Role::Gang && roomy.iter().filter(|node| fits(&free[**node])).count() < *left as usize
            {
                return true;
            }
            figures.gang_waits.extend((role == Role::Gang).then_some(now.0 - at.0));
            while let Some(node) = roomy.iter().copied().find(|node| fits(&free[*node])).filter(|_| *left > 0)
            {
                let end = now + duration(work.takes, run, if role == Role::Gang { 0 } else { *left });
                (free[node], *left) = ([free[node][0] - need[0], free[node][1] - need[1]], *left - 1);
                figures.finished(need[0], now, end);
                ends.push(Reverse((end, node, need)));
                roomy.retain(|node| free[*node][0] > 0);
            }
            *left > 0
        });
    }
    figures
}

fn figures() -> &'static (Figures, Figures) {
    static BOTH: OnceLock<(Figures, Figures)> = OnceLock::new();
    BOTH.get_or_init(|| (under_neap(), under_first_fit()))
}

pub fn usage(_: &Setting) -> Result<Row> {
    let (neap, first_fit) = (figures().0.cpu_use(), figures().1.cpu_use());
    let work = format!("CPU use over a day at {:.0}% load, evicted work left out", LOAD * 100.0);
    Ok(row(
        &work,
        format!("{neap:.1}%"),
        format!("first-fit: {first_fit:.1}%"),
        "–".into(),
        "> 95%",
        neap > 95.0,
    ))
}

pub fn largest_wait(_: &Setting) -> Result<Row> {
    let (neap, first_fit) = (figures().0.p99_hours(), figures().1.p99_hours());
    let (work, ratio) =
        (format!("p99 wait of its {} largest jobs", figures().0.gang_waits.len()), neap / first_fit);
    Ok(row(
        &work,
        format!("{neap:.1} h"),
        format!("first-fit: {first_fit:.1} h"),
        format!("{ratio:.2} ×"),
        "≤ 0.5 ×",
        ratio <= 0.5,
    ))
}
