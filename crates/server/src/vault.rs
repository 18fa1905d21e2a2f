//! Encrypts secrets for the store, with keys that stay out of it.

use anyhow::{Context, Result, anyhow};
use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use neap_model::{Sealed, Secret};
use neap_spec::{FullPath, Time};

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

    /// What it is for is bound in, so that a copy does not open as anything else.
    fn encrypt(&self, purpose: &str, value: &str) -> Result<Sealed> {
        let ((key_id, key), nonce) = (&self.keys[0], random::<24>()?);
        let payload = Payload { msg: value.as_bytes(), aad: purpose.as_bytes() };
        let ciphertext =
            key.encrypt(&XNonce::from(nonce), payload).map_err(|_| anyhow!("cannot encrypt it"))?;
        Ok(Sealed { key_id: key_id.clone(), nonce: hex::encode(nonce), ciphertext: hex::encode(ciphertext) })
    }

    /// A secret for another purpose, which is the same on every replica.
    pub fn derive(&self, purpose: &str) -> String {
        let blank = self.keys[0].1.encrypt(&XNonce::from([0; 24]), &[0; 32][..]).expect("it is short");
        neap_blobs::digest_of([purpose.as_bytes(), &blank].concat()).to_string()
    }

    pub fn seal(&self, path: &FullPath, value: &str) -> Result<Sealed> {
        self.encrypt(&path.to_string(), value)
    }

    pub fn open(&self, Secret { path, sealed, .. }: &Secret) -> Result<String> {
        let (_, key) = self.keys.iter().find(|(id, _)| *id == sealed.key_id).with_context(|| {
            format!("the key of the secret `{path}` is no longer in the server's `secrets.key`; set it again")
        })?;
        decrypt(key, &path.to_string(), &sealed.nonce, &sealed.ciphertext)
            .with_context(|| format!("the stored secret `{path}` is damaged; set it again"))
    }

    /// As one word, for a link or a cookie. No secret's path can be its purpose, since that has a slash.
    pub fn seal_briefly(&self, purpose: &str, value: &str, until: Time) -> Result<String> {
        let sealed = self.encrypt(purpose, &format!("{} {value}", until.0))?;
        Ok(format!("{}-{}", sealed.nonce, sealed.ciphertext))
    }

    pub fn open_in_time(&self, purpose: &str, word: &str, now: Time) -> Option<String> {
        let (nonce, ciphertext) = word.split_once('-')?;
        let text = decrypt(&self.keys[0].1, purpose, nonce, ciphertext)?;
        let (until, value) = text.split_once(' ')?;
        (now < Time(until.parse().ok()?)).then(|| value.into())
    }
}

fn decrypt(key: &XChaCha20Poly1305, purpose: &str, nonce: &str, ciphertext: &str) -> Option<String> {
    let (nonce, ciphertext): ([u8; 24], _) =
        (hex::decode(nonce).ok()?.try_into().ok()?, hex::decode(ciphertext).ok()?);
    String::from_utf8(
        key.decrypt(&XNonce::from(nonce), Payload { msg: &ciphertext, aad: purpose.as_bytes() }).ok()?,
    )
    .ok()
}

#[cfg(test)]
mod tests {
    use neap_spec::Name;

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

    #[test]
    fn a_pass_opens_only_for_its_own_site_and_in_time() {
        let vault = Vault::new(&"11".repeat(32)).unwrap();
        let pass = vault.seal_briefly("pass r1.ui", "who", Time(10)).unwrap();
        let opened = [("pass r1.ui", 9), ("pass r1.ui", 10), ("pass r2.ui", 9)]
            .map(|(site, now)| vault.open_in_time(site, &pass, Time(now)));
        assert_eq!(opened, [Some("who".into()), None, None]);
    }
}
