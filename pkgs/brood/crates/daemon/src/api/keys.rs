//! `/v1/keys`. Changes run as tasks of their own, so a client that hangs up cannot leave one half-done.

use super::extract::{Body, Path};
use super::{Answer, Shared};
use axum::Json;
use axum::http::StatusCode;
use brood_proto::api::{ApiKey, CreateKey};

/// Create an API key
#[utoipa::path(post, path = "/v1/keys", operation_id = "create_key", request_body = CreateKey,
    responses((status = 201, description = "With its secret, of which only a hash is kept", body = ApiKey)))]
pub async fn create(daemon: Shared, Body(request, _): Body<CreateKey>) -> Answer<(StatusCode, Json<ApiKey>)> {
    Ok((StatusCode::CREATED, Json(tokio::spawn(async move { daemon.keys.create(request).await }).await??)))
}

/// List API keys
#[utoipa::path(get, path = "/v1/keys", operation_id = "list_keys", responses((status = 200, description = "By name", body = [ApiKey])))]
pub async fn list(daemon: Shared) -> Json<Vec<ApiKey>> {
    Json(daemon.keys.list())
}

/// Revoke an API key, and cut its connections
#[utoipa::path(delete, path = "/v1/keys/{name}", operation_id = "revoke_key", params(("name" = String, Path)),
    responses((status = 204, description = "It works no more. What it made stays")))]
pub async fn revoke(daemon: Shared, Path(name): Path<String>) -> Answer<StatusCode> {
    tokio::spawn(async move { daemon.keys.revoke(&name).await }).await??;
    Ok(StatusCode::NO_CONTENT)
}
