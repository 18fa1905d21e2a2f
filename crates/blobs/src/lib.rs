//! Uploaded files, kept by their SHA-256. A file that has its name is whole, correct and on disk.
//!
//! With a bucket, each is there too, and the directory is only a cache.

mod bucket;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use neap_spec::{Digest, Name};
use sha2::{Digest as _, Sha256};

pub use crate::bucket::Bucket;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the upload's SHA-256 is {0}, not the one named; did the file change while it was sent?")]
    WrongDigest(Digest),
    #[error("cannot store the upload: {0}")]
    Io(#[from] io::Error),
}

#[derive(Clone, Debug)]
pub struct Blobs {
    directory: PathBuf,
    bucket: Option<Bucket>,
}

impl Blobs {
    /// Throws away the uploads that an earlier server left unfinished.
    pub fn open(directory: &Path, bucket: Option<Bucket>) -> io::Result<Self> {
        let blobs = Self { directory: directory.into(), bucket };
        fs::create_dir_all(blobs.incoming())?;
        fs::read_dir(blobs.incoming())?.try_for_each(|entry| fs::remove_file(entry?.path()))?;
        Ok(blobs)
    }

    pub fn bucket(&self) -> Option<&Bucket> {
        self.bucket.as_ref()
    }

    /// Must follow `put` before the upload is acknowledged. If it fails, the upload is not kept.
    pub async fn back_up(&self, digest: &Digest, was_here: bool) -> io::Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let sent = bucket.put(&format!("uploads/{digest}"), &self.path(digest)).await;
        if sent.is_err() && !was_here {
            _ = fs::remove_file(self.path(digest));
        }
        sent
    }

    /// For a home that has had no bucket until now. Returns how many there are.
    pub async fn back_up_all(&self) -> io::Result<usize> {
        let mut count = 0;
        for entry in fs::read_dir(&self.directory)? {
            if let Some(digest) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) {
                self.back_up(&digest, true).await?;
                count += 1;
            }
        }
        Ok(count)
    }

    /// Its path, once it is here.
    pub async fn fetch(&self, digest: &Digest) -> Result<PathBuf, Error> {
        if let Some(bucket) = self.bucket.as_ref().filter(|_| !self.has(digest)) {
            fs::create_dir_all(self.incoming())?;
            let (copy, blobs, digest) =
                (tempfile::NamedTempFile::new_in(self.incoming())?, self.clone(), digest.clone());
            bucket.get(&format!("uploads/{digest}"), copy.path()).await?;
            tokio::task::spawn_blocking(move || blobs.put(&digest, copy))
                .await
                .map_err(io::Error::from)??;
        }
        Ok(self.path(digest))
    }

    fn incoming(&self) -> PathBuf {
        self.directory.join("incoming")
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.directory.join(digest.as_str())
    }

    pub fn has(&self, digest: &Digest) -> bool {
        self.path(digest).exists()
    }

    /// Whether this user has uploaded it, and so knows more than its digest.
    pub fn is_from(&self, digest: &Digest, user: &Name) -> bool {
        self.receipts(user).join(digest.as_str()).exists() && self.has(digest)
    }

    /// Not synced: if the receipt is lost, the user is asked for the file again.
    pub fn note_upload(&self, digest: &Digest, user: &Name) -> io::Result<()> {
        fs::create_dir_all(self.receipts(user))?;
        File::create(self.receipts(user).join(digest.as_str())).map(drop)
    }

    fn receipts(&self, user: &Name) -> PathBuf {
        self.directory.join("receipts").join(digest_of(user.as_str()).as_str())
    }

    pub fn put(&self, digest: &Digest, content: impl Read) -> Result<(), Error> {
        let mut file = tempfile::NamedTempFile::new_in(self.incoming())?;
        let found = copy_and_digest(content, &mut file)?;
        if found != *digest {
            return Err(Error::WrongDigest(found));
        }
        file.as_file().sync_all()?;
        file.persist(self.path(digest)).map_err(io::Error::from)?;
        Ok(File::open(&self.directory)?.sync_all()?)
    }
}

pub fn digest_of(bytes: impl AsRef<[u8]>) -> Digest {
    <[u8; 32]>::from(Sha256::digest(bytes)).into()
}

pub fn digest(content: impl Read) -> io::Result<Digest> {
    copy_and_digest(content, io::sink())
}

fn copy_and_digest(mut from: impl Read, mut to: impl Write) -> io::Result<Digest> {
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 128 << 10]);
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            return Ok(<[u8; 32]>::from(hash.finalize()).into());
        }
        hash.update(&buffer[..length]);
        to.write_all(&buffer[..length])?;
    }
}
