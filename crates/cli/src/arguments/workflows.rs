//! The commands for schedules, versions and repairs.

use clap::{Args, Subcommand, ValueEnum, ValueHint};
use neap_spec::{Moment, Name};

#[derive(Subcommand)]
pub enum Workflows {
    /// Run again what failed in a run, and what follows it
    #[command(after_help = "Examples:
  neap retry r42
  neap retry r42 --from extract

The run keeps its id, and the definition and files that it started with.")]
    Retry {
        #[command(flatten)]
        run: Resumed,
        /// Start from this step instead, even if it succeeded
        #[arg(long, value_name = "STEP")]
        from: Option<Name>,
    },
    /// Have a step end as done or skipped, and let its run go on
    #[command(after_help = "Examples:\n  neap mark r42 extract done\n  neap mark r42 publish skipped")]
    Mark {
        #[command(flatten)]
        run: Resumed,
        step: Name,
        mark: Mark,
    },
    /// Let a step that waits for approval go on
    #[command(after_help = "Examples:\n  neap approve r42\n  neap approve r42 publish -m 'totals match'")]
    Approve(Decision),
    /// Fail a step that waits for approval
    #[command(after_help = "Examples:\n  neap reject r42 -m 'north is missing'")]
    Reject(Decision),
    /// Show the coming due times of one schedule, or of all
    #[command(after_help = "Examples:
  neap schedule                                        what is coming on this server
  neap schedule nightly.yaml --from 2027-03-27 --next 3    needs no server")]
    Schedule {
        /// A manifest, or the name of an applied job or workflow
        #[arg(value_name = "FILE_OR_NAME", value_hint = ValueHint::FilePath)]
        target: Option<String>,
        /// After this time, or from the start of this day [default: now]
        #[arg(long, value_name = "TIME")]
        from: Option<Moment>,
        /// How many
        #[arg(long, value_name = "N", default_value = "10", value_parser = clap::value_parser!(u32).range(1..=neap_spec::limits::DUE_TIMES as i64))]
        next: u32,
        /// Picks one of several in a file
        #[arg(long, requires = "target")]
        name: Option<Name>,
    },
    /// Run a schedule's past due times, and wait for them
    #[command(after_help = "Examples:
  neap backfill nightly --from 2027-01-01 --to 2027-01-07 --dry-run
  neap backfill nightly --from 2027-01-01 --to 2027-01-07 --parallel 2

Both days are included, in the schedule's zone. Ctrl-C cancels what is left.")]
    Backfill(Backfill),
    /// Stop a schedule from starting runs
    #[command(after_help = "Examples:\n  neap pause retail/etl/nightly")]
    Pause { name: String },
    /// Let a schedule start runs again, from now on
    #[command(after_help = "Examples:\n  neap resume retail/etl/nightly")]
    Resume { name: String },
    /// List the versions of a job, workflow or service, with what each changed
    #[command(after_help = "Examples:\n  neap versions nightly")]
    Versions { name: String },
    /// Compare two versions of a job, workflow or service
    #[command(after_help = "Examples:
  neap diff nightly --from 3 --to 7
  neap apply --dry-run nightly.yaml      compares a file with what is applied")]
    Diff {
        name: String,
        /// [default: the one before --to]
        #[arg(long, value_name = "VERSION")]
        from: Option<u32>,
        /// [default: the latest]
        #[arg(long, value_name = "VERSION")]
        to: Option<u32>,
    },
    /// Apply an earlier version again, with its files
    #[command(after_help = "Examples:\n  neap rollback nightly\n  neap rollback nightly --to 3 --dry-run")]
    Rollback {
        name: String,
        /// [default: the one before the latest]
        #[arg(long, value_name = "VERSION")]
        to: Option<u32>,
        /// Show the change, and make none
        #[arg(long)]
        dry_run: bool,
        /// Show a service's progress until it is done
        #[arg(short, long, conflicts_with = "dry_run")]
        wait: bool,
    },
}

#[derive(Args)]
pub struct Resumed {
    /// An id, or a name for its latest run
    #[arg(value_name = "ID")]
    pub run: String,
    /// Print the run's id, and do not wait
    #[arg(short, long)]
    pub detach: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mark {
    #[value(alias = "succeeded")]
    Done,
    Skipped,
}

#[derive(Args)]
pub struct Decision {
    /// An id, or a name for its latest run
    #[arg(value_name = "ID")]
    pub run: String,
    /// Needed only if several wait
    pub step: Option<Name>,
    /// Kept with the step, and in the audit trail
    #[arg(short = 'm', long, value_name = "TEXT")]
    pub comment: Option<String>,
}

#[derive(Args)]
pub struct Backfill {
    pub name: String,
    /// The first day, or a time
    #[arg(long, value_name = "DATE")]
    pub from: Moment,
    /// The last day, or a time
    #[arg(long, value_name = "DATE")]
    pub to: Moment,
    /// How many run at once [default: the schedule's `max_running`]
    #[arg(long, value_name = "N")]
    pub parallel: Option<u32>,
    /// Begin with the last due time
    #[arg(long)]
    pub newest_first: bool,
    /// Also run the due times that have succeeded
    #[arg(long)]
    pub rerun: bool,
    /// A parameter's value; may be repeated
    #[arg(short, long = "param", value_name = "K=V", value_parser = super::parameter)]
    pub params: Vec<(String, String)>,
    /// List the runs, and do not wait
    #[arg(short, long)]
    pub detach: bool,
    /// Show what would run, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Cancel what backfills have left to do in this range
    #[arg(long, conflicts_with_all = ["parallel", "newest_first", "rerun", "params"])]
    pub cancel: bool,
}
