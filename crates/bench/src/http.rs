//! Just enough HTTP/1.1 for JSON over one kept-alive connection. A client shares the cores with the
//! server that it measures, so it must cost next to nothing.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use neap_tls::Trust;
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(120);

trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

pub struct Connection {
    stream: BufReader<Box<dyn Stream>>,
    common_headers: String,
}

pub struct Response {
    body: Vec<u8>,
    /// The path in the `Link` header.
    pub next_page: Option<String>,
}

impl Response {
    pub fn has(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.body).contains(text)
    }

    pub fn json(&self) -> Result<Value> {
        serde_json::from_slice(&self.body).context("the answer is not JSON")
    }
}

impl Connection {
    pub fn open(address: SocketAddr, token: Option<&str>) -> Result<Self> {
        let stream = TcpStream::connect(address).with_context(|| format!("cannot connect to {address}"))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let authorization =
            token.map(|token| format!("Authorization: Bearer {token}\r\n")).unwrap_or_default();
        let common_headers = format!("Host: {address}\r\n{authorization}Content-Type: application/json\r\n");
        Ok(Self { stream: BufReader::new(Box::new(stream)), common_headers })
    }

    /// Over TLS, to a server that `authority` has signed for.
    pub fn open_securely(address: SocketAddr, token: Option<&str>, authority: &Path) -> Result<Self> {
        let Self { stream, common_headers } = Self::open(address, token)?;
        let trust =
            Trust::SignedBy { authorities: neap_tls::authorities(Some(authority))?, checks_name: true };
        let client = rustls::ClientConnection::new(trust.client().into(), address.ip().into())?;
        Ok(Self {
            stream: BufReader::new(Box::new(rustls::StreamOwned::new(client, stream.into_inner()))),
            common_headers,
        })
    }

    /// Gives each line of a stream to `goes_on`, until that says no or the stream ends.
    pub fn follow(&mut self, path: &str, mut goes_on: impl FnMut(&str) -> bool) -> Result<()> {
        self.send("GET", path, "")?;
        let (status, mut open) = (self.read_line()?, Vec::new());
        ensure!(status.starts_with("HTTP/1.1 200"), "GET {path}: {status}");
        while !self.read_line()?.is_empty() {}
        while self.read_chunk(&mut open)? {
            let whole = open.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            if !str::from_utf8(open.drain(..whole).as_slice())?.lines().all(&mut goes_on) {
                break;
            }
        }
        Ok(())
    }

    pub fn get(&mut self, path: &str) -> Result<Response> {
        self.exchange("GET", path, "").with_context(|| format!("GET {path}"))
    }

    pub fn post(&mut self, path: &str, body: &str) -> Result<Response> {
        self.exchange("POST", path, body).with_context(|| format!("POST {path}"))
    }

    fn send(&mut self, method: &str, path: &str, body: &str) -> Result<()> {
        let headers = &self.common_headers;
        let request =
            format!("{method} {path} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        Ok(self.stream.get_mut().write_all(request.as_bytes())?)
    }

    fn exchange(&mut self, method: &str, path: &str, body: &str) -> Result<Response> {
        self.send(method, path, body)?;
        let status = self.read_line()?;
        let mut response = Response { body: Vec::new(), next_page: None };
        let (mut length, mut is_chunked) = (0, false);
        while let Some((name, value)) = self.read_line()?.split_once(':') {
            match name.to_ascii_lowercase().as_str() {
                "content-length" => length = value.trim().parse()?,
                "transfer-encoding" => is_chunked = true,
                "link" => response.next_page = value.split(['<', '>']).nth(1).map(String::from),
                _ => {}
            }
        }
        if is_chunked {
            while self.read_chunk(&mut response.body)? {}
        } else {
            self.read_more(&mut response.body, length)?;
        }
        ensure!(status.starts_with("HTTP/1.1 2"), "{status}: {}", String::from_utf8_lossy(&response.body));
        Ok(response)
    }

    /// Returns whether there is another.
    fn read_chunk(&mut self, body: &mut Vec<u8>) -> Result<bool> {
        let length = usize::from_str_radix(&self.read_line()?, 16)?;
        self.read_more(body, length)?;
        self.read_line().map(|_| length > 0)
    }

    fn read_more(&mut self, body: &mut Vec<u8>, length: usize) -> Result<()> {
        let start = body.len();
        body.resize(start + length, 0);
        Ok(self.stream.read_exact(&mut body[start..])?)
    }

    fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.stream.read_line(&mut line)? > 0, "the server closed the connection");
        line.truncate(line.trim_end().len());
        Ok(line)
    }
}

/// Sends `count` requests from a thread for each connection, which waits for each answer in turn.
pub fn post_all(
    connections: &mut [Connection],
    path: &str,
    count: usize,
    body: impl Fn(usize) -> String + Sync,
) -> Result<()> {
    share_out(connections, count, |connection, index| connection.post(path, &body(index)).map(drop))
}

/// Does `count` pieces of work, on a thread for each client.
pub fn share_out<C: Send>(
    clients: &mut [C],
    count: usize,
    work: impl Fn(&mut C, usize) -> Result<()> + Sync,
) -> Result<()> {
    let (stride, work) = (clients.len(), &work);
    std::thread::scope(|scope| {
        let shares = clients.iter_mut().enumerate().map(|(first, client)| {
            scope.spawn(move || (first..count).step_by(stride).try_for_each(|index| work(client, index)))
        });
        shares
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|share| share.join().ok().context("a client thread panicked")?)
    })
}
