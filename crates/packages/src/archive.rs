//! Reads zip, tar and tar.gz, which are told apart by their content.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use flate2::bufread::GzDecoder;
use tar::EntryType;

use crate::tree::{Attributes, Tree};

/// Of one entry's headers in a tar, and of a zip's list of entries.
const TAR_HEADERS: u64 = 1 << 20;
const ZIP_DIRECTORY: u64 = 128 << 20;
const LONGEST_LINK: u64 = 4096;
const TAR_MARK: std::ops::Range<usize> = 257..262;

/// Both libraries read headers into memory, however long those say they are.
struct Rationed<'a, R> {
    source: R,
    ration: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        let left = self.ration.get().checked_sub(length as u64);
        self.ration.set(left.ok_or_else(|| io::Error::other("its headers or its padding are too long"))?);
        Ok(length)
    }
}

impl<R: Seek> Seek for Rationed<'_, R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.source.seek(position)
    }
}

/// Reads one member after another. The library's way to do that refuses the zeros that BSD's tar adds after the last.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            let has_more = member.get_mut().fill_buf()?.first().is_some_and(|byte| *byte != 0);
            self.0 = self.0.take().filter(|_| has_more).map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}

/// Into an empty folder. Returns the room that it takes there.
pub fn unpack(archive: &Path, folder: &Path) -> Result<u64> {
    let file = File::open(archive)?;
    let (mut tree, mut content) = (Tree::new(folder, file.metadata()?.len()), BufReader::new(file));
    match content.fill_buf()? {
        start if is_tar(start) => unpack_tar(content, &mut tree)?,
        [b'P', b'K', ..] => unpack_zip(content, &mut tree)?,
        [0x1f, 0x8b, ..] => unpack_tar(Gzip(Some(GzDecoder::new(content))), &mut tree)?,
        _ => bail!("it is not a zip, tar or tar.gz file"),
    }
    Ok(tree.bytes_on_disk())
}

/// The oldest format has no mark, but every header has a checksum.
fn is_tar(start: &[u8]) -> bool {
    let Some(block) = start.get(..512) else { return false };
    let mut header = tar::Header::from_byte_slice(block).clone();
    let stated = header.cksum().ok();
    header.set_cksum();
    block[TAR_MARK] == *b"ustar" || stated == header.cksum().ok() || block.iter().all(|byte| *byte == 0)
}

fn about(name: &Path) -> String {
    format!("its entry {:?}", name.to_string_lossy().chars().take(200).collect::<String>())
}

/// What macOS adds to an archive to hold a file's attributes.
fn is_apples(name: &Path) -> bool {
    let is_twin = name.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"));
    is_twin || name.starts_with("__MACOSX")
}

fn unpack_tar(source: impl Read, tree: &mut Tree) -> Result<()> {
    let ration = Cell::new(TAR_HEADERS);
    let mut archive = tar::Archive::new(Rationed { source, ration: &ration });
    for entry in archive.entries()? {
        let mut entry = entry.map_err(damage)?;
        let (name, length, header) = (entry.path()?.into_owned(), entry.size(), entry.header().clone());
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let modified = header.mtime().ok().and_then(|time| UNIX_EPOCH.checked_add(Duration::from_secs(time)));
        let is_pax_sparse = header.entry_type() == EntryType::Regular
            && entry
                .pax_extensions()?
                .into_iter()
                .flatten()
                .flatten()
                .any(|one| one.key_bytes().starts_with(b"GNU.sparse."));
        ration.set(length.saturating_add(TAR_HEADERS));
        let added = match header.entry_type() {
            kind if is_apples(&name) || kind == EntryType::XGlobalHeader => {
                tree.charge(length).and_then(|()| Ok(io::copy(&mut entry, &mut io::sink()).map(drop)?))
            }
            _ if is_pax_sparse => {
                Err(anyhow::anyhow!("it is a sparse file in the pax format; pack it with `--format=gnu`"))
            }
            EntryType::Directory => tree.add_folder(&name),
            _ if entry.path_bytes().ends_with(b"/") => tree.add_folder(&name),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                tree.add_file(&name, Attributes { length, mode: header.mode().unwrap_or(0), modified }, entry)
            }
            EntryType::Symlink => tree.add_link(&name, &link),
            EntryType::Link => tree.add_hard_link(&name, &link),
            _ => Err(anyhow::anyhow!("it is a device, a pipe or the like")),
        };
        added.with_context(|| about(&name))?;
        ration.set(TAR_HEADERS);
    }
    // The checksum of a gzip comes after the padding.
    ration.set(16 * TAR_HEADERS);
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(damage)
}

/// The library's words quote whatever it took for a name.
fn damage(error: io::Error) -> anyhow::Error {
    let words = error.to_string();
    anyhow::anyhow!("it is damaged, or holds no tar: {}", words.split(':').next().unwrap_or_default())
}

