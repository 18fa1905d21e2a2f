//! Which variables pass from a shell to the server and to tasks. All others stay behind, secrets among them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

/// Who and where the user is, where their tools are, and how their network is reached.
const NAMES: [&str; 29] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "LANG",
    "TZ",
    "TMPDIR",
    "LD_LIBRARY_PATH",
    "JAVA_HOME",
    "SPARK_HOME",
    "SPARK_CONF_DIR",
    "HADOOP_CONF_DIR",
    "YARN_CONF_DIR",
    "KUBECONFIG",
    "DOCKER_HOST",
    "DOCKER_CONFIG",
    "CONTAINER_HOST",
    "PYSPARK_PYTHON",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "PYENV_VERSION",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
];
const PREFIXES: [&str; 3] = ["LC_", "PIP_", "XDG_"];

pub(crate) const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub(crate) type Environment = BTreeMap<String, String>;

fn is_inherited(name: &str) -> bool {
    NAMES.iter().any(|known| known.eq_ignore_ascii_case(name))
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether it is of the kind that says where things are, and so may be shown.
pub(crate) fn is_about_tools(name: &str) -> bool {
    is_inherited(name)
        || ["SPARK_", "PYSPARK_", "PYTHON", "HADOOP_"].iter().any(|prefix| name.starts_with(prefix))
}

/// The part of this process's environment that is passed on.
pub fn inherited_environment() -> BTreeMap<String, String> {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    variables.filter(|(name, _)| is_inherited(name)).collect()
}

/// Finds a program as a shell in `directory` would.
pub(crate) fn find_program(name: &str, environment: &Environment, directory: &Path) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(directory.join(name));
    }
    let path = environment.get("PATH").map_or(USUAL_PATH, String::as_str);
    let mut candidates = path.split(':').map(|folder| directory.join(folder).join(name));
    candidates.find(|file| rustix::fs::access(file, Access::EXEC_OK).is_ok() && file.is_file())
}
