//! A server for webhooks, and a real one for mail.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::harness::until;
use crate::spark::python_package;
use crate::spark::servers::free_ports;

#[derive(Clone, Debug)]
pub struct Request {
    /// Its first line and its headers.
    pub head: String,
    pub body: String,
    pub status: u16,
}

/// It answers everything with `status`.
pub struct Web {
    pub url: String,
    pub status: Arc<AtomicU16>,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Request {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

impl Web {
    pub fn start(status: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, requests) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<_>>>::default());
        let web = Self { url, status: Arc::new(status.into()), requests: requests.clone() };
        let status = web.status.clone();
        let answer = move |stream: std::net::TcpStream| -> std::io::Result<()> {
            let (mut reader, mut head) = (BufReader::new(&stream), String::new());
            while reader.read_line(&mut head)? > 2 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let (mut body, status) = (String::new(), status.load(Ordering::SeqCst));
            reader.take(length.unwrap_or(0)).read_to_string(&mut body)?;
            requests.lock().unwrap().push(Request { head, body, status });
            write!(&stream, "HTTP/1.1 {status} Any\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{{}}")
        };
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = answer(stream)));
        web
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// The first that holds this text and was answered with `status`.
    #[track_caller]
    pub fn wait_for(&self, text: &str, status: u16) -> Request {
        let find = || {
            self.requests()
                .into_iter()
                .find(|one| one.status == status && (one.head.contains(text) || one.body.contains(text)))
        };
        until(|| find().is_some());
        find().unwrap()
    }
}

/// aiosmtpd, which keeps what it gets in a maildir.
pub struct Mail {
    process: Child,
    folder: PathBuf,
    pub port: u16,
}

impl Mail {
    pub fn start(folder: &Path) -> Self {
        let ([port], mut python) = (free_ports(), Command::new("python3"));
        python.env("PYTHONPATH", python_package("aiosmtpd", &["aiosmtpd==1.4.*"]));
        python.args([
            "-m",
            "aiosmtpd",
            "-n",
            "-l",
            &format!("127.0.0.1:{port}"),
            "-c",
            "aiosmtpd.handlers.Mailbox",
        ]);
        Self { process: python.arg(folder).spawn().unwrap(), folder: folder.join("new"), port }
    }

    /// The recipients, the subject and the text of the first, as a mail program reads them.
    pub fn first(&self) -> String {
        let first = || Some(self.folder.read_dir().ok()?.next()?.ok()?.path());
        until(|| first().is_some());
        let read = "import email, email.policy, sys
mail = email.message_from_binary_file(open(sys.argv[1], 'rb'), policy=email.policy.default)
print(mail['X-RcptTo'], mail['Subject'], mail.get_content(), sep='\\n')";
        crate::harness::Outcome::of(Command::new("python3").args(["-c", read]).arg(first().unwrap()))
            .expect(0)
            .stdout
    }
}

impl Drop for Mail {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
