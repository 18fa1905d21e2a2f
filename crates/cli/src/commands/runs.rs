//! `neap wait`, `cancel` and `why`.

use anyhow::{Result, bail};
use neap_api::{Holder, Reason, Run, WatchQuery, Why};
use neap_spec::{Name, Period, RunId, State, Time};

use crate::arguments::Format;
use crate::connection::Connection;
use crate::exit::Status;
use crate::follow::Follower;
use crate::progress::{Display, Showing};
use crate::terminal::{self, coloured, counted};

pub async fn wait(run: &str, timeout: Option<Period>, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    if let Some(service) = connection.find_service(run).await {
        let rollout =
            super::rollouts::wait(&connection, [(super::services::path(&service).to_string(), None)]);
        let waited =
            tokio::time::timeout(timeout.map_or(std::time::Duration::MAX, Into::into), rollout).await;
        return waited.unwrap_or_else(|_| bail!("`{run}` is not ready yet; it goes on"));
    }
    let id = connection.find_run(run).await?;
    let mut display = Display::open(&connection, id, Showing::Progress, format).await?;
    match timeout {
        Some(timeout) => match tokio::time::timeout(timeout.into(), display.follow()).await {
            Ok(followed) => followed?,
            Err(_) => bail!("{id} has not ended after {timeout}; it goes on"),
        },
        None => display.follow().await?,
    }
    display.finish().await
}

pub async fn cancel_and_wait(connection: &Connection, id: RunId) -> Result<Run> {
    let run: Run = connection.client.post(&format!("runs/{id}/cancel"), &()).await?;
    if run.state.has_ended() {
        return Ok(run);
    }
    let (mut follower, _) =
        Follower::open(connection, id, WatchQuery { follow: true, ..WatchQuery::default() }).await?;
    while follower.next().await?.is_some() {}
    Ok(connection.client.get(&format!("runs/{id}")).await?)
}

pub async fn ui(run: &str, step: Option<Name>, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    let path = match connection.find_service(run).await.filter(|service| service.host.is_some()) {
        Some(_) => format!("links/{run}"),
        None => format!("runs/{}/ui", connection.find_run(run).await?),
    };
    let link: neap_api::Link = connection.client.get_with(&path, &[("step", step)]).await?;
    terminal::report(format, &link, |link| format!("{}\n", link.url))
}

pub async fn cancel(run: &str, detach: bool, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    let id = connection.find_run(run).await?;
    let run: Run = match detach {
        true => connection.client.post(&format!("runs/{id}/cancel"), &()).await?,
        false => cancel_and_wait(&connection, id).await?,
    };
    terminal::report(format, &run, |run| match run.state {
        State::Waiting | State::Running => format!("{id} is being cancelled\n"),
        State::Cancelled => format!("{id} cancelled\n"),
        state => format!("{id} had already {state}\n"),
    })
}

pub async fn why(run: &str, format: Format) -> Result<Status> {
    let connection = Connection::open()?;
    if connection.find_service(run).await.is_some() {
        return super::services::show(&connection, run, format).await;
    }
    let why: Why = connection.client.get(&format!("runs/{}/why", connection.find_run(run).await?)).await?;
    terminal::report(format, &why, |why| {
        let verb = if matches!(why.state, State::Succeeded | State::Failed) { "has" } else { "is" };
        let note = why.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
        let nothing = if why.reasons.is_empty() && !why.state.has_ended() {
            ", and none of its tasks waits"
        } else {
            ""
        };
        format!("{} {verb} {}{note}{nothing}\n{}", why.id, coloured(why.state), reasons_text(&why.reasons))
    })
}

pub fn reasons_text(reasons: &[Reason]) -> String {
    const SHOWN: usize = 40;
    let soon = |at: Time| {
        format!("in about {}", Period::seconds(Period::about(at.since(Time::now())).0.div_ceil(1000)))
    };
    let holder = |holder: &Holder| match holder.run.zip(holder.queue.as_ref()) {
        Some((run, queue)) => format!("{run} in {queue} ({})", holder.resources),
        None => format!("another tenant ({})", holder.resources),
    };
    let mut text = String::new();
    for reason in reasons.iter().take(SHOWN) {
        let tasks = if reason.tasks > 1 { format!(" ({} tasks)", reason.tasks) } else { String::new() };
        text += &format!("  {}{tasks} {}: {}\n", reason.step, coloured(reason.state), reason.reason);
        let kept = if reason.has_reservation { "; room is reserved for it as it frees" } else { "" };
        let details = [
            (
                "held by",
                Some(reason.holders.iter().map(holder).collect::<Vec<_>>().join(", "))
                    .filter(|all| !all.is_empty()),
            ),
            ("in line", reason.place.map(|place| format!("number {place} in its queue{kept}"))),
            ("starts", reason.estimated_start.map(soon)),
            ("evicts others", reason.reclaims_at.map(soon)),
            ("hint", reason.hint.clone()),
        ];
        text.extend(
            details.into_iter().filter_map(|(label, detail)| Some(format!("    {label}: {}\n", detail?))),
        );
    }
    let more = reasons.len().checked_sub(SHOWN).filter(|more| *more > 0);
    text + &more
        .map(|more| format!("  and {}; `-o json` has them all\n", counted(more, "more step")))
        .unwrap_or_default()
}
