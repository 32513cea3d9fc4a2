//! The routes that time, pause, resume and copy a sandbox.

use super::extract::{Body, Path};
use super::{Answer, Shared, Who};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{ForkSandbox, ResumeSandbox, Sandbox, SaveSandbox, SetTimeout, Template};

/// Set when a sandbox ends or pauses, counting from now
#[utoipa::path(put, path = "/v1/sandboxes/{id}/timeout", params(("id" = String, Path)), request_body = SetTimeout,
    responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn set_timeout(
    daemon: Shared,
    Path(id): Path<String>,
    Body(request, _): Body<SetTimeout>,
) -> Answer<Json<Sandbox>> {
    Ok(Json(tokio::spawn(daemon.0.set_timeout(id, request.timeout_ms)).await??))
}

/// Save a sandbox to disk, with its processes, and free its memory
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", operation_id = "pause_sandbox", params(("id" = String, Path)),
    responses((status = 200, description = "It is paused, and would survive a power cut", body = Sandbox)))]
pub async fn pause(daemon: Shared, Path(id): Path<String>) -> Answer<Json<Sandbox>> {
    Ok(Json(tokio::spawn(daemon.0.pause(id)).await??))
}

/// Resume a sandbox, unless it runs already
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", operation_id = "resume_sandbox", params(("id" = String, Path)),
    request_body = Option<ResumeSandbox>, responses((status = 200, description = "It is ready for commands", body = Sandbox)))]
pub async fn resume(
    daemon: Shared,
    Path(id): Path<String>,
    Body(request, _): Body<Option<ResumeSandbox>>,
) -> Answer<Json<Sandbox>> {
    Ok(Json(tokio::spawn(daemon.0.resume(id, request.unwrap_or_default())).await??))
}

/// Copy a running or paused sandbox, with its processes, into new ones
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", operation_id = "fork_sandbox", params(("id" = String, Path)),
    request_body = Option<ForkSandbox>, responses((status = 201, description = "All of them are ready", body = [Sandbox])))]
pub async fn fork(
    daemon: Shared,
    Path(id): Path<String>,
    Body(request, arrival): Body<Option<ForkSandbox>>,
) -> Answer<(StatusCode, Json<Vec<Sandbox>>)> {
    Ok((
        StatusCode::CREATED,
        Json(tokio::spawn(daemon.0.fork(id, request.unwrap_or_default(), arrival)).await??),
    ))
}

/// Save a running or paused sandbox, with its processes, as a template
#[utoipa::path(post, path = "/v1/sandboxes/{id}/save", operation_id = "save_sandbox", params(("id" = String, Path)),
    request_body = SaveSandbox, responses((status = 201, description = "The template", body = Template)))]
pub async fn save(
    daemon: Shared,
    caller: Who,
    Path(id): Path<String>,
    Body(SaveSandbox { name }, _): Body<SaveSandbox>,
) -> Answer<(StatusCode, Json<Template>)> {
    Ok((StatusCode::CREATED, Json(tokio::spawn(daemon.0.save(caller.0, id, name)).await??)))
}
