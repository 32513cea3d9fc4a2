//! `/v1/sandboxes`, apart from commands.

use super::extract::{Body, KeyHeader, Path, Query};
use super::{Answer, Shared, Who};
use crate::create::Created;
use crate::fleet::{self, Peers};
use crate::label::Purpose;
use anyhow::Context;
use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use brood_api::{CreateSandbox, Sandbox, Usage};
use serde_json::{Value, json};

/// Create a sandbox, which runs until it is deleted or its timeout passes
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "create_sandbox", params(KeyHeader),
    request_body = CreateSandbox, responses((status = 201, description = "It is ready for commands", body = Sandbox),
    (status = 200, description = "An earlier request with this key made it, and it may have ended", body = Sandbox)))]
pub async fn create(
    daemon: Shared,
    caller: Who,
    headers: HeaderMap,
    Body(request, arrival): Body<CreateSandbox>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let key = KeyHeader::read(&caller, &headers, &request)?;
    fleet::check_create(&daemon, &caller, &headers, &request, key.as_ref())?;
    let order = daemon.order(&caller, request, Purpose::Kept, key, arrival).await?;
    Ok(match daemon.create(order).await? {
        Created::New(sandbox, _) => (StatusCode::CREATED, Json(sandbox)),
        Created::Before(sandbox) => (StatusCode::OK, Json(sandbox)),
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
    daemon: Shared,
    caller: Who,
    Query(Filter { all, metadata }): Query<Filter>,
    Peers { mut items, unanswered, .. }: Peers,
) -> Response {
    let has = |sandbox: &Sandbox, entry: &str| match entry.split_once('=') {
        Some((name, value)) => sandbox.metadata.get(name).is_some_and(|it| it == value),
        None => sandbox.metadata.contains_key(entry),
    };
    let ours = daemon.sandboxes.list(|it| {
        caller.sees(it.owner.as_deref())
            && (all || it.state.is_alive())
            && metadata.as_ref().is_none_or(|entry| has(it, entry))
    });
    if items.is_empty() {
        return (unanswered, Json(ours)).into_response();
    }
    items.extend(ours.iter().map(|it| json!(it)));
    items.sort_by_cached_key(|it| [&it["created_at"], &it["id"]].map(Value::to_string));
    (unanswered, Json(items)).into_response()
}

/// Measure what a running sandbox uses of the host
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", operation_id = "get_usage", params(("id" = String, Path)),
    responses((status = 200, description = "As the host counts it", body = Usage)))]
pub async fn usage(daemon: Shared, Path(id): Path<String>) -> Answer<Json<Usage>> {
    let usage = daemon.launcher.in_time("reaching the worker", daemon.sandboxes.line(&id)?.usage()).await?;
    let pid = daemon.sandboxes.get(&id)?.worker_pid.context("the sandbox has just ended")?;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).context("cannot see its worker")?;
    Ok(Json(Usage {
        cpu_ms: usage.cpu.as_millis().try_into()?,
        memory_bytes: crate::capacity::kibibytes(&status, "RssAnon:")? << 10,
        disk_requests: usage.disk_requests,
        disk_read_bytes: usage.disk_read,
        disk_written_bytes: usage.disk_written,
        network_received_bytes: usage.network_received,
        network_sent_bytes: usage.network_sent,
    }))
}

/// Describe a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn inspect(daemon: Shared, Path(id): Path<String>) -> Answer<Json<Sandbox>> {
    Ok(Json(daemon.sandboxes.inspect(&id).await?))
}

/// Kill a sandbox and forget it
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", operation_id = "delete_sandbox", params(("id" = String, Path)),
    responses((status = 204, description = "It is being torn down")))]
pub async fn remove(daemon: Shared, Path(id): Path<String>) -> Answer<StatusCode> {
    tokio::spawn(async move { daemon.sandboxes.remove(&id).await }).await??;
    Ok(StatusCode::NO_CONTENT)
}

/// Read a sandbox's serial console
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", operation_id = "get_logs", params(("id" = String, Path)),
    responses((status = 200, description = "Its end", content_type = "application/octet-stream")))]
pub async fn logs(daemon: Shared, Path(id): Path<String>) -> Answer<Vec<u8>> {
    Ok(daemon.sandboxes.console(&id).await?)
}
