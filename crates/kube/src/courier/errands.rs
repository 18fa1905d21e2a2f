//! The courier's work inside a pod.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::TryStreamExt;
use reqwest::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;

use super::{Cargo, HAS_REMAINS, LOG_BYTES, OUTPUTS, REMAINS, URL, VALUE_NAMES, VALUES};
use crate::objects::ROOT;

/// For a server that is restarting, or replicas that are choosing a leader.
const PATIENCE: Duration = Duration::from_secs(600);
/// The kubelet puts this into the pod's status.
const LAST_WORDS: &str = "/dev/termination-log";
/// A replica that has frozen says nothing, and the next try may reach another. It doubles, for a slow one's sake.
const FIRST_SILENCE: Duration = Duration::from_secs(5);
/// In bytes a second: an upload is answered only when all of it is stored.
const USUAL_RATE: u64 = 10 << 20;

struct Server {
    url: String,
}

impl Server {
    fn new() -> Result<Self> {
        Ok(Self { url: std::env::var(URL).context("this command is for Neap's own pods")? })
    }

    /// `errand` gives the server's refusal, if there is one, and fails where it may be tried again.
    async fn persist(
        &self,
        sent_bytes: u64,
        errand: impl AsyncFn(Client) -> Result<Option<String>>,
    ) -> Result<()> {
        let mut silence = FIRST_SILENCE + Duration::from_secs(sent_bytes / USUAL_RATE);
        let deadline = Instant::now() + PATIENCE + silence;
        loop {
            let (http, began) =
                (neap_api::http_for(&self.url, None)?.no_proxy().read_timeout(silence), Instant::now());
            match errand(http.build()?).await {
                Ok(refusal) => return refusal.map_or(Ok(()), |refusal| Err(anyhow!(refusal))),
                // The error's own text has the URL, and so the pass.
                Err(error) if Instant::now() > deadline => {
                    bail!("cannot reach the server: {}", error.root_cause())
                }
                Err(_) if began.elapsed() >= silence => silence *= 2,
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    async fn download(&self, path: &str, to: &Path) -> Result<()> {
        self.persist(0, async |http| {
            let response = http.get(format!("{}/{path}", self.url)).send().await?;
            if response.status().is_client_error() {
                return Ok(Some(response.text().await?));
            }
            let mut body = tokio_util::io::StreamReader::new(
                response.error_for_status()?.bytes_stream().map_err(std::io::Error::other),
            );
            tokio::io::copy(&mut body, &mut tokio::fs::File::create(to).await?).await?;
            Ok(None)
        })
        .await
    }

    /// Each of `paths` beneath `top`, with links as links.
    async fn send(&self, parcel: &str, top: &Path, paths: &[String]) -> Result<()> {
        let mut archive = tar::Builder::new(tempfile::tempfile()?);
        archive.follow_symlinks(false);
        archive.sparse(false);
        for entry in paths.iter().flat_map(|path| {
            walkdir::WalkDir::new(top.join(path)).follow_root_links(false).sort_by_file_name()
        }) {
            let entry = entry?;
            if entry.file_type().is_file() || entry.file_type().is_dir() || entry.path_is_symlink() {
                archive.append_path_with_name(entry.path(), entry.path().strip_prefix(top)?)?;
            }
        }
        self.upload(parcel, archive.into_inner()?).await
    }

    async fn upload(&self, parcel: &str, file: File) -> Result<()> {
        self.persist(file.metadata()?.len(), async |http| {
            (&file).rewind()?;
            let request =
                http.put(format!("{}/{parcel}", self.url)).body(tokio::fs::File::from_std(file.try_clone()?));
            let response = request.send().await?;
            if response.status().is_client_error() {
                return Ok(Some(response.text().await?));
            }
            response.error_for_status().map(|_| None).map_err(Into::into)
        })
        .await
    }
}

pub async fn fetch() -> Result<()> {
    let (server, work) = (Server::new()?, Path::new(ROOT).join("work"));
    let staging = tempfile::tempdir_in(&work)?;
    let staged = |name: &dyn std::fmt::Display| -> PathBuf { staging.path().join(name.to_string()) };
    server.download("cargo", &staged(&"cargo")).await?;
    let cargo: Cargo = serde_json::from_slice(&fs::read(staged(&"cargo"))?)?;
    for digest in cargo.files.iter().map(|file| file.digest.as_str()).collect::<BTreeSet<_>>() {
        server.download(&format!("files/{digest}"), &staged(&digest)).await?;
    }
    let unpack = async |path: &str, to: &Path| {
        server.download(path, &staged(&"tar")).await?;
        anyhow::Ok(tar::Archive::new(File::open(staged(&"tar"))?).unpack(to)?)
    };
    for from in cargo.inputs.iter().map(|input| input.from).collect::<BTreeSet<_>>() {
        unpack(&format!("{OUTPUTS}/{}", from.serial), &staged(&from)).await?;
    }
    if cargo.replays.is_some() {
        unpack("events", &work).await?;
    }
    neap_local::lay_into(
        &work,
        None,
        (&cargo.inputs, |from| staged(&from)),
        (&cargo.files, |digest| staged(digest)),
        &neap_packages::Cache::new(staged(&"unpacked")),
    )?;
    neap_local::write_config(&work, &cargo.config)?;
    staging.close()?;
    // Only its image knows who the task runs as, and nobody else has this volume.
    Ok(neap_container::open_to_all(&work)?)
}

/// For `neap doctor`: its last words are a line for each address, with what came of connecting to it.
pub async fn probe(addresses: &[String]) -> Result<()> {
    let mut words = String::new();
    for address in addresses {
        let connect = async {
            let found: Vec<_> = tokio::net::lookup_host(address).await.map_err(|_| "unknown")?.collect();
            match tokio::net::TcpStream::connect(&found[..]).await {
                Ok(_) => Ok("open"),
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => Ok("refused"),
                Err(_) => Err("blocked"),
            }
        };
        let (Ok(outcome) | Err(outcome)) =
            tokio::time::timeout(Duration::from_secs(5), connect).await.unwrap_or(Err("blocked"));
        words += &format!("{outcome}\n");
    }
    Ok(fs::write(LAST_WORDS, words)?)
}

async fn send_values(work: &Path) -> Result<()> {
    let Ok(names) = std::env::var(VALUE_NAMES) else { return Ok(()) };
    let names: Vec<_> = names.split_terminator('/').map(str::parse).collect::<Result<_, _>>()?;
    let mut file = tempfile::tempfile()?;
    file.write_all(&serde_json::to_vec(&neap_local::read_values(work, &names)?)?)?;
    Server::new()?.upload(VALUES, file).await
}

/// The kubelet stops a sidecar once the task has ended, and that is this one's signal to begin.
pub async fn keep(outputs: &[String]) -> Result<()> {
    let (root, work, mut terminate) =
        (Path::new(ROOT), Path::new(ROOT).join("work"), signal(SignalKind::terminate())?);
    let (logs, most) =
        (root.join("logs"), std::env::var(LOG_BYTES).ok().and_then(|bytes| bytes.parse().ok()));
    tokio::select! {
        _ = terminate.recv() => {}
        () = neap_local::log_files::keep_trimming(&logs, None, most.unwrap_or(0)), if most.is_some() => {}
    }
    most.inspect(|most| neap_local::log_files::close_holes(&logs, *most));
    let has_files =
        |folder: &String| fs::read_dir(root.join(folder)).is_ok_and(|mut entries| entries.next().is_some());
    let remains: Vec<_> = ["logs".into(), "events".into()].into_iter().filter(has_files).collect();
    let mut words = String::new();
    if !remains.is_empty() && Server::new()?.send(REMAINS, root, &remains).await.is_ok() {
        words += HAS_REMAINS;
    }
    let sent = async {
        for output in outputs {
            neap_local::check_output(&work, output.as_ref())?;
        }
        send_values(&work).await?;
        match outputs {
            [] => Ok(()),
            _ => Server::new()?.send(OUTPUTS, &work, outputs).await.context("cannot keep its outputs"),
        }
    };
    let sent = sent.await.inspect_err(|error| words += &format!("{error:#}"));
    fs::write(LAST_WORDS, words)?;
    sent
}
