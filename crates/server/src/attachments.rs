//! Ends a run with its client, even one that was killed: such a client keeps a watch open for as long as it lives.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use neap_spec::{RunId, Time};

use crate::App;
use crate::engine::Turn;
use crate::hub::lock;

/// For a client to come back after its connection has broken, and to find a server that has only just started.
const AFTER_A_WATCH: Duration = Duration::from_secs(3);
const BEFORE_A_WATCH: Duration = Duration::from_secs(20);

/// How many watches each run has, and how many it has had.
#[derive(Default)]
pub(crate) struct Attachments(Mutex<HashMap<RunId, (u32, u64)>>);

pub(crate) struct Attachment(Arc<App>, RunId);

impl App {
    pub(crate) fn attach(self: &Arc<Self>, run: RunId) -> Attachment {
        let mut all = lock(&self.attachments.0);
        let (open, ever) = all.entry(run).or_default();
        (*open, *ever) = (*open + 1, *ever + 1);
        Attachment(self.clone(), run)
    }

    pub(crate) fn expect_client(self: &Arc<Self>, run: RunId) {
        let ever = lock(&self.attachments.0).entry(run).or_default().1;
        self.cancel_if_alone(run, ever, BEFORE_A_WATCH);
    }

    fn cancel_if_alone(self: &Arc<Self>, run: RunId, ever: u64, after: Duration) {
        let app = self.clone();
        tokio::spawn(app.stopping.clone().run_until_cancelled_owned(async move {
            tokio::time::sleep(after).await;
            let is_alone =
                lock(&app.attachments.0).extract_if(|id, counts| *id == run && *counts == (0, ever)).count()
                    > 0;
            // While nothing can be committed, it goes on trying.
            let cancel = move |turn: &mut Turn| {
                turn.core.cancel_attached(run, Time::now());
                Ok(())
            };
            while is_alone && app.engine.call(cancel).await.is_err() {}
        }));
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Self(app, run) = self;
        let ever = lock(&app.attachments.0).get_mut(run).map(|(open, ever)| {
            *open -= 1;
            *ever
        });
        app.cancel_if_alone(*run, ever.unwrap_or_default(), AFTER_A_WATCH);
    }
}

pub(crate) async fn expect_clients(app: Arc<App>) {
    let runs = app.engine.call(|turn| Ok(turn.core.attached_runs())).await;
    runs.into_iter().flatten().for_each(|run| app.expect_client(run));
}
