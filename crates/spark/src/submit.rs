//! `spark-submit`'s command line and its precedence, translated to a Neap job.

use std::collections::BTreeMap;

use neap_spec::template::verbatim;
use neap_spec::{DeployMode, Invalid, Job, LogLevel, Master, Name, QueuePath, Spark, Task, limits, suggest};

use crate::Conf;
use crate::outside::NODE_LABELS;

/// Each flag that takes a value, with the setting that it stands for. Those under `spark.neap.` are taken out again.
const FLAGS: [(&str, &str); 36] = [
    ("--master", "spark.master"),
    ("--remote", "spark.remote"),
    ("--deploy-mode", "spark.submit.deployMode"),
    ("--class", "spark.neap.class"),
    ("--name", "spark.app.name"),
    ("--jars", "spark.jars"),
    ("--packages", "spark.jars.packages"),
    ("--exclude-packages", "spark.jars.excludes"),
    ("--repositories", "spark.jars.repositories"),
    ("--py-files", "spark.submit.pyFiles"),
    ("--files", "spark.files"),
    ("--archives", "spark.archives"),
    ("--driver-memory", "spark.driver.memory"),
    ("--driver-cores", "spark.driver.cores"),
    ("--driver-java-options", "spark.driver.extraJavaOptions"),
    ("--driver-class-path", "spark.driver.extraClassPath"),
    ("--driver-default-class-path", "spark.driver.defaultExtraClassPath"),
    ("--driver-library-path", "spark.driver.extraLibraryPath"),
    ("--executor-memory", "spark.executor.memory"),
    ("--executor-cores", "spark.executor.cores"),
    ("--num-executors", "spark.executor.instances"),
    ("--total-executor-cores", "spark.cores.max"),
    ("--queue", "spark.yarn.queue"),
    ("--proxy-user", "spark.neap.proxyUser"),
    ("--principal", "spark.kerberos.principal"),
    ("--keytab", "spark.kerberos.keytab"),
    ("--kill", "spark.neap.kill"),
    ("--status", "spark.neap.status"),
    ("--neap-queue", "spark.neap.queue"),
    ("--runtime", "spark.neap.runtime"),
    ("--spark-version", "spark.neap.version"),
    ("--cluster", "spark.neap.cluster"),
    ("--node-label", "spark.neap.nodeLabel"),
    ("--log-level", "spark.neap.logLevel"),
    ("--priority", "spark.neap.priority"),
    ("--timeout", "spark.neap.timeout"),
];
const SWITCHES: [&str; 8] =
    ["--supervise", "--verbose", "-v", "--version", "--help", "-h", "--load-spark-defaults", "--dry-run"];
const VARIABLES: [(&str, &str); 6] = [
    ("MASTER", "spark.master"),
    ("SPARK_REMOTE", "spark.remote"),
    ("DEPLOY_MODE", "spark.submit.deployMode"),
    ("SPARK_DRIVER_MEMORY", "spark.driver.memory"),
    ("SPARK_EXECUTOR_MEMORY", "spark.executor.memory"),
    ("SPARK_EXECUTOR_CORES", "spark.executor.cores"),
];

#[derive(Debug, Default)]
pub struct CommandLine {
    flags: Conf,
    given: Conf,
    switches: Vec<&'static str>,
    properties_file: Option<String>,
    extra_files: Vec<String>,
    main: Option<String>,
    args: Vec<String>,
}

/// A job, with what its client is to do about it.
#[derive(Debug)]
pub struct Translation {
    /// Its files are all still among its settings, as they were written.
    pub job: Job,
    /// `--queue` on YARN, which is Neap's queue too if there is one of that name.
    pub yarn_queue: Option<QueuePath>,
    /// Absent where a named cluster is to decide.
    pub mode: Option<DeployMode>,
    /// In cluster mode, if a setting says whether to wait for the end.
    pub waits: Option<bool>,
    pub ignored: Vec<String>,
}

