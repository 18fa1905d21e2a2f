//! Takes samples and their medians. A sample that fails is an error, never a figure.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub struct Finished {
    /// From before the spawn until the exit was seen.
    pub took: Duration,
    pub stdout: String,
}

/// Runs a command that must succeed. Its output goes to files, so that no reader competes with it.
pub fn run(command: &mut Command) -> Result<Finished> {
    let files = [tempfile::tempfile()?, tempfile::tempfile()?];
    command.stdin(Stdio::null()).stdout(files[0].try_clone()?).stderr(files[1].try_clone()?);
    let start = Instant::now();
    let status = command.status();
    let took = start.elapsed();
    let status = status.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let [stdout, stderr] = files.map(|mut file| -> Result<String> {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    });
    ensure!(status.success(), "{command:?} failed ({status}):\n{}", stderr?.trim_end());
    Ok(Finished { took, stdout: stdout? })
}

pub fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed())
}

/// Of an odd number of samples.
pub fn median(mut samples: Vec<Duration>) -> Result<Duration> {
    samples.sort();
    samples.get(samples.len() / 2).copied().context("there are no samples")
}

pub fn median_of(samples: usize, mut sample: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    median((0..samples).map(|_| sample()).collect::<Result<_>>()?)
}

/// Takes turns, so that a change in the machine's mood touches both sides alike.
pub fn interleaved_medians(
    samples: usize,
    mut first: impl FnMut() -> Result<Duration>,
    mut second: impl FnMut() -> Result<Duration>,
) -> Result<(Duration, Duration)> {
    let (firsts, seconds) = (0..samples).map(|_| Ok((first()?, second()?))).collect::<Result<_>>()?;
    Ok((median(firsts)?, median(seconds)?))
}
