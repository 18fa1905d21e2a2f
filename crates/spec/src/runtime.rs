//! The Runtime manifest: a named way to run Spark.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::quoted;
use crate::read::{Field, Fields, Read};
use crate::spark::read_conf;
use crate::task::read_variables;
use crate::{Invalid, Name, Source, SparkVersion};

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
    pub(crate) fn read_from(mut fields: Fields) -> Option<Self> {
        let name = fields.required("name", "default");
        let (version, home) = (fields.optional("version"), fields.optional("home"));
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
        let is_coordinate =
            |text: &str| text.split(':').filter(|part| !part.is_empty()).count() == 3 && !text.contains(',');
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
        if version.is_some() && home.is_some() {
            let invalid = Invalid::new("a runtime has `version` or `home`, not both");
            fields.field.note(|| invalid.hint("a home has its own version").at(["version"]));
        }
        fields.finish(&["image", "catalog"]);
        Some(Self {
            name: name?,
            version,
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
        let (masters, version) =
            (fields.required("masters", "[shuffle:9097]"), fields.required("version", "0.6.1"));
        fields.finish(&[]);
        Some(Self { masters: masters?, version: version? })
    }
}
