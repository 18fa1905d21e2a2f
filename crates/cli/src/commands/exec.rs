//! `neap exec`.

use std::io::IsTerminal;

use anyhow::{Context, Result, bail};
use neap_api::{ExecRequest, Frame, TerminalSize};
use rustix::stdio::{stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::connection::Connection;
use crate::exit::Status;

/// The terminal as it was, which it is again once this is dropped.
struct Raw(Termios);

impl Raw {
    fn enter() -> Result<Self> {
        let (usual, mut raw) = (tcgetattr(stdin())?, tcgetattr(stdin())?);
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

fn terminal_size() -> Option<TerminalSize> {
    let size = tcgetwinsize(stdout()).ok().filter(|_| std::io::stdin().is_terminal())?;
    Some(TerminalSize { rows: size.ws_row, columns: size.ws_col })
}

pub async fn exec(name: String, index: Option<u32>, command: Vec<String>) -> Result<Status> {
    let request = ExecRequest {
        name,
        index,
        command: if command.is_empty() { vec!["sh".into()] } else { command },
        terminal: terminal_size(),
    };
    let (mut from, mut to) = tokio::io::split(Connection::open()?.client.exec(&request).await?);
    let (_raw, mut resized) =
        (request.terminal.map(|_| Raw::enter()).transpose()?, signal(SignalKind::window_change())?);
    let (frames, mut unsent) = tokio::sync::mpsc::channel(4);
    let read = async {
        Frame::send_all(tokio::io::stdin(), Frame::Input, &frames).await;
        _ = frames.send(Frame::Input(Vec::new())).await;
    };
    let resize = async {
        while let Some(size) = resized.recv().await.and_then(|()| terminal_size()) {
            _ = frames.send(Frame::Resize(size)).await;
        }
    };
    let send = async {
        while let Some(frame) = unsent.recv().await
            && frame.write(&mut to).await.is_ok()
        {}
        std::future::pending::<()>().await
    };
    let receive = async {
        let (mut output, mut errors) = (tokio::io::stdout(), tokio::io::stderr());
        loop {
            match Frame::read(&mut from).await.context("the connection ended before the command did")? {
                Frame::Output(bytes) => output.write_all(&bytes).await.and(output.flush().await)?,
                Frame::Errors(bytes) => errors.write_all(&bytes).await.and(errors.flush().await)?,
                Frame::Exit(code) => return Ok(Status::Programs(code)),
                Frame::Failure(reason) => bail!(reason),
                Frame::Input(_) | Frame::Resize(_) => {}
            }
        }
    };
    tokio::select! {
        status = receive => status,
        _ = async { tokio::join!(read, resize, send) } => unreachable!("sending never ends"),
    }
}
