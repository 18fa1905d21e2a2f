//! Runs the harness again in namespaces of its own. There it has no network but loopback, and it is
//! process 1, so whatever it started ends with it.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, io, process, thread};

use anyhow::{Context, Result, ensure};

use crate::timing;

/// Set only for the isolated harness.
const SCRATCH_VARIABLE: &str = "NEAP_BENCH_ISOLATED_IN";

pub fn rerun_isolated(scratch: &Path) -> Result<ExitCode> {
    // Nomad makes sockets here, whose paths must be shorter than the scratch directory's may be.
    let temporary = tempfile::tempdir()?;
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command.arg(env::current_exe()?).args(env::args_os().skip(1));
    // `NEAP_URL`, `MAKEFLAGS` or a locale would change what is measured.
    command.env_clear().env("PATH", env::var_os("PATH").context("PATH is not set")?);
    command.env("HOME", scratch).env("TMPDIR", temporary.path()).env(SCRATCH_VARIABLE, scratch);
    let mut isolated =
        command.stdin(Stdio::piped()).spawn().context("cannot run `unshare`; install util-linux")?;
    let _lifeline = isolated.stdin.take();
    Ok(if isolated.wait()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// In the isolated harness, makes the namespaces ready and gives the scratch directory.
pub fn enter() -> Result<Option<PathBuf>> {
    let Some(scratch) = env::var_os(SCRATCH_VARIABLE) else { return Ok(None) };
    let has_routes = fs::read_to_string("/proc/net/route")?.lines().count() > 1;
    ensure!(process::id() == 1 && !has_routes, "{SCRATCH_VARIABLE} is set outside the namespaces; unset it");
    timing::run(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    // HyperQueue's worker and client find their server by the host's name.
    rustix::system::sethostname(b"localhost")?;
    // Process 1 is deaf to Ctrl-C, so it goes when the harness outside does.
    thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });
    Ok(Some(scratch.into()))
}
