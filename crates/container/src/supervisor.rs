//! The task's process under the keeper. It starts the container once, is its output, and ends when that is gone.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reqwest::Upgraded;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe::Sender;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use crate::engine::{Engine, Error};
use crate::note::{BETWEEN_TRIES, Note, Outcome};
use crate::volumes::Scratch;

/// For an engine that is restarting.
const PATIENCE: Duration = Duration::from_secs(30);
/// A container that still runs this long after its output has ended was cut off from it.
const LAG: Duration = Duration::from_secs(3);
const BETWEEN_MEASUREMENTS: Duration = Duration::from_secs(1);
/// As `docker run` exits when the fault is not the container's.
const NO_EXIT: u8 = 125;

struct Supervisor<'a> {
    engine: Engine,
    note: &'a Note,
}

struct Output {
    stdout: Sender,
    stderr: Sender,
}

/// Returns the container's exit code.
pub async fn supervise(folder: &Path) -> Result<u8> {
    let terminate = signal(SignalKind::terminate())?;
    let mut note = Note::read(folder)?.context("this command is for Neap's own tasks")?;
    let pipe = |descriptor: BorrowedFd| Sender::from_owned_fd(descriptor.try_clone_to_owned()?);
    let output = Output { stdout: pipe(io::stdout().as_fd())?, stderr: pipe(io::stderr().as_fd())? };
    let outcome =
        Supervisor { engine: Engine::new(&note.socket)?, note: &note }.attend(output, terminate).await;
    let code = if let Outcome::Exited { code, .. } = outcome { code as u8 } else { NO_EXIT };
    note.outcome = Some(outcome);
    note.is_removed = note.remove_container(Duration::ZERO).await.is_ok();
    note.write(folder).context("cannot note how the container ended")?;
    Ok(code)
}

impl Supervisor<'_> {
    async fn attend(&self, mut output: Output, terminate: Signal) -> Outcome {
        let (engine, name) = (&self.engine, &self.note.name);
        let start = async {
            let frames = engine.attach(name).await?;
            engine.order(name, "start").await.map(|()| frames)
        };
        let frames = match start.await {
            Ok(frames) => frames,
            Err(Error::Refused { message, .. }) => {
                return Outcome::Unstarted(format!("its container cannot start: {message}"));
            }
            Err(error) => return Outcome::Lost(error.to_string()),
        };
        tokio::select! {
            outcome = self.follow(frames, &mut output) => {
                outcome.unwrap_or_else(|error| Outcome::Lost(format!("its output cannot be kept: {error}")))
            }
            Scratch { target, size, .. } = first_overfilled(&self.note.scratch) => {
                Outcome::Overfilled(format!("its volume {target} passed its size of {}", size.rounded()))
            }
            never = self.stop_on(terminate) => match never {},
        }
    }

    async fn stop_on(&self, mut terminate: Signal) -> Infallible {
        terminate.recv().await;
        let stop = format!("stop?t={}", self.note.grace.0.div_ceil(1000));
        while self.engine.order(&self.note.name, &stop).await.is_err() {
            sleep(BETWEEN_TRIES).await;
        }
        std::future::pending().await
    }

    async fn follow(&self, mut frames: Upgraded, output: &mut Output) -> io::Result<Outcome> {
        self.tell_ports(output).await?;
        loop {
            output.relay(frames).await?;
            frames = match self.after_output().await {
                Ok(frames) => frames,
                Err(outcome) => return Ok(outcome),
            };
            output
                .stderr
                .write_all(b"[neap: the container engine was away, and output may be missing here]\n")
                .await?;
        }
    }

    async fn tell_ports(&self, output: &mut Output) -> io::Result<()> {
        if self.note.floating_ports.is_empty() {
            return Ok(());
        }
        let container = self.engine.inspect(&self.note.name).await.ok().flatten();
        let ports = container.and_then(|container| container.network_settings.ports).unwrap_or_default();
        for (inside, bindings) in ports.iter().filter(|(inside, _)| self.note.floating_ports.contains(inside))
        {
            for binding in bindings.iter().flatten() {
                let line = format!("[neap: port {inside} is at {}:{}]\n", binding.host_ip, binding.host_port);
                output.stderr.write_all(line.as_bytes()).await?;
            }
        }
        Ok(())
    }

    /// More output if the container still runs, or else how it ended.
    async fn after_output(&self) -> Result<Upgraded, Outcome> {
        let (engine, name, since) = (&self.engine, &self.note.name, Instant::now());
        let (mut was_away, mut attached) = (false, None);
        loop {
            match engine.inspect(name).await.map(|container| container.map(|container| container.state)) {
                Ok(None) => return Err(Outcome::Lost("somebody else removed its container".into())),
                // Only now is it sure that they are of the run that was started, and will end with it.
                Ok(Some(state))
                    if state.is_live()
                        && let Some(frames) = attached.take() =>
                {
                    return Ok(frames);
                }
                Ok(Some(state)) if state.is_live() => {
                    if was_away || since.elapsed() > LAG {
                        (was_away, attached) = (true, engine.attach(name).await.ok());
                    }
                }
                Ok(Some(state)) if state.has_exited() && !was_away => {
                    return Err(Outcome::Exited {
                        code: state.exit_code,
                        is_out_of_memory: Some(state.is_out_of_memory)
                            .filter(|is_out| *is_out || !self.note.hides_oom),
                    });
                }
                // An engine that shuts down stops its containers, and they may well exit with 0.
                Ok(Some(_)) => {
                    return Err(Outcome::Lost("it ended while the container engine was away".into()));
                }
                Err(error) if since.elapsed() > PATIENCE => return Err(Outcome::Lost(error.to_string())),
                Err(error) => was_away |= matches!(error, Error::Unreachable { .. }),
            }
            sleep((since.elapsed() / 4).clamp(Duration::from_millis(5), BETWEEN_TRIES)).await;
        }
    }
}

impl Output {
    /// Until the frames end, however they do. An error is that of a write.
    async fn relay(&mut self, frames: Upgraded) -> io::Result<()> {
        let (mut frames, mut header) = (BufReader::with_capacity(64 << 10, frames), [0; 8]);
        while frames.read_exact(&mut header).await.is_ok() {
            let [stream, _, _, _, length @ ..] = header;
            let pipe = if stream == 1 { &mut self.stdout } else { &mut self.stderr };
            match tokio::io::copy_buf(&mut (&mut frames).take(u32::from_be_bytes(length).into()), pipe).await
            {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Err(error),
                Err(_) => break,
                Ok(_) => {}
            }
        }
        Ok(())
    }
}

/// As the kubelet does, it measures now and then, and spends a tenth of the time on that at most.
async fn first_overfilled(volumes: &[Scratch]) -> Scratch {
    let mut pause =
        if volumes.is_empty() { return std::future::pending().await } else { BETWEEN_MEASUREMENTS };
    loop {
        sleep(pause).await;
        let (volumes, began) = (volumes.to_vec(), Instant::now());
        if let Ok(Some(volume)) =
            tokio::task::spawn_blocking(|| volumes.into_iter().find(Scratch::is_overfilled)).await
        {
            return volume;
        }
        pause = BETWEEN_MEASUREMENTS.max(9 * began.elapsed());
    }
}
