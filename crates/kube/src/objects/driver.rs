//! Turns a task's pod into a Spark driver's, as `spark-submit` would make it, with its Service and its ConfigMap.

use std::collections::BTreeMap;

use neap_model::SparkLaunch;
use neap_spark::pods::{BLOCK_PORT, DRIVER_PORT, Placed, UI_PORT};
use neap_spark::secrecy::is_sensitive;
use neap_spark::{Application, helpers, log_configuration, presets};
use serde_json::{Value, json};

use super::pod::{Made, Maker, empty_volume, literal, mount, variable};
use super::tenant::DRIVER;
use super::{ROOT, pod_name, push};
use crate::courier::RUNTIMES_JARS;

pub(super) const EXECUTOR: &str = "spark-kubernetes-executor";
/// Where the images' entrypoint expects it.
const CONF: &str = "/opt/spark/conf";
const PROPERTIES: &str = "spark.properties";
const PORTS: [(&str, u16); 3] =
    [("driver-rpc-port", DRIVER_PORT), ("blockmanager", BLOCK_PORT), ("spark-ui", UI_PORT)];
const CLASSES: [&str; 4] = ["Facts", "Lingering", "Listener", "UiGuard"];
/// The helpers are compiled in the image, against the very Spark that it has.
const COMPILE: &str = r#"set -e; jars=${SPARK_HOME:-/opt/spark}/jars; cd /neap/classes; servlets=jakarta
for core in "$jars"/spark-core_*-3.*; do [ ! -e "$core" ] || servlets=javax; done
for file in ../helpers/*.java; do sed "s/jakarta\.servlet/$servlets.servlet/" "$file" > "${file##*/}"; done
exec "${JAVA_HOME:+$JAVA_HOME/bin/}java" -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp "$jars/*" \
  org.codehaus.commons.compiler.samples.CompilerDemo -d . -classpath "$(printf %s: "$jars"/*.jar)." *.java"#;

