//! The arguments of `spark-submit` for an application in one JVM.

use neap_spec::{LogLevel, Memory, Spark};

/// Spark's own ports take no token, so they stay on loopback, behind its secret, and the UI stays off.
const DEFAULTS: [(&str, &str); 5] = [
    ("spark.driver.bindAddress", "127.0.0.1"),
    ("spark.driver.host", "localhost"),
    ("spark.authenticate", "true"),
    ("spark.ui.enabled", "false"),
    ("spark.ui.showConsoleProgress", "false"),
];

pub struct LocalMode<'a> {
    pub spark: &'a Spark,
    pub name: &'a str,
    pub cores: u32,
    pub heap: Memory,
    /// A directory for shuffle files.
    pub scratch: &'a str,
    /// A file that holds `log_configuration`, if the task sets a level.
    pub log_file: Option<&'a str>,
}

impl LocalMode<'_> {
    pub fn arguments(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        let mut option = |name: &str, value: String| arguments.extend([format!("--{name}"), value]);
        // Four tries for each of Spark's tasks, as on a cluster.
        option("master", format!("local[{},4]", self.cores));
        option("driver-memory", format!("{}m", self.heap.0 >> 20));
        self.spark.class.iter().for_each(|class| option("class", class.clone()));
        for (name, libraries) in [("jars", &self.spark.jars), ("py-files", &self.spark.py_files)] {
            if !libraries.is_empty() {
                option(name, libraries.iter().map(|library| resource(library)).collect::<Vec<_>>().join(","));
            }
        }

        let logging = self.log_file.map(|file| format!("-Dlog4j2.configurationFile={file}"));
        let ours = [("spark.app.name", self.name), ("spark.local.dir", self.scratch)];
        let logging = logging.as_deref().map(|option| ("spark.driver.defaultJavaOptions", option));
        let users = self.spark.conf.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        // The last of a name wins.
        for (name, value) in DEFAULTS.into_iter().chain(ours).chain(logging).chain(users) {
            option("conf", format!("{name}={value}"));
        }
        arguments.push(resource(&self.spark.main));
        arguments.extend(self.spark.args.iter().cloned());
        arguments
    }
}

/// An uploaded file by its place in the task's directory, or a URL as it is.
fn resource(written: &str) -> String {
    let uploaded = Spark::upload(written).and_then(Result::ok);
    uploaded.and_then(|source| Some(format!("./{}", source.destination()?))).unwrap_or_else(|| written.into())
}

/// A Log4j 2 configuration. Unlike `spark.log.level`, it holds from the JVM's first line.
pub fn log_configuration(level: LogLevel) -> String {
    format!(
        "rootLogger.level = {level:?}
rootLogger.appenderRef.stderr.ref = stderr
appender.stderr.type = Console
appender.stderr.name = stderr
appender.stderr.target = SYSTEM_ERR
appender.stderr.layout.type = PatternLayout
appender.stderr.layout.pattern = %d{{HH:mm:ss}} %p %c{{1}}: %m%n%ex
logger.native.name = org.apache.hadoop.util.NativeCodeLoader
logger.native.level = error
logger.settings.name = org.apache.spark.SparkConf
logger.settings.level = error
"
    )
}
