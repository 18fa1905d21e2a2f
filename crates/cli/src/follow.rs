//! A watch of one run that outlasts restarts of the server, and changes of leader.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use neap_api::{Error, Event, Events, Run, WatchQuery};
use neap_spec::RunId;

use crate::connection::Connection;

/// Long enough for whoever runs the server to start it again their own way.
const BEFORE_REVIVING: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(60);
const BETWEEN_TRIES: Duration = Duration::from_millis(50);

pub struct Follower<'a> {
    connection: &'a Connection,
    id: RunId,
    query: WatchQuery,
    events: Option<Events>,
    unread: Vec<Event>,
    lost_at: Option<Instant>,
    has_ended: bool,
}

impl<'a> Follower<'a> {
    /// Also gives the run as it stands.
    pub async fn open(connection: &'a Connection, id: RunId, query: WatchQuery) -> Result<(Self, Run)> {
        let mut follower =
            Self { connection, id, query, events: None, unread: Vec::new(), lost_at: None, has_ended: false };
        let mut events = follower.next().await?.unwrap_or_default().into_iter();
        let Some(Event::Run { run }) = events.next() else {
            bail!("the server's watch did not begin with the run")
        };
        follower.unread = events.collect();
        Ok((follower, *run))
    }

    /// `None` at the end. After a new connection, the whole run comes again. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Vec<Event>>> {
        while self.unread.is_empty() {
            let outcome = match &mut self.events {
                Some(events) => events.next().await,
                None => self.connection.client.watch(self.id, &self.query).await.map(|events| {
                    self.events = Some(events);
                    Some(Vec::new())
                }),
            };
            match outcome {
                Ok(Some(events)) => (self.unread, self.lost_at) = (events, None),
                Ok(None) if self.has_ended || !self.query.follow => return Ok(None),
                Ok(None) => self.events = None,
                Err(error @ (Error::Unreachable(_) | Error::Interrupted(_))) if self.query.follow => {
                    self.wait_for_server(error).await?
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.has_ended |=
            self.unread.iter().any(|event| matches!(event, Event::Run { run } if run.state.has_ended()));
        Ok(Some(std::mem::take(&mut self.unread)))
    }

    async fn wait_for_server(&mut self, error: Error) -> Result<()> {
        self.events = None;
        if self.lost_at.is_none() {
            crate::terminal::note(format!(
                "the server has gone; {} is not affected, and this waits for it to be back",
                self.id
            ));
        }
        let away = self.lost_at.get_or_insert_with(Instant::now).elapsed();
        if away > PATIENCE {
            bail!("{error}; {0} is not affected, and `neap wait {0}` takes it up again", self.id);
        }
        if away > BEFORE_REVIVING {
            self.connection.revive()?;
        }
        tokio::time::sleep(BETWEEN_TRIES).await;
        Ok(())
    }
}
