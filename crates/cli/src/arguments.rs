//! The command line. The doc comments here are the help.

pub mod services;
pub mod tenancy;
pub mod workflows;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use neap_spec::{Cpu, Memory, Moment, Name, Period, QueuePath, SparkVersion, State};

/// Runs Spark applications, workflows, jobs and services in fair queues
#[derive(Parser)]
#[command(
    name = "neap",
    version,
    after_help = "Examples:
  neap run -- echo hello        run a command through the default queue
  neap run nightly.yaml         run a workflow, and watch it
  neap get runs                 see what has run

Environment:
  NEAP_HOME             the local server's state [default: ~/.local/share/neap]
  NEAP_URL, NEAP_TOKEN  a remote server; without them or `neap login`, the local one is started if need be
  NEAP_CA               a file with the certificate of that server's private authority

Exit status:
  0 done, 1 the run failed or was cancelled, 2 bad input, 3 the server is unreachable or said no"
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// How to report
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", display_order = 900)]
    pub output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    #[value(alias = "table")]
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a run, show its progress and output, and wait for it
    #[command(after_help = "Examples:
  neap run -- make test                          a command, here and with this environment
  neap run --count 100 --cpu 0.5 -- ./part.sh    100 tasks, each with its own $NEAP_INDEX
  neap run nightly.yaml --param region=south     a manifest; queues in the file are applied too
  neap run retail/etl/nightly --detach           something that was applied; prints the run's id

Ctrl-C cancels the run. If the terminal is closed instead, the run goes on.")]
    Run(Box<Run>),
    /// Run a Spark application, with spark-submit's arguments
    #[command(disable_help_flag = true)]
    SparkSubmit {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_hint = ValueHint::FilePath)]
        words: Vec<std::ffi::OsString>,
    },
    /// Print a link to a run's Spark UI, live or from its history, or to a service, that signs you in
    #[command(after_help = "Examples:
  neap ui r42
  xdg-open \"$(neap ui nightly aggregate)\"")]
    Ui {
        /// An id, or a name for its latest run
        #[arg(value_name = "ID")]
        run: String,
        /// [default: the latest that ran Spark]
        step: Option<Name>,
    },
    /// Create or update what manifests describe, all or nothing
    #[command(after_help = "Examples:
  neap apply queues.yaml nightly.yaml
  neap apply --dry-run nightly.yaml      show what would change
  neap apply web.yaml --wait             follow a service's rollout, and fail if it does
  neap apply pipelines/ --prune          every manifest beneath it; deletes those that are gone from it

Applying a job or workflow does not start it: its schedule or `neap run NAME` does.")]
    Apply(Apply),
    /// Validate manifests, with no server
    #[command(after_help = "Examples:
  neap check nightly.yaml
  neap check -o json *.yaml      each problem with its file, line and column")]
    Check {
        /// Manifests, or folders of them; `-` is standard input
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// List things of a kind, or show one
    #[command(after_help = "Examples:
  neap get runs --state failed
  neap get runs r42 -o json
  neap get runs r42 --launch
  neap get queues
  neap get services --queue retail --watch
  neap get workflows retail/etl/nightly")]
    Get(Get),
    /// Wait for a run to end; the exit status says how it did
    #[command(after_help = "Examples:
  neap wait r42 && echo it worked
  neap wait \"$(neap run --detach nightly.yaml)\" -o json")]
    Wait {
        /// An id, or a name for its latest run
        #[arg(value_name = "ID")]
        run: String,
        /// Give up after this long, with status 3; the run goes on
        #[arg(long, value_name = "DURATION")]
        timeout: Option<Period>,
    },
    /// Stop a run and all of its processes
    #[command(after_help = "Examples:
  neap cancel r42

