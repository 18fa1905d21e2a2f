//! Passes what the loop has committed to those who listen. The loop never waits for a listener.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use neap_api::Event;
use neap_core::{Core, Policy};
use neap_model::{AttemptId, Changes, Notice};
use neap_spec::{FullPath, Progress, QueuePath, RunId, Time};
use tokio::sync::{Notify, watch};

use crate::discovery::Discovery;
use crate::views;

/// How far back a client of the event stream can resume.
const REMEMBERED: usize = 10_000;

/// An event, with the queue whose viewers may hear of it.
type Scoped = (Option<QueuePath>, Event);

pub(crate) struct Hub {
    /// Tells this server's event numbers from an earlier one's.
    pub epoch: i64,
    recent: Mutex<VecDeque<Scoped>>,
    /// The number of the latest event. It changes only while `recent` is locked.
    latest: watch::Sender<u64>,
    policy: watch::Sender<Arc<Policy>>,
    watchers: Mutex<HashMap<RunId, Vec<Arc<Mailbox>>>>,
    /// New ones, or `None` if some may have been missed.
    notices: Mutex<Option<Vec<Notice>>>,
    has_notices: Notify,
    pub discovery: Discovery,
    /// Attempts whose records have gone, and whose files have not.
    dropped: Mutex<Vec<AttemptId>>,
    has_dropped: Notify,
}

/// What has happened to one run since its watcher last looked.
#[derive(Default)]
pub(crate) struct News {
    pub events: Vec<Event>,
    /// By serial.
    pub wrote: BTreeSet<u32>,
    pub preparing: BTreeMap<u32, Progress>,
    /// Something may have been missed.
    pub is_stale: bool,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    news: Mutex<News>,
    pub filled: Notify,
    /// Cuts short the pause in which a busy run's news gathers.
    pub run_ended: Notify,
}

pub(crate) struct Subscription {
    hub: Arc<Hub>,
    run: RunId,
    pub mailbox: Arc<Mailbox>,
}

/// Nothing that is done under these locks can leave the data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Default for Hub {
    fn default() -> Self {
        Self {
            epoch: Time::now().0,
            recent: Mutex::default(),
            latest: watch::Sender::new(0),
            policy: watch::Sender::default(),
            watchers: Mutex::default(),
            notices: Some(Vec::new()).into(),
            has_notices: Notify::new(),
            discovery: Discovery::default(),
            dropped: Mutex::default(),
            has_dropped: Notify::new(),
        }
    }
}

impl Hub {
    /// As it was last committed.
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    pub fn policies(&self) -> watch::Receiver<Arc<Policy>> {
        self.policy.subscribe()
    }

    pub fn publish(&self, changes: &Changes, services: &BTreeSet<FullPath>, core: &Core) {
        // First, so that no event of this commit reaches a user whom it shuts out.
        if !Arc::ptr_eq(&self.policy.borrow(), core.policy()) {
            self.policy.send_replace(core.policy().clone());
        }
        let services = self
            .discovery
            .publish(services, core)
            .into_iter()
            .map(|service| (None, Event::Service { service: service.into() }));
        let mut recent = lock(&self.recent);
        let mut count = 0;
        for (run, event) in views::events(changes).chain(services) {
            if let Some(run) = run {
                let has_ended = matches!(&event, Event::Run { run } if run.state.has_ended());
                self.deliver(run, has_ended, |news| news.events.push(event.clone()));
            }
            recent.push_back((views::queue_of(&event, changes, core), event));
            count += 1;
        }
        self.announce(recent, count);
        if !changes.dropped_attempts.is_empty() {
            lock(&self.dropped).extend(&changes.dropped_attempts);
            self.has_dropped.notify_one();
        }
        if changes.notices.values().any(Option::is_some) {
            lock(&self.notices)
                .iter_mut()
                .for_each(|new| new.extend(changes.notices.values().flatten().cloned()));
            self.has_notices.notify_one();
        }
    }

    pub async fn dropped_attempts(&self) -> Vec<AttemptId> {
        self.has_dropped.notified().await;
        std::mem::take(&mut lock(&self.dropped))
    }

    /// Waits for new ones. `None` means that the store must be asked.
    pub async fn notices(&self) -> Option<Vec<Notice>> {
        self.has_notices.notified().await;
        lock(&self.notices).replace(Vec::new())
    }

    /// Has everybody look again.
    pub fn reset(&self) {
        *lock(&self.notices) = None;
        self.has_notices.notify_one();
        let watched: Vec<_> = lock(&self.watchers).keys().copied().collect();
        watched.into_iter().for_each(|run| self.deliver(run, false, |news| news.is_stale = true));
        let mut recent = lock(&self.recent);
        recent.push_back((None, Event::Reset));
        self.announce(recent, 1);
    }

    fn announce(&self, mut recent: MutexGuard<VecDeque<Scoped>>, count: u64) {
        let excess = recent.len().saturating_sub(REMEMBERED);
        recent.drain(..excess);
        self.latest.send_if_modified(|latest| {
            *latest += count;
            count > 0
        });
    }

    pub fn wrote(&self, attempt: AttemptId) {
        self.deliver(attempt.run, false, |news| _ = news.wrote.insert(attempt.serial));
    }

    pub fn preparing(&self, attempt: AttemptId, progress: Progress) {
        self.deliver(attempt.run, false, |news| _ = news.preparing.insert(attempt.serial, progress.clone()));
    }

    fn deliver(&self, run: RunId, has_ended: bool, add: impl Fn(&mut News)) {
        for mailbox in lock(&self.watchers).get(&run).into_iter().flatten() {
            add(&mut lock(&mailbox.news));
            mailbox.filled.notify_one();
            if has_ended {
                mailbox.run_ended.notify_one();
            }
        }
    }

    pub fn subscribe(self: &Arc<Self>, run: RunId) -> Subscription {
        let mailbox = Arc::<Mailbox>::default();
        lock(&self.watchers).entry(run).or_default().push(mailbox.clone());
        Subscription { hub: self.clone(), run, mailbox }
    }

    pub fn latest(&self) -> watch::Receiver<u64> {
        self.latest.subscribe()
    }

    /// The events after number `seen`, each with its own, or a `Reset` if some of them are forgotten.
    pub fn events_after(&self, seen: Option<u64>) -> Vec<(u64, Scoped)> {
        let recent = lock(&self.recent);
        let latest = *self.latest.borrow();
        let skipped = seen.and_then(|seen| recent.len().checked_sub(latest.checked_sub(seen)? as usize));
        match seen.zip(skipped) {
            Some((seen, skipped)) => (seen + 1..).zip(recent.range(skipped..).cloned()).collect(),
            None => vec![(latest, (None, Event::Reset))],
        }
    }
}

impl Subscription {
    pub fn take(&self) -> News {
        std::mem::take(&mut lock(&self.mailbox.news))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut watchers = lock(&self.hub.watchers);
        let mailboxes = watchers.entry(self.run).or_default();
        mailboxes.retain(|other| !Arc::ptr_eq(other, &self.mailbox));
        if mailboxes.is_empty() {
            watchers.remove(&self.run);
        }
    }
}
