//! Encrypts secrets for the store, with keys that stay in the home.

use anyhow::{Context, Result, anyhow};
use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use neap_model::{Sealed, Secret};
use neap_spec::FullPath;

pub(crate) struct Vault {
    /// Each with its id. The first encrypts, and all decrypt.
    keys: Vec<(String, XChaCha20Poly1305)>,
}

pub(crate) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(bytes)
}

impl Vault {
    /// From keys in hex, one to a line.
    pub fn new(keys: &str) -> Result<Self> {
        let key = |line: &str| {
            let bytes = hex::decode(line).ok()?;
            let id = neap_blobs::digest_of(&bytes).as_str()[..8].to_string();
            Some((id, XChaCha20Poly1305::new_from_slice(&bytes).ok()?))
        };
        let keys =
            keys.split_whitespace().map(key).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty());
        Ok(Self { keys: keys.context("each line must be a key of 64 hex digits")? })
    }

    /// The path is bound in, so that a record copied to another name or tenant does not open.
    pub fn seal(&self, path: &FullPath, value: &str) -> Result<Sealed> {
        let ((key_id, key), nonce, path) = (&self.keys[0], random::<24>()?, path.to_string());
        let payload = Payload { msg: value.as_bytes(), aad: path.as_bytes() };
        let ciphertext =
            key.encrypt(&XNonce::from(nonce), payload).map_err(|_| anyhow!("cannot encrypt it"))?;
        Ok(Sealed { key_id: key_id.clone(), nonce: hex::encode(nonce), ciphertext: hex::encode(ciphertext) })
    }

    pub fn open(&self, Secret { path, sealed, .. }: &Secret) -> Result<String> {
        let (_, key) = self.keys.iter().find(|(id, _)| *id == sealed.key_id).with_context(|| {
            format!("the key of the secret `{path}` is no longer in the server's `secrets.key`; set it again")
        })?;
        let open = || {
            let nonce: [u8; 24] = hex::decode(&sealed.nonce).ok()?.try_into().ok()?;
            let (ciphertext, path) = (hex::decode(&sealed.ciphertext).ok()?, path.to_string());
            let payload = Payload { msg: &ciphertext, aad: path.as_bytes() };
            String::from_utf8(key.decrypt(&XNonce::from(nonce), payload).ok()?).ok()
        };
        open().with_context(|| format!("the stored secret `{path}` is damaged; set it again"))
    }
}

#[cfg(test)]
mod tests {
    use neap_spec::{Name, Time};

    use super::*;

    #[test]
    fn a_secret_opens_only_under_its_own_name_and_key() {
        let (old, new) = ("11".repeat(32), "22".repeat(32));
        let (vault, path) = (Vault::new(&old).unwrap(), "retail/db".parse().unwrap());
        let sealed = vault.seal(&path, "hunter2").unwrap();
        assert_ne!(sealed, vault.seal(&path, "hunter2").unwrap());
        let secret = Secret { path, sealed, set_by: Name::owner(), set_at: Time(0) };

        assert_eq!(Vault::new(&format!("{new}\n{old}\n")).unwrap().open(&secret).unwrap(), "hunter2");
        assert!(Vault::new(&new).unwrap().open(&secret).unwrap_err().to_string().contains("no longer"));
        let moved = Secret { path: "ads/db".parse().unwrap(), ..secret };
        assert!(vault.open(&moved).unwrap_err().to_string().contains("damaged"));
    }
}
