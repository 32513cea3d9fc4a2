//! `/v1/sandboxes/ID/files`. Bytes stream through, with back-pressure in both directions.

use super::tar_end::TarEnd;
use crate::http::extract::{Body, Path, Query, chunks};
use crate::http::{Answer, SharedCore};
use axum::Json;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use brood_api::{FileEvent, FileInfo, MoveFile};
use brood_core::vm::tasks::{GuestTask, checked};
use brood_core::{Error, refuse};
use brood_wire::task::{self, MAX_LISTED, Task};
use futures_util::{StreamExt, TryStreamExt, stream::try_unfold};
use serde::Deserialize;

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Place {
    /// Absolute, or relative to the working directory.
    path: String,
    /// As for a command.
    user: Option<String>,
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Tree {
    /// Absolute, or relative to the working directory.
    path: String,
    /// As for a command.
    user: Option<String>,
    /// Also all that is below a folder.
    #[serde(default)]
    recursive: bool,
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Link {
    /// Absolute, or relative to the working directory.
    path: String,
    /// As for a command.
    user: Option<String>,
    /// Describe what a link leads to.
    #[serde(default)]
    follow: bool,
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Target {
    /// Absolute, or relative to the working directory.
    path: String,
    /// As for a command.
    user: Option<String>,
    /// In octal, such as `755`. By default that of the file that it replaces, or `644`.
    mode: Option<String>,
}

async fn perform(core: &SharedCore, id: &str, task: Task, user: Option<String>) -> Answer<StatusCode> {
    core.sandbox(id)?.start_task(task, user).await?.finish().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn download(task: GuestTask, media_type: &'static str) -> Answer<Response> {
    let body = axum::body::Body::from_stream(task.into_stream().await?);
    Ok(([(CONTENT_TYPE, media_type)], body).into_response())
}

/// Read a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", operation_id = "read_file", params(("id" = String, Path), Place),
    responses((status = 200, description = "Its bytes", content_type = "application/octet-stream")))]
pub async fn read(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Place { path, user }): Query<Place>,
) -> Answer<Response> {
    let task = core.sandbox(&id)?.start_task(Task::Read(checked(path)?), user).await?;
    download(task, "application/octet-stream").await
}

/// Write a file, and make the folders that lead to it
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", operation_id = "write_file", params(("id" = String, Path), Target),
    request_body(description = "Bytes, up to what its disk holds", content(("application/octet-stream"))),
    responses((status = 204, description = "All of it arrived, and has replaced what was there")))]
pub async fn write(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Target { path, user, mode }): Query<Target>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let parse = |text: String| {
        let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
        mode.ok_or_else(|| Error::bad_request("the mode is not an octal number from 0 to 7777"))
    };
    let task = Task::Write { path: checked(path)?, mode: mode.map(parse).transpose()? };
    core.sandbox(&id)?.start_task(task, user).await?.feed(chunks(body)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove a file, a link or a folder
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", operation_id = "remove_file", params(("id" = String, Path), Tree),
    responses((status = 204, description = "It is gone")))]
pub async fn remove(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Tree { path, user, recursive }): Query<Tree>,
) -> Answer<StatusCode> {
    perform(&core, &id, Task::Remove { path: checked(path)?, recursive }, user).await
}

/// Describe a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", operation_id = "stat_file", params(("id" = String, Path), Link),
    responses((status = 200, description = "The file", body = FileInfo)))]
pub async fn stat(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Link { path, user, follow }): Query<Link>,
) -> Answer<Json<FileInfo>> {
    let task = core.sandbox(&id)?.start_task(Task::Stat { path: checked(path)?, follow }, user).await?;
    let Some(about) = task.records::<task::FileInfo>(1).await?.pop() else {
        refuse!(GuestFailed, "the agent sent nothing");
    };
    Ok(Json(about.into()))
}

/// List a folder of up to 100,000 entries
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", operation_id = "list_files", params(("id" = String, Path), Place),
    responses((status = 200, description = "By name", body = [FileInfo])))]
pub async fn list(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Place { path, user }): Query<Place>,
) -> Answer<Json<Vec<FileInfo>>> {
    let task = core.sandbox(&id)?.start_task(Task::List(checked(path)?), user).await?;
    let mut entries: Vec<task::FileInfo> = task.records(MAX_LISTED).await?;
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Json(entries.into_iter().map(Into::into).collect()))
}

/// Make a folder, and those that lead to it
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", operation_id = "make_folder", params(("id" = String, Path), Place),
    responses((status = 204, description = "It exists")))]
pub async fn mkdir(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Place { path, user }): Query<Place>,
) -> Answer<StatusCode> {
    perform(&core, &id, Task::MakeFolder(checked(path)?), user).await
}

/// Move a file or a folder within one file system
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", operation_id = "move_file", params(("id" = String, Path)),
    request_body = MoveFile, responses((status = 204, description = "It has moved")))]
pub async fn rename(
    core: SharedCore,
    Path(id): Path<String>,
    Body(MoveFile { from, to, user }, _): Body<MoveFile>,
) -> Answer<StatusCode> {
    perform(&core, &id, Task::Move { from: checked(from)?, to: checked(to)? }, user).await
}

/// Follow changes, until the path is removed or moved, or the daemon stops
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/watch", operation_id = "watch_files", params(("id" = String, Path), Tree),
    responses((status = 200, description = "One to a line", body = FileEvent, content_type = "application/x-ndjson")))]
pub async fn watch(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Tree { path, user, recursive }): Query<Tree>,
) -> Answer<Response> {
    let task = core.sandbox(&id)?.start_task(Task::Watch { path: checked(path)?, recursive }, user).await?;
    let lines = try_unfold(task.opened().await?, async |mut task| {
        let Some(event) = task.next_record::<task::FileEvent>(&mut 0).await? else { return Ok(None) };
        let line = serde_json::to_string(&FileEvent::from(event))? + "\n";
        Ok::<_, Error>(Some((line, task)))
    });
    let lines = lines.take_until(async move { core.host.stopping.begun().await });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], axum::body::Body::from_stream(lines)).into_response())
}

/// Read a file or a tree as a tar
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/archive", operation_id = "read_archive", params(("id" = String, Path), Place),
    responses((status = 200, content_type = "application/x-tar",
    description = "Its files, folders and links, named `root` and `root/…`. The guest wrote it, so unpack it with care")))]
pub async fn pack(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Place { path, user }): Query<Place>,
) -> Answer<Response> {
    let task = core.sandbox(&id)?.start_task(Task::Pack(checked(path)?), user).await?;
    download(task, "application/x-tar").await
}

/// Unpack a tar into a folder, which is made if it is missing
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files/archive", operation_id = "write_archive", params(("id" = String, Path), Place),
    request_body(description = "An uncompressed tar", content(("application/x-tar"))),
    responses((status = 204, description = "It is unpacked, with its modes and times, and belongs to the user")))]
pub async fn unpack(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Place { path, user }): Query<Place>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let task = core.sandbox(&id)?.start_task(Task::Unpack(checked(path.clone())?), user).await?;
    let mut end = TarEnd::default();
    task.feed(chunks(body).inspect_ok(|chunk| end.follow(chunk))).await?;
    if end.is_missing() {
        refuse!(FileRefused, "cannot write {path:?}: the archive is cut short");
    }
    Ok(StatusCode::NO_CONTENT)
}
