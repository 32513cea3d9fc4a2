//! Receiving the archives that builds copy from. A client sends each with no API key, to a URL that it was just given.

use super::messages::UploadLink;
use super::table::Builds;
use crate::http::extract::{Path, chunks};
use crate::http::{Answer, Door, SharedCore, Visitor, Who};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header::HOST};
use axum::{Extension, Json};
use brood_core::refuse;
use brood_core::support::random_hex;
use std::sync::Arc;

pub const UPLOADS: &str = "/template-files/";
const MAX_HASH: usize = 128;

pub async fn upload_link(
    core: SharedCore,
    State(builds): State<Arc<Builds>>,
    caller: Who,
    visitor: Extension<Arc<Visitor>>,
    Path([_template, hash]): Path<[String; 2]>,
    headers: HeaderMap,
) -> Answer<(StatusCode, Json<UploadLink>)> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let Some(host) = header(HOST.as_str()).filter(|_| hash.len() <= MAX_HASH) else {
        refuse!(BadRequest, "the request names no host, or the hash is over {MAX_HASH} bytes");
    };
    if !builds.has_waiting_build(&caller.owner()) {
        refuse!(NotFound, "the key has no build that waits for files");
    }
    // The token starts with the host's id, so that a gateway can tell where to send the upload.
    let new_token = format!("{}{}", core.host.id, random_hex::<20>());
    let (token, present) = builds.archives.reserve(caller.0, hash, new_token)?;
    let is_encrypted = visitor.door == Door::Tls || header("x-forwarded-proto") == Some("https");
    let scheme = if is_encrypted { "https" } else { "http" };
    let url = format!("{scheme}://{host}{UPLOADS}{token}");
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

pub async fn upload(
    core: SharedCore,
    State(builds): State<Arc<Builds>>,
    Path(token): Path<String>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let archives = &builds.archives;
    let Some(slot) = archives.slot_for(&token) else {
        refuse!(Unauthorized, "no build is waiting for files at this URL");
    };
    let _turn = slot.turn.lock().await;
    let archive = tokio::select! {
        biased;
        () = slot.caller.revoked() => refuse!(Unauthorized, "the build's key was revoked"),
        received = core.templates.uploads.store(chunks(body), slot.caller.tenant()) => received?,
    };
    archives.fill(&slot, archive)?;
    Ok(StatusCode::OK)
}
