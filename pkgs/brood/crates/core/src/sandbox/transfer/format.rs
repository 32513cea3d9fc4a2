//! An exported sandbox or a backup, as one stream.
//!
//! ```text
//! brood-export 1\n          or brood-backup, and the format's version
//! {"sandbox": …}\n          the manifest, one line of JSON
//! for each file:
//!   its name\n              in a backup only
//!   its length              8 bytes, little-endian, as are the other numbers
//!   offset, length, bytes   any number of pieces of up to 1 MiB, in order; the rest of the file is holes
//!   its length, 0
//!   SHA-256                 of all the stream before it
//! ```
//!
//! The holes are kept, since a restore maps only the written parts of a guest's memory.

use crate::error::{Context, Error, Result};
use crate::refuse;
use brood_memory::{PAGE, SavedMemory};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, Read, Write};
use std::os::unix::fs::FileExt;

const VERSION: &str = "1";
const MAX_PIECE: u64 = 1 << 20;
const MAX_NAME: u64 = 512;
const MAX_MANIFEST: u64 = 16 << 20;

/// The command that writes the stream.
#[derive(Clone, Copy)]
pub enum StreamKind {
    Export,
    Backup,
}

impl StreamKind {
    fn word(self) -> &'static str {
        match self {
            Self::Export => "export",
            Self::Backup => "backup",
        }
    }
}

/// Lists the pieces of a file that are not holes, each as its offset and length.
fn pieces(file: &File) -> Result<Vec<(u64, u64)>> {
    let mut pieces = Vec::new();
    let mut end = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(pieces),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        pieces.extend((start..end).step_by(MAX_PIECE.try_into()?).map(|at| (at, MAX_PIECE.min(end - at))));
    }
}

fn read_piece(file: &File, (at, size): (u64, u64)) -> Result<Vec<u8>> {
    let mut piece = vec![0; size.try_into()?];
    file.read_exact_at(&mut piece, at)?;
    Ok(piece)
}

/// Compares two files, without reading what is a hole in both.
pub fn have_same_bytes(a: &File, b: &File) -> Result<bool> {
    if a.metadata()?.len() != b.metadata()?.len() {
        return Ok(false);
    }
    let pieces: BTreeSet<_> = pieces(a)?.into_iter().chain(pieces(b)?).collect();
    for piece in pieces {
        if read_piece(a, piece)? != read_piece(b, piece)? {
            return Ok(false);
        }
    }
    Ok(true)
}

pub struct Writer<W> {
    out: W,
    hash: Sha256,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W, kind: StreamKind, manifest: &str) -> Result<Self> {
        let mut writer = Self { out, hash: Sha256::new() };
        writer.put(format!("brood-{} {VERSION}\n{manifest}\n", kind.word()).as_bytes())?;
        Ok(writer)
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.hash.update(bytes);
        Ok(self.out.write_all(bytes)?)
    }

    pub fn name(&mut self, name: &str) -> Result<()> {
        self.put(format!("{name}\n").as_bytes())
    }

    pub fn file(&mut self, file: &File) -> Result<()> {
        let length = file.metadata()?.len();
        self.put(&length.to_le_bytes())?;
        for (at, size) in pieces(file)? {
            self.pieces(at, &read_piece(file, (at, size))?)?;
        }
        self.end_file(length)
    }

    /// Writes a base and its diffs as the one file that they stand for.
    pub fn memory(&mut self, memory: &SavedMemory) -> Result<()> {
        let length = (memory.page_count() * PAGE) as u64;
        self.put(&length.to_le_bytes())?;
        memory.flatten(|at, bytes| self.pieces(at, bytes))?;
        self.end_file(length)
    }

    fn pieces(&mut self, mut at: u64, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(MAX_PIECE.try_into()?) {
            let size = piece.len() as u64;
            self.put([at, size].map(u64::to_le_bytes).as_flattened())?;
            self.put(piece)?;
            at += size;
        }
        Ok(())
    }

    fn end_file(&mut self, length: u64) -> Result<()> {
        self.put([length, 0].map(u64::to_le_bytes).as_flattened())?;
        self.put(&self.hash.clone().finalize())?;
        Ok(self.out.flush()?)
    }
}

/// Refuses the stream unless the condition holds. That is the stream's fault, and not the host's.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            refuse!(BadRequest, $($message)+);
        }
    };
}

pub struct Reader<R> {
    source: R,
    hash: Sha256,
}

