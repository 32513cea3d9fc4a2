//! Describing a file or a tree, with whole paths and the names of owners.

use super::files::describe;
use super::stream::send;
use crate::user::names;
use brood_wire::task::Surveyed;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Result, Write};
use std::path::Path;

/// It follows no link below `path`. The daemon ends it when it has had enough.
pub fn survey(path: &str, depth: u32, out: &mut File) -> Result<()> {
    let root = std::path::absolute(path)?;
    let users = names("/etc/passwd");
    let groups = names("/etc/group");
    let name =
        |known: &BTreeMap<u32, String>, id: u32| known.get(&id).cloned().unwrap_or_else(|| id.to_string());
    let look = |path: &Path| {
        describe(path, false).map(|about| Surveyed {
            path: path.to_string_lossy().into(),
            leads_to: about.target.as_ref().and_then(|_| Some(describe(path, true).ok()?.kind)),
            owner: name(&users, about.uid),
            group: name(&groups, about.gid),
            about,
        })
    };
    if depth == 0 {
        return send(out, &look(&root)?);
    }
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
