//! What Neap itself costs on one machine. Every task is `true`, so all that is measured is overhead.

mod backlog;
mod idle;
mod latency;
mod throughput;

pub use self::latency::chain_workflow;
use crate::benchmark::Benchmark;
use crate::peers::Peer::{HyperQueue, Nomad};

pub const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "array", peers: &[HyperQueue, Nomad], measure: throughput::array },
    Benchmark { name: "jobs", peers: &[HyperQueue, Nomad], measure: throughput::separate_jobs },
    Benchmark { name: "chain", peers: &[HyperQueue], measure: latency::chain },
    Benchmark { name: "warm", peers: &[HyperQueue, Nomad], measure: latency::warm_job },
    Benchmark { name: "cold", peers: &[HyperQueue, Nomad], measure: latency::first_job },
    Benchmark { name: "idle", peers: &[Nomad], measure: idle::after_one_job },
    Benchmark { name: "waiting", peers: &[], measure: backlog::in_a_server },
];
