//! Follows one run: how it stands, then each change, with its tasks' output in between.
//!
//! The end of an attempt is announced after the last of its output.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use neap_api::{Attempt, Event, Output, Run, WatchQuery};
use neap_logs::{Log, Position};
use neap_spec::{RunId, suggest};
use tokio::time::{Instant, sleep_until};

use crate::App;
use crate::attachments::Attachment;
use crate::failure::{Failure, Result};
use crate::hub::Subscription;
use crate::routes::Who;

/// A busy run's news gathers for this long, so that watching it costs next to nothing.
const PAUSE: Duration = Duration::from_millis(25);
const BATCH_BYTES: usize = 1 << 20;

pub(crate) struct Watch {
    app: Arc<App>,
    id: RunId,
    query: WatchQuery,
    subscription: Subscription,
    /// The attempts that have not been seen to end, by serial.
    live: BTreeMap<u32, Attempt>,
    ended: BTreeSet<u32>,
    backlog: Backlog,
    has_ended: bool,
    paused_until: Instant,
    _attachment: Option<Attachment>,
}

/// What is to be sent, in order, and how far each log has been read.
#[derive(Default)]
struct Backlog {
    items: VecDeque<Item>,
    positions: BTreeMap<u32, Position>,
    taking_turns: BTreeSet<u32>,
}

enum Item {
    Event(Event),
    /// To its end, or if it takes turns, a part at a time, so that a fast writer holds nothing else back.
    Log(Box<Attempt>, bool),
}

impl Watch {
    pub async fn open(app: Arc<App>, who: &Who, id: RunId, query: WatchQuery) -> Result<(Self, Run)> {
        // Subscribed first, so that nothing falls between the two. What is heard twice is dropped.
        let subscription = app.hub.subscribe(id);
        let run = app.run_for(who, id).await?;
        if let Some(step) =
            query.step.as_ref().filter(|name| run.steps.iter().all(|step| step.name != **name))
        {
            let hint = suggest(step.as_str(), run.steps.iter().map(|step| step.name.as_str()));
            return Err(Failure::not_found(format!("{id} has no step `{step}`; {hint}")));
        }
        let (live, backlog, paused_until) = (BTreeMap::new(), Backlog::default(), Instant::now());
        let has_ended = run.state.has_ended();
        if query.output {
            app.restore_logs(id, has_ended).await?;
        }
        let _attachment = (query.attach && !has_ended && run.user == who.user.name).then(|| app.attach(id));
        let mut watch = Self {
            app,
            id,
            query,
            subscription,
            live,
            ended: Default::default(),
            backlog,
            has_ended,
            paused_until,
            _attachment,
        };
        let mut attempts: Vec<_> =
            run.steps.iter().flat_map(|step| step.attempts.iter().chain(&step.executors)).collect();
        attempts.sort_by_key(|attempt| attempt.serial);
        attempts.into_iter().for_each(|attempt| watch.note(attempt));
        Ok((watch, run))
    }

    fn note(&mut self, attempt: &Attempt) {
        self.ended.extend(attempt.state.has_ended().then_some(attempt.serial));
        match attempt.state.has_ended() {
            true => self.live.remove(&attempt.serial),
            false => self.live.insert(attempt.serial, attempt.clone()),
        };
        self.read_later(attempt.clone());
    }

    fn read_later(&mut self, attempt: Attempt) {
        let WatchQuery { output, step, index, executors, .. } = &self.query;
        if *output
            && (*executors || attempt.executor.is_none())
            && step.as_ref().is_none_or(|step| *step == attempt.step)
            && index.is_none_or(|index| index == attempt.index)
        {
            let takes_turns = self.query.follow && !attempt.state.has_ended();
            if !takes_turns || self.backlog.taking_turns.insert(attempt.serial) {
                self.backlog.items.push_back(Item::Log(attempt.into(), takes_turns));
            }
        }
    }

