//! `neap spark-submit` beside Spark's own. Both get the same release, Java, Python, directory, arguments and
//! environment, and neither is tuned. The clock covers the whole command.

pub mod install;
mod jobs;
mod rows;
mod sides;

use crate::benchmark::Benchmark;
use crate::peers::Peer::Spark;

pub const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "spark-small-cold", peers: &[Spark], measure: rows::small_cold },
    Benchmark { name: "spark-small-standby", peers: &[Spark], measure: rows::small_on_standby },
    Benchmark { name: "spark-tpch-cold", peers: &[Spark], measure: rows::tpch_cold },
    Benchmark { name: "spark-tpch-standby", peers: &[Spark], measure: rows::tpch_on_standby },
    Benchmark { name: "spark-arrivals", peers: &[Spark], measure: rows::arrivals },
    Benchmark { name: "spark-long", peers: &[Spark], measure: rows::long_job },
];
