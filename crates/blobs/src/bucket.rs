//! Files in S3.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use neap_spec::S3;
use object_store::aws::AmazonS3Builder;
use object_store::buffered::BufWriter;
use object_store::path::Path as Key;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;

#[derive(Clone, Debug)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: String,
}

impl Bucket {
    /// Its keys are the setting's: it never asks the machine for a role.
    pub fn new(s3: &S3) -> io::Result<Self> {
        let builder = AmazonS3Builder::new().with_bucket_name(&s3.bucket).with_region(&s3.region);
        let builder = builder.with_access_key_id(&s3.access_key).with_secret_access_key(&s3.secret_key);
        Self::at(s3.endpoint.as_deref(), builder, &s3.prefix)
    }

    /// By the `AWS_` variables of this process. Without keys its requests are unsigned: it never asks for a role either.
    pub fn of_user(name: &str) -> io::Result<Self> {
        let variable = |names: &[&str]| {
            names.iter().find_map(|name| std::env::var(name).ok().filter(|text| !text.is_empty()))
        };
        let region = variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]).unwrap_or("us-east-1".into());
        let builder = AmazonS3Builder::new().with_bucket_name(name).with_region(region);
        // A whole download may take any time, but no part of it.
        let patience =
            ClientOptions::new().with_timeout_disabled().with_read_timeout(Duration::from_secs(60));
        let mut builder = builder.with_client_options(patience);
        builder = match variable(&["AWS_ACCESS_KEY_ID"]).zip(variable(&["AWS_SECRET_ACCESS_KEY"])) {
            Some((id, secret)) => builder.with_access_key_id(id).with_secret_access_key(secret),
            None => builder.with_skip_signature(true).with_access_key_id("").with_secret_access_key(""),
        };
        if let Some(token) = variable(&["AWS_SESSION_TOKEN"]) {
            builder = builder.with_token(token);
        }
        Self::at(variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]).as_deref(), builder, "")
    }

    fn at(endpoint: Option<&str>, mut builder: AmazonS3Builder, prefix: &str) -> io::Result<Self> {
        _ = neap_tls::crypto().install_default();
        builder = builder.with_retry(RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(20),
            ..RetryConfig::default()
        });
        if let Some(endpoint) = endpoint {
            builder = builder.with_endpoint(endpoint).with_allow_http(endpoint.starts_with("http:"));
        }
        Ok(Self { store: Arc::new(builder.build()?), prefix: prefix.into() })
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

    /// Its length, and its content.
    pub async fn open(
        &self,
        name: &str,
    ) -> io::Result<(u64, impl Stream<Item = io::Result<impl AsRef<[u8]> + use<>>> + use<>)> {
        let object = self.store.get(&self.key(name)?).await?;
        Ok((object.meta.size, object.into_stream().map_err(io::Error::from)))
    }

    pub async fn get(&self, name: &str, file: &Path) -> io::Result<()> {
        let (_, mut parts) = self.open(name).await?;
        let mut file = tokio::fs::File::create(file).await?;
        while let Some(part) = parts.try_next().await? {
            file.write_all(part.as_ref()).await?;
        }
        file.sync_all().await
    }

    /// What is beneath a folder: each name from there on, with its length.
    pub async fn list(&self, folder: &str) -> io::Result<Vec<(String, u64)>> {
        let folder = self.key(folder)?;
        let inside = |key: Key| key.as_ref()[folder.as_ref().len()..].trim_start_matches('/').to_string();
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
