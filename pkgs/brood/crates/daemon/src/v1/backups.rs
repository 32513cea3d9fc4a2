//! The routes that back a host up, and bring stored things back.

use crate::http::extract::{Path, chunks};
use crate::http::{Answer, SharedCore};
use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::IntoResponse;
use brood_api::{Restored, Unclaimed};
use brood_core::sandbox::transfer::take_in;
use brood_core::upkeep::backups;

/// Read a backup of the host's keys, templates, paused sandboxes and volumes
#[utoipa::path(get, path = "/v1/host/backup", operation_id = "back_up_host",
    responses((status = 200, description = "It breaks off if it cannot be whole", content_type = "application/octet-stream")))]
pub async fn back_up(core: SharedCore) -> Answer<impl IntoResponse> {
    let body = Body::from_stream(backups::back_up(&core).await?);
    Ok(([(CONTENT_TYPE, "application/octet-stream")], body))
}

/// Add all that a backup has to the host, unless one of its names is taken
#[utoipa::path(post, path = "/v1/host/restore", operation_id = "restore_host",
    request_body(description = "A backup", content(("application/octet-stream"))),
    responses((status = 200, description = "What the backup had", body = Restored)))]
pub async fn restore(core: SharedCore, body: Body) -> Answer<Json<Restored>> {
    Ok(Json(backups::restore(&core, chunks(body)).await?))
}

/// List the stored things that the database does not know
#[utoipa::path(get, path = "/v1/unclaimed", operation_id = "list_unclaimed",
    responses((status = 200, description = "By name", body = [Unclaimed])))]
pub async fn unclaimed(core: SharedCore) -> Json<Vec<Unclaimed>> {
    Json(core.host.keeper.unclaimed())
}

/// Take an unclaimed sandbox or template back in
#[utoipa::path(post, path = "/v1/unclaimed/{name}/recover", operation_id = "recover_unclaimed", params(("name" = String, Path)),
    responses((status = 204, description = "It is back, with its old id or name and its owner")))]
pub async fn recover(core: SharedCore, Path(name): Path<String>) -> Answer<StatusCode> {
    take_in::recover_unclaimed(&core.sandboxes, name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete unclaimed files
#[utoipa::path(delete, path = "/v1/unclaimed/{name}", operation_id = "delete_unclaimed", params(("name" = String, Path)),
    responses((status = 204, description = "They are gone")))]
pub async fn discard(core: SharedCore, Path(name): Path<String>) -> Answer<StatusCode> {
    take_in::discard_unclaimed(&core.sandboxes, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
