//! The cryptography that all of Neap's TLS uses, and the ways in which a client may trust a server.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

pub use rustls::ClientConfig;

pub fn crypto() -> CryptoProvider {
    #[allow(
        deprecated,
        reason = "it lacks only post-quantum key exchange, and the other provider needs CMake"
    )]
    rustls::crypto::ring::default_provider()
}

/// In each case the server must prove that it has the key of the certificate that it shows.
#[derive(Debug)]
pub enum Trust {
    /// Keeps out listeners, but not impostors.
    Anyone,
    /// This very certificate, whatever it names.
    Only(CertificateDer<'static>),
    SignedBy {
        authorities: RootCertStore,
        checks_name: bool,
    },
}

/// Those in a PEM file, or else the system's.
pub fn authorities(file: Option<&Path>) -> io::Result<RootCertStore> {
    let certificates: Vec<_> = match file {
        Some(file) => {
            CertificateDer::pem_file_iter(file).and_then(Iterator::collect).map_err(io::Error::other)?
        }
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut authorities = RootCertStore::empty();
    match authorities.add_parsable_certificates(certificates) {
        (0, _) => Err(io::Error::other("no certificate was found")),
        _ => Ok(authorities),
    }
}

impl Trust {
    pub fn client(self) -> ClientConfig {
        let verifier = Verifier { trust: self, algorithms: crypto().signature_verification_algorithms };
        ClientConfig::builder_with_provider(crypto().into())
            .with_safe_default_protocol_versions()
            .expect("ring supports them")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth()
    }
}

#[derive(Debug)]
struct Verifier {
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match &self.trust {
            Trust::Anyone => {}
            Trust::Only(expected) if expected == shown => {}
            Trust::Only(_) => return Err(CertificateError::UnknownIssuer.into()),
            Trust::SignedBy { authorities, checks_name } => {
                let shown = ParsedCertificate::try_from(shown)?;
                verify_server_cert_signed_by_trust_anchor(
                    &shown,
                    authorities,
                    chain,
                    now,
                    self.algorithms.all,
                )?;
                if *checks_name {
                    verify_server_name(&shown, name)?;
                }
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
