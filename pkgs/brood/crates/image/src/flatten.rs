//! Applying layers to a tree, with the contents of its files set aside, and the check against each layer's digest.

use crate::layer::{BUFFER, Bounded, MAX_UNPACKED_BYTES, allowance, decompress, for_each_item, too_large};
use crate::tree::{Change, Content, Tree};
use anyhow::{Result, ensure};
use brood_wire::parcel::{self, Item};
use sha2::Digest;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read};
use std::path::Path;
use tar::EntryType;

pub struct Flattener {
    tree: Tree,
    contents: BufWriter<File>,
    contents_length: u64,
    allowance: u64,
}

impl Flattener {
    pub fn new(scratch: &Path) -> Result<Self> {
        let contents = BufWriter::with_capacity(BUFFER, tempfile::tempfile_in(scratch)?);
        Ok(Self { tree: Tree::new(), contents, contents_length: 0, allowance: MAX_UNPACKED_BYTES })
    }

    /// For layers of this size together.
    pub fn expecting(self, packed: u64) -> Self {
        Self { allowance: allowance(packed), ..self }
    }

    /// For files that are no image's layers.
    pub fn without_whiteouts(mut self) -> Self {
        self.tree.has_whiteouts = false;
        self
    }

    pub fn apply(&mut self, blob: impl Read + 'static, diff_id: &str) -> Result<()> {
        let (stream, _) = decompress(BufReader::with_capacity(BUFFER, blob))?;
        let mut stream = Bounded::new(stream, self.allowance);
        self.tree.begin_layer();
        // umoci leaves out the padding after a layer's last file. The digest still shows a real cut.
        let padded = (&mut stream).chain(io::repeat(0).take(511 + 1024));
        for_each_item(padded, |item, bytes| self.add(item, bytes))?;
        io::copy(&mut stream, &mut io::sink())?;
        self.allowance = stream.left;
        ensure!(
            hex::encode(stream.hash.finalize()) == diff_id,
            "it is truncated or altered: its digest is not {diff_id}"
        );
        Ok(())
    }

    pub fn add(&mut self, Item { path, content, attributes, .. }: Item, bytes: &mut dyn Read) -> Result<()> {
        let content = match content {
            parcel::Content::Folder => return self.tree.apply(&path, Change::Folder(attributes)),
            parcel::Content::HardLink(first) => return self.tree.apply(&path, Change::HardLink(first)),
            parcel::Content::File { size } => {
                ensure!(size <= self.allowance, too_large());
                ensure!(io::copy(bytes, &mut self.contents)? == size, "it is truncated");
                self.contents_length += size;
                Content::File { offset: self.contents_length - size, size }
            }
            parcel::Content::Symlink(target) => Content::Symlink(target),
            parcel::Content::Fifo => Content::Special { kind: EntryType::Fifo, major: 0, minor: 0 },
            parcel::Content::Device { is_block, major, minor } => Content::Special {
                kind: if is_block { EntryType::Block } else { EntryType::Char },
                major,
                minor,
            },
        };
        self.tree.apply(&path, Change::Leaf(attributes, content))
    }

    /// The tree, and the file that its contents' offsets refer to.
    pub fn finish(self) -> Result<(Tree, File)> {
        Ok((self.tree, self.contents.into_inner()?))
    }
}
