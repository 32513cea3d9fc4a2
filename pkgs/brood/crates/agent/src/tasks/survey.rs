//! Describing a file or a tree, with whole paths and the names of owners.

use super::files::describe;
use super::metadata;
use super::stream::send;
use crate::user::names;
use brood_wire::task::{Detailed, Surveyed};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Result, Write};
use std::path::{Path, PathBuf};

/// The names of the sandbox's users and groups.
pub struct Owners {
    users: BTreeMap<u32, String>,
    groups: BTreeMap<u32, String>,
}

impl Owners {
    pub fn read() -> Self {
        Self { users: names("/etc/passwd"), groups: names("/etc/group") }
    }

    pub fn look_at(&self, path: &Path) -> Result<Surveyed> {
        let name = |known: &BTreeMap<u32, String>, id: u32| {
            known.get(&id).cloned().unwrap_or_else(|| id.to_string())
        };
        let about = describe(path, false)?;
        Ok(Surveyed {
            path: path.to_string_lossy().into(),
            leads_to: about.target.as_ref().and_then(|_| Some(describe(path, true).ok()?.kind)),
            owner: name(&self.users, about.uid),
            group: name(&self.groups, about.gid),
            about,
        })
    }

    pub fn look_closely_at(&self, path: &Path) -> Result<Detailed> {
        Ok(Detailed { entry: self.look_at(path)?, metadata: metadata::read(path) })
    }
}

/// It follows no link below `path`. The daemon ends it when it has had enough.
pub fn survey<Record: Serialize>(
    path: &str,
    depth: u32,
    make_record: fn(&Owners, &Path) -> Result<Record>,
    out: &mut File,
) -> Result<()> {
    let root = std::path::absolute(path)?;
    let owners = Owners::read();
    let look = |path: &Path| make_record(&owners, path);
    if depth == 0 {
        return send(out, &look(&root)?);
    }
    send_tree(root, depth, look, out)
}

/// Sends a record for each entry down to `depth` levels below `root`. It follows no link there, and the daemon ends it
/// when it has had enough.
pub fn send_tree<Record: Serialize>(
    root: PathBuf,
    depth: u32,
    look: impl Fn(&Path) -> Result<Record>,
    out: &mut impl Write,
) -> Result<()> {
    let mut out = BufWriter::new(out);
    let mut pending = vec![(root, 1)];
    while let Some((folder, level)) = pending.pop() {
        let entries = match fs::read_dir(folder) {
            Err(error) if level > 1 && error.kind() == ErrorKind::NotFound => continue,
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            match look(&entry.path()) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                surveyed => send(&mut out, &surveyed?)?,
            }
            if level < depth && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                pending.push((entry.path(), level + 1));
            }
        }
    }
    out.flush()
}
