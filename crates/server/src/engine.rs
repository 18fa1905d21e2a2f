//! The one loop. It drains its inbox, lets the core decide, and commits the whole batch in one
//! transaction; only then does it reply and tell the runner. The next batch gathers meanwhile.
//!
//! It never undoes in memory: after a failed commit it loads the store again.

use std::sync::Arc;
use std::time::Duration;

use neap_core::{Core, Effects, Question};
use neap_model::{Changes, Order, Report, Snapshot};
use neap_spec::Time;
use neap_store::{Error, Store};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::failure::{Failure, Result};
use crate::hub::Hub;
use crate::machine::Machine;
use crate::tenure::Tenure;
use crate::workplace::Runner;

/// Requests in one commit, and in the inbox.
const BATCH: usize = 512;
const AFTER_A_FAILURE: Duration = Duration::from_millis(250);
/// Timers are dates, and sleeping stops while a laptop does, so a long sleep is taken in parts.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const DEADLINE: Duration = Duration::from_secs(60);
/// For a commit under way. One that is left unfinished was acknowledged to nobody.
const STOPPING: Duration = Duration::from_secs(5);

/// What a request works with during its turn in the loop.
pub(crate) struct Turn<'a> {
    pub core: &'a mut Core,
    /// For reading. It lacks what `core.uncommitted()` holds.
    pub store: &'a mut Store,
    pub now: Time,
}

type Request = Box<dyn FnOnce(&mut Turn) -> Reply + Send>;
type Reply = Box<dyn FnOnce(std::result::Result<(&Core, &Changes), &Failure>) + Send>;

pub(crate) struct Engine {
    inbox: mpsc::Sender<Request>,
    stop: CancellationToken,
    stopped: CancellationToken,
}

impl Engine {
    /// The loop and the runner share a thread, so that nothing is handed between threads from an exit to the next start.
    /// Both stop dead when the tenure ends.
    pub fn start(
        mut store: Store,
        runner: Runner,
        hub: Arc<Hub>,
        tenure: Arc<Tenure>,
        machine: Machine,
    ) -> anyhow::Result<Self> {
        let (Runner { orders, reports, work }, (inbox, requests)) = (runner, mpsc::channel(BATCH));
        let mut core = Core::restore(Snapshot::default());
        machine.restore(&mut core, store.load()?);
        let engine = Loop {
            core,
            store,
            hub,
            requests,
            reports,
            orders,
            tenure: tenure.clone(),
            machine,
            is_failing: false,
        };
        engine.publish_all();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (stop, stopped) = (CancellationToken::new(), CancellationToken::new());
        let (deciding, on_exit) =
            (stop.clone().run_until_cancelled_owned(engine.run()), stopped.clone().drop_guard());
        std::thread::Builder::new().name("loop".into()).spawn(move || {
            let runners_tenure = tenure.clone();
            let runner = runtime.spawn(async move { runners_tenure.while_held(work).await });
            runtime.block_on(async {
                _ = tokio::spawn(async move { tenure.while_held(deciding).await }).await;
                _ = tokio::time::timeout(Duration::from_secs(1), runner).await;
            });
            runtime.shutdown_background();
            drop(on_exit);
        })?;
        Ok(Self { inbox, stop, stopped })
    }

    pub async fn stop(&self) {
        self.stop.cancel();
        _ = tokio::time::timeout(STOPPING, self.stopped.cancelled()).await;
    }

    /// Gives `decide` a turn in the loop, and its result once everything that it may have seen is on disk.
    pub async fn call<T: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut Turn) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call_then(decide, |value, _, _| value).await
    }

    /// As `call`, and `describe` then sees what came of the whole batch.
    pub async fn call_then<T: Send + 'static, U: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut Turn) -> Result<T> + Send + 'static,
        describe: impl FnOnce(T, &Core, &Changes) -> U + Send + 'static,
    ) -> Result<U> {
        let (answer, answered) = oneshot::channel();
        let request: Request = Box::new(move |turn| {
            // Whoever has given up must not find it done later.
            let decided = if answer.is_closed() { Err(Failure::unavailable("")) } else { decide(turn) };
            Box::new(move |committed| {
                let committed = committed.map_err(Failure::clone);
                _ = answer.send(committed.and_then(|(core, changes)| Ok(describe(decided?, core, changes))));
            })
        });
        let exchange = async {
            self.inbox.send(request).await.ok()?;
            answered.await.ok()
        };
        match tokio::time::timeout(DEADLINE, exchange).await {
            Ok(answer) => answer.unwrap_or_else(|| Err(Failure::interrupted("the server is stopping"))),
            Err(_) => Err(Failure::unavailable("the server is not ready; its log says why")),
        }
    }
}

