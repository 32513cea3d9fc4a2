//! The flattened file tree, and the OCI rules by which each layer changes it.

use anyhow::{Context, Result, bail, ensure};
pub use brood_wire::parcel::Attributes;
use std::collections::BTreeMap;
use std::rc::Rc;

const MAX_NODES: usize = 2_000_000;
/// Names, link targets and xattrs together.
const MAX_METADATA_BYTES: usize = 256 << 20;
pub const MAX_DEPTH: usize = 256;
pub const MAX_PATH_BYTES: usize = 4095;
pub const MAX_NAME_BYTES: usize = 255;
const MAX_SYMLINKS: usize = 40;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

#[derive(Debug)]
pub enum Content {
    File { offset: u64, size: u64 },
    Symlink(Vec<u8>),
    Special { kind: tar::EntryType, major: u32, minor: u32 },
}

pub enum Change {
    Folder(Attributes),
    Leaf(Attributes, Content),
    HardLink(Vec<u8>),
}

pub enum Node {
    Folder(Folder),
    /// Hard links share one.
    Leaf(Rc<(Attributes, Content)>),
}

pub struct Folder {
    pub attributes: Attributes,
    /// Each child with the last layer that wrote it or wrote below it.
    pub children: BTreeMap<Vec<u8>, (u32, Node)>,
    /// The last layer that hid all below it, so that repeating a whiteout costs nothing.
    cleared: u32,
}

pub struct Tree {
    pub root: Folder,
    /// Outside an image's layers, `.wh.` starts a name like any other.
    pub has_whiteouts: bool,
    layer: u32,
    nodes: usize,
    metadata_bytes: usize,
}

/// A path's names, taken from the root: `..` never leaves it.
pub fn components(path: &[u8]) -> Vec<&[u8]> {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop(),
            name => names.push(name),
        }
    }
    names
}

/// Whether `..` would take the path out of the root.
pub fn climbs_out(path: &[u8]) -> bool {
    let step = |depth: usize, name: &[u8]| match name {
        b"" | b"." => Some(depth),
        b".." => depth.checked_sub(1),
        _ => Some(depth + 1),
    };
    path.split(|byte| *byte == b'/').try_fold(0, step).is_none()
}

impl Folder {
    /// For a parent that a layer uses without listing it.
    fn implied() -> Self {
        let attributes = Attributes { mode: 0o755, ..Attributes::default() };
        Self { attributes, children: BTreeMap::new(), cleared: 0 }
    }

    /// Removes a child as lower layers had it. A whiteout never hides what its own layer wrote.
    fn hide(&mut self, name: &[u8], layer: u32) {
        match self.children.get_mut(name) {
            Some((written, _)) if *written < layer => _ = self.children.remove(name),
            Some((_, Node::Folder(folder))) => folder.hide_all(layer),
            _ => {}
        }
    }

    fn hide_all(&mut self, layer: u32) {
        if std::mem::replace(&mut self.cleared, layer) == layer {
            return;
        }
        self.children.retain(|_, (written, node)| {
            if let (true, Node::Folder(folder)) = (*written == layer, node) {
                folder.hide_all(layer);
            }
            *written == layer
        });
    }
}

