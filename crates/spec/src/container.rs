//! What a task may say about its container and its pod. These fields are the whole list of what a tenant can set there.

mod image;
mod port;

use std::collections::BTreeMap;
use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::image::Image;
pub use self::port::Port;
pub(crate) use self::port::read_ports;
use crate::problem::quoted;
use crate::queue::is_default;
use crate::read::{Field, Fields, Read};
use crate::task::{argument, read_variables};
use crate::{Command, Cpu, FullPath, Invalid, Memory, Name, Resources, limits};

/// What becomes of a task whose node has stopped answering, and may still be running it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnLost {
    /// Until the node is back, or is known to be dead.
    #[default]
    Wait,
    Replace,
}

/// A claim or a ConfigMap of the tenant's, or else empty room that goes with the task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Volume {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_map: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Memory>,
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
}

/// It starts before the task, shares its network and volumes, and is stopped after it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sidecar {
    pub image: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Command>,
    pub cpu: Cpu,
    pub memory: Memory,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct PodSettings {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// `Always`, `IfNotPresent` or `Never`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull_policy: Option<String>,
    /// A secret of the tenant's that holds Docker's `config.json`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull_secret: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_class: Option<String>,
}

impl Sidecar {
    pub fn size(&self) -> Resources {
        Resources::new(self.cpu, self.memory)
    }
}

impl PodSettings {
    pub const PULL_POLICIES: [&str; 3] = ["Always", "IfNotPresent", "Never"];
}

pub(crate) fn read_image(field: &Field) -> Option<String> {
    let image = Some(String::read(field)?.trim().to_string());
    image.filter(|image| !image.is_empty() && image.chars().all(|c| c.is_ascii_graphic())).or_else(|| {
        field.refuse(Invalid::new("this is not an image's name").hint("write it as `python:3.13`"))
    })
}

pub(crate) fn is_label(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len()) && text.chars().all(is_allowed) && text.trim_matches('-') == text
}

fn few<V>(field: &Field, entries: impl IntoIterator<Item = (String, V)>) -> BTreeMap<String, V> {
    if field.entry_count() > Some(limits::POD_PARTS) {
        field.refuse::<()>(
            Invalid::new(format!("a task may have {} of these", limits::POD_PARTS)).hint("use fewer"),
        );
    }
    entries.into_iter().collect()
}

/// By the path at which each is mounted.
pub(crate) fn read_volumes(fields: &mut Fields) -> BTreeMap<String, Volume> {
    let path = |text: &str| match text.trim_end_matches('/') {
        path if !path.starts_with('/') || path.contains(':') || path.split('/').any(|part| part == "..") => {
            Err(Invalid::new(format!("{} is not an absolute path", quoted(text)))
                .hint("write `/data: {claim: NAME}`"))
        }
        path if path.split('/').nth(1) == Some("neap") => {
            Err(Invalid::new("`/neap` is Neap's own").hint("choose another path"))
        }
        path => argument(path),
    };
    fields
        .get("volumes")
        .and_then(|field| Some(few(&field, field.map(path, Volume::read)?)))
        .unwrap_or_default()
}

pub(crate) fn read_sidecars(fields: &mut Fields) -> BTreeMap<String, Sidecar> {
    let name = |text: &str| match is_label(text) && text != "task" && !text.starts_with("neap-") {
        true => Ok(text.to_string()),
        false => Err(Invalid::new(format!("{} cannot name a container", quoted(text)))
            .hint("use lower-case letters, digits and `-`, but neither `task` nor `neap-…`")),
    };
    fields
        .get("sidecars")
        .and_then(|field| Some(few(&field, field.map(name, Sidecar::read)?)))
        .unwrap_or_default()
}

impl Read for OnLost {
    fn read(field: &Field) -> Option<Self> {
        field.choice("choice", &[("wait", Self::Wait), ("replace", Self::Replace)])
    }
}

