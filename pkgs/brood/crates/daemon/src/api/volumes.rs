//! `/v1/volumes`.

use super::extract::{Body, Path};
use super::{Answer, Shared, Who};
use crate::daemon::Daemon;
use crate::error::{bad_request, refuse};
use crate::keys::owner_of;
use crate::ledger::Intent;
use crate::volumes::DEFAULT_MIB;
use axum::Json;
use axum::http::StatusCode;
use brood_api::limits;
use brood_api::{CreateVolume, Volume};

fn with_sandboxes(daemon: &Daemon, mut volumes: Vec<Volume>) -> Vec<Volume> {
    for sandbox in daemon.sandboxes.list(|it| it.state.is_alive() && !it.volumes.is_empty()) {
        let mounted =
            volumes.iter_mut().filter(|it| sandbox.volumes.iter().any(|mount| mount.volume == it.name));
        mounted.for_each(|volume| volume.sandboxes.push(sandbox.id.clone()));
    }
    volumes
}

/// Create an empty volume
#[utoipa::path(post, path = "/v1/volumes", operation_id = "create_volume", request_body = CreateVolume,
    responses((status = 201, description = "The volume", body = Volume)))]
pub async fn create(
    daemon: Shared,
    caller: Who,
    Body(request, _): Body<CreateVolume>,
) -> Answer<(StatusCode, Json<Volume>)> {
    let (name, mib) = (caller.qualify(&request.name), request.size_mib.unwrap_or(DEFAULT_MIB));
    limits::disk(mib).map_err(bad_request)?;
    let reserved = daemon.reserve(Intent { volumes: 1, ..Intent::storage(caller.owner(), mib.into()) })?;
    // A task, so that the quota counts it until it exists even if the client hangs up.
    let volume =
        tokio::spawn(async move { (daemon.volumes.create(&name, mib, &daemon.launcher).await, reserved).0 });
    Ok((StatusCode::CREATED, Json(volume.await??)))
}

/// List volumes
#[utoipa::path(get, path = "/v1/volumes", operation_id = "list_volumes", responses((status = 200, description = "By name", body = [Volume])))]
pub async fn list(daemon: Shared, caller: Who) -> Answer<Json<Vec<Volume>>> {
    let mut volumes = daemon.volumes.list()?;
    volumes.retain(|it| caller.sees(owner_of(&it.name)));
    Ok(Json(with_sandboxes(&daemon, volumes)))
}

/// Describe a volume
#[utoipa::path(get, path = "/v1/volumes/{name}", operation_id = "get_volume", params(("name" = String, Path)),
    responses((status = 200, description = "The volume", body = Volume)))]
pub async fn inspect(daemon: Shared, caller: Who, Path(name): Path<String>) -> Answer<Json<Volume>> {
    Ok(Json(with_sandboxes(&daemon, vec![daemon.volumes.get(&caller.qualify(&name))?]).remove(0)))
}

/// Remove a volume that no running or paused sandbox has
#[utoipa::path(delete, path = "/v1/volumes/{name}", operation_id = "delete_volume", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
pub async fn remove(daemon: Shared, caller: Who, Path(name): Path<String>) -> Answer<StatusCode> {
    let name = caller.qualify(&name);
    if let Some((holder, _)) = daemon.holders(&name).first() {
        refuse!(Conflict, "the volume {name} is in use by {holder}");
    }
    daemon.volumes.remove(&name, &daemon.launcher)?;
    Ok(StatusCode::NO_CONTENT)
}
