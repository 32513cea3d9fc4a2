//! The routes that empty a host, and move sandboxes between hosts.

use crate::http::extract::{Body, Path, chunks};
use crate::http::{Answer, SharedCore};
use axum::Json;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::IntoResponse;
use brood_api::{Drain, Drained, Sandbox, Undrained};
use brood_core::sandbox::describe;
use brood_core::sandbox::transfer::export;
use brood_core::upkeep::{backups, drain};

/// Refuse new work, wait for sandboxes to end, and pause the rest
#[utoipa::path(post, path = "/v1/host/drain", operation_id = "drain_host", request_body = Option<Drain>,
    responses((status = 200, description = "It stays drained until that is ended, or it reboots", body = Drained)))]
pub async fn drain(core: SharedCore, Body(request, _): Body<Option<Drain>>) -> Answer<Json<Drained>> {
    Ok(Json(drain::drain(&core, request.unwrap_or_default()).await?))
}

/// Take work again, and resume what a drain has paused
#[utoipa::path(delete, path = "/v1/host/drain", operation_id = "end_drain",
    responses((status = 200, description = "The host is not draining", body = Undrained)))]
pub async fn end_drain(core: SharedCore) -> Answer<Json<Undrained>> {
    Ok(Json(drain::end_drain(&core).await?))
}

/// Read a paused sandbox whole, with its root disk and its env
#[utoipa::path(get, path = "/v1/sandboxes/{id}/export", operation_id = "export_sandbox", params(("id" = String, Path)),
    responses((status = 200, description = "For another host to import. The sandbox stays",
    content_type = "application/octet-stream")))]
pub async fn export(core: SharedCore, Path(id): Path<String>) -> Answer<impl IntoResponse> {
    let body = axum::body::Body::from_stream(export::export(&core.sandboxes, &core.sandbox(&id)?).await?);
    Ok(([(CONTENT_TYPE, "application/octet-stream")], body))
}

/// Make a paused sandbox from an export
#[utoipa::path(post, path = "/v1/imports", operation_id = "import_sandbox",
    request_body(description = "An export", content(("application/octet-stream"))),
    responses((status = 201, description = "It has a new id, and the same owner", body = Sandbox)))]
pub async fn import(core: SharedCore, body: axum::body::Body) -> Answer<(StatusCode, Json<Sandbox>)> {
    Ok((StatusCode::CREATED, Json(describe(&backups::import(&core, chunks(body)).await?))))
}
