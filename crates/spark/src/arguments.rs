//! From an application to the words of its command line.

use neap_spec::{DeployMode, Invalid, LogLevel, Master};

use crate::{Application, secrecy};

/// Spark does more with these flags than with their settings: on YARN, for one, it files them under other names.
const FLAGS: [(&str, &str); 7] = [
    ("spark.jars", "--jars"),
    ("spark.files", "--files"),
    ("spark.archives", "--archives"),
    ("spark.submit.pyFiles", "--py-files"),
    ("spark.jars.packages", "--packages"),
    ("spark.jars.excludes", "--exclude-packages"),
    ("spark.jars.repositories", "--repositories"),
];

impl Application {
    /// The arguments of Spark's `SparkSubmit`, and the text of `file`, which has the settings that `ps` must not show.
    ///
    /// With a file of its own, Spark reads no `spark-defaults.conf`, so the settings are just these.
    pub fn arguments(&self, mode: DeployMode, file: &str) -> (Vec<String>, Vec<u8>) {
        let (mut arguments, mut hidden) = (Vec::new(), Vec::new());
        let mut option = |name: &str, value: &str| arguments.extend([name.to_string(), value.to_string()]);
        match &self.master {
            Master::Connect(url) => hidden.push(("spark.remote", url.as_str())),
            master => option("--master", &master.to_string()),
        }
        if mode == DeployMode::Cluster {
            option("--deploy-mode", "cluster");
        }
        self.class.iter().for_each(|class| option("--class", class));
        self.proxy_user.iter().for_each(|user| option("--proxy-user", user));
        option("--properties-file", file);
        for (name, value) in self.conf.iter() {
            match FLAGS.iter().find(|(setting, _)| *setting == name) {
                _ if secrecy::is_sensitive(name, value) || name.starts_with("spark.yarn.appMasterEnv.") => {
                    hidden.push((name, value))
                }
                Some((_, flag)) => option(flag, value),
                None => option("--conf", &format!("{name}={value}")),
            }
        }
        arguments.push(self.main.clone());
        arguments.extend(self.args.iter().cloned());
        (arguments, crate::conf::write_properties(hidden))
    }

    pub fn driver_java_options(&self) -> Result<Vec<String>, Invalid> {
        let given = ["spark.driver.defaultJavaOptions", "spark.driver.extraJavaOptions"]
            .map(|name| self.conf.get(name));
        let options = java_options(&given.into_iter().flatten().collect::<Vec<_>>().join(" "))?;
        match options.iter().any(|option| option.starts_with("-Xmx")) {
            true => Err(Invalid::new("Spark takes no `-Xmx` among the driver's Java options")
                .hint("set its memory instead")),
            false => Ok(options),
        }
    }
}

/// Split as Spark's launcher does: at blanks, but not inside quotes or after a backslash.
pub fn java_options(text: &str) -> Result<Vec<String>, Invalid> {
    shlex::split(text).ok_or_else(|| Invalid::new("the Java options end inside a quote"))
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
