//! A command inside an instance. Once the connection has switched, each side sends frames: a kind, a length, and bytes.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use utoipa::ToSchema;

/// In the `Upgrade` header.
pub const EXEC_PROTOCOL: &str = "neap-exec";
const LONGEST_FRAME: usize = 64 << 10;
const FRAMES_IN_FLIGHT: usize = 16;

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    pub name: String,
    /// The first that runs, by default.
    pub index: Option<u32>,
    pub command: Vec<String>,
    /// It gets a terminal of this size.
    pub terminal: Option<TerminalSize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug)]
pub enum Frame {
    /// An empty one ends the input.
    Input(Vec<u8>),
    Output(Vec<u8>),
    Errors(Vec<u8>),
    Resize(TerminalSize),
    Exit(u8),
    /// It could not be run, or its end was not seen.
    Failure(String),
}

impl Frame {
    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let (kind, length) = (from.read_u8().await?, from.read_u32().await? as usize);
        let mut bytes =
            vec![
                0;
                Some(length).filter(|length| *length <= LONGEST_FRAME).ok_or(io::ErrorKind::InvalidData)?
            ];
        from.read_exact(&mut bytes).await?;
        Ok(match (kind, &bytes[..]) {
            (0, _) => Self::Input(bytes),
            (1, _) => Self::Output(bytes),
            (2, _) => Self::Errors(bytes),
            (3, &[a, b, c, d]) => Self::Resize(TerminalSize {
                rows: u16::from_be_bytes([a, b]),
                columns: u16::from_be_bytes([c, d]),
            }),
            (4, &[code]) => Self::Exit(code),
            (5, _) => Self::Failure(String::from_utf8_lossy(&bytes).into()),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        })
    }

    pub async fn write(self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let (kind, bytes) = match self {
            Self::Input(bytes) => (0, bytes),
            Self::Output(bytes) => (1, bytes),
            Self::Errors(bytes) => (2, bytes),
            Self::Resize(size) => (3, [size.rows, size.columns].map(u16::to_be_bytes).concat()),
            Self::Exit(code) => (4, vec![code]),
            Self::Failure(text) => (5, text.into()),
        };
        to.write_all(&[&[kind], &(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()).await?;
        to.flush().await
    }

    /// Makes frames of all that can be read. An error is an end too: that is how a terminal closes.
    pub async fn send_all(
        mut from: impl AsyncRead + Unpin,
        frame: fn(Vec<u8>) -> Self,
        to: &mpsc::Sender<Self>,
    ) {
        let mut buffer = vec![0; LONGEST_FRAME];
        while let Ok(length @ 1..) = from.read(&mut buffer).await
            && to.send(frame(buffer[..length].into())).await.is_ok()
        {}
    }
}

/// What a runner is given to run a command with. Dropping the runner's future ends the command.
pub struct ExecSession {
    pub command: Vec<String>,
    pub terminal: Option<TerminalSize>,
    pub input: ExecInput,
    pub output: mpsc::Sender<Frame>,
}

pub struct ExecInput(mpsc::Receiver<Frame>);

impl ExecSession {
    /// With the other ends of its input and its output.
    pub fn new(
        command: Vec<String>,
        terminal: Option<TerminalSize>,
    ) -> (Self, mpsc::Sender<Frame>, mpsc::Receiver<Frame>) {
        let ((to_it, input), (output, from_it)) =
            (mpsc::channel(FRAMES_IN_FLIGHT), mpsc::channel(FRAMES_IN_FLIGHT));
        (Self { command, terminal, input: ExecInput(input), output }, to_it, from_it)
    }
}

impl ExecInput {
    /// Passes the input on until `output` is done.
    pub async fn feed<R: Future<Output = ()>>(
        mut self,
        stdin: impl AsyncWrite + Unpin,
        mut resize: impl FnMut(TerminalSize) -> R,
        output: impl Future,
    ) {
        let input = async {
            let mut stdin = Some(stdin);
            loop {
                match (self.0.recv().await, &mut stdin) {
                    (Some(Frame::Resize(size)), _) => resize(size).await,
                    (Some(Frame::Input(bytes)), Some(stdin)) if !bytes.is_empty() => {
                        _ = stdin.write_all(&bytes).await.and(stdin.flush().await)
                    }
                    (frame, _) => {
                        if let Some(mut stdin) = stdin.take() {
                            _ = stdin.shutdown().await;
                        }
                        if frame.is_none() {
                            std::future::pending::<()>().await;
                        }
                    }
                }
            }
        };
        tokio::select! {
            _ = output => {}
            () = input => {}
        }
    }
}