impl Read for Volume {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let volume = Self {
            claim: fields.optional("claim"),
            config_map: fields.optional("config_map"),
            size: fields.optional("size"),
            read_only: fields.or_default("read_only"),
        };
        let kinds = ["claim", "config_map", "size"].iter().filter(|kind| fields.has(kind)).count();
        fields.finish(&[]);
        if kinds != 1 {
            return field.refuse(
                Invalid::new("a volume has one of `claim`, `config_map` and `size`")
                    .hint("write `{size: 10Gi}` for empty room"),
            );
        }
        Some(volume)
    }
}

impl Read for Sidecar {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        fields.require("image", "IMAGE");
        let (image, run) = (fields.get("image").and_then(|image| read_image(&image)), fields.optional("run"));
        let (cpu, memory) = (
            fields.optional("cpu").unwrap_or(Cpu(100)),
            fields.optional("memory").unwrap_or(Memory::mib(128)),
        );
        let env = read_variables(&mut fields, String::read).into_iter().collect();
        fields.finish(&[]);
        Some(Self { image: image?, run, cpu, memory, env })
    }
}

impl Read for PodSettings {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let mut texts =
            |name| fields.get(name).and_then(|field| Some(few(&field, field.map(argument, String::read)?)));
        let (labels, annotations) =
            (texts("labels").unwrap_or_default(), texts("annotations").unwrap_or_default());
        let policy =
            |field: Field| field.choice("policy", &Self::PULL_POLICIES.map(|policy| (policy, policy)));
        let settings = Self {
            labels,
            annotations,
            pull_policy: fields.get("pull_policy").and_then(policy).map(String::from),
            pull_secret: fields.optional("pull_secret"),
            user: fields.number("user", 0..=i32::MAX as u32),
            group: fields.number("group", 0..=i32::MAX as u32),
            runtime_class: fields.optional("runtime_class"),
        };
        fields.finish(&[]);
        Some(settings)
    }
}

/// The server's settings for Kubernetes.
#[derive(Clone, Debug, PartialEq)]
pub struct Kubernetes {
    /// This Neap's name as a scheduler, and how its tenants' namespaces begin.
    pub name: String,
    /// For tasks that name none.
    pub image: Option<String>,
    /// The image that has `neap`, and the URL at which pods reach the server. Files and outputs need both.
    pub courier: Option<(String, String)>,
    /// Where the server's own pods are.
    pub namespace: Option<String>,
    /// What the nodes call each named resource.
    pub resources: BTreeMap<Name, String>,
    /// Keys of labels and annotations that have a prefix, which tasks may set. A `*` at the end stands for anything.
    pub allowed_keys: Vec<String>,
    pub runtime_classes: Vec<String>,
    /// How long a pod may fail to pull its image or to mount its volumes.
    pub start_timeout: crate::Period,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            name: "neap".into(),
            image: None,
            courier: None,
            namespace: None,
            resources: [(Name::like("gpu"), "nvidia.com/gpu".into())].into(),
            allowed_keys: Vec::new(),
            runtime_classes: Vec::new(),
            start_timeout: crate::Period::seconds(120),
        }
    }
}

impl Kubernetes {
    /// Keys with a prefix are what other controllers act on: a cloud's roles, a second network, a mesh.
    pub fn allows(&self, key: &str) -> bool {
        let matches = |allowed: &String| {
            allowed.strip_suffix('*').map_or(key == allowed, |start| key.starts_with(start))
        };
        !key.starts_with("neap/") && (!key.contains('/') || self.allowed_keys.iter().any(matches))
    }
}

