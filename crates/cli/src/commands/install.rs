//! `neap server install`: a unit for systemd, so that schedules survive a reboot.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use neap_server::Home;
use serde_json::json;

use crate::arguments::Format;
use crate::connection::{is_listening, remote_url};
use crate::exit::{Status, bad_input};
use crate::terminal;

/// As one word that systemd expands nothing in.
fn word(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%").replace('\n', "\\n"))
}

fn unit(program: &Path, home: &Home, is_root: bool) -> String {
    let variables =
        neap_local::inherited_environment().into_iter().chain([("NEAP_HOME".into(), home.to_string())]);
    let variables: String = variables
        .map(|(name, value)| format!("Environment={}\n", word(&format!("{name}={value}"))))
        .collect();
    let (program, target) =
        (word(&program.display().to_string()), if is_root { "multi-user" } else { "default" });
    format!(
        "[Unit]
Description=Neap
After=network.target

[Service]
ExecStart={program} server
{variables}Restart=on-failure
RestartSec=2
# Tasks outlive the server, and have cgroups of their own beneath its.
KillMode=process
Delegate=yes
OOMPolicy=continue

[Install]
WantedBy={target}.target
"
    )
}

fn call(program: &str, arguments: &[&str]) -> Result<()> {
    let output =
        Command::new(program).args(arguments).output().with_context(|| format!("cannot run `{program}`"))?;
    ensure!(
        output.status.success(),
        "`{program} {}` failed: {}",
        arguments.join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

pub async fn install(print: bool, format: Format) -> Result<Status> {
    if remote_url().is_some() {
        return Err(bad_input("this installs the local server; unset NEAP_URL, or run `neap logout`"));
    }
    let (home, is_root) = (Home::locate()?, rustix::process::geteuid().is_root());
    let text = unit(&std::env::current_exe()?, &home, is_root);
    if print {
        return terminal::report(format, &json!({"unit": text}), |_| text.clone());
    }
    let systemctl = |arguments: &[&str]| {
        call("systemctl", &[&[if is_root { "--system" } else { "--user" }], arguments].concat())
    };
    systemctl(&["daemon-reload"])
        .context("systemd is not in charge here; have your init system run `neap server`")?;
    let config = || {
        std::env::var_os("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".config")))
    };
    let folder = if is_root {
        "/etc/systemd/system".into()
    } else {
        config().context("set HOME")?.join("systemd/user")
    };
    // Each home has a unit of its own.
    let name = format!("neap-{}.service", &neap_blobs::digest_of(home.to_string()).as_str()[..8]);
    let file = folder.join(&name);
    fs::create_dir_all(&folder)
        .and_then(|()| fs::write(&file, text))
        .with_context(|| format!("cannot write {}", file.display()))?;
    if !is_root && let Err(error) = call("loginctl", &["enable-linger"]) {
        terminal::note(format!("warning: it will run only while you are logged in: {error:#}"));
    }
    if is_listening(&home) {
        super::server::shut_down(false).await?;
    }
    systemctl(&["daemon-reload"])?;
    systemctl(&["enable", "--now", &name])?;
    terminal::report(format, &json!({"unit": name, "file": file}), |_| {
        format!("{name} is running, and starts with the machine; it is in {}\n", file.display())
    })
}
