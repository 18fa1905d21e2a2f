//! The scheduler as a library, on one core and a simulated clock.

mod churn;
mod overload;
mod workload;

use crate::benchmark::Benchmark;

pub const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "backlog", peers: &[], measure: churn::memory },
    Benchmark { name: "placements", peers: &[], measure: churn::plain },
    Benchmark { name: "placements-hard", peers: &[], measure: churn::hard },
    Benchmark { name: "more-nodes", peers: &[], measure: churn::more_nodes },
    Benchmark { name: "more-backlog", peers: &[], measure: churn::more_backlog },
    Benchmark { name: "overload-use", peers: &[], measure: overload::usage },
    Benchmark { name: "overload-wait", peers: &[], measure: overload::largest_wait },
];
