//! Just enough HTTP/1.1 for JSON over one kept-alive connection. A client shares the cores with the
//! server that it measures, so it must cost next to nothing.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(120);

pub struct Connection {
    stream: BufReader<TcpStream>,
    common_headers: String,
}

pub struct Response {
    body: Vec<u8>,
    /// The path in the `Link` header.
    pub next_page: Option<String>,
}

impl Response {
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
        Ok(Self { stream: BufReader::new(stream), common_headers })
    }

    pub fn get(&mut self, path: &str) -> Result<Response> {
        self.exchange("GET", path, "").with_context(|| format!("GET {path}"))
    }

    pub fn post(&mut self, path: &str, body: &str) -> Result<Response> {
        self.exchange("POST", path, body).with_context(|| format!("POST {path}"))
    }

    fn exchange(&mut self, method: &str, path: &str, body: &str) -> Result<Response> {
        let headers = &self.common_headers;
        let request =
            format!("{method} {path} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        self.stream.get_mut().write_all(request.as_bytes())?;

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
            self.read_chunks(&mut response.body)?;
        } else {
            self.read_more(&mut response.body, length)?;
        }
        ensure!(status.starts_with("HTTP/1.1 2"), "{status}: {}", String::from_utf8_lossy(&response.body));
        Ok(response)
    }

    fn read_chunks(&mut self, body: &mut Vec<u8>) -> Result<()> {
        loop {
            let length = usize::from_str_radix(&self.read_line()?, 16)?;
            self.read_more(body, length)?;
            self.read_line()?;
            if length == 0 {
                return Ok(());
            }
        }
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
    let (stride, body) = (connections.len(), &body);
    std::thread::scope(|scope| {
        let mut clients = Vec::new();
        for (first, connection) in connections.iter_mut().enumerate() {
            let mut share = (first..count).step_by(stride);
            clients
                .push(scope.spawn(move || {
                    share.try_for_each(|index| connection.post(path, &body(index)).map(drop))
                }));
        }
        clients.into_iter().try_for_each(|client| client.join().ok().context("a client thread panicked")?)
    })
}
