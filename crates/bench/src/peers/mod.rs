//! The systems that Neap is compared with. Where there is a choice, they get the setting that suits them.

pub mod haproxy;
pub mod hyperqueue;
pub mod nomad;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::spark;

#[derive(Clone, Copy)]
pub enum Peer {
    Haproxy,
    HyperQueue,
    Kubernetes,
    Nomad,
    Spark,
}

impl Peer {
    pub fn ensure_installed(self, tools: &Path) -> Result<()> {
        let directory = self.directory(tools);
        let marker = directory.join("ready");
        if marker.exists() {
            return Ok(());
        }
        eprintln!("Installing {}", directory.display());
        if directory.exists() {
            fs::remove_dir_all(&directory).context("cannot remove an unfinished installation")?;
        }
        match self {
            Self::Haproxy => haproxy::install(&directory)?,
            Self::HyperQueue => hyperqueue::install(&directory)?,
            Self::Kubernetes => crate::kubernetes::cluster::install(&directory)?,
            Self::Nomad => nomad::install(&directory)?,
            Self::Spark => spark::install::install(&directory)?,
        }
        Ok(fs::write(marker, "")?)
    }

    pub fn directory(self, tools: &Path) -> PathBuf {
        tools.join(match self {
            Self::HyperQueue => format!("hyperqueue-{}", hyperqueue::VERSION),
            Self::Haproxy => "haproxy".into(),
            Self::Kubernetes => "kube-lab".into(),
            Self::Nomad => format!("nomad-{}", nomad::VERSION),
            Self::Spark => format!("spark-{}", spark::install::LINE),
        })
    }
}

pub fn conditions() -> String {
    format!(
        "Neap syncs its state and captures output. The peers discard output: HyperQueue {} is its Python wheel, \
         in one process with no journal, and Nomad {} is one unprivileged agent. \
         A peer's ratio is to the same baseline.",
        hyperqueue::VERSION,
        nomad::VERSION
    )
}
