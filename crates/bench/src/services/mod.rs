//! Services: many instances, many definitions, and the gateway.

mod catalog;
mod gateway;
mod instances;

use crate::benchmark::Benchmark;
use crate::peers::Peer::{Haproxy, Nomad};

pub const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "instances", peers: &[Nomad], measure: instances::start },
    Benchmark { name: "footprint", peers: &[Nomad], measure: instances::footprint },
    Benchmark { name: "restart", peers: &[Nomad], measure: instances::restart },
    Benchmark { name: "catalog", peers: &[], measure: catalog::at_scale },
    Benchmark { name: "gateway", peers: &[Haproxy], measure: gateway::requests },
];