struct Loop {
    core: Core,
    store: Store,
    hub: Arc<Hub>,
    requests: mpsc::Receiver<Request>,
    reports: mpsc::UnboundedReceiver<Report>,
    orders: mpsc::UnboundedSender<Order>,
    tenure: Arc<Tenure>,
    machine: Machine,
    is_failing: bool,
}

impl Loop {
    async fn run(mut self) {
        let mut batch = Vec::new();
        loop {
            let has_more = match self.turn(std::mem::take(&mut batch)) {
                Ok(has_more) => has_more,
                Err(failure) => {
                    self.reload().await;
                    if failure.is_passing {
                        // It may have been stored though its answer was lost, and be the last that a watcher waits for.
                        self.hub.reset();
                    }
                    continue;
                }
            };
            let is_ready = self.core.knows_nodes();
            let timer = self
                .core
                .next_timer()
                .filter(|_| is_ready)
                .map(|at| at.since(Time::now()).min(LONGEST_SLEEP));
            tokio::select! {
                biased;
                Some(report) = self.reports.recv() => self.take(report),
                _ = self.requests.recv_many(&mut batch, BATCH), if is_ready => {}
                () = tokio::task::yield_now(), if has_more => {}
                () = async { tokio::time::sleep(timer.unwrap_or_default()).await }, if timer.is_some() => {}
            }
            if !batch.is_empty() {
                // However busy the clients are, the runner gets to pass on orders and to hear of exits.
                tokio::task::yield_now().await;
            }
            while let Ok(report) = self.reports.try_recv() {
                self.take(report);
            }
            while self.core.knows_nodes()
                && batch.len() < BATCH
                && let Ok(request) = self.requests.try_recv()
            {
                batch.push(request);
            }
        }
    }

    fn take(&mut self, report: Report) {
        match report {
            Report::Wrote(attempt) => self.hub.wrote(attempt),
            Report::Preparing(attempt, progress) => self.hub.preparing(attempt, progress),
            _ => self.core.report(report, Time::now()),
        }
    }

    /// Returns whether another turn must follow at once.
    fn turn(&mut self, batch: Vec<Request>) -> Result<bool> {
        let mut turn = Turn { core: &mut self.core, store: &mut self.store, now: Time::now() };
        let are_more_due =
            turn.core.knows_nodes() && turn.core.start_due_runs(&*self.machine.accounts, turn.now);
        let replies: Vec<_> = batch.into_iter().map(|request| request(&mut turn)).collect();
        let has_more = self.core.knows_nodes() && self.core.settle(Time::now()) || are_more_due;
        let booked = if replies.is_empty() { self.core.take_booked_starts() } else { Vec::new() };
        if !booked.is_empty() {
            booked.into_iter().for_each(|order| _ = self.orders.send(order));
            return Ok(has_more || !self.core.can_defer_effects());
        }
        let Effects { changes, orders, questions, services } = self.core.take_effects();
        if let Err(failure) = self.commit(&changes) {
            replies.into_iter().for_each(|reply| reply(Err(&failure)));
            return Err(failure);
        }
        orders.into_iter().for_each(|order| _ = self.orders.send(order));
        self.hub.publish(&changes, &services, &self.core);
        replies.into_iter().for_each(|reply| reply(Ok((&self.core, &changes))));
        let has_answers = !questions.is_empty();
        questions.into_iter().try_for_each(|question| self.answer(question))?;
        Ok(has_more || has_answers)
    }

    fn answer(&mut self, Question { path, first, last }: Question) -> Result<()> {
        let runs = self.store.runs_due(&path, first, last)?;
        self.core.found(&path, runs, Time::now());
        Ok(())
    }

    fn commit(&mut self, changes: &Changes) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let committed = self.store.commit(changes).inspect_err(|error| self.heed(error));
        match (&committed, std::mem::replace(&mut self.is_failing, committed.is_err())) {
            (Err(error), false) => {
                tracing::error!("cannot commit, so nothing new starts until that is mended: {error}")
            }
            (Ok(()), true) => {
                tracing::info!("commits work again");
                // A commit that reported an error may have been stored, and was announced to nobody.
                self.hub.reset();
            }
            _ => {}
        }
        Ok(committed?)
    }

    async fn reload(&mut self) {
        loop {
            tokio::time::sleep(AFTER_A_FAILURE).await;
            match self.store.load() {
                Ok(snapshot) => {
                    self.machine.restore(&mut self.core, snapshot);
                    return self.publish_all();
                }
                Err(error) => {
                    self.heed(&error);
                    tracing::error!("cannot load the database: {error}");
                }
            }
        }
    }

    fn publish_all(&self) {
        self.hub.publish(&Changes::default(), &self.hub.discovery.all_paths(&self.core), &self.core);
    }

    fn heed(&self, error: &Error) {
        if matches!(error, Error::Deposed) {
            self.tenure.end();
        }
    }
}
