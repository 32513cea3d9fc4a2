//! `/v1/volumes`.

use crate::http::extract::{Body, Path};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{CreateVolume, Volume};

/// Create an empty volume
#[utoipa::path(post, path = "/v1/volumes", operation_id = "create_volume", request_body = CreateVolume,
    responses((status = 201, description = "The volume", body = Volume)))]
pub async fn create(
    core: SharedCore,
    caller: Who,
    Body(request, _): Body<CreateVolume>,
) -> Answer<(StatusCode, Json<Volume>)> {
    Ok((StatusCode::CREATED, Json(core.sandboxes.volumes.create(&caller, request).await?)))
}

/// List volumes
#[utoipa::path(get, path = "/v1/volumes", operation_id = "list_volumes", responses((status = 200, description = "By name", body = [Volume])))]
pub async fn list(core: SharedCore, caller: Who) -> Answer<Json<Vec<Volume>>> {
    Ok(Json(core.sandboxes.volumes.list(&caller)?))
}

/// Describe a volume
#[utoipa::path(get, path = "/v1/volumes/{name}", operation_id = "get_volume", params(("name" = String, Path)),
    responses((status = 200, description = "The volume", body = Volume)))]
pub async fn inspect(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<Json<Volume>> {
    Ok(Json(core.sandboxes.volumes.get(&caller, &name)?))
}

/// Remove a volume that no running or paused sandbox has
#[utoipa::path(delete, path = "/v1/volumes/{name}", operation_id = "delete_volume", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
pub async fn remove(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<StatusCode> {
    core.sandboxes.volumes.remove(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
