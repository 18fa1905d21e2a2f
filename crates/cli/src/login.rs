//! The remote server that `neap login` chose. It is kept in the home, which only its owner can enter.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use neap_server::Home;
use serde::{Deserialize, Serialize};

use crate::exit::bad_input;

const FILE: &str = "login.json";

#[derive(Serialize, Deserialize)]
pub struct Login {
    pub url: String,
    pub token: String,
    /// In PEM.
    pub authority: Option<String>,
}

impl Login {
    pub fn load() -> Result<Option<Self>> {
        let Ok(home) = Home::locate() else { return Ok(None) };
        let Ok(json) = std::fs::read(home.path().join(FILE)) else { return Ok(None) };
        serde_json::from_slice(&json)
            .with_context(|| format!("{FILE} in {home} is damaged; run `neap logout`"))
    }

    pub fn store(&self) -> Result<()> {
        let home = Home::locate()?;
        home.prepare()?;
        home.replace(FILE, &serde_json::to_vec(self)?).with_context(|| format!("cannot write to {home}"))
    }

    /// Returns whether there was one.
    pub fn forget() -> Result<bool> {
        match std::fs::remove_file(Home::locate()?.path().join(FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            removed => Ok(removed.map(|()| true)?),
        }
    }
}

pub fn read_authority(file: &Path) -> Result<String> {
    match std::fs::read_to_string(file) {
        Ok(pem) if pem.contains("-----BEGIN CERTIFICATE-----") => Ok(pem),
        Ok(_) => Err(bad_input(format!("{} holds no certificate in PEM", file.display()))),
        Err(error) => Err(bad_input(format!("cannot read {}: {error}", file.display()))),
    }
}