impl Maker<'_> {
    pub(super) fn make_driver(&self, spark: &SparkLaunch, made: &mut Made) {
        let (name, id) = (pod_name(self.launch), format!("spark-{}", pod_name(self.launch)));
        let application = self.configure(spark, &name, &id);
        let labels = json!({"spark-app-selector": id, "spark-role": "driver"});
        labels
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| made.pod["metadata"]["labels"][key] = value.clone());

        let mut files = self.helpers(&application);
        let items = |names: &mut dyn Iterator<Item = &str>| {
            names.map(|name| json!({"key": name, "path": name})).collect::<Vec<_>>()
        };
        let helpers = json!({"name": "neap-helpers", "configMap": {"name": name, "items": items(&mut files.keys().map(String::as_str))}});
        let conf = match application.conf.iter().any(|(name, value)| is_sensitive(name, value)) {
            true => {
                made.others.push(self.object(
                    "Secret",
                    "-conf",
                    json!({"stringData": {PROPERTIES: application.properties()}}),
                ));
                json!({"name": "neap-conf", "secret": {"secretName": format!("{name}-conf")}})
            }
            false => {
                files.insert(PROPERTIES.into(), application.properties());
                json!({"name": "neap-conf", "configMap": {"name": name, "items": items(&mut [PROPERTIES].into_iter())}})
            }
        };
        made.others.push(self.object("ConfigMap", "", json!({"data": files})));

        let spec = &mut made.pod["spec"];
        push(&mut spec["volumes"], [helpers, conf, empty_volume("classes"), empty_volume("scratch")]);
        let own = &mut spec["containers"][0];
        own["args"] = arguments(&application).iter().map(|word| literal(word)).collect();
        own["ports"] =
            PORTS.iter().map(|(name, port)| json!({"name": name, "containerPort": port})).collect();
        let address = json!({"name": "SPARK_DRIVER_BIND_ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}});
        let plain = [
            ("SPARK_APPLICATION_ID", &*id),
            ("SPARK_CONF_DIR", CONF),
            ("SPARK_LOCAL_DIRS", &format!("{ROOT}/scratch")),
        ];
        push(&mut own["env"], plain.map(|(name, value)| variable(name, value)).into_iter().chain([address]));
        let conf = json!({"name": "neap-conf", "mountPath": CONF});
        push(
            &mut own["volumeMounts"],
            [conf, mount("helpers", true), mount("classes", true), mount("scratch", false)],
        );
        let compile = json!({
            "name": "neap-compile",
            "image": own["image"],
            "imagePullPolicy": own["imagePullPolicy"],
            "command": ["/bin/sh", "-c", literal(COMPILE)],
            "volumeMounts": [mount("helpers", true), mount("classes", false)],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        spec["initContainers"] = [compile]
            .into_iter()
            .chain(spec["initContainers"].as_array().cloned().unwrap_or_default())
            .collect();

        if application.crew.is_some() {
            (spec["serviceAccountName"], spec["automountServiceAccountToken"]) = (DRIVER.into(), true.into());
            let ports: Vec<_> = PORTS
                .iter()
                .map(|(name, port)| json!({"name": name, "port": port, "targetPort": port}))
                .collect();
            let spec = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": labels, "ports": ports});
            made.others.push(self.object("Service", "", json!({"spec": spec})));
        }
        made.conf = application.conf;
    }

    fn configure(&self, spark: &SparkLaunch, name: &str, id: &str) -> Application {
        let (mut application, task) = (spark.application.clone(), self.launch.task());
        let (is_python, is_old) = (
            application.is_python(),
            application.version.as_ref().is_some_and(|version| version.major() < 4),
        );
        let conf = &mut application.conf;
        let mut put_first = |setting: &str, part: &str, glue: &str| {
            let value = [part].into_iter().chain(conf.get(setting)).collect::<Vec<_>>().join(glue);
            conf.set(setting, value, "Neap, before what was given");
        };
        if spark.runtime.as_ref().is_some_and(|runtime| !runtime.spec.jars.is_empty()) {
            ["driver", "executor"].iter().for_each(|role| {
                put_first(
                    &format!("spark.{role}.extraClassPath"),
                    &format!("{ROOT}/work/{RUNTIMES_JARS}/*"),
                    ":",
                )
            });
        }
        put_first("spark.driver.extraClassPath", &format!("{ROOT}/classes"), ":");
        if application.log_level.is_some() {
            put_first(
                "spark.driver.defaultJavaOptions",
                &format!("-Dlog4j2.configurationFile={ROOT}/helpers/log.properties"),
                " ",
            );
        }
        if is_python {
            conf.append("spark.submit.pyFiles", &format!("{ROOT}/helpers/sitecustomize.py"), "Neap");
        }
        // Only the image knows its Spark, so what depends on that goes by the version that is stated.
        let (version, scala, hadoop) = if is_old { ("3", "2.12", "3.3.") } else { ("4", "2.13", "3.4.") };
        for (runtime, version) in spark.runtime.iter().zip(version.parse()) {
            presets::packages(&runtime.spec, &version, scala)
                .iter()
                .for_each(|package| conf.append("spark.jars.packages", package, "the runtime"));
        }
        if conf.get("spark.jars.packages").is_some() {
            conf.set_default("spark.jars.ivy", format!("{ROOT}/scratch/ivy"));
        }
        self.s3.inspect(|s3| presets::s3(s3, hadoop, conf));
        application.add_neaps_settings(ROOT);
        application.add_pods_settings(&Placed {
            name,
            id,
            namespace: &self.namespace(),
            image: task.image.as_deref().unwrap_or_default(),
            pull_policy: task.pod.as_ref().and_then(|pod| pod.pull_policy.as_deref()),
            template: &format!("{ROOT}/helpers/executor.json"),
        });
        application
    }

    /// By file name.
    fn helpers(&self, application: &Application) -> BTreeMap<String, String> {
        let is_needed = |class: &str| {
            CLASSES.contains(&class) || application.class.as_deref() == Some(&format!("neap.{class}"))
        };
        let java = helpers::JAVA
            .iter()
            .filter(|(class, _)| is_needed(class))
            .map(|(class, source)| (format!("{class}.java"), source.to_string()));
        let template = || {
            let mut pod: Value = self.shell(EXECUTOR, true);
            (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
            pod.to_string()
        };
        let others = [
            ("executor.json", application.crew.as_ref().map(|_| template())),
            ("sitecustomize.py", application.is_python().then(|| helpers::PYTHON_HOOK.into())),
            ("log.properties", application.log_level.map(log_configuration)),
        ];
        java.chain(others.into_iter().filter_map(|(name, text)| Some((name.into(), text?)))).collect()
    }
}

/// Of the image's entrypoint.
fn arguments(application: &Application) -> Vec<String> {
    let class = application
        .class
        .as_deref()
        .or(application.is_python().then_some("org.apache.spark.deploy.PythonRunner"));
    let file = format!("{CONF}/{PROPERTIES}");
    let options = [
        ("--proxy-user", application.proxy_user.as_deref()),
        ("--properties-file", Some(&file)),
        ("--class", class),
    ];
    let options = options.into_iter().filter_map(|(flag, value)| Some([flag, value?])).flatten();
    ["driver"]
        .into_iter()
        .chain(options)
        .chain([&*application.main])
        .map(String::from)
        .chain(application.args.clone())
        .collect()
}
