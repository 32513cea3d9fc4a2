//! Root disks for a Dockerfile's build: of its context, and of the files that its last step left.

use crate::bundle::Blob;
use crate::cancel::WhileWanted;
use crate::erofs::{self, Target};
use crate::flatten::Flattener;
use crate::layer::{BUFFER, Bounded, allowance, decompress, for_each_item, is_kept_xattr};
use crate::tree::MAX_PATH_BYTES;
use anyhow::{Context, Result, ensure};
use brood_wire::parcel::{self, Content, Item};
use std::fs::File;
use std::io::{self, BufReader};
use std::sync::Weak;

/// The folder of a context's disk that has its files, away from those that a guest makes as it boots.
pub const CONTEXT_FOLDER: &str = "context";

/// Reads the file from its start, whatever its offset.
pub fn reader(file: &File, wanted: &Weak<()>) -> io::Result<BufReader<WhileWanted<Blob>>> {
    let all = Blob::new(file, 0, file.metadata()?.len())?;
    Ok(BufReader::with_capacity(BUFFER, WhileWanted::new(all, wanted)))
}

impl Target<'_> {
    /// Returns the hash of the archive's files, less their times.
    pub fn write_context(&self, tar: Option<&File>) -> Result<String> {
        let mut flattener = Flattener::new(self.scratch)?.without_whiteouts();
        if let Some(tar) = tar {
            let (stream, _) = decompress(reader(tar, self.wanted)?)?;
            let stream = Bounded::new(stream, allowance(tar.metadata()?.len()));
            for_each_item(stream, |item, bytes| flattener.add(item, bytes))?;
        }
        let (mut tree, contents) = flattener.finish()?;
        tree.nest(CONTEXT_FOLDER);
        erofs::write(&tree, &contents, self)?;
        Ok(erofs::digest(&tree, &contents)?)
    }

    /// Writes the files of a parcel, which a guest made and so is not trusted.
    pub fn write_parcel(&self, parcel: &File) -> Result<()> {
        let mut flattener = Flattener::new(self.scratch)?.without_whiteouts();
        parcel::read(reader(parcel, self.wanted)?, |item, bytes| {
            let item = vet(item)?;
            let path = item.path.escape_ascii().to_string();
            flattener.add(item, bytes).context(path)
        })?;
        let (tree, contents) = flattener.finish()?;
        erofs::write(&tree, &contents, self)
    }
}

/// Holds a guest's item to what an entry of a layer can be.
fn vet(mut item: Item) -> Result<Item> {
    let link = match &item.content {
        Content::Symlink(link) | Content::HardLink(link) => Some(link),
        _ => None,
    };
    for name in link.into_iter().chain([&item.path]) {
        ensure!(
            (1..=MAX_PATH_BYTES).contains(&name.len()) && !name.contains(&0),
            "a path is empty, has a NUL, or is over {MAX_PATH_BYTES} bytes"
        );
    }
    item.attributes.mode &= 0o7777;
    // Either character would end the name early in a PAX record.
    item.attributes.xattrs.retain(|name, _| is_kept_xattr(name) && !name.contains(['=', '\0']));
    Ok(item)
}

#[test]
fn a_guest_cannot_say_what_a_layer_could_not() {
    let item = |path: &[u8], content| {
        let xattrs =
            ["user.kept", "user.a=b", "trusted.overlay.opaque"].map(|name| (name.into(), Vec::new())).into();
        let attributes = parcel::Attributes { mode: u32::MAX, xattrs, ..Default::default() };
        vet(Item { path: path.into(), is_source: false, content, attributes })
    };
    let attributes = item(b"a", Content::Folder).unwrap().attributes;
    assert_eq!(
        (attributes.mode, Vec::from_iter(attributes.xattrs.into_keys())),
        (0o7777, vec!["user.kept".into()])
    );
    for bad in [&b""[..], b"a\0b", &[b'a'; MAX_PATH_BYTES + 1]] {
        assert!(item(bad, Content::Folder).is_err() && item(b"a", Content::Symlink(bad.into())).is_err());
    }
}
