//! The commands for services.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use neap_spec::{Cpu, Memory, Name, QueuePath};

#[derive(Subcommand)]
pub enum Services {
    /// Set how many instances a service has, until it is next applied
    #[command(
        allow_missing_positional = true,
        override_usage = "neap scale [OPTIONS] NAME N\n       neap scale [OPTIONS] --tree QUEUE 0",
        after_help = "Examples:
  neap scale web 5 --wait
  neap scale --tree retail/search 0          every service in that queue or beneath it
  neap scale --tree retail/search reset      each as its manifest says"
    )]
    Scale {
        #[arg(required_unless_present = "tree", conflicts_with = "tree")]
        name: Option<String>,
        /// A number, or `reset`
        #[arg(value_name = "N", value_parser = size)]
        instances: Size,
        /// Every service in this queue or beneath it
        #[arg(long, value_name = "QUEUE")]
        tree: Option<QueuePath>,
        /// Show its progress until it is done
        #[arg(short, long)]
        wait: bool,
    },
    /// Replace a service's instances, as an upgrade does
    #[command(after_help = "Examples:\n  neap restart web --wait")]
    Restart(Named),
    /// Let an upgrade go on past its canaries
    #[command(
        after_help = "Examples:\n  neap promote web --wait\n  neap rollback web         calls it off instead"
    )]
    Promote(Named),
    /// Start servers from an archive, each on a node of its own and with a volume
    #[command(after_help = "Examples:
  neap deploy db db-1.4.tar.gz -n 3 --port client --port peer -- db-1.4/start.sh
  neap deploy db db-1.4.tar.gz -n 3 --print -- db-1.4/start.sh > db.yaml
Each has $PORT_<NAME>, $NEAP_PEERS_<NAME> and $NEAP_DATA. To upgrade, deploy another archive.")]
    Deploy(Box<Deploy>),
    /// Run a command inside an instance of a service
    #[command(after_help = "Examples:
  neap exec web                      a shell in its first instance
  neap exec db --index 2 -- ls -l
The exit status is the command's.")]
    Exec {
        name: String,
        /// [default: the first that runs]
        #[arg(long, value_name = "N")]
        index: Option<u32>,
        /// [default: sh]
        #[arg(last = true, value_hint = ValueHint::CommandName)]
        command: Vec<String>,
    },
    /// Carry callers to services in a process of its own, which goes on while the server is down
    #[command(after_help = "Examples:
  neap gateway --listen 127.0.0.1:8080
  neap gateway --listen 0.0.0.0:443 --tls-cert wildcard.pem --tls-key wildcard.key
It needs a server admin's token.")]
    Gateway(Gateway),
}

#[derive(Clone, Copy)]
pub struct Size(pub Option<u32>);

fn size(text: &str) -> Result<Size, &'static str> {
    (text != "reset")
        .then(|| text.parse().map_err(|_| "give a whole number, or `reset`"))
        .transpose()
        .map(Size)
}

#[derive(Args)]
pub struct Named {
    pub name: String,
    /// Show its progress until it is done
    #[arg(short, long)]
    pub wait: bool,
}

#[derive(Args)]
pub struct Deploy {
    pub name: Name,
    /// A zip or tar file, or its URL. It is unpacked into each instance's directory
    #[arg(value_hint = ValueHint::FilePath)]
    pub archive: String,
    /// A program and its arguments, which may have templates
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
    #[arg(short = 'n', long, value_name = "N", default_value = "1")]
    pub instances: u32,
    #[arg(short, long)]
    pub queue: Option<QueuePath>,
    /// A port's name; may be repeated. An instance is ready once it listens on the first
    #[arg(long = "port", value_name = "NAME")]
    pub ports: Vec<String>,
    /// For each instance
    #[arg(long)]
    pub cpu: Option<Cpu>,
    /// For each instance
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Memory>,
    /// Of each claim on Kubernetes [default: 1Gi]
    #[arg(long, value_name = "SIZE")]
    pub volume: Option<Memory>,
    #[arg(long)]
    pub image: Option<String>,
    /// Print the manifest, and start nothing
    #[arg(long)]
    pub print: bool,
}

#[derive(Args)]
pub struct Gateway {
    /// Services' own ports are opened on its address too
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,
    /// A certificate for the services' names, with its chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS, although tokens then cross the network in the clear
    #[arg(long)]
    pub allow_plaintext: bool,
    /// [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<std::num::NonZeroUsize>,
}
