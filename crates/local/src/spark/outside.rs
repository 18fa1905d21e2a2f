//! What an application needs in order to run in an outside cluster, and the order for the process that follows it there.

use std::path::PathBuf;

use anyhow::Result;
use neap_model::SparkLaunch;
use neap_remote::{Description, Order, Submission};
use neap_spark::Application;
use neap_spec::{DeployMode, Master};

use super::command::SETTINGS_FILE;
use super::{Equipment, Invocation, Place};
use crate::environment::Environment;

const ORDER_FILE: &str = "outside.json";
const ARGUMENTS_FILE: &str = "arguments";
const YARNS_PYTHON_PATH: &str = "spark.yarn.appMasterEnv.PYTHONPATH";
const S3_KEYS: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];

/// Files for a Standalone worker, by their names in the driver's directory there.
pub type Shipped = Vec<(String, PathBuf)>;

/// The SDK is several hundred megabytes, so it is sent along only to an application that shows a use for it.
fn names_s3(application: &Application) -> bool {
    let mut texts =
        application.args.iter().map(String::as_str).chain(application.conf.iter().map(|(_, value)| value));
    application.main.starts_with("s3a://") || texts.any(|text| text.contains("s3a://"))
}

fn drivers_variables<'a>(
    place: &'a Place,
    environment: &'a Environment,
    with_s3: bool,
) -> impl Iterator<Item = (&'a String, &'a String)> {
    let names = place.own_variables.iter().copied().chain(S3_KEYS.into_iter().filter(move |_| with_s3));
    names.filter_map(|name| environment.get_key_value(name))
}

/// Adds the files and variables that the cluster's machines lack to its settings.
pub fn equip(
    equipment: &Equipment,
    application: &mut Application,
    place: &Place,
    environment: &Environment,
) -> Shipped {
    let (kit, mut shipped) = (&equipment.kit, Shipped::new());
    if !application.master.is_outside() {
        return shipped;
    }
    let (is_yarn, is_here, is_python) =
        (application.master == Master::Yarn, application.has_driver_here(), application.is_python());
    let s3_jars = equipment.s3.as_ref().filter(|_| names_s3(application)).map(|(_, jars)| jars);
    let conf = &mut application.conf;
    if is_yarn && !kit.replaced.is_empty() {
        conf.set_beneath("spark.yarn.jars", kit.releases_jars(), "the runtime's `jars`");
    }
    let mut send = |setting: &str, file: PathBuf, origin: &str| match file
        .file_name()
        .filter(|_| !is_yarn && !is_here)
    {
        Some(name) => {
            let name = format!("neap/{}", name.display());
            conf.append(setting, &format!("./{name}"), origin);
            shipped.push((name, file));
        }
        None => conf.append(setting, &file.display().to_string(), origin),
    };
    kit.extra_jars.iter().for_each(|jar| send("spark.jars", jar.clone(), "the runtime"));
    s3_jars.into_iter().flatten().for_each(|jar| send("spark.jars", jar.clone(), "the server's `s3`"));
    if is_yarn && !is_here {
        send("spark.jars", kit.helpers(), "Neap");
    }
    let hook = kit.python_hook().join("sitecustomize.py");
    if is_python && !is_here && !is_yarn {
        send("spark.submit.pyFiles", hook, "Neap");
    } else if is_python && !is_here {
        // Among the `pyFiles` it would make PySpark print a warning of a dozen lines.
        conf.append("spark.files", &format!("{}#neap-python/sitecustomize.py", hook.display()), "Neap");
        let own = conf.get(YARNS_PYTHON_PATH).or(environment
            .get("PYTHONPATH")
            .filter(|_| place.own_variables.contains(&"PYTHONPATH"))
            .map(String::as_str));
        let path = ["{{PWD}}/neap-python"].into_iter().chain(own).collect::<Vec<_>>().join(":");
        conf.set(YARNS_PYTHON_PATH, path, "Neap");
    }
    for (name, key) in
        S3_KEYS.iter().filter(|_| s3_jars.is_some()).filter_map(|name| environment.get_key_value(*name))
    {
        conf.set_beneath(&format!("spark.executorEnv.{name}"), key, "the task's variables");
    }
    for (name, value) in
        drivers_variables(place, environment, s3_jars.is_some()).filter(|_| is_yarn && !is_here)
    {
        conf.set_beneath(&format!("spark.yarn.appMasterEnv.{name}"), value, "the task's variables");
    }
    shipped
}

