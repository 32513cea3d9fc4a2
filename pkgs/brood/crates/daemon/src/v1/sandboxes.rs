//! `/v1/sandboxes`, apart from commands.

use crate::http::extract::{Body, KeyHeader, Path, Query};
use crate::http::{Answer, Peers, SharedCore, Who, gateway};
use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use brood_api::{CreateSandbox, Sandbox, Usage};
use brood_core::sandbox::create::{self, Created};
use brood_core::sandbox::{Profile, describe};
use brood_core::state::record::Purpose;
use serde_json::{Value, json};

/// Create a sandbox, which runs until it is deleted or its timeout passes
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "create_sandbox", params(KeyHeader),
    request_body = CreateSandbox, responses((status = 201, description = "It is ready for commands", body = Sandbox),
    (status = 200, description = "An earlier request with this key made it, and it may have ended", body = Sandbox)))]
pub async fn create(
    core: SharedCore,
    caller: Who,
    headers: HeaderMap,
    Body(request, arrival): Body<CreateSandbox>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let key = KeyHeader::read(&caller, &headers, &request)?;
    gateway::check_create(&core, &caller, &headers, &request, key.as_ref())?;
    let order = create::order(&core.sandboxes, &caller, request, Purpose::Kept, key, arrival).await?;
    Ok(match create::create(&core.sandboxes, order).await? {
        Created::New(sandbox, _) => (StatusCode::CREATED, Json(sandbox.describe())),
        Created::Before(sandbox) => (StatusCode::OK, Json(sandbox.describe())),
    })
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Also those that have ended.
    #[serde(default)]
    all: bool,
    /// `NAME=VALUE`, or `NAME` for any value.
    metadata: Option<String>,
}

/// List the sandboxes that run or are paused
#[utoipa::path(get, path = "/v1/sandboxes", operation_id = "list_sandboxes", params(Filter),
    responses((status = 200, description = "Oldest first. A gateway's has those of all hosts but the ones in the header `Brood-Unanswered`", body = [Sandbox])))]
pub async fn list(
    core: SharedCore,
    caller: Who,
    Query(Filter { all, metadata }): Query<Filter>,
    Peers { mut items, unanswered, .. }: Peers,
) -> Response {
    let has = |profile: &Profile, entry: &str| match entry.split_once('=') {
        Some((name, wanted)) => profile.metadata.get(name).is_some_and(|value| value == wanted),
        None => profile.metadata.contains_key(entry),
    };
    let listed = core.sandboxes.registry.list(|sandbox| {
        caller.sees(sandbox.owner())
            && (all || sandbox.is_alive())
            && metadata.as_ref().is_none_or(|entry| has(&sandbox.profile, entry))
    });
    let ours: Vec<_> = listed.iter().map(describe).collect();
    if items.is_empty() {
        return (unanswered, Json(ours)).into_response();
    }
    items.extend(ours.iter().map(|sandbox| json!(sandbox)));
    items.sort_by_cached_key(|sandbox| [&sandbox["created_at"], &sandbox["id"]].map(Value::to_string));
    (unanswered, Json(items)).into_response()
}

/// Measure what a running sandbox uses of the host
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", operation_id = "get_usage", params(("id" = String, Path)),
    responses((status = 200, description = "As the host counts it", body = Usage)))]
pub async fn usage(core: SharedCore, Path(id): Path<String>) -> Answer<Json<Usage>> {
    Ok(Json(core.sandbox(&id)?.usage().await?))
}

/// Describe a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn inspect(core: SharedCore, Path(id): Path<String>) -> Answer<Json<Sandbox>> {
    Ok(Json(describe(&core.sandbox(&id)?.inspect().await?)))
}

/// Kill a sandbox and forget it
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", operation_id = "delete_sandbox", params(("id" = String, Path)),
    responses((status = 204, description = "It is being torn down")))]
pub async fn remove(core: SharedCore, Path(id): Path<String>) -> Answer<StatusCode> {
    core.sandbox(&id)?.remove().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Read a sandbox's serial console
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", operation_id = "get_logs", params(("id" = String, Path)),
    responses((status = 200, description = "Its end", content_type = "application/octet-stream")))]
pub async fn logs(core: SharedCore, Path(id): Path<String>) -> Answer<Vec<u8>> {
    Ok(core.sandbox(&id)?.console().await?)
}