Tasks get SIGTERM, and SIGKILL after their `grace` (10s by default).")]
    Cancel {
        /// An id, or a name for its latest run
        #[arg(value_name = "ID")]
        run: String,
        /// Do not wait for its processes to end
        #[arg(short, long)]
        detach: bool,
    },
    #[command(flatten)]
    Workflows(workflows::Workflows),
    #[command(flatten)]
    Services(services::Services),
    /// Show a run's output, or a service's
    #[command(after_help = "Examples:
  neap logs r42
  neap logs r42 aggregate -f
  neap logs nightly --grep 'ERROR|WARN' --timestamps")]
    Logs(Logs),
    /// Say why a run waits, or why it failed
    #[command(after_help = "Examples:\n  neap why r42")]
    Why {
        /// An id, or a name for its latest run
        #[arg(value_name = "ID")]
        run: String,
    },
    /// Delete finished runs with their files, definitions, runtimes, clusters, pools, or empty queues
    #[command(after_help = "Examples:
  neap delete run r41 r42
  neap delete workflow retail/etl/nightly
  neap delete service db --data
  neap delete services --tree retail/search")]
    Delete(Delete),
    /// Check that the cluster and the storage do what the server relies on, and say what to fix
    #[command(after_help = "Examples:
  neap doctor
  neap doctor -o json")]
    Doctor,
    /// Replay history or a trace against other queues, pools or nodes
    #[command(after_help = "Examples:
  neap sim --with more-nodes.yaml                 this server's last week, as it was and with the changes
  neap sim week.yaml --with night-pool.yaml       a trace file; no server is needed
  neap sim --since 1d --print-trace > day.yaml")]
    Sim(Sim),
    /// Have a node take no new tasks
    #[command(after_help = "Examples:\n  neap cordon local")]
    Cordon { node: Name },
    /// Cordon a node, and evict its tasks; they run again, at no cost to their retries
    #[command(after_help = "Examples:\n  neap drain local")]
    Drain { node: Name },
    /// Have a node take tasks again
    #[command(after_help = "Examples:\n  neap uncordon local")]
    Uncordon { node: Name },
    /// Show the server's address, process and version
    #[command(after_help = "Examples:\n  neap info -o json")]
    Info,
    #[command(flatten)]
    Tenancy(tenancy::Tenancy),
    /// Run the server in the foreground, or stop it
    #[command(after_help = "Examples:
  neap server --cpu 16 --memory 64Gi
  neap server stop           tasks run on, and the next server adopts them
  neap server stop --all     cancel every run first")]
    Server(Server),
    /// Print the JSON Schema of manifests, for editors
    #[command(after_help = "Examples:\n  neap schema > neap.schema.json")]
    Schema,
    /// Print a shell's completion script
    #[command(after_help = "Examples:
  neap completions bash > ~/.local/share/bash-completion/completions/neap
  neap completions fish > ~/.config/fish/completions/neap.fish")]
    Completions { shell: clap_complete::Shell },
    #[command(name = neap_local::keeper::COMMAND, hide = true)]
    Keeper { home: PathBuf },
    #[command(name = neap_container::COMMAND, hide = true)]
    Container { folder: PathBuf },
    #[command(name = neap_local::enter::COMMAND, hide = true)]
    Enter,
    #[command(name = neap_core::LOOK, hide = true)]
    Look { kind: Sought, place: String },
    #[command(name = neap_remote::COMMAND, hide = true)]
    Outside { order: PathBuf },
    #[command(name = neap_kube::courier::COMMAND, hide = true, subcommand)]
    Courier(Errand),
}

#[derive(Args)]
pub struct Apply {
    /// Manifests, or folders of them; `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Show the change, and make none
    #[arg(long)]
    pub dry_run: bool,
    /// Delete the jobs, workflows and services that you applied in this set before, and that are not in it now
    #[arg(long)]
    pub prune: bool,
    /// A name for these manifests together [default: that of the folder, if one folder is given]
    #[arg(long, value_name = "NAME")]
    pub set: Option<Name>,
    /// Show the services' progress until they are ready, and fail with the cause if one does
    #[arg(short, long, conflicts_with = "dry_run")]
    pub wait: bool,
}

