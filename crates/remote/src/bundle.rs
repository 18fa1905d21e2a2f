//! Hands a Standalone worker the application and its files, as one jar, and takes its event log back.
//!
//! The worker fetches it from a URL that only the cluster is told, once.

use std::fs::{self, File};
use std::net::{IpAddr, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Path as Part, State};
use axum::http::StatusCode;
use axum::routing::get;
use futures_util::TryStreamExt;
use tokio_util::io::{ReaderStream, StreamReader};
use zip::write::SimpleFileOptions;

const BUNDLE: &str = "neap-bundle.jar";

fn pack(to: &Path, contents: &[(String, PathBuf)]) -> Result<()> {
    let mut jar = zip::ZipWriter::new(File::create(to)?);
    for (name, top) in contents {
        for entry in walkdir::WalkDir::new(top) {
            let entry = entry?;
            if entry.file_type().is_file() {
                let inside =
                    Path::new(name).iter().chain(entry.path().strip_prefix(top)?).collect::<PathBuf>();
                jar.start_file(
                    inside.display().to_string(),
                    SimpleFileOptions::default().large_file(entry.metadata()?.len() >= 1 << 32),
                )?;
                std::io::copy(&mut File::open(entry.path())?, &mut jar)?;
            }
        }
    }
    Ok(jar.finish().map(drop)?)
}

/// The one by which this machine reaches the master. Nothing is sent to find it.
fn own_address(master: &str) -> Result<IpAddr> {
    if let Some(address) = std::env::var("SPARK_LOCAL_IP").ok().and_then(|address| address.parse().ok()) {
        return Ok(address);
    }
    let first = master.trim_start_matches("spark://").split(',').next().unwrap_or_default();
    let reaches = |any| {
        UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(first).and_then(|()| socket.local_addr()))
    };
    Ok(reaches("0.0.0.0")
        .or_else(|_| reaches("::"))
        .with_context(|| format!("there is no way to {first}"))?
        .ip())
}

async fn give(State(task): State<PathBuf>) -> Result<Body, StatusCode> {
    let file = tokio::fs::File::open(task.join(BUNDLE)).await.map_err(|_| StatusCode::GONE)?;
    _ = fs::remove_file(task.join(BUNDLE));
    Ok(Body::from_stream(ReaderStream::with_capacity(file, 256 << 10)))
}

async fn take(State(task): State<PathBuf>, Part(name): Part<String>, body: Body) -> StatusCode {
    let store = async {
        let mut file =
            tokio::fs::File::create(task.join("events").join(Path::new(&name).file_name()?)).await.ok()?;
        let mut content = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
        tokio::io::copy(&mut content, &mut file).await.ok()
    };
    store.await.map_or(StatusCode::BAD_REQUEST, |_| StatusCode::NO_CONTENT)
}

/// Until this process ends. Returns the URL of the folder that it is in.
pub async fn serve(task: &Path, master: &str, contents: &[(String, PathBuf)]) -> Result<String> {
    pack(&task.join(BUNDLE), contents).context("cannot pack the application")?;
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(|error| anyhow::anyhow!(error))?;
    let (folder, listener) =
        (hex::encode(secret), tokio::net::TcpListener::bind((own_address(master)?, 0)).await?);
    let url = format!("http://{}/{folder}", listener.local_addr()?);
    let routes = axum::Router::new().route(&format!("/{folder}/{{name}}"), get(give).put(take));
    tokio::spawn(axum::serve(listener, routes.with_state(task.into())).into_future());
    Ok(url)
}
