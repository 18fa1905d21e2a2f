//! The server's connection to the keeper, which it starts or upgrades if need be.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use neap_model::{AttemptId, Session};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::protocol::{self, FromKeeper, Status, ToKeeper};
use crate::{Places, SocketPath, keeper, own_program_detached};

pub struct Link {
    incoming: Lines<BufReader<OwnedReadHalf>>,
    outgoing: OwnedWriteHalf,
    unsent: Vec<u8>,
}

impl Link {
    pub async fn connect(places: &Places, epoch: u64) -> Result<Self> {
        let mut link = Self::open(places, epoch).await?;
        let mut hello = link.receive().await?;
        if matches!(&hello, FromKeeper::Hello { build, .. } if *build != protocol::build()) {
            link.send(&ToKeeper::Upgrade(std::env::current_exe()?));
            link.flush().await?;
            // The connection closes as the keeper executes; if it cannot, it says hello again.
            hello = loop {
                match link.receive().await {
                    Ok(hello @ FromKeeper::Hello { .. }) => break hello,
                    Ok(_) => {}
                    Err(_) => {
                        link = Self::open(places, epoch).await?;
                        break link.receive().await?;
                    }
                }
            };
        }
        match hello {
            FromKeeper::Hello { protocol: protocol::VERSION, .. } => Ok(link),
            other => bail!("the keeper speaks another protocol, and could not be upgraded: {other:?}"),
        }
    }

    async fn open(places: &Places, epoch: u64) -> Result<Self> {
        fs::create_dir_all(places.keeper())?;
        let socket = SocketPath::new(&places.keeper(), "socket")?;
        let stream = match UnixStream::connect(&socket).await {
            Ok(stream) => stream,
            // A keeper holds its socket open until it is dead, so nobody listening means no keeper.
            Err(error)
                if matches!(
                    error.kind(),
                    std::io::ErrorKind::NotFound | std::io::ErrorKind::ConnectionRefused
                ) =>
            {
                _ = fs::remove_file(&socket);
                let listener = std::os::unix::net::UnixListener::bind(&socket)?;
                // Connected first, so that the keeper never finds itself alone.
                let stream = UnixStream::connect(&socket).await?;
                start_keeper(places, listener.into()).context("cannot start the keeper")?;
                stream
            }
            Err(error) => return Err(error.into()),
        };
        let (incoming, outgoing) = stream.into_split();
        let mut link = Self { incoming: BufReader::new(incoming).lines(), outgoing, unsent: Vec::new() };
        link.send(&ToKeeper::Lead(epoch));
        link.flush().await.map(|()| link)
    }

    pub fn send(&mut self, message: &ToKeeper) {
        protocol::encode(message, &mut self.unsent);
    }

    pub async fn flush(&mut self) -> Result<()> {
        if !self.unsent.is_empty() {
            self.outgoing.write_all(&std::mem::take(&mut self.unsent)).await?;
        }
        Ok(())
    }

    /// Safe to cancel.
    pub async fn receive(&mut self) -> Result<FromKeeper> {
        let line = self.incoming.next_line().await?.context("the keeper has gone")?;
        Ok(serde_json::from_str(&line)?)
    }

    /// All that the keeper has, as of every order sent so far.
    pub async fn survey(&mut self) -> Result<(Session, Vec<(AttemptId, Status)>)> {
        self.send(&ToKeeper::Survey);
        self.flush().await?;
        loop {
            if let FromKeeper::Survey { session, tasks } = self.receive().await? {
                return Ok((session, tasks));
            }
        }
    }
}

fn start_keeper(places: &Places, listener: OwnedFd) -> Result<()> {
    let log = File::options().append(true).create(true).open(places.keeper().join("log"))?;
    let mut command = own_program_detached();
    command.arg(keeper::COMMAND).arg(&places.home).stdin(listener).stdout(Stdio::null()).stderr(log);
    let mut keeper = tokio::process::Command::from(command).spawn()?;
    tokio::spawn(async move { keeper.wait().await });
    Ok(())
}
