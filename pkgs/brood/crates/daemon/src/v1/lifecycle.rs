//! The routes that time, pause, resume and copy a sandbox.

use crate::http::extract::{Body, Path};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{ForkSandbox, ResumeSandbox, Sandbox, SaveSandbox, SetTimeout, Template};
use brood_core::sandbox::{copies, describe};

/// Set when a sandbox ends or pauses, counting from now
#[utoipa::path(put, path = "/v1/sandboxes/{id}/timeout", params(("id" = String, Path)), request_body = SetTimeout,
    responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn set_timeout(
    core: SharedCore,
    Path(id): Path<String>,
    Body(request, _): Body<SetTimeout>,
) -> Answer<Json<Sandbox>> {
    Ok(Json(describe(&core.sandbox(&id)?.set_timeout(request.timeout_ms).await?)))
}

/// Save a sandbox to disk, with its processes, and free its memory
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", operation_id = "pause_sandbox", params(("id" = String, Path)),
    responses((status = 200, description = "It is paused, and would survive a power cut", body = Sandbox)))]
pub async fn pause(core: SharedCore, Path(id): Path<String>) -> Answer<Json<Sandbox>> {
    Ok(Json(describe(&core.sandbox(&id)?.pause(false).await?)))
}

/// Pause a sandbox without its memory and processes, so that a resume boots it
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause-disk", operation_id = "pause_sandbox_disk",
    params(("id" = String, Path)),
    responses((status = 200, description = "It is paused, and would survive a power cut", body = Sandbox)))]
pub async fn pause_disk(core: SharedCore, Path(id): Path<String>) -> Answer<Json<Sandbox>> {
    Ok(Json(describe(&core.sandbox(&id)?.pause(true).await?)))
}

/// Resume a sandbox, unless it runs already
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", operation_id = "resume_sandbox", params(("id" = String, Path)),
    request_body = Option<ResumeSandbox>, responses((status = 200, description = "It is ready for commands", body = Sandbox)))]
pub async fn resume(
    core: SharedCore,
    Path(id): Path<String>,
    Body(request, _): Body<Option<ResumeSandbox>>,
) -> Answer<Json<Sandbox>> {
    Ok(Json(describe(&core.sandbox(&id)?.resume(request.unwrap_or_default()).await?)))
}

/// Copy a running or paused sandbox, with its processes, into new ones
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", operation_id = "fork_sandbox", params(("id" = String, Path)),
    request_body = Option<ForkSandbox>, responses((status = 201, description = "All of them are ready", body = [Sandbox])))]
pub async fn fork(
    core: SharedCore,
    Path(id): Path<String>,
    Body(request, arrival): Body<Option<ForkSandbox>>,
) -> Answer<(StatusCode, Json<Vec<Sandbox>>)> {
    let children =
        copies::fork(&core.sandboxes, core.sandbox(&id)?, request.unwrap_or_default(), arrival).await?;
    Ok((StatusCode::CREATED, Json(children.iter().map(describe).collect())))
}

/// Save a running or paused sandbox, with its processes, as a template
#[utoipa::path(post, path = "/v1/sandboxes/{id}/save", operation_id = "save_sandbox", params(("id" = String, Path)),
    request_body = SaveSandbox, responses((status = 201, description = "The template", body = Template)))]
pub async fn save(
    core: SharedCore,
    caller: Who,
    Path(id): Path<String>,
    Body(SaveSandbox { name, disk_only }, _): Body<SaveSandbox>,
) -> Answer<(StatusCode, Json<Template>)> {
    let saved =
        copies::save_as_template(&core.sandboxes, caller.0, core.sandbox(&id)?, &name, disk_only).await?;
    Ok((StatusCode::CREATED, Json(saved.describe())))
}
