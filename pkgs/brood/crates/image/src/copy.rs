//! What COPY and ADD do to their sources between the guest that has them and the one that gets them.

use crate::built::reader;
use crate::bundle::Blob;
use crate::layer::{BUFFER, Bounded, allowance, decompress, for_each_item};
use crate::tree::{climbs_out, components};
use anyhow::{Context, Result, ensure};
use brood_wire::frame;
use brood_wire::parcel::{self, Attributes, Content, Item};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read};
use std::path::Path;
use std::sync::Weak;
use std::time::UNIX_EPOCH;

/// For an xz stream's dictionary. Its strongest preset takes 64 MiB.
const MAX_XZ_KIB: u32 = 80 << 10;

/// Makes the parcel that a step places.
pub struct Packer<'a> {
    out: BufWriter<File>,
    hash: Sha256,
    /// How many more bytes it may have.
    room: u64,
    items: u64,
    sources: u64,
    scratch: &'a Path,
}

pub struct Packed {
    pub parcel: File,
    /// Of all but the files' times, in hex.
    pub digest: String,
    pub items: u64,
    /// The items that were themselves sources, and not found inside one.
    pub sources: u64,
}

#[derive(Clone, Copy)]
pub struct Treatment {
    /// As for the context, whose owners mean nothing in an image.
    pub as_root: bool,
    /// A source that is a tar gives its files instead, with their owners.
    pub unpack: bool,
}

impl<'a> Packer<'a> {
    pub fn new(scratch: &'a Path, room: u64) -> Result<Self> {
        let out = BufWriter::with_capacity(BUFFER, tempfile::tempfile_in(scratch)?);
        Ok(Self { out, hash: Sha256::new(), room, items: 0, sources: 0, scratch })
    }

    pub fn add_parcel(&mut self, parcel: &File, treatment: Treatment, wanted: &Weak<()>) -> Result<()> {
        // One for all its archives, or many small ones could each be a bomb.
        let mut left = allowance(parcel.metadata()?.len());
        parcel::read(reader(parcel, wanted)?, |mut item, bytes| {
            if treatment.as_root {
                item.attributes.uid = 0;
                item.attributes.gid = 0;
            }
            if !(treatment.unpack && item.is_source) {
                return self.add(&item, bytes);
            }
            // Only its unpacked start shows whether it is a tar, and if not, its own bytes are needed again.
            let mut file = tempfile::tempfile_in(self.scratch)?;
            let size = io::copy(bytes, &mut file)?;
            let Some(tar) = open_tar(reader(&file, wanted)?) else {
                return self.add(&item, &mut Blob::new(&file, 0, size)?);
            };
            let mut tar = Bounded::new(tar, left);
            self.unpack(&mut tar).with_context(|| format!("cannot unpack {}", item.path.escape_ascii()))?;
            left = tar.left;
            Ok(())
        })
    }

    /// A here-document.
    pub fn add_text(&mut self, name: &str, text: &str) -> Result<()> {
        let attributes =
            Attributes { mode: 0o644, mtime: UNIX_EPOCH.elapsed()?.as_secs(), ..Attributes::default() };
        let content = Content::File { size: text.len() as u64 };
        self.add(&Item { path: name.into(), is_source: true, content, attributes }, &mut text.as_bytes())
    }

    fn unpack(&mut self, tar: impl Read) -> Result<()> {
        for_each_item(tar, |mut item, bytes| {
            let link = if let Content::HardLink(first) = &mut item.content { Some(first) } else { None };
            for path in link.into_iter().chain([&mut item.path]) {
                ensure!(!climbs_out(path), "its path escapes the destination");
                *path = components(path).join(&b'/');
            }
            if item.path.is_empty() { Ok(()) } else { self.add(&item, bytes) }
        })
    }

    fn add(&mut self, item: &Item, bytes: &mut dyn Read) -> Result<()> {
        let mut timeless = item.clone();
        timeless.attributes.mtime = 0;
        let record = frame::encode(&timeless);
        self.room = (self.room.checked_sub(item.size().saturating_add(record.len() as u64)))
            .context("the files are larger than the build's disk; raise its disk_mib")?;
        let mut bytes = Bounded::new(bytes, item.size());
        parcel::write(&mut self.out, item, &mut bytes)?;
        self.hash.update(record);
        self.hash.update(bytes.hash.finalize());
        self.items += 1;
        self.sources += u64::from(item.is_source);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Packed> {
        parcel::finish(&mut self.out)?;
        let digest = hex::encode(self.hash.finalize());
        let items = self.items;
        let sources = self.sources;
        Ok(Packed { parcel: self.out.into_inner()?, digest, items, sources })
    }
}

/// The uncompressed tar, if it is one. Like Docker, this goes by the content and not by the name.
fn open_tar(mut file: BufReader<impl Read + 'static>) -> Option<impl Read> {
    let mut stream: Box<dyn Read> = match file.fill_buf().ok()? {
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(file, true, MAX_XZ_KIB))
        }
        _ => decompress(file).ok()?.0,
    };
    let mut first = [0; 512];
    stream.read_exact(&mut first).ok()?;
    let header = tar::Header::from_byte_slice(&first);
    let mut summed = tar::Header::from_byte_slice(&first).clone();
    summed.set_cksum();
    (header.cksum().ok()? == summed.cksum().ok()?).then(|| io::Cursor::new(first).chain(stream))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::layer;
    use std::sync::Arc;

    /// What ADD makes of one source.
    fn add(bytes: &[u8], mtime: u64, room: u64) -> Result<Packed> {
        let scratch = std::env::temp_dir();
        let mut source = tempfile::tempfile()?;
        let wanted = Arc::new(());
        let content = Content::File { size: bytes.len() as u64 };
        let attributes = Attributes { mtime, ..Attributes::default() };
        parcel::write(
            &mut source,
            &Item { path: "source".into(), is_source: true, content, attributes },
            &mut &*bytes,
        )?;
        parcel::finish(&mut source)?;
        let mut packer = Packer::new(&scratch, room)?;
        packer.add_parcel(&source, Treatment { as_root: true, unpack: true }, &Arc::downgrade(&wanted))?;
        packer.finish()
    }

    #[test]
    fn the_digest_follows_the_content_and_not_the_time() {
        let digest = |bytes, mtime| add(bytes, mtime, 1 << 20).unwrap().digest;
        assert_eq!(digest(b"one", 1), digest(b"one", 2));
        assert_ne!(digest(b"one", 1), digest(b"two", 1));
    }

    #[test]
    fn an_archive_may_neither_escape_nor_outgrow_the_disk() {
        let refusal = |bytes: &[u8]| format!("{:#}", add(bytes, 0, 1 << 20).err().unwrap());
        assert!(refusal(&layer("a/../../b=1")).contains("escapes the destination"));
        assert!(refusal(&layer("a=>../b")).contains("escapes the destination"));
        let bomb = zstd::encode_all(&layer(&format!("a={}", "0".repeat(2 << 20)))[..], 1).unwrap();
        assert!(refusal(&bomb).contains("larger than the build's disk"));
        assert!(matches!(add(&layer("a=1"), 0, 1 << 20), Ok(Packed { items: 1, sources: 0, .. })));
    }
}
