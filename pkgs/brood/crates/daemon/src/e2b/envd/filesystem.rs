//! `filesystem.Filesystem`, but for watches.

use super::connect::Message;
use super::{Visit, from_home};
use crate::api::Answer;
use crate::error::{code_of, coded, refuse};
use anyhow::Result;
use axum::{Extension, Json};
use brood_api::ErrorCode;
use brood_wire::task::{FileInfo, FileKind, MAX_LISTED, Surveyed, Task};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// The last that a timestamp of the protocol can be, in the year 9999.
const LAST_MS: u64 = 253_402_300_799_000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Place {
    path: String,
    depth: u32,
}

impl Visit {
    pub async fn examine(&self, path: &str) -> Result<Surveyed> {
        let job = self.start(Task::Survey { path: from_home(path)?, depth: 0 }).await?;
        job.records(1).await?.pop().ok_or_else(|| coded(ErrorCode::GuestFailed, "the agent sent nothing"))
    }

    async fn perform(&self, task: Task) -> Result<()> {
        self.start(task).await?.finish().await
    }

    async fn entry(&self, path: &str) -> Answer<Json<Value>> {
        Ok(Json(json!({"entry": describe(self.examine(path).await?)})))
    }
}

pub fn is_folder(entry: &Surveyed) -> bool {
    entry.leads_to.unwrap_or(entry.about.kind) == FileKind::Directory
}

fn describe(Surveyed { path, about, leads_to, owner, group }: Surveyed) -> Value {
    let FileInfo { name, kind, size, mode, modified_ms, target, .. } = about;
    let modified =
        SystemTime::UNIX_EPOCH + Duration::from_millis(modified_ms.try_into().unwrap_or(0).min(LAST_MS));
    let sort = match kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        FileKind::File | FileKind::Other => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(at, letter)| if mode & (0o400 >> at) == 0 { '-' } else { letter });
    let folder = Path::new(&path).parent().unwrap_or(Path::new("/"));
    json!({
        "name": name,
        "type": match leads_to.unwrap_or(kind) {
            FileKind::File => "FILE_TYPE_FILE",
            FileKind::Directory => "FILE_TYPE_DIRECTORY",
            FileKind::Symlink => "FILE_TYPE_SYMLINK",
            FileKind::Other => "FILE_TYPE_UNSPECIFIED",
        },
        "path": path,
        "size": size.min(i64::MAX.cast_unsigned()).to_string(),
        "mode": mode & 0o777,
        "permissions": String::from_iter([sort].into_iter().chain(bits)),
        "owner": owner,
        "group": group,
        "modifiedTime": humantime::format_rfc3339_millis(modified).to_string(),
        "isSymlink": target.is_some(),
        "symlinkTarget": target.map(|target| folder.join(target)),
    })
}

pub async fn stat(visit: Extension<Visit>, Message(place): Message<Place>) -> Answer<Json<Value>> {
    visit.entry(&place.path).await
}

pub async fn list(
    visit: Extension<Visit>,
    Message(Place { path, depth }): Message<Place>,
) -> Answer<Json<Value>> {
    let job = visit.start(Task::Survey { path: from_home(&path)?, depth: depth.max(1) }).await?;
    let mut entries: Vec<Surveyed> = job.records(MAX_LISTED).await?;
    entries.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
    Ok(Json(json!({"entries": entries.into_iter().map(describe).collect::<Vec<_>>()})))
}

pub async fn make_folder(
    visit: Extension<Visit>,
    Message(Place { path, .. }): Message<Place>,
) -> Answer<Json<Value>> {
    match visit.examine(&path).await {
        Ok(entry) if is_folder(&entry) => refuse!(Conflict, "the folder {path:?} exists already"),
        Err(error) if code_of(&error) != ErrorCode::NotFound => return Err(error.into()),
        _ => visit.perform(Task::MakeFolder(from_home(&path)?)).await?,
    }
    visit.entry(&path).await
}

#[derive(Deserialize)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn rename(visit: Extension<Visit>, Message(request): Message<Move>) -> Answer<Json<Value>> {
    let (from, to) = (from_home(&request.source)?, from_home(&request.destination)?);
    let (task, folder) =
        (Task::Move { from, to: to.clone() }, Path::new(&to).parent().and_then(Path::to_str));
    match (visit.perform(task.clone()).await, folder) {
        (Err(error), Some(folder)) if code_of(&error) == ErrorCode::NotFound => {
            visit.examine(&request.source).await?;
            visit.perform(Task::MakeFolder(folder.into())).await?;
            visit.perform(task).await?;
        }
        (moved, _) => moved?,
    }
    visit.entry(&request.destination).await
}

/// What is missing counts as removed.
pub async fn remove(
    visit: Extension<Visit>,
    Message(Place { path, .. }): Message<Place>,
) -> Answer<Json<Value>> {
    if path.is_empty() {
        refuse!(BadRequest, "the path to remove is empty");
    }
    let mut job = visit.start(Task::Remove { path: from_home(&path)?, recursive: true }).await?;
    match job.finish().await {
        Err(error) if code_of(&error) != ErrorCode::NotFound => Err(error.into()),
        _ => Ok(Json(json!({}))),
    }
}