impl CommandLine {
    /// Options end at the application's file; whatever follows is the application's.
    pub fn parse(words: impl IntoIterator<Item = String>) -> Result<Self, Invalid> {
        let (mut line, mut words) = (Self::default(), words.into_iter());
        while let Some(word) = words.next() {
            if !word.starts_with('-') {
                (line.main, line.args) = (Some(word), words.collect());
                break;
            }
            let (flag, attached) = match word.split_once('=').filter(|_| word.starts_with("--")) {
                Some((flag, value)) => (flag, Some(value.to_string())),
                None => (word.as_str(), None),
            };
            let value = || {
                attached.or_else(|| words.next()).ok_or_else(|| Invalid::new(format!("{flag} needs a value")))
            };
            match (
                flag,
                FLAGS.iter().find(|(known, _)| *known == flag),
                SWITCHES.iter().find(|known| **known == flag),
            ) {
                (_, Some((_, setting)), _) => line.flags.set(setting, value()?, flag),
                (.., Some(switch)) => line.switches.push(switch),
                ("--properties-file", ..) => line.properties_file = Some(value()?),
                ("--extra-properties-file", ..) => line.extra_files.push(value()?),
                ("--conf" | "-c", ..) => {
                    let setting = value()?;
                    let refusal =
                        || Invalid::new(format!("`{setting}` has no `=`")).hint("write `--conf NAME=VALUE`");
                    let (name, value) = setting.split_once('=').ok_or_else(refusal)?;
                    line.given.set(name, value, "--conf");
                }
                _ => {
                    let known = FLAGS
                        .iter()
                        .map(|(flag, _)| *flag)
                        .chain(SWITCHES)
                        .chain(["--conf", "--properties-file"]);
                    return Err(Invalid::new(format!("unknown option `{flag}`")).hint(suggest(flag, known)));
                }
            }
        }
        if line.value("--kill").and(line.value("--status")).is_some() {
            return Err(Invalid::new("`--kill` does not go with `--status`"));
        }
        Ok(line)
    }

    pub fn has(&self, switch: &str) -> bool {
        self.switches.contains(&switch)
    }

    /// The value of a flag.
    pub fn value(&self, flag: &str) -> Option<&str> {
        self.flags.0.values().find(|setting| setting.origin == flag).map(|setting| setting.value.as_str())
    }

    pub fn reads_defaults(&self) -> bool {
        self.properties_file.is_none() || self.has("--load-spark-defaults")
    }

    /// Those that it names, from the weakest to the strongest.
    pub fn properties_files(&self) -> impl Iterator<Item = &String> {
        self.properties_file.iter().chain(&self.extra_files)
    }

    /// A named cluster, or else a master. Of the two, a flag beats a setting, and `yarn` leaves open which cluster.
    fn destination(
        &self,
        cluster: Option<Name>,
        master: Master,
    ) -> Result<(Option<Name>, Option<Master>), Invalid> {
        let is_elsewhere =
            master != Master::Yarn && self.value("--master").or(self.value("--remote")).is_some();
        match cluster {
            Some(cluster) if !is_elsewhere => Ok((Some(cluster), None)),
            Some(_) if self.value("--cluster").is_some() => {
                Err(Invalid::new("a cluster has its own master").hint("remove `--master` or `--remote`"))
            }
            _ => Ok((None, Some(master))),
        }
    }