#[derive(Args)]
pub struct Delete {
    pub kind: Kind,
    /// Ids or full paths
    #[arg(required = true, value_name = "NAME")]
    pub names: Vec<String>,
    /// The names are queues: delete every service in or beneath them
    #[arg(long)]
    pub tree: bool,
    /// Delete the services' volumes too, even if the services have gone already
    #[arg(long)]
    pub data: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Sought {
    File,
    Url,
    S3,
}

#[derive(Subcommand)]
pub enum Errand {
    Fetch,
    Keep { outputs: Vec<String> },
    Probe { addresses: Vec<String> },
}

#[derive(Args)]
#[command(
    override_usage = "neap run [OPTIONS] FILE\n       neap run [OPTIONS] NAME\n       neap run [OPTIONS] -- COMMAND..."
)]
pub struct Run {
    /// A manifest, or the name of an applied job or workflow
    #[arg(value_name = "FILE_OR_NAME", value_hint = ValueHint::FilePath, required_unless_present = "command")]
    pub target: Option<String>,
    /// A program and its arguments
    #[arg(last = true, conflicts_with = "target", value_hint = ValueHint::CommandName)]
    pub command: Vec<String>,
    /// Print the run's id, and do not wait
    #[arg(short, long)]
    pub detach: bool,
    /// Check it and show what would run, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The queue to run in
    #[arg(short, long)]
    pub queue: Option<QueuePath>,
    /// A parameter's value; may be repeated
    #[arg(short, long = "param", value_name = "K=V", value_parser = parameter)]
    pub params: Vec<(String, String)>,
    /// The due time that it is for, or a day [default: now]
    #[arg(long, value_name = "TIME")]
    pub due: Option<Moment>,
    /// Start nothing if you have used this key before, and give that run instead
    #[arg(long)]
    pub key: Option<String>,
    /// For each task: 2, 0.5 or 500m
    #[arg(long)]
    pub cpu: Option<Cpu>,
    /// For each task, which is killed beyond it: 512Mi or 4G
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Memory>,
    /// How many tasks each step has
    #[arg(long, value_name = "N")]
    pub count: Option<u32>,
    /// How often a failed task is tried again
    #[arg(long, value_name = "N")]
    pub retries: Option<u32>,
    /// For each attempt: 90s or 2h
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<Period>,
    /// For each task
    #[arg(long, value_name = "N")]
    pub gpu: Option<u32>,
    /// Start all of a step's tasks together, or none
    #[arg(long)]
    pub gang: bool,
    /// Higher goes first inside the queue, and may evict lower [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
    /// A container's image, for the steps that name none
    #[arg(long)]
    pub image: Option<String>,
    /// For its Spark steps
    #[arg(long, value_name = "NAME")]
    pub runtime: Option<Name>,
    /// For its Spark steps: 3.5 or 4.1.1
    #[arg(long, value_name = "VERSION")]
    pub spark_version: Option<SparkVersion>,
    /// An outside cluster for its Spark steps
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<Name>,
    /// Names a command's run, or picks one of several in a file
    #[arg(long)]
    pub name: Option<Name>,
}

fn parameter(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    #[value(alias = "run")]
    Runs,
    #[value(alias = "job")]
    Jobs,
    #[value(alias = "workflow")]
    Workflows,
    #[value(alias = "service")]
    Services,
    #[value(alias = "queue")]
    Queues,
    #[value(alias = "pool")]
    Pools,
    #[value(alias = "node")]
    Nodes,
    #[value(alias = "runtime")]
    Runtimes,
    #[value(alias = "cluster")]
    Clusters,
}