/// Has Neap's supervisor run the command. In cluster mode, `link` is a JVM's command up to its main class.
pub fn supervise(
    invocation: &mut Invocation,
    link: Option<Vec<String>>,
    shipped: Shipped,
    (equipment, launch, place): (&Equipment, &SparkLaunch, &Place),
    environment: &Environment,
) -> Result<()> {
    let submission =
        link.map(|link| submission(invocation, link, shipped, (equipment, launch, place), environment));
    let order = Order {
        task: place.task.into(),
        command: invocation.command.clone(),
        submission: submission.transpose()?,
    };
    invocation.files.push((ORDER_FILE, serde_json::to_vec(&order)?));
    let order = place.task.join(ORDER_FILE).display().to_string();
    invocation.wrapper = Some(vec![crate::OWN_PROGRAM.into(), neap_remote::COMMAND.into(), order]);
    Ok(())
}

fn submission(
    invocation: &mut Invocation,
    mut link: Vec<String>,
    mut bundle: Shipped,
    (equipment, launch, place): (&Equipment, &SparkLaunch, &Place),
    environment: &Environment,
) -> Result<Submission> {
    let application = &mut invocation.application;
    let is_yarn = application.master == Master::Yarn;
    let mut description = Description { tag: launch.tag.clone(), ..Description::default() };
    if is_yarn {
        application.conf.append("spark.yarn.tags", &launch.tag, "Neap");
        application.conf.set("spark.yarn.submit.waitAppCompletion", false, "Neap, which waits itself");
        let file = place.task.join(SETTINGS_FILE).display().to_string();
        description.arguments = application.arguments(DeployMode::Cluster, &file).0;
        invocation.command = [link.clone(), vec!["neap.Main".into()], description.arguments.clone()].concat();
    } else {
        // On the worker the application is a client of the same cluster, which is how Python can run there too.
        let arguments = application.arguments(DeployMode::Client, &format!("neap/{SETTINGS_FILE}")).0;
        invocation.files.push((ARGUMENTS_FILE, arguments.join("\0").into()));
        let own = [("neap/order", ARGUMENTS_FILE), ("neap/settings.properties", SETTINGS_FILE), ("", "work")];
        bundle.extend(own.map(|(name, file)| (name.into(), place.task.join(file))));
        bundle.push((String::new(), equipment.kit.directory.join("classes")));

        let conf = &application.conf;
        let path =
            |name| conf.get(name).into_iter().flat_map(|path| path.split(':')).map(String::from).collect();
        let of_rpc = conf.iter().filter(|(name, _)| {
            ["spark.authenticate", "spark.network.crypto."].iter().any(|start| name.starts_with(start))
        });
        let of_rpc = of_rpc.map(|(name, value)| format!("-D{name}={value}"));
        description.java_options =
            [application.driver_java_options()?, equipment.kit.options(), of_rpc.collect()].concat();
        (description.class_path, description.library_path) =
            (path("spark.driver.extraClassPath"), path("spark.driver.extraLibraryPath"));
        let variables =
            drivers_variables(place, environment, equipment.s3.is_some() && names_s3(application));
        description.variables = variables
            .map(|(name, value)| format!("{name}={value}"))
            .chain(["PYTHONHASHSEED=0".into()])
            .collect();
        description.memory = application.heap.0 >> 20;
        description.cores =
            conf.get("spark.driver.cores").and_then(|cores| cores.trim().parse().ok()).unwrap_or(1);
        invocation.command =
            [vec!["java".into()], description.java_options.clone(), vec!["neap.Shipped".into()], arguments]
                .concat();
    }
    description.conf = application.conf.iter().map(|(name, value)| format!("{name}={value}")).collect();
    description.conf.push(format!("spark.master={}", application.master));
    link.extend(["neap.Link".into(), if is_yarn { "neap.YarnLink" } else { "neap.StandaloneLink" }.into()]);
    Ok(Submission {
        master: application.master.clone(),
        link,
        description,
        bundle,
        may_exist: launch.follows_a_fault,
    })
}
