//! The calls on a volume's files. Bytes stream through, with back-pressure in both directions.

use super::messages::{ContentError, ContentQuery, EntryInfo, NewAccess};
use crate::e2b::errors::with_body;
use crate::e2b::routing::no_route;
use crate::http::extract::{Body, Query, chunks};
use crate::http::{Answer, SharedCore};
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use brood_api::MAX_REQUEST;
use brood_core::sandbox::volume_content::{Grant, VolumeGuest, reach};
use brood_core::{Core, Error, Result, refuse};
use brood_wire::task::{MAX_LISTED, VolumeEntry};
use brood_wire::volume::VolumeAction;
use futures_util::StreamExt;
use std::sync::Arc;

pub const CONTENT: &str = "/volumecontent/";

/// Each request must carry the [`Grant`] for the volume in its path, as an extension.
pub fn content_router(core: Arc<Core>) -> Router {
    Router::new()
        .route(&format!("{CONTENT}{{name}}/path"), get(inspect).patch(set_access).delete(remove))
        .route(&format!("{CONTENT}{{name}}/dir"), get(list).post(make_folder))
        .route(&format!("{CONTENT}{{name}}/file"), get(read).put(write))
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(DefaultBodyLimit::max(MAX_REQUEST))
        .with_state(core)
}

/// Gives a failed answer the body that these calls have. Any other answer passes unchanged.
pub fn restate_content(answer: Response) -> Response {
    let Some(error) = answer.extensions().get::<Error>() else { return answer };
    let body = ContentError { code: error.code.to_string(), message: error.to_string() };
    with_body(answer, &body)
}

async fn inspect(
    core: SharedCore,
    grant: Extension<Grant>,
    Query(query): Query<ContentQuery>,
) -> Answer<Json<EntryInfo>> {
    let path = query.path()?;
    let guest = reach(&core.sandboxes, &grant, false).await?;
    Ok(describe(&guest, &path).await?)
}

async fn list(
    core: SharedCore,
    grant: Extension<Grant>,
    Query(query): Query<ContentQuery>,
) -> Answer<Json<Vec<EntryInfo>>> {
    let path = query.path()?;
    let depth = query.depth.unwrap_or(1);
    if depth == 0 {
        refuse!(BadRequest, "the depth is at least 1");
    }
    let guest = reach(&core.sandboxes, &grant, false).await?;
    let listing = guest.start(&path, VolumeAction::List { depth }).await?;
    let mut entries: Vec<VolumeEntry> = listing.records(MAX_LISTED).await?;
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Json(entries.into_iter().map(EntryInfo::from).collect()))
}

async fn read(
    core: SharedCore,
    grant: Extension<Grant>,
    Query(query): Query<ContentQuery>,
) -> Answer<Response> {
    let path = query.path()?;
    let guest = reach(&core.sandboxes, &grant, false).await?;
    let bytes = guest.start(&path, VolumeAction::Read).await?.into_stream().await?;
    // The stream holds the guest, which so stays until the last byte has gone out.
    let bytes = bytes.inspect(move |_| {
        let _held = &guest;
    });
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, axum::body::Body::from_stream(bytes)).into_response())
}

async fn write(
    core: SharedCore,
    grant: Extension<Grant>,
    Query(query): Query<ContentQuery>,
    body: axum::body::Body,
) -> Answer<(StatusCode, Json<EntryInfo>)> {
    let path = query.path()?;
    let action = VolumeAction::Write { access: query.access()?, force: query.force };
    let guest = reach(&core.sandboxes, &grant, true).await?;
    guest.start(&path, action).await?.feed(chunks(body)).await?;
    Ok((StatusCode::CREATED, describe(&guest, &path).await?))
}

async fn make_folder(
    core: SharedCore,
    grant: Extension<Grant>,
    Query(query): Query<ContentQuery>,
) -> Answer<(StatusCode, Json<EntryInfo>)> {
    let path = query.path()?;
    let action = VolumeAction::MakeFolder { access: query.access()?, force: query.force };
    let guest = change(&core, &grant, &path, action).await?;
    Ok((StatusCode::CREATED, describe(&guest, &path).await?))
}

async fn set_access(
    core: SharedCore,
    grant: Extension<Grant>,
    Query(query): Query<ContentQuery>,
    Body(access, _): Body<NewAccess>,
) -> Answer<Json<EntryInfo>> {
    let path = query.path()?;
    let guest = change(&core, &grant, &path, VolumeAction::SetAccess(access.checked()?)).await?;
    Ok(describe(&guest, &path).await?)
}

async fn remove(
    core: SharedCore,
    grant: Extension<Grant>,
    Query(query): Query<ContentQuery>,
) -> Answer<StatusCode> {
    let path = query.path()?;
    if path == "/" {
        refuse!(BadRequest, "the volume's root cannot be removed; destroy the volume");
    }
    change(&core, &grant, &path, VolumeAction::Remove).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Makes a change that takes no input, and returns the guest that made it.
async fn change(core: &Core, grant: &Grant, path: &str, action: VolumeAction) -> Result<VolumeGuest> {
    let guest = reach(&core.sandboxes, grant, true).await?;
    guest.start(path, action).await?.finish().await?;
    Ok(guest)
}

async fn describe(guest: &VolumeGuest, path: &str) -> Result<Json<EntryInfo>> {
    let entries: Vec<VolumeEntry> = guest.start(path, VolumeAction::Describe).await?.records(1).await?;
    match entries.into_iter().next() {
        Some(entry) => Ok(Json(entry.into())),
        None => refuse!(GuestFailed, "the agent sent nothing"),
    }
}
