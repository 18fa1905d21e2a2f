//! Turns measurements into the table, and judges them against their targets.

use std::time::Duration;

pub struct Row {
    pub work: String,
    pub neap: String,
    pub baseline: String,
    pub ratio: String,
    pub target: String,
    /// Absent where there is no target.
    pub is_met: Option<bool>,
    /// Absent where the peer was not measured.
    pub hyperqueue: Option<String>,
    pub nomad: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// Of the baseline's rate.
    AtLeastPercent(f64),
    /// The baseline's time.
    AtMostTimes(f64),
}

/// How long some number of tasks took.
#[derive(Clone, Copy)]
pub struct Timing {
    pub tasks: usize,
    pub took: Duration,
}

impl Timing {
    fn rate(self) -> f64 {
        self.tasks as f64 / self.took.as_secs_f64()
    }
}

pub struct Comparison {
    pub work: String,
    pub target: Target,
    pub neap: Timing,
    pub baseline_name: String,
    pub baseline: Timing,
    pub hyperqueue: Option<Timing>,
    pub nomad: Option<Timing>,
}

impl Comparison {
    pub fn row(&self) -> Row {
        let (target, is_met) = match self.target {
            Target::AtLeastPercent(least) => (format!("≥ {least}%"), self.ratio(self.neap) >= least),
            Target::AtMostTimes(most) => (format!("≤ {most} ×"), self.ratio(self.neap) <= most),
        };
        Row {
            work: self.work.clone(),
            neap: self.figure(self.neap),
            baseline: format!("{}: {}", self.baseline_name, self.figure(self.baseline)),
            ratio: self.ratio_text(self.neap),
            target,
            is_met: Some(is_met),
            hyperqueue: self.hyperqueue.map(|peer| self.peer_text(peer)),
            nomad: self.nomad.map(|peer| self.peer_text(peer)),
        }
    }

    fn ratio(&self, timing: Timing) -> f64 {
        match self.target {
            Target::AtLeastPercent(_) => 100.0 * timing.rate() / self.baseline.rate(),
            Target::AtMostTimes(_) => self.baseline.rate() / timing.rate(),
        }
    }

    fn ratio_text(&self, timing: Timing) -> String {
        let ratio = three_digits(self.ratio(timing));
        match self.target {
            Target::AtLeastPercent(_) => format!("{ratio}%"),
            Target::AtMostTimes(_) => format!("{ratio} ×"),
        }
    }

    fn figure(&self, timing: Timing) -> String {
        match self.target {
            Target::AtLeastPercent(_) => format!("{}/s", three_digits(timing.rate())),
            Target::AtMostTimes(_) => format!("{} ms", three_digits(timing.took.as_secs_f64() * 1e3)),
        }
    }

    fn peer_text(&self, peer: Timing) -> String {
        let fewer =
            if peer.tasks == self.neap.tasks { String::new() } else { format!("; {} tasks", peer.tasks) };
        format!("{} ({}{fewer})", self.figure(peer), self.ratio_text(peer))
    }
}

pub fn three_digits(number: f64) -> String {
    let decimals = [100.0, 10.0].into_iter().filter(|&bound| number < bound).count();
    format!("{number:.decimals$}")
}

pub fn table(rows: &[Row]) -> String {
    let line = |cells: [&str; 8]| format!("| {} |\n", cells.join(" | "));
    let mut table = line(["Work", "Neap", "Baseline", "Ratio", "Target", "Result", "HyperQueue", "Nomad"]);
    table += &line(["---"; 8]);
    for row in rows {
        let result = row.is_met.map_or("–", |is_met| if is_met { "met" } else { "**missed**" });
        let [hyperqueue, nomad] = [&row.hyperqueue, &row.nomad].map(|peer| peer.as_deref().unwrap_or("–"));
        table +=
            &line([&row.work, &row.neap, &row.baseline, &row.ratio, &row.target, result, hyperqueue, nomad]);
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn against_one_second(target: Target, milliseconds: u64) -> String {
        let timing = |tasks, milliseconds| Timing { tasks, took: Duration::from_millis(milliseconds) };
        let comparison = Comparison {
            work: "work".into(),
            target,
            neap: timing(100, milliseconds),
            baseline_name: "base".into(),
            baseline: timing(100, 1000),
            hyperqueue: None,
            nomad: matches!(target, Target::AtLeastPercent(_)).then(|| timing(10, 2000)),
        };
        table(&[comparison.row()]).lines().last().unwrap().into()
    }

    #[test]
    fn a_rate_must_reach_its_share_of_the_baseline() {
        assert_eq!(
            against_one_second(Target::AtLeastPercent(80.0), 2000),
            "| work | 50.0/s | base: 100/s | 50.0% | ≥ 80% | **missed** | – | 5.00/s (5.00%; 10 tasks) |"
        );
        assert!(against_one_second(Target::AtLeastPercent(80.0), 1200).contains("| met |"));
    }

    #[test]
    fn a_time_must_stay_within_its_multiple_of_the_baseline() {
        assert_eq!(
            against_one_second(Target::AtMostTimes(2.5), 2000),
            "| work | 2000 ms | base: 1000 ms | 2.00 × | ≤ 2.5 × | met | – | – |"
        );
        assert!(against_one_second(Target::AtMostTimes(2.5), 2600).contains("missed"));
    }
}
