//! Debian's HAProxy, with nginx to stand behind it and wrk to call. They are only unpacked: installing would start servers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Peer;
use crate::benchmark::Setting;
use crate::timing;

pub(super) fn install(directory: &Path) -> Result<()> {
    let script = r#"apt-get install -qq --download-only --reinstall --no-install-recommends \
          -o Debug::NoLocking=1 -o Dir::Cache="$PWD" -o Dir::Cache::archives="$PWD" haproxy nginx wrk
        for package in *.deb; do dpkg --extract "$package" root; done
        mkdir all
        find "$PWD/root" \( -name "*.so*" -o -path "*bin/*" \) -exec ln -sf {} all \;"#;
    fs::create_dir_all(directory.join("partial"))?;
    timing::run(Command::new("sh").args(["-ec", script]).current_dir(directory)).map(drop)
}

/// It has the programs, and those of their libraries that the machine lacks.
pub fn folder(setting: &Setting) -> PathBuf {
    Peer::Haproxy.directory(&setting.tools).join("all")
}

pub fn command(setting: &Setting, program: &str) -> Command {
    let mut command = Command::new(folder(setting).join(program));
    command.env("LD_LIBRARY_PATH", folder(setting));
    command
}
