//! Delivers notices, each at least once: it leaves the store only when its receiver has taken it, or is given up.

mod hooks;
mod mail;
mod message;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use neap_logs::{Log, Position};
use neap_model::{AttemptId, AuditEntry, Notice};
use neap_spec::{FullPath, Name, Period, QueuePath, RunId, Time};
use tokio::sync::Semaphore;

pub(crate) use self::mail::Mailer;
use self::message::Message;
use crate::App;
use crate::engine::Turn;
use crate::hub::lock;

const PATIENCE: Period = Period::seconds(86_400);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const TIMEOUT: Duration = Duration::from_secs(15);
/// For each tenant, so that one's dead receiver holds up no other's.
const AT_ONCE: usize = 8;
const TAIL_BYTES: usize = 2000;

/// Why a try failed. It never holds a URL, which may be a secret.
enum Undelivered {
    ForNow(String),
    ForGood(String),
}

pub(crate) struct Notifier {
    app: Arc<App>,
    mailer: Option<Mailer>,
    under_way: Mutex<BTreeSet<(RunId, u32)>>,
    turns: Mutex<HashMap<QueuePath, Arc<Semaphore>>>,
}

impl Notifier {
    pub async fn run(app: Arc<App>, mailer: Option<Mailer>) {
        let notifier =
            Arc::new(Self { app: app.clone(), mailer, under_way: Mutex::default(), turns: Mutex::default() });
        let mut news = None;
        loop {
            let notices = match news {
                Some(notices) => notices,
                None => match app.readers.read(|store| store.notices()).await {
                    Ok(stored) => stored,
                    Err(_) => {
                        tokio::time::sleep(Duration::from_secs(1)).await;
                        continue;
                    }
                },
            };
            for notice in notices
                .into_iter()
                .filter(|notice| lock(&notifier.under_way).insert((notice.run.id, notice.run.notices)))
            {
                tokio::spawn(
                    app.stopping.clone().run_until_cancelled_owned(notifier.clone().deliver(notice)),
                );
            }
            news = app.hub.notices().await;
        }
    }

    async fn deliver(self: Arc<Self>, notice: Notice) {
        let turns = lock(&self.turns)
            .entry(notice.identity.tenant.clone())
            .or_insert_with(|| Semaphore::new(AT_ONCE).into())
            .clone();
        let (mut message, mut pause) = (None, Duration::from_secs(1));
        let failure = loop {
            let turn = turns.acquire().await;
            if message.is_none() {
                message = Some(Message::of(&notice, self.log_tail(&notice).await));
            }
            match self.send(&notice, message.as_ref().expect("it was made above")).await {
                Ok(()) => break None,
                Err(Undelivered::ForNow(reason)) if Time::now() < notice.at + PATIENCE => {
                    tracing::warn!("cannot tell of {} yet: {reason}", notice.run.id)
                }
                Err(Undelivered::ForNow(reason) | Undelivered::ForGood(reason)) => break Some(reason),
            }
            drop(turn);
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        };
        let (run, number) = (notice.run.id, notice.run.notices);
        let note = failure.map(|reason| AuditEntry {
            at: Time::now(),
            user: Some(notice.run.user),
            action: "give up a notification".into(),
            target: run.to_string(),
            queue: Some(notice.run.queue),
            is_refused: false,
            detail: Some(format!("{}: {reason}", notice.occasion)),
        });
        let forget = move |turn: &mut Turn| {
            turn.core.forget_notice(run, number);
            note.into_iter().for_each(|note| turn.core.audit(note));
            Ok(())
        };
        while self.app.engine.call(forget.clone()).await.is_err() {}
        lock(&self.under_way).remove(&(run, number));
    }

    async fn send(&self, notice: &Notice, message: &Message) -> Result<(), Undelivered> {
        let Some((hook, url)) = notice.receiver.hook() else {
            let mailer = self
                .mailer
                .as_ref()
                .ok_or_else(|| Undelivered::ForNow("the server has no `mail` setting".into()))?;
            return mailer.send(&notice.receiver.email, message).await;
        };
        let secret = |name: &Name| {
            let (path, policy) = (
                FullPath { queue: notice.identity.tenant.clone(), name: name.clone() },
                self.app.hub.policy(),
            );
            let secret = policy
                .secrets
                .get(&path)
                .ok_or_else(|| Undelivered::ForNow(format!("there is no secret `{path}`")))?;
            self.app
                .vault
                .open(secret)
                .map(|value| value.trim().to_string())
                .map_err(|error| Undelivered::ForNow(error.to_string()))
        };
        let url = url.secret().map(secret).transpose()?.or(url.text().cloned()).unwrap_or_default();
        let key = notice.receiver.sign.as_ref().map(secret).transpose()?;
        hooks::post(hook, &url, key.as_deref(), message, notice.identity.is_owners).await
    }

    /// Secrets were masked as it was written.
    async fn log_tail(&self, notice: &Notice) -> Vec<u8> {
        let Some(AttemptId { run, serial }) = notice.attempt.as_ref().map(|attempt| attempt.id) else {
            return Vec::new();
        };
        _ = self.app.restore_logs(run, notice.run.state.has_ended()).await;
        let log = Log::new(&self.app.places.logs(), run, serial);
        let read = move || {
            let (mut tail, mut position) = (Vec::new(), Position::default());
            while let Ok(chunks) = neap_logs::read(&log, position)
                && let Some((_, end)) = chunks.last()
            {
                position = *end;
                tail.extend(chunks.into_iter().flat_map(|(chunk, _)| chunk.bytes));
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            tail
        };
        tokio::task::spawn_blocking(read).await.unwrap_or_default()
    }
}
