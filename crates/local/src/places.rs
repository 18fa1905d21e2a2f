//! Where things are under the server's home.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use neap_model::AttemptId;

#[derive(Clone, Debug)]
pub struct Places {
    pub home: PathBuf,
}

impl Places {
    pub fn logs(&self) -> PathBuf {
        self.home.join("logs")
    }

    /// An attempt's working directory. It is kept, unless the attempt leaves nothing.
    pub fn work(&self, attempt: AttemptId) -> PathBuf {
        self.task(attempt).join("work")
    }

    /// Holds `work`, `logs` (which is `NEAP_LOG_DIR`), and whatever else the attempt needs.
    pub fn task(&self, attempt: AttemptId) -> PathBuf {
        self.tasks().join(attempt.to_string())
    }

    /// Removes an attempt's directory. That of another account is outside the home, and has a link here.
    pub fn remove_task(&self, attempt: AttemptId) -> io::Result<()> {
        if let Ok(outside) = fs::read_link(self.task(attempt)) {
            remove_untrusted(&outside)?;
        }
        remove_directory(&self.task(attempt))
    }

    pub fn tasks(&self) -> PathBuf {
        self.home.join("tasks")
    }

    /// It has a folder for each instance.
    pub fn volumes(&self, service: &neap_spec::FullPath) -> PathBuf {
        self.home.join("data").join(&neap_blobs::digest_of(service.to_string()).as_str()[..24])
    }

    pub(crate) fn spark(&self) -> PathBuf {
        self.home.join("spark")
    }

    pub(crate) fn packages(&self) -> PathBuf {
        self.home.join("packages")
    }

    pub(crate) fn keeper(&self) -> PathBuf {
        self.home.join("keeper")
    }
}

/// Removes a directory, if it exists, even where a task has made folders in it read-only.
pub fn remove_directory(directory: &Path) -> io::Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let folders = walkdir::WalkDir::new(directory)
                .into_iter()
                .flatten()
                .filter(|entry| entry.file_type().is_dir());
            folders.for_each(|folder| _ = fs::set_permissions(folder.path(), Permissions::from_mode(0o700)));
            fs::remove_dir_all(directory)
        }
        other => other,
    }
}

/// Removes a tree that another account may be changing, and may have made deep enough to overflow a stack.
pub(crate) fn remove_untrusted(directory: &Path) -> io::Result<()> {
    let mut rm = std::process::Command::new("/bin/rm");
    match rm.args(["-rf", "--one-file-system", "--"]).arg(directory).output()?.status.success() {
        true => Ok(()),
        false => Err(io::Error::other(format!("cannot remove {}", directory.display()))),
    }
}

/// A socket's path may be only 107 bytes long, and a home's longer, so it is reached through an open directory.
#[derive(Debug)]
pub struct SocketPath {
    path: PathBuf,
    _directory: File,
}

impl SocketPath {
    pub fn new(directory: &Path, name: &str) -> io::Result<Self> {
        let directory = File::open(directory)?;
        Ok(Self {
            path: format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).into(),
            _directory: directory,
        })
    }
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}
