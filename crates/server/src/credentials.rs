//! The owner's token and the keys of secrets, which all replicas must have alike.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use neap_spec::{Digest, Settings};

use crate::Home;
use crate::vault::Vault;

const SHORTEST_TOKEN: usize = 16;

pub(crate) struct Credentials {
    /// Its hash.
    pub owners_token: Digest,
    pub vault: Arc<Vault>,
    pub token: Fingerprints,
    pub keys: Fingerprints,
}

/// Of each line of a file. The first is in use, and the others were before.
pub(crate) struct Fingerprints {
    /// Its name in the settings, and among the database's facts.
    pub setting: &'static str,
    pub what: &'static str,
    pub file: PathBuf,
    pub all: Vec<String>,
}

impl Credentials {
    /// From the files that the settings name, or else from `home`, where they are made if need be.
    pub fn load(settings: &Settings, home: &Home) -> Result<Self> {
        let token_file = settings.token_file.clone().map_or_else(|| home.create_token(), Ok);
        let keys_file = settings.secrets_key_file.clone().map_or_else(|| home.create_keys(), Ok);
        let (token_file, keys_file) = (
            token_file.context("cannot store the token")?,
            keys_file.context("cannot store the keys of secrets")?,
        );
        let read = |file: &Path| {
            std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
        };
        let (tokens, keys) = (read(&token_file)?, read(&keys_file)?);

        let token = tokens.split_whitespace().next().unwrap_or_default();
        ensure!(
            token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "{} must begin with a token of at least {SHORTEST_TOKEN} ASCII characters",
            token_file.display()
        );
        let vault = Vault::new(&keys).with_context(|| format!("cannot use {}", keys_file.display()))?;
        Ok(Self {
            owners_token: neap_blobs::digest_of(token),
            vault: vault.into(),
            token: Fingerprints::of("token_file", "owner's token", token_file, &tokens),
            keys: Fingerprints::of("secrets_key_file", "key of secrets", keys_file, &keys.to_lowercase()),
        })
    }

    pub fn fingerprints(&self) -> [&Fingerprints; 2] {
        [&self.token, &self.keys]
    }
}

impl Fingerprints {
    fn of(setting: &'static str, what: &'static str, file: PathBuf, text: &str) -> Self {
        // Not the plain hash, which stands for a token in the gateway's passes.
        let all = text
            .split_whitespace()
            .map(|line| neap_blobs::digest_of(format!("{setting} {line}")).to_string());
        Self { setting, what, file, all: all.collect() }
    }

    pub fn current(&self) -> &str {
        &self.all[0]
    }
}
