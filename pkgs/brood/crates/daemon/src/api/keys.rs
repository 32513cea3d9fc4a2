//! `/v1/keys`. Changes run as tasks of their own, so a client that hangs up cannot leave one half-done.

use super::extract::{Body, Path};
use super::{Answer, Shared};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{ApiKey, CreateKey};

/// Create an API key
#[utoipa::path(post, path = "/v1/keys", operation_id = "create_key", request_body = CreateKey,
    responses((status = 201, description = "With its secret, of which only a hash is kept", body = ApiKey)))]
pub async fn create(daemon: Shared, Body(request, _): Body<CreateKey>) -> Answer<(StatusCode, Json<ApiKey>)> {
    Ok((StatusCode::CREATED, Json(tokio::spawn(daemon.0.create_key(request)).await??)))
}

/// List API keys
#[utoipa::path(get, path = "/v1/keys", operation_id = "list_keys", responses((status = 200, description = "By name", body = [ApiKey])))]
pub async fn list(daemon: Shared) -> Json<Vec<ApiKey>> {
    Json(daemon.keys.list())
}

/// Give an API key a new secret, and cut the connections of its old one
#[utoipa::path(post, path = "/v1/keys/{name}/rotate", operation_id = "rotate_key", params(("name" = String, Path)),
    responses((status = 200, description = "With its new secret. It keeps all that it has", body = ApiKey)))]
pub async fn rotate(daemon: Shared, Path(name): Path<String>) -> Answer<Json<ApiKey>> {
    Ok(Json(tokio::spawn(daemon.0.rotate_key(name)).await??))
}

/// Revoke an API key, and cut its connections
#[utoipa::path(delete, path = "/v1/keys/{name}", operation_id = "revoke_key", params(("name" = String, Path)),
    responses((status = 204, description = "It works no more. What it made stays")))]
pub async fn revoke(daemon: Shared, Path(name): Path<String>) -> Answer<StatusCode> {
    tokio::spawn(daemon.0.revoke_key(name)).await??;
    Ok(StatusCode::NO_CONTENT)
}
