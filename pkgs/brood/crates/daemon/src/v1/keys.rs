//! `/v1/keys`.

use crate::http::extract::{Body, Path};
use crate::http::{Answer, SharedCore};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{ApiKey, CreateKey};
use brood_core::upkeep::owners;

/// Create an API key
#[utoipa::path(post, path = "/v1/keys", operation_id = "create_key", request_body = CreateKey,
    responses((status = 201, description = "With its secret, of which only a hash is kept", body = ApiKey)))]
pub async fn create(
    core: SharedCore,
    Body(request, _): Body<CreateKey>,
) -> Answer<(StatusCode, Json<ApiKey>)> {
    Ok((StatusCode::CREATED, Json(owners::create_key(&core, request).await?)))
}

/// List API keys
#[utoipa::path(get, path = "/v1/keys", operation_id = "list_keys", responses((status = 200, description = "By name", body = [ApiKey])))]
pub async fn list(core: SharedCore) -> Json<Vec<ApiKey>> {
    Json(core.host.keys.list())
}

/// Give an API key a new secret, and cut the connections of its old one
#[utoipa::path(post, path = "/v1/keys/{name}/rotate", operation_id = "rotate_key", params(("name" = String, Path)),
    responses((status = 200, description = "With its new secret. It keeps all that it has", body = ApiKey)))]
pub async fn rotate(core: SharedCore, Path(name): Path<String>) -> Answer<Json<ApiKey>> {
    Ok(Json(owners::rotate_key(&core, name).await?))
}

/// Revoke an API key, and cut its connections
#[utoipa::path(delete, path = "/v1/keys/{name}", operation_id = "revoke_key", params(("name" = String, Path)),
    responses((status = 204, description = "It works no more. What it made stays")))]
pub async fn revoke(core: SharedCore, Path(name): Path<String>) -> Answer<StatusCode> {
    owners::revoke_key(&core, name).await?;
    Ok(StatusCode::NO_CONTENT)
}
