//! The little of Neap that has to run inside Spark's JVM or its Python.
//!
//! The Java is compiled on first use, against the release that it will run in, by the Janino that every release has.
//! So it has no lambdas and no `try` with resources, and casts what generic methods return.

macro_rules! sources {
    ($($class:literal),*) => { &[$(($class, include_str!(concat!("../helpers/neap/", $class, ".java")))),*] };
}

/// By class, in the package `neap`.
pub const JAVA: &[(&str, &str)] = sources![
    "ApplicationLoader",
    "Facts",
    "History",
    "LateVariables",
    "Lingering",
    "Link",
    "Listener",
    "Main",
    "Shipped",
    "StandaloneLink",
    "Standby",
    "UiGuard",
    "WarmUp",
    "YarnLink"
];
pub const PYTHON_HOOK: &str = include_str!("../helpers/python/sitecustomize.py");
pub const TRAINING: &str = include_str!("../helpers/python/train.py");
pub const HISTORY_CLASS: &str = "neap.History";

/// Messages are made, so that their code warms up too, and then dropped.
pub const QUIET_LOGGING: &str = "rootLogger.level = info
rootLogger.appenderRef.none.ref = none
appender.none.type = Null
appender.none.name = none
";

pub const TRAINING_SETTINGS: &str = "spark.master local[2]
spark.driver.host localhost
spark.authenticate true
spark.ui.port 0
spark.ui.filters neap.UiGuard
spark.extraListeners neap.Listener
spark.neap.facts facts
spark.eventLog.enabled true
spark.eventLog.dir .
";