/// `true`, or a map.
pub(crate) fn read_kubernetes(field: &Field) -> Option<Kubernetes> {
    let usual = Kubernetes::default();
    if field.is_scalar() {
        return bool::read(field)?.then_some(usual);
    }
    let mut fields = field.fields()?;
    let mut image = |name| fields.get(name).and_then(|image| read_image(&image));
    let (image, own_image) = (image("image"), image("neap_image"));
    let url: Option<String> = fields.optional("url");
    if own_image.is_some() != url.is_some() {
        field.refuse::<()>(
            Invalid::new("`neap_image` and `url` go together")
                .hint("give both: pods fetch their files with the one from the other"),
        );
    }
    let settings = Kubernetes {
        name: fields.optional("name").unwrap_or(usual.name),
        image,
        courier: own_image.zip(url.map(|url| url.trim_end_matches('/').into())),
        namespace: fields.optional("namespace"),
        resources: usual.resources.into_iter().chain(crate::resources::read_named(&mut fields)).collect(),
        allowed_keys: fields.or_default("allowed_keys"),
        runtime_classes: fields.or_default("runtime_classes"),
        start_timeout: fields.optional("start_timeout").unwrap_or(usual.start_timeout),
    };
    fields.finish(&[]);
    if !is_label(&settings.name) || settings.name.len() > 20 {
        field.note(|| {
            Invalid::new("this cannot begin a namespace's name")
                .hint("use up to 20 lower-case letters, digits and `-`")
                .at(["name"])
        });
    }
    Some(settings)
}

/// The server's settings for containers on its own machine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Containers {
    /// The socket of Docker or Podman.
    pub engine: Option<PathBuf>,
    /// One of the engine's, in place of its usual bridge.
    pub network: Option<String>,
    /// Those that every tenant may use if they are here. A `*` at the end stands for anything.
    pub shared_images: Vec<String>,
    /// Folders of this machine, each as a tenant's claim.
    pub claims: BTreeMap<FullPath, PathBuf>,
}

/// Takes the place of a pattern's `*`, to make an image's name of it.
const ANYTHING: &str = "neap-anything";

fn example_of(pattern: &str) -> Result<Image, Invalid> {
    pattern.strip_suffix('*').map_or(pattern.into(), |start| format!("{start}{ANYTHING}")).parse()
}

impl Containers {
    /// By its full name, so that a pattern for one registry fits no other's image.
    pub fn shares(&self, image: &Image) -> bool {
        let name = image.full_name();
        let fits = |example: String| {
            example.rsplit_once(ANYTHING).map_or(name == example, |(start, _)| name.starts_with(start))
        };
        self.shared_images
            .iter()
            .any(|shared| shared == "*" || example_of(shared).is_ok_and(|example| fits(example.full_name())))
    }
}

impl Read for Containers {
    fn read(field: &Field) -> Option<Self> {
        let mut fields = field.fields()?;
        let socket = |field: Field| match field.text()?.strip_prefix("unix://") {
            Some(path) if path.starts_with('/') => Some(path.into()),
            _ => PathBuf::read(&field),
        };
        let network = |field: Field| match String::read(&field)? {
            name if name == "host" || name.contains(':') => field.refuse(
                Invalid::new("containers cannot share a network with the machine, or with another container")
                    .hint("name one of the engine's networks, or `none`"),
            ),
            name => Some(name),
        };
        let settings = Self {
            engine: fields.get("engine").and_then(socket),
            network: fields.get("network").and_then(network),
            shared_images: fields.or_default("shared_images"),
            claims: fields.or_default::<IndexMap<_, _>>("claims").into_iter().collect(),
        };
        fields.finish(&[]);
        for (position, shared) in settings.shared_images.iter().enumerate() {
            if let Err(invalid) = example_of(shared) {
                field.note(|| invalid.at(["shared_images", &position.to_string()]));
            }
        }
        Some(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_image_is_known_in_any_spelling_and_only_in_its_own_registry() {
        let shared_images = ["team/*", "python:3.*", "tools", "example.com/*"].map(String::from).into();
        let settings = Containers { shared_images, ..Containers::default() };
        let shares = |image: &str| settings.shares(&image.parse().unwrap());
        assert!(
            ["docker.io/team/a:1", "python:3.13", "library/tools:latest", "example.com/a/b"]
                .into_iter()
                .all(shares)
        );
        assert!(!["teams/a", "python:2", "tools:2", "example.org/team/a"].into_iter().any(shares));
    }
}