impl Kind {
    /// As in the API's paths.
    pub fn plural(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
}

#[derive(Args)]
pub struct Get {
    pub kind: Kind,
    /// An id or a full path
    pub name: Option<String>,
    /// Only runs or services in this queue or beneath it
    #[arg(short, long)]
    pub queue: Option<QueuePath>,
    /// Only runs in this state
    #[arg(long, value_parser = state)]
    pub state: Option<State>,
    /// Only runs of this job or workflow
    #[arg(long, value_name = "NAME")]
    pub of: Option<String>,
    /// With a run, show the command, environment and settings of its attempts
    #[arg(long, requires = "name")]
    pub launch: bool,
    /// Go on, with a line for each change to a service
    #[arg(short, long, conflicts_with = "name")]
    pub watch: bool,
    /// How many to list [default: 30 runs in a table, otherwise all]
    #[arg(short = 'n', long, value_name = "N")]
    pub limit: Option<usize>,
}

fn state(text: &str) -> Result<State, serde::de::value::Error> {
    serde::Deserialize::deserialize(serde::de::value::StrDeserializer::new(text))
}

#[derive(Args)]
pub struct Logs {
    /// An id, or a name for its latest run
    #[arg(value_name = "ID")]
    pub run: String,
    pub step: Option<Name>,
    /// Go on until the run has ended
    #[arg(short, long)]
    pub follow: bool,
    /// Only lines that match this regular expression
    #[arg(long, value_name = "RE")]
    pub grep: Option<regex::bytes::Regex>,
    /// Only the task with this index
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
    /// Leave out the output of Spark's executors on Kubernetes
    #[arg(long)]
    pub driver: bool,
    /// Put its time before each line
    #[arg(short, long)]
    pub timestamps: bool,
}

#[derive(Args)]
pub struct Sim {
    /// A trace; without one, the server's own history
    #[arg(value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Nodes, queues and pools that replace those of their names, and more arrivals; may be repeated
    #[arg(long, value_name = "FILE")]
    pub with: Vec<PathBuf>,
    /// How much of the server's history
    #[arg(long, value_name = "DURATION", default_value = "7d", conflicts_with = "trace")]
    pub since: Period,
    /// Print the server's history as a trace, and replay nothing
    #[arg(long, conflicts_with_all = ["trace", "with"])]
    pub print_trace: bool,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Server {
    #[command(subcommand)]
    pub command: Option<ServerCommand>,
    /// The API's address [default: a port on 127.0.0.1, which this home then keeps]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// Run tasks as pods, in the cluster that KUBECONFIG names or that this is in
    #[arg(long)]
    pub kubernetes: bool,
    /// Keep the state in PostgreSQL, which several replicas may share
    #[arg(long, value_name = "URL", env = "NEAP_DATABASE", hide_env_values = true)]
    pub database: Option<String>,
    /// Where other replicas reach this one [default: where it listens]
    #[arg(long, value_name = "IP")]
    pub advertise: Option<IpAddr>,
    /// Make this replica's token, keys and machine those that all must share; stop the others first
    #[arg(long)]
    pub replace_shared: bool,
    /// Serve the API over TLS with this certificate and its chain, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS, although tokens then cross the network in the clear
    #[arg(long)]
    pub allow_plaintext: bool,
    /// Schedule as if the machine had this many cores
    #[arg(long, value_name = "N")]
    pub cpu: Option<Cpu>,
    /// Schedule as if the machine had this much memory
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Memory>,
    /// Schedule this many GPUs, numbered from 0
    #[arg(long, value_name = "N")]
    pub gpu: Option<u16>,
    /// The settings file [default: config.yaml in the home, if it is there]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Tells the command that started it, on standard output, whether it came up.
    #[arg(long, hide = true)]
    pub background: bool,
}

#[derive(Subcommand)]
pub enum ServerCommand {
    /// Stop the server, and leave tasks running
    Stop {
        /// Cancel every run first. Services stop until the next start
        #[arg(long)]
        all: bool,
    },
    /// Register the server with systemd, so that schedules survive a reboot
    Install {
        /// Print the unit, and change nothing
        #[arg(long)]
        print: bool,
    },
    /// Copy a stopped server's state from SQLite into an empty PostgreSQL
    Move {
        /// [default: `database` in the settings]
        #[arg(long, value_name = "URL", env = "NEAP_DATABASE", hide_env_values = true)]
        database: Option<String>,
        /// The settings file [default: config.yaml in the home, if it is there]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
}
