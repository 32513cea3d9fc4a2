//! Copying into a sandbox.

use super::archive::{Attributes, EntryKind, MAX_DEPTH, SHRANK, Writer};
use super::placement::{Found, Placement, place};
use super::progress::Progress;
use crate::client::{Body, code_of, produced, read_from};
use crate::files::Files;
use anyhow::{Context, Result, ensure};
use brood_api::{ErrorCode, FileKind};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub async fn path(files: &Files<'_>, source: &Path, destination: &str, progress: &Progress) -> Result<()> {
    let about = source.symlink_metadata().context("cannot read the source")?;
    ensure!(
        about.is_file() || about.is_dir() || about.is_symlink(),
        "the source is a device, pipe or socket; redirect it to `brood file write`"
    );
    let found = match files.stat(destination, true).await {
        Ok(about) if about.kind == FileKind::Directory => Found::Folder,
        Ok(_) => Found::File,
        Err(error) if code_of(&error) == Some(ErrorCode::NotFound) => Found::Nothing,
        Err(error) => return Err(error),
    };
    let Placement { folder, name } =
        place(source.as_os_str().as_bytes(), about.is_dir(), destination.as_bytes(), found)?;
    let folder = str::from_utf8(folder)?;
    // The routes would make a missing parent, and so hide a mistyped path.
    if let Found::Nothing = found {
        files.stat(folder, true).await?;
    }

    // A name that is not UTF-8 can travel only in an archive.
    if let Some(Ok(name)) = name.filter(|_| about.is_file()).map(str::from_utf8) {
        let content = read_from(Whole::open(source).context("cannot read the source")?);
        progress.expect(about.len());
        let path = format!("{}/{name}", folder.trim_end_matches('/'));
        return files.write(&path, Some(about.mode() & 0o7777), counted(content, progress)).await;
    }
    let source = source.to_owned();
    let name = name.unwrap_or_default().to_vec();
    let reporter = progress.clone();
    let archive = produced(move |out| {
        let mut writer = Writer(BufWriter::with_capacity(64 << 10, out));
        pack(&mut writer, &source, &name, 0, &reporter)
            .map_err(|error| io::Error::other(format!("{error:#}")))?;
        writer.finish()
    });
    files.unpack(folder, counted(archive, progress)).await
}

pub async fn stream(files: &Files<'_>, destination: &str, progress: &Progress) -> Result<()> {
    ensure!(!io::stdin().is_terminal(), "standard input is a terminal; redirect a tar archive to it");
    files.unpack(destination, counted(read_from(io::stdin()), progress)).await
}

/// A file that fails at its end if it has shrunk since it was opened.
pub struct Whole {
    file: File,
    size: u64,
    bytes_read: u64,
}

impl Whole {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { size: file.metadata()?.len(), file, bytes_read: 0 })
    }
}

impl Read for Whole {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.bytes_read += length as u64;
        let ends_early = length == 0 && !buffer.is_empty() && self.bytes_read < self.size;
        // A file in /sys is always shorter than its size, which never changes.
        if ends_early && self.file.metadata()?.len() != self.size {
            return Err(io::Error::other(SHRANK));
        }
        Ok(length)
    }
}

fn counted(
    chunks: impl Stream<Item = io::Result<Bytes>> + Send + Sync + 'static,
    progress: &Progress,
) -> Body {
    let progress = progress.clone();
    Body::streamed(chunks.inspect_ok(move |chunk| progress.advance(chunk.len())))
}

/// Adds `path` as `name`, with all that it holds. A folder with no name gives only what it holds.
pub fn pack(
    writer: &mut Writer<impl Write>,
    path: &Path,
    name: &[u8],
    depth: usize,
    progress: &Progress,
) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, "{path:?} is over {MAX_DEPTH} folders deep");
    let children = add(writer, path, name, progress).with_context(|| format!("{path:?}"))?;
    for child in children {
        let inner = [name, if name.is_empty() { b"" } else { b"/" }, child.as_bytes()].concat();
        pack(writer, &path.join(child), &inner, depth + 1, progress)?;
    }
    Ok(())
}

/// Returns the names that it holds.
fn add(
    writer: &mut Writer<impl Write>,
    path: &Path,
    name: &[u8],
    progress: &Progress,
) -> io::Result<Vec<std::ffi::OsString>> {
    let about = path.symlink_metadata()?;
    let attributes = Attributes { mode: about.mode() & 0o7777, modified: about.mtime() };
    let mut children = Vec::new();
    if about.is_file() {
        let file = File::open(path)?;
        // Another file may have taken the name since it was examined.
        let size = file.metadata()?.len();
        writer.add(name, &EntryKind::File { size }, attributes, file)?;
    } else if about.is_symlink() {
        let target = fs::read_link(path)?.into_os_string().into_vec();
        writer.add(name, &EntryKind::Link { target }, attributes, io::empty())?;
    } else if about.is_dir() {
        if !name.is_empty() {
            writer.add(name, &EntryKind::Folder, attributes, io::empty())?;
        }
        children = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
        children.sort();
    } else {
        progress.notice(&format!("left out {path:?}, which is a device, pipe or socket"));
    }
    Ok(children)
}
