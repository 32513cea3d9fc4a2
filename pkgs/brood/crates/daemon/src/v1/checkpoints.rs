//! The routes that take a sandbox's checkpoints, and that go back to them.

use crate::http::extract::{Body, Path};
use crate::http::{Answer, SharedCore};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{Checkpoint, CreateCheckpoint, RollBackSandbox, RolledBack};
use brood_core::sandbox::checkpoints::{self, Target};
use brood_core::sandbox::{Handle, describe};

/// Take a checkpoint of a sandbox's memory, processes and disk, while it runs on
#[utoipa::path(post, path = "/v1/sandboxes/{id}/checkpoints", operation_id = "create_checkpoint",
    params(("id" = String, Path)), request_body = Option<CreateCheckpoint>,
    responses((status = 201, description = "The checkpoint, which would survive a power cut", body = Checkpoint)))]
pub async fn create(
    core: SharedCore,
    Path(id): Path<String>,
    Body(request, _): Body<Option<CreateCheckpoint>>,
) -> Answer<(StatusCode, Json<Checkpoint>)> {
    let checkpoint = checkpoints::take(&core.sandbox(&id)?, request.unwrap_or_default().name).await?;
    Ok((StatusCode::CREATED, Json(checkpoint)))
}

/// List a sandbox's checkpoints, with its undo steps
#[utoipa::path(get, path = "/v1/sandboxes/{id}/checkpoints", operation_id = "list_checkpoints",
    params(("id" = String, Path)), responses((status = 200, description = "Oldest first", body = [Checkpoint])))]
pub async fn list(core: SharedCore, Path(id): Path<String>) -> Answer<Json<Vec<Checkpoint>>> {
    Ok(Json(checkpoints::list(&core.sandbox(&id)?)))
}

/// Remove a checkpoint; an undo step takes the older undo steps along
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/checkpoints/{checkpoint}", operation_id = "delete_checkpoint",
    params(("id" = String, Path), ("checkpoint" = String, Path, description = "Its id or its name")),
    responses((status = 204, description = "It is gone")))]
pub async fn remove(core: SharedCore, Path((id, checkpoint)): Path<(String, String)>) -> Answer<StatusCode> {
    checkpoints::remove(&core.sandbox(&id)?, checkpoint).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Put a sandbox's memory, processes and disk back as they were at a checkpoint
#[utoipa::path(post, path = "/v1/sandboxes/{id}/rollback", operation_id = "roll_back_sandbox",
    params(("id" = String, Path)), request_body = Option<RollBackSandbox>,
    responses((status = 200, description = "It is ready for commands, unless it was paused", body = RolledBack)))]
pub async fn roll_back(
    core: SharedCore,
    Path(id): Path<String>,
    Body(request, _): Body<Option<RollBackSandbox>>,
) -> Answer<Json<RolledBack>> {
    let target = request.unwrap_or_default().checkpoint.map_or(Target::Newest, Target::Named);
    go_back(&core.sandbox(&id)?, target).await
}

/// Revert the last command, cell or change to a file in an undoable sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/undo", operation_id = "undo_sandbox", params(("id" = String, Path)),
    responses((status = 200, description = "It is ready for commands, unless it was paused", body = RolledBack)))]
pub async fn undo(core: SharedCore, Path(id): Path<String>) -> Answer<Json<RolledBack>> {
    go_back(&core.sandbox(&id)?, Target::NewestUndoStep).await
}

async fn go_back(sandbox: &Handle, target: Target) -> Answer<Json<RolledBack>> {
    let (sandbox, checkpoint) = checkpoints::roll_back(sandbox, target).await?;
    Ok(Json(RolledBack { sandbox: describe(&sandbox), checkpoint }))
}
