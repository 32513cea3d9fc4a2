//! The routes, and who may use each.

use super::stranded::Stranded;
use super::{
    background, backups, builds, cells, checkpoints, commands, files, fleet, host, keys, lifecycle, network,
    sandboxes, templates, volumes,
};
use crate::http::{Failure, admins_only, owner_only};
use axum::extract::{DefaultBodyLimit, FromRef};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use brood_api::{self as api, ErrorCode};
use brood_core::{Core, Error};
use std::sync::Arc;

/// A handler takes whichever of these it needs.
#[derive(Clone)]
struct RouterState {
    core: Arc<Core>,
    stranded: Stranded,
}

impl FromRef<RouterState> for Arc<Core> {
    fn from_ref(state: &RouterState) -> Self {
        state.core.clone()
    }
}

impl FromRef<RouterState> for Stranded {
    fn from_ref(state: &RouterState) -> Self {
        state.stranded.clone()
    }
}

/// Makes the router of `/v1`. Each request must carry its [`brood_core::host::keys::Caller`].
pub fn router(core: Arc<Core>) -> Router {
    // These narrow what they show and do to the caller's own.
    let for_all = Router::new()
        .route("/v1/run", post(commands::run))
        .route("/v1/code", post(cells::run))
        .route("/v1/sandboxes", post(sandboxes::create).get(sandboxes::list))
        .route("/v1/templates", post(builds::build).get(templates::list))
        .route("/v1/templates/{name}", get(templates::inspect).delete(templates::remove))
        .route("/v1/uploads", post(templates::upload))
        .route("/v1/volumes", post(volumes::create).get(volumes::list))
        .route("/v1/volumes/{name}", get(volumes::inspect).delete(volumes::remove))
        .route("/v1/events", get(host::events));
    let for_its_owner = Router::new()
        .route("/v1/sandboxes/{id}", get(sandboxes::inspect).delete(sandboxes::remove))
        .route("/v1/sandboxes/{id}/logs", get(sandboxes::logs))
        .route("/v1/sandboxes/{id}/usage", get(sandboxes::usage))
        .route("/v1/sandboxes/{id}/timeout", put(lifecycle::set_timeout))
        .route("/v1/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/v1/sandboxes/{id}/pause-disk", post(lifecycle::pause_disk))
        .route("/v1/sandboxes/{id}/resume", post(lifecycle::resume))
        .route("/v1/sandboxes/{id}/fork", post(lifecycle::fork))
        .route("/v1/sandboxes/{id}/save", post(lifecycle::save))
        .route("/v1/sandboxes/{id}/checkpoints", post(checkpoints::create).get(checkpoints::list))
        .route("/v1/sandboxes/{id}/checkpoints/{checkpoint}", delete(checkpoints::remove))
        .route("/v1/sandboxes/{id}/rollback", post(checkpoints::roll_back))
        .route("/v1/sandboxes/{id}/undo", post(checkpoints::undo))
        .route("/v1/sandboxes/{id}/exec", post(commands::exec))
        .route("/v1/sandboxes/{id}/code", post(cells::exec))
        .route("/v1/sandboxes/{id}/commands", post(background::start).get(background::list))
        .route("/v1/sandboxes/{id}/commands/{command}", delete(background::remove))
        .route("/v1/sandboxes/{id}/commands/{command}/log", get(background::log))
        .route("/v1/sandboxes/{id}/commands/{command}/output", get(commands::resume))
        .route("/v1/sandboxes/{id}/commands/{command}/stdin", post(commands::stdin))
        .route("/v1/sandboxes/{id}/commands/{command}/signal", post(commands::signal))
        .route("/v1/sandboxes/{id}/commands/{command}/resize", post(commands::resize))
        .route("/v1/sandboxes/{id}/files", get(files::read).put(files::write).delete(files::remove))
        .route("/v1/sandboxes/{id}/files/stat", get(files::stat))
        .route("/v1/sandboxes/{id}/files/list", get(files::list))
        .route("/v1/sandboxes/{id}/files/mkdir", post(files::mkdir))
        .route("/v1/sandboxes/{id}/files/move", post(files::rename))
        .route("/v1/sandboxes/{id}/files/watch", get(files::watch))
        .route("/v1/sandboxes/{id}/files/archive", get(files::pack).put(files::unpack))
        .route("/v1/sandboxes/{id}/network", put(network::set))
        .route("/v1/sandboxes/{id}/ports/{port}", get(network::connect))
        .route("/v1/sandboxes/{id}/previews", post(network::preview))
        .route_layer(from_fn_with_state(core.clone(), owner_only));
    let for_admins = Router::new()
        .route("/v1/pools", get(templates::pools))
        .route("/v1/pools/{name}", put(templates::set_pool))
        .route("/v1/keys", post(keys::create).get(keys::list))
        .route("/v1/keys/{name}", delete(keys::revoke))
        .route("/v1/keys/{name}/rotate", post(keys::rotate))
        .route("/v1/host/backup", get(backups::back_up))
        .route("/v1/host/restore", post(backups::restore))
        .route("/v1/unclaimed", get(backups::unclaimed))
        .route("/v1/unclaimed/{name}", delete(backups::discard))
        .route("/v1/unclaimed/{name}/recover", post(backups::recover))
        .route("/v1/host", get(host::describe))
        .route("/v1/host/checks", post(host::check))
        .route("/v1/host/drain", post(fleet::drain).delete(fleet::end_drain))
        .route("/v1/sandboxes/{id}/export", get(fleet::export))
        .route("/v1/imports", post(fleet::import))
        .route("/v1/disk", get(host::disk))
        .route("/v1/gc", post(host::collect))
        .route("/v1/metrics", get(host::metrics))
        .route_layer(from_fn(admins_only));
    for_all
        .merge(for_its_owner)
        .merge(for_admins)
        .fallback(no_route)
        .method_not_allowed_fallback(async |method, uri| {
            (StatusCode::METHOD_NOT_ALLOWED, no_route(method, uri).await)
        })
        .layer(DefaultBodyLimit::max(api::MAX_REQUEST))
        .with_state(RouterState { core, stranded: Stranded::default() })
}

/// Makes the router of the metrics socket, which serves nothing else.
pub fn metrics_router(core: Arc<Core>) -> Router {
    Router::new().route("/metrics", get(host::metrics)).fallback(no_route).with_state(core)
}

/// Answers every request with `why`.
pub fn refuse_all(why: String) -> Router {
    let error = api::Error::new(ErrorCode::Internal, why);
    // It reads the body first, so that the client is not cut off while it still writes.
    Router::new().fallback(async move |_: bytes::Bytes| (StatusCode::SERVICE_UNAVAILABLE, Json(error)))
}

async fn no_route(method: Method, uri: Uri) -> Failure {
    Error::new(ErrorCode::NotFound, format!("there is no route {method} {}", uri.path())).into()
}
