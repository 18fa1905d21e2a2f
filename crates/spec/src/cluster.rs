//! The Cluster manifest: a YARN or a Spark Standalone that Neap submits to, and Spark's names for masters.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::spark::read_conf;
use crate::task::read_variables;
use crate::{Invalid, Name, QueuePath, TaskSize, written_as_text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Cluster {
    pub name: Name,
    pub master: Master,
    /// On the server's machine, with `yarn-site.xml`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub hadoop_conf: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub yarn_queue: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_label: Option<String>,
    /// For tasks that state none, as is `runtime`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<DeployMode>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Name>,
    /// Those that may use it, with the queues beneath them. All, by default.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queues: Vec<QueuePath>,
    /// The most of it that Neap's applications may have together.
    #[serde(default, skip_serializing_if = "crate::queue::is_default")]
    pub max: TaskSize,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub env: IndexMap<String, String>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub conf: IndexMap<String, String>,
}

/// What `--master` or `--remote` names.
#[derive(Clone, Debug, PartialEq)]
pub enum Master {
    /// No number of threads means all that there are.
    Local {
        threads: Option<u32>,
        tries: Option<u32>,
    },
    Yarn,
    /// The one that the server runs on, whatever address is given.
    Kubernetes,
    /// With its whole URL, as is `Connect`.
    Standalone(String),
    Connect(String),
}

/// Where the driver runs: on the server's machine, or in the outside cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum DeployMode {
    #[default]
    Client,
    Cluster,
}

written_as_text!(Master, "spark://master:7077");

impl Master {
    pub fn is_outside(&self) -> bool {
        matches!(self, Self::Yarn | Self::Standalone(_))
    }

    /// Any one of a Standalone cluster's masters leads to all of it.
    pub fn leads_to(&self, other: &Self) -> bool {
        let (Self::Standalone(one), Self::Standalone(other)) = (self, other) else { return self == other };
        let [ours, theirs] = [one, other].map(|url| url.trim_start_matches("spark://").split(','));
        ours.into_iter().any(|address| theirs.clone().any(|theirs| theirs.eq_ignore_ascii_case(address)))
    }
}

impl FromStr for Master {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let number = |text: &str| text.trim().parse().ok().filter(|number| (1..=100_000).contains(number));
        let local = || {
            let inside = text.strip_prefix("local[")?.strip_suffix(']')?;
            let (threads, tries) =
                inside.split_once(',').map_or((inside, None), |(one, other)| (one, Some(other)));
            Some(Self::Local {
                threads: if threads.trim() == "*" { None } else { Some(number(threads)?) },
                tries: tries.map_or(Some(None), |tries| number(tries).map(Some))?,
            })
        };
        let is_address = |text: &str| {
            let is_host = |host: &str| !host.is_empty() && !host.contains(['/', '@', ' ']);
            text.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok())
        };
        let master = match text.split_once("://") {
            None if text == "yarn" => Some(Self::Yarn),
            None if text == "local" => Some(Self::Local { threads: Some(1), tries: None }),
            None => local(),
            Some(("spark", addresses)) => {
                addresses.split(',').all(is_address).then(|| Self::Standalone(text.into()))
            }
            Some(("k8s", _)) => Some(Self::Kubernetes),
            Some(("sc", _)) => Some(Self::Connect(text.into())),
            Some(_) => None,
        };
        master.ok_or_else(|| {
            Invalid::new(format!("{} is not a master that Neap can submit to", quoted(text)))
                .hint("write `local[N]`, `yarn`, `spark://HOST:PORT` or `k8s://HOST`")
        })
    }
}

impl fmt::Display for Master {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Local { threads, tries } => {
                let threads = threads.map_or("*".into(), |threads| threads.to_string());
                write!(f, "local[{threads}{}]", tries.map(|tries| format!(",{tries}")).unwrap_or_default())
            }
            Self::Yarn => f.write_str("yarn"),
            Self::Kubernetes => f.write_str("k8s://https://kubernetes.default.svc"),
            Self::Standalone(url) | Self::Connect(url) => f.write_str(url),
        }
    }
}

impl fmt::Display for DeployMode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl Read for DeployMode {
    fn read(field: &Field) -> Option<Self> {
        field.choice("mode", &[("client", Self::Client), ("cluster", Self::Cluster)])
    }
}

impl Cluster {
    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let (name, master) = (fields.required("name", "hadoop"), fields.required::<Master>("master", "yarn"));
        let hadoop_conf = fields.optional("hadoop_conf");
        let (yarn_queue, node_label) = (fields.optional("yarn_queue"), fields.optional("node_label"));
        let (mode, runtime) = (fields.optional("mode"), fields.optional("runtime"));
        let (queues, max) = (fields.or_default("queues"), fields.or_default("max"));
        let (env, conf) = (read_variables(&mut fields, String::read), read_conf(&mut fields, "conf"));
        match &master {
            Some(Master::Yarn) => fields.require("hadoop_conf", "/etc/hadoop/conf"),
            Some(Master::Standalone(_)) => {
                for name in ["yarn_queue", "node_label"].into_iter().filter(|name| fields.has(name)) {
                    fields
                        .field
                        .note(|| Invalid::new(format!("`{name}` is for YARN")).hint("remove it").at([name]));
                }
            }
            Some(_) => fields.field.note(|| {
                Invalid::new("this is no outside cluster")
                    .hint("write `yarn` or `spark://HOST:PORT`")
                    .at(["master"])
            }),
            None => {}
        }
        fields.finish(&[]);
        Some(Self {
            name: name?,
            master: master?,
            hadoop_conf,
            yarn_queue,
            node_label,
            mode,
            runtime,
            queues,
            max,
            env,
            conf,
        })
    }
}
