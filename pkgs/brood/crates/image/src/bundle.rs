//! The files of an image, in a folder or in a tar archive.

use crate::layer::{Bounded, allowance, decompress, for_each_entry};
use crate::tree::components;
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use tar::EntryType;

const UNPACKED_AT_ONCE: u64 = 16 << 20;
const MAX_MEMBERS: usize = 20_000;
const MAX_JSON_BYTES: u64 = 4 << 20;

/// A file of the image cannot be opened at all, by this user at least.
#[derive(Debug, thiserror::Error)]
#[error("cannot open {0}: {1}")]
pub struct Unreadable(PathBuf, io::Error);

pub enum Bundle {
    Folder(PathBuf),
    Archive(File, HashMap<Vec<u8>, Member>),
}

pub enum Member {
    Data {
        offset: u64,
        size: u64,
    },
    /// `docker save` links layers that repeat.
    Link(Vec<u8>),
}

/// A range of a file, read without moving the file's offset.
pub struct Blob {
    file: File,
    offset: u64,
    left: u64,
}

impl Blob {
    pub fn new(file: &File, offset: u64, size: u64) -> io::Result<Self> {
        Ok(Self { file: file.try_clone()?, offset, left: size })
    }

    pub fn size(&self) -> u64 {
        self.left
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(usize::try_from(self.left).unwrap_or(usize::MAX));
        let length = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += length as u64;
        self.left -= length as u64;
        Ok(length)
    }
}

pub fn open_file(path: &Path) -> Result<File> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(|error| Unreadable(path.into(), error))?;
    ensure!(file.metadata()?.is_file(), "{} is not a file", path.display());
    Ok(file)
}

fn normalise(path: &[u8]) -> Vec<u8> {
    components(path).join(&b'/')
}

impl Bundle {
    pub fn folder(path: &Path) -> Self {
        Self::Folder(path.into())
    }

    pub fn archive(mut file: File, scratch: &Path, admit: &dyn Fn(u64) -> Result<()>) -> Result<Self> {
        let (stream, compressed) = decompress(BufReader::new(Blob::new(&file, 0, u64::MAX)?))?;
        if compressed {
            let mut stream = Bounded::new(stream, allowance(file.metadata()?.len()));
            file = tempfile::tempfile_in(scratch)?;
            loop {
                admit(file.metadata()?.len())?;
                let copied = io::copy(&mut io::Read::take(&mut stream, UNPACKED_AT_ONCE), &mut file);
                if copied.context("the archive is truncated, corrupt or too large")? == 0 {
                    break;
                }
            }
        }
        file.rewind()?;
        let length = file.metadata()?.len();
        let mut members = HashMap::new();
        let mut archive = tar::Archive::new(&file);
        for_each_entry(archive.entries_with_seek()?, |entry, about| {
            let name = normalise(&about.path);
            let offset = entry.raw_file_position();
            let size = entry.size();
            ensure!(offset.saturating_add(size) <= length, "it ends inside {}", name.escape_ascii());
            ensure!(members.len() < MAX_MEMBERS, "it has more than {MAX_MEMBERS} files");
            let member = match entry.header().entry_type() {
                EntryType::Regular => Member::Data { offset, size },
                EntryType::Link => Member::Link(normalise(&about.link)),
                EntryType::Symlink => Member::Link(normalise(&[&name[..], b"/../", &about.link].concat())),
                _ => return Ok(()),
            };
            members.insert(name, member);
            Ok(())
        })
        .context("the archive is truncated, or is not a tar file")?;
        Ok(Self::Archive(file, members))
    }

    pub fn is_docker_archive(&self) -> bool {
        matches!(self, Self::Archive(_, members) if members.contains_key(&b"manifest.json"[..]))
    }

    /// A folder is only asked for `index.json` and for names made from checked digests.
    pub fn open(&self, name: &str, expected_size: Option<u64>) -> Result<Blob> {
        let blob = match self {
            Self::Folder(folder) => {
                let file = open_file(&folder.join(name))?;
                Blob { left: file.metadata()?.len(), offset: 0, file }
            }
            Self::Archive(file, members) => {
                let member = match members.get(&normalise(name.as_bytes())) {
                    Some(Member::Link(target)) => members.get(target),
                    member => member,
                };
                let Some(&Member::Data { offset, size }) = member else {
                    bail!("the archive has no {name:?}: it is truncated, or is not an image");
                };
                Blob::new(file, offset, size)?
            }
        };
        if let Some(expected) = expected_size {
            ensure!(
                blob.left == expected,
                "{name} is truncated or altered: {} bytes, not {expected}",
                blob.left
            );
        }
        Ok(blob)
    }

    pub fn read_small(&self, name: &str, expected_size: Option<u64>) -> Result<Vec<u8>> {
        let mut blob = self.open(name, expected_size)?;
        let mut bytes = Vec::new();
        ensure!(blob.left <= MAX_JSON_BYTES, "{name} is over the limit of {MAX_JSON_BYTES} bytes");
        blob.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
