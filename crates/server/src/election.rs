//! Takes, renews and gives up the lease, on a thread that nothing else can keep busy.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use neap_store::{Coordinator, Error, Lease};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::tenure::Tenure;

/// What a failover takes, when the leader could not say goodbye.
pub(crate) const LEASE: Duration = Duration::from_secs(5);
/// The leader counts from before it asked, and stops this much early, in case its clock is slow.
const MARGIN: Duration = Duration::from_millis(250);
const BETWEEN_RENEWALS: Duration = Duration::from_secs(1);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
/// One that has lost the lead, or could not take it up, lets the others go first.
const AFTER_LOSING: Duration = Duration::from_millis(500);
/// For the lease to be given up. It runs out anyway.
const RESIGNING: Duration = Duration::from_secs(3);

/// What the lease says of the leader. A replica that is started again says the same, and so need not wait for itself.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub api: SocketAddr,
    pub gateway: SocketAddr,
    /// In hex, if it serves TLS. Followers accept no other, so it need not name the address.
    pub certificate: Option<String>,
    pub host: String,
    pub home: String,
}

#[derive(Clone)]
pub(crate) enum Standing {
    NoLeader,
    Following(Lease),
    Leading(Arc<Tenure>),
}

pub(crate) struct Election {
    pub standing: watch::Receiver<Standing>,
    /// Dropped to stop the thread.
    running: mpsc::Sender<()>,
    /// Dropped by the thread.
    finished: mpsc::Receiver<()>,
}

struct Candidate {
    coordinator: Coordinator,
    holder: String,
    standing: watch::Sender<Standing>,
    stopping: CancellationToken,
    heard_at: Instant,
}

impl Election {
    /// Once the server is `stopping`, it keeps the lease that it has, but takes none.
    pub fn join(
        coordinator: Coordinator,
        holder: &Holder,
        stopping: CancellationToken,
    ) -> anyhow::Result<Self> {
        let (announce, standing) = watch::channel(Standing::NoLeader);
        let ((running, stop), (finishing, finished)) = (mpsc::channel(), mpsc::channel());
        let holder = serde_json::to_string(holder)?;
        let candidate =
            Candidate { coordinator, holder, standing: announce, stopping, heard_at: Instant::now() };
        std::thread::Builder::new().name("lease".into()).spawn(move || {
            candidate.run(&stop);
            drop(finishing);
        })?;
        Ok(Self { standing, running, finished })
    }

    pub fn resign(self) {
        drop(self.running);
        _ = self.finished.recv_timeout(RESIGNING);
    }
}

impl Candidate {
    fn run(mut self, stop: &mpsc::Receiver<()>) {
        let (mut pause, mut is_failing) = (Duration::ZERO, false);
        while stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let step = self.step();
            match (&step, std::mem::replace(&mut is_failing, step.is_err())) {
                (Err(error), false) => tracing::warn!("cannot reach the lease in the database: {error}"),
                (Ok(_), true) => tracing::info!("the database answers again"),
                _ => {}
            }
            pause = step.unwrap_or(BETWEEN_LOOKS);
        }
        if let Some(tenure) = self.tenure() {
            _ = self.give_up(&tenure);
        }
    }

    fn tenure(&self) -> Option<Arc<Tenure>> {
        match &*self.standing.borrow() {
            Standing::Leading(tenure) => Some(tenure.clone()),
            Standing::NoLeader | Standing::Following(_) => None,
        }
    }

    /// Returns how long to wait before the next.
    fn step(&mut self) -> neap_store::Result<Duration> {
        let until = Instant::now() + LEASE - MARGIN;
        match self.tenure() {
            Some(tenure) if tenure.holds() => match self.coordinator.renew(tenure.epoch, LEASE) {
                Ok(()) => {
                    tenure.extend(until);
                    Ok(BETWEEN_RENEWALS)
                }
                Err(Error::Deposed) => self.give_up(&tenure),
                Err(error) => Err(error),
            },
            Some(tenure) => self.give_up(&tenure),
            None => self.look(until).map(|()| BETWEEN_LOOKS),
        }
    }

    fn look(&mut self, until: Instant) -> neap_store::Result<()> {
        let lease = self.coordinator.lease().inspect_err(|_| {
            if self.heard_at.elapsed() > LEASE {
                self.follow(None);
            }
        })?;
        self.heard_at = Instant::now();
        let lease = lease.filter(|lease| lease.holder != self.holder);
        let is_free = lease.is_none() && !self.stopping.is_cancelled();
        self.follow(lease);
        if is_free && let Some(epoch) = self.coordinator.take(&self.holder, LEASE)? {
            self.standing.send_replace(Standing::Leading(Tenure::new(epoch, until).into()));
        }
        Ok(())
    }

    fn follow(&self, lease: Option<Lease>) {
        let is_known = match &*self.standing.borrow() {
            Standing::NoLeader => lease.is_none(),
            Standing::Following(known) => lease.as_ref() == Some(known),
            Standing::Leading(_) => false,
        };
        if !is_known {
            self.standing.send_replace(lease.map_or(Standing::NoLeader, Standing::Following));
        }
    }

    fn give_up(&mut self, tenure: &Tenure) -> neap_store::Result<Duration> {
        tenure.end();
        self.follow(None);
        self.coordinator.release(tenure.epoch).map(|()| AFTER_LOSING)
    }
}