fn unpack_zip(source: impl Read + Seek, tree: &mut Tree) -> Result<()> {
    let ration = Cell::new(ZIP_DIRECTORY);
    let mut archive = zip::ZipArchive::new(Rationed { source, ration: &ration })?;
    ration.set(u64::MAX);
    for position in 0..archive.len() {
        let entry = archive.by_index(position)?;
        // Windows PowerShell parts folders with a backslash.
        let written = entry.name()?.replace('\\', "/");
        let name = Path::new(&written);
        let attributes =
            Attributes { length: entry.size(), mode: entry.unix_mode().unwrap_or(0), modified: None };
        let added = match () {
            _ if is_apples(name) => tree.charge(0),
            _ if written.ends_with('/') => tree.add_folder(name),
            _ if entry.is_symlink() => {
                let target = io::read_to_string(entry.take(LONGEST_LINK));
                target.map_err(Into::into).and_then(|target| tree.add_link(name, target.as_ref()))
            }
            _ => tree.add_file(name, attributes, entry),
        };
        added.with_context(|| about(name))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;

    /// Names are written raw, since the library's own setters refuse the bad ones.
    fn entry(kind: EntryType, name: &str, link: &str, length: u64) -> Vec<u8> {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_size(length);
        header.set_cksum();
        header.as_bytes().into()
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(bytes).unwrap();
        gzip.finish().unwrap()
    }

    #[track_caller]
    fn assert_refused(archive: &[u8], reason: &str) {
        let top = tempfile::tempdir().unwrap();
        std::fs::write(top.path().join("archive"), archive).unwrap();
        std::fs::create_dir(top.path().join("tree")).unwrap();
        let error =
            format!("{:#}", unpack(&top.path().join("archive"), &top.path().join("tree")).unwrap_err());
        assert!(error.contains(reason), "{error}");
        assert_eq!(top.path().read_dir().unwrap().count(), 2);
    }

    #[test]
    fn no_entry_leaves_the_tree() {
        let file = |name| entry(EntryType::Regular, name, "", 0);
        let up = entry(EntryType::Symlink, "up", "..", 0);
        assert_refused(&file("a/../../out"), "leads out");
        assert_refused(&[up.clone(), file("up/out")].concat(), "behind a link");
        assert_refused(&[up.clone(), entry(EntryType::Directory, "up", "", 0)].concat(), "behind a link");
        assert_refused(&entry(EntryType::Link, "a", "../archive", 0), "leads out");
        assert_refused(&[up, entry(EntryType::Link, "a", "up/archive", 0)].concat(), "behind a link");
        assert_refused(&entry(EntryType::Char, "a", "", 0), "a device");
        assert_refused(&entry(EntryType::Symlink, ".", "..", 0), "both a folder and a file");
    }

    #[test]
    fn bombs_are_refused_before_they_are_read() {
        assert_refused(&entry(EntryType::Regular, "a", "", 2 << 30), "unpacks to more than 1Gi");
        let long_name = [entry(EntryType::GNULongName, "a", "", 1 << 40), vec![b'a'; 2 << 20]].concat();
        assert_refused(&gzip(&long_name), "too long");
        let deep = "a/".repeat(200);
        let named = [entry(EntryType::GNULongName, "a", "", 400), deep.into(), vec![0; 112]].concat();
        assert_refused(&[named, entry(EntryType::Directory, "a", "", 0)].concat(), "folders deep");
    }

    #[test]
    fn a_gzip_may_have_several_members_and_padding() {
        let (top, tar) =
            (tempfile::tempdir().unwrap(), [entry(EntryType::Regular, "a", "", 512), vec![7; 512]].concat());
        let archive = top.path().join("archive");
        std::fs::write(&archive, [gzip(&tar[..600]), gzip(&tar[600..]), vec![0; 100]].concat()).unwrap();
        unpack(&archive, top.path()).unwrap();
        assert_eq!(std::fs::read(top.path().join("a")).unwrap(), [7; 512]);
    }

    #[test]
    fn what_would_be_misread_is_refused() {
        let mut pax = b"22 GNU.sparse.major=1\n".to_vec();
        pax.resize(512, 0);
        assert_refused(
            &[entry(EntryType::XHeader, "a", "", 22), pax, entry(EntryType::Regular, "a", "", 0)].concat(),
            "sparse",
        );
    }

    #[test]
    fn damage_is_noticed() {
        let whole = gzip(&[entry(EntryType::Regular, "a", "", 512), vec![7; 512], vec![0; 1024]].concat());
        assert_refused(&whole[..whole.len() - 4], "damaged");
        assert_refused(&entry(EntryType::Regular, "a", "", 512), "not as long as");
        assert_refused(&gzip(&b"a,b\n".repeat(200)), "holds no tar");
        assert_refused(b"<html>Sign in</html>", "not a zip, tar or tar.gz");
    }
}
