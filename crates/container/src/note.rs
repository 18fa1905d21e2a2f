//! What is written down of a container from before it is made until after it is gone, so that none is ever forgotten.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use neap_model::Ending;
use neap_spec::{Cause, Memory, Period};
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::volumes::Scratch;

const FILE: &str = "note.json";
/// The exit code after SIGKILL.
const KILLED: i32 = 137;
pub const BETWEEN_TRIES: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub socket: PathBuf,
    pub name: String,
    pub grace: Period,
    pub scratch: Vec<Scratch>,
    /// Those that the engine chooses a port of the machine for, as `PORT/PROTOCOL`.
    pub floating_ports: Vec<String>,
    /// Podman before 5 never says that memory ran out.
    pub hides_oom: bool,
    /// As the supervisor saw it.
    pub outcome: Option<Outcome>,
    pub is_removed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Outcome {
    /// With whether memory ran out, if the engine can tell.
    Exited {
        code: i32,
        is_out_of_memory: Option<bool>,
    },
    Overfilled(String),
    Unstarted(String),
    Lost(String),
}

impl Note {
    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        match fs::read(folder.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            json => Ok(serde_json::from_slice(&json?)?),
        }
    }

    /// It blocks, until the note would outlast a power cut as the container does.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.as_file().sync_all()?;
        file.persist(folder.join(FILE))?;
        File::open(folder)?.sync_all()
    }

    /// Kills the container if need be.
    pub async fn remove_container(&self, patience: Duration) -> Result<()> {
        let (engine, deadline) = (Engine::new(&self.socket)?, Instant::now() + patience);
        loop {
            if !matches!(self.outcome, Some(Outcome::Exited { .. })) {
                // Podman would first give it ten seconds.
                _ = engine.order(&self.name, "kill").await;
            }
            match engine.remove(&self.name).await {
                Err(_) if Instant::now() < deadline => tokio::time::sleep(BETWEEN_TRIES).await,
                removed => return Ok(removed?),
            }
        }
    }
}

/// The attempt's ending, from its supervisor's. Only an exit with 0 that was seen is a success.
pub fn ending(supervisors: Ending, outcome: Option<Outcome>, limit: Option<Memory>) -> Ending {
    let with = |cause, message, exit_code| Ending {
        cause: Some(cause),
        message: Some(message),
        exit_code,
        ..supervisors.clone()
    };
    match (supervisors.cause, outcome) {
        (Some(Cause::Cancelled | Cause::Lost | Cause::Start), _) => supervisors,
        (_, Some(Outcome::Exited { code, is_out_of_memory: Some(true) })) if code != 0 => {
            let limit = limit.map(|limit| format!("it passed its memory limit of {}", limit.rounded()));
            with(Cause::Oom, limit.unwrap_or("the machine ran out of memory".into()), Some(code))
        }
        (_, Some(Outcome::Exited { code: KILLED, is_out_of_memory: None })) if let Some(limit) = limit => {
            let message =
                format!("it was killed, most likely for passing its memory limit of {}", limit.rounded());
            with(Cause::Oom, message, Some(KILLED))
        }
        (_, Some(Outcome::Exited { code, .. })) => Ending::exit(supervisors.start, code, supervisors.at),
        (_, Some(Outcome::Overfilled(message))) => with(Cause::Signal, message, Some(KILLED)),
        (_, Some(Outcome::Unstarted(message))) => Ending { start: None, ..with(Cause::Start, message, None) },
        (_, Some(Outcome::Lost(message))) => with(Cause::Lost, message, None),
        (_, None) => with(Cause::Lost, "the process that followed its container died".into(), None),
    }
}
