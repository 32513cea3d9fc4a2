//! Works out where a copy goes, from its two paths and from what is at the destination.

use anyhow::{Result, bail};

/// A path's folder and its last name. One that ends in `.` or `..`, or is `/`, has no name.
/// `Path` cannot do this, because it overlooks a final `/.`.
pub fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let path = &path[..=path.iter().rposition(|byte| *byte != b'/')?];
    let (folder, name) =
        path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1));
    (!matches!(name, b"." | b"..")).then_some((if folder.is_empty() { b"." } else { folder }, name))
}

/// What is at the destination's path.
#[derive(Clone, Copy)]
pub enum Found {
    Nothing,
    Folder,
    File,
}

/// Where the source goes: into a folder that must exist, under a name. With no name, its contents go there.
#[derive(Debug, PartialEq)]
pub struct Placement<'a> {
    pub folder: &'a [u8],
    pub name: Option<&'a [u8]>,
}

pub fn place<'a>(
    source: &'a [u8],
    is_folder: bool,
    destination: &'a [u8],
    found: Found,
) -> Result<Placement<'a>> {
    match (found, split(destination)) {
        (Found::Folder, _) => {
            Ok(Placement { folder: destination, name: split(source).map(|(_, name)| name) })
        }
        (Found::File, _) if is_folder => bail!("a folder cannot replace a file"),
        (_, Some((folder, name))) if is_folder || !destination.ends_with(b"/") => {
            Ok(Placement { folder, name: Some(name) })
        }
        _ => bail!("the destination folder does not exist"),
    }
}