    /// `files` has the settings of `spark-defaults.conf` and of `properties_files`.
    pub fn translate(
        &self,
        files: Conf,
        environment: &BTreeMap<String, String>,
    ) -> Result<Translation, Invalid> {
        let main = self.main.clone().ok_or_else(|| {
            Invalid::new("there is no application to run").hint("name a jar, or a Python or R file")
        })?;
        let mut stated = files;
        stated.0.extend(self.given.0.clone());
        let ignored =
            stated.0.extract_if(.., |name, _| !name.starts_with("spark.")).map(|(name, _)| name).collect();
        let mut conf = Conf::default();
        for (variable, name) in VARIABLES {
            conf.set_all(environment.get(variable).map(|value| (name, value)), &format!("${variable}"));
        }
        conf.0.extend(stated.0.clone().into_iter().chain(self.flags.0.clone()));

        let (cluster, class) =
            (take::<Name>(&mut conf, "spark.neap.cluster")?, take_text(&mut conf, "spark.neap.class"));
        let (master, remote) = (take::<Master>(&mut conf, "spark.master")?, take(&mut conf, "spark.remote")?);
        let mode =
            take_text(&mut conf, "spark.submit.deployMode").map(|mode| match mode.as_str() {
                "client" => Ok(DeployMode::Client),
                "cluster" => Ok(DeployMode::Cluster),
                _ => Err(Invalid::new(format!("`{mode}` is not a deploy mode"))
                    .hint("choose from: client, cluster")),
            });
        let mode = mode.transpose()?;
        if remote.is_some() && (master.is_some() || mode.is_some()) {
            return Err(Invalid::new("`--remote` goes with neither a master nor a deploy mode"));
        }
        let master = remote.or(master).unwrap_or(Master::Local { threads: None, tries: Some(4) });
        let (cluster, master) = self.destination(cluster, master)?;
        let may_be_yarn = master.as_ref().is_none_or(|master| *master == Master::Yarn);
        let may_be_standalone = matches!(master, None | Some(Master::Standalone(_)));
        let is_kubernetes = master == Some(Master::Kubernetes);
        let by_yarns_name =
            |queue: &str| queue.strip_prefix("root.").unwrap_or(queue).replace('.', "/").parse();
        let named_queue = self.value("--queue").filter(|_| !may_be_yarn);
        let named_queue = named_queue
            .map(|queue| if queue.starts_with("root.") { by_yarns_name(queue) } else { queue.parse() });
        let yarn_queue =
            conf.get("spark.yarn.queue").filter(|_| may_be_yarn).and_then(|queue| by_yarns_name(queue).ok());
        // Spark passes over a flag that its master has no use for, and keeps only what the settings say.
        for (name, applies) in [
            ("spark.yarn.queue", may_be_yarn),
            ("spark.executor.instances", may_be_yarn || is_kubernetes),
            ("spark.cores.max", may_be_standalone),
            ("spark.executor.cores", may_be_yarn || may_be_standalone || is_kubernetes),
            ("spark.executor.memory", may_be_yarn || may_be_standalone || is_kubernetes),
            ("spark.driver.cores", mode == Some(DeployMode::Cluster) || master.is_none()),
        ] {
            if !applies {
                conf.0.shift_remove(name);
                conf.0.extend(stated.0.get(name).map(|setting| (name.into(), setting.clone())));
            }
        }
        if let Some(label) = take_text(&mut conf, "spark.neap.nodeLabel") {
            conf.set_all(NODE_LABELS.map(|name| (name, &label)), "--node-label");
        }
        let usual_name = class.as_deref().unwrap_or(main.rsplit('/').next().unwrap_or(&main));
        let usual_name =
            environment.get("SPARK_YARN_APP_NAME").filter(|_| may_be_yarn).map_or(usual_name, String::as_str);
        conf.set_beneath("spark.app.name", usual_name, "Spark's default");
        let is_local = !may_be_yarn && !may_be_standalone && !is_kubernetes;
        let waits = [
            ("yarn.submit", may_be_yarn),
            ("standalone.submit", may_be_standalone),
            ("kubernetes.submission", is_kubernetes),
        ]
        .into_iter()
        .filter(|(_, applies)| *applies || is_local)
        .map(|(way, _)| format!("spark.{way}.waitAppCompletion"));
        let waits = waits.into_iter().find_map(|name| conf.get(&name).map(|_| conf.is_true(&name)));
        let is_supervised = (self.has("--supervise") || conf.is_true("spark.driver.supervise"))
            && mode == Some(DeployMode::Cluster);

        let queue = take(&mut conf, "spark.neap.queue")?.or(named_queue.transpose()?);
        let priority = take_text(&mut conf, "spark.neap.priority").map(|number| number.parse());
        let priority =
            priority.transpose().map_err(|_| Invalid::new("the priority must be a whole number"))?;
        let timeout = take(&mut conf, "spark.neap.timeout")?;
        let mut spark = Spark {
            // Spark only takes its name from it.
            class: class.filter(|_| !main.ends_with(".py")),
            main,
            args: self.args.iter().map(|word| verbatim(word)).collect(),
            version: take(&mut conf, "spark.neap.version")?,
            runtime: take(&mut conf, "spark.neap.runtime")?,
            cluster,
            master,
            mode,
            log_level: take_text(&mut conf, "spark.neap.logLevel")
                .map(|level| log_level(&level))
                .transpose()?,
            proxy_user: take_text(&mut conf, "spark.neap.proxyUser"),
            defaults: Some(false),
            ..Spark::default()
        };
        if spark.proxy_user.is_some() && conf.get("spark.kerberos.principal").is_some() {
            return Err(Invalid::new("`--proxy-user` does not go with `--principal`"));
        }
        let name = Name::like(conf.get("spark.app.name").unwrap_or_default());
        for (name, setting) in conf.0 {
            spark.conf.insert(name.clone(), verbatim(&setting.value));
            spark.origins.insert(name, setting.origin);
        }
        let retries =
            (is_supervised && !matches!(spark.master, Some(Master::Yarn))).then_some(limits::RETRIES);
        let task = Task { spark: Some(spark.into()), retries, timeout, ..Task::default() };
        let (queue, priority) = (queue.unwrap_or_default(), priority.unwrap_or(0));
        let job = Job { priority, ..Job::new(name, queue, task) };
        Ok(Translation { job, yarn_queue, mode, waits, ignored })
    }
}

fn take_text(conf: &mut Conf, name: &str) -> Option<String> {
    conf.0.shift_remove(name).map(|setting| setting.value)
}

fn take<T: std::str::FromStr<Err = Invalid>>(conf: &mut Conf, name: &str) -> Result<Option<T>, Invalid> {
    let parse = |setting: neap_spec::Sourced| {
        let from = |invalid: Invalid| Invalid {
            message: format!("{}: {}", setting.origin, invalid.message),
            ..invalid
        };
        setting.value.parse().map_err(from)
    };
    conf.0.shift_remove(name).map(parse).transpose()
}

fn log_level(text: &str) -> Result<LogLevel, Invalid> {
    let found = LogLevel::ALL.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    let hint = || suggest(text, LogLevel::ALL.map(|(word, _)| word));
    found
        .map(|(_, level)| *level)
        .ok_or_else(|| Invalid::new(format!("`{text}` is not a log level")).hint(hint()))
}