impl Tree {
    pub fn new() -> Self {
        Self { root: Folder::implied(), has_whiteouts: true, layer: 0, nodes: 0, metadata_bytes: 0 }
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Moves all of it into a folder of this name.
    pub fn nest(&mut self, name: &str) {
        let old = std::mem::replace(&mut self.root, Folder::implied());
        self.root.children.insert(name.into(), (self.layer, Node::Folder(old)));
    }

    pub fn apply(&mut self, path: &[u8], change: Change) -> Result<()> {
        self.charge(&change)?;
        ensure!(!climbs_out(path), "its path escapes the root");
        let names = components(path);
        let Some((&name, parents)) = names.split_last() else {
            // As in Docker, the root is 0755 and root's whatever a layer says.
            ensure!(matches!(change, Change::Folder(_)), "the root must be a folder");
            return Ok(());
        };
        // AUFS kept its own bookkeeping below such names.
        if self.has_whiteouts && parents.iter().any(|parent| parent.starts_with(WHITEOUT)) {
            return Ok(());
        }
        let parents = self.resolve(parents)?;
        let layer = self.layer;
        // Links can make a path much longer than it was written.
        let length = parents.iter().map(|parent| parent.len() + 1).sum::<usize>() + name.len();
        ensure!(length <= MAX_PATH_BYTES, "its path comes to over {MAX_PATH_BYTES} bytes");
        self.metadata_bytes += length;
        if let Some(hidden) = name.strip_prefix(WHITEOUT).filter(|_| self.has_whiteouts) {
            if parents.is_empty() || matches!(self.find(&parents), Some(Node::Folder(_))) {
                let folder = self.enter(&parents)?;
                if name == OPAQUE { folder.hide_all(layer) } else { folder.hide(hidden, layer) }
            }
            return Ok(());
        }
        ensure!(name.len() <= MAX_NAME_BYTES, "its name is over {MAX_NAME_BYTES} bytes");
        let node = match change {
            Change::Leaf(attributes, content) => Node::Leaf(Rc::new((attributes, content))),
            Change::HardLink(target) => Node::Leaf(self.link_target(&target)?),
            // A folder over a folder merges with it. Anything else replaces what was there.
            Change::Folder(attributes) => match self.enter(&parents)?.children.remove(name) {
                Some((_, Node::Folder(old))) => Node::Folder(Folder { attributes, ..old }),
                _ => Node::Folder(Folder { attributes, ..Folder::implied() }),
            },
        };
        self.enter(&parents)?.children.insert(name.into(), (layer, node));
        Ok(())
    }

    fn charge(&mut self, change: &Change) -> Result<()> {
        self.nodes += 1;

        if let Change::Folder(attributes) | Change::Leaf(attributes, _) = change {
            self.metadata_bytes +=
                attributes.xattrs.iter().map(|(name, value)| 64 + name.len() + value.len()).sum::<usize>();
        }
        if let Change::Leaf(_, Content::Symlink(target)) = change {
            self.metadata_bytes += target.len();
        }
        ensure!(self.nodes <= MAX_NODES, "the image has more than {MAX_NODES} files");
        ensure!(
            self.metadata_bytes <= MAX_METADATA_BYTES,
            "the image's names and xattrs are over {MAX_METADATA_BYTES} bytes"
        );
        Ok(())
    }

    fn link_target(&self, target: &[u8]) -> Result<Rc<(Attributes, Content)>> {
        ensure!(
            !climbs_out(target),
            "it is a hard link to {}, which escapes the root",
            target.escape_ascii()
        );
        let mut names = components(target);
        let name = names.pop().unwrap_or_default();
        let mut path = self.resolve(&names)?;
        path.push(name.into());
        match self.find(&path) {
            Some(Node::Leaf(inode)) => Ok(inode.clone()),
            _ => bail!("it is a hard link to {}, which is not a file of the image", target.escape_ascii()),
        }
    }

    fn find(&self, path: &[Vec<u8>]) -> Option<&Node> {
        let (first, rest) = path.split_first()?;
        rest.iter().try_fold(&self.root.children.get(first)?.1, |node, name| match node {
            Node::Folder(folder) => Some(&folder.children.get(name)?.1),
            Node::Leaf(_) => None,
        })
    }

    /// Follows symbolic links as the guest would, so `lib/x` lands in `usr/lib` when `lib` links there.
    fn resolve(&self, names: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
        let mut pending: Vec<&[u8]> = names.iter().rev().copied().collect();
        // Each name on the way, with its folder if that exists.
        let mut path: Vec<(&[u8], Option<&Folder>)> = Vec::new();
        let mut followed = 0;
        let mut walked = 0;
        while let Some(name) = pending.pop() {
            let here = path.last().map_or(Some(&self.root), |(_, folder)| *folder);
            match (name, here.and_then(|folder| folder.children.get(name))) {
                (b"" | b".", _) => {}
                (b"..", _) => _ = path.pop(),
                (_, Some((_, Node::Folder(folder)))) => path.push((name, Some(folder))),
                (_, Some((_, Node::Leaf(inode)))) if let Content::Symlink(target) = &inode.1 => {
                    followed += 1;
                    walked += target.len();
                    ensure!(
                        followed <= MAX_SYMLINKS && walked <= 2 * MAX_PATH_BYTES,
                        "its path goes through a loop or a maze of symbolic links"
                    );
                    if target.starts_with(b"/") {
                        path.clear();
                    }
                    pending.extend(target.rsplit(|byte| *byte == b'/'));
                }
                _ => path.push((name, None)),
            }
            ensure!(path.len() < MAX_DEPTH, "it lies more than {MAX_DEPTH} folders deep");
            ensure!(name.len() <= MAX_NAME_BYTES, "a name in its path is over {MAX_NAME_BYTES} bytes");
        }
        Ok(path.into_iter().map(|(name, _)| name.into()).collect())
    }

    /// The folder at a resolved path, made if need be and marked as written by this layer.
    fn enter(&mut self, path: &[Vec<u8>]) -> Result<&mut Folder> {
        let mut folder = &mut self.root;
        for name in path {
            let (written, node) = folder.children.entry(name.clone()).or_insert_with(|| {
                self.nodes += 1;
                self.metadata_bytes += name.len();
                (0, Node::Folder(Folder::implied()))
            });
            *written = self.layer;
            let child = if let Node::Folder(child) = node { Some(child) } else { None };
            folder = child.with_context(|| format!("{} in its path is not a folder", name.escape_ascii()))?;
        }
        Ok(folder)
    }
}
