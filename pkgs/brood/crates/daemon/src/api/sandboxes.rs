//! `/v1/sandboxes`, apart from commands.

use super::extract::{Body, Path};
use super::{Answer, Shared};
use axum::Json;
use axum::http::StatusCode;
use brood_proto::api::{CreateSandbox, Sandbox};

/// Create a sandbox, which runs until it is deleted
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "create_sandbox", request_body = CreateSandbox,
    responses((status = 201, description = "It is ready for commands", body = Sandbox)))]
pub async fn create(
    daemon: Shared,
    Body(mut request, arrival): Body<CreateSandbox>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let template = daemon.declared.template_for(&mut request).await?;
    let created = daemon.sandboxes.create(template, &request, true, arrival).await?;
    Ok((StatusCode::CREATED, Json(created.record.clone())))
}

/// List sandboxes
#[utoipa::path(get, path = "/v1/sandboxes", operation_id = "list_sandboxes",
    responses((status = 200, description = "Oldest first", body = [Sandbox])))]
pub async fn list(daemon: Shared) -> Json<Vec<Sandbox>> {
    Json(daemon.sandboxes.list())
}

/// Describe a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn inspect(daemon: Shared, Path(id): Path<String>) -> Answer<Json<Sandbox>> {
    Ok(Json(daemon.sandboxes.get(&id)?))
}

/// Kill a sandbox and forget it
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", operation_id = "delete_sandbox", params(("id" = String, Path)),
    responses((status = 204, description = "It is being torn down")))]
pub async fn remove(daemon: Shared, Path(id): Path<String>) -> Answer<StatusCode> {
    daemon.sandboxes.remove(&id)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Read a sandbox's serial console
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", operation_id = "get_logs", params(("id" = String, Path)),
    responses((status = 200, description = "Its last 64 KiB", content_type = "application/octet-stream")))]
pub async fn logs(daemon: Shared, Path(id): Path<String>) -> Answer<Vec<u8>> {
    Ok(daemon.sandboxes.console(&id).await?)
}