    /// The next events, or `None` at the end. It also ends early if the client must connect again.
    pub async fn next(&mut self) -> Result<Option<Vec<Event>>> {
        while self.backlog.items.is_empty() {
            if self.has_ended || !self.query.follow || !self.gather().await {
                return Ok(None);
            }
        }
        if self.query.follow
            && !self.has_ended
            && Instant::now() >= self.paused_until
            && !self.take_news().await
        {
            return Ok(None);
        }
        let (logs, id) = (self.app.places.logs(), self.id);
        if !self.query.output || !Log::directory(&logs, id).exists() {
            self.backlog.taking_turns.clear();
            let events = self
                .backlog
                .items
                .drain(..)
                .filter_map(|item| if let Item::Event(event) = item { Some(event) } else { None });
            return Ok(Some(events.collect()));
        }
        let mut backlog = std::mem::take(&mut self.backlog);
        let read = move || backlog.read(|serial| Log::new(&logs, id, serial)).map(|events| (backlog, events));
        let events;
        (self.backlog, events) = tokio::task::spawn_blocking(read).await??;
        Ok(Some(events))
    }

    /// Waits for news, and adds it to the backlog. Returns whether the watch can go on.
    async fn gather(&mut self) -> bool {
        let mailbox = &self.subscription.mailbox;
        let filled = async {
            if self.paused_until > Instant::now() {
                sleep_until(self.paused_until).await;
            }
            mailbox.filled.notified().await;
        };
        tokio::select! {
            () = filled => {}
            () = mailbox.run_ended.notified() => {}
            () = self.app.stopping.cancelled() => return false,
        }
        self.take_news().await
    }

    async fn take_news(&mut self) -> bool {
        self.paused_until = Instant::now() + PAUSE;
        let news = self.subscription.take();
        let has_changed = !news.events.is_empty();
        for (serial, progress) in news.preparing {
            self.backlog.items.push_back(Item::Event(Event::Preparing { serial, progress }));
        }
        for event in news.events {
            match &event {
                Event::Attempt { attempt, .. } if self.ended.contains(&attempt.serial) => continue,
                Event::Attempt { attempt, .. } => self.note(attempt),
                Event::Run { run } => self.has_ended = run.state.has_ended(),
                _ => {}
            }
            self.backlog.items.push_back(Item::Event(event));
        }
        for attempt in
            news.wrote.iter().filter_map(|serial| self.live.get(serial)).cloned().collect::<Vec<_>>()
        {
            self.read_later(attempt);
        }
        if has_changed
            && !self.has_ended
            && self.live.values().all(|attempt| attempt.pid.is_none() && attempt.pod.is_none())
        {
            let reason = self.app.why_idle(vec![self.id]).await.pop().flatten();
            self.backlog.items.extend(reason.map(|reason| Item::Event(Event::Waiting { reason })));
        }
        !news.is_stale
    }
}

impl Backlog {
    fn read(&mut self, log: impl Fn(u32) -> Log) -> std::io::Result<Vec<Event>> {
        let (mut events, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(item) = self.items.pop_front()
        {
            let (attempt, takes_turns) = match item {
                Item::Event(event) => {
                    events.push(event);
                    continue;
                }
                Item::Log(attempt, takes_turns) => (attempt, takes_turns),
            };
            let chunks = neap_logs::read(
                &log(attempt.serial),
                self.positions.get(&attempt.serial).copied().unwrap_or_default(),
            )?;
            let Some((_, end)) = chunks.last() else {
                self.taking_turns.remove(&attempt.serial);
                continue;
            };
            self.positions.insert(attempt.serial, *end);
            for (chunk, position) in chunks {
                bytes += chunk.bytes.len() + 128;
                events.push(Event::Output(Output::new(
                    &attempt,
                    chunk.stream,
                    chunk.time,
                    position.ordinal(),
                    chunk.bytes,
                )));
            }
            self.items
                .insert(if takes_turns { self.items.len() } else { 0 }, Item::Log(attempt, takes_turns));
        }
        Ok(events)
    }
}
