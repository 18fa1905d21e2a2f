//! The Runtime manifest: a named way to run Spark.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::spark::read_conf;
use crate::task::read_variables;
use crate::{Invalid, Name, Problem, Source, SparkVersion};

/// Old names that Spark still reads where the present one is not set, each after the present one, less `spark.`.
const FORMER_NAMES: [(&str, &str); 25] = [
    ("driver.memoryOverhead", "yarn.driver.memoryOverhead"),
    ("executor.failuresValidityInterval", "yarn.executor.failuresValidityInterval"),
    ("executor.logs.rolling.maxSize", "executor.logs.rolling.size.maxBytes"),
    ("executor.maxNumFailures", "yarn.max.executor.failures"),
    ("executor.memoryOverhead", "yarn.executor.memoryOverhead"),
    ("executor.userClassPathFirst", "files.userClassPathFirst"),
    ("io.compression.lz4.blockSize", "io.compression.lz4.block.size"),
    ("io.compression.snappy.blockSize", "io.compression.snappy.block.size"),
    ("kafka.consumer.cache.capacity", "sql.kafkaConsumerCache.capacity"),
    ("kerberos.access.hadoopFileSystems", "yarn.access.hadoopFileSystems"),
    ("kerberos.access.hadoopFileSystems", "yarn.access.namenodes"),
    ("kerberos.keytab", "yarn.keytab"),
    ("kerberos.principal", "yarn.principal"),
    ("kerberos.relogin.period", "yarn.kerberos.relogin.period"),
    ("kryoserializer.buffer", "kryoserializer.buffer.mb"),
    ("kryoserializer.buffer.max", "kryoserializer.buffer.max.mb"),
    ("memory.offHeap.enabled", "unsafe.offHeap"),
    ("network.maxRemoteBlockSizeFetchToMem", "maxRemoteBlockSizeFetchToMem"),
    ("network.maxRemoteBlockSizeFetchToMem", "reducer.maxReqSizeShuffleToMem"),
    ("reducer.maxSizeInFlight", "reducer.maxMbInFlight"),
    ("scheduler.listenerbus.eventqueue.capacity", "scheduler.listenerbus.eventqueue.size"),
    ("shuffle.file.buffer", "shuffle.file.buffer.kb"),
    ("storage.blockManagerHeartbeatTimeoutMs", "storage.blockManagerSlaveTimeoutMs"),
    ("streaming.fileStream.minRememberDuration", "streaming.minRememberDuration"),
    ("yarn.jars", "yarn.jar"),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Runtime {
    /// The one named `default` is for tasks that name none.
    pub name: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<SparkVersion>,
    /// A Spark on the server's machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub home: Option<PathBuf>,
    /// What has this Spark on Kubernetes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Uploaded. One that is another version of a jar of Spark's takes its place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jars: Vec<Source>,
    /// Maven coordinates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<String>,
    /// Requirements for pip.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub python: Vec<String>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub env: IndexMap<String, String>,
    /// Settings that a task may change.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub conf: IndexMap<String, String>,
    /// Settings that it may not.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub locked: IndexMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub juicefs: Option<JuiceFs>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub celeborn: Option<Celeborn>,
}

/// Makes `jfs://` work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JuiceFs {
    /// The address of the volume's metadata engine.
    pub meta: String,
    /// Of its Hadoop client.
    pub version: String,
}

/// Sends shuffles to a Celeborn cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Celeborn {
    /// Each as `HOST:PORT`.
    pub masters: Vec<String>,
    /// Of its Spark client.
    pub version: String,
}

impl Runtime {
    /// The old names under which Spark still looks for a setting.
    pub fn former_names(setting: &str) -> impl Iterator<Item = String> {
        let pairs =
            FORMER_NAMES.iter().filter(|(present, _)| setting.strip_prefix("spark.") == Some(present));
        pairs.map(|(_, former)| format!("spark.{former}"))
    }

    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let name = fields.required("name", "default");
        let (version, home) = (fields.optional("version"), fields.optional("home"));
        let image = fields.get("image").and_then(|image| crate::container::read_image(&image));
        let jars: Vec<Source> = fields.or_default("jars");
        let (packages, python): (Vec<String>, Vec<String>) =
            (fields.or_default("packages"), fields.or_default("python"));
        let env = read_variables(&mut fields, String::read);
        let (conf, locked) = (read_conf(&mut fields, "conf"), read_conf(&mut fields, "locked"));
        let (juicefs, celeborn) = (fields.optional("juicefs"), fields.optional("celeborn"));
        let refuse = |list: &str, at: usize, text: &str, what: &str, hint: &str| {
            let invalid = Invalid::new(format!("{} is not {what}", quoted(text))).hint(hint);
            fields.field.note(|| invalid.at([list, &at.to_string()]));
        };
        for (at, jar) in jars.iter().enumerate().filter(|(_, jar)| !jar.as_str().ends_with(".jar")) {
            refuse("jars", at, jar.as_str(), "a jar", "name each `.jar` file");
        }
        let is_part =
            |part: &str| !part.is_empty() && !part.contains(|c: char| c == ',' || c.is_whitespace());
        let is_coordinate = |text: &str| text.split(':').count() == 3 && text.split(':').all(is_part);
        for (at, package) in packages.iter().enumerate().filter(|(_, package)| !is_coordinate(package)) {
            refuse("packages", at, package, "a Maven package", "write it as `GROUP:ARTIFACT:VERSION`");
        }
        for (at, option) in python.iter().enumerate().filter(|(_, requirement)| requirement.starts_with('-'))
        {
            refuse(
                "python",
                at,
                option,
                "a requirement",
                "write it as `pandas==2.3.1`; pip's options go in `env`",
            );
        }
        for (present, former) in FORMER_NAMES {
            let former = format!("spark.{former}");
            if locked.contains_key(&former) {
                let invalid = Invalid::new(format!("`{former}` is an old name, which a task could overrule"))
                    .hint(format!("lock `spark.{present}`"));
                fields.field.note(|| Problem { in_key: true, ..invalid.at(["locked", &former]) });
            }
        }
        if version.is_some() && home.is_some() {
            let invalid = Invalid::new("a runtime has `version` or `home`, not both");
            fields.field.note(|| invalid.hint("a home has its own version").at(["version"]));
        }
        fields.finish(&["catalog"]);
        Some(Self {
            name: name?,
            version,
            image,
            home,
            jars,
            packages,
            python,
            env,
            conf,
            locked,
            juicefs,
            celeborn,
        })
    }
}

impl Read for JuiceFs {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let (meta, version) =
            (fields.required("meta", "redis://db:6379/1"), fields.required("version", "1.3.0"));
        fields.finish(&[]);
        Some(Self { meta: meta?, version: version? })
    }
}

impl Read for Celeborn {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let masters: Option<Vec<String>> = fields.required("masters", "[shuffle:9097]");
        let version = fields.required("version", "0.6.1");
        if masters.as_ref().is_some_and(Vec::is_empty) {
            field
                .note(|| Invalid::new("Celeborn needs a master").hint("write `[HOST:PORT]`").at(["masters"]));
        }
        fields.finish(&[]);
        Some(Self { masters: masters?, version: version? })
    }
}
