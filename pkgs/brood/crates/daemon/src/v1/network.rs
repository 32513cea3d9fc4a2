//! A sandbox's network policy, and the ways in to its ports.

use crate::http::extract::{Body, Path, Required};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::IntoResponse;
use brood_api::{CreatePreview, Network, PORT_UPGRADE, Preview, Sandbox};
use brood_core::refuse;
use brood_core::sandbox::{describe, previews, tunnel};
use hyper_util::rt::TokioIo;

/// Replace a sandbox's network policy
#[utoipa::path(put, path = "/v1/sandboxes/{id}/network", operation_id = "set_network", params(("id" = String, Path)),
    request_body = Network,
    responses((status = 200, description = "It is in force, and connections that it forbids are cut", body = Sandbox)))]
pub async fn set(
    core: SharedCore,
    caller: Who,
    Path(id): Path<String>,
    Required(network): Required<Network>,
) -> Answer<Json<Sandbox>> {
    Ok(Json(describe(&core.sandbox(&id)?.set_network(&caller, network).await?)))
}

/// Connect to a sandbox's port, with `Connection: upgrade` and `Upgrade: tcp`
#[utoipa::path(get, path = "/v1/sandboxes/{id}/ports/{port}", operation_id = "connect_port",
    params(("id" = String, Path), ("port" = u16, Path)),
    responses((status = 101, description = "From here on the connection carries the port's bytes, both ways")))]
pub async fn connect(
    core: SharedCore,
    caller: Who,
    Path((id, port)): Path<(String, u16)>,
    request: Request,
) -> Answer<impl IntoResponse> {
    let upgrade = request.headers().get(UPGRADE);
    if !upgrade.is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(PORT_UPGRADE.as_bytes())) {
        refuse!(BadRequest, "a request for a port needs `Connection: upgrade` and `Upgrade: {PORT_UPGRADE}`");
    }
    let (mut server, tunnel) = tunnel::connect(&core.sandbox(&id)?, port).await?;
    let client = hyper::upgrade::on(request);
    tokio::spawn(async move {
        let mut client = TokioIo::new(client.await.ok()?);
        let copying = async move { tokio::io::copy_bidirectional(&mut client, &mut server).await };
        tokio::select! {
            copied = tunnel.carry(copying) => copied.ok(),
            () = caller.revoked() => None,
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, PORT_UPGRADE)]))
}

/// Make a URL by which anybody who has it reaches a web server in the sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/previews", operation_id = "create_preview", params(("id" = String, Path)),
    request_body = CreatePreview, responses((status = 201, description = "It works until it expires", body = Preview)))]
pub async fn preview(
    core: SharedCore,
    Path(id): Path<String>,
    Body(request, _): Body<CreatePreview>,
) -> Answer<(StatusCode, Json<Preview>)> {
    Ok((StatusCode::CREATED, Json(previews::create(&core.host, &core.sandbox(&id)?, request).await?)))
}
