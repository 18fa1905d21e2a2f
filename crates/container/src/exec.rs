//! A command inside an instance's container.

use std::time::Duration;

use anyhow::{Context, Result};
use neap_api::{ExecSession, Frame};
use neap_model::AttemptId;
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::Containers;
use crate::engine::Engine;
use crate::note::Note;

impl Containers {
    /// The engine cannot stop it. If its caller goes, it loses its input and its output.
    pub async fn exec(
        &self,
        attempt: AttemptId,
        ExecSession { command, terminal, input, output }: ExecSession,
    ) -> Result<u8> {
        let note = Note::read(&self.folder(attempt))?.context("its container is gone")?;
        let (engine, has_terminal) = (Engine::new(&note.socket)?, terminal.is_some());
        let description = json!({"Cmd": command, "Tty": has_terminal, "AttachStdin": true, "AttachStdout": true, "AttachStderr": true});
        let (id, stream) = engine.exec(&note.name, &description).await?;
        let ((mut frames, stdin), (engine, id)) = (tokio::io::split(stream), (&engine, &id));
        let resize = |size| async move { _ = engine.resize(id, size).await };
        let relay = async {
            if let Some(size) = terminal {
                resize(size).await;
                return Frame::send_all(frames, Frame::Output, &output).await;
            }
            let mut header = [0; 8];
            while frames.read_exact(&mut header).await.is_ok() {
                let [stream, _, _, _, length @ ..] = header;
                Frame::send_all(
                    (&mut frames).take(u32::from_be_bytes(length).into()),
                    if stream == 1 { Frame::Output } else { Frame::Errors },
                    &output,
                )
                .await;
            }
        };
        input.feed(stdin, resize, relay).await;
        loop {
            match engine.exit_of(id).await? {
                Some(code) => return Ok(code),
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }
}
