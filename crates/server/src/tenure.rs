//! A replica's right to lead, as far as it can tell by itself. Once that has ended it never comes back.
//!
//! The database and the keeper refuse a deposed leader whatever it believes. This keeps it from trying.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Mutex;
use std::task::Poll;
use std::time::Instant;

use neap_store::Epoch;
use tokio_util::sync::CancellationToken;

use crate::hub::lock;

/// The default is that of a server with no replicas, and does not run out.
#[derive(Default)]
pub(crate) struct Tenure {
    pub epoch: Epoch,
    until: Mutex<Option<Instant>>,
    over: CancellationToken,
}

impl Tenure {
    pub fn new(epoch: Epoch, until: Instant) -> Self {
        Self { epoch, until: Some(until).into(), over: CancellationToken::new() }
    }

    pub fn holds(&self) -> bool {
        if lock(&self.until).is_some_and(|until| Instant::now() >= until) {
            self.end();
        }
        !self.over.is_cancelled()
    }

    pub fn extend(&self, until: Instant) {
        if self.holds() {
            *lock(&self.until) = Some(until);
        }
    }

    pub fn end(&self) {
        self.over.cancel();
    }

    pub async fn ended(&self) {
        while self.holds() {
            let until = *lock(&self.until);
            match until {
                Some(until) => _ = tokio::time::timeout_at(until.into(), self.over.cancelled()).await,
                None => self.over.cancelled().await,
            }
        }
    }

    /// It looks at the clock before each step of `work`, since after a pause a timer may be the last to hear.
    pub async fn while_held<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut ended) = (pin!(work), pin!(self.ended()));
        let step = poll_fn(|context| match !self.holds() || ended.as_mut().poll(context).is_ready() {
            true => Poll::Ready(None),
            false => work.as_mut().poll(context).map(Some),
        });
        step.await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_that_has_run_out_does_no_work_and_is_not_revived_by_a_late_renewal() {
        let tenure = Tenure::new(Epoch(1), Instant::now());
        tenure.extend(Instant::now() + Duration::from_secs(3600));
        assert_eq!(tenure.while_held(async { "done" }).now_or_never(), Some(None));
        assert_eq!(Tenure::default().while_held(async { "done" }).now_or_never(), Some(Some("done")));
    }
}
