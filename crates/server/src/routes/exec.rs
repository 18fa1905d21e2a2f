//! A command inside an instance.

use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use neap_api::{self as api, EXEC_PROTOCOL, ExecRequest, ExecSession, Frame};
use neap_core::{Refusal, Rights};
use neap_model::Launch;
use neap_spec::Role;
use tokio::time::{sleep, timeout};

use super::Shared;
use super::extract::Body;
use super::gate::Who;
use super::services::find_service;
use crate::App;
use crate::engine::Turn;
use crate::failure::{Failure, Result};

const HEARTBEAT: Duration = Duration::from_secs(2);

/// With its first process.
fn choose_instance(turn: &mut Turn, rights: &Rights, request: &ExecRequest) -> Result<(Launch, u32)> {
    let path = find_service(turn.core, rights, &request.name)?;
    let status = turn.core.service_status(&path, turn.now);
    let author =
        status.as_ref().and_then(|status| status.definition).map(|definition| &definition.applied_by);
    rights.require(
        if author == Some(&rights.user.name) { Role::Submitter } else { Role::Admin },
        &path.queue,
    )?;
    let members = status.iter().flat_map(|status| &status.members).map(|member| member.attempt);
    let running = members
        .filter(|attempt| request.index.is_none_or(|index| index == attempt.index))
        .filter_map(|attempt| Some((attempt.stop.is_some(), attempt.id, attempt.start()?.pid)));
    let found = running.min_by_key(|(is_stopping, ..)| *is_stopping);
    let (launch, pid) =
        found.and_then(|(_, id, pid)| turn.core.launch_of(id).zip(Some(pid))).ok_or_else(|| {
            Refusal::Conflict(format!(
                "no such instance of `{path}` is running; see `neap get services {path}`"
            ))
        })?;
    if launch.plan.identity.is_owners && !rights.is_owner() {
        let message = format!("`{path}` has the server's rights, so only the owner may run commands in it");
        return Err(Refusal::Forbidden { message, queue: Some(path.queue) }.into());
    }
    turn.audit_in_detail(
        rights,
        "exec",
        &path,
        Some(&path.queue),
        &format!("`{}` in instance {}", request.command[0], launch.index),
    );
    Ok((launch, pid))
}

/// Run a command inside an instance of a service
///
/// Send `Connection: upgrade` and `Upgrade: neap-exec`. Each side then sends frames of a byte for the kind, four for the
/// length, and up to 64 KiB: 0 is input, and its end if empty; 1 and 2 are output and errors; 3 is a terminal's rows and
/// columns in two bytes each; 4 is the exit code; 5 says why there is none.
#[utoipa::path(post, path = "/api/v1/exec", tag = "services", request_body = ExecRequest, responses(
    (status = 101, description = "The command runs until it ends or the connection does"),
    (status = "default", description = "A refusal", body = api::Failure),
))]
pub(crate) async fn exec(
    State(app): Shared,
    who: Who,
    upgrade: Option<Extension<OnUpgrade>>,
    body: Body,
) -> Result<Response> {
    let request: ExecRequest = body.read(Ok)?;
    let Some(Extension(upgrade)) = upgrade.filter(|_| !request.command.is_empty()) else {
        return Err(Failure::bad_request(format!(
            "give a `command`, and ask to upgrade to `{EXEC_PROTOCOL}`"
        )));
    };
    let wanted = request.clone();
    let (launch, pid) =
        app.call_as(who.clone(), move |turn, rights| choose_instance(turn, rights, &wanted)).await?;
    tokio::spawn(async move {
        tokio::select! {
            () = app.converse(upgrade, request, &launch, pid) => {}
            () = who.lapse(app.clone()) => {}
            () = app.stopping.cancelled() => {}
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, EXEC_PROTOCOL)]).into_response())
}

impl App {
    async fn converse(&self, upgrade: OnUpgrade, request: ExecRequest, launch: &Launch, pid: u32) {
        let Ok(stream) = upgrade.await else { return };
        let ((mut from, mut to), (session, input, mut output)) =
            (tokio::io::split(TokioIo::new(stream)), ExecSession::new(request.command, request.terminal));
        let listen = async {
            while let Ok(frame) = Frame::read(&mut from).await {
                _ = input.send(frame).await;
            }
        };
        let speak = async {
            let relay = async {
                // While its input is not being read, only a write can tell that the client has gone.
                while let Some(frame) =
                    timeout(HEARTBEAT, output.recv()).await.unwrap_or(Some(Frame::Output(Vec::new())))
                {
                    frame.write(&mut to).await?;
                }
                Ok(())
            };
            let (exit, ()) = tokio::try_join!(
                async { std::io::Result::Ok(self.runner.exec(launch, pid, session).await) },
                relay
            )?;
            exit.map_or_else(|error| Frame::Failure(format!("{error:#}")), Frame::Exit)
                .write(&mut to)
                .await?;
            // Closing with input unread would reset the connection, and could lose the last frames.
            sleep(Duration::from_secs(10)).await;
            std::io::Result::Ok(())
        };
        tokio::select! {
            () = listen => {}
            _ = speak => {}
        }
    }
}
