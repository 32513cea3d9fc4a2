//! Reading layers: compression, its bounds, and tar's extensions.

use crate::tree::MAX_PATH_BYTES;
use anyhow::{Context, Result, bail, ensure};
use brood_wire::parcel::{Attributes, Content, Item};
use sha2::{Digest, Sha256};
use std::io::{self, BufRead, Read};
use tar::{Entries, Entry, EntryType};

/// All layers together, uncompressed.
pub const MAX_UNPACKED_BYTES: u64 = 64 << 30;
/// Real images shrink by a factor of 2 to 10, but a small one may hold a large file of zeros.
const MAX_RATIO: u64 = 200;
const GRACE_BYTES: u64 = 256 << 20;
const MAX_EXTENSION_BYTES: u64 = 1 << 20;

pub const BUFFER: usize = 256 << 10;

/// How much may come out of so many packed bytes.
pub fn allowance(packed: u64) -> u64 {
    packed.saturating_mul(MAX_RATIO).saturating_add(GRACE_BYTES).min(MAX_UNPACKED_BYTES)
}

pub fn too_large() -> io::Error {
    let grace = GRACE_BYTES >> 20;
    let most = MAX_UNPACKED_BYTES >> 30;
    io::Error::other(format!(
        "it unpacks to over {grace} MiB plus {MAX_RATIO} times its packed size, as a decompression bomb does, or to over {most} GiB"
    ))
}

/// Goes by the first bytes, since media types often misname the compression. Says if there was any.
pub fn decompress(mut stream: impl BufRead + 'static) -> io::Result<(Box<dyn Read>, bool)> {
    Ok(match stream.fill_buf()? {
        [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(stream)), true),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            (Box::new(zstd::Decoder::with_buffer(stream)?), true)
        }
        _ => (Box::new(stream), false),
    })
}

/// Hashes what passes through, and fails past a limit.
pub struct Bounded<R> {
    stream: R,
    pub left: u64,
    pub hash: Sha256,
}

impl<R> Bounded<R> {
    pub fn new(stream: R, limit: u64) -> Self {
        Self { stream, left: limit, hash: Sha256::new() }
    }
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.left = self.left.checked_sub(length as u64).ok_or_else(too_large)?;
        self.hash.update(&buffer[..length]);
        Ok(length)
    }
}

/// An entry's names and PAX records, with the extension headers before it applied.
#[derive(Default)]
pub struct About {
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    records: Vec<(Vec<u8>, Vec<u8>)>,
}

impl About {
    /// The whole part of a numeric record.
    fn number(&self, key: &str) -> Result<Option<u64>> {
        let Some((_, value)) = self.records.iter().rfind(|(name, _)| name == key.as_bytes()) else {
            return Ok(None);
        };
        let whole = String::from_utf8_lossy(value).split('.').next().unwrap_or_default().parse::<i64>();
        Ok(Some(whole.with_context(|| format!("its {key} is not a number"))?.max(0).cast_unsigned()))
    }

