//! Checks a running instance, and keeps its log files within bounds.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use neap_api::{ExecSession, Frame};
use neap_container::image_of;
use neap_model::{Health, Instance, Launch, Report, Start};
use neap_spec::{Check, Command, Serving, Time};
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};

use super::directories::LOG_DIRECTORY;
use super::stager::Stager;
use crate::log_files;

/// That a new instance is not ready is no news until then.
const USUAL_START: Duration = Duration::from_secs(1);
const LONGEST_TROUBLE: usize = 200;

static HTTP: LazyLock<Option<reqwest::Client>> =
    LazyLock::new(|| neap_api::http_for("http:", None).ok()?.pool_max_idle_per_host(0).build().ok());

struct Monitor<'a> {
    stager: &'a Stager,
    launch: &'a Launch,
    instance: &'a Instance,
    serving: &'a Serving,
    start: Start,
}

/// For as long as it is polled.
pub async fn monitor(stager: Arc<Stager>, launch: Arc<Launch>, start: Start) {
    let Some((instance, serving)) = launch.instance.as_deref().zip(launch.plan.serving.as_deref()) else {
        return;
    };
    let (monitor, account) = (
        Monitor { stager: &stager, launch: &launch, instance, serving, start },
        launch.plan.identity.account.as_ref(),
    );
    let (readiness, health) =
        (serving.readiness(), serving.health.as_ref().filter(|_| serving.ready.is_some()));
    let logs = stager.places(account).task(launch.attempt).join(LOG_DIRECTORY);
    tokio::join!(
        monitor.follow(readiness.as_ref(), true, serving.ready.is_none() && serving.health.is_some()),
        monitor.follow(health, false, true),
        log_files::keep_trimming(&logs, account, stager.config.rotation.of_log_directory()),
    );
}

fn cause(error: &anyhow::Error) -> String {
    match error.root_cause().downcast_ref().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::ConnectionRefused) => "nothing listens on its port".into(),
        _ => error.root_cause().to_string(),
    }
}

impl Monitor<'_> {
    async fn follow(&self, check: Option<&Check>, tells_readiness: bool, tells_health: bool) {
        let Some(check) = check else { return };
        let (mut has_passed, mut failures, mut told) = (self.instance.address.is_some(), 0, None);
        loop {
            let outcome = timeout(check.timeout().into(), Box::pin(self.ask(check)))
                .await
                .unwrap_or_else(|_| bail!("it took more than {}", check.timeout()));
            (has_passed, failures) = if outcome.is_ok() { (true, 0) } else { (has_passed, failures + 1) };
            let (age, is_down) = (Time::now().since(self.start.at), failures >= check.failures());
            let news = match outcome.map_err(|error| format!("{check} fails: {}", cause(&error))) {
                Err(trouble) if tells_health && is_down && (has_passed || age > check.start().into()) => {
                    Some(Health::Failed(trouble))
                }
                _ if !tells_readiness => None,
                Ok(()) => Some(Health::Ready(Ipv4Addr::LOCALHOST.into())),
                Err(trouble) => {
                    (if has_passed { is_down } else { age > USUAL_START }).then_some(Health::Unready(trouble))
                }
            };
            // Words that differ each time, as a command's may, would cost a commit each time.
            if let Some(news) = news.filter(|news| {
                told.replace(std::mem::discriminant(news)) != Some(std::mem::discriminant(news))
                    || failures.is_power_of_two()
            }) {
                self.stager.report(Report::Checked(self.launch.attempt, news));
            }
            if has_passed && self.serving.ready.is_none() && self.serving.health.is_none() {
                return;
            }
            // So that it is seen to be ready soon after it is.
            let eager = (age / 8).clamp(
                Duration::from_millis(if check.run.is_some() { 100 } else { 5 }),
                Duration::from_secs(1),
            );
            sleep(if has_passed { check.every().into() } else { eager.min(check.every().into()) }).await;
        }
    }

    async fn ask(&self, check: &Check) -> Result<()> {
        if let Some(command) = &check.run {
            return self.run(command).await;
        }
        let address =
            SocketAddr::from((Ipv4Addr::LOCALHOST, self.instance.ports[self.serving.port_of(check)]));
        if let Some(path) = &check.http {
            let status = HTTP
                .as_ref()
                .context("there is no HTTP client")?
                .get(format!("http://{address}{path}"))
                .send()
                .await?
                .status();
            ensure!(status.is_success() || status.is_redirection(), "it answered {status}");
            return Ok(());
        }
        let mut stream = tokio::net::TcpStream::connect(address).await?;
        if image_of(self.launch).is_some() {
            // Docker's proxy takes any connection, and drops it if the container does not.
            let first = timeout(Duration::from_millis(100), stream.read_u8()).await;
            ensure!(!matches!(first, Ok(Err(_))), "nothing listens in its container");
        }
        Ok(())
    }

    async fn run(&self, command: &Command) -> Result<()> {
        let (session, _, mut output) = ExecSession::new(command.words(), None);
        let last_words = async {
            let mut words = Vec::new();
            while let Some(Frame::Output(bytes) | Frame::Errors(bytes)) = output.recv().await {
                words.extend(bytes);
                words.drain(..words.len().saturating_sub(2 * LONGEST_TROUBLE));
            }
            String::from_utf8_lossy(&words).into_owned()
        };
        let (code, words) = tokio::join!(self.stager.exec(self.launch, self.start.pid, session), last_words);
        // Viewers are shown it, and it could hold a secret.
        let words = Some(words.trim()).filter(|words| !words.is_empty() && self.launch.secrets.is_empty());
        let words = words.map(|words| {
            format!(
                ": {}",
                words[words.ceil_char_boundary(words.len().saturating_sub(LONGEST_TROUBLE))..]
                    .replace('\n', " ")
            )
        });
        let code = code?;
        ensure!(code == 0, "exit code {code}{}", words.unwrap_or_default());
        Ok(())
    }
}