impl<R: BufRead> Reader<R> {
    /// Reads the stream's head, and returns its manifest too. The first file's checksum covers that.
    pub fn new(source: R, kind: StreamKind) -> Result<(Self, Vec<u8>)> {
        let mut reader = Self { source, hash: Sha256::new() };
        let first = reader.line(32)?;
        let magic = format!("brood-{} ", kind.word());
        let version = first.strip_prefix(magic.as_bytes()).unwrap_or_default().trim_ascii_end();
        require!(!version.is_empty(), "it is not a file from `brood {}`", kind.word());
        require!(
            version == VERSION.as_bytes(),
            "it has version {}, from a later release of brood",
            version.escape_ascii()
        );
        let manifest = reader.line(MAX_MANIFEST)?;
        require!(manifest.ends_with(b"\n"), "its manifest is cut short, or over {MAX_MANIFEST} bytes");
        Ok((reader, manifest))
    }

    pub fn name(&mut self) -> Result<String> {
        let line = self.line(MAX_NAME)?;
        let name = line.strip_suffix(b"\n").and_then(|name| str::from_utf8(name).ok());
        Ok(name.ok_or_else(|| Error::bad_request("it is cut short or corrupt"))?.into())
    }

    fn line(&mut self, limit: u64) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        (&mut self.source).take(limit).read_until(b'\n', &mut line).map_err(cut_short)?;
        self.hash.update(&line);
        Ok(line)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.source.read_exact(bytes).map_err(cut_short)?;
        self.hash.update(bytes);
        Ok(())
    }

    fn number(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads the next file into an empty one. `admit` sees each piece with its offset, before it is written.
    pub fn file(
        &mut self,
        file: &File,
        limit: u64,
        mut admit: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let length = self.number()?;
        require!(length <= limit, "a file in it has {length} bytes, over its limit of {limit}");
        file.set_len(length)?;
        let mut end = 0;
        let mut piece = Vec::new();
        loop {
            let at = self.number()?;
            let size = self.number()?;
            require!((end..=length).contains(&at) && size <= MAX_PIECE.min(length - at), "it is corrupt");
            if size == 0 {
                break;
            }
            piece.resize(size.try_into()?, 0);
            self.fill(&mut piece)?;
            admit(at, &piece)?;
            file.write_all_at(&piece, at).context("cannot store it")?;
            end = at + size;
        }
        let expected = self.hash.clone().finalize();
        let mut found = [0; 32];
        self.fill(&mut found)?;
        require!(found == *expected, "it is corrupt: a checksum is wrong");
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        require!(self.source.fill_buf().map_err(cut_short)?.is_empty(), "it goes on after its last file");
        Ok(())
    }
}

fn cut_short(error: std::io::Error) -> Error {
    Error::bad_request(format!("it is cut short: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::MetadataExt;

    fn exported(file: &File) -> Vec<u8> {
        let mut bytes = Vec::new();
        Writer::new(&mut bytes, StreamKind::Export, "{}").unwrap().file(file).unwrap();
        bytes
    }

    fn import(bytes: &[u8], limit: u64) -> Result<File> {
        let (mut reader, manifest) = Reader::new(bytes, StreamKind::Export)?;
        let file = tempfile::tempfile()?;
        reader.file(&file, limit, |_, _| Ok(()))?;
        assert_eq!(manifest, b"{}\n");
        reader.finish()?;
        Ok(file)
    }

    #[test]
    fn a_file_keeps_its_bytes_and_its_holes() {
        let source = tempfile::tempfile().unwrap();
        let long = vec![7; 3 << 20];
        source.write_all_at(&long, 64 << 20).unwrap();
        source.set_len(1 << 30).unwrap();
        let copy = import(&exported(&source), 1 << 30).unwrap();
        let mut found = vec![0; long.len()];
        copy.read_exact_at(&mut found, 64 << 20).unwrap();
        let about = copy.metadata().unwrap();
        assert!(found == long && about.len() == 1 << 30 && about.blocks() < 1 << 14);
        assert!(
            import(&exported(&source), (1 << 30) - 1).unwrap_err().to_string().contains("over its limit")
        );
    }

    #[test]
    fn version_1_stays_readable() {
        let mut bytes = b"brood-export 1\n{}\n".to_vec();
        bytes.extend([5u64, 3, 2].map(u64::to_le_bytes).as_flattened());
        bytes.extend(b"hi");
        bytes.extend([5u64, 0].map(u64::to_le_bytes).as_flattened());
        bytes.extend(Sha256::digest(&bytes));
        assert_eq!(std::io::read_to_string(import(&bytes, 5).unwrap()).unwrap(), "\0\0\0hi");
    }

    #[test]
    fn every_truncation_and_changed_byte_is_the_streams_fault() {
        let source = tempfile::tempfile().unwrap();
        source.write_all_at(b"some bytes", 0).unwrap();
        let whole = exported(&source);
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 0x55;
            for bytes in [&whole[..at], &changed, &[&whole, &b"x"[..]].concat()] {
                assert!(import(bytes, 1 << 20).unwrap_err().code == brood_api::ErrorCode::BadRequest, "{at}");
            }
        }
    }
}