    /// Each record is `LENGTH KEY=VALUE\n`.
    fn add_records(&mut self, mut bytes: &[u8]) -> Option<()> {
        while bytes.first().is_some_and(|byte| *byte != 0) {
            let space = bytes.iter().position(|byte| *byte == b' ')?;
            let (record, rest) =
                bytes.split_at_checked(str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
            let mut halves = record.get(space + 1..)?.strip_suffix(b"\n")?.splitn(2, |byte| *byte == b'=');
            match (halves.next()?, halves.next()?) {
                (b"path", value) => self.path = value.into(),
                (b"linkpath", value) => self.link = value.into(),
                (key, value) => self.records.push((key.into(), value.into())),
            }
            bytes = rest;
        }
        Some(())
    }
}

/// The tar crate can apply extension headers itself, but it reads them with no bound, and splits
/// records at newlines, which binary xattrs such as file capabilities contain.
pub fn for_each_entry<R: Read>(
    entries: Entries<R>,
    mut each: impl FnMut(&mut Entry<R>, About) -> Result<()>,
) -> Result<()> {
    let mut about = About::default();
    let mut extension_bytes = 0u64;
    for entry in entries.raw(true) {
        let mut entry = entry?;
        let kind = entry.header().entry_type();
        if kind.is_pax_local_extensions() || kind.is_gnu_longname() || kind.is_gnu_longlink() {
            extension_bytes = extension_bytes.saturating_add(entry.size());
            ensure!(
                extension_bytes <= MAX_EXTENSION_BYTES,
                "a file's headers are over {MAX_EXTENSION_BYTES} bytes"
            );
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            let text = || bytes.split(|byte| *byte == 0).next().unwrap_or_default().to_vec();
            match kind {
                EntryType::GNULongName => about.path = text(),
                EntryType::GNULongLink => about.link = text(),
                _ => about.add_records(&bytes).context("a PAX header is malformed")?,
            }
        } else if !kind.is_pax_global_extensions() {
            if about.path.is_empty() {
                about.path = entry.header().path_bytes().into();
            }
            if about.link.is_empty() {
                about.link = entry.header().link_name_bytes().unwrap_or_default().into();
            }
            for name in [&about.path, &about.link] {
                ensure!(name.len() <= MAX_PATH_BYTES, "a path is over the limit of {MAX_PATH_BYTES} bytes");
                ensure!(!name.contains(&0), "the path {} has a NUL in it", name.escape_ascii());
            }
            let sparse =
                kind.is_gnu_sparse() || about.records.iter().any(|(key, _)| key.starts_with(b"GNU.sparse."));
            let huge = about.number("size")?.is_some_and(|size| size != entry.size());
            ensure!(!sparse && !huge, "{} is a sparse file or is over 8 GiB", about.path.escape_ascii());
            each(&mut entry, std::mem::take(&mut about))?;
            extension_bytes = 0;
        }
    }
    Ok(())
}

/// What a tar entry is, apart from a file's bytes.
fn item(entry: &Entry<impl Read>, about: &About) -> Result<Item> {
    let header = entry.header();
    // Some writers leave a field blank for zero.
    let id = |key, field: io::Result<u64>| -> Result<u32> {
        about
            .number(key)?
            .or(field.ok())
            .unwrap_or(0)
            .try_into()
            .with_context(|| format!("its {key} is too large"))
    };
    let attributes = Attributes {
        mode: header.mode()? & 0o7777,
        uid: id("uid", header.uid())?,
        gid: id("gid", header.gid())?,
        mtime: about.number("mtime")?.or(header.mtime().ok()).unwrap_or(0),
        xattrs: (about.records.iter())
            .filter_map(|(key, value)| {
                Some((str::from_utf8(key).ok()?.strip_prefix("SCHILY.xattr.")?, value))
            })
            .filter(|(name, _)| is_kept_xattr(name))
            .map(|(name, value)| (name.to_owned(), value.clone()))
            .collect(),
    };
    let content = match header.entry_type() {
        EntryType::Directory => Content::Folder,
        EntryType::Regular if about.path.ends_with(b"/") => Content::Folder,
        EntryType::Link => Content::HardLink(about.link.clone()),
        EntryType::Regular | EntryType::Continuous => Content::File { size: entry.size() },
        EntryType::Symlink if !about.link.is_empty() => Content::Symlink(about.link.clone()),
        EntryType::Fifo => Content::Fifo,
        kind @ (EntryType::Char | EntryType::Block) => Content::Device {
            is_block: kind.is_block_special(),
            major: header.device_major()?.unwrap_or(0),
            minor: header.device_minor()?.unwrap_or(0),
        },
        kind => bail!("it is an unusable entry of type {kind:?}"),
    };
    Ok(Item { path: about.path.clone(), is_source: false, content, attributes })
}

/// Gives `each` the items of an uncompressed tar, and puts the path on its errors.
pub fn for_each_item(tar: impl Read, mut each: impl FnMut(Item, &mut dyn Read) -> Result<()>) -> Result<()> {
    for_each_entry(tar::Archive::new(tar).entries()?, |entry, about| {
        (item(entry, &about).and_then(|item| each(item, entry)))
            .with_context(|| about.path.escape_ascii().to_string())
    })
}

/// Those that Linux can store, less overlayfs' own, which would steer the guest's root.
pub fn is_kept_xattr(name: &str) -> bool {
    let storable = ["user.", "security.", "trusted."].iter().any(|space| name.starts_with(space))
        || ["system.posix_acl_access", "system.posix_acl_default"].contains(&name);
    storable && !name.starts_with("trusted.overlay.")
}
