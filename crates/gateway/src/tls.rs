//! A server's certificate, for the gateway and for the API.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

pub struct Tls {
    config: ServerConfig,
    /// Its own, without the chain.
    pub certificate: CertificateDer<'static>,
}

impl Tls {
    pub const HANDSHAKE: Duration = Duration::from_secs(10);

    /// `None` if neither is given.
    pub fn load(certificate: Option<&Path>, key: Option<&Path>) -> Result<Option<Self>> {
        let (certificate, key) = match (certificate, key) {
            (None, None) => return Ok(None),
            (Some(certificate), Some(key)) => (certificate, key),
            _ => bail!("TLS needs both `tls_cert` and `tls_key`"),
        };
        let chain: Vec<_> = CertificateDer::pem_file_iter(certificate)
            .and_then(Iterator::collect)
            .with_context(|| format!("cannot read the certificate {}", certificate.display()))?;
        let private = PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("cannot read a key in {}", key.display()))?;
        let config = ServerConfig::builder_with_provider(neap_tls::crypto().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain.clone(), private)
            .with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))?;
        Ok(chain.into_iter().next().map(|certificate| Self { config, certificate }))
    }

    /// It offers these protocols.
    pub fn acceptor(&self, protocols: &[&str]) -> TlsAcceptor {
        let mut config = self.config.clone();
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
        Arc::new(config).into()
    }
}
