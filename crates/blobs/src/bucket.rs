//! Files in S3.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use neap_spec::S3;
use object_store::aws::AmazonS3Builder;
use object_store::buffered::BufWriter;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;

#[derive(Clone, Debug)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: String,
}

impl Bucket {
    /// Its keys are the setting's: it never asks the machine for a role.
    pub fn new(s3: &S3) -> io::Result<Self> {
        let mut builder = AmazonS3Builder::new().with_bucket_name(&s3.bucket).with_region(&s3.region);
        builder = builder.with_access_key_id(&s3.access_key).with_secret_access_key(&s3.secret_key);
        builder = builder.with_retry(RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(20),
            ..RetryConfig::default()
        });
        if let Some(endpoint) = &s3.endpoint {
            builder = builder.with_endpoint(endpoint).with_allow_http(endpoint.starts_with("http:"));
        }
        Ok(Self { store: Arc::new(builder.build()?), prefix: s3.prefix.clone() })
    }

    fn key(&self, name: &str) -> io::Result<Key> {
        Key::parse(format!("{}{name}", self.prefix)).map_err(io::Error::other)
    }

    pub async fn put(&self, name: &str, file: &Path) -> io::Result<()> {
        let mut object = BufWriter::new(self.store.clone(), self.key(name)?);
        tokio::io::copy(&mut tokio::fs::File::open(file).await?, &mut object).await?;
        object.shutdown().await
    }

    /// Every file beneath `directory`, under its path from there.
    pub async fn put_all(&self, folder: &str, directory: &Path) -> io::Result<()> {
        for file in walkdir::WalkDir::new(directory) {
            let file = file?;
            if let Some(name) =
                file.path().strip_prefix(directory).ok().filter(|_| file.file_type().is_file())
            {
                self.put(&format!("{folder}/{}", name.display()), file.path()).await?;
            }
        }
        Ok(())
    }

    pub async fn get(&self, name: &str, file: &Path) -> io::Result<()> {
        let mut parts = self.store.get(&self.key(name)?).await?.into_stream();
        let mut file = tokio::fs::File::create(file).await?;
        while let Some(part) = parts.try_next().await? {
            file.write_all(&part).await?;
        }
        file.sync_all().await
    }

    /// What is beneath a folder: each name from there on, with its length.
    pub async fn list(&self, folder: &str) -> io::Result<Vec<(String, u64)>> {
        let folder = self.key(folder)?;
        let inside = |key: Key| key.as_ref()[folder.as_ref().len() + 1..].to_string();
        Ok(self
            .store
            .list(Some(&folder))
            .map_ok(|object| (inside(object.location), object.size))
            .try_collect()
            .await?)
    }

    pub async fn delete(&self, name: &str) -> io::Result<()> {
        Ok(self.store.delete(&self.key(name)?).await?)
    }
}
