//! The calls of `filesystem.Filesystem`, except for watches.

use super::connect::Message;
use super::messages::connect::Empty;
use super::messages::filesystem::{Entry, EntryKind, Listing, Move, OneEntry, PathRequest};
use super::visit::{Visit, from_home};
use crate::http::Answer;
use axum::{Extension, Json};
use brood_api::ErrorCode;
use brood_core::refuse;
use brood_wire::task::{Detailed, FileInfo, FileKind, Surveyed, Task};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// The protocol's timestamps end with the year 9999, and a guest may give a file any time.
const LAST_MS: u64 = 253_402_300_799_000;

pub fn is_folder(entry: &Surveyed) -> bool {
    entry.leads_to.unwrap_or(entry.about.kind) == FileKind::Directory
}

/// Returns text such as `drwxr-xr-x`. As in envd, a symbolic link starts with `L`.
fn permissions(kind: FileKind, mode: u32) -> String {
    let mut text = String::from(match kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        FileKind::File | FileKind::Other => '-',
    });
    for (index, letter) in "rwxrwxrwx".chars().enumerate() {
        let is_set = mode & (0o400 >> index) != 0;
        text.push(if is_set { letter } else { '-' });
    }
    text
}

pub fn describe(Detailed { entry, metadata }: Detailed) -> Entry {
    let Surveyed { path, about, leads_to, owner, group } = entry;
    let FileInfo { name, kind, size, mode, modified_ms, target, .. } = about;
    let modified_ms = u64::try_from(modified_ms).unwrap_or(0).min(LAST_MS);
    let modified = SystemTime::UNIX_EPOCH + Duration::from_millis(modified_ms);
    let folder = Path::new(&path).parent().unwrap_or(Path::new("/"));
    let symlink_target = target.map(|target| folder.join(target));
    Entry {
        name,
        kind: match leads_to.unwrap_or(kind) {
            FileKind::File => EntryKind::File,
            FileKind::Directory => EntryKind::Directory,
            FileKind::Symlink => EntryKind::Symlink,
            FileKind::Other => EntryKind::Unspecified,
        },
        path,
        size: size.min(i64::MAX.cast_unsigned()).to_string(),
        mode: mode & 0o777,
        permissions: permissions(kind, mode),
        owner,
        group,
        modified_time: humantime::format_rfc3339_millis(modified).to_string(),
        is_symlink: symlink_target.is_some(),
        symlink_target,
        metadata,
    }
}

async fn entry_at(visit: &Visit, path: &str) -> Answer<Json<OneEntry>> {
    let entry = describe(visit.examine_closely(path).await?);
    Ok(Json(OneEntry { entry }))
}

pub async fn stat(visit: Extension<Visit>, Message(request): Message<PathRequest>) -> Answer<Json<OneEntry>> {
    entry_at(&visit, &request.path).await
}

pub async fn list(visit: Extension<Visit>, Message(request): Message<PathRequest>) -> Answer<Json<Listing>> {
    let mut entries = visit.survey(&request.path, request.depth.max(1)).await?;
    entries.sort_by(|a, b| Path::new(&a.entry.path).cmp(Path::new(&b.entry.path)));
    Ok(Json(Listing { entries: entries.into_iter().map(describe).collect() }))
}

pub async fn make_folder(
    visit: Extension<Visit>,
    Message(PathRequest { path, .. }): Message<PathRequest>,
) -> Answer<Json<OneEntry>> {
    match visit.examine(&path).await {
        Ok(entry) if is_folder(&entry) => refuse!(Conflict, "the folder {path:?} exists already"),
        Err(error) if error.code != ErrorCode::NotFound => return Err(error.into()),
        _ => visit.perform(Task::MakeFolder(from_home(&path)?)).await?,
    }
    entry_at(&visit, &path).await
}

/// Moves a file or a folder, and makes the destination's folder if that is missing.
pub async fn rename(visit: Extension<Visit>, Message(request): Message<Move>) -> Answer<Json<OneEntry>> {
    let from = from_home(&request.source)?;
    let to = from_home(&request.destination)?;
    let task = Task::Move { from, to: to.clone() };
    if let Err(error) = visit.perform(task.clone()).await {
        let folder = match Path::new(&to).parent().and_then(Path::to_str) {
            Some(folder) if error.code == ErrorCode::NotFound => folder,
            _ => return Err(error.into()),
        };
        // The source may be what is missing, and then no folder must be left behind.
        visit.examine(&request.source).await?;
        visit.perform(Task::MakeFolder(folder.into())).await?;
        visit.perform(task).await?;
    }
    entry_at(&visit, &request.destination).await
}

/// A path that is missing counts as removed.
pub async fn remove(
    visit: Extension<Visit>,
    Message(PathRequest { path, .. }): Message<PathRequest>,
) -> Answer<Json<Empty>> {
    if path.is_empty() {
        refuse!(BadRequest, "the path to remove is empty");
    }
    let mut removal = visit.start(Task::Remove { path: from_home(&path)?, recursive: true }).await?;
    match removal.finish().await {
        Err(error) if error.code != ErrorCode::NotFound => Err(error.into()),
        _ => Ok(Json(Empty {})),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn describe(entry: Surveyed) -> Entry {
        super::describe(Detailed { entry, metadata: Default::default() })
    }

    fn file() -> Surveyed {
        let about = FileInfo {
            name: "b".into(),
            kind: FileKind::File,
            size: 12,
            mode: 0o4750,
            uid: 0,
            gid: 0,
            modified_ms: 1500,
            target: None,
        };
        Surveyed { path: "/a/b".into(), about, leads_to: None, owner: "user".into(), group: "staff".into() }
    }

    #[test]
    fn a_file_has_its_size_as_a_string_and_null_as_its_target() {
        let expected = json!({"entry": {
            "name": "b", "type": "FILE_TYPE_FILE", "path": "/a/b", "size": "12", "mode": 0o750,
            "permissions": "-rwxr-x---", "owner": "user", "group": "staff",
            "modifiedTime": "1970-01-01T00:00:01.500Z", "isSymlink": false, "symlinkTarget": null,
        }});
        assert_eq!(json!(OneEntry { entry: describe(file()) }), expected);
    }

    #[test]
    fn a_link_has_the_type_and_the_whole_path_of_its_target() {
        let mut link = file();
        link.about.kind = FileKind::Symlink;
        link.about.target = Some("c".into());
        link.leads_to = Some(FileKind::Directory);
        let entry = json!(describe(link));
        assert_eq!(entry["type"], "FILE_TYPE_DIRECTORY");
        assert_eq!(entry["permissions"], "Lrwxr-x---");
        assert_eq!(entry["isSymlink"], true);
        assert_eq!(entry["symlinkTarget"], "/a/c");
    }

    #[test]
    fn a_guests_numbers_are_cut_to_what_the_protocol_can_hold() {
        let mut huge = file();
        huge.about.size = u64::MAX;
        huge.about.modified_ms = i64::MAX;
        let entry = describe(huge);
        assert_eq!(entry.size, "9223372036854775807");
        assert_eq!(entry.modified_time, "9999-12-31T23:59:59.000Z");
    }
}
